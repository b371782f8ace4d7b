"""Defaults give a finite, usable model on data that has no maximum-likelihood fit."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    add_missing,
    ignore_degeneracy_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
    to_reference,
)
from tests.support.structures import except_jax

pytestmark = [except_jax, ignore_degeneracy_warning]
X = make_mixture_data(40, 5)[0]
DEGENERATE_DATASETS = {
    "constant columns": np.c_[X[:, :3], np.zeros(40), np.full(40, 7.1)],
    "constant within clusters": np.c_[X[:, :4], np.arange(40) % 2],
    "duplicate rows": np.tile(X[:2], (20, 1)),
    "one distinct row": np.tile(X[:1], (40, 1)),
    "zeros": np.zeros((40, 5)),
    "duplicate columns": X[:, [0, 0, 1, 1, 2]],
    "rank one": np.outer(X[:, 0], [1, 2, 3, 4, 5]),
    "fewer rows than columns": 300 + 50 * X[:3],
    "outlier": np.r_[X[1:], 1e6 * X[:1]],
    "mixed units": X * [1e-7, 1e-3, 1, 1e3, 1e7],
}


def check_usable(backend, fitted, x, dtype):
    mixture = fitted.mixture_
    results = fitted.score_samples(x), mixture.sample(3, rng=0), *mixture.impute(x)
    for result in map(backend.numpy, results):
        assert result.dtype == dtype
        assert np.isfinite(result).all()
    np.testing.assert_allclose(backend.numpy(fitted.predict_proba(x)).sum(1), 1, rtol=1e-5)
    assert fitted.converged_
    assert (np.diff(fitted.history_) >= 0).all()


@parametrize_estimators
@pytest.mark.parametrize("dataset_name", DEGENERATE_DATASETS)
@pytest.mark.parametrize(("n_components", "dtype"), [(1, "float32"), (3, "float64")])
def test_degenerate_data_gives_finite_model(
    backend, make_estimator, dataset_name, n_components, dtype
):
    x = backend.array(DEGENERATE_DATASETS[dataset_name], dtype)
    check_usable(backend, make_estimator(n_components).fit(x), x, dtype)


@pytest.mark.only("numpy")
@parametrize_estimators
@pytest.mark.parametrize("dataset_name", DEGENERATE_DATASETS)
@pytest.mark.parametrize(("n_components", "dtype"), [(1, "float64"), (3, "float32")])
def test_degenerate_data_with_missing_values_and_weights_gives_finite_model(
    backend, make_estimator, dataset_name, n_components, dtype
):
    x = backend.array(add_missing(DEGENERATE_DATASETS[dataset_name], 0.1), dtype)
    weights = (np.arange(len(x)) + 1) % 4
    check_usable(backend, make_estimator(n_components).fit(x, sample_weight=weights), x, dtype)


@pytest.mark.parametrize("make_estimator", [lg.FactorEM, lg.PCAEM])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n_components", "n_samples"), [(1, 1), (1, 3), (2, 40)])
def test_rank_above_dim_gives_finite_model(backend, make_estimator, dtype, n_components, n_samples):
    x = backend.array(X[:n_samples], dtype)
    check_usable(backend, make_estimator(n_components, 9, random_state=0).fit(x), x, dtype)


@parametrize_estimators
@pytest.mark.parametrize("shrinkage", [0, 1, "auto"])
def test_empty_component_gives_finite_model(backend, make_estimator, shrinkage):
    distant_init = make_initial_mixture(
        X + 1e4 * (np.arange(40) % 2)[:, None], to_backend=backend.array
    )
    x = backend.array(X)
    fitted = make_estimator(2, init=distant_init, shrinkage=shrinkage, tol=1e-9).fit(x)
    check_usable(backend, fitted, x, "float64")
    np.testing.assert_allclose(to_reference(fitted).mean, X.mean(0), atol=1e-9)


@parametrize_estimators
@pytest.mark.parametrize("n_components", [1, 2])
def test_floored_marks_only_the_constant_column(backend, make_estimator, n_components):
    x = np.c_[make_mixture_data(400, 8, n_components)[0], np.full(400, 3.0)]
    floored = backend.numpy(make_estimator(n_components).fit(backend.array(x)).floored_)
    assert floored.tolist() == [[False] * 8 + [True]] * n_components


@parametrize_exact_estimators
def test_small_components_do_not_overfit(backend, make_estimator):
    x = make_mixture_data(636, 15, n_components=3)[0]
    train = backend.array(x[:36])
    test = backend.array(x[36:])
    shrunk_score, unshrunk_score = (
        make_estimator(3, shrinkage=shrinkage).fit(train).score(test) for shrinkage in ("auto", 0)
    )
    assert shrunk_score > unshrunk_score
    assert shrunk_score > make_estimator(1).fit(train).score(test)


@pytest.mark.parametrize("dim", [12, 150])
@pytest.mark.parametrize("scale", [1e9, 1e13])
def test_large_scale_column_preserves_other_principal_axes(dim, scale):
    """The column takes one axis. The others are the axes of the residuals regressed on it."""
    x = make_mixture_data(2000, dim, n_components=1, rank=3)[0]
    centered = x - x.mean(0)
    residual = (
        centered[:, 1:]
        - np.outer(centered[:, 0], centered[:, 0] @ centered[:, 1:]) / (centered[:, 0] ** 2).sum()
    )
    axes = np.linalg.svd(residual, full_matrices=False)[2][:2]
    x[:, 0] *= scale
    actual = lg.PCAEM(1, 3, random_state=0).fit(x).mixture_.components[0].diag
    np.testing.assert_allclose(actual[1:], (residual - residual @ axes.T @ axes).var(0), rtol=2e-3)
