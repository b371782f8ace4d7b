"""The low-rank identities, evaluated directly on the factor F and the diagonal D."""

import itertools

import numpy as np

import lrdgauss as lg

from . import cases
from .accuracy import compute_matrix_scale
from .claim_decorator import covers
from .exact import ExactGaussian, evaluate_exact, to_floats

# These identities invert D.
KINDS = ("low-rank", "tiny", "collinear")


@covers(
    "LRDMvNormal LRDMvNormal.factor LRDMvNormal.diag Gaussian.variance Gaussian.precision "
    "Gaussian.logdet Gaussian.entropy Gaussian.squared_mahalanobis",
    "woodbury determinant-lemma low-rank-entropy least-squares-distance",
    kinds=KINDS,
)
def test_woodbury_forms(context):
    case = cases.make_gaussian(context)
    gaussian = case.runtime
    x = cases.draw_points(context, case.exact, 1)[0]
    inputs = case.parameters
    values = evaluate_exact("woodbury", **inputs)
    cov_from_attributes = evaluate_exact(
        "woodbury", F=context.to_numpy(gaussian.factor), D=context.to_numpy(gaussian.diag)
    )["cov"]
    context.assert_close_on_host(
        cov_from_attributes, values["cov"], compute_matrix_scale(values["cov"])
    )
    context.assert_close(gaussian.variance, values["variance"])
    context.assert_matrix_close(gaussian.precision(), values["precision"])
    context.assert_log_close(
        gaussian.logdet(), evaluate_exact("determinant-lemma", **inputs)["logdet"], case.dim
    )
    context.assert_log_close(
        gaussian.entropy(), evaluate_exact("low-rank-entropy", **inputs)["entropy"], case.dim
    )
    distance = evaluate_exact("least-squares-distance", **inputs, mu=case.exact.mu, x=x)
    context.assert_log_close(
        gaussian.squared_mahalanobis(context.to_backend(x)),
        distance["squared_mahalanobis"],
        case.dim,
    )


@covers("LRDMvNormal.latent", "latent-posterior", kinds=KINDS)
def test_latent(context):
    context.rank = max(context.rank, 1)
    case = cases.make_gaussian(context)
    x = cases.draw_points(context, case.exact)
    expected_rows = [
        evaluate_exact("latent-posterior", **case.parameters, mu=case.exact.mu, x=row) for row in x
    ]
    scores = case.runtime.latent(context.to_backend(x))
    context.assert_gaussian_close(
        scores, [row["mean"] for row in expected_rows], expected_rows[0]["cov"]
    )


@covers("LRDMvNormal.latent", "missing-measurement", kinds=KINDS)
def test_latent_with_missing_values(context):
    context.rank = max(context.rank, 1)
    case = cases.make_gaussian(context)
    x = cases.draw_points(context, case.exact, 3)
    observed = cases.draw_observed_mask(context, case.dim)
    F, D = case.parameters.values()
    prior = ExactGaussian(np.zeros(F.shape[1]), np.eye(F.shape[1]))
    expected_rows = [
        prior.evaluate(
            "missing-measurement",
            A=F[mask],
            b=case.exact.mu[mask],
            Psi=np.diag(D[mask]),
            y=row[mask],
        )
        for row, mask in zip(x, observed, strict=True)
    ]
    actual = case.runtime.latent(context.to_backend(x), context.backend.array(observed, "bool"))
    context.assert_moments_close(
        actual, *(to_floats([row[name] for row in expected_rows]) for name in ("mean", "cov"))
    )


