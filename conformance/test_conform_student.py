"""Student-t distributions, quantiles, and the M-step with heavy tails."""

from fractions import Fraction

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend import tuning
from lrdgauss._backend.random import RandomGenerator

from . import cases, em
from .accuracy import compute_matrix_scale, compute_mean_scale
from .claim_decorator import covers
from .code_paths import UNBLOCKED_PATHS
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats
from .test_conform_fitting import check_dense_step, make_initial_state
from .test_conform_sampling import N_DRAWS, patch_random_draws


def make_student_t(context, df_offset=2.5):
    case = cases.make_gaussian(context)
    nu = float(context.round_to_dtype(df_offset + 4 * context.draw_near_one()))
    return case, nu, lg.StudentT(case.runtime, nu)


@covers(
    "StudentT StudentT.gaussian Distribution.logpdf StudentT.entropy StudentT.mean "
    "StudentT.variance StudentT.cov",
    "student-density student-entropy student-moments",
    kinds=cases.STRUCTURES,
)
def test_density_and_moments(context):
    case, nu, student_t = make_student_t(context)
    X = cases.draw_points(context, case.exact)
    expected = [case.exact.evaluate("student-density", x=x, nu=nu)["logpdf"] for x in X]
    context.assert_log_close(student_t.logpdf(context.to_backend(X)), expected, case.dim)
    entropy = evaluate_exact("student-entropy", Sigma=case.exact.Sigma, nu=nu)["entropy"]
    context.assert_log_close(student_t.entropy(), entropy, case.dim)
    cov = case.exact.Sigma * evaluate_exact("student-moments", k=nu / 2 - 1)["inflation"]
    context.assert_moments_close(student_t, case.exact.mu, cov)
    context.assert_close(student_t.variance, np.diagonal(cov))
    context.assert_moments_close(student_t.gaussian, *case.exact)
    mixture = lg.Mixture([1, 0], [student_t, lg.StudentT(case.runtime, 1)])
    context.assert_moments_close(mixture, case.exact.mu, cov)
    context.assert_close(mixture.variance, np.diagonal(cov))


@covers(
    "Distribution.condition Distribution.impute StudentT.df StudentT.scale",
    "student-conditional",
    kinds=cases.STRUCTURES,
)
def test_conditional(context):
    case, nu, student_t = make_student_t(context.make_well_conditioned())
    x = cases.draw_points(context, case.exact, 1)[0]
    observed = cases.draw_observed_mask(context, case.dim)[0]
    marginal = ExactGaussian(case.exact.mu[observed], case.exact.Sigma[np.ix_(observed, observed)])
    values = marginal.evaluate("student-density", x=x[observed], nu=nu)
    q1 = (Fraction(nu) + int(observed.sum())) / values["precision"] - Fraction(nu)
    conditional_values = evaluate_exact("student-conditional", nu=nu, q1=q1, d1=int(observed.sum()))
    expected = ExactGaussian.from_values(
        evaluate_exact("conditional", **case.exact.get_blocks(observed, ~observed), x1=x[observed])
    )
    inflation = evaluate_exact("student-moments", k=conditional_values["df"] / 2 - 1)["inflation"]
    expected = ExactGaussian(expected.mu, expected.Sigma * conditional_values["scale"] * inflation)
    conditional = student_t.condition(observed, context.to_backend(x[observed]))
    context.assert_close(conditional.df, conditional_values["df"])
    context.assert_close(conditional.scale, conditional_values["scale"])
    row = np.where(observed, x, np.nan)
    for joint in (student_t, lg.Mixture([1, 2], [student_t, student_t])):
        context.assert_moments_close(
            joint.condition(observed, context.to_backend(x[observed])), *expected
        )
        context.assert_imputed_close(
            [context.to_numpy(array) for array in joint.impute(context.to_backend(row))],
            row,
            expected,
        )
        context.assert_log_close(
            joint.logpdf(context.to_backend(x), observed.tolist()), values["logpdf"], case.dim
        )


@covers("StudentT.ellipse", "student-entropy", kinds=["dense"], code_paths=["small"])
def test_ellipse(context):
    case, nu, student_t = make_student_t(context.make_well_conditioned())
    radii = context.to_numpy(student_t.ellipse(0.9).radii)
    variances = context.to_numpy(student_t.gaussian.principal_axes(1)[0])
    rho = radii[0] / np.sqrt(variances[0])
    probability = evaluate_exact("student-entropy", d=case.dim, nu=nu, rho=rho)["probability"]
    context.assert_close_on_host(0.9, probability)


