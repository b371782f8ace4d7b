"""Covariances that may be singular, and their construction from a dense matrix."""

import math
from typing import Any, ClassVar, Self

from ..._backend.arrays import (
    DType,
    broadcast_batch,
    broadcast_shapes,
    differentiable_abs,
    eps,
    get_device,
    get_namespace,
    get_working_dtype,
    take,
    upcast,
)
from ..._backend.autodiff import Array, detach, forbid_derivative, is_differentiated
from ..._backend.host_transfer import read_any
from ..._backend.linalg import diagonal, eigh, triangularize
from ..._backend.pytree import cached_array_property
from ..._kernels.products import matmul
from ..._kernels.rowwise import center_rows
from ..base import ConditioningResult, CovarianceStructure, RowTransform
from ..projection import PatternSolver, Projection, Projector
from .dense import DenseCovariance
from .latent_posterior import LatentPosterior
from .low_rank import LowRankCovariance
from .support import SupportSolver

_NO_DERIVATIVE_MESSAGE = (
    "a covariance under allow_singular has no derivative; keep what it depends on constant"
)


class SemidefiniteCovariance(LowRankCovariance):
    """Σ = F Fᵀ + D of any rank. Operations that need Σ⁻¹ raise ValueError if it is singular.

    `resolution`, of shape `batch_shape`, is the relative error of the rows of F. A relative
    standard deviation below it is treated as zero.
    """

    _fields: ClassVar = {"factor": 2, "diag": 1, "resolution": 0}
    is_singular_allowed: ClassVar = True
    resolution: Array

    def __init__(self, factor: Array, diag: Array, resolution: Array) -> None:
        batch_shape = broadcast_shapes(factor.shape[:-2], diag.shape[:-1], resolution.shape)
        self._set_fields(
            broadcast_batch(factor, batch_shape, 2),
            broadcast_batch(diag, batch_shape, 1),
            broadcast_batch(resolution, batch_shape, 0),
        )

    @classmethod
    def from_nondifferentiable(
        cls, factor: Array, diag: Array, resolution: Array, *sources: Array
    ) -> Self:
        """Construct a covariance that has no derivative in `factor`, `diag` or `sources`.

        `sources` are the arrays from which the other arguments were computed.
        """
        xp = get_namespace(factor)
        differentiated = [array for array in (factor, diag, *sources) if is_differentiated(array)]
        if differentiated:
            # Multiplying by 0 gives a zero that still depends on each array, so that every
            # derivative passes through `forbid_derivative`.
            zero = sum(xp.sum(0 * upcast(array)) for array in differentiated)
            zero = forbid_derivative(zero, zero == 0, _NO_DERIVATIVE_MESSAGE)
            factor = detach(factor) + zero
            diag = detach(diag) + zero
        # Adding 0 makes a copy of `resolution`.
        return cls(factor, diag, detach(resolution) + 0)

    def with_terms(self, factor: Array, diag: Array, negative_factor: Array) -> Self:
        """Return F Fᵀ + D with this class and `resolution`. `negative_factor` is ignored."""
        return type(self)(factor, diag, self.resolution)

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        factor, diag, resolution = leaves
        return factor, differentiable_abs(diag), differentiable_abs(resolution)

    @property
    def has_stable_gradient(self) -> bool:
        return True

    @cached_array_property
    def support(self) -> SupportSolver:
        """The factorization of Σ with every coordinate observed."""
        observed = self.diag == self.diag  # True everywhere, unless a parameter is NaN.
        return SupportSolver(self.factor, self.diag, self.resolution, observed)

    @property
    def support_dim(self) -> Array:
        return self.support.dim

    @cached_array_property
    def logdet(self) -> Array:
        return self.support.logdet

    def check_on_support(self, means: Array, squared_distance: Array) -> Array:
        is_off_support = squared_distance == math.inf
        if read_any(is_off_support):
            raise ValueError(
                "the given values must lie on the support of the singular distribution, got "
                "some that contradict its exact linear relations"
            )
        return get_namespace(means).where(is_off_support[..., None], math.nan, means)

    def to_invertible(self, operation: str) -> CovarianceStructure:
        return self._to_low_rank(operation)

    def _to_low_rank(self, operation: str) -> LowRankCovariance:
        """Return Σ as a `LowRankCovariance`, or raise ValueError naming `operation` if singular."""
        is_singular = self.support_dim < self.dim
        if read_any(is_singular):
            raise ValueError(f"{operation} needs an invertible covariance, got a singular one")
        # Under a trace no error can be raised, so singular members become NaN.
        diag = get_namespace(self.diag).where(is_singular[..., None], math.nan, self.diag)
        return LowRankCovariance(self.factor, diag)

    @cached_array_property
    def latent_posterior(self) -> LatentPosterior:
        return self._to_low_rank("this call").latent_posterior

    def cholesky(self) -> Array:
        return triangularize(self.multiply_root(self.make_identity()))

    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        return _SupportProjector(self, mean)

    def factorize_patterns(self, observed: Array) -> PatternSolver:
        factor = self.factor[..., None, :, :]
        diag = self.diag[..., None, :]
        return SupportSolver(factor, diag, self.resolution[..., None], observed)

    def marginal(self, keep: Array) -> Self:
        return self.with_terms(take(self.factor, keep, -2), take(self.diag, keep, -1), None)

    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        kept_marginal = self.marginal(keep)
        regression, factor = self.marginal(given).compute_regression(
            kept_marginal.factor, kept_marginal.diag
        )
        return ConditioningResult(regression, self.with_terms(factor, kept_marginal.diag, None))

    def compute_regression(self, factor: Array, diag: Array) -> tuple[RowTransform, Array]:
        """Return the regression of other coordinates on these, and their conditional factor.

        The other coordinates load on the same z, with this `factor` and `diag`.

        Derivation: singular-conditional.
        """
        support = self.support
        rank = factor.shape[-1]
        return (
            lambda rows: matmul(support.compute_latent_mean(rows)[..., :rank], factor.mT),
            compress_root(support.compute_conditional_factor(factor, diag)[..., :rank]),
        )


