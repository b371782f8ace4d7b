"""JAX's strict promotion modes, and abstract results of `eval_shape`."""

import contextlib

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.operation_catalog import build_operation_catalog
from tests.support.structures import Case

pytestmark = pytest.mark.only("jax")
KINDS = ["cov", "low_rank", "posterior", "singular", "student", "cov+low_rank", "student*"]


@pytest.fixture
def jax():
    import jax

    return jax


@contextlib.contextmanager
def enable_strict_promotion(jax):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
        assert jax.config.jax_numpy_rank_promotion == "raise"
        assert jax.config.jax_numpy_dtype_promotion == "strict"


def make_distribution(case, kind):
    if kind == "singular":
        return lg.MvNormal(
            case.to_backend([0] * case.dim), np.eye(case.dim).tolist(), allow_singular=True
        )
    if kind == "student":
        return lg.StudentT(case.build_distribution("low_rank")[0], 5)
    if kind == "student*":
        return lg.Mixture([1, 2], [make_distribution(case, "student") for _ in range(2)])
    return case.build_distribution(kind)[0]


@pytest.mark.parametrize("kind", ["student", "cov+low_rank"])
def test_operations_trace_under_strict_promotion(backend, jax, kind):
    """Promotion depends only on shapes and dtypes, so tracing suffices."""

    def run_operations():
        case = Case(backend, dtype="float32")
        distribution = make_distribution(case, kind)
        operations = build_operation_catalog(case, distribution)
        if kind == "student":  # LinearGaussian has no closed form for a Student-t prior.
            del operations["predict"], operations["joint"], operations["posterior"]
        results = [call() for call in operations.values()]
        results += [distribution.mean, distribution.interval(0.9), distribution.to(dtype="float64")]
        if isinstance(distribution, lg.Mixture):
            results += [distribution.weights, distribution.components[0]]
        return results

    with enable_strict_promotion(jax):
        assert jax.eval_shape(run_operations)[0].dtype == np.float32


def test_value_and_gradient_under_strict_promotion(backend, jax):
    def compute_logpdf(mean):
        gaussian = lg.LRDMvNormal(mean, [[1], [2], [1]], 1)
        return lg.Mixture([1, 3], [gaussian, gaussian]).logpdf([[1, 2, 1]] * 2).sum()

    with enable_strict_promotion(jax):
        value, gradient = jax.jit(jax.value_and_grad(compute_logpdf))(backend.array([0, 0, 0]))
    Case(backend).assert_close(value, -3 * np.log(2 * np.pi) - np.log(7) - 6 / 7)
    Case(backend).assert_close(gradient, np.array([2, 4, 2]) / 7)


@pytest.mark.parametrize("kind", KINDS)
def test_repr_of_eval_shape_result(backend, jax, kind):
    traced_reprs = []

    def build_and_record_repr():
        distribution = make_distribution(Case(backend), kind)
        traced_reprs.append(repr(distribution))
        return distribution

    assert [repr(jax.eval_shape(build_and_record_repr))] == traced_reprs


def test_repr_of_abstract_model_and_ellipse(backend, jax):
    noise = lg.MvNormal(backend.array([0, 0]), [[1, 0], [0, 1]])
    model = jax.eval_shape(lg.LinearGaussian, backend.array(np.ones((2, 3))), noise)
    assert repr(model).startswith("LinearGaussian(A of shape (2, 3), noise=MvNormal(dim=2,")
    assert "shape=(2, 2)" in repr(jax.eval_shape(lambda noise: noise.ellipse(0.5), noise))
