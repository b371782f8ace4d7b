"""Plots of a fit: its loadings, its convergence and its hyperparameter selection."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from .._distributions.normals import LRDMvNormal
from .._distributions.student_t import StudentT
from ._arguments import (
    Plottable,
    format_name,
    get_or_create_axes,
    read_distribution,
    unwrap_single_component,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .._fitting.estimators.mixtures import MixtureEstimator

_MAX_TICK_LABELS = 60


def loadings(model: Plottable, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the correlation of each coordinate with each factor, as a heatmap from −1 to 1.

    Parameters
    ----------
    model : LRDMvNormal, a StudentT over one, or a Mixture with one such component
        With no batch. Its names label the rows, with at most 60 tick labels.
    ax : Axes, optional
    **style
        Passed to `Axes.imshow`.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> ax = plot.loadings(lg.LRDMvNormal({"tall": 0, "heavy": 0}, [[3], [40]], [16, 900]))
    >>> ax.images[0].get_array().tolist(), ax.get_yticklabels()[0].get_text()
    ([[0.6], [0.8]], 'tall')
    """
    model = unwrap_single_component(read_distribution(model, "model"))
    gaussian = model.gaussian if isinstance(model, StudentT) else model
    if not isinstance(gaussian, LRDMvNormal) or not gaussian.rank or gaussian.batch_shape:
        raise ValueError(f"model must be one low-rank distribution of rank 1 or more, got {model}")
    ax = get_or_create_axes(ax)
    color_scale = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
    default_style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", **color_scale}
    image = ax.imshow(gaussian._standardize_loadings(), **default_style | style)
    ax.figure.colorbar(image, ax=ax, label="standardized loading")
    ax.set_xlabel("factor")
    ax.locator_params(integer=True, min_n_ticks=1)
    if gaussian.names:
        tick_stride = math.ceil(gaussian.dim / _MAX_TICK_LABELS)
        labels = [format_name(name) for name in gaussian.names[::tick_stride]]
        ax.set_yticks(range(0, gaussian.dim, tick_stride), labels)
    return ax


def convergence(estimator: MixtureEstimator, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the objective of a fitted estimator after each EM iteration.

    Parameters
    ----------
    estimator : EM, FactorEM or PCAEM
    ax : Axes, optional
    **style
        Passed to `Axes.plot`.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> fitted = lg.EM(2, random_state=0).fit([[0], [1], [2], [100], [101], [102]])
    >>> len(plot.convergence(fitted).lines[0].get_ydata()) == fitted.n_iter_
    True
    """
    if not hasattr(estimator, "history_"):
        raise TypeError(f"estimator must be a fitted EM, FactorEM or PCAEM, got {estimator!r}")
    history = estimator.history_
    ax = get_or_create_axes(ax)
    style.setdefault("marker", ".")
    ax.plot(np.arange(1, len(history) + 1), history, **style)
    ax.set(xlabel="iteration", ylabel="objective (nats per sample)")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def selection(
    estimator: MixtureEstimator, option: str | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw the held-out score of each trial against the value of an "auto" option.

    A line joins the best trial at each value, and a dashed line marks the selected value.

    Parameters
    ----------
    estimator : EM, FactorEM or PCAEM
    option : "n_components", "rank" or "shrinkage", optional
        The option on the x axis. By default the first of these that the trials varied.
    ax : Axes, optional
    **style
        Passed to `Axes.plot` for the line.

    Examples
    --------
    >>> from lrdgauss import plot
    >>> from sklearn.datasets import load_wine
    >>> plot.selection(lg.EM("auto", random_state=0).fit(load_wine().data)).get_xlabel()
    'n_components'
    """
    if not hasattr(estimator, "trials_"):
        raise TypeError(f"estimator must be a fitted EM, FactorEM or PCAEM, got {estimator!r}")
    trials = estimator.trials_
    varied_options = [
        name
        for name in ("n_components", "rank", "shrinkage")
        if len({trial[name] for trial in trials}) > 1
    ]
    if not varied_options:
        raise ValueError(
            "estimator has no trials that vary n_components, rank or shrinkage: these options "
            "were fixed, or there were enough samples to fit without a search"
        )
    option = option or varied_options[0]
    if option not in varied_options:
        raise ValueError(
            f"option must be one of those that were varied, {varied_options}, got {option!r}"
        )
    values = np.array([trial[option] for trial in trials])
    scores = np.array([trial["score"] for trial in trials])
    unique_values = np.unique(values)
    best_scores = np.array([scores[values == value].max() for value in unique_values])
    ax = get_or_create_axes(ax)
    [line] = ax.plot(unique_values, best_scores, **{"marker": "o", **style})
    ax.scatter(values, scores, s=8, color=line.get_color(), alpha=0.4)
    ax.axvline(getattr(estimator, f"{option}_"), color=line.get_color(), linestyle="--")
    if option == "shrinkage":
        ax.set_xscale("symlog", linthresh=unique_values[unique_values > 0][0])
    else:
        ax.locator_params(axis="x", integer=True)
    # A degenerate trial can score thousands of nats lower, and would flatten all the others.
    max_score = best_scores.max()
    y_range = 4 * (max_score - np.median(best_scores))
    if 0 < y_range < max_score - scores.min():
        ax.set_ylim(max_score - y_range, max_score + y_range / 20)
    ax.set(xlabel=option, ylabel="held-out score (nats per sample)")
    return ax
