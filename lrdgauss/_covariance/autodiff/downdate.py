"""Covariances in a form that is smooth in its parameters, from which derivatives are taken.

The other structures stay accurate by using square roots, orthonormal bases and divisions by the
diagonal. Those have no derivative at a zero in the diagonal or where directions coincide, although
Σ has one. Here the same matrices are polynomials in their fields.
"""

from typing import ClassVar, NamedTuple

from ..._backend.arrays import (
    broadcast_batch,
    broadcast_shapes,
    cast,
    concat_batched,
    eye,
    get_namespace,
    one_hot,
    take,
    zeros,
)
from ..._backend.autodiff import Array, detach
from ..._backend.linalg import cholesky, invert_lower
from ..._backend.pytree import cached_array_property
from ..._backend.reductions import top_k_indices
from ..._kernels.rowwise import squared_norm
from ..base import RowTransform, SPDMatrix
from ..projection import PatternSolver
from ..structures.dense import DenseCovariance
from ..structures.low_rank import LowRankCovariance
from ..structures.low_rank_terms import LowRankTerms

_NEAR_SINGULAR_MESSAGE = "the covariance is too near to singular for its derivatives to be found"


class _DowndateFactors(NamedTuple):
    """The factorization Σ = B − GᵀG, where B is low rank and has no leverage near 1."""

    base: LowRankCovariance
    """B."""
    downdate_rows: Array
    """G."""
    solved_rows: Array
    """G B⁻¹."""
    lower: Array
    """The Cholesky factor L of I − G B⁻¹Gᵀ."""
    inverse_lower: Array
    """L⁻¹."""
    precision_update: Array
    """U = L⁻¹G B⁻¹, for which Σ⁻¹ = B⁻¹ + UᵀU."""


class LowRankDowndate(LowRankTerms):
    """Σ = F Fᵀ + D − N Nᵀ, where F is `factor`, D is diag(`diag`) and N is `negative_factor`."""

    _fields: ClassVar = {"factor": 2, "diag": 1, "negative_factor": 2}
    factor: Array
    diag: Array
    negative_factor: Array

    def __init__(self, factor: Array, diag: Array, negative_factor: Array) -> None:
        batch_shape = broadcast_shapes(
            factor.shape[:-2], diag.shape[:-1], negative_factor.shape[:-2]
        )
        self._set_fields(
            broadcast_batch(factor, batch_shape, 2),
            broadcast_batch(diag, batch_shape, 1),
            broadcast_batch(negative_factor, batch_shape, 2),
        )

    def with_terms(self, factor: Array, diag: Array, negative_factor: Array) -> LowRankDowndate:
        return LowRankDowndate(factor, diag, negative_factor)

    @staticmethod
    def from_covariance(matrix: SPDMatrix) -> LowRankDowndate:
        """Convert `matrix`, of any structure, to a `LowRankDowndate`."""
        if isinstance(matrix, LowRankDowndate):
            return matrix
        return LowRankDowndate(*matrix.get_terms())

    def get_terms(self) -> tuple[Array, Array, Array]:
        return self.factor, self.diag, self.negative_factor

    @cached_array_property
    def _factorization(self) -> _DowndateFactors:
        """The factorization behind every operation that needs an inverse or a root of Σ.

        Derivation: downdate.
        """
        # Add a constant shift to D where the leverage is highest, and subtract it in the downdate.
        # The shift is a fraction of the coordinate's variance given all others, so that neither
        # step is ill-conditioned.
        detached = LowRankCovariance(detach(self.factor), detach(self.diag))
        leverage = detached.latent_posterior.compute_leverage()
        unit_vectors = one_hot(top_k_indices(leverage, 2 * self.rank), self.dim, self.diag)
        n_shifts = unit_vectors.shape[-2]
        shifts = 1 / (n_shifts * squared_norm(detached.whiten(unit_vectors)))[..., None]
        xp = get_namespace(shifts)
        base = LowRankCovariance(self.factor, self.diag + xp.sum(shifts * unit_vectors, axis=-2))
        downdate_rows = concat_batched(
            [self.negative_factor.mT, xp.sqrt(shifts) * unit_vectors], -2
        )
        whitened_rows = base.whiten(downdate_rows)
        solved_rows = base.solve(downdate_rows)
        identity = eye(downdate_rows.shape[-2], downdate_rows)
        lower = cholesky(identity - whitened_rows @ whitened_rows.mT, _NEAR_SINGULAR_MESSAGE)
        inverse_lower = invert_lower(lower)
        precision_update = inverse_lower @ solved_rows
        return _DowndateFactors(
            base, downdate_rows, solved_rows, lower, inverse_lower, precision_update
        )

    @property
    def logdet(self) -> Array:
        factors = self._factorization
        return factors.base.logdet + DenseCovariance(factors.lower).logdet

    @property
    def precision_diagonal(self) -> Array:
        factors = self._factorization
        return factors.base.precision_diagonal + squared_norm(factors.precision_update.mT)

    def variance(self) -> Array:
        return squared_norm(self.factor) + self.diag - squared_norm(self.negative_factor)

    def multiply(self, rows: Array) -> Array:
        positive_term = LowRankCovariance(self.factor, self.diag).multiply(rows)
        return positive_term - (rows @ self.negative_factor) @ self.negative_factor.mT

    def solve(self, rows: Array) -> Array:
        factors = self._factorization
        return (
            factors.base.solve(rows)
            + (rows @ factors.precision_update.mT) @ factors.precision_update
        )

    def whiten(self, rows: Array) -> Array:
        factors = self._factorization
        return concat_batched([factors.base.whiten(rows), rows @ factors.precision_update.mT], -1)

    def multiply_root(self, rows: Array) -> Array:
        # If R is a root of B, then (I − Gᵀ(I + L)⁻¹G B⁻¹) R is a root of Σ.
        factors = self._factorization
        shifted_inverse = invert_lower(eye(factors.lower.shape[-1], rows) + factors.lower)
        return factors.base.multiply_root(
            rows - ((rows @ factors.downdate_rows.mT) @ shifted_inverse) @ factors.solved_rows
        )

    def marginal(self, keep: Array) -> LowRankDowndate:
        """Return the covariance of the coordinates in `keep`, a NumPy array of indices."""
        factor, diag, negative_factor = self.get_terms()
        return LowRankDowndate(
            take(factor, keep, -2), take(diag, keep, -1), take(negative_factor, keep, -2)
        )

    def factorize_patterns(self, observed: Array) -> PatternSolver:
        return _DowndatePatternSolver(self, observed)

    def mask_patterns(self, mask: Array, fill_variance: float) -> LowRankDowndate:
        """Return one matrix for each row of `mask` (..., n_patterns, dim).

        It equals Σ on the coordinates where the row is true. The other coordinates are independent,
        with variance `fill_variance`.
        """
        indicator = cast(mask, self.diag.dtype)[..., None]
        return LowRankDowndate(
            self.factor[..., None, :, :] * indicator,
            get_namespace(mask).where(mask, self.diag[..., None, :], fill_variance),
            self.negative_factor[..., None, :, :] * indicator,
        )

    def compute_conditional(self, other: LowRankDowndate) -> tuple[RowTransform, LowRankDowndate]:
        """Return the regression of `other` on these coordinates, and its conditional covariance.

        `self` and `other` must be marginals of one matrix, so that their columns correspond.

        Derivation: downdate, low-rank-conditional.
        """
        factors = self._factorization
        posterior = factors.base.latent_posterior
        # The diagonal shifts of the factorization do not involve the other coordinates.
        n_shifts = factors.downdate_rows.shape[-2] - other.negative_factor.shape[-1]
        padding = zeros((n_shifts, other.dim), other.diag)
        conditional_downdate = factors.inverse_lower @ (
            concat_batched([other.negative_factor.mT, padding], -2)
            - posterior.compute_latent_mean(factors.downdate_rows) @ other.factor.mT
        )

        def apply_regression(rows: Array) -> Array:
            """Map `rows` of x − μ in these coordinates to the shift of the mean of `other`."""
            return (
                posterior.compute_latent_mean(rows) @ other.factor.mT
                - (rows @ factors.precision_update.mT) @ conditional_downdate
            )

        return apply_regression, LowRankDowndate(
            other.factor @ posterior.root, other.diag, conditional_downdate.mT
        )


