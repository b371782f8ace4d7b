"""Benchmarks of marginals, conditionals, solves and matrices against equivalent peer calls."""

import gmr
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.stats
import torch
from sklearn.decomposition import FactorAnalysis

import lrdgauss as lg

from . import synthetic_data
from .gaussians import TorchDense, TorchLowRank, to_tensors
from .harness import Case, make_dtype_checker


def _generate_low_rank_cases(rng, n_samples, dim, rank, dtype):
    mean, factor, diag = parameters = synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype)
    gaussian = lg.LRDMvNormal(*parameters)
    x = synthetic_data.sample_low_rank(rng, n_samples, *parameters)
    cov, given, n_given = gaussian.to(dtype="float64").cov(), np.arange(dim // 2), dim // 2
    gmr_gaussian, cholesky = gmr.MVN(mean, cov), scipy.linalg.cho_factor(cov)
    analysis = FactorAnalysis(rank)
    analysis.mean_, analysis.components_, analysis.noise_variance_ = mean, factor.T, diag
    operator = scipy.sparse.linalg.LinearOperator(
        cov.shape, lambda v: factor @ (factor.T @ v) + diag * v, dtype=float
    )
    matrix = rng.normal(size=(4, dim)).astype(dtype)
    model = lg.LinearGaussian(matrix, lg.MvNormal(np.zeros(4, dtype), np.eye(4, dtype=dtype)))
    joint, y = model.joint(gaussian), x @ matrix.T
    gmr_joint = gmr.MVN(joint.mean, joint.to(dtype="float64").cov())
    incomplete = np.where(rng.random(x[:10].shape) < 0.2, np.nan, x[:10])

    def impute_with_gmr(row):
        observed_mask = ~np.isnan(row)
        imputed = row.copy()
        imputed[~observed_mask] = gmr_gaussian.condition(
            np.flatnonzero(observed_mask), row[observed_mask]
        ).mean
        return imputed

    def compute_scipy_logpdf(row):
        observed_mask = ~np.isnan(row)
        block = scipy.stats.Covariance.from_cholesky(
            np.linalg.cholesky(cov[np.ix_(observed_mask, observed_mask)])
        )
        return scipy.stats.multivariate_normal.logpdf(
            row[observed_mask], mean[observed_mask], block
        )

    calls = {
        "marginal": (
            lambda: gaussian.marginal(given).variance,
            {"gmr": lambda: np.diag(gmr_gaussian.marginalize(given).covariance)},
        ),
        "condition": (
            lambda: gaussian.condition(given, x[:, :n_given]).mean,
            {"gmr": lambda: gmr_gaussian.predict(given, x[:, :n_given])[0]},
        ),
        "solve": (
            lambda: gaussian.solve(x),
            {"SciPy": lambda: scipy.linalg.cho_solve(cholesky, x.T, check_finite=False).T},
        ),
        "latent": (
            lambda: gaussian.latent(x).mean,
            {"scikit-learn": lambda: analysis.transform(x)},
        ),
        "principal_axes": (
            lambda: gaussian.principal_axes(3)[0],
            {"SciPy": lambda: scipy.sparse.linalg.eigsh(operator, 3)[0][::-1]},
        ),
        "posterior": (
            lambda: model.posterior(gaussian, y).mean,
            {"gmr": lambda: gmr_joint.predict(np.arange(dim, dim + 4), y)[0]},
        ),
        "impute": (
            lambda: gaussian.impute(incomplete)[0],
            {"gmr": lambda: [*map(impute_with_gmr, incomplete)]},
        ),
        "observed": (
            lambda: gaussian.logpdf(incomplete, ~np.isnan(incomplete)),
            {"SciPy": lambda: [*map(compute_scipy_logpdf, incomplete)]},
        ),
        "affine": (lambda: gaussian.affine(matrix).cov(), {}),
        "predict": (lambda: model.predict(gaussian), {}),
        "joint": (lambda: model.joint(gaussian), {}),
        "cov": (
            gaussian.cov,
            {"torch": lambda: TorchLowRank(*to_tensors(*parameters)).covariance_matrix},
        ),
        "precision": (
            gaussian.precision,
            {"torch": lambda: TorchLowRank(*to_tensors(*parameters)).precision_matrix},
        ),
        "cholesky": (
            gaussian.cholesky,
            {"torch": lambda: TorchLowRank(*to_tensors(*parameters)).scale_tril},
        ),
    }
    for name, (call, peers) in calls.items():
        n_rows = len(incomplete) if name in ("impute", "observed") else n_samples
        shape = f"{name} {n_rows} x {dim}, rank {rank}"
        yield Case(shape, dtype, call, peers, make_dtype_checker(dtype), lambda: x @ factor)


def generate_low_rank_operation_cases(rng):
    """other low-rank operations"""
    for shape in synthetic_data.perturb_shapes(rng, [(10, 40, 4), (5000, 200, 8), (100, 800, 16)]):
        yield from _generate_low_rank_cases(rng, *shape)


def _generate_dense_cases(rng, n_samples, dim, dtype):
    (mean, cov), second_parameters = (
        synthetic_data.make_dense_parameters(rng, dim, dtype) for _ in range(2)
    )
    gaussian, second = lg.MvNormal(mean, cov), lg.MvNormal(*second_parameters)
    peer_gaussian = TorchDense(*to_tensors(mean, cov))
    peer_second = TorchDense(*to_tensors(*second_parameters))
    x, given = gaussian.sample(n_samples, rng), np.arange(0, dim, 2)
    values, gmr_gaussian, cholesky = x[:, given], gmr.MVN(mean, cov), scipy.linalg.cho_factor(cov)
    calls = {
        "build, then logpdf": (
            lambda: lg.MvNormal(mean, cov).logpdf(x),
            {"torch": lambda: TorchDense(*to_tensors(mean, cov)).log_prob(*to_tensors(x))},
        ),
        "marginal, then logpdf": (
            lambda: gaussian.marginal(given).logpdf(values),
            {
                "torch": lambda: TorchDense(
                    *to_tensors(mean[given], cov[given][:, given])
                ).log_prob(*to_tensors(values))
            },
        ),
        "condition": (
            lambda: gaussian.condition(given, values).mean,
            {"gmr": lambda: gmr_gaussian.predict(given, values)[0]},
        ),
        "solve": (
            lambda: gaussian.solve(x),
            {"SciPy": lambda: scipy.linalg.cho_solve(cholesky, x.T, check_finite=False).T},
        ),
        "precision": (
            gaussian.precision,
            {"torch": lambda: torch.cholesky_inverse(peer_gaussian.scale_tril)},
        ),
        "principal_axes": (
            lambda: gaussian.principal_axes(3)[0],
            {"SciPy": lambda: scipy.linalg.eigh(cov, subset_by_index=(dim - 3, dim - 1))[0][::-1]},
        ),
        "entropy": (gaussian.entropy, {"torch": peer_gaussian.entropy}),
        "kl_divergence": (
            lambda: lg.kl_divergence(gaussian, second),
            {"torch": lambda: torch.distributions.kl_divergence(peer_gaussian, peer_second)},
        ),
    }
    for name, (call, peers) in calls.items():
        yield Case(
            f"{name} {n_samples} x {dim}",
            dtype,
            call,
            peers,
            make_dtype_checker(dtype),
            lambda: x @ cov,
        )


def generate_dense_operation_cases(rng):
    """other dense operations"""
    for shape in synthetic_data.perturb_shapes(rng, [(10, 10), (5000, 100), (100, 600)]):
        yield from _generate_dense_cases(rng, *shape)


JOBS = {
    "low_rank_operations": generate_low_rank_operation_cases,
    "dense_operations": generate_dense_operation_cases,
}
