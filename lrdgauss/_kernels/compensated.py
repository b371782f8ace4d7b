"""A residual in compensated arithmetic, which keeps more digits than its dtype normally would."""

from .._backend.arrays import eps, get_namespace
from .._backend.autodiff import Array, detach
from .rowwise import squared_norm


def compensated_residual(left: Array, right: Array, x: Array, y: Array) -> Array:
    """Compute `left @ right.mT - (x - y)`, accurately even where the two terms nearly cancel."""
    # Knuth's two-sum recovers the rounding error of the difference.
    difference = x - y
    recovered = difference - x
    rounding_error = (x - (difference - recovered)) - (y + recovered)
    left_high, right_high = _round_to_high_bits(left), _round_to_high_bits(right)
    low_order_product = left @ (right - right_high).mT + (left - left_high) @ right_high.mT
    return (left_high @ right_high.mT - difference) + (low_order_product - rounding_error)


def _round_to_high_bits(rows: Array) -> Array:
    """Round `rows` to under half a significand, so that dot products of rounded rows are exact."""
    norm = get_namespace(rows).sqrt(squared_norm(detach(rows)))
    shift = norm[..., None] * (8 * eps(rows) ** -0.5)
    return (rows + shift) - shift
