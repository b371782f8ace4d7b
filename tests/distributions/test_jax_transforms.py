"""Distributions built inside JAX transforms, and passed to them as pytrees."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import lrdgauss as lg
from tests.support import reference_distributions
from tests.support.high_precision import (
    FACTOR_KINDS,
    assert_logpdf_close,
    compute_exact_logpdf,
    make_ill_conditioned_case,
)
from tests.support.operation_catalog import build_operation_catalog
from tests.support.structures import STRUCTURES, Case

pytestmark = pytest.mark.only("jax")
parametrize_structures = pytest.mark.parametrize("kind", [*STRUCTURES, "low_rank*"])


@pytest.fixture
def jax():
    import jax

    return jax


@parametrize_structures
def test_distribution_passes_through_jit(backend, jax, kind):
    case = Case(backend)
    distribution, reference = case.build_distribution(kind)
    x = case.draw_points(case.dim)

    @jax.jit
    def run_operations(argument, x, key):
        conditional = argument.condition([2, 0], x[:, :2])
        return argument.logpdf(x), argument.logpdf(x, x < 1), conditional, argument.sample(2, key)

    logpdf, masked_logpdf, conditional, draws = run_operations(
        distribution, case.to_backend(x), jax.random.key(0)
    )
    case.assert_close(logpdf, reference.logpdf(x))
    case.assert_close(
        masked_logpdf, reference_distributions.evaluate_with_missing(reference, x, x < 1)[0]
    )
    case.assert_same_distribution(
        conditional, reference.condition([2, 0], x[:, :2], [1, *range(3, case.dim)])
    )
    assert draws.shape == (2, case.dim)
    assert np.isfinite(draws).all()


@parametrize_structures
def test_closure_over_distribution_leaks_no_tracer(backend, jax, kind):
    case = Case(backend)
    distribution, reference = case.build_distribution(kind)
    x = case.draw_points(case.dim)
    uncached = jax.tree.map(lambda leaf: leaf, distribution)
    with jax.checking_leaks():
        case.assert_close(
            jax.jit(lambda x: uncached.logpdf(x))(case.to_backend(x)), reference.logpdf(x)
        )
    case.assert_close(uncached.logpdf(case.to_backend(x)), reference.logpdf(x))


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("scale", [0, 1])
def test_construction_inside_jit_grad_and_vmap(backend, jax, is_dense, scale):
    case = Case(backend)
    F = scale * case.draw_normal(2, 4, 2)
    x = case.draw_normal(4)

    def compute_logpdf(mean, factor):
        if is_dense:
            return lg.MvNormal(mean, factor @ factor.T + backend.xp.eye(4)).logpdf(
                case.to_backend(x)
            )
        return lg.LRDMvNormal(mean, factor, 1).logpdf(case.to_backend(x))

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_logpdf, (0, 1)), (None, 0)))
    mean_gradient, factor_gradient = compute_gradients(
        case.to_backend(np.zeros(4)), case.to_backend(F)
    )
    precision = np.linalg.inv(F @ F.mT + np.eye(4))
    case.assert_close(mean_gradient, precision @ x)
    case.assert_close(
        factor_gradient,
        (reference_distributions.outer(precision @ x, precision @ x) - precision) @ F,
    )


def test_gradient_with_respect_to_distribution(backend, jax):
    distribution = lg.LRDMvNormal(backend.array([0, 0, 0]), [[1], [2], [1]], 1)
    gradient = jax.jit(
        jax.grad(lambda distribution: distribution.logpdf([1, np.nan, 0], [True, False, True]))
    )(distribution)
    Case(backend).assert_close(gradient.mean, [2 / 3, 0, -1 / 3])


@pytest.mark.parametrize("kind", ["low_rank", "cov*"])
def test_vmap_returns_and_accepts_batched_distributions(backend, jax, kind):
    case = Case(backend, dim=3)
    distribution, reference = case.build_distribution(kind)
    values = case.draw_normal(4, 5, 1)
    x = case.draw_normal(2)
    conditional = jax.jit(jax.vmap(lambda v: distribution.condition([0], v)))(
        case.to_backend(values)
    )
    expected = reference.condition([0], values, [1, 2]).logpdf(x)
    case.assert_close(
        jax.jit(lambda member: member.logpdf(case.to_backend(x)))(conditional), expected
    )
    case.assert_close(
        jax.jit(jax.vmap(lambda member: member.logpdf(case.to_backend(x))))(conditional), expected
    )


def test_linear_gaussian_and_mixture_under_jit(backend, jax):
    case = Case(backend, dim=3)
    prior, reference = case.build_distribution("low_rank")
    noise, noise_reference = case.build_distribution("cov", 2)
    A = case.draw_normal(2, 3)
    y = case.draw_normal(2)
    model = jax.jit(lg.LinearGaussian)(case.to_backend(A), noise)

    @jax.jit
    def compute_posterior(model, prior, weights, y):
        posterior = model.posterior(lg.Mixture(weights, [prior, prior]), y)
        return posterior.mean, posterior.weights, lg.kl_divergence(model.posterior(prior, y), prior)

    mean, weights, kl = compute_posterior(model, prior, case.to_backend([1, 3]), case.to_backend(y))
    expected = reference.joint(A, noise_reference).condition([3, 4], y, [0, 1, 2])
    case.assert_close(mean, expected.mean)
    case.assert_close(weights, [0.25, 0.75])
    case.assert_close(kl, expected.kl_divergence(reference))


def test_sample_accepts_keys_and_requires_one_under_jit(backend, jax):
    case = Case(backend)
    distribution = case.build_distribution("low_rank")[0]
    keys = jax.random.split(jax.random.key(0), 2)
    draws = jax.jit(jax.vmap(lambda key: distribution.sample(rng=key)))(keys)
    assert (draws[0] != draws[1]).all()
    case.assert_close(distribution.sample(rng=keys[1]), backend.numpy(draws[1]))
    case.assert_close(
        distribution.sample(rng=jax.random.PRNGKey(3)), backend.numpy(distribution.sample(rng=3))
    )
    for sample_without_key in (
        lambda distribution: distribution.sample(),
        lambda _: distribution.sample(),
    ):
        with pytest.raises(TypeError, match="rng must be a JAX key"):
            jax.jit(sample_without_key)(distribution)


def test_invalid_parameters_give_nan_under_jit(backend, jax):
    compute_logpdf = jax.jit(lambda diag: lg.LRDMvNormal([0, 0], [[1], [1]], diag).logpdf([1, 1]))
    assert np.isnan(compute_logpdf(backend.array([-1, 1])))


def test_logpdf_is_accurate_under_jit(backend, jax):
    compute_logpdf = jax.jit(lambda *arrays: lg.LRDMvNormal(*arrays[:3]).logpdf(arrays[3]))
    rng = np.random.default_rng(0)
    for factor_kind in FACTOR_KINDS:
        for severity, small_diag_scale in [(0, 1), (0, 0), (0.5, 1e-12), (1, 1), (1, 0)]:
            *parameters, x = make_ill_conditioned_case(
                rng, "float64", 7, 3, factor_kind, severity, small_diag_scale
            )
            actual = compute_logpdf(*map(backend.array, (*parameters, x)))
            assert_logpdf_close(
                backend, actual, [compute_exact_logpdf(*parameters, row) for row in x], 7, "float64"
            )


def test_logpdf_is_accurate_without_x64(backend, jax):
    with jax.enable_x64(False):
        asarray = backend.xp.asarray
        small_diag = lg.LRDMvNormal(asarray([0, 0, 0]), [[1], [2], [1]], [1e-8, 1, 1])
        collinear = lg.LRDMvNormal(asarray([0, 0, 0, 0]), [[4096] * 2] * 4, 1)
        actual = small_diag.logpdf([1.3, 2, 0]), collinear.logpdf([1, -1, 1, -1])
        assert actual[0].dtype == small_diag.sample(rng=0).dtype == np.float32
        np.testing.assert_allclose(actual, [-4.626816, -15.033241], rtol=1e-5)


@pytest.mark.parametrize("kind", [*STRUCTURES, "cov*", "low_rank*"])
def test_perturbed_pytree_leaves_give_valid_distribution(backend, jax, kind):
    case = Case(backend)
    distribution = case.build_distribution(kind)[0]
    x = case.draw_points(case.dim)
    perturbed = jax.tree.map(
        lambda leaf: case.to_backend(case.draw_normal(*leaf.shape) / 10) - leaf, distribution
    )
    components = perturbed.components if isinstance(perturbed, lg.Mixture) else [perturbed]
    reference = reference_distributions.ReferenceGaussian(
        *map(
            np.stack,
            zip(*((component.mean, component.cov()) for component in components), strict=True),
        )
    )
    weights = np.asarray(getattr(perturbed, "weights", [1.0]))
    assert weights.sum() == pytest.approx(1)
    expected = reference_distributions.ReferenceMixture(np.log(weights), reference).logpdf(x)
    for logpdf in (
        perturbed.logpdf,
        functools.partial(jax.jit(lambda argument, x: argument.logpdf(x)), perturbed),
    ):
        np.testing.assert_allclose(logpdf(case.to_backend(x)), expected, rtol=1e-7)


def test_gradient_ascent_increases_mixture_likelihood(backend, jax):
    mixture = lg.Mixture([1, 1], lg.MvNormal(backend.array([[0, 0], [1, 1]]), [[1, 0], [0, 1]]))
    x = backend.array(np.random.default_rng(0).normal(size=(50, 2)) @ [[1, 1], [0, 1]])

    def take_step(mixture, _):
        log_likelihood, gradient = jax.value_and_grad(lambda mixture: mixture.logpdf(x).mean())(
            mixture
        )
        return jax.tree.map(
            lambda leaf, leaf_gradient: leaf + 0.1 * leaf_gradient, mixture, gradient
        ), log_likelihood

    fitted, log_likelihoods = jax.lax.scan(take_step, mixture, length=20)
    assert (np.diff(log_likelihoods) > 0).all()
    assert fitted.weights.sum() == pytest.approx(1)


def test_gradient_pytree_keeps_negative_diag(backend, jax):
    distribution = lg.LRDMvNormal(backend.array([0, 0, 0]), [[1], [2], [1]], 1)
    gradient = jax.jit(jax.grad(lambda distribution: distribution.logpdf([0, 0, 0])))(distribution)
    Case(backend).assert_close(gradient.diag, -np.array([6, 3, 6]) / 14)


def test_scan_carries_rebuilt_mixture(backend, jax):
    components = lg.MvNormal(backend.array([[0], [2]]), [[1]])

    def update_weights(mixture, x):
        return lg.Mixture(mixture.responsibilities(x), components), None

    final = jax.lax.scan(update_weights, lg.Mixture([1, 1], components), backend.array([[0], [1]]))[
        0
    ]
    Case(backend).assert_close(final.weights, np.array([1, np.exp(-2)]) / (1 + np.exp(-2)))


def test_negative_diag_returned_from_jit_gives_nan(backend, jax):
    distribution = jax.jit(lambda diag: lg.LRDMvNormal([0, 0], [[1], [1]], diag))(
        backend.array([-1, 1])
    )
    assert np.isnan(jax.jit(lambda distribution: distribution.logpdf([1, 1]))(distribution))


@pytest.mark.parametrize("kind", ["cov", "low_rank*"])
def test_sample_without_key_raises_under_vmap_and_map(backend, jax, kind):
    distribution = Case(backend).build_distribution(kind)[0]
    for transform in (jax.vmap, lambda f: functools.partial(jax.lax.map, f)):
        with pytest.raises(TypeError, match="rng must be a JAX key"):
            transform(lambda _: distribution.sample())(backend.array([0, 1]))


def test_float64_request_raises_without_x64(jax):
    distribution = lg.MvNormal([0], [[1]])
    with jax.enable_x64(False):
        assert distribution.to("jax").mean.dtype == np.float32
        assert (
            distribution.to("jax").sample(rng=1) != distribution.to("jax").sample(rng=1 + 2**32)
        ).all()
        with pytest.raises(ValueError, match="jax_enable_x64"):
            distribution.to("jax", dtype="float64")


def run_script(script, **environment):
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)


def test_distribution_built_before_jax_import_is_pytree():
    run_script("""if True:
        import importlib.util, sys, lrdgauss as lg
        finders = list(sys.meta_path)
        g = lg.Mixture([1], [lg.MvNormal([0], [[1]])])
        assert importlib.util.find_spec("jax") and "jax" not in sys.modules
        import jax
        assert abs(jax.jit(lambda g: g.logpdf([0]))(g) + 0.9189) < 1e-4
        assert not any("lrdgauss" in repr(type(hook)) for hook in (*sys.meta_path, jax.__loader__))
    """)


def test_operations_accept_sharded_samples():
    run_script(
        """if True:
        import jax, numpy as np, lrdgauss as lg
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
        host = lg.Mixture([1, 2], lg.LRDMvNormal([[0] * 3, [1] * 3], [[1], [2], [1]], 1))
        mesh = Mesh(jax.devices(), "rows")
        rows = jax.device_put(x, NamedSharding(mesh, P("rows")))
        for g in host, lg.MvNormal([0] * 3, host.cov()):
            moved = g.to("jax", device=NamedSharding(mesh, P()))
            assert len(moved.mean.devices()) == 2
            for call in lambda g, x: g.logpdf(x), lambda g, x: g.condition([0], x[:, :1]).mean:
                compiled = jax.jit(call)
                for actual in call(moved, rows), call(g.to("jax"), rows), compiled(moved, rows):
                    np.testing.assert_allclose(actual, call(g, x), atol=1e-4)
        """,
        JAX_NUM_CPU_DEVICES="2",
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    )


@parametrize_structures
def test_every_matmul_requests_highest_precision(backend, jax, kind):
    """By default an accelerator rounds the operands of a float32 product."""

    def run_operations(_):
        case = Case(backend, dtype="float32")
        distribution = case.build_distribution(kind)[0]
        operations = build_operation_catalog(case, distribution)
        return (
            [call() for call in operations.values()],
            distribution.mean,
            distribution.second_moment(),
        )

    with jax.enable_x64(False):
        jaxpr = str(jax.make_jaxpr(run_operations)(0))
    assert "Precision.HIGHEST" in jaxpr
    assert "precision=None" not in jaxpr
