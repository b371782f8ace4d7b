"""A dense covariance, stored as its Cholesky factor."""

import functools
import math
import operator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._backend import tuning
from ..._backend.arrays import (
    DType,
    Shape,
    cast,
    concat_batched,
    eps,
    eye,
    get_namespace,
    one_hot,
    take,
    zeros,
)
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any, read_max
from ..._backend.linalg import (
    assemble_block_lower,
    cholesky,
    diagonal,
    invert_lower,
    make_diagonal_positive,
    triangularize,
)
from ..._backend.parallel.grouping import take_index_batch
from ..._backend.pytree import cached_array_property
from ..._backend.random import RandomGenerator
from ..._backend.reductions import top_k_indices
from ..._kernels.products import folded_matmul, matmul, multiply_lower_panels, transform_rows
from ..._kernels.rowwise import add_into, squared_norm
from ..accuracy import is_accurate, is_direct_formula_accurate
from ..base import SINGULAR_MESSAGE, ConditioningResult, CovarianceStructure, SPDMatrix
from ..missing import PrecisionPatternSolver, apply_across_patterns
from ..projection import PatternSolver, Projector


class _TriangularFactors(NamedTuple):
    """A Cholesky factor and its inverse."""

    lower: Array
    inverse_lower: Array


class DenseCovariance(CovarianceStructure):
    """Σ = L Lᵀ, where L is `lower`, of shape (*batch, dim, dim).

    Results are computed from square roots, so no step subtracts one covariance from another.
    """

    _fields: ClassVar = {"lower": 2}
    is_compact: ClassVar = False

    def __init__(self, lower: Array) -> None:
        self.lower = self.root = lower

    @classmethod
    def from_root(cls, root: Array) -> DenseCovariance:
        """Construct R Rᵀ from `root` R, of shape (*batch, dim, m) with m ≥ dim."""
        return cls(triangularize(root))

    @staticmethod
    def from_covariance(matrix: SPDMatrix) -> DenseCovariance:
        """Convert `matrix`, of any structure, to a `DenseCovariance`."""
        return matrix if type(matrix) is DenseCovariance else DenseCovariance(matrix.cholesky())

    @classmethod
    def from_root_lazy(cls, root: Array) -> DenseCovariance:
        """Construct R Rᵀ from a square `root` R, which is triangularized only when needed."""
        dense = object.__new__(cls)
        dense.root = root
        return dense

    @cached_array_property
    def lower(self) -> Array:
        """The Cholesky factor L."""
        return triangularize(self.root)

    @cached_array_property
    def root(self) -> Array:
        """A square R with R Rᵀ = Σ."""
        return self.lower

    @property
    def like(self) -> Array:
        return self.root

    def _get_first_leaf(self) -> Any:
        return self.root if "root" in self.__dict__ else super()._get_first_leaf()

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        (lower,) = leaves
        return (make_diagonal_positive(get_namespace(lower).tril(lower)),)

    @cached_array_property
    def is_threadable(self) -> bool:
        return self.dim <= tuning.MAX_THREADED_DENSE_DIM

    @cached_array_property
    def inverse_lower(self) -> Array:
        """L⁻¹. Multiplying by it is faster than solving with L, and as accurate for a norm."""
        return invert_lower(self.lower)

    @cached_array_property
    def condition_number(self) -> float:
        """About 1 / (smallest eigenvalue of the correlation matrix), maximized over the batch.

        Synchronizes with the device, and is infinite under a trace.
        """
        std = get_namespace(self.lower).sqrt(self.variance())
        return read_max(squared_norm(self.inverse_lower * std[..., None, :]), math.inf)

    def check_nonsingular(self, resolution: float, message: str = SINGULAR_MESSAGE) -> None:
        """Raise ValueError(`message`) if a correlation eigenvalue is at most about `resolution`.

        Rounding cannot distinguish such an eigenvalue from zero.
        """
        if read_any(diagonal(self.lower) ** 2 <= resolution * self.variance()) or (
            math.inf > self.condition_number >= 1 / resolution
        ):
            raise ValueError(message)

    @cached_array_property
    def _float32_factors(self) -> _TriangularFactors:
        """L and L⁻¹ for float32 data. L⁻¹ keeps the working dtype if float32 is too inaccurate."""
        float32 = get_namespace(self.lower).float32
        lower = cast(self.lower, float32)
        if is_accurate(10 * math.sqrt(self.condition_number), lower):
            return _TriangularFactors(lower, cast(self.inverse_lower, float32))
        return _TriangularFactors(lower, self.inverse_lower)

    def _get_inverse_lower(self, dtype: DType) -> Array:
        """Return the L⁻¹ to use with data of `dtype`."""
        if dtype == self.lower.dtype:
            return self.inverse_lower
        return self._float32_factors.inverse_lower

    @cached_array_property
    def logdet(self) -> Array:
        """log det Σ, from the diagonal of L.

        Derivation: cholesky.
        """
        xp = get_namespace(self.lower)
        return 2 * xp.sum(xp.log(diagonal(self.lower)), axis=-1)

    def variance(self) -> Array:
        return squared_norm(self.root)

    def get_terms(self) -> tuple[Array, Array, Array]:
        return self.lower, zeros(self.lower.shape[:-1], self.lower), self.lower[..., :0]

    def multiply(self, rows: Array) -> Array:
        return (rows @ self.root) @ self.root.mT

    def solve(self, rows: Array) -> Array:
        if rows.shape[-2] >= tuning.MIN_PRECOMPUTE_ROWS and is_direct_formula_accurate(
            self.condition_number, self.root
        ):
            return matmul(rows, self._precision)
        return self.whiten(rows) @ self.inverse_lower

    @cached_array_property
    def _precision(self) -> Array:
        """Σ⁻¹, cached for `solve` on many rows."""
        return self.precision()

    def whiten(self, rows: Array) -> Array:
        return rows @ self.inverse_lower.mT

    def multiply_root(self, rows: Array) -> Array:
        return matmul(rows, self.root)

    def to_array(self) -> Array:
        return self.root @ self.root.mT

    def mask(self, observed: Array) -> DenseCovariance:
        """Replace the rows of L by independent unit vectors where `observed` is false.

        Derivation: missing-measurement.
        """
        indicator = cast(observed, self.lower.dtype)[..., None]
        root_blocks = [self.lower * indicator, self.make_identity() * (1 - indicator)]
        return DenseCovariance.from_root(concat_batched(root_blocks, -1))

    def prepend_coordinates(self, lower: Array, loadings: Array) -> DenseCovariance:
        """Assemble the joint Cholesky factor from its blocks.

        Derivation: linear-gaussian-joint.
        """
        return DenseCovariance(assemble_block_lower(lower, loadings, self.lower))

    def add_gram_as_array(self, root: Array) -> tuple[Array, float]:
        """Return Σ + R Rᵀ as an array, for `root` R, and an upper bound on its condition number.

        Synchronizes with the device.
        """
        matrix, variance = self._array_and_variance
        total = matmul(root, root.mT) + matrix
        # The sum is at least Σ, so its condition number grows no more than its variances do.
        return total, self.condition_number * read_max(diagonal(total) / variance, math.inf)

    def add_gram(self, root: Array) -> DenseCovariance:
        """Return Σ + R Rᵀ for `root` R, of shape (*batch, dim, m).

        A large, well-conditioned sum is formed and factorized; any other is computed by QR.
        May synchronize with the device.
        """
        if math.prod(root.shape) >= tuning.MIN_GRAM_ROOT_SIZE:
            total, condition_bound = self.add_gram_as_array(root)
            # Below this bound a Cholesky factor exists, and may reveal a lower condition number.
            if condition_bound < eps(root) ** -0.5:
                candidate = DenseCovariance(cholesky(total, SINGULAR_MESSAGE))
                if is_direct_formula_accurate(condition_bound, root) or is_direct_formula_accurate(
                    candidate.condition_number, root
                ):
                    return candidate
        return DenseCovariance.from_root(concat_batched([root, self.root], -1))

    @cached_array_property
    def _array_and_variance(self) -> tuple[Array, Array]:
        """Σ as a dense array, and its diagonal."""
        return self.to_array(), self.variance()

    def precision(self) -> Array:
        """Return Σ⁻¹ = L⁻ᵀL⁻¹.

        Derivation: cholesky.
        """
        return self.inverse_lower.mT @ self.inverse_lower

    @cached_array_property
    def precision_diagonal(self) -> Array:
        return squared_norm(self.inverse_lower.mT)

    def compute_relative_trace(self, other: SPDMatrix) -> Array:
        return other.sum_squared_mahalanobis(self.lower)

    def factorize_patterns(self, observed: Array) -> PatternSolver:
        return DensePatternSolver(self, observed)

    def cholesky(self) -> Array:
        return self.lower

    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        return Projector(self, cast(mean, self._get_inverse_lower(dtype).dtype))

    def squared_mahalanobis(self, rows: Array) -> Array:
        """Return |L⁻¹v|² for each row v of `rows`.

        Derivation: cholesky.
        """
        panels = multiply_lower_panels(self._get_inverse_lower(rows.dtype), rows)
        return functools.reduce(operator.add, map(squared_norm, panels))

    def estimate_candidate_distances(self, candidates: Array, x: Array, means: Array) -> Array:
        """Return |L⁻¹x − L⁻¹μ|². Subtracting last lets a group's candidates share one product.

        Derivation: cholesky.
        """
        inverse_lower = take_index_batch(self._get_inverse_lower(x.dtype), candidates)
        inverse_lower = cast(inverse_lower, x.dtype)
        whitened = transform_rows(inverse_lower, x[:, None, ...])
        whitened -= transform_rows(inverse_lower, means[..., None, :])
        return squared_norm(whitened)

    def draw_samples(
        self, generator: RandomGenerator, shape: Shape, mean: Array, out: Array = None
    ) -> Array:
        """Draw μ + L e for standard normal e.

        Derivation: moments, independent-normals.
        """
        noise = generator.normal((*shape, self.dim))
        lower = self.lower if noise.dtype == self.lower.dtype else self._float32_factors.lower
        if self.dim < tuning.MAX_THREADED_DENSE_DIM:
            # Concatenating the panels would cost more than skipping the zero blocks saves.
            return add_into(folded_matmul(noise, lower.mT), mean, out)
        return add_into(concat_batched(list(multiply_lower_panels(lower, noise)), -1), mean, out)

    def marginal(self, keep: Array) -> DenseCovariance:
        """Return the covariance of the coordinates in `keep`. May synchronize with the device.

        Derivation: marginal, permutation.
        """
        if keep[-1] == keep.size - 1 and not read_any(keep[1:] < keep[:-1]):
            return DenseCovariance(self.lower[..., : keep.size, : keep.size])
        # Forming Σ is several times faster than QR, but amplifies errors by the condition number.
        if 3 * keep.size >= self.dim and is_direct_formula_accurate(
            self.condition_number, self.root
        ):
            matrix, _ = self._array_and_variance
            submatrix = take(take(matrix, keep, -2), keep, -1)
            return DenseCovariance(cholesky(submatrix, SINGULAR_MESSAGE))
        return DenseCovariance.from_root(take(self.root, keep, -2))

    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        """Condition `keep` on `given` through the blocks of one Cholesky factor.

        Derivation: conditional-root.
        """
        # With the given coordinates first, the factor's last block is the conditional's factor.
        lower = self.marginal(np.concatenate([given, keep])).lower
        n_given = given.size
        given_marginal = DenseCovariance(lower[..., :n_given, :n_given])
        gain = lower[..., n_given:, :n_given] @ given_marginal.inverse_lower
        return ConditioningResult(
            regression=lambda rows: transform_rows(gain, rows),
            covariance=DenseCovariance(lower[..., n_given:, n_given:]),
            given_marginal=given_marginal,
            loadings=gain,
        )


