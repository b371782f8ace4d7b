"""Held-out log-likelihood of default fits against a tuned peer.

python -m tests.benchmarks.held_out_likelihood [dataset ...]
"""

import argparse
import functools
import itertools
import time
import warnings

import numpy as np
from scipy import stats
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import lrdgauss as lg

from .tables import DEVELOPMENT_DATASETS, HELD_OUT_DATASETS, dequantize

N_SPLITS = 3


def split_samples(x, seed):
    """Training, validation and test rows, as 3 : 1 : 1."""
    return np.split(np.random.default_rng(seed).permutation(x), [len(x) * 3 // 5, len(x) * 4 // 5])


def generate_peers(n_samples, dim, use_student_t):
    if use_student_t:
        from studenttmixture import EMStudentMixture

        for n_components, ridge in itertools.product((1, 2, 3, 5, 8), (1e-6, 1e-3, 0.1)):
            yield EMStudentMixture(
                n_components, reg_covar=ridge, fixed_df=False, tol=1e-3, max_iter=100
            )
    covariance_types = ("full", "tied", "diag")
    component_counts = range(1, 9)
    ridges = np.logspace(-6, -1, 6)
    for covariance_type, n_components, ridge in itertools.product(
        covariance_types, component_counts, ridges
    ):
        yield GaussianMixture(
            n_components, covariance_type=covariance_type, reg_covar=ridge, random_state=0
        )
    for rank in (2, 5, 10, 20, 40):
        if rank < min(n_samples - 1, dim):
            yield FactorAnalysis(rank, random_state=0)
            yield PCA(rank, random_state=0)
    yield LedoitWolf()


def score_peer(peer, samples):
    """Mean log-likelihood of `samples`. Factor models overestimate it when nearly singular."""
    if not isinstance(peer, FactorAnalysis | PCA):
        return peer.score(samples)
    cov = stats.Covariance.from_cholesky(np.linalg.cholesky(peer.get_covariance()))
    return stats.multivariate_normal.logpdf(samples, peer.mean_, cov).mean()


def evaluate_best_peer(train, *held_out, use_student_t=False):
    """The test score and name of the peer that does best on the validation rows."""
    best = -np.inf, None, None
    for column_scale, peer in itertools.product(
        (1, train.std(axis=0)), generate_peers(*train.shape, use_student_t)
    ):
        try:
            peer.fit(train / column_scale)
            scores = [
                score_peer(peer, samples / column_scale) - np.sum(np.log(column_scale))
                for samples in held_out
            ]
        except ValueError:  # A covariance collapsed.
            continue
        if scores[0] > best[0]:
            covariance_type = getattr(peer, "covariance_type", type(peer).__name__)
            best = *scores, f"{covariance_type} {getattr(peer, 'n_components', '')}"
    return best[1:]


def evaluate_default_fit(train, _, test, df=None):
    """The test score and description of a default fit, which does not use the validation set."""
    fitted = lg.FactorEM("auto", "auto", df=df, random_state=0, progress=False).fit(train)
    name = f"{fitted.n_components_} x {fitted.rank_}, {fitted.shrinkage_:.2g}"
    name += f" {fitted.shrinkage_target_}" + (f", df {fitted.df_:.3g}" if df else "")
    return fitted.score(test), name


def evaluate_on_splits(evaluate, x):
    """The test score in nats per feature and the model on each split, and seconds per split."""
    start_time = time.perf_counter()
    scores, names = zip(
        *(evaluate(*split_samples(x, seed)) for seed in range(N_SPLITS)), strict=True
    )
    return np.divide(scores, x.shape[1]), names, (time.perf_counter() - start_time) / N_SPLITS


def main():
    loaders = HELD_OUT_DATASETS | DEVELOPMENT_DATASETS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", help=f"any of {list(loaders)} (default: held-out)")
    parser.add_argument("--student-t", action="store_true", help="include Student-t fits")
    options = parser.parse_args()
    names = options.datasets or list(HELD_OUT_DATASETS)
    evaluators = (
        functools.partial(evaluate_default_fit, df="fit" if options.student_t else None),
        functools.partial(evaluate_best_peer, use_student_t=options.student_t),
    )
    if unknown_names := set(names) - set(loaders):
        parser.error(f"unknown data sets {sorted(unknown_names)}")
    warnings.filterwarnings("ignore", module="sklearn|studenttmixture")
    threadpool_limits(1)  # On two cores, the peer's search is fastest with one thread.
    print("| Data set | Shape | Advantage | Worst split | Fit | Peer search | Model | Peer |")
    advantages = []
    for name in names:
        x = dequantize(loaders[name]())
        (scores, model_names, fit_seconds), (peer_scores, peer_names, peer_seconds) = (
            evaluate_on_splits(evaluate, x) for evaluate in evaluators
        )
        advantages.append(np.mean(scores - peer_scores))
        print(
            f"| {name} | {len(x)} × {x.shape[1]} | {advantages[-1]:+.3f} "
            f"| {min(scores - peer_scores):+.3f} "
            f"| {fit_seconds:.2f} s | {peer_seconds:.1f} s | {model_names[0]} | {peer_names[0]} |",
            flush=True,
        )
    print(
        f"mean advantage {np.mean(advantages):+.3f}, worst {min(advantages):+.3f} nats per feature"
    )


if __name__ == "__main__":
    main()
