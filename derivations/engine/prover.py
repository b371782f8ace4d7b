"""Proofs for all sizes: two expressions are equal when their difference reduces to zero."""

from collections.abc import Callable
from enum import Enum
from functools import reduce
from typing import NamedTuple

import sympy as sp

from . import expressions as ex
from .algebra import Algebra, is_zero_scalar
from .calculus import (
    compute_directional_derivative,
    compute_integral,
    compute_limit,
    compute_scalar_derivative,
    expand_scalar_names,
)
from .expressions import Expr, Shape
from .rewriting import NotProvedError, Polynomial, add, create_monomial, scale, subtract

# Bounds on Knuth-Bendix completion, which need not terminate.
_MAX_COMPLETION_ROUNDS = 12
_OVERLAPS_PER_ROUND = 40
_MAX_OVERLAP_LENGTH = 14


class Axiom(Enum):
    """What the prover takes as given, beyond the ring laws of matrices and transposition."""

    INVERSE = "A square matrix with a one-sided inverse has that matrix as its only inverse."
    TRACE = "The trace is linear, and unchanged by transposition and by cyclic shifts."
    DETERMINANT = (
        "The determinant is multiplicative and unchanged by transposition; that of a "
        "block-triangular matrix is the product of those of its diagonal blocks."
    )
    DIAGONAL = "Diagonal matrices commute, and move out of the diagonal part of a product."
    MOMENTS = r"Expectation is linear; a standard normal $z$ has mean 0 and $E[zz^\top] = I$."
    TOTAL = "A finite sum is linear."
    DERIVATIVE = (
        r"The product rule, $d(A^{-1}) = -A^{-1}\,dA\,A^{-1}$ and "
        r"$d\log\det A = \operatorname{tr}(A^{-1}dA)$."
    )
    CALCULUS = "SymPy's one-dimensional integrals, and its derivatives of functions of scalars."
    LIMIT = (
        "SymPy's finite limits, and their sums and products. The regularised incomplete beta "
        "function is continuous, with value 0 at 0 and 1 at 1."
    )
    GAMMA = r"$\Gamma(a + 1) = a\,\Gamma(a)$."


_AXIOM_BY_NODE_TYPE = {
    ex.Inverted: Axiom.INVERSE,
    ex.Trace: Axiom.TRACE,
    ex.LogDet: Axiom.DETERMINANT,
    ex.Diag: Axiom.DIAGONAL,
    ex.Sqrt: Axiom.DIAGONAL,
    ex.Expectation: Axiom.MOMENTS,
    ex.MatrixComponentSum: Axiom.TOTAL,
    ex.ScalarComponentSum: Axiom.TOTAL,
    ex.DirectionalDerivative: Axiom.DERIVATIVE,
    sp.Integral: Axiom.CALCULUS,
    sp.Derivative: Axiom.CALCULUS,
    ex.Limit: Axiom.LIMIT,
    sp.loggamma: Axiom.GAMMA,
}


def find_axioms(*exprs: Expr) -> list[Axiom]:
    """Return the axioms that a proof about `exprs` may use."""
    axioms = set()
    for node in ex.iterate_nodes(*exprs):
        axioms.add(_AXIOM_BY_NODE_TYPE.get(type(node)))
        if isinstance(node, ex.Root) or getattr(node, "kind", None) is ex.Kind.ORTHONORMAL:
            axioms.add(Axiom.INVERSE)
        if getattr(node, "kind", None) is ex.Kind.DIAGONAL:
            axioms.add(Axiom.DIAGONAL)
    return [axiom for axiom in Axiom if axiom in axioms]


class BlockMatrix(NamedTuple):
    """A partitioned matrix, in which `blocks[i][j]` has the shape (heights[i], widths[j])."""

    heights: list[Expr]
    widths: list[Expr]
    blocks: list[list[Polynomial]]

    @property
    def partition(self) -> tuple[list[Expr], list[Expr]]:
        return self.heights, self.widths

    @property
    def is_partitioned(self) -> bool:
        return len(self.heights) > 1 or len(self.widths) > 1

    def map_blocks(self, function: Callable[[Polynomial], Polynomial]) -> BlockMatrix:
        """Return the matrix with `function` applied to each block."""
        return self._replace(blocks=[list(map(function, row)) for row in self.blocks])


