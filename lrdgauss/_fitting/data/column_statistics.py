"""The mean, variance and scale of each column, from a pass that also checks for infinite values."""

import dataclasses
import functools
import math

import numpy as np

from ..._backend.arrays import cast, clip_min, eps, get_namespace, has_same_type
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any, read_max, read_scalar, to_host
from ..._backend.validation.feature_names import FeatureNames, read_error_location, select_names
from ..._kernels.rowwise import square_in_place
from .dataset import ArrayTuple, Dataset

INFINITE_INPUT_MESSAGE = (
    "X must mark missing values with NaN, and hold no infinity or values whose squares overflow"
)

N_SHIFT_SAMPLES = 16
"""A sufficient size for the `subsample` argument of `compute_column_statistics`."""

_MAX_SLOWDOWN = 30.0


@dataclasses.dataclass(frozen=True)
class ColumnStatistics:
    """Weighted moments of each column's observed values. Each array is (dim,)."""

    mean: Array
    variance: Array
    observed_weight: Array
    """The total sample weight of each column's observed values."""
    total_weight: float
    """The total weight of the samples that have an observed value."""
    has_missing: bool
    unit_weight: float
    """The weight that counts as one sample: 1, or the mean positive weight if that is smaller."""

    @property
    def n_effective_samples(self) -> float:
        """The number of samples that `total_weight` represents."""
        return self.total_weight / self.unit_weight

    @functools.cached_property
    def missing_slowdown(self) -> float:
        """The factor by which missing values slow EM down in the least observed column.

        The first access synchronizes the device.
        """
        if not self.has_missing:
            return 1.0
        return min(read_max(self.total_weight / self.observed_weight, 1.0), _MAX_SLOWDOWN)

    @functools.cached_property
    def column_scale(self) -> Array:
        """The standard deviations, with infinity so that a constant column standardizes to zero."""
        xp = get_namespace(self.variance)
        return xp.sqrt(xp.where(self.variance > 0, self.variance, math.inf))

    def standardize(self, x: Array, with_std: bool = True) -> Array:
        """Return a centered copy of `x`, scaled if `with_std`, with zero for missing values."""
        x = x - self.mean
        if with_std:
            x *= 1 / self.column_scale
        return get_namespace(x).where(x == x, x, 0.0) if self.has_missing else x

    def is_close(self, other: ColumnStatistics) -> bool:
        """Whether `other` has the moments of the same data. This synchronizes the device."""
        if self.total_weight != other.total_weight or not has_same_type(self.mean, other.mean):
            return False
        xp = get_namespace(self.mean)
        difference = (self.mean - other.mean) ** 2 + xp.abs(self.variance - other.variance)
        return not read_any(difference > 1e-6 * self.variance)

    def check_columns_observed(self, names: FeatureNames | None) -> None:
        """Raise ValueError if a column has no observed value, identifying it by `names` if any."""
        if read_any(self.observed_weight == 0):
            empty_indices = np.flatnonzero(to_host(self.observed_weight) == 0)
            columns = list(select_names(names, empty_indices) or empty_indices.tolist())
            raise ValueError(f"X has no observed value in column(s) {columns}; drop them")

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        """Combine these statistics, which must observe every column, with those of `other` samples.

        Derivation: merging-statistics.
        """
        observed_weight = self.observed_weight + other.observed_weight
        fraction = other.observed_weight / observed_weight
        mean_difference = other.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * mean_difference**2)
        return ColumnStatistics(
            mean=self.mean + fraction * mean_difference,
            variance=variance + fraction * other.variance,
            observed_weight=observed_weight,
            total_weight=self.total_weight + other.total_weight,
            has_missing=self.has_missing or other.has_missing,
            unit_weight=self.unit_weight,
        )

    def impute_mean(self, x: Array) -> Array:
        """Replace the missing values of `x` by column means, which suffices for initialization."""
        if not self.has_missing:
            return x
        xp = get_namespace(x)
        return xp.where(xp.isnan(x), self.mean, x)

    def compute_scale_and_floor(
        self, within_variance: Array, input_eps: float
    ) -> tuple[Array, Array]:
        """Compute each column's reference variance, and the minimum variance of a fit.

        The reference is `within_variance`, the variance within components, so that the distance
        between components does not inflate it. Where that vanishes, it is the column's total
        variance. `input_eps` is the machine epsilon of the data's dtype.
        """
        xp = get_namespace(within_variance)
        is_varying = self.variance > 0
        rounding_error = (64 * eps(within_variance)) ** 2 * (self.variance + self.mean**2)
        scale = xp.where(
            is_varying & (within_variance > rounding_error), within_variance, self.variance
        )
        # A constant column has no scale of its own. Allow for one more sample that deviates by the
        # geometric mean of the other columns' scales.
        n_varying = xp.sum(cast(is_varying, scale.dtype))
        log_scale_sum = xp.sum(xp.log(xp.where(is_varying, scale, 1.0)))
        geometric_mean = xp.exp(log_scale_sum / clip_min(n_varying, 1.0))
        constant_column_floor = xp.where(
            n_varying > 0, geometric_mean / (1 + self.n_effective_samples), input_eps**2
        )
        relative_floor = max(1e-10 if input_eps < 1e-10 else 1e-6, 100 * eps(within_variance))
        floor = xp.where(is_varying, relative_floor * scale, constant_column_floor)
        # The data cannot resolve a deviation below the spacing of their floating-point values.
        floor = xp.maximum(floor, (input_eps * self.mean / 4) ** 2)
        return xp.maximum(scale, floor), floor


