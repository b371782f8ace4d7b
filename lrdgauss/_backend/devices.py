"""Transfer of arrays between backends and devices, and the settings that each backend needs."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import array_api_compat as compat
import numpy as np

from .arrays import cast, eps, get_backend_name, get_device, get_namespace, get_working_dtype
from .autodiff import Array
from .host_transfer import to_host

_BACKEND_MODULES = {"numpy": "numpy", "cupy": "cupy", "torch": "torch", "jax": "jax.numpy"}
_NULL_CONTEXT = contextlib.nullcontext()
# Separates the machine epsilon of float64 from that of float32.
_MAX_FLOAT64_EPS = 1e-10


class DeviceTarget:
    """The backend, device and dtype to which arrays are moved.

    Each of `backend` (a name or an array module), `device` and `dtype` that is None defaults to
    that of `like`. After a change of backend, the default device is the new backend's default.

    Attributes
    ----------
    like
        An empty array on the target backend and device.
    dtype
        The requested floating dtype, in the target namespace.
    """

    def __init__(self, like: Array, backend: Any, device: Any, dtype: Any) -> None:
        if isinstance(backend, str):
            if backend not in _BACKEND_MODULES:
                raise ValueError(
                    f"backend must be one of {sorted(_BACKEND_MODULES)}, got {backend!r}"
                )
            extra = "cuda12" if backend == "cupy" else None
            backend = import_optional(_BACKEND_MODULES[backend], extra)
        elif backend is not None and not hasattr(backend, "empty"):
            raise TypeError(f"backend must be a name or an array module, got {backend!r}")
        self._xp = xp = get_namespace(like if backend is None else backend.empty(0))
        self._device = get_device(like) if device is None and xp is get_namespace(like) else device

        requested_dtype = like.dtype if dtype is None else dtype
        # The repr identifies a dtype of any backend, as well as a string.
        dtype_repr = "float64" if requested_dtype is float else repr(requested_dtype)
        dtype_name = next((name for name in ("float32", "float64") if name in dtype_repr), None)
        if dtype_name is None:
            raise TypeError(f"dtype must be float32 or float64, got {dtype!r}")
        # array-api-compat's `empty` ignores a CuPy device, whereas its `asarray` selects it.
        self.like = xp.asarray(np.empty(0, np.float32), device=self._device)
        self._working_dtype = get_working_dtype(self.like)
        self.dtype = xp.float32 if dtype_name == "float32" else self._working_dtype
        if dtype is not None and dtype_name == "float64" and self._working_dtype == xp.float32:
            backend_name = get_backend_name(self.like)
            hint = "set jax_enable_x64, or " if backend_name == "jax" else ""
            raise ValueError(
                f"dtype float64 is not available on {backend_name}'s device "
                f"{get_device(self.like)}; {hint}pass dtype float32"
            )

    def move_array(self, array: Array) -> Array:
        """Move `array` to the target backend and device, in that device's working dtype.

        A change of backend goes through the host, and so synchronizes the source device.
        """
        xp = self._xp
        if get_namespace(array) is not xp:
            host_dtype = np.float32 if self._working_dtype == xp.float32 else np.float64
            return xp.asarray(np.array(to_host(array), host_dtype), device=self._device)
        if self._working_dtype == xp.float32:
            # The target device rejects float64, so cast before the transfer.
            array = cast(array, self._working_dtype)
        if self._device is not None and get_device(array) != self._device:
            device = get_device(self.like) if get_backend_name(array) == "cupy" else self._device
            array = compat.to_device(array, device)
        with backend_context(array):
            return cast(array, self._working_dtype)


def import_optional(module_name: str, extra: str | None) -> Any:
    """Import the optional dependency `module_name`, or raise an error with the install command.

    `extra` is the lrdgauss extra that provides the module, or None if there is none.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        package = module_name.partition(".")[0]
        if extra:
            command = f'`pip install ".[{extra}]"` in the lrdgauss source directory'
        else:
            command = f"`pip install {package}`"
        raise ModuleNotFoundError(
            f"the optional dependency {package} is required: run {command}"
        ) from error


def backend_context(like: Array) -> Any:
    """Return a thread-local context with the backend settings that the formulas assume.

    For the backend of `like`, it configures JAX, selects the CuPy device, or disables torch's
    autocast on a device without float64.
    """
    backend = get_backend_name(like)
    if backend == "jax":
        return configure_jax()
    if backend == "cupy":  # CuPy creates arrays and launches kernels on the current device.
        return sys.modules["cupy"].cuda.Device(like.device.id)
    if (
        backend == "torch"
        and _is_in_autocast(like)
        and get_working_dtype(like) == get_namespace(like).float32
    ):
        return sys.modules["torch"].autocast(like.device.type, enabled=False)
    return _NULL_CONTEXT


@contextlib.contextmanager
def configure_jax() -> Iterator[None]:
    """Apply NumPy's broadcasting, standard dtype promotion and full-precision products."""
    jax = sys.modules["jax"]
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        # The default on accelerators rounds the operands of float32 products.
        jax.default_matmul_precision("highest"),
    ):
        yield


def has_reduced_matmul_precision(array: Array) -> bool:
    """Whether the user has enabled reduced precision, such as TF32, for products of `array`.

    Such a setting is process-wide, or also applies to the backward pass, so the library must not
    change it. It does not affect float64 products.
    """
    backend = get_backend_name(array)
    if backend == "cupy":
        return eps(array) > _MAX_FLOAT64_EPS and os.environ.get("CUPY_TF32", "0") != "0"
    if backend != "torch" or eps(array) < _MAX_FLOAT64_EPS:
        return False
    torch_backends = sys.modules["torch"].backends
    settings = torch_backends.cuda if array.is_cuda else torch_backends.mkldnn
    return settings.matmul.fp32_precision not in ("none", "ieee") or _is_in_autocast(array)


def _is_in_autocast(tensor: Array) -> bool:
    """Whether torch's autocast is enabled for the device type of `tensor`."""
    torch = sys.modules["torch"]
    device_type = tensor.device.type
    return bool(
        torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    )
