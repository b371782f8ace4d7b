"""Time lrdgauss against peer libraries: python -m tests.benchmarks [job ...]."""

import argparse
import json
import pathlib
import secrets

import numpy as np
import threadpoolctl

from . import gaussians, harness, kalman_filter, miscellaneous, mixtures, operations, report

MODULES = gaussians, operations, miscellaneous, kalman_filter, mixtures
JOBS = {name: job for module in MODULES for name, job in module.JOBS.items()}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="job", help=f"any of {', '.join(JOBS)}")
parser.add_argument(
    "--seed", type=int, default=secrets.randbits(16), help="seed for the shapes and data"
)
parser.add_argument("--json", type=pathlib.Path, help="also write the results to this path")
parser.add_argument("--docs", action="store_true", help="update the performance page")
options = parser.parse_args()
if unknown_jobs := set(options.jobs) - set(JOBS):
    parser.error(f"unknown jobs: {', '.join(unknown_jobs)}")

blas = next(pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
print(f"seed {options.seed}; {blas['num_threads']} threads; BLAS kernel {blas.get('architecture')}")
print("columns: shape, dtype, time, speedup over the fastest peer, lower bound, peak memory, peers")
results = {}
for job_name in options.jobs or JOBS:
    job = JOBS[job_name]
    results[job.__doc__] = harness.run_job(job.__doc__, job(np.random.default_rng(options.seed)))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
if options.docs:
    report.update_docs(results)
