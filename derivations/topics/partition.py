"""Marginals and conditionals

The coordinates are split in two. Block 1 is observed or kept, and block 2 is predicted or
integrated out. The joint covariance is positive definite.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Identity,
    LogDet,
    Trace,
    Zero,
    block_diagonal,
    blocks,
    matrix,
    named,
    positive_definite,
    root,
    stack,
    vector,
)
from .density import mu1, mu2, x1, x2
from .notation import LOG_2PI, NORMALIZATION_FACT, POSITIVE_DEFINITE_FACT, Normal, n, n1, n2, x

Sigma11, Sigma22 = positive_definite("Sigma11", n1), positive_definite("Sigma22", n2)
Sigma21 = matrix("Sigma21", n2, n1)
Sigma = named(r"\Sigma", blocks([Sigma11, Sigma21.T], [Sigma21, Sigma22]))
K = named("K", Sigma21 @ Sigma11.I)
C = named("C", Sigma22 - K @ Sigma21.T)
E_inverse = blocks([Identity(n1), Zero(n1, n2)], [K, Identity(n2)])
Lambda11 = named(r"\Lambda_{11}", Sigma11.I + K.T @ C.I @ K)
Lambda21, Lambda22 = named(r"\Lambda_{21}", -(C.I @ K)), named(r"\Lambda_{22}", C.I)
precision = blocks([Lambda11, Lambda21.T], [Lambda21, Lambda22])

joint, marginal = Normal(stack(mu1, mu2), Sigma), Normal(mu1, Sigma11)
conditional = Normal(named(r"\mu_{2|1}", mu2 + K @ (x1 - mu1)), C)
log_joint = named(r"\log p(x_1, x_2)", joint.logpdf(stack(x1, x2)))
log_marginal = named(r"\log p(x_1)", marginal.logpdf(x1))
log_conditional = named(r"\log p(x_2 \mid x_1)", conditional.logpdf(x2))

P, h = positive_definite("P", n), vector("h", n)
center = named("m", P.I @ h)
quadratic = Trace(h.T @ x) - Trace(x.T @ P @ x) / 2
quadratic_form = Trace((x - center).T @ P @ (x - center))
constant = named("c", Trace(center.T @ P @ center) / 2)

COMPLETE_SQUARE = Derivation(
    "completing-the-square",
    "Completing the square",
    "A density whose logarithm is quadratic in $x$, with second-order matrix $P$ and first-order "
    "vector $h$, is Gaussian with covariance $P^{-1}$ and mean $P^{-1}h$.",
    [
        Step(
            "Expand a square about $m$. In the cross term $P$ cancels its inverse.",
            quadratic_form,
            Trace(x.T @ P @ x - 2 * (h.T @ P.I @ P @ x) + center.T @ P @ center),
            Trace(x.T @ P @ x - 2 * (h.T @ x) + center.T @ P @ center),
        ),
        Step(
            "So the quadratic is that square, up to a term $c$ that does not depend on $x$.",
            quadratic,
            constant - quadratic_form / 2,
        ),
        Step(
            "Only the constant differs from that of a Gaussian log-density, and normalisation "
            "determines it.",
            quadratic - constant + (LogDet(P) - n * LOG_2PI) / 2,
            Normal(center, P.I).logpdf(x),
        ),
    ],
    results={"mean": center, "cov": P.I},
    known_as=["information form", "canonical form"],
    operations=["MvNormal.from_precision"],
)

I1, I2, upper_zero, lower_zero = Identity(n1), Identity(n2), Zero(n1, n2), Zero(n2, n1)
E = named("E", blocks([I1, upper_zero], [-K, I2]))
eliminated = blocks([Sigma11, Sigma21.T], [lower_zero, C])
block_diagonal_inverse = block_diagonal(Sigma11.I, C.I)

BLOCK_INVERSE = Derivation(
    "block-inverse",
    "The block inverse",
    "The inverse and the determinant of a partitioned covariance follow from the first block and "
    "its Schur complement $C$. The method is Gaussian elimination, a block at a time.",
    [
        Step(
            "$E$ subtracts $K$ times the first block row from the second. As "
            r"$K\Sigma_{11} = \Sigma_{21}$, that eliminates the lower left block, and the lower "
            "right block becomes $C$.",
            E @ Sigma,
            blocks([Sigma11, Sigma21.T], [Sigma21 - K @ Sigma11, Sigma22 - K @ Sigma21.T]),
            eliminated,
        ),
        Step(
            "The same operation on the columns eliminates the upper right block.",
            E @ Sigma @ E.T,
            eliminated @ blocks([I1, -K.T], [lower_zero, I2]),
            blocks([Sigma11, Sigma21.T - Sigma11 @ K.T], [lower_zero, C]),
            block_diagonal(Sigma11, C),
        ),
        Step(
            "Adding the row back inverts $E$.",
            E_inverse @ E,
            blocks([I1, upper_zero], [K - K, I2]),
            block_diagonal(I1, I2),
        ),
        Step(
            "So the covariance is a product of two block-triangular matrices and a "
            "block-diagonal one.",
            Sigma,
            E_inverse @ block_diagonal(Sigma11, C) @ E_inverse.T,
        ),
        Step(
            "The outer factors are triangular with ones on the diagonal, so have determinant one.",
            LogDet(Sigma),
            LogDet(E_inverse @ block_diagonal(Sigma11, C) @ E_inverse.T),
            LogDet(Sigma11) + LogDet(C),
        ),
        Step(
            "Invert the three factors, in reverse order, and multiply out.",
            Sigma.I,
            E.T @ block_diagonal_inverse @ E,
            blocks([Sigma11.I, -(K.T @ C.I)], [lower_zero, C.I])
            @ blocks([I1, upper_zero], [-K, I2]),
            blocks([Sigma11.I + K.T @ C.I @ K, -(K.T @ C.I)], [-(C.I @ K), C.I]),
            precision,
        ),
    ],
    results={"precision": precision, "logdet": LogDet(Sigma11) + LogDet(C)},
    definitions={"schur_complement": C},
    known_as=["Schur complement", "partitioned inverse"],
    operations=["Distribution.condition", "Gaussian.precision"],
)

d1, d2 = named(r"\delta_1", x1 - mu1), named(r"\delta_2", x2 - mu2)
offsets, residual = stack(d1, d2), d2 - K @ d1
q = named("q", joint.squared_mahalanobis(stack(x1, x2)))
q1 = named("q_1", marginal.squared_mahalanobis(x1))
q2 = named("q_{2|1}", conditional.squared_mahalanobis(x2))

MARGINAL = Derivation(
    "marginal",
    "Marginals",
    r"The marginal of $x_1$ is $\mathcal{N}(\mu_1, \Sigma_{11})$: read off the blocks.",
    [
        Step(
            "The elimination keeps the first offset, and subtracts from the second its "
            "regression on the first.",
            E @ offsets,
            stack(d1, residual),
            stack(x1 - mu1, x2 - conditional.mean),
        ),
        Step(
            "Substitute the factorised inverse in the squared distance. Its middle factor has no "
            "cross terms, so the distance splits in two.",
            q,
            Trace(offsets.T @ E.T @ block_diagonal_inverse @ E @ offsets),
            Trace(stack(d1, residual).T @ block_diagonal_inverse @ stack(d1, residual)),
            Trace(d1.T @ Sigma11.I @ d1 + residual.T @ C.I @ residual),
            q1 + q2,
        ),
        Step(
            "So do the determinant and the dimension. The density is a Gaussian in $x_1$ times a "
            "Gaussian in $x_2$. The second integrates to one over $x_2$, whatever its mean, which "
            "leaves the first.",
            log_joint,
            -((n1 + n2) * LOG_2PI + LogDet(Sigma11) + LogDet(C) + q1 + q2) / 2,
            log_marginal + log_conditional,
        ),
    ],
    results={"mean": mu1, "cov": Sigma11, "logpdf": log_marginal},
    operations=["Distribution.marginal", "Distribution.logpdf", "Distribution.pdf"],
    uses=[BLOCK_INVERSE],
    cites=[NORMALIZATION_FACT],
)

shift = named("s", -(Lambda22.I @ Lambda21 @ d1))
terms_in_x2 = d2.T @ Lambda22 @ d2 + 2 * (d2.T @ Lambda21 @ d1)
completed_square = (d2 - shift).T @ Lambda22 @ (d2 - shift)
schur_correction = Lambda21.T @ Lambda22.I @ Lambda21
precision_mean = mu2 - Lambda22.I @ Lambda21 @ (x1 - mu1)

CONDITIONAL = Derivation(
    "conditional",
    "Conditionals, by completing the square",
    r"Given $x_1$, $x_2$ is $\mathcal{N}(\mu_{2|1}, C)$. The "
    "covariance does not depend on $x_1$. The "
    r"blocks of the precision $\Lambda = \Sigma^{-1}$ give the same Gaussian.",
    [
        Step(
            "Write the squared distance in those blocks. The two cross terms are equal scalars.",
            q,
            Trace(offsets.T @ precision @ offsets),
            Trace(terms_in_x2 + d1.T @ Lambda11 @ d1),
        ),
        Step(
            r"A square about $s$ has the same terms in $\delta_2$, since $\Lambda_{22}$ cancels "
            "its inverse, and one additional term.",
            Trace(completed_square),
            Trace(
                d2.T @ Lambda22 @ d2
                + 2 * (d2.T @ Lambda22 @ Lambda22.I @ Lambda21 @ d1)
                + shift.T @ Lambda22 @ shift
            ),
            Trace(terms_in_x2 + d1.T @ schur_correction @ d1),
        ),
        Step(
            r"Subtract that term from the term in $\delta_1$ alone. The parts with $K$ cancel.",
            Lambda11 - schur_correction,
            Sigma11.I + K.T @ C.I @ K - K.T @ C.I @ C @ C.I @ K,
            Sigma11.I,
        ),
        Step(
            "So the remainder is the marginal's squared distance.", q, Trace(completed_square) + q1
        ),
        Step("The square's matrix is the inverse of the covariance.", Lambda22.I, C.I.I, C),
        Step("The same $C$ cancels in its centre.", -(Lambda22.I @ Lambda21), C @ C.I @ K, K),
        Step("So the two forms of the mean agree.", precision_mean, mu2 + K @ d1, conditional.mean),
        Step(
            "Divide the joint by the marginal. Their terms in $x_1$ alone cancel, as does the "
            r"determinant of $\Sigma_{11}$.",
            log_joint - log_marginal,
            -(n2 * LOG_2PI + LogDet(C) + Trace(completed_square)) / 2,
            log_conditional,
        ),
    ],
    results={
        "mean": conditional.mean,
        "cov": C,
        "gain": K,
        "logpdf": log_conditional,
        "precision_form_mean": precision_mean,
        "precision_form_cov": Lambda22.I,
    },
    known_as=["Schur complement", "regression"],
    operations=["Distribution.condition", "Distribution.impute"],
    uses=[MARGINAL],
)

L11, L22 = root("L_{11}", Sigma11), root("L_{22}", C)
L21 = named("L_{21}", Sigma21 @ L11.I.T)
cholesky_factor = named("L", blocks([L11, Zero(n1, n2)], [L21, L22]))

CONDITIONAL_ROOT = Derivation(
    "conditional-root",
    "One Cholesky factor contains the marginal and the conditional",
    "With the observed coordinates first, the diagonal blocks of the Cholesky factor are the "
    "factors of the marginal and of the conditional covariance, and the third block gives the "
    "gain.",
    [
        Step(
            "These blocks form a square root of the covariance. It is the Cholesky factor when "
            "$L_{11}$ and $L_{22}$ are.",
            cholesky_factor @ cholesky_factor.T,
            blocks([L11 @ L11.T, L11 @ L21.T], [L21 @ L11.T, L21 @ L21.T + L22 @ L22.T]),
            Sigma,
        ),
        Step("The gain takes one triangular solve.", K, L21 @ L11.I),
        Step("So does the mean.", conditional.mean, mu2 + L21 @ L11.I @ (x1 - mu1)),
    ],
    results={"cholesky": cholesky_factor, "gain": L21 @ L11.I, "conditional_root": L22},
    operations=["Distribution.condition", "Distribution.marginal"],
    uses=[CONDITIONAL],
    cites=[POSITIVE_DEFINITE_FACT],
)

DERIVATIONS = [COMPLETE_SQUARE, BLOCK_INVERSE, MARGINAL, CONDITIONAL, CONDITIONAL_ROOT]
