"""Symbols, formulas, cited facts and proof steps that several topics share."""

from dataclasses import dataclass

import sympy as sp

from ..engine.derivation import Step
from ..engine.expressions import (
    Expr,
    Identity,
    Kind,
    LogDet,
    Trace,
    Zero,
    blocks,
    positive_definite,
    root,
    sizes,
    vector,
)

n, n1, n2, m, r = sizes("n n1 n2 m r")
x, mu, Sigma = vector("x", n), vector("mu", n), positive_definite("Sigma", n)
L = root("L", Sigma)
epsilon = vector("epsilon", n, Kind.STANDARD_NORMAL)
LOG_2PI = sp.log(2 * sp.pi)

NORMALIZATION_FACT = "A Gaussian density integrates to one (see normalising-constant)."
POSITIVE_DEFINITE_FACT = (
    r"$v^\top P v > 0$ for positive definite $P$ and $v \ne 0$; such a $P$ has a square root."
)
GIBBS_INEQUALITY = (
    "A Kullback-Leibler divergence is non-negative, and is zero only between equal distributions."
)
AFFINE_CLOSURE = (
    "An affine image of a Gaussian is Gaussian, so its mean and covariance determine it."
)
LOG_INEQUALITY = r"$s - 1 - \log s \ge 0$ for $s > 0$, with equality only at $s = 1$."


@dataclass(frozen=True)
class Normal:
    """The defining formulas of the Gaussian N(`mean`, `cov`), as symbolic expressions."""

    mean: Expr
    cov: Expr

    def squared_mahalanobis(self, point: Expr) -> Expr:
        """Return the squared Mahalanobis distance of `point`."""
        offset = self._offset(point)
        return Trace(offset.T @ self.cov.I @ offset)

    def _offset(self, point: Expr) -> Expr:
        return point if isinstance(self.mean, Zero) else point - self.mean

    def logpdf_at_distance(self, squared_distance: Expr) -> Expr:
        """Return the log-density at the squared Mahalanobis distance `squared_distance`."""
        return -(self.cov.shape[0] * LOG_2PI + LogDet(self.cov) + squared_distance) / 2

    def logpdf(self, point: Expr) -> Expr:
        return self.logpdf_at_distance(self.squared_mahalanobis(point))

    def average_logpdf(self, data: Normal) -> Expr:
        """Return the mean log-density of samples with the mean and covariance of `data`."""
        mean_term = 0 if data.mean == self.mean else self.squared_mahalanobis(data.mean)
        return self.logpdf_at_distance(Trace(self.cov.I @ data.cov) + mean_term)

    def entropy(self) -> Expr:
        return -self.logpdf_at_distance(self.cov.shape[0])

    def kl(self, other: Normal) -> Expr:
        """Return the Kullback-Leibler divergence KL(`self` || `other`)."""
        return -self.entropy() - other.average_logpdf(self)


def create_centered_normal(cov: Expr) -> Normal:
    """Return the Gaussian with mean zero and covariance `cov`."""
    return Normal(Zero(cov.shape[0], 1), cov)


def prove_determinant_lemma(
    updated: Expr, base: Expr, left: Expr, right: Expr, capacitance: Expr
) -> Step:
    """Return the step that proves det(`updated`) = det(`base`) det(`capacitance`).

    `updated` is `base + left @ right`, and `capacitance` is `I + right @ base.I @ left`.
    """
    I1, I2 = Identity(left.shape[0]), Identity(left.shape[1])
    upper_zero, lower_zero = Zero(*left.shape), Zero(*right.shape)
    gain = right if isinstance(base, Identity) else right @ base.I
    return Step(
        "Factorise one bordered matrix into block-triangular matrices in two ways.",
        LogDet(updated),
        LogDet(blocks([updated, left], [lower_zero, I2]) @ blocks([I1, upper_zero], [-right, I2])),
        LogDet(blocks([base, left], [-right, I2])),
        LogDet(
            blocks([I1, upper_zero], [-gain, I2]) @ blocks([base, left], [lower_zero, capacitance])
        ),
        LogDet(capacitance) if isinstance(base, Identity) else LogDet(base) + LogDet(capacitance),
    )
