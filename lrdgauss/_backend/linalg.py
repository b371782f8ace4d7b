"""Batched factorizations that the Array API lacks, or that differ between backends."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import tuning
from .arrays import (
    DType,
    broadcast_shapes,
    cast,
    concat_batched,
    eye,
    get_backend_name,
    get_namespace,
    sum_last_axis,
    zeros,
)
from .autodiff import Array, detach, is_traced
from .host_transfer import read_any, read_max
from .tuning import kernel, tuned

# An eigenvalue or singular value within this factor of the largest loses at most three digits.
_MAX_RESOLVED_RATIO = 1e3
# The number of deflation steps for traced arrays, whose values cannot determine it.
_N_TRACED_DEFLATIONS = 2


@functools.cache
def _get_tril_mask(dim: int) -> Array:
    """Return the (dim, dim) boolean mask of the lower triangle, including the diagonal."""
    return np.tri(dim, dtype=bool)


def diagonal(matrix: Array) -> Array:
    """Return the diagonal (..., dim) of `matrix` (..., dim, dim)."""
    if type(matrix) is np.ndarray:
        return matrix.diagonal(0, -2, -1)
    return get_namespace(matrix).linalg.diagonal(matrix)


def add_to_diagonal(scratch: Array, diag: Array) -> Array:
    """Add `diag` (..., dim) to the diagonal of `scratch` (..., dim, dim), and return the sum.

    A NumPy `scratch` is modified in place.
    """
    if type(scratch) is not np.ndarray:
        return scratch + diag[..., None] * eye(scratch.shape[-1], scratch)
    np.einsum("...ii->...i", scratch)[...] += diag
    return scratch


@functools.cache
def _get_lapack_routine(name: str, dtype: DType) -> Any:
    """Return SciPy's wrapper of the LAPACK routine `name` for `dtype`."""
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=dtype)


def _is_small_matrix(matrix: Array) -> bool:
    """Whether `matrix` is unbatched, and so small that NumPy's overhead exceeds LAPACK's work."""
    return bool(matrix.ndim == 2 and 0 < matrix.size <= tuning.MAX_SERIAL_LAPACK_SIZE)


def move_batch_last(matrices: Array) -> Array:
    """Rearrange NumPy `matrices` (..., m, n) as a C-contiguous array (m, n, batch_size).

    Elementwise loops then vectorize over the batch, whereas BLAS and LAPACK need a call per matrix.
    """
    transposed = matrices.transpose(-2, -1, *range(matrices.ndim - 2))
    batch_size = math.prod(transposed.shape[2:])
    return np.ascontiguousarray(transposed).reshape(*matrices.shape[-2:], batch_size)


@kernel
def cholesky(matrix: Array, message: str) -> Array:
    """Compute the lower Cholesky factor of `matrix` (..., dim, dim).

    Raises ValueError with `message` if `matrix` is not positive definite, which synchronizes the
    device. This unifies the backends: NumPy and torch raise different errors, JAX returns NaN, and
    CuPy returns undefined values unless its check is enabled.
    """
    if 0 in matrix.shape:
        return matrix
    xp = get_namespace(matrix)
    backend = get_backend_name(matrix)
    error_type = (sys.modules["torch"] if backend == "torch" else np).linalg.LinAlgError
    try:
        if backend == "cupy":
            with sys.modules["cupyx"].errstate(linalg="raise"):
                lower = xp.linalg.cholesky(matrix)
        else:
            lower = xp.linalg.cholesky(matrix)
    except error_type:
        raise ValueError(message) from None
    if backend not in ("numpy", "torch") and read_any(~(diagonal(lower) > 0)):
        raise ValueError(message)
    return lower


@tuned(cholesky, "numpy")
def _cholesky_numpy(matrix: Array, message: str) -> Any:
    """Factorize one small `matrix` with LAPACK, or a large batch of them one column at a time.

    Returns NotImplemented if the factorization fails, so that the portable version raises.
    """
    if _is_small_matrix(matrix):
        upper, info = _get_lapack_routine("potrf", matrix.dtype)(matrix.T)
        return NotImplemented if info else upper.T
    dim = matrix.shape[-1]
    if (
        not 0 < dim <= tuning.MAX_BATCHED_CHOLESKY_DIM
        or matrix.size < tuning.MIN_MATMUL_BATCH * dim**2
    ):
        return NotImplemented
    entries = move_batch_last(matrix)
    lower = np.zeros_like(entries)
    for j in range(dim):
        column = entries[j:, j] - np.einsum("ikb,kb->ib", lower[j:, :j], lower[j, :j])
        pivots = column[0]
        if not pivots.min() > 0:
            return NotImplemented
        np.divide(column, np.sqrt(pivots), out=lower[j:, j])
    return lower.transpose(2, 0, 1).reshape(matrix.shape)


