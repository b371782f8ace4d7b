"""Singular Gaussians, from a factor, from a matrix and from a map with dependent rows."""

import numpy as np

import lrdgauss as lg

from . import cases
from .accuracy import compute_matrix_scale, compute_mean_scale
from .claim_decorator import covers
from .exact import ExactGaussian, evaluate_exact, to_floats

KINDS = ("factor", "matrix", "mapped")


def make_singular_gaussian(context, kind=None):
    """Return a Gaussian of dim 4 and rank 2, its mean, its factor and a point in its support.

    The first two coordinates are proportional.
    """
    column_scale = 2.0 ** np.round(np.log2(context.draw_column_scale(4)) / 2)
    perturbation = np.outer([1, 2, 0, 1], np.round(context.draw_normal(2)) / 8)
    B = (np.array([[2, 0], [4, 0], [1, 2], [-2, 1]]) + perturbation) * column_scale[:, None]
    mu = np.round(4 * context.draw_normal(4)) * column_scale
    latent = np.round(8 * context.draw_normal(2)) / 8
    if (kind := kind or context.kind) == "factor":
        gaussian = lg.LRDMvNormal(
            context.to_backend(mu), context.to_backend(B), 0, allow_singular=True
        )
    elif kind == "matrix":
        gaussian = lg.MvNormal(
            context.to_backend(mu), context.to_backend(B @ B.T), allow_singular=True
        )
    else:
        standard = lg.MvNormal(context.to_backend(np.zeros(2)), context.to_backend(np.eye(2)))
        gaussian = standard.affine(
            context.to_backend(B), context.to_backend(mu), allow_singular=True
        )
    return gaussian, mu, B, mu + B @ latent


def assert_moments_close_at_prior_scale(context, actual, values, prior_cov):
    """Scale the errors by `prior_cov`, because a posterior variance may be zero."""
    context.assert_close(actual.mean, values["mean"], compute_mean_scale(values["mean"], prior_cov))
    context.assert_close(actual.cov(), values["cov"], compute_matrix_scale(prior_cov))


@covers(
    "MvNormal LRDMvNormal Distribution.affine Distribution.logpdf",
    "singular-density",
    kinds=["all"],
)
def test_density(context):
    for kind in KINDS:
        gaussian, mu, B, x = make_singular_gaussian(context, kind)
        values = evaluate_exact("singular-density", mu=mu, B=B, x=x)
        context.assert_matrix_close(gaussian.cov(), values["cov"])
        context.assert_log_close(gaussian.logpdf(context.to_backend(x)), values["logpdf"], 4)
        observed = np.array([True, True, False, True])
        expected = evaluate_exact(
            "singular-density", mu=mu[observed], B=B[observed], x=x[observed]
        )["logpdf"]
        context.assert_log_close(
            gaussian.logpdf(context.to_backend(x), observed.tolist()), expected, 3
        )
        assert (
            context.to_numpy(gaussian.logpdf(context.to_backend(x + np.eye(4)[1] * B[1, 0])))
            == -np.inf
        )


@covers("Distribution.logpdf Distribution.affine", "singular-density", kinds=["all"])
def test_noise_and_constants(context):
    """Noise on a coordinate is a further column of B, and a constant is a zero row."""
    _, mu, B, x = make_singular_gaussian(context, "factor")
    noise = np.eye(4)[:, 3:] * B[3, 1]
    for factor in (B[:, :1] * [[1], [1], [0], [1]], B[:, :0]):
        gaussian = lg.LRDMvNormal(
            *map(context.to_backend, (mu, factor, noise[:, 0] ** 2)), allow_singular=True
        )
        full_factor = np.c_[factor, noise]
        point = np.where(full_factor.any(axis=1), x, mu)
        values = evaluate_exact("singular-density", mu=mu, B=full_factor, x=point)
        context.assert_close(
            gaussian.affine(context.to_backend(np.eye(4))).cov(),
            values["cov"],
            compute_matrix_scale(B @ B.T),
        )
        context.assert_log_close(gaussian.logpdf(context.to_backend(point)), values["logpdf"], 4)
        constant = gaussian.condition([3], context.to_backend(point[3:]), [2])
        assert context.to_numpy(constant.marginal_cdf(context.to_backend(mu[2:3]))) == 1


