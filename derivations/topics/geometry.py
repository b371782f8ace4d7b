"""Factorisations and affine maps

The Cholesky factorisation, the eigendecomposition, level sets and linear changes of variable.
"""

from ..engine.derivation import Derivation, Step
from ..engine.expressions import (
    Expectation,
    Kind,
    LogDet,
    Sqrt,
    Trace,
    diagonal,
    matrix,
    named,
    outer,
    positive_scalars,
    squared_norm,
    vector,
)
from .density import MOMENTS, gaussian, log_density, random_vector
from .notation import AFFINE_CLOSURE, L, Normal, Sigma, m, mu, n, x

U, Lambda = matrix("U", n, n, Kind.ORTHONORMAL), diagonal("Lambda", n)
Pi = matrix("Pi", n, n, Kind.ORTHONORMAL)
A, b, c = matrix("A", m, n), vector("b", m), vector("c", n)
rho = positive_scalars("rho")

spectral = Normal(mu, named(r"\Sigma", U @ Lambda @ U.T))
rotated = named("y", U.T @ (x - mu))
boundary = named(r"x_\rho", mu + rho * (U @ Sqrt(Lambda) @ c))
transformed_vector = named("Y", A @ random_vector + b)
transformed = Normal(A @ mu + b, A @ Sigma @ A.T)

CHOLESKY = Derivation(
    "cholesky",
    "The Cholesky factorisation",
    r"A square root of $\Sigma$ gives the inverse, the determinant and the distance. The Cholesky "
    "factor is the root that is lower triangular with a positive diagonal; without the sign "
    "condition it is not unique.",
    [
        Step("The inverse is a Gram matrix, so it is positive definite.", Sigma.I, L.I.T @ L.I),
        Step(
            r"The determinant is $(\det L)^2$, so it is positive.",
            LogDet(Sigma),
            LogDet(L @ L.T),
            2 * LogDet(L),
        ),
        Step(
            "The squared distance takes one triangular solve.",
            gaussian.squared_mahalanobis(x),
            squared_norm(L.I @ (x - mu)),
        ),
        Step(
            "Every quadratic form is a sum of squares. With $c$ a coordinate vector, it is a "
            "diagonal entry, which is therefore positive.",
            Trace(c.T @ Sigma @ c),
            squared_norm(L.T @ c),
        ),
    ],
    results={"precision": Sigma.I},
    definitions={"cholesky": L, "whitened": L.I @ (x - mu)},
    known_as=["whitening"],
    operations=["Gaussian.cholesky", "MvNormal.from_cholesky", "MvNormal.from_precision"],
    cites=[
        "A positive definite matrix has exactly one lower-triangular root with a positive diagonal."
    ],
)

EIGEN = Derivation(
    "eigen",
    "The eigendecomposition, and why level sets are ellipses",
    "Let the columns $u_j$ of $U$ be unit eigenvectors, so that "
    r"$\Sigma = \sum_j \lambda_j u_j u_j^\top$. Points of equal density lie on an ellipsoid with "
    r"centre $\mu$, axes along the $u_j$ and semi-axis lengths proportional to $\sqrt{\lambda_j}$.",
    [
        Step("The columns are eigenvectors.", spectral.cov @ U, U @ Lambda),
        Step("The inverse has the reciprocal eigenvalues.", spectral.cov.I, U @ Lambda.I @ U.T),
        Step(
            r"$\det U$ is $1$ or $-1$: $U$ may reflect as well as rotate.",
            2 * LogDet(U),
            LogDet(U.T @ U),
            0,
        ),
        Step(
            "So the determinant is the eigenvalues' product.", LogDet(spectral.cov), LogDet(Lambda)
        ),
        Step(
            r"In the coordinates $y$ the squared distance is $\sum_j y_j^2 / \lambda_j$.",
            spectral.squared_mahalanobis(x),
            Trace(rotated.T @ Lambda.I @ rotated),
        ),
        Step(
            r"The level set at distance $\rho$ is thus the image of the unit sphere $|c| = 1$.",
            spectral.squared_mahalanobis(boundary),
            rho**2 * squared_norm(c),
        ),
    ],
    results={
        "precision": U @ Lambda.I @ U.T,
        "squared_mahalanobis": Trace(rotated.T @ Lambda.I @ rotated),
        "boundary": boundary,
    },
    definitions={"cov": spectral.cov},
    known_as=["spectral theorem", "principal axes"],
    operations=[
        "Gaussian.principal_axes",
        "Gaussian.ellipse",
        "Ellipse.center",
        "Ellipse.radii",
        "Ellipse.axes",
        "Ellipse.angle",
        "Ellipse.boundary",
    ],
    cites=[
        "The spectral theorem: a positive definite matrix has orthonormal eigenvectors and "
        "positive eigenvalues."
    ],
)

permuted = Normal(Pi @ mu, Pi @ Sigma @ Pi.T)

PERMUTATION = Derivation(
    "permutation",
    "Reordering the coordinates",
    r"A permutation matrix $\Pi$ is orthogonal, and nothing more is used. Reordering $x$, "
    r"$\mu$ and both axes of $\Sigma$ leaves the density unchanged, so any subset of the "
    "coordinates may be taken to come first.",
    [
        Step("The inverse is permuted in the same way.", permuted.cov.I, Pi @ Sigma.I @ Pi.T),
        Step("The determinant does not change.", LogDet(permuted.cov), LogDet(Sigma)),
        Step("So the density does not change.", permuted.logpdf(Pi @ x), log_density),
    ],
    results={"mean": permuted.mean, "cov": permuted.cov},
    operations=["Distribution.marginal", "Distribution.condition"],
)

AFFINE_MAP = Derivation(
    "affine",
    "Affine maps",
    r"$AX + b$ has mean $A\mu + b$ and covariance $A\Sigma A^\top$, the Gram matrix of $AL$.",
    [
        Step(
            "Expectation is linear.",
            Expectation(transformed_vector),
            A @ Expectation(random_vector) + b,
            transformed.mean,
        ),
        Step(
            "The offset $b$ cancels in the covariance.",
            Expectation(outer(transformed_vector - transformed.mean)),
            A @ Expectation(outer(random_vector - mu)) @ A.T,
            transformed.cov,
            outer(A @ L),
        ),
    ],
    results={"mean": transformed.mean, "cov": transformed.cov},
    operations=["Distribution.affine"],
    uses=[MOMENTS],
    cites=[AFFINE_CLOSURE],
)

DERIVATIONS = [CHOLESKY, EIGEN, PERMUTATION, AFFINE_MAP]
