"""The density, moments and factorizations of a Gaussian of any structure."""

import numpy as np

import lrdgauss as lg

from . import cases
from .accuracy import compute_matrix_scale, get_std
from .claim_decorator import covers
from .exact import ExactGaussian, evaluate_exact, to_floats


@covers(
    "Distribution.logpdf Gaussian.squared_mahalanobis Gaussian.logdet Gaussian.entropy",
    "normalising-constant entropy",
)
def test_density(context):
    case = cases.make_gaussian(context)
    gaussian = case.runtime
    x = cases.draw_points(context, case.exact)
    x[1] = context.round_to_dtype(10 * context.draw_normal(case.dim) * case.column_scale)
    expected_rows = [case.exact.evaluate("normalising-constant", x=row) for row in x]
    context.assert_log_close(
        gaussian.logpdf(context.to_backend(x)), [row["logpdf"] for row in expected_rows], case.dim
    )
    distances = [row["squared_mahalanobis"] for row in expected_rows]
    context.assert_log_close(
        gaussian.squared_mahalanobis(context.to_backend(x)), distances, case.dim
    )
    observed = np.arange(case.dim) > 0
    mu, Sigma = case.exact.mu[observed], case.exact.Sigma[observed][:, observed]
    marginal_values = evaluate_exact("normalising-constant", mu=mu, Sigma=Sigma, x=x[0, observed])
    distance = marginal_values["squared_mahalanobis"]
    context.assert_log_close(
        gaussian.squared_mahalanobis(context.to_backend(x[0]), observed.tolist()),
        distance,
        case.dim,
    )
    context.assert_log_close(gaussian.logdet(), expected_rows[0]["logdet"], case.dim)
    context.assert_log_close(
        gaussian.entropy(), evaluate_exact("entropy", Sigma=case.exact.Sigma)["entropy"], case.dim
    )


@covers("Distribution.pdf Gaussian.mean", "normalising-constant mode", kinds=cases.STRUCTURES)
def test_pdf_and_mode(context):
    case = cases.make_gaussian(context, column_scale=cases.draw_unit_volume_scale(context))
    gaussian = case.runtime
    x = cases.draw_points(context, case.exact, 1)[0]
    values = case.exact.evaluate("normalising-constant", x=x)
    scale = values["pdf"] * (abs(values["logpdf"]) + case.dim)
    context.assert_close(gaussian.pdf(context.to_backend(x)), values["pdf"], scale)
    context.assert_log_close(
        gaussian.logpdf(gaussian.mean), case.exact.evaluate("mode")["peak"], case.dim
    )


@covers(
    "Distribution.mean Distribution.variance Distribution.cov Distribution.second_moment "
    "Gaussian.mean Gaussian.variance Gaussian.cov Gaussian.second_moment Gaussian.cholesky",
    "moments cholesky",
)
def test_moments(context):
    case = cases.make_gaussian(context)
    gaussian = case.runtime
    values = case.exact.evaluate("moments")
    context.assert_moments_close(gaussian, values["mean"], values["cov"])
    context.assert_close(gaussian.variance, values["variance"])
    context.assert_matrix_close(gaussian.second_moment(), values["second_moment"])
    cholesky = case.exact.evaluate("cholesky")["cholesky"]
    context.assert_close(gaussian.cholesky(), cholesky, get_std(values["cov"])[:, None])


@covers("Gaussian.precision Gaussian.solve", "normalising-constant")
def test_inverse(context):
    case = cases.make_gaussian(context)
    v = context.round_to_dtype(context.draw_normal(case.dim) * case.column_scale)
    values = evaluate_exact("normalising-constant", Sigma=case.exact.Sigma, u=v)
    context.assert_matrix_close(case.runtime.precision(), values["precision"])
    scale = compute_matrix_scale(values["precision"]) @ np.abs(v)
    context.assert_close(case.runtime.solve(context.to_backend(v)), values["solve"], scale)


@covers(
    "MvNormal MvNormal.from_precision MvNormal.from_cholesky Gaussian.precision",
    "normalising-constant completing-the-square cholesky block-inverse",
    kinds=cases.DENSE_KINDS,
)
def test_dense_constructors(context):
    case = cases.make_gaussian(context)
    mu, matrix = case.exact
    gaussian = lg.MvNormal.from_precision(context.to_backend(mu), context.to_backend(matrix))
    context.assert_gaussian_close(
        gaussian, mu, evaluate_exact("completing-the-square", P=matrix)["cov"]
    )
    cholesky = context.round_to_dtype(evaluate_exact("cholesky", Sigma=matrix)["cholesky"])
    gaussian = lg.MvNormal.from_cholesky(context.to_backend(mu), context.to_backend(cholesky))
    context.assert_gaussian_close(
        gaussian, mu, evaluate_exact("affine", A=cholesky, Sigma=np.eye(case.dim))["cov"]
    )
    blocks = {"Sigma11": matrix[:1, :1], "Sigma21": matrix[1:, :1], "Sigma22": matrix[1:, 1:]}
    context.assert_matrix_close(
        case.runtime.precision(), evaluate_exact("block-inverse", **blocks)["precision"]
    )


