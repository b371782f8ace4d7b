"""Cross-validated selection of the options with which a regressor best predicts its targets."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import sum_last_axis, take
from .._backend.autodiff import Array
from .._backend.host_transfer import read_scalar, to_host
from .._distributions.mixture import Mixture
from .._fitting.estimators.base import MixtureEstimator
from .._fitting.estimators.scoring import compute_logpdf, score_block
from .._fitting.settings import is_auto, parse_size
from .base import N_FOLDS, UniqueSamples
from .conditional import add_target_noise, predict_moments

# Cross-validation fits only enough folds to hold out this many samples.
_HELD_OUT_BUDGET = 5000
_MIN_CONTIGUOUS_FOLD_SAMPLES = 200
# The number of Voronoi regions within which the overlap of contiguous folds is measured.
_N_REGIONS = 16
# The geometric grid of ridge fractions.
_GRID_RATIO = 4.0
_INITIAL_RIDGE_FRACTION = 4.0**-3
_MIN_RIDGE_FRACTION = 4.0**-12
_MAX_RIDGE_FRACTION = 16.0
# The gains that justify a step along that grid, and more components. Both are in nats, summed over
# all held-out samples.
_MIN_GAIN = 0.1
_MIN_EVIDENCE = 3.0


class _Split(NamedTuple):
    """The training and held-out samples of one cross-validation fold."""

    train: UniqueSamples
    held_out: UniqueSamples


class _Trial(NamedTuple):
    """The cross-validation result of one combination of options."""

    n_components: int
    ridge_fraction: float
    """The ridge, as a fraction of the within-component variance."""
    estimators: list[MixtureEstimator]
    """The fitted estimator of each fold."""
    extra_variance: Array
    """(n_targets,), on the host: the noise variance that is added to each target."""
    score: float
    """The total log-density of the held-out targets."""


class RegressionSearch:
    """The search for a regressor's "auto" options. It synchronizes the device in every trial.

    It doubles `n_components` while the held-out score improves, and at each value tunes the
    shrinkage by hill climbing on a geometric grid.

    Parameters
    ----------
    template : MixtureEstimator
        The unfitted estimator, whose "auto" options are selected.
    samples : UniqueSamples
        The `n_inputs` input columns, followed by the target columns.
    n_inputs : int
    """

    def __init__(self, template: MixtureEstimator, samples: UniqueSamples, n_inputs: int) -> None:
        self.template = template
        self.samples = samples
        self.n_inputs = n_inputs
        self.trials: list[dict[str, Any]] = []
        self._fixed_options: dict[str, Any] = {}

    def find_best_options(self) -> tuple[dict[str, Any], Array]:
        """Return the options for the fit to all samples, and the variance to add to each target."""
        template = self.template
        n_samples, dim = self.samples.x.shape
        n_components = parse_size("n_components", template.n_components, 1)
        is_auto_components = is_auto(template.n_components) and isinstance(template.init, str)
        has_auto_options = is_auto_components or is_auto(template.shrinkage)
        if not has_auto_options or n_samples < 2 * max(N_FOLDS, n_components):
            return {}, np.zeros(dim - self.n_inputs)
        if isinstance(template.init, Mixture):
            n_components = template.init._like.shape[0]
        if is_auto(getattr(template, "rank", None)):
            pilot_estimator = self.samples.fit_estimator(template, n_components=n_components)
            self._fixed_options["rank"] = pilot_estimator.rank_

        best = latest = self._tune_shrinkage(n_components, _INITIAL_RIDGE_FRACTION)
        # Stop after two doublings without a gain, or before a component averages under 10 samples.
        while is_auto_components:
            if latest.n_components > min(2 * best.n_components, n_samples / 20):
                break
            ridge_fraction = max(latest.ridge_fraction, _INITIAL_RIDGE_FRACTION / _GRID_RATIO)
            latest = self._tune_shrinkage(2 * latest.n_components, ridge_fraction)
            if latest.score > best.score + _MIN_EVIDENCE:
                best = latest
        options = self._build_options(best.n_components, best.ridge_fraction, self.samples)
        return options, best.extra_variance

    @functools.cached_property
    def _splits(self) -> list[_Split]:
        """The cross-validation splits that fit within `_HELD_OUT_BUDGET`, middle fold first."""
        samples = self.samples
        fold_ids = _assign_folds(samples, self.n_inputs)
        max_folds = math.ceil(_HELD_OUT_BUDGET * N_FOLDS / samples.x.shape[0])
        return [
            _Split(samples.select(fold_ids != fold), samples.select(fold_ids == fold))
            for fold in np.roll(np.arange(N_FOLDS), 3)[:max_folds]
        ]

    def _build_options(
        self, n_components: int, ridge_fraction: float, samples: UniqueSamples
    ) -> dict[str, Any]:
        """Build the estimator's options for a fit to `samples`.

        An "auto" `shrinkage` becomes `ridge_fraction` times the mean weight of a component.
        """
        options = {"n_components": n_components, **self._fixed_options}
        if is_auto(self.template.shrinkage):
            options["shrinkage"] = ridge_fraction * _read_total_weight(samples) / n_components
        return options

    def _tune_shrinkage(self, n_components: int, initial_fraction: float) -> _Trial:
        """Hill-climb from the ridge fraction `initial_fraction`, and return the best trial.

        Larger fractions are tried only if the first smaller one gains nothing.
        """
        initial = best = self._run_trial(n_components, initial_fraction, previous=None)
        if not is_auto(self.template.shrinkage):
            return initial
        for multiplier in (1 / _GRID_RATIO, _GRID_RATIO):
            while _MIN_RIDGE_FRACTION <= best.ridge_fraction * multiplier <= _MAX_RIDGE_FRACTION:
                trial = self._run_trial(
                    n_components, best.ridge_fraction * multiplier, previous=best
                )
                # The negated comparison also rejects a NaN score.
                if not trial.score > best.score + _MIN_GAIN:
                    break
                best = trial
            if best is not initial:
                break
        return best

    def _run_trial(
        self, n_components: int, ridge_fraction: float, previous: _Trial | None
    ) -> _Trial:
        """Fit and score every fold with these options, and append the result to `trials`.

        If `previous` is given, each fold is warm-started from its fit in that trial.
        """
        templates = previous.estimators if previous else [self.template] * len(self._splits)
        estimators = []
        fitted_folds = []
        for template, (train, held_out) in zip(templates, self._splits, strict=True):
            options = self._build_options(n_components, ridge_fraction, train)
            estimator = train.fit_estimator(template, warm_start=previous is not None, **options)
            estimators.append(estimator)
            fitted_folds.append((estimator.mixture_, held_out))
        total_weight = sum(_read_total_weight(split.held_out) for split in self._splits)
        score = sum(self._read_held_out_score(joint, held_out) for joint, held_out in fitted_folds)

        # Without extra variance, the ridge would also have to widen the prediction intervals.
        unexplained_error = sum(
            self._read_unexplained_squared_error(joint, held_out)
            for joint, held_out in fitted_folds
        )
        extra_variance = np.fmax(unexplained_error / total_weight, 0)
        score_with_noise = score
        if extra_variance.any():
            score_with_noise = sum(
                self._read_held_out_score(add_target_noise(joint, extra_variance), held_out)
                for joint, held_out in fitted_folds
            )
        if score_with_noise > score:
            score = score_with_noise
        else:
            extra_variance = np.zeros_like(extra_variance)

        options = self._build_options(n_components, ridge_fraction, self.samples)
        self.trials.append({**options, "score": score / total_weight})
        return _Trial(n_components, ridge_fraction, estimators, extra_variance, score)

    def _read_unexplained_squared_error(self, joint: Mixture, held_out: UniqueSamples) -> Array:
        """Sum each target's squared error minus its predicted variance over `held_out`.

        The sum is weighted, and the result is a host array of shape (n_targets,).
        """
        input_marginal = joint._marginal(np.arange(self.n_inputs))
        return_std = True
        scorer = functools.partial(predict_moments, joint, return_std)
        moments = score_block(input_marginal, scorer, held_out.x[:, : self.n_inputs])
        mean, std = np.hsplit(to_host(moments), 2)
        targets = to_host(held_out.x[:, self.n_inputs :])
        return to_host(held_out.weights) @ ((targets - mean) ** 2 - std**2)

    def _read_held_out_score(self, joint: Mixture, held_out: UniqueSamples) -> float:
        """Compute the weighted sum of log p(y | x) = log p(x, y) − log p(x) over `held_out`."""
        input_marginal = joint._marginal(np.arange(self.n_inputs))
        input_logpdf = score_block(input_marginal, compute_logpdf, held_out.x[:, : self.n_inputs])
        joint_logpdf = score_block(joint, compute_logpdf, held_out.x)
        return read_scalar(held_out.weights @ (joint_logpdf - input_logpdf)[:, 0], 0)


def _read_total_weight(samples: UniqueSamples) -> float:
    """Return the sum of the weights of `samples`."""
    return read_scalar(sum_last_axis(samples.weights), 0)


def _assign_folds(samples: UniqueSamples, n_inputs: int) -> Array:
    """Return the fold of each of the `samples`, on the host. May synchronize the device.

    The folds are contiguous in the original order. They are interleaved instead if there are few
    samples, or if those are sorted so that predicting a contiguous fold would be extrapolation.
    """
    n_samples = samples.original_indices.size
    original_order = np.argsort(samples.original_indices)
    contiguous_fold_ids = np.argsort(original_order) * N_FOLDS // n_samples
    if n_samples >= _MIN_CONTIGUOUS_FOLD_SAMPLES:
        subsample_indices = original_order[:: math.ceil(n_samples / _HELD_OUT_BUDGET)]
        centered = to_host(take(samples.x, subsample_indices, 0) - samples.mean)
        normalized = np.nan_to_num(centered / np.sqrt(np.nansum(centered**2, axis=0)))
        inputs, targets = np.hsplit(normalized, [n_inputs])
        fold_ids = contiguous_fold_ids[subsample_indices]
        if all(_compute_fold_overlap(x, fold_ids) > 0.5 for x in (inputs, targets)):
            return contiguous_fold_ids
    return np.arange(n_samples) % N_FOLDS


def _compute_fold_overlap(x: Array, fold_ids: Array) -> float:
    """Estimate the probability that two samples in one region of space are in different folds.

    The regions are the Voronoi cells of evenly spaced rows of the host array `x` (n_samples, dim).
    """
    centers = x[np.linspace(0, len(x) - 1, _N_REGIONS, dtype=int)]
    region_ids = np.argmax(2 * x @ centers.T - np.sum(centers**2, axis=1), axis=1)
    flat_counts = np.bincount(region_ids * N_FOLDS + fold_ids, minlength=_N_REGIONS * N_FOLDS)
    counts = flat_counts.reshape(_N_REGIONS, N_FOLDS)
    same_fold_fraction = counts[region_ids, fold_ids] / counts.sum(axis=1)[region_ids]
    return float(1 - np.mean(same_fold_fraction))