@covers("LRDMvNormal.rotate", "varimax-angle", kinds=["low-rank", "zero"])
def test_varimax(context):
    """At the optimum, the optimal rotation angle of every pair of columns is zero."""
    if context.kind == "low-rank":
        context.rank = 3  # An odd rank has its own schedule of pairs.
    case = cases.make_gaussian(context)
    rotated = case.runtime.rotate("varimax")
    context.assert_matrix_close(rotated.cov(), case.exact.Sigma)
    loadings = context.to_numpy(rotated.factor).T / np.sqrt(
        to_floats(np.diagonal(case.exact.Sigma))
    )
    for a, b in itertools.combinations(loadings, 2):
        u, v = (term - term.mean() for term in (a * a - b * b, 2 * a * b))
        values = evaluate_exact("varimax-angle", u=u, v=v)
        context.assert_close_on_host([values["sine"], min(values["cosine"], 0)], [0, 0], case.dim)


@covers("Distribution.condition", "conditional", kinds=["zero"], code_paths=["small", "surrogate"])
def test_rotated_conditional(context):
    """A differentiated conditional has an explicit surrogate, which the rotation must keep."""
    case = cases.make_gaussian(context.make_well_conditioned())
    given, keep = [0], list(range(1, case.dim))
    values = case.exact.mu[given]
    conditional = case.runtime.condition(given, context.to_backend(values))
    expected = evaluate_exact("conditional", **case.exact.get_blocks(given, keep), x1=values)
    context.assert_matrix_close(conditional.rotate("varimax").cov(), expected["cov"])


@covers("LRDMvNormal.from_factor_model", "factor-model", kinds=("tiny", "zero"))
def test_factor_model(context):
    case = cases.make_gaussian(context)
    D = case.parameters["D"]
    mu = case.exact.mu
    factor_scale = context.draw_column_scale(case.runtime.rank)
    L = context.round_to_dtype(case.parameters["F"] / factor_scale)
    C = cases.make_gaussian(context.make_well_conditioned(), "dense", factor_scale).exact.Sigma
    gaussian = lg.LRDMvNormal.from_factor_model(*map(context.to_backend, (mu, L, C, D)))
    context.assert_gaussian_close(
        gaussian, mu, evaluate_exact("factor-model", L=L, C=C, D=D)["cov"]
    )


@covers(
    "Distribution.condition Distribution.marginal Distribution.logpdf Distribution.impute",
    "low-rank-conditional missing-zero-weight",
    kinds=KINDS,
)
def test_low_rank_partition(context):
    case = cases.make_gaussian(context)
    gaussian = case.runtime
    x = cases.draw_points(context, case.exact, 1)[0]
    observed = cases.draw_observed_mask(context, case.dim)[1]
    inputs = {
        "x1": x[observed],
        **cases.partition_arrays(observed, mu=case.exact.mu, **case.parameters),
    }
    values = evaluate_exact("low-rank-conditional", **inputs)
    observed_indices = np.flatnonzero(observed).tolist()
    context.assert_gaussian_close(
        gaussian.condition(observed_indices, context.to_backend(x[observed])),
        *ExactGaussian.from_values(values),
    )
    context.assert_gaussian_close(
        gaussian.marginal(observed_indices), inputs["mu1"], values["marginal_cov"]
    )

    values = evaluate_exact("missing-zero-weight", **inputs)
    x = np.where(observed, x, np.nan)
    logpdf = gaussian.logpdf(
        context.to_backend(x), observed=context.backend.array(observed, "bool")
    )
    context.assert_log_close(logpdf, values["logpdf"], case.dim)
    context.assert_imputed_close(
        map(context.to_numpy, gaussian.impute(context.to_backend(x))),
        x,
        ExactGaussian.from_values(values),
    )


@covers("kl_divergence", "low-rank-kl", kinds=KINDS)
def test_low_rank_divergence(context):
    p, q = cases.make_overlapping_gaussians(context, 2)
    inputs = {
        f"{name}_{label}": value
        for label, case in (("p", p), ("q", q))
        for name, value in {"mu": case.exact.mu, **case.parameters}.items()
    }
    expected = evaluate_exact("low-rank-kl", **inputs)["kl"]
    context.assert_log_close(lg.kl_divergence(p.runtime, q.runtime), expected, p.dim)
