"""Float32 input gives the same model as the same values in float64."""

import numpy as np
import pytest

from tests.fitting.synthetic_data import (
    assert_same_distribution,
    make_initial_mixture,
    make_mixture_data,
    parametrize_exact_estimators,
    to_reference,
)


@parametrize_exact_estimators
@pytest.mark.parametrize("tol", [None, 1e-9])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (3e4, 1), (0, 1e-17), (0, 1e17)])
def test_float32_fit_matches_float64_fit(make_estimator, tol, offset, scale):
    x = (scale * (make_mixture_data(n_samples=2000)[0] + offset)).astype("float32")
    x_float64 = x.astype("float64")
    init = make_estimator(2, init=np.arange(len(x)) % 2, shrinkage=0).fit(x_float64).mixture_
    actual, expected = (
        make_estimator(2, init=init, tol=tol, shrinkage=0).fit(data) for data in (x, x_float64)
    )
    assert actual.mixture_.mean.dtype == np.float32
    assert np.diff(actual.history_).min(initial=0) >= 0
    assert_same_distribution(actual, expected, 5e-3)
    assert actual.score(x) == pytest.approx(
        to_reference(expected).logpdf(x_float64).mean(), rel=1e-5
    )


@parametrize_exact_estimators
def test_nearly_dependent_columns_keep_their_small_variance(make_estimator):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2)) @ rng.normal(size=(2, 6)) + 5e-3 * rng.normal(size=(3000, 6))
    fitted = make_estimator(1, init=make_initial_mixture(x, 1), shrinkage=0).fit(
        x.astype("float32")
    )
    assert np.linalg.eigvalsh(to_reference(fitted).components.cov[0])[:4] == pytest.approx(
        25e-6, rel=0.2
    )
