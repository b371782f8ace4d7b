"""Peak memory of large structured distributions. NumPy reports its allocations to tracemalloc."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import lrdgauss as lg

pytestmark = pytest.mark.usefixtures("_limit_to_one_thread")


@contextlib.contextmanager
def assert_peak_below(limit_mib):
    tracemalloc.start()
    try:
        yield
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
    print(f"peak of {peak_mib:.0f} MiB")
    assert peak_mib < limit_mib


def make_low_rank(dim, rank, batch=()):
    rng = np.random.default_rng(0)
    factor = rng.random((*batch, dim, rank)) - 0.5
    diag = 1 + rng.random(dim)
    return lg.LRDMvNormal(np.zeros(dim), factor, diag)


def test_peak_memory_with_one_million_dimensions():
    with assert_peak_below(1024):
        gaussian = make_low_rank(10**6, 10)
        x = gaussian.sample(2, rng=0)
        np.testing.assert_allclose(gaussian.logpdf(x), -gaussian.entropy(), rtol=0.01)
        assert gaussian.condition(slice(500_000), x[:, :500_000]).mean.shape == (2, 500_000)


@pytest.mark.slow
def test_peak_memory_with_few_measurements_of_large_state():
    with assert_peak_below(500):
        prior = make_low_rank(100_000, 10)
        rng = np.random.default_rng(1)
        model = lg.LinearGaussian(rng.random((50, 100_000)) - 0.5, make_low_rank(50, 0))
        posterior = model.posterior(prior, np.ones(50))
        assert (posterior.variance < prior.variance).all()
        x = posterior.sample(rng=0)
        np.testing.assert_allclose(posterior.logpdf(x), -posterior.entropy(), rtol=0.01)
        for n_kept in (1000, 99_000):
            assert posterior.marginal(slice(n_kept)).dim == n_kept
        assert model.joint(prior).dim == 100_050
        assert model.posterior(posterior, np.ones(50)).entropy() < posterior.entropy()


def test_peak_memory_with_many_measurements_of_small_state():
    with assert_peak_below(100):
        A = np.random.default_rng(1).normal(size=(100_000, 5))
        model = lg.LinearGaussian(A, make_low_rank(100_000, 0))
        prior = make_low_rank(5, 2)
        joint = model.joint(prior)
        x = joint.sample(rng=0)
        posterior = model.posterior(prior, x[5:])
        chain_rule_logpdf = model.predict(prior).logpdf(x[5:]) + posterior.logpdf(x[:5])
        np.testing.assert_allclose(joint.logpdf(x), chain_rule_logpdf, rtol=1e-9)


def test_peak_memory_of_low_rank_kl_divergence():
    with assert_peak_below(150):
        assert lg.kl_divergence(make_low_rank(100_000, 4), make_low_rank(100_000, 5)) > 0


@pytest.mark.parametrize("is_mixture", [False, True])
def test_sample_and_logpdf_allocate_less_than_half_the_data_size(is_mixture):
    distribution = (
        lg.Mixture([1, 1, 1], make_low_rank(500, 4, (3,))) if is_mixture else make_low_rank(500, 4)
    )
    x = np.empty((20_000, 500))
    with assert_peak_below(x.nbytes / 2**21):
        distribution.sample(rng=0, out=x)
        assert np.isfinite(distribution.logpdf(x)).all()


def test_oversized_dense_matrix_raises_before_allocation():
    gaussian = make_low_rank(20_000, 1)
    spiked = lg.LinearGaussian(np.ones((1, gaussian.dim)), make_low_rank(1, 0)).posterior(
        gaussian, [0]
    )
    method_names = "cov", "second_moment", "precision", "cholesky"
    calls = [
        getattr(distribution, name) for distribution in (gaussian, spiked) for name in method_names
    ]
    mixture = lg.Mixture([1, 1], [gaussian, gaussian])
    make_low_rank(2, 1).ellipse(0.5)  # Its first call imports SciPy, which must not be measured.
    with assert_peak_below(10):
        for call in [*calls, mixture.cov, mixture.second_moment, lambda: gaussian.ellipse(0.5)]:
            with pytest.raises(ValueError, match=r"\(20000, 20000\), 3.0 GiB"):
                call()


def test_oversized_batch_of_dense_matrices_raises_before_allocation():
    gaussian = lg.MvNormal(np.zeros(291), np.eye(291))
    conditional, conditional_mixture = (
        distribution.condition([0], np.zeros((5000, 1)))
        for distribution in (gaussian, lg.Mixture([1], [gaussian]))
    )
    with assert_peak_below(30):
        for call in (
            conditional.second_moment,
            conditional_mixture.second_moment,
            conditional_mixture.cov,
        ):
            with pytest.raises(ValueError, match=r"\(5000, 290, 290\), 3.1 GiB"):
                call()
        assert conditional.cov().shape == (5000, 290, 290)
