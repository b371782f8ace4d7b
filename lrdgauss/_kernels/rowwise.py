"""Elementwise operations and reductions along each of many rows.

An argument named `scratch` is a temporary that the function may overwrite.
"""

import math

import numpy as np

from .._backend import tuning
from .._backend.arrays import broadcast_shapes, get_namespace, sum_last_axis, take
from .._backend.autodiff import Array, is_inplace_unsafe
from .._backend.parallel.workspace import allocate_scratch
from .._backend.tuning import kernel, tuned


@kernel
def squared_norm(rows: Array) -> Array:
    """Compute the sum of squares along the last axis of `rows`."""
    # The compatibility implementations of `vecdot` copy their input.
    return sum_last_axis(rows * rows)


@tuned(squared_norm, "numpy")
def _squared_norm_numpy(rows: Array) -> Array:
    """Compute `squared_norm` without a temporary array of squares."""
    if rows.ndim == 1:
        return rows.dot(rows)
    # `vecdot` has less fixed overhead than `einsum`, but makes one call for every row.
    if rows.size < 256 * rows.shape[-1] and rows.strides[-1] == rows.itemsize:
        return np.vecdot(rows, rows)
    return np.einsum("...i,...i->...", rows, rows)


def square_entries(rows: Array) -> Array:
    """Square `rows` elementwise into a separate array, which on NumPy may be a workspace buffer."""
    use_buffer = type(rows) is np.ndarray and rows.strides[-1] == rows.itemsize
    return np.square(rows, allocate_scratch(rows.shape, rows.dtype)) if use_buffer else rows * rows


def square_in_place(scratch: Array) -> Array:
    """Square `scratch` elementwise, in place unless a derivative needs its old values."""
    return scratch * scratch if is_inplace_unsafe(scratch) else scratch.__imul__(scratch)


def scale_in_place(scratch: Array, factors: Array) -> Array:
    """Compute `scratch * factors`, in place unless a derivative needs the old values."""
    needs_copy = is_inplace_unsafe(scratch) or is_inplace_unsafe(factors)
    return scratch * factors if needs_copy else scratch.__imul__(factors)


@kernel
def center_rows(rows: Array, origin: Array) -> Array:
    """Compute `rows - origin`."""
    return rows - origin


@tuned(center_rows, "numpy")
def _center_rows_numpy(rows: Array, origin: Array) -> Array:
    """Compute `center_rows`, in a workspace buffer if the result is large."""
    if rows.size * math.prod(origin.shape[:-2]) < tuning.MIN_RELAYOUT_SIZE or rows.ndim == 1:
        return rows - origin
    shape = broadcast_shapes(rows.shape, origin.shape)
    dtype = np.result_type(rows, origin)
    if origin.ndim == 3 and origin.shape[1] == 1 and shape[-1] < tuning.MIN_VECTORIZED_COLUMNS:
        # The rows are too short to vectorize, so make the sample axis the contiguous one.
        out = allocate_scratch((*shape[:-2], shape[-1], shape[-2]), dtype)
        return np.subtract(np.ascontiguousarray(rows.mT), origin.mT, out).mT
    if rows.strides[-1] != rows.itemsize:
        return rows - origin
    return np.subtract(rows, origin, allocate_scratch(shape, dtype))


@kernel
def add_into(scratch: Array, term: Array, out: Array) -> Array:
    """Compute `scratch + term`, and store it in `out` unless `out` is None."""
    if is_inplace_unsafe(scratch) or is_inplace_unsafe(term):
        scratch = scratch + term
    else:
        scratch += term
    if out is None:
        return scratch
    out[...] = scratch
    return out


@tuned(add_into, "numpy")
@tuned(add_into, "cupy")
def _add_into_fused(scratch: Array, term: Array, out: Array) -> Array:
    """Compute `add_into` in one pass, with the `out` parameter of the backend's `add`."""
    return get_namespace(scratch).add(scratch, term, out=scratch if out is None else out)


@kernel
def scale_and_add(scratch: Array, scale: Array, term: Array, offset: Array, out: Array) -> Array:
    """Compute `scratch * scale + term + offset`, and store it in `out` unless `out` is None."""
    if is_inplace_unsafe(scale) or is_inplace_unsafe(term):
        return add_into(scratch * scale + term, offset, out)
    scratch *= scale
    scratch += term
    return add_into(scratch, offset, out)


@tuned(scale_and_add, "cupy")
def _scale_and_add_cupy(
    scratch: Array, scale: Array, term: Array, offset: Array, out: Array
) -> Array:
    """Compute `scale_and_add` with one fused CUDA kernel."""
    from . import cuda

    out = scratch if out is None else out
    cuda.scale_and_add(scratch, scale, term, offset, out)
    return out


@kernel
def replace_masked(scratch: Array, mask: Array, values: Array) -> Array:
    """Return `scratch` with `values` where `mask`, a host mask of its leading axes, is true."""
    xp = get_namespace(scratch)
    # The Array API has no scatter, so gather from the concatenation of the old and new values.
    source_indices = np.arange(mask.size)
    source_indices[mask.ravel()] = mask.size + np.arange(values.shape[0])
    flat = xp.reshape(scratch, (mask.size, *values.shape[1:]))
    return xp.reshape(take(xp.concat([flat, values]), source_indices, 0), scratch.shape)


@tuned(replace_masked, "numpy")
def _replace_masked_numpy(scratch: Array, mask: Array, values: Array) -> Array:
    """Compute `replace_masked` by assignment in place."""
    scratch[mask] = values
    return scratch
