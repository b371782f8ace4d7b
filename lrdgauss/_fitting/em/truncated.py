"""Truncated EM for many components, in which each sample has few nonzero responsibilities.

A candidate search, which may be approximate, proposes the responsibilities. The standard E-step
then sums exactly over those (sample, component) pairs, and computes the lower bound on the
log-likelihood that the proposed responsibilities give.
"""

import dataclasses
import functools
import math

import numpy as np

from ..._backend import tuning
from ..._backend.arrays import DType, get_namespace, sum_last_axis
from ..._backend.host_transfer import read_scalar
from ..._covariance.base import CovarianceStructure
from ..data.dataset import ArrayTuple, BlockStatistic
from .candidates import CandidateSets, CandidateUpdate
from .e_step import EStepResult
from .parameters import MixtureParameters
from .problem import EMProblem, EMState
from .truncated_e_step import CandidateSearchResult, TruncatedEStep

# The maximum error, in nats per sample, in a float32 search's estimate of the lower bound.
_MAX_BOUND_ERROR = 0.01


@dataclasses.dataclass(frozen=True)
class TruncatedEMProblem[C: CovarianceStructure](EMProblem[C]):
    """An `EMProblem` for a single model, whose E-step scores only each sample's `candidates`."""

    candidates: CandidateSets = dataclasses.field(kw_only=True)
    """The mutable search state. Within this class, only `update_candidates` changes it."""

    def evaluate_parameters(self, parameters: MixtureParameters[C]) -> EMState[C]:
        """Compute the statistics and lower bound at `parameters`, over the current `candidates`.

        Derivation: truncated-bound.
        """
        if self.candidates.is_truncation_ineffective():
            return super().evaluate_parameters(parameters)
        if self.candidates.use_float32:
            state, bound_error = self._search_candidates(parameters, use_float32=True)
            if bound_error < _MAX_BOUND_ERROR:
                return state
        state, _ = self._search_candidates(parameters, use_float32=False)
        return state

    def update_candidates(self, state: EMState[C]) -> None:
        """Update `candidates` from the ranking in `state`, unless its E-step was not truncated."""
        if state.candidate_update is not None:
            self.candidates.apply_update(state.candidate_update)

    def run_hard_e_step(self, parameters: MixtureParameters[C]) -> EMState[C]:
        """Run an E-step that assigns each sample entirely to its entry of `candidates.labels`."""
        statistic = self._build_e_step(parameters).evaluate_hard_assignment
        return self._build_state(parameters, EStepResult(*self._sum_blocks(statistic)))

    def _search_candidates(
        self, parameters: MixtureParameters[C], use_float32: bool
    ) -> tuple[EMState[C], float]:
        """Run the truncated E-step, ranking in float32 if `use_float32`, or in working precision.

        Returns the state, and the error per sample in the ranking's estimate of its objective.
        """
        xp = get_namespace(parameters.mean)
        dtype: DType = xp.float32 if use_float32 else parameters.mean.dtype
        e_step = self._build_e_step(parameters)
        statistic = functools.partial(
            e_step.evaluate_candidates, self.candidates.component_indices, dtype
        )
        search = CandidateSearchResult(*self._sum_blocks(statistic))
        update = CandidateUpdate(np.concatenate(search.top_components), search.n_pairs, use_float32)
        state = self._build_state(parameters, search.e_step_result)
        bound_error = abs(search.estimated_bound / self.total_weight - state.objective)
        return state._replace(candidate_update=update), bound_error

    def _build_e_step(self, parameters: MixtureParameters[C]) -> TruncatedEStep[C]:
        """Build the per-block E-step at `parameters`."""
        ridge_penalty = parameters.compute_ridge_penalty(self.ridge)
        return TruncatedEStep(self.family, parameters, ridge_penalty, self.has_missing)

    def _sum_blocks(self, statistic: BlockStatistic) -> ArrayTuple:
        """Sum `statistic(x, weights, labels)` over large blocks of the dataset."""
        block_rows = max(tuning.GROUPED_BLOCK_SIZE // max(self.dataset.dim, 32), 1)
        threaded = False  # The statistic uses threads within each block.
        return self.dataset.sum_blocks(statistic, block_rows, threaded, self.candidates.labels)

    def _build_state(self, parameters: MixtureParameters[C], result: EStepResult) -> EMState[C]:
        """Build the state whose objective is the bound in `result`, synchronizing the device."""
        lower_bound = result.log_likelihood
        objective = read_scalar(sum_last_axis(lower_bound), math.nan) / self.total_weight
        return EMState(parameters, result, lower_bound, objective)
