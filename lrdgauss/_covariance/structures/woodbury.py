"""Low-rank distances by the Woodbury identity, recomputed by least squares where it cancels."""

import math
from typing import NamedTuple

import numpy as np

from ..._backend import tuning
from ..._backend.arrays import (
    DType,
    broadcast_batch,
    cast,
    concat_batched,
    copy,
    eps,
    get_namespace,
    is_on_gpu,
    sum_last_axis,
    take,
    upcast,
    zeros,
)
from ..._backend.autodiff import Array, is_immutable, is_traced
from ..._backend.host_transfer import read_all_at_most, read_max, to_host
from ..._backend.parallel.executor import is_threadable
from ..._backend.reductions import midrange
from ..._backend.tree_math import tree_map
from ..._kernels.products import is_split_sum_cheap
from ..._kernels.project import CenteredRows, has_fused_norm_kernel, project_rows
from ..._kernels.rowwise import replace_masked, squared_norm
from ..accuracy import get_max_amplification, is_accurate
from ..projection import Projectable, Projection, Projector
from .latent_posterior import LatentPosterior

# Even a short sum incurs rounding errors from the parameters, the centering and the subtraction.
_MIN_ROUNDING_ERRORS = 10


class _SummationPlan(NamedTuple):
    """How to sum over the coordinates, and the resulting error. Both are as in `_WoodburyPlan`."""

    max_terms: int
    error_coefficient: Array


class OffsetTerms(NamedTuple):
    """The terms of the Woodbury formula that arise if rows are centered on another point than μ.

    With v = x − origin, o = μ − origin, W = D⁻¹ and the gain G of `LatentPosterior`, the squared
    distance is vᵀWv − |Gv|² − 2 (Σ⁻¹o)ᵀv + oᵀΣ⁻¹o.
    """

    projection_matrix: Array
    """G, with the additional last row 2 Σ⁻¹o."""
    mahalanobis: Array
    """oᵀΣ⁻¹o."""
    scores: Array
    """G o."""

    @classmethod
    def from_offset(cls, offset: Array, gain: Array, noise_precision: Array) -> OffsetTerms:
        """Compute the terms for `offset` o (..., 1, dim), `gain` G and `noise_precision` W.

        Derivation: shared-origin.
        """
        scores = offset @ gain.mT
        solved_offset = offset * noise_precision[..., None, :] - scores @ gain
        projection_matrix = concat_batched([gain, 2 * solved_offset], -2)
        return cls(projection_matrix, sum_last_axis(offset * solved_offset), scores)

    def compute_squared_distances(self, products: Array, weighted_norm: Array) -> Array:
        """Combine `products`, `projection_matrix` @ v, with `weighted_norm` vᵀWv.

        Derivation: woodbury, shared-origin.
        """
        cross_term = products[..., -1]
        return weighted_norm - squared_norm(products[..., :-1]) - cross_term + self.mahalanobis


class _WoodburyPlan(NamedTuple):
    """The precomputed operands of the Woodbury formula, in the notation of `OffsetTerms`.

    If the origin is the mean, the squared distance is vᵀWv − |Gv|² and the `offset_*` fields are
    None.
    """

    origin: Array
    """The point on which rows are centered, or None for zero."""
    projection_matrix: Array
    """G, or the matrix of `offset_terms`."""
    noise_precision: Array
    """The diagonal of W."""
    max_terms: int
    """The maximum number of terms to add sequentially."""
    error_coefficient: Array
    """The rounding error as a fraction of the tolerance, per unit of the terms that cancel."""
    offset_terms: OffsetTerms | None = None
    offset_weighted_norm: Array = None
    """oᵀWo."""


