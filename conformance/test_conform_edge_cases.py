"""Data-dependent code paths: accuracy fallbacks, batches and degenerate fits."""

import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import lrdgauss as lg
from lrdgauss._backend import tuning

from . import cases, em
from .accuracy import compute_matrix_scale, get_std
from .claim_decorator import covers
from .code_paths import UNBLOCKED_PATHS
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats
from .test_conform_fitting import (
    HADAMARD,
    check_factor_step,
    make_initial_state,
    run_unrelaxed_step,
)
from .test_conform_sampling import N_DRAWS, patch_random_draws


def make_low_rank_batch(context, noise_scales, separation=1.0, dim=4):
    """Return a batch of two rank-1 Gaussians, with D scaled by `noise_scales`, and their cases."""
    column_scale = context.draw_column_scale(dim)
    F = (1 + context.draw_near_one(dim, 1)) * column_scale[:, None]
    mu = context.draw_normal(2, dim) * column_scale * separation
    component_cases = [
        cases.make_low_rank(
            context,
            mean,
            F,
            noise_scale * context.draw_near_one(dim) * column_scale**2,
            column_scale,
        )
        for mean, noise_scale in zip(mu, noise_scales, strict=True)
    ]
    stacked = (
        [case.exact.mu for case in component_cases],
        *([case.parameters[name] for case in component_cases] for name in "FD"),
    )
    return lg.LRDMvNormal(*map(context.to_backend, stacked)), component_cases


@covers(
    "Gaussian.squared_mahalanobis Distribution.logpdf",
    "shared-origin",
    kinds=["near", "offset", "one tiny"],
)
def test_woodbury_cancellation_fallback(context):
    """For a row far along the factor, the two terms of the Woodbury form cancel."""
    noise_scale = {"float64": 1e-4, "float32": 0.3}[context.dtype]
    noise_scales = [
        noise_scale,
        1e-12 if context.kind == "one tiny" and context.code_path != "surrogate" else noise_scale,
    ]
    batch, component_cases = make_low_rank_batch(
        context, noise_scales, 0.0 if context.kind == "near" else 1.0
    )
    first_case = component_cases[0]
    x = cases.draw_points(context, component_cases[1].exact, 3)
    x[2] = context.round_to_dtype(first_case.exact.mu + 1e3 * first_case.parameters["F"][:, 0])
    expected = [
        [
            evaluate_exact("shared-origin", **case.parameters, mu=case.exact.mu, x=row, c=x[0])[
                "squared_mahalanobis"
            ]
            for case in component_cases
        ]
        for row in x
    ]
    context.assert_log_close(batch.squared_mahalanobis(context.to_backend(x[:, None])), expected, 4)
    single_gaussian = first_case.runtime
    expected = [row[0] for row in expected]
    for row_index in (slice(None), slice(2, 3), 2):
        context.assert_log_close(
            single_gaussian.squared_mahalanobis(context.to_backend(x[row_index])),
            expected[row_index],
            4,
        )
    logpdf = first_case.exact.evaluate("normalising-constant", x=x[2])["logpdf"]
    context.assert_log_close(single_gaussian.logpdf(context.to_backend(x[2:])), [logpdf], 4)


@covers("Distribution.logpdf", "downdate", kinds=["dense", "zero"])
def test_downdated_covariance(context):
    """Conditioning subtracts a low-rank term, and the derivatives use that explicit downdate."""
    case = cases.make_gaussian(context.make_well_conditioned())
    Sigma = case.exact.Sigma
    x = cases.draw_points(context, case.exact, 1)[0]
    G = to_floats(Sigma[:1, 1:]) / get_std(Sigma)[0]
    conditional = case.runtime.condition([0], context.to_backend(case.exact.mu[:1]))
    values = evaluate_exact("downdate", B=Sigma[1:, 1:], U=G, mu=case.exact.mu[1:], x=x[1:])
    context.assert_log_close(
        conditional.logpdf(context.to_backend(x[1:])), values["logpdf"], case.dim
    )


