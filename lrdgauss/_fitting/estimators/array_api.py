"""The conventions of scikit-learn's `array_api_dispatch` setting."""

from typing import Any

import array_api_compat as compat
from sklearn import get_config

from ..._backend.arrays import get_backend_name, get_device, get_namespace, is_array
from ..._backend.host_transfer import to_host


def is_dispatch_enabled() -> bool:
    """Whether scikit-learn's `array_api_dispatch` is set."""
    return bool(get_config()["array_api_dispatch"])


def is_in_memory_array(value: Any) -> bool:
    """Whether `value` is an array of any backend other than Dask."""
    return is_array(value) and not compat.is_dask_array(value)


def adapt_to_input(value: Any, X: Any) -> Any:
    """Under `array_api_dispatch`, convert an array `value` so that it can be combined with `X`.

    scikit-learn lets `y` and `sample_weight` have another backend or device than `X`.
    """
    if not is_in_memory_array(value) or not is_dispatch_enabled():
        return value
    if not is_in_memory_array(X):
        return value if compat.is_numpy_array(value) else to_host(value)
    if get_namespace(value) is get_namespace(X) and get_device(value) == get_device(X):
        return value
    # A list follows the backend and device of `X`, which may have no float64.
    return to_host(value).tolist()


def check_same_backend(estimator: Any, method: str, X: Any) -> None:
    """Under `array_api_dispatch`, raise scikit-learn's error for `X` of another backend."""
    if is_in_memory_array(X) and hasattr(estimator, "mixture_"):
        expected, actual = get_backend_name(estimator.mixture_._like), get_backend_name(X)
        if actual != expected and is_dispatch_enabled():
            raise ValueError(
                f"X in {type(estimator).__name__}.{method}() must use the same namespace as in "
                f"fit(): expected {expected}, got {actual}"
            )
