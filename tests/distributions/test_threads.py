"""Running NumPy's blocks on threads changes neither the results nor the process state."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import lrdgauss as lg
from lrdgauss._backend.parallel.executor import parallel_for
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_estimators,
)

RNG = np.random.default_rng(0)
LOW_RANK = lg.LRDMvNormal(RNG.normal(size=30), RNG.normal(size=(30, 3)), 1 + RNG.random(30))
DENSE = lg.MvNormal(-LOW_RANK.mean, LOW_RANK.cov())
MIXTURE = lg.Mixture([1, 2], [LOW_RANK, lg.LRDMvNormal(DENSE.mean, LOW_RANK.factor, 2)])
X = RNG.normal(size=(3000, 30))


@pytest.fixture(autouse=True)
def _force_many_blocks_and_threads(monkeypatch):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    # OpenBLAS 0.3.28 crashes if its own limit is raised far above the one that it started with.
    monkeypatch.setattr("lrdgauss._backend.parallel.executor._get_thread_count", lambda: 3)
    with threadpool_limits(2, "blas"):
        yield


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def call_single_threaded(function):
    with threadpool_limits(1, "blas"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("lrdgauss._backend.parallel.executor._get_thread_count", lambda: 1)
        return function()


def compute_results(distribution):
    distribution = distribution.to()  # A copy, so that the threads start from an empty cache.
    return (
        distribution.sample(3000, rng=1),
        distribution.logpdf(X),
        distribution.condition(range(20), X[:, :20]).mean,
    )


@pytest.mark.parametrize("distribution", [LOW_RANK, DENSE, MIXTURE], ids=repr)
def test_results_are_independent_of_thread_count(distribution):
    for actual, expected in zip(
        compute_results(distribution),
        call_single_threaded(lambda: compute_results(distribution)),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)
    assert get_blas_thread_counts() == {2}


@ignore_convergence_warning
@parametrize_estimators
def test_fit_is_independent_of_thread_count(make_estimator):
    x = make_mixture_data(3000, 30, separation=0.5)[0]
    assert_same_distribution(
        make_estimator(2, max_iter=3).fit(x),
        call_single_threaded(lambda: make_estimator(2, max_iter=3).fit(x)),
        1e-9,
    )
    assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize("distribution", [LOW_RANK, MIXTURE], ids=repr)
def test_blocks_of_draws_are_independent(distribution):
    rng = np.random.default_rng(0)
    draws = np.concatenate([distribution.sample(3000, rng), distribution.sample(3000, rng)])
    assert np.unique(draws).size == draws.size


def test_items_run_concurrently_and_are_collected_in_order():
    barrier = threading.Barrier(3, timeout=30)
    thread_counts = set()
    collected = []

    def process_item(item):
        barrier.wait()
        thread_counts.update(get_blas_thread_counts())
        return item

    parallel_for(process_item, range(9), True, collected.append)
    assert (collected, thread_counts) == (list(range(9)), {2})


@pytest.mark.parametrize("should_fail", [False, True])
def test_pending_results_are_bounded_while_one_item_blocks(should_fail):
    ran_too_far_ahead = threading.Event()
    collected = []

    def process_item(item):
        if item == 0:
            assert not ran_too_far_ahead.wait(0.1)
            return 1 / (not should_fail)
        if item > 40:
            ran_too_far_ahead.set()
        return item

    with pytest.raises(ZeroDivisionError) if should_fail else contextlib.nullcontext():
        parallel_for(process_item, range(90), True, collected.append)
    assert len(collected) == (0 if should_fail else 90)


@pytest.mark.parametrize("in_caller", [True, False])
@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_exception_on_any_thread_propagates_to_caller(error_type, in_caller):
    barrier = threading.Barrier(3, timeout=30)
    caller_id = threading.get_ident()

    def process_item(item):
        barrier.wait()
        if (threading.get_ident() == caller_id) == in_caller:
            raise error_type

    with pytest.raises(error_type):
        parallel_for(process_item, range(3), True)
    assert get_blas_thread_counts() == {2}


def test_worker_threads_inherit_floating_point_error_state():
    assert (LOW_RANK.logpdf(1e200 * X) == -np.inf).all()


def test_concurrent_callers_get_same_result():
    expected = LOW_RANK.logpdf(X)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(LOW_RANK.logpdf, [X] * 40):
            np.testing.assert_allclose(actual, expected, rtol=1e-12)
    assert get_blas_thread_counts() == {2}


def run_two_items_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    parallel_for(lambda _: barrier.wait(), range(2), True)
    return True


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_process_starts_new_worker_threads():
    assert run_two_items_concurrently()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_two_items_concurrently).get(timeout=60)
