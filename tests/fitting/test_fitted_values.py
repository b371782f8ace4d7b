"""Small fits with known expected values."""

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.mixture import GaussianMixture

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
    to_reference,
)
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import except_jax, limit_jax_params


def get_sorted_moments(fitted):
    """Means and variances of one column, sorted by mean."""
    components = to_reference(fitted).components
    order = np.argsort(components.mean[:, 0])
    return components.mean[order, 0], components.cov[order, 0, 0]


@except_jax
@parametrize_estimators
@pytest.mark.parametrize(
    ("values", "weights", "dtype", "means", "variance"),
    [
        ([20000, 20001, 20002], None, "float32", [20001], 2 / 3),
        ([0, 1, 2, 20000, 20001, 20002], None, "float32", [1, 20001], 2 / 3),
        ([-1e-4, 0, 1e-4], None, "float64", [0], 2e-8 / 3),
        ([0, 4], [3, 1], "float64", [1], 3),
    ],
    ids=["large offset", "distant components", "tiny scale", "weights"],
)
def test_one_column(backend, make_estimator, values, weights, dtype, means, variance):
    x = backend.array(np.array(values)[:, None], dtype)
    fitted = make_estimator(len(means)).fit(x, sample_weight=weights)
    actual = get_sorted_moments(fitted)
    np.testing.assert_allclose(actual[0], means, rtol=0, atol=1e-6 * variance**0.5)
    np.testing.assert_allclose(actual[1], variance, rtol=1e-5)
    assert backend.numpy(fitted.mixture_.mean).dtype == dtype


@except_jax
def test_factor_analysis_of_wine_is_scale_equivariant(backend):
    wine = load_wine().data
    mean = wine.mean(0)
    std = wine.std(0)
    raw_fit, standardized_fit = (
        lg.FactorEM(1, 2, random_state=0).fit(backend.array(x)) for x in (wine, (wine - mean) / std)
    )
    assert raw_fit.score(backend.array(wine)) == pytest.approx(-19.53, abs=0.005)
    assert_same_distribution(
        raw_fit, to_reference(standardized_fit).affine(np.diag(std), mean), 1e-5
    )


@except_jax
def test_heywood_case_is_reached_and_reported(backend):
    root = np.linalg.cholesky([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]).T * 3**0.5
    x = backend.array(np.concatenate([root, -root]))
    fitted = lg.FactorEM(1, 1, random_state=0).fit(x)
    diag = backend.numpy(fitted.mixture_.components[0].diag)
    np.testing.assert_allclose(diag, [0, 0.36, 0.36], atol=1e-5)
    assert fitted.score(x) == pytest.approx(-3.235164, abs=1e-6)
    assert backend.numpy(fitted.floored_).tolist() == [[True, False, False]]


@except_jax
@pytest.mark.parametrize("make_estimator", [lg.EM, lg.FactorEM])
def test_missing_values_shift_mean_of_correlated_column(backend, make_estimator):
    x = backend.array([[0, 0], [1, 2], [2, 1], [3, 3], [8, np.nan], [10, np.nan]])
    components = to_reference(make_estimator(random_state=0).fit(x)).components
    np.testing.assert_allclose(components.mean[0], [4, 3.5], rtol=1e-4)
    np.testing.assert_allclose(
        components.cov[0], [[41 / 3, 10.93333], [10.93333, 9.19667]], rtol=1e-4
    )


@pytest.mark.parametrize("n_samples", limit_jax_params([20, 120], 120))
def test_one_dense_component_is_the_sample_covariance(backend, n_samples):
    x = make_mixture_data(n_samples)[0]
    expected = ReferenceGaussian(x.mean(0)[None], np.cov(x.T, bias=True))
    assert_same_distribution(
        lg.EM(shrinkage=0 if n_samples < 100 else "auto").fit(backend.array(x)),
        ReferenceMixture(np.zeros(1), expected),
        1e-12,
    )


@except_jax
@pytest.mark.parametrize("n_components", [1, 2])
def test_rank_zero_gives_per_cluster_variances(backend, n_components):
    x, labels = make_mixture_data(n_components=n_components, separation=100)
    fitted = lg.FactorEM(n_components, 0, shrinkage=0, random_state=0).fit(backend.array(x))
    actual = to_reference(fitted).components.cov[
        backend.numpy(fitted.predict(backend.array(x)))[:n_components]
    ]
    expected = [np.diag(x[labels == k].var(0)) for k in range(n_components)]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@except_jax
