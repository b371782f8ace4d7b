"""Conversion of lists, masked arrays and frames to NumPy arrays, preserving missing values.

Throughout, `name` is the name of the argument in error messages.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autodiff import Array

SCALAR_TYPES = frozenset({float, int, bool, np.float64})
_NON_NUMERIC_TYPES = (str, bytes, np.datetime64, np.timedelta64)


def as_frame(value: Any) -> Any:
    """Wrap `value` as a narwhals frame if it is an in-memory table, or else return None.

    An Arrow record batch and a series of structs count as tables.
    """
    if not (hasattr(type(value), "columns") or hasattr(type(value), "__arrow_c_stream__")):
        return None
    import narwhals

    if narwhals.dependencies.is_into_dataframe(value):
        return narwhals.from_native(value)
    if isinstance(value, getattr(narwhals.dependencies.get_pyarrow(), "RecordBatch", ())):
        return narwhals.from_arrow(value, backend="pyarrow")
    if is_pandas_like(value) or not narwhals.dependencies.is_into_series(value):
        return None
    series = narwhals.from_native(value, series_only=True)
    if not isinstance(series.dtype, narwhals.Struct):
        return None
    fields = {field.name: series.struct.field(field.name) for field in series.dtype.fields}
    return narwhals.from_dict(fields)


def is_pandas_like(value: Any) -> bool:
    """Whether `value` is a frame or series of pandas, or of a library with the pandas API."""
    return hasattr(value, "iloc") and hasattr(value, "take")


def is_xarray(value: Any) -> bool:
    """Whether `value` is an xarray DataArray."""
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def get_pandas_indexes(value: Any) -> list[Any]:
    """Return the pandas index, or None, of each axis of a pandas or xarray object `value`.

    The list is empty for any other type.
    """
    if is_xarray(value):
        return [value.indexes.get(dim) for dim in value.dims]
    return list(value.axes) if is_pandas_like(value) else []


def is_dask_collection(value: Any) -> bool:
    """Whether `value` is lazy. An xarray object in memory has Dask's methods, but is not."""
    return "dask" in sys.modules and bool(sys.modules["dask"].is_dask_collection(value))


def as_host_array(name: str, value: Any, missing: Any = np.nan) -> Array:
    """Convert `value` to a numeric or boolean NumPy array. Masked or null entries are `missing`.

    Raises TypeError or ValueError if `value` is ragged or not numeric.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        mask = np.ma.getmaskarray(value)
        data = np.asarray(value)
        return as_host_array(name, np.where(mask, missing, data) if mask.any() else data, missing)
    if isinstance(value, list | tuple) and not is_scalar_list(value):
        value = [
            as_host_array(name, item, missing) if _is_container(item) else item for item in value
        ]
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a rectangular array of numbers: {error}") from error
    # Unlike pandas, other libraries convert dates to numbers when they stack columns.
    if array.dtype.kind not in "biufc" or not is_pandas_like(value):
        check_numeric_columns(name, value)
    if array.dtype == object and value is not None:
        array = _convert_object_array(name, array, missing)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must hold numbers, not strings, dates or other objects; "
            f"got {type(value).__name__} of {array.dtype}"
        )
    return array


def check_numeric_columns(name: str, value: Any) -> None:
    """Raise TypeError if `value` is a frame with a column that cannot be converted to numbers."""
    if is_pandas_like(value) and all(dtype.kind in "biuf" for dtype in set(np.ravel(value.dtypes))):
        # Reading the schema of a pandas frame with many columns would take longer than scoring it.
        return
    frame = as_frame(value)
    if frame is None:
        return
    for column, dtype in frame.schema.items():
        if dtype.is_numeric() or dtype == sys.modules["narwhals"].Boolean:
            continue
        try:
            as_host_array(name, frame.get_column(column).to_native())
        except TypeError, ValueError:
            raise TypeError(
                f"{name} must hold numbers, but column {column!r} holds {dtype}"
            ) from None


def _is_container(value: Any) -> bool:
    """Whether `value` has a length and is not a string."""
    return hasattr(value, "__len__") and not isinstance(value, str | bytes)


def is_scalar_list(items: Sequence[Any]) -> bool:
    """Whether `items` is a list of scalars, or of lists of them, and so has no mask or labels."""
    item_types = set(map(type, items))
    if item_types and item_types <= {list, tuple}:
        item_types = set(map(type, itertools.chain.from_iterable(items)))
    return item_types <= SCALAR_TYPES


def _convert_object_array(name: str, array: Array, missing: Any) -> Array:
    """Convert the object `array` to bool or float64, with `missing` for None and `pandas.NA`."""
    entry_types = set(map(type, array.flat))
    for entry_type in entry_types:
        if issubclass(entry_type, _NON_NUMERIC_TYPES):
            raise TypeError(
                f"{name} must hold numbers, not strings or dates; got {entry_type.__name__}"
            )
    null_types = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    if entry_types & null_types:
        is_null = np.vectorize(lambda entry: type(entry) in null_types, otypes=[bool])
        array = np.where(is_null(array), missing, array)
        entry_types = (entry_types - null_types) | {type(missing)}
    is_boolean = entry_types and entry_types <= {bool, np.bool_}
    try:
        return array.astype(bool if is_boolean else float)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a rectangular array of numbers: {error}") from error
