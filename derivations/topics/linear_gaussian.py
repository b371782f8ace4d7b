r"""The linear-Gaussian model

The state is $x \sim \mathcal{N}(\mu, \Sigma)$ and the measurement
$y \mid x \sim \mathcal{N}(Ax + b, \Psi)$.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Identity,
    LogDet,
    Trace,
    Zero,
    blocks,
    named,
    positive_definite,
    root,
    stack,
    vector,
)
from .density import gaussian, log_density
from .geometry import A, b
from .notation import (
    NORMALIZATION_FACT,
    POSITIVE_DEFINITE_FACT,
    L,
    Normal,
    Sigma,
    m,
    mu,
    n,
    prove_determinant_lemma,
    x,
)
from .partition import COMPLETE_SQUARE

y, Psi = vector("y", m), positive_definite("Psi", m)
v = named("v", stack(x, y))
measurement = Normal(A @ x + b, Psi)
log_likelihood = named(r"\log p(y \mid x)", measurement.logpdf(y))

P = named("P", blocks([Sigma.I + A.T @ Psi.I @ A, -(A.T @ Psi.I)], [-(Psi.I @ A), Psi.I]))
h = named("h", stack(Sigma.I @ mu - A.T @ Psi.I @ b, Psi.I @ b))
predictive = Normal(named(r"\mu_y", A @ mu + b), named(r"\Sigma_y", Psi + A @ Sigma @ A.T))
joint = Normal(
    named(r"\mu_v", stack(mu, predictive.mean)),
    named(r"\Sigma_v", blocks([Sigma, Sigma @ A.T], [A @ Sigma, predictive.cov])),
)
log_joint = named(r"\log p(x, y)", joint.logpdf(v))
log_evidence = named(r"\log p(y)", predictive.logpdf(y))

innovation = named("e", y - predictive.mean)
posterior_precision = named(r"\Lambda", Sigma.I + A.T @ Psi.I @ A)
posterior_cov = named(r"\Sigma_{x|y}", posterior_precision.I)
posterior = Normal(
    named(r"\mu_{x|y}", mu + posterior_cov @ A.T @ Psi.I @ innovation), posterior_cov
)
log_posterior = named(r"\log p(x \mid y)", posterior.logpdf(x))
K = named("K", Sigma @ A.T @ predictive.cov.I)

L_Psi = root(r"L_\Psi", Psi)
joint_root = blocks([L, Zero(n, m)], [A @ L, L_Psi])
W = named("W", L_Psi.I)
G = named("G", W @ A @ L)
M = named("M", Identity(n) + G.T @ G)

PRECISION_BLOCKS = Derivation(
    "linear-gaussian-precision",
    "The precision of the joint",
    r"$\log p(x) + \log p(y \mid x)$ is quadratic in the stacked vector $v$, so the joint is "
    "Gaussian with precision $P$ and mean $P^{-1}h$.",
    [
        Step(
            "Expand the prior's squared distance.",
            gaussian.squared_mahalanobis(x),
            Trace(x.T @ Sigma.I @ x - 2 * (x.T @ Sigma.I @ mu) + mu.T @ Sigma.I @ mu),
        ),
        Step(
            "Expand the measurement's squared distance, in which every $x$ is multiplied by $A$.",
            measurement.squared_mahalanobis(y),
            Trace(
                x.T @ A.T @ Psi.I @ A @ x
                - 2 * ((y - b).T @ Psi.I @ A @ x)
                + (y - b).T @ Psi.I @ (y - b)
            ),
        ),
        Step(
            "Add them, and sort the terms by degree.",
            gaussian.squared_mahalanobis(x) + measurement.squared_mahalanobis(y),
            Trace(
                x.T @ (Sigma.I + A.T @ Psi.I @ A) @ x
                - 2 * (y.T @ Psi.I @ A @ x)
                + y.T @ Psi.I @ y
                - 2 * (h.T @ v)
                + mu.T @ Sigma.I @ mu
                + b.T @ Psi.I @ b
            ),
            Trace(v.T @ P @ v - 2 * (h.T @ v) + mu.T @ Sigma.I @ mu + b.T @ Psi.I @ b),
        ),
    ],
    results={"precision": P, "linear_term": h},
    operations=["LinearGaussian.joint"],
    uses=[COMPLETE_SQUARE],
)

JOINT = Derivation(
    "linear-gaussian-joint",
    "The mean, covariance and square root of the joint",
    r"The joint has mean $(\mu, A\mu + b)$ and covariance $\Sigma_v$. Its square root is "
    "assembled from those of the prior and the noise, with no new factorisation.",
    [
        Step("The product of these two matrices is the identity.", P.I, joint.cov),
        Step("So the precision is the inverse of the covariance.", joint.cov.I, P),
        Step("The offset cancels from the first half of the mean.", P.I @ h, joint.mean),
        Step("The square root is block triangular.", joint.cov, joint_root @ joint_root.T),
        Step(
            "That gives the determinant.",
            LogDet(joint.cov),
            LogDet(joint_root @ joint_root.T),
            LogDet(Sigma) + LogDet(Psi),
        ),
        Step("So the constants agree as well.", log_joint, log_density + log_likelihood),
    ],
    results={"mean": joint.mean, "cov": joint.cov, "root": joint_root, "logpdf": log_joint},
    operations=["LinearGaussian", "LinearGaussian.joint"],
    uses=[PRECISION_BLOCKS],
    cites=[POSITIVE_DEFINITE_FACT],
)

delta = named(r"\delta", x - mu)
information_vector = named("g", A.T @ Psi.I @ innovation)
terms_in_x = delta.T @ posterior_precision @ delta - 2 * (delta.T @ information_vector)
evidence_precision = Psi.I - Psi.I @ A @ posterior_cov @ A.T @ Psi.I
residual = innovation - A @ delta
q = named("q", gaussian.squared_mahalanobis(x) + measurement.squared_mahalanobis(y))

POSTERIOR = Derivation(
    "linear-gaussian-posterior",
    "Bayes' rule: the evidence and the posterior",
    r"The evidence is $\mathcal{N}(y; \mu_y, \Sigma_y)$ and the posterior "
    r"$\mathcal{N}(\mu_{x|y}, \Sigma_{x|y})$. Precisions add. The equivalent form with the gain "
    "$K$ subtracts, and in floating point it suffers catastrophic cancellation when the "
    "measurement is much more precise than the prior.",
    [
        Step(
            "Centre the state on its prior mean, and $y$ on its predicted mean.",
            y - (A @ x + b),
            y - (A @ mu + b) - A @ (x - mu),
            residual,
        ),
        Step(
            "Prior times likelihood has two squared distances in its exponent. Expand the "
            r"second, and collect the terms in $\delta$.",
            q,
            Trace(delta.T @ Sigma.I @ delta + residual.T @ Psi.I @ residual),
            Trace(
                delta.T @ Sigma.I @ delta
                + delta.T @ A.T @ Psi.I @ A @ delta
                - 2 * (delta.T @ information_vector)
                + innovation.T @ Psi.I @ innovation
            ),
            Trace(terms_in_x + innovation.T @ Psi.I @ innovation),
        ),
        Step(
            r"A square about $\mu_{x|y}$ has the same terms in $\delta$, since $\Lambda$ cancels "
            "its inverse, and one additional term.",
            posterior.squared_mahalanobis(x),
            Trace(
                (delta - posterior_precision.I @ information_vector).T
                @ posterior_precision
                @ (delta - posterior_precision.I @ information_vector)
            ),
            Trace(terms_in_x + information_vector.T @ posterior_precision.I @ information_vector),
        ),
        Step(
            "The remainder is a quadratic form in the innovation $e$ alone.",
            q - posterior.squared_mahalanobis(x),
            Trace(
                innovation.T @ Psi.I @ innovation
                - information_vector.T @ posterior_precision.I @ information_vector
            ),
            Trace(innovation.T @ evidence_precision @ innovation),
        ),
        Step(
            r"To identify its matrix, multiply $\Psi^{-1}A$ by $\Sigma_y$.",
            predictive.cov @ Psi.I @ A,
            A + A @ Sigma @ A.T @ Psi.I @ A,
            A @ Sigma @ posterior_precision,
        ),
        Step(
            r"In the product of that matrix with $\Sigma_y$, $\Lambda$ then cancels its inverse, "
            "and two further terms cancel.",
            predictive.cov @ evidence_precision,
            Identity(m)
            + A @ Sigma @ A.T @ Psi.I
            - A @ Sigma @ posterior_precision @ posterior_cov @ A.T @ Psi.I,
            Identity(m),
        ),
        Step("So it is the evidence's precision.", predictive.cov.I, evidence_precision),
        Step(
            r"Step 5 also gives the gain: multiply its transpose by $\Sigma_{x|y}$ on the left and "
            r"by $\Sigma_y^{-1}$ on the right.",
            posterior_cov @ A.T @ Psi.I,
            K,
        ),
        Step("That gives the gain form of the mean.", posterior.mean, mu + K @ innovation),
        Step(
            r"For the covariance, write $A^\top\Psi^{-1}A$ as $\Lambda - \Sigma^{-1}$.",
            Sigma - K @ A @ Sigma,
            Sigma - posterior_cov @ (posterior_precision - Sigma.I) @ Sigma,
            Sigma - Sigma + posterior_cov,
            posterior_cov,
        ),
        prove_determinant_lemma(
            predictive.cov, Psi, A, Sigma @ A.T, Identity(n) + Sigma @ A.T @ Psi.I @ A
        ),
        Step(
            "The last determinant is the ratio of the prior's determinant to the posterior's.",
            LogDet(Identity(n) + Sigma @ A.T @ Psi.I @ A),
            LogDet(Sigma @ posterior_precision),
            LogDet(Sigma) - LogDet(posterior_cov),
        ),
        Step(
            "Distances and determinants now both regroup, so the joint factorises into the "
            "evidence and the posterior. The second factor is a Gaussian in $x$, so integrating "
            "over $x$ leaves the first.",
            log_density + log_likelihood,
            log_evidence + log_posterior,
        ),
    ],
    results={
        "mean": posterior.mean,
        "cov": posterior.cov,
        "logpdf": log_posterior,
        "predicted_mean": predictive.mean,
        "predicted_cov": predictive.cov,
        "log_evidence": log_evidence,
        "gain": K,
    },
    known_as=["Bayes' rule", "Kalman update", "Kalman gain"],
    operations=["LinearGaussian.predict", "LinearGaussian.posterior"],
    cites=[NORMALIZATION_FACT],
)

root_cov = L @ M.I @ L.T
root_mean = mu + L @ M.I @ G.T @ W @ innovation

POSTERIOR_ROOT = Derivation(
    "linear-gaussian-root",
    "The posterior in square-root form",
    "In coordinates that whiten both the prior and the noise, the posterior precision is "
    r"$I + G^\top G$. No covariance is subtracted from another, and $\Sigma$ is not inverted.",
    [
        Step("$W$ whitens the noise. Nothing else about it is used.", W.T @ W, Psi.I),
        Step("Whiten the posterior precision.", L.T @ posterior_precision @ L, M),
        Step("Invert it.", posterior_cov, root_cov),
        Step("Substitute in the mean.", posterior.mean, root_mean),
    ],
    results={"mean": root_mean, "cov": root_cov},
    known_as=["square-root filter"],
    operations=["LinearGaussian.posterior"],
    cites=[POSITIVE_DEFINITE_FACT],
)

B = named("B", A @ L)
C = root("C", predictive.cov)
V = named("V", C + L_Psi)
whitened_gain = named("X", L @ B.T @ C.I.T)
corrected_root = named("R", L - whitened_gain @ V.I @ B)
corrected_mean = mu + whitened_gain @ C.I @ innovation

POSTERIOR_CORRECTION = Derivation(
    "linear-gaussian-correction",
    "The posterior's square root as a low-rank correction",
    "A square root of the posterior covariance differs from any square root of the prior "
    r"covariance by a matrix of rank $m$, so only $m \times m$ matrices are factorised. "
    "Cancellation in the correction grows with the precision of the measurement.",
    [
        Step(
            "The signal's covariance is a difference of two squares.",
            B @ B.T,
            C @ C.T - L_Psi @ L_Psi.T,
            C @ V.T + V @ C.T - V @ V.T,
        ),
        Step(
            "Multiply by the inverse of $V$ on both sides.",
            V.I @ B @ B.T @ V.I.T,
            V.I @ C + C.T @ V.I.T - Identity(m),
        ),
        Step(
            "So the terms with $V$ cancel from the square of $R$, which leaves the gain form.",
            corrected_root @ corrected_root.T,
            Sigma - whitened_gain @ whitened_gain.T,
            Sigma - K @ A @ Sigma,
            posterior_cov,
        ),
        Step("The same factors give the gain.", posterior.mean, corrected_mean),
    ],
    results={"mean": corrected_mean, "cov": corrected_root @ corrected_root.T},
    operations=["LinearGaussian.posterior"],
    uses=[POSTERIOR],
    cites=[POSITIVE_DEFINITE_FACT],
)

DERIVATIONS = [PRECISION_BLOCKS, JOINT, POSTERIOR, POSTERIOR_ROOT, POSTERIOR_CORRECTION]
