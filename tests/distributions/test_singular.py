"""Gaussians under `allow_singular`, against SciPy and the pseudo-inverse."""

import pickle

import numpy as np
import pytest
from scipy import stats

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian
from tests.support.structures import BATCH_LAYOUTS, Case, except_jax, limit_jax_params

KINDS = ("dense", "factor", "noisy")
parametrize_kinds = pytest.mark.parametrize("kind", limit_jax_params(KINDS, "noisy"))
parametrize_dtypes = pytest.mark.parametrize(
    "dtype", limit_jax_params(["float64", "float32"], "float64")
)


def build_singular(case, kind, column_scale=1.0, batch=()):
    """Return a Gaussian of dim 6 and rank 3 or 5, its reference, and samples on its support."""
    mean = case.draw_normal(*batch, 6)
    factor = np.round(4 * case.draw_normal(*batch, 6, 3)) / 4
    factor[..., 1, :] = 2 * factor[..., 0, :]
    noise_std = np.array([0, 0, 0, 0, 0.5, 2]) * (kind == "noisy")
    x = (
        mean
        + np.matvec(factor, case.draw_normal(4, *batch, 3))
        + noise_std * case.draw_normal(4, *batch, 6)
    )
    mean = mean * column_scale
    factor = (factor.mT * column_scale).mT
    diag = (noise_std * column_scale) ** 2
    cov = factor @ factor.mT + np.diag(diag)
    parameters = (mean, cov) if kind == "dense" else (mean, factor, diag)
    gaussian_class = lg.MvNormal if kind == "dense" else lg.LRDMvNormal
    return (
        gaussian_class(*map(case.to_backend, parameters), allow_singular=True),
        ReferenceGaussian(mean, cov),
        x * column_scale,
    )


def to_scipy(reference):
    return stats.multivariate_normal(reference.mean, reference.cov, allow_singular=True)


def condition_with_pinv(reference, given, values, keep):
    cross_cov = reference.cov[np.ix_(keep, given)]
    gain = cross_cov @ np.linalg.pinv(reference.cov[np.ix_(given, given)], 1e-10, hermitian=True)
    mean = reference.mean[keep] + (values - reference.mean[given]) @ gain.T
    return ReferenceGaussian(mean, reference.cov[np.ix_(keep, keep)] - gain @ cross_cov.T)


def assert_same_moments(case, actual, reference):
    case.assert_close(actual.mean, reference.mean)
    case.assert_close(actual.cov(), reference.cov)


@parametrize_kinds
@parametrize_dtypes
def test_density_and_moments_agree_with_scipy(backend, kind, dtype):
    case = Case(backend, dtype=dtype)
    gaussian, reference, x = build_singular(case, kind)
    assert_same_moments(case, gaussian, reference)
    case.assert_close(gaussian.logpdf(case.to_backend(x)), to_scipy(reference).logpdf(x))
    case.assert_close(gaussian.logpdf(case.to_backend(x[0])), to_scipy(reference).logpdf(x[0]))
    case.assert_close(gaussian.entropy(), to_scipy(reference).entropy())
    case.assert_close(gaussian.logpdf(case.to_backend(x + np.eye(6)[0] / 100)), np.full(4, -np.inf))
    case.assert_close(gaussian.cholesky() @ gaussian.cholesky().mT, reference.cov)
    case.assert_close(gaussian.principal_axes(2)[0], np.linalg.eigvalsh(reference.cov)[:-3:-1])
    for keep in ([1, 0], [0, 2], [5, 1, 0, 3]):
        expected = to_scipy(reference.marginal(keep)).logpdf(x[:, keep])
        case.assert_close(gaussian.marginal(keep).logpdf(case.to_backend(x[:, keep])), expected)
        observed = backend.array(np.isin(np.arange(6), keep), "bool")
        case.assert_close(gaussian.logpdf(case.to_backend(x), observed), expected)


