"""How time and memory grow with the data: `python -m tests.benchmarks.scaling [name ...]`."""

import functools
import pathlib
import resource
import sys
import tempfile
import time
import warnings
from unittest import mock

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import lrdgauss as lg
from lrdgauss._backend import tuning
from tests.benchmarks.harness import (
    format_duration,
    measure_peak_bytes,
    measure_seconds,
    select_benchmarks,
)

N_WORKERS, WORKER_MEMORY_LIMIT = 2, 400 * 2**20
CHUNK_ROWS, N_FEATURES = 10_000, 100
BASE_SIZES = {"n_samples": 1000, "n_features": 40, "n_components": 2}
RANK = 4


def make_low_rank_gaussian(n_features, *batch):
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(*batch, n_features))
    factor = rng.normal(size=(*batch, n_features, RANK))
    return lg.LRDMvNormal(mean, factor, rng.uniform(1, 2, mean.shape))


def get_peak_resident_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def benchmark_dask_cluster():
    """A fit to data of three times the workers' total memory limit, and to a tenth of that."""
    import dask.array as da
    import distributed

    true_mixture = lg.Mixture([1, 1], make_low_rank_gaussian(N_FEATURES, 2))
    base_n_chunks = -(-3 * N_WORKERS * WORKER_MEMORY_LIMIT // (10 * CHUNK_ROWS * N_FEATURES * 8))
    results = []
    with (
        distributed.LocalCluster(
            n_workers=N_WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        for n_chunks in (2 * N_WORKERS, base_n_chunks, 10 * base_n_chunks):
            # Each pass regenerates the chunks from their seeds, instead of reading from disk.
            x = da.map_blocks(
                lambda block_id=None: true_mixture.sample(CHUNK_ROWS, rng=block_id[0]),
                chunks=((CHUNK_ROWS,) * n_chunks, (N_FEATURES,)),
                meta=np.empty((0, 0)),
            )
            model = lg.FactorEM(2, RANK, max_iter=2, tol=0, random_state=0, progress=False)
            start_time = time.perf_counter()
            model.fit(x)
            elapsed = time.perf_counter() - start_time
            peak_bytes = max(client.run(get_peak_resident_bytes).values())
            if n_chunks < base_n_chunks:  # The first fit only warms up the workers' imports.
                continue
            results.append((elapsed, peak_bytes))
            held_out = true_mixture.sample(CHUNK_ROWS, rng=n_chunks)
            score_deficit = np.mean(true_mixture.logpdf(held_out)) - model.score(held_out)
            size_ratio = x.nbytes / WORKER_MEMORY_LIMIT
            print(
                f"  {x.shape[0]:>9,} x {N_FEATURES}, {size_ratio / N_WORKERS:.1f}x the limit:"
                f" {elapsed:.1f} s, worker peak {peak_bytes / 2**20:.0f} MiB,"
                f" {score_deficit:.4f} nats per sample below the true model",
                flush=True,
            )
    print(
        "  ten times the rows: {:.1f}x the time, {:.2f}x the memory".format(
            *np.divide(*results[::-1])
        )
    )


def generate_operations(n_samples, n_features, n_components, path):
    """Yield each public call with its complexity exponents in samples, features and components."""
    gaussian = make_low_rank_gaussian(n_features)
    components = make_low_rank_gaussian(n_features, n_components)
    mixture = lg.Mixture(np.ones(n_components), components)
    dense = lg.MvNormal(gaussian.mean, cov := gaussian.cov())
    x, rng = mixture.sample(n_samples, rng=0), np.random.default_rng(1)
    observed_mask = rng.random(x.shape) > 0.1
    n_given = n_features // 2
    A = rng.normal(size=(3, n_features))
    incomplete = np.where(observed_mask, x, np.nan)
    model = lg.LinearGaussian(A, lg.MvNormal(np.zeros(3), np.eye(3)))
    partial = functools.partial
    yield (
        "LRDMvNormal",
        (0, 1, 0),
        partial(lg.LRDMvNormal, gaussian.mean, gaussian.factor, gaussian.diag),
    )
    yield "MvNormal", (0, 3, 0), partial(lg.MvNormal, gaussian.mean, cov)
    yield "Mixture", (0, 1, 1), partial(lg.Mixture, np.ones(n_components), list(mixture.components))
    yield "low-rank latent", (1, 1, 0), partial(gaussian.latent, x)
    yield "mixture responsibilities", (1, 1, 1), partial(mixture.responsibilities, x)
    for kind, distribution, row_exponent, factorization_exponent, component_exponent in (
        ("low-rank", gaussian, 1, 1, 0),
        ("dense", dense, 2, 3, 0),
        ("mixture", mixture, 1, 1, 1),
    ):
        calls = {
            "logpdf": (1, row_exponent, partial(distribution.logpdf, x)),
            "pdf": (1, row_exponent, partial(distribution.pdf, x)),
            "logpdf with missing values": (
                1,
                factorization_exponent,
                partial(distribution.logpdf, incomplete, observed_mask),
            ),
            "impute": (1, factorization_exponent, partial(distribution.impute, incomplete)),
            "sample": (1, row_exponent, partial(distribution.sample, n_samples, rng=0)),
            "condition": (
                1,
                factorization_exponent,
                partial(distribution.condition, range(n_given), x[:, :n_given]),
            ),
            "marginal": (0, factorization_exponent, partial(distribution.marginal, range(n_given))),
            "affine": (0, row_exponent, partial(distribution.affine, A)),
            "variance": (0, row_exponent, partial(getattr, distribution, "variance")),
            "cov": (0, max(2, factorization_exponent), distribution.cov),
            "second_moment": (0, max(2, factorization_exponent), distribution.second_moment),
            "predict": (0, row_exponent, partial(model.predict, distribution)),
            "posterior": (
                1,
                factorization_exponent,
                partial(model.posterior, distribution, x[:, :3]),
            ),
            "joint": (0, factorization_exponent, partial(model.joint, distribution)),
            "save and load": (
                0,
                row_exponent,
                lambda distribution=distribution: (lg.save(distribution, path), lg.load(path)),
            ),
        }
        if distribution is not mixture:
            calls |= {
                "solve": (1, row_exponent, partial(distribution.solve, x)),
                "squared_mahalanobis": (
                    1,
                    row_exponent,
                    partial(distribution.squared_mahalanobis, x),
                ),
                "entropy": (0, factorization_exponent, distribution.entropy),
                "logdet": (0, factorization_exponent, distribution.logdet),
                "precision": (0, max(2, factorization_exponent), distribution.precision),
                "cholesky": (0, 3, distribution.cholesky),
                "principal_axes": (
                    0,
                    factorization_exponent,
                    partial(distribution.principal_axes, 2),
                ),
                "ellipse": (
                    0,
                    row_exponent,
                    lambda distribution=distribution: distribution.marginal([0, 1]).ellipse(0.9),
                ),
                "kl_divergence": (
                    0,
                    factorization_exponent,
                    partial(lg.kl_divergence, distribution, distribution),
                ),
            }
        for name, (sample_exponent, feature_exponent, function) in calls.items():
            yield (
                f"{kind} {name}",
                (sample_exponent, feature_exponent, component_exponent),
                function,
            )
    options = {"max_iter": 2, "tol": 0, "random_state": 0, "progress": False}
    for estimator, feature_exponent in (
        (lg.EM(n_components, **options), 2),
        (lg.FactorEM(n_components, RANK, **options), 1),
        (lg.PCAEM(n_components, RANK, **options), 1),
    ):
        name = type(estimator).__name__
        for method in ("fit", "score", "predict_proba", "partial_fit"):
            if hasattr(estimator, method):
                yield (
                    f"{name} {method}",
                    (1, feature_exponent, 1),
                    partial(getattr(estimator, method), x),
                )
        if feature_exponent == 1:
            yield (
                f"{name} fit with missing values",
                (1, feature_exponent, 1),
                partial(estimator.fit, incomplete),
            )


def benchmark_operations():
    """Time / memory ratios at ten times each size. `*` marks over twice the expected growth."""
    # The blocks' buffers are a fixed 16 MiB, which would show as a step where blocks begin.
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(tuning, "N_WORKSPACE_BUFFERS", 0),
    ):
        path = pathlib.Path(directory, "model")
        sizes = [
            BASE_SIZES,
            *({**BASE_SIZES, axis: 10 * size} for axis, size in BASE_SIZES.items()),
        ]
        print(
            f"  {f'base: {tuple(BASE_SIZES.values())}':<44}"
            + "".join(f"{axis:>17}" for axis in BASE_SIZES)
        )
        for base_operation, *scaled_operations in zip(
            *(generate_operations(**size, path=path) for size in sizes), strict=True
        ):
            name, exponents, call = base_operation
            base_cost = np.array([measure_seconds(call, 0), measure_peak_bytes(call)])
            line = f"  {name:<35} {format_duration(base_cost[0]):>8}"
            for exponent, (_, _, call) in zip(exponents, scaled_operations, strict=True):
                if not exponent:
                    line += f"{'-':>17}"
                    continue
                ratios = [measure_seconds(call, 0), measure_peak_bytes(call)] / base_cost
                flag = "*" if max(ratios) > 2 * 10**exponent else " "
                line += f"  {ratios[0]:6.1f} /{ratios[1]:6.1f}{flag}"
            print(line, flush=True)


def benchmark_many_components():
    """Time / memory ratios of default fits at ten times 300 components or 30,000 samples."""
    x = make_low_rank_gaussian(24).sample(300_000, rng=0)
    for make_estimator in (functools.partial(lg.FactorEM, rank=2), lg.EM):
        costs = []
        for n_samples, n_components in ((30_000, 300), (300_000, 300), (300_000, 3000)):
            estimator = make_estimator(n_components, random_state=0, progress=False)
            start_time = time.perf_counter()
            peak_bytes = measure_peak_bytes(functools.partial(estimator.fit, x[:n_samples]))
            costs.append(np.array([time.perf_counter() - start_time, peak_bytes]))
        line = f"  {type(estimator).__name__:<9} {format_duration(costs[0][0]):>8}"
        for axis, ratios in (("rows", costs[1] / costs[0]), ("components", costs[2] / costs[1])):
            line += f"  {axis} {ratios[0]:.1f} / {ratios[1]:.1f}{' *'[int(max(ratios) > 20)]}"
        print(line, flush=True)


BENCHMARKS = {
    "dask_cluster": benchmark_dask_cluster,
    "operations": benchmark_operations,
    "many_components": benchmark_many_components,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    for benchmark in select_benchmarks(__doc__, BENCHMARKS):
        benchmark()
