"""Fit quality on real data: `python -m tests.benchmarks.fit_quality [name ...]`."""

import contextlib
import functools
import time
import warnings
from unittest import mock

import numpy as np
from sklearn import datasets
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.decomposition import FactorAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import lrdgauss as lg

from .harness import measure_seconds, select_benchmarks, time_call
from .tables import dequantize, load_fertility, load_mnist, load_r_dataset

Z_95 = 1.959964


def benchmark_optima():
    """How many of 20 seeds converge within 1 nat of the best log-likelihood, and the fit time."""
    noise = np.random.default_rng(0).normal(size=(5200, 2))
    nested_clusters = np.r_[noise[:5000], 1 + noise[5000:] / 10]
    reference = GaussianMixture(
        2, means_init=[[0, 0], [1, 1]], precisions_init=[np.eye(2), 100 * np.eye(2)]
    )
    for name, x, n_components, max_log_likelihood in (
        ("iris", datasets.load_iris().data, 3, -180.185),
        ("galaxies", load_r_dataset("MASS", "galaxies") / 1000, 3, -203.179),
        ("crabs", load_r_dataset("MASS", "crabs", slice(1, 6)), 2, -1354.157),
        (
            "nested",
            nested_clusters,
            2,
            reference.set_params(tol=1e-9).fit(nested_clusters).score(nested_clusters) * 5200,
        ),
    ):
        line = f"  {name:<14}"
        for label, model in {
            "lrdgauss": lg.EM(n_components, progress=False),
            "scikit-learn": GaussianMixture(n_components),
            "10 starts, tol 1e-5": GaussianMixture(
                n_components, n_init=10, tol=1e-5, max_iter=1000
            ),
        }.items():
            fits = [
                time_call(clone(model).set_params(random_state=seed).fit, x) for seed in range(20)
            ]
            n_successes = sum(
                fitted.score(x) * len(x) > max_log_likelihood - 1 for fitted, _ in fits
            )
            median_seconds = np.median([elapsed for _, elapsed in fits])
            line += f" | {label}: {n_successes}, {1e3 * median_seconds:.1f} ms"
        print(line, flush=True)


def benchmark_mnist():
    """Raw MNIST: classification with one model per class, and clustering with one mixture."""
    x, y = load_mnist()
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [4000])
    for noise in ("isotropic", "diagonal"):
        model = lg.FactorEM(1, 20, noise=noise, random_state=0, progress=False)
        scores = [model.fit(x[train][y[train] == k]).score_samples(x[test]) for k in range(10)]
        print(f"  {noise} noise: accuracy {np.mean(np.argmax(scores, 0) == y[test]):.1%}")
    for model in lg.FactorEM(10, 6, progress=False), KMeans(10):
        runs = [time_call(model.set_params(random_state=seed).fit_predict, x) for seed in range(10)]
        rand_indices = [adjusted_rand_score(y, labels) for labels, _ in runs]
        print(
            f"  {type(model).__name__}: adjusted Rand index {np.mean(rand_indices):.3f} "
            f"({min(rand_indices):.2f} to {max(rand_indices):.2f}), "
            f"{np.median([elapsed for _, elapsed in runs]):.1f} s"
        )


def benchmark_imputation():
    """RMSE on masked values, time, and coverage of the 95% intervals."""
    for name, x, n_components, rank in (
        ("fertility", load_fertility(), 1, 10),
        ("digits", datasets.load_digits().data, 10, 8),
    ):
        print(f"{name} {x.shape}, FactorEM({n_components}, {rank})")
        for missing_fraction in (0.1, 0.3, 0.5):
            missing_mask = (
                np.random.default_rng(0).random(x.shape) < missing_fraction
            ) & ~np.isnan(x)
            incomplete = np.where(missing_mask, np.nan, x)
            model = lg.FactorEM(n_components, rank, random_state=0, progress=False)
            (imputed, variance), total_seconds = time_call(
                lambda estimator, data: estimator.fit(data).mixture_.impute(data), model, incomplete
            )
            errors = (imputed - x)[missing_mask]
            coverage = np.mean(np.abs(errors) <= Z_95 * np.sqrt(variance[missing_mask]))
            line = f"  {missing_fraction:.0%} missing: RMSE {np.sqrt(np.mean(errors**2)):.4f}"
            line += f" in {total_seconds:.2f} s, coverage {coverage:.1%}"
            for peer in IterativeImputer(random_state=0), KNNImputer():
                imputed, peer_seconds = time_call(peer.fit_transform, incomplete)
                rmse = np.sqrt(np.mean((imputed - x)[missing_mask] ** 2))
                line += f" | {type(peer).__name__} {rmse:.4f}"
                line += f" in {peer_seconds:.2f} s ({peer_seconds / total_seconds:.1f}x)"
            print(line, flush=True)


