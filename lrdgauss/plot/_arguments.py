"""Validation and conversion of the arguments that the plots share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .._backend.autodiff import Array
from .._backend.devices import import_optional
from .._backend.host_transfer import to_host
from .._backend.validation.arrays import as_real_array
from .._distributions.gaussian import Gaussian
from .._distributions.mixture import Mixture
from .._distributions.student_t import StudentT

if TYPE_CHECKING:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
else:
    plt = import_optional("matplotlib.pyplot", "plot")

Plottable = Gaussian | StudentT | Mixture


def get_or_create_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure with this `projection` if `ax` is None."""
    return plt.figure().add_subplot(projection=projection) if ax is None else ax


def format_name(name: object) -> str:
    """Escape `name` so that Matplotlib renders it as `str(name)`, never as mathtext.

    Escaping, unlike `parse_math=False`, carries over to new ticks and legends, and does not affect
    a label that the user sets later.
    """
    is_parsed = plt.rcParams["text.parse_math"] or plt.rcParams["text.usetex"]
    return str(name).replace("$", r"\$") if is_parsed else str(name)


def read_floats(name: str, values: Any) -> Array:
    """Copy `values` to a float64 host array. `name` identifies the argument in errors."""
    return to_host(as_real_array(name, values)).astype(float)


def read_distribution[D: Plottable](distribution: D, name: str) -> D:
    """Convert `distribution` to NumPy and float64. `name` identifies the argument in errors."""
    if not isinstance(distribution, Plottable):
        raise TypeError(
            f"{name} must be a Gaussian, StudentT or Mixture, got {type(distribution).__name__}"
        )
    return cast(D, distribution.to("numpy", dtype="float64"))


def parse_probabilities(values: Any, name: str = "probabilities") -> Array:
    """Validate the probabilities `values`, and copy the distinct ones to a sorted host array."""
    probabilities = np.unique(read_floats(name, values))
    if not probabilities.size or not np.all((probabilities > 0) & (probabilities < 1)):
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {values!r}")
    return probabilities


def unwrap_single_component(distribution: Any) -> Any:
    """Return the only component of a one-component mixture, and anything else unchanged."""
    is_single = isinstance(distribution, Mixture) and distribution.weights.shape[-1] == 1
    return distribution.components[0] if is_single else distribution
