"""A covariance that is diagonal outside a small subspace, and arbitrary within it."""

import math
from typing import Any, ClassVar

import numpy as np

from ..._backend.arrays import (
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    concat_batched,
    differentiable_abs,
    eps,
    eye,
    get_namespace,
    sum_last_axis,
    take,
    zeros,
)
from ..._backend.autodiff import Array, detach
from ..._backend.host_transfer import read_max
from ..._backend.linalg import diagonal, invert_lower, thin_qr, triangularize
from ..._backend.pytree import cached_array_property
from ..._backend.random import RandomGenerator
from ..._kernels.rowwise import add_into, squared_norm
from ..base import (
    ConditioningResult,
    CovarianceStructure,
    RowTransform,
    SPDMatrix,
    recompute_high_leverage,
)
from ..missing import PrecisionPatternSolver, apply_across_patterns
from ..projection import PatternSolver
from .dense import DenseCovariance


class SpikedCovariance(CovarianceStructure):
    """Σ = S (I − U Uᵀ + U C Uᵀ) S, for diagonal S, orthonormal U and a small dense C.

    S is `scale` (*batch, dim), U is `basis` (*batch, dim, rank), and C is `subspace_covariance`.

    Unlike F Fᵀ + D, this can have *less* variance than its diagonal part along some directions, as
    the posterior after a measurement does. C is stored as a square root, so no variance is computed
    by subtraction. Most operations choose a subspace that contains the non-diagonal part of the
    result, and use dense formulas there.
    """

    _fields: ClassVar = {"basis": 2, "scale": 1, "subspace_covariance": 0}
    has_stable_inverse_gradient: ClassVar = True
    basis: Array
    scale: Array
    subspace_covariance: DenseCovariance

    def __init__(self, basis: Array, scale: Array, subspace_covariance: DenseCovariance) -> None:
        batch_shape = broadcast_shapes(
            basis.shape[:-2], scale.shape[:-1], subspace_covariance.batch_shape
        )
        self._set_fields(
            broadcast_batch(basis, batch_shape, 2),
            broadcast_batch(scale, batch_shape, 1),
            subspace_covariance.broadcast_batch(batch_shape),
        )

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        basis, scale, subspace_covariance = leaves
        basis, upper = thin_qr(basis)
        basis = get_namespace(basis).where(diagonal(upper)[..., None, :] < 0, -basis, basis)
        return basis, differentiable_abs(scale), subspace_covariance

    @property
    def has_stable_gradient(self) -> bool:
        return False  # A new basis has no derivative where the directions that it spans coincide.

    def get_terms(self) -> tuple[Array, Array, Array]:
        columns = self.get_spanning_rows().mT
        return columns @ self.subspace_covariance.lower, self.scale**2, columns

    @classmethod
    def from_covariance(cls, covariance: Any, rows: Array = None) -> SpikedCovariance:
        """Convert a compact `covariance` to a `SpikedCovariance`.

        If `rows` A (..., m, dim) is given, the subspace gains m dimensions, so that the coordinates
        of x in it determine A x.
        """
        spiked: SpikedCovariance = covariance.to_spiked()
        if rows is None:
            return spiked
        scale = spiked.scale
        rank = spiked.rank
        basis, upper = thin_qr(concat_batched([spiked.basis, rows.mT * scale[..., None]], -1))
        # The first columns span the old subspace. The rest lie outside it, with unit variance.
        root_blocks = [
            upper[..., :rank] @ spiked.subspace_covariance.lower,
            eye(basis.shape[-1], basis)[:, rank:],
        ]
        return cls(basis, scale, DenseCovariance.from_root(concat_batched(root_blocks, -1)))

    def extend_subspace(self, rows: Array) -> SpikedCovariance:
        """Return this matrix over a subspace that also determines A x, for `rows` A (..., m, dim).

        The rank grows by the numerical rank of A S outside the subspace, maximized over the batch.
        Reading it synchronizes with the device. It grows by m under a trace, where a shape cannot
        depend on values.
        """
        xp = get_namespace(rows)
        n_rows = rows.shape[-2]
        scaled = detach(rows * self.scale[..., None, :])
        max_abs = xp.max(xp.abs(scaled), axis=-1, keepdims=True)
        scaled = scaled / xp.where(max_abs > 0, max_abs, 1.0)  # Its squares cannot overflow.
        norms = xp.where(max_abs > 0, xp.sqrt(squared_norm(scaled))[..., None], 1.0)
        residual = detach(self.project_complement(scaled / norms))
        _, singular_values, combinations = xp.linalg.svd(thin_qr(residual.mT)[1])
        is_new = singular_values > 16 * eps(rows) * math.sqrt(n_rows)
        n_new = int(read_max(sum_last_axis(cast(is_new, rows.dtype)), n_rows))
        if n_new == n_rows:
            return SpikedCovariance.from_covariance(self, rows)
        new_rows = combinations[..., :n_new, :] @ residual / self.scale[..., None, :]
        return SpikedCovariance.from_covariance(self, new_rows if n_new else None)

    def align_basis(self, rows: Array) -> SpikedCovariance:
        """Return this matrix in a basis that starts with the directions of `rows` (..., m, dim).

        A precise measurement of `rows` then shrinks the first rows of C without cancellation.
        """
        coordinates = detach(self.get_spanning_rows() @ rows.mT)
        rotation = thin_qr(concat_batched([coordinates, eye(self.rank, rows)], -1))[0]
        subspace_covariance = DenseCovariance.from_root(rotation.mT @ self.subspace_covariance.root)
        return SpikedCovariance(self.basis @ rotation, self.scale, subspace_covariance)

    def to_spiked(self) -> SpikedCovariance:
        """Return `self`, which is already spiked."""
        return self

    def project_complement(self, rows: Array) -> Array:
        """Return (I − U Uᵀ) v for each row v of `rows`. A second pass removes rounding error."""
        for _ in range(2):
            rows = rows - (rows @ self.basis) @ self.basis.mT
        return rows

    def get_spanning_rows(self) -> Array:
        """Return (S U)ᵀ, which maps rows of subspace coordinates to rows of x − μ."""
        return self.basis.mT * self.scale[..., None, :]

    @cached_array_property
    def logdet(self) -> Array:
        """log det Σ = 2 log det S + log det C.

        Derivation: spiked-structure.
        """
        xp = get_namespace(self.scale)
        return 2 * xp.sum(xp.log(self.scale), axis=-1) + self.subspace_covariance.logdet

    def compute_complement_diagonal(self) -> Array:
        """Return the diagonal of I − U Uᵀ."""
        leverage = squared_norm(self.basis)
        return recompute_high_leverage(1 - leverage, leverage, self.rank, self.project_complement)

    def variance(self) -> Array:
        subspace_term = squared_norm(self.subspace_covariance.multiply_root(self.basis))
        return (subspace_term + self.compute_complement_diagonal()) * self.scale**2

    @cached_array_property
    def precision_diagonal(self) -> Array:
        subspace_term = squared_norm(self.subspace_covariance.whiten(self.basis))
        return (subspace_term + self.compute_complement_diagonal()) / self.scale**2

    def get_diagonal_part(self) -> Array:
        return self.scale**2  # Avoids the matrix products of `get_terms`.

    def _apply_symmetric(
        self, rows: Array, scale: Array, subspace_transform: RowTransform
    ) -> Array:
        """Multiply `rows` by S (I − U Uᵀ + U M Uᵀ) S, for `scale` S and `subspace_transform` M."""
        rows = rows * scale[..., None, :]
        subspace_term = subspace_transform(rows @ self.basis) @ self.basis.mT
        return (self.project_complement(rows) + subspace_term) * scale[..., None, :]

    def _apply_root(self, rows: Array, scale: Array, subspace_transform: RowTransform) -> Array:
        """Multiply `rows` by S [U R, I − U Uᵀ], for `scale` S and `subspace_transform` R."""
        rows = rows * scale[..., None, :]
        return concat_batched(
            [subspace_transform(rows @ self.basis), self.project_complement(rows)], -1
        )

    def multiply(self, rows: Array) -> Array:
        return self._apply_symmetric(rows, self.scale, self.subspace_covariance.multiply)

    def solve(self, rows: Array) -> Array:
        """Return Σ⁻¹ v for each row v of `rows`. Σ⁻¹ is spiked too, with S⁻¹ and C⁻¹.

        Derivation: spiked-structure.
        """
        return self._apply_symmetric(rows, 1 / self.scale, self.subspace_covariance.solve)

    def multiply_root(self, rows: Array) -> Array:
        """Multiply `rows` by the root S [U R, I − U Uᵀ] of Σ, where R Rᵀ = C.

        Derivation: spiked-structure.
        """
        return self._apply_root(rows, self.scale, self.subspace_covariance.multiply_root)

    def whiten(self, rows: Array) -> Array:
        return self._apply_root(rows, 1 / self.scale, self.subspace_covariance.whiten)

    def draw_samples(
        self, generator: RandomGenerator, shape: Shape, mean: Array, out: Array = None
    ) -> Array:
        """Draw μ + S (I − U Uᵀ + U L Uᵀ) e, for standard normal e and L Lᵀ = C.

        Derivation: spiked-structure.
        """
        noise = generator.normal((*shape, self.dim))
        upcast_noise = cast(noise, self.scale.dtype)
        subspace_samples = (upcast_noise @ self.basis) @ self.subspace_covariance.lower.mT
        samples = (
            self.project_complement(upcast_noise) + subspace_samples @ self.basis.mT
        ) * self.scale[..., None, :]
        return add_into(cast(samples, noise.dtype), mean, out)

    def marginal(self, keep: Array) -> CovarianceStructure:
        """Return the covariance of the coordinates in `keep`, as a dense one if that is smaller.

        Derivation: spiked-marginal.
        """
        basis, kept_rows = thin_qr(take(self.basis, keep, -2))
        dropped_rows = take(self.basis, _get_complement_indices(keep, self.dim), -2)
        if dropped_rows.shape[-2] > self.rank:
            dropped_rows = thin_qr(detach(dropped_rows))[0].mT @ dropped_rows
        # Rotating the kept and the dropped coordinates separately gives a small spiked matrix,
        # whose leading block is the new C.
        rotated_basis = concat_batched([kept_rows, dropped_rows], -2)
        identity = eye(rotated_basis.shape[-2], rotated_basis)
        reduced = SpikedCovariance(rotated_basis, diagonal(identity), self.subspace_covariance)
        subspace_covariance = DenseCovariance.from_root(
            reduced.multiply_root(identity[: basis.shape[-1], :])
        )
        return SpikedCovariance(
            basis, take(self.scale, keep, -1), subspace_covariance
        ).densify_if_smaller()

    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        """Condition `keep` on `given` by least squares in the subspace.

        Derivation: conditional, spiked-structure.
        """
        # The conditional mean of all other coordinates minimizes the whitened norm of x − μ. The
        # triangular factor of that least-squares problem is a root of the new C⁻¹.
        other_indices = _get_complement_indices(given, self.dim)
        scale = take(self.scale, other_indices, -1)
        basis, _ = thin_qr(take(self.basis, other_indices, -2))
        directions = _scatter_columns(basis.mT * scale[..., None, :], other_indices, self.dim)
        whitened_basis, upper = thin_qr(self.whiten(directions).mT)
        root = invert_lower(upper.mT).mT
        covariance = SpikedCovariance(basis, scale, DenseCovariance(triangularize(root)))
        keep_within_others = np.searchsorted(other_indices, keep)
        loadings = take(covariance.get_spanning_rows().mT, keep_within_others, -2) @ root

        def apply_regression(rows: Array) -> Array:
            """Map `rows` of x − μ in `given` to the shift of the mean in `keep`."""
            whitened = self.whiten(_scatter_columns(rows, given, self.dim))
            return -(whitened @ whitened_basis) @ loadings.mT

        if np.array_equal(other_indices, keep):
            return ConditioningResult(apply_regression, covariance.densify_if_smaller())
        return ConditioningResult(apply_regression, covariance.marginal(keep_within_others))

    def mask(self, observed: Array) -> DenseCovariance:
        return DenseCovariance.from_covariance(self).mask(observed)

    def add_gram(self, root: Array) -> DenseCovariance:
        return DenseCovariance.from_covariance(self).add_gram(root)

    def prepend_coordinates(self, lower: Array, loadings: Array) -> DenseCovariance:
        return DenseCovariance.from_covariance(self).prepend_coordinates(lower, loadings)

    def factorize_patterns(self, observed: Array) -> PatternSolver:
        return _SpikedPatternSolver(self, observed)

    def compute_relative_trace(self, other: SPDMatrix) -> Array:
        """Return tr(Q⁻¹Σ) for `other` Q, splitting each matrix into subspace and complement.

        Derivation: spiked-trace.
        """
        if not other.is_compact:
            return _squared_frobenius_norm(
                self.multiply_root(other.whiten(other.make_identity()).mT)
            )
        q = SpikedCovariance.from_covariance(other)
        scale_ratio = (self.scale / q.scale)[..., None, :]
        subspace_term = _squared_frobenius_norm(
            q.whiten(self.subspace_covariance.lower.mT @ self.get_spanning_rows())
        )
        q_subspace_term = _squared_frobenius_norm(
            self.project_complement(
                (q.subspace_covariance.inverse_lower @ q.basis.mT) * scale_ratio
            )
        )
        q_complement_term = sum_last_axis(
            scale_ratio[..., 0, :] ** 2 * q.compute_complement_diagonal()
        )
        overlap = _squared_frobenius_norm(q.project_complement(self.basis.mT * scale_ratio))
        return subspace_term + q_subspace_term + q_complement_term - overlap

    def densify_if_smaller(self) -> CovarianceStructure:
        """Return a `DenseCovariance` if `rank` is at least `dim` / 2, and otherwise `self`."""
        return DenseCovariance(self.cholesky()) if 2 * self.rank >= self.dim else self


