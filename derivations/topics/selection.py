r"""Scores and model selection

Here a sum runs over the samples, each with a weight $w$ and a log-density $l$.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import named, positive_scalars, sum_components

w, p, K, d, q, u = positive_scalars("w p K d q u")
log_density = sp.Symbol("l", real=True)
total_weight = named("N", sum_components(w, (w, log_density)))
log_likelihood = named(r"\ell", sum_components(w * log_density, (w, log_density)))
score = named(r"\bar l", log_likelihood / total_weight)
aic = named(r"\mathrm{AIC}", 2 * p - 2 * log_likelihood)
bic = named(r"\mathrm{BIC}", p * sp.log(total_weight) - 2 * log_likelihood)
scaled_aic = named(
    r"\mathrm{AIC}_u", 2 * p - 2 * sum_components(w / u * log_density, (w, log_density))
)
scaled_bic = named(
    r"\mathrm{BIC}_u",
    p * sp.log(sum_components(w / u, (w, log_density)))
    - 2 * sum_components(w / u * log_density, (w, log_density)),
)

CRITERIA = Derivation(
    "information-criteria",
    "The score, AIC and BIC",
    "The score is the weighted mean log-density. AIC and BIC are defined as penalties on the "
    "number $p$ of free parameters. If the positive weights average $u < 1$, a weight of $u$ "
    "counts as one sample, and the criteria use the weights $w / u$.",
    [
        Step(
            "The weighted deviations of the log-densities from the score sum to zero.",
            sum_components(w * (log_density - score), (w, log_density)),
            0,
        ),
        Step(
            "BIC has the larger penalty for eight or more samples.",
            bic - aic,
            p * (sp.log(total_weight) - 2),
        ),
        Step(
            "AIC depends on the weights only through the score and the sample count $N / u$.",
            scaled_aic,
            2 * p - 2 * total_weight / u * score,
        ),
        Step(
            "So does BIC, so neither changes if $w$ and $u$ are scaled together.",
            scaled_bic,
            p * sp.log(total_weight / u) - 2 * total_weight / u * score,
        ),
    ],
    definitions={
        "score": score,
        "aic": aic,
        "bic": bic,
        "scaled_aic": scaled_aic,
        "scaled_bic": scaled_bic,
    },
    operations=["MixtureEstimator.score", "MixtureEstimator.aic", "MixtureEstimator.bic"],
)

dense_parameter_count = named("p_{EM}", K - 1 + K * (d + d * (d + 1) / 2))
factor_parameter_count = named("p_{FA}", K - 1 + K * (2 * d + d * q - q * (q - 1) / 2))
pca_parameter_count = named(
    "p_{PCA}", K - 1 + K * (q + q * (q + 1) / 2) + q * (d - q) + (d - q) + d
)

PARAMETER_COUNTS = Derivation(
    "parameter-counts",
    "The number of free parameters",
    "Take $K$ components of rank $q$ in $d$ dimensions. The weights have $K - 1$ free "
    "parameters. Rotational invariance removes $q(q - 1)/2$ from each factor. A PCA mixture with "
    "$q < d$ shares a subspace, the mean outside it and a diagonal.",
    [
        Step(
            "Factor analysers have fewer parameters than dense components while this difference "
            "is positive. Otherwise they are counted as dense components.",
            dense_parameter_count - factor_parameter_count,
            K * ((d - q) ** 2 - d - q) / 2,
        ),
        Step(
            "Sharing the subspace and the diagonal saves parameters for each additional component.",
            factor_parameter_count - pca_parameter_count,
            (K - 1) * ((q + 1) * (d - q) + d),
        ),
    ],
    definitions={
        "dense": dense_parameter_count,
        "factor": factor_parameter_count,
        "pca": pca_parameter_count,
    },
    operations=["MixtureEstimator.aic", "MixtureEstimator.bic"],
    cites=["Subspaces of dimension $q$ in $d$ dimensions have $q(d - q)$ degrees of freedom."],
)

DERIVATIONS = [CRITERIA, PARAMETER_COUNTS]
