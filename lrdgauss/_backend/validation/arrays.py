"""Conversion and validation of array and scalar arguments.

Throughout, `name` or a keyword is the name of the argument in error messages.
"""

import math
import operator
import sys
from typing import Any

import numpy as np

from ..arrays import (
    DType,
    Shape,
    broadcast_shapes,
    cast,
    from_host,
    get_backend_name,
    get_device,
    get_namespace,
    get_working_dtype,
    has_same_type,
    is_array,
    upcast,
)
from ..autodiff import Array, is_immutable
from ..host_transfer import read_all_finite, read_any, read_scalar
from .conversion import as_host_array, is_dask_collection
from .feature_names import FeatureNames, read_error_location


def as_float_arrays(like: Array = None, /, **arguments: Any) -> list[Array]:
    """Convert `arguments` to real floating arrays with a common backend, device and dtype.

    Arrays must have the same backend and device as each other and as `like`. Lists, scalars and
    pandas objects are moved there. The dtype is float32 if there are floating inputs, other than
    Python's numbers and sequences, and none has more than 32 bits. Otherwise it is the working
    dtype.
    """
    values = list(arguments.values())
    first = values[0] if like is None else like
    if _is_float_array(first) and all(has_same_type(value, first) for value in values):
        return values

    # The reference array determines the backend and the device.
    reference = like
    reference_name = "the distribution"
    for name, value in arguments.items():
        if not is_array(value):
            continue
        if reference is None:
            reference_name, reference = name, value
        _check_same_device(name, value, reference_name, reference)
    if reference is None:
        reference = np.empty(0)
    xp = get_namespace(reference)

    arrays = [as_real_array(name, value) for name, value in arguments.items()]
    typed_arrays = [
        array
        for array, value in zip(arrays, values, strict=True)
        if not isinstance(value, list | tuple | range | int | float)
    ]
    if like is not None:
        typed_arrays.append(like)
    max_bits = max(map(_get_float_bits, typed_arrays), default=0)
    dtype = xp.float32 if 0 < max_bits <= 32 else get_working_dtype(reference)
    return [
        cast(array, dtype) if get_namespace(array) is xp else from_host(array, reference, dtype)
        for array in arrays
    ]


def _is_float_array(value: Any) -> bool:
    """Whether `value` is a NumPy or torch array of native float32 or float64: the common case."""
    if type(value) is np.ndarray:
        return bool(value.dtype.char in "fd" and value.dtype.isnative)
    torch = sys.modules.get("torch")
    return bool(
        torch and type(value) is torch.Tensor and value.dtype in (torch.float, torch.double)
    )


def as_lossless_float(name: str, value: Any, like: Array) -> tuple[Array, DType]:
    """Convert `value` to a floating array on the device of `like`, and return the result dtype too.

    The result dtype is the one that `as_float_arrays` selects, so integers and Python floats do not
    promote a float32 result. The array itself stays in working precision if float32 would round
    it, because subtracting a large mean leaves only its last digits. That test synchronizes the
    device.
    """
    if has_same_type(value, like):
        return value, like.dtype
    array = as_float_arrays(like, **{name: value})[0]
    if array.dtype == get_working_dtype(array) or (is_array(value) and _get_float_bits(value)):
        return array, array.dtype
    precise = as_float_arrays(upcast(like[..., :0]), **{name: value})[0]
    is_rounded = read_any(get_namespace(precise).abs(precise - upcast(array)) > 0, default=True)
    return (precise if is_rounded else array), array.dtype


def as_real_array(name: str, value: Any, missing: Any = np.nan) -> Array:
    """Convert `value` to an array of real numbers or booleans.

    Arrays keep their backend and are not copied; other input becomes a NumPy array. Masked and null
    entries become `missing`.
    """
    if type(value) is not np.ndarray and is_dask_collection(value):
        raise TypeError(f"{name} must be in memory, got a Dask collection: call compute() on it")
    if is_array(value) and not isinstance(value, np.ndarray):
        is_complex = get_namespace(value).isdtype(value.dtype, "complex floating")
    else:
        value = as_host_array(name, value, missing)
        is_complex = value.dtype.kind == "c"
    if is_complex:
        raise TypeError(f"{name} must hold real numbers, got complex dtype {value.dtype}")
    return value