class _SpikedPatternSolver(PrecisionPatternSolver):
    """Factorizes the spiked matrix that is Σ⁻¹ on the missing values and the identity elsewhere."""

    def __init__(self, covariance: SpikedCovariance, observed: Array) -> None:
        xp = get_namespace(observed)
        scale = covariance.scale[..., None, :]
        self._missing = cast(~observed, scale.dtype)[..., None, :]
        basis = thin_qr(covariance.basis[..., None, :, :] * self._missing.mT)[0]
        whitened_basis = apply_across_patterns(
            covariance.whiten, basis.mT * self._missing * scale[..., None, :]
        )
        subspace_precision = DenseCovariance.from_root(
            concat_batched([whitened_basis, basis.mT * (1 - self._missing)], -1)
        )
        self._spiked_precision = SpikedCovariance(
            basis, xp.where(observed, 1.0, 1 / scale), subspace_precision
        )
        super().__init__(covariance, self._spiked_precision, n_newton_steps=3)

    def _solve_missing(self, rows: Array) -> Array:
        return self._missing_precision.solve(rows * self._missing) * self._missing

    def conditional_variance(self) -> Array:
        return self._spiked_precision.precision_diagonal * self._missing[..., 0, :]


def _squared_frobenius_norm(matrix: Array) -> Array:
    """Return the sum of the squared entries of each matrix in `matrix`."""
    return sum_last_axis(squared_norm(matrix))


def _get_complement_indices(indices: Array, dim: int) -> Array:
    """Return the indices in range(`dim`) that are not in `indices`, in ascending order."""
    return np.delete(np.arange(dim), indices)


def _scatter_columns(rows: Array, indices: Array, dim: int) -> Array:
    """Return rows of length `dim` that hold `rows` at `indices` and zeros elsewhere."""
    source_indices = np.full(dim, indices.size)
    source_indices[indices] = np.arange(indices.size)
    return take(concat_batched([rows, zeros((*rows.shape[:-1], 1), rows)], -1), source_indices, -1)
