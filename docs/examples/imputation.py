"""Impute the missing values in a table of fertility rates by country and year.

The table comes with statsmodels. It is from the World Bank's World Development Indicators.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import lrdgauss as lg
from lrdgauss import plot


def main():
    table = fertility.load_pandas().data.set_index("Country Name").loc[:, "1960":]
    table = table.dropna(axis="columns", how="all")  # drop years with no observed value
    years, rates = table.columns.astype(int), table.to_numpy()

    # To measure the error, hold out one decade in every fourth country.
    held_out = np.zeros(rates.shape, dtype=bool)
    held_out[::4, 20:30] = True
    held_out &= ~np.isnan(rates)
    X = np.where(held_out, np.nan, rates)

    model = lg.FactorEM(1, rank=8, random_state=0).fit(X).mixture_
    imputed, variance = model.impute(X)
    masked_table = table.mask(held_out)
    interpolated = masked_table.interpolate(axis="columns", limit_direction="both").to_numpy()
    for name, estimate in {"factor model": imputed, "linear interpolation": interpolated}.items():
        print(f"RMSE of the {name}: {np.sqrt(np.mean((estimate - rates)[held_out] ** 2)):.3f}")
    is_covered = (np.abs(imputed - rates) < 2 * np.sqrt(variance))[held_out]
    print(f"Fraction of held-out values within two standard deviations: {is_covered.mean():.2f}")

    figure, axes = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
    for ax, country in zip(axes, ["Palau", "Seychelles", "Greenland"], strict=True):
        row = table.loc[country].to_numpy()
        plot.bands(model.impute(row), years, label="filled", ax=ax)
        ax.plot(years, row, "k.", label="observed")
        ax.set_title(country)
    axes[0].set_ylabel("births per woman")
    axes[0].legend()
    figure.savefig("imputation.png", dpi=90)
    print("Wrote imputation.png")


if __name__ == "__main__":
    main()
