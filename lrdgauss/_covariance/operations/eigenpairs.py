"""Leading eigenpairs of a covariance."""

import math

from ..._backend import tuning
from ..._backend.arrays import cast, concat_batched, eps, get_namespace, one_hot, sum_last_axis
from ..._backend.autodiff import Array, attach_derivatives, forbid_derivative
from ..._backend.host_transfer import read_any
from ..._backend.linalg import compute_accurate_eigenpairs, eigh, thin_qr, triangularize
from ..._backend.parallel.grouping import flatten_groups
from ..._backend.reductions import top_k_indices
from ..._kernels.rowwise import squared_norm
from ..base import Covariance, CovarianceStructure, check_dense_size
from ..structures.low_rank_terms import LowRankTerms

_MAX_ITERATIONS = 100
_TIED_EIGENVALUES_MESSAGE = "principal axes have no derivative where their variances are equal"


def compute_covariance_eigenpairs(covariance: Covariance, n_eigenpairs: int) -> tuple[Array, Array]:
    """Return the `n_eigenpairs` largest eigenvalues of `covariance`, and eigenvectors as columns.

    Each eigenvector's entry of largest magnitude is positive. Synchronizes with the device.

    Derivation: eigen.
    """
    xp = get_namespace(covariance.like)
    detached = covariance.detach()
    use_dense = detached.dim <= max(
        tuning.MAX_DENSE_EIGEN_DIM, 2 * (n_eigenpairs + detached.rank) + 1
    )
    if use_dense:
        eigenvalues, eigenvectors = compute_accurate_eigenpairs(
            detached.to_array(), n_eigenpairs, detached.cholesky
        )
    else:
        eigenvalues, eigenvectors = _run_davidson(detached, n_eigenpairs)
    largest_entries = xp.take_along_axis(
        eigenvectors, xp.argmax(xp.abs(eigenvectors), axis=-2, keepdims=True), axis=-2
    )
    eigenvectors = eigenvectors * xp.sign(largest_entries)
    if covariance.is_differentiated:
        return _attach_eigenpair_derivatives(covariance, eigenvalues, eigenvectors.mT, use_dense)
    return eigenvalues, eigenvectors


def _select_fixed_coordinates(
    covariance: CovarianceStructure, n_eigenpairs: int
) -> tuple[Array, Array]:
    """Return unit vectors to keep in every search space, and a 0/1 row of the other coordinates.

    The fixed coordinates are those with the largest diagonal part D. By interlacing, every Ritz
    value λ then exceeds the remaining entries of D. The coordinates with the largest remaining
    variances are fixed too, so that their rounding errors do not dominate the others.
    """
    diag = covariance.get_diagonal_part()
    dim = covariance.dim
    rank = covariance.rank
    xp = get_namespace(diag)
    largest_diag_vectors = one_hot(top_k_indices(diag, n_eigenpairs + rank), dim, diag)
    other_variances = covariance.variance() * (1 - xp.sum(largest_diag_vectors, axis=-2))
    unit_vectors = concat_batched(
        [largest_diag_vectors, one_hot(top_k_indices(other_variances, rank), dim, diag)], -2
    )
    return unit_vectors, 1 - xp.sum(unit_vectors, axis=-2, keepdims=True)


def _read_has_spectral_gap(covariance: CovarianceStructure, n_eigenpairs: int) -> bool:
    """Return whether the `n_eigenpairs` leading eigenvalues of FᵀF are well separated.

    They must be of similar magnitude, and so far above the next that D cannot change their order.
    """
    if not isinstance(covariance, LowRankTerms) or n_eigenpairs > covariance.rank:
        return False
    factor, diag, _ = covariance.get_terms()
    factor_eigenvalues = eigh(factor.mT @ factor)[0][..., None]
    min_leading = factor_eigenvalues[..., -n_eigenpairs, :]
    spectral_gap = (
        min_leading - factor_eigenvalues[..., -n_eigenpairs - 1, :]
        if n_eigenpairs < covariance.rank
        else min_leading
    )
    return not read_any(
        (spectral_gap <= 2 * diag) | (100 * min_leading < factor_eigenvalues[..., -1, :]),
        default=True,
    )


def _compute_diagonal_resolvent(
    covariance: CovarianceStructure, eigenvalues: Array, free_indicator: Array
) -> Array:
    """Return the diagonal of (λ − D)⁻¹ as a row for each λ in `eigenvalues`.

    An entry is zero where `free_indicator` is, or where λ does not exceed D by the tolerance.
    """
    differences = eigenvalues[..., None] - covariance.get_diagonal_part()[..., None, :]
    is_separated = differences > _get_eigenvalue_tolerance(covariance, eigenvalues)[..., None]
    return free_indicator / get_namespace(differences).where(is_separated, differences, math.inf)


def _get_eigenvalue_tolerance(covariance: CovarianceStructure, eigenvalues: Array) -> Array:
    """Return the absolute rounding tolerance of each of `eigenvalues`."""
    return 8 * math.sqrt(covariance.dim) * eps(eigenvalues) * eigenvalues


def _orthonormalize_rows(unit_vectors: Array, rows: Array) -> Array:
    """Return orthonormal rows that span `unit_vectors` and `rows`, in that order."""
    return thin_qr(concat_batched([unit_vectors, rows], -2).mT)[0].mT


