"""The modules of the `derivations` package import each other without a cycle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "derivations"


def find_imported_modules(path, package, module_names):
    """Yield the members of `module_names` that the file `path` in `package` imports.

    Imports inside functions and under `TYPE_CHECKING` are included.
    """
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from module_names & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield from module_names & {submodule if submodule in module_names else source}


def sort_modules_by_imports(package_directory):
    """Return the modules in `package_directory` in topological order, or raise CycleError."""
    files = {}
    for path in package_directory.rglob("*.py"):
        package = ".".join(path.parent.relative_to(package_directory.parent).parts)
        files[f"{package}.{path.stem}".removesuffix(".__init__")] = path, package
    graph = {
        name: set(find_imported_modules(path, package, set(files)))
        for name, (path, package) in files.items()
    }
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_derivations_package_has_no_import_cycle():
    modules = sort_modules_by_imports(PACKAGE_DIRECTORY)
    assert modules.index("derivations.engine.expressions") < modules.index("derivations.__main__")


@pytest.mark.parametrize(
    "source",
    [
        "def render():\n    from .first import Node",
        "if TYPE_CHECKING:\n    from . import first",
        "import package.first",
    ],
    ids=["inside a function", "for type checking", "absolute"],
)
def test_import_cycle_is_detected(source, tmp_path):
    package_directory = tmp_path / "package"
    package_directory.mkdir()
    (package_directory / "first.py").write_text("from .second import render")
    (package_directory / "second.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        sort_modules_by_imports(package_directory)
