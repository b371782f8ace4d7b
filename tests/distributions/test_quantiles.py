"""Marginal CDFs and quantiles, including extreme tail probabilities."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import lrdgauss as lg
from tests.support.structures import limit_jax_params

PROBABILITIES = np.array([1e-300, 1e-100, 1e-20, 1e-6, 0.01, 0.2, 0.4999, 0.5, 0.7, 1 - 1e-9])[
    :, None
]


def compute_exact_cdf(z, df):
    """Return the standard Student-t CDF at `z` to 50 digits, or the normal CDF if `df` is None."""
    assert np.isfinite(z)
    with mpmath.workdps(50):
        z = mpmath.mpf(float(z))
        if df is None:
            return mpmath.ncdf(z)
        tail = mpmath.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
        return tail if z < 0 else 1 - tail


def make_univariate(backend, mean, variance, df):
    gaussian = lg.MvNormal(backend.array(mean)[..., None], backend.array(variance)[..., None, None])
    return gaussian if df is None else lg.StudentT(gaussian, df)


@pytest.mark.parametrize("df", limit_jax_params([None, 0.05, 1, 2.5, 30, 3000], None, 2.5))
def test_quantile_inverts_cdf_from_center_to_extreme_tail(backend, df):
    distribution = make_univariate(backend, 0.0, 1.0, df)
    probabilities = PROBABILITIES[3 if df == 0.05 else 0 :]
    actual = distribution.quantile(backend.array(probabilities))
    expected = [[float(compute_exact_cdf(z, df))] for z in backend.numpy(actual)[:, 0]]
    assert_allclose(expected, probabilities, rtol=1e-11)
    assert_allclose(backend.numpy(distribution.marginal_cdf(actual)), expected, rtol=1e-11)


@pytest.mark.parametrize("df", limit_jax_params([None, 1.5], 1.5))
@pytest.mark.parametrize(
    "scenario",
    limit_jax_params(
        ["overlapping", "separated", "small weight", "zero weight", "distant"], "separated"
    ),
)
def test_mixture_quantile_inverts_cdf(backend, df, scenario):
    weights, means, variances = {
        "overlapping": ([1, 2, 1], [0, 1, -2], [1, 4, 0.1]),
        "separated": ([1, 3, 6], [0, 1e6, -50], [1e-12, 1, 1e-2]),
        "small weight": ([1, 1e-9, 1], [0, -1e3, 0], [1, 1e4, 2]),
        "zero weight": ([0, 1, 1], [-1e9, 0, 1], [1, 1, 1]),
        "distant": ([1, 5, 5], [-1e12, 0, 1], [1, 1, 1]),
    }[scenario]
    mixture = lg.Mixture(weights, make_univariate(backend, means, variances, df))
    probabilities = PROBABILITIES[1:]

    def compute_cdf(x):
        component_cdfs = [
            compute_exact_cdf((x - mean) / variance**0.5, df)
            for mean, variance in zip(means, variances, strict=True)
        ]
        return float(np.dot(weights, component_cdfs) / sum(weights))

    actual = backend.numpy(mixture.quantile(backend.array(probabilities)))[:, 0]
    for x, probability in zip(actual, probabilities[:, 0], strict=True):
        margin = 1e-10 * abs(x)
        assert compute_cdf(x - margin) <= probability * (1 + 1e-11)
        assert compute_cdf(x + margin) >= probability * (1 - 1e-11)
    expected = [[compute_cdf(x)] for x in actual]
    assert_allclose(
        backend.numpy(mixture.marginal_cdf(backend.array(actual[:, None]))), expected, 1e-9
    )


@pytest.mark.slow_on_jax
def test_quantiles_support_batches_names_and_float32(backend):
    gaussian = lg.LRDMvNormal(pd.Series([1.0, 2, 3], list("abc")), [[1], [2], [1]], 1)
    gaussian = gaussian.to(backend.xp, device=backend.device, dtype="float32")
    for distribution in (gaussian, lg.Mixture([1, 1], [gaussian, gaussian])):
        conditional = distribution.condition(["a"], [[1], [3], [5]])
        expected = stats.norm([[2, 3], [4, 4], [6, 5]], np.sqrt([3, 1.5]))
        bounds = np.array([backend.numpy(bound) for bound in conditional.interval(0.9)])
        assert bounds.dtype == "float32"
        assert_allclose(bounds, expected.interval(0.9), atol=1e-5)
        actual = conditional.quantile(pd.Series({"c": 0.9, "b": 0.2}))
        assert_allclose(backend.numpy(actual), expected.ppf([0.2, 0.9]), atol=1e-5)
        assert_allclose(
            backend.numpy(conditional.marginal_cdf({"c": 4, "b": 1})), expected.cdf([1, 4]), 1e-5
        )


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("df", limit_jax_params([None, 0.5], 0.5))
def test_quantile_and_cdf_at_boundary_values(backend, df):
    component = make_univariate(backend, 1.0, 4.0, df)
    for distribution in (component, lg.Mixture([1, 1], [component, component])):
        assert_allclose(backend.numpy(distribution.quantile([0, 0.5, 1])), [-np.inf, 1, np.inf])
        assert_allclose(
            [backend.numpy(bound) for bound in distribution.interval([0, 1])],
            [[1, -np.inf], [1, np.inf]],
        )
        actual = distribution.marginal_cdf([[-np.inf], [np.nan], [np.inf]])
        assert_allclose(backend.numpy(actual)[:, 0], [0, np.nan, 1])
        if df:
            assert_array_equal(backend.numpy(distribution.quantile(1e-300)), [-np.inf])


@pytest.mark.parametrize("method", ["quantile", "interval"])
@pytest.mark.parametrize(
    ("p", "message"),
    [
        (-0.1, "from 0 to 1, got -0.1"),
        ([0.5, 95], "got 95"),
        (np.nan, "got nan"),
        ([0.1] * 3, "broadcast"),
    ],
)
def test_invalid_probabilities_are_rejected(backend, method, p, message):
    with pytest.raises(ValueError, match=message):
        getattr(lg.MvNormal(backend.array([0, 0]), backend.array(np.eye(2))), method)(p)
