"""Quantiles between separated components, and the Student-t CDF near its center."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import lrdgauss as lg
from tests.distributions.test_quantiles import compute_exact_cdf, make_univariate


def solve_tail_balance(weights, means, stds, df, split):
    """Return the point at which the tails of the first `split` components equal the others'."""
    standard = stats.norm() if df in (None, np.inf) else stats.t(df)

    def compute_log_ratio(x):
        log_tails = np.log(weights) + standard.logcdf(-np.abs(x - means) / stds)
        return special.logsumexp(log_tails[split:]) - special.logsumexp(log_tails[:split])

    return optimize.brentq(compute_log_ratio, means[split - 1], means[split], xtol=1e-13)


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("df", [None, 8, 40, np.inf])
def test_quantile_at_a_cumulative_weight_balances_the_tails(backend, df):
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 30, (6, 4))
    stds = rng.uniform(0.5, 2, (6, 4))
    means = np.cumsum(10 ** rng.uniform(1.5, 4, (6, 4)), axis=1)
    probabilities = np.cumsum(weights, axis=1)[:, :3] / weights.sum(axis=1, keepdims=True)
    mixture = lg.Mixture(weights.tolist(), make_univariate(backend, means, stds**2, df))
    actual = backend.numpy(mixture.quantile(backend.array(probabilities.T[..., None])))[..., 0]
    expected = [
        [solve_tail_balance(*row, df, split) for row in zip(weights, means, stds, strict=True)]
        for split in (1, 2, 3)
    ]
    assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.slow_on_jax
def test_median_and_interval_of_separated_normals(backend):
    pair = lg.Mixture([1, 1], make_univariate(backend, [0, 20], [1, 1], None))
    assert_allclose(backend.numpy(pair.quantile(0.5)), [10], rtol=1e-13)
    offset = 2.0**-40  # It exceeds the rounding error, so the quantile is in one component's tail.
    expected = [stats.norm.isf(2 * offset), 20 + stats.norm.ppf(2 * offset)]
    assert_allclose(backend.numpy(pair.quantile([0.5 - offset, 0.5 + offset])), expected, 1e-11)
    means = [0, 40, 80, 120]
    mixture = lg.Mixture([1, 1, 1, 1], make_univariate(backend, means, np.ones(4), None))
    assert_allclose([backend.numpy(x) for x in mixture.interval(0.5)], [[20], [100]], rtol=1e-13)


@pytest.mark.only("torch", "jax")
@pytest.mark.slow_on_jax
def test_gradient_on_a_plateau(backend):
    def compute_median(means):
        components = lg.MvNormal(means[..., None], backend.array([[[1]], [[9]]]))
        return lg.Mixture([1, 1], components).quantile(0.5).sum()

    if backend.name == "torch":
        differentiate = backend.xp.func.grad
    else:
        from jax import grad as differentiate
    actual = differentiate(compute_median)(backend.array([[0, 50], [0, 1000]]))
    assert_allclose(backend.numpy(actual), [[0.75, 0.25]] * 2, rtol=1e-9)


@pytest.mark.parametrize("df", [0.3, 1, 2, 7.5, 1000])
def test_student_cdf_near_the_center(backend, df):
    rng = np.random.default_rng(1)
    z = np.r_[-1e-8, rng.choice([-1, 1], 20) * 10 ** rng.uniform(-12, 0, 20)]
    distribution = make_univariate(backend, 0.0, 1.0, df)
    actual = backend.numpy(distribution.marginal_cdf(backend.array(z[:, None])))[:, 0]
    expected = [float(compute_exact_cdf(value, mpmath.mpf(df))) for value in z]
    assert_allclose(actual, expected, rtol=2e-14)
