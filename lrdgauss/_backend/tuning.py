"""The size thresholds that select code paths, and the registry of tuned kernels.

No constant changes a result beyond rounding, except that `CPU_BLOCK_SIZE` and
`MIN_THREADED_DRAW_SIZE` determine which seed each block of a large draw gets. Read the constants
as `tuning.NAME`, so that a test can force a code path at a small size.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .arrays import get_backend_name

# Blocks and threads

CPU_BLOCK_SIZE = 2**18
"""Target size, in elements, of a temporary array on a CPU, so that it stays in cache."""
MIN_THREADED_DRAW_SIZE = 2**17
"""Minimum size, in elements, of a random draw that is split into blocks for threads."""
GPU_BLOCK_SIZE = 2**26
"""Target size, in elements, of a temporary array on a GPU, which amortizes kernel launches."""
GROUPED_BLOCK_SIZE = 2**25
"""Size, in elements, of a data block within which truncated EM groups rows by component."""
MAX_THREADS = 8
"""Maximum number of threads in one call. Each block runs Python code, so more would contend for
the interpreter lock."""
MAX_SERIAL_BLOCKS = 4
"""Maximum number of blocks in a pass that runs serially, since it ends before a thread helps."""
N_WORKSPACE_BUFFERS = 4
"""Number of scratch buffers that each thread reuses from one block to the next."""
MAX_UNBLOCKED_SIZE = 2**16
"""Maximum size, in elements, of an input that skips blocking, whose overhead would dominate."""
MIN_PRECOMPUTE_ROWS = 48
"""Minimum number of rows that amortizes a precomputation, such as one origin for a whole batch."""
MAX_TILE_COLUMNS = 2048
"""Maximum number of columns in a tile. Longer rows are split into tiles, so that a block has
enough rows for an efficient matrix product."""
MIN_TILE_COLUMNS = 64
"""Lower bound, in columns, on the target width of the tiles into which long rows are split."""

# Summation

MIN_SUM_TERMS = 128
"""Minimum length, in terms, of the partial sums that a projection uses to limit rounding error."""
MAX_SUM_TERMS = 2**16
"""Maximum length, in terms, of a sum in a projection. A longer one is split into partial sums."""
MAX_PARTIAL_SUMS = 16
"""Maximum number of partial sums that are added without upcasting to the working dtype."""

# Matrix products and passes over rows

MAX_SMALL_MATMUL_OPS = 2**16
"""Maximum cost, in multiplications, of a matrix product that call overhead dominates."""
MAX_SERIAL_MATMUL_OPS = 450_000
"""Maximum cost, in multiplications, of a matrix product that OpenBLAS runs on one thread."""
MAX_STRIP_COLUMNS = 12
"""Maximum number of result columns for which a matrix product is faster in single-threaded strips
of rows than with multithreaded BLAS."""
MAX_UNPACKED_SIZE = 1200
"""Maximum result size, in elements, for which OpenBLAS multiplies without packing the operands."""
MIN_STRIP_ROWS = 24
"""Minimum number of rows for which one single-threaded strip of a matrix product is efficient."""
MAX_THREADED_COLUMNS = 72
"""Maximum number of columns in a matrix product's result for which running blocks on threads is
faster than multithreaded BLAS."""
MAX_THREADED_FIT_COLUMNS = 12
"""Maximum number of columns in a matrix product's result for which a fit runs blocks on threads.
It is low because each M-step leaves the BLAS threads busy-waiting."""
MAX_THREADED_DENSE_DIM = 256
"""Maximum dimension, in coordinates, of a dense covariance for which running blocks on threads is
faster than multithreaded BLAS."""
PANEL_COLUMNS = 48
"""Width, in columns, of the panels by which a triangular product skips most of its zeros."""
MIN_PANEL_OPS = 2**19
"""Minimum cost, in multiplications, of a triangular product that is split into panels."""
MIN_VECTORIZED_COLUMNS = 24
"""Minimum row length, in columns, for which NumPy's inner loops along a row are efficient."""
MIN_RELAYOUT_SIZE = 2**14
"""Minimum size, in elements, of an array of short rows whose memory layout is worth changing."""
MIN_GATHER_ROWS = 64
"""Number of rows above which a component's weighted sum gathers only rows of nonzero weight."""
MIN_GATHER_SAVED_OPS = 2**18
"""Minimum saving, in multiplications per component, for which gathering the rows of nonzero weight
replaces one matrix product over all components."""
LOW_RANK_PATTERN_FACTOR = 8
"""Dimensionless factor that reduces the overhead per missing-value pattern for a low-rank
covariance. Its patterns share matrix products, so an index batch can hold more of them."""
MIN_PATTERN_GROUPING_OPS = 2**16
"""Minimum cost, in multiplications, at which rows are grouped by missing-value pattern. Below it,
one factorization per row is faster."""
MIN_CUDA_KERNEL_ROWS = 1024
"""Minimum number of rows for the CUDA kernel, whose one warp per row underuses a GPU with fewer."""

