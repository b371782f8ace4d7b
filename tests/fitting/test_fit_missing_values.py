"""Fits with missing values: the exact optimum, and every supported missing-value marker."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    make_mixture_data,
    parametrize_estimators,
    to_reference,
)
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import except_jax


def maximize_observed_likelihood(x, n_components, rank):
    """Return the optimal mixture and its mean log-likelihood, by BFGS. `rank=None` is dense."""
    dim = x.shape[1]
    observed = ~np.isnan(x)
    n_factors = rank or dim
    observed_pairs = observed[:, None, :, None] & observed[:, None, None, :]

    def build_mixture(parameters):
        log_weights, mean, noise, factor = np.split(
            parameters.reshape(n_components, -1), [1, 1 + dim, 1 + 2 * dim], 1
        )
        factor = factor.reshape(n_components, dim, n_factors)
        cov = factor @ factor.mT + noise[..., None] ** 2 * np.eye(dim)
        return ReferenceMixture(log_weights[:, 0], ReferenceGaussian(mean, cov))

    def compute_loss(parameters):
        # A missing value becomes an independent N(0, 1) evaluated at 0, a constant density.
        mixture = build_mixture(parameters)
        mean = np.where(observed[:, None], mixture.components.mean, 0)
        padded = ReferenceMixture(
            mixture.log_weights,
            ReferenceGaussian(mean, np.where(observed_pairs, mixture.components.cov, np.eye(dim))),
        )
        return -np.mean(
            padded.logpdf(np.nan_to_num(x)) + (~observed).sum(1) * np.log(2 * np.pi) / 2
        )

    factor = np.random.default_rng(0).normal(size=dim * n_factors)
    initial_values = [
        np.r_[0, np.nanmean(x[k::n_components], 0), np.ones(dim), factor]
        for k in range(n_components)
    ]
    result = scipy.optimize.minimize(
        compute_loss, np.concatenate(initial_values), options={"gtol": 1e-6}
    )
    return build_mixture(result.x), -result.fun


@except_jax
@pytest.mark.parametrize(
    ("n_components", "dim", "rank"), [(1, 3, None), (1, 4, 1), (2, 2, None), (2, 4, 1)]
)
def test_observed_data_likelihood_is_maximized(backend, n_components, dim, rank):
    x = make_mixture_data(100, dim, n_components, rank=1, missing_fraction=0.2, seed=3)[0]
    x = np.where(np.isnan(x).all(1, keepdims=True), 0, x)
    expected, max_log_likelihood = maximize_observed_likelihood(x, n_components, rank)
    options = {"tol": 1e-11, "shrinkage": 0, "random_state": 0}
    estimator = (
        lg.FactorEM(n_components, rank, **options) if rank else lg.EM(n_components, **options)
    )
    assert estimator.fit(backend.array(x)).history_[-1] == pytest.approx(
        max_log_likelihood, abs=1e-7
    )
    np.testing.assert_allclose(to_reference(estimator).cov, expected.cov, atol=1e-3)


@parametrize_estimators
@pytest.mark.parametrize("marker", ["Float64", "Int64", "masked", "masked integers", "None"])
def test_other_missing_value_markers_equal_nan(make_estimator, marker):
    x = np.round(10 * make_mixture_data(missing_fraction=0.1)[0])
    missing_mask = np.isnan(x)
    if marker.startswith("masked"):
        marked = np.ma.array(
            np.nan_to_num(x), int if "integers" in marker else float, mask=missing_mask
        )
    else:
        marked = (
            np.where(missing_mask, None, x).tolist()
            if marker == "None"
            else pd.DataFrame(x).astype(marker)
        )
    fitted = make_estimator(2).fit(marked)
    expected = make_estimator(2).fit(x)
    assert_same_distribution(fitted, expected, 1e-8)
    np.testing.assert_allclose(fitted.score_samples(marked), expected.score_samples(x), rtol=1e-8)


@except_jax
@parametrize_estimators
def test_fully_missing_rows_do_not_change_the_fit(backend, make_estimator):
    x = make_mixture_data(missing_fraction=0.1, separation=10)[0]
    padded = backend.array(np.r_[x, np.full((200, 6), np.nan)])
    fitted, expected = (
        make_estimator(2, tol=1e-10).fit(data) for data in (padded, backend.array(x))
    )
    assert fitted.history_[-1] == pytest.approx(expected.history_[-1], abs=1e-3)
    np.testing.assert_allclose(backend.numpy(fitted.score_samples(padded))[120:], 0, atol=1e-12)
    responsibilities = backend.numpy(fitted.predict_proba(padded))
    np.testing.assert_allclose(responsibilities[-1], to_reference(fitted).weights)
    assert fitted.bic(padded) == pytest.approx(fitted.bic(backend.array(x)))


@parametrize_estimators
def test_fully_missing_column_is_named_in_error(make_estimator):
    frame = pd.DataFrame(make_mixture_data()[0], columns=list("abcdef")).assign(c=np.nan)
    with pytest.raises(ValueError, match=r"no observed value in column\(s\) \['c'\]"):
        make_estimator().fit(frame)
