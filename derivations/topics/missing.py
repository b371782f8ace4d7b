"""Missing values

Block 1 of a sample is observed and block 2 is missing.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Expectation,
    Identity,
    Kind,
    LogDet,
    Trace,
    Zero,
    block_diagonal,
    blocks,
    named,
    outer,
    stack,
    vector,
)
from . import geometry, partition
from . import linear_gaussian as linear
from .density import mu1, mu2, x1, x2
from .low_rank import (
    D1,
    D2,
    F2,
    LOW_RANK_CONDITIONAL,
    conditional,
    observed,
    stacked_factor,
    z1_hat,
)
from .notation import AFFINE_CLOSURE, LOG_2PI, Sigma, mu, n, n1, n2, r

F = stacked_factor
Omega = named(r"\Omega", block_diagonal(D1.I, Zero(n2, n2)))
delta = named(r"\delta", stack(x1 - mu1, x2 - mu2))
M = named("M", Identity(r) + F.T @ Omega @ F)
z_hat = named(r"\hat z", M.I @ F.T @ Omega @ delta)
squared_distance = named(
    "d", Trace((delta - F @ z_hat).T @ Omega @ (delta - F @ z_hat) + z_hat.T @ z_hat)
)
log_marginal = -(n1 * LOG_2PI + LogDet(D1) + LogDet(M) + squared_distance) / 2

ZERO_WEIGHT = Derivation(
    "missing-zero-weight",
    "Zero weight gives the exact marginal and conditional",
    r"Replace $D^{-1}$ by $\Omega$, which is zero at the missing coordinates. The low-rank "
    "formulas then give the marginal of the observed values and the conditional of the missing "
    "values, for any finite placeholder $x_2$.",
    [
        Step("The missing rows of $F$ drop out of $M$.", M, observed.M),
        Step("The missing entries drop out of the scores.", z_hat, z1_hat),
        Step(
            "The distance is the marginal's.",
            squared_distance,
            observed.normal.squared_mahalanobis(x1),
        ),
        observed.prove_determinant(),
        Step("So is the density.", log_marginal, observed.normal.logpdf(x1)),
        Step("The scores give the conditional mean.", mu2 + F2 @ z_hat, conditional.mean),
        Step("Their covariance gives the conditional's.", F2 @ M.I @ F2.T + D2, conditional.cov),
    ],
    results={
        "logpdf": observed.normal.logpdf(x1),
        "mean": conditional.mean,
        "cov": conditional.cov,
    },
    operations=["Distribution.logpdf", "Distribution.impute", "FactorEM"],
    uses=[LOW_RANK_CONDITIONAL],
)

complete_M = named("M_{12}", observed.M + F2.T @ D2.I @ F2)
V = named("V", observed.M.I @ F2.T)

FACTOR_COVARIANCE = Derivation(
    "missing-factor-covariance",
    "The covariance of the missing values in the factor update",
    "The update uses only the diagonal of the conditional covariance of the missing values, and "
    r"its product with $F^\top D^{-1}$. Both follow from $V$, the covariance of $z$ with the "
    "missing values, so one sum over the missingness patterns suffices.",
    [
        Step("The conditional covariance is linear in $V$.", conditional.cov, F2 @ V + D2),
        Step(
            "Adding the missing rows of $F$ to $M_1$ gives the $M$ of a complete sample, which "
            "all patterns share.",
            F2.T @ D2.I @ conditional.cov,
            F2.T @ D2.I @ F2 @ V + observed.M @ V,
            complete_M @ V,
        ),
    ],
    results={"cov": F2 @ V + D2, "image": complete_M @ V},
    operations=["FactorEM"],
    uses=[ZERO_WEIGHT],
)

center = named("c", stack(vector("c1", n1), vector("c2", n2)))
missing_values = partition.conditional.mean + partition.L22 @ vector(
    "epsilon", n2, Kind.STANDARD_NORMAL
)
completed_sample = named("X", stack(x1, missing_values))
imputed = named(r"\hat x", stack(x1, partition.conditional.mean))
scatter = outer(imputed - center) + block_diagonal(Zero(n1, n1), partition.C)

EXPECTED_SCATTER = Derivation(
    "missing-expected-scatter",
    "The expected scatter of a sample with missing values",
    "The E-step needs the outer product of the imputed sample plus the conditional covariance of "
    "its missing values. Imputation alone would underestimate the variance.",
    [
        Step(
            "Let the missing values have their conditional distribution. The expectation is the "
            "imputed sample.",
            Expectation(completed_sample),
            imputed,
        ),
        Step(
            "The cross terms have mean zero.",
            Expectation(outer(completed_sample - center)),
            scatter,
        ),
    ],
    results={"filled": imputed, "scatter": scatter},
    operations=["MixtureEstimator.fit", "EM", "FactorEM"],
    uses=[partition.CONDITIONAL],
)

e1, e2 = vector("epsilon1", n1, Kind.STANDARD_NORMAL), vector("epsilon2", n2, Kind.STANDARD_NORMAL)
Y1, Y2 = named("Y_1", partition.L11 @ e1), named("Y_2", partition.L21 @ e1 + partition.L22 @ e2)
conditional_sample = named("X_2", mu2 + partition.K @ (x1 - mu1 - Y1) + Y2)

CONDITIONAL_SAMPLING = Derivation(
    "conditional-draw",
    "Sampling missing values",
    r"Draw a complete sample $Y \sim \mathcal{N}(0, \Sigma)$, impute the missing values of $x - Y$ "
    "with their conditional means, and add $Y$ back. That is a sample from the conditional, whose "
    "square root is never needed.",
    [
        Step(
            "The first block of the noise cancels: the remainder has zero variance.",
            Expectation(
                outer(conditional_sample - partition.conditional.mean - partition.L22 @ e2)
            ),
            Zero(n2, n2),
        ),
        Step(
            "So the mean is the conditional's.",
            Expectation(conditional_sample),
            partition.conditional.mean,
        ),
        Step(
            "Likewise the covariance.",
            Expectation(outer(conditional_sample - partition.conditional.mean)),
            partition.C,
        ),
    ],
    results={"mean": partition.conditional.mean, "cov": partition.C},
    known_as=["Matheron's rule"],
    operations=["Distribution.sample_missing", "Imputer.sample"],
    uses=[partition.CONDITIONAL],
    cites=[AFFINE_CLOSURE],
)

A = named("A_0", stack(geometry.A, Zero(n2, n)))
Psi = named(r"\Psi_0", block_diagonal(linear.Psi, Identity(n2)))
noise_precision = block_diagonal(linear.Psi.I, Identity(n2))
innovation = named("e_0", stack(linear.innovation, Zero(n2, 1)))

MEASUREMENT = Derivation(
    "missing-measurement",
    "A missing measurement",
    "Give each missing measurement a zero row of $A$, independent noise of variance 1 and the "
    "value 0. The posterior is then that of the other measurements, and no shape changes.",
    [
        Step("The noise is inverted block by block.", Psi.I, noise_precision),
        Step(
            "The missing measurements add nothing to the precision.",
            Sigma.I + A.T @ noise_precision @ A,
            linear.posterior_precision,
        ),
        Step(
            "They do not change the posterior mean.",
            mu + linear.posterior.cov @ A.T @ noise_precision @ innovation,
            linear.posterior.mean,
        ),
        Step(
            "The mean also follows from the complete model, with each missing measurement at its "
            "conditional mean. Let the blocks be those of the predicted measurement. Solving with "
            "its covariance then gives the observed block's solution, and zero for the others.",
            blocks([partition.Sigma11, partition.Sigma21.T], [partition.Sigma21, partition.Sigma22])
            @ stack(partition.Sigma11.I @ (x1 - mu1), Zero(n2, 1)),
            stack(x1 - mu1, partition.conditional.mean - mu2),
        ),
    ],
    results={"mean": linear.posterior.mean, "cov": linear.posterior.cov},
    operations=["LinearGaussian.posterior", "LRDMvNormal.latent"],
    uses=[linear.POSTERIOR],
)

DERIVATIONS = [ZERO_WEIGHT, FACTOR_COVARIANCE, EXPECTED_SCATTER, CONDITIONAL_SAMPLING, MEASUREMENT]