@covers(
    "Distribution.sample", "student-density moments", kinds=["low-rank"], code_paths=UNBLOCKED_PATHS
)
def test_draws(context):
    """With every gamma draw at a quarter of its mean, the covariance is four times as large."""
    case, nu, student_t = make_student_t(context.make_well_conditioned())
    assert case.exact.evaluate("student-density", x=case.exact.mu, nu=nu)["precision"] > 1
    mean, cov = ExactGaussian.from_values(case.exact.evaluate("moments"))
    for distribution in (student_t, lg.Mixture([1], [student_t])):
        with (
            patch_random_draws(context, np.full(N_DRAWS, 0.5)),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(RandomGenerator, "gamma", lambda _, shapes: shapes / 4)
            draws = context.to_numpy(distribution.sample(N_DRAWS, rng=0))
        context.assert_close_on_host(draws.mean(axis=0), mean, compute_mean_scale(mean, 4 * cov))
        context.assert_close_on_host(
            np.cov(draws.T, bias=True), 4 * cov, compute_matrix_scale(4 * cov)
        )


def compute_standard_cdf(z, nu):
    """Return the standard Student-t CDF at `z`, or the Gaussian CDF if `nu` is None."""
    values = evaluate_exact("student-tail", z=abs(z), **({} if nu is None else {"nu": nu}))
    tail = values["gaussian_tail" if nu is None else "tail"]
    return tail if z < 0 else 1 - tail


@covers(
    "Distribution.marginal_cdf Distribution.quantile Distribution.interval",
    "student-tail coordinate-quantile",
    kinds=["gaussian", "student"],
    code_paths=["small", "blocks", "surrogate"],
)
def test_quantiles(context):
    nu = (
        None
        if context.kind == "gaussian"
        else float(context.round_to_dtype(context.draw_near_one()))
    )
    column_scale = 2.0 ** np.round(np.log2(context.draw_column_scale(1)))
    weights = context.round_to_dtype(context.draw_near_one(2))
    means, scales = column_scale * [0, 3], column_scale * [1, 0.5]
    gaussians = lg.MvNormal(
        context.to_backend(means[:, None]), context.to_backend(scales[:, None, None] ** 2)
    )
    mixture = lg.Mixture(
        context.to_backend(weights), gaussians if nu is None else lg.StudentT(gaussians, nu)
    )
    levels = context.round_to_dtype([1e-12, 0.01, 0.45, 0.9])
    with pytest.MonkeyPatch.context() as patch:
        if context.code_path == "blocks":
            for name in ("log_cdf", "lower_quantile"):
                patch.delitem(tuning.KERNEL_REGISTRY[name], "numpy")
        for distribution, w in ((mixture, list(weights)), (mixture.components[0], [1, 0])):
            quantiles = context.to_numpy(distribution.quantile(context.to_backend(levels[:, None])))
            F = [[compute_standard_cdf(z, nu) for z in (x - means) / scales] for x in quantiles]
            expected = [
                evaluate_exact("coordinate-quantile", omega=w, F=values)["cdf"] for values in F
            ]
            context.assert_close_on_host(levels, expected)
            context.assert_close(
                distribution.marginal_cdf(context.to_backend(quantiles))[:, 0], expected
            )
            context.assert_close(distribution.interval(2 * float(levels[-1]) - 1)[1], quantiles[-1])


@covers("MixtureEstimator.fit EM", "student-weights student-density", kinds=["untied", "tied"])
def test_heavy_tailed_step(context):
    mixture, exact_mixture, _, data = make_initial_state(context, "dense")
    nu = float(context.round_to_dtype(4 * context.draw_near_one()))
    is_tied = context.kind == "tied"
    if is_tied:
        cov = evaluate_exact(
            "tied-covariance",
            n_c=exact_mixture.w,
            S=[exact_component.Sigma for exact_component in exact_mixture.components],
        )["cov"]
        exact_mixture = ExactMixture(
            exact_mixture.w,
            [ExactGaussian(component.mu, cov) for component in exact_mixture.components],
        )
    values = [
        [component.evaluate("student-density", x=x, nu=nu) for x in data.X]
        for component in exact_mixture.components
    ]
    logpdfs, u = (
        to_floats([[v[name] for v in row] for row in values]) for name in ("logpdf", "precision")
    )
    responsibilities = to_floats(exact_mixture.w)[:, None] * np.exp(logpdfs - logpdfs.max(axis=0))
    responsibilities *= data.weights / responsibilities.sum(axis=0)
    statistics = [evaluate_exact("maximum-likelihood", X=data.X, W=w) for w in responsibilities * u]
    components = list(map(ExactGaussian.from_values, statistics))
    total_weights = list(responsibilities.sum(axis=1))
    if is_tied:
        mean_precision = evaluate_exact(
            "student-weights", gamma=list(responsibilities.ravel()), u=list(u.ravel())
        )["size"]
        S = [
            component_statistics["cov"]
            * component_statistics["weight"]
            / Fraction(n)
            / mean_precision
            for component_statistics, n in zip(statistics, total_weights, strict=True)
        ]
        components = [
            ExactGaussian(
                exact_component.mu, evaluate_exact("tied-covariance", n_c=total_weights, S=S)["cov"]
            )
            for exact_component in components
        ]
    else:
        for component_statistics, gamma, precisions in zip(
            statistics, responsibilities, u, strict=True
        ):
            mean_precision = evaluate_exact(
                "student-weights", gamma=list(gamma), u=list(precisions)
            )["size"]
            assert float(mean_precision) * gamma.sum() == pytest.approx(
                float(component_statistics["weight"])
            )
    estimator = lg.EM(2, init=mixture, shrinkage=0, df=nu, tied=is_tied)
    fitted = em.run_one_iteration(context, estimator, data).mixture_
    scale_mixture = lg.Mixture(
        fitted.weights, [component.gaussian for component in fitted.components]
    )
    check_dense_step(context, scale_mixture, ExactMixture(total_weights, components))


@pytest.mark.only("numpy", "torch", "cupy")
@covers(
    "MixtureEstimator.fit EM.partial_fit",
    "student-density",
    kinds=["complete", "missing"],
    code_paths=["small"],
)
def test_fitted_df_is_stationary(context):
    """`df_` is a local maximum after `fit`, and after `partial_fit` on the same data."""
    context.scale_decades = 0
    X = context.round_to_dtype(
        context.draw_normal(40, 2) / np.sqrt(context.rng.gamma(1, 1, (40, 1)))
    )
    X[0, 1] = np.nan if context.kind == "missing" else X[0, 1]
    options = {"shrinkage": 0, "tol": 1e-14, "progress": False, "random_state": 0}
    estimator = lg.EM(df="fit", **options).fit(context.to_backend(X))
    for _ in range(2):
        [student_t] = estimator.mixture_.components
        [(mu, Sigma)] = em.to_exact_mixture(
            context, lg.Mixture([1], [student_t.gaussian])
        ).components

        def compute_log_likelihood(nu, mu=mu, Sigma=Sigma):
            marginals = [ExactGaussian(mu[x == x], Sigma[x == x][:, x == x]) for x in X]
            return sum(
                marginal.evaluate("student-density", x=x[x == x], nu=nu)["logpdf"]
                for marginal, x in zip(marginals, X, strict=True)
            )

        assert compute_log_likelihood(estimator.df_) > max(
            compute_log_likelihood(estimator.df_ * ratio) for ratio in (0.98, 1.02)
        )
        estimator.partial_fit(context.to_backend(X))


@covers("StudentT Distribution.logpdf", "student-density", kinds=["low-rank"], code_paths=["small"])
def test_marginal_and_affine_preserve_df(context):
    case = cases.make_gaussian(context.make_well_conditioned())
    student_t = lg.StudentT(case.runtime, [2, 5])
    x = cases.draw_points(context, case.exact, 1)[0, :1]
    marginal = ExactGaussian(case.exact.mu[:1], case.exact.Sigma[:1, :1])
    expected = [marginal.evaluate("student-density", x=x, nu=nu)["logpdf"] for nu in (2, 5)]
    selector = context.to_backend(np.eye(case.dim)[0])
    for distribution in (
        student_t.marginal([0]),
        student_t.condition([], [], keep=[0]),
        student_t.affine(selector),
    ):
        context.assert_log_close(distribution.logpdf(context.to_backend(x)), expected, 1)
