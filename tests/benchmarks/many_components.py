"""Mixtures of many components: `python -m tests.benchmarks.many_components [name ...]`.

The `vamm` benchmark needs github.com/variational-sublinear-clustering/vamm on the import path.
"""

import numpy as np
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.mixture import GaussianMixture

import lrdgauss as lg

from . import synthetic_data
from .harness import measure_peak_bytes, print_markdown_tables, time_call

FIT_OPTIONS = {"random_state": 0, "progress": False}
N_HELD_OUT = 10_000


def make_patches(n_samples, patch_size=8, seed=2027):
    """Training and held-out colour patches of scikit-learn's photographs, with uniform noise."""
    rng, n_total = np.random.default_rng(seed), n_samples + N_HELD_OUT
    image_patches = [
        extract_patches_2d(
            image,
            (patch_size, patch_size),
            max_patches=min(n_total // 2, 250_000),
            random_state=seed,
        )
        for image in datasets.load_sample_images().images
    ]
    all_patches = np.concatenate(image_patches).reshape(-1, 3 * patch_size**2)
    held_out, train = np.split(rng.permutation(all_patches), [N_HELD_OUT])
    return [
        rng.random(subset.shape) + subset
        for subset in (np.resize(train, (n_samples, 3 * patch_size**2)), held_out)
    ]


def benchmark_vamm():
    """| Rows | K × rank | vamm | lrdgauss | Speedup | Speedup to vamm's score |"""
    import vamm

    for n_samples, patch_size, n_components, rank in (
        (100_000, 8, 100, 5),
        (100_000, 8, 1000, 5),
        (60_000, 7, 400, 4),
    ):
        x, held_out = make_patches(n_samples, patch_size)
        peer_estimator = vamm.Gaussian(n_components, x.shape[1], "mfa", H=rank)
        peer_seconds = time_call(peer_estimator.fit, x, rng=0)[1]
        components = lg.LRDMvNormal(peer_estimator.means, peer_estimator.A, peer_estimator.variance)
        target_score = lg.Mixture(peer_estimator.prior, components).logpdf(held_out).mean()
        estimator, fit_seconds = time_call(lg.FactorEM(n_components, rank, **FIT_OPTIONS).fit, x)
        for max_iter in range(1, estimator.n_iter_ + 1):
            truncated_fit, seconds_to_target = time_call(
                lg.FactorEM(n_components, rank, max_iter=max_iter, **FIT_OPTIONS).fit, x
            )
            if truncated_fit.score(held_out) >= target_score:
                break
        else:
            seconds_to_target = np.inf
        yield (
            f"{n_samples:,} × {x.shape[1]}",
            f"{n_components:,} × {rank}",
            f"{target_score:.1f} in {peer_seconds:.0f} s",
            f"{estimator.score(held_out):.1f} in {fit_seconds:.1f} s",
            f"{peer_seconds / fit_seconds:.1f}×",
            f"{peer_seconds / seconds_to_target:.1f}×",
        )


def benchmark_million_samples():
    """| Rows | K × rank | Time | Peak excluding data | Score | Time to score 10,000 rows |"""
    x, held_out = make_patches(1_000_000)
    estimator = lg.FactorEM(5000, 5, **FIT_OPTIONS)
    peak_bytes, fit_seconds = time_call(measure_peak_bytes, lambda: estimator.fit(x))
    score, score_seconds = time_call(estimator.score, held_out)
    cells = (
        f"{fit_seconds:.0f} s",
        f"{peak_bytes / 2**20:.0f} MiB",
        f"{score:.1f}",
        f"{score_seconds:.1f} s",
    )
    yield "1,000,000 × 192", "5,000 × 5", *cells


def benchmark_scikit_learn():
    """| Rows | K | Covariance | scikit-learn | lrdgauss | Speedup |"""
    rng = np.random.default_rng(2027)
    synthetic = np.split(
        synthetic_data.sample_clusters(rng, 40_000, 16, 200, 2, "float64", separation=3), [30_000]
    )
    for name, (x, held_out), n_components, covariance_type in (
        ("patches", make_patches(20_000, 2), 50, "full"),
        ("patches", make_patches(30_000, 3), 150, "full"),
        ("patches", make_patches(30_000, 4), 64, "diag"),
        ("patches", make_patches(30_000, 3), 500, "diag"),
        ("synthetic", synthetic, 200, "full"),
        ("synthetic", synthetic, 200, "diag"),
    ):
        estimator = (
            lg.EM(n_components) if covariance_type == "full" else lg.FactorEM(n_components, 0)
        )
        peer_estimator = GaussianMixture(
            n_components, covariance_type=covariance_type, random_state=0
        )
        peer_seconds, fit_seconds = (
            time_call(model.fit, x)[1]
            for model in (peer_estimator, estimator.set_params(**FIT_OPTIONS))
        )
        yield (
            f"{len(x):,} × {x.shape[1]} {name}",
            str(n_components),
            covariance_type,
            f"{peer_estimator.score(held_out):.2f} in {peer_seconds:.1f} s",
            f"{estimator.score(held_out):.2f} in {fit_seconds:.1f} s",
            f"{peer_seconds / fit_seconds:.1f}×",
        )


BENCHMARKS = {
    "vamm": benchmark_vamm,
    "million_samples": benchmark_million_samples,
    "scikit_learn": benchmark_scikit_learn,
}

if __name__ == "__main__":
    print_markdown_tables(__doc__, BENCHMARKS)
