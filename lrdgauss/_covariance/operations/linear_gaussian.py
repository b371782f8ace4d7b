"""Covariances in the linear-Gaussian model y = A x + e, for every pair of structures.

Throughout, `prior` is the covariance Σ of x, `matrix` is A, of shape (..., n_measurements, dim),
and `noise` is the covariance N of e. The innovation is y − E[y].
"""

from typing import Any

from ..._backend.arrays import concat_batched, eps, eye, get_device, get_namespace, zeros
from ..._backend.autodiff import Array
from ..._backend.linalg import assemble_block_lower, cholesky, invert_lower
from ..._kernels.products import folded_matmul, matmul
from ..._kernels.rowwise import squared_norm
from ..accuracy import is_direct_formula_accurate
from ..base import SINGULAR_MESSAGE, CovarianceStructure, RowTransform, SPDMatrix
from ..structures.dense import DenseCovariance
from ..structures.latent_posterior import LatentPosterior
from ..structures.spiked import SpikedCovariance


def compute_affine_covariance(covariance: SPDMatrix, matrix: Array) -> DenseCovariance:
    """Return A Σ Aᵀ for `covariance` Σ and `matrix` A.

    Raises ValueError if the rows of A are linearly dependent. Synchronizes with the device.

    Derivation: affine.
    """
    root = covariance.multiply_root(matrix)
    transformed = DenseCovariance.from_root(root)
    transformed.check_nonsingular(
        (8 * eps(root)) ** 2 * root.shape[-1],
        "A must have linearly independent rows: the covariance of A x is singular, "
        "which needs allow_singular=True",
    )
    return transformed


def compute_predictive_covariance(prior: SPDMatrix, matrix: Array, noise: SPDMatrix) -> Any:
    """Return A Σ Aᵀ + N, the covariance of y.

    It is low rank if N is, and the combined rank is below the number of measurements.

    Derivation: linear-gaussian-posterior.
    """
    return noise.add_gram(prior.multiply_root(matrix))


def compute_posterior_covariance(
    prior: CovarianceStructure, matrix: Array, noise: SPDMatrix
) -> tuple[RowTransform, CovarianceStructure]:
    """Return the map from innovations to the shift of the mean, and the covariance of x given y.

    Derivation: spiked-update.
    """
    if not _is_result_compact(prior, matrix):
        return compute_dense_posterior(prior, matrix, noise)
    spiked = _span_measurement(prior, matrix)
    spanning_rows = spiked.get_spanning_rows()
    subspace_regression, subspace_posterior = compute_dense_posterior(
        spiked.subspace_covariance, matrix @ spanning_rows.mT, noise
    )
    gain = subspace_regression(eye(noise.dim, spanning_rows)) @ spanning_rows
    posterior = SpikedCovariance(spiked.basis, spiked.scale, subspace_posterior)
    return lambda rows: folded_matmul(rows, gain), posterior


def compute_dense_posterior(
    prior: SPDMatrix, matrix: Array, noise: SPDMatrix
) -> tuple[RowTransform, DenseCovariance]:
    """Return the map from innovations to the shift of the mean, and the dense posterior."""
    dense_prior = DenseCovariance.from_covariance(prior)
    n_measurements, dim = matrix.shape[-2:]
    if n_measurements <= dim:
        dense_noise = DenseCovariance.from_covariance(noise)
        update = _try_kalman_root_update(dense_prior.root, matrix, dense_noise)
        if update is not None:
            return update
    regression, root = compute_posterior_root(dense_prior.lower, matrix, noise)
    return regression, DenseCovariance.from_root_lazy(root)


