"""Plots of predictions and their intervals along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backend.autodiff import Array
from .._backend.host_transfer import to_host
from .._backend.validation.alignment import Labels, align_arguments, align_last_axis
from .._backend.validation.arrays import check_non_negative
from .._distributions.normals import MvNormal
from ._arguments import (
    Plottable,
    format_name,
    get_or_create_axes,
    parse_probabilities,
    read_distribution,
    read_floats,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


_MAX_TICK_LABELS = 12


def bands(
    prediction: Plottable | tuple[Any, Any],
    x: Any = None,
    probabilities: float | Sequence[float] = (0.5, 0.95),
    *,
    color: ColorType = "C0",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean of n predictions, inside bands that show their equal-tailed intervals.

    The intervals are pointwise. For a mixture they come from its quantiles, so they need not be
    symmetric about the mean. If the mean does not exist, the line is the median.

    Parameters
    ----------
    prediction : Gaussian, StudentT, Mixture or (means, variances)
        Either `dim` 1 and `batch_shape` `(n,)`, as from conditioning on n rows, or `dim` n and no
        batch, as for a curve. A pair of shape `(n,)`, as from `impute`, gets Gaussian bands.
    x : (n,) or (n, 1), optional
        The position of each prediction, in any order. By default 0 to n − 1, labeled with
        the coordinates' names if they have any.
    probabilities : float or sequence of float
        The probability inside each band.
    color : Matplotlib color
    label : str, optional
        The legend label.
    ax : Axes, optional

    Examples
    --------
    >>> from lrdgauss import plot
    >>> x = np.array([[-2.0], [0.0], [2.0]])
    >>> ax = plot.bands(lg.MvNormal([0, 0], [[2, 1], [1, 2]]).condition([0], x), x)
    >>> ax.lines[0].get_ydata().round(3)
    array([-1.,  0.,  1.])
    """
    center, compute_interval, names, is_curve = _parse_prediction(prediction)
    sorted_probabilities = parse_probabilities(probabilities)
    tick_names = names if is_curve and x is None else None
    if is_curve and np.ndim(x) == 1:
        x = align_last_axis("x", x, names)
    x = np.arange(center.size) if x is None else _read_x_values(x)
    if x.shape not in (center.shape, (center.size, 1)):
        raise ValueError(f"x must have shape {center.shape} to match prediction, got {x.shape}")
    order = np.argsort(x.ravel(), kind="stable")
    x = x.ravel()[order]
    ax = get_or_create_axes(ax)
    if tick_names:
        tick_stride = math.ceil(len(tick_names) / _MAX_TICK_LABELS)
        tick_labels = [format_name(name) for name in tick_names[::tick_stride]]
        ax.set_xticks(range(0, len(tick_names), tick_stride), tick_labels)
    elif names and not is_curve:
        ax.set_ylabel(format_name(names[0]))
    for probability in sorted_probabilities:
        lower, upper = (bound.ravel()[order] for bound in compute_interval(probability))
        ax.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0)
    ax.plot(x, center[order], color=color, label=label)
    return ax


def _read_x_values(x: Any) -> Array:
    """Copy `x` to a host array without casting it to float, since Matplotlib also plots dates."""
    return to_host(x) if hasattr(x, "device") else np.asarray(x)


class _PredictionSeries(NamedTuple):
    """A sequence of n univariate predictions, on the host."""

    center: Array
    """(n,): the means, or the medians if a mean does not exist."""
    compute_interval: Callable[[float], Sequence[Array]]
    """Maps a probability to the lower and upper bounds of its equal-tailed intervals."""
    names: Labels
    is_curve: bool
    """Whether the predictions are the coordinates of one distribution, and not a batch."""


def _parse_prediction(prediction: Plottable | tuple[Any, Any]) -> _PredictionSeries:
    """Validate `prediction`, in any form that `bands` accepts, and copy it to the host."""
    if isinstance(prediction, tuple):
        shapes = [tuple(np.shape(array)) for array in prediction]
        if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 1:
            raise ValueError(f"prediction must be means and variances of shape (n,), got {shapes}")
        means, variances = prediction
        # `align_arguments` records here the labels that it finds for the axis "d".
        labels_by_axis: dict[str, Labels] = {}
        aligned = align_arguments(labels_by_axis, means=(means, "d"), variances=(variances, "d"))
        means, variances = (read_floats("prediction", array) for array in aligned)
        check_non_negative("the variances in prediction", variances)

        def compute_interval(probability: float) -> list[Array]:
            """Compute the Gaussian intervals that enclose `probability`."""
            standard_bounds = MvNormal([0], [[1]]).interval(probability)
            return [means + np.sqrt(variances) * z for z in standard_bounds]

        return _PredictionSeries(means, compute_interval, labels_by_axis.get("d"), is_curve=True)
    prediction = read_distribution(prediction, "prediction")
    batch_shape = prediction.batch_shape
    if batch_shape and (len(batch_shape) != 1 or prediction.dim != 1):
        raise ValueError(
            "prediction must have dim 1 and one batch axis, or no batch; "
            f"got dim {prediction.dim} and batch_shape {batch_shape}"
        )
    center = prediction.mean
    if np.isnan(center).any():
        center = prediction.quantile(0.5)
    return _PredictionSeries(
        center.ravel(), prediction.interval, prediction.names, is_curve=not batch_shape
    )
