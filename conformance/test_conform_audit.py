"""Every public numerical operation has a derivation and a test, and the reverse."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lrdgauss
from derivations import DERIVATIONS
from derivations.claims import find_claims

from .claim_decorator import covers

# Metadata, device transfer, serialization, and classes that users do not construct.
NOT_NUMERICAL = {
    "save",
    "load",
    "Distribution.to",
    "Distribution.dim",
    "Distribution.names",
    "LRDMvNormal.rank",
    "Distribution.batch_shape",
    "Gaussian.batch_shape",
    "Mixture.batch_shape",
    "StudentT.batch_shape",
    "Mixture.components",
    "LinearGaussian.A",
    "LinearGaussian.noise",
    "Distribution",
    "Gaussian",
    "MixtureEstimator",
    "Ellipse",
    "Classifier.component_classes_",
    # scikit-learn's metrics, after checking the input.
    "Classifier.score",
    "Regressor.score",
}


def get_public_names():
    """Return the exported names, and each member under the first public class that has it."""
    exported = {name: getattr(lrdgauss, name) for name in lrdgauss.__all__}
    classes = [value for value in exported.values() if inspect.isclass(value)]
    names = set(exported)
    for cls in classes:
        inherited = {
            base for other in classes if other in cls.__mro__[1:] for base in other.__mro__
        }
        for base in set(cls.__mro__) - inherited:
            names |= {
                f"{cls.__name__}.{name}"
                for name, member in vars(base).items()
                if base.__module__.startswith("lrdgauss")
                and not name.startswith("_")
                and name not in getattr(base, "__dataclass_fields__", ())
                and not type(member).__module__.startswith("sklearn")
            }
    return names


def get_derived_operations():
    return {name for derivation in DERIVATIONS.values() for name in derivation.operations}


def test_derived_operations_equal_public_numerical_operations():
    assert get_derived_operations() | NOT_NUMERICAL == get_public_names()
    assert not get_derived_operations() & NOT_NUMERICAL


def test_every_operation_has_a_conformance_test():
    tested = {name for claim in find_claims() for name in claim.operations}
    assert tested == get_public_names() - NOT_NUMERICAL


def test_every_derivation_with_operations_is_evaluated():
    evaluated = {name for claim in find_claims() for name in claim.derivations}
    assert evaluated == {name for name, derivation in DERIVATIONS.items() if derivation.operations}


def test_claims_pair_operations_with_matching_derivations():
    for claim in find_claims():
        operation_sets = [set(DERIVATIONS[name].operations) for name in claim.derivations]
        assert set(claim.operations) <= set().union(*operation_sets), claim.test
        assert all(operations & set(claim.operations) for operations in operation_sets), claim.test


def test_new_public_method_is_detected(monkeypatch):
    monkeypatch.setattr(lrdgauss.Gaussian, "skewness", lambda self: 0, raising=False)
    assert get_public_names() - get_derived_operations() - NOT_NUMERICAL == {"Gaussian.skewness"}


@pytest.mark.only("numpy")
def test_unmet_coverage_claim_fails(backend):
    empty_test = covers("Gaussian.entropy", "woodbury")(lambda context: None)
    with pytest.raises(AssertionError, match=r"(?s)(?=.*Gaussian\.entropy)(?=.*woodbury)"):
        empty_test(backend, "float64", "dense")


@pytest.mark.only("numpy")
def test_unknown_code_path_name_fails(backend):
    test = covers("", "", code_paths=["small", "misspelled"])(lambda context: None)
    with pytest.raises(AssertionError, match="misspelled"):
        test(backend, "float64", "dense")


def test_unusable_cupy_backend_is_a_usage_error(tmp_path):
    (tmp_path / "cupy.py").write_text("def zeros(size):\n    raise RuntimeError('no device')\n")
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "conformance", "--backend", "cupy"],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "backend cupy cannot run: RuntimeError('no device')" in process.stderr


@pytest.mark.slow
def test_command_reports_installed_package_and_custom_backend(tmp_path):
    shutil.copytree(lrdgauss.__path__[0], tmp_path / "lrdgauss")
    (tmp_path / "lrdgauss-9.dist-info").mkdir()
    (tmp_path / "lrdgauss-9.dist-info/METADATA").write_text("Name: lrdgauss\nVersion: 9\n")
    (tmp_path / "arrays.py").write_text("from array_api_strict import *\n__version__ = '7'\n")
    options = "--backend", "arrays", "--device", "device1", "-k", "test_pdf_and_mode"
    process = subprocess.run(
        [sys.executable, "-m", "conformance", *options],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"lrdgauss 9 at {tmp_path / 'lrdgauss'}" in process.stdout
    assert re.search(r"backend arrays 7 on .*device1", process.stdout)
    assert re.search(r"(?m)^2 identities[^$]*^mode +\d.\de-1\d +\d.\de-0[5-9]$", process.stdout)
