"""Orthogonal rotations (..., rank, rank) of loadings F (..., dim, rank), which preserve F Fᵀ."""

import numpy as np

from ..._backend.arrays import (
    broadcast_batch,
    concat_batched,
    eps,
    eye,
    get_namespace,
    sum_last_axis,
    take,
    take_rows,
)
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any
from ..._backend.linalg import eigh
from ..._backend.reductions import top_k_indices
from ..._kernels.rowwise import squared_norm

_MAX_SWEEPS = 1000


def compute_principal_rotation(loadings: Array) -> Array:
    """Return the rotation that makes the columns of `loadings` orthogonal, by descending norm."""
    return _sort_and_orient_columns(loadings, eigh(loadings.mT @ loadings)[1])


def compute_varimax_rotation(loadings: Array) -> Array:
    """Return the rotation that maximizes the summed column variances of the squared `loadings`.

    Each round rotates disjoint pairs of columns by their optimal angles. Unlike a gradient method,
    this cannot stop at a saddle point where one pair could improve. Synchronizes with the device.
    """
    xp = get_namespace(loadings)
    dim, rank = loadings.shape[-2:]
    if rank < 2:
        return compute_principal_rotation(loadings)
    # Each row is a column of the loadings, followed by that column of the accumulated rotation.
    identity = broadcast_batch(eye(rank, loadings), loadings.shape[:-2], 2)
    rows = concat_batched([loadings.mT, identity], -1)
    n_pairs = rank // 2
    tolerance = eps(rows) ** 0.75 * sum_last_axis(squared_norm(loadings) ** 2)[..., None]
    # Round-robin schedule: row i is paired with row rank − 1 − i, and then the rows shift
    # cyclically. If the rank is even, row 0 does not shift.
    if rank % 2:
        next_order = np.roll(np.arange(rank), 1)
    else:
        next_order = np.r_[0, np.roll(np.arange(1, rank), 1)]
    for _ in range(_MAX_SWEEPS):
        has_improved = False
        for _ in range(rank - 1 + rank % 2):
            first = rows[..., :n_pairs, :]
            unpaired = rows[..., n_pairs : rank - n_pairs, :]
            second = xp.flip(rows[..., rank - n_pairs :, :], axis=-2)
            sin_term, cos_term = compute_varimax_angle_terms(first[..., :dim], second[..., :dim])
            can_improve = (xp.abs(sin_term) > tolerance) | (cos_term < -tolerance)
            has_improved = has_improved or read_any(can_improve)
            cos_term = xp.where(xp.abs(cos_term) > tolerance, cos_term, tolerance)
            angle = xp.atan2(sin_term, cos_term)[..., None] / 4
            cos, sin = xp.cos(angle), xp.sin(angle)
            rotated_first = cos * first + sin * second
            rotated_second = xp.flip(cos * second - sin * first, axis=-2)
            rows = xp.concat([rotated_first, unpaired, rotated_second], axis=-2)
            rows = take(rows, next_order, -2)
        if not has_improved:
            break
    return _sort_and_orient_columns(loadings, rows[..., dim:].mT)


def compute_varimax_angle_terms(a: Array, b: Array) -> tuple[Array, Array]:
    """Return multiples of sin 4θ and cos 4θ, for the optimal angle θ of columns `a` and `b`.

    Derivation: varimax-angle.
    """
    u, v = a * a - b * b, 2 * a * b
    u, v = (values - sum_last_axis(values)[..., None] / a.shape[-1] for values in (u, v))
    return 2 * sum_last_axis(u * v), sum_last_axis(u * u - v * v)


def _sort_and_orient_columns(loadings: Array, rotation: Array) -> Array:
    """Reorder and negate columns of `rotation` to put `loadings` @ `rotation` in canonical form.

    Its columns then have descending norms, and their large loadings are positive.
    """
    xp = get_namespace(loadings)
    rotated_columns = (loadings @ rotation).mT
    signed_columns = xp.where(
        sum_last_axis(rotated_columns**3)[..., None] < 0, -rotation.mT, rotation.mT
    )
    return take_rows(
        signed_columns, top_k_indices(squared_norm(rotated_columns), rotated_columns.shape[-2])
    ).mT
