"""Stacking and concatenating the covariances of a mixture's components."""

from collections.abc import Sequence
from typing import Any

from ..._backend.arrays import (
    broadcast_batch,
    broadcast_shapes,
    concat_batched,
    get_namespace,
    zeros,
)
from ..._backend.autodiff import Array
from ..structures.dense import DenseCovariance
from ..structures.low_rank_terms import LowRankTerms
from ..structures.spiked import SpikedCovariance


def stack_covariances(members: Sequence[Any]) -> Any:
    """Stack `members` along a new last batch axis, in the most compact common structure."""
    converted = _promote_to_common_structure(members)
    xp = get_namespace(converted[0].like)
    batch_shape = broadcast_shapes(*(member.batch_shape for member in converted))

    def stack_leaves(core_ndim: int, *arrays: Array) -> Array:
        """Stack `arrays` just before their last `core_ndim` axes, broadcasting the batch axes."""
        broadcast = [broadcast_batch(array, batch_shape, core_ndim) for array in arrays]
        return xp.stack(broadcast, axis=len(batch_shape))

    return converted[0]._map_leaves(stack_leaves, *converted[1:])


def concat_covariances(batches: Sequence[Any]) -> Any:
    """Concatenate `batches`, which have one batch axis, in the most compact common structure."""
    first, *others = _promote_to_common_structure(batches)
    xp = get_namespace(first.like)
    return first._map_leaves(lambda _, *arrays: xp.concat(arrays), *others)


def _promote_to_common_structure(members: Sequence[Any]) -> list[Any]:
    """Convert `members` to one rank and structure: low rank, or else spiked, or else dense."""
    if all(isinstance(member, LowRankTerms) for member in members):
        factors, diags, negative_factors = zip(
            *(member.get_terms() for member in members), strict=True
        )
        member_terms = zip(
            _pad_columns(factors), diags, _pad_columns(negative_factors), strict=True
        )
        return [members[0].with_terms(*terms) for terms in member_terms]
    if all(member.is_compact for member in members):
        spiked_members = [SpikedCovariance.from_covariance(member) for member in members]
        rank = max(member.rank for member in spiked_members)
        # Zero rows pad each subspace to the common rank.
        return [
            SpikedCovariance.from_covariance(
                member, zeros((rank - member.rank, member.dim), member.scale)
            )
            for member in spiked_members
        ]
    return [DenseCovariance(member.cholesky()) for member in members]


def _pad_columns(matrices: Sequence[Array]) -> list[Array]:
    """Pad each of `matrices` with zero columns to the largest number of columns among them."""
    n_columns = max(matrix.shape[-1] for matrix in matrices)
    return [
        concat_batched(
            [matrix, zeros((matrix.shape[-2], n_columns - matrix.shape[-1]), matrix)], -1
        )
        for matrix in matrices
    ]
