"""Validation of the `X` and `sample_weight` arguments of an estimator."""

import math
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np
from sklearn.utils.validation import check_array, validate_data

from ..._backend.arrays import DType, cast, is_array
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_any
from ..._backend.validation.alignment import Labels, align_arguments, check_row_labels, get_labels
from ..._backend.validation.arrays import (
    as_float_arrays,
    as_real_array,
    check_finite,
    check_non_negative,
)
from ..._backend.validation.conversion import (
    as_frame,
    check_numeric_columns,
    is_pandas_like,
    is_xarray,
)
from ..._backend.validation.feature_names import FeatureNames, get_permutation, has_common_label
from .dataset import Dataset, InMemoryDataset, get_empty_block
from .targets import compute_if_lazy


class ValidatedInput(NamedTuple):
    """An estimator's `X` and sample weights, after validation."""

    dataset: Dataset
    dtype: DType
    """The floating dtype of a model that is fitted to `X`."""
    names: FeatureNames | None


def validate_input(
    estimator: Any, X: Any, weights: Any, names: FeatureNames | None, reset: bool
) -> ValidatedInput:
    """Validate `X` and its sample `weights`, which may be None, and wrap them in a dataset.

    An array is not copied unless its columns must be reordered to match the feature `names`.
    scikit-learn records the number and names of the features on `estimator` if `reset`, and
    otherwise checks them. Checking `weights` synchronizes the device.
    """
    if X is None:
        raise ValueError("X must be a table of shape (rows, columns), got None")
    check_row_labels(
        X, sample_weight=weights, init=getattr(estimator, "init", None) if reset else None
    )
    if reset:
        _check_not_covariance(X)
    # The key "d" identifies the feature axis. `header` is what scikit-learn reads features from.
    axis_labels: dict[str, Labels] = {"d": names} if names else {}
    if hasattr(X, "to_dask_array"):
        header, X = _convert_dask_frame(X, axis_labels)
    else:
        header = X = align_arguments(axis_labels, X=(X, "d"))[0]
    if is_xarray(X):
        header = X = X.data
    is_dask = compat.is_dask_array(X)
    if isinstance(X, np.ndarray) or not is_array(X):
        original = X
        X = _as_host_matrix(estimator, original)
        header = X if as_frame(original) is None else header
        # Lists and frames have no backend of their own, so they follow a fitted model's.
        like = None if reset else getattr(getattr(estimator, "mixture_", None), "_like", None)
        if like is not None and not isinstance(like, np.ndarray) and not is_array(original):
            X = as_float_arrays(like, X=original)[0]
    else:
        as_real_array("X", get_empty_block(X) if is_dask else X)
        if is_dask and any(math.isnan(size) for size in X.shape[1:]):
            header = X = X.copy().compute_chunk_sizes()
        if X.ndim != 2 or 0 in X.shape:
            raise ValueError(f"X must have a non-empty shape (rows, columns), got {tuple(X.shape)}")
    validate_data(estimator, header, reset=reset, skip_check_array=True)
    dtype = as_float_arrays(X=get_empty_block(X))[0].dtype
    dataset: Dataset
    if is_dask:
        from .dask_dataset import DaskDataset

        dataset = DaskDataset(X)
    else:
        dataset = InMemoryDataset(X)
    if weights is not None:
        dataset.weights = _validate_sample_weight(weights, dataset.n_samples, dataset.like)
    return ValidatedInput(dataset, dtype, FeatureNames.from_labels("X", axis_labels.get("d")))


def _as_host_matrix(estimator: Any, X: Any) -> Array:
    """Convert an array, list or frame `X` to a 2-D NumPy array, with NaN where masked or null."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (float, np.float32):
        return X
    check_numeric_columns("X", X)
    dtypes = np.ravel(X.dtypes) if is_pandas_like(X) else [getattr(X, "dtype", None)]
    if isinstance(X, list | tuple | np.ma.MaskedArray) or np.dtype(object) in set(dtypes):
        X = as_real_array("X", X)
    return check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")


def _check_not_covariance(X: Any) -> None:
    """Raise ValueError if `X` is a frame that appears to hold a covariance matrix.

    That is a symmetric frame with a positive diagonal, unless its row labels are unrelated to its
    column labels.
    """
    if (frame := as_frame(X)) is None or not 1 < frame.shape[0] == frame.shape[1]:
        return
    row_labels, column_labels = get_labels(X)
    if row_labels and not (column_labels and has_common_label(row_labels, column_labels)):
        return
    matrix = as_real_array("X", X)
    if (
        row_labels
        and column_labels
        and set(row_labels) == set(column_labels)
        and row_labels != column_labels
    ):
        matrix = matrix[get_permutation("X", row_labels, column_labels)]
    diagonal = np.diagonal(matrix).astype(float)
    if not np.all(diagonal > 0):
        return
    # A computed correlation matrix can be asymmetric by rounding, in float32 too.
    tolerance = 1e-6 * np.sqrt(diagonal) * np.sqrt(diagonal)[:, None]
    if np.all(np.abs(np.subtract(matrix, matrix.T, dtype=float)) <= tolerance):
        raise ValueError(
            "X must hold one observation in each row, got a symmetric frame of shape "
            f"{frame.shape} that looks like a covariance or correlation matrix. Fit the "
            "observations that it was computed from, or pass X.to_numpy() to fit its rows"
        )


def _convert_dask_frame(frame: Any, axis_labels: dict[str, Labels]) -> tuple[Any, Array]:
    """Split a Dask `frame` into a small in-memory frame with its columns, and a Dask array.

    The columns of both follow the feature order in `axis_labels`, if it has one.
    """
    from dask.dataframe.dispatch import make_meta, meta_nonempty

    header = align_arguments(axis_labels, X=(meta_nonempty(make_meta(frame)), "d"))[0]
    if getattr(header, "ndim", 0) != 2:
        raise ValueError("X must have shape (rows, columns), got a series")
    dtype = as_float_arrays(X=header)[0].dtype
    return header, frame[list(header.columns)].astype(dtype).to_dask_array()


def _validate_sample_weight(weights: Any, n_samples: int, like: Array) -> Array:
    """Convert `weights` to the backend, device and dtype of `like`, and check their values.

    They must be `n_samples` finite, non-negative values, at least one of which is positive.
    """
    weights = compute_if_lazy(weights)
    weights = cast(as_float_arrays(X=like, sample_weight=weights)[1], like.dtype)
    if weights.shape != (n_samples,):
        raise ValueError(
            f"sample_weight must have shape ({n_samples},), got {tuple(weights.shape)}"
        )
    check_finite(sample_weight=weights)
    check_non_negative("sample_weight", weights)
    if not read_any(weights > 0):
        raise ValueError("sample_weight must not be all zero: at least one weight must be positive")
    return weights
