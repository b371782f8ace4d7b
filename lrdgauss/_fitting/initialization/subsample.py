"""The subsample on which the initial parameters, the shrinkage and the sizes are chosen."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..._backend.arrays import cast, get_namespace, sum_last_axis, take
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar, to_host
from ..._backend.random import RandomGenerator
from ..._backend.reductions import top_k_indices
from ..._backend.validation.feature_names import FeatureNames
from ..._covariance.base import CovarianceStructure
from ..._distributions.gaussian import Gaussian
from ..._kernels.rowwise import squared_norm
from ..data.column_statistics import ColumnStatistics, compute_column_statistics, mask_empty_rows
from ..data.dataset import ArrayTuple, Dataset, InMemoryDataset
from ..data.duplicates import compute_row_ids
from ..em.family import ComponentFamily, split_by_model
from ..em.parameters import MixtureParameters
from ..em.problem import EMProblem
from .kmeans import WeightedPoints

_MAX_DISTANT_SAMPLES = 64


@dataclasses.dataclass(frozen=True)
class Subsample:
    """Rows `x` (n_samples, dim) on the data's device. A weight of 1 counts as one sample."""

    x: Array
    weights: Array
    column_statistics: ColumnStatistics
    """The statistics of the full dataset."""
    generator: RandomGenerator

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        n_samples: int,
        generator: RandomGenerator,
        names: FeatureNames | None,
        include_distant: bool,
    ) -> Subsample:
        """Draw about `n_samples` rows of `dataset`, and compute its column statistics.

        `include_distant` adds the rows that lie far beyond those drawn. `names` label the columns
        in error messages. Synchronizes the device.
        """
        x, weights = dataset.draw_subsample(n_samples, generator)
        usable_indices = np.flatnonzero(to_host(mask_empty_rows(x, weights) > 0))
        if 0 < usable_indices.size < x.shape[0]:
            x, weights = take(x, usable_indices, 0), take(weights, usable_indices, 0)
        column_statistics = compute_column_statistics(dataset, x, weights, names)
        if dataset.n_samples <= n_samples:
            return cls(x, weights / column_statistics.unit_weight, column_statistics, generator)
        unit_weight = read_scalar(weights[0], 1)
        if include_distant:
            x, weights = _add_distant_samples(dataset, column_statistics, x, weights)
        return cls(x, weights / unit_weight, column_statistics, generator)

    @functools.cached_property
    def total_weight(self) -> float:
        """The sum of the weights. The first access synchronizes the device."""
        return read_scalar(sum_last_axis(self.weights), 0)

    @functools.cached_property
    def observed(self) -> Array:
        """1 for each observed entry of `x`, or None if the dataset has no missing values."""
        return cast(self.x == self.x, self.x.dtype) if self.column_statistics.has_missing else None

    @functools.cached_property
    def row_ids(self) -> Array:
        """Host integers from 0 that are equal only for duplicate rows, in any column units."""
        return compute_row_ids(self.x, self.column_statistics)

    @property
    def n_unique(self) -> int:
        """The number of distinct rows."""
        return int(self.row_ids.max()) + 1

    def build_problem[C: CovarianceStructure](
        self,
        family: ComponentFamily[C],
        n_components: int,
        variance_floor: Array,
        ridge: Array,
        weights: Array = None,
    ) -> EMProblem[C]:
        """Build the EM problem of fitting this subsample.

        `weights` (n_samples, n_models) gives each model its own sample weights. Their sum is read
        from the device.
        """
        if weights is None:
            weights, total_weight = self.weights, self.total_weight
        else:
            total_weight = read_scalar(get_namespace(weights).sum(weights), 0)
        dataset = InMemoryDataset(self.x, weights)
        has_missing = self.column_statistics.has_missing
        return EMProblem(
            family, n_components, dataset, total_weight, has_missing, variance_floor, ridge
        )

    def compute_log_joint(
        self, parameters: MixtureParameters[Any], n_components: int, ridge: Array = None
    ) -> Array:
        """log(weight × density) of each component at each row, under an optional `ridge`.

        The result is (n_models, n_components, n_samples).
        """
        components = Gaussian._from_params(parameters.mean, parameters.covariance)
        x = self.x[:, None, :]
        if self.observed is None:
            projection = components._make_projection(components._squared_mahalanobis(x))
        else:
            projection = components._project_observed(x, x == x).projection
        ridge_penalty = parameters.compute_ridge_penalty(ridge)
        # Components are on the last axis, so per-component arrays broadcast as they are.
        log_joint = parameters.compute_log_joint(projection, ridge_penalty, lambda array: array)
        return split_by_model(log_joint.mT, n_components)

    def exclude_outliers(self) -> Subsample:
        """A copy in which outliers have weight 0, and do not affect the column moments.

        Each outlier would otherwise attract a k-means seed and inflate every variance scale.
        """
        xp, statistics = get_namespace(self.x), self.column_statistics
        standardized = statistics.standardize(self.x)
        points = WeightedPoints(standardized, self.observed, self.weights, self.generator)
        is_outlier = points.find_outliers()
        weights = xp.where(is_outlier, 0.0, self.weights)
        inlier_statistics = compute_column_statistics(
            InMemoryDataset(self.x, weights), self.x, weights, None
        )
        # A column that varies only among the outliers keeps its moments.
        is_varying = inlier_statistics.variance > 0
        mean = xp.where(is_varying, inlier_statistics.mean, statistics.mean)
        variance = xp.where(is_varying, inlier_statistics.variance, statistics.variance)
        statistics = dataclasses.replace(statistics, mean=mean, variance=variance)
        x = xp.where(is_outlier[:, None], mean, self.x)
        return Subsample(x, weights, statistics, self.generator)

    def predict_labels(self, parameters: MixtureParameters[Any], n_components: int) -> Array:
        """Each row's most probable component in each model, (n_models, n_samples)."""
        log_joint = self.compute_log_joint(parameters, n_components)
        return get_namespace(self.x).argmax(log_joint, axis=1)


