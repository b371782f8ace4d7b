"""Plots of distributions and fits, drawn with Matplotlib.

Each function takes a distribution on any backend, draws on the axes `ax` or on a new figure, and
returns the axes, labeled with the distribution's names if it has any. For more than two dimensions,
plot `distribution.marginal([i, j])`.
"""

from ._densities import components, contours, ellipses, joint, surface
from ._fits import convergence, loadings, selection
from ._predictions import bands

__all__ = [
    "bands",
    "components",
    "contours",
    "convergence",
    "ellipses",
    "joint",
    "loadings",
    "selection",
    "surface",
]
