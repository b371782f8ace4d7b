"""Initial parameters: several kinds of partition, a short batched EM from them, and the best."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._backend.arrays import cast, get_device, get_namespace, one_hot, sum_last_axis, zeros
from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from ..._backend.random import RandomGenerator
from ..._covariance.base import CovarianceStructure
from ..._kernels.products import matmul
from ..data.dataset import ArrayTuple
from ..em.factor_analysis import FactorAnalysisFamily
from ..em.family import ComponentFamily
from ..em.loop import run_em
from ..em.parameters import MixtureParameters, get_min_responsibility
from ..em.problem import EMProblem, EMState
from ..em.regularization import VarianceScales
from .cluster_statistics import ClusterStatistics
from .kmeans import WeightedPoints
from .subsample import Subsample

INIT_METHODS = ("auto", "k-means++", "random")

_MAX_MODELS = 32
# The multiplications that one iteration may cost, summed over all candidate models.
_MULTIPLICATION_BUDGET = 4e6
_SHORT_RUN_ITERATIONS = 12
_MAX_OVERCLUSTER_RANK = 6
_ISOTROPIC_RIDGE_FRACTION = 0.3


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Finds initial parameters on a subsample. Its methods synchronize the device.

    Distances are in standardized units, or in the data's own if `shrinkage_target` is "isotropic".
    """

    subsample: Subsample
    quantization_variance: Array
    input_eps: float
    shrinkage_target: str

    def compute_scales(self, labels: Array, n_clusters: int) -> VarianceScales:
        """The variance scales of the last partition in `labels` (n_models, n_samples)."""
        clusters = ClusterStatistics(self.subsample, labels[-1, :], n_clusters)
        return clusters.compute_scales(self.quantization_variance, self.input_eps)

    def find_best_start[C: CovarianceStructure](
        self, family: ComponentFamily[C], n_components: int, method: str
    ) -> MixtureParameters[C]:
        """The best model after a short EM from as many partitions as the budget allows.

        `method` is one of `INIT_METHODS`, of which only "auto" tries more than one partition.
        """
        subsample = self.subsample
        n_samples, dim = subsample.x.shape
        # A responsibility costs about 100 multiplications, and missing values quadruple the total.
        model_cost = n_samples * n_components * (dim * (family.rank + 2) + 100)
        if subsample.observed is not None:
            model_cost *= 4
        n_models = min(_MAX_MODELS, int(_MULTIPLICATION_BUDGET / model_cost))
        if method == "random":
            labels = self._build_points().run_kmeans(1, n_components, "random")
        elif method == "auto" and n_models > 1 and subsample.n_unique > n_components:
            labels = self._generate_diverse_labels(n_models, n_components, family.rank)
        else:
            labels = self.overcluster_and_prune(1, n_components, family.rank)
        n_models = labels.shape[0]

        ridge_fraction = self._get_ridge_fraction(family, n_components)
        if n_models > 1:
            # The usual ridge would hide low-variance clusters, and so change which model is best.
            ridge_fraction /= 50
        problem, parameters = self._fit_labels(family, n_components, labels, ridge_fraction)
        while n_models > 1:
            tol = 0.1 / problem.total_weight
            state = run_em(problem, parameters, _SHORT_RUN_ITERATIONS, tol).state
            n_models = max(1, n_models // 4)
            ranking = self._rank_models(state, n_components, family.rank, ridge_fraction)
            parameters = state.parameters.select_models(ranking[:n_models], n_components)
        return parameters

    def _rank_models(
        self, state: EMState[Any], n_components: int, rank: int, ridge_fraction: float
    ) -> Array:
        """Host indices of the models in `state`, from the highest objective to the lowest."""
        subsample, dim = self.subsample, self.subsample.x.shape[1]
        weights = np.exp(to_host(state.parameters.log_weights)).reshape(-1, n_components)
        # A component with too few samples gains by collapsing onto the ridge. Subtract that gain.
        component_sizes = weights * subsample.column_statistics.n_effective_samples
        is_undersized = component_sizes <= 2 * min(rank + 1, dim)
        collapsed_weight = (weights * is_undersized).sum(1) * subsample.total_weight
        collapse_gain = collapsed_weight * dim * max(0, -math.log(ridge_fraction)) / 2
        scores = to_host(state.model_objectives) - collapse_gain
        # Models at the same optimum must tie, so that rounding does not decide their order.
        quantized_deficit = np.floor(20 * (scores.max() - scores))
        return np.argsort(quantized_deficit, stable=True)

    def overcluster_and_prune(
        self, n_models: int, n_components: int, rank: int, initial_means: Array = None
    ) -> Array:
        """Labels (n_models, n_samples) from fitting extra low-rank components and pruning them.

        k-means alone splits elongated clusters and joins nearby ones, which EM never undoes. With
        extra components every cluster gets one, and the likelihood shows which are redundant.
        `initial_means` (m, dim), from a smaller mixture, may serve as the first seeds.
        """
        subsample, n_clusters = self.subsample, 2 * n_components + 1
        initial_centers = None if initial_means is None else self._standardize(initial_means)
        labels = self._build_points().run_kmeans(n_models, n_clusters, "farthest", initial_centers)
        rank = min(rank, _MAX_OVERCLUSTER_RANK, subsample.x.shape[1] - 1)
        family = FactorAnalysisFamily(rank, self.shrinkage_target)
        # Each stage is a number of iterations, and the number of clusters to keep after them.
        n_intermediate = (n_clusters + 2 * n_components) // 3
        if family.is_isotropic:
            # In the data's own units, a large ridge keeps low-variance columns from deciding the
            # partition. It needs more iterations.
            ridge_fraction = _ISOTROPIC_RIDGE_FRACTION
            stages = [(6, n_intermediate), (6, n_components), (5, n_components)]
        else:
            ridge_fraction = self._get_ridge_fraction(family, n_clusters)
            stages = [(3, n_intermediate), (1, n_components)]
        problem, parameters = self._fit_labels(family, n_clusters, labels, ridge_fraction)
        for n_iterations, n_kept in stages:
            problem = dataclasses.replace(problem, n_components=n_clusters)
            parameters = problem.run_iterations(parameters, n_iterations)
            if n_kept < n_clusters:
                log_joint = subsample.compute_log_joint(parameters, n_clusters, problem.ridge)
                parameters = _prune_components(parameters, log_joint, subsample.weights, n_kept)
                n_clusters = n_kept
        return subsample.predict_labels(parameters, n_components)

    def _generate_diverse_labels(self, n_models: int, n_components: int, rank: int) -> Array:
        """Labels (n_models, n_samples) by several methods, since none is best on all data."""
        points = self._build_points()
        xp, n_samples = get_namespace(points.x), points.x.shape[0]
        partitions = []
        if n_whitened := 3 * n_models // 8:
            partitions.append(points.whiten().run_kmeans(n_whitened, n_components, "k-means++"))
        if n_unwhitened := n_models // 8:
            partitions.append(points.run_kmeans(n_unwhitened, n_components, "k-means++"))
        if n_random := n_models // 4:
            uniform_weights = xp.ones(
                (n_random, n_components), dtype=points.x.dtype, device=get_device(points.x)
            )
            partitions.append(points.generator.choice(uniform_weights, n_samples))
            # k-means cannot separate a small, dense cluster that lies inside a broad one.
            is_in_ball = points.find_densest_ball(n_samples // (16 * n_components) + rank)
            other_labels = points.run_kmeans(1, n_components - 1, "k-means++")
            partitions.append(xp.where(is_in_ball, n_components - 1, other_labels))
        n_remaining = n_models - sum(labels.shape[0] for labels in partitions)
        partitions.append(self.overcluster_and_prune(n_remaining, n_components, rank))
        return xp.concat([cast(labels, partitions[-1].dtype) for labels in partitions])

    def _get_ridge_fraction(self, family: ComponentFamily[Any], n_components: int) -> float:
        """The ridge as a fraction of the shrinkage target, for a shrinkage of 1 + rank."""
        shrinkage = min(family.rank, _MAX_OVERCLUSTER_RANK) + 1
        return shrinkage * n_components / self.subsample.total_weight

    def _fit_labels[C: CovarianceStructure](
        self, family: ComponentFamily[C], n_components: int, labels: Array, ridge_fraction: float
    ) -> tuple[EMProblem[C], MixtureParameters[C]]:
        """Build the subsample's EM problem, and fit a model to each partition in `labels`."""
        subsample = self.subsample
        scales = self.compute_scales(labels, n_components)
        ridge = scales.compute_ridge(ridge_fraction, self.shrinkage_target)
        problem = subsample.build_problem(family, n_components, scales.floor, ridge)
        return problem, initialize_from_labels(problem, labels, subsample, scales.within_cluster)

    def _standardize(self, x: Array) -> Array:
        """Center `x` (..., dim), and scale its columns unless the target is isotropic."""
        with_std = self.shrinkage_target != "isotropic"
        return self.subsample.column_statistics.standardize(x, with_std=with_std)

    def _build_points(self) -> WeightedPoints:
        """The subsample in the units in which k-means measures distance."""
        subsample = self.subsample
        return WeightedPoints(
            self._standardize(subsample.x),
            subsample.observed,
            subsample.weights,
            subsample.generator,
        )


def initialize_from_labels[C: CovarianceStructure](
    problem: EMProblem[C], labels: Array, subsample: Subsample, variance: Array
) -> MixtureParameters[C]:
    """Fit one component to each cluster of `labels` (n_models or 1, n_samples).

    The labels refer to the rows of `problem.dataset`. `subsample` supplies the column statistics
    and the generator, and `variance` (dim,) is the initial scale of the covariances.
    """
    column_statistics = subsample.column_statistics
    dataset = copy.copy(problem.dataset)
    xp, n_samples = get_namespace(dataset.like), dataset.n_samples
    membership = one_hot(labels.mT, problem.n_components, dataset.like)
    membership = membership + get_min_responsibility(dataset.like)
    if dataset.weights is not None:
        membership = membership * xp.reshape(dataset.weights, (n_samples, -1, 1))
    dataset.weights = xp.reshape(membership, (n_samples, -1))

    def sum_block(x: Array, weights: Array) -> ArrayTuple:
        centered = column_statistics.standardize(x, with_std=False)
        return matmul(weights.mT, centered), xp.sum(weights, axis=0)

    sums, cluster_weights = dataset.sum_blocks(sum_block, dataset.get_block_rows(dataset.dim, 16))
    means = column_statistics.mean + sums / cluster_weights[:, None]
    # Each component is a one-component model, whose sample weights select its cluster.
    per_cluster = dataclasses.replace(problem, n_components=1, dataset=dataset)
    # Only the last M-step pools what the components share, and normalizes their weights.
    m_step_problems = [per_cluster] * (problem.family.n_initial_m_steps - 1) + [problem]
    return fit_fixed_clusters(
        per_cluster.run_e_step, m_step_problems, means, variance, subsample.generator
    )


def fit_fixed_clusters[C: CovarianceStructure](
    run_hard_e_step: Callable[[MixtureParameters[C]], EMState[C]],
    m_step_problems: Sequence[EMProblem[C]],
    means: Array,
    variance: Array,
    generator: RandomGenerator,
) -> MixtureParameters[C]:
    """Fit components to a fixed partition, with one M-step from each of `m_step_problems`.

    `run_hard_e_step` must assign every sample to its own cluster. The components start at `means`
    (n_components, dim), with covariances of the scale `variance` (dim,).
    """
    n_components = means.shape[0]
    covariance = m_step_problems[0].family.initialize_covariance(variance, n_components, generator)
    parameters = MixtureParameters(zeros((n_components,), means), means, covariance)
    for problem in m_step_problems:
        parameters = problem.run_m_step(run_hard_e_step(parameters))
    return parameters


def _prune_components(
    parameters: MixtureParameters[Any], log_joint: Array, weights: Array, n_kept: int
) -> MixtureParameters[Any]:
    """Reduce each model to `n_kept` components, greedily dropping the one that adds least.

    `log_joint` is (n_models, n_components, n_samples) and `weights` is (n_samples,). Dropping a
    component costs its margin over the second best on the samples where it is best.
    Synchronizes the device.
    """
    xp = get_namespace(log_joint)
    n_models, n_components, _ = log_joint.shape
    dropped = zeros((n_models, n_components), log_joint)
    for _ in range(n_components - n_kept):
        remaining = xp.where(dropped[..., None] > 0, -math.inf, log_joint)
        best = xp.max(remaining, axis=1, keepdims=True)
        is_best = remaining == best
        second_best = xp.max(xp.where(is_best, -math.inf, remaining), axis=1, keepdims=True)
        costs = sum_last_axis(xp.where(is_best, (best - second_best) * weights, 0.0))
        costs = xp.where(dropped > 0, math.inf, costs)
        dropped = dropped + one_hot(xp.argmin(costs, axis=1), n_components, log_joint)
    kept_indices = np.flatnonzero(to_host(dropped) == 0)
    return parameters.select_components(kept_indices).normalize_weights(n_kept)
