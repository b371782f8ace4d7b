"""Namespaces, dtypes and devices, and array helpers that never synchronize a device."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from .autodiff import Array, is_abstract, is_traced
from .fast_numpy import FAST_NUMPY

type DType = Any
type Namespace = Any
type Shape = tuple[int, ...]

_NAMESPACE_CACHE: dict[type, Namespace] = {}
HOST_TYPES = (np.ndarray, np.generic)
_FLOAT64 = np.dtype(np.float64)


def is_array(value: Any) -> bool:
    """Whether `value` is an array of any backend.

    A NumPy scalar is not, so it does not determine the backend of the other arguments.
    """
    return isinstance(value, np.ndarray) or (
        not isinstance(value, np.generic) and compat.is_array_api_obj(value)
    )


def get_namespace(array: Array) -> Namespace:
    """Return the Array API namespace of `array`, which is `FAST_NUMPY` for NumPy arrays."""
    try:
        return _NAMESPACE_CACHE[type(array)]
    except KeyError:
        if is_abstract(array):
            return sys.modules["jax"].numpy
        xp = FAST_NUMPY if compat.is_numpy_array(array) else compat.array_namespace(array)
        return _NAMESPACE_CACHE.setdefault(type(array), xp)


def get_backend_name(array: Array) -> str:
    """Return the name of the library of `array`, such as "numpy" or "torch"."""
    return "numpy" if type(array) is np.ndarray else _get_library_name(get_namespace(array))


@functools.cache
def _get_library_name(xp: Namespace) -> str:
    """Return the top-level package name of the namespace `xp`, ignoring array-api-compat."""
    return str(xp.__name__.removeprefix("array_api_compat.").partition(".")[0])


def get_device(array: Array) -> Any:
    """Return the `device` argument that creates new arrays on the device of `array`."""
    if type(array) is np.ndarray:
        return "cpu"
    backend = get_backend_name(array)
    if backend == "jax":
        # The sharding of one array is not valid for another shape, so None lets JAX choose.
        is_on_one_device = not is_traced(array) and array.committed and len(array.devices()) == 1
        return next(iter(array.devices())) if is_on_one_device else None
    return array.device if backend == "torch" else compat.device(array)


def has_same_type(value: Any, like: Array) -> bool:
    """Whether `value` is already an array with the backend, dtype and device of `like`."""
    array_type = type(like)
    if type(value) is not array_type or value.dtype != like.dtype:
        return False
    return array_type is np.ndarray or get_device(value) == get_device(like)


def is_on_gpu(array: Array) -> bool:
    """Whether operations on `array` run on an accelerator."""
    if type(array) is np.ndarray:
        return False
    backend = get_backend_name(array)
    if backend == "torch":
        return bool(array.device.type != "cpu")
    if backend == "jax":
        return bool(sys.modules["jax"].default_backend() != "cpu")
    return backend == "cupy"


def sum_last_axis(array: Array) -> Array:
    """Sum `array` along its last axis."""
    if type(array) is np.ndarray:
        return np.add.reduce(array, -1)
    return get_namespace(array).sum(array, axis=-1)


def from_host(values: Any, like: Array, dtype: DType = None) -> Array:
    """Convert host `values` to an array on the backend and device of `like`.

    If `dtype` is None, it is inferred from `values`.
    """
    if get_backend_name(like) == "torch":
        # Copy, because torch rejects negative strides and warns about read-only arrays.
        values = np.array(values)
    return get_namespace(like).asarray(values, dtype=dtype, device=get_device(like))


def get_working_dtype(like: Array) -> DType:
    """Return the working dtype on the device of `like`: float64 if available, else float32."""
    xp = get_namespace(like)
    if xp is FAST_NUMPY:
        return _FLOAT64
    if get_backend_name(like) == "jax":
        return sys.modules["jax"].dtypes.canonicalize_dtype(xp.float64)
    if like.dtype == xp.float64 or getattr(like, "is_cpu", False):
        return xp.float64
    dtypes = xp.__array_namespace_info__().dtypes(device=get_device(like), kind="real floating")
    return dtypes.get("float64", xp.float32)


def cast(array: Array, dtype: DType) -> Array:
    """Convert `array` to `dtype`, without a copy if it already has that dtype."""
    if array.dtype == dtype:
        return array
    if isinstance(array, HOST_TYPES):
        return array.astype(dtype)
    return get_namespace(array).astype(array, dtype)


def upcast(array: Array) -> Array:
    """Convert `array` to the working dtype of its device (see `get_working_dtype`)."""
    return cast(array, get_working_dtype(array))


def copy(array: Array, dtype: DType) -> Array:
    """Copy `array` as `dtype`, keeping the autodiff graph. A NumPy copy is C-contiguous."""
    if type(array) is np.ndarray:
        return array.astype(dtype, order="C")
    return get_namespace(array).astype(array, dtype, copy=True)


def as_read_only(array: Array, dtype: DType) -> Array:
    """Return `array` as `dtype` in a form that cannot modify it: a read-only view or a copy."""
    if type(array) is not np.ndarray:
        return copy(array, dtype)
    view = cast(array, dtype).view()
    view.flags.writeable = False
    return view


@functools.cache
def _get_dtype_eps(xp: Namespace, dtype: DType) -> float:
    """Return the machine epsilon of `dtype` in the namespace `xp`."""
    return float(xp.finfo(dtype).eps)


def eps(array: Array) -> float:
    """Return the machine epsilon of the dtype of `array`, which must be float32 or float64."""
    if type(array) is np.ndarray:
        return 2.0**-52 if array.itemsize == 8 else 2.0**-23
    return _get_dtype_eps(get_namespace(array), array.dtype)


def zeros(shape: Shape, like: Array) -> Array:
    """Create an array of zeros of `shape` with the dtype and device of `like`."""
    if type(like) is np.ndarray:
        return np.zeros(shape, like.dtype)
    return get_namespace(like).zeros(shape, dtype=like.dtype, device=get_device(like))


def eye(dim: int, like: Array) -> Array:
    """Create the (dim, dim) identity matrix with the dtype and device of `like`."""
    if type(like) is np.ndarray:
        identity = np.zeros((dim, dim), like.dtype)
        identity.ravel()[:: dim + 1] = 1
        return identity
    return get_namespace(like).eye(dim, dtype=like.dtype, device=get_device(like))


def one_hot(labels: Array, n_classes: int, like: Array) -> Array:
    """Encode integer `labels` (...) as one-hot vectors (..., n_classes) in the dtype of `like`."""
    classes = get_namespace(like).arange(n_classes, dtype=labels.dtype, device=get_device(like))
    return cast(labels[..., None] == classes, like.dtype)


def clip_min(array: Array, bound: float) -> Array:
    """Clip `array` from below at `bound`. Unlike `clip`, this never synchronizes a GPU."""
    if type(array) is np.ndarray:
        return np.maximum(array, bound)
    return get_namespace(array).where(array < bound, bound, array)


def differentiable_abs(array: Array) -> Array:
    """Compute the absolute value of `array`, with derivative 1 at zero."""
    return get_namespace(array).where(array < 0, -array, array)


def indices_from_host(indices: Array, like: Array) -> Array:
    """Move host `indices` to the device of `like`, in its indexing dtype (it may lack int64)."""
    if type(like) is np.ndarray:
        return indices
    dtypes = get_namespace(like).__array_namespace_info__().default_dtypes(device=get_device(like))
    return from_host(indices, like, dtypes["indexing"])


def take(array: Array, indices: Array, axis: int) -> Array:
    """Select `indices` along `axis`. They must be in range, on the host or the array's device."""
    if type(array) is np.ndarray:
        return array.take(indices, axis)
    if type(indices) is np.ndarray:
        indices = indices_from_host(indices, array)
    return get_namespace(array).take(array, indices, axis=axis % array.ndim)


