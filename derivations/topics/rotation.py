r"""Rotating factors

Many factors $F$ give the same covariance $\Sigma = FF^\top + D$.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Identity,
    Kind,
    Trace,
    matrix,
    named,
    outer,
    positive_definite,
    positive_scalars,
    root,
    vector,
)
from .low_rank import D, F, M, Sigma
from .notation import n, r

V, loadings, C = matrix("V", r, r, Kind.ORTHONORMAL), matrix("L", n, r), positive_definite("C", r)

FACTOR_MODEL = Derivation(
    "factor-model",
    "Rotated and correlated factors",
    "$F$ is determined only up to an orthogonal matrix $V$. Loadings $L$ on factors with "
    "covariance $C$ are the case $F = LR$, for any square root $R$ of $C$.",
    [
        Step("A rotation leaves the covariance unchanged.", outer(F @ V) + D, Sigma),
        Step(
            "It rotates the factor scores.",
            (Identity(r) + (F @ V).T @ D.I @ F @ V).I,
            V.T @ M.I @ V,
        ),
        Step(
            "Absorb the factors' covariance in the loadings.",
            loadings @ C @ loadings.T + D,
            outer(loadings @ root("R", C)) + D,
        ),
    ],
    results={"cov": loadings @ C @ loadings.T + D},
    operations=["LRDMvNormal.from_factor_model"],
)

a, b, cos, sin = positive_scalars("a b c s")
v, u = vector("v", n), vector("u", n)
squared_norm_sum = Trace(u.T @ u + v.T @ v)
cosine_coefficient = named("g", Trace(u.T @ u - v.T @ v))
sine_coefficient = named("h", 2 * Trace(u.T @ v))
rotated = cos * u + sin * v

VARIMAX = Derivation(
    "varimax-angle",
    "The varimax angle for two factors",
    "Varimax maximises the sum of each column's variance of squared loadings. Take two columns "
    "$a$ and $b$, and let $u$ and $v$ be $a^2 - b^2$ and $2ab$, minus their means. The optimal "
    r"angle $\phi$ has $\cos 4\phi$ and $\sin 4\phi$ in the ratio of $g$ to $h$.",
    [
        Step(
            "No rotation changes $a^2 + b^2$, so only the difference of the squares matters.",
            a**4 + b**4,
            ((a**2 + b**2) ** 2 + (a**2 - b**2) ** 2) / 2,
        ),
        Step(
            "A rotation with cosine $c$ and sine $s$ rotates that difference by twice the angle.",
            (cos * a + sin * b) ** 2 - (cos * b - sin * a) ** 2,
            (cos**2 - sin**2) * (a**2 - b**2) + 2 * cos * sin * 2 * a * b,
        ),
        Step(
            "With $c$ and $s$ of the doubled angle, the squared norm doubles the angle again.",
            Trace(rotated.T @ rotated),
            (cos**2 + sin**2) * squared_norm_sum / 2
            + ((cos**2 - sin**2) * cosine_coefficient + 2 * cos * sin * sine_coefficient) / 2,
        ),
    ],
    results={"cosine": cosine_coefficient, "sine": sine_coefficient},
    operations=["LRDMvNormal.rotate"],
    uses=[FACTOR_MODEL],
    cites=[r"$x \cos t + y \sin t$ is maximised where $(\cos t, \sin t)$ points along $(x, y)$."],
)

DERIVATIONS = [FACTOR_MODEL, VARIMAX]
