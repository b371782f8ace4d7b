"""Factor analyzer components, with covariance F Fᵀ + D for a factor F and diagonal noise D."""

from typing import NamedTuple

from ..._backend.arrays import (
    broadcast_batch,
    cast,
    clip_min,
    concat_batched,
    eps,
    get_namespace,
    sum_last_axis,
)
from ..._backend.autodiff import Array
from ..._backend.linalg import compute_leading_eigenpairs, diagonal, eigh
from ..._backend.random import RandomGenerator
from ..._covariance.base import Covariance
from ..._covariance.projection import Projection, Projector
from ..._covariance.structures.low_rank import LowRankCovariance, LowRankPatternSolver
from ..._kernels.accumulate import is_sparse_sum_faster, sum_weighted_products
from ..._kernels.products import folded_matmul, matmul
from ..._kernels.rowwise import squared_norm
from ..data.column_statistics import ColumnStatistics
from ..data.dataset import ArrayTuple, Dataset
from ..data.pca import compute_principal_axes
from .family import ComponentFamily, ScatterStatistics, SufficientStatistics, pool_components

NOISE_TYPES = ("diagonal", "isotropic", "shared")

# The minimum variance of a factor, relative to the noise. A factor that explains nothing thus keeps
# its direction, and can grow in later iterations.
_MIN_SNR = 1e-6
# The maximum ratio by which over-relaxation or extrapolation may reduce a noise variance. In a
# mixture, a jump to zero makes a component lose its samples, and is nearly always reversed.
_MAX_NOISE_REDUCTION = 4


class FactorScatterStatistics(NamedTuple):
    """The scatter statistics of S, where the gain W (rank, dim) maps x − μ to factor scores."""

    variance: Array
    """diag S, (K, dim)."""
    cross_scatter: Array
    """W S, (K, rank, dim)."""
    latent_scatter: Array
    """W S Wᵀ, (K, rank, rank)."""


