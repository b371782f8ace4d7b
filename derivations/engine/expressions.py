"""Shape-checked SymPy expressions that stay exactly as they were written.

SymPy's own matrix operators reorder sums and cancel factors on construction, which would
erase the steps that a derivation displays. Scalar arithmetic is SymPy's own. The docstring of
each node type lists its "Arguments", which are the items of its `args` in order.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from typing import Any, ClassVar

import sympy as sp
from sympy.core.symbol import Str

type Expr = Any  # Any SymPy expression; SymPy has no type annotations.
type Shape = tuple[Expr, Expr]


class Size(sp.Symbol):  # type: ignore[misc]
    """A symbolic number of rows or columns."""


class Kind(Enum):
    """The assumption about a matrix variable. Each value is its description on the pages."""

    GENERAL = "real"
    POSITIVE_DEFINITE = "symmetric positive definite"
    SYMMETRIC = "symmetric"
    DIAGONAL = "diagonal, with a positive diagonal"
    ORTHONORMAL = "with orthonormal columns"
    STANDARD_NORMAL = "standard normal, independent of everything else"
    ONES = "all ones"


class Node:
    """Base of all expression types in this module, with the hooks for SymPy's printers."""

    # SymPy's LaTeX hook, which Jupyter uses. `latex.py` imports this module and assigns it.
    _latex: ClassVar[Callable[[Expr, Expr], str]]

    def _sympystr(self: Expr, printer: Expr) -> str:
        # SymPy would otherwise choose a printer by class name, and print Sum as sympy.Sum.
        if isinstance(self, Variable):
            return self.name
        return f"{type(self).__name__}({', '.join(map(printer.doprint, self.args))})"


class Matrix(Node, sp.MatrixExpr):  # type: ignore[misc]
    """Base of the matrix expressions: ``@`` multiplies, ``*`` scales, ``.I`` inverts."""

    def __new__(cls, *args: Expr) -> Expr:
        node = sp.Basic.__new__(cls, *map(sp.sympify, args))
        node._shape = node.infer_shape()
        return node

    def infer_shape(self) -> Shape:
        """Return the shape that follows from `args`; raise ValueError if they are incompatible."""
        shape: Shape = self.args[0].shape
        return shape

    @property
    def shape(self) -> Shape:
        shape: Shape = self._shape
        return shape

    @property
    def T(self) -> Expr:
        return Transposed(self)

    @property
    def I(self) -> Expr:  # noqa: E743
        return Inverted(self)

    def __add__(self, other: Expr) -> Expr:
        return Sum(*(self.args if isinstance(self, Sum) else (self,)), other)

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __neg__(self) -> Expr:
        return self * -1

    def __mul__(self, scalar: Expr) -> Expr:
        return Scaled(self, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: Expr) -> Expr:
        return self * (sp.S.One / scalar)

    def __matmul__(self, other: Expr) -> Expr:
        left_factors = self.args if isinstance(self, Product) else (self,)
        right_factors = other.args if isinstance(other, Product) else (other,)
        return Product(*left_factors, *right_factors)


def _require_shapes(is_valid: bool, expected: str, *operands: Expr) -> None:
    """Unless `is_valid`, raise ValueError with `expected` and the shapes of `operands`."""
    if not is_valid:
        shapes = ", ".join(str(getattr(operand, "shape", "a scalar")) for operand in operands)
        raise ValueError(f"expected {expected}, got operands of shape {shapes}")


def is_square(matrix: Expr) -> bool:
    """Return whether the two symbolic sizes of `matrix` are identical."""
    return bool(matrix.shape[0] == matrix.shape[1])


def _get_square_shape(matrix: Expr) -> Shape:
    """Return the shape of `matrix`; raise ValueError unless it is square."""
    _require_shapes(is_square(matrix), "a square matrix", matrix)
    return matrix.shape[0], matrix.shape[1]


class Variable(Matrix):
    """A free matrix. Arguments: n_rows, n_columns, name, kind."""

    def infer_shape(self) -> Shape:
        return self.args[0], self.args[1]

    @property
    def name(self) -> str:
        return str(self.args[2].name)

    @property
    def kind(self) -> Kind:
        return Kind[self.args[3].name]


class NamedMatrix(Matrix):
    """A matrix abbreviation, printed by its name. Arguments: body, name."""


class Identity(Matrix):
    """The identity matrix. Argument: size."""

    def infer_shape(self) -> Shape:
        return self.args[0], self.args[0]


class Zero(Matrix):
    """The zero matrix. Arguments: n_rows, n_columns."""

    def infer_shape(self) -> Shape:
        return self.args[0], self.args[1]


class Sum(Matrix):
    """A sum of matrices. Arguments: the terms."""

    def infer_shape(self) -> Shape:
        shapes = {getattr(term, "shape", None) for term in self.args}
        _require_shapes(len(shapes) == 1, "terms of one shape", *self.args)
        return super().infer_shape()