class DenseSemidefiniteCovariance(SemidefiniteCovariance):
    """A `SemidefiniteCovariance` that the user supplied as, or expects to be, a dense matrix."""

    is_compact: ClassVar = False

    def to_invertible(self, operation: str) -> DenseCovariance:
        return DenseCovariance.from_covariance(self._to_low_rank(operation))


class _SupportProjector(Projector):
    """Projects rows under a semidefinite covariance. Distances off the support are infinite."""

    def __init__(self, covariance: SemidefiniteCovariance, mean: Array) -> None:
        super().__init__(covariance, upcast(mean))
        self._support = covariance.support
        self._input_mean = mean  # Its dtype sets the rounding tolerance of the support test.

    def _project_complete_rows(
        self, x: Array, return_latent: bool, log_weights: Array
    ) -> Projection:
        centered = center_rows(x, self._mean)
        rows = centered[None, :] if centered.ndim == 1 else centered
        distance, support_dim = self._support.restrict_to_support(
            self._support.squared_mahalanobis(rows),
            n_observed=None,
            centered=rows,
            mean=self._input_mean,
        )
        distance = self._replace_overflow_nan(distance[0] if centered.ndim == 1 else distance, x)
        n_observed = support_dim[..., None] if support_dim.ndim else support_dim
        return Projection(distance, self._logdet, n_observed, centered)


def get_resolution(factor: Array) -> Array:
    """Return the relative residual that rounding leaves of linearly dependent rows of `factor`.

    It depends on the dtype of `factor`, and is returned as a 0-d array in the working dtype.
    """
    resolution = max(16 * eps(factor) * (1 + math.sqrt(factor.shape[-2])), 1e-12)
    return get_namespace(factor).full(
        (), resolution, dtype=get_working_dtype(factor), device=get_device(factor)
    )


def factorize_semidefinite(
    matrix: Array, epsilon: float, message: str
) -> DenseSemidefiniteCovariance:
    """Factorize a symmetric `matrix` in the working dtype, whose entries have precision `epsilon`.

    The eigenvalues of its correlation matrix determine its rank. Raises ValueError with `message`
    if it is indefinite; under a trace the factor is NaN instead. Synchronizes with the device.
    """
    xp = get_namespace(matrix)
    detached = detach(matrix)
    std = xp.sqrt(xp.abs(diagonal(detached)))[..., None]
    scale = xp.where(std > 0, std, 1.0)
    eigenvalues, eigenvectors = eigh(detached / scale / scale.mT)
    min_eigenvalue = eigenvalues[..., :1]
    error_scale = eigenvalues[..., -1:] + math.sqrt(detached.shape[-1])
    has_negative_eigenvalue = min_eigenvalue < -16 * epsilon**0.8 * error_scale
    has_correlated_constant = xp.any((std == 0) & (detached != 0), axis=(-2, -1))[..., None]
    is_indefinite = has_negative_eigenvalue | has_correlated_constant
    if read_any(is_indefinite):
        raise ValueError(message)
    tolerance = xp.maximum(16 * epsilon * error_scale, -4 * min_eigenvalue)
    roots = xp.sqrt(xp.where(eigenvalues > tolerance, eigenvalues, 0.0))
    factor = std * eigenvectors * xp.where(is_indefinite, math.nan, roots)[..., None, :]
    # Drop the leading columns that are zero in every member of the batch.
    while factor.shape[-1] > 1 and not read_any(roots[..., -factor.shape[-1]] > 0, default=True):
        factor = factor[..., 1:]
    # The smaller an eigenvalue is, the more rounding perturbs its eigenvector.
    resolution = tolerance[..., 0] / xp.min(xp.where(roots > 0, roots, 1.0), axis=-1)
    resolution = xp.maximum(resolution, get_resolution(detached))
    return DenseSemidefiniteCovariance.from_nondifferentiable(
        factor, xp.zeros_like(std[..., 0]), resolution, matrix
    )


def compress_root(root: Array) -> Array:
    """Return a root of `root` @ `root`.mT that has no more columns than rows."""
    return triangularize(root) if root.shape[-1] > root.shape[-2] else root
