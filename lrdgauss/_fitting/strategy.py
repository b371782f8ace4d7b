"""The steps of the fit pipeline that depend on the number of components, and their usual form."""

import abc
import dataclasses
from typing import NamedTuple

from .._backend.arrays import zeros
from .._covariance.base import CovarianceStructure
from .._distributions.mixture import Mixture
from .context import FitContext
from .data.dataset import InMemoryDataset
from .em.parameters import MixtureParameters
from .em.problem import EMProblem
from .em.regularization import VarianceScales
from .initialization.cluster_statistics import ClusterStatistics
from .initialization.initializer import initialize_from_labels
from .initialization.subsample import Subsample
from .selection.cross_validation import Hyperparameters, Trial
from .selection.search import HyperparameterSearch

# The shrinkage of an initialization from labels under shrinkage="auto". Without it, a class with
# too few samples would reject all others in the first E-step.
_LABEL_SHRINKAGE = 0.02
# After a switch to the isotropic target, a mixture first iterates with this fraction of the target
# as its ridge.
_ANNEALING_RIDGE_FRACTION = 0.1
_ANNEALING_ITERATIONS = 8


class Initialization[C: CovarianceStructure](NamedTuple):
    """The initial clusters, on which the "auto" options are selected."""

    subsample: Subsample
    """The rows to cross-validate on."""
    clusters: ClusterStatistics
    """A partition of those rows."""
    scales: VarianceScales
    parameters: MixtureParameters[C] | None
    """The mixture with one component for each cluster, or None if the clusters are a proxy."""

    @property
    def is_proxy(self) -> bool:
        """Whether the clusters are only a few of the components.

        If so, they cannot show that every component has enough samples for maximum likelihood.
        """
        return self.parameters is None


@dataclasses.dataclass
class FitStrategy[C: CovarianceStructure](abc.ABC):
    """The initializer and the EM problem of the pipeline. Its methods synchronize the device."""

    context: FitContext[C]

    @abc.abstractmethod
    def initialize(self, hyperparameters: Hyperparameters) -> Initialization[C]:
        """Cluster the data as `options.init` specifies."""

    @abc.abstractmethod
    def build_trial_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        """The mixture from which cross-validation starts, with a component for each cluster."""

    @abc.abstractmethod
    def reinitialize(
        self, initialization: Initialization[C], trial: Trial[C], search: HyperparameterSearch[C]
    ) -> tuple[Initialization[C], Trial[C]]:
        """Adapt `initialization` to the selected `trial`, and return both.

        If that changes the clusters, `search` may refit the trial to them.
        """

    @abc.abstractmethod
    def build_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        """The mixture from which EM starts on the full dataset."""

    @abc.abstractmethod
    def initialize_parameters(
        self, hyperparameters: Hyperparameters, use_pca: bool = True
    ) -> MixtureParameters[C]:
        """Find a new initial mixture for `hyperparameters` that are already selected.

        With `use_pca`, a single component starts from the principal axes and not at random.
        """

    def build_problem(
        self, hyperparameters: Hyperparameters, scales: VarianceScales
    ) -> EMProblem[C]:
        """Build the EM problem on the full dataset."""
        context, statistics = self.context, self.context.column_statistics
        return EMProblem(
            context.family.with_rank(hyperparameters.rank),
            hyperparameters.n_components,
            context.dataset,
            statistics.total_weight,
            statistics.has_missing,
            scales.floor,
            hyperparameters.compute_ridge(scales, statistics.n_effective_samples),
        )


