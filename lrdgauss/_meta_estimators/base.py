"""The base class of the meta-estimators, and the deduplicated samples that they fit to."""

import copy
import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from .._backend.arrays import DType, get_namespace, ignore_float_errors, take
from .._backend.autodiff import Array, detach
from .._backend.host_transfer import read_any, to_host
from .._backend.parallel.grouping import sum_by_label
from .._backend.pytree import with_backend_context
from .._backend.validation.alignment import check_row_labels
from .._backend.validation.conversion import is_dask_collection
from .._backend.validation.feature_names import FeatureNames, get_permutation
from .._distributions.mixture import Mixture
from .._fitting.data.column_statistics import compute_column_statistics, mask_empty_rows
from .._fitting.data.dataset import InMemoryDataset
from .._fitting.data.duplicates import compute_row_ids
from .._fitting.data.targets import load_to_host
from .._fitting.data.validation import validate_input
from .._fitting.estimators.array_api import adapt_to_input
from .._fitting.estimators.base import MixtureEstimator

N_FOLDS = 5
# The z-score that replaces a missing value when samples are sorted. It is large enough to group
# them by missing-value pattern, so that each pattern is divided equally among the folds.
_MISSING_Z_SCORE = 1e3


class TrainingData(NamedTuple):
    """The validated `X` and `sample_weight` of a fit, in memory."""

    x: Array
    """(n_samples, dim), in the working precision."""
    weights: Array
    """(n_samples,), scaled so that a weight of 1 counts as one sample."""
    result_dtype: DType
    feature_names: FeatureNames | None


@dataclasses.dataclass(repr=False, eq=False)
class MetaEstimator(BaseEstimator):  # type: ignore[misc]
    """Base class of the estimators that wrap a mixture `estimator`.

    Fitting is atomic: a fit that fails or is interrupted leaves the previous fit unchanged.
    """

    estimator: MixtureEstimator | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.array_api_support = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        """Whether a fit has completed."""
        return hasattr(self, "mixture_")

    @with_backend_context
    @ignore_float_errors()
    def _fit_atomically(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> Self:
        """Fit a shallow copy of `self`, and adopt its attributes only if the fit succeeds."""
        working_copy = copy.copy(self)
        working_copy._fit_in_place(X, y, adapt_to_input(sample_weight, X), **options)
        self.__dict__ = working_copy.__dict__
        return self

    def _fit_in_place(self, X: Any, y: Any, sample_weight: Any) -> None:
        """Fit to `X`, `y` and `sample_weight`, and set the fitted attributes on `self`."""
        raise NotImplementedError

    def _clone_estimator(
        self, default: MixtureEstimator, feature_names: FeatureNames | None = None
    ) -> MixtureEstimator:
        """Return an unfitted copy of `estimator`, or `default` if `estimator` is None.

        If the copy's `init` is a mixture, its coordinates are reordered to match `feature_names`.
        """
        if self.estimator is None:
            return default
        if not isinstance(self.estimator, MixtureEstimator):
            raise TypeError(
                f"estimator must be an EM, FactorEM or PCAEM, got {type(self.estimator).__name__}"
            )
        template: MixtureEstimator = clone(self.estimator)
        if isinstance(init := template.init, Mixture):
            permutation = get_permutation("init", init._names, feature_names)
            template.init = init if permutation is None else init.marginal(permutation)
        return template

    def _load_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        """Validate the arguments of a supervised fit, and load `X` and `sample_weight`."""
        class_name = type(self).__name__
        if y is None:
            # scikit-learn's estimator checks match this wording.
            raise ValueError(f"{class_name} requires y to be passed, but the target y is None")
        if is_dask_collection(X):
            raise TypeError(
                f"X must be in memory to fit a {class_name}, got a Dask {type(X).__name__}; "
                "call compute() on it"
            )
        init = getattr(self.estimator, "init", "")
        if not isinstance(init, str | Mixture):
            raise TypeError(
                f"estimator.init must be a string or a Mixture, got {type(init).__name__}; "
                f"a {class_name} fits its estimator to subsets of X, so init cannot be labels"
            )
        check_row_labels(X, y=y, sample_weight=sample_weight)
        dataset, result_dtype, feature_names = validate_input(
            self, detach(X), detach(sample_weight), None, reset=True
        )
        x, weights = dataset.gather()
        return TrainingData(x, weights / dataset.compute_unit_weight(), result_dtype, feature_names)

    def _load_score_arguments(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
        """Copy `y` and `sample_weight` to the host, and check their row labels against `X`."""
        y, sample_weight = load_to_host(y), load_to_host(sample_weight)
        check_row_labels(X, y=y, sample_weight=sample_weight)
        return y, sample_weight


class UniqueSamples(NamedTuple):
    """The distinct samples of positive weight, in an order that depends only on their values.

    Merging duplicates makes an integer weight equivalent to that many copies, and keeps copies of
    a held-out sample out of the training folds.
    """

    x: Array
    """(n_samples, dim)."""
    weights: Array
    """(n_samples,): the total weight of each sample's copies."""
    original_indices: Array
    """(n_samples,), on the host: the index of each sample's first copy in the input."""
    mean: Array
    """(dim,): the column means of the entire input, which `select` does not change."""

    @classmethod
    def from_array(
        cls, x: Array, weights: Array, names: FeatureNames | None, labels: Array = None
    ) -> UniqueSamples:
        """Deduplicate the rows of `x` and sum their `weights`. Synchronizes the device.

        Rows with different integer `labels` (on the host) count as distinct, and are sorted by
        label first. The feature `names` appear in the error for a column with no observed value.
        """
        column_statistics = compute_column_statistics(
            InMemoryDataset(x, weights), x, weights, names
        )
        column_statistics.check_columns_observed(names)
        valid_indices = np.flatnonzero(to_host(mask_empty_rows(x, weights) > 0))
        x = take(x, valid_indices, 0) if valid_indices.size < x.shape[0] else x
        sort_keys = compute_row_ids(x, column_statistics, _MISSING_Z_SCORE)
        if labels is not None:
            sort_keys = labels[valid_indices] * valid_indices.size + sort_keys
        _, first_indices, group_ids = np.unique(sort_keys, return_index=True, return_inverse=True)
        weights = sum_by_label(group_ids, take(weights, valid_indices, 0))
        return cls(
            take(x, first_indices, 0), weights, valid_indices[first_indices], column_statistics.mean
        )

    def select(self, mask: Array) -> UniqueSamples:
        """Return the samples at which the host `mask` (n_samples,) is true."""
        indices = np.flatnonzero(mask)
        return self._replace(
            x=take(self.x, indices, 0),
            weights=take(self.weights, indices, 0),
            original_indices=self.original_indices[indices],
        )

    def fit_estimator(self, estimator: MixtureEstimator, warn: bool = False, **options: Any) -> Any:
        """Fit and return a copy of `estimator` whose parameters are overridden by `options`.

        A column with no observed value in these samples gets one observation at `mean`. `warn`
        enables the fit's warnings.
        """
        xp = get_namespace(self.x)
        x, weights = self.x, self.weights
        is_empty_column = xp.all(xp.isnan(x), axis=0)
        if read_any(is_empty_column):
            x = xp.concat([x, xp.where(is_empty_column, self.mean, xp.nan)[None, :]])
            weights = xp.concat([weights, xp.ones_like(weights[:1])])
        working_copy = copy.copy(estimator)
        working_copy.__dict__.update(options, progress=False)
        return working_copy._fit_atomically(x, weights, warn=warn)
