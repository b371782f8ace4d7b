"""The NumPy namespace without the Python wrappers that dominate the cost of small calls."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np


def _make_reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    """Build a reduction (array, axis, keepdims) that calls `ufunc.reduce` directly."""
    reduce: Any = ufunc.reduce
    return lambda array, axis=None, keepdims=False: reduce(array, axis, None, None, keepdims)


def _flip(array: Any, axis: Any = None) -> Any:
    """Reverse `array` along `axis`, by slicing if that is one of the last two axes."""
    if axis == -1:
        return array[..., ::-1]
    return array[..., ::-1, :] if axis == -2 else np.flip(array, axis)


FAST_NUMPY: Any = types.ModuleType("numpy")
vars(FAST_NUMPY).update(
    vars(np),
    all=_make_reduction(np.logical_and),
    any=_make_reduction(np.logical_or),
    max=_make_reduction(np.maximum),
    min=_make_reduction(np.minimum),
    sum=_make_reduction(np.add),
    argmax=lambda array, axis=None, keepdims=False: array.argmax(axis, keepdims=keepdims),
    argmin=lambda array, axis=None, keepdims=False: array.argmin(axis, keepdims=keepdims),
    cumulative_sum=lambda array, axis=0: np.add.accumulate(array, axis),
    flip=_flip,
    permute_dims=lambda array, axes: array.transpose(axes),
    reshape=lambda array, shape: array.reshape(shape),
    searchsorted=lambda array, values: array.searchsorted(values),
)
