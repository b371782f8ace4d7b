"""Reductions that the Array API lacks."""

import math

import numpy as np

from .arrays import clip_min, eps, get_namespace
from .autodiff import Array, detach


def top_k_indices(scores: Array, k: int) -> Array:
    """Return the indices of the `k` largest `scores` along the last axis, largest first."""
    order = get_namespace(scores).argsort(-detach(scores), axis=-1)
    return order[..., : min(k, scores.shape[-1])]


def log_sum_exp(log_terms: Array, axis: int) -> Array:
    """Compute log Σ exp(`log_terms`) along `axis`, which is kept with length 1."""
    # A term below eps² times the largest does not affect the sum.
    log_sum, _, _ = _compute_shifted_exp(log_terms, axis, 2 * math.log(eps(log_terms)))
    return log_sum


def log_sum_exp_and_softmax(
    log_terms: Array, axis: int, min_log_ratio: float = -math.inf
) -> tuple[Array, Array]:
    """Compute log Σ exp(`log_terms`), with length 1 along `axis`, and the softmax along `axis`.

    Each term is clipped from below at exp(`min_log_ratio`) times the largest.
    """
    log_sum, terms, normalizer = _compute_shifted_exp(log_terms, axis, min_log_ratio)
    return log_sum, terms / normalizer


def _compute_shifted_exp(
    log_terms: Array, axis: int, min_log_ratio: float
) -> tuple[Array, Array, Array]:
    """Exponentiate `log_terms` after subtracting their maximum along `axis`.

    Returns the log-sum-exp, the shifted terms (each at least exp(`min_log_ratio`)) and their sum.
    Both reductions keep `axis` with length 1.
    """
    xp = get_namespace(log_terms)
    max_log_term = detach(xp.max(log_terms, axis=axis, keepdims=True))
    log_ratios = log_terms - xp.where(xp.isfinite(max_log_term), max_log_term, 0.0)
    # `exp` is up to fifty times slower when its result underflows.
    terms = xp.exp(clip_min(log_ratios, min_log_ratio) if min_log_ratio > -math.inf else log_ratios)
    normalizer = xp.sum(terms, axis=axis, keepdims=True)
    return xp.log(normalizer) + max_log_term, terms, normalizer


def weighted_average(weights: Array, values: Array) -> Array:
    """Compute Σₖ wₖ vₖ for `weights` (..., K), in working precision, and `values` (..., K, d)."""
    if type(values) is np.ndarray:  # einsum allocates no temporary.
        return np.einsum("...k,...kd->...d", weights, values)
    return get_namespace(values).sum(weights[..., None] * values, axis=-2)


def midrange(vectors: Array) -> Array:
    """Compute (max + min) / 2 of `vectors` (..., d) over all batch axes, as a detached (d,) array.

    Unlike the mean, it is exact in every coordinate in which all the vectors are equal.
    """
    xp = get_namespace(vectors)
    flattened = xp.reshape(detach(vectors), (-1, vectors.shape[-1]))
    return (xp.max(flattened, axis=0) + xp.min(flattened, axis=0)) / 2
