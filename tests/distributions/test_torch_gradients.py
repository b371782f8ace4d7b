"""Gradients under torch, against finite differences."""

import numpy as np
import pytest

import lrdgauss as lg

pytestmark = pytest.mark.only("torch")

FACTORS = {
    "generic": np.random.default_rng(0).normal(size=(4, 2)),
    "zero": np.zeros((4, 2)),
    "repeated": 2 * np.eye(4, 2),
}
X = [[1.0, 2, 0, -1], [0.5, 0, 1, 3]]
OBSERVED = [[True, False, True, True], [False, True, False, True]]


def build_distribution(torch, kind, mean, factor, diag):
    if kind == "dense":
        return lg.MvNormal(mean, factor @ factor.mT + torch.diag(diag))
    gaussian = lg.LRDMvNormal(mean, factor, diag)
    if kind == "mixture":
        return lg.Mixture(diag[:2], [gaussian, lg.LRDMvNormal(-mean, factor[:, :1], 2 * diag)])
    return gaussian


def compute_outputs(torch, distribution):
    conditional = distribution.condition([2, 0], [[1, 2], [0, 1]])
    outputs = [
        distribution.logpdf(X),
        distribution.logpdf(X, OBSERVED),
        conditional.mean,
        conditional.cov(),
        distribution.variance,
    ]
    outputs += [
        *distribution.impute([1, np.nan, 0, 2]),
        conditional.logpdf([0, 1]),
        distribution.sample(2, rng=0),
    ]
    if isinstance(distribution, lg.Gaussian):
        other = lg.LRDMvNormal(torch.ones(4, dtype=torch.float64), [[1], [0], [2], [1]], 1)
        outputs += [
            distribution.entropy(),
            lg.kl_divergence(distribution, other),
            lg.kl_divergence(other, distribution),
        ]
        outputs += [
            lg.LinearGaussian(X, other.marginal([0, 1])).posterior(distribution, [1, 2]).variance
        ]
    return torch.cat([output.reshape(-1) for output in outputs])


def make_leaf_tensors(backend, *arrays):
    return [backend.array(array).requires_grad_() for array in arrays]


@pytest.mark.parametrize("factor_kind", FACTORS)
@pytest.mark.parametrize("kind", ["low_rank", "dense", "mixture"])
def test_operations_pass_gradcheck(backend, kind, factor_kind):
    torch = backend.xp
    inputs = make_leaf_tensors(backend, [0.1, 0.2, 0.3, 0.4], FACTORS[factor_kind], np.ones(4))
    assert torch.autograd.gradcheck(
        lambda *parameters: compute_outputs(torch, build_distribution(torch, kind, *parameters)),
        inputs,
        fast_mode=True,
    )


@pytest.mark.parametrize("noise", [1e-9, 1e-14, 1e-20, 1e-28, 0])
def test_logpdf_gradient_with_small_diag(backend, noise):
    """The gradient in Σ is (a aᵀ − Σ⁻¹) / 2, for a = Σ⁻¹(x − μ)."""
    F = FACTORS["generic"]
    D = np.array([noise, 1, 1, 1])
    precision = np.linalg.inv(F @ F.T + np.diag(D))
    solved = precision @ X[0]
    cov_gradient = (np.outer(solved, solved) - precision) / 2
    mean, factor, diag = make_leaf_tensors(backend, np.zeros(4), F, D)
    lg.LRDMvNormal(mean, factor, diag).logpdf(X[0]).backward()
    np.testing.assert_allclose(mean.grad, solved, rtol=1e-6)
    np.testing.assert_allclose(factor.grad, 2 * cov_gradient @ F, rtol=1e-6)
    np.testing.assert_allclose(diag.grad[1:], np.diag(cov_gradient)[1:], rtol=1e-6)


def test_entropy_gradient_with_zero_in_diag(backend):
    F, D = FACTORS["generic"], [0, 1, 1, 1]
    (factor,) = make_leaf_tensors(backend, F)
    lg.LRDMvNormal([0] * 4, factor, D).entropy().backward()
    np.testing.assert_allclose(factor.grad, np.linalg.solve(F @ F.T + np.diag(D), F), rtol=1e-9)


def test_compact_posterior_passes_gradcheck(backend):
    rng = np.random.default_rng(0)
    inputs = make_leaf_tensors(backend, rng.normal(size=(12, 1)), np.ones(12), rng.random((2, 12)))

    def evaluate_posterior(factor, diag, A):
        model = lg.LinearGaussian(A, lg.MvNormal(backend.array([0, 0]), [[1, 0], [0, 1]]))
        posterior = model.posterior(lg.LRDMvNormal([0] * 12, factor, diag), [1, 2])
        return posterior.logpdf([1] * 12), posterior.variance

    assert backend.xp.autograd.gradcheck(evaluate_posterior, inputs, fast_mode=True)


@pytest.mark.parametrize("parameter_index", range(3), ids=["mean", "factor", "diag"])
@pytest.mark.parametrize("kind", ["low_rank", "dense", "mixture"])
def test_gradient_with_respect_to_single_parameter(backend, kind, parameter_index):
    torch = backend.xp
    values = (np.ones(4), FACTORS["generic"], np.ones(4))
    all_leaves = make_leaf_tensors(backend, *values)
    inputs = [backend.array(array) for array in values]
    inputs[parameter_index].requires_grad_()
    for parameters in (all_leaves, inputs):
        compute_outputs(torch, build_distribution(torch, kind, *parameters)).sum().backward()
    torch.testing.assert_close(inputs[parameter_index].grad, all_leaves[parameter_index].grad)


def test_gradient_ignores_missing_value(backend):
    (mean,) = make_leaf_tensors(backend, np.zeros(3))
    gaussian = lg.LRDMvNormal(mean, [[1], [2], [1]], 1)
    gaussian.logpdf([1, np.nan, 0], [True, False, True]).backward()
    np.testing.assert_allclose(mean.grad, [2 / 3, 0, -1 / 3], atol=1e-14)


def test_gradient_with_respect_to_samples(backend):
    (x,) = make_leaf_tensors(backend, X)
    gaussian = lg.LRDMvNormal(backend.array(np.zeros(4)), FACTORS["repeated"].tolist(), 1)
    gaussian.logpdf(x).sum().backward()
    np.testing.assert_allclose(x.grad, -np.divide(X, [5, 5, 1, 1]), atol=1e-14)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("kind", ["low_rank", "dense", "mixture"])
def test_cache_filled_without_autograd_does_not_detach_gradients(backend, kind, mode):
    torch = backend.xp
    gradients = []
    inputs = make_leaf_tensors(backend, np.ones(4), FACTORS["generic"], np.ones(4))
    for is_cached in (False, True):
        distribution = build_distribution(torch, kind, *inputs)
        if is_cached:
            with getattr(torch, mode)():
                compute_outputs(torch, distribution)
        gradients.append(torch.autograd.grad(compute_outputs(torch, distribution).sum(), inputs))
    torch.testing.assert_close(*gradients)
