"""Invalid input raises an error that names the argument and the problem."""

import types

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss import LinearGaussian, LRDMvNormal, Mixture, MvNormal
from tests.support.structures import except_jax

NAN = float("nan")
INF = float("inf")
EYE, ONES = [[1, 0], [0, 1]], [[1], [1]]

# Each entry is a message pattern and a function of the `data` fixture.
VALUE_ERRORS = [
    ("cov must be symmetric", lambda data: MvNormal(data.zeros, [[2, 1.5], [0, 2]])),
    ("cov must be symmetric", lambda data: MvNormal(data.zeros, [[2e-30, 1e-30], [0, 2e-30]])),
    ("cov must be positive definite", lambda data: MvNormal(data.zeros, [[1, 2], [2, 1]])),
    ("cov must be positive definite", lambda data: MvNormal(data.zeros, [EYE, [[-1, 0], [0, 1]]])),
    ("singular", lambda data: MvNormal(data.zeros, [[1, 1], [1, 1]])),
    ("singular", lambda data: MvNormal(data.zeros, np.outer([0.1, 0.7], [0.1, 0.7]).tolist())),
    ("cov must be finite", lambda data: MvNormal(data.zeros, [[NAN, 0], [0, 1]])),
    ("mean must be finite", lambda data: MvNormal(data.array([INF, 0]), EYE)),
    ("mean must have shape", lambda data: MvNormal(data.array(0), EYE)),
    ("at least one coordinate", lambda data: MvNormal(data.array([]), EYE)),
    (r"cov must have shape \(..., 2, 2\), got \(2,\)", lambda data: MvNormal(data.zeros, [1, 1])),
    ("cov must be a rectangular", lambda data: MvNormal(data.zeros, [[1, 0], [1]])),
    ("must broadcast", lambda data: MvNormal(data.batch.mean, [EYE, EYE])),
    (
        "precision must be positive",
        lambda data: MvNormal.from_precision(data.zeros, [[1, 2], [2, 1]]),
    ),
    ("lower triangular", lambda data: MvNormal.from_cholesky(data.zeros, [[1, 1], [0, 1]])),
    ("positive diagonal", lambda data: MvNormal.from_cholesky(data.zeros, [[1, 0], [1, 0]])),
    ("diag must not be negative", lambda data: LRDMvNormal(data.zeros, ONES, [1, -1e-30])),
    ("diag must be finite", lambda data: LRDMvNormal(data.zeros, ONES, [1, INF])),
    ("factor must be finite", lambda data: LRDMvNormal(data.zeros, [[1], [NAN]], 1)),
    ("factor must have shape", lambda data: LRDMvNormal(data.zeros, [1, 1], 1)),
    ("diag must have shape", lambda data: LRDMvNormal(data.zeros, ONES, [1, 1, 1])),
    ("singular", lambda data: LRDMvNormal(data.zeros, ONES, 0)),
    ("singular", lambda data: LRDMvNormal(data.zeros, [[0], [1]], [0, 1])),
    ("singular", lambda data: LRDMvNormal(data.zeros, [[0.1, 0.3], [0.2, 0.6]], 0)),
    (
        "semidefinite",
        lambda data: LRDMvNormal.from_factor_model(data.zeros, EYE, [[1, 2], [2, 1]], 1),
    ),
    ("semidefinite", lambda data: LRDMvNormal.from_factor_model(data.zeros, ONES, [[-1e-30]], 1)),
    (
        "loadings must be",
        lambda data: LRDMvNormal.from_factor_model(data.zeros, [[NAN], [1]], [[1]], 1),
    ),
    ("rank of at least 1", lambda data: LRDMvNormal(data.zeros, [[], []], 1).latent([0, 0])),
    ("x must have shape", lambda data: data.gaussian.logpdf(0)),
    ("must broadcast", lambda data: data.batch.logpdf(EYE)),
    ("observed must have shape", lambda data: data.gaussian.logpdf([0, 0], [True])),
    ("must not hold infinity", lambda data: data.gaussian.impute([INF, NAN])),
    ("keep must be distinct", lambda data: data.gaussian.marginal([1, -1])),
    ("at least one coordinate", lambda data: data.gaussian.marginal([])),
    ("at least one coordinate", lambda data: data.gaussian.condition([0, 1], [0, 0])),
    ("one-dimensional", lambda data: data.gaussian.marginal([[0]])),
    ("overlap", lambda data: data.gaussian.condition([0], [0], keep=[0, 1])),
    ("values must have shape", lambda data: data.gaussian.condition([0], [0, 0])),
    ("values must be finite", lambda data: data.gaussian.condition([0], [NAN])),
    ("linearly independent", lambda data: data.gaussian.affine([[0.1, 0.3], [0.2, 0.6]])),
    ("linearly independent", lambda data: data.gaussian.affine([0, 0])),
    ("A must have 1 to 2 rows", lambda data: data.gaussian.affine([*EYE, [1, 1]])),
    ("b must have shape", lambda data: data.gaussian.affine(EYE, [1, 2, 3])),
    ("k must be from 1 to 2", lambda data: data.gaussian.principal_axes(3)),
    ("probability", lambda data: data.gaussian.ellipse(1)),
    ("2 dimensions", lambda data: data.gaussian.marginal(0).ellipse(0.5).boundary()),
    ("shape must be at least 0", lambda data: data.gaussian.sample(-1)),
    ("rng must be", lambda data: data.gaussian.sample(rng=-1)),
    ("rng must be", lambda data: data.gaussian.sample(rng=2**64)),
    ("backend must be one of", lambda data: data.gaussian.to("fortran")),
    ("weights must not be negative", lambda data: Mixture([1, 1, -1], data.batch)),
    ("weights must not all be zero", lambda data: Mixture([0, 0, 0], data.batch)),
    ("weights must be finite", lambda data: Mixture([1, 1, NAN], data.batch)),
    ("weights must have shape", lambda data: Mixture([1, 1], data.batch)),
    ("components must be several", lambda data: Mixture([1], data.gaussian)),
    ("one or more Gaussians", lambda data: Mixture([], [])),
    ("of one dim", lambda data: Mixture([1, 1], [data.gaussian, data.gaussian.marginal(0)])),
    ("same dim", lambda data: lg.kl_divergence(data.gaussian, data.gaussian.marginal(0))),
    ("A must have shape", lambda data: LinearGaussian([[1, 1]], data.gaussian)),
    ("A must be finite", lambda data: LinearGaussian([[1], [NAN]], data.gaussian)),
    (
        "prior must have dim 1",
        lambda data: LinearGaussian(ONES, data.gaussian).predict(data.gaussian),
    ),
    (
        "y must have shape",
        lambda data: LinearGaussian(EYE, data.gaussian).posterior(data.gaussian, [1]),
    ),
    (
        "y must not hold inf",
        lambda data: LinearGaussian(EYE, data.gaussian).posterior(data.gaussian, [1, np.inf]),
    ),
    ("must broadcast", lambda data: LinearGaussian(EYE, data.gaussian).posterior(data.batch, EYE)),
]
TYPE_ERRORS = [
    ("mean must hold real", lambda data: MvNormal(data.array([0, 0], complex), EYE)),
    ("x must hold real", lambda data: data.gaussian.logpdf([1j, 0])),
    ("x must hold numbers", lambda data: data.gaussian.logpdf(["a", "b"])),
    ("x must hold numbers", lambda data: data.gaussian.logpdf(None)),
    ("observed must be a boolean", lambda data: data.gaussian.logpdf([0, 0], [0, 1])),
    ("keep must be integers", lambda data: data.gaussian.marginal([0.0])),
    ("shape must be an integer", lambda data: data.gaussian.sample(2.0)),
    ("shape must be an integer", lambda data: data.gaussian.sample(data.array(2.5))),
    ("rng must be", lambda data: data.gaussian.sample(rng="seed")),
    ("probability must be a number", lambda data: data.gaussian.ellipse("most")),
    ("dtype must be", lambda data: data.gaussian.to(dtype="int32")),
    ("backend must be", lambda data: data.gaussian.to(3)),
    ("out ", lambda data: data.gaussian.sample(out=data.array([0, 0], "float32"))),
    ("no constructor", lambda data: lg.Gaussian()),
    ("no constructor", lambda data: lg.Gaussian(data.zeros, EYE)),
    ("components must be Gaussians", lambda data: Mixture([1], [data.zeros])),
    ("components must be Gaussians", lambda data: Mixture([1], Mixture([1], [data.gaussian]))),
    (
        "q must be a Gaussian",
        lambda data: lg.kl_divergence(data.gaussian, Mixture([1], [data.gaussian])),
    ),
    ("noise must be a Gaussian", lambda data: LinearGaussian(EYE, EYE)),
    ("prior must be a Gaussian", lambda data: LinearGaussian(EYE, data.gaussian).joint(data.zeros)),
]
INDEX_ERRORS = [
    ("keep has index 2", lambda data: data.gaussian.marginal(data.array([2], int))),
    ("given has index -3", lambda data: data.gaussian.condition([-3], [0])),
    ("mask must have length 2", lambda data: data.gaussian.marginal([True])),
]
ERRORS = [
    pytest.param(error_type, message, call, id=message)
    for error_type, entries in {
        ValueError: VALUE_ERRORS,
        TypeError: TYPE_ERRORS,
        IndexError: INDEX_ERRORS,
    }.items()
    for message, call in entries
]


