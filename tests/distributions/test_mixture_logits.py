"""Log-weights keep their values and gradients where the weights underflow."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import lrdgauss as lg


def make_components(backend, means, dtype):
    return lg.MvNormal(backend.array(means, dtype)[..., None], backend.array([[1]], dtype))


def compute_gradient(backend, function, argument):
    if backend.name == "torch":
        return backend.numpy(backend.xp.func.grad(function)(argument))
    import jax

    return backend.numpy(jax.jit(jax.grad(function))(argument))


def draw_problem(seed):
    """Return logits, means and x, with the reference log-density and its gradient in the logits."""
    rng = np.random.default_rng(seed)
    logits = np.round(rng.normal(size=4) * 10 ** rng.uniform(0, 3) + rng.normal() * 1000)
    logits[rng.integers(4)] = -np.inf
    means = rng.permutation(4) * 64.0
    x = means[rng.integers(4)] + 0.5
    terms = special.log_softmax(logits) + stats.norm.logpdf(x, means)
    gradient = special.softmax(terms) - special.softmax(logits)
    return logits, means, x, special.logsumexp(terms), gradient


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_density_matches_log_softmax(backend, dtype, tolerance):
    for seed in range(20):
        logits, means, x, expected, _ = draw_problem(seed)
        components = make_components(backend, means, dtype)
        mixture = lg.Mixture.from_logits(backend.array(logits, dtype), components)
        actual = backend.numpy(mixture.logpdf([x]))
        assert actual.dtype == dtype
        assert_allclose(actual, expected, rtol=tolerance)
        assert_allclose(backend.numpy(mixture.weights), special.softmax(logits), atol=tolerance)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_gradient_is_responsibility_minus_weight(backend, dtype, tolerance):
    problems = [draw_problem(seed) for seed in range(20)]
    logits, means, x, _, expected = map(np.array, zip(*problems, strict=True))
    components = make_components(backend, means, dtype)

    def compute_loss(logits):
        mixture = lg.Mixture.from_logits(logits, components)
        return mixture.logpdf(backend.array(x[:, None], dtype)).sum()

    actual = compute_gradient(backend, compute_loss, backend.array(logits, dtype))
    assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.only("torch", "jax")
def test_float32_weight_below_the_smallest_normal_number(backend):
    components = make_components(backend, [0, 30], "float32")
    logits = backend.array([[0, -90], [0, -110]], "float32")

    def compute_logpdf(logits):
        return lg.Mixture.from_logits(logits, components).logpdf([30])

    assert_allclose(backend.numpy(compute_logpdf(logits)), [-90.918939, -110.918939], rtol=1e-6)
    actual = compute_gradient(backend, lambda logits: compute_logpdf(logits).sum(), logits)
    assert_allclose(actual, [[-1, 1], [-1, 1]], atol=1e-6)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("dtype", "logit", "n_samples"),
    [("float32", -90, 1), ("float32", -86, 100), ("float64", -715, 1)],
)
def test_softmax_gradient_saturates_with_the_right_sign(backend, dtype, logit, n_samples):
    components = make_components(backend, [0, 60], dtype)
    logits = backend.array([0, logit], dtype).requires_grad_()
    lg.Mixture(logits.softmax(-1), components).logpdf([[60]] * n_samples).sum().backward()
    expected = np.exp(logit + np.log(float(np.finfo(dtype).max)))
    assert_allclose(backend.numpy(logits.grad), [-expected, expected], rtol=1e-3)


@pytest.mark.only("jax")
def test_gradient_survives_pytree_round_trip(backend):
    import jax

    components = make_components(backend, [0, 30], "float64")

    def compute_logpdf(logits):
        mixture = lg.Mixture.from_logits(logits, components)
        return jax.tree.map(lambda leaf: leaf, mixture).logpdf([30])

    assert_allclose(jax.grad(compute_logpdf)(backend.array([0, -90])), [-1, 1])


def test_names_and_log_weights_survive_saving(tmp_path):
    components = [lg.MvNormal(pd.Series({"a": mean}), [[1]]) for mean in (0.0, 100.0)]
    lg.save(lg.Mixture.from_logits([0, -1000], components), tmp_path / "mixture.npz")
    mixture = lg.load(tmp_path / "mixture.npz")
    assert mixture.logpdf({"a": 100}) == pytest.approx(-1000 + stats.norm.logpdf(0))


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([0, np.nan], "logits must be finite or -inf"),
        ([0, np.inf], "logits must be finite or -inf"),
        ([[0, 0], [-np.inf, -np.inf]], "logits must have a finite entry"),
        ([0, 0, 0], r"logits must have shape \(..., 2\), got \(3,\)"),
    ],
)
def test_invalid_logits_are_rejected(backend, logits, message):
    with pytest.raises(ValueError, match=message):
        lg.Mixture.from_logits(backend.array(logits), make_components(backend, [0, 1], "float64"))