def take_rows(matrix: Array, indices: Array) -> Array:
    """Select rows `indices` (..., n) of `matrix` (..., m, d), giving (..., n, d).

    Both arguments must have the same batch shape.
    """
    if matrix.ndim == 2:
        return take(matrix, indices, 0)
    return get_namespace(matrix).take_along_axis(matrix, indices[..., None], axis=-2)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """Return the shape to which all `shapes` broadcast. Raises ValueError if there is none."""
    common_shape: Shape = ()
    for shape in map(tuple, shapes):
        # np.broadcast_shapes is slow, so skip it when one shape is a suffix of the other.
        if common_shape[len(common_shape) - len(shape) :] == shape:
            continue
        if shape[len(shape) - len(common_shape) :] == common_shape:
            common_shape = shape
        else:
            common_shape = np.broadcast_shapes(common_shape, shape)
    return common_shape


def broadcast_batch(array: Array, batch_shape: Shape, core_ndim: int) -> Array:
    """Broadcast all but the last `core_ndim` axes of `array` to `batch_shape`, as a view."""
    shape = (*batch_shape, *array.shape[array.ndim - core_ndim :])
    return array if array.shape == shape else get_namespace(array).broadcast_to(array, shape)


def concat_batched(arrays: Sequence[Array], axis: int, core_ndim: int = 2) -> Array:
    """Concatenate `arrays` along `axis`, one of their last `core_ndim` axes.

    The batch axes before those are broadcast against each other.
    """
    batch_shapes = {array.shape[:-core_ndim] for array in arrays}
    if len(batch_shapes) > 1:
        batch_shape = broadcast_shapes(*batch_shapes)
        arrays = [broadcast_batch(array, batch_shape, core_ndim) for array in arrays]
    return get_namespace(arrays[0]).concat(arrays, axis=axis)


def ignore_float_errors() -> np.errstate:
    """Suppress NumPy's floating-point warnings, as a context manager or a decorator."""
    return np.errstate(all="ignore")
