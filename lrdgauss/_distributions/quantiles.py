"""The CDF and quantiles of each coordinate's marginal distribution."""

import functools
import math
from typing import NamedTuple

from .._backend.arrays import concat_batched, eps, get_namespace, sum_last_axis, zeros
from .._backend.autodiff import Array, attach_derivatives, detach
from .._backend.host_transfer import read_any
from .._kernels.tails import (
    invert_log_cdf,
    log_cdf,
    log_pdf,
    lower_quantile,
    quantile_lower_bound,
    refine_root,
)
from .weights import MixtureWeights


class UnivariateMarginals(NamedTuple):
    """The marginal of each coordinate: a scalar Gaussian or Student-t, or a mixture of them.

    The fields are in working precision. They broadcast to (..., dim), or for a mixture to
    (..., dim, K).
    """

    location: Array
    scale: Array
    df: Array = None
    """The degrees of freedom, or None for Gaussians."""
    weights: MixtureWeights | None = None
    """The weights of the components, or None if this is not a mixture."""

    def cdf(self, x: Array) -> Array:
        """Compute P(Xᵢ ≤ xᵢ) for each entry of `x` (..., dim).

        Derivation: coordinate-quantile.
        """
        xp = get_namespace(x)
        log_probability = log_cdf(self._standardize(x), self.df)
        if self.weights is not None:
            log_probability = self.weights.log_sum_exp(log_probability)[..., 0]
        probability = xp.exp(log_probability)
        return xp.where(probability > 1, 1.0, probability)

    def quantile(self, tail_probability: Array, sign: Array) -> Array:
        """Compute the value that has `tail_probability` ≤ ½ in one tail.

        That is the lower tail where `sign` is 1, and the upper tail where it is −1.

        Derivation: coordinate-quantile.
        """
        xp = get_namespace(tail_probability)
        # Solve with an arbitrary valid probability where it is 0, whose quantile is infinite.
        p = xp.where(tail_probability > 0, tail_probability, 0.25)
        if self.weights is None:
            quantile = self.location + sign * self.scale * lower_quantile(p, self.df)
        else:
            reflected = self._replace(location=self.location * sign[..., None])
            quantile = sign * reflected._solve_mixture_quantile(p)
        # Adding 0 × the probability propagates a NaN, which validation cannot reject when traced.
        limit = -math.inf * sign + 0 * detach(tail_probability)
        return xp.where(tail_probability > 0, quantile, limit)

    def _solve_mixture_quantile(self, p: Array) -> Array:
        """Find a mixture's quantile for `p` in (0, ½], by bracketed Newton iteration.

        It lies between the smallest and the largest quantile of the components. The iteration
        runs without derivatives, which the final refinement supplies.
        """
        assert self.weights is not None
        xp = get_namespace(p)
        location, scale = detach(self.location), detach(self.scale)
        df = None if self.df is None else detach(self.df)
        weights = MixtureWeights(self.weights.get_detached_log_weights())
        detached = UnivariateMarginals(location, scale, df, weights)
        detached_p = detach(p)

        lower = xp.min(location + scale * quantile_lower_bound(detached_p[..., None], df), axis=-1)
        upper = xp.max(location, axis=-1)
        min_scale = xp.min(scale, axis=-1)
        evaluate_detached = functools.partial(detached._log_cdf_and_pdf, detached_p)
        root = invert_log_cdf(evaluate_detached, xp.log(detached_p), lower, upper, min_scale)
        evaluate = functools.partial(self._log_cdf_and_pdf, p)
        root = refine_root(evaluate, xp.log(p), root, min_scale + xp.abs(root - upper))
        # Singular components share their support, so a coordinate of scale 0 has one location.
        return xp.where(min_scale == 0, upper, root)

    def _standardize(self, x: Array) -> Array:
        """Return (`x` − location) / scale, with a last axis of components for a mixture.

        The test for a scale of zero synchronizes the device.
        """
        deviation = (x if self.weights is None else x[..., None]) - self.location
        z = deviation / self.scale
        if read_any(self.scale == 0):  # All of a constant's mass is at its value.
            z = get_namespace(x).where((self.scale == 0) & (deviation == 0), math.inf, z)
        return z

    def _log_cdf_and_pdf(self, p: Array, x: Array) -> tuple[Array, Array]:
        """Compute the logs of G(x) and its slope, where G = p A / B and F(x) − p = A − B.

        G crosses `p` where the CDF F does. Between separated components F rounds to a constant,
        but A and B are sums of non-negative terms, which keep their relative accuracy. A has the
        lower tails of the components located above `x`, and B the upper tails of the others. The
        difference between `p` and the weight of those others is added to the side on which it is
        positive.

        Derivation: mixture-quantile.
        """
        assert self.weights is not None
        xp, weights = get_namespace(x), self.weights
        z = self._standardize(x)
        is_below = z > 0  # Whether each component is located below x.
        log_p = xp.log(p)
        log_tails = log_cdf(xp.where(is_below, -z, z), self.df)
        remainder = p - sum_last_axis(xp.where(is_below, weights.to_array(), 0.0))
        # Weights are stored as logs. Their rounding error must not outweigh both tails.
        is_rounding = xp.abs(remainder) <= 16 * eps(p) * (1 - log_p) * p
        remainder = attach_derivatives(xp.where(is_rounding, 0.0, remainder), remainder)[..., None]

        def sum_tails(mask: Array, offset: Array) -> Array:
            # `offset` is the weight of an extra term whose log-probability is 0.
            log_terms = concat_batched(
                [xp.where(mask, log_tails, -math.inf), zeros((1,), z)], -1, core_ndim=1
            )
            return weights.append(offset).log_sum_exp(log_terms)

        log_a = sum_tails(~is_below, xp.where(remainder < 0, -remainder, 0.0))
        log_b = sum_tails(is_below, xp.where(remainder < 0, 0.0, remainder))
        log_densities = log_pdf(z, self.df) - xp.log(self.scale)
        log_slope = weights.log_sum_exp(log_densities - xp.where(is_below, log_b, log_a))
        log_value = log_p + (log_a - log_b)[..., 0]
        return log_value, log_value + log_slope[..., 0]