class WoodburyProjector(Projector):
    """Computes distances with one matrix product, as a difference of terms that may cancel.

    The constructor chooses, from the parameters, the lowest precision in which typical rows meet
    the tolerance. Each call then checks the error bound of every pair of a row and a batch member,
    and recomputes the failing pairs by least squares. Both steps synchronize with the device.
    """

    _is_always_accurate = False
    """Whether no finite row can exceed the tolerance, so that finite rows need no check."""

    def __init__(
        self,
        covariance: Projectable,
        posterior: LatentPosterior,
        mean: Array,
        dtype: DType,
        has_shared_rows: bool,
        keep_centered: bool,
    ) -> None:
        if keep_centered:
            self.center = mean[..., 0, :]
        self._latent_posterior = posterior
        self._mean = mean
        working_dtype = posterior.gain.dtype
        make_plan = self._plan_shared_origin if has_shared_rows else self._plan_about_means
        self._plan = None
        # The signal-to-noise ratio of traced parameters reads as infinite, so they get no plan.
        if posterior.total_snr < math.inf:
            self._plan = make_plan(dtype)
            if self._plan is None and dtype != working_dtype:
                self._plan = make_plan(working_dtype)
        plan_dtype = self._plan.noise_precision.dtype if self._plan else working_dtype
        super().__init__(
            covariance, cast(mean, plan_dtype if mean.dtype == dtype else working_dtype)
        )
        self.dtype = plan_dtype

    def _plan_summation(
        self, like: Array, offset_weighted_norm: float = 0.0, *, check_repeats: bool = False
    ) -> _SummationPlan | None:
        """Choose the longest sums with which nearly all of the distribution's samples are accurate.

        Returns None if there are none in the dtype of `like`. `offset_weighted_norm` is the largest
        oᵀWo. With `check_repeats`, which pays off for many rows, the factor is inspected to
        determine whether rounding errors add up linearly or grow only as a square root.
        """
        posterior = self._latent_posterior
        epsilon = eps(like)
        max_amplification = get_max_amplification(epsilon)
        rank, dim = posterior.gain.shape[-2:]
        # An upper estimate of the terms that cancel, for a sample from the distribution.
        weighted_norm = (
            dim + posterior.total_snr * (1 + 5 / math.sqrt(rank or 1)) + 2 * offset_weighted_norm
        )
        max_roundings = 2 * dim * max_amplification / weighted_norm
        min_roundings = _MIN_ROUNDING_ERRORS * max(
            1.0, posterior.error_amplification * eps(posterior.gain) / epsilon
        )
        if not min_roundings <= max_roundings:
            return None
        if dim <= min(max_roundings, tuning.MAX_SUM_TERMS):
            # Each term adds at most one rounding error.
            return _SummationPlan(dim, max(min_roundings, dim) / max_amplification)
        exponent = 2 if check_repeats and not posterior.has_repeats else 1
        max_terms = min(dim, int(max_roundings**exponent) - tuning.MAX_PARTIAL_SUMS)
        can_split = is_split_sum_cheap(like)
        if can_split:
            max_terms = min(max_terms, tuning.MAX_SUM_TERMS)
        if max_terms < dim and (max_terms < tuning.MIN_SUM_TERMS or not can_split):
            return None
        n_roundings = max(min_roundings, (max_terms + tuning.MAX_PARTIAL_SUMS) ** (1 / exponent))
        return _SummationPlan(max_terms, n_roundings / max_amplification)

    def _plan_about_means(self, dtype: DType) -> _WoodburyPlan | None:
        """Plan to center rows on each member's mean, or return None if `dtype` is inaccurate."""
        noise_precision = cast(self._latent_posterior.noise_precision, dtype)
        if (summation := self._plan_summation(noise_precision)) is None:
            return None
        return _WoodburyPlan(
            cast(self._mean, dtype),
            cast(self._latent_posterior.gain, dtype),
            noise_precision,
            *summation,
        )

    def _plan_shared_origin(self, dtype: DType) -> _WoodburyPlan | None:
        """Plan to center rows on one shared origin, or return None if `dtype` is inaccurate.

        All members then read the same rows in one matrix product. The origin zero is tried first,
        because it needs no centering, and then the midrange of the means.

        Derivation: shared-origin.
        """
        posterior = self._latent_posterior
        mean = upcast(self._mean)
        dim = mean.shape[-1]
        noise_precision = cast(posterior.noise_precision, dtype)
        summation = None
        for is_zero_origin in (True, False):
            # Rounding the origin first keeps x − origin and μ − origin consistent.
            origin = None if is_zero_origin else cast(midrange(mean), dtype)
            offset = mean if origin is None else mean - upcast(origin)
            weighted_squares = offset * (offset * posterior.noise_precision[..., None, :])
            max_offset_term = read_max(weighted_squares, math.inf)
            if is_zero_origin and not is_accurate(1000 * max_offset_term, mean):
                continue
            offset_weighted_norm = sum_last_axis(weighted_squares)
            max_offset_norm = read_max(offset_weighted_norm, math.inf)
            summation = self._plan_summation(noise_precision, max_offset_norm, check_repeats=True)
            if summation is not None:
                break
        else:
            # A batch benefits even if only some pairs are accurate, unless the working dtype has
            # yet to be tried.
            if dtype != mean.dtype or math.prod(mean.shape[:-1]) == 1 or not is_threadable(mean):
                return None
            n_roundings = dim + _MIN_ROUNDING_ERRORS * posterior.get_member_amplifications()
            summation = _SummationPlan(dim, n_roundings / get_max_amplification(eps(mean)))
        if is_accurate(max_offset_term, noise_precision):
            self.center = zeros((dim,), mean) if origin is None else origin
        terms = OffsetTerms.from_offset(offset, posterior.gain, posterior.noise_precision)
        matrix = terms.projection_matrix
        # An unbatched matrix multiplies the rows from the right, and is faster stored column-major.
        matrix = copy(matrix.mT, dtype).mT if matrix.ndim == 2 else cast(matrix, dtype)
        # No finite row can fail if even one along the factors, at any distance, would pass.
        max_cancellation = max(2 + 2 * posterior.total_snr, 3 * max_offset_norm / dim)
        self._is_always_accurate = bool(np.max(summation.error_coefficient) * max_cancellation < 1)
        return _WoodburyPlan(
            origin=origin,
            projection_matrix=matrix,
            noise_precision=noise_precision,
            max_terms=summation.max_terms,
            error_coefficient=summation.error_coefficient,
            offset_terms=OffsetTerms(
                matrix, cast(terms.mahalanobis, dtype), cast(terms.scores, dtype)
            ),
            offset_weighted_norm=cast(offset_weighted_norm, dtype),
        )

    def get_row_workspace_size(self, x: Array) -> int:
        *batch_shape, rank, dim = self._latent_posterior.gain.shape
        if (
            self._plan
            and self._plan.origin is None
            and has_fused_norm_kernel(x, self._plan.noise_precision)
        ):
            return int(rank + 1)
        # A GPU would copy each tile, and its blocks are large enough for whole rows.
        n_columns = dim if is_on_gpu(x) else min(dim, tuning.MAX_TILE_COLUMNS)
        return int(max(n_columns, (rank + 1) * math.prod(batch_shape)))

    def _project_complete_rows(
        self, x: Array, return_latent: bool, log_weights: Array
    ) -> Projection:
        """Apply the Woodbury formula to `x`, and recompute the pairs that exceed the tolerance.

        Derivation: woodbury, shared-origin.
        """
        plan = self._plan
        if plan is None:
            return self._project_least_squares(x, centered=None)
        dim = x.shape[-1]
        keep_centered = return_latent and self.center is not None
        scores, weighted_norm, centered = project_rows(
            x,
            plan.origin,
            plan.projection_matrix,
            plan.noise_precision,
            plan.max_terms,
            keep_centered,
        )
        if plan.offset_terms is None:
            distance = weighted_norm - squared_norm(scores)
        else:
            distance = plan.offset_terms.compute_squared_distances(scores, weighted_norm)
            scores = scores[..., :-1] - plan.offset_terms.scores if return_latent else None
        projection = Projection(distance, self._logdet, dim, scores, centered)
        if return_latent and self._is_always_accurate:
            return projection
        if plan.offset_terms is not None:
            weighted_norm = weighted_norm + plan.offset_weighted_norm
        # The tolerance is relative to distance + dim. A pair is therefore accurate if its error
        # bound, in units of the tolerance, minus its distance is at most dim.
        error_minus_distance = weighted_norm * plan.error_coefficient - distance
        if read_all_at_most(error_minus_distance, dim):
            return projection
        return self._recompute_inaccurate(x, projection, error_minus_distance, log_weights)

    def _recompute_inaccurate(
        self, x: Array, projection: Projection, error_minus_distance: Array, log_weights: Array
    ) -> Projection:
        """Recompute by least squares the pairs in `projection` that are inaccurate or not finite.

        A pair is accurate if its `error_minus_distance` is at most dim. With `log_weights`, pairs
        whose responsibility is certainly below ε² are skipped. Synchronizes with the device.
        """
        if x.ndim == 1 or is_traced(error_minus_distance) or is_immutable(error_minus_distance):
            return self._project_least_squares(x, projection.centered)
        distance = projection.squared_distance
        is_inaccurate = ~(error_minus_distance <= x.shape[-1])
        if log_weights is not None:
            epsilon = eps(error_minus_distance)
            error_bound = (
                (error_minus_distance + distance) * get_max_amplification(epsilon) * epsilon
            )
            log_joint = log_weights[:, None] - (projection.logdet + distance) / 2
            best_lower_bound = get_namespace(log_joint).max(log_joint - error_bound, axis=0)
            is_negligible = log_joint + error_bound < best_lower_bound + 2 * math.log(
                eps(log_joint)
            )
            is_inaccurate &= ~is_negligible
        mask = to_host(is_inaccurate)
        if not mask.any():
            return projection
        if mask.mean() > 0.5:
            return self._project_least_squares(x, projection.centered)
        new_distance, new_scores = (
            cast(array, error_minus_distance.dtype) for array in self._solve_masked_pairs(x, mask)
        )
        distance = replace_masked(distance, mask, new_distance)
        scores = projection.latent
        if scores is not None:
            scores = replace_masked(scores, mask, new_scores)
        return projection._replace(squared_distance=distance, latent=scores)

    def _solve_masked_pairs(self, x: Array, mask: Array) -> tuple[Array, Array]:
        """Return least-squares distances and scores where the NumPy `mask` is true.

        `mask` has shape (*batch, n_samples), and the results follow its row-major order.
        """
        x = broadcast_batch(x, mask.shape, 1)
        mean = broadcast_batch(self._mean, mask.shape, 1)
        has_mean_per_row = self._mean.ndim > 1 and self._mean.shape[-2] > 1
        member_results = []
        for member_index in map(tuple, np.argwhere(mask.any(-1)).tolist()):
            row_indices = np.flatnonzero(mask[member_index])
            rows = take(x[(*member_index, ...)], row_indices, 0)
            member_mean = mean[(*member_index, ...)]
            member_mean = (
                take(member_mean, row_indices, 0) if has_mean_per_row else member_mean[:1, :]
            )
            posterior = self._latent_posterior.get_member(member_index)
            distance, scores = posterior.solve_least_squares(rows, upcast(member_mean))
            member_results.append((self._replace_overflow_nan(distance, rows), scores))
        distance, scores = tree_map(
            lambda *arrays: get_namespace(x).concat(arrays), *member_results
        )
        return distance, scores

    def _project_least_squares(self, x: Array, centered: CenteredRows | None) -> Projection:
        """Project all rows of `x` by least squares. `centered` is passed on to the result."""
        rows, mean = (
            array[None, :] if array.ndim == 1 else array for array in (x, upcast(self._mean))
        )
        distance, scores = self._latent_posterior.solve_least_squares(rows, mean)
        distance = self._replace_overflow_nan(distance, rows)
        distance = distance[0] if x.ndim == 1 else distance
        return Projection(distance, self._logdet, x.shape[-1], scores, centered)
