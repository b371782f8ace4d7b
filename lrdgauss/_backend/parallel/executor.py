"""Partitioning of work into blocks, and their execution. No other module starts a thread.

NumPy's elementwise loops and random generators use one core, so blocks run in parallel instead, on
as many threads as BLAS is allowed. The threads last for one call, and no process-wide limit is
changed: the kernels keep each block's products small enough for BLAS to run them on one thread.
The partition does not depend on the thread count, and the results are combined in order.
"""

import _thread
import collections
import contextlib
import contextvars
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import tuning
from ..arrays import broadcast_shapes, is_on_gpu
from ..autodiff import Array, is_inplace_unsafe
from ..tree_math import tree_add
from .workspace import run_with_workspace

_IS_IN_PARALLEL = contextvars.ContextVar("lrdgauss_in_parallel", default=False)
# Bounds the memory of results that wait for an earlier one before they can be collected.
_MAX_BUFFERED_RESULTS_PER_THREAD = 8


def get_device_block_size(like: Array) -> int:
    """Return the target size, in elements, of a temporary array on the device of `like`."""
    return tuning.GPU_BLOCK_SIZE if is_on_gpu(like) else tuning.CPU_BLOCK_SIZE


def get_block_size(*arrays: Array) -> int:
    """Return the target size, in elements, of a temporary array in a computation on `arrays`.

    It is unlimited under JAX or autograd, where slicing costs more than it saves.
    """
    return sys.maxsize if any(map(is_inplace_unsafe, arrays)) else get_device_block_size(arrays[0])


