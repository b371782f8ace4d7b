"""A partition into many clusters: k-means with extra clusters, then merges of the most similar."""

import functools
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import cast, from_host, get_namespace, take, zeros
from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from ..._backend.parallel.executor import split_range
from ..._backend.parallel.grouping import sum_by_label, take_index_batch
from ..._backend.reductions import top_k_indices
from ..._kernels.products import matmul
from ..._kernels.rowwise import squared_norm
from ..data.dataset import ArrayTuple, Dataset, InMemoryDataset
from ..data.pca import compute_principal_axes
from .kmeans import LloydResult, PointSet, WeightedPoints
from .subsample import Subsample

_N_PRINCIPAL_AXES = 24
_N_SUBSPACE_ITERATIONS = 2
_SAMPLES_PER_CLUSTER = 16
_MIN_SUBSAMPLE_SIZE = 2**14
_N_SEEDING_ROUNDS = 8
_N_LLOYD_ITERATIONS = 2
_N_MERGE_NEIGHBORS = 5  # Including the cluster itself.


class _ClusterSummary(NamedTuple):
    """The center, weight and inertia of each cluster."""

    centers: Array
    """(n_clusters, dim), on the data's device."""
    weights: Array
    """(n_clusters,), on the host. All are positive."""
    inertias: Array
    """The weighted sum of squared distances from each center, (n_clusters,), on the host."""


def cluster_and_merge(
    dataset: Dataset, subsample: Subsample, n_clusters: int, method: str, shrinkage_target: str
) -> Array:
    """Partition `dataset` into `n_clusters`, and return a host label for every row.

    `method` is one of `INIT_METHODS`. Columns are standardized unless `shrinkage_target` is
    "isotropic". High-dimensional data without missing values are first projected onto the
    principal axes of `subsample`.
    """
    column_statistics, generator = subsample.column_statistics, subsample.generator
    standardize = functools.partial(
        column_statistics.standardize, with_std=shrinkage_target != "isotropic"
    )
    axes = None
    if dataset.dim > 1.5 * _N_PRINCIPAL_AXES and not column_statistics.has_missing:
        standardized = InMemoryDataset(standardize(subsample.x), subsample.weights)
        mean = zeros((dataset.dim,), subsample.x)
        column_scale = get_namespace(mean).ones_like(mean)
        _, axes = compute_principal_axes(
            standardized, mean, column_scale, _N_PRINCIPAL_AXES, generator, _N_SUBSPACE_ITERATIONS
        )

    def build_points(x: Array, weights: Array) -> WeightedPoints:
        observed = cast(x == x, x.dtype) if column_statistics.has_missing else None
        coordinates = standardize(x) if axes is None else matmul(standardize(x), axes.mT)
        return WeightedPoints(coordinates, observed, weights, generator)

    n_points = max(_SAMPLES_PER_CLUSTER * n_clusters, _MIN_SUBSAMPLE_SIZE)
    points = build_points(*dataset.draw_subsample(n_points, generator))
    seeds = _draw_extra_seeds(points, n_clusters, method)
    clusters = _read_cluster_summary(points, points.run_lloyd(seeds, _N_LLOYD_ITERATIONS))
    while clusters.weights.shape[0] > n_clusters:
        clusters = _merge_closest_pairs(clusters, n_clusters)
    centers = points.run_lloyd(clusters.centers, _N_LLOYD_ITERATIONS).centers

    def label_block(x: Array, weights: Array) -> ArrayTuple:
        labels = build_points(x, weights).find_nearest_centers(centers).labels
        return ([to_host(labels)],)  # Summing lists concatenates them.

    (block_labels,) = dataset.sum_blocks(label_block, dataset.get_block_rows(dataset.dim, 16))
    return np.concatenate(block_labels)