class _DowndatePatternSolver(PatternSolver):
    """Represents each pattern by its own matrix, which is the identity on the missing values."""

    def __init__(self, covariance: LowRankDowndate, observed: Array) -> None:
        self._observed_marginal = covariance.mask_patterns(observed, fill_variance=1.0)
        missing_marginal = covariance.mask_patterns(~observed, fill_variance=0.0)
        self._regression, self._conditional_covariance = (
            self._observed_marginal.compute_conditional(missing_marginal)
        )
        self.logdet = self._observed_marginal.logdet

    def impute_rows(self, centered: Array) -> tuple[Array, Array]:
        distance = self._observed_marginal.squared_mahalanobis(centered)
        return distance, centered + self._regression(centered)

    def conditional_variance(self) -> Array:
        return self._conditional_covariance.variance()


class PosteriorDowndate(LowRankDowndate):
    """The posterior covariance after measuring B x with unit noise.

    Its precision is computed as the prior's plus BᵀB, which is accurate however precise the
    measurement is.
    """

    _fields: ClassVar = {
        **LowRankDowndate._fields,
        "prior": 0,
        "measurement_matrix": 2,
        "innovation_logdet": 0,
    }
    prior: SPDMatrix
    measurement_matrix: Array
    """B, of shape (*batch, n_measurements, dim)."""
    innovation_logdet: Array
    """log det(I + BΣBᵀ), for the prior's Σ."""

    @classmethod
    def from_measurement(
        cls, prior: SPDMatrix, matrix: Array
    ) -> tuple[RowTransform, PosteriorDowndate]:
        """Condition `prior` on a measurement of `matrix` @ x with unit noise.

        Returns the map from innovations to the shift of the mean, and the posterior covariance.

        Derivation: linear-gaussian-precision.
        """
        innovation_covariance = DenseCovariance.from_root(
            concat_batched([prior.multiply_root(matrix), eye(matrix.shape[-2], matrix)], -1)
        )
        gain = innovation_covariance.inverse_lower @ prior.multiply(matrix)
        factor, diag, negative_factor = prior.get_terms()
        downdate = LowRankDowndate(factor, diag, concat_batched([negative_factor, gain.mT], -1))
        batch_shape = downdate.batch_shape
        posterior = cls._from_fields(
            *downdate.get_terms(),
            prior.broadcast_batch(batch_shape),
            broadcast_batch(matrix, batch_shape, 2),
            broadcast_batch(innovation_covariance.logdet, batch_shape, 0),
        )
        return lambda innovations: innovation_covariance.whiten(innovations) @ gain, posterior

    @property
    def logdet(self) -> Array:
        return self.prior.logdet - self.innovation_logdet

    @property
    def precision_diagonal(self) -> Array:
        return self.prior.precision_diagonal + squared_norm(self.measurement_matrix.mT)

    def solve(self, rows: Array) -> Array:
        return (
            self.prior.solve(rows) + (rows @ self.measurement_matrix.mT) @ self.measurement_matrix
        )

    def whiten(self, rows: Array) -> Array:
        return concat_batched([self.prior.whiten(rows), rows @ self.measurement_matrix.mT], -1)