@kernel
def invert_lower(lower: Array) -> Array:
    """Invert the non-singular lower-triangular matrices `lower` (..., dim, dim)."""
    if 0 in lower.shape:
        return lower
    if lower.shape[-1] > tuning.MAX_DIRECT_INVERSE_DIM:
        half = lower.shape[-1] // 2
        top_left = invert_lower(lower[..., :half, :half])
        bottom_right = invert_lower(lower[..., half:, half:])
        bottom_left = -(bottom_right @ (lower[..., half:, :half] @ top_left))
        return assemble_block_lower(top_left, bottom_left, bottom_right)
    # LU factorization does not pivot an upper triangle, so `inv` reduces to back substitution.
    if get_backend_name(lower) == "cupy":  # CuPy factorizes the transpose of a row-major matrix.
        return get_namespace(lower).linalg.inv(lower.copy(order="C"))
    return get_namespace(lower).linalg.inv(lower.mT).mT


@tuned(invert_lower, "torch")
def _invert_lower_torch(lower: Array) -> Array:
    """Invert `lower` (..., dim, dim) with torch's triangular solver."""
    identity = eye(lower.shape[-1], lower)
    return sys.modules["torch"].linalg.solve_triangular(lower, identity, upper=False)


@tuned(invert_lower, "numpy")
def _invert_lower_numpy(lower: Array) -> Any:
    """Invert one small `lower` with LAPACK, or a large batch of them by forward substitution."""
    if _is_small_matrix(lower):
        upper, info = _get_lapack_routine("trtri", lower.dtype)(lower.T)
        return NotImplemented if info else upper.T
    dim = lower.shape[-1]
    if (
        not 0 < dim <= tuning.MAX_DIRECT_INVERSE_DIM
        or lower.size < tuning.MIN_INVERSE_BATCH * dim**2
    ):
        return NotImplemented
    entries = move_batch_last(lower)
    inverse = np.zeros_like(entries)
    for row in range(dim):
        inverse[row, :row] = -np.einsum("kb,kjb->jb", entries[row, :row], inverse[:row, :row])
        inverse[row, row] = 1
        inverse[row, : row + 1] /= entries[row, row]
    return np.ascontiguousarray(inverse.transpose(2, 0, 1)).reshape(lower.shape)


@kernel
def assemble_block_lower(top_left: Array, bottom_left: Array, bottom_right: Array) -> Array:
    """Build the matrix [[top_left, 0], [bottom_left, bottom_right]], broadcasting batch axes."""
    top_right = zeros((top_left.shape[-2], bottom_right.shape[-1]), top_left)
    top = concat_batched([top_left, top_right], axis=-1)
    bottom = concat_batched([bottom_left, bottom_right], axis=-1)
    return concat_batched([top, bottom], axis=-2)


@tuned(assemble_block_lower, "numpy")
def _assemble_block_lower_numpy(top_left: Array, bottom_left: Array, bottom_right: Array) -> Array:
    """Write the blocks into one new array, because concatenation copies every entry twice."""
    batch_shape = broadcast_shapes(
        top_left.shape[:-2], bottom_left.shape[:-2], bottom_right.shape[:-2]
    )
    n_top, n_left = top_left.shape[-2:]
    n_bottom, n_right = bottom_right.shape[-2:]
    matrix = np.empty((*batch_shape, n_top + n_bottom, n_left + n_right), top_left.dtype)
    matrix[..., :n_top, :n_left] = top_left
    matrix[..., :n_top, n_left:] = 0
    matrix[..., n_top:, :n_left] = bottom_left
    matrix[..., n_top:, n_left:] = bottom_right
    return matrix


@kernel
def thin_qr(matrix: Array) -> tuple[Array, Array]:
    """Compute the reduced QR factorization of `matrix`: orthonormal Q and upper-triangular R."""
    basis, upper = get_namespace(matrix).linalg.qr(matrix)
    return basis, upper


