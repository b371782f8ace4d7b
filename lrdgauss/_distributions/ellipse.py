"""The ellipsoid that contains a given probability of a Gaussian or Student-t distribution."""

import math
from typing import NamedTuple

from .._backend.arrays import get_device, get_namespace
from .._backend.autodiff import Array
from .._backend.devices import backend_context
from .._backend.validation.arrays import as_integer
from .._kernels.products import matmul


class Ellipse(NamedTuple):
    """A level set of a Gaussian's density: an ellipse in two dimensions, an ellipsoid in more."""

    center: Array
    """The mean, of shape `(..., dim)`."""
    radii: Array
    """The half-lengths of the axes, longest first, of shape `(..., dim)`."""
    axes: Array
    """Unit vectors along the axes, in the columns of `(..., dim, dim)`."""

    @property
    def angle(self) -> Array:
        """The direction of the major axis in radians, counterclockwise from coordinate 0."""
        self._check_planar("angle")
        with backend_context(self.axes):
            return get_namespace(self.axes).atan2(self.axes[..., 1, 0], self.axes[..., 0, 0])

    def boundary(self, count: int = 200) -> Array:
        """A closed outline of `count` points, of shape `(..., count, 2)`."""
        # Derivation: eigen.
        self._check_planar("boundary")
        n_points = as_integer("count", count, 2)
        xp = get_namespace(self.axes)
        with backend_context(self.axes):
            angles = xp.linspace(
                0, 2 * math.pi, n_points, dtype=self.axes.dtype, device=get_device(self.axes)
            )
            unit_circle = xp.stack([xp.cos(angles), xp.sin(angles)], axis=-1)
            offsets = matmul(unit_circle * self.radii[..., None, :], self.axes.mT)
            return self.center[..., None, :] + offsets

    def _check_planar(self, attribute: str) -> None:
        """Raise unless `dim` is 2. The message names the `attribute` that requires it."""
        dim = self.center.shape[-1]
        if dim != 2:
            raise ValueError(
                f"Ellipse.{attribute} requires 2 dimensions, got dim={dim}; "
                "select two coordinates with marginal([i, j])"
            )
