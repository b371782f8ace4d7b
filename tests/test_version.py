"""`lrdgauss.__version__` comes from the package metadata, on first use."""

import subprocess
import sys
import tomllib
from pathlib import Path

import lrdgauss as lg


def test_version_matches_pyproject():
    pyproject = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    assert lg.__version__ == tomllib.loads(pyproject)["project"]["version"]


def test_import_does_not_load_package_metadata():
    script = "import sys, lrdgauss; assert 'importlib.metadata' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
