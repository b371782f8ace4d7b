"""The two functions that rely on torch's internals behave as the rest of the library assumes."""

import numpy as np
import pytest

from lrdgauss._backend.autodiff import unwrap_tensor
from lrdgauss._backend.random import _draw_torch_gamma

pytestmark = pytest.mark.only("torch")


def test_gamma_draws_and_gradients_match_the_public_sampler(backend):
    torch = backend.xp
    concentration = backend.array([0.3, 1, 7]).requires_grad_()
    actual = _draw_torch_gamma(concentration, torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    expected = torch.distributions.Gamma(concentration, 1).rsample()
    assert torch.equal(actual, expected)
    assert torch.equal(
        *(torch.autograd.grad(x.sum(), concentration)[0] for x in (actual, expected))
    )


def test_unwrap_tensor_counts_transforms_and_exposes_batch_axes(backend):
    func = backend.xp.func
    x = backend.array([[1, 2, 3], [4, 5, 6]])
    results = []

    def record_unwrapped(tensor):
        results.append(unwrap_tensor(tensor))
        return tensor.sum()

    record_unwrapped(x)
    func.grad(record_unwrapped)(x)
    func.vmap(record_unwrapped)(x)
    func.vmap(func.grad(record_unwrapped))(x)
    func.vmap(func.vmap(record_unwrapped))(x)
    assert [depth for _, depth in results] == [0, 1, 1, 2, 2]
    for unwrapped, _ in results:
        np.testing.assert_array_equal(unwrapped.numpy(force=True), x.numpy())
