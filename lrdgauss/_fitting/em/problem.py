"""One EM iteration for any component family: the E-step over a dataset, and the M-step."""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

from ..._backend import tuning
from ..._backend.arrays import DType, cast, get_namespace, sum_last_axis
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_all_at_most, read_max, read_scalar
from ..._backend.parallel.executor import get_device_block_size
from ..._backend.tree_math import tree_add, tree_map, tree_scale
from ..._covariance.accuracy import is_accurate
from ..._covariance.base import CovarianceStructure
from ..._covariance.projection import Projector
from ..._kernels.accumulate import is_sparse_sum_faster
from ..data.dataset import Dataset
from . import student_t
from .candidates import CandidateUpdate
from .e_step import EStep, EStepResult, PreviousStatistics
from .family import ComponentFamily, pool_components, split_by_model
from .parameters import MixtureParameters

# A component with a smaller mixture weight depends on responsibilities that are otherwise
# negligible, so the E-step may then neither drop those nor let them underflow in float32.
_MIN_COMPONENT_WEIGHT = 1e-12


class EMState[C: CovarianceStructure](NamedTuple):
    """Mixture parameters, with the results of the E-step at them."""

    parameters: MixtureParameters[C]
    e_step_result: EStepResult
    model_objectives: Array
    """(n_models,): each model's penalized log-likelihood."""
    objective: float
    """The sum of `model_objectives`, divided by the total sample weight."""
    candidate_update: CandidateUpdate | None = None
    """In truncated EM, the change to the candidates that this E-step proposes."""


