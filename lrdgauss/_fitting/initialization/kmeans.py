"""k-means and related distance computations, on the device that holds the data."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._backend.arrays import (
    cast,
    clip_min,
    concat_batched,
    get_namespace,
    one_hot,
    sum_last_axis,
    take,
    take_rows,
    zeros,
)
from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from ..._backend.parallel.executor import get_device_block_size, split_range
from ..._backend.parallel.grouping import sum_by_label
from ..._backend.random import RandomGenerator
from ..._kernels.products import folded_matmul, transform_rows
from ..._kernels.rowwise import squared_norm

_N_LLOYD_ITERATIONS = 3
_N_REFERENCE_POINTS = 128


class NearestCenters(NamedTuple):
    """Each point's nearest center. Both fields are (..., n_samples)."""

    labels: Array
    squared_distances: Array


class LloydResult(NamedTuple):
    """The last of Lloyd's iterations."""

    centers: Array
    """The updated centers, (..., n_clusters, dim)."""
    cluster_weights: Array
    """The weight behind each center: (..., n_clusters, 1), or per column with missing values."""
    assignment: NearestCenters
    """The assignment from which the centers were updated."""


@dataclasses.dataclass(frozen=True)
class PointSet:
    """Points `x` (n_samples, dim), which should be centered so that distances are accurate."""

    x: Array
    observed: Array
    """None, or 1 for each observed entry. Missing values are 0 in `x`, and add no distance."""

    @functools.cached_property
    def squared_norms(self) -> Array:
        """The squared norm of each point, (n_samples,)."""
        return squared_norm(self.x)

    def iterate_relative_distances(
        self, centers: Array, block_rows: int | None = None
    ) -> Iterator[Array]:
        """Yield ‖x − c‖² − ‖x‖² for each block of points, as (..., block_rows, n_clusters).

        `centers` is (..., n_clusters, dim). The omitted ‖x‖² does not affect which center is
        nearest, and adding it would cost another pass. By default each result fills one block.
        """
        if block_rows is None:
            block_rows = max(get_device_block_size(self.x) // math.prod(centers.shape[:-1]), 64)
        coefficients, squares = -2 * centers, centers**2
        center_norms = sum_last_axis(squares)[..., None, :]
        for rows in split_range(self.x.shape[0], block_rows):
            distances = transform_rows(coefficients, self.x[rows, :])
            if self.observed is None:
                distances += center_norms
            else:
                distances += transform_rows(squares, self.observed[rows, :])
            yield distances

    def compute_squared_distances(self, centers: Array) -> Array:
        """Squared distances (..., n_clusters, n_samples) from `centers` (..., n_clusters, dim).

        A distance near 0 may come out slightly negative.
        """
        (distances,) = self.iterate_relative_distances(centers, block_rows=self.x.shape[0])
        return distances.mT + self.squared_norms

    def find_nearest_centers(self, centers: Array) -> NearestCenters:
        """Find each point's nearest of `centers` (..., n_clusters, dim)."""
        xp = get_namespace(centers)
        labels, min_distances = [], []
        for distances in self.iterate_relative_distances(centers):
            nearest = xp.argmin(distances, axis=-1, keepdims=True)
            labels.append(nearest[..., 0])
            min_distances.append(xp.take_along_axis(distances, nearest, axis=-1)[..., 0])
        squared_distances = xp.concat(min_distances, axis=-1) + self.squared_norms
        return NearestCenters(xp.concat(labels, axis=-1), clip_min(squared_distances, 0.0))


@dataclasses.dataclass(frozen=True)
class WeightedPoints(PointSet):
    """Points with `weights` (n_samples,), and a generator with which to draw from them."""

    weights: Array
    generator: RandomGenerator

    def run_kmeans(
        self, n_models: int, n_clusters: int, seeding: str, initial_centers: Array = None
    ) -> Array:
        """Labels (n_models, n_samples) from `n_models` independently seeded k-means clusterings.

        `seeding` is "random" (distinct points drawn by weight), "k-means++", or "farthest"
        (k-means++, except that the last seed is the farthest point, whatever its weight).
        If `n_models` is 1, `initial_centers` (m, dim) may supply the first m seeds.
        """
        seeds = self._seed_centers(n_models, n_clusters, seeding, initial_centers)
        return self.find_nearest_centers(self.run_lloyd(seeds, _N_LLOYD_ITERATIONS).centers).labels

    def run_lloyd(self, centers: Array, n_iterations: int) -> LloydResult:
        """Run at least one of Lloyd's iterations from `centers`. An empty cluster keeps its center.

        `centers` is a batch (n_models, n_clusters, dim) of a few clusters each, or
        (n_clusters, dim) for any number of clusters. The second form synchronizes the device.
        """
        xp = get_namespace(centers)
        for _ in range(n_iterations):
            assignment = self.find_nearest_centers(centers)
            sums, cluster_weights = self._sum_by_cluster(assignment.labels, centers.shape[-2])
            centers = xp.where(cluster_weights > 0, sums / cluster_weights, centers)
        return LloydResult(centers, cluster_weights, assignment)

    def _sum_by_cluster(self, labels: Array, n_clusters: int) -> list[Array]:
        """Each cluster's weighted sum of points, and its observed weight, as (..., n_clusters, m).

        A batch of `labels` (n_models, n_samples) uses a one-hot product, which stays on the device.
        Labels (n_samples,) are grouped on the host, at a cost that is independent of `n_clusters`.
        """
        xp, x = get_namespace(self.x), self.x
        mask = xp.ones_like(x[:, :1]) if self.observed is None else self.observed
        if labels.ndim > 1:
            membership = one_hot(labels, n_clusters, x).mT * self.weights
            return [folded_matmul(membership, array) for array in (x, mask)]
        # Append a row of zeros to every cluster, so that an empty one has a sum too.
        padded_labels = np.append(to_host(labels), np.arange(n_clusters))
        padded_terms = tuple(
            xp.concat([array * self.weights[:, None], zeros((n_clusters, array.shape[1]), x)])
            for array in (x, mask)
        )
        return list(sum_by_label(padded_labels, padded_terms))

    def _seed_centers(
        self, n_models: int, n_clusters: int, seeding: str, initial_centers: Array
    ) -> Array:
        """Choose the seeds (n_models, n_clusters, dim) of `run_kmeans`, one at a time."""
        xp, x = get_namespace(self.x), self.x
        weights, generator = self.weights, self.generator

        def take_points(indices: Array) -> Array:
            return xp.reshape(take(x, xp.reshape(indices, (-1,)), 0), (n_models, -1, x.shape[1]))

        if initial_centers is None:
            seeds = [take_points(generator.choice(weights, n_models))]
        else:
            seeds = [initial_centers[None, ...]]
        # The squared distance from each point to its nearest seed, (n_models, 1, n_samples).
        min_distances = xp.min(self.compute_squared_distances(seeds[0]), axis=1, keepdims=True)
        min_distances = clip_min(min_distances, 0.0)
        for n_remaining in range(n_clusters - seeds[0].shape[1], 0, -1):
            if seeding == "farthest" and n_remaining == 1:
                indices = xp.argmax(min_distances, axis=-1)
            elif seeding == "random":
                is_distinct = min_distances[:, 0, :] > 1e-6 * self.squared_norms
                indices = generator.choice(cast(is_distinct, x.dtype) * weights, 1)
            else:
                n_candidates = 2 + int(math.log(n_clusters))
                indices = generator.choice(min_distances[:, 0, :] * weights, n_candidates)
            # Greedy k-means++: keep the candidate that gives the lowest inertia.
            candidates = take_points(indices)
            new_distances = xp.minimum(self.compute_squared_distances(candidates), min_distances)
            best = xp.argmin(new_distances @ weights, axis=1, keepdims=True)
            seeds.append(take_rows(candidates, best))
            min_distances = clip_min(take_rows(new_distances, best), 0.0)
        return concat_batched(seeds, -2)

    def whiten(self) -> WeightedPoints:
        """Transform the points to have equal variance along each of their principal axes."""
        scores, singular_values, _ = get_namespace(self.x).linalg.svd(self.x, full_matrices=False)
        is_significant = singular_values > 1e-4 * singular_values[0]
        whitened = scores * cast(is_significant, scores.dtype)
        return WeightedPoints(whitened, None, self.weights, self.generator)

    def find_densest_ball(self, n_members: int) -> Array:
        """A mask (1, n_samples) of the smallest ball that holds about `n_members` points.

        Only balls centered on some randomly drawn points are compared.
        """
        xp = get_namespace(self.x)
        distances = self.compute_squared_distances(self._draw_reference_points())
        radii = xp.sort(distances, stable=False)[:, min(n_members, self.x.shape[0] - 1)]
        best = xp.argmin(radii, keepdims=True)
        return take(distances, best, 0) <= take(radii, best, 0)

    def find_outliers(self) -> Array:
        """A mask (n_samples,) of the points over twice the median distance from their neighbors.

        At most a tenth of the points are marked.
        """
        xp, n_samples = get_namespace(self.x), self.x.shape[0]
        distances = self.compute_squared_distances(self._draw_reference_points())
        # Use the third nearest reference point, because the nearest may be the point itself.
        neighbor_distances = xp.sort(distances.mT, stable=False)[:, 2]
        sorted_distances = xp.sort(neighbor_distances, stable=False)
        median = sorted_distances[n_samples // 2]
        top_decile = sorted_distances[n_samples * 9 // 10]
        return (neighbor_distances > 4 * median) & (neighbor_distances > top_decile)

    def _draw_reference_points(self) -> Array:
        """Draw `_N_REFERENCE_POINTS` of the points by weight, with replacement."""
        return take(self.x, self.generator.choice(self.weights, _N_REFERENCE_POINTS), 0)
