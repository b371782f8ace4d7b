"""The standard univariate Student-t distribution, in log space so that far tails stay accurate.

A `df` of None means the standard Gaussian.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend.arrays import (
    broadcast_batch,
    broadcast_shapes,
    differentiable_abs,
    eps,
    from_host,
    get_namespace,
    sum_last_axis,
)
from .._backend.autodiff import Array, attach_derivatives, detach, is_differentiated
from .._backend.host_transfer import read_any
from .._backend.parallel.executor import get_block_size, split_range
from .._backend.tuning import kernel, tuned
from .gamma import log_gamma_ratio

type LogCdfAndPdf = Callable[[Array], tuple[Array, Array]]

GAUSSIAN_LIMIT_DF = 1e20
"""The degrees of freedom from which a Student-t equals the Gaussian to machine precision."""

_MAX_REFINEMENTS = 6
_MAX_ITERATIONS = 64
# Gauss-Legendre quadrature, mapped from [−1, 1] to [0, 1].
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(16)
_CENTRAL_NODES = (_LEGENDRE_NODES + 1) / 2
_CENTRAL_WEIGHTS = _LEGENDRE_WEIGHTS / 2
# Double-exponential quadrature for the weight function exp(−w) on [0, ∞).
_TAIL_GRID = np.arange(-3.7, 3.8, 0.125)
_TAIL_NODES = np.exp(_TAIL_GRID - np.exp(-_TAIL_GRID))
_TAIL_WEIGHTS = 0.125 * (1 + np.exp(-_TAIL_GRID)) * _TAIL_NODES * np.exp(-_TAIL_NODES)


def log_pdf(z: Array, df: Array) -> Array:
    """Compute the log-density at `z` with `df` degrees of freedom.

    Derivation: student-density.
    """
    if df is None:
        return -(z * z + math.log(2 * math.pi)) / 2
    return _log_normalizer(df) - (df + 1) / 2 * _log1p_scaled_square(z, df)


def _log_normalizer(df: Array) -> Array:
    """Compute the log of the normalizing constant, which is the log-density at z = 0."""
    return log_gamma_ratio(df / 2, 0.5) - math.log(2 * math.pi) / 2


def _log1p_scaled_square(z: Array, df: Array) -> Array:
    """Compute log(1 + z² / df), even where z² would overflow."""
    xp = get_namespace(z)
    ratio = differentiable_abs(z) / xp.sqrt(df)
    is_huge = ratio > 1e9
    direct_value = xp.log1p(xp.where(is_huge, 0.0, ratio) ** 2)
    return xp.where(is_huge, 2 * xp.log(xp.where(is_huge, ratio, 1.0)), direct_value)


@kernel
def log_cdf(z: Array, df: Array) -> Array:
    """Compute log P(Z ≤ z) by a fixed quadrature rule, which is differentiable in `z` and `df`."""
    return _integrate_blocks(z, from_host(GAUSSIAN_LIMIT_DF, z, z.dtype) if df is None else df)


def _integrate_blocks(z: Array, df: Array) -> Array:
    """Evaluate log P(Z ≤ z) by quadrature, on blocks of the broadcast `z` and `df`."""
    xp = get_namespace(z)
    shape = broadcast_shapes(z.shape, df.shape)
    z, df, log_normalizer = (
        xp.reshape(broadcast_batch(array, shape, 0), (-1,))
        for array in (z, df, _log_normalizer(df))
    )
    blocks = split_range(z.shape[0], get_block_size(z, df) // _TAIL_NODES.size)
    results = [_integrate_log_cdf(z[block], df[block], log_normalizer[block]) for block in blocks]
    return xp.reshape(xp.concat(results), shape)


def _integrate_log_cdf(z: Array, df: Array, log_normalizer: Array) -> Array:
    """Compute log P(Z ≤ z) for vectors `z`, `df` and `log_normalizer` of equal length.

    The density is integrated from 0 to z if z is near 0, and otherwise from |z| to infinity.

    Derivation: student-tail.
    """
    xp = get_namespace(z)
    central_nodes, central_weights, tail_nodes, tail_weights = (
        from_host(array, z, z.dtype)
        for array in (_CENTRAL_NODES, _CENTRAL_WEIGHTS, _TAIL_NODES, _TAIL_WEIGHTS)
    )
    is_small = xp.abs(z) < 1
    # Only a small z is squared, since a large one could overflow.
    is_central = is_small & (xp.where(is_small, z, 0.0) ** 2 < df)
    is_infinite = xp.isinf(z)
    df_column = df[:, None]
    # Both rules are evaluated everywhere, so each gets a safe argument where it is not selected.
    central_z = xp.where(is_central, z, 0.0)
    tail_z = xp.where(is_central | is_infinite, 1.0, z)

    log_base_at_nodes = xp.log1p((central_z[:, None] * central_nodes) ** 2 / df_column)
    densities = xp.exp(log_normalizer[:, None] - (df_column + 1) / 2 * log_base_at_nodes)
    central_log_cdf = xp.log(0.5 + central_z * sum_last_axis(densities * central_weights))

    log_base = _log1p_scaled_square(tail_z, df)
    exponents = -log_base[:, None] - 2 * tail_nodes / df_column
    tail_integral = sum_last_axis(tail_weights / xp.sqrt(-df_column * xp.expm1(exponents)))
    log_tail = log_normalizer - df / 2 * log_base + xp.log(tail_integral)
    log_tail = xp.where(is_infinite, -math.inf, log_tail)
    tail_log_cdf = xp.where(z < 0, log_tail, xp.log1p(-xp.exp(log_tail)))
    return xp.where(is_central, central_log_cdf, tail_log_cdf)


@tuned(log_cdf, "numpy")
def _log_cdf_numpy(z: Array, df: Array) -> Any:
    """Compute `log_cdf` with SciPy, and by quadrature only where SciPy is inaccurate."""
    from scipy import special

    if df is None:
        return special.log_ndtr(z)
    z, df = np.broadcast_arrays(z, df)
    with np.errstate(divide="ignore"):
        log_probability = np.asarray(np.log(special.stdtr(df, z)))
    # SciPy loses digits near z = 0 at df = 1, overflows in z², and underflows in a far tail.
    limits = np.finfo(z.dtype)
    is_extreme = (np.abs(z) > limits.max**0.4) | (log_probability < math.log(limits.tiny))
    is_inaccurate = (np.abs(z) < 0.01) | (is_extreme & np.isfinite(z))
    if read_any(is_inaccurate):
        log_probability[is_inaccurate] = _integrate_blocks(z[is_inaccurate], df[is_inaccurate])
    return log_probability


@kernel
def lower_quantile(p: Array, df: Array) -> Array:
    """Compute the z ≤ 0 with P(Z ≤ z) = p, for 0 < p ≤ ½. Synchronizes the device."""
    xp = get_namespace(p)

    def bind_df(df: Array) -> LogCdfAndPdf:
        """Return the function from z to its log-CDF and log-density at this `df`."""
        return lambda z: (log_cdf(z, df), log_pdf(z, df))

    # The search runs on detached values, and only the refinement supplies derivatives.
    detached_df = None if df is None else detach(df)
    low = quantile_lower_bound(detach(p), detached_df)
    high, scale = xp.zeros_like(low), xp.ones_like(low)
    root = invert_log_cdf(bind_df(detached_df), xp.log(detach(p)), low, high, scale)
    return refine_root(bind_df(df), xp.log(p), root, 1 - root)


@tuned(lower_quantile, "numpy")
def _lower_quantile_numpy(p: Array, df: Array) -> Any:
    """Compute `lower_quantile` with SciPy, unless `p` or `df` is too small for it."""
    from scipy import special

    if df is None:
        return special.ndtri(p)
    if read_any(p < 1e-30) or read_any(df < 1):
        return NotImplemented
    # Older releases of SciPy give only nine digits, so the root is refined.
    root = special.stdtrit(df, p)
    return refine_root(lambda z: (log_cdf(z, df), log_pdf(z, df)), np.log(p), root, 1 - root)


def quantile_lower_bound(p: Array, df: Array) -> Array:
    """Compute a lower bound on the `p`-quantile, from P(Z ≤ z) ≤ ½ (1 + z²/df)^(−df/2).

    The bound is clipped near the most negative number of the dtype, so that it is finite.
    """
    xp = get_namespace(p)
    gaussian_squared_bound = -2 * xp.log(2 * p)
    if df is None:
        return -xp.sqrt(gaussian_squared_bound)
    exponent = gaussian_squared_bound / df
    magnitude = xp.exp(exponent / 2) * xp.sqrt(-df * xp.expm1(-exponent))
    max_magnitude = xp.finfo(p.dtype).max / 1e6
    return -xp.where(magnitude < max_magnitude, magnitude, max_magnitude)


def invert_log_cdf(
    log_cdf_and_pdf: LogCdfAndPdf, log_p: Array, low: Array, high: Array, scale: Array
) -> Array:
    """Solve log P(X ≤ x) = `log_p` for x between the detached bounds `low` and `high`.

    `log_cdf_and_pdf` maps x to its log-CDF and log-density. Newton's method runs on
    y = asinh((x − high) / scale), in which the log-CDF of a power-law tail is linear. A step that
    leaves the bracket or does not shrink is replaced by bisection. Each iteration synchronizes the
    device to test for convergence.
    """
    xp = get_namespace(low)
    tolerance = 16 * eps(low)
    y = y_low = xp.asinh((low - high) / scale)
    y_high = xp.zeros_like(y)
    previous_step = xp.full_like(y, math.inf)
    for _ in range(_MAX_ITERATIONS):
        log_probability, log_density = log_cdf_and_pdf(high + scale * xp.sinh(y))
        residual = log_probability - log_p
        y_low = xp.where(residual < 0, y, y_low)
        y_high = xp.where(residual < 0, y_high, y)
        step = residual * xp.exp(log_probability - log_density) / (scale * xp.cosh(y))
        # The negated comparison also ends the search where the bracket is NaN.
        is_bracket_closed = ~(y_high - y_low > -tolerance * y_low)
        is_converged = (xp.abs(residual) <= tolerance * (1 - log_p)) | is_bracket_closed
        if not read_any(~is_converged, default=True):
            break
        is_in_bracket = (y_low <= y - step) & (y - step <= y_high)
        use_newton = is_in_bracket & (xp.abs(step) < 0.7 * previous_step)
        step = xp.where(is_converged, 0.0, xp.where(use_newton, step, y - (y_low + y_high) / 2))
        y = y - step
        previous_step = xp.where(use_newton, xp.abs(step), y_high - y_low)
    return high + scale * xp.sinh(y)


def refine_root(log_cdf_and_pdf: LogCdfAndPdf, log_p: Array, root: Array, scale: Array) -> Array:
    """Refine a nearly exact `root` of log P(X ≤ x) = `log_p` to full precision by Newton's method.

    `log_cdf_and_pdf` maps x to its log-CDF and log-density. A step is rejected unless it is small
    relative to `scale`. Steps continue until the residual is so small that the last one
    squared it to rounding level, a test that synchronizes the device. Under differentiation there
    are at least two, which make the first and second derivatives exact.

    A root that is too negative to represent becomes −∞.
    """
    xp = get_namespace(root)
    for n_steps in range(1, _MAX_REFINEMENTS + 1):
        log_probability, log_density = log_cdf_and_pdf(root)
        residual = log_probability - log_p
        newton_root = root - residual * xp.exp(log_probability - log_density)
        # A large step is rounding noise, or comes from a density that underflows.
        refined = xp.where(xp.abs(newton_root - root) < 1e-4 * scale, newton_root, root)
        is_overflow = (residual > 1e-3) & (root < -xp.finfo(root.dtype).max / 1e9)
        root = attach_derivatives(xp.where(is_overflow, -math.inf, refined), newton_root)
        min_steps = 2 if is_differentiated(newton_root) else 1
        if n_steps >= min_steps and not read_any(xp.abs(residual) > math.sqrt(eps(root))):
            break
    return root