@parametrize_kinds
@parametrize_dtypes
@pytest.mark.parametrize("given", limit_jax_params([(0, 1), (4, 1, 0), (0, 2, 3, 5)], (4, 1, 0)))
def test_condition_and_impute_match_pseudoinverse(backend, kind, dtype, given):
    case = Case(backend, dtype=dtype)
    gaussian, reference, x = build_singular(case, kind)
    given, keep = list(given), [i for i in range(6) if i not in given]
    actual = gaussian.condition(given, case.to_backend(x[:, given]))
    expected = condition_with_pinv(reference, given, x[:, given], keep)
    assert_same_moments(case, actual, expected)
    assert np.isfinite(backend.numpy(actual.logpdf(case.to_backend(x[:, keep])))).all()
    x_missing = np.where(np.isin(np.arange(6), given), x, np.nan)
    imputed, variance = (
        backend.numpy(array)[:, keep] for array in gaussian.impute(case.to_backend(x_missing))
    )
    case.assert_close(case.to_backend(imputed), expected.mean)
    case.assert_close(case.to_backend(variance), np.linalg.diagonal(expected.cov))
    draws = gaussian.sample_missing(case.to_backend(x_missing), 3, rng=0)
    assert np.isfinite(backend.numpy(gaussian.logpdf(draws))).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.only("numpy")
def test_rank_and_distance_are_invariant_to_column_scale(backend, kind, dtype, seed):
    column_scale = 10 ** np.random.default_rng(seed).uniform(-8, 8, 6)
    unscaled, reference, x = build_singular(Case(backend, seed=seed), kind)
    case = Case(backend, dtype=dtype, seed=seed)
    gaussian, _, x_scaled = build_singular(case, kind, column_scale)
    distances = np.vecdot(
        (x - reference.mean) @ np.linalg.pinv(reference.cov, 1e-10), x - reference.mean
    )
    case.assert_close(gaussian.squared_mahalanobis(case.to_backend(x_scaled)), distances)
    assert np.isfinite(gaussian.logpdf(gaussian.sample(500, rng=0))).all()
    assert (
        gaussian.logpdf(case.to_backend(x_scaled + column_scale * np.eye(6)[1] / 10)) == -np.inf
    ).all()
    actual = gaussian.condition([0, 1, 2], case.to_backend(x_scaled[:, :3]))
    case.assert_close(
        case.to_backend(actual.mean / column_scale[3:]),
        unscaled.condition([0, 1, 2], x[:, :3]).mean,
    )


