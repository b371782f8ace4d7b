"""Benchmarks of single Gaussians against torch, NumPyro under jit, and SciPy.

Peers run without argument validation. Construction is timed only where the job's title says so.
"""

import functools
import itertools

import jax
import numpy as np
import numpyro.distributions
import scipy.linalg
import scipy.sparse.linalg
import scipy.stats
import torch

import lrdgauss as lg

from . import synthetic_data
from .harness import Case, make_checker, make_dtype_checker

jax.config.update("jax_enable_x64", True)

TorchLowRank = functools.partial(torch.distributions.LowRankMultivariateNormal, validate_args=False)
TorchDense = functools.partial(torch.distributions.MultivariateNormal, validate_args=False)

EXTREME_SHAPES = [(1, 100, 4), (1, 100, 64), (10_000, 1000, 4), (10_000, 1000, 64)]
EXTREME_SHAPES += [(200, 100_000, 4), (200, 100_000, 64)]
INTERMEDIATE_SHAPES = [
    (1, 3000, 16),
    (100, 100, 8),
    (1000, 300, 16),
    (100_000, 50, 4),
    (64, 10_000, 32),
]
DENSE_SHAPES = [(1, 10), (100, 30), (100_000, 3), (10_000, 100), (2000, 1000), (10, 1000)]


def _generate_shapes(rng):
    yield from (
        (*shape, dtype) for shape, dtype in itertools.product(EXTREME_SHAPES, synthetic_data.DTYPES)
    )
    yield from synthetic_data.perturb_shapes(rng, INTERMEDIATE_SHAPES)


def to_tensors(*arrays):
    return [torch.from_numpy(array) for array in arrays]


def _make_numpyro_peers(method, distribution, argument):
    """Jit `method` with `distribution` as a constant and as an argument. Either can be faster."""
    with_constant, with_argument = jax.jit(functools.partial(method, distribution)), jax.jit(method)
    return {
        "NumPyro": lambda: with_constant(argument).block_until_ready(),
        "NumPyro (argument)": lambda: with_argument(distribution, argument).block_until_ready(),
    }


def _make_logpdf_case(rng, n_samples, dim, rank, dtype, noise=1.0):
    parameters = synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype, noise)
    x = synthetic_data.sample_low_rank(rng, n_samples, *parameters)
    gaussian = lg.LRDMvNormal(*parameters)
    peer_gaussian = numpyro.distributions.LowRankMultivariateNormal(
        *map(jax.numpy.asarray, parameters)
    )
    peers = {
        "torch": functools.partial(TorchLowRank(*to_tensors(*parameters)).log_prob, *to_tensors(x))
    }
    peers |= _make_numpyro_peers(lambda d, x: d.log_prob(x), peer_gaussian, jax.numpy.asarray(x))
    if dim <= 1000:
        scipy_gaussian = scipy.stats.multivariate_normal(
            parameters[0], gaussian.to(dtype="float64").cov()
        )
        peers["SciPy dense"] = lambda: np.atleast_1d(scipy_gaussian.logpdf(x))
    shape, check_agreement = f"{n_samples} x {dim}, rank {rank}", make_dtype_checker(dtype)
    if noise < 1:
        check_agreement = make_checker(1e-7 if dtype == "float64" else 0.1)
    return Case(
        shape,
        dtype,
        lambda: gaussian.logpdf(x),
        peers,
        check_agreement,
        lambda: x @ parameters[1],
        ("SciPy dense",),
    )


def generate_logpdf_cases(rng):
    """low-rank logpdf"""
    for shape in _generate_shapes(rng):
        yield _make_logpdf_case(rng, *shape)


def generate_logpdf_small_diagonal_cases(rng):
    """low-rank logpdf, diag / 100"""
    shapes = [(1, 100, 4), (100, 100, 8), (1000, 300, 16), (10_000, 1000, 64), (200, 50_000, 16)]
    for shape in synthetic_data.perturb_shapes(rng, shapes):
        yield _make_logpdf_case(rng, *shape, noise=0.01)


def _make_sample_checker(distribution):
    """A `check_agreement` function: samples' squared distances must have the χ² mean."""

    def check_agreement(*samples):
        for sample in map(np.asarray, samples):
            rows = sample.reshape(-1, distribution.dim)
            ratio = distribution.squared_mahalanobis(rows).mean() / distribution.dim
            assert abs(ratio - 1) < 6 * np.sqrt(2 / rows.size) + 1e-3

    return check_agreement


def _make_sample_case(rng, n_samples, dim, rank, dtype):
    timed_rng = rng.spawn(1)[0]  # Timing must not advance `rng`, which draws the later shapes.
    parameters = synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype)
    gaussian = lg.LRDMvNormal(*parameters)
    peer_gaussian = numpyro.distributions.LowRankMultivariateNormal(
        *map(jax.numpy.asarray, parameters)
    )
    peers = {
        "torch": functools.partial(TorchLowRank(*to_tensors(*parameters)).sample, (n_samples,))
    }
    peers |= _make_numpyro_peers(
        lambda d, key: d.sample(key, (n_samples,)), peer_gaussian, jax.random.key(0)
    )
    return Case(
        f"{n_samples} x {dim}, rank {rank}",
        dtype,
        lambda: gaussian.sample(n_samples, timed_rng),
        peers,
        _make_sample_checker(gaussian),
        lambda: timed_rng.standard_normal((n_samples, dim), dtype),
    )


def generate_sample_cases(rng):
    """low-rank sample"""
    for shape in _generate_shapes(rng):
        yield _make_sample_case(rng, *shape)


