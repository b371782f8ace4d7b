"""Run the tests and the conformance suite on CuPy, then print a table of timings.

python -m tests.benchmarks.gpu
"""

import argparse
import functools
import os
import subprocess
import sys
import time
import warnings

import cupy
import jax
import numpy as np
import numpyro.distributions
import torch
from sklearn.exceptions import ConvergenceWarning

import lrdgauss as lg

from . import synthetic_data
from .harness import format_duration, measure_seconds

# Three libraries share the GPU, so JAX must not preallocate most of its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_enable_x64", True)
# By default JAX rounds the inputs of float32 products to 10 bits, which no other library does.
jax.config.update("jax_default_matmul_precision", "highest")
warnings.simplefilter("ignore", ConvergenceWarning)

SHAPES = [(1_000_000, 512, 8), (8_000_000, 64, 4), (100_000, 4096, 64), (4000, 100_000, 16)]
FIT_ROWS, FIT_DIM, FIT_COMPONENTS, FIT_RANK, FIT_ITERATIONS = 1_000_000, 512, 8, 8, 10


def measure_gpu_seconds(call):
    def call_and_synchronize():
        jax.block_until_ready(call())
        cupy.cuda.runtime.deviceSynchronize()

    call_and_synchronize()
    return measure_seconds(call_and_synchronize, min_seconds=0.1)


def compute_in_chunks(log_prob, x):
    """`log_prob(x)` in chunks, because torch's triangular solve takes seconds on a million rows."""
    return torch.cat([log_prob(chunk) for chunk in x.split(2**17)])


def release_gpu_memory():
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def measure_bandwidth():
    """Bytes read and written per second by a copy on the GPU."""
    source = cupy.random.default_rng(0).random(2**28)
    return (
        2
        * source.nbytes
        / measure_gpu_seconds(functools.partial(cupy.copyto, source.copy(), source))
    )


def print_result(job, shape, dtype, gpu_seconds, peer_times, cpu_seconds, bandwidth_fraction):
    columns = [f"{job:<9}{shape:<30}{dtype:<8}{format_duration(gpu_seconds):>9}"]
    columns += [
        f"{peer / gpu_seconds:7.1f}x" if peer else f"{'-':>8}"
        for peer in (*peer_times, cpu_seconds)
    ]
    print(*columns, f"{bandwidth_fraction:9.0%}", flush=True)