def split_range(length: int, max_length: int) -> list[slice]:
    """Partition range(length) into few slices of nearly equal length, at most `max_length` each.

    A `max_length` below 1 is treated as 1.
    """
    if length <= max(1, max_length):
        return [slice(0, length)]
    # Round up to an even number of slices, which balances the load between threads.
    n_slice_pairs = -(-length // (2 * max(1, max_length)))
    n_slices = min(length, 2 * n_slice_pairs)
    boundaries = [length * index // n_slices for index in range(n_slices + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def split_columns(x: Array, *others: Array) -> list[slice]:
    """Partition the last axis of `x` so that each tile, broadcast with `others`, fits a block."""
    n_rows = math.prod(broadcast_shapes(*(array.shape[:-1] for array in (x, *others))))
    tile_columns = max(get_block_size(x, *others) // max(1, n_rows), tuning.MIN_TILE_COLUMNS)
    return split_range(x.shape[-1], tile_columns + tile_columns // 2)


def is_threadable(like: Array) -> bool:
    """Whether blocks of `like` benefit from threads. Backends other than NumPy have their own."""
    return isinstance(like, np.ndarray)


def is_in_parallel() -> bool:
    """Whether the caller is one of several blocks that are running on threads."""
    return _IS_IN_PARALLEL.get()


def parallel_map(function: Callable[[Any], Any], items: Sequence[Any], threaded: bool) -> list[Any]:
    """Return `function(item)` for each of `items` in order, using threads if `threaded`."""
    results: list[Any] = []
    parallel_for(function, items, threaded, results.append)
    return results


def parallel_sum(function: Callable[[Any], Any], items: Sequence[Any], threaded: bool) -> Any:
    """Sum `function(item)` over the non-empty `items` in order, using threads if `threaded`.

    `function` returns an array or a tree of arrays.
    """
    total: Any = None

    def add_term(term: Any) -> None:
        """Add `term` to the running total."""
        nonlocal total
        total = term if total is None else tree_add(total, term)

    parallel_for(function, items, threaded, add_term)
    return total


def parallel_for(
    function: Callable[[Any], Any],
    items: Sequence[Any],
    threaded: bool,
    on_result: Callable[[Any], Any] = lambda _: None,
) -> None:
    """Call `function` on each of `items`, and pass the results to `on_result` in order.

    If `threaded`, `function` may run on several threads, unless the caller is already one of them.
    `on_result` always runs on the calling thread.
    """
    can_use_threads = threaded and len(items) > 1 and not is_in_parallel()
    if can_use_threads and (n_threads := _get_thread_count()) > 1:
        _ParallelJob(function, items, on_result).run(min(n_threads, len(items)))
    elif len(items) == 1:
        on_result(function(items[0]))
    else:

        def process_serially() -> None:
            """Process all items on the calling thread."""
            for item in items:
                on_result(function(item))

        run_with_workspace(process_serially)


@functools.cache
def _get_blas_controllers() -> Any:
    """Return threadpoolctl's controllers for the BLAS libraries loaded at the first call."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _get_thread_count() -> int:
    """Return the lowest current thread limit of any BLAS library, at most `MAX_THREADS`."""
    blas_limit = min((blas.num_threads for blas in _get_blas_controllers()), default=1)
    return min(tuning.MAX_THREADS, blas_limit)


class _ParallelJob:
    """A queue of `items` to which the calling thread and its worker threads apply `function`.

    The calling thread passes the results to `on_result` in order. A worker never blocks, and the
    caller blocks only until workers start or finish. An interrupt at any point therefore leaves no
    thread blocked, which the `threading` module does not guarantee.
    """

    def __init__(
        self, function: Callable[[Any], Any], items: Sequence[Any], on_result: Callable[[Any], Any]
    ) -> None:
        self._function = function
        self._items = items
        self._on_result = on_result
        self._pending_indices = collections.deque(range(len(items)))
        self._results: dict[int, Any] = {}
        self._errors: list[BaseException] = []
        self._n_collected = 0
        self._is_paused = False

    def run(self, n_threads: int) -> None:
        """Process all items on `n_threads` threads, including this one, and re-raise any error."""
        # An iteration pauses early if results accumulate behind a stalled thread.
        while self._pending_indices:
            self._is_paused = False
            finished_locks = []
            try:
                with contextlib.suppress(RuntimeError):  # No thread can start during shutdown.
                    for _ in range(n_threads - 1):
                        finished_locks.append(self._start_worker(n_threads))
                run_with_workspace(self._process_items, n_threads, self._collect_results)
            except BaseException:
                self._pending_indices.clear()
                raise
            finally:
                for finished_lock in finished_locks:
                    finished_lock.acquire()
            if self._errors:
                raise self._errors[0]
            self._collect_results()

    def _start_worker(self, n_threads: int) -> _thread.LockType:
        """Start one worker thread, and return a lock that it releases when it finishes."""
        started_lock = _thread.allocate_lock()
        finished_lock = _thread.allocate_lock()
        started_lock.acquire()
        finished_lock.acquire()
        context = contextvars.copy_context()  # The context holds NumPy's error state.
        _thread.start_new_thread(
            context.run, (self._run_worker, n_threads, started_lock, finished_lock)
        )
        # A new thread may be scheduled behind its parent for milliseconds. Blocking lets it run,
        # and the parent then resumes on an idle core.
        started_lock.acquire()
        return finished_lock

    def _run_worker(
        self, n_threads: int, started_lock: _thread.LockType, finished_lock: _thread.LockType
    ) -> None:
        """Process items on a worker thread, and record any error for the caller to raise."""
        started_lock.release()
        try:
            run_with_workspace(self._process_items, n_threads, lambda: None)
        except BaseException as error:
            self._pending_indices.clear()
            self._errors.append(error)
        finally:
            finished_lock.release()

    def _process_items(self, n_threads: int, after_item: Callable[[], None]) -> None:
        """Process items until none is pending or the job pauses, with `after_item()` after each."""
        _IS_IN_PARALLEL.set(True)
        while not self._is_paused:
            try:
                index = self._pending_indices.popleft()
            except IndexError:
                return
            self._results[index] = self._function(self._items[index])
            after_item()
            self._is_paused |= len(self._results) > _MAX_BUFFERED_RESULTS_PER_THREAD * n_threads

    def _collect_results(self) -> None:
        """Pass buffered results to `on_result` in order, up to the first unfinished item."""
        while self._n_collected in self._results:
            self._on_result(self._results.pop(self._n_collected))
            self._n_collected += 1
