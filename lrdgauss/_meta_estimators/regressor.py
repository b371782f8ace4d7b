"""Regression by conditioning a mixture that was fitted to the inputs and targets together."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from .._backend.arrays import from_host, get_namespace, ignore_float_errors, upcast
from .._backend.autodiff import Array
from .._backend.pytree import with_backend_context
from .._backend.validation.alignment import align_last_axis, get_labels
from .._backend.validation.arrays import as_float_arrays, check_finite, check_not_infinite
from .._backend.validation.feature_names import FeatureNames, concatenate_names
from .._distributions.mixture import Mixture
from .._fitting.data.column_statistics import compute_column_statistics
from .._fitting.data.dataset import InMemoryDataset
from .._fitting.data.targets import compute_if_lazy, load_to_host
from .._fitting.data.validation import validate_input
from .._fitting.estimators.array_api import adapt_to_input, check_same_backend
from .._fitting.estimators.mixtures import EM
from .._fitting.estimators.scoring import score_dataset
from .base import MetaEstimator, UniqueSamples
from .conditional import add_target_noise, condition_on_inputs, predict_moments
from .regressor_search import RegressionSearch


@dataclasses.dataclass(repr=False, eq=False)
class Regressor(RegressorMixin, MetaEstimator):  # type: ignore[misc]
    """Mixture regression: the distribution of `y` given `X`, under a mixture fitted to both.

    An "auto" `n_components` or `shrinkage` is selected by the log-density of held-out targets. The
    cross-validation folds are contiguous blocks of samples if each block resembles the whole
    dataset, which prevents leakage between neighboring samples of one trajectory. NaN in `X` marks
    a missing value.

    Parameters
    ----------
    estimator : EM, FactorEM or PCAEM, optional
        The estimator of the joint mixture. By default `EM("auto")`, which with one component is
        ridge regression.

    Attributes
    ----------
    estimator_ : EM, FactorEM or PCAEM
        The estimator fitted to all samples with the selected options.
    mixture_ : Mixture
        The joint mixture over the columns of `X`, followed by those of `y`. It has names if both
        have distinct labels, unless only one has strings. The name of a series counts as its label.
    extra_variance_ : (n_targets,)
        The variance that `mixture_` adds to each target of `estimator_`. It is positive where the
        held-out errors were larger than the estimator predicted.
    trials_ : list of dict
        Each combination of options that was tried, with the mean log-density `score` of the
        held-out targets.

    Examples
    --------
    >>> t = np.linspace(-3, 3, 300)[:, None]
    >>> y = abs(t[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 300)
    >>> fitted = lg.Regressor(lg.EM(2, random_state=0)).fit(t, y)
    >>> [values.round(1) for values in fitted.predict([[-2], [2.5]], return_std=True)]
    [array([2. , 2.5]), array([0.1, 0.1])]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the inputs `X` and the targets `y`, `(n_samples,)` or `(n_samples, n_targets)`.

        `sample_weight` holds frequency weights: a weight of 3 equals three copies of a sample.
        """
        return self._fit_atomically(X, y, sample_weight)

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the conditional mean of the targets for each sample in `X`.

        With `return_std`, also return their standard deviation. Both have the shape
        `(n_samples,)` or `(n_samples, n_targets)`, as `y` had in `fit`.
        """
        check_is_fitted(self)
        check_same_backend(self, "predict", X)
        n_targets = self.mixture_.dim - self.n_features_in_
        n_columns = 2 * n_targets if return_std else n_targets
        scorer = functools.partial(predict_moments, self.mixture_, return_std)
        moments = score_dataset(self, self._input_marginal, X, scorer, n_columns)
        mean = moments[:, 0] if self._is_target_1d else moments[:, :n_targets]
        if not return_std:
            return mean
        std = moments[:, 1] if self._is_target_1d else moments[:, n_targets:]
        return mean, std

    @with_backend_context
    @ignore_float_errors()
    def predict_distribution(self, X: Any) -> Mixture:
        """Predict the conditional distribution of the targets for each sample in `X`.

        The result has `batch_shape` `(n_samples,)`, and offers `interval` and `sample`.
        """
        check_is_fitted(self)
        dataset = validate_input(self, X, None, self._input_marginal._names, reset=False).dataset
        x, dtype = self._input_marginal._check_samples_with_missing(
            "X", compute_if_lazy(dataset.array)
        )
        return condition_on_inputs(self.mixture_, x, dtype)._with_names(self._target_names)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination R² of `predict(X)`, averaged over targets."""
        predictions = load_to_host(self.predict(X))
        y, sample_weight = self._load_score_arguments(X, y, sample_weight)
        if self._target_names and np.ndim(y) == 2:
            y = align_last_axis("y", y, self._target_names)
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    def _fit_in_place(self, X: Any, y: Any, sample_weight: Any) -> None:
        y = adapt_to_input(compute_if_lazy(y), X)
        x, sample_weight, dtype, input_names = self._load_training_data(X, y, sample_weight)
        xp = get_namespace(x)
        n_samples, n_inputs = x.shape
        _, target_labels = get_labels(y)
        series_names = _get_series_names(y)
        # An empty slice of `x` supplies the backend and device, to which `y` is converted.
        _, y = as_float_arrays(X=x[:0, :], y=y)
        y = upcast(y)
        if y.ndim not in (1, 2) or y.shape[0] != n_samples or 0 in y.shape:
            raise ValueError(
                f"y must have shape ({n_samples},) or ({n_samples}, n_targets), "
                f"got {tuple(y.shape)}"
            )
        self._is_target_1d = y.ndim == 1
        self._target_names = FeatureNames.from_labels("y", target_labels if y.ndim > 1 else None)

        # Check X and y before they are joined, so that an error names the right one.
        check_finite(self._target_names, y=y)
        check_not_infinite("X", x, input_names)
        dataset = InMemoryDataset(x, sample_weight)
        column_statistics = compute_column_statistics(dataset, x, sample_weight, input_names)
        column_statistics.check_columns_observed(input_names)
        joint_names = concatenate_names(
            input_names, series_names if self._is_target_1d else self._target_names
        )
        samples = UniqueSamples.from_array(
            xp.concat([x, xp.reshape(y, (n_samples, -1))], axis=1), sample_weight, names=None
        )

        template = self._clone_estimator(EM("auto", random_state=0), joint_names)
        search = RegressionSearch(template, samples, n_inputs)
        options, extra_variance = search.find_best_options()
        self.extra_variance_ = from_host(extra_variance, x, x.dtype)
        self.estimator_ = samples.fit_estimator(template, warn=True, **options)
        self.trials_ = search.trials
        mixture = add_target_noise(self.estimator_.mixture_, extra_variance)._with_dtype(dtype)
        self.mixture_ = mixture._with_names(joint_names)
        self._input_marginal = mixture.marginal(range(n_inputs))._with_names(input_names)


def _get_series_names(y: Any) -> FeatureNames | None:
    """Return the name of a series `y` as a feature name, or None. In polars, "" means unnamed."""
    labels = get_labels(y.to_frame())[1] if hasattr(y, "to_frame") else None
    return None if labels == ("",) else FeatureNames.from_labels("y", labels)
