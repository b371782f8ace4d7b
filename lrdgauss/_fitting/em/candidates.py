"""The candidate components of each sample in truncated EM. All arrays here are on the host."""

import math
from typing import NamedTuple

import numpy as np

from ..._backend.autodiff import Array

MIN_CANDIDATES = 16
"""The minimum number of candidate components per sample."""

# A candidate with less than this fraction of a sample's largest responsibility gets none.
_MIN_RELATIVE_RESPONSIBILITY = 1e-3
_N_RUNNERS_UP = 2


class SparseResponsibilities(NamedTuple):
    """The nonzero responsibilities in coordinate format. Each field is (n_pairs,)."""

    sample_indices: Array
    component_indices: Array
    values: Array


class CandidateRanking(NamedTuple):
    """The result of scoring a batch of samples against their candidate components."""

    responsibilities: SparseResponsibilities
    sample_indices: Array
    """(n_samples,): the samples that the remaining fields describe."""
    lower_bounds: Array
    """(n_samples,): the log-density under the components with nonzero responsibility."""
    top_components: Array
    """(n_samples, 1 + _N_RUNNERS_UP): the most probable candidates, in descending order."""


def rank_candidates(sample_indices: Array, candidates: Array, log_joint: Array) -> CandidateRanking:
    """Compute truncated responsibilities and find each sample's most probable candidates.

    `candidates` holds component indices, and `log_joint` their log(weight × density). Both are
    (n_samples, n_candidates), with one row for each entry of `sample_indices`.

    Derivation: truncated-bound.
    """
    log_ratios = np.where(np.isfinite(log_joint), log_joint, -np.finfo(log_joint.dtype).max)
    max_log_joint = log_ratios.max(axis=1, keepdims=True)
    log_ratios -= max_log_joint
    pair_rows, pair_columns = np.nonzero(log_ratios > math.log(_MIN_RELATIVE_RESPONSIBILITY))
    ratios = np.exp(log_ratios[pair_rows, pair_columns], dtype=float)
    normalizer = np.bincount(pair_rows, ratios)
    responsibilities = SparseResponsibilities(
        sample_indices[pair_rows],
        candidates[pair_rows, pair_columns],
        ratios / normalizer[pair_rows],
    )
    lower_bounds = max_log_joint[:, 0] + np.log(normalizer)

    row_indices = np.arange(sample_indices.size)
    top_components = []
    for _ in range(1 + _N_RUNNERS_UP):
        best_columns = log_ratios.argmax(axis=1)
        top_components.append(candidates[row_indices, best_columns])
        log_ratios[row_indices, best_columns] = -np.inf
    return CandidateRanking(
        responsibilities, sample_indices, lower_bounds, np.stack(top_components, axis=1)
    )


class CandidateUpdate(NamedTuple):
    """What a truncated E-step over all samples proposes for the next `CandidateSets`."""

    top_components: Array
    """(n_samples, 1 + _N_RUNNERS_UP): the most probable candidates, in descending order."""
    n_pairs: int
    """The number of nonzero responsibilities, which sets the number of candidates."""
    use_float32: bool
    """Whether the candidates were ranked in float32, and that was accurate enough."""


class CandidateSets:
    """The candidate components of all samples, grouped by their most probable component.

    `labels` (n_samples,) holds each sample's group, and `component_indices`
    (n_groups, n_candidates) each group's candidates. `rng` draws the random candidates.
    """

    def __init__(
        self, n_components: int, labels: Array, component_indices: Array, rng: np.random.Generator
    ) -> None:
        self.n_components = n_components
        self.labels = labels
        self.component_indices = component_indices
        self._rng = rng
        self.use_float32 = True
        """Whether float32 has so far been accurate enough to rank the candidates."""

    @classmethod
    def from_all_components(
        cls, n_samples: int, n_components: int, rng: np.random.Generator
    ) -> CandidateSets:
        """Create a single group, in which every component is a candidate."""
        return cls(n_components, np.zeros(n_samples, int), np.arange(n_components)[None, :], rng)

    def is_truncation_ineffective(self) -> bool:
        """Whether the components overlap so much that most are candidates of every group."""
        n_groups, n_candidates = self.component_indices.shape
        return bool(n_groups > 1 and 2 * n_candidates > self.n_components)

    def apply_update(self, update: CandidateUpdate) -> None:
        """Regroup the samples and choose new candidates, in place.

        A group keeps its frequent runners-up, and explores their neighbors and random components.
        """
        top_components = update.top_components
        n_components = self.n_components
        n_candidates = max(MIN_CANDIDATES, 4 * update.n_pairs // top_components.shape[0])
        shape = (n_components, n_candidates)
        neighbors = _find_frequent_neighbors(top_components, n_components, n_candidates - 2)
        # Columns 1 to 4 of `neighbors` hold the four most frequent ones.
        sampled_neighbors = np.take_along_axis(neighbors, self._rng.integers(1, 5, shape), axis=1)
        second_neighbors = neighbors[sampled_neighbors, self._rng.integers(1, 5, shape)]
        # Consecutive indices are distinct, so every group gets enough distinct candidates.
        random_starts = self._rng.integers(n_components, size=(n_components, 1))
        random_components = (random_starts + np.arange(n_candidates)) % n_components
        proposals = np.hstack([neighbors, random_starts, second_neighbors, random_components])
        self.use_float32 = update.use_float32
        self.labels = top_components[:, 0]
        self.component_indices = _take_first_unique(proposals, min(n_candidates, n_components))


def _find_frequent_neighbors(top_components: Array, n_components: int, n_columns: int) -> Array:
    """List, for each component, those most often ranked with it in `top_components`.

    Row k of the (n_components, n_columns) result holds k, then its neighbors in descending
    frequency, and then k again as padding.
    """
    best, runners_up = top_components[:, :1], top_components[:, 1:]
    pair_keys = np.concatenate(
        [best * n_components + runners_up, runners_up[:, :1] * n_components + best], axis=None
    )
    pair_keys, pair_counts = np.unique(pair_keys, return_counts=True)
    order = np.lexsort((-pair_counts, pair_keys // n_components))
    component, neighbor = np.divmod(pair_keys[order], n_components)
    column = 1 + np.arange(component.size) - np.searchsorted(component, component)
    is_kept = column < n_columns
    neighbors = np.repeat(np.arange(n_components)[:, None], n_columns, axis=1)
    neighbors[component[is_kept], column[is_kept]] = neighbor[is_kept]
    return neighbors


def _take_first_unique(indices: Array, n_unique: int) -> Array:
    """Return the first `n_unique` distinct entries of each row of the matrix `indices`."""
    order = np.argsort(indices, axis=1, stable=True)
    is_repeat = np.diff(np.take_along_axis(indices, order, 1), axis=1, prepend=-1) == 0
    # The offset sorts the repeats after all first occurrences.
    columns = np.sort(order + indices.shape[1] * is_repeat, axis=1)
    return np.take_along_axis(indices, columns[:, :n_unique], 1)
