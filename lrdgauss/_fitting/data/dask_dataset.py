"""A dataset in a Dask array. Dask schedules the in-memory implementation on each chunk."""

import functools
import math
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np

from ..._backend.arrays import DType, upcast
from ..._backend.autodiff import Array
from ..._backend.host_transfer import to_host
from ..._backend.tree_math import tree_add
from ..._backend.validation.arrays import as_real_array
from .dataset import (
    ArrayTuple,
    BlockStatistic,
    BlockTransform,
    Dataset,
    InMemoryDataset,
    get_empty_block,
)

# The number of partial sums that each task of the tree reduction adds.
_FAN_IN = 8


class _Chunk(NamedTuple):
    """The delayed value of the rows `start:stop` of a Dask array."""

    delayed: Any
    start: int
    stop: int


class DaskDataset(Dataset):
    """A Dask `array`, rechunked if necessary so that every chunk holds entire rows."""

    def __init__(self, array: Array, weights: Array = None) -> None:
        # Any chunk may be a masked array, whatever chunk type Dask has recorded.
        unmask_chunk = functools.partial(as_real_array, "X")
        empty_block = unmask_chunk(get_empty_block(array))
        array = array.map_blocks(unmask_chunk, meta=empty_block)
        if array.numblocks[1] > 1:
            array = array.rechunk({1: -1} if math.isnan(array.shape[0]) else {0: "auto", 1: -1})
        super().__init__(array, weights, upcast(empty_block))

    @property
    def n_samples(self) -> int:
        """The number of rows. Unknown chunk sizes cost a pass, which lazy scoring never needs."""
        if math.isnan(self.array.shape[0]):
            self.array = self.array.copy().compute_chunk_sizes()
        if not self.array.shape[0]:
            raise ValueError(f"X must have at least one row, got shape {self.array.shape}")
        return super().n_samples

    @functools.cached_property
    def _chunks(self) -> list[_Chunk]:
        """The chunks that have at least one row."""
        n_samples = self.n_samples  # This also resolves unknown chunk sizes.
        offsets = [0, *np.cumsum(self.array.chunks[0][:-1], dtype=int).tolist(), n_samples]
        chunks = zip(self.array.to_delayed().ravel(), offsets[:-1], offsets[1:], strict=True)
        return [_Chunk(delayed, start, stop) for delayed, start, stop in chunks if stop > start]

    def sum_blocks(
        self,
        statistic: BlockStatistic,
        block_rows: int,
        threaded: bool = True,
        *row_metadata: Array,
        dtype: DType = None,
    ) -> ArrayTuple:
        # One task holds the statistic and its model, so that they are sent to each worker once.
        shared_statistic = dask.delayed(_OpaqueStatistic(statistic), traverse=False)
        partial_sums = [
            dask.delayed(_sum_chunk)(
                shared_statistic,
                chunk.delayed,
                block_rows,
                dtype,
                None if self.weights is None else self.weights[chunk.start : chunk.stop],
                *(metadata[chunk.start : chunk.stop] for metadata in row_metadata),
            )
            for chunk in self._chunks
        ]
        while len(partial_sums) > 1:
            partial_sums = [
                dask.delayed(tree_add)(*partial_sums[start : start + _FAN_IN])
                for start in range(0, len(partial_sums), _FAN_IN)
            ]
        return tuple(partial_sums[0].compute())

    def map_blocks(
        self,
        function: BlockTransform,
        block_rows: int,
        n_outputs: int,
        dtype: object,
        threaded: bool = False,
    ) -> Array:
        return self.array.map_blocks(
            lambda chunk: InMemoryDataset(chunk).map_blocks(function, block_rows, n_outputs, dtype),
            chunks=(self.array.chunks[0], (n_outputs,)),
            meta=self.like.astype(dtype),
        )

    def transform(self, function: BlockTransform, n_outputs: int) -> Dataset:
        block_rows = self.get_block_rows(self.dim, min_rows=16)
        transformed = self.map_blocks(
            lambda block: function(upcast(block)), block_rows, n_outputs, self.like.dtype
        )
        return DaskDataset(transformed, self.weights)

    def _gather_rows(self, indices: Array) -> Array:
        indices = to_host(indices)
        selections = []
        for chunk in self._chunks:
            chunk_indices = indices[(indices >= chunk.start) & (indices < chunk.stop)]
            if chunk_indices.size:
                selections.append(chunk.delayed[chunk_indices - chunk.start])
        return upcast(np.concatenate(dask.compute(*selections)))


class _OpaqueStatistic:
    """A wrapper that stops Dask from traversing `statistic` in search of collections."""

    def __init__(self, statistic: BlockStatistic) -> None:
        self.statistic = statistic


def _sum_chunk(
    wrapper: _OpaqueStatistic,
    chunk: Array,
    block_rows: int,
    dtype: DType,
    weights: Array,
    *row_metadata: Array,
) -> ArrayTuple:
    """Sum `wrapper.statistic` over the blocks of one in-memory `chunk`."""
    threaded = False  # Dask already runs the chunks in parallel.
    return InMemoryDataset(chunk, weights).sum_blocks(
        wrapper.statistic, block_rows, threaded, *row_metadata, dtype=dtype
    )