@except_jax
@pytest.mark.parametrize("kind", KINDS)
def test_batch_matches_its_members(backend, kind):
    case = Case(backend)
    gaussian, reference, x = build_singular(case, kind, batch=(2,))
    members = [ReferenceGaussian(reference.mean[k], reference.cov[k]) for k in range(2)]
    expected = np.stack([to_scipy(member).logpdf(x[:, k]) for k, member in enumerate(members)], -1)
    case.assert_close(gaussian.logpdf(case.to_backend(x)), expected)
    case.assert_close(
        gaussian.logpdf(case.to_backend(x), backend.array([True] * 6, "bool")), expected
    )
    means = [
        condition_with_pinv(member, [0, 1], x[:, k, :2], [5]).mean
        for k, member in enumerate(members)
    ]
    case.assert_close(
        gaussian.condition([0, 1], case.to_backend(x[..., :2]), [5]).mean, np.stack(means, 1)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_draws_have_expected_covariance_and_lie_on_support(backend, kind):
    gaussian, reference, _ = build_singular(Case(backend), kind)
    draws = backend.numpy(gaussian.sample(40_000, rng=0)) - reference.mean
    np.testing.assert_allclose(np.cov(draws.T), reference.cov, atol=0.03 * reference.cov.max())
    np.testing.assert_allclose(draws[:, 1], 2 * draws[:, 0], atol=1e-12)


def test_predict_with_singular_process_noise(backend):
    case = Case(backend)
    zero = case.to_backend([0, 0])
    noise_factor = np.array([0.5, 1])
    noise = lg.MvNormal(
        zero, case.to_backend(np.outer(noise_factor, noise_factor)), allow_singular=True
    )
    transition = lg.LinearGaussian(case.to_backend([[1, 1], [0, 1]]), noise)
    actual = transition.predict(lg.MvNormal(zero, case.to_backend(np.eye(2))))
    reference = ReferenceGaussian(np.zeros(2), np.array([[2.25, 1.5], [1.5, 2]]))
    case.assert_same_distribution(actual, reference)
    case.assert_close(actual.precision(), np.linalg.inv(reference.cov))
    case.assert_close(
        lg.kl_divergence(actual, lg.MvNormal(zero, case.to_backend(reference.cov))), 0.0
    )


@except_jax
@pytest.mark.parametrize("prior_kind", [*KINDS, "cov", "low_rank"])
@pytest.mark.parametrize("noise_kind", ["dense", "noisy", "cov", "low_rank"])
def test_linear_gaussian_with_singular_prior_or_noise(backend, prior_kind, noise_kind):
    case = Case(backend, layout=BATCH_LAYOUTS[0])
    (prior, reference), (noise, noise_reference) = (
        build_singular(case, kind)[:2] if kind in KINDS else case.build_distribution(kind, 6)
        for kind in (prior_kind, noise_kind)
    )
    A = case.draw_normal(6, 6)
    model = lg.LinearGaussian(case.to_backend(A), noise)
    joint = reference.joint(A, noise_reference)
    state_indices = list(range(6))
    measured_indices = list(range(6, 12))
    assert_same_moments(case, model.joint(prior), joint)
    assert_same_moments(case, model.predict(prior), joint.marginal(measured_indices))
    y = backend.numpy(model.predict(prior).sample(3, rng=0))
    assert_same_moments(
        case,
        model.posterior(prior, case.to_backend(y)),
        condition_with_pinv(joint, measured_indices, y, state_indices),
    )
    y_missing = np.where(np.arange(6) < 4, y, np.nan)
    expected = condition_with_pinv(joint, measured_indices[:4], y[:, :4], state_indices)
    assert_same_moments(case, model.posterior(prior, case.to_backend(y_missing)), expected)


def test_filter_from_point_mass_matches_reference_kalman_filter():
    A = np.array([[1.0, 1], [0, 1]])
    noise_factor = np.array([0.5, 1])
    H = np.array([[1.0, 0]])
    transition = lg.LinearGaussian(
        A, lg.MvNormal([0, 0], np.outer(noise_factor, noise_factor), allow_singular=True)
    )
    sensor = lg.LinearGaussian(H, lg.MvNormal([0], [[4]]))
    state = lg.MvNormal([1, 2], np.zeros((2, 2)), allow_singular=True)
    mean = np.array([1.0, 2])
    cov = np.zeros((2, 2))
    for y in np.random.default_rng(0).normal(size=(60, 1)):
        state = sensor.posterior(transition.predict(state), y)
        mean = A @ mean
        cov = A @ cov @ A.T + np.outer(noise_factor, noise_factor)
        gain = cov[:, 0] / (cov[0, 0] + 4)
        mean = mean + gain * (y - mean[0])
        cov = cov - np.outer(gain, cov[0])
    np.testing.assert_allclose([state.mean, *state.cov()], [mean, *cov], rtol=1e-10)


@pytest.mark.parametrize("df", [None, 5])
def test_affine_to_higher_dimension_is_singular(df, tmp_path):
    rng = np.random.default_rng(0)
    stocks = lg.LRDMvNormal(np.ones(20), rng.normal(size=(20, 3)), 1)
    W = rng.normal(size=(50, 20))
    stocks = stocks if df is None else lg.StudentT(stocks, df)
    for model in (stocks, lg.Mixture([1], [stocks])):
        with pytest.raises(ValueError, match="allow_singular=True"):
            model.affine(W)
        lg.save(model.affine(W, allow_singular=True), tmp_path / "joint")
        joint = pickle.loads(pickle.dumps(lg.load(tmp_path / "joint")))
        np.testing.assert_allclose(joint.cov(), W @ stocks.cov() @ W.T, atol=1e-10)
        x = stocks.sample(3, rng=0)
        log_jacobian = np.linalg.slogdet(W.T @ W)[1] / 2
        np.testing.assert_allclose(joint.logpdf(x @ W.T), stocks.logpdf(x) - log_jacobian)
        conditional = joint.condition(range(25), x @ W[:25].T)
        np.testing.assert_allclose(conditional.quantile(0.01), x @ W[25:].T, atol=1e-9)
        assert conditional.variance.max() < 1e-20


def test_null_space_projection_is_point_mass():
    gaussian = lg.MvNormal([1, 3], [[0.1, 0.3], [0.3, 0.9]], allow_singular=True)
    projection = gaussian.affine([3, -1], 5)
    assert (projection.variance, projection.entropy(), *projection.pdf([[5], [5.1]])) == (
        0,
        0,
        1,
        0,
    )
    assert projection.marginal_cdf([[4.9], [5], [5.1]]).ravel().tolist() == [0, 1, 1]
    degenerate = lg.LRDMvNormal([1, 3], np.zeros((2, 0)), [0, 1], allow_singular=True)
    assert degenerate.condition([1], [7]).sample(rng=0) == 1
    assert degenerate.logpdf([1, 3]) == pytest.approx(stats.norm.logpdf(0))


def test_latent_posterior_of_singular_gaussian():
    gaussian = lg.LRDMvNormal([0, 0, 0], [[1, 0], [2, 0], [0, 1]], [0, 0, 1], allow_singular=True)
    latent = gaussian.latent([[1, 2, 3], [1, np.nan, 3]], [[True] * 3, [True, False, True]])
    np.testing.assert_allclose(latent.mean, [[1, 1.5]] * 2)
    np.testing.assert_allclose(latent.variance, [[0, 0.5]] * 2)


SINGULAR = lg.MvNormal([0, 0, 0], [[1, 1, 0], [1, 1, 0], [0, 0, 1]], allow_singular=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.MvNormal([0, 0], np.ones((2, 2))), "singular"),
        (lambda: lg.LRDMvNormal([0, 0], [[1], [1]], 0), "singular"),
        (
            lambda: lg.MvNormal([0, 0], [[1, 1.001], [1.001, 1]], allow_singular=True),
            "semidefinite",
        ),
        (lambda: lg.MvNormal([0, 0], [[0, 1e-9], [1e-9, 1]], allow_singular=True), "semidefinite"),
        (lambda: lg.MvNormal([0], [[-1e-30]], allow_singular=True), "semidefinite"),
        (lambda: lg.LRDMvNormal([0], [[1]], -1, allow_singular=True), "negative"),
        (lambda: SINGULAR.condition([0, 1], [1, 2]), "support"),
        (lambda: SINGULAR.impute([1, 2, np.nan]), "support"),
        (SINGULAR.precision, "invertible"),
        (lambda: SINGULAR.solve([1, 1, 1]), "invertible"),
        (lambda: SINGULAR.ellipse(0.5), "invertible"),
        (lambda: lg.kl_divergence(SINGULAR, lg.MvNormal([0, 0, 0], np.eye(3))), "invertible"),
        (lambda: lg.Mixture([1, 1], [SINGULAR, SINGULAR]), "invertible"),
    ],
)
def test_undefined_operations_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.only("torch")
def test_gradient_exists_for_mean_and_raises_for_covariance(backend):
    mean, cov = (backend.array(a).requires_grad_() for a in ([0, 0], np.ones((2, 2))))
    lg.MvNormal(mean, cov.detach(), allow_singular=True).logpdf([2, 2]).backward()
    np.testing.assert_allclose(mean.grad, [1, 1])
    with pytest.raises(ValueError, match="no derivative"):
        lg.MvNormal(mean, cov, allow_singular=True).logpdf([2, 2]).backward()


@pytest.mark.only("jax")
def test_singular_logpdf_under_jit(backend):
    import jax

    def compute_logpdf(cov, x):
        return lg.MvNormal(0 * x, cov, allow_singular=True).logpdf(x)

    arguments = backend.array(np.ones((2, 2))), backend.array([1, 1])
    assert jax.jit(compute_logpdf)(*arguments) == pytest.approx(
        stats.norm.logpdf(2**0.5, scale=2**0.5)
    )
    assert np.isnan(jax.grad(compute_logpdf)(*arguments)).all()
