r"""Low rank plus diagonal

The covariance is $\Sigma = FF^\top + D$, with $F$ of size $n \times r$ and $D$ diagonal. Only
diagonal and $r \times r$ matrices need inverting.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Diag,
    Expectation,
    Expr,
    Identity,
    Kind,
    LogDet,
    Sqrt,
    Trace,
    Zero,
    block_diagonal,
    blocks,
    diagonal,
    matrix,
    named,
    outer,
    positive_definite,
    root,
    squared_norm,
    stack,
    vector,
)
from .density import mu1, mu2, x1
from .notation import (
    AFFINE_CLOSURE,
    LOG_2PI,
    POSITIVE_DEFINITE_FACT,
    Normal,
    create_centered_normal,
    epsilon,
    mu,
    n,
    n1,
    n2,
    prove_determinant_lemma,
    r,
    x,
)
from .partition import CONDITIONAL


class LowRank:
    """N(`mean`, `factor @ factor.T + diag`) and its derived matrices, subscripted with `label`."""

    def __init__(self, mean: Expr, factor: Expr, diag: Expr, label: str = "") -> None:
        self.label = f"_{{{label}}}" if label else ""
        self.factor, self.diag = factor, diag
        self.cov = named(rf"\Sigma{self.label}", outer(factor) + diag)
        self.normal = Normal(mean, self.cov)
        self.M = named(f"M{self.label}", Identity(factor.shape[1]) + factor.T @ diag.I @ factor)
        self.T = root(f"T{self.label}", self.M.I)
        self.beta = named(rf"\beta{self.label}", self.M.I @ factor.T @ diag.I)
        self.precision = diag.I - diag.I @ factor @ self.M.I @ factor.T @ diag.I

    def prove_inverse(self) -> Step:
        """Return the step that proves the Woodbury form of the precision."""
        text = f"The product of this matrix with $\\Sigma{self.label}$ is the identity."
        return Step(text, self.cov.I, self.precision)

    def prove_determinant(self) -> Step:
        """Return the step that proves the determinant lemma for the covariance."""
        return prove_determinant_lemma(self.cov, self.diag, self.factor, self.factor.T, self.M)


F, D = matrix("F", n, r), diagonal("D", n)
model = LowRank(mu, F, D)
Sigma, M, T, beta = model.cov, model.M, model.T, model.beta
delta = named(r"\delta", x - mu)
z_hat = named(r"\hat z", beta @ delta)
z, zeta = vector("z", r), vector("zeta", r, Kind.STANDARD_NORMAL)
log_density = named(r"\log p(x)", model.normal.logpdf(x))

v = vector("v", n)

WOODBURY = Derivation(
    "woodbury",
    "The Woodbury identity",
    r"The inverse of $\Sigma$ is $D^{-1}$ minus a correction of rank $r$. At $r = 1$, $M$ is a "
    "scalar, and this is the Sherman-Morrison formula.",
    [
        Step(
            r"Multiplying $D^{-1}F$ by $\Sigma$ on the left gives $FM$.",
            Sigma @ D.I @ F,
            F @ F.T @ D.I @ F + F,
            F @ M,
        ),
        Step(
            "So in the product with the claimed inverse, $M$ cancels.",
            Sigma @ model.precision,
            Sigma @ D.I - F @ M @ M.I @ F.T @ D.I,
            F @ F.T @ D.I + Identity(n) - F @ F.T @ D.I,
            Identity(n),
        ),
        Step("Hence the inverse.", Sigma.I, model.precision),
        Step(
            r"A solve is the scaled residual after fitting $\hat z$.",
            Sigma.I @ delta,
            D.I @ (delta - F @ z_hat),
        ),
        Step("For any other vector, apply the inverse.", Sigma.I @ v, model.precision @ v),
    ],
    results={"precision": model.precision, "solve": model.precision @ v},
    definitions={"cov": Sigma, "variance": Diag(Sigma)},
    known_as=["Sherman-Morrison formula", "matrix inversion lemma"],
    operations=[
        "LRDMvNormal",
        "LRDMvNormal.factor",
        "LRDMvNormal.diag",
        "Gaussian.cov",
        "Gaussian.variance",
        "Gaussian.precision",
        "Gaussian.solve",
    ],
)

DETERMINANT = Derivation(
    "determinant-lemma",
    "The determinant lemma",
    r"$\det\Sigma = \det D \, \det M$.",
    [
        model.prove_determinant(),
        Step(
            "A square root of $M^{-1}$ gives the same determinant.",
            LogDet(Sigma),
            LogDet(D) - 2 * LogDet(T),
        ),
    ],
    results={"logdet": LogDet(D) + LogDet(M)},
    known_as=["matrix determinant lemma", "Sylvester's determinant identity"],
    operations=["Gaussian.logdet", "Distribution.logpdf"],
)

random_vector = named("X", mu + F @ zeta + Sqrt(D) @ epsilon)

SAMPLING = Derivation(
    "low-rank-sampling",
    "Sampling",
    "Two independent standard normal vectors give a sample in $O(nr)$, with no factorisation.",
    [
        Step("Both random terms have mean zero.", Expectation(random_vector), mu),
        Step(
            "Independence removes the cross terms from the covariance.",
            Expectation(outer(random_vector - mu)),
            F @ Expectation(outer(zeta)) @ F.T + Sqrt(D) @ Expectation(outer(epsilon)) @ Sqrt(D),
            Sigma,
        ),
    ],
    results={"mean": Expectation(random_vector), "cov": Sigma},
    operations=["Distribution.sample"],
    cites=[AFFINE_CLOSURE],
)

G, y = named("G", Sqrt(D).I @ F), named("y", Sqrt(D).I @ delta)
Q = named("Q", stack(G @ T, T))
augmented_target = stack(y, Zero(r, 1))
residual = named("e", stack(y - G @ z_hat, -z_hat))
min_objective = squared_norm(y - G @ z_hat) + squared_norm(z_hat)
residual_form = Trace((delta - F @ z_hat).T @ D.I @ (delta - F @ z_hat)) + squared_norm(z_hat)

LEAST_SQUARES = Derivation(
    "least-squares-distance",
    "The distance as a least-squares problem",
    r"The squared Mahalanobis distance is the minimum over $z$ of $|y - Gz|^2 + |z|^2$, reached "
    r"at $\hat z$. That form adds non-negative terms, where the Woodbury form subtracts.",
    [
        Step(
            "The Woodbury identity gives a difference, and regrouping it gives a sum.",
            model.normal.squared_mahalanobis(x),
            Trace(delta.T @ D.I @ delta) - squared_norm(T.T @ F.T @ D.I @ delta),
            residual_form,
            min_objective,
        ),
        Step(
            r"Any other $z$ has a larger objective, by a positive definite form in $z - \hat z$.",
            squared_norm(y - G @ z) + squared_norm(z),
            min_objective + Trace((z - z_hat).T @ M @ (z - z_hat)),
        ),
        Step("The columns of $Q$ are orthonormal.", Q.T @ Q, T.T @ M @ T, Identity(r)),
        Step(
            "The residual is an orthogonal projection.",
            residual,
            augmented_target - Q @ Q.T @ augmented_target,
        ),
        Step("Projecting again changes nothing.", residual - Q @ Q.T @ residual, residual),
        Step(
            "So the density needs only that sum.",
            log_density,
            model.normal.logpdf_at_distance(min_objective),
        ),
    ],
    results={"squared_mahalanobis": residual_form, "logpdf": log_density},
    operations=["Gaussian.squared_mahalanobis", "Distribution.logpdf"],
    uses=[WOODBURY],
    cites=[POSITIVE_DEFINITE_FACT],
)

origin = vector("c", n)
w, o = named("w", x - origin), named("o", mu - origin)
gain = named("K", T.T @ F.T @ D.I)
expanded_distance = (
    Trace(w.T @ D.I @ w)
    - squared_norm(gain @ w)
    - 2 * Trace(o.T @ Sigma.I @ w)
    + Trace(o.T @ Sigma.I @ o)
)

SHARED_ORIGIN = Derivation(
    "shared-origin",
    "One origin for all components",
    "About any origin $c$, the distance and the sufficient statistics of an M-step need only "
    "products with $w = x - c$. So all components of a mixture can use the same centred data.",
    [
        Step(
            "Expand the square.",
            model.normal.squared_mahalanobis(x),
            Trace(w.T @ Sigma.I @ w) - 2 * Trace(o.T @ Sigma.I @ w) + Trace(o.T @ Sigma.I @ o),
        ),
        Step(
            "Use the Woodbury identity in the first term.",
            model.normal.squared_mahalanobis(x),
            expanded_distance,
        ),
        Step("The whitened scores shift by a constant.", gain @ delta, gain @ w - gain @ o),
        Step(
            "A sample's squared deviations about the mean follow from those about the origin.",
            Diag(outer(delta)),
            Diag(outer(w)) - Diag(o @ (w + delta).T),
        ),
        Step(
            "So do its products with the scores.",
            gain @ outer(delta),
            gain @ delta @ w.T - gain @ delta @ o.T,
        ),
    ],
    results={"squared_mahalanobis": expanded_distance},
    operations=["Gaussian.squared_mahalanobis", "Distribution.logpdf"],
    uses=[WOODBURY],
)

B, U = positive_definite("B", n), matrix("U", r, n)
downdated = named(r"\Sigma", B - U.T @ U)
H = named("H", Identity(r) - U @ B.I @ U.T)
downdated_precision = B.I + B.I @ U.T @ H.I @ U @ B.I
downdated_logpdf = (
    -(n * LOG_2PI + LogDet(B) + LogDet(H) + Trace(delta.T @ downdated_precision @ delta)) / 2
)

DOWNDATE = Derivation(
    "downdate",
    "A low-rank downdate",
    r"The inverse and determinant of $B - U^\top U$ follow from those of $B$. Adding a constant "
    "to a zero in the diagonal, and subtracting it by a downdate, gives formulas that are smooth "
    "there.",
    [
        Step(
            r"The product of this matrix with $\Sigma$ is the identity.",
            downdated.I,
            downdated_precision,
        ),
        prove_determinant_lemma(downdated, B, -U.T, U, H),
        Step("Together they give the density.", Normal(mu, downdated).logpdf(x), downdated_logpdf),
    ],
    results={"logpdf": downdated_logpdf},
    operations=["Distribution.logpdf"],
)

latent_posterior = Normal(z_hat, M.I)

LATENT = Derivation(
    "latent-posterior",
    "The posterior of the factor scores",
    r"If $z \sim \mathcal{N}(0, I)$ and $x \mid z \sim \mathcal{N}(\mu + Fz, D)$, then "
    r"$z \mid x \sim \mathcal{N}(\hat z, M^{-1})$.",
    [
        Step(
            "Bayes' rule, with the Woodbury identity and the determinant lemma for $p(x)$.",
            named(r"\log p(z)", create_centered_normal(Identity(r)).logpdf(z))
            + named(r"\log p(x \mid z)", Normal(mu + F @ z, D).logpdf(x))
            - log_density,
            latent_posterior.logpdf(z),
        ),
        Step("The mean is also a regression on $x$.", z_hat, F.T @ Sigma.I @ delta),
        Step("Likewise the covariance.", Identity(r) - F.T @ Sigma.I @ F, M.I),
    ],
    results={"mean": latent_posterior.mean, "cov": latent_posterior.cov},
    known_as=["factor scores"],
    operations=["LRDMvNormal.latent", "FactorEM", "FactorEM.transform"],
    uses=[WOODBURY, DETERMINANT],
)

F1, F2, D1, D2 = matrix("F1", n1, r), matrix("F2", n2, r), diagonal("D1", n1), diagonal("D2", n2)
observed = LowRank(mu1, F1, D1, "1")
stacked_factor = named("F", stack(F1, F2))
Sigma21, Sigma22 = F2 @ F1.T, outer(F2) + D2
z1_hat = named(r"\hat z_1", observed.beta @ (x1 - mu1))
conditional = Normal(
    named(r"\mu_{2|1}", mu2 + F2 @ z1_hat), named("C", F2 @ observed.M.I @ F2.T + D2)
)

conditional_factor = named("F_{2|1}", F2 @ observed.T)

LOW_RANK_CONDITIONAL = Derivation(
    "low-rank-conditional",
    "Marginals and conditionals stay low rank",
    "A marginal keeps rows of $F$ and entries of $D$. Given $x_1$, $x_2$ has factor $F_2 T_1$ and "
    "the same diagonal $D_2$: conditioning acts only on the factor scores.",
    [
        Step(
            "Partition the covariance. Its first block is that of the marginal.",
            outer(stacked_factor) + block_diagonal(D1, D2),
            blocks([observed.cov, Sigma21.T], [Sigma21, Sigma22]),
        ),
        observed.prove_inverse(),
        Step(
            "Substitute these blocks in the conditional mean.",
            mu2 + Sigma21 @ observed.cov.I @ (x1 - mu1),
            conditional.mean,
        ),
        Step(
            "The Schur complement becomes a sum, with nothing subtracted.",
            Sigma22 - Sigma21 @ observed.cov.I @ Sigma21.T,
            conditional.cov,
            outer(conditional_factor) + D2,
        ),
    ],
    results={
        "mean": conditional.mean,
        "cov": conditional.cov,
        "factor": conditional_factor,
        "marginal_cov": observed.cov,
    },
    operations=["Distribution.condition", "Distribution.marginal"],
    uses=[CONDITIONAL],
)

DERIVATIONS = [
    WOODBURY,
    DETERMINANT,
    SAMPLING,
    LEAST_SQUARES,
    SHARED_ORIGIN,
    DOWNDATE,
    LATENT,
    LOW_RANK_CONDITIONAL,
]
