"""The weights of a mixture's components."""

import math
from typing import Any, ClassVar

from .._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    cast,
    concat_batched,
    differentiable_abs,
    get_namespace,
    ignore_float_errors,
    upcast,
    zeros,
)
from .._backend.autodiff import Array, detach, is_differentiated, is_traced
from .._backend.pytree import PyTree
from .._backend.reductions import log_sum_exp, log_sum_exp_and_softmax


class MixtureWeights(PyTree):
    """The weights wₖ = multipliersₖ × exp(log_weightsₖ), each (..., K) in working precision.

    Logarithms preserve weights that would underflow after conditioning. But they have no
    derivative at a weight of zero, and an inaccurate one near zero, so a user's weights enter
    through `multipliers` wherever a derivative may be taken. Otherwise `multipliers` is None,
    which means 1.
    """

    _fields: ClassVar = {"log_weights": 1, "multipliers": 1}
    log_weights: Array
    multipliers: Array

    def __init__(self, log_weights: Array, multipliers: Array = None) -> None:
        self._set_fields(log_weights, multipliers)

    @classmethod
    def from_array(cls, weights: Array) -> MixtureWeights:
        """Build from non-negative `weights` (..., K), without normalizing them."""
        xp = get_namespace(weights)
        if not is_differentiated(weights):
            return cls(xp.log(weights))
        # The constant scales go into the logarithms, and the gradient through the multipliers.
        detached = detach(weights)
        scales = xp.where(detached == 0, xp.max(detached, axis=-1, keepdims=True), detached)
        return cls(xp.log(scales), weights / scales)

    def _get_jax_children(self) -> list[Any]:
        # A loop's carry must keep its structure whether or not it is traced.
        multipliers = self.multipliers
        if multipliers is None:
            multipliers = get_namespace(self.log_weights).ones_like(self.log_weights)
        return [self.log_weights, multipliers]

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        log_weights, multipliers = leaves
        weights = MixtureWeights(log_weights, differentiable_abs(multipliers))
        if not is_traced(multipliers):
            # Fold constant multipliers into `log_weights`, which may still be differentiated.
            xp = get_namespace(log_weights)
            weights = MixtureWeights(log_weights + xp.log(weights.multipliers))
        return tuple(weights.normalize(weights.log_weights.shape)._get_fields())

    def get_detached_log_weights(self) -> Array:
        """Return log w (..., K), including the multipliers, without derivatives."""
        log_weights = detach(self.log_weights)
        if self.multipliers is None:
            return log_weights
        with ignore_float_errors():
            return log_weights + get_namespace(log_weights).log(detach(self.multipliers))

    def to_array(self) -> Array:
        """Return the weights w (..., K)."""
        if self.multipliers is None:
            return get_namespace(self.log_weights).exp(self.log_weights)
        return _bounded_exp(self.log_weights, self.log_weights.dtype) * self.multipliers

    def reweight(self, log_evidence: Array) -> MixtureWeights:
        """Return these weights times exp(`log_evidence`), without normalizing them."""
        return MixtureWeights(self.log_weights + log_evidence, self.multipliers)

    def append(self, weight: Array) -> MixtureWeights:
        """Return these weights followed by `weight` (..., 1), without normalizing them."""
        xp = get_namespace(weight)
        if self.multipliers is None and not is_differentiated(weight):
            return MixtureWeights(
                concat_batched([self.log_weights, xp.log(weight)], -1, core_ndim=1)
            )
        log_weights, multipliers = self._get_jax_children()  # These multipliers are never None.
        detached = detach(weight)
        scale = xp.where(detached == 0, 1.0, detached)
        return MixtureWeights(
            concat_batched([log_weights, xp.log(scale)], -1, core_ndim=1),
            concat_batched([multipliers, weight / scale], -1, core_ndim=1),
        )

    def normalize(self, shape: Shape) -> MixtureWeights:
        """Return these weights scaled to sum to 1, and broadcast to `shape` (..., K)."""
        xp = get_namespace(self.log_weights)
        # Shifting first preserves small differences between very negative log-weights.
        max_log_weight = xp.max(self.get_detached_log_weights(), axis=-1, keepdims=True)
        shifted = self.reweight(-max_log_weight)
        log_total = shifted.log_sum_exp(zeros(max_log_weight.shape, max_log_weight))
        normalized = shifted.reweight(-log_total)
        return normalized._map_leaves(lambda _, array: broadcast_batch(array, shape, 0))

    def log_sum_exp(self, logpdf: Array) -> Array:
        """Compute log Σₖ wₖ exp(logpdfₖ), of shape (..., 1), from `logpdf` (..., K)."""
        if self.multipliers is None:
            return log_sum_exp(logpdf + cast(self.log_weights, logpdf.dtype), -1)
        shift, terms = self._compute_shifted_terms(logpdf)
        xp = get_namespace(terms)
        return cast(xp.log(xp.sum(terms, axis=-1, keepdims=True)) + shift, logpdf.dtype)

    def compute_responsibilities(self, logpdf: Array) -> Array:
        """Compute wₖ exp(logpdfₖ) / Σⱼ wⱼ exp(logpdfⱼ) from `logpdf` (..., K)."""
        if self.multipliers is None:
            return log_sum_exp_and_softmax(logpdf + cast(self.log_weights, logpdf.dtype), -1)[1]
        _, terms = self._compute_shifted_terms(logpdf)
        return cast(terms / get_namespace(terms).sum(terms, axis=-1, keepdims=True), logpdf.dtype)

    def _compute_shifted_terms(self, logpdf: Array) -> tuple[Array, Array]:
        """Return `shift` (..., 1) and the terms wₖ exp(logpdfₖ − shift), (..., K).

        `shift` is the logarithm of the largest unshifted term, or 0 if that is not finite.
        """
        xp = get_namespace(logpdf)
        joint = self.reweight(upcast(logpdf))
        shift = xp.max(joint.get_detached_log_weights(), axis=-1, keepdims=True)
        shift = xp.where(xp.isfinite(shift), shift, 0.0)
        return shift, _bounded_exp(joint.log_weights - shift, logpdf.dtype) * self.multipliers


def _bounded_exp(exponent: Array, dtype: DType) -> Array:
    """Compute exp(`exponent`), capped at the square root of the largest number of `dtype`.

    Only a term whose multiplier is zero can reach the cap, which keeps it from becoming 0 × ∞.
    """
    xp = get_namespace(exponent)
    max_exponent = math.log(xp.finfo(dtype).max) / 2
    return xp.exp(xp.where(exponent > max_exponent, max_exponent, exponent))
