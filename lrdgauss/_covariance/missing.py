"""Missing-value logic shared by the covariance structures."""

import abc
import math

import numpy as np

from .._backend import tuning
from .._backend.arrays import get_namespace
from .._backend.autodiff import Array, is_traced
from .._backend.parallel.executor import get_device_block_size, is_threadable
from .._backend.parallel.grouping import flatten_groups, make_index_batches, read_pattern_labels
from .._kernels.rowwise import squared_norm
from .base import RowTransform, SPDMatrix
from .projection import PatternSolver


class PrecisionPatternSolver(PatternSolver):
    """A solver based on the conditional precision of the missing values, their block of Σ⁻¹.

    A subclass factorizes that block for each pattern and passes it as `missing_precision`.
    """

    def __init__(
        self, covariance: SPDMatrix, missing_precision: SPDMatrix, n_newton_steps: int
    ) -> None:
        self._covariance = covariance
        self._missing_precision = missing_precision
        self._n_newton_steps = n_newton_steps
        self.logdet = covariance.logdet[..., None] + missing_precision.logdet

    @abc.abstractmethod
    def _solve_missing(self, rows: Array) -> Array:
        """Solve with `missing_precision` in the missing entries of `rows`; zero the others."""

    def impute_rows(self, centered: Array) -> tuple[Array, Array]:
        """Minimize the distance over the missing values of `centered` by Newton's method.

        One step is exact in exact arithmetic, and further steps remove its rounding error.

        Derivation: conditional, block-inverse.
        """
        for _ in range(self._n_newton_steps):
            gradient = apply_across_patterns(self._covariance.solve, centered)
            centered = centered - self._solve_missing(gradient)
        return squared_norm(apply_across_patterns(self._covariance.whiten, centered)), centered


def apply_across_patterns(transform: RowTransform, rows: Array) -> Array:
    """Apply `transform` to `rows` (..., n_patterns, n_samples, dim) as one matrix product."""
    transformed = transform(flatten_groups(rows))
    shape = (*transformed.shape[:-2], *rows.shape[-3:-1], transformed.shape[-1])
    return get_namespace(transformed).reshape(transformed, shape)


def read_pattern_batches(covariance: SPDMatrix, observed: Array) -> list[Array]:
    """Group the rows of the mask `observed` (..., n_samples, dim) by missing-value pattern.

    Returns index arrays (n_patterns, rows_per_pattern), each of which needs a bounded amount of
    working memory with `covariance`. Every row is its own pattern if the mask is batched or
    traced, or if the problem is too small to benefit from grouping.
    """
    n_samples, dim = observed.shape[-2:]
    rank = covariance.rank
    labels = np.arange(n_samples)
    n_operations = n_samples * math.prod(covariance.like.shape) * rank
    is_small = n_operations < tuning.MIN_PATTERN_GROUPING_OPS
    if math.prod(observed.shape[:-2]) == 1 and not (is_small or is_traced(observed)):
        labels = read_pattern_labels(get_namespace(observed).reshape(observed, (n_samples, dim)))
    row_size = max(1, dim * math.prod(covariance.batch_shape))
    block_rows = max(get_device_block_size(observed) // row_size, 4 * rank)
    # The cost of factorizing one pattern, as a number of rows.
    overhead_rows = rank // (tuning.LOW_RANK_PATTERN_FACTOR if covariance.is_compact else 1)
    return list(make_index_batches(labels, block_rows, overhead_rows))


def is_pattern_threadable(covariance: SPDMatrix, n_samples: int) -> bool:
    """Return whether to process `n_samples` rows with missing values on several threads.

    There must be enough rows to benefit, and `covariance` must fit in each thread's block.
    """
    like = covariance.like
    covariance_size = math.prod(like.shape)
    block_size = get_device_block_size(like)
    return is_threadable(like) and covariance_size <= block_size <= covariance_size * n_samples // 4
