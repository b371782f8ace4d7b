"""Density generators: the Gaussian and Student-t log-densities as functions of the distance."""

import math
from typing import NamedTuple

from .._backend.arrays import cast, get_namespace, upcast
from .._backend.autodiff import Array
from .._backend.host_transfer import clip_negative
from .._kernels.gamma import digamma_difference, log_gamma_ratio
from .projection import Projection

LOG_2PI = math.log(2 * math.pi)


class GaussianDensityGenerator:
    """The Gaussian log-density as a function of the squared Mahalanobis distance."""

    def logpdf(self, projection: Projection) -> Array:
        """Return the log-density of the observed coordinates of each row in `projection`.

        Derivation: normalising-constant.
        """
        return -0.5 * (
            projection.squared_distance + (projection.logdet + projection.n_observed * LOG_2PI)
        )


GAUSSIAN_DENSITY = GaussianDensityGenerator()


class StudentDensityGenerator(NamedTuple):
    """The Student-t log-density as a function of the squared Mahalanobis distance.

    The distribution is a Gaussian whose covariance is multiplied by `scale` / u, for u ~ Gamma(df /
    2, df / 2). `df` and `scale` are in the working dtype and broadcast against the distances, and
    `df` is finite.
    """

    df: Array
    scale: Array = 1.0

    def logpdf(self, projection: Projection) -> Array:
        """Return the log-density of the observed coordinates of each row in `projection`."""
        log_kernel = self.compute_log_kernel(projection.squared_distance, projection.n_observed)
        log_normalizer = self.compute_log_normalizer(projection.logdet, projection.n_observed)
        return log_kernel + cast(log_normalizer, projection.squared_distance.dtype)

    def compute_log_normalizer(self, logdet: Array, dim: Array) -> Array:
        """Return the log-density at the mean, for a `dim` × `dim` matrix with this `logdet`.

        Derivation: student-density.
        """
        xp = get_namespace(self.df)
        # Adding zeros converts the default `scale`, a Python float, to an array.
        log_scale = xp.log(self.scale + xp.zeros_like(self.df))
        return log_gamma_ratio(self.df / 2, dim / 2) - (logdet + dim * (LOG_2PI + log_scale)) / 2

    def compute_log_kernel(self, squared_distance: Array, dim: Array) -> Array:
        """Return the log-density at `squared_distance` minus that at the mean, in `dim` dimensions.

        Derivation: student-density.
        """
        xp = get_namespace(squared_distance)
        exponent = cast(self.df + dim, squared_distance.dtype)
        distance_scale = cast(self.df * self.scale, squared_distance.dtype)
        return xp.log1p(clip_negative(squared_distance) * (1 / distance_scale)) * (exponent / -2)

    def condition(self, squared_distance: Array, n_given: Array) -> StudentDensityGenerator:
        """Return the generator conditional on `n_given` coordinates at `squared_distance`.

        Derivation: student-conditional.
        """
        df = self.df + n_given
        scale = (self.df * self.scale + clip_negative(upcast(squared_distance))) / df
        return StudentDensityGenerator(df, scale)

    def compute_variance_factor(self) -> Array:
        """Return the ratio of the variance to the Gaussian's: inf if 1 < df ≤ 2, NaN if df ≤ 1.

        Derivation: student-moments.
        """
        xp = get_namespace(self.df)
        df = self.df
        ratio = self.scale * df / xp.where(df > 2, df - 2, 1.0)
        return xp.where(df > 2, ratio, xp.where(df > 1, xp.full_like(df, math.inf), math.nan))

    def entropy(self, logdet: Array, dim: int) -> Array:
        """Return the differential entropy, for a `dim` × `dim` matrix with this `logdet`.

        Derivation: student-entropy.
        """
        mean_negative_log_kernel = (self.df + dim) / 2 * digamma_difference(self.df / 2, dim / 2)
        return mean_negative_log_kernel - self.compute_log_normalizer(logdet, dim)
