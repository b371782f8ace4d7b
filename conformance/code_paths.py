"""Tuning overrides that force the large-input code paths at sizes that suit exact arithmetic."""

import contextlib

import pytest

from lrdgauss._backend import autodiff, tuning
from lrdgauss._backend.parallel import executor

_MANY_ROWS_OVERRIDES = {
    "MAX_UNBLOCKED_SIZE": 0,
    "MIN_PRECOMPUTE_ROWS": 1,
    "MAX_SMALL_MATMUL_OPS": 0,
    "MIN_RELAYOUT_SIZE": 0,
    "MIN_GATHER_ROWS": 0,
    "MIN_INVERSE_BATCH": 1,
    "MIN_CUDA_KERNEL_ROWS": 1,
    "MAX_SERIAL_LAPACK_SIZE": 0,
    "MIN_GRAM_ROOT_SIZE": 0,
    "MIN_PATTERN_GROUPING_OPS": 0,
}
_HIGH_DIMENSIONAL_OVERRIDES = {
    "MIN_VECTORIZED_COLUMNS": 0,
    "PANEL_COLUMNS": 2,
    "MIN_PANEL_OPS": 0,
    "MAX_THREADED_DENSE_DIM": 3,
    "MAX_DIRECT_INVERSE_DIM": 2,
    "MAX_UNPACKED_SIZE": 4,
    "MAX_DIRECT_CHOLESKY_DIM": 0,
    "MAX_DENSE_EIGEN_DIM": 0,
    "MAX_DENSE_SCATTER_DIM": 0,
    "MIN_GATHER_SAVED_OPS": -1000,
}
_BLOCKED_OVERRIDES = {
    "CPU_BLOCK_SIZE": 4,
    "GPU_BLOCK_SIZE": 4,
    "MIN_TILE_COLUMNS": 1,
    "MAX_TILE_COLUMNS": 2,
    "MAX_PARTIAL_SUMS": 1,
    "MAX_SERIAL_MATMUL_OPS": 6,
    "MIN_STRIP_ROWS": 1,
    "MAX_SUM_TERMS": 2,
    "MIN_SUM_TERMS": 1,
    "MIN_GATHER_SAVED_OPS": 1000,
    "MAX_UNPACKED_SIZE": 0,
    "MAX_SERIAL_BLOCKS": 0,
}

CODE_PATHS = {
    "small": {},
    "many rows": _MANY_ROWS_OVERRIDES | {"MIN_MATMUL_BATCH": 1},
    "high-dimensional": _MANY_ROWS_OVERRIDES | _HIGH_DIMENSIONAL_OVERRIDES,
    "blocks": _MANY_ROWS_OVERRIDES | _HIGH_DIMENSIONAL_OVERRIDES | _BLOCKED_OVERRIDES,
    "surrogate": {"MAX_AUTODIFF_CONDITION": -1, "MAX_DENSE_EIGEN_DIM": 0, "MAX_SUM_TERMS": 2},
}
UNBLOCKED_PATHS = ("small", "many rows", "high-dimensional")
"""The code paths that do not split the rows into blocks."""


def get_code_paths(backend, names):
    """Return the code paths in `names` that run on `backend`.

    JAX would recompile for every code path. Only torch differentiates without compiling, so only
    torch runs "surrogate".
    """
    paths_by_backend = {
        "jax": ["small"],
        "torch": ["small", "blocks", "surrogate"],
        "strict": ["small", "blocks"],
    }
    available = paths_by_backend.get(backend.name, [*UNBLOCKED_PATHS, "blocks"])
    assert not (unknown := {*names, *available} - set(CODE_PATHS)), f"unknown code paths {unknown}"
    return [name for name in available if name in names]


@contextlib.contextmanager
def force_code_path(code_path):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CODE_PATHS[code_path].items():
            patch.setattr(tuning, name, value)
        if code_path == "high-dimensional":
            patch.setenv("CUPY_TF32", "1")
        if code_path == "blocks":
            patch.setattr(executor, "_get_thread_count", lambda: 2)
        if code_path == "surrogate":
            # Take the values from the surrogate, as well as the derivatives.
            patch.setattr(
                autodiff.attach_derivatives, "__code__", (lambda _, source: source).__code__
            )
        yield