@tuned(thin_qr, "numpy")
def _thin_qr_numpy(matrix: Array) -> Any:
    """Factorize a small or a very large `matrix` with SciPy.

    NumPy's `qr` has a high call overhead, and holds four copies of the matrix.
    """
    if _is_small_matrix(matrix) and len(matrix) >= (n_columns := matrix.shape[1]):
        packed, reflector_scales, *_ = _get_lapack_routine("geqrf", matrix.dtype)(matrix)
        basis, *_ = _get_lapack_routine("orgqr", matrix.dtype)(packed, reflector_scales)
        return basis, np.where(_get_tril_mask(n_columns).T, packed[:n_columns], 0.0)
    if matrix.ndim > 2 or matrix.size <= tuning.CPU_BLOCK_SIZE:
        return NotImplemented
    from scipy.linalg import qr

    return qr(np.array(matrix, order="F"), overwrite_a=True, mode="economic", check_finite=False)


def _compute_qr_upper(matrix: Array) -> Array:
    """Compute the factor R of the reduced QR factorization of `matrix` (..., m, n)."""
    backend = get_backend_name(matrix)
    if backend in ("numpy", "cupy"):  # These can skip Q, but not through the Array API.
        return sys.modules[backend].linalg.qr(matrix, mode="r")
    _, upper = get_namespace(matrix).linalg.qr(matrix)
    return upper


@kernel
def triangularize(root: Array) -> Array:
    """Compute the Cholesky factor of `root @ root.mT` by QR, without forming that product."""
    return make_diagonal_positive(_compute_qr_upper(root.mT).mT)


@tuned(triangularize, "numpy")
def _triangularize_numpy(root: Array) -> Any:
    """Triangularize one small `root` with LAPACK's QR that gives a non-negative diagonal."""
    if not _is_small_matrix(root) or root.shape[0] > root.shape[1]:
        return NotImplemented
    dim = len(root)
    packed, _, _ = _get_lapack_routine("geqrfp", root.dtype)(root.T)
    return np.where(_get_tril_mask(dim), packed[:dim].T, 0.0)


def make_diagonal_positive(lower: Array) -> Array:
    """Negate the columns of `lower` with a negative diagonal entry, preserving lower @ lower.mT."""
    return get_namespace(lower).where(diagonal(lower)[..., None, :] < 0, -lower, lower)


def compute_semidefinite_root(
    matrix: Array, tolerance: float = math.inf, message: str = ""
) -> Array:
    """Compute a lower-triangular root of the symmetric, possibly singular `matrix`.

    Raises ValueError with `message` if `matrix`, scaled to a unit diagonal, has an eigenvalue below
    −`tolerance`. That check synchronizes the device. The root of a singular matrix is not
    differentiable, and is treated as a constant.
    """
    try:
        lower = cholesky(matrix, message)
    except ValueError:
        return _compute_root_by_eigh(detach(matrix), tolerance, message)
    if is_traced(lower):
        # A traced failure gives NaN, which must reach neither the result nor its derivatives.
        xp = get_namespace(matrix)
        is_definite = xp.all(diagonal(detach(lower)) > 0, axis=-1)[..., None, None]
        lower = cholesky(xp.where(is_definite, matrix, eye(matrix.shape[-1], matrix)), message)
        singular_root = _compute_root_by_eigh(detach(matrix), tolerance, message)
        return xp.where(is_definite, lower, singular_root)
    return lower


