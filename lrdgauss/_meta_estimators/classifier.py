"""Generative classification, with one fitted density for each class."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from .._backend.arrays import cast, from_host, get_namespace, take, upcast
from .._backend.autodiff import Array
from .._backend.host_transfer import to_host
from .._backend.reductions import log_sum_exp
from .._distributions.mixture import Mixture
from .._fitting.data.targets import check_no_missing_labels, compute_if_lazy, load_to_host
from .._fitting.estimators.array_api import (
    check_same_backend,
    is_dispatch_enabled,
    is_in_memory_array,
)
from .._fitting.estimators.base import MixtureEstimator
from .._fitting.estimators.mixtures import EM, FactorEM
from .._fitting.estimators.scoring import compute_logpdf, score_block, score_dataset
from .base import N_FOLDS, MetaEstimator, UniqueSamples
from .regularized_discriminant import ClassDensities, RDAParameters

# The default estimator has a dense covariance up to this dim, and this rank above it.
_MAX_DENSE_DIM = 128
_DEFAULT_RANK = 32
# Cross-validation fits only enough folds to hold out this many samples.
_HELD_OUT_BUDGET = 1500
_SHRINKAGE_GRID = (1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_POOLING_GRID = (0.1, 0.5, 0.9)
_TEMPERATURE_GRID = 2.0 ** np.arange(0, 12, 0.5)
# The gain that justifies a higher temperature, in nats summed over all held-out samples.
_MIN_EVIDENCE = 2.0


@dataclasses.dataclass(repr=False, eq=False)
class Classifier(ClassifierMixin, MetaEstimator):  # type: ignore[misc]
    """Classify by Bayes' rule, with one fitted density for each class.

    This is regularized discriminant analysis. Each class's covariance is shrunk toward the pooled
    covariance, and then toward a diagonal or isotropic target. Both amounts and the target maximize
    the held-out accuracy, so linear and quadratic discriminant analysis are special cases. NaN in
    `X` marks a missing value.

    Parameters
    ----------
    estimator : EM, FactorEM or PCAEM, optional
        The estimator to fit to each class. By default `EM(1)`, or `FactorEM(1, 32)` for more than
        128 features. If it has diagonal noise, isotropic noise is tried too.

    Attributes
    ----------
    classes_ : (n_classes,)
        The class labels, in ascending order.
    mixture_ : Mixture
        The components of all classes, weighted by the class frequencies.
    pooling_, shrinkage_ : float
        The amounts of shrinkage toward the pooled covariance and toward the target, from 0 to 1.
    shrinkage_target_ : "diagonal" or "isotropic"
    temperature_ : float
        The divisor of the classes' log-densities, at least 1. It exceeds 1 if held-out samples show
        that the probabilities would otherwise be overconfident.
    trials_ : list of dict
        Each combination of hyperparameters that was tried, with its held-out `accuracy`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> lg.Classifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the class densities to `X` `(n_samples, dim)` and the labels `y` `(n_samples,)`.

        `sample_weight` holds frequency weights: a weight of 3 equals three copies of a sample.
        """
        return self._fit_atomically(X, y, sample_weight)

    @property
    def component_classes_(self) -> Array:
        """The class of each component of `mixture_`."""
        return take(self.classes_, np.array(self._class_indices), 0)

    def predict(self, X: Any) -> Array:
        """Predict the most probable class of each sample in `X`, as a NumPy array.

        Under scikit-learn's `array_api_dispatch`, numeric classes have the backend of `X`.
        """
        check_same_backend(self, "predict", X)
        labels = self._predict_on_host(X)
        return _convert_labels(labels, self.mixture_._like)

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities of each sample in `X`: `(n_samples, n_classes)`."""
        check_same_backend(self, "predict_proba", X)
        log_posterior = self.predict_log_proba(X)
        return get_namespace(log_posterior).exp(log_posterior)

    def predict_log_proba(self, X: Any) -> Array:
        """Predict the class log-probabilities of each sample in `X`: `(n_samples, n_classes)`."""
        check_is_fitted(self)
        check_same_backend(self, "predict_log_proba", X)
        n_classes = self.classes_.shape[0]
        scorer = functools.partial(
            _compute_log_posterior, np.array(self._class_indices), n_classes, self.temperature_
        )
        return score_dataset(self, self.mixture_, X, scorer, n_classes)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy: the weighted fraction of samples where `predict(X)` equals `y`."""
        predictions = self._predict_on_host(X)
        y, sample_weight = self._load_score_arguments(X, y, sample_weight)
        labels = _validate_labels(y, predictions.shape[0], warn=False)
        return float(accuracy_score(labels, predictions, sample_weight=sample_weight))

    def score_samples(self, X: Any) -> Array:
        """Compute the log-density of each sample in `X` under the mixture of all classes.

        A low value marks an outlier, which resembles no class.
        """
        check_is_fitted(self)
        return score_dataset(self, self.mixture_, X, compute_logpdf, 1)[:, 0]

    def _predict_on_host(self, X: Any) -> Array:
        """Predict the class of each sample in `X`, and copy the labels to the host."""
        log_posterior = self.predict_log_proba(X)
        class_indices = get_namespace(log_posterior).argmax(log_posterior, axis=1)
        return to_host(self.classes_)[to_host(class_indices)]

    def _fit_in_place(self, X: Any, y: Any, sample_weight: Any) -> None:
        y = compute_if_lazy(y)
        x, sample_weight, dtype, feature_names = self._load_training_data(X, y, sample_weight)
        labels = _validate_labels(load_to_host(y), x.shape[0], warn=True)
        check_classification_targets(labels)
        classes, encoded_labels = np.unique(labels, return_inverse=True)
        self.classes_ = _convert_labels(classes, y)
        samples = UniqueSamples.from_array(x, sample_weight, feature_names, encoded_labels)
        encoded_labels = encoded_labels[samples.original_indices]

        default_estimator: MixtureEstimator = EM(random_state=0)
        if x.shape[1] > _MAX_DENSE_DIM:
            default_estimator = FactorEM(1, _DEFAULT_RANK, random_state=0)
        template = self._clone_estimator(default_estimator, feature_names)
        trials = _run_trials(template, samples, encoded_labels, classes.size)
        best_trial = _select_best_trial(trials)

        densities = ClassDensities.fit(best_trial.template, samples, encoded_labels)
        self.pooling_, self.shrinkage_, self.shrinkage_target_ = best_trial.rda_parameters
        self.trials_ = [
            {**trial.rda_parameters._asdict(), "accuracy": trial.accuracy} for trial in trials
        ]
        self.temperature_ = best_trial.compute_temperature()
        self._class_indices = densities.class_indices.tolist()
        mixture = densities.build_mixture(best_trial.rda_parameters)
        self.mixture_ = mixture._with_dtype(dtype)._with_names(feature_names)


def _validate_labels(y: Any, n_samples: int, *, warn: bool) -> Array:
    """Convert the host labels `y` to a NumPy vector of length `n_samples`.

    `warn` enables scikit-learn's warning about a column vector.
    """
    labels = column_or_1d(y, warn=warn)
    if labels.shape[0] != n_samples:
        raise ValueError(f"y must hold one label for each of {n_samples} rows, got {len(labels)}")
    check_no_missing_labels("y", y)
    return labels


def _convert_labels(labels: Array, like: Any) -> Array:
    """Under `array_api_dispatch`, move numeric host `labels` to the device of an array `like`."""
    is_movable = labels.dtype.kind in "biuf" and is_in_memory_array(like)
    return from_host(labels, like) if is_movable and is_dispatch_enabled() else labels


def _log_sum_by_class(class_indices: Array, n_classes: int, log_terms: Array) -> Array:
    """Reduce `log_terms` (..., n_components) to (..., n_classes) by log-sum-exp within each class.

    `class_indices` is the class of each component, on the host and in ascending order.
    """
    xp = get_namespace(log_terms)
    class_sizes = np.bincount(class_indices, minlength=n_classes)
    class_starts = np.cumsum(class_sizes) - class_sizes
    offsets = np.arange(class_sizes.max())
    # Pad all classes to the same number of components, with the index of an appended −∞.
    padding_index = class_indices.size
    component_indices = np.where(
        offsets < class_sizes[:, None], class_starts[:, None] + offsets, padding_index
    )
    padded = xp.concat([log_terms, xp.full_like(log_terms[..., :1], -xp.inf)], axis=-1)
    grouped_shape = (*log_terms.shape[:-1], *component_indices.shape)
    grouped = xp.reshape(take(padded, component_indices.ravel(), -1), grouped_shape)
    return log_sum_exp(grouped, -1)[..., 0]


def _compute_log_joint(
    class_indices: Array, n_classes: int, mixture: Mixture, x: Array, observed: Array = None
) -> Array:
    """Compute log p(x, class), of shape (n_samples, n_classes), in the working precision.

    `class_indices` is the class of each component of `mixture`, on the host.
    """

    def score_joint_block(x_block: Array, observed_block: Array = None) -> Array:
        """Compute log p(x, class) for one block of `x` and, if there is one, of `observed`."""
        log_densities = mixture._compare_components(x_block, observed_block)
        log_terms = upcast(log_densities) + mixture._weights.log_weights
        return _log_sum_by_class(class_indices, n_classes, log_terms)

    return mixture._map_blocks(score_joint_block, class_indices.size, x, observed)


def _compute_log_posterior(
    class_indices: Array,
    n_classes: int,
    temperature: float,
    mixture: Mixture,
    x: Array,
    observed: Array = None,
) -> Array:
    """Compute log p(class | x), of shape (n_samples, n_classes), in the dtype of `x`.

    `class_indices` is the class of each component of `mixture`, on the host. `temperature` divides
    the log-densities of the classes, but not their log-priors.

    Derivation: class-posterior.
    """
    logits = _compute_log_joint(class_indices, n_classes, mixture, x, observed)
    if temperature != 1:
        log_priors = _log_sum_by_class(class_indices, n_classes, mixture._weights.log_weights)
        logits = logits / temperature + log_priors * (1 - 1 / temperature)
    logits = logits - get_namespace(logits).max(logits, axis=-1, keepdims=True)
    return cast(logits - log_sum_exp(logits, -1), x.dtype)


class _Trial(NamedTuple):
    """The held-out scores of one combination of hyperparameters."""

    template: MixtureEstimator
    rda_parameters: RDAParameters
    accuracy: float
    log_likelihood: float
    """The weighted sum of log p(x, class) at the true classes."""
    compute_temperature: Callable[[], float]
    """Rescores the held-out samples, so that no trial keeps an (n_samples, n_classes) array."""


def _select_best_trial(trials: list[_Trial]) -> _Trial:
    """Return the trial with the highest accuracy, breaking ties by log-likelihood."""
    return max(trials, key=lambda trial: (trial.accuracy, trial.log_likelihood))


def _select_temperature(
    log_joint: Array, labels: Array, weights: Array, log_priors: Array
) -> float:
    """Return the lowest temperature whose log-likelihood is within `_MIN_EVIDENCE` of the best.

    `log_joint` (n_samples, n_classes) holds log p(x, class) for the held-out samples, whose true
    class indices are `labels`. All arrays are on the host.
    """

    def compute_score(temperature: float) -> float:
        """Compute the weighted sum of log p(class | x) at the true classes."""
        logits = log_joint / temperature + log_priors * (1 - 1 / temperature)
        return float(special.log_softmax(logits, axis=-1)[np.arange(labels.size), labels] @ weights)

    scores = np.array([compute_score(temperature) for temperature in _TEMPERATURE_GRID])
    return float(_TEMPERATURE_GRID[np.argmax(scores >= scores.max() - _MIN_EVIDENCE)])


def _run_trials(
    template: MixtureEstimator, samples: UniqueSamples, labels: Array, n_classes: int
) -> list[_Trial]:
    """Cross-validate the RDA parameters for `template`. Synchronizes the device.

    For each shrinkage target, every shrinkage is tried with no pooling and with full pooling. The
    intermediate poolings are then tried with the best shrinkage and the next smaller one. `labels`
    is the class index of each of the `samples`, on the host.
    """
    n_samples = labels.size
    # The only sample of a class gets fold −1, so that it is never held out.
    fold_ids = np.where(np.bincount(labels)[labels] > 1, np.arange(n_samples) % N_FOLDS, -1)
    max_folds = math.ceil(_HELD_OUT_BUDGET * N_FOLDS / n_samples)
    folds = np.unique(fold_ids[fold_ids >= 0])[:max_folds]
    if not folds.size:
        strongest = RDAParameters(1.0, _SHRINKAGE_GRID[-1], "isotropic")
        return [
            _Trial(
                template,
                strongest,
                accuracy=0.0,
                log_likelihood=0.0,
                compute_temperature=lambda: 1.0,
            )
        ]
    weights = to_host(samples.weights)
    log_priors = np.log(np.maximum(np.bincount(labels, weights, n_classes), 1e-300))
    held_out_indices = np.concatenate([np.flatnonzero(fold_ids == fold) for fold in folds])
    held_out_labels = labels[held_out_indices]
    held_out_weights = weights[held_out_indices]
    held_out_folds = [samples.select(fold_ids == fold).x for fold in folds]

    @functools.cache
    def fit_folds(estimator: MixtureEstimator) -> list[ClassDensities]:
        """Fit `estimator` to the classes in the training samples of each fold."""
        train_masks = (fold_ids != fold for fold in folds)
        return [
            ClassDensities.fit(estimator, samples.select(mask), labels[mask])
            for mask in train_masks
        ]

    def read_held_out_log_joint(estimator: MixtureEstimator, parameters: RDAParameters) -> Array:
        """Compute log p(x, class) for the held-out samples of all folds, as one host array."""
        fold_results = []
        for densities, x in zip(fit_folds(estimator), held_out_folds, strict=True):
            scorer = functools.partial(_compute_log_joint, densities.class_indices, n_classes)
            fold_results.append(score_block(densities.build_mixture(parameters), scorer, x))
        return np.concatenate([to_host(log_joint) for log_joint in fold_results])

    def run_trial(estimator: MixtureEstimator, parameters: RDAParameters) -> _Trial:
        """Score `estimator`, regularized by `parameters`, on the held-out samples."""

        def compute_temperature() -> float:
            """Select the temperature for this trial."""
            log_joint = read_held_out_log_joint(estimator, parameters)
            return _select_temperature(log_joint, held_out_labels, held_out_weights, log_priors)

        log_joint = read_held_out_log_joint(estimator, parameters)
        is_correct = log_joint.argmax(axis=1) == held_out_labels
        # Rounding keeps the order of summation from breaking ties.
        accuracy = round(float(held_out_weights @ is_correct / held_out_weights.sum()), 12)
        true_class_log_joint = log_joint[np.arange(held_out_labels.size), held_out_labels]
        log_likelihood = float(held_out_weights @ true_class_log_joint)
        return _Trial(estimator, parameters, accuracy, log_likelihood, compute_temperature)

    trials: list[_Trial] = []
    for target in ("diagonal", "isotropic"):
        estimator = template
        if target == "isotropic" and getattr(template, "noise", None) == "diagonal":
            estimator = copy.copy(template).set_params(noise=target)
        endpoint_trials = [
            run_trial(estimator, RDAParameters(pooling, shrinkage, target))
            for pooling, shrinkage in itertools.product((0.0, 1.0), _SHRINKAGE_GRID)
        ]
        best_shrinkage = _select_best_trial(endpoint_trials).rda_parameters.shrinkage
        best_index = _SHRINKAGE_GRID.index(best_shrinkage)
        nearby_shrinkages = _SHRINKAGE_GRID[max(best_index - 1, 0) : best_index + 1]
        trials += endpoint_trials
        trials += [
            run_trial(estimator, RDAParameters(pooling, shrinkage, target))
            for pooling, shrinkage in itertools.product(_POOLING_GRID, nearby_shrinkages)
        ]
    return trials