@covers(
    "Mixture.responsibilities Distribution.logpdf", "mixture-density", kinds=["dense", "low-rank"]
)
def test_distances_that_overflow(context):
    context.scale_decades = 0
    mixture, exact_mixture, _ = cases.make_mixture(context.make_well_conditioned())
    direction = context.round_to_dtype(context.draw_normal(mixture.dim))
    overflowing_row = direction * 2.0 ** {"float64": 1000, "float32": 120}[context.dtype]
    squared_distances = [
        evaluate_exact(
            "normalising-constant",
            mu=np.zeros_like(overflowing_row),
            Sigma=component.Sigma,
            x=overflowing_row,
        )["squared_mahalanobis"]
        for component in exact_mixture.components
    ]
    typical_row = cases.draw_points(context, exact_mixture.components[0], 1)[0]
    expected = [
        np.equal(squared_distances, min(squared_distances)),
        exact_mixture.evaluate("mixture-density", x=typical_row)["responsibilities"],
    ]
    context.assert_close(
        mixture.responsibilities(context.to_backend([overflowing_row, typical_row])),
        expected,
        scale=1,
    )
    if context.code_path != "surrogate":
        assert (
            context.to_numpy(
                mixture.logpdf(context.to_backend([overflowing_row, np.inf * overflowing_row]))
            )
            == -np.inf
        ).all()


@pytest.mark.slow_on_jax
@covers("Distribution.logpdf Distribution.impute", "marginal conditional", kinds=["dense"])
def test_missing_values_with_batch_of_nearly_singular_factors(context):
    context.scale_decades = 0
    mu = np.zeros(3)
    cholesky = context.round_to_dtype(
        np.tril(context.draw_near_one(3, 3)) * [1, context.get_min_variance("root") ** 0.5, 1]
    )
    gaussian = lg.MvNormal.from_cholesky(
        context.to_backend(mu), context.to_backend([cholesky, cholesky])
    )
    moments = ExactGaussian(mu, evaluate_exact("affine", A=cholesky, Sigma=np.eye(3))["cov"])
    observed = np.array([[True, False, True], [False, False, True]])
    x = np.where(observed, cases.draw_points(context, moments), np.nan)
    logpdf = context.to_numpy(
        gaussian.logpdf(context.to_backend(x), context.backend.array(observed, "bool"))
    )
    for row, mask, actual, *imputed_row in zip(
        x,
        observed,
        logpdf,
        *map(context.to_numpy, gaussian.impute(context.to_backend(x))),
        strict=True,
    ):
        inputs = {**moments.get_blocks(mask, ~mask), "x1": row[mask]}
        context.assert_imputed_close(
            imputed_row, row, ExactGaussian.from_values(evaluate_exact("conditional", **inputs))
        )
        expected = evaluate_exact("marginal", **inputs)["logpdf"]
        context.assert_close_on_host(actual, expected, abs(expected) + 3)
    assert gaussian.impute(context.to_backend(np.zeros((0, 2, 3))))[0].shape == (0, 2, 3)


@covers("Distribution.condition", "mixture-conditional", kinds=cases.STRUCTURES)
def test_condition_on_batch_of_mixtures(context):
    """Conditioning on no coordinates gives a batch of copies, which can be conditioned again."""
    mixture, exact_mixture, component_cases = cases.make_mixture(context.make_well_conditioned())
    given, keep = cases.draw_index_split(context, component_cases[0].dim)
    x = cases.draw_points(context, exact_mixture.components[0])
    batch = mixture.condition([], context.to_backend(np.zeros((2, 0))))
    expected_rows = [
        exact_mixture.evaluate_conditional(given, keep, x1=row[given], x2=row[keep]) for row in x
    ]
    conditional = batch.condition(given, context.to_backend(x[:, given]), keep)
    context.assert_log_close(
        conditional.logpdf(context.to_backend(x[:, keep])),
        [row["logpdf"] for row in expected_rows],
        len(x[0]),
    )


@covers(
    "Distribution.sample",
    "moments",
    kinds=["dense", "zero", "spiked", "conditional"],
    code_paths=(*UNBLOCKED_PATHS, "surrogate"),
)
def test_draws_of_a_batch_and_into_an_array(context):
    case = cases.make_gaussian(context, context.kind.replace("conditional", "zero"))
    gaussian = case.runtime
    mu, Sigma = ExactGaussian.from_values(case.exact.evaluate("moments"))
    if context.kind == "conditional":
        gaussian = gaussian.condition([0], context.to_backend(mu[:1]))
        mu = mu[1:]
        blocks = case.exact.get_blocks([0], range(1, case.dim))
        Sigma = evaluate_exact("conditional", **blocks)["cov"]
    batch = gaussian.condition([], context.to_backend(np.zeros((1, 0))))
    mixture = lg.Mixture(context.to_backend([[1]]), [gaussian])
    for distribution, batch_shape in ((gaussian, ()), (batch, (1,)), (mixture, (1,))):
        uses_out = context.backend.name != "jax" and not batch_shape
        out = (
            context.backend.array(np.zeros((N_DRAWS, len(mu))), context.dtype) if uses_out else None
        )
        with patch_random_draws(context, np.full(N_DRAWS, 0.5)):
            draws = context.to_numpy(distribution.sample(N_DRAWS, rng=0, out=out)).reshape(
                N_DRAWS, -1
            )
        context.assert_close_on_host(
            np.cov(draws.T, bias=True).reshape(np.shape(Sigma)), Sigma, compute_matrix_scale(Sigma)
        )
        assert distribution.sample(0, rng=0).shape == (0, *batch_shape, len(mu))


