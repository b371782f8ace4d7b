"""The abstract base classes of the covariance structures.

- `Covariance` is what a distribution holds and calls.
- `SPDMatrix` is what the formulas in this package call. Its results, such as a square root, depend
  on how the matrix is represented.
- `CovarianceStructure` is both. It is the class to subclass for a new structure.
- `MatrixBatch` holds what the first two have in common.

Only the classes in `autodiff` are one without the other: `LowRankDowndate` is only an `SPDMatrix`,
and `SurrogateGradientCovariance`, which pairs two representations, is only a `Covariance`.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from .._backend import tuning
from .._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    eye,
    get_namespace,
    one_hot,
    sum_last_axis,
    upcast,
)
from .._backend.autodiff import Array, detach, is_differentiated
from .._backend.linalg import triangularize
from .._backend.parallel.executor import get_block_size, split_range
from .._backend.parallel.grouping import take_index_batch
from .._backend.pytree import PyTree, cached_array_property
from .._backend.random import RandomGenerator
from .._backend.reductions import top_k_indices
from .._kernels.rowwise import squared_norm
from .projection import PatternSolver, Projector

type RowTransform = Callable[[Array], Array]
"""A linear map applied to each row of an array (..., n_samples, dim)."""

MAX_DENSE_SIZE = 2**28
SINGULAR_MESSAGE = "the covariance is singular to working precision"


def check_dense_size(shape: Shape, advice: str = "") -> None:
    """Raise ValueError if a dense array of `shape` would exceed `MAX_DENSE_SIZE` entries.

    `advice` is appended to the error message.
    """
    n_entries = math.prod(shape)
    if n_entries > MAX_DENSE_SIZE:
        raise ValueError(
            f"this operation needs a dense array of shape {shape}, "
            f"{n_entries * 8 / 2**30:,.1f} GiB, and the limit is {MAX_DENSE_SIZE:,} entries{advice}"
        )


def _symmetric_part(matrix: Array) -> Array:
    """Return (A + Aᵀ) / 2 for each A in `matrix`."""
    return (matrix + matrix.mT) / 2


class ConditioningResult(NamedTuple):
    """The part of a conditional distribution that does not depend on the given values."""

    regression: RowTransform
    """Maps x − μ in the given coordinates to the shift of the kept coordinates' mean."""
    covariance: Covariance
    """The conditional covariance of the kept coordinates."""
    given_marginal: Covariance | None = None
    """The marginal covariance of the given coordinates, if it was computed as a by-product."""
    loadings: Array = None
    """If available, `regression` as a matrix acting on `Projection.latent` of `given_marginal`."""


