"""Truncated EM scores each sample against a few components, with negligible loss of fit."""

import functools
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    compute_observed_logpdf,
    ignore_convergence_warning,
    ignore_degeneracy_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
    to_reference,
)

N_COMPONENTS = 50


def make_cluster_data(dim=6, samples_per_cluster=40, **options):
    return make_mixture_data(
        N_COMPONENTS * samples_per_cluster,
        dim,
        N_COMPONENTS,
        rank=1,
        **{"separation": 30} | options,
    )


def has_monotonic_history(fitted):
    return (np.diff(fitted.history_) >= 0).all()


@pytest.mark.slow_on_jax
@parametrize_exact_estimators
@pytest.mark.parametrize("missing_fraction", [0, 0.05], ids=["complete", "missing"])
def test_synthetic_clusters_are_recovered(backend, make_estimator, missing_fraction):
    if backend.name == "jax" and (missing_fraction or make_estimator.func is lg.EM):
        pytest.skip("JAX compiles every shape, and one case reaches the same calls")
    x, labels = make_cluster_data(missing_fraction=missing_fraction, samples_per_cluster=24)
    options = {} if backend.name == "numpy" else {"shrinkage": 1, "tol": 10}
    fitted = make_estimator(N_COMPONENTS, **options).fit(backend.array(x))
    assert adjusted_rand_score(labels, backend.numpy(fitted.predict(backend.array(x)))) > 0.99
    assert has_monotonic_history(fitted)


@pytest.mark.parametrize(
    "make_estimator",
    [
        functools.partial(lg.EM, tied=True),
        functools.partial(lg.EM, df="fit"),
        functools.partial(lg.EM, n_init=2, init="k-means++"),
        functools.partial(lg.FactorEM, rank=0),
        functools.partial(lg.FactorEM, rank="auto"),
        functools.partial(lg.FactorEM, noise="shared", df=5),
        functools.partial(lg.FactorEM, noise="isotropic"),
        functools.partial(lg.PCAEM, rank=5),
    ],
    ids=lambda make_estimator: f"{make_estimator.func.__name__}{make_estimator.keywords}",
)
def test_every_model_family_recovers_clusters(make_estimator):
    x, labels = make_cluster_data(dim=40)
    fitted = make_estimator(N_COMPONENTS, random_state=0).fit(x.astype("float32"))
    assert adjusted_rand_score(labels, fitted.predict(x)) > 0.99
    assert fitted.mixture_.mean.dtype == np.float32


@ignore_convergence_warning
@parametrize_exact_estimators
@pytest.mark.parametrize("missing_fraction", [0, 0.1], ids=["complete", "missing"])
def test_objective_is_tight_lower_bound_on_log_likelihood(make_estimator, missing_fraction):
    x, labels = make_cluster_data(dim=4, separation=6, missing_fraction=missing_fraction)
    x, labels = (array[~np.isnan(x).all(axis=1)] for array in (x, labels))
    weights = 1 + np.arange(len(x)) % 3
    fitted = make_estimator(N_COMPONENTS, init=labels, shrinkage=0, max_iter=12).fit(
        x, sample_weight=weights
    )
    log_likelihood = np.average(compute_observed_logpdf(to_reference(fitted), x), weights=weights)
    assert log_likelihood - 0.02 < fitted.history_[-1] <= log_likelihood
    assert has_monotonic_history(fitted)


@ignore_convergence_warning
@pytest.mark.parametrize("separation", [0.5, 6], ids=["high overlap", "low overlap"])
def test_truncated_em_scores_as_high_as_exact_em(separation):
    x, labels = make_cluster_data(dim=3, samples_per_cluster=100, separation=separation)
    init = lg.EM(N_COMPONENTS, init=labels, shrinkage=0, max_iter=1).fit(x).mixture_
    reference_init = to_reference(init)
    reference = GaussianMixture(
        N_COMPONENTS,
        weights_init=reference_init.weights,
        means_init=reference_init.components.mean,
        precisions_init=np.linalg.inv(reference_init.components.cov),
        init_params="random",
        max_iter=8,
        tol=0,
    ).fit(x)
    actual = lg.EM(N_COMPONENTS, init=init, shrinkage=0, max_iter=8, tol=0, random_state=0).fit(x)
    assert actual.score(x) > reference.score(x) - 0.002