def _create_single_block(shape: Shape, polynomial: Polynomial) -> BlockMatrix:
    """Return the matrix of `shape` whose only block is `polynomial`."""
    return BlockMatrix([shape[0]], [shape[1]], [[polynomial]])


def _create_block_identity(sizes: list[Expr]) -> BlockMatrix:
    """Return the identity matrix whose diagonal blocks have the given `sizes`."""
    indices = range(len(sizes))
    blocks = [[create_monomial() if i == j else {} for j in indices] for i in indices]
    return BlockMatrix(sizes, sizes, blocks)


def _require_equal_partitions(left: object, right: object) -> None:
    """Raise NotProvedError unless the block sizes `left` and `right` are equal."""
    if left != right:
        raise NotProvedError(f"expected equal partitions, got {left} and {right}")


def _add_block_matrices(left: BlockMatrix, right: BlockMatrix) -> BlockMatrix:
    """Return the sum of `left` and `right`, which must have the same partition."""
    _require_equal_partitions(left.partition, right.partition)
    row_pairs = zip(left.blocks, right.blocks, strict=True)
    return left._replace(blocks=[list(map(add, *rows, strict=True)) for rows in row_pairs])


def _cancel_exp_log(exponential: Expr) -> Expr | None:
    """Return `exponential` with its scalar names expanded if that cancels the exp, or None."""
    expanded = None if exponential.has(ex.Matrix) else expand_scalar_names(exponential)
    return None if expanded is None or expanded.has(sp.exp) else expanded


