"""Calls leave the process state unchanged, from any thread and even when interrupted."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

import lrdgauss as lg

SETUP = """
import _thread, multiprocessing, os, random, signal, sys, threading, time
import numpy as np, threadpoolctl, lrdgauss as lg
from lrdgauss._backend import tuning
from lrdgauss._backend.parallel import executor
tuning.CPU_BLOCK_SIZE, tuning.MAX_UNBLOCKED_SIZE = 2**10, 0
gaussian = lg.LRDMvNormal(np.zeros(20), np.ones((20, 2)), 1)
x = gaussian.sample(400, rng=0)
def wait_until_threads_exit():
    for _ in range(500):
        if not _thread._count():
            return True
        time.sleep(0.01)
"""


def run_script(script):
    """Run `SETUP` and then `script` in a subprocess with two BLAS threads."""
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    command = [sys.executable, "-W", "error", "-c", SETUP + textwrap.dedent(script)]
    subprocess.run(command, check=True, env=os.environ | limits, timeout=120)


def test_calls_do_not_set_blas_thread_limit(monkeypatch):
    """Another thread could save a temporary limit and restore it after the call has returned."""
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    x = np.random.default_rng(0).normal(size=(8000, 10))
    with threadpool_limits(2, "blas"), monkeypatch.context() as patch:
        patch.setattr(OpenBLASController, "set_num_threads", None)
        for estimator in (lg.EM(), lg.FactorEM(2, 1, tol=1), lg.PCAEM(2, 2, tol=1)):
            mixture = estimator.fit(x).mixture_
            assert np.isfinite(mixture.logpdf(mixture.sample(20_000))).all()


def test_blas_limit_applies_after_call_from_live_thread():
    gaussian = lg.MvNormal(np.zeros(50), np.eye(50))
    called = threading.Event()
    done = threading.Event()
    worker = threading.Thread(target=lambda: (gaussian.sample(20_000), called.set(), done.wait()))
    with threadpool_limits(2, "blas"):
        worker.start()
        called.wait()
        with threadpool_limits(1, "blas"):
            limits = {
                pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
            }
        done.set()
    worker.join()
    assert limits == {1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs timer signals")
@pytest.mark.slow
def test_repeated_interrupts_do_not_deadlock_or_leak_threads():
    run_script("""
        expected = gaussian.logpdf(x)
        initial_pools = threadpoolctl.threadpool_info()
        is_enabled, n_interrupts = False, 0
        def raise_interrupt(*_):
            if is_enabled:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, raise_interrupt)
        sys.unraisablehook = lambda _: None  # An interrupt inside a finalizer is lost.
        start_time = time.perf_counter()
        gaussian.logpdf(x), gaussian.sample(400, rng=0)
        duration, rng = time.perf_counter() - start_time, random.Random(0)
        while n_interrupts < 10_000:
            try:
                is_enabled = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, duration))
                gaussian.logpdf(x), gaussian.sample(400, rng=0)
                is_enabled = False
            except KeyboardInterrupt:
                is_enabled, n_interrupts = False, n_interrupts + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert wait_until_threads_exit() and threadpoolctl.threadpool_info() == initial_pools
        np.testing.assert_array_equal(gaussian.logpdf(x), expected)
        barrier = threading.Barrier(2, timeout=30)
        executor.parallel_for(lambda _: barrier.wait(), range(2), True)
    """)


@pytest.mark.slow
def test_fit_does_not_leak_threads_or_set_start_method():
    run_script("""
        for progress in (False, None, True):
            lg.FactorEM(2, 1, progress=progress).fit(x)
        gaussian.logpdf(x)
        assert wait_until_threads_exit() and threading.active_count() == 1
        multiprocessing.set_start_method("spawn")
        sys.stderr = None
        lg.EM(2, progress=True).fit(x)
    """)


def test_import_makes_no_large_temporary_allocation():
    """Freeing one large array would change glibc's mmap threshold for the whole process."""
    script = (
        "import tracemalloc, numpy, array_api_compat; tracemalloc.start(); import lrdgauss;"
        "now, peak = tracemalloc.get_traced_memory(); assert peak - now < 2**22, (now, peak)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
