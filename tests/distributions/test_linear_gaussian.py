"""The linear-Gaussian model, for every combination of prior and noise structures."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian
from tests.support.structures import (
    STRUCTURES,
    Case,
    except_jax,
    for_random_cases,
    limit_jax_params,
)


@pytest.mark.parametrize(
    "noise_kind", limit_jax_params([*STRUCTURES, "zero_diag"], "cov", "low_rank")
)
@pytest.mark.parametrize(
    "kind", limit_jax_params([*STRUCTURES, "zero_diag", "cov*", "low_rank*"], "cov", "low_rank")
)
def test_joint_predict_and_posterior_match_reference(backend, kind, noise_kind):
    @for_random_cases(backend, kind, max_examples=6)
    def check_case(case):
        prior, reference = case.build_distribution(kind)
        dim = case.dim
        n_measurements = 12 if noise_kind == "posterior" else int(case.rng.choice([1, 2, 3, 12]))
        batch_shape = case.layout[2] * (backend.name != "jax")
        shapes = [batch_shape, (), ()]
        shapes = [shapes[i] for i in case.rng.permutation(3)]
        A = case.draw_normal(*shapes[0], n_measurements, dim) / 2
        y = case.draw_points(n_measurements)
        case.layout = (shapes[1], shapes[2], ())
        noise, noise_reference = case.build_distribution(noise_kind, n_measurements)
        model = lg.LinearGaussian(case.to_backend(A), noise)
        joint = reference.joint(A, noise_reference)
        state_indices = np.arange(dim)
        measured_indices = dim + np.arange(n_measurements)
        case.assert_same_distribution(model.joint(prior), joint)
        case.assert_same_distribution(model.predict(prior), joint.marginal(measured_indices))
        case.assert_same_distribution(
            model.posterior(prior, case.to_backend(y)),
            joint.condition(measured_indices, y, state_indices),
        )


@except_jax
@pytest.mark.parametrize("kind", ["low_rank", "zero_diag", "low_rank*"])
def test_repeated_posterior_updates_match_reference(backend, kind):
    """The subspace grows with each update, including repeated rows of A, until it becomes dense."""
    case = Case(backend, dim=24, rank=2)
    state, reference = case.build_distribution(kind)
    noise, noise_reference = case.build_distribution("cov", 2)
    for step in range(7):
        A = np.eye(24)[[0, 0]] if step < 3 else case.draw_normal(2, 24)
        y = case.draw_normal(2)
        state = lg.LinearGaussian(case.to_backend(A), noise).posterior(state, case.to_backend(y))
        reference = reference.joint(A, noise_reference).condition([24, 25], y, np.arange(24))
        case.assert_same_distribution(state, reference)


@pytest.mark.parametrize(
    ("dim", "rank"), [(1, None), (1, 0), pytest.param(12, 0, marks=except_jax), (12, 1)]
)
def test_posterior_is_accurate_for_diffuse_prior_and_precise_measurement(backend, dim, rank):
    to_backend = backend.array
    if rank is None:
        prior = lg.MvNormal(to_backend([0]), to_backend([[1e8]]))
    else:
        factor = np.full((dim, rank), 5e3)
        prior = lg.LRDMvNormal(
            to_backend(np.zeros(dim)), to_backend(factor), to_backend(1e8 - (factor**2).sum(1))
        )
    model = lg.LinearGaussian(
        to_backend(np.eye(1, dim)), lg.MvNormal(to_backend([0]), to_backend([[1e-9]]))
    )
    posterior = model.posterior(prior, to_backend([1]))
    conditional = model.joint(prior).condition([dim], to_backend([1]))
    for actual in (posterior, posterior.marginal([0]), conditional):
        assert backend.numpy(actual.variance)[0] == pytest.approx(1e-9, rel=1e-9, abs=0)
        assert backend.numpy(actual.mean)[0] == pytest.approx(1, rel=1e-12)
    evidence = backend.numpy(model.predict(prior).logpdf(to_backend([1])))
    assert evidence == pytest.approx(-10.129278910180856, rel=1e-13)
    second_posterior = model.posterior(posterior, to_backend([1]))
    assert backend.numpy(second_posterior.variance)[0] == pytest.approx(5e-10, rel=1e-9, abs=0)


def test_float64_matrix_promotes_float32_prior(backend):
    case = Case(backend)
    prior = lg.MvNormal(backend.array([0], "float32"), backend.array([[1]], "float32"))
    model = lg.LinearGaussian(case.to_backend([[1]]), prior)
    case.assert_same_distribution(
        model.posterior(prior, [1]), ReferenceGaussian(np.array([0.5]), np.array([[0.5]]))
    )


@except_jax
@pytest.mark.parametrize(("dim", "batch"), [(30, ()), (3, (300,))])
@pytest.mark.parametrize(
    ("process_variance", "noise_variance"), [(1, 1), (1e-6, 1), (1e-12, 1), (1, 1e-5)]
)
def test_filter_matches_reference_kalman_filter(
    backend, dim, batch, process_variance, noise_variance
):
    """Large and batched filters select a code path by the magnitude of each noise."""
    case = Case(backend)
    A = np.linalg.qr(case.draw_normal(dim, dim))[0]
    H = case.draw_normal(2, dim)
    mean = np.zeros((*batch, dim))
    cov = np.eye(dim) * (1 + case.rng.random((*batch, 1, 1)))
    Q = process_variance * np.eye(dim)
    R = noise_variance * np.eye(2)
    transition, sensor = (
        lg.LinearGaussian(
            case.to_backend(matrix),
            lg.MvNormal(case.to_backend(0 * noise_cov[0]), case.to_backend(noise_cov)),
        )
        for matrix, noise_cov in ((A, Q), (H, R))
    )
    state = lg.MvNormal(case.to_backend(mean), case.to_backend(cov))
    for y in case.draw_normal(4, *batch, 2):
        state = sensor.posterior(transition.predict(state), case.to_backend(y))
        mean = mean @ A.T
        cov = A @ cov @ A.T + Q
        gain = np.linalg.solve(H @ cov @ H.T + R, H @ cov).mT
        mean = mean + np.matvec(gain, y - mean @ H.T)
        residual_map = np.eye(dim) - gain @ H
        cov = residual_map @ cov @ residual_map.mT + gain @ R @ gain.mT
    for actual in (state, state.to()):
        case.assert_close(actual.mean, mean)
        case.assert_close(actual.cov(), cov)
        case.assert_close(actual.cholesky(), np.linalg.cholesky(cov))
