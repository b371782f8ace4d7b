r"""Mixtures

A sum $\sum_k$ runs over the components, of which there may be any number. A superscript $(k)$
marks what differs between them. The weights $w$ need not sum to one.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import Diag, Expr, Zero, named, outer, positive_scalars, sum_components
from . import linear_gaussian, partition
from .density import MOMENTS, log_density, mu1, mu2
from .notation import Sigma, mu, n

w = positive_scalars("w")


class Mixture:
    """A symbolic mixture whose components differ in their weight and in `parameters`."""

    def __init__(self, *parameters: Expr) -> None:
        self.component_variables = (w, *parameters)
        self.weight = named(r"\pi", w / self.sum(w))

    def sum(self, term: Expr) -> Expr:
        return sum_components(term, self.component_variables)

    def density(self, component_logpdf: Expr) -> Expr:
        """Return the weighted sum of the densities whose logarithm is `component_logpdf`."""
        return self.sum(self.weight * sp.exp(component_logpdf))

    def compute_responsibility(self, name: str, component_logpdf: Expr) -> Expr:
        """Return a component's posterior weight under `component_logpdf`, displayed as `name`."""
        return named(name, self.weight * sp.exp(component_logpdf) / self.density(component_logpdf))


mixture = Mixture(mu, Sigma)
density = named("f(x)", mixture.density(log_density))
responsibility = mixture.compute_responsibility(r"\gamma", log_density)
shift = positive_scalars("c")

DENSITY = Derivation(
    "mixture-density",
    "Density and responsibilities",
    r"The density $f$ is the weighted sum of the component densities. The responsibility $\gamma$ "
    "is the posterior probability of a component given $x$.",
    [
        Step("The normalised weights sum to one.", mixture.sum(mixture.weight), 1),
        Step("So do the responsibilities.", mixture.sum(responsibility), 1),
        Step(
            "Any constant may be factored out of the exponents, which avoids underflow "
            "(log-sum-exp).",
            density,
            sp.exp(-shift) * mixture.density(log_density + shift),
        ),
        Step(
            r"Likewise for logits $\log w$: shifting all of them by a constant changes no weight.",
            sp.exp(sp.log(w) - shift) / mixture.sum(sp.exp(sp.log(w) - shift)),
            mixture.weight,
        ),
    ],
    definitions={
        "weights": mixture.weight,
        "pdf": density,
        "logpdf": sp.log(density),
        "responsibilities": responsibility,
    },
    operations=[
        "Mixture",
        "Mixture.from_logits",
        "Mixture.weights",
        "Mixture.responsibilities",
        "Distribution.logpdf",
        "Distribution.pdf",
        "Distribution.sample",
        "MixtureEstimator.score_samples",
        "MixtureEstimator.predict_proba",
        "MixtureEstimator.predict",
        "MixtureEstimator.fit_predict",
        "Classifier.score_samples",
    ],
)

mean = named(r"\bar\mu", mixture.sum(mixture.weight * mu))
second_moment = named("Q", mixture.sum(mixture.weight * (Sigma + outer(mu))))
cov = mixture.sum(mixture.weight * Sigma) + mixture.sum(mixture.weight * outer(mu - mean))

MIXTURE_MOMENTS = Derivation(
    "mixture-moments",
    "Mean and covariance",
    r"The mean $\bar\mu$ and the second moment $Q$ are weighted sums of the components'. The "
    "covariance is the mean covariance plus the covariance of the means.",
    [
        Step(
            "The weighted deviations of the component means from the mixture mean sum to zero.",
            mixture.sum(mixture.weight * (mu - mean)),
            Zero(n, 1),
        ),
        Step(
            "So the cross terms cancel: the law of total variance.",
            second_moment - outer(mean),
            cov,
        ),
    ],
    results={"mean": mean, "cov": cov, "second_moment": second_moment},
    definitions={"variance": Diag(cov)},
    known_as=["law of total variance"],
    operations=["Mixture.mean", "Mixture.cov", "Mixture.variance", "Distribution.second_moment"],
    uses=[MOMENTS],
)

partitioned = Mixture(mu1, mu2, partition.Sigma11, partition.Sigma21, partition.Sigma22)
marginal = named("f(x_1)", partitioned.density(partition.log_marginal))
conditional_weight = partitioned.compute_responsibility(r"\gamma", partition.log_marginal)
conditional = partitioned.sum(conditional_weight * sp.exp(partition.log_conditional))
conditional_mean = named(
    r"\bar\mu_{2|1}", partitioned.sum(conditional_weight * partition.conditional.mean)
)
conditional_cov = partitioned.sum(
    conditional_weight * (partition.C + outer(partition.conditional.mean - conditional_mean))
)

