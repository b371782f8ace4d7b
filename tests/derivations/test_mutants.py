"""The checker rejects a mutated result and a mutated constant in the shared notation."""

import ast
import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from derivations import DERIVATIONS, CheckError, Step, check
from derivations.engine import expressions as ex

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "derivations"
NOTATION_SOURCE = (PACKAGE_DIRECTORY / "topics" / "notation.py").read_text(encoding="utf-8")
NAMES_WITH_RESULTS = [name for name, derivation in DERIVATIONS.items() if derivation.results]


def find_constants(tree):
    """Return the literal operands in the syntax `tree`, which excludes indices and shapes."""
    return [
        operand
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp | ast.IfExp)
        for operand in ast.iter_child_nodes(node)
        if isinstance(operand, ast.Constant)
    ]


NOTATION_CONSTANTS = find_constants(ast.parse(NOTATION_SOURCE))


@pytest.mark.parametrize("name", NAMES_WITH_RESULTS)
def test_doubled_result_is_rejected(name):
    derivation = DERIVATIONS[name]
    for result_name, result in derivation.results.items():
        with pytest.raises(CheckError, match=f"result {result_name} is in no step"):
            check(dataclasses.replace(derivation, results={result_name: 2 * result}))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES_WITH_RESULTS)
def test_result_also_doubled_in_its_step_is_rejected(name):
    derivation = DERIVATIONS[name]
    for result_name, result in derivation.results.items():
        step_index, side = derivation.locate_result(result_name)
        is_entire_side = ex.unwrap_names(side) == ex.unwrap_names(result)
        mutated_side = 2 * result if is_entire_side else side.xreplace({result: 2 * result})
        steps = list(derivation.steps)
        chain = (mutated_side if expr == side else expr for expr in steps[step_index].chain)
        steps[step_index] = Step("", *chain)
        with pytest.raises(CheckError, match=f"step {step_index + 1}, .* is (false|undefined)"):
            check(dataclasses.replace(derivation, steps=steps, results={result_name: 2 * result}))


@pytest.mark.slow
@pytest.mark.parametrize("constant_index", range(len(NOTATION_CONSTANTS)))
def test_incremented_notation_constant_is_rejected(constant_index, tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "derivations")
    tree = ast.parse(NOTATION_SOURCE)
    find_constants(tree)[constant_index].value += 1
    (tmp_path / "derivations/topics/notation.py").write_text(ast.unparse(tree), encoding="utf-8")
    code = "from derivations import *; list(map(check, DERIVATIONS.values()))"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.search("CheckError: .* is false", process.stderr)


def test_mutated_constants_include_normalizing_constant():
    lines = NOTATION_SOURCE.splitlines()
    assert any(lines[constant.lineno - 1].startswith("LOG_2PI") for constant in NOTATION_CONSTANTS)
