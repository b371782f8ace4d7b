"""Check a derivation by two independent methods: symbolic proof, and evaluation at an example.

The example refutes a false step, shows that the assumptions are satisfiable, and guards against a
bug in the prover.
"""

from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import pairwise

import numpy as np

from . import expressions as ex
from . import rational
from .derivation import Derivation
from .evaluation import Evaluator, create_evaluator
from .examples import choose_example_sizes, create_example_inputs
from .expressions import Expr
from .prover import Prover
from .rewriting import NotProvedError
from .validation import find_unsupported_constructs

_TOLERANCE = Fraction(1, 10 ** (rational.DIGITS // 2))


class CheckError(Exception):
    """A step is false or not proved, or the steps do not determine a result."""


@cache
def check(derivation: Derivation) -> None:
    """Raise CheckError unless the steps of `derivation` hold and determine its results.

    The derivations that it uses as lemmas are checked first.
    """
    if not derivation.steps:
        raise CheckError(f"{derivation.name} has no steps")
    exprs, component_variables = derivation.expressions, derivation.component_variables
    for message in find_unsupported_constructs(exprs):
        raise CheckError(f"{derivation.name} is not supported by the checker: {message}")
    prover = Prover()
    for lemma in derivation.lemmas:
        check(lemma)
        for step in lemma.steps:
            prover.add_lemma(step.chain[0], step.chain[-1])
    inputs = choose_example_sizes(exprs) | create_example_inputs(exprs, component_variables)
    example = create_evaluator(inputs, component_variables)
    for step_number, step in enumerate(derivation.steps, 1):
        for equality_number, (left, right) in enumerate(pairwise(step.chain), 1):
            location = f"{derivation.name}, step {step_number}, equality {equality_number}"
            _check_equality(left, right, prover, example, location)
        prover.add_lemma(step.chain[0], step.chain[-1])
    for name in derivation.results:
        _check_result(derivation, name, example)
        _check_integration_constant(derivation, name, example)


def _compute_max_difference(left: Expr, right: Expr, example: Evaluator) -> Fraction:
    """Return the maximum of |left - right| over all entries and all components of `example`."""
    evaluators = example.components or [example]
    differences = (evaluator.evaluate(left) - evaluator.evaluate(right) for evaluator in evaluators)
    return Fraction(max(np.max(np.abs(difference)) for difference in differences))


def _check_equality(
    left: Expr, right: Expr, prover: Prover, example: Evaluator, location: str
) -> None:
    """Raise CheckError, naming `location`, unless `example` and `prover` confirm left = right."""
    if left == right:
        raise CheckError(f"{location} has the same expression on both sides")
    try:
        difference = _compute_max_difference(left, right, example)
    except (ValueError, ZeroDivisionError) as error:
        raise CheckError(f"{location} is undefined at the example: {error}") from error
    except (TypeError, NotProvedError) as error:
        raise CheckError(f"{location} is not supported by the checker: {error}") from error
    if difference > _TOLERANCE:
        raise CheckError(f"{location} is false: the example differs by {float(difference):.3g}")
    try:
        prover.prove(left, right)
    except NotProvedError as error:
        raise CheckError(f"{location} is not proved: {error}") from error


def _check_result(derivation: Derivation, name: str, example: Evaluator) -> None:
    """Raise CheckError unless a step of `derivation` determines the result `name`.

    The result must be a side of an equality, or a subexpression of a side whose value at `example`
    changes when the result is doubled.
    """
    result = derivation.results[name]
    try:
        step_index, side = derivation.locate_result(name)
    except LookupError as error:
        raise CheckError(f"{error}: derive it, or move it to definitions") from error
    if ex.unwrap_names(side) == ex.unwrap_names(result):
        return
    with suppress(ValueError, ZeroDivisionError):  # A side that becomes undefined has changed.
        mutated_side = side.xreplace({result: 2 * result})
        if _compute_max_difference(side, mutated_side, example) <= _TOLERANCE:
            raise CheckError(
                f"{derivation.name}, result {name} is not determined by step {step_index + 1}, "
                "which also holds with the result doubled"
            )


def _check_integration_constant(derivation: Derivation, name: str, example: Evaluator) -> None:
    """Raise CheckError if `derivation` determines the result `name` only through its derivatives.

    A result that is differentiated must also be in an equality that does not differentiate it
    and that is false at `example` for the result plus one. A limit counts only if it is in a
    variable of differentiation, because the integration constant may depend on all other variables.
    """
    result = derivation.results[name]
    body = ex.unwrap_names(result)
    variables = _find_differentiation_variables(body, *derivation.sides)
    if not variables or isinstance(body, ex.Variable) or body.is_Symbol:
        return
    one = ex.matrix("1", *body.shape, ex.Kind.ONES) if isinstance(body, ex.Matrix) else 1
    substitution = {result: body + one, body: body + one}
    for sides in (pair for step in derivation.steps for pair in pairwise(step.chain)):
        limits = (node for node in ex.iterate_nodes(*sides) if isinstance(node, ex.Limit))
        limit_variables = {limit.args[1] for limit in limits}
        if _find_differentiation_variables(body, *sides) or not limit_variables <= variables:
            continue
        left, right = (side.xreplace(substitution) for side in sides)
        with suppress(ValueError, ZeroDivisionError):  # An undefined equality is no evidence.
            if _compute_max_difference(left, right, example) > _TOLERANCE:
                return
    names = " or ".join(sorted(variable.name for variable in variables))
    raise CheckError(
        f"{derivation.name}, result {name} is determined only up to an integration constant: "
        f"add a step with its boundary value in {names}, such as Limit(result, variable, point)"
    )


def _find_differentiation_variables(function: Expr, *exprs: Expr) -> set[Expr]:
    """Return the variables of the derivatives in `exprs` whose operand contains `function`."""
    return {
        variable
        for node in ex.iterate_nodes(*exprs)
        if (variable := ex.get_differentiation_variable(node)) is not None
        and function in ex.iterate_nodes(node.args[0])
        and variable in ex.find_free_variables(function)
    }
