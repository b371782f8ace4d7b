"""A factor risk model of 5,000 simulated stocks, and a stress scenario."""

import numpy as np

import lrdgauss as lg


def main():
    rng = np.random.default_rng(0)
    n_stocks, n_sectors = 5000, 10
    sector = rng.integers(n_sectors, size=n_stocks)
    loadings = np.column_stack([rng.normal(1, 0.3, n_stocks), np.eye(n_sectors)[sector]])
    factor_cov = np.diag([1.0] + [0.5] * n_sectors)  # the market, then the sectors
    specific_variances = rng.uniform(1, 4, n_stocks)
    # Daily returns in per cent. No 5,000 × 5,000 matrix is formed here or below.
    returns = lg.LRDMvNormal.from_factor_model(
        np.zeros(n_stocks), loadings, factor_cov, specific_variances
    )

    equal_weights = np.full(n_stocks, 1 / n_stocks)
    min_variance_weights = returns.solve(np.ones(n_stocks))  # allows short positions
    min_variance_weights /= min_variance_weights.sum()
    portfolios = returns.affine(np.stack([equal_weights, min_variance_weights]))
    portfolio_names = ["equal-weight", "minimum-variance"]
    for name, variance in zip(portfolio_names, portfolios.variance, strict=True):
        print(f"Daily volatility of the {name} portfolio: {np.sqrt(variance):.2f}%")

    # Twenty stocks of one sector each lose 8%. What happens to all the others?
    shocked_indices = np.flatnonzero(sector == 0)[:20]
    other_indices = np.setdiff1d(np.arange(n_stocks), shocked_indices)
    stressed = returns.condition(shocked_indices, np.full(20, -8.0), keep=other_indices)
    is_same_sector = sector[other_indices] == 0
    print(f"Expected return in the same sector: {stressed.mean[is_same_sector].mean():.2f}%")
    print(f"Expected return in other sectors: {stressed.mean[~is_same_sector].mean():.2f}%")
    shocked_return = -8.0 * equal_weights[shocked_indices].sum()
    portfolio_return = stressed.affine(equal_weights[other_indices], b=shocked_return)
    print(f"Expected return of the equal-weight portfolio: {portfolio_return.mean[0]:.2f}%")
    print(f"Its standard deviation in this scenario: {np.sqrt(portfolio_return.variance[0]):.2f}%")


if __name__ == "__main__":
    main()
