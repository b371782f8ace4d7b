"""A result that is proved through its derivative also needs a checked boundary value."""

import dataclasses
import inspect

import pytest
import sympy as sp

from derivations import DERIVATIONS, CheckError, Derivation, Step, check
from derivations.engine import expressions as ex
from derivations.engine.expressions import DirectionalDerivative, Limit, LogDet, Trace
from derivations.engine.prover import Prover
from derivations.engine.rewriting import NotProvedError
from derivations.topics import student
from derivations.topics.notation import n

t, a = ex.positive_scalars("t a")
A, B = ex.matrix("A", n, n), ex.matrix("B", n, n)
decay = ex.named("f", sp.exp(-a * t))
logdet = ex.named("g", LogDet(A))
incomplete_beta = sp.betainc_regularized(a, 2, 0, 1 / (1 + t))
DERIVATIVE_STEP = Step("", sp.Derivative(decay, t), -a * sp.exp(-t * a / 2) ** 2)

# Each case is a result and true steps that leave its integration constant undetermined.
UNDETERMINED_CASES = {
    "derivative only": (decay, [DERIVATIVE_STEP]),
    "differential equation": (decay, [Step("", sp.Derivative(decay, t), -a * decay)]),
    "directional derivative": (
        logdet,
        [Step("", DirectionalDerivative(logdet, A, B), Trace(A.I @ B))],
    ),
    "restated definition": (decay, [Step("", decay, sp.exp(-a * t)), DERIVATIVE_STEP]),
    "limit in another variable": (decay, [Step("", Limit(decay, a, 0), 1), DERIVATIVE_STEP]),
    "difference of limits": (
        decay,
        [Step("", Limit(decay, t, 0) - Limit(decay, t, sp.oo), 1), DERIVATIVE_STEP],
    ),
}

# Each case is the derivation that must fail, followed by (old, new) edits of the topic's source.
SOURCE_MUTATIONS = {
    "tail plus 1/10": ("student-tail", ("1 / v) / 2)", "1 / v) / 2 + sp.S.One / 10)")),
    "probability plus 1": ("student-entropy", ("1 - sp.betainc_reg", "2 - sp.betainc_reg")),
    "entropy plus 1": (
        "student-entropy",
        ("(nu / 2)) - logpdf_at_mode", "(nu / 2)) - logpdf_at_mode + 1"),
    ),
    "log beta plus 1": ("student-entropy", ('log B", ', 'log B", 1 + ')),
    "probability and sphere area doubled": (
        "student-entropy",
        ("1 - sp.betainc_reg", "2 - 2 * sp.betainc_reg"),
        ("sp.log(2) + d", "sp.log(4) + d"),
    ),
    "gamma density doubled": ("student-density", ("- rate * u\n", "- rate * u + sp.log(2)\n")),
}


@pytest.mark.parametrize("case", SOURCE_MUTATIONS)
def test_wrong_constant_in_topic_source_is_rejected(case):
    name, *edits = SOURCE_MUTATIONS[case]
    source = inspect.getsource(student)
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    namespace = {"__package__": student.__package__}
    exec(source, namespace)
    [mutant] = [derivation for derivation in namespace["DERIVATIONS"] if derivation.name == name]
    with pytest.raises(CheckError, match=f"{name}, step .* is false"):
        check(mutant)


@pytest.mark.parametrize("name", ["student-tail", "student-entropy"])
def test_derivation_without_its_limit_steps_is_rejected(name):
    derivation = DERIVATIONS[name]
    steps = [step for step in derivation.steps if not step.chain[0].has(Limit)]
    with pytest.raises(CheckError, match="only up to an integration constant"):
        check(dataclasses.replace(derivation, steps=steps))


@pytest.mark.parametrize("case", UNDETERMINED_CASES)
def test_result_with_undetermined_integration_constant_is_rejected(case):
    result, steps = UNDETERMINED_CASES[case]
    with pytest.raises(CheckError, match="result value is determined only up to an integration"):
        check(Derivation("claim", "", "", steps, {"value": result}))


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (decay, 0, 1),
        (decay, sp.oo, 0),
        (incomplete_beta, 0, 1),
        (3 - 2 * incomplete_beta, sp.oo, 3),
        (t / (a + t), 1, 1 / (a + 1)),
    ],
)
def test_prover_and_example_agree_on_limit(function, point, expected):
    limit = Limit(function, t, point)
    check(Derivation("claim", "", "", [Step("", limit, expected)]))
    with pytest.raises(CheckError, match="is false"):
        check(Derivation("claim", "", "", [Step("", limit, expected + 1)]))
    with pytest.raises(NotProvedError):
        Prover().prove(limit, sp.sympify(expected + 1))


@pytest.mark.parametrize("function", [t, t * incomplete_beta, 1 / incomplete_beta, Trace(t * A)])
def test_prover_rejects_infinite_or_unsupported_limit(function):
    with pytest.raises(NotProvedError, match="no finite limit"):
        Prover().prove(Limit(function, t, sp.oo), sp.S.Zero)


@pytest.mark.parametrize(("variable", "point"), [(A, 0), (t, a)])
def test_limit_requires_scalar_variable_and_numeric_point(variable, point):
    with pytest.raises(ValueError, match="expected a scalar variable"):
        Limit(decay, variable, point)
