"""Regularized discriminant analysis (RDA): class densities shrunk toward a pooled covariance."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import get_namespace, sum_last_axis, take
from .._backend.autodiff import Array
from .._backend.host_transfer import read_any
from .._covariance.base import CovarianceStructure
from .._covariance.operations.stacking import concat_covariances
from .._covariance.operations.weighted_sum import compute_weighted_sum
from .._covariance.structures.low_rank import LowRankCovariance
from .._distributions.component_parameters import ComponentParameters
from .._distributions.mixture import Mixture
from .._distributions.weights import MixtureWeights
from .._fitting.estimators.base import MixtureEstimator
from .._fitting.estimators.mixtures import EM, FactorEM
from .._fitting.settings import is_auto
from .base import UniqueSamples

# The limit for a single Gaussian. The regularization outweighs what more iterations would change.
_MAX_ITERATIONS = 10


class RDAParameters(NamedTuple):
    """The hyperparameters of regularized discriminant analysis."""

    pooling: float
    """The weight of the pooled covariance, from 0 to 1."""
    shrinkage: float
    """The weight of the target, from 0 to 1."""
    shrinkage_target: str
    """Either "diagonal", for the pooled variances, or "isotropic", for their mean."""


class ClassDensities(NamedTuple):
    """The components of a separate mixture for each class, concatenated into one batch."""

    class_indices: Array
    """(n_components,), on the host: the class of each component."""
    log_weights: Array
    """(n_components,): log p(class) + log p(component | class)."""
    mean: Array
    """(n_components, dim)."""
    covariance: CovarianceStructure
    df: Array
    """The degrees of freedom of Student-t components, or None for Gaussian ones."""
    pooled_covariance: CovarianceStructure
    """The covariance of all samples about their class means."""

    @classmethod
    def fit(
        cls, template: MixtureEstimator, samples: UniqueSamples, labels: Array
    ) -> ClassDensities:
        """Fit `template` to each class, and the pooled covariance to all `samples`.

        `labels` is the class index of each sample, on the host.
        """
        xp = get_namespace(samples.x)
        classes = np.unique(labels)
        class_samples = [samples.select(labels == label) for label in classes]
        mixtures = [_fit_class_density(template, subset) for subset in class_samples]
        covariance = concat_covariances([mixture._parameters.covariance for mixture in mixtures])

        class_means = xp.concat([mixture.weights[None, :] @ mixture._like for mixture in mixtures])
        centered_samples = samples._replace(
            x=samples.x - take(class_means, np.searchsorted(classes, labels), 0),
            mean=xp.zeros_like(samples.mean),
        )
        pooled_template: MixtureEstimator = EM(random_state=0)
        if isinstance(covariance, LowRankCovariance):
            is_isotropic = getattr(template, "noise", None) == "isotropic"
            pooled_template = FactorEM(
                n_components=1,
                rank=2 * covariance.rank,
                noise="isotropic" if is_isotropic else "diagonal",
                random_state=0,
            )
        pooled_template.shrinkage = template.shrinkage
        pooled_mixture = _fit_class_density(pooled_template, centered_samples)

        total_weight = sum_last_axis(samples.weights)
        log_weights = [
            mixture._weights.log_weights + xp.log(sum_last_axis(subset.weights) / total_weight)
            for mixture, subset in zip(mixtures, class_samples, strict=True)
        ]
        class_dfs = [mixture._parameters.df for mixture in mixtures]
        return cls(
            class_indices=classes.repeat([mixture._like.shape[0] for mixture in mixtures]),
            log_weights=xp.concat(log_weights),
            mean=xp.concat([mixture._like for mixture in mixtures]),
            covariance=covariance,
            df=None if class_dfs[0] is None else xp.concat(class_dfs),
            pooled_covariance=pooled_mixture._parameters.covariance,
        )

    def build_mixture(self, parameters: RDAParameters) -> Mixture:
        """Build the mixture of all classes, with each covariance Σ regularized by `parameters`.

        Σ becomes (1 − shrinkage) ((1 − pooling) Σ + pooling × pooled) + shrinkage × target.

        Derivation: class-blend.
        """
        xp = get_namespace(self.mean)
        pooling, shrinkage, shrinkage_target = parameters
        target = self.pooled_covariance.variance()
        if shrinkage_target == "isotropic":
            target = xp.broadcast_to(xp.mean(target), target.shape)
        terms = [
            ((1 - shrinkage) * (1 - pooling), self.covariance),
            ((1 - shrinkage) * pooling, self.pooled_covariance),
        ]
        covariance = compute_weighted_sum(terms, shrinkage * target)
        components = ComponentParameters(self.mean, covariance, self.df).to_distribution()
        return Mixture._from_params(MixtureWeights(self.log_weights), components)


def _fit_class_density(template: MixtureEstimator, samples: UniqueSamples) -> Mixture:
    """Fit `template` to `samples`, with `n_components` and `rank` limited by their number.

    A single component skips the search for an "auto" `shrinkage`, because `build_mixture`
    regularizes it. Synchronizes the device.
    """
    n_samples, dim = samples.x.shape
    options: dict[str, Any] = {}
    if isinstance(template.n_components, numbers.Integral):
        options["n_components"] = min(template.n_components, n_samples)
    rank = getattr(template, "rank", dim)
    if isinstance(template, FactorEM) and isinstance(rank, numbers.Integral):
        options["rank"] = min(rank, max(n_samples - 1, 1))
    if template.n_components == 1 and not is_auto(rank) and is_auto(template.shrinkage):
        has_missing = read_any(get_namespace(samples.x).isnan(samples.x))
        options["shrinkage"] = 1.0 if has_missing else 1e-6
        options["max_iter"] = min(template.max_iter, _MAX_ITERATIONS)
    mixture: Mixture = samples.fit_estimator(template, **options).mixture_
    return mixture
