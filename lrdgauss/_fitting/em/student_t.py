"""The parts of the E-step and the M-step that are specific to Student-t components."""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import clip_min, from_host, get_namespace, sum_last_axis
from ..._backend.autodiff import Array
from ..._covariance.density_generators import StudentDensityGenerator
from ..._covariance.projection import Projection
from .family import split_by_model

INITIAL_DF = 8.0
_MIN_DF = 0.5
# The relative step in 1 / df for the central differences of the log-likelihood.
_FINITE_DIFFERENCE_STEP = 0.02


class StudentStatistics(NamedTuple):
    """Sums over samples, weighted by the unscaled responsibilities. They add across blocks."""

    weight: Array
    """(K,): the sum of the responsibilities."""
    finite_differences: Array
    """(K, 2): the change in log-density if 1 / df increases, and if it decreases, by one step.

    The shape is (K, 0) if `df` is fixed.
    """


def compute_log_densities(projection: Projection, df: Array, perturb_df: bool) -> Array:
    """Compute the log-densities (1, K, n) at `df` (K,).

    If `perturb_df`, the result is (3, K, n), and adds those with 1 / df increased and decreased.
    """
    multipliers = [1.0]
    if perturb_df:
        multipliers += [1 + _FINITE_DIFFERENCE_STEP, 1 - _FINITE_DIFFERENCE_STEP]
    df_values = df[:, None] / from_host(np.array(multipliers), df, df.dtype)[:, None, None]
    return StudentDensityGenerator(df_values).logpdf(projection)


def scale_responsibilities(
    projection: Projection, df: Array, log_densities: Array, responsibilities: Array
) -> tuple[Array, StudentStatistics]:
    """Multiply `responsibilities` (K, n) by each sample's expected precision, low for an outlier.

    Also returns the `StudentStatistics`, from the `log_densities` of `compute_log_densities`.

    Derivation: student-weights.
    """
    finite_differences = sum_last_axis(
        (log_densities[1:, ...] - log_densities[:1, ...]) * responsibilities
    ).mT
    statistics = StudentStatistics(sum_last_axis(responsibilities), finite_differences)
    precision = (df[:, None] + projection.n_observed) / (df[:, None] + projection.squared_distance)
    return responsibilities * precision, statistics


def update_df(
    df: Array, statistics: StudentStatistics, n_components: int, step_fraction: float, dim: int
) -> Array:
    """Update `df` (K,) by `step_fraction` of a Newton step, shared within each model.

    The step is in 1 / df, in which the Gaussian limit is a regular point.
    """
    xp = get_namespace(df)
    forward_difference, backward_difference = (
        sum_last_axis(split_by_model(statistics.finite_differences[:, column], n_components))
        for column in (0, 1)
    )
    slope = (forward_difference - backward_difference) / 2
    curvature = clip_min(-(forward_difference + backward_difference), 1e-30)
    relative_step = _clip_range(_FINITE_DIFFERENCE_STEP * slope / curvature, -0.9, 2.0)
    updated_df = split_by_model(df, n_components) / (1 + step_fraction * relative_step[:, None])
    return clip_df(xp.reshape(updated_df, df.shape), dim)


def clip_df(df: Array, dim: int) -> Array:
    """Clip `df` between `_MIN_DF` and a value that is indistinguishable from a Gaussian."""
    return _clip_range(df, _MIN_DF, 1000.0 * (dim + 10))


def _clip_range(values: Array, min_value: float, max_value: float) -> Array:
    """Clip `values` to [`min_value`, `max_value`]. Unlike `xp.clip`, this never synchronizes."""
    return -clip_min(-clip_min(values, min_value), -max_value)
