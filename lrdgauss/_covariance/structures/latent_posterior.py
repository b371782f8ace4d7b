"""The posterior of z in x = μ + F z + noise, on which every low-rank operation is based."""

import functools
import math
import operator
from copy import copy as shallow_copy
from typing import NamedTuple

from ..._backend.arrays import cast, eps, eye, get_namespace, sum_last_axis
from ..._backend.autodiff import Array, detach, is_inplace_unsafe
from ..._backend.host_transfer import read_any, read_max
from ..._backend.linalg import cholesky, compute_right_singular_vectors, diagonal, invert_lower
from ..._backend.parallel.executor import split_columns
from ..._kernels.compensated import compensated_residual
from ..._kernels.patterns import compute_pattern_grams
from ..._kernels.products import folded_matmul, is_split_sum_cheap, matmul, transform_rows
from ..._kernels.project import read_has_repeated_magnitudes, weighted_squared_norm
from ..._kernels.rowwise import squared_norm
from ..accuracy import get_max_amplification
from ..base import SINGULAR_MESSAGE

# The rounding error of a sum of this many terms is negligible here, even in float32.
_MAX_SUM_TERMS = 1024


class _Factorization(NamedTuple):
    """A factorization of M. `gain` and `root` are as in `LatentPosterior`."""

    gain: Array
    root: Array
    pivots: Array
    """Positive numbers (..., rank) whose product is √det M."""


