r"""Singular covariances

A singular Gaussian lies on its *support*: $x = \mu + Bw$ for standard normal $w$, where $B$ has
$k$ independent columns. Its density is taken on that subspace.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Identity,
    LogDet,
    Trace,
    Zero,
    matrix,
    named,
    outer,
    root,
    sizes,
    vector,
)
from .density import mu2
from .low_rank import D2
from .notation import (
    AFFINE_CLOSURE,
    LOG_2PI,
    POSITIVE_DEFINITE_FACT,
    create_centered_normal,
    mu,
    n,
    n2,
    x,
)
from .partition import CONDITIONAL

k = sizes("k")
B, w = matrix("B", n, k), vector("w", k)
Sigma, G = named(r"\Sigma", outer(B)), named("G", B.T @ B)
pseudo_inverse = named(r"\Sigma^+", B @ G.I @ G.I @ B.T)
R = root("R", G)
Q = named("Q", B @ R.I.T)
squared_distance = named("d", Trace((x - mu).T @ pseudo_inverse @ (x - mu)))
logpdf = -(k * LOG_2PI + LogDet(G) + squared_distance) / 2

DENSITY = Derivation(
    "singular-density",
    "The density on the support",
    r"In orthonormal coordinates $Q^\top(x - \mu)$ the Gaussian is non-singular. Its density has "
    r"the pseudo-inverse $\Sigma^+$ in place of the inverse, and $\det G$, the product of the "
    r"positive eigenvalues of $\Sigma$, in place of the determinant.",
    [
        Step("The columns of $Q$ are orthonormal.", Q.T @ Q, Identity(k)),
        Step("In these coordinates, $Bw$ is a square linear map of $w$.", Q.T @ B @ w, R.T @ w),
        Step("So the coordinates have this covariance.", Q.T @ Sigma @ Q, R.T @ R),
        Step("Its determinant is that of $G$.", LogDet(R.T @ R), LogDet(G)),
        Step(
            "The pseudo-inverse gives the squared norm of $w$.",
            Trace((B @ w).T @ pseudo_inverse @ B @ w),
            Trace(w.T @ w),
        ),
        Step(
            "Hence the density in those coordinates.",
            create_centered_normal(R.T @ R).logpdf(Q.T @ (x - mu)),
            logpdf,
        ),
    ],
    results={"logpdf": logpdf},
    definitions={"cov": Sigma},
    known_as=["degenerate Gaussian", "pseudo-determinant"],
    operations=["MvNormal", "LRDMvNormal", "Distribution.logpdf", "Distribution.affine"],
    cites=[AFFINE_CLOSURE, POSITIVE_DEFINITE_FACT],
)

F1, F2, mu1, x1 = matrix("F1", k, n), matrix("F2", n2, n), vector("mu1", k), vector("x1", k)
S = named(r"\Sigma_{11}", outer(F1))
z0 = named("z_0", F1.T @ S.I @ (x1 - mu1))
null_space_projector = named("P", Identity(n) - F1.T @ S.I @ F1)
mean, cov = mu2 + F2 @ z0, outer(F2 @ null_space_projector) + D2

NOISELESS_CONDITIONAL = Derivation(
    "singular-conditional",
    "Conditioning on coordinates without noise",
    r"Let $x_1 = \mu_1 + F_1 z$ exactly, where rows of $F_1$ that are linear combinations of "
    "others are excluded. That fixes $z$ at $z_0$ in some directions, and leaves it free in "
    "those onto which $P$ projects. The other coordinates keep the factor $F_2 P$.",
    [
        Step("The component $z_0$ reproduces the observation.", F1 @ z0, x1 - mu1),
        Step(
            "The component in the null space of $F_1$ does not change it.",
            F1 @ null_space_projector,
            Zero(k, n),
        ),
        Step("$P$ is an orthogonal projection.", outer(null_space_projector), null_space_projector),
        Step("The usual regression gives the mean.", mu2 + F2 @ F1.T @ S.I @ (x1 - mu1), mean),
        Step(
            "The covariance is the Schur complement.",
            outer(F2) + D2 - F2 @ F1.T @ S.I @ F1 @ F2.T,
            cov,
        ),
    ],
    results={"mean": mean, "cov": cov},
    operations=[
        "Distribution.condition",
        "Distribution.impute",
        "LinearGaussian.posterior",
        "LRDMvNormal.latent",
    ],
    uses=[CONDITIONAL],
)

DERIVATIONS = [DENSITY, NOISELESS_CONDITIONAL]
