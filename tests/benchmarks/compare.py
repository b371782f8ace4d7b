"""Time this checkout against another: python -m tests.benchmarks.compare DIRECTORY [job ...].

Both run in one process, interleaved on each case, so that changes in machine load affect both.
The jobs use only the public API, so the checkouts may differ in their private modules.
"""

import argparse
import importlib.util
import pathlib
import sys

import numpy as np

import lrdgauss

from . import gaussians, harness, kalman_filter, miscellaneous, mixtures, operations

MODULES = gaussians, operations, miscellaneous, kalman_filter, mixtures
JOBS = {name: job for module in MODULES for name, job in module.JOBS.items()}


def import_checkout(directory):
    """Import `directory`/lrdgauss under another name, beside this checkout's package."""
    path = pathlib.Path(directory, "lrdgauss", "__init__.py")
    spec = importlib.util.spec_from_file_location("baseline_lrdgauss", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def call_with_library(library, function, *args):
    """Call `function` with the name `lg` bound to `library` in every benchmark module."""
    for module in MODULES:
        module.lg = library
    return function(*args)


def measure_speedups(job, baseline, seed, print_below):
    """Yield the time of `baseline` over that of this checkout, for each case of `job`."""
    generators = {library: job(np.random.default_rng(seed)) for library in (lrdgauss, baseline)}
    while case := call_with_library(lrdgauss, next, generators[lrdgauss], None):
        cases = {lrdgauss: case, baseline: call_with_library(baseline, next, generators[baseline])}
        times = [
            [call_with_library(lg, harness.measure_seconds, cases[lg].call, 0.06) for lg in cases]
            for _ in range(2)
        ]
        seconds, baseline_seconds = np.min(times, axis=0)
        if (speedup := baseline_seconds / seconds) < print_below:
            duration = harness.format_duration(seconds)
            print(f"    {case.shape:<45} {case.dtype} {duration:>9} {speedup:.2f}")
        yield speedup


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="the baseline checkout")
    parser.add_argument("jobs", nargs="*", metavar="job", choices=JOBS, help="any of %(choices)s")
    parser.add_argument("--seed", type=int, default=0, help="seed for the shapes and data")
    parser.add_argument("--below", type=float, default=0.8, help="list cases under this ratio")
    options = parser.parse_args()
    baseline = import_checkout(options.directory)
    print(f"time of {baseline.__path__[0]} / time of {lrdgauss.__path__[0]}")
    for name in options.jobs or JOBS:
        ratios = list(measure_speedups(JOBS[name], baseline, options.seed, options.below))
        mean = harness.compute_geometric_mean(ratios)
        print(f"{name:<24} worst {min(ratios):.2f}, geometric mean {mean:.2f}", flush=True)
