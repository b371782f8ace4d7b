"""Every operation of every structure, compared with the dense reference."""

import pickle

import numpy as np
import pytest
import scipy.stats

import lrdgauss as lg
from tests.support import reference_distributions
from tests.support.structures import (
    BATCH_LAYOUTS,
    DENSE_KINDS,
    GAUSSIAN_KINDS,
    LOW_RANK_KINDS,
    MIXTURE_KINDS,
    STRUCTURES,
    Case,
    except_jax,
    for_random_cases,
    limit_jax_params,
)

parametrize_kinds = pytest.mark.parametrize(
    "kind",
    limit_jax_params(
        [*GAUSSIAN_KINDS, *MIXTURE_KINDS], *DENSE_KINDS, *LOW_RANK_KINDS, "posterior", "low_rank*"
    ),
)


def test_reference_logpdf_matches_scipy():
    mean = np.array([1.0, 2])
    cov = np.array([[2.0, 1], [1, 3]])
    x = np.array([[0.0, 1], [4, 2]])
    expected = scipy.stats.multivariate_normal(mean, cov).logpdf(x)
    np.testing.assert_allclose(
        reference_distributions.ReferenceGaussian(mean, cov).logpdf(x), expected, rtol=1e-14
    )


@parametrize_kinds
def test_density_and_moments_match_reference(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        case.assert_same_distribution(pickle.loads(pickle.dumps(distribution)), reference)
        case.assert_close(distribution.variance, reference_distributions.get_variance(reference))
        case.assert_close(distribution.logpdf(case.to_backend(x)), reference.logpdf(x))
        case.assert_close(distribution.pdf(case.to_backend(x)), np.exp(reference.logpdf(x)))
        case.assert_close(
            distribution.second_moment(),
            reference.cov + reference_distributions.outer(reference.mean, reference.mean),
        )


@except_jax
@pytest.mark.parametrize("kind", ["cov", "low_rank", "posterior", "low_rank*"])
def test_operations_broadcast_in_every_batch_layout(backend, kind):
    for layout in BATCH_LAYOUTS:
        case = Case(backend, layout=layout)
        distribution, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        case.assert_close(distribution.logpdf(case.to_backend(x)), reference.logpdf(x))
        case.assert_same_distribution(
            distribution.condition([3], case.to_backend(x[..., :1]), [1]),
            reference.condition([3], x[..., :1], [1]),
        )
        imputed = distribution.impute(case.to_backend(np.where(x > 1, np.nan, x)))[0]
        case.assert_close(
            imputed, reference_distributions.evaluate_with_missing(reference, x, x <= 1)[1]
        )
        assert distribution.sample(2, rng=0).shape == (2, *reference.mean.shape)


@parametrize_kinds
def test_marginal_and_condition_match_reference(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        order = case.rng.permutation(case.dim)
        n_given = 2 if backend.name == "jax" else case.rng.integers(case.dim)
        given = order[:n_given]
        remaining = order[n_given:]
        values = case.draw_points(n_given)
        case.assert_same_distribution(
            distribution.marginal(remaining), reference.marginal(remaining)
        )
        conditional = distribution.condition(given, case.to_backend(values))
        case.assert_same_distribution(
            conditional, reference.condition(given, values, np.sort(remaining))
        )
        if kind in LOW_RANK_KINDS:
            assert type(conditional) is type(distribution.marginal(remaining)) is lg.LRDMvNormal
        keep = remaining[: len(remaining) // 2 + 1] if backend.name != "jax" else remaining
        conditional = distribution.condition(given, case.to_backend(values), keep - case.dim)
        case.assert_same_distribution(conditional, reference.condition(given, values, keep))


@parametrize_kinds
def test_affine_matches_reference(backend, kind):
    @for_random_cases(backend, kind, max_examples=5)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        n_outputs = min(2, case.dim)
        A = case.draw_normal(*case.layout[2], n_outputs, case.dim) / 4 + 2 * np.eye(
            n_outputs, case.dim
        )
        b = case.draw_normal(n_outputs)
        case.assert_same_distribution(
            distribution.affine(case.to_backend(A), case.to_backend(b)), reference.affine(A, b)
        )


@parametrize_kinds
def test_masked_logpdf_and_impute_match_reference(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        observed = case.rng.random(x.shape) < case.rng.choice([0, 0.5, 0.5, 0.9, 1])
        if backend.name == "jax":
            observed = np.arange(x.size).reshape(x.shape) % 5 > 0
        x_missing = case.to_backend(np.where(observed, x, np.nan))
        logpdf, imputed, variance = reference_distributions.evaluate_with_missing(
            reference, x, observed
        )
        case.assert_close(distribution.logpdf(x_missing, backend.array(observed, bool)), logpdf)
        for actual, expected in zip(
            distribution.impute(x_missing), (imputed, variance), strict=True
        ):
            case.assert_close(actual, expected)
        if backend.name != "jax":
            # A mask broadcasts against the points, in both directions.
            masks = case.rng.random((2, *[1] * logpdf.ndim, case.dim)) < 0.7
            expected = reference_distributions.evaluate_with_missing(reference, x, masks)[0]
            case.assert_close(
                distribution.logpdf(case.to_backend(x), backend.array(masks, bool)), expected
            )


@pytest.mark.parametrize("kind", limit_jax_params(GAUSSIAN_KINDS, *STRUCTURES))
def test_gaussian_linear_algebra_matches_reference(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        case.assert_close(distribution.solve(case.to_backend(x)), reference.solve(x))
        case.assert_close(
            distribution.squared_mahalanobis(case.to_backend(x)), reference.squared_distance(x)
        )
        case.assert_close(distribution.precision(), np.linalg.inv(reference.cov))
        case.assert_close(distribution.cholesky(), np.linalg.cholesky(reference.cov))
        case.assert_close(distribution.logdet(), np.linalg.slogdet(reference.cov)[1])
        case.assert_close(
            distribution.entropy(), np.linalg.slogdet(2 * np.pi * np.e * reference.cov)[1] / 2
        )
        center, radii, axes = distribution.ellipse(0.9)
        quantile = scipy.stats.chi2.ppf(0.9, case.dim)
        case.assert_close(center, reference.mean)
        case.assert_close(radii, np.sqrt(quantile * np.linalg.eigvalsh(reference.cov)[..., ::-1]))
        case.assert_close((axes * radii[..., None, :] ** 2) @ axes.mT, quantile * reference.cov)


@pytest.mark.parametrize("kind", LOW_RANK_KINDS)
def test_factor_and_latent_posterior_match_reference(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        assert distribution.rank == case.rank
        identity = case.to_backend(np.eye(case.dim))
        case.assert_close(
            distribution.factor @ distribution.factor.mT + distribution.diag[..., None] * identity,
            reference.cov,
        )
        if case.rank:
            factor = backend.numpy(distribution.factor).astype(float)
            gain = np.linalg.solve(reference.cov, factor).mT
            expected = reference_distributions.ReferenceGaussian(
                np.matvec(gain, x - reference.mean), np.eye(case.rank) - gain @ factor
            )
            latent_posterior = distribution.latent(case.to_backend(x))
            case.assert_close(latent_posterior.mean, expected.mean)
            case.assert_close(latent_posterior.cov(), expected.cov)


@pytest.mark.parametrize("kind", limit_jax_params(MIXTURE_KINDS, "low_rank*", "low_rank+zero_diag"))
def test_components_and_responsibilities_match_reference(backend, kind):
    @for_random_cases(backend, kind, max_examples=5)
    def check_case(case):
        mixture, reference = case.build_distribution(kind)
        x = case.draw_points(case.dim)
        case.assert_close(
            mixture.responsibilities(case.to_backend(x)), reference.responsibilities(x)
        )
        assert len(mixture.components) == 2
        for k, component in enumerate(mixture.components):
            case.assert_same_distribution(
                component,
                reference_distributions.ReferenceGaussian(
                    reference.components.mean[..., k, :], reference.components.cov[..., k, :, :]
                ),
            )


@pytest.mark.parametrize("q_kind", ["cov", "low_rank", "zero_diag", "posterior"])
@pytest.mark.parametrize(
    "p_kind", limit_jax_params([*STRUCTURES, "zero_diag", "joint"], *STRUCTURES)
)
def test_kl_divergence_matches_reference(backend, p_kind, q_kind):
    @for_random_cases(backend, p_kind, q_kind, max_examples=5)
    def check_case(case):
        p, p_reference = case.build_distribution(p_kind)
        case.layout = ((), case.layout[2] * (backend.name != "jax"), ())
        q, q_reference = case.build_distribution(q_kind)
        case.assert_close(lg.kl_divergence(p, q), p_reference.kl_divergence(q_reference))
