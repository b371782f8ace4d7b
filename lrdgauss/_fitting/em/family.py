"""The interface between EM and the covariance structure of the components.

EM can fit several independent mixtures (*models*) as one batch. Throughout this package,
K = n_models × n_components is the length of that batch, in which each model is contiguous.
"""

import abc
import copy
from typing import Any, NamedTuple, Self

from ..._backend.arrays import get_namespace
from ..._backend.autodiff import Array
from ..._backend.random import RandomGenerator
from ..._backend.reductions import weighted_average
from ..._covariance.base import Covariance, CovarianceStructure
from ..._covariance.projection import Projection, Projector
from ..data.column_statistics import ColumnStatistics
from ..data.dataset import ArrayTuple, Dataset

type ScatterStatistics = Any
"""The part of a scatter matrix that a family's M-step needs: see `ComponentFamily`."""


class SufficientStatistics(NamedTuple):
    """Sums over samples, weighted by the responsibilities γ. Those of two blocks can be added."""

    weight: Array
    """Σ γ, (K,)."""
    first_moment: Array
    """Σ γ (x − μ), (K, dim)."""
    scatter: ScatterStatistics
    """The scatter statistics of Σ γ (x − μ)(x − μ)ᵀ."""


def split_by_model(values: Array, n_components: int) -> Array:
    """Reshape `values` from (K, ...) to (n_models, n_components, ...)."""
    n_models = values.shape[0] // n_components
    return get_namespace(values).reshape(values, (n_models, n_components, *values.shape[1:]))


def pool_components(values: Array, component_weights: Array) -> Array:
    """Replace each component's `values` (K, ...) by their weighted mean within its model.

    `component_weights` is (n_models, n_components), and need not be normalized.

    Derivation: tied-covariance, shared-noise.
    """
    xp = get_namespace(values)
    flattened = xp.reshape(values, (*component_weights.shape, -1))
    fractions = component_weights / xp.sum(component_weights, axis=1, keepdims=True)
    mean = weighted_average(fractions, flattened)[:, None, :]
    return xp.reshape(xp.broadcast_to(mean, flattened.shape), values.shape)


