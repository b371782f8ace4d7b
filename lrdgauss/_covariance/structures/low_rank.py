"""A low-rank plus diagonal covariance."""

import math
from typing import Any, ClassVar

import numpy as np

from ..._backend import tuning
from ..._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    concat_batched,
    copy,
    differentiable_abs,
    get_namespace,
    is_on_gpu,
    one_hot,
    sum_last_axis,
    take,
    zeros,
)
from ..._backend.autodiff import Array, detach, forbid_derivative, is_differentiated, is_immutable
from ..._backend.host_transfer import read_any, read_max
from ..._backend.linalg import add_to_diagonal, assemble_block_lower, cholesky, thin_qr
from ..._backend.parallel.grouping import flatten_groups, take_index_batch
from ..._backend.pytree import cached_array_property
from ..._backend.random import RandomGenerator
from ..._backend.reductions import top_k_indices
from ..._kernels.patterns import sum_over_patterns
from ..._kernels.products import folded_matmul, matmul, transform_rows
from ..._kernels.rowwise import scale_and_add, square_entries, squared_norm
from ..accuracy import is_accurate, is_direct_formula_accurate
from ..base import (
    SINGULAR_MESSAGE,
    ConditioningResult,
    CovarianceStructure,
    recompute_high_leverage,
)
from ..missing import apply_across_patterns
from ..projection import PatternSolver, Projector
from .dense import DenseCovariance
from .latent_posterior import LatentPosterior
from .low_rank_terms import LowRankTerms
from .spiked import SpikedCovariance
from .woodbury import OffsetTerms, WoodburyProjector

_ZERO_DIAG_MESSAGE = (
    "a draw has no derivative in a zero entry of diag; keep the entry positive or constant"
)


