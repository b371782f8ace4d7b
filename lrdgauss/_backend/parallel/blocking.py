"""Blockwise evaluation of functions of rows that broadcast against a batch of parameters."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import tuning
from ..arrays import Shape, broadcast_shapes, get_device, get_namespace
from ..autodiff import Array
from ..tree_math import tree_map
from .executor import is_threadable, parallel_for, split_range

# One slice for each leading axis of the result.
type _BlockIndex = tuple[slice, ...]


def map_rows(
    function: Callable[..., Any],
    operands: Sequence[Array],
    batch_shape: Shape,
    block_rows: int,
    out: Array = None,
    threaded: bool = False,
) -> Any:
    """Apply a function with batched parameters to rows that broadcast against them, in blocks.

    The axes along which the parameters are constant are merged into one row axis, so that
    `function` can use one matrix product per set of parameters.

    Parameters
    ----------
    function
        Takes one block (*batch_shape, n_rows, n_columns) of each operand, and returns an array
        (*batch_shape, n_rows, ...) or a tree of them. An operand that is constant over the rows
        has n_rows = 1.
    operands
        Arrays (..., n_columns), whose leading axes broadcast with each other and `batch_shape`.
    batch_shape
        The batch shape of the parameters.
    block_rows
        The target number of rows in a block.
    out
        An optional array that receives the result.
    threaded
        Whether `function` may be called from several threads at once.

    Returns
    -------
    The result of `function`, with the broadcast leading axes in place of (*batch_shape, n_rows).
    """
    threaded = threaded and is_threadable(operands[0])
    if not batch_shape and max(operand.ndim for operand in operands) == 2:
        # The operands already have the layout that `function` takes.
        matrices = [operand if operand.ndim == 2 else operand[None, :] for operand in operands]
        n_rows = next((matrix.shape[0] for matrix in matrices if matrix.shape[0] != 1), 1)
        if n_rows <= 1.5 * block_rows:
            if out is None:
                return function(*matrices)
            block_rows = n_rows

        def compute_matrix_block(index: _BlockIndex) -> Any:
            """Apply `function` to the rows at `index`."""
            (row_slice,) = index
            return function(
                *(matrix if matrix.shape[0] == 1 else matrix[row_slice, :] for matrix in matrices)
            )

        row_indices = [(row_slice,) for row_slice in split_range(n_rows, block_rows)]
        return _assemble_blocks(compute_matrix_block, row_indices, (n_rows,), out, threaded)

    xp = get_namespace(operands[0])
    leading_shape = broadcast_shapes(batch_shape, *(operand.shape[:-1] for operand in operands))
    n_leading = len(leading_shape)
    operands = [operand[(None,) * (n_leading + 1 - operand.ndim) + (...,)] for operand in operands]
    if (
        n_leading == 2
        and leading_shape[1:] == batch_shape
        and 0 < leading_shape[0] <= block_rows
        and out is None
    ):
        # One block of rows against a mixture's components needs only a swap of two axes.
        return tree_map(_swap_leading_axes, function(*map(_swap_leading_axes, operands)))

    n_new_axes = n_leading - len(batch_shape)
    padded_batch_shape = (1,) * n_new_axes + tuple(batch_shape)
    row_axes = [axis for axis, length in enumerate(padded_batch_shape) if length == 1]
    permutation = (*(axis for axis in range(n_leading) if axis not in row_axes), *row_axes)
    inverse_permutation = tuple(permutation.index(axis) for axis in range(n_leading))

    def merge_row_axes(operand: Array, block_shape: list[int]) -> Array:
        """Rearrange a block of `operand` as (*batch, n_rows, n_columns)."""
        n_columns = operand.shape[-1]
        batch_lengths = [
            1 if axis in row_axes else operand.shape[axis] for axis in range(n_leading)
        ]
        n_rows = 1
        if any(operand.shape[axis] != 1 for axis in row_axes):
            expanded_shape = [
                block_shape[axis] if axis in row_axes else batch_lengths[axis]
                for axis in range(n_leading)
            ]
            if tuple(expanded_shape) != operand.shape[:-1]:
                operand = xp.broadcast_to(operand, (*expanded_shape, n_columns))
            n_rows = math.prod(block_shape[axis] for axis in row_axes)
        if permutation != tuple(sorted(permutation)):
            operand = xp.permute_dims(operand, (*permutation, n_leading))
        return xp.reshape(operand, (*batch_lengths[n_new_axes:], n_rows, n_columns))

    def compute_block(index: _BlockIndex) -> Any:
        """Apply `function` to the block at `index`, and return the result in broadcast layout."""
        block_shape = [axis_slice.stop - axis_slice.start for axis_slice in index]
        result = function(
            *(merge_row_axes(_slice_operand(operand, index), block_shape) for operand in operands)
        )

        def restore_row_axes(leaf: Array) -> Array:
            """Rearrange `leaf` (*batch_shape, n_rows, ...) as (*block_shape, ...)."""
            trailing_shape = leaf.shape[len(batch_shape) + 1 :]
            leaf = xp.reshape(leaf, (*(block_shape[axis] for axis in permutation), *trailing_shape))
            return xp.permute_dims(leaf, (*inverse_permutation, *range(n_leading, leaf.ndim)))

        return tree_map(restore_row_axes, result)

    # Fill each block from the innermost row axis outward.
    slices_by_axis = [[slice(0, length)] for length in leading_shape]
    max_length = block_rows
    for axis in reversed(row_axes):
        slices_by_axis[axis] = split_range(leading_shape[axis], max_length)
        max_length //= max(1, leading_shape[axis])
    block_indices = list(itertools.product(*slices_by_axis))
    if out is None and len(block_indices) == 1:
        return compute_block(block_indices[0])
    return _assemble_blocks(compute_block, block_indices, leading_shape, out, threaded)


def _swap_leading_axes(array: Array) -> Array:
    """Exchange the first two axes of `array`."""
    return get_namespace(array).permute_dims(array, (1, 0, *range(2, array.ndim)))


def _assemble_blocks(
    compute_block: Callable[[_BlockIndex], Any],
    block_indices: Sequence[_BlockIndex],
    leading_shape: Shape,
    out: Array,
    threaded: bool,
) -> Any:
    """Write `compute_block(index)` to `out[index]` for each of `block_indices`, and return `out`.

    A block is an array or a tree of arrays. If `out` is None, it is allocated with `leading_shape`
    and the trailing axes of the first block to finish.
    """
    # A dict, because `setdefault` is atomic: if two threads allocate at once, the first one wins.
    shared = {} if out is None else {"out": out}

    def allocate_output(leaf: Array) -> Array:
        """Allocate the full-size array for one `leaf` of a block."""
        return _empty_like(leaf, (*leading_shape, *leaf.shape[len(leading_shape) :]))

    def write_block(index: _BlockIndex) -> None:
        """Compute the block at `index`, and copy it into the output."""
        block = compute_block(index)
        if not shared:
            shared.setdefault("out", tree_map(allocate_output, block))
        tree_map(lambda target, leaf: target.__setitem__((*index, ...), leaf), shared["out"], block)

    threaded = threaded and len(block_indices) > tuning.MAX_SERIAL_BLOCKS
    parallel_for(write_block, block_indices, threaded)
    return shared["out"]


def _empty_like(block: Array, shape: Shape) -> Array:
    """Allocate an uninitialized array of `shape` with the dtype and device of `block`."""
    if type(block) is np.ndarray:  # With the block's memory order, the copy needs no transpose.
        return np.empty_like(block, shape=shape)
    return get_namespace(block).empty(shape, dtype=block.dtype, device=get_device(block))


def _slice_operand(operand: Array, index: _BlockIndex) -> Array:
    """Select the block of `operand` at `index`, leaving axes of length 1 to broadcast."""
    is_unsliced = [
        length in (1, axis_slice.stop - axis_slice.start)
        for length, axis_slice in zip(operand.shape, index, strict=False)
    ]
    if all(is_unsliced):
        return operand
    slices = (
        slice(None) if keep_axis else axis_slice
        for keep_axis, axis_slice in zip(is_unsliced, index, strict=True)
    )
    return operand[(*slices, ...)]
