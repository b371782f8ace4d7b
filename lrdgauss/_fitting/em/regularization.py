"""The ridge that is added to the diagonal of every fitted covariance, and its scales."""

from typing import NamedTuple

from ..._backend.arrays import get_namespace
from ..._backend.autodiff import Array

SHRINKAGE_TARGETS = ("diagonal", "isotropic")


class VarianceScales(NamedTuple):
    """The reference variances of each column. Each field is (..., dim)."""

    within_cluster: Array
    """The variance within a typical cluster."""
    floor: Array
    """The minimum variance of a fitted component."""
    quantization: Array = None
    """The variance of the data's rounding error, or None if the data are not quantized."""

    def compute_ridge(self, fraction: float, target: str) -> Array:
        """Compute the variance of the noise that the fit assumes in each sample, or None if zero.

        It is the quantization variance plus `fraction` of the within-cluster variance. The latter
        is averaged over the columns if `target` is "isotropic".

        Derivation: shrinkage-target.
        """
        if not fraction:
            return self.quantization
        variance = self.within_cluster
        if target == "isotropic":
            xp = get_namespace(variance)
            variance = xp.ones_like(variance) * xp.mean(variance, axis=-1, keepdims=True)
        ridge = fraction * variance
        return ridge if self.quantization is None else ridge + self.quantization
