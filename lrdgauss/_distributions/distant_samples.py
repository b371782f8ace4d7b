"""Accurate responsibilities for samples that are far from all components of a mixture."""

import math

from .._backend.arrays import broadcast_batch, cast, get_namespace, get_working_dtype, upcast
from .._backend.autodiff import Array, detach
from .._backend.host_transfer import read_any
from .gaussian import Gaussian
from .student_t import StudentT


def rescore_distant_rows(
    components: Gaussian | StudentT, logpdf: Array, x: Array, observed: Array = None
) -> Array:
    """Return the log-densities (..., K) of `components` at `x`, up to a constant per sample.

    `logpdf` holds the log-densities as first computed, for `x` and its optional mask `observed`,
    both (..., 1, dim). Responsibilities depend only on the differences between components, which
    float32 loses at a distant sample, and overflow loses at any precision. If there is such a
    sample, `x` is scored again in working precision, after shrinking any row that would overflow.
    Otherwise `logpdf` is returned. The test synchronizes the device.
    """
    xp = get_namespace(logpdf)
    if logpdf.dtype == get_working_dtype(logpdf):
        is_distant = ~(logpdf > -math.inf)
    else:
        # For a Gaussian, this means a squared distance above about 16 × dim + 200.
        log_scale = cast(components._gaussian._covariance.logdet / -2, logpdf.dtype)
        is_distant = logpdf < log_scale - 9 * components.dim - 100
    # The first test is cheaper, and usually false.
    if not (
        read_any(is_distant, default=True) and read_any(xp.all(is_distant, axis=-1), default=True)
    ):
        return logpdf
    x = _shrink_distant_rows(components._gaussian, upcast(x), observed)
    return components._logpdf(x, observed)


def _shrink_distant_rows(components: Gaussian, x: Array, observed: Array) -> Array:
    """Move rows of `x` (..., 1, dim) toward the means until squared distances cannot overflow.

    A moved row is still so distant that the same component has all the responsibility, to
    floating-point precision. Only `observed` entries count, or all if it is None.
    """
    xp = get_namespace(x)
    means = upcast(detach(components._mean))
    variance = components._covariance.detach().variance()
    variance = broadcast_batch(variance, components.batch_shape, 1)
    center = xp.sum(means / means.shape[-2], axis=-2, keepdims=True)
    coordinate_scale = xp.max(xp.sqrt(variance) + xp.abs(means - center), axis=-2, keepdims=True)
    deviation = detach(x) - center
    deviation = deviation if observed is None else xp.where(observed, deviation, 0.0)
    log_distance = xp.log(xp.abs(deviation)) - xp.log(coordinate_scale)
    max_log_distance = math.log(xp.finfo(x.dtype).max) / 4
    log_shrinkage = xp.max(log_distance, axis=-1, keepdims=True) - max_log_distance
    # Multiply twice by the square root, because the factor itself may underflow.
    sqrt_factor = xp.exp(-log_shrinkage / 2)
    return xp.where(log_shrinkage > 0, center + deviation * sqrt_factor * sqrt_factor, x)