@covers("Gaussian.principal_axes", "eigen", kinds=["low-rank", "spiked"])
def test_leading_principal_axis_in_high_dimension(context):
    context.rank, context.severity, context.scale_decades = 1, 0.0, 0
    case = cases.make_gaussian(context, column_scale=np.ones(14))
    variances, axes = map(context.to_numpy, case.runtime.principal_axes(1))
    Sigma = to_floats(case.exact.Sigma)
    context.assert_close_on_host(Sigma @ axes, axes * variances, variances)
    basis = np.linalg.qr(axes, "complete")[0]
    # The axis is the leading one if the residual covariance has no larger eigenvalue.
    residual_cov = Sigma - to_floats(
        evaluate_exact("eigen", U=basis, Lambda=[*variances, *[0] * 13])["cov"]
    )
    assert np.linalg.eigvalsh(residual_cov)[-1] < variances[0]


@covers(
    "LRDMvNormal.from_factor_model LRDMvNormal.latent",
    "factor-model latent-posterior",
    kinds=["singular"],
)
def test_redundant_factors(context):
    L = context.round_to_dtype(context.draw_normal(4, 2))
    D = context.round_to_dtype(context.draw_near_one(4))
    mu = np.zeros(4)
    C = np.array([[1, 2], [2, 4]])
    gaussian = lg.LRDMvNormal.from_factor_model(*map(context.to_backend, (mu, L, C, D)))
    context.assert_gaussian_close(
        gaussian, mu, evaluate_exact("factor-model", L=L, C=C, D=D)["cov"]
    )
    x = context.round_to_dtype(context.draw_normal(4))
    values = evaluate_exact(
        "latent-posterior", F=context.to_numpy(gaussian.factor), D=D, mu=mu, x=x
    )
    context.assert_moments_close(
        gaussian.latent(context.to_backend(x)), *ExactGaussian.from_values(values)
    )


@pytest.mark.slow_on_jax
@covers(
    "kl_divergence Mixture.cov",
    "kl-divergence mixture-moments",
    kinds=["low-rank", "tiny", "spiked"],
)
def test_equivalent_representations_of_one_gaussian(context):
    case = cases.make_gaussian(context.make_well_conditioned())
    gaussian, (mu, Sigma) = case.runtime, case.exact
    zero_divergence = evaluate_exact(
        "kl-divergence", mu_p=mu, Sigma_p=Sigma, mu_q=mu, Sigma_q=Sigma
    )["kl"]
    for order in np.array([context.rng.permutation(case.dim) for _ in range(4)]).tolist():
        actual = lg.kl_divergence(gaussian.marginal(order), gaussian.marginal(order))
        context.assert_log_close(actual, zero_divergence, case.dim)
        assert context.to_numpy(actual) >= 0 or context.code_path == "surrogate"
    dense = lg.MvNormal.from_cholesky(gaussian.mean, gaussian.cholesky())
    values = ExactMixture([1], [case.exact]).evaluate("mixture-moments")
    context.assert_moments_close(
        lg.Mixture(context.to_backend([1, 2]), [gaussian, dense]),
        *ExactGaussian.from_values(values),
    )


