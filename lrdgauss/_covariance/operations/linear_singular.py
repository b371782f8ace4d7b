"""Affine maps and linear-Gaussian updates whose results may be singular.

In the model y = A x + e, `prior` is the covariance Σ of x, `matrix` is A, of shape (...,
n_measurements, dim), and `noise` is the covariance N of e.
"""

from ..._backend.arrays import DType, cast, concat_batched, get_namespace, sum_last_axis, zeros
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any
from ..._backend.linalg import assemble_block_lower
from ..autodiff.surrogate import get_primal
from ..base import Covariance, RowTransform
from ..operations.linear_gaussian import compute_posterior_root
from ..structures.low_rank_terms import LowRankTerms
from ..structures.semidefinite import (
    DenseSemidefiniteCovariance,
    SemidefiniteCovariance,
    compress_root,
    get_resolution,
)
from ..structures.support import zero_canceled_rows


def compute_affine_covariance(
    covariance: Covariance, matrix: Array, dtype: DType
) -> SemidefiniteCovariance:
    """Return A Σ Aᵀ for `covariance` Σ and `matrix` A of any rank.

    `dtype` is the dtype in which the user supplied A, and determines the rank tolerance.

    Derivation: affine.
    """
    resolution = _get_max_resolution(get_resolution(cast(matrix.mT, dtype)), covariance)
    root = _zero_null_space_rows(
        get_primal(covariance).multiply_root(matrix), covariance, matrix, resolution
    )
    return _build_result(root, zeros(root.shape[:-1], root), resolution, covariance)


def compute_predictive_covariance(
    prior: Covariance, matrix: Array, noise: Covariance
) -> SemidefiniteCovariance:
    """Return A Σ Aᵀ + N, the covariance of y.

    Derivation: linear-gaussian-posterior.
    """
    resolution = _get_max_resolution(get_resolution(matrix.mT), prior, noise)
    factor, diag = _get_factor_and_diag(noise)
    signal_root = _zero_null_space_rows(
        get_primal(prior).multiply_root(matrix), prior, matrix, resolution
    )
    return _build_result(concat_batched([signal_root, factor], -1), diag, resolution, prior, noise)


def compute_joint_covariance(
    prior: Covariance, matrix: Array, noise: Covariance
) -> SemidefiniteCovariance:
    """Return the covariance of the concatenation (x, y).

    Derivation: linear-gaussian-joint.
    """
    resolution = _get_max_resolution(get_resolution(matrix.mT), prior, noise)
    factor, diag = _get_factor_and_diag(noise)
    prior_root = _get_root(prior)
    factor = assemble_block_lower(
        prior_root, _zero_null_space_rows(matrix @ prior_root, prior, matrix, resolution), factor
    )
    diag = concat_batched([zeros((prior.dim,), diag), diag], -1, core_ndim=1)
    return _build_result(factor, diag, resolution, prior, noise)


def compute_posterior_covariance(
    prior: Covariance, matrix: Array, noise: Covariance
) -> tuple[RowTransform, Covariance]:
    """Return the map from y − E[y] to the shift of the mean, and the covariance of x given y.

    `prior` may be singular, but `noise` must be invertible.
    """
    regression, root = compute_posterior_root(_get_root(prior), matrix, get_primal(noise))
    resolution = _get_max_resolution(get_resolution(root), prior)
    return regression, _build_result(root, zeros(root.shape[:-1], root), resolution, prior, noise)


def _get_max_resolution(resolution: Array, *covariances: Covariance) -> Array:
    """Return the maximum of `resolution` and the resolutions of the semidefinite `covariances`."""
    for covariance in covariances:
        resolution = get_namespace(resolution).maximum(
            resolution, getattr(covariance, "resolution", resolution)
        )
    return resolution


def _zero_null_space_rows(
    root: Array, prior: Covariance, matrix: Array, resolution: Array
) -> Array:
    """Return `root`, a root of A Σ Aᵀ, with exact zeros for rows of A in the null space of Σ."""
    uncorrelated_variance = sum_last_axis(matrix**2 * prior.variance()[..., None, :])
    return zero_canceled_rows(root, uncorrelated_variance, resolution[..., None])


def _get_factor_and_diag(covariance: Covariance) -> tuple[Array, Array]:
    """Return F and the diagonal of D for which `covariance` is F Fᵀ + D."""
    primal = get_primal(covariance)
    if isinstance(primal, LowRankTerms):
        factor, diag, _ = primal.get_terms()
        return factor, diag
    lower = primal.cholesky()
    return lower, zeros(lower.shape[:-1], lower)


def _get_root(covariance: Covariance) -> Array:
    """Return R with R Rᵀ = `covariance`: its factor if D is zero, or else a triangular root.

    Synchronizes with the device.
    """
    factor, diag = _get_factor_and_diag(covariance)
    is_factor_a_root = factor.shape[-1] and not read_any(diag != 0, default=True)
    return factor if is_factor_a_root else get_primal(covariance).cholesky()


def _build_result(
    root: Array, diag: Array, resolution: Array, *sources: Covariance
) -> SemidefiniteCovariance:
    """Return `root` @ `root`.mT + diag(`diag`), with no derivative in the arrays of `sources`."""
    leaves = [leaf for source in sources for leaf in source._get_leaves()]
    return DenseSemidefiniteCovariance.from_nondifferentiable(
        compress_root(root), diag, resolution, *leaves
    )
