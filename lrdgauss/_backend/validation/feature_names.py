"""Feature names, and the rule by which two sets of labels match."""

import collections
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autodiff import Array
from ..host_transfer import to_host

_MAX_ITEMS_SHOWN = 5


class FeatureNames(tuple[Any, ...]):
    """Distinct labels, one for each coordinate: strings, or integers, dates, tuples and so on.

    Two labels match if `format_label` gives the same text for both.
    """

    @classmethod
    def from_labels(cls, argument: str, labels: Sequence[Any] | None) -> FeatureNames | None:
        """Create names from `labels`, or return None if they cannot identify the coordinates.

        Strings must be distinct and not mixed with other types, or the error names `argument`.
        Other labels that repeat, as the index of concatenated series does, give None.
        """
        if labels is None or isinstance(labels, FeatureNames):
            return labels
        if not has_strings(labels):
            names = cls(labels)
            return names if len(names.index_by_text) == len(names) else None
        return _check_distinct(argument, labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the labels, without the cached index."""
        return FeatureNames, (tuple(self),)

    @functools.cached_property
    def index_by_text(self) -> dict[str, int]:
        """The index of each name, keyed by its `format_label` text."""
        return {format_label(name): index for index, name in enumerate(self)}

    def get_indices(self, argument: str, labels: Sequence[Any]) -> list[int]:
        """Return the index of each of `labels`, or raise IndexError that names `argument`."""
        indices = [self.index_by_text.get(format_label(label), -1) for label in labels]
        if unknown := [label for label, index in zip(labels, indices, strict=True) if index < 0]:
            raise IndexError(
                f"{argument} has the unknown name(s) {format_items(unknown)}; "
                f"expected any of {format_items(self)}"
            )
        return indices


def format_label(label: Any) -> str:
    """Return the canonical text of `label`, whichever library or file it has passed through.

    10107, 10107.0 and "10107" are one label. So are a date and a timestamp at its midnight, and
    one instant in two time zones.
    """
    if type(label) is str:
        return label
    if isinstance(label, np.datetime64):
        label = label.astype("datetime64[us]").item()
    if isinstance(label, datetime.datetime):
        if label.tzinfo is not None:
            label = label.astimezone(datetime.UTC)
        return str(label.isoformat()).removesuffix("T00:00:00")
    if isinstance(label, tuple):
        return repr(tuple(map(format_label, label)))
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def has_strings(labels: Sequence[Any]) -> bool:
    """Whether any of `labels` is a string."""
    return any(isinstance(label, str) for label in labels)


def has_common_label(labels: Sequence[Any], names: Sequence[Any]) -> bool:
    """Whether any of `labels` matches one of `names`."""
    names = names if isinstance(names, FeatureNames) else FeatureNames(names)
    return not names.index_by_text.keys().isdisjoint(map(format_label, labels))


def is_alignable(labels: Sequence[Any], names: Sequence[Any]) -> bool:
    """Whether `labels` must be aligned with `names`: both hold strings, or they share a label."""
    return (
        labels == names
        or (has_strings(labels) and has_strings(names))
        or has_common_label(labels, names)
    )


def select_names(names: FeatureNames | None, indices: Array) -> FeatureNames | None:
    """Return the `names` at the host `indices`, or None if `names` is None."""
    return names and FeatureNames(map(names.__getitem__, indices.tolist()))


def concatenate_names(
    first: FeatureNames | None, second: FeatureNames | None
) -> FeatureNames | None:
    """Return the names `first` followed by `second`.

    The result is None if either is None, if they share a name, or if only one has strings.
    """
    if not (first and second) or has_strings(first) != has_strings(second):
        return None
    return None if has_common_label(first, second) else FeatureNames(first + second)


def get_permutation(
    argument: str, labels: Sequence[Any] | None, names: Sequence[Any] | None
) -> Array:
    """Return the index in `labels` of each of `names`, or None if they are matched by position.

    Labels that are alignable with `names` must hold each exactly once, or the error names
    `argument`.
    """
    if labels is None or names is None or labels == names or not is_alignable(labels, names):
        return None
    indices = _check_distinct(argument, labels).index_by_text
    texts = list(map(format_label, names))
    expected = set(texts)
    missing = [name for name, text in zip(names, texts, strict=True) if text not in indices]
    unknown = [labels[index] for text, index in indices.items() if text not in expected]
    if missing or unknown or len(labels) != len(names):
        problems = []
        if missing:
            problems.append(f"lacks {format_items(missing)}")
        if unknown:
            problems.append(f"has the unknown {format_items(unknown)}")
        raise ValueError(
            f"{argument} must have the names {format_items(names)} in any order, "
            f"but {' and '.join(problems) or 'those are not distinct'}"
        )
    return np.array([indices[text] for text in texts])


def _check_distinct(argument: str, labels: Sequence[Any]) -> FeatureNames:
    """Convert `labels` to `FeatureNames`.

    Duplicates, or strings mixed with other types, raise an error that names `argument`.
    """
    if isinstance(labels, FeatureNames):
        return labels
    if has_strings(labels):
        if non_strings := [label for label in labels if not isinstance(label, str)]:
            raise TypeError(
                f"{argument} must not mix string labels with others, "
                f"got {format_items(non_strings)}"
            )
        labels = list(map(str, labels))  # `np.str_` has a different repr from `str`.
    names = FeatureNames(labels)
    if len(names.index_by_text) < len(names):
        counts = collections.Counter(map(format_label, names))
        repeated = [names[names.index_by_text[text]] for text in counts if counts[text] > 1]
        raise ValueError(
            f"{argument} must have distinct names, got {format_items(repeated)} repeated"
        )
    return names


def format_items(items: Sequence[Any]) -> str:
    """Format the first few `items` for an error message, with the number that are omitted."""
    n_omitted = len(items) - _MAX_ITEMS_SHOWN
    suffix = f" and {n_omitted} more" if n_omitted > 0 else ""
    return ", ".join(map(repr, items[:_MAX_ITEMS_SHOWN])) + suffix


def read_error_location(names: FeatureNames | None, is_invalid: Array, axis: int = -1) -> str:
    """Return a message suffix that lists the `names` along `axis` where `is_invalid` has a True.

    The suffix is empty if `names` is None.
    """
    if names is None:
        return ""
    has_invalid = np.moveaxis(to_host(is_invalid), axis, 0).reshape(len(names), -1).any(axis=1)
    return f" at {format_items([names[index] for index in np.flatnonzero(has_invalid)])}"