# Factorizations and batches of small matrices

MAX_DIRECT_INVERSE_DIM = 48
"""Maximum dimension, in rows, of a triangular matrix that is inverted without block recursion."""
MIN_INVERSE_BATCH = 64
"""Minimum number of small triangular matrices whose inversion is vectorized over the batch."""
MIN_MATMUL_BATCH = 256
"""Minimum number of small matrices whose products or Cholesky factorizations are vectorized over
the batch."""
MAX_BATCHED_MATMUL_OPS = 128
"""Maximum cost, in multiplications per matrix, of products that are vectorized over the batch."""
MAX_BATCHED_CHOLESKY_DIM = 12
"""Maximum dimension, in rows, of Cholesky factorizations that are vectorized over the batch."""
MAX_SERIAL_LAPACK_SIZE = 4000
"""Maximum size, in elements, of a matrix that is passed directly to SciPy's LAPACK. For a larger
one, SciPy's BLAS threads would contend with NumPy's."""
MIN_GRAM_ROOT_SIZE = 600
"""Minimum size, in elements, of a root R for which Σ + R Rᵀ is formed explicitly, if it is well
conditioned, instead of being factorized by QR."""
MAX_DIRECT_CHOLESKY_DIM = 256
"""Maximum dimension, in coordinates, of a low-rank covariance whose Cholesky factor is computed
without block recursion. Above rank 16, the limit grows in proportion to the rank."""
MAX_DENSE_EIGEN_DIM = 128
"""Maximum dimension, in coordinates, of a covariance whose leading eigenpairs come from a dense
eigensolver instead of an iterative one."""
MAX_DENSE_SCATTER_DIM = 100
"""Maximum dimension, in features, of data whose principal components come from the dense scatter
matrix instead of subspace iteration."""
N_OVERSAMPLES = 10
"""Number of directions, beyond the requested rank, in subspace iteration for PCA."""
MAX_AUTODIFF_CONDITION = 1e3
"""Maximum condition number (dimensionless) at which a low-rank covariance is differentiated
directly. Above it, the derivatives come from its surrogate."""

KERNEL_REGISTRY: dict[str, dict[str, Callable[..., Any]]] = {}
"""The implementations of each kernel, keyed by kernel name and then by "portable" or a backend."""


def kernel[F: Callable[..., Any]](portable: F) -> F:
    """Register `portable` as the specification of a kernel and its default implementation.

    The returned function takes positional arguments only, and dispatches on the backend of the
    first to any implementation that is registered with `tuned`.
    """
    implementations = KERNEL_REGISTRY[portable.__name__] = {"portable": portable}

    @functools.wraps(portable)
    def dispatch_kernel(*args: Any) -> Any:
        backend = "numpy" if type(args[0]) is np.ndarray else get_backend_name(args[0])
        implementation = implementations.get(backend)
        if implementation is None or (result := implementation(*args)) is NotImplemented:
            return portable(*args)
        return result

    return dispatch_kernel  # type: ignore[return-value]


def tuned[F: Callable[..., Any]](
    kernel_function: Callable[..., Any], backend: str
) -> Callable[[F], F]:
    """Return a decorator that registers a faster implementation of `kernel_function` on `backend`.

    The implementation returns NotImplemented to fall back to the portable one.
    """

    def register_implementation(implementation: F) -> F:
        """Add `implementation` to `KERNEL_REGISTRY`, and return it unchanged."""
        KERNEL_REGISTRY[kernel_function.__name__][backend] = implementation
        return implementation

    return register_implementation
