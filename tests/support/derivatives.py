"""Directional derivatives by forward-mode and reverse-mode autodiff, and by finite differences."""

import functools
import importlib

import numpy as np

STEP_SIZE = 2e-3
# Central differences of order six.
FIRST_DERIVATIVE_STENCIL = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60 / STEP_SIZE
SECOND_DERIVATIVE_STENCIL = np.array([2, -27, 270, -490, 270, -27, 2]) / 180 / STEP_SIZE**2


def compute_finite_differences(function):
    """Return the first and second derivatives at 0 of a NumPy `function` of one scalar."""
    values = np.array([function(t) for t in STEP_SIZE * np.arange(-3, 4)])
    first = np.tensordot(FIRST_DERIVATIVE_STENCIL, values, 1)
    second = np.tensordot(SECOND_DERIVATIVE_STENCIL, values, 1)
    return first, second


def check_derivatives(backend, compute_actual, compute_expected, tolerance=1e-7):
    """Assert that two functions have the same values and derivatives at 0.

    Each maps a scalar to a dict of arrays: `compute_actual` on `backend`, and `compute_expected`
    in NumPy. Forward mode checks each entry. Reverse mode checks a randomly weighted sum of each
    array's entries. `tolerance` is relative to the largest expected value or derivative.
    """
    compute_expected = functools.cache(compute_expected)
    expected_values = compute_expected(0.0)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=np.shape(value)) for name, value in expected_values.items()}
    derivatives = {
        name: compute_finite_differences(lambda t, name=name: compute_expected(t)[name])
        for name in expected_values
    }
    zero = backend.array(0.0)

    def assert_close(name, description, actual, expected):
        scale = 1 + max(
            np.abs(term).max(initial=0) for term in (expected_values[name], *derivatives[name])
        )
        np.testing.assert_allclose(
            backend.numpy(actual),
            expected,
            rtol=0,
            atol=tolerance * scale,
            err_msg=f"{description} {name}",
        )

    def compute_weighted_sums(t):
        return {
            name: (output * backend.array(weights[name])).sum()
            for name, output in compute_actual(t).items()
        }

    differentiate = (
        _differentiate_with_torch if backend.name == "torch" else _differentiate_with_jax
    )
    primal, forward, reverse = differentiate(compute_actual, compute_weighted_sums, zero)
    assert primal.keys() == expected_values.keys()
    for name in expected_values:
        assert_close(name, "value of", primal[name], expected_values[name])
        for order, results in enumerate(forward, 1):
            assert_close(
                name, f"forward derivative {order} of", results[name], derivatives[name][order - 1]
            )
        for order, results in enumerate(reverse, 1):
            expected = np.sum(derivatives[name][order - 1] * weights[name])
            assert_close(name, f"reverse derivative {order} of", results[name], expected)


def _apply_jvp_twice(jvp, function, zero):
    one = zero + 1
    (value, first), (_, second) = jvp(lambda t: jvp(function, (t,), (one,)), (zero,), (one,))
    return value, [first, second]


def _differentiate_with_torch(function, compute_weighted_sums, zero):
    torch = importlib.import_module("torch")
    t = zero.clone().requires_grad_()

    def differentiate(value):
        if not value.requires_grad:
            return zero
        return torch.autograd.grad(value, t, create_graph=True, materialize_grads=True)[0]

    first = {name: differentiate(value) for name, value in compute_weighted_sums(t).items()}
    second = {name: differentiate(value) for name, value in first.items()}
    return *_apply_jvp_twice(torch.func.jvp, function, zero), [first, second]


def _differentiate_with_jax(function, compute_weighted_sums, zero):
    jax = importlib.import_module("jax")
    value, forward = jax.jit(lambda t: _apply_jvp_twice(jax.jvp, function, t))(zero)
    return value, forward, [jax.jit(jax.jacrev(compute_weighted_sums))(zero)]
