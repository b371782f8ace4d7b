"""The final EM iterations over the full dataset, and the diagnostics of the fitted mixture."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import get_namespace
from .._backend.autodiff import Array
from .._backend.host_transfer import to_host
from .._covariance.base import CovarianceStructure
from .._distributions.mixture import Mixture
from .data.column_statistics import ColumnStatistics
from .em.loop import EMResult, run_em
from .em.parameters import MixtureParameters
from .em.problem import EMProblem
from .em.regularization import VarianceScales
from .selection.cross_validation import Hyperparameters, get_trial_tolerance
from .settings import FitOptions

# A component that is responsible for fewer samples than this counts as empty.
_EMPTY_COMPONENT_SAMPLES = 1e-6


class SelectionResult(NamedTuple):
    """The hyperparameters and variance scales that are fixed before the final iterations."""

    hyperparameters: Hyperparameters
    scales: VarianceScales
    trials: Sequence[dict[str, Any]] = ()
    """The hyperparameters and held-out score of each cross-validation trial."""


class FitResult(NamedTuple):
    """A fitted mixture in the working dtype, with its history and diagnostics."""

    mixture: Mixture
    history: list[float]
    converged: bool
    floored: Array
    """A mask (n_components, dim) of the variances that are at their floor."""
    column_statistics: ColumnStatistics
    """The statistics of all samples so far, including earlier batches of `partial_fit`."""
    selection: SelectionResult
    previous_history: Sequence[float]
    """The last objectives of the fits that this one continues by warm start."""
    degeneracy_warning: str | None = None
    """Why the data cannot determine this model, or None if they can."""

    def has_sufficient_samples(self, min_ratio: float = 2) -> bool:
        """Whether all of `read_sample_ratios` exceed `min_ratio`. Synchronizes the device."""
        return bool(self.read_sample_ratios().min() > min_ratio)

    def read_sample_ratios(self) -> Array:
        """The number of observed values over the number that maximum likelihood needs.

        The result is a host array (n_components, dim), which is infinite for constant columns.
        """
        statistics = self.column_statistics
        weights = to_host(self.mixture.weights)[:, None]
        n_observed = weights * to_host(statistics.observed_weight) / statistics.unit_weight
        min_samples = self.selection.hyperparameters.get_min_samples(n_observed.shape[1])
        return np.where(to_host(statistics.variance > 0), n_observed / min_samples, math.inf)


def run_to_convergence[C: CovarianceStructure](
    problem: EMProblem[C],
    parameters: MixtureParameters[C],
    options: FitOptions,
    column_statistics: ColumnStatistics,
    selection: SelectionResult,
    previous_history: Sequence[float] = (),
) -> FitResult:
    """Run EM on `problem` from `parameters`, and diagnose the result. Synchronizes the device.

    `previous_history` holds the last objectives of a fit that this one continues.
    """
    tol = options.tol
    if tol is None:
        tol = _get_default_tolerance(selection.hyperparameters, column_statistics)
    parameters = problem.make_feasible(parameters)
    float32_error = _estimate_float32_error(problem, column_statistics, selection.scales)
    state, history, converged = _run_mixed_precision_em(
        problem, parameters, options, tol, float32_error, previous_history
    )
    parameters = state.parameters

    # However small its weight, an empty component would claim the samples far from all others.
    min_log_weight = math.log(_EMPTY_COMPONENT_SAMPLES / column_statistics.n_effective_samples)
    is_empty = (parameters.log_weights < min_log_weight) & converged
    log_weights = get_namespace(parameters.mean).where(is_empty, -math.inf, parameters.log_weights)
    result = FitResult(
        mixture=parameters._replace(log_weights=log_weights).to_mixture(),
        history=history,
        converged=converged,
        floored=problem.family.is_at_floor(parameters.covariance, problem.variance_floor),
        column_statistics=column_statistics,
        selection=selection,
        previous_history=previous_history,
    )
    return result._replace(degeneracy_warning=_read_degeneracy_warning(result, is_empty))


def _run_mixed_precision_em[C: CovarianceStructure](
    problem: EMProblem[C],
    parameters: MixtureParameters[C],
    options: FitOptions,
    tol: float,
    float32_error: float,
    previous_history: Sequence[float],
) -> EMResult[C]:
    """Run EM in float32 while gains exceed `float32_error`, and then in the working dtype.

    A `float32_error` of 0 means that all passes use the working dtype.
    """
    # A single component may try three extrapolations, of three iterations each, before it stops.
    window = 9 if problem.n_components == 1 else 3
    coarse = run_em(
        dataclasses.replace(problem, allow_float32=float32_error > 0),
        parameters,
        options.max_iter,
        max(tol, float32_error),
        options.report,
        previous_history,
        window,
    )
    if not (coarse.converged and tol < float32_error):
        return coarse
    n_remaining = options.max_iter - len(coarse.history)
    if not n_remaining:
        return coarse._replace(converged=False)
    refined = run_em(
        problem, coarse.state.parameters, n_remaining, tol, options.report, coarse.history, window
    )
    # Rounding may have overstated the float32 objectives, and the history must not decrease.
    coarse_history = [min(objective, refined.history[0]) for objective in coarse.history]
    return refined._replace(history=coarse_history + refined.history)


def _read_degeneracy_warning(result: FitResult, is_empty: Array) -> str | None:
    """Describe the components that are empty, as marked by `is_empty`, or underdetermined."""
    if empty_indices := np.flatnonzero(to_host(is_empty)).tolist():
        return f"component(s) {empty_indices} have no rows, and weight 0"
    is_underdetermined = (result.read_sample_ratios() < 1.01) & to_host(result.floored)
    if indices := np.flatnonzero(is_underdetermined.any(axis=1)).tolist():
        return (
            f"component(s) {indices} have too few rows for their covariance, "
            "which is at the variance floor"
        )
    return None


def _estimate_float32_error[C: CovarianceStructure](
    problem: EMProblem[C], column_statistics: ColumnStatistics, scales: VarianceScales
) -> float:
    """The error of the objective in float32 passes, or 0 if the data do not allow such passes.

    Synchronizes the device.
    """
    xp = get_namespace(column_statistics.mean)
    if column_statistics.has_missing or problem.dataset.array.dtype != xp.float32:
        return 0.0
    magnitudes = np.hstack(
        [
            to_host(scales.floor),
            to_host(column_statistics.variance + scales.floor),
            column_statistics.unit_weight,
            column_statistics.total_weight,
        ]
    )
    # Products of these magnitudes must stay within the range of float32.
    if np.abs(np.log10(magnitudes)).max() > 14:
        return 0.0
    return 2.0**-22 * float(np.sum(1 + np.abs(np.log(to_host(scales.within_cluster)))))


def _get_default_tolerance(
    hyperparameters: Hyperparameters, column_statistics: ColumnStatistics
) -> float:
    """The default `tol`, in nats per sample: a fraction of the optimism of the training score.

    The optimism is about one nat per parameter, divided by the number of samples.
    """
    n_per_component = int(column_statistics.mean.shape[0]) * (hyperparameters.rank + 2)
    n_parameters = hyperparameters.n_components * n_per_component
    optimism = n_parameters / column_statistics.n_effective_samples
    if hyperparameters.shrinkage:
        return min(0.3 * optimism, get_trial_tolerance(column_statistics))
    if hyperparameters.n_components > 1:
        return 0.002 * optimism
    # Users expect the exact optimum for a single component without shrinkage.
    return 1e-11 * n_parameters * min(n_parameters, 100)