@covers(
    "Distribution.condition Distribution.impute LinearGaussian.posterior",
    "singular-conditional",
    kinds=KINDS,
)
def test_exact_observations(context):
    gaussian, mu, B, x = make_singular_gaussian(context)
    inputs = {"mu1": mu[:1], "F1": B[:1], "x1": x[:1]}
    values = evaluate_exact("singular-conditional", **inputs, mu2=mu[2:], F2=B[2:], D2=np.zeros(2))
    context.assert_moments_close(
        gaussian.condition([1, 0], context.to_backend(x[1::-1])), *ExactGaussian.from_values(values)
    )
    incomplete = np.r_[x[:2], np.nan, np.nan]
    context.assert_imputed_close(
        map(context.to_numpy, gaussian.impute(context.to_backend(incomplete))),
        incomplete,
        ExactGaussian.from_values(values),
    )
    zero_noise = lg.MvNormal(
        context.to_backend(np.zeros(2)), context.to_backend(np.zeros((2, 2))), allow_singular=True
    )
    actual = lg.LinearGaussian(context.to_backend(np.eye(4)[:2]), zero_noise).posterior(
        gaussian, context.to_backend(x[:2])
    )
    values = evaluate_exact("singular-conditional", **inputs, mu2=mu, F2=B, D2=np.zeros(4))
    assert_moments_close_at_prior_scale(context, actual, values, B @ B.T)


@covers("LRDMvNormal.latent", "singular-conditional", kinds=["factor"])
def test_factor_scores(context):
    """The noise of the last coordinate is a third factor."""
    _, mu, B, x = make_singular_gaussian(context)
    F = np.c_[B, np.eye(4)[3] * B[3, 1]]
    gaussian = lg.LRDMvNormal(*map(context.to_backend, (mu, B, F[:, 2] ** 2)), allow_singular=True)
    inputs = {"mu1": mu[[0, 3]], "F1": F[[0, 3]], "x1": x[[0, 3]]}
    values = evaluate_exact(
        "singular-conditional", **inputs, mu2=[0, 0], F2=np.eye(3)[:2], D2=[0, 0]
    )
    assert_moments_close_at_prior_scale(
        context,
        gaussian.latent(context.to_backend(x), [True, True, False, True]),
        values,
        np.eye(2),
    )


@covers(
    "LinearGaussian.predict LinearGaussian.posterior LinearGaussian.joint",
    "linear-gaussian-posterior linear-gaussian-joint",
    kinds=["dense", "low-rank"],
)
def test_singular_noise_and_singular_prior(context):
    gaussian, mu, B, _ = make_singular_gaussian(context, "matrix")
    regular_case = cases.make_gaussian(
        context.make_well_conditioned(), column_scale=np.linalg.norm(B, axis=1)
    )
    identity = np.eye(4)
    values = regular_case.exact.evaluate("linear-gaussian-posterior", A=identity, b=mu, Psi=B @ B.T)
    model = lg.LinearGaussian(context.to_backend(identity), gaussian)
    actual = model.predict(regular_case.runtime)
    expected = ExactGaussian.from_values(values, "predicted_")
    context.assert_gaussian_close(actual, *expected)
    precision = evaluate_exact("cholesky", Sigma=expected.Sigma)["precision"]
    context.assert_matrix_close(actual.precision(), precision)
    context.assert_matrix_close(actual.cholesky() @ actual.cholesky().mT, expected.Sigma)
    joint = regular_case.exact.evaluate("linear-gaussian-joint", A=identity, b=mu, Psi=B @ B.T)
    context.assert_moments_close(
        model.joint(regular_case.runtime), *ExactGaussian.from_values(joint)
    )
    # A singular prior is a nonsingular prior on its latent factors.
    y = cases.draw_points(context, expected, 1)[0]
    noise = regular_case.exact
    inputs = {"A": B, "b": noise.mu + mu, "Psi": noise.Sigma, "y": y}
    scores = ExactGaussian.from_values(
        ExactGaussian(np.zeros(2), np.eye(2)).evaluate("linear-gaussian-posterior", **inputs)
    )
    posterior = lg.LinearGaussian(context.to_backend(identity), regular_case.runtime).posterior(
        gaussian, context.to_backend(y)
    )
    context.assert_moments_close(
        posterior, mu + B @ to_floats(scores.mu), B @ to_floats(scores.Sigma) @ B.T
    )


@covers("Distribution.logpdf", "normalising-constant", kinds=["dense", "low-rank"])
def test_nonsingular_component_with_allow_singular(context):
    case = cases.make_gaussian(context.make_well_conditioned())
    gaussian = case.runtime
    x = cases.draw_points(context, case.exact, 1)[0]
    parameters = (
        (gaussian.mean, gaussian.cov())
        if context.kind == "dense"
        else (gaussian.mean, gaussian.factor, gaussian.diag)
    )
    mixture = lg.Mixture(
        context.to_backend([1]), [type(gaussian)(*parameters, allow_singular=True)]
    )
    expected = case.exact.evaluate("normalising-constant", x=x)["logpdf"]
    context.assert_log_close(mixture.logpdf(context.to_backend(x)), expected, case.dim)