class FactorAnalysisFamily(ComponentFamily[LowRankCovariance]):
    """Factor analyzers, updated from `FactorScatterStatistics`. `noise` is one of `NOISE_TYPES`.

    The likelihood depends on S only through diag S and a term for what the factors explain. In that
    term S may be replaced by its Nyström approximation B Bᵀ = S Wᵀ(W S Wᵀ)⁻¹W S, which is no larger
    and is exact for the current factor. The result bounds the likelihood more tightly than the
    usual EM bound, and has a closed-form maximum in F.
    """

    supports_over_relaxation = True
    n_initial_m_steps = 2

    def __init__(self, rank: int, noise: str = "diagonal", df: float | str | None = None) -> None:
        super().__init__(rank, df)
        self.is_tied = noise == "shared"
        self.is_isotropic = noise == "isotropic"
        self.supports_over_relaxation = self.supports_over_relaxation and noise == "diagonal"

    def initialize_covariance(
        self, variance: Array, n_components: int, generator: RandomGenerator
    ) -> LowRankCovariance:
        diag = broadcast_batch(variance, (n_components,), 1)
        empty_factor = diag[..., None][..., :0]
        return self.resize_factor(LowRankCovariance(empty_factor, diag), generator)

    def initialize_from_pca(
        self,
        initial: LowRankCovariance,
        dataset: Dataset,
        column_statistics: ColumnStatistics,
        generator: RandomGenerator,
    ) -> LowRankCovariance:
        """Fit probabilistic PCA to the standardized `dataset`. This may synchronize the device."""
        if not self.rank:
            return initial
        variance = column_statistics.variance
        xp = get_namespace(variance)
        eigenvalues, axes = compute_principal_axes(
            dataset,
            column_statistics.mean,
            column_statistics.column_scale,
            self.rank,
            generator,
            max_iter=2,
        )
        eigenvalues = eigenvalues / column_statistics.total_weight
        residual_variance = xp.sum(cast(variance > 0, eigenvalues.dtype)) - xp.sum(eigenvalues)
        noise_variance = clip_min(residual_variance / max(1, dataset.dim - self.rank), 1e-3)
        factor = axes.mT * xp.sqrt(clip_min(eigenvalues - noise_variance, _MIN_SNR))
        noise_fraction = xp.maximum(1 - squared_norm(factor), noise_variance / 2)
        return LowRankCovariance(
            factor * xp.sqrt(variance)[:, None], (noise_fraction * variance)[None, :]
        )

    def scale_covariance(
        self, covariance: LowRankCovariance, column_scale: Array
    ) -> LowRankCovariance:
        return LowRankCovariance(
            covariance.factor * column_scale[..., None], covariance.diag * column_scale**2
        )

    def convert_covariance(self, covariance: Covariance) -> LowRankCovariance:
        expected = f"the initial mixture must have LRDMvNormal components of rank {self.rank}"
        if not isinstance(covariance, LowRankCovariance):
            raise ValueError(f"{expected}, got components with another covariance structure")
        if covariance.rank != self.rank:
            raise ValueError(f"{expected}, got rank {covariance.rank}")
        return covariance

    def accumulate_statistics(
        self, x: Array, projection: Projection, responsibilities: Array, mean: Array
    ) -> SufficientStatistics:
        """Sum the statistics of `x`, reusing the scores and centered samples in `projection`.

        Derivation: nystrom-minorant.
        """
        if projection.centered is None:
            return _compute_statistics(projection.latent, responsibilities, x, origin=mean)
        return _compute_statistics(projection.latent, responsibilities, *projection.centered)

    def recenter_statistics(
        self,
        covariance: LowRankCovariance,
        statistics: SufficientStatistics,
        mean: Array,
        center: Array,
    ) -> SufficientStatistics:
        """Move `statistics` from `center` to `mean`. The scores in them are already about `mean`.

        Derivation: shared-origin.
        """
        if center is None:
            return statistics
        weight, moment_about_center, (variance, cross_scatter, latent_scatter) = statistics
        offset = mean - center
        first_moment = moment_about_center - weight[:, None] * offset
        score_sum = covariance.latent_posterior.gain @ first_moment[..., None]
        scatter = FactorScatterStatistics(
            variance - offset * (moment_about_center + first_moment),
            cross_scatter - score_sum * offset[:, None, :],
            latent_scatter,
        )
        return SufficientStatistics(weight, first_moment, scatter)

    def get_elements_per_row(self, projector: Projector, mean: Array) -> int:
        n_components, dim = mean.shape
        if projector.center is not None or is_sparse_sum_faster(mean, n_components, dim):
            # The samples are centered once, or for one component at a time.
            return int(max(dim, projector.get_row_workspace_size(mean)))
        return int(n_components * dim)

    def compute_row_scatter(
        self, covariance: LowRankCovariance, rows: Array, weights: Array
    ) -> ScatterStatistics:
        scores = folded_matmul(covariance.latent_posterior.gain, rows.mT).mT
        return _compute_statistics(scores, weights, rows).scatter

    def compute_missing_scatter(
        self, covariance: LowRankCovariance, pattern_solver: LowRankPatternSolver, weights: Array
    ) -> ScatterStatistics:
        """Compute the missing values' scatter statistics from their covariance with the latent z.

        Derivation: missing-factor-covariance.
        """
        variance, covariance_with_z = pattern_solver.sum_conditional_moments(weights)
        posterior = covariance.latent_posterior
        gain = posterior.gain
        # The matrix in parentheses is TᵀM, in the notation of `LatentPosterior`.
        cross_scatter = (gain @ covariance.factor + posterior.root.mT) @ covariance_with_z
        return FactorScatterStatistics(variance, cross_scatter, cross_scatter @ gain.mT)

    def compute_diagonal_scatter(
        self, covariance: LowRankCovariance, diag: Array
    ) -> ScatterStatistics:
        gain = covariance.latent_posterior.gain
        cross_scatter = gain * diag[..., None, :]
        return FactorScatterStatistics(diag, cross_scatter, cross_scatter @ gain.mT)

    def compute_covariance_scatter(
        self, covariance: LowRankCovariance, other: LowRankCovariance
    ) -> ScatterStatistics:
        gain = covariance.latent_posterior.gain
        cross_scatter = folded_matmul(folded_matmul(gain, other.factor), other.factor.mT)
        cross_scatter = cross_scatter + gain * other.diag[..., None, :]
        return FactorScatterStatistics(other.variance(), cross_scatter, cross_scatter @ gain.mT)

    def update_covariance(
        self,
        covariance: LowRankCovariance,
        scatter: ScatterStatistics,
        component_weights: Array,
        variance_floor: Array,
        relaxation: float,
    ) -> LowRankCovariance:
        """Maximize the Nyström bound over F for the current D, and then update D.

        Derivation: factor-gradients, factor-given-diagonal, factor-diagonal-update.
        """
        variance, cross_scatter, latent_scatter = scatter
        current_diag = covariance.latent_posterior.noise_variance
        xp = get_namespace(variance)
        if not covariance.rank:
            diag = self._constrain_noise(variance, component_weights)
            return self.apply_floor(LowRankCovariance(covariance.factor, diag), variance_floor)

        # Given D, the best F holds the leading eigenvectors of D^(-1/2) B Bᵀ D^(-1/2).
        nystrom_root = _compute_inverse_root(latent_scatter) @ cross_scatter  # Bᵀ
        eigenvalues, eigenvectors = compute_leading_eigenpairs(
            (nystrom_root / current_diag[..., None, :]) @ nystrom_root.mT, self.rank
        )
        rounding_error = eps(eigenvalues) * clip_min(eigenvalues[..., :1], 1.0)
        eigenvalues = xp.maximum(eigenvalues, rounding_error)
        snr = clip_min(eigenvalues - 1, _MIN_SNR)
        factor = ((eigenvectors * xp.sqrt(snr / eigenvalues)[..., None, :]).mT @ nystrom_root).mT

        diag = self._constrain_noise(variance - squared_norm(factor), component_weights)
        if relaxation and self.supports_over_relaxation:
            leverage = ((1 / (1 + snr))[..., None, :] @ factor.mT**2)[..., 0, :] / current_diag
            relaxed_diag = _over_relax_noise(current_diag, diag, variance, leverage, relaxation)
            if variance.shape[0] == 1:
                diag = relaxed_diag
            else:
                diag = xp.maximum(relaxed_diag, diag / _MAX_NOISE_REDUCTION)
        return self.apply_floor(LowRankCovariance(factor, diag), variance_floor)

    def _constrain_noise(self, diag: Array, component_weights: Array) -> Array:
        """Convert the unconstrained noise `diag` (K, dim) to the maximum-likelihood one allowed.

        Derivation: isotropic-noise, shared-noise.
        """
        if self.is_isotropic:
            mean_variance = sum_last_axis(diag)[:, None] / diag.shape[-1]
            return get_namespace(diag).ones_like(diag) * mean_variance
        return pool_components(diag, component_weights) if self.is_tied else diag

    def apply_constraints(
        self, covariance: LowRankCovariance, component_weights: Array
    ) -> LowRankCovariance:
        return LowRankCovariance(
            covariance.factor, self._constrain_noise(covariance.diag, component_weights)
        )

    def get_effective_floor(self, variance_floor: Array, ridge: Array) -> Array:
        """Raise `variance_floor` to `ridge`, which is noise that no factor may explain."""
        xp = get_namespace(variance_floor)
        if ridge is not None:
            variance_floor = xp.maximum(variance_floor, ridge)
        if self.is_isotropic:
            return xp.mean(variance_floor, axis=-1, keepdims=True)
        return variance_floor

    def resize_factor(
        self, covariance: LowRankCovariance, generator: RandomGenerator
    ) -> LowRankCovariance:
        """Convert `covariance` to this family's rank.

        The variance of surplus factors moves to the noise. New factors are small and random.
        """
        factor, diag = covariance.factor, covariance.diag
        rank = self.rank
        if rank <= covariance.rank:
            return LowRankCovariance(factor[..., :rank], diag + squared_norm(factor[..., rank:]))
        directions = generator.normal((covariance.dim, rank - covariance.rank))
        std = get_namespace(diag).sqrt(_MIN_SNR / covariance.dim * diag)
        return LowRankCovariance(concat_batched([factor, directions * std[..., None]], -1), diag)

    def to_coordinates(
        self, covariance: LowRankCovariance, reference: LowRankCovariance, std: Array
    ) -> ArrayTuple:
        xp = get_namespace(std)
        factor = covariance.factor / std[..., None]
        if covariance is not reference and covariance.rank:
            # F is defined only up to rotation, so align it with `reference` (Procrustes).
            U, _, Vh = xp.linalg.svd(factor.mT @ (reference.factor / std[..., None]))
            factor = factor @ (U @ Vh)
        return factor, xp.sqrt(covariance.diag) / std

    def from_coordinates(
        self, coordinates: ArrayTuple, previous: LowRankCovariance, std: Array
    ) -> LowRankCovariance:
        factor, noise_std = coordinates
        diag = get_namespace(noise_std).maximum(
            (clip_min(noise_std, 0.0) * std) ** 2, previous.diag / _MAX_NOISE_REDUCTION
        )
        return LowRankCovariance(factor * std[..., None], diag)

    def apply_floor(
        self, covariance: LowRankCovariance, variance_floor: Array
    ) -> LowRankCovariance:
        diag = get_namespace(variance_floor).maximum(covariance.diag, variance_floor)
        return LowRankCovariance(covariance.factor, diag)

    def is_at_floor(self, covariance: LowRankCovariance, variance_floor: Array) -> Array:
        return covariance.diag <= 1.001 * self.get_effective_floor(variance_floor, ridge=None)


