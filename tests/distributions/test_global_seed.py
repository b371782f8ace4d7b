"""Without `rng`, draws follow the backend's global seed."""

import functools

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lrdgauss as lg
from tests.support.structures import Case, except_jax

pytestmark = except_jax
KINDS = ["cov", "low_rank", "posterior", "student", "low_rank*", "student*"]


def set_global_seed(backend, seed):
    if backend.name == "torch":
        backend.xp.manual_seed(seed)
    else:
        (backend.xp if backend.name == "cupy" else np).random.seed(seed)


def make_distribution(case, kind):
    if not kind.startswith("student"):
        return case.build_distribution(kind)[0]
    if kind == "student":
        return lg.StudentT(case.build_distribution("low_rank")[0], 5)
    return lg.Mixture([1, 2], [make_distribution(case, "student") for _ in range(2)])


def assert_follows_global_seed(backend, draw):
    """Equal seeds repeat a sequence of calls, while other seeds and successive calls differ."""
    sequences = []
    for seed in (0, 0, 1):
        set_global_seed(backend, seed)
        sequences.append([backend.numpy(draw()) for _ in range(2)])
    np.testing.assert_array_equal(sequences[0], sequences[1])
    assert not np.array_equal(*sequences[0])
    assert not np.array_equal(sequences[0][0], sequences[2][0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_distribution_follows_global_seed(backend, kind, batch_shape):
    case = Case(backend, layout=(batch_shape, batch_shape, ()))
    distribution = make_distribution(case, kind)
    x = case.draw_normal(case.dim)
    x[::2] = np.nan
    assert_follows_global_seed(backend, lambda: distribution.sample(3))
    assert_follows_global_seed(backend, lambda: distribution.sample_missing(case.to_backend(x), 3))


def test_imputer_follows_global_seed(backend):
    x = np.random.default_rng(0).normal(size=(40, 3))
    x[::5, 0] = np.nan
    imputer = lg.Imputer(lg.EM(shrinkage=0, random_state=0), n_imputations=2)
    imputer.fit(backend.array(x))
    assert_follows_global_seed(backend, lambda: imputer.sample(backend.array(x)))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("kind", KINDS)
def test_thread_count_does_not_change_global_draws(backend, kind, monkeypatch):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**12)
    monkeypatch.setattr("lrdgauss._backend.tuning.MIN_THREADED_DRAW_SIZE", 2**11)
    distribution = make_distribution(Case(backend), kind)
    draws = []
    for n_threads in (1, 2):
        with threadpool_limits(n_threads, "blas"):
            assert_follows_global_seed(backend, lambda: distribution.sample(2000))
            draws.append(distribution.sample(2000))
    np.testing.assert_array_equal(*draws)
    assert len(np.unique(draws[0], axis=0)) == 2000


@pytest.mark.parametrize("kind", KINDS)
def test_explicit_seed_does_not_advance_global_generator(backend, kind):
    distribution = make_distribution(Case(backend), kind)
    set_global_seed(backend, 0)
    expected = backend.numpy(distribution.sample())
    set_global_seed(backend, 0)
    distribution.sample(rng=1)
    np.testing.assert_array_equal(backend.numpy(distribution.sample()), expected)


def draw_scaled(scale, kind, method, n_samples):
    """Zero-mean draws that are proportional to `scale`, whose shape is their batch shape."""
    scale = scale[..., None] * scale.new_tensor([1, 3]) if kind.endswith("*") else scale
    factor = scale[..., None, None] * scale.new_tensor([[1], [2], [1]])
    diag = scale[..., None] ** 2 * scale.new_tensor([1e-6 if kind == "small_diag" else 1, 1, 1])
    distribution = lg.LRDMvNormal([0, 0, 0], factor, diag)
    if kind == "cov":
        distribution = lg.MvNormal([0, 0, 0], distribution.cov())
    if kind == "small_diag":
        distribution = distribution.condition([0], [0])
    if kind.startswith("student"):
        distribution = lg.StudentT(distribution, 5)
    if kind.endswith("*"):
        distribution = lg.Mixture([1, 2], distribution)
    if method == "sample":
        return distribution.sample(n_samples)
    return distribution.sample_missing([np.nan] * distribution.dim, n_samples)


SCALED_KINDS = ["cov", "low_rank", "small_diag", "student", "low_rank*", "student*"]


@pytest.mark.only("torch")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("method", ["sample", "sample_missing"])
@pytest.mark.parametrize("kind", SCALED_KINDS)
@pytest.mark.parametrize(("scale", "n_samples"), [(2, 3), (2, 1500), ([2, 3], 1500)])
def test_checkpoint_differentiates_the_returned_draws(
    backend, kind, method, use_reentrant, scale, n_samples, monkeypatch
):
    from torch.utils.checkpoint import checkpoint

    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**9)
    monkeypatch.setattr("lrdgauss._backend.random._TORCH_BLOCK_SIZE", 2**11)
    set_global_seed(backend, 0)
    scale = backend.array(scale).requires_grad_()
    draw = functools.partial(draw_scaled, kind=kind, method=method, n_samples=n_samples)
    losses = (checkpoint(draw, scale, use_reentrant=use_reentrant) ** 2).sum((0, -1))
    losses.sum().backward()
    Case(backend).assert_close(scale.grad, backend.numpy(2 * losses / scale))


@pytest.mark.only("torch")
@pytest.mark.parametrize("shape", [(), (2,)])
def test_seeded_draws_are_the_same_with_and_without_autograd(backend, shape, monkeypatch):
    monkeypatch.setattr("lrdgauss._backend.tuning.CPU_BLOCK_SIZE", 2**9)
    mean = backend.array(np.zeros((*shape, 3))).requires_grad_()
    with_autograd, without_autograd = (
        lg.MvNormal(m, np.eye(3).tolist()).sample(1500, rng=0) for m in (mean, mean.detach())
    )
    Case(backend).assert_close(with_autograd, backend.numpy(without_autograd))


@pytest.mark.only("torch")
@pytest.mark.parametrize("method", ["sample", "sample_missing"])
@pytest.mark.parametrize("kind", SCALED_KINDS)
@pytest.mark.parametrize("is_batched", [False, True])
def test_vmap_randomness_modes(backend, kind, method, is_batched):
    def draw(scale):
        return draw_scaled(scale if is_batched else backend.array(2), kind, method, 4)

    vmap = backend.xp.func.vmap
    scales = backend.array([2, 2])
    set_global_seed(backend, 0)
    first, second = vmap(draw, randomness="same")(scales)
    assert (first == second).all()
    first, second = vmap(draw, randomness="different")(scales)
    assert (first != second).all()
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(draw)(scales)
