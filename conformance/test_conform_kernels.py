"""Every tuned kernel against its portable contract."""

import functools
import importlib
import itertools

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend import tuning
from lrdgauss._backend.parallel import executor
from lrdgauss._backend.tree_math import tree_map

from .accuracy import assert_within_tolerance
from .code_paths import CODE_PATHS, force_code_path

importlib.import_module(lg.EM.__module__)  # The fitting kernels are registered on import.

TUNED_BACKENDS = {
    name: set(versions) - {"portable"} for name, versions in tuning.KERNEL_REGISTRY.items()
}
TUNED_KERNELS = [
    pytest.param(name, marks=pytest.mark.only(*backends))
    for name, backends in TUNED_BACKENDS.items()
    if backends
]


def build_arguments(backend, dtype, order):
    """For each kernel name, a list of argument tuples with `dtype` and memory layout `order`."""
    rng = np.random.default_rng(0)

    def draw_array(*shape, lower=False):
        values = rng.normal(size=shape)
        values = np.tril(values) + 4 * np.eye(shape[-1]) if lower else values
        return backend.array(np.asarray(values, order=order), dtype)

    rows = draw_array(37, 5)
    vector = draw_array(5)
    batch = draw_array(3, 1, 5)
    sparse_weights = draw_array(3, 1, 37) ** 2 * (draw_array(3, 1, 37) > 0)
    weighted_scores = sparse_weights * abs(draw_array(3, 3, 37))
    lower = draw_array(4, 3, 3, lower=True)
    root = draw_array(8, 8, lower=True)
    return {
        "matmul": [
            *(
                (draw_array(m, k), draw_array(k, n))
                for m, k, n in [(37, 5, 2), (2, 5, 37), (3, 37, 2), (13, 2, 14)]
            ),
            (draw_array(2, 37, 3), draw_array(2, 3, 2)),
            (draw_array(37, 3), draw_array(2, 3, 2)),
            (draw_array(1, 2, 3), draw_array(4, 3, 2)),
            (draw_array(4, 2, 0), draw_array(0, 2)),
            (rows, vector),
            (vector, draw_array(5, 2)),
        ],
        "squared_norm": [(vector,), (rows,), (draw_array(300, 2),), (draw_array(2, 7, 0),)],
        "center_rows": [
            (vector, draw_array(5)),
            (rows, vector),
            (rows, batch),
            (rows, draw_array(37, 5)),
            (draw_array(37, 2), draw_array(2)),
        ],
        "add_into": [
            (rows, vector, None),
            (rows, vector, draw_array(37, 5)),
            (draw_array(37, 2), draw_array(1, 2), None),
        ],
        "scale_and_add": [
            (rows, vector, draw_array(37, 5), vector, out) for out in (None, draw_array(37, 5))
        ],
        "replace_masked": [
            (draw_array(2, 3, 5), np.arange(6).reshape(2, 3) % 4 > 1, draw_array(2, 5))
        ],
        "project_rows": [
            (x, vector, draw_array(2, 5), vector**2, 5, False) for x in (rows, draw_array(5))
        ],
        "weighted_squared_norm": [
            (draw_array(9, dim), draw_array(dim) ** 2, dim, False) for dim in (5, 165)
        ],
        "sum_weighted_products": [
            (weighted_scores, rows, None, None),
            (weighted_scores, rows, None, draw_array(3, 5)),
        ],
        "sum_weighted_moments": [(draw_array(3, 37, 5), sparse_weights[:, 0])],
        "log_cdf": [(5 * rows, None), (5 * rows, vector**2), (1e30 * vector, 1 + 0 * vector)],
        "lower_quantile": [
            (0.5 / (1 + rows**4), df) for df in (None, 1 + vector**2, 0.5 + 0 * vector)
        ],
        "gram": [(rows,)],
        "invert_lower": [(lower,), (draw_array(5, 5, lower=True),)],
        "cholesky": [(root @ root.mT, ""), (lower @ lower.mT, "")],
        "thin_qr": [(rows,), (rows.mT,), (lower,)],
        "triangularize": [(rows.mT,), (root,), (rows,)],
        "compute_leading_eigenpairs": [
            (root @ root.mT, n_eigenpairs) for n_eigenpairs in (1, 2, 8)
        ],
        "assemble_block_lower": [(lower, draw_array(2, 3), draw_array(4, 2, 2))],
    }


def compare_outputs(backend, dtype, actual, expected):
    """Compare one output of a kernel. It may be None only if both versions omit it."""
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert_within_tolerance(backend.numpy(actual), backend.numpy(expected), 10, dtype)


@pytest.mark.only("numpy")
def test_every_kernel_has_a_tuned_version_and_test_arguments(backend):
    tuned_names = {name for name, backends in TUNED_BACKENDS.items() if backends}
    assert (
        set(tuning.KERNEL_REGISTRY) == tuned_names == set(build_arguments(backend, "float64", "C"))
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", TUNED_KERNELS)
def test_tuned_kernel_matches_portable_version(backend, name, dtype):
    versions = tuning.KERNEL_REGISTRY[name]
    n_comparisons = 0
    for code_path, order, is_parallel in itertools.product(CODE_PATHS, "CF", (False, True)):
        # A kernel may overwrite its arguments, so each version gets its own.
        calls = (build_arguments(backend, dtype, order)[name] for _ in range(2))
        for tuned_arguments, portable_arguments in zip(*calls, strict=True):
            token = executor._IS_IN_PARALLEL.set(is_parallel)
            try:
                with force_code_path(code_path):
                    actual = versions[backend.name](*tuned_arguments)
            finally:
                executor._IS_IN_PARALLEL.reset(token)
            if actual is not NotImplemented:
                n_comparisons += 1
                expected = versions["portable"](*portable_arguments)
                if name == "compute_leading_eigenpairs":  # The sign of an eigenvector is arbitrary.
                    actual = actual[0], actual[1] * np.sign(actual[1][0] * expected[1][0])
                tree_map(functools.partial(compare_outputs, backend, dtype), actual, expected)
    assert n_comparisons, f"the {backend.name} version of {name} declined every call"
