"""The E-step over selected (sample, component) pairs, for one large block of samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import (
    DType,
    cast,
    from_host,
    get_namespace,
    ignore_float_errors,
    take,
)
from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from ..._backend.parallel.executor import get_device_block_size, is_threadable, parallel_map
from ..._backend.parallel.grouping import make_masked_batches, sum_by_label, take_index_batch
from ..._backend.tree_math import tree_map
from ..._covariance.base import CovarianceStructure
from ..._covariance.projection import Projection, Projector
from ..data.column_statistics import mask_empty_rows
from .candidates import CandidateRanking, SparseResponsibilities, rank_candidates
from .e_step import EStep, EStepResult
from .family import ComponentFamily
from .parameters import MixtureParameters, get_min_responsibility


class CandidateSearchResult(NamedTuple):
    """The result of a truncated E-step. The results of consecutive blocks can be added."""

    e_step_result: EStepResult
    estimated_bound: float
    """The search's approximation of `e_step_result.log_likelihood`."""
    top_components: list[Array]
    """For each block, its samples' most probable components. Addition concatenates the lists."""
    n_pairs: int
    """The number of nonzero responsibilities."""


@dataclasses.dataclass(frozen=True)
class TruncatedEStep[C: CovarianceStructure]:
    """The truncated E-step at `parameters`.

    The public methods take a block of samples `x` (n, dim), their `weights` (n,), and the host
    `labels` (n,) of their groups. They select the pairs on the host, which synchronizes the device.
    """

    family: ComponentFamily[C]
    parameters: MixtureParameters[C]
    ridge_penalty: Array
    """(K,): what the ridge adds to each component's squared distances."""
    has_missing: bool

    @ignore_float_errors()
    def evaluate_candidates(
        self, candidate_indices: Array, dtype: DType, x: Array, weights: Array, labels: Array
    ) -> CandidateSearchResult:
        """Rank `candidate_indices` (n_groups, n_candidates) in `dtype`, and run the E-step."""
        ranking = self._rank_candidates(candidate_indices, dtype, x, labels)
        host_weights = self._read_weights(x, weights)
        estimated_bound = (host_weights[ranking.sample_indices] * ranking.lower_bounds).sum()
        return CandidateSearchResult(
            e_step_result=self._evaluate_pairs(x, host_weights, ranking.responsibilities),
            estimated_bound=float(estimated_bound),
            top_components=[ranking.top_components[np.argsort(ranking.sample_indices)]],
            n_pairs=ranking.responsibilities.sample_indices.size,
        )

    def evaluate_hard_assignment(self, x: Array, weights: Array, labels: Array) -> EStepResult:
        """Run the E-step with each sample assigned entirely to the component in `labels`."""
        pairs = SparseResponsibilities(np.arange(labels.size), labels, np.ones(labels.size))
        return self._evaluate_pairs(x, self._read_weights(x, weights), pairs)

    def _read_weights(self, x: Array, weights: Array) -> Array:
        """Read `weights` to the host, with zero for the samples that have no observed value."""
        return to_host(mask_empty_rows(x, weights) if self.has_missing else weights)

    def _rank_candidates(
        self, candidate_indices: Array, dtype: DType, x: Array, labels: Array
    ) -> CandidateRanking:
        """Score each sample against the row of `candidate_indices` that its label selects."""
        xp = get_namespace(x)
        parameters = self.parameters
        covariance = parameters.covariance

        def rank_batch(index_batch: Array, is_valid: Array) -> CandidateRanking:
            candidates = candidate_indices[labels[index_batch[:, 0]]]

            def take_candidates(values: Array) -> Array:
                return take_index_batch(values, candidates)

            samples = take_index_batch(x, index_batch)
            means = take_candidates(parameters.mean)
            if self.has_missing:
                samples = samples[:, None, ...]
                projector = Projector(covariance.take_members(candidates), means[:, :, None, :])
                projection = projector(samples, ~xp.isnan(samples))
            else:
                # Centering on the mean of each group's first candidate limits cancellation.
                origin = means[:, :1, :]
                samples -= origin
                squared_distance = covariance.estimate_candidate_distances(
                    candidates, cast(samples, dtype), cast(means - origin, dtype)
                )
                logdet = take_candidates(covariance.logdet)[..., None]
                projection = Projection(cast(squared_distance, x.dtype), logdet, x.shape[1])
            log_joint = parameters.compute_log_joint(
                projection, self.ridge_penalty, lambda values: take_candidates(values)[..., None]
            )
            group_indices, _ = is_valid.nonzero()
            return rank_candidates(
                index_batch[is_valid], candidates[group_indices], to_host(log_joint).mT[is_valid]
            )

        ranking: CandidateRanking = self._map_index_batches(
            rank_batch, x, labels, n_candidates=candidate_indices.shape[1]
        )
        return ranking

    def _evaluate_pairs(
        self, x: Array, weights: Array, pairs: SparseResponsibilities
    ) -> EStepResult:
        """Compute the exact statistics and lower bound for the responsibilities `pairs`.

        Each component is evaluated as a one-component model, whose sample weights are the host
        `weights` times its responsibilities.

        Derivation: truncated-bound.
        """
        xp = get_namespace(x)
        n_components = self.ridge_penalty.shape[0]
        pair_weights = weights[pairs.sample_indices] * pairs.values
        entropy = -float((pair_weights * np.log(pairs.values)).sum())

        # An empty component gets a negligible weight on one sample, so that it stays defined.
        component_weights = np.bincount(pairs.component_indices, pair_weights, n_components)
        empty_components = np.flatnonzero(component_weights == 0)
        n_empty = empty_components.size
        negligible_weight = get_min_responsibility(x) * weights.max()
        sample_indices = np.append(pairs.sample_indices, np.full(n_empty, weights.argmax()))
        component_indices = np.append(pairs.component_indices, empty_components)
        pair_weights = np.append(pair_weights, np.full(n_empty, negligible_weight))

        def evaluate_batch(index_batch: Array, is_valid: Array) -> tuple[Array, EStepResult]:
            components = component_indices[index_batch[:, 0]]
            samples = take_index_batch(x, sample_indices[index_batch])
            parameters = self.parameters.select_components(components)
            # The statistics reuse the projector's x − μ.
            projector = parameters.covariance.make_projector(
                parameters.mean[:, None, :], x.dtype, keep_centered=True
            )
            ridge_penalty = take(self.ridge_penalty, components, 0)
            e_step = EStep(
                self.family, parameters, projector, n_components=1, ridge_penalty=ridge_penalty
            )
            batch_weights = from_host((pair_weights[index_batch] * is_valid).T, x, x.dtype)
            observed = ~xp.isnan(samples) if self.has_missing else None
            return components, e_step(samples, batch_weights, observed)

        result: EStepResult = sum_by_label(
            *self._map_index_batches(evaluate_batch, x, component_indices, n_candidates=1)
        )
        lower_bound = xp.sum(result.log_likelihood, keepdims=True) + entropy
        return result._replace(log_likelihood=lower_bound)

    def _map_index_batches(
        self, function: Callable[[Array, Array], Any], x: Array, labels: Array, n_candidates: int
    ) -> Any:
        """Concatenate `function(index_batch, is_valid)` over batches that cover `labels`.

        Each row of `index_batch` holds indices with one label, padded where `is_valid` is false.
        The batch size allows for scoring each sample of `x` against `n_candidates` components.
        """
        dim = x.shape[1]
        n_columns = n_candidates * (self.parameters.covariance.rank + 1)
        elements_per_row = dim * n_columns if self.has_missing else max(dim, n_columns)
        # The parameters of each group take as much memory as this many samples.
        overhead_rows = dim * n_columns // elements_per_row
        batch_rows = max(2 * get_device_block_size(x) // elements_per_row, 4 * overhead_rows)
        batches = list(make_masked_batches(labels, batch_rows, overhead_rows))
        results = parallel_map(lambda batch: function(*batch), batches, is_threadable(x))
        return tree_map(lambda *arrays: get_namespace(arrays[0]).concat(arrays), *results)
