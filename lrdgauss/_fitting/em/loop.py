"""The EM loop: safeguarded acceleration and the convergence test."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._backend.arrays import get_namespace, zeros
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar
from ..._backend.tree_math import tree_map
from ..._covariance.base import CovarianceStructure
from ..data.dataset import ArrayTuple
from .parameters import MixtureParameters
from .problem import EMProblem, EMState
from .student_t import clip_df

# If the gains fall sharply within this many iterations, no phase of slow convergence follows.
_EARLY_ITERATIONS = 6


class EMResult[C: CovarianceStructure](NamedTuple):
    """The final state of EM, and the objective after each iteration."""

    state: EMState[C]
    history: list[float]
    converged: bool


def run_em[C: CovarianceStructure](
    problem: EMProblem[C],
    parameters: MixtureParameters[C],
    max_iter: int,
    tol: float,
    report: Callable[[float], None] = lambda _: None,
    previous_history: Sequence[float] = (),
    window: int = 3,
) -> EMResult[C]:
    """Iterate from `parameters` until the last `window` iterations gain less than `tol` in total.

    The default window spans one extrapolation, which captures any remaining slow progress. The
    objectives in `previous_history` count toward the window if `parameters` resume from its end.
    `report` receives the objective of each of at most `max_iter` iterations, every one of which
    synchronizes the device.
    """
    state = problem.run_e_step(parameters)
    if not math.isfinite(state.objective):
        raise ValueError(
            "the initial model must give every sample of X a finite density, "
            f"got a mean log-likelihood of {state.objective}"
        )
    is_resumed = previous_history and abs(previous_history[-1] - state.objective) < tol
    earlier_objectives = list(previous_history) if is_resumed else [state.objective]
    history: list[float] = []
    states = _SquaremIterator(problem).iterate_states(state)
    while True:
        state = next(states)
        history.append(state.objective)
        report(state.objective)
        converged = _has_converged(earlier_objectives + history, tol, window)
        if converged or len(history) >= max_iter:
            return EMResult(state, history, converged)


def _has_converged(objectives: list[float], tol: float, window: int) -> bool:
    """Whether the last `window` gains in `objectives` sum to less than `tol`, or soon will."""
    gains = [after - before for before, after in itertools.pairwise(objectives[-window - 1 :])]
    if gains[-1] < tol / 1000:
        return True
    is_early = len(objectives) <= _EARLY_ITERATIONS
    if is_early and len(gains) > 1 and gains[-1] < min(tol, gains[-2] / 8):
        return True
    return len(gains) == window and sum(gains) < tol


class _Coordinates(NamedTuple):
    """Mixture parameters, or a difference of them, in the dimensionless form that SQUAREM uses."""

    log_weights: Array
    mean_shift: Array
    log_df: Array
    """Zero unless the degrees of freedom are being fitted."""
    covariance: ArrayTuple


class _SquaremIterator[C: CovarianceStructure]:
    """EM with over-relaxation and extrapolation, rejecting any step that lowers the objective.

    Every step uses `run_e_step`, so in truncated EM a rejected step also updates the candidates.
    This is deliberate: updating them only for accepted steps stops earlier, at a lower objective.
    """

    def __init__(self, problem: EMProblem[C]) -> None:
        self._problem = problem
        can_relax = problem.family.supports_over_relaxation or problem.family.df == "fit"
        self._relaxation = 1.0 if can_relax else 0.0
        self._max_step_length = 1.0

    def iterate_states(self, state: EMState[C]) -> Iterator[EMState[C]]:
        """Yield the accepted states that follow `state`, without end.

        A cycle takes one EM step, extrapolates along it and the next M-step, and takes another.
        """
        problem = self._problem
        while True:
            relaxation = self._relaxation
            base_parameters = state.parameters
            state = self._take_safeguarded_step(state, problem.run_m_step(state, relaxation))
            yield state

            proposal = problem.run_m_step(state, self._relaxation)
            extrapolated = None
            # Extrapolation is valid only if both steps used the same relaxation.
            if relaxation == self._relaxation:
                extrapolated = self._extrapolate(base_parameters, state.parameters, proposal)
            recovered_state = None
            if extrapolated is not None:
                extrapolated_state = problem.run_e_step(extrapolated)
                if extrapolated_state.objective > state.objective:
                    state = extrapolated_state
                    yield state
                    proposal = problem.run_m_step(state, self._relaxation)
                else:
                    recovered_state = self._recover_from_overshoot(extrapolated_state, state)

            if recovered_state is None:
                state = self._take_safeguarded_step(state, proposal)
            else:
                state = recovered_state
            if relaxation == self._relaxation:
                self._relaxation = min(1.0, 1.25 * relaxation)
            yield state

    def _recover_from_overshoot(
        self, extrapolated_state: EMState[C], best_state: EMState[C]
    ) -> EMState[C] | None:
        """Return the EM step from a rejected `extrapolated_state` if it improves on `best_state`.

        Extrapolation overshoots in the directions that converge fast, which one step often
        corrects. If it does not, this shortens later extrapolations and returns None.
        """
        if math.isfinite(extrapolated_state.objective):
            next_state = self._problem.run_e_step(self._problem.run_m_step(extrapolated_state))
            if next_state.objective > best_state.objective:
                return next_state
        self._max_step_length = max(1.0, self._max_step_length / 16)
        return None

    def _take_safeguarded_step(
        self, state: EMState[C], proposal: MixtureParameters[C]
    ) -> EMState[C]:
        """Step from `state` to `proposal`, or without relaxation if that lowers the objective."""
        problem = self._problem
        next_state = problem.run_e_step(proposal)
        # The negated comparison also rejects NaN.
        if self._relaxation and not next_state.objective >= state.objective:
            self._relaxation /= 2
            next_state = problem.run_e_step(problem.run_m_step(state))
        # An unrelaxed step lowers the objective only by rounding, or in truncated EM by a change of
        # candidates. The repeated state then has no gain, which ends the loop.
        return next_state if next_state.objective >= state.objective else state

    def _extrapolate(
        self,
        base: MixtureParameters[C],
        after_one_step: MixtureParameters[C],
        after_two_steps: MixtureParameters[C],
    ) -> MixtureParameters[C] | None:
        """Apply squared extrapolation (SQUAREM) to three successive iterates.

        Returns None if the step length is too short to be worth an E-step. Reading the step length
        synchronizes the device.
        """
        problem = self._problem
        family = problem.family
        xp = get_namespace(base.mean)
        std = xp.sqrt(base.covariance.variance())
        weights = xp.exp(base.log_weights)
        is_df_fitted = family.df == "fit" and base.df is not None and problem.previous is None

        def to_coordinates(parameters: MixtureParameters[C]) -> _Coordinates:
            return _Coordinates(
                parameters.log_weights,
                (parameters.mean - base.mean) / std,
                xp.log(parameters.df) if is_df_fitted else zeros(weights.shape, weights),
                family.to_coordinates(parameters.covariance, base.covariance, std),
            )

        def compute_squared_norm(difference: _Coordinates) -> Array:
            # A large df can change greatly with no gain, so it is excluded from the step length.
            return sum(
                xp.sum(weights @ xp.reshape(values * values, (weights.shape[0], -1)))
                for values in (
                    difference.log_weights,
                    difference.mean_shift,
                    *difference.covariance,
                )
            )

        x0, x1, x2 = map(to_coordinates, (base, after_one_step, after_two_steps))
        first_difference = tree_map(operator.sub, x1, x0)
        second_difference = tree_map(lambda a, b, r: b - a - r, x1, x2, first_difference)
        ratio = compute_squared_norm(first_difference) / compute_squared_norm(second_difference)
        step_length = min(read_scalar(xp.sqrt(ratio), 0.0), self._max_step_length)
        if step_length == self._max_step_length:
            self._max_step_length *= 4
        if not step_length > 1.5:
            return None

        extrapolated: _Coordinates = tree_map(
            lambda x, r, v: x + 2 * step_length * r + step_length**2 * v,
            x0,
            first_difference,
            second_difference,
        )
        covariance = family.apply_floor(
            family.from_coordinates(extrapolated.covariance, after_two_steps.covariance, std),
            problem.effective_floor,
        )
        mean = base.mean + extrapolated.mean_shift * std
        df = clip_df(xp.exp(extrapolated.log_df), std.shape[1]) if is_df_fitted else base.df
        parameters = MixtureParameters(extrapolated.log_weights, mean, covariance, df)
        return parameters.normalize_weights(problem.n_components)
