"""The M-steps from given initial parameters, and the scores of a fitted model.

The initial parameters are well conditioned up to column scales, because a fit floors small
variances.
"""

import functools

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._fitting.em.factor_analysis import FactorAnalysisFamily

from . import cases, em
from .accuracy import compute_log_scale, compute_matrix_scale, compute_mean_scale, get_std
from .claim_decorator import covers
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats

DIM = 4
HADAMARD = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


def make_initial_state(context, kind):
    """Return a two-component mixture, its exact form, its component cases and data from it."""
    context.rank, context.severity = 1, 0.0
    mixture, exact_mixture, component_cases = cases.make_mixture(
        context, kind, context.draw_column_scale(DIM)
    )
    return (
        mixture,
        exact_mixture,
        component_cases,
        em.draw_data(context, exact_mixture, has_missing="missing" in context.kind),
    )


def run_unrelaxed_step(context, estimator, data, method="fit"):
    """Run one iteration without the over-relaxed diagonal step that `FactorEM` tries first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FactorAnalysisFamily, "supports_over_relaxation", False)
        return em.run_one_iteration(context, estimator, data, method).mixture_


def check_dense_step(context, mixture, statistics):
    context.assert_mixture_close(
        mixture, ExactMixture(em.compute_mixing_weights(statistics.w), statistics.components)
    )


def check_factor_step(context, mixture, statistics, initial_parameters, constrain=list):
    """Check that F is stationary for the Nyström bound, and that D is the residual variance."""
    context.assert_close(mixture.weights, em.compute_mixing_weights(statistics.w), scale=1)
    residual_variances = [
        evaluate_exact("factor-diagonal-update", S=S, F=context.to_numpy(gaussian.factor))[
            "stationary_diag"
        ]
        for gaussian, (_, S) in zip(mixture.components, statistics.components, strict=True)
    ]
    for gaussian, (mean, S), initial, diag in zip(
        mixture.components,
        statistics.components,
        initial_parameters,
        constrain(residual_variances),
        strict=True,
    ):
        context.assert_close(gaussian.mean, mean, compute_mean_scale(mean, S))
        F = context.to_numpy(gaussian.factor)
        context.assert_close(gaussian.diag, diag, np.maximum(np.diagonal(S), diag))
        probe = evaluate_exact("woodbury", **initial, v=initial["F"][:, 0])["solve"][:, None]
        bound = evaluate_exact("nystrom-minorant", S=S, W=probe)["nystrom"]
        gradients = evaluate_exact("factor-gradients", S=bound, F=F, D=initial["D"])
        gradient = gradients["factor_gradient"]
        # The gradient vanishes at F = 0 too, which is optimal only if no signal exceeds the noise.
        total_snr = np.sum(np.diagonal(to_floats(bound)) / initial["D"])
        assert (np.sum(F[:, 0] ** 2 / initial["D"]) > 0.005) == (total_snr > 1.005)
        if total_snr > 1.005:
            context.assert_close_on_host(
                gradient, np.zeros_like(F), np.sqrt(total_snr / initial["D"])[:, None]
            )


@covers(
    "MixtureEstimator.fit EM", "maximum-likelihood em-weights em-lower-bound", kinds=["complete"]
)
def test_dense_step(context):
    mixture, exact_mixture, _, data = make_initial_state(context, "dense")
    fitted = em.run_one_iteration(context, lg.EM(2, init=mixture, shrinkage=0), data)
    check_dense_step(context, fitted.mixture_, em.compute_e_step(exact_mixture, data))

    fitted_mixture = em.to_exact_mixture(context, fitted.mixture_)
    row_bounds = []
    weights = fitted_mixture.evaluate("mixture-density")["weights"]
    for x in data.X:
        densities = [
            component.evaluate("normalising-constant", x=x)["pdf"]
            for component in fitted_mixture.components
        ]
        terms = list(np.multiply(weights, densities))
        row_bounds.append(evaluate_exact("em-lower-bound", a=terms, u=terms)["bound"])
    objective = evaluate_exact("information-criteria", w=data.weights, l=row_bounds)["score"]
    context.assert_close_on_host(fitted.history_, [objective], compute_log_scale(objective, DIM))


@covers("MixtureEstimator.fit EM", "missing-expected-scatter", kinds=["missing"])
def test_dense_step_with_missing_values(context):
    mixture, exact_mixture, _, data = make_initial_state(context, "dense")
    fitted = em.run_one_iteration(context, lg.EM(2, init=mixture, shrinkage=0), data)
    check_dense_step(context, fitted.mixture_, em.compute_e_step(exact_mixture, data))


@covers(
    "MixtureEstimator.fit EM FactorEM",
    "em-shrinkage shrinkage-target rounded-rows",
    kinds=["diagonal", "isotropic"],
)
def test_shrunk_steps(context):
    context.scale_decades *= context.kind == "diagonal"
    mixture, exact_mixture, component_cases, data = make_initial_state(context, "low-rank")
    grid_spacing = 2 ** np.floor(
        np.log2(np.sqrt(min(case.parameters["D"][0] for case in component_cases)))
    )
    data.X[:, 0] = grid_spacing * np.round(data.X[:, 0] / grid_spacing)
    data = data._replace(weights=data.weights + 2)
    options = {"shrinkage": float(context.draw_near_one() / 8), "shrinkage_target": context.kind}
    Psi = em.compute_ridge(exact_mixture, data, *options.values())
    fitted = em.run_one_iteration(context, lg.EM(2, init=mixture, **options), data)
    check_dense_step(
        context, fitted.mixture_, em.compute_e_step_with_ridge(exact_mixture, data, Psi)
    )

    initial_parameters = [
        {"F": case.parameters["F"], "D": np.maximum(case.parameters["D"], Psi)}
        for case in component_cases
    ]
    statistics = em.compute_e_step_with_ridge(
        replace_covariances(exact_mixture, initial_parameters), data, Psi
    )
    fitted = run_unrelaxed_step(context, lg.FactorEM(2, 1, init=mixture, **options), data)
    check_factor_step(
        context,
        fitted,
        statistics,
        initial_parameters,
        lambda residual_variances: np.maximum(residual_variances, Psi),
    )


@covers(
    "MixtureEstimator.fit EM",
    "em-shrinkage maximum-likelihood",
    kinds=["complete"],
    code_paths=["small"],
)
def test_auto_shrinkage_fit_uses_reported_shrinkage(context):
    """With n_samples = dim = 4, cross-validation must select a positive shrinkage."""
    X = context.round_to_dtype(context.draw_normal(DIM, DIM) * 2.0 ** np.arange(DIM))
    options = {"shrinkage_target": "diagonal", "progress": False, "random_state": 0}
    fitted = lg.EM(**options).fit(context.to_backend(X))
    mu, S = ExactGaussian.from_values(evaluate_exact("maximum-likelihood", X=X, W=np.ones(DIM)))
    Psi = np.diagonal(to_floats(S)) * fitted.shrinkage_ / DIM
    context.assert_moments_close(
        fitted.mixture_, mu, evaluate_exact("em-shrinkage", S=S, Psi=Psi)["cov"]
    )


@covers("MixtureEstimator.fit", "maximum-likelihood", kinds=["complete"], code_paths=["small"])
def test_init_from_separated_labels_gives_class_moments(context):
    check_init_from_labels(context)


def check_init_from_labels(context):
    X = context.round_to_dtype(context.draw_normal(12, 2) + 100 * (np.arange(12) % 2)[:, None])
    labels = np.arange(12) % 2
    estimator = lg.FactorEM(2, 0, init=labels, shrinkage=0, progress=False, random_state=0)
    for k, component in enumerate(estimator.fit(context.to_backend(X)).mixture_.components):
        mu, S = ExactGaussian.from_values(
            evaluate_exact("maximum-likelihood", X=X[labels == k], W=np.ones(6))
        )
        context.assert_moments_close(component, mu, np.diag(np.diagonal(to_floats(S))))


def replace_covariances(exact_mixture, parameters):
    covs = [evaluate_exact("woodbury", **values)["cov"] for values in parameters]
    return ExactMixture(
        exact_mixture.w,
        [
            ExactGaussian(component.mu, cov)
            for component, cov in zip(exact_mixture.components, covs, strict=True)
        ],
    )


def tie_covariances(exact_mixture):
    cov = evaluate_exact(
        "tied-covariance",
        n_c=exact_mixture.w,
        S=[component.Sigma for component in exact_mixture.components],
    )["cov"]
    return ExactMixture(
        exact_mixture.w,
        [ExactGaussian(component.mu, cov) for component in exact_mixture.components],
    )


@covers("MixtureEstimator.fit EM", "tied-covariance", kinds=["complete", "missing"])
def test_tied_step(context):
    mixture, exact_mixture, _, data = make_initial_state(context, "dense")
    fitted = em.run_one_iteration(context, lg.EM(2, init=mixture, shrinkage=0, tied=True), data)
    check_dense_step(
        context,
        fitted.mixture_,
        tie_covariances(em.compute_e_step(tie_covariances(exact_mixture), data)),
    )


@covers("MixtureEstimator.fit FactorEM", "shared-noise isotropic-noise", kinds=["complete"])
def test_steps_with_constrained_noise(context):
    context.scale_decades = 0
    mixture, exact_mixture, component_cases, data = make_initial_state(context, "low-rank")

    def share_noise(total_weights, diags):
        return 2 * [
            evaluate_exact("shared-noise", n_c=total_weights, R=list(map(np.diag, diags)))["diag"]
        ]

    def make_noise_isotropic(_, diags):
        return [
            np.full(DIM, evaluate_exact("isotropic-noise", R_j=list(D))["variance"]) for D in diags
        ]

    for noise, constrain in (("shared", share_noise), ("isotropic", make_noise_isotropic)):
        diags = constrain(exact_mixture.w, [case.parameters["D"] for case in component_cases])
        initial_parameters = [
            {**case.parameters, "D": to_floats(D)}
            for case, D in zip(component_cases, diags, strict=True)
        ]
        statistics = em.compute_e_step(replace_covariances(exact_mixture, initial_parameters), data)
        estimator = lg.FactorEM(2, 1, init=mixture, shrinkage=0, noise=noise)
        fitted = em.run_one_iteration(context, estimator, data).mixture_
        check_factor_step(
            context,
            fitted,
            statistics,
            initial_parameters,
            functools.partial(constrain, statistics.w),
        )


@covers(
    "MixtureEstimator.fit FactorEM",
    "nystrom-minorant factor-gradients factor-diagonal-update",
    kinds=["complete", "missing"],
)
def test_factor_step(context):
    mixture, exact_mixture, component_cases, data = make_initial_state(context, "low-rank")
    fitted = run_unrelaxed_step(context, lg.FactorEM(2, 1, init=mixture, shrinkage=0), data)
    check_factor_step(
        context,
        fitted,
        em.compute_e_step(exact_mixture, data),
        [case.parameters for case in component_cases],
    )


def make_data_with_covariance(context, S):
    root = to_floats(evaluate_exact("cholesky", Sigma=S)["cholesky"]).T * np.sqrt(len(S))
    return em.WeightedData(
        context.round_to_dtype(np.concatenate([root, -root])), np.ones(2 * len(S))
    )


@covers("FactorEM", "missing-factor-covariance missing-zero-weight", kinds=["missing"])
def test_missing_value_step_equals_step_on_expected_moments(context):
    """Uses rank 2, the smallest rank at which a transposed root changes the result."""
    context.rank, context.severity = 2, 0.0
    case = cases.make_gaussian(context, "low-rank", context.draw_column_scale(DIM))
    X = cases.draw_points(context, case.exact, 9)
    row_moments = []
    masks = np.tile(cases.draw_observed_mask(context, DIM), (3, 1))
    masks[1::3], masks[2::3] = np.roll(masks[1], 1), np.roll(masks[0], 1)
    for x, observed in zip(X, masks, strict=True):
        inputs = cases.partition_arrays(observed, **case.parameters)
        imputed = x.copy()
        C = np.zeros((DIM, DIM))
        C[np.ix_(~observed, ~observed)] = to_floats(
            evaluate_exact("missing-factor-covariance", **inputs)["cov"]
        )
        inputs |= {"x1": x[observed], **cases.partition_arrays(observed, mu=case.exact.mu)}
        imputed[~observed] = to_floats(evaluate_exact("missing-zero-weight", **inputs)["mean"])
        row_moments.append(ExactGaussian(imputed, (C + C.T) / 2))
    mean, S = ExactGaussian.from_values(
        ExactMixture([1] * len(X), row_moments).evaluate("mixture-moments")
    )
    estimator = lg.FactorEM(
        1, 2, init=lg.Mixture(context.to_backend([1]), [case.runtime]), shrinkage=0
    )
    expected = run_unrelaxed_step(context, estimator, make_data_with_covariance(context, S))
    actual = run_unrelaxed_step(
        context, estimator, em.WeightedData(np.where(masks, X, np.nan), np.ones(len(X)))
    )
    context.assert_moments_close(actual, mean, context.to_numpy(expected.cov()))


@covers("MixtureEstimator.fit FactorEM", "factor-given-diagonal", kinds=["complete"])
def test_optimal_factor_for_fixed_diagonal(context):
    """From any basis of the leading eigenvectors, one step reaches the optimal factor."""
    S = 2 ** np.round(np.log2(context.draw_column_scale(DIM)))
    U = HADAMARD[:, :2]
    eigenvalues = np.add([3, 1.5], context.draw_near_one(2) / 2)
    R = np.diag(1 + context.draw_near_one(DIM) / 8)
    values = evaluate_exact("factor-given-diagonal", D=S**2, U=U, Lambda=eigenvalues, G=R)
    F = S[:, None] * U @ (np.eye(2) + context.draw_normal(2, 2) / 4)
    init = lg.Mixture(
        context.to_backend([1]),
        [lg.LRDMvNormal(*map(context.to_backend, (np.zeros_like(S), F, S**2)))],
    )
    data = make_data_with_covariance(context, values["scatter"])
    F = context.to_numpy(
        run_unrelaxed_step(context, lg.FactorEM(1, 2, init=init, shrinkage=0), data)
        .components[0]
        .factor
    )
    cov = evaluate_exact("woodbury", F=F, D=S**2)["cov"]
    context.assert_close_on_host(cov, values["cov"], compute_matrix_scale(values["cov"]))


@covers(
    "MixtureEstimator.fit FactorEM",
    "factor-gradients factor-coordinate-optimum",
    kinds=["complete"],
)
def test_factor_analysis_converges_to_stationary_point(context):
    column_scale = context.draw_column_scale(DIM)
    F = (1 + context.draw_near_one(DIM, 1)) * column_scale[:, None]
    D = context.draw_near_one(DIM) * column_scale**2
    X = make_data_with_covariance(context, evaluate_exact("woodbury", F=F, D=D)["cov"]).X
    X = context.round_to_dtype(X + context.draw_normal(*X.shape) * column_scale / 20)
    estimator = lg.FactorEM(1, 1, tol=1e-14, shrinkage=0, random_state=0, progress=False)
    [gaussian] = estimator.fit(context.to_backend(X)).mixture_.components
    S = evaluate_exact("maximum-likelihood", X=X, W=np.ones(len(X)))["cov"]
    fitted_parameters = {
        "F": context.to_numpy(gaussian.factor),
        "D": context.to_numpy(gaussian.diag),
    }
    # The fit stops on its objective, which is flat to first order: so compare the remaining
    # improvement, and the squared gradient in standardized units.
    gradient = to_floats(
        evaluate_exact("factor-gradients", S=S, **fitted_parameters)["factor_gradient"]
    )
    context.assert_close_on_host((gradient[:, 0] * get_std(S)) ** 2, np.zeros(DIM), scale=1)
    Sigma = evaluate_exact("woodbury", **fitted_parameters)["cov"]
    coordinate_updates = [
        evaluate_exact("factor-coordinate-optimum", Sigma=Sigma, S=S, e=e) for e in np.eye(DIM)
    ]
    context.assert_close_on_host(
        [update["improvement"] for update in coordinate_updates], np.zeros(DIM), scale=1
    )


@covers("EM.partial_fit", "merging-statistics", kinds=["complete"])
def test_partial_fit_of_one_gaussian(context):
    _, exact_mixture, _, first_batch = make_initial_state(context, "dense")
    second_batch = em.draw_data(context, exact_mixture)
    estimator = lg.EM(1, shrinkage=0, progress=False, random_state=0)
    # After `fit` the model summarizes its rows. An initial `partial_fit` would buffer them.
    for method, data in ((estimator.fit, first_batch), (estimator.partial_fit, second_batch)):
        method(context.to_backend(data.X), sample_weight=context.to_backend(data.weights))
    values = evaluate_exact(
        "merging-statistics",
        X1=first_batch.X,
        W1=first_batch.weights,
        X2=second_batch.X,
        W2=second_batch.weights,
    )
    context.assert_gaussian_close(
        estimator.mixture_.components[0], *ExactGaussian.from_values(values)
    )


@covers("EM.partial_fit FactorEM.partial_fit", "streaming-update", kinds=["complete", "missing"])
def test_partial_fit_steps(context):
    mixture, exact_mixture, _, second_batch = make_initial_state(context, "low-rank")
    first_batch = em.draw_data(context, exact_mixture)

    def fit_and_merge_statistics(estimator):
        previous_mixture = em.to_exact_mixture(
            context, run_unrelaxed_step(context, estimator, first_batch)
        )
        return em.merge_incremental_statistics(
            previous_mixture,
            first_batch.weights.sum(),
            em.compute_e_step(previous_mixture, second_batch),
        )

    statistics = fit_and_merge_statistics(dense_em := lg.EM(2, init=mixture, shrinkage=0))
    check_dense_step(
        context, run_unrelaxed_step(context, dense_em, second_batch, "partial_fit"), statistics
    )
    statistics = fit_and_merge_statistics(factor_em := lg.FactorEM(2, 1, init=mixture, shrinkage=0))
    initial_parameters = [
        {"F": context.to_numpy(gaussian.factor), "D": context.to_numpy(gaussian.diag)}
        for gaussian in factor_em.mixture_.components
    ]
    check_factor_step(
        context,
        run_unrelaxed_step(context, factor_em, second_batch, "partial_fit"),
        statistics,
        initial_parameters,
    )


@covers("MixtureEstimator.fit PCAEM", "pca-mixture", kinds=["complete"])
def test_pca_step(context):
    """Small residuals of either sign make the leading principal axes exactly `P`."""
    P = HADAMARD[:, :2]
    column_scale = 2 ** np.round(np.log2(context.draw_column_scale(1)))
    mixture, exact_mixture, _ = cases.make_mixture(
        context.make_well_conditioned(), "dense", np.full(DIM, 4 * column_scale)
    )
    scores, residual_scores = np.round(256 * context.draw_normal(2, em.N_SAMPLES // 2, 2)) / 64
    scores[:4] += [[8, 0], [-8, 0], [0, 8], [0, -8]]
    projection, residual = scores @ P.T, residual_scores @ HADAMARD[:, 2:].T / 16
    X = column_scale * (
        np.concatenate([projection + residual, projection - residual]) + np.array([1, 2, 0, -1])
    )
    data = em.WeightedData(
        X, np.tile(context.round_to_dtype(2 * context.draw_near_one(em.N_SAMPLES // 2)), 2)
    )
    fitted = em.run_one_iteration(context, lg.PCAEM(2, 2, init=mixture, shrinkage=0), data).mixture_

    mu, S = ExactGaussian.from_values(evaluate_exact("maximum-likelihood", X=X, W=data.weights))
    projection_map = {"A": P.T, "b": -evaluate_exact("affine", A=P.T, mu=mu, b=np.zeros(2))["mean"]}
    reduced = ExactMixture(
        exact_mixture.w,
        [
            ExactGaussian.from_values(component.evaluate("affine", **projection_map))
            for component in exact_mixture.components
        ],
    )
    scores = to_floats([evaluate_exact("affine", mu=x, **projection_map)["mean"] for x in X])
    statistics = em.compute_e_step(reduced, em.WeightedData(scores, data.weights))
    D = evaluate_exact("pca-mixture", P=P, S=S)["residual_variance"]
    reconstructed = [
        ExactGaussian.from_values(evaluate_exact("pca-mixture", mu=mu, P=P, m=m, C=C, D=D))
        for m, C in statistics.components
    ]
    check_dense_step(context, fitted, ExactMixture(statistics.w, reconstructed))
    context.assert_close(fitted.components[0].diag, D)


@covers(
    "MixtureEstimator.score_samples MixtureEstimator.predict_proba MixtureEstimator.predict "
    "MixtureEstimator.fit_predict MixtureEstimator.score MixtureEstimator.aic MixtureEstimator.bic",
    "mixture-density information-criteria parameter-counts",
    kinds=["dense missing", "factor", "factor missing", "pca"],
)
def test_scores(context):
    family = context.kind.split()[0]
    if family == "pca":
        context.scale_decades = 0
    mixture, _, _, data = make_initial_state(context, "low-rank")
    estimator = {"dense": lg.EM(2), "factor": lg.FactorEM(2, 1), "pca": lg.PCAEM(2, 1)}[family]
    labels = em.run_one_iteration(
        context, estimator.set_params(init=mixture, shrinkage=1), data, "fit_predict"
    )
    exact_mixture = em.to_exact_mixture(context, estimator.mixture_)
    X = context.to_backend(data.X)
    logpdfs, responsibilities = zip(
        *(em.score_row(exact_mixture, row) for row in data.X), strict=True
    )
    context.assert_log_close(estimator.score_samples(X), logpdfs, DIM)
    context.assert_close(estimator.predict_proba(X), responsibilities, scale=1)
    for actual in (labels, estimator.predict(X)):
        assert (context.backend.numpy(actual) == np.argmax(responsibilities, axis=1)).all()

    score = evaluate_exact("information-criteria", w=data.weights, l=logpdfs)["score"]
    actual = estimator.score(X, sample_weight=context.to_backend(data.weights))
    context.assert_close_on_host(actual, score, compute_log_scale(score, DIM))
    n_parameters = evaluate_exact("parameter-counts", K=2, d=DIM, q=1)[family]
    values = evaluate_exact("information-criteria", w=[1] * len(logpdfs), l=logpdfs, p=n_parameters)
    for name in ("aic", "bic"):
        scale = compute_log_scale(values[name], DIM * len(logpdfs))
        context.assert_close_on_host(getattr(estimator, name)(X), values[name], scale)

    fractional_weights = data.weights / 2 ** np.ceil(np.log2(data.weights.sum()))
    unit_weight = fractional_weights[fractional_weights > 0].mean()
    values = evaluate_exact(
        "information-criteria", w=fractional_weights, l=logpdfs, p=n_parameters, u=unit_weight
    )
    for name in ("aic", "bic"):
        expected = values[f"scaled_{name}"]
        actual = getattr(estimator, name)(X, context.to_backend(fractional_weights))
        context.assert_close_on_host(
            actual, expected, compute_log_scale(expected, DIM * len(logpdfs))
        )


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit EM", "maximum-likelihood", kinds=["complete"], code_paths=["small"])
def test_nearly_collinear_columns(context):
    """Accumulating in float32 would lose the low-variance direction."""
    X = context.round_to_dtype(context.draw_normal(12, 1) + context.draw_normal(12, 2) / 256)
    fitted = lg.EM(shrinkage=0, progress=False).fit(context.to_backend(X))
    expected = ExactGaussian.from_values(evaluate_exact("maximum-likelihood", X=X, W=np.ones(12)))
    context.assert_gaussian_close(fitted.mixture_.components[0], *expected)
