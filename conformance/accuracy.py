"""The tolerances, and the scale that normalizes the error of each kind of result.

An error is divided by a scale in the units of the result, so column scales do not affect it.
It then depends on κ, the condition number of the correlation matrix. The library factorizes in
float64 and uses square-root forms, with an error of about ε√κ, or εκ if the input is a dense
covariance. `MIN_RELATIVE_VARIANCE` bounds κ so that the error stays below `TOLERANCE`, the
documented accuracy. In float32, √κ also multiplies the rounding error of the data.
"""

import numpy as np

from .exact import to_floats

TOLERANCE = {"float64": 1e-9, "float32": 1e-4}

# The minimum variance of an input in any direction, relative to the variances of its coordinates.
# "root" applies to a covariance given by a factor, and "square" to one given as a dense matrix.
MIN_RELATIVE_VARIANCE = {
    "float64": {"root": 1e-12, "square": 1e-5},
    "float32": {"root": 1e-6, "square": 1e-4},
}

MAX_ERRORS = {}
"""The maximum relative error for each dtype since the dictionary was last cleared."""


class MismatchError(AssertionError):
    """A result of the library differs from its derivation by more than the tolerance."""


def assert_within_tolerance(actual, expected, scale, dtype):
    """Assert |actual - expected| <= TOLERANCE[dtype] * |scale|; `scale=None` uses `expected`."""
    actual = to_floats(actual)
    expected = to_floats(expected)
    if actual.shape != expected.shape:
        raise MismatchError(f"expected shape {expected.shape}, got {actual.shape}")
    error_bound = TOLERANCE[dtype] * np.abs(expected if scale is None else to_floats(scale))
    error_bound = error_bound + np.finfo(dtype).smallest_normal
    max_ratio = np.max(np.abs(actual - expected) / error_bound, initial=0)
    MAX_ERRORS[dtype] = np.maximum(MAX_ERRORS.get(dtype, 0), max_ratio * TOLERANCE[dtype])
    if not max_ratio <= 1:
        raise MismatchError(
            f"{max_ratio:.3g} times the tolerance: expected\n{expected}\ngot\n{actual}"
        )


def get_std(matrix):
    return np.sqrt(np.diagonal(to_floats(matrix), axis1=-2, axis2=-1))


def compute_matrix_scale(matrix):
    """√(Mᵢᵢ Mⱼⱼ), which bounds each entry of a positive definite matrix."""
    return get_std(matrix)[..., :, None] * get_std(matrix)[..., None, :]


def compute_mean_scale(mean, cov):
    return np.abs(to_floats(mean)) + get_std(cov)


def compute_log_scale(value, dim):
    """Return |value| + dim: a log-density sums `dim` terms, which may cancel to near zero."""
    return np.abs(to_floats(value)) + dim
