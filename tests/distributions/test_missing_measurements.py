"""Posteriors for rows of y with different NaN patterns: values, memory and tracing."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import lrdgauss as lg
from lrdgauss._backend import tuning


def draw_gaussian(rng, backend, structure, batch, dim):
    """Return a Gaussian on `backend`, with its mean and covariance in NumPy."""
    mean = rng.normal(size=(*batch, dim))
    diag = rng.uniform(0.5, 2, dim)
    factor = rng.normal(size=(*(() if structure == "tied" else batch), dim, 1))
    cov = factor @ factor.mT + np.diag(diag) * (structure != "singular")
    if structure == "low_rank":
        return lg.LRDMvNormal(*map(backend.array, (mean, factor, diag))), mean, cov
    arrays = map(backend.array, (mean, cov))
    return lg.MvNormal(*arrays, allow_singular=structure == "singular"), mean, cov


def compute_reference(mean, cov, A, offset, noise_cov, y):
    """Return the posterior mean, covariance and log evidence for one row `y` and one prior."""
    observed = ~np.isnan(y)
    if not observed.any():
        return mean, cov, 0.0
    A, innovation = A[observed], (y - A @ mean - offset)[observed]
    innovation_cov = A @ cov @ A.T + noise_cov[np.ix_(observed, observed)]
    gain = np.linalg.solve(innovation_cov, A @ cov).T
    evidence = stats.multivariate_normal(cov=innovation_cov).logpdf(innovation)
    return mean + gain @ innovation, cov - gain @ A @ cov, evidence


def draw_measurements(rng, *shape):
    return np.where(rng.random(shape) < 0.5, np.nan, rng.normal(size=shape))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@pytest.mark.parametrize("noise_structure", ["dense", "low_rank", "singular"])
@pytest.mark.parametrize(
    ("structure", "dim", "n_measurements"),
    [("dense", 4, 3), ("tied", 4, 3), ("low_rank", 12, 3), ("low_rank", 4, 3), ("dense", 2, 6)],
)
def test_deferred_posterior_matches_a_loop(
    backend, monkeypatch, structure, dim, n_measurements, noise_structure
):
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 200)
    monkeypatch.setattr(tuning, "GPU_BLOCK_SIZE", 200)
    rng = np.random.default_rng([dim, n_measurements])
    n_measurements = min(n_measurements, dim) if noise_structure == "singular" else n_measurements
    components, means, covs = draw_gaussian(rng, backend, structure, (3,), dim)
    noise, *noise_moments = draw_gaussian(rng, backend, noise_structure, (), n_measurements)
    A = rng.normal(size=(n_measurements, dim))
    y = draw_measurements(rng, 2, 5, n_measurements)
    model = lg.LinearGaussian(backend.array(A), noise)
    covs = np.broadcast_to(covs, (3, dim, dim))
    reference_results = [
        compute_reference(mean, cov, A, *noise_moments, row)
        for row in y.reshape(-1, n_measurements)
        for mean, cov in zip(means, covs, strict=True)
    ]
    mean, cov, evidence = (
        np.reshape(a, (2, 5, 3, *np.shape(a[0]))) for a in zip(*reference_results, strict=True)
    )
    mixture = model.posterior(lg.Mixture([1, 2, 3], components), backend.array(y))
    weights = special.softmax(evidence + np.log([1, 2, 3]), axis=-1)
    assert_allclose(backend.numpy(mixture.weights), weights, atol=1e-10)
    for index, component in enumerate(mixture.components):
        assert_allclose(backend.numpy(component.mean), mean[:, :, index], atol=1e-10)
        assert_allclose(backend.numpy(component.cov()), cov[:, :, index], atol=1e-10)
    gaussian = model.posterior(components, backend.array(y[:, :, None]))
    assert type(gaussian) is type(
        model.posterior(components, backend.array(np.zeros(n_measurements)))
    )
    assert_allclose(backend.numpy(gaussian.mean), mean, atol=1e-10)
    assert_allclose(backend.numpy(gaussian.cov()), cov, atol=1e-10)


@pytest.mark.parametrize("noise_exponent", range(0, 18, 2))
def test_deferred_mean_is_accurate_for_precise_measurements(monkeypatch, noise_exponent):
    """The reference is the least-squares posterior of the observed measurements alone."""
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 200)
    rng = np.random.default_rng(noise_exponent)
    A = rng.normal(size=(8, 4))
    std = 10 ** (-noise_exponent / 2)
    prior = lg.MvNormal(np.zeros(4), np.eye(4))
    y = A @ rng.normal(size=4) + std * draw_measurements(rng, 12, 8)
    actual = lg.LinearGaussian(A, lg.MvNormal(np.zeros(8), std**2 * np.eye(8))).posterior(prior, y)
    for row, mean in zip(y, actual.mean, strict=True):
        if (n_observed := np.count_nonzero(observed := ~np.isnan(row))) > 0:
            noise = lg.MvNormal(np.zeros(n_observed), std**2 * np.eye(n_observed))
            expected = lg.LinearGaussian(A[observed], noise).posterior(prior, row[observed])
            scale = np.abs(expected.mean) + np.sqrt(expected.variance)
            assert np.max(np.abs(mean - expected.mean) / scale) < 1e-9


def test_deferred_posterior_is_independent_of_later_changes_to_y(monkeypatch):
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 1)
    y = np.array([[2, np.nan], [4, 6]], "float32")
    noise = lg.MvNormal([0, 0], np.eye(2)).to(dtype="float32")
    prior = lg.MvNormal(pd.Series({"level": 0.0}), [[1]]).to(dtype="float32")
    posterior = lg.LinearGaussian([[1], [1]], noise).posterior(prior, y)
    y[:] = 0
    restored = pickle.loads(pickle.dumps(posterior))
    assert list(restored.names) == ["level"]
    assert restored.mean.dtype == restored.variance.dtype == "float32"
    assert_allclose([restored.mean, restored.variance], [[[1], [10 / 3]], [[1 / 2], [1 / 3]]], 1e-6)


@pytest.mark.only("torch")
def test_deferred_covariance_first_used_inside_a_transform(backend, monkeypatch):
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 1)
    model, prior = make_two_sensor_model(backend)
    posterior = model.posterior(prior, backend.array([[2, np.nan], [4, 6]]))
    for _ in range(2):
        actual = backend.xp.func.grad(lambda x: posterior.logpdf(x).sum())(backend.array([0]))
        assert_allclose(backend.numpy(actual), [12])
    assert_allclose(backend.numpy(posterior.to("numpy").to("torch").variance), [[1 / 2], [1 / 3]])


@pytest.mark.usefixtures("_limit_to_one_thread")
@pytest.mark.parametrize("noise_variance", [1, 1e-12])
def test_posterior_mean_needs_less_memory_than_the_covariances(monkeypatch, noise_variance):
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 2**14)
    rng = np.random.default_rng(0)
    prior = lg.Mixture(np.ones(4), lg.MvNormal(rng.normal(size=(4, 32)), [np.eye(32)] * 4))
    A = np.tile(rng.normal(size=(4, 32)), (2, 1))
    y = draw_measurements(rng, 200, 8)
    model = lg.LinearGaussian(A, lg.MvNormal(np.zeros(8), noise_variance * np.eye(8)))
    assert measure_peak_bytes(lambda: model.posterior(prior, y).mean) < 200 * 4 * 32**2 * 8 / 2


def test_conditional_with_missing_values_uses_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "CPU_BLOCK_SIZE", 2**14)
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(4, 24, 24))
    values = draw_measurements(rng, 200, 23)
    components = lg.MvNormal(rng.normal(size=(4, 24)), factor @ factor.mT + np.eye(24))
    joint = lg.Mixture([1, 2, 3, 4], lg.StudentT(components, 5))
    results = []
    peak = measure_peak_bytes(
        lambda: results.append(joint._condition_with_missing(values, np.array([23]), values.dtype))
    )
    assert peak < 200 * 4 * 24**2 * 8 / 2
    expected = np.array(joint.impute(np.c_[values, np.full(200, np.nan)]))[..., 23:]
    assert_allclose([results[0].mean, results[0].variance], expected, rtol=1e-9)


def make_two_sensor_model(backend):
    noise = lg.MvNormal(backend.array([0, 0]), backend.array(np.eye(2)))
    prior = lg.MvNormal(backend.array([0]), backend.array([[1]]))
    return lg.LinearGaussian(backend.array([[1], [1]]), noise), prior


@pytest.mark.only("jax")
@pytest.mark.parametrize("source", ["argument", "constant", "list"])
def test_jit_ignores_nan_in_rows(backend, source):
    import jax

    model, prior = make_two_sensor_model(backend)
    rows = [[2, np.nan], [4, 6]]
    y = backend.array(rows)

    def compute_posterior(argument):
        return model.posterior(prior, {"argument": argument, "constant": y, "list": rows}[source])

    actual = jax.jit(compute_posterior)(y)
    assert_allclose([actual.mean, actual.variance], [[[1], [10 / 3]], [[1 / 2], [1 / 3]]])


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("structure", ["dense", pytest.param("low_rank", marks=pytest.mark.slow)])
def test_traced_mixture_posterior_matches_a_loop(backend, structure):
    rng = np.random.default_rng(2)
    components, means, covs = draw_gaussian(rng, backend, structure, (2,), 9)
    noise, *noise_moments = draw_gaussian(rng, backend, "dense", (), 2)
    A = rng.normal(size=(2, 9))
    y = draw_measurements(rng, 3, 6, 2)
    model = lg.LinearGaussian(backend.array(A), noise)
    prior = lg.Mixture([1, 1], components)
    if backend.name == "torch":
        transform = backend.xp.vmap
    else:
        from jax import jit as transform
    actual = backend.numpy(transform(lambda y: model.posterior(prior, y).mean)(backend.array(y)))
    for row, mean in zip(y.reshape(-1, 2), actual.reshape(-1, 9), strict=True):
        first, second = (
            compute_reference(*moments, A, *noise_moments, row)
            for moments in zip(means, covs, strict=True)
        )
        expected = special.softmax([first[2], second[2]]) @ [first[0], second[0]]
        assert_allclose(mean, expected, atol=1e-10)
