"""Internal imports follow the layer order, and slow dependencies are imported lazily."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = sorted(path.relative_to(ROOT) for path in (ROOT / "lrdgauss").rglob("*.py"))
LAYERS = {
    "_backend": 0,
    "_kernels": 1,
    "_covariance": 2,
    "_distributions": 3,
    "_fitting": 4,
    "_meta_estimators": 5,
    "_storage": 5,
    "plot": 5,
    "__init__": 6,
}
# "." stands for the modules directly in `_fitting`.
FITTING_LAYERS = ["data", "em", "initialization", "selection", ".", "estimators"]
BACKENDS = {"cupy", "cupyx", "jax", "torch"}


def parse_nodes(path):
    return list(ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))))


def find_imports(path):
    """Yield the absolute name of everything that the module at `path` imports, in any scope."""
    for node in parse_nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, ".".join(path.parent.parts))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def find_packages(path):
    """Return the packages that `path` imports, or names in a string as a lazy import would."""
    strings = [node.value for node in parse_nodes(path) if isinstance(node, ast.Constant)]
    return {name.partition(".")[0] for name in (*find_imports(path), *map(str, strings))}


@pytest.mark.parametrize("path", MODULES, ids=Path.as_posix)
def test_module_imports_no_later_layer(path):
    layer = LAYERS[path.parts[1].removesuffix(".py")]
    internal_imports = [
        [*name.split("."), ""] for name in find_imports(path) if name.startswith("lrdgauss")
    ]
    assert [
        name for name in internal_imports if LAYERS.get(name[1], LAYERS["__init__"]) > layer
    ] == []


def get_fitting_layer(name):
    """The index in `FITTING_LAYERS` of the absolute `name` of a module or of its member."""
    child = name.split(".")[2]
    is_subpackage = (ROOT / "lrdgauss" / "_fitting" / child).is_dir()
    return FITTING_LAYERS.index(child if is_subpackage else ".")


@pytest.mark.parametrize(
    "path", [p for p in MODULES if p.parts[1] == "_fitting"], ids=Path.as_posix
)
def test_fitting_module_imports_no_later_subpackage(path):
    layer = get_fitting_layer(".".join(path.with_suffix("").parts))
    imported = [name for name in find_imports(path) if name.startswith("lrdgauss._fitting.")]
    assert [name for name in imported if get_fitting_layer(name) > layer] == []


def test_library_does_not_import_sympy_or_derivations():
    assert [path for path in MODULES if find_packages(path) & {"sympy", "derivations"}] == []


def test_only_backend_and_kernel_layers_import_array_libraries():
    layers = {path.parts[1] for path in MODULES if find_packages(path) & BACKENDS}
    assert layers == {"_backend", "_kernels"}


def test_import_graph_is_acyclic():
    """Imports inside functions, and those for type checking, count too."""
    path_by_name = {".".join(path.with_suffix("").parts): path for path in MODULES}
    graph = {
        name: {
            dependency
            for imported in find_imports(path)
            for dependency in (imported, imported.rpartition(".")[0])
        }
        & set(path_by_name)
        for name, path in path_by_name.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_import_does_not_load_lazy_dependencies():
    code = "import sys, lrdgauss; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "lrdgauss" in loaded
    lazy_packages = {
        "scipy",
        "sklearn",
        "matplotlib",
        "dask",
        "tqdm",
        "narwhals",
        "sympy",
        *BACKENDS,
    }
    assert lazy_packages.intersection(loaded) == set()