class Product(Matrix):
    """A matrix product. Arguments: the factors."""

    def infer_shape(self) -> Shape:
        for left, right in zip(self.args, self.args[1:], strict=False):
            _require_shapes(left.shape[1] == right.shape[0], "matching inner sizes", left, right)
        return self.args[0].shape[0], self.args[-1].shape[1]


class Scaled(Matrix):
    """A scalar multiple. Arguments: matrix, scalar."""

    def infer_shape(self) -> Shape:
        _require_shapes(not isinstance(self.args[1], Matrix), "a matrix and a scalar", *self.args)
        return super().infer_shape()


class Transposed(Matrix):
    """The transpose. Argument: matrix."""

    def infer_shape(self) -> Shape:
        n_rows, n_columns = self.args[0].shape
        return n_columns, n_rows


class SquareMatrixFunction(Matrix):
    """Base of the functions that map a square matrix, their first argument, to one of its shape."""

    def infer_shape(self) -> Shape:
        return _get_square_shape(self.args[0])


class Inverted(SquareMatrixFunction):
    """The inverse. Argument: matrix."""


class Root(SquareMatrixFunction):
    """Any square R with R R' = P. It evaluates to the Cholesky factor. Arguments: P, name."""


class Sqrt(SquareMatrixFunction):
    """The positive square root of a diagonal matrix. Argument: matrix."""


class Diag(SquareMatrixFunction):
    """The matrix with its off-diagonal entries set to zero. Argument: matrix."""


class Blocks(Matrix):
    """A partitioned matrix. Arguments: one tuple of blocks for each row."""

    def infer_shape(self) -> Shape:
        heights = [row[0].shape[0] for row in self.args]
        widths = [block.shape[1] for block in self.args[0]]
        for height, row in zip(heights, self.args, strict=True):
            is_valid = [block.shape for block in row] == [(height, width) for width in widths]
            _require_shapes(is_valid, "blocks with matching heights and widths", *row)
        return sum(heights), sum(widths)


class Expectation(Matrix):
    """The mean over all standard normal variables. Argument: a matrix at most quadratic in them."""


class MatrixComponentSum(Matrix):
    """A sum over components. Arguments: term, the variables that differ between them."""


class Scalar(Node, sp.Expr):  # type: ignore[misc]
    """Base of the scalar expressions that SymPy treats as opaque."""

    is_commutative = True
    is_number = False


class NamedScalar(Scalar):
    """A scalar abbreviation, printed by its name. Arguments: body, name."""

    def sort_key(self, order: Any = None) -> Any:
        """Sort like a function if the name has parentheses, and otherwise like a symbol."""
        name = self.args[1].name
        return (sp.Function(name)() if "(" in name else sp.Symbol(name)).sort_key(order)


class ScalarComponentSum(Scalar):
    """A sum over components. Arguments: term, the variables that differ between them."""


class Trace(Scalar):
    """The trace, which also turns a 1 x 1 matrix into its entry. Argument: matrix."""

    def __new__(cls, matrix: Expr) -> Expr:
        _get_square_shape(matrix)
        return sp.Expr.__new__(cls, matrix)


class LogDet(Scalar):
    """The logarithm of the absolute value of the determinant. Argument: matrix."""

    def __new__(cls, matrix: Expr) -> Expr:
        _get_square_shape(matrix)
        return sp.Expr.__new__(cls, matrix)


class DirectionalDerivative(Scalar):
    """A directional derivative. Arguments: scalar function, matrix variable, direction."""

    def __new__(cls, function: Expr, variable: Expr, direction: Expr) -> Expr:
        is_valid = isinstance(variable, Variable) and variable.shape == direction.shape
        _require_shapes(is_valid, "a variable and a direction of its shape", variable, direction)
        return sp.Expr.__new__(cls, function, variable, direction)


class Limit(Scalar):
    """A limit, from above unless at infinity. Arguments: function, scalar variable, point."""

    def __new__(cls, function: Expr, variable: Expr, point: Expr) -> Expr:
        point = sp.sympify(point)
        if not isinstance(variable, sp.Symbol) or not (point.is_Rational or point is sp.oo):
            raise ValueError(
                "expected a scalar variable and a rational or infinite point, "
                f"got variable={variable} and point={point}"
            )
        return sp.Expr.__new__(cls, sp.sympify(function), variable, point)


# The constructors from here to `squared_norm` are the notation of the topics, so they are named
# after the mathematical objects that they return.


def sizes(names: str) -> Expr:
    """Create a `Size` for each of the space-separated `names`."""
    return sp.symbols(names, cls=Size)


def positive_scalars(names: str) -> Expr:
    """Create a positive scalar variable for each of the space-separated `names`."""
    return sp.symbols(names, positive=True)


def matrix(name: str, n_rows: Expr, n_columns: Expr, kind: Kind = Kind.GENERAL) -> Expr:
    """Create the matrix variable `name` (n_rows, n_columns), with the assumption `kind`."""
    return Variable(n_rows, n_columns, Str(name), Str(kind.name))


def vector(name: str, size: Expr, kind: Kind = Kind.GENERAL) -> Expr:
    """Create the column vector variable `name` (size, 1), with the assumption `kind`."""
    return matrix(name, size, 1, kind)