def benchmark_logpdf_and_sample(n_samples, dim, rank, dtype, bandwidth):
    parameters = synthetic_data.make_low_rank_parameters(
        np.random.default_rng(n_samples), dim, rank, dtype
    )
    host_gaussian, rng = lg.LRDMvNormal(*parameters), cupy.random.default_rng(0)
    gaussian = host_gaussian.to("cupy")
    x = gaussian.sample(n_samples, rng)
    tensors = [torch.as_tensor(array, device="cuda") for array in parameters]
    torch_gaussian = torch.distributions.LowRankMultivariateNormal(*tensors, validate_args=False)
    numpyro_gaussian = numpyro.distributions.LowRankMultivariateNormal(
        *map(jax.numpy.asarray, parameters)
    )
    # The CPU path is linear in the rows, so it is timed on a tenth of them.
    host_x = x[: n_samples // 10].get()

    logpdf_calls = [
        functools.partial(gaussian.logpdf, x),
        functools.partial(compute_in_chunks, torch_gaussian.log_prob, torch.from_dlpack(x)),
        functools.partial(
            jax.jit(lambda d, x: d.log_prob(x)), numpyro_gaussian, jax.numpy.from_dlpack(x)
        ),
    ]
    expected = host_gaussian.to(dtype="float64").logpdf(host_x[:100])
    for logpdf_call, tolerance in zip(logpdf_calls, (1e-5, 2e-3, 2e-3), strict=True):
        actual = cupy.from_dlpack(logpdf_call())[:100].get()
        np.testing.assert_allclose(actual, expected, rtol=tolerance if dtype == "float32" else 1e-9)
    sample_calls = [
        functools.partial(gaussian.sample, n_samples, rng),
        functools.partial(torch_gaussian.sample, (n_samples,)),
        functools.partial(
            jax.jit(lambda d, key: d.sample(key, (n_samples,))), numpyro_gaussian, jax.random.key(0)
        ),
    ]
    for sample_call in sample_calls:
        distance = gaussian.squared_mahalanobis(cupy.from_dlpack(sample_call())).mean()
        np.testing.assert_allclose(float(distance), dim, rtol=2e-3)

    cpu_calls = [
        functools.partial(host_gaussian.logpdf, host_x),
        functools.partial(host_gaussian.sample, len(host_x), 0),
    ]
    for job, calls, cpu_call in zip(
        ("logpdf", "sample"), (logpdf_calls, sample_calls), cpu_calls, strict=True
    ):
        gpu_seconds, *peer_times = map(measure_gpu_seconds, calls)
        shape = f"{n_samples} x {dim}, rank {rank}"
        cpu_seconds = 10 * measure_seconds(cpu_call, min_seconds=0.1)
        print_result(
            job,
            shape,
            dtype,
            gpu_seconds,
            peer_times,
            cpu_seconds,
            x.nbytes / gpu_seconds / bandwidth,
        )


def benchmark_fit(dtype, bandwidth):
    rng = np.random.default_rng(0)
    parameters = [
        synthetic_data.make_low_rank_parameters(rng, FIT_DIM, FIT_RANK, dtype)
        for _ in range(FIT_COMPONENTS)
    ]
    # Twice the fitted rank, so that the fit has work for all of its iterations.
    components = [lg.LRDMvNormal(m / 5, np.c_[f, rng.permutation(f)], d) for m, f, d in parameters]
    x = lg.Mixture([1] * FIT_COMPONENTS, components).to("cupy").sample(FIT_ROWS, 0)
    options = {"max_iter": FIT_ITERATIONS, "tol": 0, "random_state": 0, "progress": False}
    gpu_estimator, cpu_estimator = (
        lg.FactorEM(FIT_COMPONENTS, FIT_RANK, **options) for _ in range(2)
    )
    gpu_seconds, host_x = measure_gpu_seconds(functools.partial(gpu_estimator.fit, x)), x.get()
    start_time = time.perf_counter()
    cpu_estimator.fit(host_x)
    cpu_seconds = time.perf_counter() - start_time
    assert gpu_estimator.n_iter_ == cpu_estimator.n_iter_ == FIT_ITERATIONS
    np.testing.assert_allclose(gpu_estimator.history_[-1], cpu_estimator.history_[-1], rtol=0.02)
    shape = f"{FIT_ROWS} x {FIT_DIM}, {FIT_COMPONENTS} x rank {FIT_RANK}"
    print_result(
        "FactorEM",
        shape,
        dtype,
        gpu_seconds,
        (None, None),
        cpu_seconds,
        FIT_ITERATIONS * x.nbytes / gpu_seconds / bandwidth,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    if not parser.parse_args().skip_tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--backend", "cupy"]
        subprocess.run(command, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    device_name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    bandwidth = measure_bandwidth()
    print(f"{device_name}, {bandwidth / 1e12:.2f} TB/s by copy; {os.cpu_count()} CPU cores")
    print("Ratios are speedups of lrdgauss on the GPU. Bandwidth counts one pass over the rows.")
    print(f"{'lrdgauss':>56} {'torch':>8} {'NumPyro':>8} {'CPU':>8} bandwidth")
    for dtype in synthetic_data.DTYPES:
        for shape in SHAPES:
            benchmark_logpdf_and_sample(*shape, dtype, bandwidth)
            release_gpu_memory()
        benchmark_fit(dtype, bandwidth)
        release_gpu_memory()


if __name__ == "__main__":
    main()
