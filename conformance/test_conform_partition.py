"""Marginals, conditionals and missing values of a Gaussian of any structure."""

import numpy as np

from . import cases
from .accuracy import get_std
from .claim_decorator import covers
from .exact import ExactGaussian, evaluate_exact


@covers("Distribution.marginal", "marginal permutation")
def test_marginal(context):
    case = cases.make_gaussian(context)
    keep, dropped = cases.draw_index_split(context, case.dim)
    values = evaluate_exact("marginal", **case.exact.get_blocks(keep, dropped))
    context.assert_gaussian_close(case.runtime.marginal(keep), *ExactGaussian.from_values(values))
    order = context.rng.permutation(case.dim)
    values = case.exact.evaluate("permutation", Pi=np.eye(case.dim)[order])
    context.assert_gaussian_close(
        case.runtime.marginal(order.tolist()), *ExactGaussian.from_values(values)
    )


@covers("Distribution.condition", "conditional conditional-root")
def test_condition(context):
    case = cases.make_gaussian(context)
    given, keep = cases.draw_index_split(context, case.dim)
    x = cases.draw_points(context, case.exact)[:, given]
    blocks = case.exact.get_blocks(given, keep)
    expected_rows = [evaluate_exact("conditional", **blocks, x1=row) for row in x]
    conditional = case.runtime.condition(given, context.to_backend(x), keep)
    context.assert_gaussian_close(
        conditional, [row["mean"] for row in expected_rows], expected_rows[0]["cov"]
    )
    cholesky = evaluate_exact("conditional-root", **blocks)["conditional_root"]
    context.assert_close(
        conditional.cholesky(), [cholesky] * len(x), get_std(expected_rows[0]["cov"])[:, None]
    )


@covers("Distribution.logpdf Distribution.impute", "marginal conditional")
def test_missing_values(context):
    case = cases.make_gaussian(context)
    observed = cases.draw_observed_mask(context, case.dim)
    x = np.where(observed, cases.draw_points(context, case.exact, len(observed)), np.nan)
    imputed = map(context.to_numpy, case.runtime.impute(context.to_backend(x)))
    expected_logpdfs = []
    for row, mask, *imputed_row in zip(x, observed, *imputed, strict=True):
        inputs = {**case.exact.get_blocks(mask, ~mask), "x1": row[mask]}
        context.assert_imputed_close(
            imputed_row, row, ExactGaussian.from_values(evaluate_exact("conditional", **inputs))
        )
        expected_logpdfs.append(evaluate_exact("marginal", **inputs)["logpdf"])
    backend_mask = context.backend.array(observed, "bool")
    context.assert_log_close(
        case.runtime.logpdf(context.to_backend(x), observed=backend_mask),
        expected_logpdfs,
        case.dim,
    )