def run_two_component_step(context, separation, n_sampled_components):
    """Step from two components, on data from the first `n_sampled_components` of them.

    Returns the fitted mixture, the exact statistics and the initial parameters.
    """
    context.scale_decades = 0
    batch, component_cases = make_low_rank_batch(context, [1, 1], separation)
    exact_mixture = ExactMixture([1, 1], [case.exact for case in component_cases])
    data = em.draw_data(
        context,
        ExactMixture([1] * n_sampled_components, exact_mixture.components[:n_sampled_components]),
    )
    fitted = run_unrelaxed_step(
        context, lg.FactorEM(2, 1, init=lg.Mixture([1, 1], batch), shrinkage=0), data
    )
    return (
        fitted,
        em.compute_e_step(exact_mixture, data),
        [case.parameters for case in component_cases],
    )


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit FactorEM", "nystrom-minorant", kinds=["complete"])
def test_factor_step_with_distant_components(context):
    """No shared origin is accurate, and most pairs of a row and a component are negligible."""
    check_factor_step(
        context,
        *run_two_component_step(context, {"float64": 1e7, "float32": 1e2}[context.dtype], 2),
    )


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit", "em-weights", kinds=["complete"])
def test_weight_of_component_with_negligible_responsibilities(context):
    fitted, statistics, _ = run_two_component_step(context, 5, 1)
    context.assert_close(fitted.weights, em.compute_mixing_weights(statistics.w))


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit EM PCAEM", "maximum-likelihood pca-mixture", kinds=["complete"])
def test_one_component_from_many_rows(context):
    """Many rows are reduced to summary statistics; high-dimensional PCA is iterative."""
    scores = context.round_to_dtype(context.draw_normal(6, 2) * [8, 1 / 8])
    X = context.round_to_dtype(
        np.tile(np.concatenate([scores, scores * [1, -1]]) @ HADAMARD[:2], (3, 1))
    )
    mu, S = ExactGaussian.from_values(evaluate_exact("maximum-likelihood", X=X, W=np.ones(len(X))))
    with_empty_row = context.to_backend([*X, [np.nan] * 4])
    X = context.to_backend(X)
    options = {"shrinkage": 0, "random_state": 0, "progress": False}
    context.assert_close(lg.FactorEM(1, 0, **options).fit(X).mixture_.variance, np.diagonal(S))
    # The rows span a plane, so the floor sets the other two variances.
    context.assert_moments_close(lg.EM(1, **options).fit(X).mixture_, mu, S)
    D = evaluate_exact("pca-mixture", P=HADAMARD[:1].T, S=S)["residual_variance"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "N_OVERSAMPLES", 0)
        estimator = lg.PCAEM(1, 1, warm_start=True, **options)
        for data in (X, with_empty_row):
            context.assert_close(estimator.fit(data).mixture_.components[0].diag, D, np.diagonal(S))


@covers("Distribution.logpdf", "marginal", kinds=["low-rank", "spiked"])
def test_mixture_of_untracked_gaussians_with_shared_covariance(context):
    case = cases.make_gaussian(context.make_well_conditioned())
    untracked = case.runtime.to("numpy").to(context.backend.xp, device=context.backend.device)
    gaussian = lg.Mixture([1, 1], untracked.condition([], [[], []])).components[1]
    x = cases.draw_points(context, case.exact, 1)[0]
    observed = cases.draw_observed_mask(context, case.dim)[0]
    expected = evaluate_exact(
        "marginal", **case.exact.get_blocks(observed, ~observed), x1=x[observed]
    )["logpdf"]
    context.assert_log_close(
        gaussian.logpdf(context.to_backend(x), observed.tolist()), expected, case.dim
    )
    context.assert_log_close(
        gaussian.logpdf(context.to_backend(x)),
        case.exact.evaluate("normalising-constant", x=x)["logpdf"],
        case.dim,
    )


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit", "em-lower-bound", kinds=["complete"])
def test_objective_after_squarem_extrapolation(context):
    mixture, exact_mixture, _, _ = make_initial_state(context, "dense")
    X = cases.draw_points(context, exact_mixture.components[0], 30)
    estimator = lg.EM(2, init=mixture, shrinkage=0, tol=0, max_iter=9, progress=False)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted_mixture = em.to_exact_mixture(context, estimator.fit(context.to_backend(X)).mixture_)
    densities = [[float(fitted_mixture.evaluate("mixture-density", x=x)["pdf"])] for x in X]
    objective = np.mean(
        [evaluate_exact("em-lower-bound", a=density, u=density)["bound"] for density in densities]
    )
    context.assert_close_on_host(estimator.history_[-1], objective, abs(objective) + 4)


@covers("LinearGaussian.predict", "linear-gaussian-posterior", kinds=["dense"])
def test_nearly_singular_prediction(context):
    A = context.round_to_dtype(context.draw_near_one(3, 1))
    zero = np.zeros(3)
    prior = lg.MvNormal(context.to_backend([0]), context.to_backend([[1]]))
    for noise in (np.eye(3) / 2**20, np.eye(3) / 2**34):
        model = lg.LinearGaussian(
            context.to_backend(A), lg.MvNormal(context.to_backend(zero), context.to_backend(noise))
        )
        values = evaluate_exact(
            "linear-gaussian-posterior", mu=[0], Sigma=[[1]], A=A, b=zero, Psi=noise
        )
        context.assert_gaussian_close(
            model.predict(prior), *ExactGaussian.from_values(values, "predicted_")
        )
