r"""Student's t, and quantiles

A Student-t sample is Gaussian with covariance $\Sigma / u$, where its latent precision $u$ has a
gamma distribution of shape and rate $\nu / 2$. Throughout, $q$ is a squared Mahalanobis distance
under $\Sigma$. $\psi$ is the digamma function, and $I$ the regularised incomplete beta function.
"""

import sympy as sp

from ..engine.derivation import Derivation, Step
from ..engine.expressions import Expr, Limit, LogDet, named, positive_scalars, sum_components
from .density import gaussian, integrate_standard_normal
from .notation import LOG_2PI, LOG_INEQUALITY, Sigma, n, x

nu, u, a, b = positive_scalars("nu u a b")


def gamma_logpdf(shape: Expr, rate: Expr) -> Expr:
    """Return the log-density at `u` of the gamma distribution with `shape` and `rate`."""
    return shape * sp.log(rate) - sp.loggamma(shape) + (shape - 1) * sp.log(u) - rate * u


def student_logpdf(squared_distance: Expr, logdet: Expr, dim: Expr, df: Expr) -> Expr:
    """Return the Student-t log-density at `squared_distance`, for a scale matrix of `logdet`."""
    log_gamma_ratio = sp.loggamma((df + dim) / 2) - sp.loggamma(df / 2) - dim * sp.log(df / 2) / 2
    return (
        log_gamma_ratio
        - (dim * LOG_2PI + logdet + (df + dim) * sp.log(1 + squared_distance / df)) / 2
    )


q = named("q", gaussian.squared_mahalanobis(x))
logpdf = named(r"\log t(x)", student_logpdf(q, LogDet(Sigma), n, nu))
logpdf_given_u = named(r"\log p(x \mid u)", gaussian.logpdf_at_distance(u * q) + n * sp.log(u) / 2)
shape, rate = (nu + n) / 2, (nu + q) / 2
precision = named(r"\bar u", (nu + n) / (nu + q))

DENSITY = Derivation(
    "student-density",
    "The density",
    "Integrating the precision out leaves a density that decays as a power of the distance. Any "
    "marginal or affine image is that of the Gaussian, with the same $u$.",
    [
        Step(
            "The gamma density of shape $a$ and rate $b$ integrates to one.",
            sp.Integral(sp.exp(gamma_logpdf(a, b)), (u, 0, sp.oo)),
            1,
        ),
        Step(
            "The joint density of $x$ and $u$ also factorises into $t(x)$ and a gamma density in "
            "$u$, which is therefore its posterior.",
            logpdf_given_u + gamma_logpdf(nu / 2, nu / 2),
            logpdf + gamma_logpdf(shape, rate),
        ),
        Step(
            r"That density times $u$ is $\bar u$ times another gamma density, so $\bar u$ is the "
            "posterior mean.",
            sp.log(u) + gamma_logpdf(shape, rate),
            sp.log(precision) + gamma_logpdf(shape + 1, rate),
        ),
    ],
    results={"logpdf": logpdf, "precision": precision},
    known_as=["scale mixture"],
    operations=[
        "StudentT",
        "StudentT.gaussian",
        "Distribution.logpdf",
        "Distribution.sample",
        "MixtureEstimator.fit",
        "EM.partial_fit",
    ],
)

q1, q2, d1, d2, l1, l2 = positive_scalars("q1 q2 d1 d2 l1 l2")
df = named(r"\nu_+", nu + d1)
scale = named("s", (nu + q1) / df)

CONDITIONAL = Derivation(
    "student-conditional",
    "The conditional",
    "Split the Gaussian into a marginal over $d_1$ coordinates and a conditional over $d_2$. Their "
    "distances $q_i$ add, as do their log-determinants $l_i$. The conditional Student-t has that "
    r"conditional's mean, $s$ times its covariance, and $\nu + d_1$ degrees of freedom.",
    [
        Step(
            "The joint density is the product of the two.",
            student_logpdf(q1 + q2, l1 + l2, d1 + d2, nu),
            student_logpdf(q1, l1, d1, nu)
            + student_logpdf(q2 / scale, l2 + d2 * sp.log(scale), d2, df),
        )
    ],
    results={"df": df, "scale": scale},
    operations=["Distribution.condition", "Distribution.impute", "StudentT.df", "StudentT.scale"],
    uses=[DENSITY],
)