class LowRankCovariance(LowRankTerms, CovarianceStructure):
    """Σ = F Fᵀ + D, in O(dim × rank) memory.

    F is `factor`, of shape (*batch, dim, rank), and `diag`, (*batch, dim), is the diagonal of D.
    """

    _fields: ClassVar = {"factor": 2, "diag": 1}
    factor: Array
    diag: Array

    def __init__(self, factor: Array, diag: Array) -> None:
        if factor.shape[:-2] != diag.shape[:-1]:
            batch_shape = broadcast_shapes(factor.shape[:-2], diag.shape[:-1])
            factor = broadcast_batch(factor, batch_shape, 2)
            diag = broadcast_batch(diag, batch_shape, 1)
        self._set_fields(factor, diag)

    def with_terms(self, factor: Array, diag: Array, negative_factor: Array) -> LowRankCovariance:
        """Return F Fᵀ + D. `negative_factor` has no columns."""
        return LowRankCovariance(factor, diag)

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        factor, diag = leaves
        return factor, differentiable_abs(diag)

    @property
    def has_stable_gradient(self) -> bool:
        # A first derivative in D can amplify errors by the condition number, and a second
        # derivative by its square.
        return self.latent_posterior.condition_number <= tuning.MAX_AUTODIFF_CONDITION

    def get_terms(self) -> tuple[Array, Array, Array]:
        return self.factor, self.diag, self.factor[..., :0]

    @cached_array_property
    def latent_posterior(self) -> LatentPosterior:
        """The factorization of Σ. Computing it synchronizes with the device."""
        return LatentPosterior(self.factor, self.diag)

    @property
    def condition_number(self) -> float:
        """About that of the correlation matrix, maximized over the batch. See `LatentPosterior`."""
        return self.latent_posterior.condition_number

    @cached_array_property
    def _sampling_factors(self) -> tuple[Array, Array]:
        """Fᵀ and √D, shaped to multiply rows of standard normal samples.

        Synchronizes with the device if D is differentiated, to check for zeros.
        """
        xp = get_namespace(self.diag)
        diag = self.diag[..., None, :]
        if not is_differentiated(diag) or is_immutable(diag) or not read_any(diag == 0):
            return self.factor.mT, xp.sqrt(diag)
        noise_std = xp.where(diag == 0, diag, xp.sqrt(xp.where(diag == 0, 1.0, diag)))
        return self.factor.mT, forbid_derivative(noise_std, diag == 0, _ZERO_DIAG_MESSAGE)

    @cached_array_property
    def _float32_sampling_factors(self) -> tuple[Array, ...]:
        """Row-major float32 copies of `_sampling_factors`."""
        return tuple(copy(array, get_namespace(array).float32) for array in self._sampling_factors)

    @cached_array_property
    def logdet(self) -> Array:
        return self.latent_posterior.logdet

    def variance(self) -> Array:
        return squared_norm(self.factor) + self.diag

    @cached_array_property
    def precision_diagonal(self) -> Array:
        """The diagonal of Σ⁻¹, which is (1 − leverage) / D.

        Derivation: woodbury.
        """
        leverage = self.latent_posterior.compute_leverage()
        diagonal = (1 - leverage) * self.latent_posterior.noise_precision
        if self._is_direct_formula_accurate:
            return diagonal
        return recompute_high_leverage(diagonal, leverage, self.rank, self.whiten)

    @cached_array_property
    def _is_direct_formula_accurate(self) -> bool:
        """Whether the direct formulas, whose error grows as the condition number, are accurate."""
        return is_direct_formula_accurate(self.latent_posterior.condition_number, self.factor)

    def to_array(self) -> Array:
        return self._matmul_add_diagonal(self.factor, self.factor.mT, self.diag)

    def to_array_as(self, dtype: DType) -> Array:
        return self._map_leaves(lambda _, array: cast(array, dtype)).to_array()

    def precision(self) -> Array:
        """Return Σ⁻¹, by the Woodbury identity if that is accurate.

        Derivation: woodbury.
        """
        if not self._is_direct_formula_accurate:
            return super().precision()
        return self._matmul_add_diagonal(
            -self.latent_posterior.gain.mT,
            self.latent_posterior.gain,
            self.latent_posterior.noise_precision,
        )

    def _matmul_add_diagonal(self, left: Array, right: Array, diag: Array) -> Array:
        """Return the dense matrix `left` @ `right` + diag(`diag`), after checking its size."""
        self.check_square_size()
        return add_to_diagonal(matmul(left, right), diag)

    def cholesky(self) -> Array:
        """Return the Cholesky factor of Σ, by recursive conditioning if `dim` is large.

        Derivation: conditional-root.
        """
        if not self._is_direct_formula_accurate:
            return super().cholesky()
        max_direct_dim = tuning.MAX_DIRECT_CHOLESKY_DIM * max(1, self.rank / 16) + 1
        if self.dim <= max_direct_dim or is_on_gpu(self.factor):
            return cholesky(self.to_array(), SINGULAR_MESSAGE)
        # The blocks are the factor of the first half, the regression of the second half on it, and
        # the factor of the second half given the first.
        self.check_square_size()
        conditional = self.condition(*np.array_split(np.arange(self.dim), 2))
        assert conditional.given_marginal is not None
        top_left = conditional.given_marginal.cholesky()
        bottom_left = conditional.regression(top_left.mT).mT
        return assemble_block_lower(top_left, bottom_left, conditional.covariance.cholesky())

    def multiply(self, rows: Array) -> Array:
        return (rows @ self.factor) @ self.factor.mT + rows * self.diag[..., None, :]

    def solve(self, rows: Array) -> Array:
        """Return Σ⁻¹ v for each row v of `rows`, by the Woodbury identity if that is accurate.

        Derivation: woodbury.
        """
        posterior = self.latent_posterior
        if not self._is_direct_formula_accurate:
            noise, _ = posterior.split_noise_and_latent(rows)
            return noise * posterior.noise_precision[..., None, :]
        solved = rows * posterior.noise_precision[..., None, :]
        solved -= folded_matmul(folded_matmul(rows, posterior.gain.mT), posterior.gain)
        return solved

    def whiten(self, rows: Array) -> Array:
        noise, z = self.latent_posterior.split_noise_and_latent(rows)
        inverse_std = get_namespace(rows).sqrt(self.latent_posterior.noise_precision)
        return concat_batched([noise * inverse_std[..., None, :], z], -1)

    def multiply_root(self, rows: Array) -> Array:
        return concat_batched(
            [rows @ self.factor, rows * get_namespace(rows).sqrt(self.diag)[..., None, :]], -1
        )

    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        return WoodburyProjector(
            self, self.latent_posterior, mean, dtype, has_shared_rows, keep_centered
        )

    def estimate_candidate_distances(self, candidates: Array, x: Array, means: Array) -> Array:
        gain = cast(take_index_batch(self.latent_posterior.gain, candidates), x.dtype)
        noise_precision = cast(
            take_index_batch(self.latent_posterior.noise_precision, candidates), x.dtype
        )
        terms = OffsetTerms.from_offset(means[..., None, :], gain, noise_precision)
        rows = x[:, None, ...]
        products = transform_rows(terms.projection_matrix, rows)
        weighted_norm = transform_rows(noise_precision[..., None, :], square_entries(rows))[..., 0]
        return terms.compute_squared_distances(products, weighted_norm)

    def squared_mahalanobis(self, rows: Array) -> Array:
        distance, _ = self.latent_posterior.solve_least_squares(rows, zeros((1, self.dim), rows))
        return distance

    def sum_squared_mahalanobis(self, columns: Array) -> Array:
        """Return tr(CᵀΣ⁻¹C) for `columns` C, by the Woodbury identity unless its terms cancel.

        Synchronizes with the device.

        Derivation: woodbury.
        """
        if not self._is_direct_formula_accurate:
            return super().sum_squared_mahalanobis(columns)
        posterior = self.latent_posterior
        diagonal_term = sum_last_axis(squared_norm(columns) * posterior.noise_precision)
        low_rank_term = sum_last_axis(squared_norm(folded_matmul(posterior.gain, columns)))
        trace = diagonal_term - low_rank_term
        cancellation_ratio = read_max(diagonal_term / (trace + self.dim), math.inf)
        if is_accurate(self.dim * cancellation_ratio, self.factor):
            return trace
        return super().sum_squared_mahalanobis(columns)

    def factorize_patterns(self, observed: Array) -> PatternSolver:
        return LowRankPatternSolver(self, observed)

    def sum_weighted(self, weights: Array) -> Array:
        # Weight one operand only, because √weights has no derivative at zero.
        weighted_rows = self.factor.mT * weights[..., None, None]
        factor_rows = broadcast_batch(self.factor.mT, weighted_rows.shape[:-2], 2)
        low_rank_sum = flatten_groups(weighted_rows).mT @ flatten_groups(factor_rows)
        return add_to_diagonal(low_rank_sum, sum_last_axis((weights[..., None] * self.diag).mT))

    @property
    def subspace_rank(self) -> int:
        return 2 * self.rank

    def to_spiked(self) -> SpikedCovariance:
        """Return Σ as a `SpikedCovariance`, whose subspace contains its non-diagonal part."""
        scale, directions = _find_spiked_subspace(self)
        basis = thin_qr(directions.mT)[0]
        return SpikedCovariance(
            basis,
            scale,
            DenseCovariance.from_root(self.multiply_root(basis.mT / scale[..., None, :])),
        )

    def draw_samples(
        self, generator: RandomGenerator, shape: Shape, mean: Array, out: Array = None
    ) -> Array:
        """Draw μ + F z + √D e for standard normal z and e.

        Derivation: low-rank-sampling.
        """
        dim, rank = self.factor.shape[-2:]
        z = generator.normal((*shape, rank))
        noise = generator.normal((*shape, dim))
        if z.dtype == self.factor.dtype:
            factor_rows, noise_std = self._sampling_factors
        else:
            factor_rows, noise_std = self._float32_sampling_factors
        return scale_and_add(noise, noise_std, folded_matmul(z, factor_rows), mean, out)

    def marginal(self, keep: Array) -> LowRankCovariance:
        """Return the covariance of the coordinates in `keep`, by selecting rows of F and D.

        Derivation: low-rank-conditional.
        """
        return LowRankCovariance(take(self.factor, keep, -2), take(self.diag, keep, -1))

    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        """Condition `keep` on `given`. The conditional covariance has the same rank.

        Derivation: low-rank-conditional.
        """
        # The kept coordinates depend on the given ones only through z.
        given_marginal = self.marginal(given)
        kept_marginal = self.marginal(keep)
        posterior = given_marginal.latent_posterior
        conditional = LowRankCovariance(kept_marginal.factor @ posterior.root, kept_marginal.diag)

        def apply_regression(rows: Array) -> Array:
            """Map `rows` of x − μ in `given` to the shift of the mean in `keep`."""
            if posterior.is_ill_conditioned:
                return transform_rows(kept_marginal.factor, posterior.compute_latent_mean(rows))
            return transform_rows(conditional.factor, transform_rows(posterior.gain, rows))

        loadings = None if posterior.is_ill_conditioned else conditional.factor
        return ConditioningResult(apply_regression, conditional, given_marginal, loadings)


