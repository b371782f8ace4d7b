"""Peak memory and the number of host synchronizations do not grow with the data."""

import tracemalloc

import numpy as np
import pytest

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    ESTIMATORS,
    assert_same_distribution,
    ignore_convergence_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
)

pytestmark = [ignore_convergence_warning, pytest.mark.usefixtures("_limit_to_one_thread")]


def measure_peak_memory(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make_estimator", [lg.FactorEM, lg.PCAEM])
def test_high_dimensional_fit_uses_less_memory_than_input(make_estimator):
    x = np.tile(make_mixture_data(200, 8000, n_components=4)[0], (8, 1))
    estimator = make_estimator(4, 2, max_iter=2, random_state=0)
    for method in estimator.fit, estimator.score, estimator.predict_proba:
        assert measure_peak_memory(method, x) < x.nbytes


@pytest.mark.parametrize(
    ("name", "dtype", "has_missing", "order"),
    [
        ("EM", "float64", True, "C"),
        ("EM", "int16", False, "C"),
        ("FactorEM", "float64", False, "F"),
        ("PCAEM", "float32", False, "C"),
    ],
)
@pytest.mark.slow
def test_memory_map_is_read_in_blocks(name, dtype, has_missing, order, tmp_path, monkeypatch):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    x = (20 * make_mixture_data(500, 40)[0]).astype(dtype)
    if has_missing:
        x[::5, 0] = np.nan
    peaks = []
    for n_copies in (1, 4, 24):
        np.save(path := tmp_path / f"{len(peaks)}.npy", np.tile(x, (n_copies, 1)).copy(order))
        memory_map = np.load(path, mmap_mode="r")
        estimator = ESTIMATORS[name](2, max_iter=1)
        peaks.append(
            [
                measure_peak_memory(method, memory_map)
                for method in (estimator.fit, estimator.score, estimator.predict)
            ]
        )
    # The labels, and PCAEM's scores, take a few values per row. A copy of x would take 40.
    assert np.max(np.subtract(peaks[2], peaks[1])) < 8 * 8 * 500 * 20


@parametrize_estimators
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_block_size_does_not_change_the_fit(make_estimator, missing_fraction, monkeypatch):
    x = make_mixture_data(missing_fraction=missing_fraction)[0]
    expected = make_estimator(2, init=make_initial_mixture(x), max_iter=5).fit(x)
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 200)
    assert_same_distribution(
        make_estimator(2, init=make_initial_mixture(x), max_iter=5).fit(x),
        expected,
        1e-3 if "PCA" in repr(make_estimator) else 1e-8,
    )


@pytest.mark.only("strict")
@parametrize_exact_estimators
def test_host_reads_per_iteration_are_bounded_and_independent_of_block_count(
    backend, make_estimator, monkeypatch
):
    array_type = type(backend.array(0))
    reads = []

    def count_calls(function):
        return lambda *args, **kwargs: reads.append(1) or function(*args, **kwargs)

    for name in ("__bool__", "__float__", "__int__", "__index__", "__dlpack__"):
        monkeypatch.setattr(array_type, name, count_calls(getattr(array_type, name)))
    x = make_mixture_data(400, separation=1)[0]
    read_counts = []
    for block_size in (2**18, 400):
        monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", block_size)
        for max_iter in (1, 9):
            estimator = make_estimator(
                2, init=make_initial_mixture(x, to_backend=backend.array), max_iter=max_iter, tol=0
            )
            reads.clear()
            estimator.fit(backend.array(x))
            read_counts.append(len(reads))
    assert read_counts[3] - read_counts[2] == read_counts[1] - read_counts[0] <= 8 * 15


@pytest.mark.only("strict")
@parametrize_estimators
def test_fit_on_device_without_float64(backend, make_estimator):
    x, labels = make_mixture_data()
    device_x = backend.xp.asarray(x.astype("float32"), device=backend.xp.Device("no_float64"))
    with backend.xp.ArrayAPIStrictFlags(boolean_indexing=False, data_dependent_shapes=False):
        fitted = make_estimator(2).fit(device_x)
    assert fitted.score(device_x) == pytest.approx(make_estimator(2).fit(x).score(x), abs=0.02)
    predicted_labels = np.from_dlpack(
        fitted.predict(device_x).to_device(backend.xp.Device("CPU_DEVICE"))
    )
    np.testing.assert_array_equal(predicted_labels ^ predicted_labels[0], labels)