SMALL_BATCH_SHAPES = [(32, 100, 4), (32, 1000, 16), (32, 20_000, 32)]


def _generate_construction_cases(rng, show_n_samples, make_call):
    """Cases whose calls come from `make_call(constructor, x, first, second)` for each library."""
    for n_samples, dim, rank, dtype in synthetic_data.perturb_shapes(rng, SMALL_BATCH_SHAPES):
        first, second = (
            synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype) for _ in range(2)
        )
        x = synthetic_data.sample_low_rank(rng, n_samples, *first)
        inputs = to_tensors(x)[0], to_tensors(*first), to_tensors(*second)
        call = make_call(lg.LRDMvNormal, x, first, second)
        peer_call = make_call(TorchLowRank, *inputs)
        shape = f"{n_samples} x " * show_n_samples + f"{dim}, rank {rank}"
        lower_bound = functools.partial(np.matmul, first[1].T, first[1])
        yield Case(shape, dtype, call, {"torch": peer_call}, make_dtype_checker(dtype), lower_bound)


def generate_build_and_score_cases(rng):
    """build, then score a small batch"""

    def make_call(constructor, x, first, _):
        name = "logpdf" if constructor is lg.LRDMvNormal else "log_prob"
        return lambda: getattr(constructor(*first), name)(x)

    return _generate_construction_cases(rng, True, make_call)


def generate_entropy_cases(rng):
    """entropy"""
    return _generate_construction_cases(
        rng, False, lambda constructor, x, first, _: constructor(*first).entropy
    )


def generate_kl_divergence_cases(rng):
    """kl_divergence"""

    def make_call(constructor, x, first, second):
        kl = (
            lg.kl_divergence if constructor is lg.LRDMvNormal else torch.distributions.kl_divergence
        )
        return functools.partial(kl, constructor(*first), constructor(*second))

    return _generate_construction_cases(rng, False, make_call)


def _make_gradient_case(rng, n_samples, dim, rank, dtype):
    parameters = synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype)
    (x,) = to_tensors(synthetic_data.sample_low_rank(rng, n_samples, *parameters))
    leaves = [tensor.requires_grad_() for tensor in to_tensors(*parameters)]

    def compute_gradient(constructor, method_name):
        return torch.autograd.grad(getattr(constructor(*leaves), method_name)(x).sum(), leaves)[1]

    call = functools.partial(compute_gradient, lg.LRDMvNormal, "logpdf")
    peers = {"torch": functools.partial(compute_gradient, TorchLowRank, "log_prob")}
    check_agreement = make_checker(1e-8 if dtype == "float64" else 0.05)
    return Case(f"{n_samples} x {dim}, rank {rank}", dtype, call, peers, check_agreement)


def generate_gradient_cases(rng):
    """build, logpdf and gradient on torch"""
    for shape in synthetic_data.perturb_shapes(
        rng, [(32, 100, 4), (1000, 300, 16), (5000, 1000, 32), (64, 20_000, 8)]
    ):
        yield _make_gradient_case(rng, *shape)


def _make_dense_case(rng, n_samples, dim, dtype, is_sampling):
    timed_rng = rng.spawn(1)[0]  # Timing must not advance `rng`, which draws the later shapes.
    mean, cov = synthetic_data.make_dense_parameters(rng, dim, dtype)
    gaussian, peer_gaussian = lg.MvNormal(mean, cov), TorchDense(*to_tensors(mean, cov))
    lower = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(cov.astype(float)))
    scipy_gaussians = {"SciPy": scipy.stats.multivariate_normal(mean, cov)}
    scipy_gaussians["SciPy (Cholesky)"] = scipy.stats.multivariate_normal(mean, lower)
    shape, x = f"{n_samples} x {dim}", gaussian.sample(n_samples, rng)
    if is_sampling:
        peers = {
            "SciPy": functools.partial(
                scipy_gaussians["SciPy (Cholesky)"].rvs, n_samples, timed_rng
            )
        }
        peers["torch"] = functools.partial(peer_gaussian.sample, (n_samples,))
        lower_bound = functools.partial(timed_rng.standard_normal, (n_samples, dim), dtype)
        return Case(
            shape,
            dtype,
            lambda: gaussian.sample(n_samples, timed_rng),
            peers,
            _make_sample_checker(gaussian),
            lower_bound,
        )
    peers = {name: functools.partial(peer.logpdf, x) for name, peer in scipy_gaussians.items()}
    peers["torch"] = functools.partial(peer_gaussian.log_prob, *to_tensors(x))
    return Case(
        shape, dtype, lambda: gaussian.logpdf(x), peers, make_dtype_checker(dtype), lambda: x @ cov
    )


def generate_dense_logpdf_cases(rng):
    """dense logpdf"""
    return (
        _make_dense_case(rng, *shape, is_sampling=False)
        for shape in synthetic_data.perturb_shapes(rng, DENSE_SHAPES)
    )


def generate_dense_sample_cases(rng):
    """dense sample"""
    return (
        _make_dense_case(rng, *shape, is_sampling=True)
        for shape in synthetic_data.perturb_shapes(rng, DENSE_SHAPES)
    )


JOBS = {
    "logpdf": generate_logpdf_cases,
    "logpdf_small_diagonal": generate_logpdf_small_diagonal_cases,
    "sample": generate_sample_cases,
    "build_and_score": generate_build_and_score_cases,
    "entropy": generate_entropy_cases,
    "kl_divergence": generate_kl_divergence_cases,
    "gradient": generate_gradient_cases,
    "dense_logpdf": generate_dense_logpdf_cases,
    "dense_sample": generate_dense_sample_cases,
}
