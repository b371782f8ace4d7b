"""Mixtures over every structure."""

import numpy as np

import lrdgauss as lg

from . import cases
from .claim_decorator import covers
from .exact import ExactGaussian, ExactMixture

KINDS = ("dense", "low-rank", "tiny", "spiked")


@covers(
    "Mixture Mixture.weights Mixture.responsibilities Distribution.logpdf Distribution.pdf",
    "mixture-density",
    kinds=(*KINDS, "zero"),
)
def test_mixture_density(context):
    mixture, exact_mixture, component_cases = cases.make_mixture(
        context, column_scale=cases.draw_unit_volume_scale(context)
    )
    x = cases.draw_points(context, exact_mixture.components[0])
    dim = component_cases[0].dim
    expected_rows = [exact_mixture.evaluate("mixture-density", x=row) for row in x]
    context.assert_close(mixture.weights, expected_rows[0]["weights"])
    context.assert_log_close(
        mixture.logpdf(context.to_backend(x)), [row["logpdf"] for row in expected_rows], dim
    )
    scale = [row["pdf"] * (abs(row["logpdf"]) + dim) for row in expected_rows]
    context.assert_close(
        mixture.pdf(context.to_backend(x)), [row["pdf"] for row in expected_rows], scale
    )
    responsibilities = [row["responsibilities"] for row in expected_rows]
    context.assert_close(mixture.responsibilities(context.to_backend(x)), responsibilities, scale=1)


@covers("Mixture.from_logits", "mixture-density", kinds=["dense", "low-rank"])
def test_mixture_from_logits(context):
    """The second weight underflows in float32, and its component alone explains the last row."""
    column_scale = context.draw_column_scale(2)
    first, second = (
        cases.make_low_rank(
            context,
            mean * column_scale,
            context.draw_normal(2, 1) * column_scale[:, None] / 4,
            column_scale**2,
            column_scale,
        )
        if context.kind == "low-rank"
        else cases.make_dense(
            context, mean * column_scale, np.zeros((2, 0)), column_scale**2, column_scale
        )
        for mean in (0, 20)
    )
    logits = context.round_to_dtype(
        [context.draw_normal(), -110 * context.draw_near_one(), -np.inf]
    )
    components = [first.runtime, second.runtime, second.runtime]
    mixture = lg.Mixture.from_logits(context.to_backend(logits), components)
    exact_mixture = ExactMixture(list(np.exp(logits[:2])), [first.exact, second.exact])
    x = np.concatenate(
        [cases.draw_points(context, component, 1) for component in exact_mixture.components]
    )
    expected_rows = [exact_mixture.evaluate("mixture-density", x=row) for row in x]
    context.assert_log_close(
        mixture.logpdf(context.to_backend(x)), [row["logpdf"] for row in expected_rows], 2
    )
    context.assert_close(mixture.weights, [*expected_rows[0]["weights"], 0], scale=1)


@covers(
    "Mixture.mean Mixture.variance Mixture.cov Distribution.second_moment Distribution.affine",
    "mixture-moments affine",
    kinds=KINDS,
)
def test_mixture_moments(context):
    mixture, exact_mixture, component_cases = cases.make_mixture(context)
    values = exact_mixture.evaluate("mixture-moments")
    context.assert_moments_close(mixture, *ExactGaussian.from_values(values))
    context.assert_close(mixture.variance, values["variance"])
    context.assert_matrix_close(mixture.second_moment(), values["second_moment"])
    A, b = map(
        context.round_to_dtype,
        (
            context.draw_normal(2, component_cases[0].dim) / component_cases[0].column_scale,
            context.draw_normal(2),
        ),
    )
    transformed = [
        ExactGaussian.from_values(component.evaluate("affine", A=A, b=b))
        for component in exact_mixture.components
    ]
    weights = exact_mixture.evaluate("mixture-density")["weights"]
    context.assert_mixture_close(
        mixture.affine(context.to_backend(A), context.to_backend(b)),
        ExactMixture(weights, transformed),
    )


@covers("Distribution.marginal Distribution.condition", "mixture-conditional", kinds=KINDS)
def test_mixture_regression(context):
    mixture, exact_mixture, component_cases = cases.make_mixture(context)
    given, keep = cases.draw_index_split(context, component_cases[0].dim)
    x = cases.draw_points(context, exact_mixture.components[0], 1)[0, given]
    values = exact_mixture.evaluate_conditional(given, keep, x1=x)
    logpdf = mixture.marginal(given).logpdf(context.to_backend(x))
    context.assert_log_close(logpdf, values["marginal_logpdf"], len(given))
    conditional = mixture.condition(given, context.to_backend(x), keep)
    context.assert_mixture_close(conditional, ExactMixture.from_values(values))


@covers("Distribution.logpdf Distribution.impute", "mixture-conditional", kinds=KINDS)
def test_mixture_missing_values(context):
    mixture, exact_mixture, component_cases = cases.make_mixture(context)
    observed = cases.draw_observed_mask(context, component_cases[0].dim)[:2]
    x = np.where(observed, cases.draw_points(context, exact_mixture.components[0]), np.nan)
    imputed = map(context.to_numpy, mixture.impute(context.to_backend(x)))
    expected_logpdfs = []
    for row, mask, *imputed_row in zip(x, observed, *imputed, strict=True):
        values = exact_mixture.evaluate_conditional(mask, ~mask, x1=row[mask])
        context.assert_imputed_close(imputed_row, row, ExactGaussian.from_values(values))
        expected_logpdfs.append(values["marginal_logpdf"])
    backend_mask = context.backend.array(observed, "bool")
    context.assert_log_close(
        mixture.logpdf(context.to_backend(x), observed=backend_mask),
        expected_logpdfs,
        component_cases[0].dim,
    )