def _compute_ritz_pairs(
    covariance: CovarianceStructure, basis: Array, n_eigenpairs: int
) -> tuple[Array, Array]:
    """Return the leading `n_eigenpairs` of `covariance` restricted to the rows of `basis`.

    The rows are orthonormal, and the eigenvectors are columns of coefficients on them.
    """
    projected = covariance.multiply(basis) @ basis.mT
    return compute_accurate_eigenpairs(
        projected, n_eigenpairs, lambda: triangularize(covariance.multiply_root(basis))
    )


def _run_davidson(covariance: CovarianceStructure, n_eigenpairs: int) -> tuple[Array, Array]:
    """Return the leading eigenvalues, and eigenvectors as columns, by block Davidson iteration.

    The preconditioner is the diagonal part D, which gives nearly the exact correction. Each
    iteration synchronizes with the device.
    """
    max_basis_size = 3 * (n_eigenpairs + covariance.rank)
    check_dense_size((*covariance.batch_shape, covariance.dim, max_basis_size))
    search_rows = covariance.get_spanning_rows()
    no_rows = search_rows[..., :0, :]
    if _read_has_spectral_gap(covariance, n_eigenpairs):
        unit_vectors, free_indicator = no_rows, 1
    else:
        unit_vectors, free_indicator = _select_fixed_coordinates(covariance, n_eigenpairs)
    diag = covariance.get_diagonal_part()[..., None, :] * free_indicator
    previous_eigenvectors = no_rows
    for _ in range(_MAX_ITERATIONS):
        basis = _orthonormalize_rows(unit_vectors, search_rows * free_indicator)
        eigenvalues, coefficients = _compute_ritz_pairs(covariance, basis, n_eigenpairs)
        eigenvectors = coefficients.mT @ basis
        # The basis spans all of Σv except the term Dv. The residual therefore has no rounding error
        # from larger eigenvalues, and each eigenpair can have its own tolerance.
        residual = eigenvectors * diag
        residual = residual - (residual @ basis.mT) @ basis
        tolerance = _get_eigenvalue_tolerance(covariance, eigenvalues)
        if not read_any(squared_norm(residual) > tolerance**2, default=True):
            break
        correction = residual * _compute_diagonal_resolvent(covariance, eigenvalues, free_indicator)
        search_rows = concat_batched(
            [covariance.get_spanning_rows(), eigenvectors, correction, previous_eigenvectors], -2
        )
        previous_eigenvectors = eigenvectors
    return eigenvalues, eigenvectors.mT


def _attach_eigenpair_derivatives(
    covariance: Covariance, eigenvalues: Array, eigenvectors: Array, use_dense: bool
) -> tuple[Array, Array]:
    """Attach first and second derivatives to constant eigenpairs of `covariance`.

    `eigenvectors` are passed as rows and returned as columns. With `use_dense` the linear systems
    are solved in the full space, and otherwise in a small subspace.

    Each Newton step from the solution gains one order of derivative. Differentiating the solver
    instead would fail at any repeated eigenvalue, even one that was not requested.
    """
    xp = get_namespace(eigenvalues)
    detached = covariance.detach()
    n_eigenpairs = eigenvalues.shape[-1]
    if use_dense:
        basis = detached.make_identity()
        resolvent = xp.zeros_like(eigenvectors)
    else:
        # For a residual r, (λ − Σ)⁺r differs from (λ − D)⁻¹r by a vector in the span of this basis.
        max_basis_size = (n_eigenpairs + 2) * (detached.rank + 2)
        check_dense_size((*detached.batch_shape, detached.dim, max_basis_size))
        unit_vectors, free_indicator = _select_fixed_coordinates(detached, n_eigenpairs + 1)
        resolvent = _compute_diagonal_resolvent(detached, eigenvalues, free_indicator)
        resolvent_rows = resolvent[..., None, :] * detached.get_spanning_rows()[..., None, :, :]
        search_rows = concat_batched(
            [eigenvectors * free_indicator, flatten_groups(resolvent_rows)], -2
        )
        basis = _orthonormalize_rows(unit_vectors, search_rows)
    ritz_values, coefficients = _compute_ritz_pairs(detached, basis, basis.shape[-2])
    ritz_vectors = coefficients.mT @ basis
    differences = eigenvalues[..., None] - ritz_values[..., None, :]
    is_equal = xp.abs(differences) <= 1000 * eps(eigenvalues) * eigenvalues[..., None]
    differences = xp.where(is_equal, math.inf, differences)
    is_repeated = sum_last_axis(cast(is_equal, eigenvalues.dtype)) > 1

    vectors = eigenvectors
    for _ in range(2):
        products = covariance.multiply(vectors)
        residual = products - sum_last_axis(products * vectors)[..., None] * vectors
        diagonal_step = residual * resolvent
        residual = (
            residual - eigenvalues[..., None] * diagonal_step + detached.multiply(diagonal_step)
        )
        subspace_step = ((residual @ ritz_vectors.mT) / differences) @ ritz_vectors
        vectors = vectors + diagonal_step + subspace_step
        vectors = attach_derivatives(
            eigenvectors, vectors / xp.sqrt(squared_norm(vectors))[..., None]
        )
    rayleigh_quotients = sum_last_axis(covariance.multiply(vectors) * vectors)
    eigenvalues = attach_derivatives(eigenvalues, rayleigh_quotients)
    return (
        forbid_derivative(eigenvalues, is_repeated, _TIED_EIGENVALUES_MESSAGE),
        forbid_derivative(vectors, is_repeated[..., None], _TIED_EIGENVALUES_MESSAGE).mT,
    )
