"""Queries of the autodiff and tracing state of torch and JAX arrays, and custom derivatives."""

import functools
import math
import sys
from typing import Any

import numpy as np

type Array = Any


def _is_torch_tensor(array: Array) -> bool:
    """Whether `array` is a torch tensor. This does not import torch."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def unwrap_tensor(tensor: Array) -> tuple[Array, int]:
    """Remove the `torch.func` wrappers of `tensor`, and return the result and the wrapper count.

    torch offers no supported way to detect a wrapper, so this is the only use of `debug_unwrap`.
    Callers may read the unwrapped tensor's shape or memory. Computing with it is undefined.
    """
    unwrap = sys.modules["torch"].func.debug_unwrap
    depth = 0
    while (inner := unwrap(tensor, recurse=False)) is not tensor:
        tensor = inner
        depth += 1
    return tensor, depth


def is_abstract(value: Any) -> bool:
    """Whether `value` has a shape and a dtype but no data, like a leaf from `jax.eval_shape`."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].ShapeDtypeStruct)


def is_immutable(array: Array) -> bool:
    """Whether `array` is a JAX array, and so does not support item assignment."""
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def has_autodiff(array: Array) -> bool:
    """Whether the backend of `array` supports automatic differentiation."""
    return type(array) is not np.ndarray and (_is_torch_tensor(array) or is_immutable(array))


def is_traced(array: Array) -> bool:
    """Whether `array` has no readable values: in a JAX transformation, or under torch's `vmap`."""
    if _is_torch_tensor(array):
        # The wrapper of `vmap` hides the mapped axis.
        unwrapped, _ = unwrap_tensor(array)
        return bool(unwrapped.ndim != array.ndim)
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def is_differentiated(array: Array) -> bool:
    """Whether a forward-mode or reverse-mode derivative may be taken through `array`."""
    if type(array) is np.ndarray:
        return False
    if not _is_torch_tensor(array):
        return is_traced(array)
    if array.requires_grad:
        return True
    _, depth = unwrap_tensor(array)
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return depth > 0 or forward_ad.unpack_dual(array).tangent is not None


def is_inplace_unsafe(array: Array) -> bool:
    """Whether operations on `array` must not write in place."""
    return type(array) is not np.ndarray and (is_differentiated(array) or is_immutable(array))


def get_transform_depth(array: Array, current: bool = False) -> int:
    """Return the number of nested `torch.func` transforms in which `array` was created.

    If `current` is true, return that number for a tensor that is derived from `array` now, inside
    the caller's transforms. The result is 0 for other backends.
    """
    if not _is_torch_tensor(array):
        return 0
    _, depth = unwrap_tensor(array.detach() if current else array)
    return depth


def is_in_jax_transform() -> bool:
    """Whether a JAX transformation such as `jit`, `vmap` or `grad` is active in the caller."""
    from jax.core import eval_context
    from jax.extend.core import get_opaque_trace_state

    caller_trace_state = get_opaque_trace_state()
    with eval_context():
        return bool(caller_trace_state != get_opaque_trace_state())


def detach(array: Array) -> Array:
    """Return the values of `array` as a constant, through which no derivative propagates."""
    if type(array) is np.ndarray:
        return array
    if _is_torch_tensor(array):
        return array.detach()
    return sys.modules["jax"].lax.stop_gradient(array) if is_traced(array) else array


def attach_derivatives(value: Array, source: Array) -> Array:
    """Return an array with the values of `value` and the derivatives, of all orders, of `source`.

    `source` must equal `value` up to rounding.
    """
    if not is_differentiated(source):
        return detach(value)
    if not _is_torch_tensor(source):
        return _make_jax_attach_rule()(detach(value), source)
    # The second term is zero, and carries only the derivatives.
    return value.detach() + (source - source.detach()).where(source.isfinite(), 0.0)


@functools.cache
def _make_jax_attach_rule() -> Any:
    """Build the JAX function (value, source) -> value whose tangent is that of `source`.

    With a custom JVP rule, `jit` eliminates the computation of `source` when no derivative is
    taken.
    """
    attach = sys.modules["jax"].custom_jvp(lambda value, source: value)
    attach.defjvp(lambda primals, tangents: (attach(*primals), tangents[1]))
    return attach


def forbid_derivative(array: Array, mask: Array, message: str) -> Array:
    """Return the values of `array`, with no derivative at the entries where `mask` is true.

    Differentiating such an entry raises ValueError with `message`, or gives NaN if the values are
    traced. With torch, that check synchronizes the device.
    """
    if not is_differentiated(array):
        return array
    if _is_torch_tensor(array):
        # Nested forward mode does not work through a custom Function, so other entries bypass it.
        return _make_torch_forbid_rule().apply(array, mask, message).where(mask, array)
    return attach_derivatives(array, array * sys.modules["jax"].numpy.where(mask, math.nan, 1.0))


@functools.cache
def _make_torch_forbid_rule() -> Any:
    """Build the `torch.autograd.Function` of (array, mask, message) for `forbid_derivative`."""

    def setup_context(context: Any, inputs: tuple[Array, Array, str], output: Array) -> None:
        """Save the mask and the error message for both differentiation modes."""
        _, mask, message = inputs
        context.save_for_backward(mask)
        context.save_for_forward(mask)
        context.message = message

    def check_derivative(context: Any, derivative: Array, *_: Any) -> Array:
        """Pass on a tangent or cotangent, unless it is nonzero at a masked entry."""
        (mask,) = context.saved_tensors
        is_forbidden = mask & (derivative != 0)
        if not is_traced(is_forbidden) and is_forbidden.any():
            raise ValueError(context.message)
        return derivative.masked_fill(is_forbidden, math.nan)

    rules: dict[str, Any] = {
        "forward": lambda array, mask, message: array.clone(),
        "setup_context": setup_context,
        "jvp": check_derivative,
        "backward": lambda context, cotangent: (check_derivative(context, cotangent), None, None),
    }
    methods = {name: staticmethod(rule) for name, rule in rules.items()}
    base_class = sys.modules["torch"].autograd.Function
    return type("WithoutDerivative", (base_class,), {**methods, "generate_vmap_rule": True})
