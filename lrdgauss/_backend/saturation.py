"""Gradients that saturate instead of overflowing."""

from .arrays import DType, get_backend_name, get_namespace
from .autodiff import Array


def saturate_gradient(array: Array, dtype: DType) -> Array:
    """Return `array`, with its reverse-mode gradient clipped to the finite range of `dtype`.

    Only torch is affected. A JAX rule that clips a cotangent would disable forward mode.
    """
    if get_backend_name(array) != "torch" or not array.requires_grad:
        return array
    limit = float(get_namespace(array).finfo(dtype).max)
    clone = array.clone()  # A hook on `array` itself would outlive this graph.
    clone.register_hook(lambda grad: None if grad is None else grad.clamp(-limit, limit))
    return clone
