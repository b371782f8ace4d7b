"""NumPy skips rows of negligible responsibility. A backend that skips none must agree."""

import array_api_strict
import numpy as np
import pytest
import scipy.special
import scipy.stats

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_exact_estimators,
    to_reference,
)

pytestmark = ignore_convergence_warning
DIM = 110


def make_cluster_pairs(pair_distance, is_sorted):
    """Return samples from two pairs of overlapping clusters, and the four cluster means."""
    x, labels = make_mixture_data(1600, DIM, n_components=2, separation=0.05)
    labels[800:] += 2
    x[800:] += pair_distance
    order = np.argsort(labels) if is_sorted else np.random.default_rng(0).permutation(len(x))
    means = np.stack([x[labels == k].mean(0) for k in range(4)])
    return x[order], means


def make_init(means):
    factor = np.random.default_rng(1).normal(size=(len(means), DIM, 2)) / 10
    return lg.Mixture(np.ones(len(means)), lg.LRDMvNormal(means, factor, 3))


def fit_and_compare_backends(make_estimator, x, init, weights=None, max_iter=2):
    options = {"n_components": len(init.weights), "max_iter": max_iter, "shrinkage": 0}
    fitted = make_estimator(init=init, **options).fit(x, sample_weight=weights)
    expected = make_estimator(init=init.to(array_api_strict), **options)
    expected.fit(array_api_strict.asarray(x), sample_weight=weights)
    assert_same_distribution(fitted, expected, 1e-8)
    np.testing.assert_allclose(fitted.mixture_.weights, to_reference(expected).weights, rtol=1e-6)
    return fitted


@parametrize_exact_estimators
@pytest.mark.parametrize("is_sorted", [False, True], ids=["shuffled", "sorted"])
@pytest.mark.parametrize("pair_distance", [5, 1e6])
def test_overlapping_and_distant_clusters(make_estimator, pair_distance, is_sorted):
    x, means = make_cluster_pairs(pair_distance, is_sorted)
    weights = (np.arange(len(x)) % 5).tolist()
    fitted = fit_and_compare_backends(make_estimator, x, make_init(means), weights)
    reference = to_reference(fitted)
    components = map(
        scipy.stats.multivariate_normal,
        reference.components.mean,
        reference.components.cov,
        strict=True,
    )
    logpdf = scipy.special.logsumexp(
        [component.logpdf(x) for component in components], 0, reference.weights[:, None]
    )
    assert fitted.history_[-1] == pytest.approx(np.average(logpdf, weights=weights), rel=1e-9)


@parametrize_exact_estimators
@pytest.mark.parametrize("offset", [3, 1e3])
def test_component_with_only_negligible_responsibilities_is_updated(make_estimator, offset):
    x, means = make_cluster_pairs(5, is_sorted=False)
    fit_and_compare_backends(
        make_estimator, x, make_init(np.vstack([means, means[0] - offset])), max_iter=1
    )


def test_column_constant_within_components_is_floored():
    x, means = make_cluster_pairs(5, is_sorted=True)
    x[:800, 0] = 0
    fitted = fit_and_compare_backends(
        lambda **options: lg.FactorEM(rank=2, **options), x, make_init(means)
    )
    assert fitted.floored_[:, 0].tolist() == [True, True, False, False]
