"""The density

The Gaussian density, its normalising constant and its moments.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Diag,
    Expectation,
    Expr,
    Identity,
    LogDet,
    Trace,
    block_diagonal,
    named,
    outer,
    positive_definite,
    positive_scalars,
    squared_norm,
    stack,
    vector,
)
from .notation import LOG_2PI, POSITIVE_DEFINITE_FACT, L, Normal, Sigma, epsilon, mu, n, n1, n2, x

x1, x2, mu1, mu2 = vector("x1", n1), vector("x2", n2), vector("mu1", n1), vector("mu2", n2)
Sigma1, Sigma2 = positive_definite("Sigma1", n1), positive_definite("Sigma2", n2)
t = sp.Symbol("t", real=True)
u, z = vector("u", n), vector("z", n)

gaussian = Normal(mu, Sigma)
log_density = named(r"\log p(x)", gaussian.logpdf(x))
random_vector = named("X", mu + L @ epsilon)
joint = Normal(named(r"\mu", stack(mu1, mu2)), named(r"\Sigma", block_diagonal(Sigma1, Sigma2)))
log_joint = named(r"\log p(x_1, x_2)", joint.logpdf(stack(x1, x2)))


def integrate_standard_normal(function: Expr, lower_limit: Expr = -sp.oo) -> Expr:
    """Return the mean of `function` of a standard normal `t`, taken as zero below `lower_limit`."""
    return sp.Integral(function * sp.exp(-(LOG_2PI + t**2) / 2), (t, lower_limit, sp.oo))


INDEPENDENT = Derivation(
    "independent-normals",
    "Independent normals form a joint Gaussian",
    "The product of two Gaussian densities in separate variables is the Gaussian density with "
    "the stacked mean and a block-diagonal covariance. Blocks of size one are scalar normals, "
    "and repeating the argument joins any number of them.",
    [
        Step("Invert block by block.", joint.cov.I, block_diagonal(Sigma1.I, Sigma2.I)),
        Step(
            "The log-determinants of the blocks add.",
            LogDet(joint.cov),
            LogDet(Sigma1) + LogDet(Sigma2),
        ),
        Step(
            "So the joint log-density is the sum of the two marginal log-densities.",
            log_joint,
            named(r"\log p(x_1)", Normal(mu1, Sigma1).logpdf(x1))
            + named(r"\log p(x_2)", Normal(mu2, Sigma2).logpdf(x2)),
        ),
    ],
    results={"mean": joint.mean, "cov": joint.cov, "logpdf": log_joint},
    operations=["Distribution.logpdf"],
)

NORMALIZING_CONSTANT = Derivation(
    "normalising-constant",
    "The normalising constant",
    r"With the constant $(2\pi)^{-n/2} (\det\Sigma)^{-1/2}$ the density integrates to one. The "
    "quadratic form in its exponent is the *square* of the Mahalanobis distance.",
    [
        Step(
            r"Substitute $x = \mu + Lz$. The quadratic form becomes a sum of squares.",
            gaussian.squared_mahalanobis(mu + L @ z),
            Trace(z.T @ L.T @ Sigma.I @ L @ z),
            Trace(z.T @ L.T @ L.I.T @ L.I @ L @ z),
            squared_norm(z),
        ),
        Step(
            "Write the same identity in terms of $x$.",
            gaussian.squared_mahalanobis(x),
            squared_norm(L.I @ (x - mu)),
        ),
        Step(
            r"The Jacobian of the substitution is $|\det L|$, the square root of $\det\Sigma$.",
            LogDet(Sigma),
            LogDet(L @ L.T),
            2 * LogDet(L),
        ),
        Step(
            "So the density is that of $n$ standard normals, divided by the Jacobian.",
            log_density,
            -(n * LOG_2PI + squared_norm(L.I @ (x - mu))) / 2 - LogDet(L),
        ),
        Step("Each of them integrates to one.", integrate_standard_normal(1), 1),
    ],
    results={
        "logpdf": log_density,
        "squared_mahalanobis": gaussian.squared_mahalanobis(x),
        "logdet": LogDet(Sigma),
    },
    definitions={"pdf": sp.exp(log_density), "precision": Sigma.I, "solve": Sigma.I @ u},
    known_as=["Gaussian integral", "Mahalanobis distance"],
    operations=[
        "MvNormal",
        "Distribution.logpdf",
        "Distribution.pdf",
        "Gaussian.squared_mahalanobis",
        "Gaussian.logdet",
        "Gaussian.precision",
        "Gaussian.solve",
    ],
    cites=["The change-of-variables formula, and Fubini's theorem.", POSITIVE_DEFINITE_FACT],
)

log_density_at_mode = named(r"\log p(\mu)", gaussian.logpdf(mu))

MODE = Derivation(
    "mode",
    "The mode",
    r"The density has a single maximum, at $x = \mu$.",
    [
        Step(
            r"At $\mu$ the Mahalanobis distance is zero.",
            log_density_at_mode,
            -(n * LOG_2PI + LogDet(Sigma)) / 2,
        ),
        Step(
            r"The decrease in log-density from $\mu$ to $x$ is a sum of squares, zero only at "
            r"$\mu$.",
            log_density_at_mode - log_density,
            gaussian.squared_mahalanobis(x) / 2,
            squared_norm(L.I @ (x - mu)) / 2,
        ),
    ],
    results={"mode": mu, "peak": log_density_at_mode},
    operations=["Gaussian.mean"],
    cites=[POSITIVE_DEFINITE_FACT],
)

MOMENTS = Derivation(
    "moments",
    "Mean, covariance and second moment",
    r"The substitution that normalises the density shows that $X = \mu + L\epsilon$ has that "
    r"density. The mean of $X$ is $\mu$, its covariance $\Sigma$ and its second moment "
    r"$\Sigma + \mu\mu^\top$.",
    [
        Step("A standard normal has mean zero.", integrate_standard_normal(t), 0),
        Step("Its variance is one.", integrate_standard_normal(t**2), 1),
        Step(
            "Expectation is linear.", Expectation(random_vector), mu + L @ Expectation(epsilon), mu
        ),
        Step(
            "The covariance follows in the same way.",
            Expectation(outer(random_vector - mu)),
            L @ Expectation(outer(epsilon)) @ L.T,
            L @ Identity(n) @ L.T,
            Sigma,
        ),
        Step(
            "Its diagonal contains the variances.",
            Diag(Expectation(outer(random_vector - mu))),
            Diag(Sigma),
        ),
        Step(
            "The cross terms have mean zero.", Expectation(outer(random_vector)), Sigma + outer(mu)
        ),
    ],
    results={"mean": mu, "cov": Sigma, "variance": Diag(Sigma), "second_moment": Sigma + outer(mu)},
    operations=[
        "Distribution.mean",
        "Distribution.variance",
        "Distribution.cov",
        "Distribution.second_moment",
        "Distribution.sample",
        "Gaussian.mean",
        "Gaussian.variance",
        "Gaussian.cov",
        "Gaussian.second_moment",
    ],
    uses=[NORMALIZING_CONSTANT],
)

UNCORRELATED = Derivation(
    "uncorrelated-dependent",
    "Zero covariance without independence",
    "Independent variables have zero covariance, but the converse fails. Take a standard normal "
    "$t$ and $y = t^2 - 1$, which is a function of $t$. The pair is not jointly Gaussian.",
    [
        Step("The mean of $y$ is zero.", integrate_standard_normal(t**2 - 1), 0),
        Step(
            "So is $E[ty]$, which is therefore the covariance.",
            integrate_standard_normal(t * (t**2 - 1)),
            0,
        ),
        Step(
            r"Independence would make $E[t^2 y] = E[t^2]\,E[y] = 0$. Instead:",
            integrate_standard_normal(t**2 * (t**2 - 1)),
            2,
        ),
    ],
    size_restriction="at size 1",
)

rho, s, P = positive_scalars("rho s P")
squared_radius = named("q", -2 * sp.log(1 - P))
probability = 1 - sp.exp(-(rho**2) / 2)

ELLIPSE_MASS = Derivation(
    "ellipse-probability",
    "The probability inside an ellipse",
    r"In two dimensions the ellipse at Mahalanobis distance $\rho$ contains probability "
    r"$P = 1 - e^{-\rho^2/2}$, so $\rho^2 = -2\log(1 - P)$.",
    [
        Step(
            "After whitening the ellipse is a disc. Integrate over it in polar coordinates.",
            sp.Integral(s * sp.exp(-(s**2) / 2), (s, 0, rho)),
            probability,
        ),
        Step(r"So the probability is $P$ where $\rho^2 = q$.", 1 - sp.exp(-squared_radius / 2), P),
    ],
    results={"probability": probability, "squared_radius": squared_radius},
    operations=["Gaussian.ellipse", "Ellipse.radii"],
    uses=[NORMALIZING_CONSTANT],
    size_restriction="at dimension 2",
)

probability_4d = 1 - (1 + rho**2 / 2) * sp.exp(-(rho**2) / 2)

ELLIPSOID_MASS = Derivation(
    "ellipsoid-probability",
    "The probability inside an ellipsoid",
    "In $n$ dimensions the distance has a density proportional to $s^{n-1} e^{-s^2/2}$, so its "
    r"square is $\chi^2_n$. In four dimensions the integral is elementary.",
    [
        Step(
            r"The sphere of radius $s$ has area $2\pi^2 s^3$, and the constant is $(2\pi)^{-2}$.",
            sp.Integral(s**3 * sp.exp(-(s**2) / 2) / 2, (s, 0, rho)),
            probability_4d,
        )
    ],
    results={"probability": probability_4d},
    operations=["Gaussian.ellipse", "Ellipse.radii"],
    uses=[NORMALIZING_CONSTANT],
    size_restriction="at dimension 4",
)

DERIVATIONS = [
    INDEPENDENT,
    NORMALIZING_CONSTANT,
    MODE,
    MOMENTS,
    UNCORRELATED,
    ELLIPSE_MASS,
    ELLIPSOID_MASS,
]