CONDITIONAL = Derivation(
    "mixture-conditional",
    "Marginals and conditionals",
    "The marginal is the mixture of the marginals, with the same weights. The conditional is the "
    "mixture of the conditionals, weighted by each component's responsibility for $x_1$.",
    [
        Step(
            "Factorise each component. Integrating over $x_2$ removes its second factor and leaves "
            "the marginal $f(x_1)$.",
            partitioned.density(partition.log_joint),
            partitioned.density(partition.log_marginal + partition.log_conditional),
        ),
        Step(
            "Divide by the marginal.",
            partitioned.density(partition.log_joint) / marginal,
            conditional,
        ),
        Step("The new weights sum to one.", partitioned.sum(conditional_weight), 1),
        Step(
            "So the covariance follows from the second moment, as for any mixture.",
            partitioned.sum(conditional_weight * (partition.C + outer(partition.conditional.mean)))
            - outer(conditional_mean),
            conditional_cov,
        ),
    ],
    results={
        "weights": conditional_weight,
        "means": partition.conditional.mean,
        "covs": partition.conditional.cov,
        "mean": conditional_mean,
        "cov": conditional_cov,
    },
    definitions={"marginal_logpdf": sp.log(marginal), "logpdf": sp.log(conditional)},
    known_as=["Gaussian mixture regression"],
    operations=[
        "Distribution.marginal",
        "Distribution.condition",
        "Distribution.impute",
        "Distribution.logpdf",
        "Mixture.responsibilities",
        "Regressor",
        "Regressor.fit",
        "Regressor.predict",
        "Regressor.predict_distribution",
        "Imputer",
        "Imputer.fit",
        "Imputer.transform",
    ],
    uses=[partition.MARGINAL, MIXTURE_MOMENTS],
)

evidence = named("f(y)", mixture.density(linear_gaussian.log_evidence))
posterior_weight = mixture.compute_responsibility(r"\gamma", linear_gaussian.log_evidence)
posterior = mixture.sum(posterior_weight * sp.exp(linear_gaussian.log_posterior))

POSTERIOR = Derivation(
    "mixture-posterior",
    "The posterior under a linear-Gaussian measurement",
    "Each component is updated independently, and its weight is multiplied by its evidence.",
    [
        Step("The new weights sum to one.", mixture.sum(posterior_weight), 1),
        Step(
            "Factorise each term of prior times likelihood into evidence times posterior. "
            "Integrating over $x$ leaves the evidence $f(y)$.",
            density * sp.exp(linear_gaussian.log_likelihood),
            mixture.density(linear_gaussian.log_evidence + linear_gaussian.log_posterior),
            evidence * posterior,
        ),
    ],
    results={
        "weights": posterior_weight,
        "means": linear_gaussian.posterior.mean,
        "covs": linear_gaussian.posterior.cov,
    },
    definitions={"log_evidence": sp.log(evidence), "logpdf": sp.log(posterior)},
    known_as=["Gaussian sum filter"],
    operations=["LinearGaussian.posterior", "LinearGaussian.predict"],
    uses=[linear_gaussian.POSTERIOR],
)

omega, s, T, P = positive_scalars("omega s T P")
component_variables = (omega, s, T)
lower_tails = named("T_l", sum_components(omega * (1 - s) * T, component_variables))
upper_tails = named("T_u", sum_components(omega * s * T, component_variables))
remainder = named("R", P - sum_components(omega * s, component_variables))

QUANTILE = Derivation(
    "mixture-quantile",
    "A quantile between separated components",
    r"Let a component have normalised weight $\omega$, and let $s$ be 1 if it is located below $x$ "
    "and 0 otherwise. Its tail $T$ is its mass on the far side of $x$. Between separated "
    "components every $T$ is below the rounding error of the distribution function. So the "
    "quantile of $P$ is found from $T_l = T_u + R$, whose sides are compared as logarithms.",
    [
        Step(
            "Separate the tails from the weights, which cancel against $P$.",
            sum_components(omega * (s * (1 - T) + (1 - s) * T), component_variables) - P,
            lower_tails - upper_tails - remainder,
        )
    ],
    results={"excess": lower_tails - upper_tails - remainder},
    operations=["Distribution.quantile", "Distribution.interval"],
)

DERIVATIONS = [DENSITY, MIXTURE_MOMENTS, CONDITIONAL, POSTERIOR, QUANTILE]
