"""Dask input gives the same results as in-memory input, on one thread and on a cluster."""

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    to_reference,
)

LAYOUTS = {
    "uneven": lambda x: da.from_array(x, ((1, 70, 9, 40), -1)),
    "empty": lambda x: da.from_array(x, ((0, 50, 0, 70, 0), -1)),
    "many": lambda x: da.from_array(x, (12, -1)),
    "split columns": lambda x: da.from_array(x, (50, 4)),
    "unknown": lambda x: da.from_array(np.r_[x, x], (50, -1))[da.arange(240, chunks=50) < 120],
}


@pytest.fixture(autouse=True)
def _use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@parametrize_estimators
def test_chunks_are_weighted_by_row_count(make_estimator):
    components = to_reference(
        make_estimator().fit(da.from_array(np.array([[0], [1], [2], [9]]), ((2, 1, 1), 1)))
    ).components
    np.testing.assert_allclose([components.mean.item(), components.cov.item()], [3, 12.5])


@ignore_convergence_warning
@parametrize_estimators
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n_components", "missing_fraction", "weighted"), [(1, 0, False), (2, 0.1, True)]
)
def test_fit_and_scores_equal_in_memory_results(
    make_estimator, layout, n_components, missing_fraction, weighted
):
    x = make_mixture_data(missing_fraction=missing_fraction)[0]
    chunked = LAYOUTS[layout](x)
    weights = np.arange(120) % 5 if weighted else None
    options = {"init": make_initial_mixture(x, n_components), "max_iter": 4}
    expected = make_estimator(n_components, **options).fit(x, sample_weight=weights)
    lazy_weights = da.from_array(weights, 33) if weighted else None
    fitted = make_estimator(n_components, **options).fit(chunked, sample_weight=lazy_weights)
    assert_same_distribution(fitted, expected, 1e-8)
    assert fitted.score(chunked) == pytest.approx(expected.score(x), rel=1e-8)
    np.testing.assert_allclose(fitted.score_samples(chunked), expected.score_samples(x), rtol=1e-7)


@pytest.mark.parametrize("method", ["score_samples", "predict", "predict_proba"])
@pytest.mark.parametrize("layout", ["uneven", "split columns", "unknown"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_scoring_is_lazy(method, layout, dtype):
    def fail_on_compute(*_, **__):
        raise AssertionError("computed")

    x = make_mixture_data()[0].astype(dtype)
    bound_method = getattr(lg.FactorEM(2, 2, random_state=0).fit(x), method)
    with dask.config.set(scheduler=fail_on_compute):
        lazy_result = bound_method(LAYOUTS[layout](x))
    assert lazy_result.dtype == lazy_result.compute().dtype == bound_method(x).dtype
    np.testing.assert_allclose(lazy_result.compute(), bound_method(x), rtol=1e-4, atol=1e-6)


@parametrize_estimators
def test_default_init_does_not_load_the_full_array(make_estimator):
    result_sizes = []

    def count_elements(value):
        return (
            sum(map(count_elements, value)) if isinstance(value, list | tuple) else np.size(value)
        )

    def record_result_size(*args, **kwargs):
        result = dask.get(*args, **kwargs)
        result_sizes.append(count_elements(result))
        return result

    x, labels = make_mixture_data(30_000)
    with dask.config.set(scheduler=record_result_size):
        fitted = make_estimator(2).fit(da.from_array(x[np.argsort(labels)], (10_000, -1)))
    assert sum(result_sizes) < x.size / 10
    np.testing.assert_allclose(fitted.mixture_.weights, 0.5, atol=0.01)


def test_masked_entries_are_missing_values():
    x = make_mixture_data(missing_fraction=0.1)[0]
    masked = da.from_array(np.ma.array(np.nan_to_num(x), mask=np.isnan(x)), (50, -1))
    assert_same_distribution(lg.EM().fit(masked), lg.EM().fit(x), 1e-6)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (da.ones(5), "rows, columns"),
        (da.ones((0, 2)), "rows, columns"),
        (da.full((5, 2), np.inf), "inf"),
    ],
)
def test_invalid_dask_array_raises(x, message):
    with pytest.raises(ValueError, match=message):
        lg.EM().fit(x)


@ignore_convergence_warning
@pytest.mark.slow
def test_distributed_fit_is_unchanged_by_worker_failure(monkeypatch):
    x = make_mixture_data(separation=1)[0]
    chunked = LAYOUTS["uneven"](x)
    options = {"init": make_initial_mixture(x), "max_iter": 5, "tol": 0}
    expected = lg.FactorEM(2, 2, **options).fit(x)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
        dask.config.set(scheduler="dask.distributed"),
    ):
        chunked = client.persist(chunked + 0)
        assert_same_distribution(lg.FactorEM(2, 2, **options).fit(chunked), expected, 1e-8)
        worker_address = max(client.has_what().items(), key=lambda pair: len(pair[1]))[0]
        worker = next(w for w in cluster.workers.values() if w.worker_address == worker_address)
        process = worker.process.process
        iterations = []

        def kill_worker_at_second_iteration(*_):
            iterations.append(None)
            if len(iterations) == 2:
                client.sync(process.kill)

        monkeypatch.setattr("tqdm.tqdm.update", kill_worker_at_second_iteration)
        assert_same_distribution(lg.FactorEM(2, 2, **options).fit(chunked), expected, 1e-8)
        assert worker_address not in client.nthreads()


@parametrize_estimators
def test_dask_dataframe_is_fitted_in_chunks(make_estimator, monkeypatch):
    x = make_mixture_data(missing_fraction=0.1)[0]
    x[:, 0] = x[:, 0].round()
    frame = pd.DataFrame(x, columns=list("abcdef")).astype({"a": "Int64", "b": "Float64"})
    chunked = dd.from_pandas(frame, npartitions=4)
    weights = pd.Series(1 + np.arange(120) % 3)

    monkeypatch.setattr(dd.DataFrame, "compute", None)
    options = {"init": make_initial_mixture(x), "tol": 1e-2}
    fitted = make_estimator(2, **options).fit(
        chunked, sample_weight=dd.from_pandas(weights, npartitions=3)
    )
    lazy_result = fitted.score_samples(chunked[list("fedcba")])
    expected = make_estimator(2, **options).fit(x, sample_weight=weights)
    assert_same_distribution(fitted, expected, 1e-8)
    assert fitted.mixture_.names == tuple("abcdef")
    assert isinstance(lazy_result, da.Array)
    np.testing.assert_allclose(lazy_result, expected.score_samples(x), rtol=1e-7)
    with pytest.raises(TypeError, match="column 'c'"):
        make_estimator(2).fit(dd.from_pandas(frame.assign(c=pd.Timestamp(0)), npartitions=2))
    with pytest.raises(TypeError, match="must be in memory"):
        fitted.mixture_.logpdf(chunked)
