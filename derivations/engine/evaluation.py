"""Numerical evaluation of expressions at rational inputs. It shares no algebra with the prover."""

import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp

from . import expressions as ex
from . import rational
from .calculus import compute_integral
from .expressions import Expr, Kind

# A central difference with this step is accurate to about two thirds of the working digits.
_DIFFERENCE_STEP = Fraction(1, 10 ** (rational.DIGITS // 3))
# A limit is evaluated this close to its point, or at the reciprocal for infinity. An error that
# decays like the 0.1th power of the distance is then below the working precision.
_LIMIT_DISTANCE = Fraction(1, 10 ** (10 * rational.DIGITS))


class Evaluator:
    """Evaluates expressions at fixed inputs, and caches the value of each subexpression.

    `inputs` maps variables and sizes to their values. For a mixture, `component_inputs` has one
    mapping per component, of the variables that differ between components. The attribute
    `components` then holds one evaluator per component.
    """

    def __init__(
        self, inputs: Mapping[Expr, Any], component_inputs: Sequence[Mapping[Expr, Any]] = ()
    ) -> None:
        self._inputs, self._component_inputs = inputs, component_inputs
        self._value_cache = dict(inputs)
        self._inverse_cache: dict[Expr, tuple[rational.Array, Fraction]] = {}
        self.components = [Evaluator({**inputs, **values}) for values in component_inputs]
        # The evaluator that computes sums over components: the parent of a component, else self.
        self._mixture = self
        for component in self.components:
            component._mixture = self

    def evaluate(self, expr: Expr) -> Any:
        """Return the value of `expr` as a fraction, or as a 2-D object array of fractions."""
        return rational.round_to_fraction(self._evaluate_unrounded(expr))

    def _evaluate_unrounded(self, expr: Expr) -> Any:
        """Return the cached value of `expr`, which is an mpmath float for an inexact scalar."""
        if expr not in self._value_cache:
            is_matrix = isinstance(expr, ex.Matrix)
            evaluate_node = self._evaluate_matrix_node if is_matrix else self._evaluate_scalar_node
            self._value_cache[expr] = evaluate_node(expr)
        return self._value_cache[expr]

    def _evaluate_with(self, expr: Expr, overrides: Mapping[Expr, Any]) -> Any:
        """Return the value of `expr` with the variables in `overrides` set to those values."""
        evaluator = Evaluator({**self._inputs, **overrides}, self._component_inputs)
        if self._mixture is not self:
            evaluator._mixture = self._mixture
        return evaluator.evaluate(expr)

    def _compute_central_difference(self, function: Expr, variable: Expr, direction: Expr) -> Any:
        """Approximate the derivative of `function` in `variable` along `direction`."""
        center, offset = self.evaluate(variable), self.evaluate(direction) * _DIFFERENCE_STEP
        forward = self._evaluate_with(function, {variable: center + offset})
        backward = self._evaluate_with(function, {variable: center - offset})
        return (forward - backward) / (2 * _DIFFERENCE_STEP)

    def _approximate_limit(self, function: Expr, variable: Expr, point: Expr) -> Any:
        """Approximate the limit of `function` as `variable` tends to `point`."""
        value = 1 / _LIMIT_DISTANCE if point is sp.oo else self.evaluate(point) + _LIMIT_DISTANCE
        return self._evaluate_with(function, {variable: value})

    def _compute_inverse_and_determinant(self, matrix: Expr) -> tuple[rational.Array, Fraction]:
        """Return the cached inverse and determinant of the expression `matrix`."""
        if matrix not in self._inverse_cache:
            value = self.evaluate(matrix)
            self._inverse_cache[matrix] = rational.compute_inverse_and_determinant(value)
        return self._inverse_cache[matrix]

    def _sum_components(self, component_sum: Expr) -> Any:
        """Return the value of `component_sum`, by evaluating its term for each component."""
        if self._mixture is not self:
            return self._mixture._evaluate_unrounded(component_sum)
        term, component_variables = component_sum.args
        if not self.components:
            names = ", ".join(variable.name for variable in component_variables)
            raise TypeError(f"expected values of {names} for at least one component, got none")
        values = (component._evaluate_unrounded(term) for component in self.components)
        return rational.reduce_numbers(operator.add, values)

    def _compute_expectation(self, expr: Expr) -> Any:
        """Return the mean of `expr` over its standard normal variables.

        The mean of a quadratic is its value at zero plus half its second difference along each
        coordinate axis.
        """
        origin = {
            variable: rational.create_full(int(self.evaluate(variable.shape[0])), 1, 0)
            for variable in ex.find_free_variables(expr)
            if ex.is_random(variable)
        }
        mean = value_at_origin = self._evaluate_with(expr, origin)
        for variable, zeros in origin.items():
            for unit_vector in rational.create_identity(len(zeros)):
                forward = self._evaluate_with(expr, {**origin, variable: unit_vector[:, None]})
                backward = self._evaluate_with(expr, {**origin, variable: -unit_vector[:, None]})
                mean = mean + (forward + backward) / 2 - value_at_origin
        return mean

    def _evaluate_matrix_node(self, expr: Expr) -> Any:
        """Evaluate the matrix `expr`, which is not an input, by the rule for its node type."""
        operand = expr.args[0]
        match expr:
            case ex.Variable() if expr.kind is not Kind.ONES:
                raise TypeError(f"expected a value for {expr.name}, got none")
            case ex.Variable() | ex.Zero():
                n_rows, n_columns = (int(self.evaluate(size)) for size in expr.shape)
                fill_value = 0 if isinstance(expr, ex.Zero) else 1
                return rational.create_full(n_rows, n_columns, fill_value)
            case ex.Identity():
                return rational.create_identity(int(self.evaluate(operand)))
            case ex.NamedMatrix():
                return self.evaluate(operand)
            case ex.Sum():
                return reduce(operator.add, map(self.evaluate, expr.args))
            case ex.Product():
                factors = list(map(self.evaluate, expr.args))
                if any(factor.size == 0 for factor in factors):
                    return rational.create_full(len(factors[0]), factors[-1].shape[1], 0)
                return reduce(lambda right, left: left @ right, reversed(factors))
            case ex.Scaled():
                return self.evaluate(operand) * self.evaluate(expr.args[1])
            case ex.Transposed():
                return self.evaluate(operand).T
            case ex.Inverted():
                inverse, _ = self._compute_inverse_and_determinant(operand)
                return inverse
            case ex.Root() | ex.Sqrt():
                return rational.compute_cholesky(self.evaluate(operand))
            case ex.Diag():
                return rational.create_diagonal(self.evaluate(operand).diagonal())
            case ex.Blocks():
                return np.block([list(map(self.evaluate, row)) for row in expr.args])
            case ex.Expectation():
                return self._compute_expectation(operand)
            case ex.MatrixComponentSum():
                return self._sum_components(expr)
        raise TypeError(f"cannot evaluate the node type {type(expr).__name__}")

    def _evaluate_scalar_node(self, expr: Expr) -> Any:
        """Evaluate the scalar `expr`, which is not an input, by the rule for its node type."""
        operands, evaluate_unrounded = expr.args, self._evaluate_unrounded
        if expr is sp.pi:
            return rational.PI
        match expr:
            case sp.Rational():
                return Fraction(expr.p, expr.q)
            case ex.Size():
                raise TypeError(f"expected an input that determines the size {expr.name}, got none")
            case sp.Symbol():
                raise TypeError(f"expected a value for {expr.name}, got none")
            case ex.NamedScalar():
                return evaluate_unrounded(operands[0])
            case sp.Add():
                return rational.reduce_numbers(operator.add, map(evaluate_unrounded, operands))
            case sp.Mul():
                return rational.reduce_numbers(operator.mul, map(evaluate_unrounded, operands))
            case sp.Pow() if expr.exp.is_Integer:
                return evaluate_unrounded(expr.base) ** int(expr.exp)
            case sp.Pow():
                log_base = rational.call_mpmath("log", evaluate_unrounded(expr.base))
                log_power = self.evaluate(expr.exp) * rational.round_to_fraction(log_base)
                return rational.call_mpmath("exp", log_power)
            case sp.log() | sp.exp() | sp.loggamma() | sp.erfc():
                return rational.call_mpmath(type(expr).__name__, evaluate_unrounded(operands[0]))
            case sp.polygamma() if operands[0] == 0:
                return rational.call_mpmath("digamma", evaluate_unrounded(operands[1]))
            case sp.betainc_regularized():
                arguments = map(evaluate_unrounded, operands)
                return rational.call_mpmath("betainc", *arguments, regularized=True)
            case ex.Trace():
                return sum(self.evaluate(operands[0]).diagonal(), Fraction(0))
            case ex.LogDet():
                _, determinant = self._compute_inverse_and_determinant(operands[0])
                return rational.call_mpmath("log", abs(determinant))
            case ex.ScalarComponentSum():
                return self._sum_components(expr)
            case ex.DirectionalDerivative():
                return self._compute_central_difference(*operands)
            case sp.Derivative() if expr.derivative_count == 1:
                return self._compute_central_difference(expr.expr, expr.variables[0], sp.S.One)
            case ex.Limit():
                return self._approximate_limit(*operands)
            case sp.Integral():
                return self.evaluate(compute_integral(expr))
        raise TypeError(f"cannot evaluate the node type {type(expr).__name__}")


def _convert_input(variable: Expr, value: Any, sizes: dict[Expr, Any]) -> Any:
    """Convert `value` to fractions, and validate it against the shape and kind of `variable`.

    Each size of `variable` that `sizes` lacks is added to `sizes`, from the shape of `value`.
    """
    if not isinstance(variable, ex.Variable):
        return rational.to_fraction(value)
    array = rational.to_array(value)
    if array.ndim == 1 and variable.kind is Kind.DIAGONAL:
        array = rational.create_diagonal(array)
    elif array.ndim == 1 and variable.shape[1] == 1:
        array = array[:, None]
    for size, length in zip(variable.shape, array.shape, strict=False):
        if isinstance(size, ex.Size):
            sizes.setdefault(size, Fraction(length))
    expected_shape = tuple(sizes.get(size, size) for size in variable.shape)
    if expected_shape != array.shape:
        lengths = ", ".join(map(str, expected_shape))
        raise ValueError(f"{variable.name}: expected shape ({lengths}), got {array.shape}")
    if variable.kind in (Kind.POSITIVE_DEFINITE, Kind.SYMMETRIC):
        for i, j in np.argwhere(array != array.T):
            raise ValueError(
                f"{variable.name}: expected an exactly symmetric matrix, got "
                f"{float(array[i, j])} at [{i}, {j}] and {float(array[j, i])} at [{j}, {i}]"
            )
    if variable.kind is Kind.DIAGONAL:
        for i, j in np.argwhere(array != rational.create_diagonal(array.diagonal())):
            raise ValueError(
                f"{variable.name}: expected a diagonal matrix, "
                f"got {float(array[i, j])} at [{i}, {j}]"
            )
    return array


def create_evaluator(inputs: Mapping[Expr, Any], component_variables: frozenset[Expr]) -> Evaluator:
    """Validate `inputs`, which maps variables and sizes to values, and return their evaluator.

    The value of a variable in `component_variables` is a sequence with one item per component.
    """
    sizes = {
        size: rational.to_fraction(value)
        for size, value in inputs.items()
        if isinstance(size, ex.Size)
    }
    shared_inputs = {
        variable: _convert_input(variable, value, sizes)
        for variable, value in inputs.items()
        if variable not in component_variables
    }
    component_values = {
        variable: [_convert_input(variable, value, sizes) for value in values]
        for variable, values in inputs.items()
        if variable in component_variables
    }
    counts = {variable.name: len(values) for variable, values in component_values.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"expected the same number of components in each input, got {counts}")
    component_inputs = [
        dict(zip(component_values, values, strict=True))
        for values in zip(*component_values.values(), strict=True)
    ]
    return Evaluator({**sizes, **shared_inputs}, component_inputs)
