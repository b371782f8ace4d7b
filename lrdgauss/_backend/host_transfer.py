"""Transfer of values to the host. Every function in this module synchronizes the device."""

import math

import numpy as np

from .arrays import HOST_TYPES, clip_min, get_backend_name, get_namespace
from .autodiff import (
    Array,
    attach_derivatives,
    detach,
    get_transform_depth,
    is_abstract,
    is_traced,
    unwrap_tensor,
)


def read_scalar(scalar: Array, default: float) -> float:
    """Return `scalar` as a Python float, or `default` if it is traced or abstract."""
    if isinstance(scalar, np.generic):
        return float(scalar)
    return default if is_traced(scalar) or is_abstract(scalar) else float(detach(scalar))


def read_any(mask: Array, default: bool = False) -> bool:
    """Return whether any entry of `mask` is true, or `default` if it is traced."""
    if isinstance(mask, HOST_TYPES):
        return bool(mask if mask.ndim == 0 else np.count_nonzero(mask))
    has_true = mask.any() if get_backend_name(mask) == "torch" else get_namespace(mask).any(mask)
    return default if is_traced(has_true) else bool(has_true)


def read_all_finite(array: Array) -> bool:
    """Return whether `array` has no NaN or infinity, or True if it is traced."""
    if type(array) is np.ndarray:
        return bool(np.count_nonzero(np.isfinite(array)) == array.size)
    xp = get_namespace(array)
    values = detach(array)
    # A finite sum implies finite entries, and is several times faster to compute.
    return math.isfinite(read_scalar(xp.sum(values), 0.0)) or not read_any(~xp.isfinite(values))


def read_all_at_most(array: Array, bound: float) -> bool:
    """Return whether every entry of `array` is at most `bound`: False for NaN, or if traced."""
    if isinstance(array, np.generic):
        return float(array) <= bound
    return read_max(array, math.nan) <= bound


def read_max(array: Array, default: float) -> float:
    """Return the maximum of `array`: NaN if any entry is, 0 if empty, `default` if traced."""
    if 0 in array.shape:
        return 0.0
    if isinstance(array, HOST_TYPES):
        flattened = array.ravel("K")
        # argmax has a quarter of the call overhead of max.
        return float(flattened[flattened.argmax()])
    return read_scalar(get_namespace(array).max(detach(array)), default)


def to_host(array: Array) -> Array:
    """Convert `array`, of any backend, to a NumPy array. The result may share its memory."""
    backend = get_backend_name(array)
    if backend == "cupy":
        return array.get()
    if backend == "torch":
        if get_transform_depth(array, current=True):
            # `Tensor.numpy` cannot access the storage inside a `torch.func` transform.
            unwrapped, _ = unwrap_tensor(array.detach().cpu())
            return np.from_dlpack(unwrapped)
        return array.numpy(force=True)
    if backend == "array_api_strict":
        return np.from_dlpack(array.to_device(get_namespace(array).Device("CPU_DEVICE")))
    return np.asarray(array)


def clip_negative(array: Array) -> Array:
    """Set to zero the entries of `array` that rounding made negative, keeping their derivatives.

    This synchronizes the device, to skip the work if no entry is negative.
    """
    if read_any(array < 0, default=True):
        return attach_derivatives(clip_min(array, 0.0), array)
    return array