def mask_empty_rows(x: Array, weights: Array) -> Array:
    """Return `weights`, (n,) or (n, n_models), with zero where a row of `x` is entirely NaN."""
    xp = get_namespace(x)
    return xp.where(xp.all(xp.isnan(x), axis=1, keepdims=weights.ndim > 1), 0.0, weights)


def compute_column_statistics(
    dataset: Dataset, subsample: Array, subsample_weights: Array, names: FeatureNames | None
) -> ColumnStatistics:
    """Compute the statistics of all samples in `dataset`, synchronizing the device.

    The sums are shifted by values from `subsample` (n, dim) with nonzero `subsample_weights`, which
    makes the variance of a constant column exactly 0. Raises ValueError if a value or its square is
    infinite, identifying the column by `names` if any.
    """
    xp = get_namespace(subsample)
    is_excluded = xp.isnan(subsample) | (subsample_weights[:, None] == 0)
    shift = xp.max(xp.where(is_excluded, -math.inf, subsample), axis=0)
    shift = xp.where(xp.isfinite(shift), shift, 0.0)

    block_rows = dataset.get_block_rows(dataset.dim, min_rows=8)
    total_weight, first_moment, second_moment = dataset.sum_blocks(
        functools.partial(_sum_complete_block, shift), block_rows
    )
    has_missing = not math.isfinite(read_scalar(xp.sum(second_moment), 0))
    if has_missing:
        total_weight, observed_weight, first_moment, second_moment = dataset.sum_blocks(
            functools.partial(_sum_incomplete_block, shift), block_rows
        )
        is_infinite = ~xp.isfinite(second_moment)
        if read_any(is_infinite):
            raise ValueError(INFINITE_INPUT_MESSAGE + read_error_location(names, is_infinite))
    else:
        observed_weight = total_weight * xp.ones_like(shift)

    normalizer = xp.where(observed_weight > 0, observed_weight, 1.0)
    offset = first_moment / normalizer
    variance = second_moment / normalizer - offset**2
    return ColumnStatistics(
        mean=shift + offset,
        variance=xp.where(variance > 16 * eps(variance) * offset**2, variance, 0.0),
        observed_weight=observed_weight,
        total_weight=read_scalar(total_weight, 0),
        has_missing=has_missing,
        unit_weight=dataset.compute_unit_weight(),
    )


def _sum_complete_block(shift: Array, x: Array, weights: Array) -> ArrayTuple:
    """Return the total weight, and the weighted sums of x − `shift` and of its square."""
    shifted = x - shift
    return get_namespace(x).sum(weights), weights @ shifted, weights @ square_in_place(shifted)


def _sum_incomplete_block(shift: Array, x: Array, weights: Array) -> ArrayTuple:
    """Return the total and observed weights, and two moments of the observed x − `shift`."""
    xp = get_namespace(x)
    observed = ~xp.isnan(x)
    weights = mask_empty_rows(x, weights)
    total_weight, first_moment, second_moment = _sum_complete_block(
        shift, xp.where(observed, x, shift), weights
    )
    return total_weight, weights @ cast(observed, x.dtype), first_moment, second_moment