@ignore_convergence_warning
@pytest.mark.parametrize(("max_iter", "tolerance"), [(1, 1e-10), (2, 1e-10), (500, 1e-5)])
def test_dense_mixture_agrees_with_scikit_learn(backend, max_iter, tolerance):
    x = make_mixture_data(300, dim=3, separation=2)[0]
    initial_components = to_reference(make_initial_mixture(x)).components
    options = {"max_iter": max_iter, "tol": 1e-14}
    reference = GaussianMixture(
        2,
        reg_covar=0,
        weights_init=[0.5, 0.5],
        means_init=initial_components.mean,
        precisions_init=np.linalg.inv(initial_components.cov),
        **options,
    ).fit(x)
    backend_x = backend.array(x)
    actual = lg.EM(
        2, init=make_initial_mixture(x, to_backend=backend.array), shrinkage=0, **options
    ).fit(backend_x)
    expected = ReferenceMixture(
        np.log(reference.weights_), ReferenceGaussian(reference.means_, reference.covariances_)
    )
    assert_same_distribution(actual, expected, tolerance)
    assert actual.bic(backend_x) == pytest.approx(reference.bic(x), rel=tolerance)
    assert actual.aic(backend_x) == pytest.approx(reference.aic(x), rel=tolerance)


@pytest.mark.parametrize(
    ("estimator", "n_parameters"),
    [
        (lg.FactorEM(2, 0), 1 + 2 * 12),
        (lg.FactorEM(2, 2), 1 + 2 * (6 + 6 + 11)),
        (lg.FactorEM(2, 9), 1 + 2 * (6 + 21)),
        (lg.PCAEM(2, 2), 1 + 2 * (2 + 3) + 8 + 4 + 6),
        (lg.PCAEM(2, 6), 1 + 2 * (6 + 21)),
    ],
)
def test_information_criteria_count_the_free_parameters(estimator, n_parameters):
    x = make_mixture_data()[0]
    deviance = -2 * to_reference(estimator.set_params(random_state=0).fit(x)).logpdf(x).sum()
    assert estimator.aic(x) == pytest.approx(deviance + 2 * n_parameters)
    assert estimator.bic(x) == pytest.approx(deviance + np.log(120) * n_parameters)


@except_jax
@pytest.mark.parametrize(("n_samples", "dim"), [(120, 6), (60, 150)])
def test_single_pca_component_equals_truncated_covariance_plus_residual_diagonal(
    backend, n_samples, dim
):
    x = make_mixture_data(n_samples, dim, n_components=1)[0]
    cov = np.cov(x.T, bias=True)
    eigenvalues, eigenvectors = np.linalg.eigh(cov)
    truncated_cov = eigenvectors[:, -2:] * eigenvalues[-2:] @ eigenvectors[:, -2:].T
    expected = ReferenceGaussian(
        x.mean(0)[None], truncated_cov + np.diag(np.diag(cov - truncated_cov))
    )
    fitted = lg.PCAEM(1, 2, random_state=0).fit(backend.array(x))
    assert_same_distribution(fitted, ReferenceMixture(np.zeros(1), expected), 1e-4)


@except_jax
@parametrize_exact_estimators
def test_low_variance_component_is_not_inflated_by_high_variance_component(backend, make_estimator):
    rng = np.random.default_rng(0)
    low_variance_x = 1e-3 * rng.normal(size=(200, 5))
    high_variance_x = 50 + 5 * rng.normal(size=(200, 5))
    components = to_reference(
        make_estimator(2).fit(backend.array(np.concatenate([low_variance_x, high_variance_x])))
    ).components
    actual = np.diag(components.cov[np.argmin(components.mean[:, 0])])
    np.testing.assert_allclose(actual, low_variance_x.var(0), rtol=0.1)


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("make_estimator", [lg.EM, lg.FactorEM])
def test_orthogonal_anisotropic_components_keep_small_variances(backend, make_estimator):
    noise = np.random.default_rng(0).normal(size=(2, 300, 2))
    clusters = noise * [[[10, 0.1]], [[0.1, 10]]] + [[[0, 0]], [[80, 0]]]
    components = to_reference(
        make_estimator(2, random_state=0).fit(backend.array(clusters.reshape(-1, 2)))
    ).components
    actual = np.diagonal(components.cov[np.argsort(components.mean[:, 0])], axis1=1, axis2=2)
    np.testing.assert_allclose(actual, clusters.var(axis=1), rtol=0.01)
