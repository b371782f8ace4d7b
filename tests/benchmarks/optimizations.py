"""Disable each optimization in turn, and time a call that uses it.

Run as `python -m tests.benchmarks.optimizations`. Keep an optimization only while it gains 20%.
"""

import contextlib
import warnings
from unittest import mock

import array_api_compat.numpy
import numpy as np

import lrdgauss as lg
from lrdgauss._backend import arrays, tuning

from . import kalman_filter, synthetic_data
from .harness import measure_seconds

lg.EM()  # The fitting kernels are registered on first use.

UNREACHABLE_THRESHOLD = 2**62
RNG = np.random.default_rng(0)


def make_low_rank_call(n_samples, dim, rank, call=lambda gaussian, x: gaussian.logpdf(x)):
    parameters = synthetic_data.make_low_rank_parameters(RNG, dim, rank, "float64")
    gaussian = lg.LRDMvNormal(*parameters)
    x = synthetic_data.sample_low_rank(RNG, n_samples, *parameters)
    return lambda: call(gaussian, x)


def make_dense_call(n_samples, dim, call=lambda gaussian, x: gaussian.logpdf(x), dtype="float64"):
    gaussian = lg.MvNormal(*synthetic_data.make_dense_parameters(RNG, dim, dtype))
    x = gaussian.sample(n_samples, RNG)
    return lambda: call(gaussian, x)


def make_fit_call(estimator, n_samples, dim):
    x = synthetic_data.sample_clusters(RNG, n_samples, dim, estimator.n_components, 2, "float64")
    estimator.set_params(random_state=0, progress=False, max_iter=5, tol=0)
    return lambda: estimator.fit(x)


def make_kalman_call(*shape):
    return kalman_filter.make_case(RNG, *shape).call


def run_sample(gaussian, x):
    return gaussian.sample(len(x), rng=0)


def run_impute(gaussian, x):
    return gaussian.impute(np.where(np.sin(1e4 * x) > 0.7, np.nan, x))


def run_principal_axes(gaussian, x):
    return gaussian.principal_axes(3)


def patch_thresholds(**thresholds):
    return mock.patch.multiple(tuning, **thresholds)


def patch_to_portable(name):
    return mock.patch.dict(tuning.KERNEL_REGISTRY[name], {"numpy": None})


