"""The strategy for many components, in which no array has size n_samples × n_components."""

import functools

import numpy as np

from .._backend.arrays import indices_from_host, take
from .._backend.host_transfer import read_scalar, to_host
from .._covariance.base import CovarianceStructure
from .._distributions.mixture import Mixture
from .data.column_statistics import mask_empty_rows
from .em.candidates import MIN_CANDIDATES, CandidateSets
from .em.parameters import MixtureParameters
from .em.regularization import VarianceScales
from .em.truncated import TruncatedEMProblem
from .initialization.agglomerative import cluster_and_merge, read_nearest_neighbors
from .initialization.cluster_statistics import ClusterStatistics
from .initialization.initializer import fit_fixed_clusters, initialize_from_labels
from .initialization.subsample import Subsample
from .selection.cross_validation import Hyperparameters, Trial
from .selection.search import HyperparameterSearch
from .strategy import FitStrategy, Initialization

# The number of clusters on which the "auto" options are selected, and their total number of rows.
_N_PROXY_CLUSTERS = 24
_N_PROXY_SAMPLES = 2048


class TruncatedStrategy[C: CovarianceStructure](FitStrategy[C]):
    """Labels every sample, selects on a few proxy clusters, and converges by truncated EM."""

    candidates: CandidateSets
    """Each sample's label and each label's candidate components. Initializing replaces it."""

    def initialize(self, hyperparameters: Hyperparameters) -> Initialization[C]:
        self._assign_labels(hyperparameters)
        clusters = self._draw_proxy_clusters()
        scales = self.context.compute_cluster_scales(clusters)
        return Initialization(clusters.subsample, clusters, scales, parameters=None)

    def build_trial_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        subsample, clusters, scales, _ = initialization
        family = self.context.family.with_rank(hyperparameters.rank)
        ridge = hyperparameters.compute_ridge(scales, subsample.total_weight)
        problem = subsample.build_problem(family, clusters.n_clusters, scales.floor, ridge)
        labels = clusters.labels[None, :]
        return initialize_from_labels(problem, labels, subsample, scales.within_cluster)

    def reinitialize(
        self, initialization: Initialization[C], trial: Trial[C], search: HyperparameterSearch[C]
    ) -> tuple[Initialization[C], Trial[C]]:
        initial = self.context.initial_hyperparameters
        target = trial.hyperparameters.shrinkage_target
        if target != initial.shrinkage_target and isinstance(self.context.options.init, str):
            # Shrinkage cannot undo a partition made in the wrong units.
            self._assign_labels(initial._replace(shrinkage_target=target))
        return initialization, trial

    def build_parameters(
        self, hyperparameters: Hyperparameters, initialization: Initialization[C]
    ) -> MixtureParameters[C]:
        """Fit a component to each label, and make its nearest components its candidates."""
        context, statistics = self.context, self.context.column_statistics
        if isinstance(context.options.init, Mixture):
            return MixtureParameters.from_mixture(context.options.init, context.family)
        # Each mean starts at one sample of its cluster.
        member_indices = np.zeros(hyperparameters.n_components, int)
        member_indices[self.candidates.labels] = np.arange(context.dataset.n_samples)
        sorted_indices, inverse = np.unique(member_indices, return_inverse=True)
        members, _ = context.dataset.gather(sorted_indices)
        means = statistics.impute_mean(take(members, inverse, 0))

        problem = self.build_problem(hyperparameters, initialization.scales)
        # Missing values are first imputed from those rough means, which takes one more step.
        n_steps = problem.family.n_initial_m_steps + int(statistics.has_missing)
        parameters = fit_fixed_clusters(
            problem.run_hard_e_step,
            [problem] * n_steps,
            means,
            initialization.scales.within_cluster,
            context.subsample.generator,
        )
        with_std = hyperparameters.shrinkage_target != "isotropic"
        centers = statistics.standardize(parameters.mean, with_std)
        self.candidates.component_indices = read_nearest_neighbors(centers, MIN_CANDIDATES)
        return parameters

    def initialize_parameters(
        self, hyperparameters: Hyperparameters, use_pca: bool = True
    ) -> MixtureParameters[C]:
        context, init = self.context, self.context.options.init
        if not isinstance(init, Mixture):
            return self.build_parameters(hyperparameters, self.initialize(hyperparameters))
        self.candidates = CandidateSets.from_all_components(
            context.dataset.n_samples, hyperparameters.n_components, self._host_rng
        )
        return MixtureParameters.from_mixture(init, context.family)

    def build_problem(
        self, hyperparameters: Hyperparameters, scales: VarianceScales
    ) -> TruncatedEMProblem[C]:
        exact_problem = super().build_problem(hyperparameters, scales)
        return TruncatedEMProblem(**vars(exact_problem), candidates=self.candidates)

    @functools.cached_property
    def _host_rng(self) -> np.random.Generator:
        """A NumPy generator for drawing host indices, seeded from the fit's generator."""
        uniform = read_scalar(self.context.subsample.generator.uniform((1,))[0], 0)
        return np.random.default_rng(int(2**24 * uniform))

    def _assign_labels(self, hyperparameters: Hyperparameters) -> None:
        """Replace `candidates`, giving every sample an initial component."""
        context, init = self.context, self.context.options.init
        n_components, target = hyperparameters.n_components, hyperparameters.shrinkage_target
        if isinstance(init, Mixture):
            parameters = self.initialize_parameters(hyperparameters)
            scales = context.compute_marginal_scales(context.column_statistics)
            problem = self.build_problem(hyperparameters._replace(shrinkage=0.0), scales)
            # The E-step records each sample's most probable component in `candidates`.
            problem.run_e_step(problem.make_feasible(parameters))
            return
        if isinstance(init, str):
            labels = cluster_and_merge(context.dataset, context.inliers, n_components, init, target)
        else:
            labels = to_host(init)
        self.candidates = CandidateSets(n_components, labels, None, self._host_rng)

    def _draw_proxy_clusters(self) -> ClusterStatistics:
        """Draw a few clusters in proportion to their weight, and equally many rows of each."""
        dataset, statistics = self.context.dataset, self.context.column_statistics
        labels, rng = self.candidates.labels, self._host_rng
        host_weights = np.ones(labels.size) if dataset.weights is None else to_host(dataset.weights)
        cluster_weights = np.bincount(labels, host_weights)
        n_clusters = min(_N_PROXY_CLUSTERS, int(np.count_nonzero(cluster_weights)))
        probabilities = cluster_weights / cluster_weights.sum()
        proxy_labels = rng.choice(probabilities.size, n_clusters, replace=False, p=probabilities)
        proxy_labels.sort()

        cluster_rows = []
        for label in proxy_labels:
            members = np.flatnonzero((labels == label) & (host_weights > 0))
            cluster_rows.append(rng.permutation(members)[: _N_PROXY_SAMPLES // n_clusters])
        row_indices = np.sort(np.concatenate(cluster_rows))

        x, weights = dataset.gather(row_indices)
        weights = mask_empty_rows(x, weights) / statistics.unit_weight
        subsample = Subsample(x, weights, statistics, self.context.subsample.generator)
        cluster_indices = np.searchsorted(proxy_labels, labels[row_indices])
        return ClusterStatistics(subsample, indices_from_host(cluster_indices, x), n_clusters)
