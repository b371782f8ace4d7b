"""The support of a singular Gaussian, and the posterior of z in x = μ + F z + noise."""

import math

from ..._backend.arrays import (
    cast,
    concat_batched,
    eps,
    eye,
    get_namespace,
    sum_last_axis,
    take_rows,
    zeros,
)
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any
from ..._backend.linalg import diagonal, triangularize
from ..._backend.reductions import top_k_indices
from ..._kernels.products import matmul
from ..._kernels.rowwise import squared_norm
from ..projection import PatternSolver
from .latent_posterior import LatentPosterior

# In standard deviations. A point that was rounded to float32, or printed, stays on the support.
_SUPPORT_TOLERANCE = 2.0**-20


class SupportSolver(PatternSolver):
    """Distances and conditionals for a possibly singular Σ = F Fᵀ + D.

    The noiseless coordinates determine z exactly in some directions, and the noisy coordinates give
    a posterior in the others. The rank is computed from the rows of F divided by their coordinates'
    standard deviations, so it does not depend on units. A direction whose standardized singular
    value is at most `resolution` has no variance. The constructor and `restrict_to_support`
    synchronize with the device.

    Attributes
    ----------
    dim : array (...)
        The dimension of the support within the `observed` coordinates.
    logdet : array (...)
        The log of the product of the positive eigenvalues of their covariance.
    """

    def __init__(self, factor: Array, diag: Array, resolution: Array, observed: Array) -> None:
        """Factorize the covariance of the coordinates where `observed` (..., dim) is true.

        Derivation: singular-density, singular-conditional.
        """
        xp = get_namespace(factor)
        resolution = resolution[..., None]
        if not factor.shape[-1]:
            factor = zeros((*diag.shape, 1), diag)
        variance = squared_norm(factor) + diag
        is_noisy = diag > resolution**2 * variance
        noiseless_mask = observed & ~is_noisy
        noisy_mask = observed & is_noisy
        std = xp.sqrt(xp.where(variance > 0, variance, 1.0))
        self._factor = factor
        self._diag = diag
        self._resolution = resolution
        self._inverse_std = cast(noiseless_mask & (variance > 0), diag.dtype) / std
        self._is_constant = noiseless_mask & (variance == 0)
        self._missing = cast(~observed, diag.dtype)
        self._noisy_indicator = cast(noisy_mask, diag.dtype)

        left_vectors, singular_values, right_vectors = xp.linalg.svd(
            factor * self._inverse_std[..., None], full_matrices=False
        )
        rank_indicator = cast(singular_values > resolution, diag.dtype)
        self._basis = left_vectors * rank_indicator[..., None, :]
        # Discarded singular values become 1, which is neutral in divisions and logarithms.
        self._singular_values = singular_values * rank_indicator + (1 - rank_indicator)
        self._row_space_basis = right_vectors * rank_indicator[..., None]
        self._null_space_projector = (
            eye(factor.shape[-1], factor) - self._row_space_basis.mT @ self._row_space_basis
        )
        self.dim = sum_last_axis(rank_indicator) + sum_last_axis(self._noisy_indicator)
        # The same basis in the coordinates' own units. QR needs the largest rows first.
        noiseless_std = self._inverse_std * variance
        scaled_basis = take_rows(
            self._basis * noiseless_std[..., None],
            top_k_indices(noiseless_std, noiseless_std.shape[-1]),
        )
        padding = eye(rank_indicator.shape[-1], rank_indicator) * (1 - rank_indicator[..., None])
        pivots = diagonal(triangularize(concat_batched([scaled_basis.mT, padding], -1)))
        self.logdet = 2 * sum_last_axis(xp.log(pivots * self._singular_values))

        self._noisy_posterior = None
        if read_any(noisy_mask, default=True):
            undetermined_factor = (factor @ self._null_space_projector) * self._noisy_indicator[
                ..., None
            ]
            self._noisy_posterior = LatentPosterior(
                undetermined_factor, xp.where(noisy_mask, diag, 1.0)
            )
            self.logdet = self.logdet + self._noisy_posterior.logdet

    def _solve_noiseless(self, centered: Array) -> tuple[Array, Array]:
        """Return the component of z that the noiseless coordinates of `centered` determine.

        The second result is the residual of the noisy coordinates, or None if there are none.
        """
        gain = self._basis * self._inverse_std[..., None] / self._singular_values[..., None, :]
        z = matmul(matmul(centered, gain), self._row_space_basis)
        if self._noisy_posterior is None:
            return z, None
        return z, (centered - matmul(z, self._factor.mT)) * self._noisy_indicator[..., None, :]

    def squared_mahalanobis(self, centered: Array) -> Array:
        """Return the squared distance of each row x − μ of `centered`, assumed on the support."""
        z, residual = self._solve_noiseless(centered)
        if self._noisy_posterior is None:
            return squared_norm(z)
        zero_mean = get_namespace(residual).zeros_like(residual[..., :1, :])
        noisy_distance, _ = self._noisy_posterior.solve_least_squares(residual, zero_mean)
        return squared_norm(z) + noisy_distance

    def compute_latent_mean(self, centered: Array) -> Array:
        """Return E[z | x] for each row x − μ of `centered`, assumed on the support."""
        z, residual = self._solve_noiseless(centered)
        if self._noisy_posterior is None:
            return z
        return z + self._noisy_posterior.compute_latent_mean(residual)

    def compute_conditional_factor(self, factor: Array, diag: Array) -> Array:
        """Return the conditional factor of other coordinates with this `factor` and `diag`.

        A row that the observed coordinates determine exactly is zero.
        """
        factor = factor if factor.shape[-1] else zeros((*diag.shape, 1), diag)
        undetermined_factor = zero_canceled_rows(
            factor @ self._null_space_projector, squared_norm(factor), self._resolution
        )
        if self._noisy_posterior is None:
            return undetermined_factor
        return undetermined_factor @ self._noisy_posterior.root

    def impute_rows(self, centered: Array) -> tuple[Array, Array]:
        fitted = matmul(self.compute_latent_mean(centered), self._factor.mT)
        return self.squared_mahalanobis(centered), centered + fitted * self._missing[..., None, :]

    def conditional_variance(self) -> Array:
        factor = self.compute_conditional_factor(self._factor, self._diag)
        return (squared_norm(factor) + self._diag) * self._missing

    def restrict_to_support(
        self, squared_distance: Array, n_observed: Array, centered: Array, mean: Array
    ) -> tuple[Array, Array]:
        xp = get_namespace(centered)
        inverse_std = self._inverse_std[..., None, :]
        abs_mean = cast(xp.abs(mean), centered.dtype)
        rounding_error = 8 * eps(mean)
        standardized = centered * inverse_std
        residual = standardized - matmul(matmul(standardized, self._basis), self._basis.mT)
        tolerance = _SUPPORT_TOLERANCE + rounding_error
        max_squared_residual = (tolerance + 8 * self._resolution) ** 2 * (
            1 + squared_norm(standardized)
        )
        squared_centering_error = rounding_error**2 * squared_norm(abs_mean * inverse_std)
        is_off_support = squared_norm(residual) > max_squared_residual + squared_centering_error
        if read_any(self._is_constant, default=True):
            differs_from_constant = self._is_constant[..., None, :] & (
                xp.abs(centered) > tolerance * abs_mean
            )
            is_off_support = is_off_support | xp.any(differs_from_constant, axis=-1)
        return xp.where(is_off_support, math.inf, squared_distance), self.dim


def zero_canceled_rows(root: Array, reference_squared_norm: Array, resolution: Array) -> Array:
    """Set to zero each row of `root` that holds only the rounding error of a cancellation.

    Such a row has a squared norm of at most `resolution`² × `reference_squared_norm`, its squared
    norm without the cancellation.
    """
    is_canceled = squared_norm(root) <= resolution**2 * reference_squared_norm
    return get_namespace(root).where(is_canceled[..., None], 0.0, root)