def compute_posterior_root(
    prior_root: Array, matrix: Array, noise: SPDMatrix
) -> tuple[RowTransform, Array]:
    """Return the map from innovations to the shift of the mean, and a root of the posterior.

    With x = μ + L z for `prior_root` L, the whitened measurement is a factor model in z with unit
    noise. Synchronizes with the device.

    Derivation: linear-gaussian-root.
    """
    loadings = noise.whiten((matrix @ prior_root).mT).mT
    unit_noise = get_namespace(loadings).ones(
        (loadings.shape[-2],), dtype=loadings.dtype, device=get_device(loadings)
    )
    posterior = LatentPosterior(loadings, unit_noise)

    def apply_regression(innovations: Array) -> Array:
        """Map rows of `innovations` to the shift of the mean."""
        return folded_matmul(
            posterior.compute_latent_mean(noise.whiten(innovations)), prior_root.mT
        )

    return apply_regression, prior_root @ posterior.root


def _try_kalman_root_update(
    prior_root: Array, matrix: Array, noise: DenseCovariance
) -> tuple[RowTransform, DenseCovariance] | None:
    """Update the square `prior_root` by factorizing only the covariance of y.

    Returns the map from innovations to the shift of the mean, and the posterior covariance, or
    None if the measurement is too precise for this formula. Synchronizes with the device.

    Derivation: linear-gaussian-correction.
    """
    signal_root = matmul(matrix, prior_root)
    predictive, condition_bound = noise.add_gram_as_array(signal_root)
    # The bound on the condition number also bounds the signal-to-noise ratio.
    if not is_direct_formula_accurate(condition_bound, prior_root):
        return None
    predictive_lower = cholesky(predictive, SINGULAR_MESSAGE)
    inverse_lower = invert_lower(predictive_lower)
    whitened_gain = matmul(prior_root, matmul(inverse_lower, signal_root).mT)
    root_correction = matmul(
        whitened_gain, matmul(invert_lower(predictive_lower + noise.lower), signal_root)
    )

    def apply_regression(innovations: Array) -> Array:
        """Multiply rows of `innovations` by the Kalman gain."""
        return matmul(matmul(innovations, inverse_lower.mT), whitened_gain.mT)

    return apply_regression, DenseCovariance.from_root_lazy(prior_root - root_correction)


def compute_joint_covariance(prior: CovarianceStructure, matrix: Array, noise: SPDMatrix) -> Any:
    """Return the covariance of the concatenation (x, y)."""
    if not _is_result_compact(prior, matrix):
        prior_lower = prior.cholesky()
        return noise.prepend_coordinates(prior_lower, matrix @ prior_lower)
    # The coordinates of y are added to the subspace, scaled by their standard deviations.
    spiked = _span_measurement(prior, matrix)
    subspace_root = spiked.subspace_covariance.lower
    rank = spiked.rank
    lower = assemble_block_lower(
        subspace_root, matrix @ spiked.get_spanning_rows().mT @ subspace_root, noise.cholesky()
    )
    measurement_std = get_namespace(matrix).sqrt(squared_norm(lower[..., rank:, :]))
    lower = concat_batched(
        [lower[..., :rank, :], lower[..., rank:, :] / measurement_std[..., None]], -2
    )
    basis = assemble_block_lower(
        spiked.basis, zeros((noise.dim, rank), matrix), eye(noise.dim, matrix)
    )
    return SpikedCovariance(
        basis,
        concat_batched([spiked.scale, measurement_std], -1, core_ndim=1),
        DenseCovariance(lower),
    )


def _span_measurement(prior: CovarianceStructure, matrix: Array) -> SpikedCovariance:
    """Return the compact `prior` in spiked form, over a subspace that determines `matrix` @ x."""
    spiked = SpikedCovariance.from_covariance(prior)
    extended = spiked.extend_subspace(matrix)
    # Only a well-conditioned low-rank prior has a smaller subspace, and can be rotated at no loss.
    return extended.align_basis(matrix) if spiked.rank < prior.subspace_rank else extended


def _is_result_compact(prior: CovarianceStructure, matrix: Array) -> bool:
    """Return whether `prior` is compact, and its subspace with the rows of A is below dim / 2."""
    return prior.is_compact and 2 * (matrix.shape[-2] + prior.subspace_rank) < prior.dim