@ignore_convergence_warning
@parametrize_exact_estimators
def test_fit_is_independent_of_input_format_and_block_size(make_estimator, tmp_path, monkeypatch):
    x = make_cluster_data(separation=300)[0]
    weights = np.arange(len(x)) % 3

    def fit_mixture(data, weights=weights):
        options = {"init": make_initial_mixture(x, N_COMPONENTS), "shrinkage": 0, "max_iter": 3}
        return make_estimator(N_COMPONENTS, **options).fit(data, sample_weight=weights)

    expected = fit_mixture(x)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    assert_same_distribution(
        fit_mixture(np.load(tmp_path / "x.npy", mmap_mode="r")), expected, 1e-6
    )
    assert_same_distribution(fit_mixture(da.from_array(x, (700, 6))), expected, 1e-6)
    assert_same_distribution(fit_mixture(x.repeat(weights, 0), None), expected, 1e-6)
    monkeypatch.setattr("lrdgauss._backend.tuning.GROUPED_BLOCK_SIZE", 2**14)
    assert_same_distribution(fit_mixture(x), expected, 1e-6)


def test_default_fit_on_dask_recovers_clusters():
    x, labels = make_cluster_data()
    fitted = lg.FactorEM(N_COMPONENTS, random_state=0).fit(da.from_array(x, (700, 6)))
    assert adjusted_rand_score(labels, fitted.predict(x)) > 0.99


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e8)])
def test_score_is_equivariant_to_scale_and_offset(scale, offset):
    x = make_cluster_data(separation=6)[0]
    original, transformed = (
        lg.FactorEM(N_COMPONENTS, random_state=0).fit(data) for data in (x, scale * x + offset)
    )
    actual = transformed.score(scale * x + offset) + 6 * np.log(scale)
    assert actual == pytest.approx(original.score(x), abs=0.01)


@ignore_convergence_warning
def test_candidates_are_ranked_in_float64_when_factors_are_large():
    x, labels = make_cluster_data(separation=3, samples_per_cluster=100)
    x += 1e4 * np.random.default_rng(0).normal(size=(len(x), 1))
    fitted = lg.FactorEM(N_COMPONENTS, 2, init=labels, shrinkage=0, max_iter=5, random_state=0).fit(
        x
    )
    assert fitted.score(x) - 0.02 < fitted.history_[-1]


def test_warm_start_and_partial_fit_continue_from_previous_fit():
    x = np.random.default_rng(0).permutation(make_cluster_data(separation=4)[0])
    fitted = lg.EM(N_COMPONENTS, warm_start=True, random_state=0).fit(x)
    first_objective = fitted.history_[-1]
    assert fitted.fit(x).history_[-1] >= first_objective
    assert fitted.fit(x[::2]).partial_fit(x[1::2]).score(x) > first_objective - 0.5


@parametrize_estimators
@pytest.mark.parametrize("n_distinct", [1, 20])
def test_more_components_than_distinct_rows(make_estimator, n_distinct):
    x = np.tile(make_cluster_data()[0][:n_distinct], (60, 1))
    with pytest.warns(ConvergenceWarning, match="cannot determine"):
        fitted = make_estimator(N_COMPONENTS).fit(x)
    assert np.isfinite(fitted.score(x))
    assert np.count_nonzero(fitted.mixture_.weights) <= n_distinct


@ignore_degeneracy_warning
@parametrize_exact_estimators
def test_as_many_components_as_rows(make_estimator):
    x = make_cluster_data()[0]
    assert np.isfinite(make_estimator(N_COMPONENTS).fit(x[:N_COMPONENTS]).score(x))


@ignore_degeneracy_warning
@pytest.mark.usefixtures("_limit_to_one_thread")
def test_peak_memory_is_below_n_samples_times_n_components():
    x = make_mixture_data(40_000, 4, 1000, rank=1, separation=100)[0]
    tracemalloc.start()
    lg.FactorEM(1000, 1, tol=1, random_state=0).fit(x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40_000 * 1000
