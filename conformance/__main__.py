"""Run the conformance tests on the installed lrdgauss.

Usage: python -m conformance [--backend MODULE] [--device DEVICE]. Other options go to pytest.
"""

import collections
import importlib.metadata
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

from derivations.claims import find_claims

from .accuracy import MAX_ERRORS, TOLERANCE

SUITE_DIRECTORY = Path(__file__).parent


class ReportPlugin:
    """A pytest plugin that reports the versions, backends and each derivation's maximum error."""

    def __init__(self):
        self.max_errors = collections.defaultdict(dict)

    def pytest_runtest_logreport(self, report):
        node_id = report.nodeid.partition("[")[0]
        for name in (
            name for claim in find_claims() if claim.test == node_id for name in claim.derivations
        ):
            for dtype, error in MAX_ERRORS.items():
                self.max_errors[name][dtype] = np.maximum(
                    error, self.max_errors[name].get(dtype, 0)
                )
        MAX_ERRORS.clear()

    def pytest_terminal_summary(self, terminalreporter, config):
        write = terminalreporter.write_line
        terminalreporter.section("conformance")
        write(f"lrdgauss {importlib.metadata.version('lrdgauss')} at {lrdgauss.__path__[0]}")
        versions = (
            f"{package} {importlib.metadata.version(package)}"
            for package in ("numpy", "scipy", "sympy")
        )
        write(", ".join([f"Python {platform.python_version()}", *versions]))
        for backend in config.backends:
            module = sys.modules[backend.xp.__name__.partition(".")[0]]
            version = getattr(module, "__version__", "")
            device = backend.array(0).device
            write(f"backend {module.__name__} {version} on {device}")
        write(
            f"\n{len(self.max_errors)} identities, and the maximum relative error of their tests:"
        )
        error_table = {"tolerance": TOLERANCE, **dict(sorted(self.max_errors.items()))}
        write(f"{'':28}" + "".join(f"{dtype:>10}" for dtype in TOLERANCE))
        for name, errors in error_table.items():
            cells = (
                f"{errors[dtype]:10.1e}" if dtype in errors else f"{'-':>10}" for dtype in TOLERANCE
            )
            write(f"{name:28}{''.join(cells)}")


if __name__ == "__main__":
    working_directory = sys.path.pop(0)  # Python would prefer the copy in this directory.
    if not any(importlib.metadata.distributions(name="lrdgauss")):
        sys.exit("lrdgauss is not installed for this Python: run `pip install .` first")
    import lrdgauss

    sys.path.insert(0, working_directory)
    ignore_options = [
        f"--ignore={SUITE_DIRECTORY / f'test_conform_{name}.py'}" for name in ("audit", "mutations")
    ]
    sys.exit(
        pytest.main(
            [str(SUITE_DIRECTORY), "-q", "-pno:xdist", *ignore_options, *sys.argv[1:]],
            [ReportPlugin()],
        )
    )
