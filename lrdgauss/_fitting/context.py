"""The subsample of one fit, and what the later stages of the pipeline derive from it."""

import functools
from typing import Any

import numpy as np

from .._backend.arrays import get_namespace, indices_from_host
from .._backend.autodiff import Array
from .._backend.host_transfer import read_any
from .._covariance.base import CovarianceStructure
from .data.column_statistics import ColumnStatistics
from .data.dataset import Dataset
from .data.pca import compress_to_sigma_points
from .em.family import ComponentFamily
from .em.parameters import MixtureParameters
from .em.regularization import VarianceScales
from .initialization.cluster_statistics import ClusterStatistics, estimate_quantization_variance
from .initialization.initializer import Initializer
from .initialization.subsample import Subsample
from .selection.cross_validation import CrossValidator, Hyperparameters
from .selection.search import HyperparameterSearch
from .settings import FitOptions

_SUBSAMPLE_SIZE = 2048
_MAX_SUBSAMPLE_BLOCKS = 16
# Selecting the rank or the number of components uses a subsample this many times as large.
_SIZE_SELECTION_SUBSAMPLE_FACTOR = 4


class FitContext[C: CovarianceStructure]:
    """The inputs of one fit, with a subsample of the dataset and its column statistics.

    Constructing it makes a pass over `dataset`, and synchronizes the device.
    """

    def __init__(self, family: ComponentFamily[C], dataset: Dataset, options: FitOptions) -> None:
        self.family = family
        self.options = options
        self.is_selecting_size = bool(options.auto_options & {"n_components", "rank"})
        self.is_mixture = options.n_components > 1 or "n_components" in options.auto_options

        # Enough rows to locate every component, in no more memory than the model or a few blocks.
        min_samples = 4 * options.n_components * (family.rank + 1)
        max_samples = dataset.get_block_rows(dataset.dim // _MAX_SUBSAMPLE_BLOCKS, min_samples)
        n_samples = min(_SUBSAMPLE_SIZE, max_samples)
        if self.is_selecting_size:
            n_samples *= _SIZE_SELECTION_SUBSAMPLE_FACTOR
        self.subsample = Subsample.from_dataset(
            dataset, n_samples, options.generator, options.names, include_distant=self.is_mixture
        )
        self.column_statistics = statistics = self.subsample.column_statistics
        statistics.check_columns_observed(options.names)
        self.inliers = self.subsample if family.df is None else self.subsample.exclude_outliers()
        """The subsample from which initial parameters and variance scales are computed."""

        # A single Gaussian on complete data depends only on their mean and covariance.
        if not (self.is_mixture or self.is_selecting_size or statistics.has_missing or family.df):
            dataset = compress_to_sigma_points(
                dataset, statistics.mean, statistics.total_weight, family.rank
            )
        self.dataset = dataset
        """The data on which EM converges."""
        self.trials: list[dict[str, Any]] = []
        """The hyperparameters and held-out score of each cross-validation trial so far."""

    @functools.cached_property
    def initial_hyperparameters(self) -> Hyperparameters:
        """The hyperparameters as given, with each "auto" at its value before selection."""
        options, target = self.options, self.options.shrinkage_target
        if target == "auto":
            target = "isotropic" if self.family.is_isotropic else "diagonal"
        return Hyperparameters(options.n_components, self.family.rank, options.shrinkage, target)

    @functools.cached_property
    def quantization_variance(self) -> Array:
        """The variance (dim,) that keeps components from collapsing onto repeated values, or None.

        A single Gaussian cannot collapse, and an explicit shrinkage=0 asks for no regularization.
        The first access synchronizes the device.
        """
        is_regularized = self.options.shrinkage or "shrinkage" in self.options.auto_options
        is_student = self.family.df is not None
        variance = None
        if is_regularized and (self.is_mixture or is_student):
            variance = estimate_quantization_variance(self.inliers)
        statistics = self.inliers.column_statistics
        if not (is_student and read_any(statistics.variance == 0)):
            return variance
        # To a Student-t, a constant column would be a dimension with every sample at the center.
        floor = self.compute_marginal_scales(statistics).floor
        xp = get_namespace(floor)
        return xp.where(statistics.variance > 0, 0.0 if variance is None else variance, floor)

    def compute_marginal_scales(self, statistics: ColumnStatistics) -> VarianceScales:
        """The variance scales of data with column `statistics`, taken as a single cluster."""
        variance, floor = statistics.compute_scale_and_floor(
            statistics.variance, self.options.input_eps
        )
        return VarianceScales(variance, floor)

    def compute_cluster_scales(self, clusters: ClusterStatistics) -> VarianceScales:
        """The variance scales within `clusters`, with the quantization variance."""
        return clusters.compute_scales(self.quantization_variance, self.options.input_eps)

    def compute_cluster_statistics(self, parameters: MixtureParameters[C]) -> ClusterStatistics:
        """Cluster the inliers by their most probable component under `parameters`."""
        inliers, n_components = self.inliers, parameters.mean.shape[0]
        if n_components > 1:
            labels = inliers.predict_labels(parameters, n_components)[0, :]
        else:
            labels = indices_from_host(np.zeros(inliers.x.shape[0], int), inliers.x)
        return ClusterStatistics(inliers, labels, n_components)

    def build_initializer(self, shrinkage_target: str) -> Initializer:
        """Build an `Initializer` on the inliers, in the units that `shrinkage_target` implies."""
        return Initializer(
            self.inliers, self.quantization_variance, self.options.input_eps, shrinkage_target
        )

    def build_search(
        self, subsample: Subsample, clusters: ClusterStatistics, scales: VarianceScales
    ) -> HyperparameterSearch[C]:
        """Build a search on folds of `subsample`, which appends its trials to `trials`."""

        def record_trial(hyperparameters: Hyperparameters, score: float) -> None:
            self.trials.append({**hyperparameters._asdict(), "score": score})
            self.options.report(score)

        validator = CrossValidator(self.family, subsample, clusters, scales, record_trial)
        initializer = self.build_initializer(self.initial_hyperparameters.shrinkage_target)
        return HyperparameterSearch(validator, initializer, self.options.auto_options)