k = positive_scalars("k")
inflation = named("c", (k + 1) / k)

MOMENTS = Derivation(
    "student-moments",
    "The covariance",
    r"The covariance is $\Sigma$ times the mean $c$ of $1/u$. That exists for $\nu = 2k + 2$ with "
    r"$k > 0$, and is $\nu / (\nu - 2)$.",
    [
        Step(
            "The gamma density divided by $u$ is $c$ times another gamma density.",
            gamma_logpdf(k + 1, k + 1) - sp.log(u),
            sp.log(inflation) + gamma_logpdf(k, k + 1),
        )
    ],
    results={"inflation": inflation},
    operations=["StudentT.mean", "StudentT.variance", "StudentT.cov"],
    uses=[DENSITY],
)

logpdf_at_mode = named(r"\log t(\mu)", student_logpdf(sp.S.Zero, LogDet(Sigma), n, nu))
log_beta = named(r"\log B", sp.loggamma(nu / 2) + sp.loggamma(n / 2) - sp.loggamma((nu + n) / 2))
entropy = named(
    "H", (nu + n) / 2 * (sp.digamma((nu + n) / 2) - sp.digamma(nu / 2)) - logpdf_at_mode
)
rho, d = positive_scalars("rho d")
ellipsoid_probability = named(
    r"P_\rho", 1 - sp.betainc_regularized(nu / 2, d / 2, 0, nu / (nu + rho**2))
)
log_area = named(
    r"\log A", sp.log(2) + d * sp.log(sp.pi) / 2 - sp.loggamma(d / 2) + (d - 1) * sp.log(rho)
)

ENTROPY = Derivation(
    "student-entropy",
    "The entropy and the ellipsoids",
    r"The density depends on $x$ only through $y = \nu / (\nu + q)$, which is a beta variate. "
    r"That gives the entropy, and the probability within a distance $\rho$.",
    [
        Step(
            r"The log-density is linear in $\log y$.",
            logpdf,
            logpdf_at_mode + (nu + n) / 2 * sp.log(named("y", nu / (nu + q))),
        ),
        Step(
            "The beta function $B$ is the one in the density's constant.",
            log_beta,
            sp.loggamma(n / 2) - (n * sp.log(sp.pi * nu) + LogDet(Sigma)) / 2 - logpdf_at_mode,
        ),
        Step(
            r"The mean of $\log y$ is twice the derivative of $\log B$ in $\nu$. So minus the mean "
            "log-density is:",
            -logpdf_at_mode - (nu + n) * sp.Derivative(log_beta, nu),
            entropy,
        ),
        Step(
            r"In $d$ dimensions, $P_\rho$ is zero at $\rho = 0$.",
            Limit(ellipsoid_probability, rho, 0),
            0,
        ),
        Step("It tends to one.", Limit(ellipsoid_probability, rho, sp.oo), 1),
        Step(
            "Its derivative is the density times the area $A$ of the sphere.",
            sp.log(sp.Derivative(ellipsoid_probability, rho)),
            log_area + student_logpdf(rho**2, sp.S.Zero, d, nu),
        ),
    ],
    results={"entropy": entropy, "probability": ellipsoid_probability},
    operations=["StudentT.entropy", "StudentT.ellipse"],
    cites=[
        r"$y$ has the beta distribution of $(a, b) = (\nu/2, n/2)$, under which the mean of "
        r"$\log y$ is the derivative in $a$ of the logarithm of its normalising constant $B$.",
        r"A sphere in $d$ dimensions has area $2\pi^{d/2}\rho^{d-1}/\Gamma(d/2)$.",
    ],
)

z = positive_scalars("z")
v = named("v", 1 + z**2 / nu)
tail = named("T", sp.betainc_regularized(nu / 2, sp.S.Half, 0, 1 / v) / 2)
gaussian_tail = sp.erfc(z / sp.sqrt(2)) / 2

