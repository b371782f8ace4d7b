"""The operations and derivations that each conformance test claims to cover.

The tests are parsed, not imported: they import the library, on which no derivation may depend.
"""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CONFORMANCE_DIRECTORY = Path(__file__).parents[1] / "conformance"


class Claim(NamedTuple):
    """The pytest node id `test`, and the names of the operations and derivations it compares."""

    test: str
    operations: list[str]
    derivations: list[str]


def _parse_claims(path: Path) -> Iterator[Claim]:
    """Yield a claim for each `@covers` decorator in the test file `path`."""
    for function in ast.parse(path.read_text(encoding="utf-8")).body:
        if not isinstance(function, ast.FunctionDef):
            continue
        for decorator in function.decorator_list:
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "covers":
                operations, derivations = (ast.literal_eval(arg).split() for arg in decorator.args)
                node_id = f"{_CONFORMANCE_DIRECTORY.name}/{path.name}::{function.name}"
                yield Claim(node_id, operations, derivations)


@cache
def find_claims() -> list[Claim]:
    """Return the claims of all conformance tests."""
    paths = sorted(_CONFORMANCE_DIRECTORY.glob("test_*.py"))
    return [claim for path in paths for claim in _parse_claims(path)]
