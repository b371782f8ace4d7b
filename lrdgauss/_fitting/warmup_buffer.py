"""The first batches of `partial_fit`, which are kept until a model can summarize them."""

import dataclasses

import numpy as np

from .._backend.arrays import cast, get_namespace
from .._backend.autodiff import Array
from .._backend.host_transfer import read_any, to_host
from .._backend.validation.arrays import as_float_arrays
from .._backend.validation.feature_names import FeatureNames, select_names
from .data.column_statistics import INFINITE_INPUT_MESSAGE
from .data.dataset import ArrayTuple, Dataset, concatenate_datasets

# A model of very few samples is degenerate, and its sampling error would bias all later updates.
_MAX_WARMUP_SAMPLES = 256
_MAX_WARMUP_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True)
class WarmupBuffer:
    """All batches so far, with the counts that decide whether they can be fitted."""

    batches: tuple[Dataset, ...] = ()
    n_samples: int = 0
    n_positive_weights: int = 0
    observed_columns: Array = False
    """A host mask of the columns that have an observed value in a row of positive weight."""

    def with_batch(self, batch: Dataset) -> WarmupBuffer:
        """Validate `batch` and append it, without copying it yet. Synchronizes the device."""

        def sum_observed_weight(x: Array, weights: Array) -> ArrayTuple:
            xp = get_namespace(x)
            if read_any(xp.isinf(x)):
                raise ValueError(INFINITE_INPUT_MESSAGE)
            return (weights @ cast(~xp.isnan(x), x.dtype),)

        if self.batches:
            # Raises if the backend or device has changed.
            as_float_arrays(self.batches[0].like, X=batch.like)
        (observed_weight,) = batch.sum_blocks(sum_observed_weight, batch.get_block_rows(batch.dim))
        return WarmupBuffer(
            batches=(*self.batches, batch),
            n_samples=self.n_samples + batch.n_samples,
            n_positive_weights=self.n_positive_weights + batch.read_n_positive_weights(),
            observed_columns=(to_host(observed_weight) > 0) | self.observed_columns,
        )

    def get_unmet_requirement(self, n_components: int, names: FeatureNames | None) -> str | None:
        """Describe what the batches lack for a fit of `n_components`, or return None."""
        if self.n_positive_weights < n_components:
            return (
                f"n_components={n_components} rows of positive weight, "
                f"got {self.n_positive_weights}"
            )
        if not self.observed_columns.all():
            indices = np.flatnonzero(~self.observed_columns)
            columns = list(select_names(names, indices) or indices.tolist())
            return f"an observed value in column(s) {columns}"
        return None

    def retain_if_needed(self, unmet_requirement: str | None) -> WarmupBuffer | None:
        """The buffer to keep for the next call, or None if a model can now replace it.

        The last batch is copied, so that the caller may reuse its array.
        """
        *earlier_batches, last_batch = self.batches
        dim = last_batch.dim
        max_samples = min(_MAX_WARMUP_SAMPLES, last_batch.get_block_rows(dim // 16))
        if unmet_requirement is None and self.n_samples > max_samples:
            return None
        if unmet_requirement and self.n_samples * dim > _MAX_WARMUP_ELEMENTS:
            raise ValueError(
                f"partial_fit keeps at most {_MAX_WARMUP_ELEMENTS:,} entries of X before its first "
                f"model, got {self.n_samples * dim:,}; it still needs {unmet_requirement}"
            )
        last_copy = concatenate_datasets([last_batch])
        return dataclasses.replace(self, batches=(*earlier_batches, last_copy))

    def to_dataset(self) -> Dataset:
        """Concatenate the batches. A single batch is not copied."""
        if len(self.batches) == 1:
            return self.batches[0]
        return concatenate_datasets(list(self.batches))
