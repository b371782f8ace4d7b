"""Fallbacks that random inputs seldom reach, on fixed inputs with closed-form answers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lrdgauss as lg
from lrdgauss._backend import linalg

from .exact import evaluate_exact


@pytest.mark.only("numpy")
def test_principal_axes_when_the_partial_eigensolver_fails(backend, monkeypatch):
    get_routine = linalg._get_lapack_routine

    def get_failing_routine(name, dtype):
        if name != "syevx":
            return get_routine(name, dtype)
        return lambda matrix, **_: (np.zeros(len(matrix)), np.zeros((len(matrix), 1)), 0, None, 1)

    monkeypatch.setattr(linalg, "_get_lapack_routine", get_failing_routine)
    variances, axes = lg.MvNormal(np.zeros(9), np.eye(9) + 1).principal_axes(1)
    assert_allclose(variances, [10], rtol=1e-12)
    assert_allclose(axes, np.full((9, 1), 1 / 3), rtol=1e-12)


@pytest.mark.parametrize("snr", [1e2, 1e3, 1e4, 1e5])
def test_kl_divergence_when_the_woodbury_trace_cancels(backend, snr):
    """The covariances differ only along the factor, so the divergence is that of two scalars."""
    dim = 400
    factor = np.full((dim, 1), math.sqrt(snr / dim))
    p, q = (lg.LRDMvNormal([0] * dim, backend.array(scale * factor), 1) for scale in (30, 1))
    expected = evaluate_exact(
        "kl-divergence",
        mu_p=np.zeros(1),
        Sigma_p=np.array([[1 + 900 * snr]]),
        mu_q=np.zeros(1),
        Sigma_q=np.array([[1 + snr]]),
    )["kl"]
    assert_allclose(backend.numpy(lg.kl_divergence(p, q)), float(expected), rtol=1e-9)


@pytest.mark.only("torch")
def test_density_with_parameters_that_cannot_be_read(backend):
    """Under `vmap` the signal-to-noise ratio is unknown, so least squares must be used."""
    import torch

    def compute_logpdf(diag):
        return lg.LRDMvNormal([0, 0], [[1], [1]], diag).logpdf([1, 1])

    diags = np.array([1, 1e-12])
    expected = -(2 / (2 + diags) + np.log(diags * (2 + diags))) / 2 - math.log(2 * math.pi)
    actual = torch.func.vmap(compute_logpdf)(backend.array(diags))
    assert_allclose(backend.numpy(actual), expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.only("numpy")
def test_e_step_skips_inaccurate_pairs_of_negligible_responsibility(backend, monkeypatch):
    """Two clusters lie far along the middle one's factor, where its Woodbury form cancels."""
    monkeypatch.setattr("lrdgauss._backend.tuning.MIN_VECTORIZED_COLUMNS", 1)
    noise = np.random.default_rng(0).normal(size=(3, 100, 4))
    means, diags = np.outer([-100, 0, 100], np.ones(4)), np.outer([1, 1e-6, 1], np.ones(4))
    clusters = means[:, None] + np.sqrt(diags)[:, None] * noise
    components = lg.LRDMvNormal(*map(backend.array, (means, np.ones((3, 4, 1)), diags)))
    estimator = lg.FactorEM(3, 1, init=lg.Mixture([1, 3, 2], components), shrinkage=0, max_iter=1)
    mixture = estimator.fit(backend.array(np.concatenate(clusters))).mixture_
    assert_allclose(backend.numpy(mixture.weights), [1 / 3] * 3, rtol=1e-9)
    for component, cluster in zip(mixture.components, clusters, strict=True):
        assert_allclose(backend.numpy(component.mean), cluster.mean(axis=0), rtol=1e-9)
