"""Exact detection of duplicate rows."""

import numpy as np

from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from .column_statistics import ColumnStatistics


def compute_row_ids(x: Array, statistics: ColumnStatistics, missing_z_score: float = 0.0) -> Array:
    """Consecutive host integers from 0, equal for two rows of `x` only if their values are equal.

    NaN equals NaN, and `x` holds no infinity. The ids are sorted by a fixed projection of the
    standardized rows, in which NaN counts as `missing_z_score`, and then lexicographically.
    Up to rounding, that order depends on neither the row order nor the column scales.
    """
    # Unlike a device's reduction or a matrix product, NumPy's sum rounds equal rows equally.
    rows = to_host(x)
    terms = rows - to_host(statistics.mean).astype(np.float64)
    terms *= 1 / to_host(statistics.column_scale)
    terms[np.isnan(terms)] = missing_z_score
    terms *= np.sin(1 + np.arange(rows.shape[1]))
    _, first_indices, ids = np.unique(terms.sum(axis=1), return_index=True, return_inverse=True)
    del terms

    def get_comparable_rows(indices: Array) -> Array:
        """Copy the rows at `indices`, with infinity for NaN so that missing values are equal."""
        selected = rows[indices]
        selected[np.isnan(selected)] = np.inf
        return selected

    # Different rows can have one projection, for example if an outlier dominates the mean.
    tied = np.flatnonzero(first_indices[ids] != np.arange(ids.size))
    differs = get_comparable_rows(tied) != get_comparable_rows(first_indices[ids[tied]])
    colliding = np.flatnonzero(np.isin(ids, ids[tied[differs.any(axis=1)]]))
    if not colliding.size:
        return ids
    ranks = np.zeros_like(ids)
    ranks[colliding] = np.unique(get_comparable_rows(colliding), axis=0, return_inverse=True)[1]
    return np.unique(ids * ids.size + ranks, return_inverse=True)[1]