class MatrixBatch(PyTree, abc.ABC):
    """A batch of symmetric positive definite matrices Σ, of shape (*batch, dim, dim).

    The stored arrays share one batch shape, and are in the working dtype of their device whatever
    the dtype of the data: a float32 factorization would lose digits that float32 parameters still
    determine. Methods take vectors as `rows` of shape (*batch, n_samples, dim), where any batch
    axis may have length 1.
    """

    @property
    def like(self) -> Array:
        """The first stored array, (*batch, dim, rank), which gives the backend and dtype."""
        return getattr(self, self._first_field)

    @property
    def dim(self) -> int:
        """The number of rows and columns of Σ."""
        return int(self.like.shape[-2])

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch axes."""
        return tuple(self.like.shape[:-2])

    @property
    def rank(self) -> int:
        """The number of stored columns. Most operations cost O(dim × rank) per row."""
        return int(self.like.shape[-1])

    @property
    @abc.abstractmethod
    def logdet(self) -> Array:
        """log det Σ, of shape `batch_shape`."""

    @abc.abstractmethod
    def variance(self) -> Array:
        """Return the diagonal of Σ, of shape (*batch, dim)."""

    @abc.abstractmethod
    def multiply(self, rows: Array) -> Array:
        """Return Σ v for each row v of `rows`."""

    @abc.abstractmethod
    def solve(self, rows: Array) -> Array:
        """Return Σ⁻¹ v for each row v of `rows`."""

    @abc.abstractmethod
    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        """Return a projector for rows of `dtype`, centered on `mean` (..., 1 or n_samples, dim).

        Set `has_shared_rows` if every member of the batch will project the same large set of rows.
        Otherwise, `keep_centered` requests that x − μ be kept as `Projection.centered` where
        `Projection.latent` does not already hold it.
        """

    def check_square_size(self, batch_shape: Shape | None = None) -> None:
        """Raise ValueError if dense matrices exceed both the stored size and `MAX_DENSE_SIZE`.

        Their shape is (*batch_shape, dim, dim), by default with the batch shape of Σ.
        """
        if batch_shape is None:
            batch_shape = self.batch_shape
        shape = (*batch_shape, self.dim, self.dim)
        if math.prod(shape) > math.prod(self.like.shape):
            check_dense_size(shape, "; use variance, solve or marginal instead")

    def make_identity(self) -> Array:
        """Return the dim × dim identity, after checking that a dense result is not too large."""
        self.check_square_size()
        return eye(self.dim, self.like)

    def to_array(self) -> Array:
        """Return Σ as a dense array."""
        return _symmetric_part(self.multiply(self.make_identity()))

    def precision(self) -> Array:
        """Return Σ⁻¹ as a dense array."""
        return _symmetric_part(self.solve(self.make_identity()))

    @abc.abstractmethod
    def cholesky(self) -> Array:
        """Return the lower-triangular root of Σ with a positive diagonal."""

    def broadcast_batch(self, batch_shape: Shape) -> Self:
        """Return these matrices broadcast to `batch_shape`."""
        if batch_shape == self.batch_shape:
            return self
        return self._map_leaves(
            lambda core_ndim, array: broadcast_batch(array, batch_shape, core_ndim)
        )

    def take_members(self, indices: Array) -> Self:
        """Return the matrices at `indices`, an integer array that indexes the flattened batch."""
        xp = get_namespace(self.like)
        batch_size = math.prod(self.batch_shape)

        def take_from_leaf(core_ndim: int, array: Array) -> Array:
            """Select `indices` from `array`, whose last `core_ndim` axes are not batch axes."""
            core_shape = array.shape[array.ndim - core_ndim :]
            return take_index_batch(xp.reshape(array, (batch_size, *core_shape)), indices)

        return self._map_leaves(take_from_leaf)

    def get_member(self, index: int) -> Self:
        """Return the matrices at `index` along the last batch axis."""
        return self._map_leaves(
            lambda core_ndim, array: array[(..., index, *[slice(None)] * core_ndim)]
        )


class SPDMatrix(MatrixBatch):
    """A matrix in one representation, which gives it square roots and factorizations."""

    is_compact: ClassVar[bool] = True
    """Whether the storage is O(dim × rank) rather than O(dim²)."""

    @abc.abstractmethod
    def whiten(self, rows: Array) -> Array:
        """Return W v for each row v of `rows`, where WᵀW = Σ⁻¹. W may have more than `dim` rows."""

    @abc.abstractmethod
    def multiply_root(self, rows: Array) -> Array:
        """Return vᵀR for each row v of `rows`, where RRᵀ = Σ. R may have over `dim` columns."""

    @abc.abstractmethod
    def get_terms(self) -> tuple[Array, Array, Array]:
        """Return F, the diagonal of D, and N, for which Σ = F Fᵀ + D − N Nᵀ."""

    @property
    @abc.abstractmethod
    def precision_diagonal(self) -> Array:
        """The diagonal of Σ⁻¹."""

    @abc.abstractmethod
    def factorize_patterns(self, observed: Array) -> PatternSolver:
        """Factorize Σ for each missing-value pattern in `observed` (..., n_patterns, dim)."""

    @abc.abstractmethod
    def mask(self, observed: Array) -> Any:
        """Return Σ with independent unit variances where `observed` (..., dim) is false."""

    @abc.abstractmethod
    def add_gram(self, root: Array) -> SPDMatrix:
        """Return Σ + R Rᵀ for `root` R, of shape (*batch, dim, m)."""

    @abc.abstractmethod
    def prepend_coordinates(self, lower: Array, loadings: Array) -> SPDMatrix:
        """Return the covariance of (L z, B z + e), for z ~ N(0, I) and e ~ N(0, Σ).

        L is the Cholesky factor `lower` (..., m, m), and B is `loadings` (..., dim, m).
        """

    def squared_mahalanobis(self, rows: Array) -> Array:
        """Return vᵀΣ⁻¹v for each row v of `rows`, which may also be a single vector."""
        if rows.ndim == 1:
            return self.squared_mahalanobis(rows[None, :])[0]
        return squared_norm(self.whiten(rows))

    def estimate_candidate_distances(self, candidates: Array, x: Array, means: Array) -> Array:
        """Return the squared distances (n_groups, n_candidates, n_samples) of groups of samples.

        `candidates` (n_groups, n_candidates) indexes the batch, and `means` has shape (n_groups,
        n_candidates, dim). `x` is (n_groups, n_samples, dim). Both should be relative to an origin
        near the group: an override may work in their dtype without checking for cancellation, so
        the result is only fit for ranking the candidates.
        """
        centered = upcast(x[:, None, ...] - means[..., None, :])
        return self.take_members(candidates).squared_mahalanobis(centered)

    def sum_squared_mahalanobis(self, columns: Array) -> Array:
        """Return tr(CᵀΣ⁻¹C), the sum of `squared_mahalanobis` over `columns` C (..., dim, m)."""
        return sum_last_axis(self.squared_mahalanobis(columns.mT))

    def compute_relative_trace(self, other: SPDMatrix) -> Array:
        """Return tr(Q⁻¹Σ), where Q is `other`, from sums of squared norms.

        Derivation: low-rank-kl.
        """
        factor, diag, negative_factor = self.get_terms()
        trace = other.sum_squared_mahalanobis(factor)
        trace = trace + sum_last_axis(diag * other.precision_diagonal)
        if negative_factor.shape[-1]:
            return trace - other.sum_squared_mahalanobis(negative_factor)
        return trace

    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        return Projector(self, upcast(mean))

    def cholesky(self) -> Array:
        return triangularize(self.multiply_root(self.make_identity()))


class Covariance(MatrixBatch):
    """A matrix that a distribution can hold: it adds sampling, marginals and conditioning."""

    is_singular_allowed: ClassVar = False
    """Whether Σ may be singular. If so, `logdet` and all densities refer to the support."""

    @property
    def support_dim(self) -> Array:
        """The dimension of the support, which is the matrix rank of Σ."""
        return self.dim

    def to_invertible(self, operation: str) -> Covariance:
        """Return these matrices in a structure that has an inverse.

        Raises ValueError, naming `operation`, if any of them is singular.
        """
        return self

    def check_on_support(self, means: Array, squared_distance: Array) -> Array:
        """Return the conditional `means` (..., m), or raise if a given value is off the support.

        Such a value has an infinite `squared_distance` (...). Traced values cannot raise, so their
        means become NaN. No value is off the support of a positive definite covariance.
        """
        return means

    @property
    @abc.abstractmethod
    def structure(self) -> CovarianceStructure:
        """This covariance without any surrogate that supplies its derivatives."""

    @cached_array_property
    def is_differentiated(self) -> bool:
        """Whether a derivative may be taken through its parameters."""
        return any(map(is_differentiated, self._get_leaves()))

    def detach(self) -> CovarianceStructure:
        """Return `structure` as a constant, through which no derivative flows."""
        structure = self.structure
        if not self.is_differentiated:
            return structure
        return structure._map_leaves(lambda _, array: detach(array))

    @abc.abstractmethod
    def apply_differentiable(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Return `function(matrix, *arrays)`, where `matrix` is an `SPDMatrix` that represents Σ.

        The derivatives are correct whichever methods of `matrix` the function calls.
        """

    @cached_array_property
    def is_threadable(self) -> bool:
        """Whether rows are so cheap that threading over blocks is faster than BLAS threading."""
        n_columns = self.rank * math.prod(self.batch_shape)
        is_serial_matmul = (
            self.dim * n_columns * tuning.MIN_STRIP_ROWS <= tuning.MAX_SERIAL_MATMUL_OPS
        )
        return is_serial_matmul or n_columns <= tuning.MAX_THREADED_COLUMNS

    @abc.abstractmethod
    def draw_samples(
        self, generator: RandomGenerator, shape: Shape, mean: Array, out: Array = None
    ) -> Array:
        """Draw samples (*shape, dim) from N(`mean`, Σ), in the dtype of `generator`.

        `shape` is (*batch, n_samples). The samples are written into `out` if it is given.
        """

    @abc.abstractmethod
    def marginal(self, keep: Array) -> Covariance:
        """Return the covariance of the coordinates in `keep`, a NumPy array of indices."""

    @abc.abstractmethod
    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        """Condition the coordinates in `keep` on those in `given`, both NumPy index arrays."""

    def sum_weighted(self, weights: Array) -> Array:
        """Return Σₖ wₖ Σₖ over the last batch axis, densely, for `weights` (..., n_components)."""
        xp = get_namespace(weights)
        dim = self.dim
        n_components = weights.shape[-1]
        matrices = broadcast_batch(
            self.to_array(), broadcast_shapes(self.batch_shape, (n_components,)), 2
        )
        flat_sum = weights[..., None, :] @ xp.reshape(matrices, (*matrices.shape[:-2], dim * dim))
        return xp.reshape(flat_sum, (*flat_sum.shape[:-2], dim, dim))

    def to_array_as(self, dtype: DType) -> Array:
        """Return Σ as a dense array of `dtype`, which may be less precise than the working one."""
        return cast(self.to_array(), dtype)


