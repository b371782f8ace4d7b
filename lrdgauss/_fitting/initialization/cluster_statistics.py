"""Column statistics of a clustered subsample: variance scales, sample sizes and quantization."""

import math

from ..._backend.arrays import cast, clip_min, eps, get_namespace, one_hot, sum_last_axis, take
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_all_at_most, read_any
from ..._backend.parallel.executor import split_columns
from ..._kernels.products import matmul
from ..._kernels.rowwise import square_in_place
from ..em.regularization import VarianceScales
from .subsample import Subsample

# The largest acceptable optimism (training score minus expected held-out score) of maximum
# likelihood, in nats per sample, in any column of any component.
_MAX_OPTIMISM = 0.1


class ClusterStatistics:
    """Central moments of each cluster, as (n_clusters, dim) in standardized units.

    `labels` (n_samples,) assigns each row of `subsample` to one of the `n_clusters` clusters.
    """

    def __init__(self, subsample: Subsample, labels: Array, n_clusters: int) -> None:
        self.subsample = subsample
        self.labels = labels
        self.n_clusters = n_clusters
        xp = get_namespace(subsample.x)
        self._membership_weights = one_hot(labels, n_clusters, subsample.x).mT * subsample.weights
        if subsample.observed is None:
            observed_weight = sum_last_axis(self._membership_weights)[:, None]
        else:
            observed_weight = matmul(self._membership_weights, subsample.observed)
        n_samples = subsample.column_statistics.n_effective_samples
        self.observed_counts = observed_weight * (n_samples / subsample.total_weight)
        """The number of observed values in each cluster and column, scaled to the full dataset."""
        self._normalizer = xp.where(observed_weight > 0, observed_weight, 1.0)
        squared_residuals = self.compute_squared_residuals()
        self._second_moment = self._average_by_cluster(squared_residuals)
        self._fourth_moment = self._average_by_cluster(square_in_place(squared_residuals))

    def _average_by_cluster(self, values: Array) -> Array:
        """Average `values` (n_samples, dim), which are 0 where missing, over each cluster."""
        return matmul(self._membership_weights, values) / self._normalizer

    def compute_squared_residuals(self) -> Array:
        """Squared standardized deviations from the cluster means, (n_samples, dim).

        They are 0 for missing values.
        """
        x, observed = self.subsample.x, self.subsample.observed
        column_statistics = self.subsample.column_statistics
        if self.n_clusters == 1:
            return square_in_place(column_statistics.standardize(x))
        mean_offsets = self._average_by_cluster(column_statistics.standardize(x, with_std=False))
        residuals = take(column_statistics.mean + mean_offsets, self.labels, 0)
        residuals -= x
        residuals *= 1 / column_statistics.column_scale
        if observed is not None:
            residuals = get_namespace(x).where(observed > 0, residuals, 0.0)
        return square_in_place(residuals)

    def compute_scales(self, quantization_variance: Array, input_eps: float) -> VarianceScales:
        """Each column's within-cluster variance and variance floor.

        The variance is the median over clusters, so that an outlier in one cannot inflate it.
        `input_eps` is the machine epsilon of the data's dtype.
        """
        column_statistics, variance = self.subsample.column_statistics, self._second_moment
        standardized_mean = column_statistics.mean / column_statistics.column_scale
        rounding_error = (64 * eps(variance)) ** 2 * (1 + standardized_mean**2)
        variance = get_namespace(variance).where(variance > rounding_error, variance, 0.0)
        within_fraction = _compute_positive_median(variance) if self.n_clusters > 1 else 1.0
        within_cluster, floor = column_statistics.compute_scale_and_floor(
            within_fraction * column_statistics.variance, input_eps
        )
        return VarianceScales(within_cluster, floor, quantization_variance)

    def has_sufficient_samples(self, n_coefficients: int, quantization_variance: Array) -> bool:
        """Whether maximum likelihood has enough samples in every column of every cluster.

        In a regression with `n_coefficients`, a training sample scores higher than a new one by
        about (n_coefficients + kurtosis / 2) / n_samples. A variance that is dominated by a few
        samples has a kurtosis near n_samples, and so fails for any n_samples.

        Synchronizes the device.
        """
        column_statistics, variance = self.subsample.column_statistics, self._second_moment
        if quantization_variance is not None:
            variance = variance + quantization_variance / column_statistics.column_scale**2
        kurtosis = self._fourth_moment / variance**2
        optimism = (n_coefficients + kurtosis / 2) / self.observed_counts
        optimism = get_namespace(variance).where(column_statistics.variance > 0, optimism, 0.0)
        return read_all_at_most(optimism, _MAX_OPTIMISM)


def estimate_quantization_variance(subsample: Subsample) -> Array:
    """step² / 12 for each quantized column and 0 for the others, or None if none is quantized.

    A column counts as quantized if it has fewer than half as many distinct values as samples. Its
    step is the median spacing of those values. Synchronizes the device.

    Derivation: rounded-rows.
    """
    if subsample.x.shape[0] < 2:
        return None
    xp, column_statistics = get_namespace(subsample.x), subsample.column_statistics
    observed_fraction = column_statistics.observed_weight / column_statistics.total_weight

    def estimate_steps(columns: slice) -> Array:
        sorted_values = xp.sort(subsample.x[:, columns], axis=0, stable=False)
        spacings = sorted_values[1:, :] - sorted_values[:-1, :]
        n_distinct = 1 + xp.sum(cast(spacings > 0, spacings.dtype), axis=0)
        n_observed = subsample.total_weight * observed_fraction[columns]
        is_quantized = (2 * n_distinct < n_observed) & (column_statistics.variance[columns] > 0)
        if not read_any(is_quantized):
            return xp.zeros_like(n_distinct)
        median_spacing = xp.where(n_distinct > 1, _compute_positive_median(spacings), math.inf)
        return xp.where(is_quantized, median_spacing, 0.0)

    step = xp.concat([estimate_steps(columns) for columns in split_columns(subsample.x)])
    if not read_any(step > 0):
        return None
    # The cap applies where under 1% of the samples leave the mode, which is too few to establish
    # a step. Missing values are not quantized.
    return xp.minimum(step**2 / 12, 8 * column_statistics.variance) * observed_fraction


def _compute_positive_median(values: Array) -> Array:
    """The lower median of the positive entries in each column of `values`, or 0 if it has none."""
    xp = get_namespace(values)
    n_positive = xp.count_nonzero(values > 0, axis=0)
    sorted_values = xp.sort(xp.where(values > 0, values, math.inf), axis=0, stable=False)
    median_index = clip_min(n_positive - 1, 0)[None, :] // 2
    median = xp.take_along_axis(sorted_values, median_index, axis=0)[0, :]
    return xp.where(n_positive > 0, median, 0.0)