@dataclasses.dataclass(frozen=True)
class EMProblem[C: CovarianceStructure]:
    """The data and settings that define the EM objective, with the E-step and the M-step.

    The parameters may hold several consecutive models of `n_components` components each. These are
    independent mixtures that share every pass over the data: different initializations, or
    cross-validation folds with their own sample weights.
    """

    family: ComponentFamily[C]
    n_components: int
    dataset: Dataset
    total_weight: float
    """The sum of the sample weights, over all models if each has its own."""
    has_missing: bool
    variance_floor: Array
    ridge: Array = None
    """The variance of the noise assumed in every sample: (dim,), (K, dim), or None for zero."""
    previous: PreviousStatistics[C] | None = None
    """The samples of earlier `partial_fit` calls, if any."""
    allow_float32: bool = False
    """Whether the E-step may process float32 data without upcasting them."""

    @functools.cached_property
    def effective_floor(self) -> Array:
        """The variance floor that the M-step applies."""
        return self.family.get_effective_floor(self.variance_floor, self.ridge)

    def run_e_step(self, parameters: MixtureParameters[C]) -> EMState[C]:
        """Call `evaluate_parameters`, and then `update_candidates` with the resulting state."""
        state = self.evaluate_parameters(parameters)
        self.update_candidates(state)
        return state

    def update_candidates(self, state: EMState[C]) -> None:
        """Apply `state.candidate_update`. Only truncated EM has candidates to update."""

    def evaluate_parameters(self, parameters: MixtureParameters[C]) -> EMState[C]:
        """Compute the E-step's statistics and the objective at `parameters`.

        This synchronizes the device and does not change the problem.
        """
        log_weights, mean, covariance, _ = parameters
        batch_size, dim = mean.shape
        drop_negligible = (
            batch_size == self.n_components
            and is_sparse_sum_faster(mean, batch_size, dim)
            and not self.has_missing
        )
        result = None
        if (drop_negligible or self.allow_float32) and read_all_at_most(
            -log_weights, -math.log(_MIN_COMPONENT_WEIGHT)
        ):
            dtype = self._select_dtype(parameters)
            result = self._accumulate_e_step(parameters, dtype, drop_negligible)
        if result is None or not read_all_at_most(
            -result.statistics.weight, -_MIN_COMPONENT_WEIGHT * self.total_weight
        ):
            result = self._accumulate_e_step(parameters, mean.dtype, drop_negligible=False)

        model_objectives = result.log_likelihood
        if self.previous is not None:
            penalty = self.previous.compute_penalty(log_weights, mean, covariance)
            model_objectives = model_objectives - sum_last_axis(penalty)
        objective = read_scalar(sum_last_axis(model_objectives), math.nan) / self.total_weight
        return EMState(parameters, result, model_objectives, objective)

    def _accumulate_e_step(
        self, parameters: MixtureParameters[C], dtype: DType, drop_negligible: bool
    ) -> EStepResult:
        """Sum the E-step over the dataset's blocks, in `dtype` if that is accurate enough.

        Data with missing values ignore `dtype` and `drop_negligible`.
        """
        family, dataset = self.family, self.dataset
        mean, covariance = parameters.mean, parameters.covariance
        ridge_penalty = parameters.compute_ridge_penalty(self.ridge)
        if self.has_missing:
            projector = Projector(covariance, mean[:, None, :])
            e_step = EStep(family, parameters, projector, self.n_components, ridge_penalty)
            block_rows = 16 * dataset.get_block_rows(dataset.dim, min_rows=4)
            return EStepResult(
                *dataset.sum_blocks(e_step.evaluate_with_missing, block_rows, threaded=False)
            )

        projector = covariance.make_projector(mean[:, None, :], dtype, has_shared_rows=True)
        # A block's statistics are as large as the parameters, so it needs several times more rows.
        block_rows = dataset.get_block_rows(
            family.get_elements_per_row(projector, mean), min_rows=4 * (family.rank + 1)
        )
        # Each thread holds its own statistics, and large products already use BLAS's threads.
        like = covariance.like
        threaded = math.prod(like.shape) <= min(
            2 * get_device_block_size(like), tuning.MAX_THREADED_FIT_COLUMNS * dataset.dim
        )
        e_step = EStep(
            family, parameters, projector, self.n_components, ridge_penalty, drop_negligible
        )
        result = EStepResult(
            *dataset.sum_blocks(e_step, block_rows, threaded, dtype=projector.dtype)
        )
        statistics = family.recenter_statistics(
            covariance, result.statistics, mean, projector.center
        )
        return result._replace(statistics=statistics)

    def _select_dtype(self, parameters: MixtureParameters[C]) -> DType:
        """Select float32 if it is allowed and accurate enough, or else the working dtype.

        The M-step amplifies rounding errors by the largest variance inflation factor of a column,
        and reading that synchronizes the device.
        """
        if self.allow_float32:
            covariance = parameters.covariance
            float32_like = cast(self.dataset.like, get_namespace(parameters.mean).float32)
            variance_inflation = covariance.variance() * covariance.precision_diagonal
            if is_accurate(read_max(variance_inflation, math.inf), float32_like):
                return float32_like.dtype
        return parameters.mean.dtype

    def run_m_step(self, state: EMState[C], relaxation: float = 0.0) -> MixtureParameters[C]:
        """Compute new parameters from the statistics in `state`.

        With `relaxation` 0, they cannot lower the objective. Values up to 1 over-relax the noise
        variances and update fitted degrees of freedom, without that guarantee.

        Derivation: em-weights, em-shrinkage, merging-statistics, streaming-update.
        """
        family, previous = self.family, self.previous
        _, mean, covariance, df = state.parameters
        counts, first_moment, scatter = state.e_step_result.statistics
        if self.ridge is not None:
            scatter = tree_add(
                scatter, family.compute_diagonal_scatter(covariance, counts[:, None] * self.ridge)
            )
        if previous is not None:
            mean_difference = previous.mean - mean
            counts = counts + previous.counts
            first_moment = first_moment + previous.counts[:, None] * mean_difference
            scatter = tree_add(
                scatter,
                family.compute_row_scatter(
                    covariance, mean_difference[:, None, :], previous.counts[:, None]
                ),
                tree_scale(
                    family.compute_covariance_scatter(covariance, previous.covariance),
                    previous.counts,
                ),
            )

        # The statistics are about the current mean. Recenter the scatter on the new one.
        mean_shift = first_moment / counts[:, None]
        shift_scatter = family.compute_row_scatter(
            covariance, mean_shift[:, None, :], counts[:, None]
        )
        scatter = tree_map(operator.sub, scatter, shift_scatter)

        component_weights = scatter_normalizer = counts
        if df is not None:
            student_statistics = state.e_step_result.student_statistics
            component_weights, scatter_normalizer = self._compute_student_normalizers(
                student_statistics, counts
            )
            if family.df == "fit" and relaxation and previous is None:
                df = student_t.update_df(
                    df, student_statistics, self.n_components, relaxation, mean.shape[1]
                )
        scatter = tree_scale(scatter, 1 / scatter_normalizer)
        covariance = family.update_covariance(
            covariance,
            scatter,
            split_by_model(component_weights, self.n_components),
            self.effective_floor,
            relaxation,
        )
        log_weights = get_namespace(component_weights).log(component_weights)
        parameters = MixtureParameters(log_weights, mean + mean_shift, covariance, df)
        return parameters.normalize_weights(self.n_components)

    def _compute_student_normalizers(
        self, statistics: student_t.StudentStatistics, scaled_counts: Array
    ) -> tuple[Array, Array]:
        """Return the weights of Student-t components and the divisors of their scatter, both (K,).

        `scaled_counts` sums the responsibilities times the samples' expected precisions. Dividing
        by it instead of the weight also corrects the overall scale, in which standard EM converges
        slowly. Components that share a covariance must share that correction.

        Derivation: student-weights.
        """
        weight = statistics.weight
        if self.previous is not None:
            weight = weight + self.previous.counts
            return weight, weight
        if not self.family.is_tied:
            return weight, scaled_counts
        mean_precision = pool_components(
            scaled_counts / weight, split_by_model(weight, self.n_components)
        )
        return weight, weight * mean_precision

    def make_feasible(self, parameters: MixtureParameters[C]) -> MixtureParameters[C]:
        """Apply the constraints and the floor to initial `parameters`, and fill in their `df`.

        An M-step from infeasible parameters could lower the objective.
        """
        weights = get_namespace(parameters.mean).exp(parameters.log_weights)
        covariance = self.family.apply_constraints(
            parameters.covariance, split_by_model(weights, self.n_components)
        )
        covariance = self.family.apply_floor(covariance, self.effective_floor)
        return parameters._replace(covariance=covariance).with_default_df(self.family.df)

    def run_iterations(self, parameters: MixtureParameters[C], n_iter: int) -> MixtureParameters[C]:
        """Run `n_iter` unaccelerated EM iterations from `parameters`, which may be infeasible."""
        for _ in range(n_iter):
            parameters = self.run_m_step(self.run_e_step(parameters))
        return parameters
