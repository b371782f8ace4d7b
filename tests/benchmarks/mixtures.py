"""Benchmarks of fitting and evaluating mixtures against scikit-learn and gmr."""

import functools
import warnings

import gmr
import numpy as np
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline

import lrdgauss as lg

from . import synthetic_data
from .harness import Case, make_dtype_checker

warnings.simplefilter("ignore", ConvergenceWarning)

FIT_OPTIONS = {"random_state": 0, "progress": False}
MAX_ITER = 10


def _make_score_checker(x, tolerance):
    def check_agreement(estimator, peer_estimator):
        assert estimator.score(x) >= peer_estimator.score(x) - tolerance, (
            estimator.score(x),
            peer_estimator.score(x),
        )

    return check_agreement


def _make_fit_case(shape, x, estimator, peer_estimator, check_agreement, n_columns, n_passes=1):
    """A `Case` that fits `x`. Its lower bound is `n_passes` pairs of products with `n_columns`."""
    columns = np.ones((x.shape[1], n_columns), x.dtype)

    def compute_products():
        for _ in range(n_passes):
            x.T @ (x @ columns)

    peers = {"scikit-learn": functools.partial(peer_estimator.fit, x)}
    return Case(
        shape,
        str(x.dtype),
        functools.partial(estimator.fit, x),
        peers,
        check_agreement,
        compute_products,
    )


def generate_factor_analysis_cases(rng):
    """FactorEM(1, rank) to an equal or better likelihood"""
    shapes = [(500, 40, 4), (100_000, 50, 5), (20_000, 200, 10), (5000, 1000, 16), (200, 5000, 8)]
    for n_samples, dim, rank, dtype in synthetic_data.perturb_shapes(rng, shapes):
        x = synthetic_data.sample_clusters(rng, n_samples, dim, 1, rank, dtype)

        def check_agreement(estimator, peer_estimator, x=x):
            # scikit-learn's own score builds a dim x dim matrix.
            fitted = lg.LRDMvNormal(
                peer_estimator.mean_, peer_estimator.components_.T, peer_estimator.noise_variance_
            )
            assert estimator.score(x) >= fitted.logpdf(x.astype(float)).mean() - 1e-7 * x.shape[1]

        estimator, peer_estimator = lg.FactorEM(1, rank, **FIT_OPTIONS), FactorAnalysis(rank)
        yield _make_fit_case(
            f"{n_samples} x {dim}, rank {rank}", x, estimator, peer_estimator, check_agreement, rank
        )


def _make_peer_with_same_n_iter(estimator, x):
    """A full-covariance GaussianMixture limited to the iterations of `estimator` with `tol=0`."""
    estimator.set_params(max_iter=MAX_ITER, tol=0, **FIT_OPTIONS)
    ridge = 1e-6 if x.dtype == np.float64 else 1e-3  # Its default fails in float32.
    n_iter = estimator.fit(x).n_iter_
    return GaussianMixture(
        estimator.n_components, max_iter=n_iter, tol=0, reg_covar=ridge, random_state=0
    )


def generate_factor_mixture_cases(rng):
    """FactorEM, full fit with initialization"""
    shapes = [(10_000, 500, 8, 8), (4000, 300, 5, 5), (30_000, 200, 4, 10)]
    for n_samples, dim, n_components, rank, dtype in synthetic_data.perturb_shapes(rng, shapes):
        x = synthetic_data.sample_clusters(
            rng, n_samples + 1000, dim, n_components, rank, dtype, separation=0.2
        )
        x, held_out = x[1000:], x[:1000]
        estimator = lg.FactorEM(n_components, rank)
        peer_estimator = _make_peer_with_same_n_iter(estimator, x)
        shape = f"{n_samples} x {dim}, {n_components} x rank {rank}, {peer_estimator.max_iter} it."
        n_columns, check_agreement = n_components * rank, _make_score_checker(held_out, 0)
        yield _make_fit_case(
            shape, x, estimator, peer_estimator, check_agreement, n_columns, peer_estimator.max_iter
        )