def _compute_statistics(
    scores: Array, weights: Array, x: Array, squares: Array = None, origin: Array = None
) -> SufficientStatistics:
    """Sum the statistics of x − `origin`, with `scores` (K, n, rank) and `weights` (K, n).

    `x` is (n, dim) or (K or 1, n, dim), and `origin` is (K, dim), or None for zero. `squares` may
    hold the precomputed (x − origin)².
    """
    weights = weights[:, None, :]
    weighted_scores = scores.mT * weights
    # One product gives both the first moment (row 0) and the cross scatter (the other rows).
    products, variance = sum_weighted_products(
        concat_batched([weights, weighted_scores], -2), x, squares, origin
    )
    scatter = FactorScatterStatistics(variance, products[:, 1:, :], matmul(weighted_scores, scores))
    return SufficientStatistics(sum_last_axis(weights[:, 0, :]), products[:, 0, :], scatter)


def _compute_inverse_root(gram: Array) -> Array:
    """Compute R with RᵀR = `gram`⁻¹, raising the eigenvalues to at least their rounding error."""
    xp = get_namespace(gram)
    norms = xp.sqrt(xp.where(diagonal(gram) > 0, diagonal(gram), 1.0))[..., None]
    eigenvalues, eigenvectors = eigh(gram / norms / norms.mT)
    eigenvalues = clip_min(eigenvalues, 16 * eps(gram) * gram.shape[-1])
    return (eigenvectors / norms / xp.sqrt(eigenvalues)[..., None, :]).mT