class LowRankPatternSolver(PatternSolver):
    """The latent posterior with zero weight on missing values, in O(dim × rank²) per pattern."""

    def __init__(self, covariance: LowRankCovariance, observed: Array) -> None:
        self._factor = covariance.factor
        self._diag = covariance.diag[..., None, :]
        self._latent_posterior = LatentPosterior(
            self._factor[..., None, :, :], self._diag, observed
        )
        self._missing = cast(~observed, self._factor.dtype)
        self.logdet = self._latent_posterior.logdet

    def _predict_missing(self, z: Array) -> Array:
        """Return F z for each row of `z`, with zeros in the observed coordinates."""
        predicted = apply_across_patterns(lambda rows: rows @ self._factor.mT, z)
        return predicted * self._missing[..., None, :]

    def impute_rows(self, centered: Array) -> tuple[Array, Array]:
        """Return the squared distances of `centered`, and `centered` imputed by F E[z | x].

        Derivation: missing-zero-weight.
        """
        distance, scores = self._latent_posterior.solve_least_squares(
            centered, zeros((1, centered.shape[-1]), centered)
        )
        return distance, centered + self._predict_missing(scores @ self._latent_posterior.root.mT)

    def conditional_variance(self) -> Array:
        return (
            squared_norm(self._predict_missing(self._latent_posterior.root.mT).mT)
            + self._diag * self._missing
        )

    def sum_conditional_moments(self, weights: Array) -> tuple[Array, Array]:
        """Sum the conditional moments of the missing values over patterns.

        `weights` has shape (n_components, n_patterns). Returns the weighted sums of their
        variances, (n_components, dim), and of their covariances with z, (n_components, rank, dim).

        Derivation: missing-factor-covariance.
        """
        xp = get_namespace(weights)
        root = self._latent_posterior.root
        missing_weights = weights[..., None] * self._missing
        cross_covariance = sum_over_patterns(root @ root.mT, missing_weights, self._factor)
        factor_variance = xp.sum(cross_covariance * self._factor.mT, axis=1)
        noise_variance = self._diag[:, 0, :] * matmul(weights[:, None, :], self._missing)[:, 0, :]
        return factor_variance + noise_variance, cross_covariance


