"""The error of low-rank logpdf in each library: python -m tests.benchmarks.accuracy."""

import jax
import numpy as np
import numpyro.distributions
import torch

import lrdgauss as lg
from tests.support.high_precision import compute_exact_logpdf, make_ill_conditioned_case

jax.config.update("jax_enable_x64", True)

DIM, RANK, N_PROBLEMS = 20, 4, 30
CASES = {
    "ordinary": {"severity": 0},
    "tiny diagonal": {"severity": 1},
    "tiny entries": {"severity": 0, "small_diag_scale": 1e-12},
    "zero entries": {"severity": 0, "small_diag_scale": 0},
    "collinear factors, tiny diagonal": {"severity": 1, "factor_kind": "collinear"},
}


def compute_torch_logpdf(*arrays):
    *parameters, x = map(torch.tensor, arrays)
    return torch.distributions.LowRankMultivariateNormal(*parameters, validate_args=False).log_prob(
        x
    )


LIBRARIES = {
    "lrdgauss": lambda *arrays: lg.LRDMvNormal(*arrays[:3]).logpdf(arrays[3]),
    "torch": compute_torch_logpdf,
    "NumPyro": lambda *arrays: numpyro.distributions.LowRankMultivariateNormal(
        *map(jax.numpy.asarray, arrays[:3]), validate_args=False
    ).log_prob(arrays[3]),
}


def format_max_error(logpdf, cases):
    errors = []
    for arrays, expected in cases:
        try:
            actual = np.asarray(logpdf(*arrays))
        except torch.linalg.LinAlgError:
            return "raises"
        errors.append(np.abs(actual - expected) / (np.abs(expected) + DIM))
    return f"{np.max(errors):.0e}" if np.isfinite(errors).all() else "not finite"


if __name__ == "__main__":
    print("| Case | dtype |", " | ".join(LIBRARIES), "|")
    for dtype in ("float64", "float32"):
        for name, options in CASES.items():
            rng = np.random.default_rng(0)
            inputs = [
                make_ill_conditioned_case(rng, dtype, DIM, RANK, **options)
                for _ in range(N_PROBLEMS)
            ]
            cases = [
                (p, np.array([compute_exact_logpdf(*p[:3], row) for row in p[3]])) for p in inputs
            ]
            errors = (format_max_error(logpdf, cases) for logpdf in LIBRARIES.values())
            print(f"| {name} | {dtype} |", " | ".join(errors), "|")