class CovarianceStructure(SPDMatrix, Covariance):
    """A covariance in one representation: dense, low rank, spiked or semidefinite."""

    has_stable_inverse_gradient: ClassVar = False
    """Whether `solve`, `whiten` and `logdet` have accurate derivatives in all cases."""

    @property
    def has_stable_gradient(self) -> bool:
        """Whether autodiff through this structure's formulas is accurate for every result."""
        return True

    @property
    def structure(self) -> CovarianceStructure:
        return self

    def apply_differentiable(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return function(self, *arrays)

    def get_repr_fields(self) -> dict[str, Any]:
        """Return what the repr of a distribution shows of this structure."""
        return {"rank": self.rank} if self.is_compact else {}

    @property
    def subspace_rank(self) -> int:
        """The dimension of a subspace outside of which Σ is diagonal."""
        return self.rank

    def get_diagonal_part(self) -> Array:
        """Return the diagonal of a diagonal matrix D for which Σ − D has rank at most `rank`."""
        return self.get_terms()[1]

    def get_spanning_rows(self) -> Array:
        """Return rows (*batch, rank, dim) that span the range of Σ minus its diagonal part."""
        return self.like.mT


def recompute_high_leverage(
    diagonal: Array, leverage: Array, rank: int, apply_root: RowTransform
) -> Array:
    """Recompute the entries of `diagonal` (..., dim) that 1 − `leverage` may have made inaccurate.

    Entry i becomes |apply_root(eᵢ)|². The difference cancels where the leverage is near 1.
    Leverages sum to at most `rank`, so the difference is at least 1/2 outside the 2 × `rank`
    largest, and only those are recomputed.
    """
    xp = get_namespace(diagonal)
    dim = diagonal.shape[-1]
    indices = top_k_indices(leverage, 2 * rank)
    block_rows = max(get_block_size(diagonal) // max(1, math.prod(diagonal.shape)), 16)
    for block_slice in split_range(indices.shape[-1], block_rows):
        unit_vectors = one_hot(indices[..., block_slice], dim, diagonal)
        recomputed = (squared_norm(apply_root(unit_vectors))[..., None, :] @ unit_vectors)[
            ..., 0, :
        ]
        diagonal = xp.where(xp.sum(unit_vectors, axis=-2) > 0, recomputed, diagonal)
    return diagonal
