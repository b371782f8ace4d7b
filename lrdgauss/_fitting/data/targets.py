"""Reading arguments that hold one value per row: targets, class labels and weights."""

from typing import Any

import numpy as np

from ..._backend.arrays import is_array
from ..._backend.host_transfer import to_host
from ..._backend.validation.conversion import is_dask_collection
from ..._backend.validation.feature_names import format_items


def compute_if_lazy(value: Any) -> Any:
    """The in-memory result of a Dask collection. Any other value is returned unchanged."""
    return value.compute() if is_dask_collection(value) else value


def load_to_host(value: Any) -> Any:
    """`value` in host memory. Series, data frames, lists and masked arrays keep their types."""
    value = compute_if_lazy(value)
    return to_host(value) if is_array(value) and not isinstance(value, np.ndarray) else value


def check_no_missing_labels(name: str, labels: Any) -> None:
    """Raise ValueError if host `labels`, one per row, hold None, NaN, NaT, NA or a masked entry."""
    # Without dtype=object, a NaN in a list of strings would become the string "nan".
    is_missing = np.fromiter(map(_is_missing, np.asarray(labels, dtype=object).flat), bool)
    if np.ma.isMaskedArray(labels):
        is_missing |= np.ma.getmaskarray(labels).ravel()
    if row_indices := np.flatnonzero(is_missing).tolist():
        raise ValueError(
            f"{name} must hold a label for each row, with none missing, "
            f"got a missing value at row position(s) {format_items(row_indices)}"
        )


def _is_missing(label: Any) -> bool:
    """Whether `label` is None or, like NaN, NaT and NA, does not equal itself."""
    is_equal = label == label  # For pandas' NA this is NA, which has no truth value.
    return label is None or not (is_equal is True or is_equal is np.True_)