class DensePatternSolver(PrecisionPatternSolver):
    """Factorizes each pattern's block of Σ⁻¹, padded with the identity to a common size.

    That size, `max_missing`, is the largest number of missing values in a pattern. Reading it
    synchronizes with the device.
    """

    def __init__(self, covariance: DenseCovariance, observed: Array) -> None:
        xp = get_namespace(observed)
        dim = covariance.dim
        missing = cast(~observed, covariance.lower.dtype)
        max_missing = max(1, int(read_max(xp.sum(missing, axis=-1), dim)))
        self._missing_one_hot = (
            one_hot(top_k_indices(missing, max_missing), dim, missing) * missing[..., None, :]
        )
        root = apply_across_patterns(covariance.whiten, self._missing_one_hot)
        padding = eye(max_missing, missing) * (
            1 - xp.sum(self._missing_one_hot, axis=-1, keepdims=True)
        )
        if is_accurate(10 * covariance.condition_number, root):
            missing_precision = DenseCovariance(
                cholesky(root @ root.mT + padding, SINGULAR_MESSAGE)
            )
            n_newton_steps = 1
        else:
            missing_precision = DenseCovariance.from_root(concat_batched([root, padding], -1))
            n_newton_steps = 3
        super().__init__(covariance, missing_precision, n_newton_steps)

    def _solve_missing(self, rows: Array) -> Array:
        return (
            self._missing_precision.solve(rows @ self._missing_one_hot.mT) @ self._missing_one_hot
        )

    def compute_conditional_roots(self) -> Array:
        """Return R for which RᵀR is the conditional covariance of the missing values.

        R has shape (*batch, n_patterns, max_missing, dim).
        """
        return self._missing_precision.whiten(self._missing_one_hot.mT).mT

    def conditional_variance(self) -> Array:
        return squared_norm(self.compute_conditional_roots().mT)
