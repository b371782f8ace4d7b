"""Reproducible rational inputs that satisfy the assumptions about each variable."""

from fractions import Fraction
from itertools import combinations, count
from random import Random
from typing import Any

import sympy as sp

from . import expressions as ex
from . import rational
from .evaluation import Evaluator
from .expressions import Expr, Kind

_N_COMPONENTS = 2


def _sample_matrix(n_rows: int, n_columns: int, rng: Random) -> rational.Array:
    """Sample a matrix (n_rows, n_columns) of nonzero multiples of 1/16 in [-1, 1] from `rng`."""
    numerators = [
        [rng.choice([-1, 1]) * rng.randint(1, 16) for _ in range(n_columns)] for _ in range(n_rows)
    ]
    return rational.to_array(numerators) / 16


def _sample_value(variable: Expr, size_evaluator: Evaluator, rng: Random) -> Any:
    """Sample a value of `variable` from `rng`, in the shape that `size_evaluator` gives it."""
    if not isinstance(variable, ex.Variable):
        return Fraction(rng.randint(100, 900), 1009)
    n_rows, n_columns = (int(size_evaluator.evaluate(size)) for size in variable.shape)
    # A dominant diagonal keeps a matrix positive definite when it is assembled from several values.
    diagonal = rational.create_diagonal([Fraction(rng.randint(8, 40), 2) for _ in range(n_rows)])
    match variable.kind:
        case Kind.DIAGONAL:
            return diagonal
        case Kind.POSITIVE_DEFINITE | Kind.SYMMETRIC:
            factor = _sample_matrix(n_rows, n_rows, rng)
            return factor @ factor.T + diagonal
        case Kind.ORTHONORMAL:
            # The Cayley transform of a skew-symmetric matrix is a rational rotation.
            square, identity = _sample_matrix(n_rows, n_rows, rng), rational.create_identity(n_rows)
            skew_symmetric = square - square.T
            inverse, _ = rational.compute_inverse_and_determinant(identity + skew_symmetric)
            orthogonal = (identity - skew_symmetric) @ inverse
            # A determinant of -1 refutes the equalities that hold only for rotations.
            orthogonal[:, 0] *= -1
            return orthogonal[:, :n_columns]
    return _sample_matrix(n_rows, n_columns, rng)


def choose_example_sizes(exprs: list[Expr]) -> dict[Expr, Fraction]:
    """Return the smallest values of at least 2 that make all axis lengths in `exprs` distinct.

    An axis length is a `Size` or a sum of them. Ranks and other sizes get the smallest values,
    then dimensions (names that start with n), then row counts (names that start with N).
    """
    nodes = list(ex.iterate_nodes(*exprs))
    sizes = [node for node in nodes if isinstance(node, ex.Size)]
    sizes.sort(key=lambda size: ("nN".find(size.name[0]), size.name))
    shapes = (node.shape for node in nodes if isinstance(node, ex.Matrix))
    lengths = {*sizes, *(length for shape in shapes for length in shape)}
    for upper_bound in count(len(sizes) + 2):
        for values in combinations(range(2, upper_bound), len(sizes)):
            assignment = dict(zip(sizes, values, strict=True))
            if len({sp.sympify(length).subs(assignment) for length in lengths}) == len(lengths):
                return {size: Fraction(value) for size, value in assignment.items()}
    raise AssertionError("unreachable: the loop over upper_bound is infinite")


def create_example_inputs(
    exprs: list[Expr], component_variables: frozenset[Expr]
) -> dict[Expr, Any]:
    """Return a value for each input of `exprs`, or a list for those in `component_variables`."""
    size_evaluator = Evaluator(choose_example_sizes(exprs))
    inputs = {}
    for variable in ex.find_input_variables(*exprs):
        rng = Random(variable.name)
        values = [_sample_value(variable, size_evaluator, rng) for _ in range(_N_COMPONENTS)]
        inputs[variable] = values if variable in component_variables else values[0]
    return inputs
