"""Accepted input types, and the independence of distributions from their inputs' memory."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, get_variance
from tests.support.structures import STRUCTURES, Case, except_jax

MEAN = np.array([1, 2])
COV = np.array([[2, 1], [1, 3]])
X = np.array([[0, 1], [4, 2], [3, 3]])
KINDS = [*STRUCTURES, "low_rank*"]


def make_read_only(array):
    return np.broadcast_to(array.astype(float), array.shape)


def to_pandas(array):
    return pd.Series(array) if array.ndim == 1 else pd.DataFrame(array)


CONVERTERS = {
    "list": np.ndarray.tolist,
    "integers": lambda a: a.astype(np.uint8),
    "pandas": to_pandas,
    "nullable": lambda a: to_pandas(a).astype("Int64"),
    "masked": np.ma.masked_array,
    "strided": lambda a: np.repeat(a.astype(float)[..., ::-1], 2, axis=-1)[..., ::-2],
    "big-endian": lambda a: a.astype(">f8"),
    "read-only": make_read_only,
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_host_input_types_give_float64_results(convert):
    factor = np.ones((2, 1), int)
    diag = np.array([1, 2])
    for gaussian in (
        lg.MvNormal(convert(MEAN), convert(COV)),
        lg.LRDMvNormal(convert(MEAN), convert(factor), convert(diag)),
    ):
        actual = gaussian.logpdf(convert(X))
        assert (type(actual), actual.dtype) == (np.ndarray, np.float64)
        np.testing.assert_allclose(actual, ReferenceGaussian(MEAN, COV).logpdf(X), rtol=1e-13)


@pytest.mark.parametrize("form", ["list", "pandas", "nullable"])
def test_lists_and_pandas_adopt_backend_and_dtype_of_arrays(backend, form):
    case = Case(backend, dtype="float32")
    gaussian = lg.MvNormal(case.to_backend(MEAN), CONVERTERS[form](COV))
    if form == "nullable":
        case.dtype = backend.numpy(gaussian.logpdf(CONVERTERS[form](X))).dtype.name
    case.assert_close(gaussian.logpdf(CONVERTERS[form](X)), ReferenceGaussian(MEAN, COV).logpdf(X))


def test_integer_and_mixed_precision_inputs_promote_to_float64(backend):
    case = Case(backend)
    expected = ReferenceGaussian(MEAN, COV).logpdf(X)
    gaussian = lg.MvNormal(backend.array(MEAN, int), backend.array(COV, int))
    case.assert_close(gaussian.logpdf(backend.array(X, int)), expected)
    float32_gaussian = lg.MvNormal(backend.array(MEAN, "float32"), backend.array(COV, "float32"))
    case.assert_close(float32_gaussian.logpdf(case.to_backend(X)), expected)
    case.assert_close(gaussian.logpdf(backend.array(X, "float32")), expected)


@pytest.mark.parametrize(
    "x",
    [
        np.ma.masked_array([[3, 9]], [[False, True]]),
        pd.DataFrame({"a": [3], "b": [pd.NA]}, dtype="Int64"),
        pd.DataFrame({"a": [3.0], "b": pd.array([pd.NA], dtype="Float64")}),
        [[3, None]],
    ],
)
def test_masked_entries_are_missing(x):
    np.testing.assert_allclose(lg.MvNormal(MEAN, COV).impute(x), [[[3, 3]], [[0, 2.5]]])


def test_marginal_accepts_indices_in_any_container(backend):
    gaussian = lg.MvNormal(backend.array([0, 1, 2, 3]), backend.array(np.eye(4)))
    mask = [False, True, False, True]
    forms = [[1, 3], (1, -1), slice(1, None, 2), range(1, 4, 2), mask, pd.Index([1, 3])]
    for keep in [*forms, np.uint8([1, 3]), backend.array([1, 3], int), backend.array(mask, bool)]:
        np.testing.assert_array_equal(backend.numpy(gaussian.marginal(keep).mean), [1, 3])
    np.testing.assert_array_equal(
        backend.numpy(gaussian.marginal(slice(None, None, -2)).mean), [3, 1]
    )
    np.testing.assert_array_equal(backend.numpy(gaussian.condition(0, 5, keep=-1).mean), [3])


def test_negative_int8_index_does_not_overflow():
    gaussian = lg.LRDMvNormal(np.arange(300), np.ones((300, 1)), 1)
    np.testing.assert_array_equal(gaussian.marginal(np.int8([-1, 5])).mean, [299, 5])


@pytest.mark.parametrize("kind", [*KINDS, "zero_diag"])
def test_nan_and_infinity_affect_only_their_own_sample(backend, kind):
    case = Case(backend)
    distribution, reference = case.build_distribution(kind)
    x = case.draw_normal(3, case.dim)
    finite_logpdf = reference.logpdf(x[2])
    x[0, 1] = np.nan
    x[1, 1] = -np.inf
    for observed in (None, [True] * case.dim):
        case.assert_close(
            distribution.logpdf(case.to_backend(x), observed), [np.nan, -np.inf, finite_logpdf]
        )


@pytest.mark.parametrize("kind", KINDS)
def test_overflowing_distance_gives_zero_density(backend, kind):
    case = Case(backend)
    x = case.draw_normal(3, case.dim) * 1e200
    case.assert_close(case.build_distribution(kind)[0].logpdf(case.to_backend(x)), [-np.inf] * 3)


@except_jax
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("kind", [*KINDS, "cholesky", "precision", "factor_model", "cov*"])
def test_distributions_share_no_memory_with_inputs_or_results(backend, kind, dtype):
    case = Case(backend, dtype=dtype)
    inputs = []

    def record_input(values):
        inputs.append((backend.array(values, dtype), np.array(values, dtype)))
        return inputs[-1][0]

    case.to_backend = record_input
    distribution, reference = case.build_distribution(kind)
    x = case.draw_normal(3, case.dim)
    A = case.draw_normal(2, case.dim)
    b = case.draw_normal(2)
    x_backend = record_input(x)
    transformed = distribution.affine(record_input(A), record_input(b))
    conditional = distribution.condition([0], x_backend[:, :1])
    results = [
        distribution.logpdf(x_backend),
        *distribution.impute(x_backend),
        distribution.sample(rng=0),
        distribution.cov(),
    ]
    for name in ("mean", "variance", "factor", "diag", "weights"):
        results.append(getattr(distribution, name, x_backend))
    if isinstance(distribution, lg.Gaussian):
        results += [
            distribution.cholesky(),
            distribution.logdet(),
            distribution.solve(x_backend),
            *distribution.ellipse(0.5),
        ]
    for array, original in inputs:
        np.testing.assert_array_equal(backend.numpy(array), original)
    for array in [*results, *(array for array, _ in inputs)]:
        if getattr(getattr(array, "flags", None), "writeable", True) and array.ndim:
            array[...] = 7.0
    case.assert_same_distribution(distribution, reference)
    case.assert_same_distribution(transformed, reference.affine(A, b))
    case.assert_same_distribution(
        conditional, reference.condition([0], x[:, :1], np.arange(1, case.dim))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_to_converts_backend_and_dtype(backend, kind):
    case = Case(backend)
    distribution, reference = case.build_distribution(kind)
    on_host = distribution.to("numpy", dtype="float32")
    assert (type(on_host), type(on_host.mean), on_host.mean.dtype) == (
        type(distribution),
        np.ndarray,
        np.float32,
    )
    np.testing.assert_allclose(on_host.variance, get_variance(reference), rtol=1e-6)
    case.assert_same_distribution(
        distribution.to("numpy").to(backend.xp, device=backend.device), reference
    )
    case.assert_same_distribution(copy.deepcopy(distribution), reference)
    float32_case = Case(backend, dtype="float32")
    float32_case.assert_close(distribution.to(dtype=backend.xp.float32).mean, reference.mean)
    case.assert_close(distribution.to(dtype=float).mean, reference.mean)


def test_linear_gaussian_pickle_round_trip(backend):
    case = Case(backend)
    noise, reference = case.build_distribution("cov")
    model = pickle.loads(pickle.dumps(lg.LinearGaussian(case.to_backend(np.eye(12)), noise)))
    case.assert_close(model.A, np.eye(12))
    case.assert_same_distribution(model.noise, reference)


def test_repr_shows_shape_dtype_and_backend(backend):
    gaussian = lg.LRDMvNormal(backend.array(np.zeros((2, 3)), "float32"), [[1]] * 3, 1)
    assert repr(gaussian).startswith("LRDMvNormal(dim=3, rank=1, batch_shape=(2,), dtype=float32")
    assert repr(lg.Mixture([1, 1], gaussian)).startswith(
        "Mixture(dim=3, components=2 x LRDMvNormal"
    )
    assert repr(lg.LinearGaussian([[1]] * 3, gaussian)).startswith(
        "LinearGaussian(A of shape (3, 1)"
    )
    assert ("backend=" in repr(gaussian)) == (backend.name != "numpy")
