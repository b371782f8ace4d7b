r"""Shrinkage and shared covariances

These M-steps regularise a covariance to prevent overfitting. A component has total
responsibility $n_c$, and its samples have covariance $S$ about their mean.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Diag,
    Expectation,
    Expr,
    Identity,
    Sqrt,
    Trace,
    diagonal,
    named,
    outer,
    positive_definite,
    positive_scalars,
    sum_components,
)
from .density import gaussian
from .factor_analysis import DIAGONAL_UPDATE, compute_mean_log_likelihood
from .information import KL
from .notation import (
    GIBBS_INEQUALITY,
    LOG_2PI,
    LOG_INEQUALITY,
    Sigma,
    create_centered_normal,
    epsilon,
    mu,
    n,
    x,
)

S, Psi = positive_definite("S", n), diagonal("Psi", n)
penalty = named("c", Trace(Sigma.I @ Psi) / 2)
noisy_sample = named("X", x + Sqrt(Psi) @ epsilon)
shrunk_cov = named(r"\hat\Sigma", S + Psi)

SHRINKAGE = Derivation(
    "em-shrinkage",
    "The M-step with ridge regularisation",
    r"Fit each sample as if independent noise of variances $\Psi$, the *ridge*, were added to it. "
    "No noise need be drawn: the E-step lowers each component's log-weight by $c$, and the "
    r"M-step adds $\Psi$ to the covariance. This is EM for a fixed objective, which therefore "
    "never decreases.",
    [
        Step(
            "The log-density is linear in a sample's outer product, so in expectation the noise "
            "subtracts the same penalty from every sample.",
            gaussian.logpdf_at_distance(Trace(Sigma.I @ Expectation(outer(noisy_sample - mu)))),
            gaussian.logpdf(x) - penalty,
        ),
        Step(
            r"That penalty combines with the sample covariance. Then $\Sigma$ appears only in a "
            r"KL divergence from $\hat\Sigma$.",
            compute_mean_log_likelihood(Sigma, S) - penalty,
            compute_mean_log_likelihood(Sigma, shrunk_cov),
            -named(r"H(\hat\Sigma)", create_centered_normal(shrunk_cov).entropy())
            - named(
                r"\mathrm{KL}(\hat\Sigma \,\|\, \Sigma)",
                create_centered_normal(shrunk_cov).kl(create_centered_normal(Sigma)),
            ),
        ),
    ],
    results={"cov": shrunk_cov, "penalty": penalty},
    operations=["MixtureEstimator.fit", "EM", "FactorEM"],
    uses=[KL],
    cites=[GIBBS_INEQUALITY],
)

T, (nu, K, N) = diagonal("T", n), positive_scalars("nu K N")
intensity = named(r"\lambda", nu * K / N)
isotropic_target = named("T_{iso}", Trace(T) / n * Identity(n))

TARGET = Derivation(
    "shrinkage-target",
    "The shrinkage intensity and target",
    r"For $N$ samples, $K$ components and `shrinkage` $\nu$, the ridge is defined as $\lambda$ "
    "times the target. The target is the diagonal $T$ of within-cluster variances, or their "
    "mean.",
    [
        Step(
            r"An average component gains the scatter of $\nu$ pseudo-samples with the target "
            "covariance.",
            N / K * intensity * T,
            nu * T,
        ),
        Step("Both targets add the same total variance.", Trace(isotropic_target), Trace(T)),
    ],
    definitions={"diagonal": intensity * T, "isotropic": intensity * isotropic_target},
    operations=["MixtureEstimator.fit", "EM", "FactorEM"],
)

h, u = positive_scalars("h"), sp.Symbol("u", real=True)
rounding_variance = named(r"\rho", h**2 / 12)

ROUNDING = Derivation(
    "rounded-rows",
    "Rounded values",
    "A value rounded to a multiple of $h$ represents any value in an interval of width $h$. The "
    r"ridge penalty depends only on the variance of the noise, so a ridge of $\rho$ equals, in "
    "expectation, uniform noise over that interval.",
    [
        Step("That noise has mean zero.", sp.Integral(u / h, (u, -h / 2, h / 2)), 0),
        Step(
            r"Its variance is $\rho$.", sp.Integral(u**2 / h, (u, -h / 2, h / 2)), rounding_variance
        ),
    ],
    results={"variance": rounding_variance},
    known_as=["Sheppard's correction"],
    operations=["MixtureEstimator.fit", "EM", "FactorEM"],
)

n_c = positive_scalars("n_c")


def compute_tied_log_likelihood(cov: Expr, scatter: Expr) -> Expr:
    """Return the total log-likelihood of components that share `cov` and differ in `scatter`."""
    component_variables = (n_c, scatter)
    normalization_term = sum_components(
        n_c * create_centered_normal(cov).logpdf_at_distance(0), component_variables
    )
    return (
        normalization_term - Trace(sum_components(n_c * (cov.I @ scatter), component_variables)) / 2
    )


total_weight = named("N", sum_components(n_c, (n_c, S)))
pooled_cov = named(r"\bar S", sum_components(n_c * S, (n_c, S)) / total_weight)

TIED = Derivation(
    "tied-covariance",
    "Tied covariance",
    r"If the components share $\Sigma$, its maximum-likelihood value is the pooled covariance "
    r"$\bar S$.",
    [
        Step(
            "The log-likelihood is linear in each scatter, so it is that of one component whose "
            r"samples have covariance $\bar S$.",
            compute_tied_log_likelihood(Sigma, S),
            total_weight * compute_mean_log_likelihood(Sigma, pooled_cov),
        )
    ],
    results={"cov": pooled_cov},
    operations=["MixtureEstimator.fit", "EM"],
    cites=[GIBBS_INEQUALITY],
)

Delta, R = diagonal("Delta", n), positive_definite("R", n)
residual_total_weight = named("N", sum_components(n_c, (n_c, R)))
shared_diag = named(r"\bar D", Diag(sum_components(n_c * R, (n_c, R)) / residual_total_weight))

SHARED_NOISE = Derivation(
    "shared-noise",
    "Shared noise: one diagonal for all factor analysers",
    "Let $R$ be the second moment of a component's residuals, as in the EM update of the "
    r"diagonal. If the components share a diagonal $\Delta$, its maximum-likelihood value is "
    r"$\bar D$.",
    [
        Step(
            "The likelihood of a diagonal covariance depends only on the pooled diagonal of the "
            "$R$.",
            compute_tied_log_likelihood(Delta, R),
            residual_total_weight * compute_mean_log_likelihood(Delta, shared_diag),
        )
    ],
    results={"diag": shared_diag},
    operations=["MixtureEstimator.fit", "FactorEM"],
    uses=[DIAGONAL_UPDATE],
    cites=[GIBBS_INEQUALITY],
)

v, R_j = positive_scalars("v R_j")
n_features = named("n", sum_components(sp.S.One, (R_j,)))
mean_variance = named(r"\hat v", sum_components(R_j, (R_j,)) / n_features)
ratio = named("s", mean_variance / v)


def compute_isotropic_log_likelihood(variance: Expr) -> Expr:
    """Return the mean log-likelihood of the residuals under isotropic noise of `variance`."""
    return -(n_features * (LOG_2PI + sp.log(variance)) + sum_components(R_j, (R_j,)) / variance) / 2


ISOTROPIC_NOISE = Derivation(
    "isotropic-noise",
    "Isotropic noise: one variance for all features",
    "If the noise is $vI$, as in probabilistic PCA, the maximum-likelihood $v$ is the mean "
    r"$\hat v$ of the residuals' second moments $R_j$. Here a sum runs over the features.",
    [
        Step(
            r"$\hat v$ is optimal: the difference from any other value is non-negative, and zero "
            "only at $s = 1$.",
            named(r"\ell(\hat v)", compute_isotropic_log_likelihood(mean_variance))
            - named(r"\ell(v)", compute_isotropic_log_likelihood(v)),
            n_features * (ratio - 1 - sp.log(ratio)) / 2,
        )
    ],
    results={"variance": mean_variance},
    operations=["MixtureEstimator.fit", "FactorEM"],
    uses=[DIAGONAL_UPDATE],
    cites=[LOG_INEQUALITY],
)

DERIVATIONS = [SHRINKAGE, TARGET, ROUNDING, TIED, SHARED_NOISE, ISOTROPIC_NOISE]
