r"""Classification

A sum $\sum_k$ runs over the classes. Each has the prior probability $w$ and gives a sample the
log-density $l$.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    blocks,
    diagonal,
    matrix,
    named,
    outer,
    positive_scalars,
    sizes,
    sum_components,
)
from .low_rank import D, F, Sigma
from .notation import n

a, b, gamma = positive_scalars("a b gamma")
E, T, loadings = diagonal("E", n), diagonal("T", n), matrix("L", n, sizes("r_L"))
pooled_cov = named(r"\bar\Sigma", outer(loadings) + E)
regularized_cov = a * Sigma + b * pooled_cov + gamma * T

REGULARIZED_COVARIANCE = Derivation(
    "class-blend",
    "A regularised class covariance stays low rank",
    r"A class's covariance $\Sigma$, the pooled covariance $\bar\Sigma$ and a diagonal target $T$ "
    r"are averaged, as in regularised discriminant analysis. With pooling $\alpha$ and shrinkage "
    r"$\gamma$, their weights are $a = (1 - \gamma)(1 - \alpha)$, $b = (1 - \gamma)\alpha$ and "
    r"$\gamma$.",
    [
        Step(
            "The factors are concatenated, and the diagonals add.",
            regularized_cov,
            outer(blocks([sp.sqrt(a) * F, sp.sqrt(b) * loadings])) + a * D + b * E + gamma * T,
        )
    ],
    results={"cov": regularized_cov},
    operations=["Classifier", "Classifier.fit"],
)

w, tau = positive_scalars("w tau")
log_density = sp.Symbol("l", real=True)
tempered_joint = w * sp.exp(log_density / tau)
probability = named("p", tempered_joint / sum_components(tempered_joint, (w, log_density)))

POSTERIOR = Derivation(
    "class-posterior",
    "Posterior class probabilities",
    r"At the temperature $\tau = 1$ this is Bayes' rule. A higher temperature flattens the "
    "likelihood of the sample, and does not change the priors.",
    [Step("The probabilities sum to one.", sum_components(probability, (w, log_density)), 1)],
    definitions={"probabilities": probability},
    operations=["Classifier.predict", "Classifier.predict_proba", "Classifier.predict_log_proba"],
)

DERIVATIONS = [REGULARIZED_COVARIANCE, POSTERIOR]
