r"""Spiked covariances

A high-dimensional posterior is not of the form $FF^\top + D$. It is stored as a scaled identity
that is replaced, on the span of a few orthonormal columns $U$, by a small dense covariance $C$,
the *core*.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Expr,
    Identity,
    Kind,
    LogDet,
    Trace,
    diagonal,
    matrix,
    named,
    outer,
    positive_definite,
    root,
    sizes,
)
from .linear_gaussian import Psi
from .notation import POSITIVE_DEFINITE_FACT, m, n, n1, prove_determinant_lemma, r

k = sizes("k")
S, U, C = diagonal("S", n), matrix("U", n, k, Kind.ORTHONORMAL), positive_definite("C", k)


def embed_core(core: Expr) -> Expr:
    """Return the matrix that acts as `core` on the span of `U`, and as the identity elsewhere."""
    return Identity(n) - U @ U.T + U @ core @ U.T


K = named("K", embed_core(C))
Sigma = named(r"\Sigma", S @ K @ S)
precision = S.I @ embed_core(C.I) @ S.I
square_root = named("L", S @ embed_core(root("R", C)))
B = matrix("B", k, r)

STRUCTURE = Derivation(
    "spiked-structure",
    "Inverse, determinant and square root",
    "The inverse, the determinant and a square root of a spiked covariance need only those of "
    "$C$. A low-rank Gaussian is a special case.",
    [
        Step(
            "The span of $U$ and its orthogonal complement are invariant, so invert on each.",
            K.I,
            embed_core(C.I),
        ),
        Step("Then undo the scaling.", Sigma.I, precision),
        prove_determinant_lemma(K, Identity(n), U, (C - Identity(k)) @ U.T, C),
        Step("The scaling enters twice.", LogDet(Sigma), 2 * LogDet(S) + LogDet(C)),
        Step(r"A square root of $C$ gives a square root of $\Sigma$.", outer(square_root), Sigma),
        Step(
            r"With $D = S^2$ and $F = SUB$, the covariance $FF^\top + D$ is spiked.",
            outer(S @ U @ B) + S @ S,
            S @ embed_core(Identity(k) + outer(B)) @ S,
        ),
    ],
    results={
        "cov": Sigma,
        "precision": precision,
        "logdet": 2 * LogDet(S) + LogDet(C),
        "root": square_root,
    },
    operations=[
        "LinearGaussian.posterior",
        "Gaussian.cov",
        "Gaussian.precision",
        "Gaussian.logdet",
    ],
    cites=[POSITIVE_DEFINITE_FACT],
)

H = matrix("H", m, k)
A = named("A", H @ U.T @ S.I)
posterior_core = named("C_+", (C.I + H.T @ Psi.I @ H).I)
posterior_cov = named(r"\Sigma_+", S @ embed_core(posterior_core) @ S)
gain = S @ U @ posterior_core @ H.T @ Psi.I

UPDATE = Derivation(
    "spiked-update",
    "A measurement updates only the core",
    r"If the rows of $AS$ lie in the span of $U$, then $AS = HU^\top$ for some $H$, and the "
    "posterior is spiked with the same $S$ and $U$. Its core is the posterior of the reduced "
    r"model with prior covariance $C$, map $H$ and noise $\Psi$.",
    [
        Step(
            "Precisions add, and the measurement's lies within the span.",
            Sigma.I + A.T @ Psi.I @ A,
            S.I @ embed_core(C.I + H.T @ Psi.I @ H) @ S.I,
        ),
        Step("So only the core needs inverting.", (Sigma.I + A.T @ Psi.I @ A).I, posterior_cov),
        Step(
            "The gain, which updates the mean, follows from that of the reduced model.",
            posterior_cov @ A.T @ Psi.I,
            gain,
        ),
        Step(
            "So does the covariance of the measurement.", A @ Sigma @ A.T + Psi, H @ C @ H.T + Psi
        ),
    ],
    results={"core": posterior_core, "cov": posterior_cov, "gain": gain},
    definitions={"A": A},
    operations=["LinearGaussian.posterior", "LinearGaussian.predict"],
    uses=[STRUCTURE],
)

j = sizes("j")
Q, T = matrix("Q", n1, j, Kind.ORTHONORMAL), matrix("T", j, k)
U1, S1 = named("U_1", Q @ T), diagonal("S1", n1)
marginal_core = named("C_1", Identity(j) - outer(T) + T @ C @ T.T)
marginal_cov = S1 @ (Identity(n1) - outer(Q) + Q @ marginal_core @ Q.T) @ S1

MARGINAL = Derivation(
    "spiked-marginal",
    "Marginals stay spiked",
    "A marginal keeps the rows $U_1$ of $U$ and the entries $S_1$ of $S$. Those rows are no longer "
    "orthonormal, but their QR factors $Q$ and $T$ give a new basis and core.",
    [
        Step(
            "Move $T$ from the basis into the core.",
            S1 @ (Identity(n1) - outer(U1) + U1 @ C @ U1.T) @ S1,
            marginal_cov,
        )
    ],
    results={"cov": marginal_cov},
    operations=["Distribution.marginal"],
)

S_q, C_q = diagonal("S_q", n), positive_definite("C_q", j)
U_q = matrix("U_q", n, j, Kind.ORTHONORMAL)
complement_projector = named(r"\Pi", Identity(n) - outer(U))
complement_projector_q = named(r"\Pi_q", Identity(n) - outer(U_q))
scale_ratio, subspace_precision_q = named("W", S_q.I @ S), U_q @ C_q.I @ U_q.T
Sigma_q = named(r"\Sigma_q", S_q @ (complement_projector_q + U_q @ C_q @ U_q.T) @ S_q)
relative_trace = (
    Trace(Sigma_q.I @ S @ U @ C @ U.T @ S)
    + Trace(subspace_precision_q @ scale_ratio @ complement_projector @ scale_ratio)
    + Trace(scale_ratio @ complement_projector_q @ scale_ratio)
    - Trace(U.T @ scale_ratio @ complement_projector_q @ scale_ratio @ U)
)

TRACE = Derivation(
    "spiked-trace",
    "The trace in the KL divergence",
    "For two spiked covariances with any scales and subspaces, "
    r"$\operatorname{tr}(\Sigma_q^{-1}\Sigma)$ needs only products with the two bases and the "
    r"diagonal of $\Pi_q$.",
    [
        Step(
            "Invert on each subspace.",
            Sigma_q.I,
            S_q.I @ (complement_projector_q + subspace_precision_q) @ S_q.I,
        ),
        Step(
            "Split each matrix into its parts inside and outside its subspace.",
            Trace(Sigma_q.I @ Sigma),
            relative_trace,
        ),
    ],
    results={"trace": relative_trace},
    operations=["kl_divergence"],
)

DERIVATIONS = [STRUCTURE, UPDATE, MARGINAL, TRACE]
