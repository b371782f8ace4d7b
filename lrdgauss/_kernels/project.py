"""The projection of rows and their weighted norms, from which low-rank densities are computed."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import tuning
from .._backend.arrays import cast, get_backend_name, upcast
from .._backend.autodiff import Array, is_inplace_unsafe
from .._backend.host_transfer import to_host
from .._backend.parallel.executor import is_threadable, parallel_sum, split_columns
from .._backend.tree_math import tree_map
from .._backend.tuning import kernel, tuned
from .products import transform_rows
from .rowwise import center_rows, square_entries, square_in_place

# BLAS keeps at least this many partial sums along a row that it multiplies by a vector.
_MIN_BLAS_ACCUMULATORS = 8


class CenteredRows(NamedTuple):
    """The rows `x - origin` and their elementwise squares, kept for reuse by a later pass."""

    rows: Array
    squares: Array


class RowProducts(NamedTuple):
    """The result of `project_rows` for each row v = x − origin."""

    products: Array
    """`matrix @ v`."""
    weighted_squared_norm: Array
    """Σⱼ wⱼ vⱼ²."""
    centered: CenteredRows | None = None
    """None unless `keep_centered` was set."""


@kernel
def project_rows(
    x: Array, origin: Array, matrix: Array, weights: Array, max_terms: int, keep_centered: bool
) -> RowProducts:
    """Compute `matrix @ v` and Σⱼ wⱼ vⱼ² for each row v = x − origin, in the dtype of `matrix`.

    Parameters
    ----------
    x : (..., n_samples, dim) or (dim,)
    origin : array or None
        Broadcasts against `x`. None means zero.
    matrix : (..., n_outputs, dim)
    weights : (..., dim)
    max_terms : int
        The maximum number of terms that are added in sequence.
    keep_centered : bool
        Whether to return the centered rows too. Set it only if they fit in one block.
    """
    if x.ndim == 1:
        keep_centered = False
        batched = project_rows(x[None, :], origin, matrix, weights, max_terms, keep_centered)
        return RowProducts(batched.products[0, :], batched.weighted_squared_norm[0])
    dtype = matrix.dtype
    if keep_centered:
        rows = cast(x, dtype) if origin is None else center_rows(x, origin)
        squares = square_entries(rows)
        products = transform_rows(matrix, rows, max_terms)
        norms = _weighted_sum(squares, weights, max_terms)
        return RowProducts(products, norms, CenteredRows(rows, squares))

    def project_tile(tile: slice) -> Any:
        """Compute the terms that the columns in `tile` add to the products and the norms."""
        x_tile = x[..., tile]
        rows = cast(x_tile, dtype) if origin is None else center_rows(x_tile, origin[..., tile])
        products = transform_rows(matrix[..., tile], rows, max_terms)
        can_overwrite = origin is not None and not is_inplace_unsafe(matrix)
        sums = products, weighted_squared_norm(rows, weights[..., tile], max_terms, can_overwrite)
        return tree_map(upcast, sums) if len(tiles) > tuning.MAX_PARTIAL_SUMS else sums

    is_untiled = is_inplace_unsafe(matrix) or (origin is None and has_fused_norm_kernel(x, weights))
    broadcast_operand = x if origin is None else origin
    tiles = [slice(0, x.shape[-1])] if is_untiled else split_columns(x, broadcast_operand)
    is_threaded = is_threadable(x) and len(tiles) > tuning.MAX_SERIAL_BLOCKS
    if len(tiles) > 1:
        products, norms = parallel_sum(project_tile, tiles, is_threaded)
    else:
        products, norms = project_tile(tiles[0])
    return RowProducts(cast(products, dtype), cast(norms, dtype))


@tuned(project_rows, "numpy")
def _project_rows_numpy(
    x: Array, origin: Array, matrix: Array, weights: Array, max_terms: int, keep_centered: bool
) -> Any:
    """Compute `project_rows` for a small `x` and unbatched parameters, in four NumPy calls."""
    is_supported = origin is not None and matrix.ndim + origin.ndim == 3 and not keep_centered
    if (
        not is_supported
        or x.size >= tuning.MIN_RELAYOUT_SIZE
        or x.shape[-1] > max_terms * (_MIN_BLAS_ACCUMULATORS if x.ndim == 1 else 1)
    ):
        return NotImplemented
    rows = x - origin
    products = rows.dot(matrix.T)
    rows *= rows
    return RowProducts(products, rows.dot(weights))


def read_has_repeated_magnitudes(columns: Array) -> bool:
    """Whether a column of `columns` (..., dim, rank) repeats a nonzero magnitude in nearby rows.

    Only then can the terms of a long sum have correlated rounding errors, which grow linearly with
    the number of terms and not as its square root.
    """
    magnitudes = np.abs(to_host(columns).mT, dtype=np.float32, order="C")
    dim = magnitudes.shape[-1]
    window_size = min(dim, 2 * tuning.MIN_SUM_TERMS)
    # The last window overlaps the others, so that it covers the remainder.
    windows = np.concatenate(
        [magnitudes[..., : dim - dim % window_size], magnitudes[..., -window_size:]], -1
    )
    sorted_windows = np.sort(windows.reshape(-1, window_size))
    # If two sorted values at distance `lag` are nearly equal, so are all the values between them.
    lag = min(3, window_size - 1)
    is_repeated = sorted_windows[:, : window_size - lag] > (1 - 1e-5) * sorted_windows[:, lag:]
    return bool(is_repeated.any())


def _weighted_sum(rows: Array, weights: Array, max_terms: int) -> Array:
    """Compute Σⱼ wⱼ vⱼ for each row v of `rows` (..., n_samples, dim), with `weights` (..., dim).

    At most `max_terms` terms are added in sequence.
    """
    is_row_major = type(rows) is np.ndarray and rows.ndim == 2 and rows.strides[-1] == rows.itemsize
    if is_row_major and weights.ndim == 1 and rows.shape[-1] <= _MIN_BLAS_ACCUMULATORS * max_terms:
        return rows.dot(weights)
    return transform_rows(weights[..., None, :], rows, max_terms)[..., 0]


@kernel
def weighted_squared_norm(rows: Array, weights: Array, max_terms: int, overwrite: bool) -> Array:
    """Compute Σⱼ wⱼ vⱼ² for each row v of `rows` (..., n_samples, dim), with `weights` (..., dim).

    At most `max_terms` terms are added in sequence. `overwrite` allows `rows` to be modified.
    """
    squares = square_in_place(rows) if overwrite else square_entries(rows)
    return _weighted_sum(squares, weights, max_terms)


@tuned(weighted_squared_norm, "cupy")
def _weighted_squared_norm_cupy(
    rows: Array, weights: Array, max_terms: int, overwrite: bool
) -> Any:
    """Compute `weighted_squared_norm` with the fused CUDA kernel, where that applies."""
    from . import cuda

    is_supported = has_fused_norm_kernel(rows, weights)
    return cuda.weighted_squared_norm(rows, weights) if is_supported else NotImplemented


def has_fused_norm_kernel(rows: Array, weights: Array) -> bool:
    """Whether `weighted_squared_norm` of these arrays runs as one kernel with no temporary."""
    if weights.ndim != 1 or get_backend_name(rows) != "cupy" or rows.dtype != weights.dtype:
        return False
    return bool(
        rows.ndim == 2 and rows.flags.c_contiguous and rows.shape[0] >= tuning.MIN_CUDA_KERNEL_ROWS
    )
