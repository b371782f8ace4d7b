"""Cross-validation: one mixture for each fold of the subsample, all fitted as one batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import get_namespace, indices_from_host, one_hot, sum_last_axis, take
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar, to_host
from ..._backend.reductions import log_sum_exp
from ..._covariance.base import CovarianceStructure
from ..data.column_statistics import ColumnStatistics
from ..em.family import ComponentFamily
from ..em.loop import run_em
from ..em.parameters import MixtureParameters
from ..em.problem import EMProblem, EMState
from ..em.regularization import VarianceScales
from ..initialization.cluster_statistics import ClusterStatistics
from ..initialization.subsample import Subsample

_N_FOLDS = 5
# The samples and array elements to process, summed over folds. A large subsample gives a precise
# enough score from only some of its folds.
_SAMPLE_BUDGET = 3500
_ELEMENT_BUDGET = 1.5e6
# The nats per column that a held-out sample can lose in `Trial.score` and in `Trial.tail_score`.
# The first cap keeps a single outlier from inflating the variance of all columns.
_MAX_LOSS = 50.0
_MAX_TAIL_LOSS = 5000.0
_TRIAL_ITERATIONS = 8


def get_trial_tolerance(column_statistics: ColumnStatistics) -> float:
    """The gain, in nats per sample, below which EM no longer changes the held-out score."""
    dim = int(column_statistics.mean.shape[0])
    return 0.003 * dim / column_statistics.missing_slowdown**2


class Hyperparameters(NamedTuple):
    """The options that can be selected from the data."""

    n_components: int
    rank: int
    shrinkage: float
    shrinkage_target: str

    def get_min_samples(self, dim: int) -> int:
        """The number of samples needed to fit a column's mean and its regression on the others."""
        return 1 + min(self.rank, dim - 1)

    def compute_ridge(self, scales: VarianceScales, n_samples: float) -> Array:
        """The variance that `shrinkage` samples of the target add to a component of mean size."""
        fraction = self.shrinkage * self.n_components / n_samples
        return scales.compute_ridge(fraction, self.shrinkage_target)


class Trial[C: CovarianceStructure](NamedTuple):
    """One setting of the hyperparameters, fitted to every fold."""

    hyperparameters: Hyperparameters
    scales: VarianceScales
    state: EMState[C]
    """The last E-step."""
    parameters: MixtureParameters[C]
    """The result of the M-step after `state`, with one model for each fold."""
    score: float
    """The total log-density of the held-out samples, each under the model that did not see it."""
    tail_score: float
    """The held-out log-density with a much higher cap on the loss of an improbable sample."""

    def select_most_balanced_model(self) -> MixtureParameters[C]:
        """The model of the fold whose smallest component weight is largest.

        Another fold may have held out all samples of a component. Synchronizes the device.
        """
        n_components = self.hyperparameters.n_components
        log_weights = to_host(self.parameters.log_weights).reshape(-1, n_components)
        best_fold = log_weights.min(axis=1).argmax(keepdims=True)
        return self.parameters.select_models(best_fold, n_components)


