"""The parameters that EM updates."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import clip_min, eps, get_namespace, sum_last_axis, take, upcast, zeros
from ..._backend.autodiff import Array
from ..._backend.reductions import log_sum_exp
from ..._covariance.base import CovarianceStructure
from ..._covariance.density_generators import GAUSSIAN_DENSITY, StudentDensityGenerator
from ..._covariance.projection import Projection
from ..._distributions.component_parameters import ComponentParameters
from ..._distributions.mixture import Mixture
from ..._distributions.weights import MixtureWeights
from . import student_t
from .family import ComponentFamily, split_by_model


class MixtureParameters[C: CovarianceStructure](NamedTuple):
    """The parameters of one or more mixtures, in working precision and with leading axis K."""

    log_weights: Array
    mean: Array
    covariance: C
    df: Array = None
    """(K,) degrees of freedom, equal within each model. None for Gaussian components."""

    @staticmethod
    def from_mixture(mixture: Mixture, family: ComponentFamily[C]) -> MixtureParameters[C]:
        """Convert `mixture` to the structure of `family`.

        A weight of zero becomes a tiny positive one, so that EM can increase it.
        """
        mean, covariance, initial_df = mixture._parameters
        mean = upcast(mean)
        xp = get_namespace(mean)
        n_components, dim = mean.shape
        log_weights = clip_min(mixture._weights.log_weights, math.log(get_min_responsibility(mean)))
        df = None
        if initial_df is not None and family.df == "fit":
            df = xp.ones_like(log_weights) * student_t.clip_df(xp.min(initial_df), dim)
        covariance = family.convert_covariance(covariance).broadcast_batch((n_components,))
        return MixtureParameters(log_weights, mean, covariance, df)

    def with_default_df(self, df: float | str | None) -> MixtureParameters[C]:
        """Fill in the degrees of freedom from a family's `df`, unless they are already set."""
        if df is None or self.df is not None:
            return self
        xp = get_namespace(self.log_weights)
        initial_df = student_t.INITIAL_DF if df == "fit" else float(df)
        return self._replace(df=xp.full_like(self.log_weights, initial_df))

    def compute_ridge_penalty(self, ridge: Array) -> Array:
        """Compute the mean increase (K,) in squared distance from noise of variance `ridge`.

        `ridge` is (dim,), (K, dim), or None for no noise.

        Derivation: em-shrinkage.
        """
        if ridge is None:
            return zeros(self.log_weights.shape, self.log_weights)
        return sum_last_axis(self.covariance.precision_diagonal * ridge)

    def compute_log_joint(
        self,
        projection: Projection,
        ridge_penalty: Array,
        align_components: Callable[[Array], Array],
    ) -> Array:
        """Compute log(weight × density), with `ridge_penalty` (K,) added to the squared distances.

        `align_components` rearranges a (K,) array so that it broadcasts against `projection`.
        """
        density_generator = (
            GAUSSIAN_DENSITY
            if self.df is None
            else StudentDensityGenerator(align_components(self.df))
        )
        projection = projection._replace(
            squared_distance=projection.squared_distance + align_components(ridge_penalty)
        )
        return density_generator.logpdf(projection) + align_components(self.log_weights)

    def to_mixture(self) -> Mixture:
        """Convert the parameters of a single model to a `Mixture`."""
        components = ComponentParameters(self.mean, self.covariance, self.df).to_distribution()
        return Mixture._from_params(MixtureWeights(self.log_weights), components)

    def select_components(self, indices: Array) -> MixtureParameters[C]:
        """Select the components at the host `indices`, without normalizing their weights."""
        return MixtureParameters(
            take(self.log_weights, indices, 0),
            take(self.mean, indices, 0),
            self.covariance.take_members(indices),
            None if self.df is None else take(self.df, indices, 0),
        )

    def select_models(self, indices: Array, n_components: int) -> MixtureParameters[C]:
        """Select the models of `n_components` components at host `indices`, which may repeat."""
        component_indices = indices[:, None] * n_components + np.arange(n_components)
        return self.select_components(component_indices.ravel())

    def normalize_weights(self, n_components: int) -> MixtureParameters[C]:
        """Scale the weights of each model of `n_components` components to sum to 1."""
        log_weights = split_by_model(self.log_weights, n_components)
        log_weights = log_weights - log_sum_exp(log_weights, 1)
        return self._replace(log_weights=get_namespace(log_weights).reshape(log_weights, (-1,)))


def get_min_responsibility(like: Array) -> float:
    """Return the lower bound on responsibilities for the dtype of `like`.

    It keeps the parameters of an empty component defined, and avoids subnormal products.
    """
    return 1e-185 if eps(like) < 1e-10 else 1e-23
