"""Symbolic integrals, limits and derivatives.

SymPy supplies those of scalar functions. Matrix derivatives use the textbook rules instead, because
SymPy differentiates log det to zero.
"""

from functools import cache

import sympy as sp

from . import expressions as ex
from .expressions import Expr
from .rewriting import NotProvedError


def expand_scalar_names(expr: Expr) -> Expr:
    """Return `expr` with every named scalar replaced by its body."""
    return expr.replace(ex.NamedScalar, lambda body, _: body)


@cache
def compute_integral(integral: Expr) -> Expr:
    """Return the closed form of the one-dimensional `integral`."""
    # SymPy recognizes a gamma density as a product of powers, not as exp(log-density).
    integrand = integral.function.replace(sp.loggamma, lambda shape: sp.log(sp.gamma(shape)))
    integrand = integrand.replace(sp.exp, lambda exponent: sp.exp(exponent).simplify())
    value = sp.Integral(integrand, *integral.limits).doit()
    if integrand.has(sp.gamma):
        value = value.simplify()
    if value.has(sp.Integral):
        raise NotProvedError(f"SymPy finds no closed form for {integral}")
    return value.rewrite(sp.erfc) if value.has(sp.erf) else value


@cache
def compute_scalar_derivative(derivative: Expr) -> Expr:
    """Return the closed form of `derivative`, a `sympy.Derivative` of a function of scalars."""
    value = expand_scalar_names(derivative).doit()
    value = value.replace(sp.beta, lambda a, b: sp.beta(a, b).rewrite(sp.gamma))
    if value.has(sp.Derivative):
        raise NotProvedError(f"SymPy finds no closed form for {derivative}")
    return value


@cache
def compute_limit(function: Expr, variable: Expr, point: Expr) -> Expr:
    """Return the finite limit of `function` as `variable` tends to `point`.

    SymPy finds no limit of an incomplete beta function, so this applies its continuity, its
    values at 0 and 1, and the limit laws for sums and products.
    """
    function = expand_scalar_names(function)
    if variable not in ex.find_free_variables(function):
        return function
    if isinstance(function, sp.betainc_regularized):
        a, b, lower, upper = function.args
        if lower == 0 and a.is_positive and b.is_positive and not sp.Tuple(a, b).has(variable):
            upper = compute_limit(upper, variable, point)
            return upper if upper in (0, 1) else function.func(a, b, lower, upper)
    elif isinstance(function, sp.Add | sp.Mul) and function.has(sp.betainc_regularized):
        return function.func(*(compute_limit(arg, variable, point) for arg in function.args))
    elif not function.has(sp.betainc_regularized, ex.Scalar):
        value = sp.limit(function, variable, point)
        if not value.has(sp.Limit, sp.AccumBounds, sp.oo, -sp.oo, sp.zoo, sp.nan):
            return value
    raise NotProvedError(f"found no finite limit of {function} as {variable} tends to {point}")


def compute_directional_derivative(expr: Expr, variable: Expr, direction: Expr) -> Expr:
    """Return the derivative of `expr` in the matrix `variable` along the matrix `direction`."""

    def differentiate(operand: Expr) -> Expr:
        return compute_directional_derivative(operand, variable, direction)

    if variable not in ex.find_free_variables(expr):
        return ex.Zero(*expr.shape) if isinstance(expr, ex.Matrix) else sp.S.Zero
    operands = expr.args
    match expr:
        case ex.Variable():
            return direction
        case ex.NamedMatrix() | ex.NamedScalar():
            return differentiate(operands[0])
        case ex.Sum() | ex.Transposed() | ex.Trace() | ex.Diag() | sp.Add():
            return expr.func(*map(differentiate, operands))
        case ex.Product() | ex.Scaled() | sp.Mul():
            terms = [
                expr.func(*operands[:index], differentiate(operand), *operands[index + 1 :])
                for index, operand in enumerate(operands)
            ]
            return ex.Sum(*terms) if isinstance(expr, ex.Matrix) else sp.Add(*terms)
        case ex.Inverted():
            return -(expr @ differentiate(operands[0]) @ expr)
        case ex.LogDet():
            return ex.Trace(operands[0].I @ differentiate(operands[0]))
    raise NotProvedError(f"no rule differentiates {expr} in {variable}")
