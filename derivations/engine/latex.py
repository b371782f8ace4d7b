"""Rendering of expressions as LaTeX."""

from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter

from . import expressions as ex
from .expressions import Expr


def is_abbreviation(expr: Expr) -> bool:
    """Return whether `expr` is printed as a name, which a separate equation defines."""
    return isinstance(expr, ex.NamedMatrix | ex.NamedScalar | ex.Root)


def _parenthesize(latex: str) -> str:
    return rf"\left({latex}\right)"


class LatexRenderer(LatexPrinter):  # type: ignore[misc]
    """SymPy's LaTeX printer, extended to the node types of `expressions.py`.

    A name that depends on any of `component_variables` gets the superscript (k). The methods named
    `_print*` and `_as_ordered_terms` override SymPy's.
    """

    def __init__(self, component_variables: frozenset[Expr] = frozenset()) -> None:
        super().__init__()
        self._component_variables = component_variables

    def render(self, expr: Expr) -> str:
        """Return the LaTeX of `expr`."""
        return str(self.doprint(expr))

    def render_side(self, expr: Expr) -> str:
        """Render `expr` as one side of an equality, where a (1, 1) sum needs no parentheses."""
        is_entry = isinstance(expr, ex.Trace) and expr.args[0].shape[0] == 1
        return self.render(expr.args[0] if is_entry and isinstance(expr.args[0], ex.Sum) else expr)

    def render_definition(self, abbreviation: Expr) -> str:
        """Render the equation that defines `abbreviation`, as a line of an aligned environment."""
        left = abbreviation @ abbreviation.T if isinstance(abbreviation, ex.Root) else abbreviation
        return f"{self.render(left)} &= {self.render(abbreviation.args[0])}"

    def _print(self, expr: Expr, **settings: Any) -> str:
        if is_abbreviation(expr):
            return self._render_name(expr, expr.args[1].name)
        if isinstance(expr, ex.Variable | sp.Symbol):
            return self._render_name(expr, sp.latex(sp.Symbol(expr.name)))
        if isinstance(expr, ex.MatrixComponentSum | ex.ScalarComponentSum):
            return rf"\sum_k \left[{self.render(expr.args[0])}\right]"
        if isinstance(expr, ex.Matrix):
            return self._render_matrix_node(expr)
        if isinstance(expr, ex.Scalar):
            return self._render_scalar_node(expr)
        if isinstance(expr, sp.Add):
            return self._render_scalar_sum(expr)
        return str(super()._print(expr, **settings))

    def _print_Pow(self, expr: Expr) -> str:
        if isinstance(expr.base, ex.Scalar) and not is_abbreviation(expr.base) and expr.exp > 0:
            return f"{_parenthesize(self.render(expr.base))}^{{{self.render(expr.exp)}}}"
        return str(super()._print_Pow(expr))

    def _print_loggamma(self, expr: Expr) -> str:
        return rf"\log\Gamma{_parenthesize(self.render(expr.args[0]))}"

    def _print_polygamma(self, expr: Expr) -> str:
        return rf"\psi{_parenthesize(self.render(expr.args[1]))}"

    def _as_ordered_terms(self, expr: Expr, order: Any = None) -> list[Expr]:
        """Return the terms of the sum `expr`, those with a negative coefficient last."""
        return sorted(expr.as_ordered_terms(), key=lambda term: bool(term.as_coeff_Mul()[0] < 0))

    def _render_name(self, expr: Expr, name: str) -> str:
        """Return `name`, with the superscript (k) if `expr` differs between components."""
        if not ex.find_free_variables(expr) & self._component_variables:
            return name
        symbol, parenthesis, arguments = name.partition("(")
        return f"{symbol}^{{(k)}}{parenthesis}{arguments}"

    def _render_scalar_sum(self, expr: Expr) -> str:
        """Render the sum `expr`, factoring out a 1/2 that SymPy has distributed over its terms."""
        coefficients = [term.as_coeff_Mul()[0] for term in expr.args]
        if any(coefficient.q != 2 for coefficient in coefficients):
            return str(self._print_Add(expr))
        sign = -1 if all(coefficient < 0 for coefficient in coefficients) else 1
        doubled_sum = _parenthesize(self.render(2 * sign * expr))
        return rf"{'- ' if sign < 0 else ''}\frac{{1}}{{2}} {doubled_sum}"

    def _render_factor(self, expr: Expr) -> str:
        """Render `expr` as a factor of a product, in parentheses if it has lower precedence."""
        has_lower_precedence = isinstance(expr, ex.Sum | ex.Scaled | sp.Add)
        return _parenthesize(self.render(expr)) if has_lower_precedence else self.render(expr)

    def _render_operand(self, expr: Expr) -> str:
        """Render `expr` as the operand of a unary operator, where a product needs parentheses."""
        is_product = isinstance(expr, ex.Product)
        return _parenthesize(self.render(expr)) if is_product else self._render_factor(expr)

    def _render_power(self, base: Expr, exponent: str) -> str:
        """Render the matrix `base` with the LaTeX `exponent` as its superscript."""
        latex = self._render_operand(base)
        if "^" in latex and not latex.endswith((r"\right)", r"\end{bmatrix}")):
            latex = _parenthesize(latex)
        return f"{latex}^{{{exponent}}}"

    def _render_signed_term(self, term: Expr) -> str:
        """Render `term` of a matrix sum with its preceding plus or minus sign."""
        if not (isinstance(term, ex.Scaled) and term.args[1] == -1):
            return f" + {self.render(term)}"
        subtrahend = term.args[0]
        render = self._render_factor if isinstance(subtrahend, ex.Sum) else self.render
        return f" - {render(subtrahend)}"

    def _render_matrix_node(self, expr: Expr) -> str:
        """Render the matrix `expr` by the rule for its node type."""
        operand = expr.args[0]
        match expr:
            case ex.Identity():
                return "I"
            case ex.Zero():
                return "0"
            case ex.Sum():
                return self.render(operand) + "".join(map(self._render_signed_term, expr.args[1:]))
            case ex.Product():
                return " ".join(map(self._render_factor, expr.args))
            case ex.Scaled():
                scalar = "-" if expr.args[1] == -1 else self._render_factor(expr.args[1]) + r"\,"
                return f"{scalar} {self._render_factor(operand)}"
            case ex.Transposed() if isinstance(operand, ex.Inverted):
                return self._render_power(operand.args[0], r"-\top")
            case ex.Transposed():
                return self._render_power(operand, r"\top")
            case ex.Inverted() if isinstance(operand, ex.Sqrt):
                return self._render_power(operand.args[0], "-1/2")
            case ex.Inverted():
                return self._render_power(operand, "-1")
            case ex.Sqrt():
                return self._render_power(operand, "1/2")
            case ex.Diag():
                return r"\operatorname{diag}" + _parenthesize(self.render(operand))
            case ex.Expectation():
                return rf"\operatorname{{E}}\left[{self.render(operand)}\right]"
            case ex.Blocks():
                rows = r" \\ ".join(" & ".join(map(self.render, row)) for row in expr.args)
                return rf"\begin{{bmatrix}} {rows} \end{{bmatrix}}"
        raise TypeError(f"cannot render the node type {type(expr).__name__}")

    def _render_scalar_node(self, expr: Expr) -> str:
        """Render the scalar `expr` by the rule for its node type."""
        operand = expr.args[0]
        match expr:
            case ex.LogDet():
                return rf"\log\left|\det {self._render_operand(operand)}\right|"
            case ex.DirectionalDerivative():
                function, variable, direction = map(self.render, expr.args)
                return rf"\partial_{{{variable}}} {function}\left[{direction}\right]"
            case ex.Limit():
                variable, point = map(self.render, expr.args[1:])
                return rf"\lim_{{{variable} \to {point}}} {self._render_factor(operand)}"
            case ex.Trace():
                if isinstance(operand, ex.Product) and isinstance(operand.args[0], ex.Transposed):
                    matrix = operand.args[0].args[0]
                    if operand == matrix.T @ matrix:
                        return rf"\left\|{self.render(matrix)}\right\|^2"
                if operand.shape[0] == 1:
                    return self._render_factor(operand)
                return r"\operatorname{tr}" + _parenthesize(self.render(operand))
        raise TypeError(f"cannot render the node type {type(expr).__name__}")


def _render_for_sympy(node: Expr, printer: LatexPrinter) -> str:
    """Render `node` on behalf of SymPy's own `printer`, which does not know its type."""
    return LatexRenderer(ex.find_component_variables(node)).render(node)


ex.Node._latex = _render_for_sympy