class ExactStrategy[C: CovarianceStructure](FitStrategy[C]):
    """Initializes all components on the subsample, and evaluates each on every sample."""

    def initialize(self, hyperparameters: Hyperparameters) -> Initialization[C]:
        context = self.context
        parameters = self.initialize_parameters(hyperparameters)
        clusters = context.compute_cluster_statistics(parameters)
        scales = context.compute_cluster_scales(clusters)
        return Initialization(context.subsample, clusters, scales, parameters)

    def build_trial_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        return self.build_parameters(hyperparameters, initialization)

    def reinitialize(
        self, initialization: Initialization[C], trial: Trial[C], search: HyperparameterSearch[C]
    ) -> tuple[Initialization[C], Trial[C]]:
        context = self.context
        if context.is_selecting_size:
            parameters = trial.select_most_balanced_model()
            return initialization._replace(scales=trial.scales, parameters=parameters), trial
        initial_target = context.initial_hyperparameters.shrinkage_target
        if trial.hyperparameters.shrinkage_target == initial_target or not context.is_mixture:
            return initialization, trial

        # The target has changed, and shrinkage cannot undo a partition made in the wrong units.
        initialization = self.initialize(trial.hyperparameters)
        parameters = self.build_parameters(trial.hyperparameters, initialization)
        trial = search.fit_first_trial(trial.hyperparameters, initialization.scales, parameters)
        if isinstance(context.options.init, str):
            parameters = self._anneal(trial.hyperparameters, initialization.scales, parameters)
        return initialization._replace(parameters=parameters), trial

    def build_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        assert initialization.parameters is not None
        return initialization.parameters

    def initialize_parameters(
        self, hyperparameters: Hyperparameters, use_pca: bool = True
    ) -> MixtureParameters[C]:
        context, init = self.context, self.context.options.init
        family = context.family.with_rank(hyperparameters.rank)
        if isinstance(init, Mixture):
            return MixtureParameters.from_mixture(init, family)
        if hyperparameters.n_components == 1:
            is_random = isinstance(init, str) and init == "random"
            return self._initialize_one_component(hyperparameters.rank, use_pca and not is_random)
        if isinstance(init, str):
            initializer = context.build_initializer(hyperparameters.shrinkage_target)
            return initializer.find_best_start(family, hyperparameters.n_components, init)
        if "shrinkage" in context.options.auto_options:
            hyperparameters = hyperparameters._replace(shrinkage=_LABEL_SHRINKAGE)
        scales = context.compute_marginal_scales(context.inliers.column_statistics)
        problem = self.build_problem(hyperparameters, scales)
        labels = init[None, :]
        return initialize_from_labels(problem, labels, context.inliers, scales.within_cluster)

    def _initialize_one_component(self, rank: int, use_pca: bool) -> MixtureParameters[C]:
        """A single component at the column means, along the principal axes if `use_pca`."""
        context, inliers = self.context, self.context.inliers
        family, statistics = context.family.with_rank(rank), inliers.column_statistics
        scales = context.compute_marginal_scales(statistics)
        covariance = family.initialize_covariance(scales.within_cluster, 1, inliers.generator)
        if use_pca:
            # The PCA needs few, complete rows without outliers, which the subsample can supply.
            dataset = context.dataset
            if statistics.has_missing or dataset.n_samples > inliers.x.shape[0] or family.df:
                weights = inliers.weights * statistics.total_weight / inliers.total_weight
                dataset = InMemoryDataset(statistics.impute_mean(inliers.x), weights)
            covariance = family.initialize_from_pca(
                covariance, dataset, statistics, inliers.generator
            )
        covariance = family.apply_floor(covariance, scales.floor)
        return MixtureParameters(zeros((1,), inliers.x), statistics.mean[None, :], covariance)

    def _anneal(
        self,
        hyperparameters: Hyperparameters,
        scales: VarianceScales,
        parameters: MixtureParameters[C],
    ) -> MixtureParameters[C]:
        """Iterate from `parameters` on the full dataset with a large ridge.

        This keeps low-variance columns from fixing the partition before all samples affect it.
        """
        n_samples = self.context.column_statistics.n_effective_samples
        shrinkage = _ANNEALING_RIDGE_FRACTION * n_samples / hyperparameters.n_components
        problem = self.build_problem(hyperparameters._replace(shrinkage=shrinkage), scales)
        parameters = parameters.with_default_df(self.context.family.df)
        return problem.run_iterations(parameters, _ANNEALING_ITERATIONS)
