"""Plots of bivariate densities."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend.autodiff import Array
from .._backend.validation.alignment import align_last_axis
from .._distributions.gaussian import Gaussian
from .._distributions.mixture import Mixture
from .._distributions.student_t import StudentT
from ._arguments import (
    Plottable,
    format_name,
    get_or_create_axes,
    parse_probabilities,
    read_distribution,
    read_floats,
    unwrap_single_component,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


_N_GRID_POINTS = 201
# The number of standard deviations that a plot shows on each side of a mean.
_N_STDS = 3.5
# The number of draws from which the contour levels are estimated.
_N_DRAWS = 50_000


def contours(
    distribution: Plottable,
    probabilities: float | Sequence[float] = (0.25, 0.5, 0.75, 0.95),
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw contours of the density, each enclosing the highest-density region of a probability.

    The levels are quantiles of the density at 50,000 seeded draws.

    Parameters
    ----------
    distribution : Gaussian, StudentT or Mixture
        In two dimensions, with no batch.
    probabilities : float or sequence of float
        The probability inside each contour.
    ax : Axes, optional
    **style
        Passed to `Axes.contour`.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> ax = plot.contours(lg.MvNormal([0, 0], [[3, -1], [-1, 1]]), [0.5, 0.9])
    >>> len(ax.collections[0].levels)
    2
    """
    distribution = _read_bivariate(distribution)
    sorted_probabilities = parse_probabilities(probabilities)
    draws = distribution.sample(_N_DRAWS, rng=0)
    levels = np.quantile(distribution.logpdf(draws), 1 - sorted_probabilities)
    # The Mahalanobis radius of the outermost contour, for a Gaussian.
    max_radius = np.sqrt(-2 * np.log1p(-sorted_probabilities[-1]))
    x, y = _build_grid(distribution, max(_N_STDS, 0.5 + max_radius))
    default_style: dict[str, Any] = {"linestyles": "solid"}
    if "cmap" not in style:
        default_style["colors"] = "C0"
    ax = get_or_create_axes(ax)
    # The log-density is nearly quadratic, so it interpolates better than the density.
    log_density = distribution.logpdf(np.stack([x, y], axis=-1))
    ax.contour(x, y, log_density, np.unique(levels), **default_style | style)
    return _label_axes(ax, distribution)