def read_nearest_neighbors(centers: Array, n_neighbors: int) -> Array:
    """Host indices (n_clusters, n_neighbors) of the centers nearest to each, itself included."""
    blocks = PointSet(centers, observed=None).iterate_relative_distances(centers)
    # Copy each result, since a view would keep the block's full sort order in memory.
    return np.concatenate([to_host(top_k_indices(-block, n_neighbors)).copy() for block in blocks])


def _draw_extra_seeds(points: WeightedPoints, n_clusters: int, method: str) -> Array:
    """Draw 3 × `n_clusters` seeds, or only the first third if `method` is "random".

    The first third are drawn by weight, and so follow the density. The others are drawn by
    k-means++ in a few rounds, and so miss fewer clusters.
    """
    xp, generator = get_namespace(points.x), points.generator
    seeds = take(points.x, generator.choice(points.weights, n_clusters), 0)
    if method == "random":
        return seeds
    seed_batches = [seeds]
    min_distances = points.find_nearest_centers(seeds).squared_distances
    for batch in split_range(2 * n_clusters, 2 * n_clusters // _N_SEEDING_ROUNDS):
        indices = generator.choice(points.weights * min_distances, batch.stop - batch.start)
        seed_batches.append(take(points.x, indices, 0))
        distances = points.find_nearest_centers(seed_batches[-1]).squared_distances
        min_distances = xp.minimum(min_distances, distances)
    return xp.concat(seed_batches)


def _read_cluster_summary(points: WeightedPoints, result: LloydResult) -> _ClusterSummary:
    """Summarize the clusters of `result`, with their weights and inertias on the host."""
    centers, column_weights, (labels, distances) = result
    xp = get_namespace(centers)
    # A negligible extra weight keeps the merge costs of an empty cluster finite.
    weights = xp.mean(column_weights, axis=1) + 1e-9 * xp.max(points.weights)
    weighted_distances = to_host(points.weights * distances)
    inertias = np.bincount(to_host(labels), weighted_distances, minlength=centers.shape[0])
    return _ClusterSummary(centers, to_host(weights), inertias)


def _merge_closest_pairs(clusters: _ClusterSummary, min_clusters: int) -> _ClusterSummary:
    """Merge disjoint pairs of neighboring clusters, leaving at least `min_clusters`.

    Pairs are taken in order of the likelihood that merging loses, as spherical Gaussians.
    Synchronizes the device, and modifies `clusters.inertias`.
    """
    centers, weights, inertias = clusters
    neighbors = read_nearest_neighbors(centers, _N_MERGE_NEIGHBORS)
    # Direct differences give both orders of a pair exactly the same cost.
    offsets = take_index_batch(centers, neighbors) - centers[:, None, :]
    added_inertias = to_host(squared_norm(offsets)) / (
        1 / weights[:, None] + 1 / weights[neighbors]
    )
    # A cluster of one point has no inertia, so each pair gets a fraction of the mean as a prior.
    pair_inertias = inertias[:, None] + inertias[neighbors] + (inertias.mean() or 1) / 5
    costs = (weights[:, None] + weights[neighbors]) * np.log1p(added_inertias / pair_inertias)
    labels = np.arange(weights.size)
    costs[neighbors == labels[:, None]] = np.inf

    is_merged = np.zeros(weights.size, bool)
    for first in np.argsort(costs.min(axis=1), stable=True)[: weights.size - min_clusters]:
        best_neighbor = costs[first].argmin()
        second = neighbors[first, best_neighbor]
        if not is_merged[first] and not is_merged[second]:
            labels[second] = first
            is_merged[[first, second]] = True
            inertias[first] += added_inertias[first, best_neighbor]

    merged_weights = np.bincount(labels, weights)
    fractions = from_host(weights / merged_weights[labels], centers, centers.dtype)
    remaining = np.unique(labels)
    return _ClusterSummary(
        sum_by_label(labels, centers * fractions[:, None]),
        merged_weights[remaining],
        np.bincount(labels, inertias)[remaining],
    )