@pytest.fixture
def data(backend):
    """Valid inputs of dim 2: `zeros`, a `gaussian`, a `batch` of three, and an `array` factory."""
    to_backend = backend.array
    zeros = backend.array([0, 0])
    batch = MvNormal(to_backend(np.zeros((3, 2))), EYE)
    return types.SimpleNamespace(
        array=to_backend, zeros=zeros, gaussian=LRDMvNormal(zeros, ONES, 1), batch=batch
    )


@pytest.mark.parametrize(("error_type", "message", "call"), ERRORS)
def test_invalid_input_raises_descriptive_error(data, backend, error_type, message, call):
    with pytest.raises(error_type, match=message):
        call(data)


@except_jax
def test_sample_rejects_out_with_wrong_shape(data, backend):
    with pytest.raises(ValueError, match=r"out must have shape \(4, 2\), got \(3, 2\)"):
        data.gaussian.sample(4, out=data.array(np.zeros((3, 2))))


@pytest.mark.only("strict", "cupy", "torch", "jax")
def test_mixed_backends_raise_type_error(data, backend):
    numpy_gaussian = MvNormal([0, 0], EYE)
    for call in (
        lambda: MvNormal(data.zeros, np.eye(2)),
        lambda: data.gaussian.logpdf(np.zeros(2)),
        lambda: numpy_gaussian.logpdf(data.zeros),
        lambda: numpy_gaussian.logpdf([0, 0], data.zeros == 0),
        lambda: Mixture([1, 1], [data.gaussian, numpy_gaussian]),
        lambda: lg.kl_divergence(data.gaussian, numpy_gaussian),
        lambda: LinearGaussian(EYE, data.gaussian).predict(numpy_gaussian),
    ):
        with pytest.raises(TypeError, match="mixed backends"):
            call()
