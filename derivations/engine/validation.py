"""Detection of the constructs that the prover or the evaluator would misinterpret."""

from collections.abc import Iterator

import sympy as sp

from . import expressions as ex
from .expressions import Expr

_SUPPORTED_FUNCTIONS = (sp.log, sp.exp, sp.loggamma, sp.polygamma, sp.erfc, sp.betainc_regularized)


def find_unsupported_constructs(exprs: list[Expr]) -> Iterator[str]:
    """Yield an error message for each subexpression of `exprs` that cannot be checked."""
    component_variables = ex.find_component_variables(*exprs)
    for node in ex.iterate_nodes(*exprs):
        if isinstance(node, sp.Float):
            yield f"{float(node)} is a float: write a fraction, such as A / 2"
        elif isinstance(node, sp.Function) and not isinstance(node, _SUPPORTED_FUNCTIONS):
            names = [function.__name__ for function in _SUPPORTED_FUNCTIONS]
            yield f"expected a function in {names}, got {type(node).__name__}"
        elif isinstance(node, sp.Integral) and len(node.limits) > 1:
            yield f"expected an integral over one variable, got the variables {node.variables}"
        elif ex.is_random(node) and node.shape[1] != 1:
            yield f"random variable {node}: expected a column vector, got shape {node.shape}"
        elif ex.is_random(node) and node in component_variables:
            yield f"the random variable {node} differs between components"
        elif isinstance(node, ex.MatrixComponentSum | ex.ScalarComponentSum):
            for variable in ex.find_free_variables(node) & component_variables:
                yield f"{variable} differs between components in one sum, and not in another"
        elif isinstance(node, ex.Limit) and node.args[1] in component_variables:
            yield f"the variable {node.args[1]} of a limit differs between components"
        elif isinstance(node, ex.DirectionalDerivative | sp.Derivative):
            variable = ex.get_differentiation_variable(node)
            if variable in ex.find_component_variables(node.args[0]):
                yield f"the derivative in {variable} is ambiguous: it has one value per component"
