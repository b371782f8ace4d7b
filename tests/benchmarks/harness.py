"""Time a call, its equivalents in peer libraries and its lower bound, and print the result."""

import argparse
import dataclasses
import gc
import math
import time
import tracemalloc
import warnings
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class Case:
    """One lrdgauss call. `check_agreement(actual, expected)` raises if a peer's result differs."""

    shape: str
    dtype: str
    call: Callable
    peers: dict[str, Callable]
    check_agreement: Callable
    lower_bound: Callable | None = None
    """Only the NumPy products or normal draws that any implementation needs."""
    unranked_peers: tuple[str, ...] = ()
    """Peers whose times are printed but excluded from the speedup ratio."""


def make_checker(tolerance):
    """A `check_agreement` function with `tolerance` relative to the largest expected entry."""

    def check_agreement(actual, expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )

    return check_agreement


def make_dtype_checker(dtype):
    # The peers' rounding error sets these: in float32 they lose three digits in high dimensions.
    return make_checker(1e-9 if np.dtype(dtype) == np.float64 else 2e-3)


def measure_seconds(call, min_seconds=0.12):
    """The minimum time of `call` over at least `min_seconds` and three rounds, or fewer if slow."""
    time.sleep(0.05)  # The previous library's worker threads spin for a while.
    start_time = time.perf_counter()
    call()
    first_seconds = time.perf_counter() - start_time
    n_loops = max(1, int(0.005 / first_seconds))
    min_elapsed, n_rounds = first_seconds, 1
    while (
        n_rounds < 3 - (first_seconds > 0.3) - (first_seconds > 1)
        or time.perf_counter() - start_time < min_seconds
    ):
        round_start_time = time.perf_counter()
        for _ in range(n_loops):
            call()
        min_elapsed = min(min_elapsed, (time.perf_counter() - round_start_time) / n_loops)
        n_rounds = n_rounds + 1
    return min_elapsed


def time_call(call, *args, **kwargs):
    """Run `call` once, and return its result and the elapsed seconds."""
    start_time = time.perf_counter()
    return call(*args, **kwargs), time.perf_counter() - start_time


def measure_peak_bytes(call):
    """The peak memory allocated during `call`, including its result."""
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_case(case):
    actual, slow_peer_times = case.call(), {}
    for name, peer in case.peers.items():
        start_time = time.perf_counter()
        expected = peer()
        if (elapsed := time.perf_counter() - start_time) > 3:  # Warm-up is negligible here.
            slow_peer_times[name] = elapsed
        case.check_agreement(actual, expected)
    actual = expected = None
    # Two interleaved rounds, so that a load spike cannot affect only one library.
    calls = {"lrdgauss": case.call, **case.peers}
    times = {
        name: slow_peer_times.get(name) or measure_seconds(call) for name, call in calls.items()
    }
    times = {
        name: elapsed if elapsed > 0.3 else min(elapsed, measure_seconds(calls[name]))
        for name, elapsed in times.items()
    }
    call_seconds = times.pop("lrdgauss")
    fastest_peer = min(set(times) - set(case.unranked_peers), key=times.get, default=None)
    return {
        "shape": case.shape,
        "dtype": case.dtype,
        "lrdgauss": call_seconds,
        "peers": times,
        "fastest_peer": fastest_peer,
        "ratio": fastest_peer and times[fastest_peer] / call_seconds,
        "lower_bound": measure_seconds(case.lower_bound) if case.lower_bound else None,
        "peak_bytes": measure_peak_bytes(case.call),
    }


def format_duration(value):
    if value is None:
        return "-"
    unit, scale = next(
        pair for pair in (("µs", 1e6), ("ms", 1e3), ("s", 1)) if value * pair[1] < 1e3
    )
    return f"{value * scale:.3g} {unit}"


def compute_geometric_mean(values):
    return math.exp(sum(map(math.log, values)) / len(values))


def run_job(title, cases):
    """Measure one job, printing a line for each case as it finishes."""
    print(f"\n{title}")
    results = []
    for case in cases:
        result = measure_case(case)
        results.append(result)
        peers = ", ".join(
            f"{peer} {format_duration(value)}" for peer, value in result["peers"].items()
        )
        ratio = f"{result['ratio']:6.1f}x" if result["ratio"] else "      -"
        print(
            f"  {result['shape']:<30} {result['dtype']:<8}"
            f" {format_duration(result['lrdgauss']):>8} {ratio}"
            f"  lower bound {format_duration(result['lower_bound']):>8}"
            f"  peak {result['peak_bytes'] / 2**20:7.1f} MiB  {peers}",
            flush=True,
        )
    if ratios := [result["ratio"] for result in results if result["ratio"]]:
        print(f"  worst {min(ratios):.1f}x, geometric mean {compute_geometric_mean(ratios):.1f}x")
    return results


def select_benchmarks(description, benchmarks):
    """Yield the values of `benchmarks` named on the command line, printing each docstring first."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", choices=benchmarks, help="default: all")
    for name in parser.parse_args().names or benchmarks:
        print(f"\n{benchmarks[name].__doc__}")
        yield benchmarks[name]


def print_markdown_tables(description, benchmarks):
    """Run the selected `benchmarks`, each of which yields table rows under its docstring."""
    warnings.simplefilter("ignore")
    for benchmark in select_benchmarks(description, benchmarks):
        for row in benchmark():
            print(f"| {' | '.join(row)} |", flush=True)
