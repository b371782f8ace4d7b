"""Default fits reach the best known optimum, and "auto" selects the true model size."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import lrdgauss as lg
from tests.benchmarks.tables import load_r_dataset
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
    parametrize_missing,
    to_reference,
)
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import except_jax


@pytest.mark.parametrize(
    ("load_data", "n_components", "max_log_likelihood"),
    [
        (lambda: load_iris().data, 3, -180.185),
        (lambda: load_r_dataset("MASS", "galaxies") / 1000, 3, -203.179),
        (lambda: load_r_dataset("MASS", "crabs", slice(1, 6)), 2, -1354.157),
    ],
    ids=["iris", "galaxies", "crabs"],
)
def test_published_optima(load_data, n_components, max_log_likelihood):
    x = load_data()
    log_likelihoods = [
        lg.EM(n_components, random_state=seed).fit(x).score(x) * len(x) for seed in range(20)
    ]
    assert np.sum(np.abs(np.subtract(log_likelihoods, max_log_likelihood)) < 1) >= 19


def test_small_low_variance_cluster_is_recovered_inside_large_cluster():
    n_recovered = 0
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(5200, 2))
        fitted = lg.EM(2, random_state=seed).fit(np.r_[noise[:5000], 1 + noise[5000:] / 10])
        n_recovered += fitted.mixture_.weights.min() == pytest.approx(200 / 5200, abs=0.01)
    assert n_recovered >= 19


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("convert", [np.asarray, lambda x: da.from_array(x, (30_000, -1))])
def test_small_distant_cluster_gets_separate_component(convert, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60_000, 6))
    distant_indices = rng.choice(60_000, 12, replace=False)
    x[::2] += 6
    x[distant_indices] = rng.normal(size=(12, 6)) - 30
    labels = lg.FactorEM(3, random_state=seed).fit(convert(x)).predict(x)
    assert set(np.flatnonzero(labels == labels[distant_indices[0]])) == set(distant_indices)


@parametrize_exact_estimators
def test_samples_are_not_clustered_by_missingness_pattern(make_estimator):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        labels = rng.integers(5, size=1000)
        x = 10 + 3 * rng.normal(size=(5, 12))[labels] + rng.normal(size=(1000, 12))
        x[:500, 6:] = np.nan
        assert (
            adjusted_rand_score(labels, make_estimator(5, random_state=seed).fit_predict(x)) > 0.93
        )


@parametrize_exact_estimators
def test_components_do_not_collapse_on_single_cluster(make_estimator):
    x = make_mixture_data(400, 20, n_components=1)[0]
    assert (
        min(make_estimator(2, random_state=seed).fit(x).mixture_.weights.min() for seed in range(8))
        > 0.01
    )


def test_large_overlapping_clusters_do_not_stop_em_early():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 2)) + rng.choice([-1.5, 1.5], (100_000, 1)) * [1, 0]
    means = to_reference(lg.EM(2, random_state=0).fit(x)).components.mean
    np.testing.assert_allclose(np.abs(means), [[1.5, 0]] * 2, atol=0.02)


@ignore_convergence_warning
@parametrize_estimators
def test_repeated_single_iteration_warm_starts_converge(make_estimator):
    x = make_mixture_data(300, separation=1)[0]
    fitted = make_estimator(2, init="random", max_iter=1, warm_start=True)
    assert any(fitted.fit(x).converged_ for _ in range(100))
    assert (
        fitted.score(x) > make_estimator(2, init=fitted.mixture_, tol=1e-9).fit(x).score(x) - 0.01
    )


@except_jax
@parametrize_exact_estimators
@parametrize_missing
def test_init_labels_order_components_by_sorted_label(backend, make_estimator, missing_fraction):
    x, labels = make_mixture_data(n_components=3, missing_fraction=missing_fraction)
    for init in (np.array(["c", "a", "b"])[labels].tolist(), backend.array((labels + 2) % 3)):
        actual = make_estimator("auto", init=init).fit_predict(backend.array(x))
        np.testing.assert_array_equal(backend.numpy(actual), (labels + 2) % 3)


@ignore_convergence_warning
def test_init_labels_give_class_moments_in_memory_and_on_dask():
    x, labels = make_mixture_data(separation=100)
    components = ReferenceGaussian(
        *(
            np.stack([compute_moment(x[labels == k]) for k in (0, 1)])
            for compute_moment in (
                lambda data: data.mean(0),
                lambda data: np.cov(data.T, bias=True),
            )
        )
    )
    for data, init in ((x, pd.Series(labels == 1)), (da.from_array(x, 50), da.from_array(labels))):
        fitted = lg.EM(2, init=init, shrinkage=0, max_iter=1).fit(data)
        assert_same_distribution(fitted, ReferenceMixture(np.log([0.5, 0.5]), components), 1e-9)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ([0, 1], "one label for each of 120 rows"),
        ([0, 1, 2] * 40, "n_components=2 different labels, got 3"),
        ([0, np.nan] * 60, "none missing"),
        (["a", None] * 60, "none missing"),
    ],
)
def test_invalid_init_labels_raise(init, message):
    with pytest.raises(ValueError, match=message):
        lg.EM(2, init=init).fit(make_mixture_data()[0])


@except_jax
def test_tied_covariance_agrees_with_scikit_learn(backend):
    x = make_mixture_data(300, dim=3, n_components=3)[0]
    reference = GaussianMixture(3, covariance_type="tied", reg_covar=0, tol=1e-12, random_state=0)
    reference.set_params(means_init=[x[k::3].mean(0) for k in range(3)])
    actual = lg.EM(3, tied=True, tol=1e-12, random_state=0).fit(backend_x := backend.array(x))
    assert actual.bic(backend_x) == pytest.approx(reference.fit(x).bic(x))
    np.testing.assert_allclose(
        to_reference(actual).components.cov, [reference.covariances_] * 3, rtol=1e-4
    )


@except_jax
def test_isotropic_noise_is_probabilistic_pca(backend):
    x = make_mixture_data(300, n_components=1)[0]
    fitted = lg.FactorEM(1, 2, noise="isotropic", random_state=0).fit(backend_x := backend.array(x))
    np.testing.assert_allclose(
        to_reference(fitted).cov, PCA(2).fit(x).get_covariance() * 299 / 300, 1e-4
    )
    assert fitted.aic(backend_x) == pytest.approx(2 * (6 + 11 + 1) - 600 * fitted.score(backend_x))


@parametrize_missing
def test_shared_noise_is_recovered_and_preserved_by_partial_fit(missing_fraction):
    x = make_mixture_data(4000, 10, missing_fraction=missing_fraction)[0]
    unconstrained_components = lg.FactorEM(2, 2, random_state=0).fit(x).mixture_.components
    shared_fit = (
        lg.FactorEM(2, 2, noise="shared", random_state=0).fit(x[:2000]).partial_fit(x[2000:])
    )
    first_diag, second_diag = (component.diag for component in shared_fit.mixture_.components)
    np.testing.assert_allclose(first_diag, second_diag, rtol=1e-12)
    np.testing.assert_allclose(
        first_diag,
        np.mean([component.diag for component in unconstrained_components], axis=0),
        rtol=0.1,
    )
    assert (np.diff(shared_fit.history_) >= 0).all()


@pytest.mark.parametrize(("n_components", "rank"), [(1, 0), (1, 5), (3, 2), (5, 1), (7, 3)])
def test_auto_selects_true_n_components_and_rank(n_components, rank):
    x = make_mixture_data(200 * n_components, 16, n_components, rank, seed=n_components)[0]
    fitted = lg.FactorEM("auto", "auto", random_state=0).fit(x)
    assert (fitted.n_components_, fitted.rank_) == (n_components, rank)
    assert (len(fitted.mixture_.components), fitted.mixture_.components[0].rank) == (
        n_components,
        rank,
    )


@parametrize_estimators
@pytest.mark.parametrize("input_format", ["backend", "missing and weights", "dask"])
def test_auto_selects_true_n_components(backend, make_estimator, input_format):
    if (input_format != "backend" and backend.name != "numpy") or backend.name == "jax":
        pytest.skip("one backend covers these forms, and JAX would compile every size")
    x = make_mixture_data(
        150,
        4,
        n_components=3,
        rank=1,
        separation=10,
        missing_fraction=0.1 * ("missing" in input_format),
    )[0]
    data = da.from_array(x, 40) if input_format == "dask" else backend.array(x)
    weights = 1 + np.arange(150) % 2 if "weights" in input_format else None
    assert make_estimator("auto").fit(data, sample_weight=weights).n_components_ == 3


def test_partial_fit_and_warm_start_keep_selected_n_components_and_rank():
    x = make_mixture_data(900, 10, n_components=3)[0]
    fitted = lg.FactorEM("auto", "auto", warm_start=True, random_state=0).partial_fit(x[:450])
    for method in (fitted.partial_fit, fitted.fit):
        assert (method(x[450:]).n_components_, fitted.rank_) == (3, 2)
