"""Entropy and KL divergence

Both are expectations of a log-density, so both follow from that of a quadratic form.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Expectation,
    Expr,
    LogDet,
    Trace,
    diagonal,
    matrix,
    named,
    positive_definite,
    root,
    sizes,
    squared_norm,
    vector,
)
from .density import MOMENTS, gaussian, random_vector
from .low_rank import DETERMINANT, D, LowRank, M, model
from .notation import LOG_2PI, Normal, Sigma, epsilon, n


def compute_expected_logpdf(normal: Normal, variate: Expr) -> Expr:
    """Return the expectation of the log-density of `normal` at the random vector `variate`."""
    offset = variate - normal.mean
    return normal.logpdf_at_distance(Trace(Expectation(offset.T @ normal.cov.I @ offset)))


ENTROPY = Derivation(
    "entropy",
    "Entropy",
    "The entropy, in nats, depends on the covariance only through its determinant.",
    [
        Step(
            "The squared distance of a sample has mean $n$.",
            Trace(
                Expectation(
                    (random_vector - gaussian.mean).T @ Sigma.I @ (random_vector - gaussian.mean)
                )
            ),
            Trace(Expectation(epsilon.T @ epsilon)),
            n,
        ),
        Step(
            "The entropy is minus the mean log-density.",
            -compute_expected_logpdf(gaussian, random_vector),
            gaussian.entropy(),
        ),
    ],
    results={"entropy": gaussian.entropy()},
    operations=["Gaussian.entropy"],
    uses=[MOMENTS],
)

p = Normal(vector("mu_p", n), positive_definite("Sigma_p", n))
q = Normal(vector("mu_q", n), positive_definite("Sigma_q", n))
L_p, L_q = root("L_p", p.cov), root("L_q", q.cov)
X_p = named("X", p.mean + L_p @ epsilon)

KL = Derivation(
    "kl-divergence",
    "The Kullback-Leibler divergence",
    r"$\mathrm{KL}(p \,\|\, q)$ is the mean of $\log p - \log q$ under $p$.",
    [
        Step(
            "The mean of a quadratic form is a trace plus its value at the mean.",
            Trace(Expectation((X_p - q.mean).T @ q.cov.I @ (X_p - q.mean))),
            Trace(q.cov.I @ p.cov) + q.squared_mahalanobis(p.mean),
        ),
        Step(
            "Subtract the mean log-densities, then write the result with square roots.",
            compute_expected_logpdf(p, X_p) - compute_expected_logpdf(q, X_p),
            p.kl(q),
            (squared_norm(L_q.I @ L_p) + squared_norm(L_q.I @ (p.mean - q.mean)) - n) / 2
            + LogDet(L_q)
            - LogDet(L_p),
        ),
    ],
    results={"kl": p.kl(q)},
    known_as=["relative entropy"],
    operations=["kl_divergence"],
    uses=[MOMENTS],
)

low_rank_entropy = (n * (1 + LOG_2PI) + LogDet(D) + LogDet(M)) / 2

LOW_RANK_ENTROPY = Derivation(
    "low-rank-entropy",
    "Entropy at low rank",
    "The entropy of a low-rank Gaussian costs $O(nr^2)$.",
    [Step("Apply the determinant lemma.", model.normal.entropy(), low_rank_entropy)],
    results={"entropy": low_rank_entropy},
    operations=["Gaussian.entropy"],
    uses=[ENTROPY, DETERMINANT],
)

r_p, r_q = sizes("r_p r_q")
F_p = matrix("F_p", n, r_p)
F_q = matrix("F_q", n, r_q)
D_p = diagonal("D_p", n)
D_q = diagonal("D_q", n)
low_rank_p, low_rank_q = LowRank(p.mean, F_p, D_p, "p"), LowRank(q.mean, F_q, D_q, "q")
B = named("B", D_q.I @ F_q @ low_rank_q.T)
mean_difference = named(r"\delta", p.mean - q.mean)
trace_term = named(
    "t",
    Trace(D_q.I @ D_p)
    - Trace(B.T @ D_p @ B)
    + Trace(F_p.T @ D_q.I @ F_p)
    - squared_norm(B.T @ F_p),
)
distance_term = named(
    "d", Trace(mean_difference.T @ D_q.I @ mean_difference) - squared_norm(B.T @ mean_difference)
)
low_rank_kl = (
    trace_term
    + distance_term
    - n
    + LogDet(D_q)
    + LogDet(low_rank_q.M)
    - LogDet(D_p)
    - LogDet(low_rank_p.M)
) / 2

LOW_RANK_KL = Derivation(
    "low-rank-kl",
    "The KL divergence at low rank",
    r"Between two low-rank Gaussians, of any two ranks, no $n \times n$ matrix is needed and the "
    "cost is $O(nr^2)$.",
    [
        low_rank_q.prove_inverse(),
        low_rank_p.prove_determinant(),
        low_rank_q.prove_determinant(),
        Step(
            "The trace is a weighted diagonal of the precision of $q$, plus the squared distances "
            "of the columns of $F_p$.",
            Trace(low_rank_q.cov.I @ low_rank_p.cov),
            Trace(low_rank_q.cov.I @ D_p) + Trace(F_p.T @ low_rank_q.cov.I @ F_p),
            trace_term,
        ),
        Step("Collect the terms.", low_rank_p.normal.kl(low_rank_q.normal), low_rank_kl),
    ],
    results={"kl": low_rank_p.normal.kl(low_rank_q.normal), "low_rank_form": low_rank_kl},
    operations=["kl_divergence"],
    uses=[KL],
)

DERIVATIONS = [ENTROPY, KL, LOW_RANK_ENTROPY, LOW_RANK_KL]
