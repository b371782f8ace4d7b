"""The covariance of a dataset without missing values, and its leading eigenvectors."""

import functools
import math

from ..._backend import tuning
from ..._backend.arrays import clip_min, eps, get_namespace
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any
from ..._backend.linalg import compute_accurate_eigenpairs, compute_semidefinite_root
from ..._backend.random import RandomGenerator
from ..._kernels.accumulate import gram
from ..._kernels.products import matmul
from ..._kernels.rowwise import center_rows
from .dataset import ArrayTuple, Dataset, InMemoryDataset, make_unit_weights

# Subspace iteration stops when the eigenvalues gain less than this fraction of the smallest one.
_SUBSPACE_TOLERANCE = 1e-5


def compress_to_sigma_points(
    dataset: Dataset, mean: Array, total_weight: float, rank: int
) -> Dataset:
    """Replace `dataset` by 2 × dim points with the same `total_weight`, `mean` and covariance.

    Returns `dataset` itself if that would not make fitting `rank` factors cheaper.
    """
    xp = get_namespace(dataset.like)
    dim = dataset.dim
    if 8 * dim > dataset.n_samples or dim > 40 * (rank + 4):
        return dataset
    offsets = compute_semidefinite_root(
        _compute_scatter(dataset, mean) / total_weight
    ).mT * math.sqrt(dim)
    weights = make_unit_weights(2 * dim, offsets) * (total_weight / (2 * dim))
    return InMemoryDataset(mean + xp.concat([offsets, -offsets]), weights)


def compute_principal_axes(
    dataset: Dataset,
    mean: Array,
    column_scale: Array,
    rank: int,
    generator: RandomGenerator,
    max_iter: int,
) -> tuple[Array, Array]:
    """Compute the leading eigenpairs of the scatter matrix of (x − `mean`) / `column_scale`.

    Returns the eigenvalues (rank,) and the eigenvectors (rank, dim). High-dimensional data use at
    most `max_iter` steps of randomized subspace iteration, each of which synchronizes the device.
    """
    xp = get_namespace(dataset.like)
    dim = dataset.dim
    subspace_dim = min(rank + tuning.N_OVERSAMPLES, dim)
    if dim <= max(min(tuning.MAX_DENSE_SCATTER_DIM, dataset.n_samples), 2 * subspace_dim):
        scatter = _compute_scatter(dataset, mean) / column_scale / column_scale[:, None]
        eigenvalues, eigenvectors = _compute_eigenpairs(scatter, rank)
        return eigenvalues, eigenvectors.mT

    block_rows = dataset.get_block_rows(dim, min_rows=4 * subspace_dim)
    products = generator.normal((subspace_dim, dim))
    previous_eigenvalues = 0.0
    for _ in range(max_iter):
        basis = _orthonormalize_rows(products)
        statistic = functools.partial(_multiply_by_scatter, basis / column_scale, mean)
        (products,) = dataset.sum_blocks(statistic, block_rows)
        products = products / column_scale
        eigenvalues, eigenvectors = _compute_eigenpairs(matmul(products, basis.mT), rank)
        # Rounding in a large eigenvalue must neither hide small ones' gains nor count as a gain.
        gains = clip_min(eigenvalues * (1 - 64 * eps(eigenvalues)) - previous_eigenvalues, 0.0)
        if not read_any(xp.sum(gains) > _SUBSPACE_TOLERANCE * eigenvalues[-1]):
            break
        previous_eigenvalues = eigenvalues
    return eigenvalues, matmul(eigenvectors.mT, basis)


def _compute_eigenpairs(scatter: Array, rank: int) -> tuple[Array, Array]:
    """Compute the `rank` largest eigenvalues of `scatter`, and their eigenvectors as columns."""
    return compute_accurate_eigenpairs(scatter, rank, lambda: compute_semidefinite_root(scatter))


def _orthonormalize_rows(matrix: Array) -> Array:
    """Compute orthonormal rows that span the row space of `matrix`."""
    Q, _ = get_namespace(matrix).linalg.qr(matrix.mT)
    return Q.mT


def _compute_scatter(dataset: Dataset, mean: Array) -> Array:
    """Compute the weighted scatter matrix (dim, dim) of `dataset` about `mean`."""
    is_weighted = dataset.weights is not None

    def compute_block_scatter(x: Array, weights: Array) -> ArrayTuple:
        centered = center_rows(x, mean)
        if is_weighted:
            centered *= get_namespace(x).sqrt(weights)[:, None]
        return (gram(centered),)

    (scatter,) = dataset.sum_blocks(
        compute_block_scatter,
        dataset.get_block_rows(dataset.dim, min_rows=2 * dataset.dim),
        threaded=dataset.dim <= tuning.MAX_THREADED_COLUMNS,
    )
    return scatter


def _multiply_by_scatter(basis: Array, mean: Array, x: Array, weights: Array) -> ArrayTuple:
    """Compute `basis` @ S for the weighted scatter S of `x` about `mean`, without forming S."""
    centered = center_rows(x, mean)
    return (matmul(matmul(basis, centered.mT) * weights, centered),)
