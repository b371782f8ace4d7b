"""The rank of a compact posterior grows only with new measurement directions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lrdgauss as lg


def get_rank(gaussian):
    return gaussian._stored_covariance.structure.rank


def make_sensor(backend, A, variance=1.0):
    n_measurements = A.shape[-2]
    noise = lg.MvNormal(
        backend.array(np.zeros(n_measurements)), backend.array(variance * np.eye(n_measurements))
    )
    return lg.LinearGaussian(A, noise)


def test_fixed_sensor_adds_one_direction(backend):
    rng = np.random.default_rng(0)
    dim = 3000
    factor = rng.normal(size=(dim, 2))
    row = rng.normal(size=(1, dim))
    state = lg.LRDMvNormal(backend.array(np.zeros(dim)), backend.array(factor), 1)
    sensor = make_sensor(backend, backend.array(row))
    n_steps = 300 if backend.name == "numpy" else 4
    for _ in range(n_steps):
        state = sensor.posterior(state, [1])
    assert get_rank(state) == 3
    assert get_rank(sensor.joint(state)) == 4
    cross_cov = factor @ (row[0] @ factor) + row[0]
    assert_allclose(
        backend.numpy(state.mean), cross_cov / (row[0] @ cross_cov + 1 / n_steps), atol=1e-14
    )


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("seed", range(6))
def test_rank_is_that_of_all_measured_directions(backend, seed):
    rng = np.random.default_rng(seed)
    dim = 30
    batch = (2,) * (seed % 2)
    factor = rng.normal(size=(dim, 2))
    diag = rng.uniform(0.5, 2, dim)
    directions = rng.integers(-4, 5, (*batch, 4, dim))
    state = lg.LRDMvNormal(*map(backend.array, (np.zeros(dim), factor, diag)))
    precision = np.linalg.inv(factor @ factor.T + np.diag(diag))
    information = np.zeros(dim)
    history = np.zeros((0, 4))
    for step in range(8):
        combinations = rng.integers(-1, 2, (3, 4)) * (np.arange(4) <= step // 2)
        A = combinations @ directions * 2.0 ** rng.integers(-20, 1, (3, 1))
        y = rng.normal(size=3)
        state = make_sensor(backend, backend.array(A)).posterior(state, backend.array(y))
        precision = precision + A.mT @ A
        information = information + A.mT @ y
        history = np.r_[history, combinations]
        assert get_rank(state) == 2 + np.linalg.matrix_rank(history)
    cov = np.linalg.inv(precision)
    assert_allclose(backend.numpy(state.cov()), cov, atol=1e-10)
    assert_allclose(backend.numpy(state.mean), np.matvec(cov, information), atol=1e-10)


def test_nearly_repeated_direction_is_kept(backend):
    state = lg.LRDMvNormal(backend.array(np.zeros(12)), backend.array(np.zeros((12, 0))), 1)
    rows = np.eye(12)[[3, 3]] + np.outer([0, 1e-10], np.eye(12)[7])
    for row in rows:
        state = make_sensor(backend, backend.array(row[None]), 1e-20).posterior(state, [0])
    assert backend.numpy(state.variance)[7] == pytest.approx(2 / 3, rel=1e-5)


@pytest.mark.parametrize("index", [0, 5, 11])
def test_precise_measurement_of_any_coordinate(backend, index):
    factor = backend.array(np.full((12, 1), 5e3))
    prior = lg.LRDMvNormal(backend.array(np.zeros(12)), factor, 7.5e7)
    posterior = make_sensor(backend, backend.array(np.eye(12)[[index]]), 1e-9).posterior(prior, [1])
    assert backend.numpy(posterior.variance)[index] == pytest.approx(1e-9, rel=1e-9, abs=0)


@pytest.mark.only("torch", "jax")
@pytest.mark.slow_on_jax
def test_gradient_leaves_the_span_of_a_repeated_row(backend):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(12, 1))
    row = rng.normal(size=(1, 12))
    prior = lg.LRDMvNormal(backend.array(np.zeros(12)), backend.array(factor), 1)
    state = make_sensor(backend, backend.array(row)).posterior(prior, [1])

    def compute_logdet(A):
        return make_sensor(backend, A).posterior(state, [1]).logdet()

    if backend.name == "torch":
        actual = backend.xp.func.grad(compute_logdet)(backend.array(row))
    else:
        import jax

        actual = jax.jit(jax.grad(compute_logdet))(backend.array(row))
    cov = np.linalg.inv(np.linalg.inv(factor @ factor.T + np.eye(12)) + 2 * row.T @ row)
    assert_allclose(backend.numpy(actual), -2 * row @ cov, atol=1e-10)
