"""Fail if `coverage report` would check less than pyproject.toml says.

coverage.py ignores an `include` path that matches no file, an included file that was never
imported, and an exclusion pattern that matches no line. Run this after `coverage combine`:
python -m tests.support.coverage_gate
"""

import re
import sys
import tomllib
from pathlib import Path

import coverage


def read_settings(root):
    return tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["coverage"]


def find_included_files(root):
    """Map each `include` path to its Python files. As in coverage.py, a final `*` is recursive."""
    return {
        pattern: sorted(root.glob(re.sub(r"/\*$", "/**/*.py", pattern)))
        for pattern in read_settings(root)["run"]["include"]
    }


def find_unmatched_patterns(root):
    """A message for each coverage path or pattern in `root`/pyproject.toml that matches nothing."""
    included_files = find_included_files(root)
    messages = [
        f"include path {pattern!r} matches no file"
        for pattern, paths in included_files.items()
        if not paths
    ]
    sources = [p.read_text(encoding="utf-8") for paths in included_files.values() for p in paths]
    return messages + [
        f"{option} pattern {pattern!r} matches no line of the included files"
        for option in ("exclude_also", "partial_also")
        for pattern in read_settings(root)["report"][option]
        if not any(re.search(pattern, source, re.MULTILINE) for source in sources)
    ]


def find_unmeasured_files(root, measured_files):
    """A message for each included file whose absolute path is not in `measured_files`."""
    return [
        f"included file {path.relative_to(root)} was never imported"
        for paths in find_included_files(root).values()
        for path in paths
        if str(path.resolve()) not in measured_files
    ]


if __name__ == "__main__":
    root = Path.cwd()
    measurement = coverage.Coverage()
    measurement.load()
    measured_files = measurement.get_data().measured_files()
    if messages := find_unmatched_patterns(root) + find_unmeasured_files(root, measured_files):
        sys.exit("\n".join(messages))
