"""Expectation-maximisation

Why an EM iteration cannot decrease the likelihood, and the M-step for the mixture weights.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import named, positive_scalars, sum_components
from .notation import GIBBS_INEQUALITY

a, u, w, n_c = positive_scalars("a u w n_c")
q = named("q", u / sum_components(u, (a, u)))
likelihood = named("f", sum_components(a, (a, u)))
gamma = named(r"\gamma", a / likelihood)
bound = named("B", sum_components(q * sp.log(a / q), (a, u)))

LOWER_BOUND = Derivation(
    "em-lower-bound",
    "The lower bound",
    "For one sample, let $a$ be a component's weight times its density, so that $f$ is the "
    r"likelihood. Any distribution $q$ over the components gives a lower bound $B$ on $\log f$. "
    "The E-step makes it tight and the M-step increases it, so the log-likelihood of all the "
    "samples never decreases.",
    [
        Step(
            r"The difference is the KL divergence of $q$ from the responsibilities $\gamma$.",
            sp.log(likelihood) - bound,
            sum_components(q * sp.log(q / gamma), (a, u)),
        ),
        Step(
            r"The bound is tight at $q = \gamma$.",
            sum_components(gamma * sp.log(a / gamma), (a, u)),
            sp.log(likelihood),
        ),
    ],
    results={"bound": bound, "log_likelihood": sp.log(likelihood), "responsibilities": gamma},
    known_as=["evidence lower bound", "ELBO", "E-step"],
    operations=["MixtureEstimator.fit"],
    cites=[GIBBS_INEQUALITY],
)

b = positive_scalars("b")
candidate_likelihood = named("f_c", sum_components(a, (a, u)))
excluded_likelihood = named("f_o", sum_components(b, (b,)))
truncated_responsibility = named(r"\gamma", a / candidate_likelihood)
entropy = named("H", -sum_components(q * sp.log(q), (a, u)))

TRUNCATED_BOUND = Derivation(
    "truncated-bound",
    "The lower bound of truncated EM",
    "With many components, each sample has non-zero responsibilities for a few candidate "
    "components only. Let $a$ be a candidate's weight times its density, and $b$ that of any "
    "other component, so that the likelihood is $f_c + f_o$. Any distribution $q$ over the "
    "candidates gives a lower bound $B$ on its logarithm. So the search for candidates may be "
    "approximate, and an iteration is accepted only if it increases $B$.",
    [
        Step(
            "The bound is a sum over the sample's candidates, plus the entropy $H$ of $q$. The "
            "entropy does not depend on the parameters, so the M-step is the usual one.",
            bound,
            sum_components(q * sp.log(a), (a, u)) + entropy,
        ),
        Step(
            "The difference has two non-negative terms: the KL divergence of $q$ from the "
            r"truncated responsibilities $\gamma$, and the contribution of the excluded "
            "components.",
            sp.log(candidate_likelihood + excluded_likelihood) - bound,
            sum_components(q * sp.log(q / truncated_responsibility), (a, u))
            + sp.log((candidate_likelihood + excluded_likelihood) / candidate_likelihood),
        ),
        Step(
            r"So the optimal $q$ is $\gamma$, and the optimal candidates are those with the "
            "largest $a$.",
            sum_components(truncated_responsibility * sp.log(a / truncated_responsibility), (a, u)),
            sp.log(candidate_likelihood),
        ),
    ],
    results={"bound": bound, "shares": truncated_responsibility},
    operations=["MixtureEstimator.fit"],
    cites=[GIBBS_INEQUALITY],
)

total_responsibility = sum_components(n_c, (n_c, w))
arbitrary_weight = named(r"\pi", w / sum_components(w, (n_c, w)))
optimal_weight = named(r"\hat\pi", n_c / total_responsibility)

WEIGHTS = Derivation(
    "em-weights",
    "The M-step for the weights",
    "The optimal weights are proportional to the components' total responsibilities $n_c$.",
    [
        Step(
            r"The bound at $\hat\pi$ exceeds that at any other weights by a multiple of a KL "
            "divergence.",
            sum_components(n_c * sp.log(optimal_weight), (n_c, w))
            - sum_components(n_c * sp.log(arbitrary_weight), (n_c, w)),
            total_responsibility
            * sum_components(optimal_weight * sp.log(optimal_weight / arbitrary_weight), (n_c, w)),
        )
    ],
    results={"weights": optimal_weight},
    operations=["MixtureEstimator.fit"],
    cites=[GIBBS_INEQUALITY],
)

DERIVATIONS = [LOWER_BOUND, TRUNCATED_BOUND, WEIGHTS]
