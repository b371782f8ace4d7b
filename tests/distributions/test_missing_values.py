"""Calls that take a mask of observed entries, or NaN, against dense marginals."""

import numpy as np
import pytest
from scipy import stats

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian
from tests.support.structures import (
    BATCH_LAYOUTS,
    STRUCTURES,
    Case,
    except_jax,
    for_random_cases,
    limit_jax_params,
)

NAN = np.nan


def evaluate_per_pattern(reference, x, observed, function):
    """Evaluate `function(reference, x, given)` with each sample's observed indices as `given`."""
    observed = np.broadcast_to(observed, np.broadcast_shapes(observed.shape, x.shape))
    result = function(reference, x, np.arange(x.shape[-1]))
    for pattern in np.unique(observed.reshape(-1, x.shape[-1]), axis=0):
        has_pattern = (observed == pattern).all(axis=-1)[..., None]
        result = np.where(has_pattern, function(reference, x, np.flatnonzero(pattern)), result)
    return result


def draw_with_missing(case, dim):
    """Return samples and a mask in NumPy, then on the backend with NaN at the missing values."""
    x = case.draw_points(dim)
    observed = case.rng.random(x.shape if case.seed % 3 else dim) < 0.7
    return (
        x,
        observed,
        case.to_backend(np.where(observed, x, NAN)),
        case.backend.array(observed, "bool"),
    )


def make_moment_function(state_dim):
    """Return a function for the conditional mean and flat covariance of `state_dim` coordinates."""

    def compute_moments(joint, y, given):
        conditional = joint.condition(state_dim + given, y[..., given], np.arange(state_dim))
        return np.concatenate(
            [conditional.mean, conditional.cov.reshape(*conditional.mean.shape[:-1], state_dim**2)],
            -1,
        )

    return compute_moments


def assert_moments_close(case, actual, expected):
    case.assert_close(actual.mean, expected[..., : actual.dim])
    cov = expected[..., actual.dim :].reshape(*expected.shape[:-1], actual.dim, actual.dim)
    case.assert_close(actual.cov(), cov)