@covers("Distribution.logpdf", "independent-normals", kinds=cases.DENSE_KINDS)
def test_independent_blocks(context):
    first, second = (
        cases.make_gaussian(context, column_scale=context.draw_column_scale(2)).exact
        for _ in range(2)
    )
    x1, x2 = (cases.draw_points(context, block, 1)[0] for block in (first, second))
    values = evaluate_exact(
        "independent-normals",
        mu1=first.mu,
        mu2=second.mu,
        Sigma1=first.Sigma,
        Sigma2=second.Sigma,
        x1=x1,
        x2=x2,
    )
    gaussian = lg.MvNormal(*map(context.to_backend, ExactGaussian.from_values(values)))
    context.assert_log_close(gaussian.logpdf(context.to_backend([*x1, *x2])), values["logpdf"], 4)


@covers("Distribution.affine", "affine")
def test_affine(context):
    case = cases.make_gaussian(context)
    output_scale = context.draw_column_scale(2)
    A = context.round_to_dtype(
        context.draw_normal(2, case.dim) * output_scale[:, None] / case.column_scale
    )
    b = context.round_to_dtype(context.draw_normal(2) * output_scale)
    transformed = case.runtime.affine(context.to_backend(A), context.to_backend(b))
    context.assert_gaussian_close(
        transformed, *ExactGaussian.from_values(case.exact.evaluate("affine", A=A, b=b))
    )


@covers("Gaussian.principal_axes", "eigen")
def test_principal_axes(context):
    case = cases.make_gaussian(context)
    variances, axes = map(context.to_numpy, case.runtime.principal_axes(case.dim))
    # Eigenvectors are irrational, so the check is that they reconstruct Σ. They depend on the
    # column scales, and are accurate only to the rounding error of the largest variance.
    max_variance = get_std(case.exact.Sigma).max() ** 2
    context.assert_close_on_host(
        evaluate_exact("eigen", U=axes, Lambda=variances)["cov"], case.exact.Sigma, max_variance
    )
    context.assert_close_on_host(axes.T @ axes, np.eye(case.dim), scale=1)
    assert (np.diff(variances) <= 0).all()
    leading_variance, leading_axis = case.runtime.principal_axes(1)
    context.assert_close(leading_variance, variances[:1])
    context.assert_close(leading_axis, axes[:, :1], scale=1)


@covers(
    "Gaussian.ellipse Ellipse.center Ellipse.radii Ellipse.axes Ellipse.angle Ellipse.boundary",
    "eigen ellipse-probability",
    kinds=("dense", "low-rank", "tiny"),
)
def test_ellipse(context):
    case = cases.make_gaussian(context, column_scale=context.draw_column_scale(2))
    probability = context.rng.uniform(0.05, 0.999)
    ellipse = case.runtime.ellipse(probability)
    mu, Sigma = case.exact
    rho = float(evaluate_exact("ellipse-probability", P=probability)["squared_radius"]) ** 0.5
    radii, axes, angle = map(context.to_numpy, (ellipse.radii, ellipse.axes, ellipse.angle))
    eigenpairs = {"U": axes, "Lambda": (radii / rho) ** 2}
    context.assert_close(ellipse.center, mu)
    context.assert_close_on_host(
        evaluate_exact("eigen", **eigenpairs)["cov"], Sigma, get_std(Sigma).max() ** 2
    )
    context.assert_close_on_host([np.cos(angle), np.sin(angle)], axes[:, 0], scale=1)
    unit_circle = [[1, 0], [0, 1], [-1, 0], [0, -1], [1, 0]]
    expected_boundary = [
        evaluate_exact("eigen", mu=mu, rho=rho, c=c, **eigenpairs)["boundary"] for c in unit_circle
    ]
    context.assert_close(ellipse.boundary(5), expected_boundary, np.abs(mu) + radii[0])


@covers("Gaussian.ellipse Ellipse.radii", "ellipsoid-probability", kinds=("dense", "tiny"))
def test_ellipsoid(context):
    gaussian = cases.make_gaussian(context, column_scale=context.draw_column_scale(4)).runtime
    probability = context.rng.uniform(0.05, 0.999)
    rhos = context.to_numpy(gaussian.ellipse(probability).radii) / np.sqrt(
        context.to_numpy(gaussian.principal_axes(4)[0])
    )
    enclosed_probabilities = [
        evaluate_exact("ellipsoid-probability", rho=rho)["probability"] for rho in rhos
    ]
    context.assert_close_on_host(enclosed_probabilities, to_floats([probability] * 4))
