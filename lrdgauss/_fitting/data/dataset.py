"""Weighted samples that are processed one block at a time, wherever they are stored."""

import abc
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from ..._backend.arrays import DType, cast, get_device, get_namespace, take, upcast
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar
from ..._backend.parallel.executor import (
    get_device_block_size,
    is_threadable,
    parallel_map,
    parallel_sum,
    split_range,
)
from ..._backend.random import RandomGenerator

type ArrayTuple = tuple[Any, ...]
type BlockStatistic = Callable[..., ArrayTuple]
type BlockTransform = Callable[[Array], Array]

# A transformed dataset of up to this many blocks is stored, instead of recomputed on every pass.
_MAX_CACHED_BLOCKS = 64


def get_empty_block(array: Array) -> Array:
    """Return an in-memory (0, 0) array with the backend, device and dtype of `array`'s blocks."""
    if not compat.is_dask_array(array):
        return array[:0, :0]
    from dask.array.utils import meta_from_array

    return meta_from_array(array)


def make_unit_weights(n_samples: int, like: Array) -> Array:
    """Create `n_samples` weights of 1, with the backend, device and dtype of `like`."""
    return get_namespace(like).ones((n_samples,), dtype=like.dtype, device=get_device(like))


class Dataset(abc.ABC):
    """An `array` (n_samples, dim) of any real dtype, with optional sample `weights`.

    `weights` is in working precision: (n_samples,), (n_samples, n_models), or None for all ones.
    `like` is an empty array in working precision, on the device that does the computation.
    """

    def __init__(self, array: Array, weights: Array, like: Array) -> None:
        self.array = array
        self.weights = weights
        self.like = like
        self.dim = int(array.shape[1])

    @property
    def n_samples(self) -> int:
        """The number of rows."""
        return int(self.array.shape[0])

    @abc.abstractmethod
    def sum_blocks(
        self,
        statistic: BlockStatistic,
        block_rows: int,
        threaded: bool = True,
        *row_metadata: Array,
        dtype: DType = None,
    ) -> ArrayTuple:
        """Sum `statistic(x, weights, *row_metadata)` over blocks of at most `block_rows` rows.

        Each block `x` is cast to `dtype`, by default the working dtype. Each item of `row_metadata`
        is a host array with one entry per sample, and is sliced like `x`. If `threaded`, the blocks
        may run on several threads.
        """

    @abc.abstractmethod
    def map_blocks(
        self,
        function: BlockTransform,
        block_rows: int,
        n_outputs: int,
        dtype: object,
        threaded: bool = False,
    ) -> Array:
        """Concatenate `function(x)` over blocks `x` of at most `block_rows` rows.

        The result is (n_samples, n_outputs), and is lazy if `array` is. `dtype` declares the dtype
        that `function` returns.
        """

    @abc.abstractmethod
    def transform(self, function: BlockTransform, n_outputs: int) -> Dataset:
        """Return a dataset of the `n_outputs` columns of `function(x)`, using bounded memory.

        `function` receives blocks in working precision. The sample weights are unchanged.
        """

    @abc.abstractmethod
    def _gather_rows(self, indices: Array) -> Array:
        """Load the rows at the ascending `indices` into memory, in working precision."""

    def get_block_rows(self, elements_per_row: int, min_rows: int = 1) -> int:
        """Return how many rows of `elements_per_row` elements fill a block, at least `min_rows`."""
        return max(get_device_block_size(self.like) // max(1, elements_per_row), min_rows)

    def read_n_positive_weights(self) -> int:
        """Read the number of samples with positive weight."""
        if self.weights is None:
            return self.n_samples
        return int(read_scalar(get_namespace(self.like).count_nonzero(self.weights), 0))

    def read_mean_weight(self) -> float:
        """Read the mean of the positive weights."""
        if self.weights is None:
            return 1.0
        total_weight = read_scalar(get_namespace(self.like).sum(self.weights), 0)
        return total_weight / self.read_n_positive_weights()

    def compute_unit_weight(self) -> float:
        """Compute the weight that counts as one sample, synchronizing the device.

        It is 1, or the mean positive weight if that is smaller.
        """
        return min(1.0, self.read_mean_weight())

    def gather(self, indices: Array = None) -> tuple[Array, Array]:
        """Return the samples at ascending host `indices`, by default all, and their weights.

        Both are in memory and in working precision.
        """
        if indices is None:
            indices = np.arange(self.n_samples)
        x = self._gather_rows(indices)
        if self.weights is None:
            return x, make_unit_weights(x.shape[0], x)
        return x, take(self.weights, indices, 0)

    def draw_subsample(self, max_samples: int, generator: RandomGenerator) -> tuple[Array, Array]:
        """Draw at most `max_samples` samples, and weights that sum to the dataset's total weight.

        Both are in memory and in working precision.
        """
        if self.n_samples <= max_samples:
            return self.gather()
        xp = get_namespace(self.like)
        # Stratified sampling: one draw from each of `max_samples` strata of equal weight.
        strata = xp.arange(max_samples, device=get_device(self.like))
        levels = (cast(strata, self.like.dtype) + generator.uniform((max_samples,))) / max_samples
        if self.weights is None:
            total_weight = self.n_samples
            indices = cast(levels * self.n_samples, strata.dtype)
        else:
            cumulative_weights = xp.cumulative_sum(self.weights)
            total_weight = cumulative_weights[-1]
            indices = xp.searchsorted(cumulative_weights, levels * total_weight)
        indices = xp.where(indices < self.n_samples, indices, self.n_samples - 1)
        weights = make_unit_weights(max_samples, self.like) * (total_weight / max_samples)
        return self._gather_rows(indices), weights


def concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    """Copy small `datasets` into a single in-memory dataset in working precision."""
    xp = get_namespace(datasets[0].like)
    arrays, weights = zip(*(dataset.gather() for dataset in datasets), strict=True)
    return InMemoryDataset(xp.concat(arrays), xp.concat(weights))


class InMemoryDataset(Dataset):
    """A dataset in an array or a memory map.

    If `block_transform` is given, it is applied in working precision to every block that is read.
    """

    def __init__(
        self, array: Array, weights: Array = None, block_transform: BlockTransform | None = None
    ) -> None:
        super().__init__(array, weights, upcast(array[:0, :0]))
        self._block_transform = block_transform

    def _transform_block(self, block: Array) -> Array:
        """Apply the block transform, if any, to `block`, a set of rows of `array`."""
        return block if self._block_transform is None else self._block_transform(upcast(block))

    def _get_block_slices(self, block_rows: int) -> list[slice]:
        """Split the rows into slices of at most `block_rows` rows."""
        if self._block_transform is not None:
            # The transform's input can have more columns than its output, and must also fit.
            block_rows = min(block_rows, self.get_block_rows(self.array.shape[1], min_rows=16))
        return split_range(self.n_samples, block_rows)

    def sum_blocks(
        self,
        statistic: BlockStatistic,
        block_rows: int,
        threaded: bool = True,
        *row_metadata: Array,
        dtype: DType = None,
    ) -> ArrayTuple:
        block_dtype = self.like.dtype if dtype is None else dtype

        def evaluate_block(block_slice: slice) -> ArrayTuple:
            x = cast(self._transform_block(self.array[block_slice, :]), block_dtype)
            if self.weights is None:
                weights = make_unit_weights(x.shape[0], self.like)
            else:
                weights = self.weights[block_slice, ...]
            return statistic(x, weights, *(metadata[block_slice] for metadata in row_metadata))

        threaded = threaded and is_threadable(self.like)
        return tuple(parallel_sum(evaluate_block, self._get_block_slices(block_rows), threaded))

    def map_blocks(
        self,
        function: BlockTransform,
        block_rows: int,
        n_outputs: int,
        dtype: object,
        threaded: bool = False,
    ) -> Array:
        def evaluate_block(block_slice: slice) -> Array:
            return function(self._transform_block(self.array[block_slice, :]))

        threaded = threaded and is_threadable(self.like)
        block_results = parallel_map(evaluate_block, self._get_block_slices(block_rows), threaded)
        return get_namespace(self.like).concat(block_results, axis=0)

    def transform(self, function: BlockTransform, n_outputs: int) -> Dataset:
        lazy_dataset = InMemoryDataset(
            self.array, self.weights, lambda block: function(self._transform_block(block))
        )
        lazy_dataset.dim = n_outputs
        if self.n_samples * n_outputs > _MAX_CACHED_BLOCKS * get_device_block_size(self.like):
            return lazy_dataset
        transformed = lazy_dataset.map_blocks(
            upcast, self.n_samples, n_outputs, self.like.dtype, threaded=True
        )
        return InMemoryDataset(transformed, self.weights)

    def _gather_rows(self, indices: Array) -> Array:
        # NumPy's `take` would first copy all of a strided or column-major array.
        is_numpy = isinstance(self.array, np.ndarray)
        selected = self.array[indices] if is_numpy else take(self.array, indices, 0)
        return upcast(self._transform_block(selected))
