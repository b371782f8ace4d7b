"""Two CuPy kernels that save passes over memory. Imported only when a CuPy array needs them."""

import warnings
from typing import Any

import cupy
from cupyx import jit

_ROWS_PER_BLOCK = 8


def _weighted_squared_norm_kernel(rows: Any, weights: Any, out: Any, n_rows: Any, dim: Any) -> None:
    """Write Σⱼ wⱼ vⱼ² to `out` for each row v of the flattened (n_rows, dim) matrix `rows`."""
    # One warp of 32 threads reads each row. The loop is unrolled four times to hide load latency.
    row = cupy.int64(jit.blockIdx.x) * _ROWS_PER_BLOCK + cupy.int64(jit.threadIdx.y)
    if row < n_rows:
        offset = row * dim
        j = cupy.int64(jit.threadIdx.x)
        total = weights[0] - weights[0]  # A zero with the dtype of `weights`.
        while j + 96 < dim:
            a = rows[offset + j]
            b = rows[offset + j + 32]
            c = rows[offset + j + 64]
            d = rows[offset + j + 96]
            first_pair = a * a * weights[j] + b * b * weights[j + 32]
            total += first_pair + (c * c * weights[j + 64] + d * d * weights[j + 96])
            j += 128
        while j < dim:
            total += rows[offset + j] * rows[offset + j] * weights[j]
            j += 32
        # A tree reduction leaves the sum over the warp in its first thread.
        for level in range(5):
            total += jit.shfl_down_sync(0xFFFFFFFF, total, cupy.uint32(16 >> level))
        if jit.threadIdx.x == 0:
            out[row] = total


with warnings.catch_warnings(action="ignore", category=FutureWarning):
    _COMPILED_NORM_KERNEL = jit.rawkernel()(_weighted_squared_norm_kernel)


def weighted_squared_norm(rows: Any, weights: Any) -> Any:
    """Compute Σⱼ wⱼ vⱼ² for each row v of `rows` (n_rows, dim), in one pass with no temporary."""
    n_rows, dim = rows.shape
    out = cupy.empty(n_rows, rows.dtype)
    n_blocks = -(-n_rows // _ROWS_PER_BLOCK)
    arguments = rows.ravel(), weights.ravel(), out, cupy.int64(n_rows), cupy.int64(dim)
    _COMPILED_NORM_KERNEL((n_blocks,), (32, _ROWS_PER_BLOCK), arguments)
    return out


def _scale_and_add_kernel(values: Any, scale: Any, term: Any, offset: Any, out: Any) -> None:
    """Write `values * scale + term + offset` to `out`."""
    out[...] = values * scale + term + offset


scale_and_add = cupy.fuse(_scale_and_add_kernel)
