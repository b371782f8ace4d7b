"""The fit pipeline: subsample, initialize, select the "auto" options, and converge."""

from collections.abc import Sequence

from .._backend.host_transfer import read_any
from .._covariance.base import CovarianceStructure
from .context import FitContext
from .data.dataset import Dataset
from .em.family import ComponentFamily
from .em.parameters import MixtureParameters
from .result import FitResult, SelectionResult, run_to_convergence
from .selection.cross_validation import Hyperparameters
from .settings import FitOptions
from .strategy import ExactStrategy, FitStrategy, Initialization
from .truncated_strategy import TruncatedStrategy

TRUNCATED_MIN_COMPONENTS = 48
"""From this many components on, a fit uses `TruncatedStrategy`."""

# A smaller dataset has too few values to hold any out.
_MIN_CROSS_VALIDATION_ELEMENTS = 50
# Maximum likelihood is accepted without cross-validation only if every component has this many
# times the samples that it needs.
_MIN_UNVALIDATED_SAMPLE_RATIO = 5
# How many of the previous objectives a warm start passes to the stopping rule.
_WARM_START_HISTORY_LENGTH = 10


def fit_mixture[C: CovarianceStructure](
    family: ComponentFamily[C],
    dataset: Dataset,
    options: FitOptions,
    previous_fit: FitResult | None = None,
) -> FitResult:
    """Fit a mixture of `family` to `dataset`. Synchronizes the device.

    If `previous_fit` was fitted to the same data, its hyperparameters and scales are reused.
    """
    # 1. Subsample.
    context = FitContext(family, dataset, options)
    is_truncated = options.n_components >= TRUNCATED_MIN_COMPONENTS
    strategy = TruncatedStrategy(context) if is_truncated else ExactStrategy(context)

    if previous_fit and previous_fit.column_statistics.is_close(context.column_statistics):
        parameters = strategy.initialize_parameters(previous_fit.selection.hyperparameters)
        history = [*previous_fit.previous_history, *previous_fit.history]
        recent_history = history[-_WARM_START_HISTORY_LENGTH:]
        return _converge(strategy, previous_fit.selection, parameters, recent_history)

    # 2. Initialize.
    initialization = strategy.initialize(context.initial_hyperparameters)
    # 3. Select, and 4. converge.
    best = _select_and_converge(strategy, initialization)

    # Further initializations reuse the selection. A given `init` would only repeat the first.
    n_restarts = options.n_init - 1 if isinstance(options.init, str) else 0
    hyperparameters = best.selection.hyperparameters
    # A collapsing component gains without limit, so it may win only under an explicit shrinkage=0.
    rejects_collapse = "shrinkage" in options.auto_options and not hyperparameters.shrinkage
    for _ in range(n_restarts):
        parameters = strategy.initialize_parameters(hyperparameters, use_pca=False)
        result = _converge(strategy, best.selection, parameters)
        is_acceptable = not rejects_collapse or result.has_sufficient_samples()
        if is_acceptable and result.history[-1] > best.history[-1]:
            best = result
    return best