def _add_distant_samples(
    dataset: Dataset, column_statistics: ColumnStatistics, x: Array, weights: Array
) -> tuple[Array, Array]:
    """Extend the subsample `x` and its `weights` by the rows of `dataset` that lie far beyond it.

    A subsample misses a rare cluster, or represents it by one heavily weighted row. This adds the
    cluster's rows with their own weights. Synchronizes the device.
    """
    xp = get_namespace(x)

    def compute_distances(rows: Array) -> Array:
        return squared_norm(column_statistics.standardize(rows))

    subsample_distances = to_host(compute_distances(x))
    threshold = 2 * float(np.quantile(subsample_distances, 0.995))

    def collect_distant_rows(block: Array, block_weights: Array) -> ArrayTuple:
        is_distant = (compute_distances(block) > threshold) & (block_weights > 0)
        indices = np.flatnonzero(to_host(is_distant))[:_MAX_DISTANT_SAMPLES]
        if not indices.size:
            return [], []
        # Summing lists over the blocks concatenates them.
        return [take(block, indices, 0)], [take(block_weights, indices, 0)]

    block_rows = dataset.get_block_rows(dataset.dim, 8)
    row_blocks, weight_blocks = dataset.sum_blocks(collect_distant_rows, block_rows)
    if not row_blocks:
        return x, weights
    distant_x, distant_weights = xp.concat(row_blocks), xp.concat(weight_blocks)
    added = top_k_indices(compute_distances(distant_x), _MAX_DISTANT_SAMPLES)
    # If all distant rows are added, those that were also drawn must not count twice.
    is_incomplete = distant_x.shape[0] > _MAX_DISTANT_SAMPLES
    kept = np.flatnonzero((subsample_distances <= threshold) | is_incomplete)
    return (
        xp.concat([take(x, kept, 0), take(distant_x, added, 0)]),
        xp.concat([take(weights, kept, 0), take(distant_weights, added, 0)]),
    )
