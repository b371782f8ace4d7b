"""Restarts, warm starts, progress bars, seeds, and the estimator's state after a failed fit."""

import io
import sys

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_estimators,
)
from tests.support.structures import except_jax

pytestmark = except_jax
X = make_mixture_data(separation=1)[0]


@parametrize_estimators
def test_n_init_selects_highest_objective(make_estimator):
    x = make_mixture_data(200, n_components=6)[0]
    improvements = []
    for seed in range(3):
        single_init, multiple_inits = (
            make_estimator(6, init="random", n_init=n_init, random_state=seed).fit(x)
            for n_init in (1, 4)
        )
        improvements.append(multiple_inits.history_[-1] - single_init.history_[-1])
    assert min(improvements) >= 0
    assert max(improvements) > 0.01


@ignore_convergence_warning
@parametrize_estimators
@pytest.mark.parametrize(
    "dtypes", [("float64",) * 2, ("float32", "float64"), ("float64", "float32")]
)
def test_warm_start_continues_from_previous_fit(backend, make_estimator, dtypes):
    fitted = make_estimator(2, max_iter=3, tol=0, warm_start=True, shrinkage=0, init="random")
    first_history = fitted.fit(backend.array(X, dtypes[0])).history_
    second_history = fitted.fit(backend.array(X, dtypes[1])).history_
    assert second_history[0] > first_history[-1]
    assert backend.numpy(fitted.mixture_.mean).dtype == dtypes[1]


@parametrize_estimators
def test_warm_start_rejects_different_shape(make_estimator):
    fitted = make_estimator(2, warm_start=True).fit(X)
    with pytest.raises(ValueError, match="expecting 6 features"):
        fitted.fit(X[:, :5])
    with pytest.raises(ValueError, match="must have 3 components"):
        fitted.set_params(n_components=3).fit(X)


@parametrize_estimators
def test_convergence_warning_points_to_caller(make_estimator):
    with pytest.warns(ConvergenceWarning, match="max_iter=2") as recorded_warnings:
        fitted = make_estimator(2, max_iter=2, tol=0).fit(X)
    assert (fitted.converged_, fitted.n_iter_) == (False, 2)
    assert recorded_warnings[0].filename == __file__


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream_type", [Terminal, NotebookStream, io.StringIO])
@pytest.mark.parametrize(
    ("progress", "delay", "is_shown"),
    [(True, 1e9, True), (False, 0, False), (None, 1e9, False), (None, 0, True)],
)
def test_progress_bar(capsys, monkeypatch, stream_type, progress, delay, is_shown):
    monkeypatch.setattr(sys, "stderr", stderr := stream_type())
    monkeypatch.setattr("lrdgauss._fitting.estimators.progress._DELAY_SECONDS", delay)
    lg.EM(2, progress=progress, random_state=0).fit(X)
    expected = is_shown and (progress or stream_type is not io.StringIO)
    assert ("objective" in stderr.getvalue(), bool(stderr.getvalue())) == (expected, expected)
    assert capsys.readouterr().out == ""


def test_default_progress_accepts_closed_or_minimal_stderr(monkeypatch):
    monkeypatch.setattr("lrdgauss._fitting.estimators.progress._DELAY_SECONDS", 0)
    closed_file = io.StringIO()
    closed_file.close()
    for stderr in (closed_file, object(), None):
        monkeypatch.setattr(sys, "stderr", stderr)
        assert lg.EM(2, random_state=0).fit(X).converged_


@parametrize_estimators
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ValueError, ConvergenceWarning])
def test_failed_fit_preserves_previous_fit(make_estimator, monkeypatch, error_type):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    fitted = make_estimator(2).fit(X).set_params(max_iter=1, tol=0)
    previous_attributes = dict(vars(fitted))
    scores = fitted.score_samples(X)
    if error_type is KeyboardInterrupt:
        monkeypatch.setattr("tqdm.tqdm.update", raise_interrupt)
    with pytest.raises(error_type):
        fitted.fit(X[:, :4] * (np.inf if error_type is ValueError else 1))
    assert vars(fitted).keys() == previous_attributes.keys()
    assert all(vars(fitted)[name] is value for name, value in previous_attributes.items())
    np.testing.assert_array_equal(fitted.score_samples(X), scores)


def test_failed_first_fit_leaves_estimator_unfitted():
    estimator = lg.EM()
    with pytest.raises(ValueError, match="infinity"):
        estimator.fit(X * np.inf)
    with pytest.raises(NotFittedError):
        estimator.score(X)


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState])
def test_random_state_accepts_numpy_generators(make_generator):
    assert_same_distribution(
        *(lg.EM(3, random_state=make_generator(1)).fit(X) for _ in range(2)), 1e-12
    )


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_numpy_global_seed_makes_fit_reproducible(backend):
    x = backend.array(make_mixture_data(separation=0.3)[0])
    histories = []
    for seed in (0, 0, 1):
        np.random.seed(seed)  # noqa: NPY002
        histories.append(lg.EM(3).fit(x).history_)
    assert histories[0] == histories[1] != histories[2]
    first, second = (lg.EM(3, random_state=np.random.RandomState(0)).fit(x) for _ in range(2))
    assert first.history_ == second.history_
