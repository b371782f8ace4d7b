"""Draws follow their distribution, and depend only on the generator."""

import numpy as np
import pytest
import scipy.stats

import lrdgauss as lg
from tests.support.structures import STRUCTURES, TOLERANCE, Case, except_jax, limit_jax_params

KINDS = (*STRUCTURES, "cov*", "low_rank*", "low_rank+joint")


@pytest.mark.parametrize("kind", limit_jax_params(KINDS, *STRUCTURES))
@pytest.mark.parametrize(
    "layout",
    [((), (), ()), pytest.param(((2, 1), (2,), ()), marks=except_jax)],
    ids=["single", "batch"],
)
def test_draws_have_expected_mean_and_covariance(backend, kind, layout):
    dtype = "float32" if layout[0] else "float64"
    distribution, reference = Case(backend, layout=layout, dtype=dtype).build_distribution(kind)
    n_samples = 24_000
    draws = backend.numpy(distribution.sample(n_samples, rng=0))
    assert (draws.shape, draws.dtype) == ((n_samples, *reference.mean.shape), dtype)
    whitened = np.matvec(np.linalg.inv(np.linalg.cholesky(reference.cov)), draws - reference.mean)
    # Members of a batch are independent, so all of their coordinates are uncorrelated.
    whitened = whitened.reshape(n_samples, -1)
    assert np.abs(whitened.mean(axis=0)).max() < 5 / n_samples**0.5
    assert (
        np.abs(whitened.T @ whitened / n_samples - np.eye(whitened.shape[1])).max()
        < 7 / n_samples**0.5
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("n_samples", limit_jax_params([4095, 65_535, 300_001], 4095))
def test_draws_are_normal_and_independent(backend, dtype, n_samples):
    gaussian = lg.MvNormal(backend.array([0], dtype), [[1]])
    draws = backend.numpy(gaussian.sample(n_samples, rng=3))[:, 0].astype(float)
    assert scipy.stats.kstest(draws, "norm").pvalue > 1e-4
    assert scipy.stats.binomtest(np.sum(np.abs(draws) > 3), n_samples, 0.0027).pvalue > 1e-4
    for series in (draws, draws**2):
        spectrum = np.abs(np.fft.rfft(scipy.stats.zscore(series), 2**20)) ** 2
        assert np.abs(np.fft.irfft(spectrum)[1:n_samples]).max() < 7 * n_samples**0.5


def test_mixture_draws_are_not_sorted_by_component(backend):
    mixture = lg.Mixture([1, 3], lg.MvNormal(backend.array([[-50], [50]]), [[[1]], [[4]]]))
    draws = backend.numpy(mixture.sample(4096, rng=0))[:, 0]
    is_second_component = draws > 0
    assert is_second_component.mean() == pytest.approx(3 / 4, abs=0.03)
    assert np.mean(is_second_component[1:] != is_second_component[:-1]) == pytest.approx(
        3 / 8, abs=0.04
    )
    assert [draws[~is_second_component].std(), draws[is_second_component].std()] == pytest.approx(
        [1, 2], rel=0.1
    )


@except_jax
@pytest.mark.parametrize("kind", KINDS)
def test_sample_respects_seed_shape_and_out(backend, kind):
    for layout in [((), (), ()), ((2, 1), (3,), ())]:
        distribution, reference = Case(backend, layout=layout).build_distribution(kind)
        for shape in [(), (0,), (1,), (2, 3)]:
            draws = backend.numpy(distribution.sample(shape, rng=5))
            assert draws.shape == (*shape, *reference.mean.shape)
            out = backend.array(np.full(draws.shape, np.nan))
            assert distribution.sample(rng=5, out=out) is out
            np.testing.assert_allclose(backend.numpy(out), draws, rtol=1e-12)
        assert (backend.numpy(distribution.sample()) != backend.numpy(distribution.sample())).all()


@except_jax
def test_sample_advances_generator(backend):
    gaussian = Case(backend).build_distribution("low_rank")[0]
    if backend.name == "torch":
        rng = backend.xp.Generator().manual_seed(1)
    else:
        rng = (backend.xp if backend.name == "cupy" else np).random.default_rng(1)
    first, second = (backend.numpy(gaussian.sample(2, rng)) for _ in range(2))
    np.testing.assert_array_equal(first, backend.numpy(gaussian.sample(2, 1)))
    assert (first != second).all()


@pytest.mark.parametrize("uniform_value", [0, 1 - 2**-53])
def test_extreme_uniforms_never_select_zero_weight_component(uniform_value):
    class ConstantGenerator(np.random.Generator):
        def random(self, shape):
            return np.full(shape, uniform_value)

    mixture = lg.Mixture([0, 1, 0], lg.MvNormal(np.float32([[-50], [0], [50]]), [[1]]))
    assert np.abs(mixture.sample(3, ConstantGenerator(np.random.PCG64(0)))).max() < 10


def test_high_and_low_seed_bits_change_draws(backend):
    gaussian = lg.MvNormal(backend.array([0]), [[1]])
    seeds = [1, *(1 + 2**power for power in (1, 31, 32, 33, 62))]
    assert len({backend.numpy(gaussian.sample(rng=seed)).item() for seed in seeds}) == len(seeds)


def test_sample_accepts_seed_sequence(backend):
    gaussian = lg.MvNormal(backend.array([0]), [[1]])
    first, repeated, other = (
        gaussian.sample(rng=np.random.SeedSequence(seed)) for seed in (1, 1, 2)
    )
    assert backend.numpy(first) == backend.numpy(repeated) != backend.numpy(other)


def test_sample_advances_bit_generator():
    gaussian = lg.MvNormal([0], [[1]])
    bit_generator = np.random.PCG64(1)
    rng = np.random.default_rng(1)
    for _ in range(2):
        assert gaussian.sample(rng=bit_generator) == gaussian.sample(rng=rng)


@except_jax
@pytest.mark.parametrize("kind", [*STRUCTURES, "low_rank*"])
@pytest.mark.parametrize("layout", [((), (), ()), ((2,), (2,), ()), ((400,), (), ())])
@pytest.mark.parametrize("shape", [(), (0, 2), (500,), (7, 71), (3, 5, 31)], ids=str)
def test_transposed_out_does_not_change_draws(backend, kind, layout, shape, monkeypatch):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    monkeypatch.setattr("lrdgauss._backend.tuning.MIN_THREADED_DRAW_SIZE", 2**11)
    distribution = Case(backend, layout=layout).build_distribution(kind)[0]
    shape = () if layout[0] == (400,) else shape
    expected = backend.numpy(distribution.sample(shape, rng=0))
    out = backend.array(np.zeros(expected.shape[::-1]))
    if backend.name == "torch":
        out = out.permute(*range(out.ndim)[::-1])
    else:
        out = backend.xp.permute_dims(out, tuple(range(out.ndim)[::-1]))
    assert distribution.sample(shape, rng=0, out=out) is out
    np.testing.assert_array_equal(backend.numpy(out), expected)
