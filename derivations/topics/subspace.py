"""Mixtures in a subspace

The orthonormal columns of $P$ are the principal axes of samples with covariance $S$.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Diag,
    Expectation,
    Identity,
    Kind,
    Sqrt,
    Trace,
    Zero,
    matrix,
    named,
    outer,
    positive_definite,
    root,
    vector,
)
from .estimation import S
from .low_rank import D, zeta
from .notation import AFFINE_CLOSURE, Normal, epsilon, mu, n, r

P, m_k, C_k = matrix("P", n, r, Kind.ORTHONORMAL), vector("m", r), positive_definite("C", r)
R = root("R", C_k)
reconstruction = named("X", mu + P @ (m_k + R @ zeta) + Sqrt(D) @ epsilon)
component = Normal(mu + P @ m_k, P @ C_k @ P.T + D)
complement_projector = named(r"\Pi", Identity(n) - P @ P.T)

PCA_MODEL = Derivation(
    "pca-mixture",
    "A mixture fitted in a shared subspace",
    r"A component $\mathcal{N}(m, C)$ of the scores $P^\top(x - \mu)$, mapped back to the "
    "original space with independent noise of variances $D$, is low rank plus diagonal with "
    "factor $PR$. $D$ is set to the variances of the projection's residuals. This defines a "
    "model, and is not claimed to maximise its likelihood.",
    [
        Step("Map the mean to the original space.", Expectation(reconstruction), component.mean),
        Step(
            "Map the covariance to the original space.",
            Expectation(outer(reconstruction - component.mean)),
            component.cov,
            outer(P @ R) + D,
        ),
        Step(
            "Projecting that mean recovers the mean of the scores.",
            P.T @ (component.mean - mu),
            m_k,
        ),
        Step("The residual is orthogonal to the subspace.", P.T @ complement_projector, Zero(r, n)),
        Step(
            "So its variance is the total variance minus that of the scores.",
            Trace(Diag(complement_projector @ S @ complement_projector)),
            Trace(S) - Trace(P.T @ S @ P),
        ),
    ],
    results={"mean": component.mean, "cov": component.cov},
    definitions={"residual_variance": Diag(complement_projector @ S @ complement_projector)},
    operations=["MixtureEstimator.fit", "PCAEM"],
    cites=[AFFINE_CLOSURE],
)

DERIVATIONS = [PCA_MODEL]
