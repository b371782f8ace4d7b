"""Mutation tests: the suite detects errors injected into the source, mostly on tuned paths."""

import gc
import importlib
import itertools
import types
from pathlib import Path

import pytest

from .accuracy import TOLERANCE, MismatchError

pytestmark = [pytest.mark.only("numpy"), pytest.mark.slow]

# Three lines for each mutation, in one file for each layer: the module with the conformance file
# and test that must fail, a unique piece of the module's source, and its replacement.
_TABLE = "".join(
    path.read_text(encoding="utf-8")
    for path in sorted(Path(__file__).with_name("mutations").glob("*.txt"))
)
_LINES = [line.strip() for line in _TABLE.strip().splitlines()]
MUTATIONS = [
    (*_LINES[k].split(maxsplit=1), *_LINES[k + 1 : k + 3]) for k in range(0, len(_LINES), 3)
]


def walk_code_objects(code):
    """Yield `code` and its nested code objects, keyed by qualified name and first line."""
    yield (code.co_qualname, code.co_firstlineno), code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from walk_code_objects(constant)


def apply_mutation(monkeypatch, module, original, replacement):
    """Patch the loaded functions of `module` with `original` replaced by `replacement`."""
    path = importlib.import_module(f"lrdgauss.{module}").__file__
    source = Path(path).read_text(encoding="utf-8")
    assert source.count(original) == 1
    mutated_code = dict(
        walk_code_objects(compile(source.replace(original, replacement), path, "exec"))
    )
    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__code__.co_filename == path:
            code = mutated_code.get(
                (function.__code__.co_qualname, function.__code__.co_firstlineno)
            )
            if code is not None and "<locals>" not in code.co_qualname:
                monkeypatch.setattr(function, "__code__", code)


def run_conformance_test(backend, name):
    """Run the test `name`, such as "gaussian density", for every dtype and kind."""
    topic, suffix = name.split()
    test = getattr(importlib.import_module(f"conformance.test_conform_{topic}"), f"test_{suffix}")
    kinds = next(mark.args[1] for mark in test.pytestmark if mark.args[0] == "kind")
    for dtype, kind in itertools.product(TOLERANCE, kinds):
        test(backend, dtype, kind)


@pytest.mark.parametrize(
    ("module", "test_name", "original", "replacement"),
    MUTATIONS,
    ids=[mutation[2] for mutation in MUTATIONS],
)
def test_mutation_is_detected(monkeypatch, backend, module, original, replacement, test_name):
    apply_mutation(monkeypatch, module, original, replacement)
    with pytest.raises(MismatchError):
        run_conformance_test(backend, test_name)


def test_equivalent_mutation_passes(monkeypatch, backend):
    apply_mutation(monkeypatch, "_kernels.project", "rows *= rows", "rows *= (rows)")
    run_conformance_test(backend, "gaussian density")