def _compute_root_by_eigh(matrix: Array, tolerance: float, message: str) -> Array:
    """Compute a lower-triangular root of `matrix` from the eigenpairs of its correlation matrix.

    An eigenvalue below −`tolerance` raises ValueError with `message`, or gives NaN if traced.
    That check synchronizes the device.
    """
    xp = get_namespace(matrix)
    std = xp.sqrt(xp.abs(diagonal(matrix)))[..., None]
    scale = xp.where(std > 0, std, 1.0)
    eigenvalues, eigenvectors = eigh(matrix / scale / scale.mT)
    if read_any(eigenvalues < -tolerance):
        raise ValueError(message)
    eigenvalues = xp.where(eigenvalues < -tolerance, math.nan, xp.abs(eigenvalues))
    return triangularize(std * eigenvectors * xp.sqrt(eigenvalues)[..., None, :])


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Compute the ascending eigenvalues, and eigenvectors as columns, of a symmetric `matrix`."""
    xp = get_namespace(matrix)
    if getattr(matrix, "is_mps", False):  # torch has no eigensolver on Apple's GPUs.
        eigenvalues, eigenvectors = xp.linalg.eigh(matrix.cpu())
        return eigenvalues.to(matrix.device), eigenvectors.to(matrix.device)
    eigenvalues, eigenvectors = xp.linalg.eigh(matrix)
    return eigenvalues, eigenvectors


@kernel
def compute_leading_eigenpairs(matrix: Array, n_pairs: int) -> tuple[Array, Array]:
    """Compute the `n_pairs` leading eigenpairs of the symmetric `matrix` (..., dim, dim).

    Returns eigenvalues (..., n_pairs) in descending order, and eigenvectors (..., dim, n_pairs).
    """
    xp = get_namespace(matrix)
    eigenvalues, eigenvectors = eigh(matrix)
    return (
        xp.flip(eigenvalues[..., -n_pairs:], axis=-1),
        xp.flip(eigenvectors[..., -n_pairs:], axis=-1),
    )


@tuned(compute_leading_eigenpairs, "numpy")
def _leading_eigenpairs_numpy(matrix: Array, n_pairs: int) -> Any:
    """Compute only the `n_pairs` leading eigenpairs of one `matrix`, with LAPACK's `syevx`."""
    if matrix.ndim > 2 or not 0 < 4 * n_pairs <= len(matrix):
        return NotImplemented
    syevx = _get_lapack_routine("syevx", matrix.dtype)
    first_index = len(matrix) - n_pairs + 1  # One-based, in ascending order of eigenvalue.
    # The default workspace is the minimum. With more, SciPy's BLAS threads contend with NumPy's
    # even at small sizes.
    eigenvalues, eigenvectors, n_computed, _, info = syevx(
        matrix, range="I", il=first_index, lower=1
    )
    if info or n_computed != n_pairs:
        return NotImplemented
    return eigenvalues[:n_pairs][::-1], eigenvectors[:, ::-1]


def compute_accurate_eigenpairs(
    matrix: Array, n_pairs: int, compute_root: Callable[[], Array]
) -> tuple[Array, Array]:
    """Compute the `n_pairs` leading eigenpairs of `matrix`, each with a small relative error.

    Returns eigenvalues (..., n_pairs) in descending order, and eigenvectors (..., dim, n_pairs).
    `compute_root()` must return R (..., dim, dim) with R Rᵀ = `matrix`.

    An eigensolver's error is relative to the largest eigenvalue. If the smallest one requested is
    much smaller, this takes the SVD of R instead, deflates R by the well-resolved directions, which
    preserves each row's accuracy, and repeats on the remainder. Each test synchronizes the device.
    """
    xp = get_namespace(matrix)
    eigenvalues, eigenvectors = compute_leading_eigenpairs(matrix, n_pairs)
    is_ill_conditioned = eigenvalues[..., -1] <= eigenvalues[..., 0] / _MAX_RESOLVED_RATIO
    if not read_any(is_ill_conditioned, default=True):
        return eigenvalues, eigenvectors

    root = compute_root()
    basis = eye(matrix.shape[-1], matrix)
    eigenvalue_blocks: list[Array] = []
    eigenvector_blocks: list[Array] = []
    n_remaining = n_pairs
    while True:
        rotation, singular_values, _ = xp.linalg.svd(root)
        basis = basis @ rotation
        singular_values = singular_values[..., :n_remaining]
        is_unresolved = singular_values < singular_values[..., :1] / _MAX_RESOLVED_RATIO
        unresolved_counts = sum_last_axis(cast(is_unresolved, singular_values.dtype))
        # Traced counts cannot be read, so a fixed number of steps deflate one direction each.
        traced_count = n_remaining - 1 if len(eigenvalue_blocks) < _N_TRACED_DEFLATIONS else 0
        n_unresolved = int(read_max(unresolved_counts, default=traced_count))
        n_resolved = n_remaining - n_unresolved
        eigenvalue_blocks.append(singular_values[..., :n_resolved] ** 2)
        eigenvector_blocks.append(basis[..., :n_resolved])
        if not n_unresolved:
            return (
                concat_batched(eigenvalue_blocks, axis=-1, core_ndim=1),
                concat_batched(eigenvector_blocks, axis=-1),
            )
        root = triangularize(rotation.mT @ root)[..., n_resolved:, n_resolved:]
        basis = basis[..., n_resolved:]
        n_remaining = n_unresolved


def compute_right_singular_vectors(matrix: Array) -> Array:
    """Compute all right singular vectors (..., n, n) of `matrix` (..., m, n), as columns.

    The result is detached.
    """
    _, _, vectors_as_rows = get_namespace(matrix).linalg.svd(_compute_qr_upper(detach(matrix)))
    return vectors_as_rows.mT
