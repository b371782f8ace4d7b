"""Grouping of rows by label, so that work shared within a label needs no loop over rows.

A *group* is a set of rows with the same label. An *index batch* is a host matrix
(n_groups, group_size) of row indices, each of whose rows is a group.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..arrays import concat_batched, get_namespace, take
from ..autodiff import Array
from ..host_transfer import to_host
from ..tree_math import tree_map
from .executor import parallel_map, split_range


def read_pattern_labels(mask: Array) -> Array:
    """Return host integer labels (n,) that are equal exactly where rows of `mask` (n, d) are."""
    packed = np.ascontiguousarray(np.packbits(to_host(mask), axis=-1))
    row_bytes = packed.view(f"V{packed.shape[-1]}")[:, 0]
    _, labels = np.unique(row_bytes, return_inverse=True)
    return labels


def make_index_batches(labels: Array, block_rows: int, overhead: int) -> Iterator[Array]:
    """Yield index batches that contain each row of the host `labels` (n,) exactly once.

    Each label's rows are split into groups whose sizes are powers of two, so there are O(log n)
    group sizes and no padding. A batch has at most about `block_rows` rows, where each group
    counts as `overhead` additional rows.
    """
    order = np.argsort(labels, kind="stable")
    _, label_starts, n_remaining = np.unique(labels[order], return_index=True, return_counts=True)
    max_group_size = max(1, min(block_rows, int(n_remaining.max(initial=1))))
    for exponent in reversed(range(max_group_size.bit_length())):
        group_size = 1 << exponent
        group_counts, n_remaining = np.divmod(n_remaining, group_size)
        first_groups = np.cumsum(group_counts) - group_counts
        index_in_label = np.arange(group_counts.sum()) - np.repeat(first_groups, group_counts)
        group_starts = np.repeat(label_starts, group_counts) + group_size * index_in_label
        label_starts = label_starts + group_counts * group_size
        if group_starts.size:
            max_groups = block_rows // (group_size + overhead)
            for batch_slice in split_range(group_starts.size, max_groups):
                yield order[group_starts[batch_slice, None] + np.arange(group_size)]


def _compute_group_bounds(label_counts: Array, group_size: int) -> tuple[Array, Array]:
    """Split each label's rows into groups of `group_size`, of which the last may be shorter.

    `label_counts` is the number of rows with each label. For each group, this returns its start
    and the end of its label, both as offsets into the rows sorted by label.
    """
    group_counts = -(-label_counts // group_size)
    first_groups = np.cumsum(group_counts) - group_counts
    label_ends = np.cumsum(label_counts)
    group_starts = group_size * np.arange(group_counts.sum())
    group_starts += np.repeat(label_ends - label_counts - group_size * first_groups, group_counts)
    return group_starts, label_ends.repeat(group_counts)


def make_padded_batches(labels: Array, block_rows: int, overhead: int) -> Iterator[Array]:
    """Return index batches of one group size that contain every row of the host `labels` (n,).

    The labels must be small non-negative integers. A short group is padded by repeating its last
    row. A batch has at most about `block_rows` rows, where each group counts as `overhead`
    additional rows.
    """
    label_counts = np.bincount(labels)
    # NumPy's stable sort takes linear time for integers of at most 16 bits.
    order = np.argsort(labels.astype(np.min_scalar_type(label_counts.size)), kind="stable")
    rows_per_label = labels.size // int(np.count_nonzero(label_counts))
    group_size = max(1, rows_per_label // 16, min(rows_per_label // 2, overhead))
    group_starts, label_ends = _compute_group_bounds(label_counts, group_size)
    groups = order[
        np.minimum(group_starts[:, None] + np.arange(group_size), label_ends[:, None] - 1)
    ]
    batch_slices = split_range(group_starts.size, block_rows // (group_size + overhead))
    return (groups[batch_slice] for batch_slice in batch_slices)


def make_masked_batches(
    labels: Array, block_rows: int, overhead: int
) -> Iterator[tuple[Array, Array]]:
    """Yield index batches, with masks, that contain every row of the host `labels` (n,).

    The labels must be non-negative integers. Each is split into as few groups as possible. A short
    group is padded by repeating its last row, and the mask, of the batch's shape, is false at the
    padding. A batch has at most about `block_rows` rows, where each group counts as `overhead`
    additional rows.
    """
    order = np.argsort(labels, stable=True)
    group_starts, label_ends = _compute_group_bounds(np.bincount(labels), block_rows)
    group_sizes = np.minimum(block_rows, label_ends - group_starts)
    # Round up to three significant bits and a multiple of 4, so that few distinct sizes remain.
    granularity = 1 << np.maximum(np.log2(group_sizes).astype(int) - 2, 2)
    padded_sizes = -(-group_sizes // granularity) * granularity
    for padded_size in np.unique(padded_sizes)[::-1]:
        group_indices = np.flatnonzero(padded_sizes == padded_size)
        offsets = np.arange(padded_size)
        for batch_slice in split_range(group_indices.size, block_rows // (padded_size + overhead)):
            batch_groups = group_indices[batch_slice]
            last_offsets = group_sizes[batch_groups, None] - 1
            index_batch = order[
                group_starts[batch_groups, None] + np.minimum(offsets, last_offsets)
            ]
            yield index_batch, offsets <= last_offsets


def take_index_batch(array: Array, index_batch: Array) -> Array:
    """Gather `array` (n, ...) along its first axis, giving (*index_batch.shape, ...)."""
    if isinstance(array, np.ndarray):  # `np.take` would first copy all of a strided array.
        return array[index_batch]
    gathered = take(array, get_namespace(index_batch).reshape(index_batch, (-1,)), axis=0)
    return get_namespace(array).reshape(gathered, (*index_batch.shape, *array.shape[1:]))


def sum_by_label(labels: Array, tree: Any) -> Any:
    """Sum the rows of each leaf (n, ...) of `tree` by the host `labels` (n,).

    Each leaf of the result has one row for each distinct label, in ascending order.
    """

    def sum_groups(index_batches: list[Array], leaf: Array) -> Array:
        """Reduce `leaf` to one row for each group of `index_batches`."""
        xp = get_namespace(leaf)
        return xp.concat([xp.sum(take_index_batch(leaf, batch), axis=1) for batch in index_batches])

    # A label can span several groups, so repeat until each has one row.
    while np.unique(labels).size < labels.size:
        index_batches = list(make_index_batches(labels, labels.size, overhead=0))
        labels = np.concatenate([labels[batch[:, 0]] for batch in index_batches])
        tree = tree_map(functools.partial(sum_groups, index_batches), tree)
    order = np.argsort(labels)
    return tree_map(lambda leaf: take(leaf, order, axis=0), tree)


def flatten_groups(grouped: Array) -> Array:
    """Reshape `grouped` (..., n_groups, group_size, d) to (..., n_groups × group_size, d)."""
    *batch_shape, n_groups, group_size, n_columns = grouped.shape
    return get_namespace(grouped).reshape(grouped, (*batch_shape, n_groups * group_size, n_columns))


def map_index_batches(
    function: Callable[[Array], Any], index_batches: list[Array], threaded: bool = False
) -> Any:
    """Apply `function` to each of `index_batches`, and merge the results in the original row order.

    `function` returns an array (..., n_groups × group_size, m) or a tree of them, and each merged
    array is (..., n, m). If `threaded`, `function` may be called from several threads at once.
    """
    row_indices = np.concatenate([batch.ravel() for batch in index_batches])
    result_indices = np.empty(row_indices.max() + 1, row_indices.dtype)
    result_indices[row_indices] = np.arange(row_indices.size)

    def restore_row_order(*batch_results: Array) -> Array:
        """Concatenate one leaf of every batch's result, and select its rows in original order."""
        if len(batch_results) == 1:
            return take(batch_results[0], result_indices, axis=-2)
        return take(concat_batched(batch_results, axis=-2), result_indices, axis=-2)

    return tree_map(restore_row_order, *parallel_map(function, index_batches, threaded))