TAIL = Derivation(
    "student-tail",
    "The tail probability of one coordinate",
    "To integrate the standard density from $z > 0$ outward, let $v$ grow by a factor "
    r"$e^{2w/\nu}$. The integrand in $w$ is then $e^{-w}$ times a slowly varying function for any "
    "degrees of freedom, so one fixed quadrature rule suffices. The result is an incomplete beta "
    "function, and its limit the Gaussian's tail.",
    [
        Step(
            r"The density times $dz/dw = v/z$ has a factor $v^{-\nu/2}$, that is $e^{-w}$ scaled.",
            sp.log(v / z) - (nu + 1) * sp.log(v) / 2,
            -(nu * sp.log(v) + sp.log(nu * (1 - 1 / v))) / 2,
        ),
        Step("$T$ is zero at infinity.", Limit(tail, z, sp.oo), 0),
        Step("It is one half at the centre.", Limit(tail, z, 0), sp.S.Half),
        Step(
            "Its derivative is minus the density, so it is the tail probability.",
            sp.log(-sp.Derivative(tail, z)),
            student_logpdf(z**2, sp.S.Zero, sp.S.One, nu),
        ),
        Step(
            "The Gaussian's tail is an error function.",
            integrate_standard_normal(1, z),
            gaussian_tail,
        ),
    ],
    results={"tail": tail, "gaussian_tail": gaussian_tail},
    operations=["Distribution.marginal_cdf"],
)

w, F, p = positive_scalars("omega F P")
normalized_weight = named(r"\bar\omega", w / sum_components(w, (w, F)))
cdf = named(r"\bar F", sum_components(normalized_weight * F, (w, F)))

QUANTILE = Derivation(
    "coordinate-quantile",
    "The quantiles of a mixture",
    "At any point, a mixture's distribution function is the average of its components' values $F$. "
    "A quantile is the point at which that equals $P$.",
    [
        Step(
            "The average is below $P$ where every $F$ is below, and above $P$ where every $F$ is "
            "above. So the quantiles of the components bracket the mixture's.",
            cdf - p,
            sum_components(normalized_weight * (F - p), (w, F)),
        )
    ],
    definitions={"cdf": cdf},
    operations=["Distribution.marginal_cdf", "Distribution.quantile", "Distribution.interval"],
)

gamma, alpha = positive_scalars("gamma alpha")
total_responsibility = named("N", sum_components(gamma, (gamma, u)))
mean_precision = named(r"\hat\alpha", sum_components(gamma * u, (gamma, u)) / total_responsibility)


def compute_expected_log_prior(mean: Expr) -> Expr:
    """Return the terms of the precisions' expected log-prior that depend on their `mean`."""
    return (
        -nu
        / 2
        * (total_responsibility * sp.log(mean) + sum_components(gamma * u, (gamma, u)) / mean)
    )


WEIGHTS = Derivation(
    "student-weights",
    "The M-step",
    r"Given the precisions, a component is a Gaussian whose samples have weights $\gamma u$. Its "
    r"scatter is divided by $N$. Letting $u$ have a free mean $\alpha$ changes no density, "
    r"because $\Sigma / \alpha$ compensates for it. So EM may fit $\alpha$ too, and divide by "
    r"$N\hat\alpha$. Here a sum runs over the samples, each with its responsibility and expected "
    "precision.",
    [
        Step(
            r"$\hat\alpha$ is optimal: the difference from any other mean is non-negative, and "
            r"zero only at $\alpha = \hat\alpha$.",
            compute_expected_log_prior(mean_precision) - compute_expected_log_prior(alpha),
            nu
            * total_responsibility
            * (mean_precision / alpha - 1 - sp.log(mean_precision / alpha))
            / 2,
        )
    ],
    results={"size": mean_precision},
    operations=["MixtureEstimator.fit", "EM", "FactorEM"],
    uses=[DENSITY],
    cites=[LOG_INEQUALITY],
)

DERIVATIONS = [DENSITY, CONDITIONAL, MOMENTS, ENTROPY, TAIL, QUANTILE, WEIGHTS]
