"""The operations that act directly on the terms of Σ = F Fᵀ + D − N Nᵀ."""

import abc

from ..._backend.arrays import cast, concat_batched, get_namespace, zeros
from ..._backend.autodiff import Array
from ..._backend.linalg import assemble_block_lower
from ..base import SPDMatrix
from .dense import DenseCovariance


class LowRankTerms(SPDMatrix):
    """A matrix that stores the result of `get_terms`, so that operations can keep it low rank.

    A result is dense only if its rank would reach `dim`.
    """

    @abc.abstractmethod
    def with_terms(self, factor: Array, diag: Array, negative_factor: Array) -> LowRankTerms:
        """Return F Fᵀ + D − N Nᵀ in this structure, for terms like those of `get_terms`."""

    def mask(self, observed: Array) -> LowRankTerms:
        """Zero the rows of F and N, and set D to 1, where `observed` is false.

        Derivation: missing-measurement.
        """
        factor, diag, negative_factor = self.get_terms()
        indicator = cast(observed, diag.dtype)[..., None]
        masked_diag = get_namespace(diag).where(observed, diag, 1.0)
        return self.with_terms(factor * indicator, masked_diag, negative_factor * indicator)

    def add_gram(self, root: Array) -> SPDMatrix:
        if root.shape[-1] + self.rank >= self.dim:
            return DenseCovariance.from_covariance(self).add_gram(root)
        factor, diag, negative_factor = self.get_terms()
        return self.with_terms(concat_batched([root, factor], -1), diag, negative_factor)

    def prepend_coordinates(self, lower: Array, loadings: Array) -> SPDMatrix:
        """Add z to the factors. The new coordinates have no noise.

        Derivation: linear-gaussian-joint.
        """
        n_new = lower.shape[-1]
        if n_new + self.rank >= self.dim:
            return DenseCovariance.from_covariance(self).prepend_coordinates(lower, loadings)
        factor, diag, negative_factor = self.get_terms()
        return self.with_terms(
            assemble_block_lower(lower, loadings, factor),
            concat_batched([zeros((n_new,), lower), diag], -1, core_ndim=1),
            concat_batched([zeros((n_new, negative_factor.shape[-1]), lower), negative_factor], -2),
        )
