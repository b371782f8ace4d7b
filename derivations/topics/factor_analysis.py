r"""Factor analysis

The M-step for a low-rank component increases $\ell$, the mean log-density under
$\Sigma = FF^\top + D$ of centred samples whose covariance is $S$.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Diag,
    DirectionalDerivative,
    Expectation,
    Expr,
    Identity,
    Kind,
    LogDet,
    Sqrt,
    Trace,
    diagonal,
    matrix,
    named,
    outer,
    sizes,
    vector,
)
from . import notation
from .estimation import MAXIMUM_LIKELIHOOD
from .low_rank import LATENT, WOODBURY, D, F, LowRank, M, Sigma, T, beta, delta, zeta
from .notation import LOG_INEQUALITY, create_centered_normal, mu, n, prove_determinant_lemma, r

S = matrix("S", n, n, Kind.SYMMETRIC)
SEMIDEFINITE_FACT = (
    r"If $S$ is positive semidefinite, as a covariance is, so is $B^\top S B$ for every $B$."
)


def compute_mean_log_likelihood(cov: Expr, scatter: Expr = S) -> Expr:
    """Return the mean log-density under N(0, `cov`) of samples with second moment `scatter`."""
    return create_centered_normal(cov).average_logpdf(create_centered_normal(scatter))


log_likelihood = named(r"\ell", compute_mean_log_likelihood(Sigma))
gradient = named(r"\Gamma", Sigma.I @ S @ Sigma.I - Sigma.I)
E, Delta = matrix("E", n, r), diagonal("Delta", n)
factor_gradient = named(r"\nabla_F", gradient @ F)
diag_gradient = named(r"\nabla_D", Diag(gradient / 2))

V = matrix("V", n, r)
scores = named("z", beta @ delta + T @ zeta)
score_second_moment = M.I + beta @ outer(delta) @ beta.T
C_delta_z, C_zz = named(r"C_{\delta z}", S @ beta.T), named("C_{zz}", M.I + beta @ S @ beta.T)
residual_moment = named("R_V", S - V @ C_delta_z.T - C_delta_z @ V.T + V @ C_zz @ V.T)
em_factor = named("F_{EM}", C_delta_z @ C_zz.I)
min_residual_moment = S - em_factor @ C_delta_z.T
em_diag = named("D_{EM}", Diag(min_residual_moment))
completed_square = (V - em_factor) @ C_zz @ (V - em_factor).T

EM_UPDATE = Derivation(
    "factor-em",
    "The standard EM update",
    "EM treats the factor scores $z$ as missing data. It takes their posterior under the current "
    r"$F$ and $D$, and regresses the centred samples $\delta$ on them. Each iteration is cheap "
    "but convergence is slow, so the library uses the faster updates that follow on this page. "
    "Both have the same fixed points.",
    [
        Step(
            "E-step: a sample's factor scores have this posterior mean.",
            Expectation(scores),
            beta @ delta,
        ),
        Step(
            "Their second moment adds the posterior covariance.",
            Expectation(outer(scores)),
            T @ Expectation(outer(zeta)) @ T.T + outer(beta @ delta),
            score_second_moment,
        ),
        Step(
            r"Under a new factor $V$ the noise is $\delta - Vz$. Its second moment is linear in "
            r"$\delta\delta^\top$, so the mean over the samples replaces that by $S$ and gives "
            "$R_V$.",
            Expectation(outer(delta - V @ scores)),
            outer(delta)
            - V @ beta @ outer(delta)
            - outer(delta) @ beta.T @ V.T
            + V @ score_second_moment @ V.T,
        ),
        Step(
            "M-step: complete the square in $V$. In its other terms $C_{zz}$ cancels its inverse.",
            completed_square,
            V @ C_zz @ V.T - V @ C_delta_z.T - C_delta_z @ V.T + em_factor @ C_delta_z.T,
        ),
        Step(
            "So $V = F_{EM}$ minimises every noise variance.",
            residual_moment,
            min_residual_moment + completed_square,
        ),
        Step(
            r"The likelihood of a diagonal covariance $\Delta$ depends only on those variances, "
            "so they are its maximum-likelihood value.",
            compute_mean_log_likelihood(Delta, min_residual_moment),
            compute_mean_log_likelihood(Delta, em_diag),
        ),
        Step(
            r"The factor is unchanged only if $S\Sigma^{-1}F = F$, as at a stationary point.",
            (em_factor - F) @ C_zz,
            (Identity(n) - F @ beta) @ (S @ Sigma.I @ F - F),
        ),
    ],
    results={"factor": em_factor, "diag": em_diag},
    known_as=["EM for factor analysis"],
    uses=[LATENT, MAXIMUM_LIKELIHOOD],
    cites=[SEMIDEFINITE_FACT],
)

STATIONARITY = Derivation(
    "factor-gradients",
    "The gradients of the likelihood",
    r"The gradient in $F$ is $\Gamma F$, and in $D$ half the diagonal of $\Gamma$. Both vanish at "
    "a maximum whose diagonal is positive.",
    [
        Step(
            "Differentiate with respect to $F$ in any direction $E$.",
            DirectionalDerivative(log_likelihood, F, E),
            Trace(E.T @ factor_gradient),
        ),
        Step(
            r"Differentiate with respect to $D$ in a diagonal direction $\Delta$.",
            DirectionalDerivative(log_likelihood, D, Delta),
            Trace(Delta @ diag_gradient),
        ),
        Step(
            r"So $F$ is stationary when $S\Sigma^{-1}F = F$.",
            Sigma @ gradient @ F,
            S @ Sigma.I @ F - F,
        ),
    ],
    results={"factor_gradient": factor_gradient, "diag_gradient": diag_gradient},
    definitions={"log_likelihood": log_likelihood},
    operations=["MixtureEstimator.fit", "FactorEM"],
)

U, Lambda = matrix("U", n, r, Kind.ORTHONORMAL), diagonal("Lambda", r)
complement_projector = named(r"\Pi", Identity(n) - U @ U.T)
whitened_scatter = named(
    r"\tilde S",
    U @ Lambda @ U.T
    + complement_projector @ matrix("G", n, n, Kind.SYMMETRIC) @ complement_projector,
)
scatter = named("S", Sqrt(D) @ whitened_scatter @ Sqrt(D))
stationary = LowRank(mu, named("F", Sqrt(D) @ U @ Sqrt(Lambda - Identity(r))), D)

EIGEN_FACTOR = Derivation(
    "factor-given-diagonal",
    "The stationary factor for a given diagonal",
    r"Let $(U, \Lambda)$ be eigenpairs of the whitened covariance $\tilde S$, with eigenvalues "
    r"above one. Then $F = D^{1/2}U(\Lambda - I)^{1/2}$ is stationary. The arbitrary $G$ makes "
    r"$\tilde S$ any symmetric matrix with those eigenpairs.",
    [
        Step("These are eigenpairs.", whitened_scatter @ U, U @ Lambda),
        Step("At this factor, $M$ is the matrix of eigenvalues.", stationary.M, Lambda),
        stationary.prove_inverse(),
        Step(
            "The condition for a stationary factor holds.",
            scatter @ stationary.cov.I @ stationary.factor,
            stationary.factor,
        ),
        stationary.prove_determinant(),
        Step(
            r"Each pair adds $(\lambda - 1 - \log\lambda)/2$ to the log-likelihood. That "
            r"increases with $\lambda$, so among these stationary points the leading eigenpairs "
            "maximise it.",
            compute_mean_log_likelihood(stationary.cov, scatter)
            - compute_mean_log_likelihood(D, scatter),
            (Trace(Lambda) - r - LogDet(Lambda)) / 2,
        ),
    ],
    results={"factor": stationary.factor, "cov": stationary.cov},
    definitions={"scatter": scatter},
    operations=["MixtureEstimator.fit", "FactorEM"],
    uses=[STATIONARITY],
)


def compute_nystrom(test_matrix: Expr) -> Expr:
    """Return the Nystrom approximation of `S` from its product with `test_matrix`."""
    return S @ test_matrix @ (test_matrix.T @ S @ test_matrix).I @ test_matrix.T @ S


def compute_explained_term(covariance: Expr) -> Expr:
    """Return the term that the Woodbury identity subtracts from tr(Sigma^-1 `covariance`)."""
    return Trace(M.I @ F.T @ D.I @ covariance @ D.I @ F)


W = matrix("W", n, sizes("k"))
approximation = named(r"\hat S", compute_nystrom(W))
residual_projector = named("B", Identity(n) - W @ (W.T @ S @ W).I @ W.T @ S)
diagonal_term = create_centered_normal(Sigma).logpdf_at_distance(Trace(D.I @ S))
lower_bound = named(r"\hat\ell", diagonal_term + compute_explained_term(approximation) / 2)
projected_factor = residual_projector @ D.I @ F @ T

NYSTROM = Derivation(
    "nystrom-minorant",
    "One product with the covariance gives a lower bound",
    r"The Nyström matrix $\hat S$ needs only $SW$. Using it in the explained term gives a lower "
    r"bound $\hat\ell$ on $\ell$ for every $F$ and $D$, which is tight where $D^{-1}F = W$. So a "
    r"step from there that increases $\hat\ell$ increases $\ell$.",
    [
        Step("The approximation agrees with $S$ on the test matrix $W$.", approximation @ W, S @ W),
        Step(
            "Its error is positive semidefinite.",
            S - approximation,
            residual_projector.T @ S @ residual_projector,
        ),
        Step(
            "By the Woodbury identity, one term of the trace is the variance that $F$ explains.",
            log_likelihood,
            diagonal_term + compute_explained_term(S) / 2,
        ),
        Step(
            "The log-likelihood minus the bound is non-negative.",
            log_likelihood - lower_bound,
            Trace(projected_factor.T @ S @ projected_factor) / 2,
        ),
        Step(
            "The bound is tight when the test matrix is $D^{-1}F$.",
            compute_explained_term(compute_nystrom(D.I @ F)),
            compute_explained_term(S),
        ),
    ],
    results={"nystrom": approximation, "bound": lower_bound, "log_likelihood": log_likelihood},
    operations=["MixtureEstimator.fit", "FactorEM"],
    uses=[WOODBURY],
    cites=[SEMIDEFINITE_FACT],
)

residual_map = Identity(n) - F @ beta
residual_scatter = named("R", residual_map @ S @ residual_map.T + F @ M.I @ F.T)
updated_diag = named("D_+", Diag(S - 2 * (F @ beta @ S) + F @ (M.I + beta @ S @ beta.T) @ F.T))
stationarity_residual = named("Z", S @ Sigma.I @ F - F)

DIAGONAL_UPDATE = Derivation(
    "factor-diagonal-update",
    "The EM update of the diagonal",
    r"Under the posterior of the scores, $\delta - Fz$ has second moment $R$, averaged over the "
    "samples. The diagonal $D_+$ that maximises the likelihood for $R$ is a scaled gradient "
    r"step, and at a stationary factor it is the diagonal of $S - FF^\top$.",
    [
        Step(
            r"The likelihood of a diagonal covariance $\Delta$ depends only on the diagonal of "
            "$R$, so that is its maximum-likelihood value.",
            compute_mean_log_likelihood(Delta, residual_scatter),
            compute_mean_log_likelihood(Delta, Diag(residual_scatter)),
        ),
        Step("Multiply out.", Diag(residual_scatter), updated_diag),
        Step("The residual map is a scaled precision.", residual_map, D @ Sigma.I),
        Step("So the update follows the gradient.", updated_diag, D + D @ D @ Diag(gradient)),
        Step(
            "The last term vanishes at a stationary factor, where $Z = 0$.",
            updated_diag,
            Diag(S - outer(F))
            + Diag(F @ beta @ stationarity_residual @ F.T - 2 * (stationarity_residual @ F.T)),
        ),
    ],
    results={"diag": updated_diag, "stationary_diag": Diag(S - outer(F))},
    operations=["MixtureEstimator.fit", "FactorEM"],
    uses=[LATENT, MAXIMUM_LIKELIHOOD],
)

current_cov, e, t = notation.Sigma, vector("e", n), sp.Symbol("t", real=True)
p = named("p", Trace(e.T @ current_cov.I @ e))
q = named("q", Trace(e.T @ current_cov.I @ S @ current_cov.I @ e))
perturbed_cov = named(r"\Sigma_t", current_cov + t * outer(e))
optimal_step = named(r"\hat t", (q - p) / p**2)
ratio = named("s", q / (p * (1 + t * p)))


def compute_improvement(step: Expr) -> Expr:
    """Return the increase in mean log-density from adding `step` to one diagonal entry."""
    return (step * q / (1 + step * p) - sp.log(1 + step * p)) / 2


max_improvement = named("g", compute_improvement(optimal_step))

COORDINATE = Derivation(
    "factor-coordinate-optimum",
    "The optimal value of one diagonal entry",
    r"Adding $t$ to $D_i$ adds $tee^\top$ to $\Sigma$, with $e$ the $i$th coordinate vector. If "
    r"$q > 0$, then among all $t$ with $1 + tp > 0$ the likelihood is maximised at $\hat t$.",
    [
        Step(
            r"The product of this matrix with $\Sigma_t$ is the identity.",
            perturbed_cov.I,
            current_cov.I - t / (1 + t * p) * (current_cov.I @ outer(e) @ current_cov.I),
        ),
        prove_determinant_lemma(perturbed_cov, current_cov, t * e, e.T, (1 + t * p) * Identity(1)),
        Step(
            "The change in log-likelihood depends only on $p$ and $q$.",
            compute_mean_log_likelihood(perturbed_cov) - compute_mean_log_likelihood(current_cov),
            compute_improvement(t),
        ),
        Step(
            r"The step $\hat t$ is optimal: the difference from any other step is non-negative, "
            "and zero only at $s = 1$.",
            max_improvement - compute_improvement(t),
            (ratio - 1 - sp.log(ratio)) / 2,
        ),
    ],
    results={"step": optimal_step, "improvement": max_improvement},
    operations=["MixtureEstimator.fit", "FactorEM"],
    cites=[LOG_INEQUALITY],
)

DERIVATIONS = [EM_UPDATE, STATIONARITY, EIGEN_FACTOR, NYSTROM, DIAGONAL_UPDATE, COORDINATE]
