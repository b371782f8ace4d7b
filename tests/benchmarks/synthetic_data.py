"""Random inputs for the benchmarks."""

import itertools

import numpy as np

DTYPES = ("float32", "float64")


def perturb_shapes(rng, shapes, dtypes=DTYPES):
    """Yield `(*shape, dtype)` for all `shapes` and `dtypes`, perturbing sizes above 16 by ±20%."""
    for shape, dtype in itertools.product(shapes, dtypes):
        yield (
            *(size if size <= 16 else round(size * rng.uniform(0.8, 1.2)) for size in shape),
            dtype,
        )


def make_low_rank_parameters(rng, dim, rank, dtype, noise=1.0):
    parameters = (
        rng.normal(size=dim),
        rng.normal(size=(dim, rank)),
        noise * rng.uniform(0.5, 1.5, dim),
    )
    return [array.astype(dtype) for array in parameters]


def make_dense_parameters(rng, dim, dtype):
    root = rng.normal(size=(dim, 2 * dim))
    return rng.normal(size=dim).astype(dtype), (root @ root.T / dim + np.eye(dim)).astype(dtype)


def sample_low_rank(rng, n_samples, mean, factor, diag):
    dtype = mean.dtype
    x = rng.standard_normal((n_samples, mean.size), dtype) * np.sqrt(diag)
    x += rng.standard_normal((n_samples, factor.shape[1]), dtype) @ factor.T
    return x + mean


def sample_clusters(rng, n_samples, dim, n_components, rank, dtype, separation=1.0):
    """Shuffled samples from a mixture of factor analysers."""
    samples = []
    for _ in range(n_components):
        mean, factor, diag = make_low_rank_parameters(rng, dim, rank, dtype)
        samples.append(
            sample_low_rank(rng, n_samples // n_components, separation * mean, factor, diag)
        )
    return rng.permutation(np.concatenate(samples))