def _select_and_converge[C: CovarianceStructure](
    strategy: FitStrategy[C], initialization: Initialization[C]
) -> FitResult:
    """Select the "auto" options, and run EM on the full dataset with them.

    Maximum likelihood is preferred unless there is evidence against it. Its result can be such
    evidence, so EM may converge more than once.
    """
    context = strategy.context
    options, hyperparameters = context.options, context.initial_hyperparameters

    def converge_with(selected: Hyperparameters, start: Initialization[C]) -> FitResult:
        selection = SelectionResult(selected, start.scales, context.trials)
        return _converge(strategy, selection, strategy.build_parameters(selected, start))

    if not options.auto_options:
        return converge_with(hyperparameters, initialization)

    # Skip cross-validation if the clusters have enough samples both before and after EM.
    if _has_sufficient_samples(context, initialization):
        result = converge_with(hyperparameters, initialization)
        if result.has_sufficient_samples(_MIN_UNVALIDATED_SAMPLE_RATIO):
            return result
        parameters = MixtureParameters.from_mixture(result.mixture, context.family)
        clusters = context.compute_cluster_statistics(parameters)
        initialization = initialization._replace(parameters=parameters, clusters=clusters)
    if not _can_cross_validate(context, initialization):
        return converge_with(hyperparameters, initialization)

    # Cross-validate a mixture with one component for each of the initial clusters.
    clusters, scales = initialization.clusters, initialization.scales
    search = context.build_search(initialization.subsample, clusters, scales)
    first = search.with_initial_shrinkage(
        hyperparameters._replace(n_components=clusters.n_clusters)
    )
    parameters = strategy.build_trial_parameters(first, initialization)
    trial = search.fit_first_trial(first, scales, parameters)
    if context.is_selecting_size:
        trial = search.select_sizes(trial)
    else:
        trial = search.select_shrinkage_target(trial)
    initialization, trial = strategy.reinitialize(initialization, trial, search)

    selected = trial.hyperparameters
    if initialization.is_proxy:
        # The shrinkage is a number of samples, so it carries over to any number of components.
        selected = selected._replace(n_components=options.n_components)
    elif search.is_shrinkage_unnecessary(trial):
        unshrunk = hyperparameters._replace(n_components=selected.n_components, rank=selected.rank)
        result = converge_with(unshrunk, initialization)
        if result.has_sufficient_samples():
            return result
    return converge_with(selected, initialization)


def _has_sufficient_samples[C: CovarianceStructure](
    context: FitContext[C], initialization: Initialization[C]
) -> bool:
    """Whether the sizes are fixed, and every cluster has enough samples for maximum likelihood."""
    if context.is_selecting_size or initialization.is_proxy:
        return False
    min_samples = context.initial_hyperparameters.get_min_samples(context.dataset.dim)
    clusters = initialization.clusters
    return clusters.has_sufficient_samples(min_samples, context.quantization_variance)


def _can_cross_validate[C: CovarianceStructure](
    context: FitContext[C], initialization: Initialization[C]
) -> bool:
    """Whether the subsample is large enough to hold samples out, or there is no alternative."""
    n_unique, dim = initialization.subsample.n_unique, context.dataset.dim
    if n_unique < 2:
        return False
    is_tiny = n_unique * dim < _MIN_CROSS_VALIDATION_ELEMENTS
    if not is_tiny or context.is_selecting_size or initialization.is_proxy:
        return True
    # Even a tiny dataset is cross-validated if maximum likelihood would be singular.
    min_samples = context.initial_hyperparameters.get_min_samples(dim)
    return read_any(initialization.clusters.observed_counts <= min_samples)


def _converge[C: CovarianceStructure](
    strategy: FitStrategy[C],
    selection: SelectionResult,
    parameters: MixtureParameters[C],
    previous_history: Sequence[float] = (),
) -> FitResult:
    """Run EM on the full dataset from `parameters`, with the hyperparameters in `selection`."""
    context, n_components = strategy.context, selection.hyperparameters.n_components
    if n_components == 1 and context.family.df is None:
        # A single Gaussian cannot collapse onto the values of a quantized column.
        selection = selection._replace(scales=selection.scales._replace(quantization=None))
    problem = strategy.build_problem(selection.hyperparameters, selection.scales)
    result = run_to_convergence(
        problem, parameters, context.options, context.column_statistics, selection, previous_history
    )
    # A subsample that is small relative to `n_components` says little about duplicate rows.
    subsample = context.subsample
    is_representative = subsample.x.shape[0] >= min(context.dataset.n_samples, 32 * n_components)
    if n_components > 1 and is_representative and subsample.n_unique < n_components:
        warning = f"{n_components} components exceed the {subsample.n_unique} distinct rows"
        return result._replace(degeneracy_warning=warning)
    return result