def _find_spiked_subspace(covariance: LowRankCovariance) -> tuple[Array, Array]:
    """Return a scale S, and rows that span every direction in which S⁻¹ Σ S⁻¹ is not the identity.

    S would be √D, but up to `rank` entries of D may be zero or tiny. Those coordinates are added to
    the subspace, and are scaled by the next smallest ratio of noise to total variance.
    """
    xp = get_namespace(covariance.diag)
    if covariance.rank and covariance._is_direct_formula_accurate:  # No entry of D is tiny.
        scale = xp.sqrt(covariance.diag)
        return scale, covariance.factor.mT / scale[..., None, :]
    variance = covariance.variance()
    noise_fraction = covariance.diag / variance
    ascending_indices = top_k_indices(-noise_fraction, covariance.rank + 1)
    unit_vectors = one_hot(
        ascending_indices[..., : max(covariance.rank, 1)], covariance.dim, noise_fraction
    )
    reference_fraction = xp.take_along_axis(
        detach(noise_fraction), ascending_indices[..., -1:], axis=-1
    )
    reference_fraction = xp.where(reference_fraction > 0, reference_fraction, 1.0)
    scale = xp.sqrt(
        xp.where(xp.sum(unit_vectors, axis=-2) > 0, reference_fraction * variance, covariance.diag)
    )
    return scale, concat_batched([unit_vectors, covariance.factor.mT / scale[..., None, :]], -2)