def _over_relax_noise(
    current_diag: Array, em_diag: Array, variance: Array, leverage: Array, relaxation: float
) -> Array:
    """Lengthen EM's step from `current_diag` to `em_diag`, toward the coordinate-wise optimum.

    EM's step is shorter by the factor (1 − `leverage`)², so it converges slowly near a Heywood
    case. `relaxation` 0 keeps EM's step, and 1 removes that factor. The result is at most
    `variance`, the diagonal of S. All arrays are (K, dim).

    Derivation: factor-coordinate-optimum.
    """
    xp = get_namespace(current_diag)
    em_step = em_diag - current_diag
    multiplier = clip_min(1 - leverage, eps(current_diag)) ** (-2 * relaxation)
    exceeds_rounding = xp.abs(em_step) > 64 * eps(current_diag) * variance
    relaxed_diag = xp.where(exceeds_rounding, current_diag + em_step * multiplier, em_diag)
    # On the way to zero, stop once at a level where a step back up would still exceed rounding.
    interim_floor = 1e-6 * variance
    is_above_floor = (current_diag > 10 * interim_floor) & (em_diag > interim_floor)
    relaxed_diag = xp.where(is_above_floor, xp.maximum(relaxed_diag, interim_floor), relaxed_diag)
    return xp.minimum(relaxed_diag, variance)
