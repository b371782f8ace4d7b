"""Differences of the log-gamma and digamma functions.

The Array API has neither function, and subtracting two of their values would lose all digits at
large degrees of freedom. Both differences increase the argument by the recurrence
Γ(a + 1) = a Γ(a), and then use Stirling's series.
"""

import numpy as np

from .._backend.arrays import from_host, get_namespace, sum_last_axis
from .._backend.autodiff import Array

_N_RECURRENCE_STEPS = 10
_RECURRENCE_OFFSETS = np.arange(_N_RECURRENCE_STEPS, dtype=float)
_BERNOULLI_ORDERS = np.arange(2.0, 14.0, 2.0)
_BERNOULLI_NUMBERS = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730])
# The terms c z⁻ᵖ of Stirling's series for ψ(z) and for log Γ(z).
_DIGAMMA_COEFFICIENTS = _BERNOULLI_NUMBERS / _BERNOULLI_ORDERS
_LOG_GAMMA_POWERS = _BERNOULLI_ORDERS - 1
_LOG_GAMMA_COEFFICIENTS = _DIGAMMA_COEFFICIENTS / _LOG_GAMMA_POWERS


def log_gamma_ratio(a: Array, b: Array) -> Array:
    """Compute log Γ(a + b) − log Γ(a) − b log a, for an array a > 0 and a scalar or array b ≥ 0.

    The result tends to 0 as a tends to infinity.
    """
    xp = get_namespace(a)
    b = b + xp.zeros_like(a)
    z = a + _N_RECURRENCE_STEPS
    shifted = a[..., None] + from_host(_RECURRENCE_OFFSETS, a, a.dtype)
    recurrence_sum = sum_last_axis(xp.log1p(b[..., None] / shifted))
    series = _sum_stirling_difference(z, b, _LOG_GAMMA_COEFFICIENTS, _LOG_GAMMA_POWERS)
    leading_terms = (z + b - 0.5) * xp.log1p(b / z) - b + b * xp.log1p(_N_RECURRENCE_STEPS / a)
    return leading_terms + series - recurrence_sum


def digamma_difference(a: Array, b: Array) -> Array:
    """Compute ψ(a + b) − ψ(a), for an array a > 0 and a scalar or array b ≥ 0."""
    xp = get_namespace(a)
    b = b + xp.zeros_like(a)
    z = a + _N_RECURRENCE_STEPS
    shifted = a[..., None] + from_host(_RECURRENCE_OFFSETS, a, a.dtype)
    recurrence_sum = sum_last_axis(b[..., None] / shifted / (shifted + b[..., None]))
    series = _sum_stirling_difference(z, b, _DIGAMMA_COEFFICIENTS, _BERNOULLI_ORDERS)
    leading_terms = xp.log1p(b / z) + b / z / (z + b) / 2
    return leading_terms - series + recurrence_sum


def _sum_stirling_difference(z: Array, b: Array, coefficients: Array, powers: Array) -> Array:
    """Compute Σ c ((z + b)⁻ᵖ − z⁻ᵖ) over the host vectors `coefficients` (c) and `powers` (p)."""
    exponents = from_host(-powers, z, z.dtype)
    terms = (z + b)[..., None] ** exponents - z[..., None] ** exponents
    return sum_last_axis(terms * from_host(coefficients, z, z.dtype))