def positive_definite(name: str, size: Expr) -> Expr:
    """Create the symmetric positive definite variable `name` (size, size)."""
    return matrix(name, size, size, Kind.POSITIVE_DEFINITE)


def diagonal(name: str, size: Expr) -> Expr:
    """Create the diagonal variable `name` (size, size), whose diagonal is positive."""
    return matrix(name, size, size, Kind.DIAGONAL)


def named(name: str, body: Expr) -> Expr:
    """Create an abbreviation that equals the matrix or scalar `body` and prints as `name`."""
    return (NamedMatrix if isinstance(body, Matrix) else NamedScalar)(body, Str(name))


def root(name: str, square: Expr) -> Expr:
    """Create a square matrix R with R R' = `square`, which prints as `name`."""
    return Root(square, Str(name))


def blocks(*rows: Sequence[Expr]) -> Expr:
    """Create a partitioned matrix from `rows`, each a sequence of blocks."""
    return Blocks(*(sp.Tuple(*row) for row in rows))


def stack(*matrices: Expr) -> Expr:
    """Concatenate `matrices` vertically."""
    return blocks(*([block] for block in matrices))


def block_diagonal(first: Expr, second: Expr) -> Expr:
    """Create the partitioned matrix [[first, 0], [0, second]]."""
    upper_right = Zero(first.shape[0], second.shape[1])
    lower_left = Zero(second.shape[0], first.shape[1])
    return blocks([first, upper_right], [lower_left, second])


def sum_components(term: Expr, component_variables: Sequence[Expr]) -> Expr:
    """Sum `term` over the components, each of which has its own `component_variables`."""
    node_type = MatrixComponentSum if isinstance(term, Matrix) else ScalarComponentSum
    return node_type(term, sp.Tuple(*component_variables))


def outer(operand: Expr) -> Expr:
    """Return the product of `operand` and its transpose."""
    return operand @ operand.T


def squared_norm(operand: Expr) -> Expr:
    """Return the sum of the squared entries of `operand`."""
    return Trace(operand.T @ operand)


def unwrap_names(expr: Expr) -> Expr:
    """Return `expr` without its outermost abbreviations; nested operands keep theirs."""
    while isinstance(expr, NamedMatrix | NamedScalar):
        expr = expr.args[0]
    return expr


def iterate_nodes(*exprs: Expr) -> Iterator[Expr]:
    """Yield each distinct subexpression of `exprs` in post-order, so after its operands."""
    visited = set()

    def visit(expr: Expr) -> Iterator[Expr]:
        if expr not in visited:
            visited.add(expr)
            for operand in expr.args:
                yield from visit(operand)
            yield expr

    for expr in exprs:
        yield from visit(expr)


@cache
def find_free_variables(expr: Expr) -> frozenset[Expr]:
    """Return the variables of `expr` that no sum, integral or limit binds. Sizes are excluded."""
    if isinstance(expr, Variable | sp.Symbol):
        return frozenset() if isinstance(expr, Size) else frozenset([expr])
    if isinstance(expr, sp.Integral):
        bound_variable, *endpoints = expr.limits[0]
        free_variables = find_free_variables(expr.function) - {bound_variable}
        return free_variables.union(*map(find_free_variables, endpoints))
    if isinstance(expr, Limit):
        return find_free_variables(expr.args[0]) - {expr.args[1]}
    if isinstance(expr, MatrixComponentSum | ScalarComponentSum):
        return find_free_variables(expr.args[0]) - set(expr.args[1])
    return frozenset().union(*map(find_free_variables, expr.args))


def get_differentiation_variable(expr: Expr) -> Expr | None:
    """Return the variable of the derivative `expr`, or None if `expr` is not a derivative."""
    if isinstance(expr, sp.Derivative):
        return expr.variables[0]
    return expr.args[1] if isinstance(expr, DirectionalDerivative) else None


def is_random(expr: Expr) -> bool:
    """Return whether `expr` is a standard normal variable."""
    return isinstance(expr, Variable) and expr.kind is Kind.STANDARD_NORMAL


def _find_component_sums(*exprs: Expr) -> Iterator[Expr]:
    """Yield the subexpressions of `exprs` that are sums over components."""
    for node in iterate_nodes(*exprs):
        if isinstance(node, MatrixComponentSum | ScalarComponentSum):
            yield node


def find_component_variables(*exprs: Expr) -> frozenset[Expr]:
    """Return the variables that have one value per component in some sum in `exprs`."""
    return frozenset(variable for node in _find_component_sums(*exprs) for variable in node.args[1])


def find_input_variables(*exprs: Expr) -> list[Expr]:
    """Return the variables that need a value to evaluate `exprs`, sorted by name."""
    summands = (node.args[0] for node in _find_component_sums(*exprs))
    variables = frozenset[Expr]().union(*map(find_free_variables, (*exprs, *summands)))
    inputs = (
        v for v in variables if getattr(v, "kind", None) not in (Kind.STANDARD_NORMAL, Kind.ONES)
    )
    return sorted(inputs, key=lambda variable: variable.name)
