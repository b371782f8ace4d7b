"""Mixture regression: fit the joint density of x and y, then condition on x."""

import matplotlib.pyplot as plt
import numpy as np

import lrdgauss as lg
from lrdgauss import plot


def main():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 9, 600)
    X = np.column_stack([x, np.sin(x) + rng.normal(0, 0.05 + 0.04 * x)])

    fitted = lg.EM(4, random_state=0).fit(X)
    grid = np.linspace(0, 9, 200)
    prediction = fitted.mixture_.condition([0], grid[:, None])
    error = prediction.mean[:, 0] - np.sin(grid)
    print(f"RMSE against the true curve: {np.sqrt(np.mean(error**2)):.2f}")

    figure, axes = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    plot.components(fitted.mixture_, X, ax=axes[0]).set(title="Components", xlabel="x", ylabel="y")
    axes[1].scatter(*X.T, s=3, color="0.5", linewidths=0)
    plot.bands(prediction, grid, ax=axes[1]).set(title="y given x: 50% and 95%", xlabel="x")
    plot.convergence(fitted, ax=axes[2]).set(title="Convergence")
    figure.savefig("curve.png", dpi=85)
    print("Wrote curve.png")


if __name__ == "__main__":
    main()