class Prover:
    """Proves a sequence of equalities, with the earlier ones available as lemmas.

    A matrix expression is expanded to a `BlockMatrix` of polynomials, and a scalar expression to a
    SymPy expression in commuting symbols.
    """

    def __init__(self) -> None:
        self._algebra = Algebra()
        self._lemmas: dict[Expr, Expr] = {}  # Maps an expression to its replacement.
        self._matrix_cache: dict[Expr, BlockMatrix] = {}
        self._scalar_cache: dict[Expr, Expr] = {}

    def add_lemma(self, left: Expr, right: Expr) -> None:
        """Replace `left` by `right` in later proofs.

        Has no effect unless `left` is an inverse, a log-determinant or a named scalar that does not
        occur in `right`.
        """
        key = left if isinstance(left, ex.NamedScalar) else ex.unwrap_names(left)
        is_replaceable = isinstance(key, ex.Inverted | ex.LogDet | ex.NamedScalar)
        if is_replaceable and key not in ex.iterate_nodes(right):
            self._lemmas.setdefault(key, right)

    def prove(self, left: Expr, right: Expr) -> None:
        """Raise NotProvedError unless `left` provably equals `right` wherever both are defined."""
        # Each goal is a pair of expressions whose equality is sufficient.
        goals = [(left, right)]
        left_body, right_body = ex.unwrap_names(left), ex.unwrap_names(right)
        if isinstance(left_body, ex.LogDet) and isinstance(right_body, ex.LogDet):
            goals.append((left_body.args[0], right_body.args[0]))
        if isinstance(left_body, ex.Inverted) and left_body not in self._lemmas:
            goals = [(left_body.args[0] @ right, None)]
        for _ in range(_MAX_COMPLETION_ROUNDS):
            self._matrix_cache.clear()
            self._scalar_cache.clear()
            if any(self._is_equal(*goal) for goal in goals):
                return
            if not self._algebra.rewrite_system.complete(_OVERLAPS_PER_ROUND, _MAX_OVERLAP_LENGTH):
                break
        raise NotProvedError("the difference does not reduce to zero")

    def _is_equal(self, left: Expr, right: Expr | None) -> bool:
        """Return whether `left` - `right` reduces to zero; `right=None` means the identity."""
        if not isinstance(left, ex.Matrix):
            return is_zero_scalar(self._expand_scalar(left) - self._expand_scalar(right))
        left_matrix = self._expand_matrix(left)
        if right is None:
            right_matrix = _create_block_identity(left_matrix.heights)
        else:
            right_matrix = self._expand_matrix(right)
        return left_matrix.partition == right_matrix.partition and all(
            self._algebra.is_zero(subtract(left_block, right_block))
            for left_row, right_row in zip(left_matrix.blocks, right_matrix.blocks, strict=True)
            for left_block, right_block in zip(left_row, right_row, strict=True)
        )

    def _expand_with_lemma[T](self, expand: Callable[[Expr], T], expr: Expr) -> T:
        """Call `expand` on the replacement that a lemma gives for `expr`, or else on `expr`."""
        if expr not in self._lemmas:
            return expand(expr)
        # The lemma is disabled during the call, because other lemmas may reintroduce `expr`.
        replacement = self._lemmas.pop(expr)
        try:
            return expand(replacement)
        finally:
            self._lemmas[expr] = replacement

    def _expand_single_block(self, expr: Expr) -> Polynomial:
        """Expand the matrix `expr`, which must not be partitioned, to a normalized polynomial."""
        matrix = self._expand_matrix(expr)
        if matrix.is_partitioned:
            raise NotProvedError(f"a function of the partitioned matrix {expr} needs its own step")
        return self._algebra.normalize(matrix.blocks[0][0])

    def _expand_matrix(self, expr: Expr) -> BlockMatrix:
        """Expand the matrix `expr`, using the lemmas and the cache."""
        if expr not in self._matrix_cache:
            self._matrix_cache[expr] = self._expand_with_lemma(self._expand_matrix_node, expr)
        return self._matrix_cache[expr]

    def _multiply_block_matrices(self, left: BlockMatrix, right: BlockMatrix) -> BlockMatrix:
        """Return the product of `left` and `right`, whose inner partitions must be equal."""
        _require_equal_partitions(left.widths, right.heights)
        columns = list(zip(*right.blocks, strict=True))
        blocks = [
            [add(*map(self._algebra.multiply, row, column, strict=True)) for column in columns]
            for row in left.blocks
        ]
        return BlockMatrix(left.heights, right.widths, blocks)

    def _expand_matrix_node(self, expr: Expr) -> BlockMatrix:
        """Expand the matrix `expr` by the rule for its node type."""
        algebra, operand, shape = self._algebra, expr.args[0], expr.shape
        match expr:
            case ex.Variable():
                return _create_single_block(shape, algebra.convert_variable(expr))
            case ex.Identity():
                return _create_single_block(shape, create_monomial())
            case ex.Zero():
                return _create_single_block(shape, {})
            case ex.NamedMatrix():
                return self._expand_matrix(operand)
            case ex.Sum():
                return reduce(_add_block_matrices, map(self._expand_matrix, expr.args))
            case ex.Product():
                return reduce(self._multiply_block_matrices, map(self._expand_matrix, expr.args))
            case ex.Blocks():
                heights = [row[0].shape[0] for row in expr.args]
                widths = [block.shape[1] for block in expr.args[0]]
                blocks = [list(map(self._expand_single_block, row)) for row in expr.args]
                return BlockMatrix(heights, widths, blocks)
            case ex.Inverted():
                body = ex.unwrap_names(operand)
                if isinstance(body, ex.Product) and all(map(ex.is_square, body.args)):
                    inverses = (factor.I for factor in reversed(body.args))
                    return self._expand_matrix(ex.Product(*inverses))
                inverse = algebra.invert(self._expand_single_block(operand), shape[0])
                return _create_single_block(shape, inverse)
            case ex.Root() | ex.Sqrt():
                square = self._expand_single_block(operand)
                is_diagonal = isinstance(expr, ex.Sqrt)
                root = algebra.compute_root(expr, square, shape[0], is_diagonal)
                return _create_single_block(shape, root)
            case ex.Diag():
                diagonal = algebra.compute_diagonal(self._expand_single_block(operand), shape[0])
                return _create_single_block(shape, diagonal)
            case ex.Transposed():
                matrix = self._expand_matrix(operand)
                columns = zip(*matrix.blocks, strict=True)
                blocks = [list(map(algebra.transpose, column)) for column in columns]
                return BlockMatrix(matrix.widths, matrix.heights, blocks)
            case ex.Scaled():
                matrix, factor = self._expand_matrix(operand), self._expand_scalar(expr.args[1])
                return matrix.map_blocks(lambda block: scale(block, factor))
            case ex.Expectation():
                return self._expand_matrix(operand).map_blocks(algebra.compute_expectation)
            case ex.MatrixComponentSum():
                matrix, variables = self._expand_matrix(operand), frozenset(expr.args[1])
                return matrix.map_blocks(lambda block: algebra.sum_components(block, variables))
        raise NotProvedError(f"no rule expands the node type {type(expr).__name__}")

    def _expand_scalar(self, expr: Expr) -> Expr:
        """Expand the scalar `expr`, using the lemmas and the cache."""
        if expr not in self._scalar_cache:
            self._scalar_cache[expr] = self._expand_with_lemma(self._expand_scalar_node, expr)
        return self._scalar_cache[expr]

    def _expand_scalar_node(self, expr: Expr) -> Expr:
        """Expand the scalar `expr` by the rule for its node type."""
        if not expr.args:
            return expr
        algebra, operand = self._algebra, expr.args[0]
        match expr:
            case ex.NamedScalar():
                return self._expand_scalar(operand)
            case ex.Trace():
                heights, widths, blocks = self._expand_matrix(operand)
                _require_equal_partitions(heights, widths)
                diagonal_blocks = (algebra.normalize(blocks[i][i]) for i in range(len(heights)))
                return sp.Add(*map(algebra.compute_trace, diagonal_blocks, heights, strict=True))
            case ex.LogDet():
                return self._expand_logdet(ex.unwrap_names(operand))
            case ex.DirectionalDerivative():
                return self._expand_scalar(compute_directional_derivative(*expr.args))
            case ex.ScalarComponentSum():
                summand: Polynomial = {(): self._expand_scalar(operand)}
                return algebra.sum_components(summand, frozenset(expr.args[1])).get((), sp.S.Zero)
            case sp.Integral():
                return self._expand_scalar(compute_integral(expr))
            case ex.Limit():
                return self._expand_scalar(compute_limit(*expr.args))
            case sp.log():
                return algebra.compute_log(self._expand_scalar(operand))
            case sp.Derivative():
                return self._expand_scalar(compute_scalar_derivative(expr))
            case sp.loggamma():
                return algebra.compute_log_gamma(self._expand_scalar(operand))
            case sp.gamma() | sp.polygamma() | sp.erfc():
                return expr.func(*(sp.expand(self._expand_scalar(arg)) for arg in expr.args))
            case sp.exp() if (simplified := _cancel_exp_log(expr)) is not None:
                return self._expand_scalar(simplified)
            case sp.Add() | sp.Mul() | sp.Pow() | sp.exp():
                return expr.func(*map(self._expand_scalar, expr.args))
        raise NotProvedError(f"no rule expands the node type {type(expr).__name__}")

    def _expand_logdet(self, matrix: Expr) -> Expr:
        """Expand log |det| of `matrix`, over its factors or diagonal blocks where possible."""

        def sum_logdets(*factors: Expr) -> Expr:
            return sp.Add(*(self._expand_scalar(ex.LogDet(factor)) for factor in factors))

        operands = matrix.args
        match matrix:
            case ex.Product() if all(map(ex.is_square, operands)):
                return sum_logdets(*operands)
            case ex.Transposed():
                return sum_logdets(operands[0])
            case ex.Inverted():
                return -sum_logdets(operands[0])
            case ex.Root() | ex.Sqrt():
                return sum_logdets(operands[0]) / 2
            case ex.Blocks() if len(operands) == len(operands[0]) == 2:
                (upper_left, upper_right), (lower_left, lower_right) = operands
                if ex.is_square(upper_left) and ex.Zero in (type(upper_right), type(lower_left)):
                    return sum_logdets(upper_left, lower_right)
        if self._expand_matrix(matrix).is_partitioned:
            return self._algebra.get_opaque_symbol(ex.LogDet(matrix))
        return self._algebra.compute_logdet(self._expand_single_block(matrix), matrix.shape[0])
