"""Evaluation of a fitted mixture on a dataset, one block of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any

from ..._backend.arrays import cast, get_namespace, ignore_float_errors
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_all_finite, read_any
from ..._backend.pytree import with_backend_context
from ..._backend.validation.arrays import as_float_arrays
from ..._backend.validation.feature_names import read_error_location
from ..._distributions.mixture import Mixture
from ..._distributions.normals import compute_latent_gaussian
from ..data.column_statistics import INFINITE_INPUT_MESSAGE
from ..data.dataset import get_empty_block
from ..data.validation import validate_input

type BlockScorer = Callable[..., Array]
"""Maps `(mixture, x)`, or `(mixture, x, observed)` if `x` has NaN, to (block_rows, n_outputs)."""


@with_backend_context
def score_dataset(
    estimator: Any,
    mixture: Mixture,
    X: Any,
    scorer: BlockScorer,
    n_outputs: int,
    dtype: Any = None,
) -> Array:
    """Validate `X` against `estimator`, and apply `scorer` to each of its blocks.

    The result is (n_samples, n_outputs). `dtype` declares the dtype that `scorer` returns, which
    is by default the common floating dtype of `mixture` and `X`.
    """
    dataset = validate_input(estimator, X, None, mixture._names, reset=False).dataset
    dtype = dtype or as_float_arrays(mixture._like, X=get_empty_block(dataset.array))[0].dtype
    block_rows = 16 * dataset.get_block_rows(dataset.dim, 4)
    bound_scorer = functools.partial(score_block, mixture, scorer)
    return dataset.map_blocks(bound_scorer, block_rows, n_outputs, dtype)


@with_backend_context
@ignore_float_errors()
def score_block(mixture: Mixture, scorer: BlockScorer, x: Array) -> Array:
    """Apply `scorer` to the block `x`, with its observed mask if it has missing values.

    Synchronizes the device to check for NaN and infinity.
    """
    xp = get_namespace(x)
    x, result_dtype = mixture._check_samples("X", x)
    if read_all_finite(x):
        scores = scorer(mixture, x)
    elif read_any(is_infinite := xp.isinf(x)):
        raise ValueError(INFINITE_INPUT_MESSAGE + read_error_location(mixture._names, is_infinite))
    else:
        scores = scorer(mixture, x, ~xp.isnan(x))
    return cast(scores, result_dtype) if scores.dtype == x.dtype else scores


def compute_logpdf(mixture: Mixture, x: Array, observed: Array = None) -> Array:
    """The log-density of each row's observed values, (block_rows, 1)."""
    return mixture._logpdf(x, observed)[:, None]


def predict_labels(mixture: Mixture, x: Array, observed: Array = None) -> Array:
    """The index of each row's most probable component, (block_rows, 1)."""
    return get_namespace(x).argmax(
        mixture._compute_responsibilities(x, observed), axis=1, keepdims=True
    )


def compute_factor_scores(mixture: Mixture, x: Array, observed: Array = None) -> Array:
    """Posterior mean factor scores times responsibilities, (block_rows, n_components × rank).

    Scores are linear in `x`, so replacing missing values by their conditional means is exact.
    """
    components = mixture._gaussian
    n_components, dim = mixture._like.shape
    n_outputs = n_components * components._stored_covariance.rank

    def compute_block_scores(block: Array, mask: Array = None) -> Array:
        imputed = block if mask is None else components._impute(block, mask)[0]
        scores = compute_latent_gaussian(components, imputed, x.dtype)._mean
        if n_components > 1:
            row_mask = None if mask is None else mask[:, 0, :]
            scores = scores * mixture._compute_responsibilities(block[:, 0, :], row_mask)[..., None]
        return get_namespace(x).reshape(scores, (block.shape[0], n_outputs))

    return mixture._map_blocks(compute_block_scores, n_components * dim // 8, x, observed)
