"""Projection and imputation of a block of samples with missing values, under a Gaussian."""

from typing import Any, NamedTuple

from .._backend.arrays import broadcast_batch, broadcast_shapes, cast, take, zeros
from .._backend.autodiff import Array
from .._backend.parallel.grouping import flatten_groups, map_index_batches
from .._backend.tree_math import tree_map
from .._covariance.base import Covariance, SPDMatrix
from .._covariance.missing import is_pattern_threadable, read_pattern_batches
from .._covariance.projection import Projection, Projector


class Imputation(NamedTuple):
    """The result of imputing samples (..., dim) that have missing values."""

    logpdf: Array
    """The marginal log-density of each sample's observed entries, (...)."""
    mean: Array
    """The mean of each entry given the observed ones, (..., dim)."""
    variance: Array
    """The variance of each entry given the observed ones, (..., dim)."""


class ObservedProjection(NamedTuple):
    """The projection of the observed entries of samples (..., dim)."""

    projection: Projection
    """The squared distance, log-determinant and number of the observed entries, each (...)."""
    mean: Array = None
    """If requested, the Gaussian mean of each entry given the observed ones, (..., dim)."""
    variance: Array = None
    """If requested, the Gaussian variance of each entry given the observed ones, (..., dim)."""


def project_observed_rows(
    covariance: Covariance, return_moments: bool, x: Array, mean: Array, observed: Array
) -> tuple[Array, ...]:
    """Project the `observed` entries of one block `x` under N(`mean`, `covariance`).

    `x`, `mean` and `observed` broadcast to (*batch, n_samples, dim). Grouping the rows by pattern
    may synchronize the device.

    Returns a flat tuple, which `map_rows` can assemble, in the dtype of `x`: the squared distance,
    log-determinant and number of the observed entries, each (*batch, n_samples). With
    `return_moments`, each entry's conditional mean and variance follow, (*batch, n_samples, dim).
    """
    (n_samples,) = broadcast_shapes(*(array.shape[-2:-1] for array in (x, mean, observed)))
    if n_samples == 0:
        empty_moment = zeros((*covariance.batch_shape, 0, covariance.dim), x)
        empty_statistics = (empty_moment[..., 0],) * 3
        return (
            (*empty_statistics, empty_moment, empty_moment) if return_moments else empty_statistics
        )
    x, mean, observed = (
        broadcast_batch(array, (*array.shape[:-2], n_samples), 1) for array in (x, mean, observed)
    )

    def project_all_patterns(matrix: SPDMatrix, x: Array, mean: Array) -> Any:
        def project_index_batch(index_batch: Array) -> Any:
            # `index_batch` is (n_patterns, n_rows), and each line indexes rows of one pattern.
            x_rows, mean_rows = (take(array, index_batch.ravel(), -2) for array in (x, mean))
            patterns = take(observed, index_batch[:, 0], -2)
            projection = Projector(matrix, mean_rows)(
                x_rows, patterns, return_latent=return_moments
            )
            # `map_index_batches` joins matrices, so each statistic becomes a column.
            squared_distance = projection.squared_distance
            columns = [
                broadcast_batch(statistic, squared_distance.shape, 0)[..., None]
                for statistic in (squared_distance, projection.logdet, projection.n_observed)
            ]
            if not return_moments or projection.pattern_solver is None:
                return tuple(columns)
            variance = projection.pattern_solver.conditional_variance()[..., None, :]
            variance = broadcast_batch(variance, (*variance.shape[:-2], index_batch.shape[1]), 1)
            return (*columns, projection.latent + mean_rows, flatten_groups(variance))

        index_batches = read_pattern_batches(matrix, observed)
        threaded = is_pattern_threadable(matrix, n_samples)
        results = map_index_batches(project_index_batch, index_batches, threaded)
        return tree_map(lambda array: cast(array, x.dtype), results)

    squared_distance, logdet, n_observed, *moments = covariance.apply_differentiable(
        project_all_patterns, x, mean
    )
    return squared_distance[..., 0], logdet[..., 0], n_observed[..., 0], *moments
