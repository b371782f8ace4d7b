"""Later releases must load these files of each format version. Never regenerate them."""

import datetime
import pathlib

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import Case

DATA_DIRECTORY = pathlib.Path(__file__).parent
LOW_RANK_COV = np.array([[2.0, 2, 1], [2, 5, 2], [1, 2, 2]])
EXPECTED_MODELS = {
    "dense": (lg.MvNormal, ReferenceGaussian(np.array([1.0, -2]), np.array([[4.0, 2], [2, 10]]))),
    "low-rank": (lg.LRDMvNormal, ReferenceGaussian(np.array([1.0, 2, 3]), LOW_RANK_COV)),
    # N(0, 2I) in 12 dimensions, after its sum was measured as 25 with noise of variance 1.
    "spiked": (lg.Gaussian, ReferenceGaussian(np.full(12, 2.0), 2 * np.eye(12) - 4 / 25)),
    "mixture": (
        lg.Mixture,
        ReferenceMixture(
            np.log([1, 3]), ReferenceGaussian(np.array([[0.0, 0, 0], [1, 2, 3]]), LOW_RANK_COV)
        ),
    ),
}


def test_released_student_mixture_loads_expected_values():
    """The expected mixture with df=3 and df=inf, conditioned on its first coordinate being 2."""
    student, normal = lg.load(DATA_DIRECTORY / "version2" / "student-t.npz").components
    assert (student.names, student.df, normal.df) == (("b", "c"), 4, np.inf)
    np.testing.assert_allclose([student.scale, *student.mean, *normal.mean], [1.25, 2, 1, 3, 3.5])
    np.testing.assert_allclose(normal.cov(), [[3, 1], [1, 1.5]])


def test_released_singular_gaussian_loads_expected_values():
    """(1, 2) + (0.5, 1) z, whose support is a line."""
    loaded = lg.load(DATA_DIRECTORY / "version2" / "singular.npz")
    assert type(loaded) is lg.MvNormal
    np.testing.assert_allclose(loaded.cov(), [[0.25, 0.5], [0.5, 1]])
    np.testing.assert_allclose(loaded.pdf([[1, 2], [1, 3]]), [(2.5 * np.pi) ** -0.5, 0])


VERSION_3_NAMES = {
    "dense": (10107, 14593),
    "low-rank": tuple(datetime.datetime(2020, 1, day, 9, 30) for day in (2, 3, 6)),
    "mixture": (("close", 1), ("close", 2), ("open", datetime.date(2020, 1, 2))),
    "spiked": tuple("abcdefghijkl"),
}


@pytest.mark.parametrize("name", EXPECTED_MODELS)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_released_file_loads_expected_values(backend, name, version):
    expected_type, reference = EXPECTED_MODELS[name]
    loaded = lg.load(
        DATA_DIRECTORY / f"version{version}" / f"{name}.npz", backend.xp, device=backend.device
    )
    assert type(loaded) is expected_type
    version_2_names = None if name == "dense" else tuple("abcdefghijkl"[: loaded.dim])
    assert loaded.names == {1: None, 2: version_2_names, 3: VERSION_3_NAMES[name]}[version]
    Case(backend, dtype="float32" if name == "mixture" else "float64").assert_same_distribution(
        loaded, reference
    )
