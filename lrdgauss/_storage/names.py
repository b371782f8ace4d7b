"""Feature names as entries of an archive: `names` if all are strings, otherwise `names_json`."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backend.autodiff import Array
from .._backend.validation.feature_names import FeatureNames, format_label

# A datetime is also a date, so it comes first.
_DATE_TYPES = {"datetime": datetime.datetime, "date": datetime.date}


def encode_names(names: Sequence[Any] | None) -> dict[str, Array]:
    """Return the archive entries that store `names`, which are none if `names` is None."""
    if names is None:
        return {}
    if not all(isinstance(name, str) for name in names):
        return {"names_json": np.array(json.dumps(names, default=_encode_label))}
    if invalid_names := [name for name in names if name.endswith("\0")]:
        raise ValueError(
            f"names must not end in a null character, which NumPy would drop; got {invalid_names}"
        )
    return {"names": np.array(names)}


def pop_names(fields: dict[str, Array]) -> FeatureNames | None:
    """Remove the entry that `encode_names` wrote from `fields`, and return its names."""
    if "names" in fields:
        labels = fields.pop("names")
        if labels.dtype.kind != "U" or labels.ndim != 1:
            raise TypeError(f"names must be a vector of strings, got {labels.dtype}{labels.shape}")
        return FeatureNames.from_labels("names", labels.tolist())
    if "names_json" not in fields:
        return None
    names = FeatureNames(_decode_label(json.loads(fields.pop("names_json").item())))
    if (n_distinct := len(names.index_by_text)) < len(names):
        raise ValueError(
            f"names_json must hold distinct names, got {n_distinct} distinct among {len(names)}"
        )
    return names


def _encode_label(label: Any) -> Any:
    """Convert a `label` that `json` cannot serialize to a value that it can.

    A label of an unknown type becomes the text by which labels are matched.
    """
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    for key, date_type in _DATE_TYPES.items():
        # A datetime cannot hold the nanoseconds of a pandas timestamp.
        if isinstance(label, date_type) and getattr(label, "nanosecond", 0) == 0:
            return {key: label.isoformat()}
    return format_label(label)


def _decode_label(value: Any) -> Any:
    """Convert the parsed JSON `value` back to a label, or to a tuple of labels."""
    if isinstance(value, list):
        return tuple(map(_decode_label, value))
    if isinstance(value, dict):
        [(key, text)] = value.items()
        return _DATE_TYPES[key].fromisoformat(text)
    return value