class CrossValidator[C: CovarianceStructure]:
    """Fits and scores trials on folds of `subsample`. Its methods synchronize the device.

    The folds are stratified by `clusters`. `report` receives the hyperparameters and the held-out
    score per sample of each fitted trial.
    """

    def __init__(
        self,
        family: ComponentFamily[C],
        subsample: Subsample,
        clusters: ClusterStatistics,
        scales: VarianceScales,
        report: Callable[[Hyperparameters, float], None],
    ) -> None:
        self.family = family
        self.subsample = subsample
        self._report = report
        xp, x, weights = get_namespace(subsample.x), subsample.x, subsample.weights

        n_elements = math.prod(x.shape) * (1 if subsample.observed is None else 8)
        affordable_folds = round(min(_SAMPLE_BUDGET / x.shape[0], _ELEMENT_BUDGET / n_elements))
        self.n_folds = max(2, min(_N_FOLDS, affordable_folds))
        # Assign folds round-robin within each cluster, keeping duplicate rows in the same fold.
        sort_keys = to_host(clusters.labels) * subsample.n_unique + subsample.row_ids
        fold_indices = np.unique(sort_keys, return_inverse=True)[1] % _N_FOLDS
        self._fold_indicators = one_hot(indices_from_host(fold_indices, x), self.n_folds, x)
        self._held_out_weights = sum_last_axis(self._fold_indicators) * weights
        self.held_out_weight = read_scalar(sum_last_axis(self._held_out_weights), 0)
        """The total weight of the samples that some fold holds out."""
        self._train_weights = (1 - self._fold_indicators) * weights[:, None]

        # Each fold's shrinkage target must come from its training samples alone. Otherwise it
        # would leak which columns have rare values among the held-out samples.
        squared_residuals = clusters.compute_squared_residuals()
        train_scatter = self._train_weights.mT @ squared_residuals
        total_scatter = weights @ squared_residuals
        train_fraction = sum_last_axis(self._train_weights.mT)[:, None] / subsample.total_weight
        self._train_variance_ratio = xp.where(
            total_scatter > 0, train_scatter / total_scatter / train_fraction, 1.0
        )

        observed = 1.0 if subsample.observed is None else subsample.observed
        typical_log_density = -0.5 * xp.log(scales.within_cluster)
        self._score_floor = sum_last_axis(observed * (typical_log_density - _MAX_LOSS))
        self._tail_score_floor = sum_last_axis(observed * (typical_log_density - _MAX_TAIL_LOSS))

    def build_problem(
        self, hyperparameters: Hyperparameters, scales: VarianceScales
    ) -> EMProblem[C]:
        """Build the EM problem that fits one model to the training samples of each fold."""
        subsample, n_components = self.subsample, hyperparameters.n_components
        train_variance = scales.within_cluster * self._train_variance_ratio
        ridge = hyperparameters.compute_ridge(
            scales._replace(within_cluster=train_variance), subsample.total_weight
        )
        if hyperparameters.shrinkage:
            # A constant column would reward any decrease of its ridge, without limit.
            is_varying = subsample.column_statistics.variance > 0
            ridge = get_namespace(ridge).where(is_varying, ridge, 0.0)
            ridge = take(ridge, np.arange(self.n_folds).repeat(n_components), 0)
        family = self.family.with_rank(hyperparameters.rank)
        return subsample.build_problem(
            family, n_components, scales.floor, ridge, self._train_weights
        )

    def fit_trial(
        self,
        hyperparameters: Hyperparameters,
        scales: VarianceScales,
        parameters: MixtureParameters[C],
    ) -> Trial[C]:
        """Run a few EM iterations from `parameters`, which hold one model for each fold."""
        problem = self.build_problem(hyperparameters, scales)
        state = problem.run_e_step(parameters.with_default_df(self.family.df))
        return self._continue_fit(problem, hyperparameters, scales, state)

    def refit_with_shrinkage(
        self, trial: Trial[C], shrinkage: float, shrinkage_target: str
    ) -> Trial[C]:
        """Continue EM from `trial` with another `shrinkage` and `shrinkage_target`.

        Several iterations are needed, because the factors and the imputed values in `trial` still
        reflect its own shrinkage.
        """
        hyperparameters = trial.hyperparameters._replace(
            shrinkage=shrinkage, shrinkage_target=shrinkage_target
        )
        problem = self.build_problem(hyperparameters, trial.scales)
        return self._continue_fit(problem, hyperparameters, trial.scales, trial.state)

    def score_after_one_m_step(
        self, trial: Trial[C], shrinkage: float, shrinkage_target: str
    ) -> Trial[C]:
        """Rescore `trial` after one M-step with `shrinkage` and `shrinkage_target`.

        Reuses the E-step statistics of `trial`, so it underestimates a decrease in held-out score.
        It is cheap, and unlike a refit it gains nothing from additional iterations.
        """
        hyperparameters = trial.hyperparameters._replace(
            shrinkage=shrinkage, shrinkage_target=shrinkage_target
        )
        parameters = self.build_problem(hyperparameters, trial.scales).run_m_step(trial.state)
        return self._score_held_out(hyperparameters, trial.scales, trial.state, parameters)

    def _continue_fit(
        self,
        problem: EMProblem[C],
        hyperparameters: Hyperparameters,
        scales: VarianceScales,
        state: EMState[C],
    ) -> Trial[C]:
        """Run a few EM iterations from the E-step `state`, then score and report the trial."""
        column_statistics = self.subsample.column_statistics
        max_iter = round(_TRIAL_ITERATIONS * column_statistics.missing_slowdown)
        tol = get_trial_tolerance(column_statistics)
        state = run_em(problem, problem.run_m_step(state), max_iter, tol, window=2).state
        trial = self._score_held_out(hyperparameters, scales, state, problem.run_m_step(state))
        self._report(hyperparameters, trial.score / self.held_out_weight)
        return trial

    def _score_held_out(
        self,
        hyperparameters: Hyperparameters,
        scales: VarianceScales,
        state: EMState[C],
        parameters: MixtureParameters[C],
    ) -> Trial[C]:
        """Score each fold's model in `parameters` on the samples that the fold holds out."""
        xp, weights = get_namespace(parameters.mean), self._held_out_weights
        log_joint = self.subsample.compute_log_joint(
            parameters, hyperparameters.n_components, scales.quantization
        )
        log_densities = log_sum_exp(log_joint, 1)[:, 0, :]
        held_out = sum_last_axis(xp.where(self._fold_indicators > 0, log_densities.mT, 0.0))
        sample_scores = xp.maximum(held_out, self._score_floor) * weights
        tail_scores = xp.maximum(held_out, self._tail_score_floor) * weights
        score = read_scalar(sum_last_axis(sample_scores), math.nan)
        # A single sample is no evidence of a heavy tail, so the worst one keeps the lower cap.
        worst_extra_loss = xp.max(sample_scores - tail_scores)
        tail_score = read_scalar(sum_last_axis(tail_scores) + worst_extra_loss, math.nan)
        if hyperparameters.shrinkage_target == "isotropic":
            # This target exists for improbable samples, and a small amount of it covers them.
            score = tail_score
        return Trial(hyperparameters, scales, state, parameters, score, tail_score)
