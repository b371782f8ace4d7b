"""The record through which other layers read and build a mixture's components."""

from typing import NamedTuple

from .._backend.arrays import get_namespace
from .._backend.autodiff import Array
from .._covariance.base import Covariance
from .._covariance.density_generators import StudentDensityGenerator
from .gaussian import Gaussian
from .student_t import StudentT


class ComponentParameters[C: Covariance](NamedTuple):
    """The parameters of K components, as a fit produces them.

    They omit the per-row `scale` that a Student-t acquires from conditioning.
    """

    mean: Array
    """(..., K, dim)."""
    covariance: C
    """Its batch shape broadcasts to (..., K). For a Student-t, it is the scale matrix."""
    df: Array = None
    """(..., K) degrees of freedom, or None for Gaussian components."""

    def to_gaussian(self) -> Gaussian:
        """Build the batch of Gaussians with this mean and covariance, ignoring `df`."""
        return Gaussian._from_params(self.mean, self.covariance)

    def to_distribution(self) -> Gaussian | StudentT:
        """Build the components as one distribution of batch shape (..., K)."""
        if self.df is None:
            return self.to_gaussian()
        unit_scale = get_namespace(self.df).ones_like(self.df)
        density_generator = StudentDensityGenerator(self.df, unit_scale)
        return StudentT._from_params(self.to_gaussian(), density_generator)
