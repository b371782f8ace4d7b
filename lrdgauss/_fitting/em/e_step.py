"""The E-step on one block of samples, for any component family and missing-value pattern."""

import dataclasses
import math
from typing import Any, NamedTuple

from ..._backend.arrays import cast, eps, get_namespace, sum_last_axis, take, upcast
from ..._backend.autodiff import Array
from ..._backend.parallel.executor import parallel_sum
from ..._backend.reductions import log_sum_exp_and_softmax
from ..._backend.tree_math import tree_add, tree_map
from ..._covariance.base import CovarianceStructure
from ..._covariance.density_generators import GAUSSIAN_DENSITY
from ..._covariance.missing import is_pattern_threadable, read_pattern_batches
from ..._covariance.projection import Projection, Projector
from ..data.column_statistics import mask_empty_rows
from . import student_t
from .family import ComponentFamily, SufficientStatistics, split_by_model
from .parameters import MixtureParameters, get_min_responsibility


class PreviousStatistics[C: CovarianceStructure](NamedTuple):
    """A summary of the samples from earlier `partial_fit` calls.

    Component k represents `counts[k]` samples from N(mean[k], covariance[k]).
    """

    counts: Array
    mean: Array
    covariance: C

    def compute_penalty(self, log_weights: Array, mean: Array, covariance: C) -> Array:
        """Compute the log-likelihood (K,) that the earlier samples lose under new parameters.

        Derivation: kl-divergence, streaming-update.
        """
        xp = get_namespace(mean)
        squared_distance = covariance.squared_mahalanobis((self.mean - mean)[:, None, :])[:, 0]
        logdet_difference = covariance.logdet - self.covariance.logdet
        trace = self.covariance.compute_relative_trace(covariance)
        divergence = (trace - covariance.dim + logdet_difference + squared_distance) / 2
        return self.counts * (divergence + xp.log(self.counts / xp.sum(self.counts)) - log_weights)


class EStepResult(NamedTuple):
    """The sums that an E-step computes. The results of separate blocks can be added."""

    log_likelihood: Array
    """(n_models,): the weighted log-likelihood of each model."""
    statistics: SufficientStatistics
    """For Student-t components, each sample is also weighted by its expected precision."""
    student_statistics: Any = ()
    """The `StudentStatistics`, or an empty tuple for Gaussian components."""


@dataclasses.dataclass(frozen=True)
class EStep[C: CovarianceStructure]:
    """The E-step at `parameters`, which hold one or more models of `n_components` components."""

    family: ComponentFamily[C]
    parameters: MixtureParameters[C]
    projector: Projector
    n_components: int
    ridge_penalty: Array
    """(K,): what the ridge adds to each component's squared distances."""
    drop_negligible: bool = False
    """Whether to set responsibilities below ε² to zero."""

    def __call__(self, x: Array, weights: Array, observed: Array = None) -> EStepResult:
        """Compute the log-likelihood and sufficient statistics of the samples `x` (n, dim).

        `weights` is (n,), or (n, n_models) if each model has its own sample weights. If `x` has
        missing values, each row of the mask `observed` (n_patterns, dim) applies to an equal
        number of consecutive samples. The projector may synchronize the device.

        Derivation: em-lower-bound.
        """
        xp = get_namespace(x)
        log_weights, mean, _, df = self.parameters
        if df is None:
            log_weights = log_weights - self.ridge_penalty / 2
            projection = self.projector(
                x,
                observed,
                return_latent=True,
                log_weights=log_weights if self.drop_negligible else None,
            )
            log_joint = cast(GAUSSIAN_DENSITY.logpdf(projection), x.dtype)
            log_joint = cast(log_weights[:, None], x.dtype) + log_joint
        else:
            projection = self.projector(x, observed, return_latent=True)
            projection = projection._replace(
                squared_distance=projection.squared_distance + self.ridge_penalty[:, None]
            )
            log_densities = student_t.compute_log_densities(
                projection, df, perturb_df=self.family.df == "fit"
            )
            log_joint = log_weights[:, None] + log_densities[0, ...]

        min_log_responsibility = math.log(get_min_responsibility(x))
        log_likelihood, responsibilities = log_sum_exp_and_softmax(
            split_by_model(log_joint, self.n_components), 1, min_log_responsibility
        )
        if self.drop_negligible:
            responsibilities *= responsibilities > eps(x) ** 2
        weights = weights if weights.ndim == 1 else weights.mT[:, None, :]
        responsibilities *= cast(weights, responsibilities.dtype)
        responsibilities = xp.reshape(responsibilities, log_joint.shape)

        scaled_responsibilities = responsibilities
        student_statistics: Any = ()
        if df is not None:
            scaled_responsibilities, student_statistics = student_t.scale_responsibilities(
                projection, df, log_densities, responsibilities
            )
        if observed is None:
            statistics = self.family.accumulate_statistics(
                x, projection, cast(scaled_responsibilities, x.dtype), mean
            )
            statistics = tree_map(upcast, statistics)
        else:
            statistics = self._compute_expected_statistics(
                projection, responsibilities, scaled_responsibilities
            )
        return EStepResult(
            sum_last_axis(log_likelihood * weights)[:, 0], statistics, student_statistics
        )

    def evaluate_with_missing(self, x: Array, weights: Array) -> Any:
        """Compute the `EStepResult` of samples `x` (n, dim) in which NaN marks missing values.

        Grouping the samples by their missing-value pattern synchronizes the device.
        """
        covariance = self.parameters.covariance
        observed = ~get_namespace(x).isnan(x)
        weights = mask_empty_rows(x, weights)

        def evaluate_batch(index_batch: Array) -> EStepResult:
            indices = index_batch.ravel()
            patterns = take(observed, index_batch[:, 0], 0)
            return self(take(x, indices, 0), take(weights, indices, 0), patterns)

        index_batches = read_pattern_batches(covariance, observed)
        threaded = is_pattern_threadable(covariance, x.shape[0])
        return parallel_sum(evaluate_batch, index_batches, threaded)

    def _compute_expected_statistics(
        self, projection: Projection, responsibilities: Array, scaled_responsibilities: Array
    ) -> SufficientStatistics:
        """Compute the expectation of the sufficient statistics over the missing values.

        The imputed samples are weighted by `scaled_responsibilities`, and the conditional
        covariances of their missing values by `responsibilities`. Both are (K, n).

        Derivation: missing-expected-scatter.
        """
        xp = get_namespace(responsibilities)
        covariance = self.parameters.covariance
        imputed, pattern_solver = projection.latent, projection.pattern_solver
        assert pattern_solver is not None
        pattern_weights = sum_last_axis(
            xp.reshape(responsibilities, (*pattern_solver.logdet.shape, -1))
        )
        scatter = tree_add(
            self.family.compute_row_scatter(covariance, imputed, scaled_responsibilities),
            self.family.compute_missing_scatter(covariance, pattern_solver, pattern_weights),
        )
        first_moment = (scaled_responsibilities[:, None, :] @ imputed)[:, 0, :]
        return SufficientStatistics(sum_last_axis(scaled_responsibilities), first_moment, scatter)