class ComponentFamily[C: CovarianceStructure](abc.ABC):
    """The operations of EM that depend on the structure `C` of the K components' covariances.

    The M-step needs only a part of each scatter matrix S, its *scatter statistics*: an array, or a
    tuple of arrays, with leading axis K. They are linear in S, so the contributions of blocks,
    missing values and priors can be added. They may depend on the current covariances, which every
    `compute_*_scatter` method therefore takes as `covariance`.

    `rank` is the number of factors, or `dim` for full covariances. `df` is None for Gaussian
    components. For Student-t components it is the degrees of freedom, or "fit" to estimate them.
    """

    supports_over_relaxation = False
    """Whether `update_covariance` uses its `relaxation`."""
    n_initial_m_steps = 1
    """The number of M-steps that an initial covariance needs to fit fixed clusters."""
    is_isotropic = False
    """Whether the model assumes that all columns have the same unit."""
    is_tied = False
    """Whether the components of a model share all or part of their covariance."""

    def __init__(self, rank: int, df: float | str | None = None) -> None:
        self.rank = rank
        self.df = df

    def with_rank(self, rank: int) -> Self:
        """Return a copy of this family with `rank` factors."""
        family = copy.copy(self)
        family.rank = rank
        return family

    @abc.abstractmethod
    def initialize_covariance(
        self, variance: Array, n_components: int, generator: RandomGenerator
    ) -> C:
        """Create `n_components` covariances near diag(`variance`), from which M-steps can start."""

    def initialize_from_pca(
        self,
        initial: C,
        dataset: Dataset,
        column_statistics: ColumnStatistics,
        generator: RandomGenerator,
    ) -> C:
        """Improve the `initial` covariance of a single component from a complete `dataset`."""
        return initial

    def get_effective_floor(self, variance_floor: Array, ridge: Array) -> Array:
        """Return the floor that the M-step applies, given a `ridge` that may be None."""
        return variance_floor

    @abc.abstractmethod
    def apply_constraints(self, covariance: C, component_weights: Array) -> C:
        """Pool the shared parameters, with `component_weights` (n_models, n_components)."""

    @abc.abstractmethod
    def apply_floor(self, covariance: C, variance_floor: Array) -> C:
        """Return the covariances nearest to `covariance` that respect `variance_floor`."""

    @abc.abstractmethod
    def scale_covariance(self, covariance: C, column_scale: Array) -> C:
        """Return the covariances after multiplying each column by its `column_scale`."""

    @abc.abstractmethod
    def convert_covariance(self, covariance: Covariance) -> C:
        """Convert the covariances of a user's `init` mixture to this family's structure."""

    @abc.abstractmethod
    def accumulate_statistics(
        self, x: Array, projection: Projection, responsibilities: Array, mean: Array
    ) -> SufficientStatistics:
        """Sum the statistics of complete samples `x` (n, dim), with `responsibilities` (K, n).

        They are about the projector's `center` if it has one, and otherwise about `mean` (K, dim).
        """

    def recenter_statistics(
        self, covariance: C, statistics: SufficientStatistics, mean: Array, center: Array
    ) -> SufficientStatistics:
        """Move `statistics` from the projector's `center`, if not None, to each `mean`."""
        return statistics

    def get_elements_per_row(self, projector: Projector, mean: Array) -> int:
        """Return the number of workspace elements that one sample needs in the E-step."""
        return projector.get_row_workspace_size(mean)

    @abc.abstractmethod
    def compute_row_scatter(self, covariance: C, rows: Array, weights: Array) -> ScatterStatistics:
        """Compute the scatter statistics of Σ w v vᵀ.

        The vectors v are `rows` (K or 1, n, dim), and w is `weights` (K, n).
        """

    @abc.abstractmethod
    def compute_missing_scatter(
        self, covariance: C, pattern_solver: Any, weights: Array
    ) -> ScatterStatistics:
        """Compute the scatter statistics of the missing values' conditional covariances.

        They are summed over the patterns of `pattern_solver`, with `weights` (K, n_patterns).
        """

    @abc.abstractmethod
    def compute_diagonal_scatter(self, covariance: C, diag: Array) -> ScatterStatistics:
        """Compute the scatter statistics of the diagonal matrices `diag` (K, dim)."""

    @abc.abstractmethod
    def compute_covariance_scatter(self, covariance: C, other: C) -> ScatterStatistics:
        """Compute the scatter statistics of the covariances `other`, of batch shape (K or 1,)."""

    @abc.abstractmethod
    def update_covariance(
        self,
        covariance: C,
        scatter: ScatterStatistics,
        component_weights: Array,
        variance_floor: Array,
        relaxation: float,
    ) -> C:
        """Fit covariances that respect `variance_floor` to the normalized `scatter`.

        `component_weights` (n_models, n_components) is the total weight of each scatter matrix.
        With `relaxation` 0 the result fits at least as well as the current `covariance`. Values up
        to 1 lengthen the step, without that guarantee. This may synchronize the device.
        """

    @abc.abstractmethod
    def to_coordinates(self, covariance: C, reference: C, std: Array) -> ArrayTuple:
        """Convert `covariance` to the dimensionless coordinates in which SQUAREM extrapolates.

        They are scaled by `std` (K, dim), and comparable with the coordinates of `reference`.
        """

    @abc.abstractmethod
    def from_coordinates(self, coordinates: ArrayTuple, previous: C, std: Array) -> C:
        """Invert `to_coordinates`, limiting the change from `previous`, the last M-step result."""

    @abc.abstractmethod
    def is_at_floor(self, covariance: C, variance_floor: Array) -> Array:
        """Return a (K, dim) mask of the variances that `variance_floor`, not the data, sets."""
