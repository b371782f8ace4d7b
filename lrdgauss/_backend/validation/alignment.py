"""Alignment of labeled arguments by name: frames, series, mappings, named tuples and lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import get_namespace, is_array, take
from ..autodiff import Array
from .arrays import as_float_arrays, as_real_array, check_broadcastable
from .conversion import (
    SCALAR_TYPES,
    as_frame,
    get_pandas_indexes,
    is_pandas_like,
    is_scalar_list,
    is_xarray,
)
from .feature_names import get_permutation, has_strings, is_alignable

type Labels = tuple[Any, ...] | None

_UNLABELED_TYPES = SCALAR_TYPES | {np.ndarray, type(None)}


def align_arguments(
    labels_by_axis: dict[str, Labels], /, **arguments: tuple[Any, str]
) -> list[Any]:
    """Reorder the labeled axes of `arguments` consistently. Unlabeled axes are matched by position.

    Each argument is a pair (value, subscripts), with one subscript letter for each trailing axis,
    as in `einsum`. Axes with the same letter take the order of that letter's entry in
    `labels_by_axis`. If there is none, they take the order of the first such axis that has labels,
    which are then stored in `labels_by_axis`. An entry of None marks an axis that is known to have
    no feature names. Returns the aligned values in the order given.
    """
    if all(type(value) in _UNLABELED_TYPES for value, _ in arguments.values()):
        return [value for value, _ in arguments.values()]
    # The rows of a two-dimensional argument with one subscript are a batch axis.
    batch_indexes = {
        name: _get_row_index(value, min_ndim=2)
        for name, (value, subscripts) in arguments.items()
        if len(subscripts) == 1
    }
    _check_same_row_order(batch_indexes)
    aligner = _Aligner(labels_by_axis)
    return [
        aligner.align(name, value, subscripts) for name, (value, subscripts) in arguments.items()
    ]


def align_last_axis(argument: str, value: Any, names: Labels) -> Any:
    """Reorder the last axis of `value` to match `names`, if both have labels.

    `argument` is the name of `value` in error messages.
    """
    if type(value) in _UNLABELED_TYPES:
        return value
    return _Aligner({"d": names}).align(argument, value, "d")


class _Aligner:
    """Aligns the arguments of one call in sequence, recording the labels of each axis.

    `labels_by_axis` maps a subscript letter to its labels, and is updated in place. In the methods,
    `argument` is the name of the value in error messages.
    """

    def __init__(self, labels_by_axis: dict[str, Labels]) -> None:
        self._labels_by_axis = labels_by_axis
        # Disjoint label sets are matched with each other by position, so an axis can have several
        # reference sets. Each is stored in the order of the result.
        self._references = {letter: [names] for letter, names in labels_by_axis.items() if names}

    def align(self, argument: str, value: Any, subscripts: str) -> Any:
        """Reorder each labeled trailing axis of `value` to match its letter in `subscripts`."""
        if type(value) in _UNLABELED_TYPES:
            return value
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            if is_scalar_list(value):
                return value
            return [self.align(argument, item, subscripts) for item in value]
        if not is_pandas_like(value) and (frame := as_frame(value)) is not None:
            value = frame.to_native()
        # A table of samples may have millions of row labels, to which no subscript refers.
        row_labels = get_axis_labels(value, -2) if len(subscripts) > 1 else None
        column_labels = get_axis_labels(value)
        if _is_mapping(value):
            self._check_keys(argument, column_labels, subscripts[-1])
            value = stack_columns(argument, list(value.values()))
        is_square = len(subscripts) > 1 and subscripts[-2] == subscripts[-1]
        if is_square and len(np.shape(value)) > 1:
            row_labels, column_labels = complete_square_labels(row_labels, column_labels)
        for axis, labels in ((-2, row_labels), (-1, column_labels)):
            if not labels or len(subscripts) < -axis:
                continue
            permutation = self._find_order(argument, labels, subscripts[axis])
            if permutation is not None:
                value = _reorder_axis(argument, value, permutation, axis)
        return value

    def _find_order(self, argument: str, labels: tuple[Any, ...], letter: str) -> Array:
        """Record `labels` for the axis `letter`, and return the permutation that aligns them.

        The result is None if no reordering is needed.
        """
        references = self._references.setdefault(letter, [])
        reference = next((names for names in references if is_alignable(labels, names)), None)
        permutation = get_permutation(argument, labels, reference)
        if reference is None:
            references.append(labels)
        names = self._labels_by_axis.get(letter)
        if not names or (has_strings(labels) and not has_strings(names)):
            if permutation is not None:
                labels = tuple(labels[index] for index in permutation)
            self._labels_by_axis[letter] = labels
        return permutation

    def _check_keys(self, argument: str, keys: Labels, letter: str) -> None:
        """Raise TypeError if a mapping's `keys` would be matched to axis `letter` by position.

        The order of a mapping is not meaningful.
        """
        if keys and letter not in self._labels_by_axis:
            return
        references = self._references.get(letter, [])
        if not (keys and any(is_alignable(keys, reference) for reference in references)):
            raise TypeError(
                f"{argument} as a mapping needs names that its keys match, "
                f"got keys {keys} and names {self._labels_by_axis.get(letter)}"
            )


def get_labels(value: Any) -> tuple[Labels, Labels]:
    """Return the labels of the last two axes of `value`, with None for an unlabeled axis."""
    return get_axis_labels(value, -2), get_axis_labels(value, -1)


def get_axis_labels(value: Any, axis: int = -1) -> Labels:
    """Return the labels of `value` along `axis` (-1 or -2), or None if it is unlabeled.

    A default range index counts as unlabeled.
    """
    axes: list[Any] = []
    if _is_mapping(value):
        axes = [value]
    elif isinstance(value, tuple):  # A named tuple, such as a row from `itertuples`.
        axes = [getattr(value, "_fields", ())]
    elif indexes := get_pandas_indexes(value):
        axes = indexes
    elif (frame := as_frame(value)) is not None:
        axes = [frame.columns]
    index = axes[axis] if len(axes) >= -axis else None
    is_default_range = (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)
    if index is None or is_default_range:
        return None
    if not hasattr(index, "to_flat_index"):
        return tuple(index) or None
    index = index.to_flat_index()
    if index.hasnans:  # None, unlike NaN and pd.NA, equals itself.
        index = index.astype(object).where(index.notna(), None)
    return tuple(index.tolist()) or None


def complete_square_labels(row_labels: Labels, column_labels: Labels) -> tuple[Labels, Labels]:
    """Return the row and column labels of a square matrix, inferring one axis if necessary.

    If an axis is unlabeled, or has unrelated labels such as row numbers, both axes get the same
    labels. String labels take precedence.
    """
    if row_labels and column_labels and is_alignable(row_labels, column_labels):
        return row_labels, column_labels
    if row_labels and (has_strings(row_labels) or not column_labels):
        return row_labels, row_labels
    return column_labels, column_labels


def check_row_labels(X: Any, **arguments: Any) -> None:
    """Raise ValueError if per-sample `arguments` have the row index of `X` in another order."""
    _check_same_row_order(
        {name: _get_row_index(value) for name, value in {"X": X, **arguments}.items()}
    )


def _get_row_index(value: Any, min_ndim: int = 1) -> Any:
    """Return the pandas index of the first axis of `value`.

    The result is None if there is no such index, or `value` has fewer than `min_ndim` axes.
    """
    indexes = get_pandas_indexes(value)
    return indexes[0] if len(indexes) >= min_ndim else None


def _check_same_row_order(indexes: dict[str, Any]) -> None:
    """Raise ValueError if one of the pandas `indexes`, keyed by argument name, permutes another.

    Rows are matched by position, so a permutation would pair the wrong rows. Indexes with different
    labels are accepted: a lagged target, or one whose index was reset, is meant to be positional.
    """
    checked_indexes: dict[str, Any] = {}
    for name, index in indexes.items():
        if index is None:
            continue
        for other_name, other_index in checked_indexes.items():
            if len(index) != len(other_index) or index.equals(other_index):
                continue
            unshared_labels = index.to_flat_index().symmetric_difference(
                other_index.to_flat_index(), sort=False
            )
            if unshared_labels.empty:
                raise ValueError(
                    f"{name} has the row labels of {other_name} in another order; reorder it with "
                    f"{name}.loc[{other_name}.index], or pass {name}.to_numpy() to match rows by "
                    "position"
                )
        checked_indexes[name] = index


def _is_mapping(value: Any) -> bool:
    """Whether `value` is a mapping, other than a sparse array that also implements `Mapping`."""
    return isinstance(value, Mapping) and not hasattr(value, "shape")


def _reorder_axis(argument: str, value: Any, permutation: Array, axis: int) -> Any:
    """Apply the host `permutation` along `axis` (-1 or -2) of a frame, series, list or array.

    A length mismatch means that the labels came from the other axis of a matrix that should be
    square, and raises ValueError that names `argument`.
    """
    frame = None if is_pandas_like(value) else as_frame(value)
    shape = np.shape(value) if frame is None else frame.shape
    if len(shape) < -axis or shape[axis] != permutation.size:
        raise ValueError(f"{argument} must be square, got shape {tuple(shape)}")
    if frame is not None:
        indices = permutation.tolist()
        return (frame[:, indices] if axis == -1 else frame[indices, :]).to_native()
    if isinstance(value, list | tuple):
        return np.take(value, permutation, axis).tolist()
    if is_xarray(value):
        return value.isel({value.dims[axis]: permutation})
    if is_pandas_like(value):
        return value.take(permutation, axis + value.ndim)
    return take(value, permutation, axis)


def stack_columns(argument: str, columns: list[Any]) -> Any:
    """Broadcast `columns`, the values of the mapping `argument`, and stack them on a new last axis.

    If no column is an array, the result is a nested list, so that it later takes the backend and
    dtype of the other arguments.
    """
    named_columns = {f"{argument}[{index}]": column for index, column in enumerate(columns)}
    _check_same_row_order({name: _get_row_index(column) for name, column in named_columns.items()})
    has_array = any(map(is_array, columns))
    if has_array:
        arrays = as_float_arrays(**named_columns)
    else:
        arrays = [as_real_array(argument, column) for column in columns]
    shapes = {name: array.shape for name, array in zip(named_columns, arrays, strict=True)}
    check_broadcastable(**shapes)
    if not arrays:
        return []
    xp = get_namespace(arrays[0])
    stacked = xp.stack(xp.broadcast_arrays(*arrays), axis=-1)
    return stacked if has_array else stacked.tolist()
