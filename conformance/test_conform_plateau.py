"""Quantiles between the separated components of a mixture."""

import mpmath
import numpy as np

import lrdgauss as lg

from .claim_decorator import covers
from .exact import evaluate_exact


@covers(
    "Distribution.quantile Distribution.interval",
    "mixture-quantile",
    kinds=["gaussian", "student"],
    code_paths=["small", "surrogate"],
)
def test_quantile_balances_the_tails(context):
    column_scale = 2.0 ** np.round(np.log2(context.draw_column_scale(1)))
    means = context.round_to_dtype([0, 20 + 5 * context.draw_near_one()])
    stds = context.round_to_dtype(context.draw_near_one(2))
    components = lg.MvNormal(
        context.to_backend(column_scale * means[:, None]),
        context.to_backend((column_scale * stds)[:, None, None] ** 2),
    )
    components = components if context.kind == "gaussian" else lg.StudentT(components, np.inf)
    mixture = lg.Mixture(context.to_backend([1, 3]), components)

    def compute_cdf_residual(x):
        tails = [float(mpmath.ncdf(-abs(z))) for z in (x - means) / stds]
        values = evaluate_exact("mixture-quantile", omega=[0.25, 0.75], s=[1, 0], T=tails, P=0.25)
        return values["excess"]

    margin = 1e-4 if context.dtype == "float32" else 1e-9
    for quantile in (mixture.quantile(0.25), mixture.interval(0.5)[0]):
        [x] = context.to_numpy(quantile) / column_scale
        assert compute_cdf_residual(x * (1 - margin)) < 0 < compute_cdf_residual(x * (1 + margin))
