"""The library functions that implement a derivation, marked `Derivation: NAME.` in their source.

The library is parsed, not imported, because no derivation may depend on it.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_LIBRARY_DIRECTORY = Path(__file__).parents[1] / "lrdgauss"
_MARKER_PATTERN = re.compile(r"Derivation: ([\w, -]+)\.")


class Implementation(NamedTuple):
    """The qualified name `function` in the dotted `module`, and the derivations it implements.

    `anchor` is the unique id of its section in source.md.
    """

    module: str
    function: str
    derivations: list[str]
    anchor: str


def _iterate_functions(
    statements: list[ast.stmt], prefix: str = ""
) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yield each function and method in `statements`, with `prefix` plus its qualified name."""
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from _iterate_functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node


def _parse_markers(source: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the qualified name and the derivation names of each marked function in `source`."""
    lines = source.splitlines()
    for name, node in _iterate_functions(ast.parse(source).body):
        if marker := _MARKER_PATTERN.search("\n".join(lines[node.lineno : node.end_lineno])):
            yield name, marker[1].split(", ")


def _create_anchor(module: str, function: str, other_modules: set[str]) -> str:
    """Return `function` qualified by the shortest suffix of `module` that `other_modules` lack.

    Underscores that Markdown could read as emphasis are removed.
    """

    def get_suffix(dotted_name: str, length: int) -> str:
        return ".".join(name.lstrip("_") for name in dotted_name.split(".")[-length:])

    for length in range(1, module.count(".") + 2):
        suffix = get_suffix(module, length)
        if all(get_suffix(other, length) != suffix for other in other_modules):
            break
    return f"{suffix}.{function.replace('__', '')}"


@cache
def find_implementations(package_directory: Path = _LIBRARY_DIRECTORY) -> list[Implementation]:
    """Return the marked functions in `package_directory` and its subpackages, ordered by path."""
    markers = []
    for path in sorted(package_directory.rglob("*.py")):
        relative_path = path.relative_to(package_directory.parent).with_suffix("")
        module = ".".join(relative_path.parts).removesuffix(".__init__")
        for function, derivations in _parse_markers(path.read_text(encoding="utf-8")):
            markers.append((module, function, derivations))
    implementations = []
    for module, function, derivations in markers:
        other_modules = {other for other, name, _ in markers if name == function} - {module}
        anchor = _create_anchor(module, function, other_modules)
        implementations.append(Implementation(module, function, derivations, anchor))
    return implementations