@pytest.mark.parametrize("kind", limit_jax_params(STRUCTURES, "low_rank"))
def test_masked_squared_mahalanobis_matches_marginal(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, reference = case.build_distribution(kind)
        x, observed, *arguments = draw_with_missing(case, distribution.dim)

        def compute_distance(dense, x, indices):
            return dense.marginal(indices).squared_distance(x[..., indices])[..., None]

        expected = evaluate_per_pattern(reference, x, observed, compute_distance)
        case.assert_close(distribution.squared_mahalanobis(*arguments), expected[..., 0])


@pytest.mark.parametrize("kind", limit_jax_params(["cov*", "low_rank*"], "low_rank*"))
def test_masked_responsibilities_match_marginal(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        mixture, reference = case.build_distribution(kind)
        x, observed, *arguments = draw_with_missing(case, mixture.dim)
        expected = evaluate_per_pattern(
            reference,
            x,
            observed,
            lambda dense, x, indices: dense.marginal(indices).responsibilities(x[..., indices]),
        )
        case.assert_close(mixture.responsibilities(*arguments), expected)


@pytest.mark.parametrize("kind", limit_jax_params(["low_rank", "zero_diag"], "low_rank"))
def test_masked_latent_posterior_matches_reference(backend, kind):
    @for_random_cases(backend, kind, max_examples=16)
    def check_case(case):
        case.rank = rank = max(case.rank, 1)
        distribution, reference = case.build_distribution(kind)
        x, observed, *arguments = draw_with_missing(case, distribution.dim)
        factor, diag = (
            backend.numpy(array).astype(float) for array in (distribution.factor, distribution.diag)
        )
        noise = ReferenceGaussian(reference.mean, diag[..., None] * np.eye(distribution.dim))
        joint = ReferenceGaussian(np.zeros(rank), np.eye(rank)).joint(factor, noise)
        assert_moments_close(
            case,
            distribution.latent(*arguments),
            evaluate_per_pattern(joint, x, observed, make_moment_function(rank)),
        )


@pytest.mark.parametrize("prior_kind", limit_jax_params([*STRUCTURES, "low_rank*"], "cov"))
@pytest.mark.parametrize(
    ("noise_kind", "n_measurements"),
    [
        ("cov", 3),
        *(pytest.param(*pair, marks=except_jax) for pair in (("low_rank", 2), ("joint", 12))),
    ],
)
def test_posterior_with_missing_measurements_matches_reference(
    backend, prior_kind, noise_kind, n_measurements
):
    @for_random_cases(backend, prior_kind, max_examples=5)
    def check_case(case):
        prior, reference = case.build_distribution(prior_kind)
        noise, noise_reference = Case(
            backend, layout=BATCH_LAYOUTS[0], dtype=case.dtype
        ).build_distribution(noise_kind, n_measurements)
        A = case.draw_normal(n_measurements, prior.dim)
        y, observed, y_missing, _ = draw_with_missing(case, n_measurements)
        expected = evaluate_per_pattern(
            reference.joint(A, noise_reference), y, observed, make_moment_function(prior.dim)
        )
        assert_moments_close(
            case, lg.LinearGaussian(case.to_backend(A), noise).posterior(prior, y_missing), expected
        )


def test_posterior_skips_missing_measurements():
    model = lg.LinearGaussian([[1], [1]], lg.MvNormal([0, 0], np.eye(2)))
    posterior = model.posterior(lg.MvNormal([0], [[1]]), [[2, NAN], [NAN, NAN], [2, 4]])
    np.testing.assert_allclose(posterior.mean.ravel(), [1, 0, 2])
    np.testing.assert_allclose(posterior.variance.ravel(), [1 / 2, 1, 1 / 3])
    with pytest.raises(ValueError, match="y must not hold infinity"):
        model.posterior(lg.MvNormal([0], [[1]]), [np.inf, NAN])


@pytest.mark.only("torch")
@pytest.mark.parametrize("first_diag", [1.0, 0.0])
def test_missing_value_does_not_affect_gradients(backend, first_diag):
    torch = backend.xp

    def compute_loss(has_missing, factor, diag):
        keep = slice(None) if has_missing else slice(2)
        noise = lg.LRDMvNormal(torch.zeros(3, dtype=torch.float64), factor, diag).marginal(keep)
        y = backend.array([[1, 2, NAN]])[:, keep]
        prior = lg.MvNormal(backend.array([0]), backend.array([[1]]))
        posterior = lg.LinearGaussian(backend.array([[1], [2], [3]])[keep], noise).posterior(
            prior, y
        )
        latent = noise.latent(y, ~y.isnan())
        return (posterior.mean + posterior.variance + latent.mean + latent.variance).sum()

    parameters = [backend.array(a).requires_grad_() for a in ([[1], [2], [1]], [first_diag, 2, 3])]
    for actual, expected in zip(
        *(
            torch.autograd.grad(compute_loss(has_missing, *parameters), parameters)
            for has_missing in (True, False)
        ),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.only("jax")
def test_scanned_filter_skips_missing_measurements(backend):
    import jax

    to_backend = backend.array
    model = lg.LinearGaussian(
        to_backend([[1], [1]]), lg.MvNormal(to_backend([0, 0]), to_backend(np.eye(2)))
    )
    state, _ = jax.lax.scan(
        lambda state, y: (model.posterior(state, y), None),
        lg.MvNormal(to_backend([0]), to_backend([[1]])),
        to_backend([[2, NAN], [NAN, NAN], [NAN, 4]]),
    )
    np.testing.assert_allclose([state.mean, state.variance], [[2], [1 / 3]])


@pytest.mark.parametrize("kind", limit_jax_params([*STRUCTURES, "low_rank*", "cov*"], "low_rank*"))
def test_sample_missing_preserves_shape_and_observed_values(backend, kind):
    @for_random_cases(backend, kind)
    def check_case(case):
        distribution, _ = case.build_distribution(kind)
        if case.seed % 2 and "*" not in kind:
            distribution = lg.StudentT(distribution, 4)
        x, observed, x_missing, _ = draw_with_missing(case, distribution.dim)
        draws = backend.numpy(distribution.sample_missing(x_missing, (2, 1), rng=0))
        assert draws.shape == (
            2,
            1,
            *np.broadcast_shapes(x.shape, (*distribution.batch_shape, distribution.dim)),
        )
        assert draws.dtype == case.dtype
        assert np.isfinite(draws).all()
        assert ((draws == x) == observed).all()


@except_jax
@pytest.mark.parametrize("kind", [*STRUCTURES, "low_rank*"])
def test_sample_missing_has_conditional_moments(backend, kind):
    case = Case(backend, layout=BATCH_LAYOUTS[0])
    distribution, reference = case.build_distribution(kind)
    x = case.draw_normal(2, 12)
    patterns = np.array([np.arange(12) > 2, np.arange(12) < 10])
    draws = backend.numpy(
        distribution.sample_missing(case.to_backend(np.where(patterns, x, NAN)), 8000, rng=0)
    )
    for row, observed in enumerate(patterns):
        conditional = reference.condition(
            np.flatnonzero(observed), x[row, observed], np.flatnonzero(~observed)
        )
        missing_draws = draws[:, row, ~observed]
        np.testing.assert_allclose(
            missing_draws.mean(axis=0), conditional.mean, atol=0.05 * conditional.cov.max() ** 0.5
        )
        np.testing.assert_allclose(
            np.cov(missing_draws.T), conditional.cov, atol=0.07 * conditional.cov.max()
        )


def test_student_sample_missing_scale_grows_after_outlier():
    student = lg.StudentT(lg.MvNormal([0, 0], [[1, 0.5], [0.5, 1]]), 3)
    draws = student.sample_missing([6, NAN], 5000, rng=0)[:, 1]
    assert stats.kstest(draws, stats.t(4, 3, np.sqrt(0.75 * 39 / 4)).cdf).pvalue > 0.01
