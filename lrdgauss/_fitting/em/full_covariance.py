"""Components with full covariances."""

from ..._backend.arrays import broadcast_batch, clip_min, eye, get_namespace, sum_last_axis
from ..._backend.autodiff import Array
from ..._backend.linalg import cholesky, diagonal, eigh
from ..._backend.parallel.grouping import flatten_groups
from ..._backend.random import RandomGenerator
from ..._covariance.base import SINGULAR_MESSAGE, Covariance, check_dense_size
from ..._covariance.projection import Projection
from ..._covariance.structures.dense import DenseCovariance, DensePatternSolver
from ..._kernels.accumulate import gram, sum_weighted_moments
from ..data.dataset import ArrayTuple
from .family import ComponentFamily, ScatterStatistics, SufficientStatistics, pool_components


class FullCovarianceFamily(ComponentFamily[DenseCovariance]):
    """Dense covariances, whose scatter statistics are the scatter matrices (K, dim, dim).

    If `tied`, the components of each model share one covariance.
    """

    def __init__(self, dim: int, tied: bool = False, df: float | str | None = None) -> None:
        super().__init__(dim, df)
        self.is_tied = tied

    def initialize_covariance(
        self, variance: Array, n_components: int, generator: RandomGenerator
    ) -> DenseCovariance:
        dim = variance.shape[0]
        check_dense_size((n_components, dim, dim))
        lower = _build_diagonal_matrix(get_namespace(variance).sqrt(variance))
        return DenseCovariance(broadcast_batch(lower, (n_components,), 2))

    def scale_covariance(self, covariance: DenseCovariance, column_scale: Array) -> DenseCovariance:
        return DenseCovariance(covariance.lower * column_scale[..., None])

    def convert_covariance(self, covariance: Covariance) -> DenseCovariance:
        return DenseCovariance(covariance.cholesky())

    def accumulate_statistics(
        self, x: Array, projection: Projection, responsibilities: Array, mean: Array
    ) -> SufficientStatistics:
        """Sum the weighted moments of x − μ, which `projection.latent` holds.

        Derivation: maximum-likelihood.
        """
        first_moment, scatter = sum_weighted_moments(projection.latent, responsibilities)
        return SufficientStatistics(sum_last_axis(responsibilities), first_moment, scatter)

    def compute_row_scatter(
        self, covariance: DenseCovariance, rows: Array, weights: Array
    ) -> ScatterStatistics:
        _, scatter = sum_weighted_moments(rows, weights)
        return scatter

    def compute_missing_scatter(
        self, covariance: DenseCovariance, pattern_solver: DensePatternSolver, weights: Array
    ) -> ScatterStatistics:
        root_weights = get_namespace(weights).sqrt(weights)[..., None, None]
        return gram(flatten_groups(pattern_solver.compute_conditional_roots() * root_weights))

    def compute_diagonal_scatter(
        self, covariance: DenseCovariance, diag: Array
    ) -> ScatterStatistics:
        return _build_diagonal_matrix(diag)

    def compute_covariance_scatter(
        self, covariance: DenseCovariance, other: DenseCovariance
    ) -> ScatterStatistics:
        return other.to_array()

    def update_covariance(
        self,
        covariance: DenseCovariance,
        scatter: ScatterStatistics,
        component_weights: Array,
        variance_floor: Array,
        relaxation: float,
    ) -> DenseCovariance:
        """Return `scatter`, pooled if the covariances are tied, and raised to `variance_floor`.

        Derivation: tied-covariance.
        """
        if self.is_tied:
            scatter = pool_components(scatter, component_weights)
        return _clip_eigenvalues(scatter, variance_floor)

    def apply_constraints(
        self, covariance: DenseCovariance, component_weights: Array
    ) -> DenseCovariance:
        if not self.is_tied:
            return covariance
        pooled = pool_components(covariance.to_array(), component_weights)
        return DenseCovariance(cholesky(pooled, SINGULAR_MESSAGE))

    def to_coordinates(
        self, covariance: DenseCovariance, reference: DenseCovariance, std: Array
    ) -> ArrayTuple:
        return (covariance.lower / std[..., None],)

    def from_coordinates(
        self, coordinates: ArrayTuple, previous: DenseCovariance, std: Array
    ) -> DenseCovariance:
        (standardized_lower,) = coordinates
        return DenseCovariance(standardized_lower * std[..., None])

    def apply_floor(self, covariance: DenseCovariance, variance_floor: Array) -> DenseCovariance:
        return _clip_eigenvalues(covariance.to_array(), variance_floor)

    def is_at_floor(self, covariance: DenseCovariance, variance_floor: Array) -> Array:
        # floor × diag(Σ⁻¹) sums the squares of the floored eigenvectors, which have unit length.
        return variance_floor * covariance.precision_diagonal > 0.1 / covariance.dim


def _build_diagonal_matrix(diag: Array) -> Array:
    """Build the matrices (..., dim, dim) that have the diagonals `diag` (..., dim)."""
    return diag[..., None] * eye(diag.shape[-1], diag)


def _clip_eigenvalues(scatter: Array, variance_floor: Array) -> DenseCovariance:
    """Compute the maximum-likelihood Σ ⪰ diag(`variance_floor`) for the normalized `scatter`.

    In units in which the floor is the identity, this raises the eigenvalues to at least 1.
    Checking whether that is needed synchronizes the device.
    """
    xp = get_namespace(scatter)
    # Constant columns are the usual violation, and need no eigendecomposition.
    scatter = scatter + _build_diagonal_matrix(clip_min(variance_floor - diagonal(scatter), 0.0))
    try:
        # This factorization fails if an eigenvalue is below the floor.
        cholesky(scatter - _build_diagonal_matrix(0.999 * variance_floor), SINGULAR_MESSAGE)
        return DenseCovariance(cholesky(scatter, SINGULAR_MESSAGE))
    except ValueError:
        floor_std = xp.sqrt(variance_floor)[:, None]
        eigenvalues, eigenvectors = eigh(scatter / floor_std / floor_std.mT)
        return DenseCovariance.from_root(
            floor_std * eigenvectors * xp.sqrt(clip_min(eigenvalues, 1.0))[..., None, :]
        )
