"""Conversion and validation of arguments that select coordinates.

Throughout, `name` is the name of the argument in error messages, and `names` are the feature names
of the distribution, or None.
"""

import itertools
import numbers
from collections.abc import KeysView
from typing import Any

import numpy as np

from ..arrays import is_array
from ..autodiff import Array
from ..host_transfer import read_any, to_host
from .alignment import get_axis_labels
from .conversion import as_host_array, is_pandas_like
from .feature_names import FeatureNames, format_items, get_permutation


def as_indices(name: str, value: Any, dim: int, names: FeatureNames | None) -> Array:
    """Convert `value` to a host array of distinct indices in range(dim), in the order given.

    `value` holds integers or names, or is a slice, a range or a boolean mask. Indices are checked
    on the host, which synchronizes a device array, because CuPy wraps and JAX clamps an index that
    is out of range.
    """
    if isinstance(value, slice):
        if isinstance(value.start, str) or isinstance(value.stop, str):
            raise TypeError(f"{name} as a slice must have integer ends, got {value}")
        return np.arange(*value.indices(dim))
    if isinstance(value, range):
        value = np.arange(value.start, value.stop, value.step)
    indices = _resolve_names(name, value, names)
    if indices.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {indices.shape}")
    if indices.dtype == bool:
        permutation = get_permutation(name, get_axis_labels(value), names)
        if indices.size != dim:
            raise IndexError(f"{name} as a mask must have length {dim}, got {indices.size}")
        return np.flatnonzero(indices if permutation is None else indices[permutation])
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must be integers, names, a slice or a mask, got dtype {indices.dtype}"
        )
    if not indices.size:
        return indices.astype(np.int64)
    # argmin and argmax have several times less call overhead than min and max.
    min_index = int(indices[indices.argmin()])
    max_index = int(indices[indices.argmax()])
    if min_index < -dim or max_index >= dim:
        invalid_index = min_index if min_index < -dim else max_index
        message = f"{name} has index {invalid_index}, out of range for dim {dim}"
        if names and str(invalid_index) in names.index_by_text:
            message += f"; an integer is a position, so pass '{invalid_index}' for that name"
        raise IndexError(message)
    indices = indices.astype(np.int64)
    if min_index < 0:
        indices %= dim
    if read_any(indices[1:] <= indices[:-1]):  # Strictly increasing indices need no sort.
        sorted_indices = np.sort(indices)
        repeated = sorted_indices[1:][sorted_indices[1:] == sorted_indices[:-1]]
        if repeated.size:
            raise ValueError(
                f"{name} must be distinct, got {_format_coordinate(repeated[0], names)} repeated"
            )
    return indices


def as_keep_indices(keep: Any, dim: int, names: FeatureNames | None, given: Array = None) -> Array:
    """Convert `keep` to the host indices of the coordinates of a result.

    If `keep` is None, these are all of range(dim) except the host indices `given`. Raises
    ValueError if they overlap `given`, or if there are none.
    """
    is_given = np.zeros(dim, dtype=bool)
    if given is not None:
        is_given[given] = True
    indices = (~is_given).nonzero()[0] if keep is None else as_indices("keep", keep, dim, names)
    if given is not None and read_any(is_given[indices]):
        first_overlap = int(indices[is_given[indices]][0])
        raise ValueError(f"given and keep overlap at {_format_coordinate(first_overlap, names)}")
    if not indices.size:
        raise ValueError("keep must leave at least one coordinate, got none")
    return indices


def _resolve_names(name: str, value: Any, names: FeatureNames | None) -> Array:
    """Convert `value` to a host array, replacing each feature name by its index in `names`."""
    if type(value) is not np.ndarray and is_array(value):
        if hasattr(value, "mask"):
            value = as_host_array(name, value, _get_fill_value(value))
        else:
            value = to_host(value)
    value = list(value) if isinstance(value, KeysView) else value
    indices = np.array(value, copy=None, ndmin=1)
    if indices.dtype.kind in "biu" and indices.ndim == 1:
        return indices
    items = list(value if isinstance(value, list | tuple) or is_pandas_like(value) else indices)
    if any(isinstance(item, bool | np.bool_) for item in items):  # A mask with null entries.
        return as_host_array(name, indices, missing=False)
    # Where the names are dates, tuples or the like, every entry but an integer is a name.
    has_other_names = bool(names and not isinstance(names[0], str | numbers.Integral))
    is_name = [
        isinstance(item, str)
        or (has_other_names and not isinstance(item, numbers.Integral | list | np.ndarray))
        for item in items
    ]
    labels = list(itertools.compress(items, is_name))
    if not labels:
        if indices.dtype != object:
            return indices
        if all(isinstance(item, numbers.Integral) for item in items):
            return np.array(items)
        return as_host_array(name, indices, missing=False)
    labels = [str(label) if isinstance(label, str) else label for label in labels]
    if names is None:
        raise IndexError(
            f"{name} has the name(s) {format_items(labels)}, but the distribution has none"
        )
    named_indices = iter(names.get_indices(name, labels))
    return np.array(
        [
            next(named_indices) if item_is_name else item
            for item, item_is_name in zip(items, is_name, strict=True)
        ]
    )


def _get_fill_value(masked_array: Array) -> Any:
    """Return the replacement for the masked entries of `masked_array`.

    In a boolean mask it is False, which selects nothing. Otherwise it is NaN, which is later
    rejected as not an integer.
    """
    return False if masked_array.dtype == bool else np.nan


def _format_coordinate(index: int, names: FeatureNames | None) -> str:
    """Describe coordinate `index` for an error message, by name if there are `names`."""
    return f"coordinate {index if names is None else repr(names[index])}"
