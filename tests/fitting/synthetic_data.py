"""Synthetic data, and conversion of fitted models to dense reference distributions."""

import functools

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture

ESTIMATORS = {
    "EM": functools.partial(lg.EM, random_state=0),
    "FactorEM": functools.partial(lg.FactorEM, rank=2, random_state=0),
    "PCAEM": functools.partial(lg.PCAEM, rank=2, random_state=0),
}
parametrize_estimators = pytest.mark.parametrize(
    "make_estimator", ESTIMATORS.values(), ids=ESTIMATORS
)
parametrize_exact_estimators = pytest.mark.parametrize(
    "make_estimator", [ESTIMATORS["EM"], ESTIMATORS["FactorEM"]], ids=["EM", "FactorEM"]
)
parametrize_missing = pytest.mark.parametrize(
    "missing_fraction", [0, 0.15], ids=["complete", "missing"]
)
ignore_convergence_warning = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)
ignore_degeneracy_warning = pytest.mark.filterwarnings("ignore:X cannot determine")


def make_mixture_data(
    n_samples=120, dim=6, n_components=2, rank=2, separation=4.0, missing_fraction=0.0, seed=0
):
    """Return samples from a mixture of factor analyzers, and the component label of each."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n_samples) % n_components
    means = separation * rng.normal(size=(n_components, dim))
    factors = rng.normal(size=(n_components, dim, rank))
    x = means[labels] + np.matvec(factors[labels], rng.normal(size=(n_samples, rank)))
    x += rng.normal(size=(n_samples, dim)) * rng.uniform(0.5, 1, dim)
    return add_missing(x, missing_fraction), labels


def add_missing(x, missing_fraction):
    """Set about `missing_fraction` of the entries of `x` to NaN, except in the first row."""
    missing_mask = np.random.default_rng(1).random(x.shape) < missing_fraction
    missing_mask[0] = False
    return np.where(missing_mask, np.nan, x)


def make_initial_mixture(x, n_components=2, rank=2, to_backend=np.asarray):
    """Return an approximate mixture for `x` that every estimator accepts as `init`."""
    means = np.stack([np.nanmean(x[k::n_components], axis=0) for k in range(n_components)])
    factor = np.random.default_rng(2).normal(size=(n_components, x.shape[1], rank))
    components = lg.LRDMvNormal(
        to_backend(means), to_backend(factor), to_backend(np.nanvar(x, axis=0))
    )
    return lg.Mixture(to_backend(np.ones(n_components)), components)


def to_reference(fitted):
    mixture = getattr(fitted, "mixture_", fitted).to("numpy", dtype="float64")
    components = list(mixture.components)
    mean = np.stack([component.mean for component in components])
    cov = np.stack([component.cov() for component in components])
    with np.errstate(divide="ignore"):
        return ReferenceMixture(np.log(mixture.weights), ReferenceGaussian(mean, cov))


def assert_same_distribution(actual, expected, tolerance):
    """Compare weights absolutely, and moments relative to the expected standard deviations."""
    actual, expected = (
        model if isinstance(model, ReferenceMixture) else to_reference(model)
        for model in (actual, expected)
    )
    std = np.sqrt(np.linalg.diagonal(expected.components.cov))
    errors = (
        actual.weights - expected.weights,
        (actual.components.mean - expected.components.mean) / std,
        (actual.components.cov - expected.components.cov) / std[:, None, :] / std[:, :, None],
    )
    for error in errors:
        np.testing.assert_allclose(error, 0, atol=tolerance)


def compute_observed_logpdf(model, x):
    """Return the log-density of each row's observed values, computed per missingness pattern."""
    logpdf = np.zeros(len(x))
    observed = ~np.isnan(x)
    for pattern in np.unique(observed, axis=0):
        if pattern.any():
            row_mask = (observed == pattern).all(axis=1)
            logpdf[row_mask] = model.marginal(np.flatnonzero(pattern)).logpdf(
                x[row_mask][:, pattern]
            )
    return logpdf
