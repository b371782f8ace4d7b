"""The criterion for whether a formula is accurate enough to use.

A formula that amplifies rounding errors by a factor `error_amplification`, through cancellation or
conditioning, has a relative error of up to `error_amplification` × ε. It may be used where that
error is within the library's documented tolerance.
"""

from .._backend.arrays import eps
from .._backend.autodiff import Array


def get_max_amplification(epsilon: float) -> float:
    """Return the largest acceptable error amplification at machine epsilon `epsilon`.

    The relative tolerance is 10⁻⁹ in float64 and 10⁻⁴ in float32.
    """
    return (1e-9 if epsilon < 1e-10 else 1e-4) / epsilon


def is_accurate(error_amplification: float, like: Array) -> bool:
    """Return whether `error_amplification` is acceptable in the dtype of `like`."""
    return error_amplification < get_max_amplification(eps(like))


def is_direct_formula_accurate(condition_number: float, like: Array) -> bool:
    """Return whether a formula that amplifies errors by `condition_number` is accurate enough.

    The test is in the dtype of `like`, with a margin for the other steps of a computation.
    """
    return is_accurate(1000 * condition_number, like)
