"""Scratch memory that successive blocks reuse. Page faults would cost as much as the arithmetic."""

import contextvars
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import tuning
from ..arrays import DType, Shape
from ..autodiff import Array

_CURRENT_WORKSPACE: contextvars.ContextVar[_Workspace | None] = contextvars.ContextVar(
    "lrdgauss_workspace", default=None
)


class _Workspace:
    """The scratch buffers of one thread.

    `array_refs` holds a weak reference to the array that uses each buffer. A buffer is free when
    its reference returns None.
    """

    def __init__(self) -> None:
        self.buffer_bytes = 16 * tuning.CPU_BLOCK_SIZE
        self.array_refs: list[Callable[[], Array]] = [lambda: None] * tuning.N_WORKSPACE_BUFFERS

    @functools.cached_property
    def buffers(self) -> Any:
        """The buffers (n_buffers, buffer_bytes), which are allocated on first use."""
        return np.empty((len(self.array_refs), self.buffer_bytes), np.uint8)


def run_with_workspace(function: Callable[..., Any], *args: Any) -> None:
    """Call `function(*args)` with a new workspace, which lasts until it returns."""

    def call_in_context() -> None:
        """Install the workspace in the copied context, and call `function`."""
        _CURRENT_WORKSPACE.set(_Workspace())
        function(*args)

    contextvars.copy_context().run(call_in_context)


def allocate_scratch(shape: Shape, dtype: DType) -> Array:
    """Allocate an uninitialized NumPy array of `shape` and `dtype`.

    It uses a free buffer of the current workspace, if there is one, unless the array is too large
    for a buffer or too small to justify occupying one.
    """
    workspace = _CURRENT_WORKSPACE.get()
    n_elements = math.prod(shape)
    if (
        workspace is not None
        and workspace.buffer_bytes // 64 <= n_elements * dtype.itemsize <= workspace.buffer_bytes
    ):
        for index, array_ref in enumerate(workspace.array_refs):
            if array_ref() is None:
                # This array is not a view, so it is the base of its views, which keep it alive.
                base = np.frombuffer(workspace.buffers[index].data, dtype, n_elements)
                workspace.array_refs[index] = weakref.ref(base)
                return base.reshape(shape)
    return np.empty(shape, dtype)