def _get_float_bits(array: Array) -> int:
    """Return the number of bits of the dtype of `array`, or 0 if it is not real floating."""
    xp = get_namespace(array)
    if get_backend_name(array) == "numpy":
        return int(8 * array.itemsize) if array.dtype.kind == "f" else 0
    return int(xp.finfo(array.dtype).bits) if xp.isdtype(array.dtype, "real floating") else 0


def _check_same_device(name: str, array: Array, reference_name: str, reference: Array) -> None:
    """Raise an error unless `array` has the backend and the device of `reference`."""
    if get_namespace(array) is not get_namespace(reference):
        raise TypeError(
            f"mixed backends: {name} is a {get_backend_name(array)} array but {reference_name} "
            f"uses {get_backend_name(reference)}; move one of them"
        )
    device = get_device(array)
    reference_device = get_device(reference)
    # JAX transfers uncommitted arrays itself, and raises its own error for committed ones.
    if device != reference_device and not is_immutable(array):
        raise ValueError(
            f"mixed devices: {name} is on {device} but {reference_name} is on {reference_device}"
        )


def as_mask(name: str, value: Any, like: Array) -> Array:
    """Convert `value` to a boolean array on the device of `like`. Null entries become False."""
    mask = as_real_array(name, value, missing=False)
    if mask.dtype != get_namespace(mask).bool:
        raise TypeError(f"{name} must be a boolean mask, got dtype {mask.dtype}")
    if type(mask) is np.ndarray:
        return from_host(mask, like)
    _check_same_device(name, mask, "the distribution", like)
    return mask


def check_shape(name: str, array: Array, *core_shape: int | str) -> None:
    """Raise ValueError unless the shape of `array` ends in `core_shape`.

    A string in `core_shape` matches any length, and names that axis in the message.
    """
    shape = tuple(array.shape)
    if len(shape) >= len(core_shape):
        for axis, expected_length in enumerate(core_shape, -len(core_shape)):
            if expected_length != shape[axis] and not isinstance(expected_length, str):
                break
        else:
            return
    expected = ", ".join(map(str, core_shape))
    needs_column = core_shape == (1,) and len(shape) == 1
    hint = "; for one value per sample, pass a column" if needs_column else ""
    raise ValueError(f"{name} must have shape (..., {expected}), got {shape}{hint}")


def check_finite(names: FeatureNames | None = None, axis: int = -1, /, **arrays: Array) -> None:
    """Raise ValueError if any of `arrays` has NaN or infinity.

    `names`, if given, are the feature names along `axis`, with which the message locates the entry.
    """
    for name, array in arrays.items():
        if not read_all_finite(array):
            location = read_error_location(names, ~get_namespace(array).isfinite(array), axis)
            raise ValueError(f"{name} must be finite, got NaN or infinity{location}")


def check_not_infinite(name: str, array: Array, names: FeatureNames | None) -> None:
    """Raise ValueError if `array`, whose last axis has `names`, has infinity. NaN is allowed."""
    if read_any(is_infinite := get_namespace(array).isinf(array)):
        location = read_error_location(names, is_infinite)
        raise ValueError(f"{name} must not hold infinity{location}; use NaN for a missing value")


def check_non_negative(name: str, array: Array, names: FeatureNames | None = None) -> None:
    """Raise ValueError if `array`, whose last axis has `names`, has a negative entry."""
    if read_any(array < 0):
        minimum = read_scalar(get_namespace(array).min(array), default=math.nan)
        location = read_error_location(names, array < 0)
        raise ValueError(f"{name} must not be negative, got {minimum:g}{location}")


def check_broadcastable(**shapes: Shape) -> Shape:
    """Return the broadcast of the leading `shapes`, or raise ValueError that lists them by name."""
    try:
        return broadcast_shapes(*shapes.values())
    except ValueError:
        actual = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"leading axes must broadcast, got {actual}") from None


def as_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. Raises TypeError unless it is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int, checking that `low` <= `value` <= `high`. A bool is rejected."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= number <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return number