class LatentPosterior:
    """The posterior p(z | x), for z ~ N(0, I) and noise ~ N(0, D).

    With G = D^(-1/2) F and M = I + GᵀG, the posterior is N(T t, T Tᵀ), where T Tᵀ = M⁻¹ and the
    whitened factor *scores* of x are t = TᵀFᵀD⁻¹(x − μ). The columns of [G T; T] are orthonormal,
    so computing t is an orthogonal projection, and repeating it removes the rounding error of the
    first pass. The constructor synchronizes with the device.

    Parameters
    ----------
    factor : array (..., dim, rank)
        F.
    diag : array (..., dim)
        The diagonal of D.
    observed : array (..., n_patterns, dim), optional
        A coordinate where this mask is false gets zero weight, which is equivalent to omitting it.
        The patterns are the last batch axis, in which `factor` and `diag` have length 1.

    Attributes
    ----------
    root : array (..., rank, rank)
        T.
    gain : array (..., rank, dim) or None
        TᵀFᵀD⁻¹. With `observed` it may be None, and then only `solve_least_squares` works.
    noise_variance, noise_precision : array (..., dim)
        The diagonals of D and D⁻¹.
    logdet : array (...)
        log det(F Fᵀ + D).
    condition_number : float
        The largest ratio of a coordinate's factor variance to its noise variance, which
        approximates the condition number of the correlation matrix. Infinite under a trace.
    total_snr : float
        The sum of those ratios over the coordinates, maximized over the batch.
    is_ill_conditioned : bool
        Whether `condition_number` exceeds 1 / √ε, so that results need more refinement.
    error_amplification : float
        The factor by which the error of the factorization may exceed one rounding error.
    """

    def __init__(self, factor: Array, diag: Array, observed: Array = None) -> None:
        """Factorize M and compute the log-determinant.

        Derivation: determinant-lemma, latent-posterior.
        """
        xp = get_namespace(factor)
        epsilon = eps(factor)
        factor_variance = squared_norm(factor)
        # Noise this small perturbs Σ no more than rounding F already has, so it can replace zero.
        variance_floor = epsilon**2 * factor_variance
        if read_any(diag < variance_floor, default=True):
            diag = diag + detach(
                xp.where(xp.abs(diag) < variance_floor, variance_floor - diag, 0.0)
            )
        self.factor = factor
        self.noise_variance = diag
        self.noise_precision = 1 / diag
        snr = detach(factor_variance) * detach(self.noise_precision)
        self.condition_number = read_max(snr, math.inf)
        log_noise_terms = xp.log(diag)
        if observed is not None:
            observed_indicator = cast(observed, factor.dtype)
            self.noise_precision = self.noise_precision * observed_indicator
            log_noise_terms = matmul(observed_indicator, log_noise_terms.mT)
        self._member_snr = sum_last_axis(snr)
        self.total_snr = read_max(self._member_snr, math.inf)
        self.is_ill_conditioned = not self.condition_number <= epsilon**-0.5

        # The factorization methods may overwrite these two.
        self.error_amplification = 1.0
        self._is_svd_based = False
        self.gain, self.root, pivots = (
            self._factorize_direct(has_patterns=observed is not None) or self._factorize_by_svd()
        )
        self.logdet = sum_last_axis(log_noise_terms) + 2 * sum_last_axis(xp.log(pivots))

    def _factorize_direct(self, has_patterns: bool) -> _Factorization | None:
        """Form M and take its Cholesky factor, or return None if that is inaccurate.

        If `has_patterns`, the gain is omitted unless the problem is ill-conditioned.
        """
        factor = self.factor
        epsilon = eps(factor)
        if factor.shape[-1] and not self.total_snr * epsilon < 1e-3:
            return None
        if has_patterns and not self.is_ill_conditioned:
            weighted_factor = None
            gram = compute_pattern_grams(self.noise_precision, factor[..., 0, :, :])
        else:
            weighted_factor = factor.mT * self.noise_precision[..., None, :]
            gram = folded_matmul(weighted_factor, factor)
        capacitance = gram + eye(factor.shape[-1], factor)
        lower = cholesky(capacitance, SINGULAR_MESSAGE)
        inverse_lower = invert_lower(lower)
        max_amplification = get_max_amplification(epsilon) / 10
        if self.total_snr > max_amplification:
            amplification = read_max(diagonal(capacitance) * squared_norm(inverse_lower.mT), 1.0)
            if not amplification < max_amplification / 16:
                return None
            self.error_amplification = amplification
        gain = None if weighted_factor is None else inverse_lower @ weighted_factor
        return _Factorization(gain, inverse_lower.mT, diagonal(lower))

    def _factorize_by_svd(self) -> _Factorization:
        """Factorize M in the basis of the right singular vectors of G, at any conditioning."""
        xp = get_namespace(self.factor)
        self.error_amplification = 1 + math.sqrt(self.total_snr)
        self._is_svd_based = True
        observed_indicator = cast(self.noise_precision > 0, self.noise_variance.dtype)
        inverse_std = xp.sqrt(1 / self.noise_variance) * observed_indicator
        whitened = self.factor.mT * inverse_std[..., None, :]
        identity = eye(whitened.shape[-2], whitened)
        # Forming M squares the condition number. In this basis M is nearly diagonal, so its
        # Cholesky factor is accurate however much the entries differ in magnitude.
        basis = compute_right_singular_vectors(whitened.mT)
        whitened = basis.mT @ whitened
        lower = cholesky(identity + whitened @ whitened.mT, SINGULAR_MESSAGE)
        inverse_lower = invert_lower(lower)
        pivots = diagonal(lower)
        if not self.condition_number * eps(self.factor) < 1:
            # The gain and all gradients have errors of about ε√condition_number. Taking this factor
            # as a constant change of basis and factorizing again removes them.
            preconditioner = detach(inverse_lower)
            basis = basis @ preconditioner.mT
            whitened = preconditioner @ whitened
            lower = cholesky(basis.mT @ basis + whitened @ whitened.mT, SINGULAR_MESSAGE)
            inverse_lower = invert_lower(lower)
            pivots = diagonal(lower) / diagonal(preconditioner)
        gain = (inverse_lower @ whitened) * inverse_std[..., None, :]
        return _Factorization(gain, basis @ inverse_lower.mT, pivots)

    @functools.cached_property
    def has_repeats(self) -> bool:
        """Whether G has repeated magnitudes, so that a score's rounding errors can be correlated.

        Copies G to the host.
        """
        return read_has_repeated_magnitudes(
            self.factor * get_namespace(self.factor).sqrt(self.noise_precision)[..., None]
        )

    def get_member_amplifications(self) -> Array:
        """Return `error_amplification` for each member of the batch, with shape (..., 1).

        The value for a well-conditioned member is far below the maximum over the batch.
        """
        xp = get_namespace(self._member_snr)
        snr = self._member_snr[..., None]
        if self._is_svd_based:
            return 1 + xp.sqrt(snr)
        return 1 + xp.minimum(snr, self.error_amplification)

    def get_member(self, index: tuple[int, ...]) -> LatentPosterior:
        """Return the posterior of the batch member at `index`, without factorizing again."""
        member = shallow_copy(self)
        for name in ("factor", "noise_variance", "noise_precision", "gain", "root"):
            setattr(member, name, getattr(self, name)[(*index, ...)])
        return member

    def compute_leverage(self) -> Array:
        """Return 1 − D diag(Σ⁻¹): the derivative of each coordinate's fitted value in its value."""
        return squared_norm(self.gain.mT) * self.noise_variance

    def check_nonsingular(self) -> None:
        """Raise ValueError if Σ is invertible only because zero noise was raised to the floor."""
        epsilon = eps(self.factor)
        if self.condition_number > 0.5 / epsilon**2:
            is_floored = self.noise_variance <= 2 * epsilon**2 * squared_norm(self.factor)
            if read_any(is_floored & (self.compute_leverage() < 1 - math.sqrt(epsilon))):
                raise ValueError(
                    f"{SINGULAR_MESSAGE}: the rows of factor where diag is zero or negligible "
                    "must be linearly independent"
                )

    def compute_latent_mean(self, centered: Array) -> Array:
        """Return E[z | x] for each row x − μ of `centered`.

        Derivation: latent-posterior.
        """
        if self.is_ill_conditioned:
            return self.split_noise_and_latent(centered)[1]
        return transform_rows(self.root, transform_rows(self.gain, centered))

    def split_noise_and_latent(self, centered: Array) -> tuple[Array, Array]:
        """Return the posterior means of the noise and of z, for each row x − μ of `centered`.

        Iterative refinement makes each entry accurate to full precision.

        Derivation: least-squares-distance.
        """
        z = (centered @ self.gain.mT) @ self.root.mT
        residual = centered - z @ self.factor.mT
        for _ in range(2 if self.is_ill_conditioned else 1):
            score_correction = residual @ self.gain.mT - z @ self.root
            residual = residual - (score_correction @ self.gain) * self.noise_variance[..., None, :]
            z = z + score_correction @ self.root.mT
        return residual, z

    def solve_least_squares(self, x: Array, mean: Array) -> tuple[Array, Array]:
        """Return squared distances (..., n_samples) and scores (..., n_samples, rank) of rows `x`.

        The distance from `mean` is the minimum over z of |x − μ − F z|²/D + |z|². That is a sum of
        non-negative terms, so it is accurate however small D is.

        Derivation: least-squares-distance.
        """
        tiles = split_columns(x, mean, self.noise_precision[..., None, :])
        max_terms = _MAX_SUM_TERMS if is_split_sum_cheap(x) else x.shape[-1]
        partial_scores = (
            self._compute_partial_scores(x[..., tile] - mean[..., tile], tile, max_terms)
            for tile in tiles
        )
        scores = functools.reduce(operator.add, partial_scores)
        z = scores @ self.root.mT
        distance = squared_norm(z)
        # An error in z enters the minimum squared and multiplied by the condition number.
        needs_refinement = self.is_ill_conditioned
        score_correction = -(z @ self.root) if needs_refinement else None
        can_overwrite = not is_inplace_unsafe(self.root)
        for tile in tiles:
            residual = self._compute_residual(
                x[..., tile], mean[..., tile], z, self.factor[..., tile, :]
            )
            if needs_refinement:
                score_correction = score_correction - matmul(residual, self.gain[..., tile].mT)
            distance = distance + weighted_squared_norm(
                residual, self.noise_precision[..., tile], max_terms, can_overwrite
            )
        if not needs_refinement:
            return distance, scores
        return distance - squared_norm(score_correction), scores + score_correction

    def _compute_partial_scores(self, centered: Array, tile: slice, max_terms: int) -> Array:
        """Return the contribution to the scores t of `centered`, the columns `tile` of x − μ.

        At most `max_terms` terms are added sequentially.
        """
        if self.gain is not None:
            return folded_matmul(centered, self.gain[..., tile].mT, max_terms)
        weighted = centered * self.noise_precision[..., None, tile]
        return folded_matmul(weighted, self.factor[..., tile, :], max_terms) @ self.root

    def _compute_residual(self, x: Array, mean: Array, z: Array, factor: Array) -> Array:
        """Return F z − (x − μ), in compensated arithmetic if the condition number requires it.

        The relative rounding error otherwise grows as the square root of the condition number.
        """
        epsilon = eps(z)
        if (
            self.is_ill_conditioned
            and self.condition_number > (get_max_amplification(epsilon) / 10) ** 2
        ):
            return compensated_residual(z, factor, x, mean)
        residual = folded_matmul(z, factor.mT)
        residual -= x - mean
        return residual
