"""Benchmarks of singular densities, rotations, factor scores and missing values."""

import gmr
import numpy as np
import scipy.stats
from filterpy.kalman import update
from sklearn.decomposition import FactorAnalysis
from statsmodels.multivariate.factor_rotation import rotate_factors

import lrdgauss as lg

from . import synthetic_data
from .harness import Case, make_checker


def _generate_calls(rng, n_samples, dim, rank):
    mean, factor, diag = parameters = synthetic_data.make_low_rank_parameters(
        rng, dim, rank, "float64"
    )
    gaussian = lg.LRDMvNormal(*parameters)
    x = synthetic_data.sample_low_rank(rng, n_samples, *parameters)
    singular_x = synthetic_data.sample_low_rank(rng, n_samples, mean, factor, 0 * diag)
    cov = factor @ factor.T
    yield (
        "singular logpdf",
        lambda: lg.MvNormal(mean, cov, allow_singular=True).logpdf(singular_x),
        {"SciPy": lambda: scipy.stats.multivariate_normal(mean, cov, True).logpdf(singular_x)},
        make_checker(1e-7),
    )
    sparse_gaussian = lg.LRDMvNormal(
        mean, factor * (0.1 + np.eye(rank)[np.arange(dim) % rank]), diag
    )
    std = np.sqrt(sparse_gaussian.variance)[:, None]
    yield (
        "varimax",
        lambda: np.sum((sparse_gaussian.rotate().factor / std) ** 4),
        {
            "statsmodels": lambda: np.sum(
                rotate_factors(sparse_gaussian.factor / std, "varimax")[0] ** 4
            )
        },
        make_checker(1e-4),
    )
    fitted = lg.FactorEM(1, rank, shrinkage=0, progress=False).fit(x)
    analysis, [component] = FactorAnalysis(rank), fitted.mixture_.components
    analysis.mean_, analysis.components_ = component.mean, component.factor.T
    analysis.noise_variance_ = component.diag
    yield (
        "transform",
        lambda: fitted.transform(x),
        {"scikit-learn": lambda: analysis.transform(x)},
        make_checker(1e-9),
    )
    incomplete = np.where(np.eye(dim)[rng.integers(dim, size=100)], np.nan, x[:100])
    gmr_gaussian = gmr.MVN(mean, gaussian.cov(), random_state=0)
    observed_mask = ~np.isnan(incomplete)

    def sample_missing_with_gmr():
        completed = incomplete.copy()
        for row, row_mask in zip(completed, observed_mask, strict=True):
            row[~row_mask] = gmr_gaussian.condition(np.flatnonzero(row_mask), row[row_mask]).sample(
                1
            )[0]
        return completed

    yield (
        "sample_missing",
        lambda: gaussian.sample_missing(incomplete, rng=0),
        {"gmr": sample_missing_with_gmr},
        lambda *samples: make_checker(0.02)(
            *(gaussian.squared_mahalanobis(sample).mean() for sample in samples)
        ),
    )
    sensor = lg.LinearGaussian(factor, lg.LRDMvNormal(mean, factor[:, :0], diag))
    prior = lg.MvNormal(np.zeros(rank), np.eye(rank))

    def update_with_filterpy():
        return [
            update(
                np.zeros(rank),
                np.eye(rank),
                (y - mean)[row_mask],
                np.diag(diag[row_mask]),
                factor[row_mask],
            )[0]
            for y, row_mask in zip(incomplete, observed_mask, strict=True)
        ]

    yield (
        "posterior with NaN",
        lambda: sensor.posterior(prior, incomplete).mean,
        {"filterpy": update_with_filterpy},
        make_checker(1e-8),
    )


def generate_miscellaneous_cases(rng):
    """singular densities, varimax, factor scores, missing values"""
    for n_samples, dim, rank, dtype in synthetic_data.perturb_shapes(
        rng, [(200, 12, 3), (9000, 150, 8)], ["float64"]
    ):
        for name, *case_fields in _generate_calls(rng, n_samples, dim, rank):
            yield Case(f"{name} {n_samples} x {dim}, rank {rank}", dtype, *case_fields)


JOBS = {
    "miscellaneous": generate_miscellaneous_cases,
}
