"""Matrix products over many rows."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from .._backend import tuning
from .._backend.arrays import broadcast_shapes, cast, get_backend_name, get_namespace, upcast
from .._backend.autodiff import Array
from .._backend.devices import has_reduced_matmul_precision
from .._backend.linalg import move_batch_last
from .._backend.parallel.executor import get_block_size, is_in_parallel, split_range
from .._backend.parallel.workspace import allocate_scratch
from .._backend.tuning import kernel, tuned


@kernel
def matmul(left: Array, right: Array) -> Array:
    """Compute `left @ right` to the full precision of the dtype.

    Every float32 product must use this, since a backend may be set to multiply at lower precision.
    """
    if has_reduced_matmul_precision(left):
        return cast(upcast(left) @ upcast(right), left.dtype)
    return left @ right


@tuned(matmul, "numpy")
def _matmul_numpy(left: Array, right: Array) -> Array:
    """Compute `left @ right` by the NumPy routine that is fastest for these shapes.

    A large product with a narrow result, or one inside a parallel region, is split into a batch of
    strips, each small enough for BLAS to keep it in cache and on the calling thread.
    """
    if left.ndim <= right.ndim == 2 and left.size * right.shape[1] <= tuning.MAX_SMALL_MATMUL_OPS:
        # `dot` has less call overhead than the operator, but it copies strided input.
        return left.dot(right)
    if left.ndim == 1 or right.ndim == 1:
        return left @ right
    n_rows, n_terms = left.shape[-2:]
    n_columns = right.shape[-1]
    n_ops = n_rows * n_terms * n_columns
    is_tiny_batched = 0 < n_ops <= tuning.MAX_BATCHED_MATMUL_OPS and max(left.ndim, right.ndim) == 3
    if is_tiny_batched and max(left.shape[:-2] + right.shape[:-2]) >= tuning.MIN_MATMUL_BATCH:
        product = np.einsum("ijb,jkb->ikb", move_batch_last(left), move_batch_last(right))
        return product.transpose(2, 0, 1)
    if n_ops <= tuning.MAX_SMALL_MATMUL_OPS:
        return left @ right
    short_side = min(n_rows, n_columns)
    is_blas_faster = (
        short_side > tuning.MAX_STRIP_COLUMNS or n_rows * n_columns <= tuning.MAX_UNPACKED_SIZE
    )
    if is_blas_faster and not is_in_parallel():
        return left @ right
    max_terms = tuning.MAX_SERIAL_MATMUL_OPS // (tuning.MIN_STRIP_ROWS * short_side)
    if n_terms > max_terms:
        # Strips would have too few rows to be efficient, so only the inner axis can be split.
        should_split = is_in_parallel() and max_terms >= tuning.MIN_STRIP_ROWS
        return _matmul_split_sum(left, right, max_terms) if should_split else left @ right

    batch_shape = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    dtype = np.promote_types(left.dtype, right.dtype)
    out = allocate_scratch((*batch_shape, n_rows, n_columns), dtype)
    # Transpose the product if necessary, so that the strips run along its longer side.
    tall, small, target = (left, right, out) if n_rows >= n_columns else (right.mT, left.mT, out.mT)
    if tall.strides[-1] == tall.itemsize:
        small = np.ascontiguousarray(small)
    n_strips = -(-n_ops // tuning.MAX_SERIAL_MATMUL_OPS)
    remainder_start = tall.shape[-2] // n_strips * n_strips

    def split_strips(array: Array) -> Array:
        """View the rows of `array` before `remainder_start` as a batch of `n_strips` strips."""
        shape = (*array.shape[:-2], n_strips, -1, array.shape[-1])
        return array[..., :remainder_start, :].reshape(shape)

    np.matmul(split_strips(tall), small[..., None, :, :], out=split_strips(target))
    if remainder_start < tall.shape[-2]:
        np.matmul(tall[..., remainder_start:, :], small, out=target[..., remainder_start:, :])
    return out


def _matmul_split_sum(left: Array, right: Array, max_terms: int) -> Array:
    """Compute `left @ right` as a sum of products over at most `max_terms` inner indices each."""
    xp = get_namespace(left)
    n_terms = left.shape[-1]
    n_chunks = -(-n_terms // max_terms)
    chunk_terms = n_terms // n_chunks
    remainder_start = n_chunks * chunk_terms
    left_shape = (*left.shape[:-2], n_chunks, chunk_terms, left.shape[-2])
    right_shape = (*right.shape[:-2], n_chunks, chunk_terms, right.shape[-1])
    partial_sums = matmul(
        xp.reshape(left[..., :remainder_start].mT, left_shape).mT,
        xp.reshape(right[..., :remainder_start, :], right_shape),
    )
    summands = upcast(partial_sums) if n_chunks > tuning.MAX_PARTIAL_SUMS else partial_sums
    product = cast(xp.sum(summands, axis=-3), partial_sums.dtype)
    if remainder_start == n_terms:
        return product
    return product + matmul(left[..., remainder_start:], right[..., remainder_start:, :])


def is_split_sum_cheap(like: Array) -> bool:
    """Whether a small `max_terms` costs little in `folded_matmul` on the backend of `like`.

    CuPy would copy the chunks of the operands.
    """
    return get_backend_name(like) != "cupy"


def folded_matmul(left: Array, right: Array, max_terms: int = sys.maxsize) -> Array:
    """Compute `left @ right`, folding batch axes that share `right` into the rows of `left`.

    One large product is faster than a batch of small ones. At most `max_terms` terms are added in
    sequence, which bounds the rounding error.
    """
    if left.ndim > 2 and right.ndim <= left.ndim and math.prod(right.shape[:-2]) == 1:
        # The entire batch shares `right`.
        xp = get_namespace(left)
        shape = (*left.shape[:-1], right.shape[-1])
        folded = xp.reshape(left, (math.prod(shape[:-1]), left.shape[-1]))
        product = folded_matmul(folded, xp.reshape(right, right.shape[-2:]), max_terms)
        return xp.reshape(product, shape)
    if left.ndim == right.ndim == 4 and right.shape[1] == 1 < left.shape[1]:
        # Only the second batch axis shares `right`.
        xp = get_namespace(left)
        outer_batch_size, inner_batch_size, n_rows, n_terms = left.shape
        folded = xp.reshape(left, (outer_batch_size, inner_batch_size * n_rows, n_terms))
        product = folded_matmul(folded, right[:, 0, ...], max_terms)
        return xp.reshape(product, (product.shape[0], inner_batch_size, n_rows, right.shape[-1]))
    if left.shape[-1] <= max_terms:
        return matmul(left, right)
    if left.shape[-2] > right.shape[-1] and get_backend_name(left) == "torch":
        # torch is twice as fast if the result has fewer rows than columns.
        return _matmul_split_sum(right.mT, left.mT, max_terms).mT
    return _matmul_split_sum(left, right, max_terms)


def transform_rows(matrix: Array, rows: Array, max_terms: int = sys.maxsize) -> Array:
    """Compute `rows @ matrix.mT`, adding at most `max_terms` terms in sequence.

    If `matrix` is batched, the sample axis of the result is the contiguous one.
    """
    if matrix.ndim == 2:
        return folded_matmul(rows, matrix.mT, max_terms)
    return folded_matmul(matrix, rows.mT, max_terms).mT


def multiply_lower_panels(lower: Array, rows: Array) -> Iterable[Array]:
    """Compute `rows @ lower.mT` for a lower-triangular `lower`, as consecutive panels of columns.

    The panels skip most of the zeros above the diagonal. A small product is a single panel.
    """
    dim = lower.shape[-1]
    if rows.ndim == 1:
        return (matmul(lower, rows),)
    if dim < tuning.MIN_VECTORIZED_COLUMNS:
        # A contiguous sample axis gives the next elementwise operation long inner loops.
        return (matmul(lower, rows.mT).mT,)
    is_small = (
        dim < 1.5 * tuning.PANEL_COLUMNS or math.prod(rows.shape) * dim < tuning.MIN_PANEL_OPS
    )
    if is_small or get_block_size(lower, rows) > tuning.CPU_BLOCK_SIZE:
        return (matmul(rows, lower.mT),)
    n_columns = tuning.PANEL_COLUMNS if dim <= tuning.MAX_THREADED_DENSE_DIM else max(128, dim // 8)
    # OpenBLAS reads a transposed operand in place only if the result is small.
    max_unpacked = tuning.MAX_UNPACKED_SIZE // max(1, math.prod(rows.shape[:-1]))
    n_columns = min(n_columns, max_unpacked) if max_unpacked > tuning.PANEL_COLUMNS else n_columns
    return (
        matmul(rows[..., : panel.stop], lower[..., panel, : panel.stop].mT)
        for panel in split_range(dim, n_columns)
    )