# Each entry: a name, a context manager that disables the optimization, and a call factory.
OPTIMIZATIONS = [
    (
        "multithreaded blocks",
        patch_thresholds(MAX_THREADS=1),
        lambda: make_low_rank_call(20_000, 1000, 4, run_sample),
    ),
    (
        "blocks",
        patch_thresholds(CPU_BLOCK_SIZE=UNREACHABLE_THRESHOLD),
        lambda: make_low_rank_call(20_000, 1000, 4),
    ),
    (
        "column tiles",
        patch_thresholds(MAX_TILE_COLUMNS=UNREACHABLE_THRESHOLD),
        lambda: make_low_rank_call(200, 100_000, 16),
    ),
    ("small calls", patch_thresholds(MAX_UNBLOCKED_SIZE=0), lambda: make_low_rank_call(10, 100, 4)),
    (
        "shared origin",
        patch_thresholds(MIN_PRECOMPUTE_ROWS=UNREACHABLE_THRESHOLD),
        lambda: make_low_rank_call(1000, 300, 4),
    ),
    (
        "strip-mined matmul",
        patch_to_portable("matmul"),
        lambda: make_low_rank_call(20_000, 1000, 16),
    ),
    (
        "projection of a few rows",
        patch_to_portable("project_rows"),
        lambda: make_low_rank_call(1, 100, 4),
    ),
    ("squared norms", patch_to_portable("squared_norm"), lambda: make_dense_call(20_000, 30)),
    (
        "transposed centering",
        patch_to_portable("center_rows"),
        lambda: make_fit_call(lg.EM(5), 100_000, 2),
    ),
    (
        "triangular panels",
        patch_thresholds(MIN_PANEL_OPS=UNREACHABLE_THRESHOLD),
        lambda: make_dense_call(2000, 1000),
    ),
    (
        "sparse responsibilities",
        patch_to_portable("sum_weighted_products"),
        lambda: make_fit_call(lg.FactorEM(30, 16), 20_000, 400),
    ),
    (
        "sparse responsibilities, EM",
        patch_thresholds(MIN_GATHER_ROWS=UNREACHABLE_THRESHOLD),
        lambda: make_fit_call(lg.EM(8), 10_000, 100),
    ),
    (
        "single-threaded Gram matrix",
        patch_to_portable("gram"),
        lambda: make_fit_call(lg.FactorEM(1, 5), 200_000, 50),
    ),
    (
        "recursive block inverse",
        patch_thresholds(MAX_DIRECT_INVERSE_DIM=UNREACHABLE_THRESHOLD),
        lambda: make_dense_call(1, 500, lambda gaussian, x: gaussian.to().logpdf(x)),
    ),
    (
        "batched inverses",
        patch_thresholds(MIN_INVERSE_BATCH=UNREACHABLE_THRESHOLD),
        lambda: make_dense_call(5000, 20, run_impute),
    ),
    (
        "direct LAPACK calls",
        patch_thresholds(MAX_SERIAL_LAPACK_SIZE=0),
        lambda: make_kalman_call(4, 2, 20),
    ),
    (
        "batched products",
        patch_thresholds(MIN_MATMUL_BATCH=UNREACHABLE_THRESHOLD),
        lambda: make_kalman_call(4, 2, 3, 10_000, False),
    ),
    (
        "batched Cholesky",
        patch_thresholds(MAX_BATCHED_CHOLESKY_DIM=0),
        lambda: make_kalman_call(4, 2, 3, 10_000, False),
    ),
    (
        "direct small QR",
        patch_to_portable("thin_qr"),
        lambda: make_low_rank_call(1, 200, 8, run_principal_axes),
    ),
    (
        "sums without QR",
        patch_thresholds(MIN_GRAM_ROOT_SIZE=UNREACHABLE_THRESHOLD),
        lambda: make_kalman_call(200, 20, 5),
    ),
    (
        "solve via precision",
        patch_thresholds(MIN_PRECOMPUTE_ROWS=UNREACHABLE_THRESHOLD),
        lambda: make_dense_call(100, 500, lg.MvNormal.solve),
    ),
    (
        "leading eigenpairs only",
        patch_to_portable("compute_leading_eigenpairs"),
        lambda: make_dense_call(1, 100, run_principal_axes),
    ),
    (
        "in-place block assembly",
        patch_to_portable("assemble_block_lower"),
        lambda: make_low_rank_call(1, 2000, 8, lambda gaussian, x: gaussian.cholesky()),
    ),
    (
        "recursive block Cholesky",
        patch_thresholds(MAX_DIRECT_CHOLESKY_DIM=UNREACHABLE_THRESHOLD),
        lambda: make_low_rank_call(1, 2000, 8, lambda gaussian, x: gaussian.cholesky()),
    ),
    (
        "iterative principal axes",
        patch_thresholds(MAX_DENSE_EIGEN_DIM=UNREACHABLE_THRESHOLD),
        lambda: make_low_rank_call(1, 800, 8, run_principal_axes),
    ),
    (
        "iterative PCA",
        patch_thresholds(MAX_DENSE_SCATTER_DIM=UNREACHABLE_THRESHOLD),
        lambda: make_fit_call(lg.PCAEM(2, 5), 2000, 1000),
    ),
    (
        "NumPy without wrappers",
        mock.patch.dict(arrays._NAMESPACE_CACHE, {np.ndarray: array_api_compat.numpy}),
        lambda: make_dense_call(1, 4, lambda gaussian, x: gaussian.principal_axes(2)),
    ),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("time without the optimization / time with it")
    for name, disable_context, make_call in OPTIMIZATIONS:
        call, times = make_call(), []
        for context in 2 * (contextlib.nullcontext(), disable_context):
            with context:
                times.append(measure_seconds(call))
        print(f"{name:<28} {min(times[1::2]) / min(times[::2]):5.2f}", flush=True)
