"""A path, pattern or marker that selects what CI checks is reported if it matches nothing."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import coverage_gate

ROOT = Path(__file__).parents[1]
COVERAGE_SETTINGS = """
[tool.coverage.run]
include = ["package/*", "script.py"]
[tool.coverage.report]
exclude_also = ["^    raise "]
partial_also = ["for _ in"]
"""


def run_module(directory, *arguments):
    """Run `python -m` in `directory`, outside any coverage measurement of this process."""
    environment = {name: value for name, value in os.environ.items() if "COVERAGE" not in name}
    environment |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "package/nested").mkdir(parents=True)
    (tmp_path / "package/nested/module.py").write_text("for _ in []:\n    raise ValueError\n")
    (tmp_path / "script.py").write_text("import package.nested.module\n")
    (tmp_path / "pyproject.toml").write_text(COVERAGE_SETTINGS)
    return tmp_path


def test_every_coverage_pattern_matches():
    assert coverage_gate.find_unmatched_patterns(ROOT) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("script.py", "moved.py", "include path 'moved.py' matches no file"),
        ("script.py", "moved/*", "include path 'moved/*' matches no file"),
        ("raise ", "yield ", "exclude_also pattern '^    yield ' matches no line"),
        ("for _ in", "while", "partial_also pattern 'while' matches no line"),
    ],
)
def test_unmatched_coverage_pattern_is_reported(project, old, new, expected):
    (project / "pyproject.toml").write_text(COVERAGE_SETTINGS.replace(old, new))
    [message] = coverage_gate.find_unmatched_patterns(project)
    assert message.startswith(expected)


def test_coverage_gate_fails_on_unimported_and_missing_files(project):
    assert run_module(project, "coverage", "run", "script.py").returncode == 0
    assert run_module(project, coverage_gate.__name__).returncode == 0
    (project / "script.py").rename(project / "package/moved.py")
    result = run_module(project, coverage_gate.__name__)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "include path 'script.py' matches no file",
        "included file package/moved.py was never imported",
    ]


def test_every_keyword_in_ci_matches_a_test():
    """pytest accepts `-k "not name"` when no test has that name."""
    expressions = re.findall(r' -k "(.*?)"', (ROOT / ".ci/run").read_text(encoding="utf-8"))
    keywords = set(re.findall(r"\w+", " ".join(expressions))) - {"and", "or", "not"}
    paths = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("conformance/test_*.py")]
    sources = "".join(path.read_text(encoding="utf-8") for path in paths)
    names = " ".join([*(path.name for path in paths), *re.findall(r"(?m)^def (test_\w+)", sources)])
    assert keywords
    assert [keyword for keyword in keywords if keyword not in names] == []


def test_every_ignored_path_exists(pytestconfig):
    options = pytestconfig.getini("addopts")
    paths = [option.partition("=")[2] for option in options if option.startswith("--ignore=")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("only('troch')", "only() takes one or more of"),
        ("only()", "only() takes one or more of"),
        ("parametrize('value', [])", "Empty parameter set"),
    ],
)
def test_marker_that_selects_no_case_is_an_error(tmp_path, marker, expected):
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    source = f"import pytest\n@pytest.mark.{marker}\ndef test_case(value): ...\n"
    (tmp_path / "test_module.py").write_text(source)
    result = run_module(tmp_path, "pytest", "test_module.py")
    assert result.returncode != 0
    assert expected in result.stdout + result.stderr
