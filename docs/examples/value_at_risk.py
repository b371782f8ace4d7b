"""Backtest the value at risk of a portfolio of real stocks, some of them newly listed.

The prices come with skfolio, and are those of 20 members of the S&P 500.
"""

import numpy as np
import pandas as pd
from skfolio.datasets import load_sp500_dataset

import lrdgauss as lg

WINDOW_DAYS, REFIT_INTERVAL_DAYS, TAIL_PROBABILITY = 500, 125, 0.01


def main():
    returns = 100 * load_sp500_dataset().pct_change().iloc[-3000:]
    weights = pd.Series(1 / 20, returns.columns)
    breaches = {"Student-t": [], "Gaussian": [], "historical": []}
    for day_index in range(WINDOW_DAYS, len(returns), REFIT_INTERVAL_DAYS):
        train = returns.iloc[day_index - WINDOW_DAYS : day_index].copy()
        # Treat two stocks as if they had been listed for only three months and a year.
        train.loc[train.index[:-60], "AMD"] = train.loc[train.index[:-250], "BBY"] = np.nan
        thresholds = {"historical": (train.fillna(0) @ weights).quantile(TAIL_PROBABILITY)}
        for name, df in {"Student-t": "fit", "Gaussian": None}.items():
            model = lg.FactorEM(1, rank=3, df=df, tol=1e-3, random_state=0).fit(train).mixture_
            [thresholds[name]] = model.affine(weights).quantile(TAIL_PROBABILITY)
        test_returns = returns.iloc[day_index : day_index + REFIT_INTERVAL_DAYS] @ weights
        for name, threshold in thresholds.items():
            breaches[name].extend(test_returns < threshold)

    for name, is_breach in breaches.items():
        print(f"Days beyond the {name} 99% value at risk: {np.mean(is_breach):.2%}")


if __name__ == "__main__":
    main()
