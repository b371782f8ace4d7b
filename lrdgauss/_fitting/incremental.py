"""`partial_fit`: updating a fit with a new batch, without access to the earlier samples."""

from typing import NamedTuple

from .._backend.arrays import clip_min, get_namespace
from .._backend.autodiff import Array
from .._backend.validation.feature_names import FeatureNames
from .._covariance.base import CovarianceStructure
from .data.column_statistics import N_SHIFT_SAMPLES, compute_column_statistics
from .data.dataset import Dataset
from .em.e_step import PreviousStatistics
from .em.family import ComponentFamily
from .em.parameters import MixtureParameters
from .em.problem import EMProblem
from .em.student_t import update_df
from .result import FitResult, run_to_convergence
from .settings import FitOptions
from .warmup_buffer import WarmupBuffer


class UpdatePlan(NamedTuple):
    """What one call of `partial_fit` fits, and what it keeps for the next call."""

    dataset: Dataset | None
    """The samples to fit, or None while there is an `unmet_requirement`."""
    previous_fit: FitResult | None = None
    """The fit to update with `dataset`, or None to fit `dataset` from scratch."""
    warmup_buffer: WarmupBuffer | None = None
    """The samples to keep, or None once the model summarizes them."""
    unmet_requirement: str | None = None
    """What the samples so far lack for a first model."""


def plan_update(
    batch: Dataset,
    warmup_buffer: WarmupBuffer | None,
    previous_fit: FitResult | None,
    n_components: int,
    names: FeatureNames | None,
) -> UpdatePlan:
    """Decide whether `batch` is only buffered, refitted with the buffer, or updates the model.

    `warmup_buffer` and `previous_fit` are the estimator's state, and both are None at first.
    `names` label the columns in messages. Synchronizes the device during the warm-up.
    """
    if previous_fit is not None and warmup_buffer is None:
        return UpdatePlan(batch, previous_fit)
    buffer = (warmup_buffer or WarmupBuffer()).with_batch(batch)
    unmet_requirement = buffer.get_unmet_requirement(n_components, names)
    retained = buffer.retain_if_needed(unmet_requirement)
    if unmet_requirement is not None:
        return UpdatePlan(None, warmup_buffer=retained, unmet_requirement=unmet_requirement)
    if retained is None and previous_fit is not None:
        # The warm-up ends here, and `previous_fit` summarizes all the earlier batches.
        return UpdatePlan(batch, previous_fit)
    return UpdatePlan(buffer.to_dataset(), warmup_buffer=retained)


def fit_incrementally[C: CovarianceStructure](
    family: ComponentFamily[C], batch: Dataset, options: FitOptions, previous_fit: FitResult
) -> FitResult:
    """Fit `batch` together with the earlier samples, which `previous_fit` summarizes."""
    xp = get_namespace(batch.like)
    # The column statistics of the earlier samples, of the batch, and of both.
    old = previous_fit.column_statistics
    new = compute_column_statistics(
        batch, *batch.draw_subsample(N_SHIFT_SAMPLES, options.generator), options.names
    )
    merged = old.merge(new)
    log_weights, mean, covariance, df = MixtureParameters.from_mixture(previous_fit.mixture, family)
    n_components = mean.shape[0]
    component_weights = xp.exp(log_weights) * old.total_weight
    was_constant = old.variance == 0

    # The floor follows the within-component variance of all samples so far.
    squared_offset = xp.min((new.mean - mean) ** 2, axis=0) * old.total_weight / merged.total_weight
    old_scatter = component_weights @ covariance.variance()
    new_scatter = (new.variance + squared_offset) * new.observed_weight
    within_variance = (old_scatter + new_scatter) / merged.total_weight
    scale, floor = merged.compute_scale_and_floor(
        xp.where(was_constant, merged.variance, within_variance), options.input_eps
    )

    # In a column that was constant, the model's variance is only a floor, and is not evidence.
    # Restore the constant value, and fill its missing values from the merged moments.
    observed_fraction = old.observed_weight / old.total_weight
    mean_shift = old.mean - merged.mean
    mean = xp.where(was_constant, old.mean - (1 - observed_fraction) * mean_shift, mean)
    restored_variance = clip_min(1 - observed_fraction, 0.0) * (
        merged.variance + observed_fraction * mean_shift**2
    )

    def rescale_constant_columns(variance: Array) -> C:
        if family.is_isotropic:
            # The shared noise variance is evidence about the other columns, so it must stay.
            return covariance
        column_scale = xp.sqrt(xp.where(was_constant, variance / covariance.variance(), 1.0))
        return family.scale_covariance(covariance, column_scale)

    previous_covariance = rescale_constant_columns(xp.maximum(restored_variance, floor))
    problem = EMProblem(
        family,
        n_components,
        batch,
        total_weight=new.total_weight or 1.0,
        has_missing=new.has_missing,
        variance_floor=floor,
        # The previous covariances already include the shrinkage.
        ridge=previous_fit.selection.scales.quantization,
        previous=PreviousStatistics(component_weights, mean, previous_covariance),
    )
    parameters = problem.make_feasible(
        MixtureParameters(log_weights, mean, rescale_constant_columns(scale), df)
    )
    if df is not None:
        # Scale the update of the degrees of freedom by the batch's fraction of the total weight.
        student_statistics = problem.run_e_step(parameters).e_step_result.student_statistics
        batch_fraction = new.total_weight / merged.total_weight
        df = update_df(df, student_statistics, n_components, batch_fraction, batch.dim)
        parameters = parameters._replace(df=df)
    return run_to_convergence(problem, parameters, options, merged, previous_fit.selection)