def benchmark_student_t():
    """Student-t times relative to the Gaussian, and fit time and score against studenttmixture."""
    from studenttmixture import EMStudentMixture

    rng, options = np.random.default_rng(0), {"random_state": 0, "progress": False}
    for n_samples, dim, n_components, rank in (
        (1000, 5, 3, 1),
        (30_000, 20, 4, 3),
        (10_000, 200, 5, 8),
    ):
        means = 2 * rng.normal(size=(n_components, dim))
        factors = rng.normal(size=(n_components, dim, rank))
        components = lg.StudentT(lg.LRDMvNormal(means, factors, 1), 4)
        x = lg.Mixture(np.ones(n_components), components).sample(n_samples, rng)
        student_t = lg.StudentT(lg.LRDMvNormal(means[0], factors[0], 1), 4)
        logpdf_times = [
            measure_seconds(functools.partial(d.logpdf, x)) for d in (student_t, student_t.gaussian)
        ]
        line = f"  {n_samples} x {dim}, {n_components} x rank {rank}:"
        line += f" density {logpdf_times[0] / logpdf_times[1]:.2f}x"
        # Time the first iterations from one initialization, while the objective still increases.
        initial = lg.FactorEM(n_components, rank, init="random", max_iter=1, **options).fit(x)
        iteration_times = []
        for df in (None, 4, "fit"):
            model = lg.FactorEM(
                n_components, rank, df=df, init=initial.mixture_, shrinkage=0, tol=0
            )
            runs = [
                record_iteration_times(model.set_params(max_iter=4), x, False) for _ in range(9)
            ]
            iteration_times.append(np.min(np.diff(runs)))
        line += f", iteration {iteration_times[1] / iteration_times[0]:.2f}x"
        line += f", or {iteration_times[2] / iteration_times[0]:.2f}x fitting df"
        peer = EMStudentMixture(n_components, fixed_df=False)
        estimator = lg.EM(n_components, df="fit", shrinkage=0, **options)
        peer_seconds = time_call(peer.fit, x)[1]
        fit_seconds = measure_seconds(functools.partial(estimator.fit, x))
        line += f"; EM is {peer_seconds / fit_seconds:.1f}x as fast"
        line += f", {estimator.score(x) - peer.score(x):+.4f} nats"
        print(line, flush=True)


def record_iteration_times(estimator, x, extrapolate):
    """The elapsed seconds at the end of each iteration of `estimator.fit(x)`."""
    times = []
    disable_extrapolation = mock.patch(
        "lrdgauss._fitting.em.loop._SquaremIterator._extrapolate", return_value=None
    )
    with (
        mock.patch("tqdm.tqdm.update", side_effect=lambda: times.append(time.perf_counter())),
        contextlib.nullcontext() if extrapolate else disable_extrapolation,
    ):
        start_time = time.perf_counter()
        estimator.fit(x)
    return np.array(times) - start_time


def benchmark_convergence():
    """Time on MNIST to reach a peer's training likelihood, and to approach the final one."""
    x = dequantize(load_mnist()[0])
    for n_components, rank, peer in (
        (1, 20, FactorAnalysis(20, random_state=0)),
        (10, 10, GaussianMixture(10, covariance_type="diag", random_state=0)),
    ):
        peer_seconds = time_call(peer.fit, x)[1]
        peer_score = peer.score(x)
        print(
            f"FactorEM({n_components}, {rank}); {peer}"
            f" reaches {peer_score:.2f} in {peer_seconds:.2f} s"
        )
        default_fit, fit_seconds = time_call(
            lg.FactorEM(n_components, rank, random_state=0, progress=False).fit, x
        )
        print(
            f"  the default fit, with shrinkage {default_fit.shrinkage_:.2g},"
            f" takes {fit_seconds:.2f} s"
        )
        runs = {}
        for extrapolate in (True, False):
            # Without shrinkage the history is the log-likelihood itself.
            model = lg.FactorEM(n_components, rank, shrinkage=0, random_state=0)
            runs[extrapolate] = (
                record_iteration_times(model, x, extrapolate),
                np.array(model.history_),
            )
        targets = {
            "the peer's score": peer_score,
            "within 0.01 of the lower final score": min(h[-1] for _, h in runs.values()) - 0.01,
        }
        for extrapolate, (times, history) in runs.items():
            line = f"  extrapolation {'on ' if extrapolate else 'off'}: {history[-1]:.2f} after"
            line += f" {len(times)} iterations, {times[-1]:.2f} s"
            for name, target in targets.items():
                reached = times[history >= target]
                line += f"; {name} " + (f"at {reached[0]:.2f} s" if reached.size else "never")
            print(line, flush=True)


BENCHMARKS = {
    "optima": benchmark_optima,
    "mnist": benchmark_mnist,
    "student_t": benchmark_student_t,
    "imputation": benchmark_imputation,
    "convergence": benchmark_convergence,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    for benchmark in select_benchmarks(__doc__, BENCHMARKS):
        benchmark()