def surface(distribution: Plottable, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the density as a three-dimensional surface.

    Parameters
    ----------
    distribution : Gaussian, StudentT or Mixture
        In two dimensions, with no batch.
    ax : Axes, optional
        Must have been created with `projection="3d"`.
    **style
        Passed to `Axes3D.plot_surface`.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> plot.surface(lg.MvNormal([0, 0], np.eye(2))).get_zlabel()
    'density'
    """
    distribution = _read_bivariate(distribution)
    ax_3d: Any = get_or_create_axes(ax, projection="3d")
    if not hasattr(ax_3d, "plot_surface"):
        raise TypeError(f'ax must be made with projection="3d", got {type(ax).__name__}')
    x, y = _build_grid(distribution, _N_STDS)
    density = distribution.pdf(np.stack([x, y], axis=-1))
    default_style = {} if "color" in style else {"cmap": "viridis"}
    ax_3d.plot_surface(x, y, density, **default_style | style)
    ax_3d.set_zlabel("density")
    ax_3d.locator_params(nbins=4)
    return _label_axes(ax_3d, distribution)


def ellipses(
    gaussian: Plottable,
    probabilities: float | Sequence[float] = (0.5, 0.95),
    *,
    principal_axes: bool = True,
    color: ColorType = "C0",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the ellipses that enclose `probabilities`, and the principal axes of the largest.

    The principal axes look perpendicular only after `ax.set_aspect("equal")`.

    Parameters
    ----------
    gaussian : Gaussian, StudentT, or a Mixture with one component
        In two dimensions, with no batch.
    probabilities : float or sequence of float
        The probability inside each ellipse.
    principal_axes : bool
        Whether to draw the principal axes.
    color : Matplotlib color
    label : str, optional
        The legend label.
    ax : Axes, optional

    Examples
    --------
    >>> from lrdgauss import plot
    >>> ax = plot.ellipses(lg.MvNormal([0, 0], [[4, 0], [0, 1]]), 0.95)
    >>> ax.lines[0].get_xydata().max(axis=0).round(2)
    array([4.9 , 2.45])
    """
    gaussian = unwrap_single_component(gaussian)
    if not isinstance(gaussian, Gaussian | StudentT):
        raise TypeError(
            f"gaussian must be a Gaussian or StudentT, got {type(gaussian).__name__}; "
            "for a mixture use components or contours"
        )
    gaussian = _read_bivariate(gaussian, "gaussian")
    sorted_probabilities = parse_probabilities(probabilities)
    ax = get_or_create_axes(ax)
    for probability in sorted_probabilities:
        ellipse = gaussian.ellipse(probability)
        boundary = ellipse.boundary(_N_GRID_POINTS).T
        is_largest = probability == sorted_probabilities[-1]
        ax.fill(*boundary, color=color, alpha=0.1, linewidth=0)
        ax.plot(*boundary, color=color, label=label if is_largest else None)
    if principal_axes:
        # After the loop, `ellipse` is the largest one.
        for semi_axis in (ellipse.axes * ellipse.radii).T:
            endpoints = np.stack([ellipse.center - semi_axis, ellipse.center + semi_axis], axis=-1)
            ax.plot(*endpoints, color=color, linestyle="--", linewidth=1)
    return _label_axes(ax, gaussian)


def joint(
    distribution: Plottable, given: float | None = None, *, ax: Axes | None = None
) -> tuple[Axes, Axes, Axes]:
    """Draw the contours of a joint density, its two marginals, and optionally a conditional.

    Parameters
    ----------
    distribution : Gaussian, StudentT or Mixture
        In two dimensions, with no batch.
    given : float, optional
        A value of the first coordinate. The conditional density of the second is drawn on the
        right.
    ax : Axes, optional
        The axes for the contours, which shrink to make room for the marginals.

    Returns
    -------
    axes : tuple of Axes
        The axes of the contours, of the marginal above them, and of the marginal to their right.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> main, top, right = plot.joint(lg.MvNormal([0, 0], [[2, 1], [1, 2]]), given=1.5)
    >>> [line.get_label() for line in right.lines]
    ['marginal', 'given 1.5']
    """
    from mpl_toolkits.axes_grid1 import make_axes_locatable  # type: ignore[import-untyped]

    distribution = _read_bivariate(distribution)
    conditional = None
    if given is not None:
        given_array = read_floats("given", given)
        if given_array.size != 1 or not np.isfinite(given_array).all():
            raise ValueError(f"given must be one finite number, got {given!r}")
        given = given_array.item()
        conditional = distribution.condition([0], [given])
    ax = contours(distribution, ax=ax)
    divider = make_axes_locatable(ax)
    top_ax = divider.append_axes("top", "22%", pad=0.08, sharex=ax)
    right_ax = divider.append_axes("right", "22%", pad=0.08, sharey=ax)

    x, density = _compute_density_curve(distribution.marginal([0]))
    top_ax.plot(x, density, color="C0")
    top_ax.fill_between(x, density, color="C0", alpha=0.15)
    right_curves = [(distribution.marginal([1]), "C0", "marginal")]
    if given is not None and conditional is not None:
        name_prefix = f"{format_name(distribution.names[0])} = " if distribution.names else ""
        right_curves.append((conditional, "C1", f"given {name_prefix}{given:g}"))
        ax.axvline(given, color="C1", linestyle="--")
    for univariate, color, label in right_curves:
        y, density = _compute_density_curve(univariate)
        right_ax.plot(density, y, color=color, label=label)
        right_ax.fill_betweenx(y, density, color=color, alpha=0.15)
    if given is not None:
        ax.legend(handles=list(right_ax.lines))
    top_ax.set(yticks=[], ylim=(0, None))
    right_ax.set(xticks=[], xlim=(0, None))
    top_ax.tick_params(labelbottom=False)
    right_ax.tick_params(labelleft=False)
    top_ax.spines[["top", "left", "right"]].set_visible(False)
    right_ax.spines[["top", "bottom", "right"]].set_visible(False)
    return ax, top_ax, right_ax


def components(
    mixture: Mixture, X: Any = None, probability: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Draw an ellipse for each component, over samples colored by their most probable component.

    The ellipses are labeled with their weights, for `ax.legend()`.

    Parameters
    ----------
    mixture : Mixture
        In two dimensions, with no batch.
    X : (n_samples, 2), optional
        Samples with missing values are omitted. Labeled columns are aligned with the mixture's
        names.
    probability : float
        The probability that each ellipse encloses under its own component.
    ax : Axes, optional

    Examples
    --------
    >>> from lrdgauss import plot
    >>> mixture = lg.Mixture([1, 3], lg.MvNormal([[0, 0], [5, 1]], np.eye(2)))
    >>> ax = plot.components(mixture, mixture.sample(200, rng=0))
    >>> ax.get_legend_handles_labels()[1]
    ['weight 0.25', 'weight 0.75']
    """
    if not isinstance(mixture, Mixture):
        raise TypeError(
            f"mixture must be a Mixture, such as an estimator's mixture_, "
            f"got {type(mixture).__name__}"
        )
    mixture = _read_bivariate(mixture, "mixture")
    probabilities = parse_probabilities(probability, "probability")
    if X is None:
        samples = np.empty((0, 2))
    else:
        samples = read_floats("X", align_last_axis("X", X, mixture.names))
    if samples.ndim != 2 or samples.shape[1] != 2:
        raise ValueError(f"X must have shape (n_samples, 2), got {samples.shape}")
    samples = samples[np.isfinite(samples).all(axis=1)]
    labels = mixture.responsibilities(samples).argmax(axis=-1)
    ax = get_or_create_axes(ax)
    for k, (weight, component) in enumerate(zip(mixture.weights, mixture.components, strict=True)):
        color = f"C{k}"
        x, y = samples[labels == k].T
        ax.scatter(x, y, s=8, color=color, alpha=0.6, linewidths=0)
        label = f"weight {weight:.2g}"
        ellipses(component, probabilities, principal_axes=False, color=color, label=label, ax=ax)
    return ax


def _label_axes(ax: Axes, distribution: Plottable) -> Axes:
    """Label the x and y axes with the names of `distribution`, if it has any, and return `ax`."""
    if distribution.names:
        xlabel, ylabel = map(format_name, distribution.names)
        ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _read_bivariate[D: Plottable](distribution: D, name: str = "distribution") -> D:
    """Convert `distribution` to NumPy, and check that it is bivariate, unbatched and nonsingular.

    `name` identifies the argument in errors.
    """
    distribution = read_distribution(distribution, name)
    if distribution.dim != 2:
        hint = "; take marginal([i, j]) first" if distribution.dim > 2 else ""
        raise ValueError(f"{name} must have dim 2, got dim {distribution.dim}{hint}")
    if distribution.batch_shape:
        raise ValueError(
            f"{name} must be a single distribution, got batch_shape {distribution.batch_shape}"
        )
    elliptical = distribution._components if isinstance(distribution, Mixture) else distribution
    elliptical._gaussian._covariance.to_invertible("a plot of the density")
    return distribution


def _compute_grid_coordinates(distribution: Plottable, n_stds: float) -> list[Array]:
    """Compute grid positions along each coordinate that resolve every component.

    The positions span `n_stds` standard deviations on each side of a Gaussian component, however
    concentrated or distant it is, and a larger range for a Student-t.
    """
    weights = distribution.weights if isinstance(distribution, Mixture) else np.ones(1)
    component_list = (
        distribution.components if isinstance(distribution, Mixture) else [distribution]
    )
    unit_grid = np.linspace(-1, 1, _N_GRID_POINTS)[:, None]
    component_grids = []
    for component in itertools.compress(component_list, weights > 1e-4 * weights.max()):
        location, scale, df, _ = component._get_univariate_marginals()
        # In two dimensions, this radius encloses the same probability as `n_stds` − 0.5 does for a
        # Gaussian.
        student_radius = 0.0 if df is None else np.sqrt(df * np.expm1((n_stds - 0.5) ** 2 / df))
        radius = np.maximum(n_stds, 1.1 * student_radius)
        component_grids.append(location + scale * np.sinh(unit_grid * np.arcsinh(radius)))
    # Quantiles keep the number of positions fixed, and their density highest near the components.
    quantile_levels = np.linspace(0, 1, _N_GRID_POINTS)
    grid = np.quantile(np.concatenate(component_grids), quantile_levels, axis=0, method="nearest")
    return list(grid.T)


def _build_grid(distribution: Plottable, n_stds: float) -> tuple[Array, ...]:
    """Build the x and y mesh that covers `n_stds` standard deviations around each component."""
    return np.meshgrid(*_compute_grid_coordinates(distribution, n_stds))


def _compute_density_curve(distribution: Plottable) -> tuple[Array, Array]:
    """Return grid positions for a univariate `distribution`, and its density at them."""
    (x,) = _compute_grid_coordinates(distribution, _N_STDS)
    return x, distribution.pdf(x[:, None])
