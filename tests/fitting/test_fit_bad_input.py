"""Every invalid argument to an estimator raises an error that names it."""

import numpy as np
import pytest
import scipy.sparse

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
)
from tests.support.structures import except_jax

pytestmark = except_jax
X = make_mixture_data(20)[0]


def make_data_containing(*values):
    x = X.copy()
    x[3, : len(values)] = values
    return x


@parametrize_estimators
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (make_data_containing(np.inf), "infinity"),
        (make_data_containing(-np.inf, np.nan), "infinity"),
        (make_data_containing(1e200), "overflow"),
        (X[:, 0], "2D array|rows, columns"),
        (X[None], "dim 3|rows, columns"),
        (X[:0], "0 sample|rows, columns"),
        (X[:, :0], "0 feature|rows, columns"),
        (X[:1], "n_components=2 needs at least as many rows"),
        (X * np.nan, "no observed value"),
        (X * [1, 1, np.nan, 1, 1, 1], r"column\(s\) \[2\]"),
    ],
)
def test_invalid_data_raises(backend, make_estimator, x, message):
    with pytest.raises(ValueError, match=message):
        make_estimator(2).fit(backend.array(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (None, "X must"),
        (scipy.sparse.csr_array(X), "[Ss]parse"),
        (X + 1j, "[Cc]omplex"),
        ([["a", "b"]], "string"),
        ([[1, 2], [3]], "inhomogeneous"),
    ],
)
def test_input_that_is_not_a_dense_real_matrix_raises(x, message):
    for method in lg.EM().fit, lg.EM().fit(X).score_samples:
        with pytest.raises((TypeError, ValueError), match=message):
            method(x)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([-1] + [1] * 19, "sample_weight must not be negative"),
        ([0] * 20, "sample_weight must not be all zero"),
        ([np.nan] + [1] * 19, "sample_weight must be finite"),
        ([np.inf] + [1] * 19, "sample_weight must be finite"),
        ([1] * 19, r"sample_weight must have shape \(20,\)"),
        ([1] + [0] * 19, "rows of positive weight, got 1"),
    ],
)
def test_invalid_sample_weight_raises(backend, weights, message):
    with pytest.raises(ValueError, match=message):
        lg.EM(2).fit(backend.array(X), sample_weight=backend.array(weights))


@pytest.mark.parametrize("make_estimator", [lg.FactorEM, lg.PCAEM])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("n_components", 1.5),
        ("rank", -1),
        ("rank", None),
        ("max_iter", 0),
        ("n_init", 0),
        ("tol", -1),
        ("tol", np.nan),
        ("shrinkage", "1"),
        ("shrinkage_target", "identity"),
        ("n_components", "best"),
        ("init", None),
        ("init", "kmeans"),
        ("init", X),
        ("random_state", "seed"),
        ("random_state", -1),
        ("warm_start", "no"),
        ("progress", "no"),
    ],
)
def test_invalid_option_raises(make_estimator, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        make_estimator(**{name: value}).fit(X)


def test_invalid_noise_or_tied_raises():
    with pytest.raises(ValueError, match="noise must be one of"):
        lg.FactorEM(noise="spherical").fit(X)
    with pytest.raises(TypeError, match="tied must be True or False"):
        lg.EM(tied="yes").fit(X)


def test_init_with_wrong_dim_or_rank_raises():
    with pytest.raises(ValueError, match="2 components of dim 6"):
        lg.EM(2, init=make_initial_mixture(X[:, :5])).fit(X)
    with pytest.raises(ValueError, match="of rank 1"):
        lg.FactorEM(2, 1, init=make_initial_mixture(X)).fit(X)


@pytest.mark.parametrize("method", ["score", "score_samples", "predict", "predict_proba", "bic"])
def test_scoring_invalid_data_raises(backend, method):
    bound_method = getattr(lg.EM().fit(backend.array(X)), method)
    with pytest.raises(ValueError, match="infinity"):
        bound_method(backend.array(make_data_containing(np.inf)))
    with pytest.raises(ValueError, match="expecting 6 features"):
        bound_method(backend.array(X[:, :5]))


@pytest.mark.only("strict", "torch", "cupy", "jax")
def test_mixed_backends_raise(backend):
    backend_x = backend.array(X)
    fitted = lg.EM().fit(X)
    for call in (
        lambda: lg.EM().fit(backend_x, sample_weight=np.ones(20)),
        lambda: lg.EM(2, init=make_initial_mixture(X)).fit(backend_x),
        lambda: fitted.score(backend_x),
        lambda: fitted.predict(backend_x),
        lambda: fitted.partial_fit(backend_x),
    ):
        with pytest.raises(TypeError, match="mixed backends"):
            call()