def generate_factor_iteration_cases(rng):
    """FactorEM, one iteration from a warm start"""
    for dtype in synthetic_data.DTYPES:
        x = synthetic_data.sample_clusters(rng, 11_000, 500, 8, 8, dtype, separation=0.2)
        x, check_agreement = x[1000:], _make_score_checker(x[:1000], 0)
        estimator = lg.FactorEM(8, 8, warm_start=True, max_iter=1, **FIT_OPTIONS)
        peer_estimator = GaussianMixture(
            8, warm_start=True, max_iter=1, reg_covar=1e-3, random_state=0
        )
        # Both calls make two E-steps and one M-step.
        yield _make_fit_case(
            "10000 x 500, 8 x rank 8", x, estimator, peer_estimator, check_agreement, 64, 2
        )


def generate_dense_mixture_cases(rng):
    """EM, full fit with initialization"""
    shapes = [(2000, 2, 3), (100_000, 2, 5), (20_000, 10, 6), (10_000, 50, 5), (10_000, 200, 4)]
    for n_samples, dim, n_components, dtype in synthetic_data.perturb_shapes(rng, shapes):
        x = synthetic_data.sample_clusters(
            rng, n_samples, dim, n_components, max(1, dim // 5), dtype
        )
        estimator = lg.EM(n_components)
        peer_estimator = _make_peer_with_same_n_iter(estimator, x)
        shape = f"{n_samples} x {dim}, {n_components} components, {peer_estimator.max_iter} it."
        check_agreement = _make_score_checker(x, 0.05 * dim**0.5)
        yield _make_fit_case(
            shape,
            x,
            estimator,
            peer_estimator,
            check_agreement,
            n_components * dim,
            peer_estimator.max_iter,
        )


def generate_pca_mixture_cases(rng):
    """PCAEM, both at their default tolerance"""
    shapes = [(2000, 64, 10, 10), (20_000, 300, 8, 16), (1000, 10_000, 4, 10)]
    for n_samples, dim, n_components, rank, dtype in synthetic_data.perturb_shapes(rng, shapes):
        x = synthetic_data.sample_clusters(
            rng, n_samples + 500, dim, n_components, 2, dtype, separation=0.5
        )
        x, held_out = x[500:], x[:500]
        peer_estimator = make_pipeline(
            PCA(rank, random_state=0), GaussianMixture(n_components, random_state=0)
        )

        def check_agreement(estimator, peer_estimator, x=held_out):
            # The peer has a density only along its principal axes, and no residual noise.
            components = estimator.mixture_.components
            axes = np.linalg.qr(components[0].factor.astype(float))[0].T
            projected = [
                lg.MvNormal(axes @ component.mean, (root := axes @ component.factor) @ root.T)
                for component in components
            ]
            actual = lg.Mixture(estimator.mixture_.weights, projected).logpdf(x @ axes.T).mean()
            assert actual >= peer_estimator.score(x) - 0.5, (actual, peer_estimator.score(x))

        shape = f"{n_samples} x {dim}, {n_components} x rank {rank}"
        yield _make_fit_case(
            shape,
            x,
            lg.PCAEM(n_components, rank, **FIT_OPTIONS),
            peer_estimator,
            check_agreement,
            rank,
            2,
        )


def _make_mixtures(rng, dim, n_components, rank, dtype):
    parameters = zip(
        *(
            synthetic_data.make_low_rank_parameters(rng, dim, rank, dtype)
            for _ in range(n_components)
        ),
        strict=True,
    )
    batch = lg.LRDMvNormal(*map(np.stack, parameters))
    weights = np.full(n_components, 1 / n_components)
    gmr_mixture = gmr.GMM(
        n_components, weights, batch.mean.astype(float), batch.to(dtype="float64").cov()
    )
    return lg.Mixture(weights.astype(dtype), batch), gmr_mixture


def _make_regression_case(rng, n_samples, dim, n_components, rank, dtype):
    mixture, gmr_mixture = _make_mixtures(rng, dim, n_components, rank, dtype)
    given = np.arange(dim - max(1, dim // 10))
    x = np.ascontiguousarray(mixture.sample(n_samples, rng)[:, given])
    columns = np.ones((given.size, n_components * rank), dtype)
    return Case(
        f"{n_samples} x {dim}, {n_components} x rank {rank}",
        dtype,
        lambda: mixture.condition(given, x).mean,
        {"gmr": lambda: gmr_mixture.predict(given, x)},
        make_dtype_checker(dtype),
        lambda: x @ columns,
    )


def generate_regression_cases(rng):
    """mixture regression"""
    shapes = [(1300, 10, 3, 2), (1300, 100, 8, 5), (20_000, 40, 5, 4), (2000, 300, 8, 8)]
    return (
        _make_regression_case(rng, *shape) for shape in synthetic_data.perturb_shapes(rng, shapes)
    )


def _generate_operation_cases(rng, n_samples, dim, n_components, rank, dtype):
    timed_rng = rng.spawn(1)[0]  # Timing must not advance `rng`, which draws the later shapes.
    mixture, gmr_mixture = _make_mixtures(rng, dim, n_components, rank, dtype)
    x, peer_estimator = mixture.sample(n_samples, rng), GaussianMixture(n_components)
    peer_estimator.weights_, peer_estimator.means_ = gmr_mixture.priors, gmr_mixture.means
    peer_estimator.covariances_ = gmr_mixture.covariances
    peer_estimator.precisions_cholesky_ = np.linalg.inv(
        np.linalg.cholesky(gmr_mixture.covariances)
    ).mT

    def check_mean_logpdf(*samples):
        first, second = (mixture.logpdf(sample) for sample in samples)
        assert abs(first.mean() - second.mean()) < 6 * first.std() * np.sqrt(2 / n_samples)

    calls = {
        "logpdf": (
            lambda: mixture.logpdf(x),
            lambda: peer_estimator.score_samples(x),
            make_dtype_checker(dtype),
        ),
        "responsibilities": (
            lambda: mixture.responsibilities(x),
            lambda: peer_estimator.predict_proba(x),
            make_dtype_checker(dtype),
        ),
        "sample": (
            lambda: mixture.sample(n_samples, timed_rng),
            lambda: peer_estimator.sample(n_samples)[0],
            check_mean_logpdf,
        ),
    }
    for name, (call, peer, check_agreement) in calls.items():
        shape = f"{name} {n_samples} x {dim}, {n_components} x rank {rank}"
        yield Case(shape, dtype, call, {"scikit-learn": peer}, check_agreement)


def generate_mixture_operation_cases(rng):
    """mixture density, responsibilities and draws"""
    for shape in synthetic_data.perturb_shapes(
        rng, [(100, 10, 3, 2), (50_000, 20, 5, 3), (2000, 500, 8, 8)]
    ):
        yield from _generate_operation_cases(rng, *shape)


def _generate_scoring_cases(rng, n_samples, dim, n_components, dtype):
    x = synthetic_data.sample_clusters(rng, n_samples, dim, n_components, 2, dtype)
    estimator = lg.EM(n_components, **FIT_OPTIONS).fit(x)
    peer_estimator, components = GaussianMixture(n_components), estimator.mixture_.components
    peer_estimator.weights_ = estimator.mixture_.weights
    peer_estimator.means_ = np.stack([component.mean for component in components])
    peer_estimator.precisions_cholesky_ = np.linalg.inv(
        [component.cholesky() for component in components]
    ).mT
    for name in ("score", "score_samples", "predict_proba", "predict"):
        call, peer = (
            functools.partial(getattr(model, name), x) for model in (estimator, peer_estimator)
        )
        shape = f"{name} {n_samples} x {dim}, {n_components} components"
        yield Case(shape, dtype, call, {"scikit-learn": peer}, make_dtype_checker(dtype))


def generate_scoring_cases(rng):
    """scoring with a fitted EM"""
    for shape in synthetic_data.perturb_shapes(rng, [(100, 4, 3), (50_000, 10, 5), (5000, 150, 4)]):
        yield from _generate_scoring_cases(rng, *shape)


JOBS = {
    "factor_analysis": generate_factor_analysis_cases,
    "factor_iteration": generate_factor_iteration_cases,
    "factor_mixture": generate_factor_mixture_cases,
    "dense_mixture": generate_dense_mixture_cases,
    "pca_mixture": generate_pca_mixture_cases,
    "regression": generate_regression_cases,
    "mixture_operations": generate_mixture_operation_cases,
    "scoring": generate_scoring_cases,
}
