"""Rows count as duplicates only if their values are equal."""

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend.random import RandomGenerator
from lrdgauss._fitting.data.dataset import InMemoryDataset
from lrdgauss._fitting.initialization.subsample import Subsample
from lrdgauss._meta_estimators.base import UniqueSamples

NETCDF_FILL_VALUE = 9.97e36


def compute_ids(x):
    return Subsample.from_dataset(
        InMemoryDataset(x), x.shape[0], RandomGenerator(0, x), None, False
    ).row_ids


def make_rows_with_duplicates(seed, outlier):
    """Rows with duplicates, signed zeros, NaN, neighbors one ulp apart and one outlier."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-2, 3, (120, 3)) * rng.choice([-1.0, 1.0], (120, 3))
    x[:, 1:][rng.random((120, 2)) < 0.2] = np.nan
    x[:10] = rng.normal(size=(10, 3))
    x[10:20] = np.nextafter(x[:10], np.inf)
    x[20] = outlier
    return rng.permutation(x)


def compare_all_pairs(x):
    return ((x[:, None] == x) | (np.isnan(x[:, None]) & np.isnan(x))).all(axis=2)


@pytest.mark.parametrize("outlier", [1.0, -1e15, NETCDF_FILL_VALUE])
@pytest.mark.parametrize("seed", range(3))
def test_ids_are_equal_exactly_for_equal_rows(backend, seed, outlier):
    x = make_rows_with_duplicates(seed, outlier)
    is_equal = compare_all_pairs(x)
    ids = compute_ids(backend.array(x))
    np.testing.assert_array_equal(ids[:, None] == ids, is_equal)
    np.testing.assert_array_equal(np.unique(ids), np.arange(ids.max() + 1))


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("seed", range(3))
def test_only_equal_rows_of_one_class_are_merged(backend, seed):
    x = make_rows_with_duplicates(seed, NETCDF_FILL_VALUE)
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=120)
    weights = rng.integers(4, size=120)
    unique_samples = UniqueSamples.from_array(
        backend.array(x), backend.array(weights), None, labels
    )
    is_equal = compare_all_pairs(np.c_[x, labels]) & (weights > 0)
    assert sorted(unique_samples.original_indices) == sorted(
        set(is_equal.argmax(axis=1)[weights > 0])
    )
    np.testing.assert_array_equal(
        backend.numpy(unique_samples.x), x[unique_samples.original_indices]
    )
    np.testing.assert_array_equal(
        backend.numpy(unique_samples.weights), (is_equal @ weights)[unique_samples.original_indices]
    )
    assert (np.diff(labels[unique_samples.original_indices]) >= 0).all()


@pytest.mark.parametrize("outlier", [1.0, NETCDF_FILL_VALUE])
@pytest.mark.parametrize("seed", range(3))
def test_order_is_independent_of_row_order_and_column_scales(seed, outlier):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(500, 4))
    order = rng.permutation(500)
    x[0] = outlier
    ids = compute_ids(x)
    assert ids.max() == 499
    np.testing.assert_array_equal(compute_ids(x[order] * 10 ** rng.uniform(-6, 6, 4)), ids[order])


def test_float32_rows_stay_distinct(backend):
    """The rows are not upcast here, as on a device that has no float64."""
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    weights = backend.array(np.ones(len(x)))
    assert UniqueSamples.from_array(
        backend.array(x, "float32"), weights, None
    ).original_indices.size == len(x)


def test_an_outlier_in_one_class_leaves_the_other_class_means_exact():
    x = np.random.default_rng(0).normal(size=(500, 2))
    labels = np.r_[2, np.arange(499) % 2]
    x[0] = NETCDF_FILL_VALUE
    components = lg.Classifier().fit(x, labels).mixture_.components
    for label in range(2):
        np.testing.assert_allclose(components[label].mean, x[labels == label].mean(axis=0))
