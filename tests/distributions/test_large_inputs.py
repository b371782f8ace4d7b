"""Optimized code paths that only large inputs reach, compared with the dense formulas."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import TOLERANCE, except_jax

parametrize_dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def draw_parameters(dim, rank, batch=(), dtype="float64", seed=0):
    """Return `(mean, factor, diag)`, exactly representable in `dtype`, and their reference."""
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=(*batch, dim)), rng.normal(size=(*batch, dim, rank))
    mean, factor, diag = (
        array.astype(dtype).astype(float) for array in (*arrays, 1 + rng.random(dim))
    )
    return (mean, factor, diag), ReferenceGaussian(mean, factor @ factor.mT + np.diag(diag))


def assert_close(backend, actual, expected, dtype):
    tolerance = TOLERANCE[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(backend.numpy(actual), expected, rtol=0, atol=tolerance)


@except_jax
@parametrize_dtypes
@pytest.mark.parametrize(("n_samples", "dim"), [(20_011, 3), (1501, 41), (301, 100), (11, 401)])
def test_dense_logpdf_matches_scipy(backend, dtype, n_samples, dim):
    (mean, *_), reference = draw_parameters(dim, 5, dtype=dtype)
    x = np.random.default_rng(1).normal(size=(n_samples, dim)).astype(dtype)
    gaussian = lg.MvNormal(backend.array(mean), backend.array(reference.cov)).to(dtype=dtype)
    expected = scipy.stats.multivariate_normal(mean, reference.cov).logpdf(x)
    assert_close(backend, gaussian.logpdf(backend.array(x, dtype)), expected, dtype)


@pytest.mark.parametrize("kind", ["dense", "low_rank"])
@pytest.mark.parametrize("order", "CF")
def test_low_dimensional_draws_have_expected_mean_and_std(kind, order):
    mean = np.array([1e3, -1e3, 0])
    std = np.array([1e-3, 1, 1e3])
    gaussian = lg.LRDMvNormal(mean, np.zeros((3, 1)), std**2)
    gaussian = lg.MvNormal(mean, gaussian.cov()) if kind == "dense" else gaussian
    z = (gaussian.sample(rng=0, out=np.empty((20_011, 3), order=order)) - mean) / std
    assert np.abs(z).max() < 6
    np.testing.assert_allclose([z.std(0), z[-300:].std(0)], 1, atol=0.15)


@parametrize_dtypes
def test_high_dimensional_dense_draws_have_expected_covariance(dtype):
    reference = draw_parameters(301, 5)[1]
    draws = lg.MvNormal(reference.mean, reference.cov).to(dtype=dtype).sample(4000, rng=0)
    whitened = np.linalg.solve(np.linalg.cholesky(reference.cov), (draws - reference.mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / 4000, np.eye(301), atol=7 / 4000**0.5)


@parametrize_dtypes
@pytest.mark.parametrize("generator_name", ["MT19937", "Philox", "PCG64DXSM", "RandomState"])
def test_draws_from_other_generators_are_normal(dtype, generator_name):
    rng = getattr(np.random, generator_name)(0)
    rng = rng if generator_name == "RandomState" else np.random.Generator(rng)
    gaussian = lg.MvNormal(np.zeros(1, dtype), np.ones((1, 1), dtype))
    for n_samples in (20_001, 300_001):
        assert scipy.stats.kstest(gaussian.sample(n_samples, rng)[:, 0], "norm").pvalue > 1e-4


@except_jax
@parametrize_dtypes
@pytest.mark.parametrize("batch", [(), (2,)])
def test_high_dimensional_cholesky_and_cov_match_reference(backend, dtype, batch):
    parameters, reference = draw_parameters(601, 3, batch, dtype)
    gaussian = lg.LRDMvNormal(*(backend.array(array, dtype) for array in parameters))
    assert_close(backend, gaussian.cholesky(), np.linalg.cholesky(reference.cov), dtype)
    assert_close(backend, gaussian.cov(), reference.cov, dtype)
    assert not np.triu(backend.numpy(gaussian.cholesky()), 1).any()


@except_jax
@parametrize_dtypes
@pytest.mark.parametrize(("offset", "outlier"), [(0, 0), (1e4, 0), (0, 1e4)])
@pytest.mark.parametrize("rank", [0, 2])
def test_mixture_condition_on_many_samples_matches_reference(
    backend, dtype, offset, outlier, rank, monkeypatch
):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    (mean, factor, diag), reference = draw_parameters(12, rank, (3,), dtype)
    mean = (mean + offset).astype(dtype).astype(float)
    given = np.arange(3, 12)
    keep = np.arange(3)
    weights = np.array([1, 2, 5])
    x = offset + 2 * np.random.default_rng(1).normal(size=(500, 9))
    x[-1] += outlier * factor[0, given].sum(-1)
    x = x.astype(dtype).astype(float)
    components = lg.LRDMvNormal(*(backend.array(array, dtype) for array in (mean, factor, diag)))
    actual = lg.Mixture(weights.tolist(), components).condition(given, backend.array(x, dtype))
    expected = ReferenceMixture(np.log(weights), ReferenceGaussian(mean, reference.cov)).condition(
        given, x, keep
    )
    assert_close(backend, actual.weights, expected.weights, dtype)
    assert_close(backend, actual.mean, expected.mean, dtype)
    assert_close(backend, actual.mean[:-1, :], expected.mean[:-1], dtype)


def test_mixture_condition_is_accurate_for_outlier_along_factor():
    diag = np.array([1.1e-5, 1.2e-5])
    x = np.r_[np.linspace(-1, 1, 99), 1e3]
    components = lg.LRDMvNormal(np.zeros(10), np.ones((10, 1)), np.outer(diag, np.ones(10)))
    actual = lg.Mixture([1, 1], components).condition(range(9), np.outer(x, np.ones(9)))
    log_joint = -(9 * x[:, None] ** 2 / (9 + diag) + 8 * np.log(diag) + np.log(9 + diag)) / 2
    weights = scipy.special.softmax(log_joint, axis=1)
    np.testing.assert_allclose(actual.weights, weights, rtol=1e-8)
    np.testing.assert_allclose(actual.mean[:, 0], x * (weights @ (9 / (9 + diag))), atol=1e-9)


@pytest.mark.only("torch")
@parametrize_dtypes
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize(("n_samples", "dim"), [(1000, 80), (70, 1301), (3, 1301)])
def test_gradients_over_many_samples_match_closed_form(backend, dtype, offset, n_samples, dim):
    """The gradient in Σ is Σ (a aᵀ − Σ⁻¹) / 2, for a = Σ⁻¹(x − μ)."""
    (mean, factor, diag), reference = draw_parameters(dim, 3, dtype=dtype)
    mean = (mean + offset).astype(dtype).astype(float)
    x = lg.LRDMvNormal(mean, factor, diag).sample(n_samples, rng=0).astype(dtype)
    precision = np.linalg.inv(reference.cov)
    solved = (x - mean) @ precision
    cov_gradient = (solved.T @ solved - n_samples * precision) / 2
    leaves = [backend.array(array, dtype).requires_grad_() for array in (mean, factor, diag)]
    lg.LRDMvNormal(*leaves).logpdf(backend.array(x, dtype)).sum().backward()
    expected = solved.sum(0), 2 * cov_gradient @ factor, np.diag(cov_gradient)
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert_close(backend, leaf.grad, gradient, dtype)


@pytest.mark.only("torch")
def test_mixture_passes_gradcheck_over_many_samples(backend):
    leaves = [backend.array(array).requires_grad_() for array in draw_parameters(4, 2, (2,))[0]]
    x = backend.array(np.random.default_rng(1).normal(size=(60, 4)))

    def compute_outputs(*arrays):
        mixture = lg.Mixture([1, 2], lg.LRDMvNormal(*arrays))
        return mixture.logpdf(x), mixture.condition([0, 1], x[:, :2]).mean

    assert backend.xp.autograd.gradcheck(compute_outputs, leaves, fast_mode=True)
    assert backend.xp.autograd.gradgradcheck(compute_outputs, leaves, fast_mode=True)
