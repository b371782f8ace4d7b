"""Responsibility-weighted sums over samples, from which every M-step is computed.

Most samples have a significant responsibility in only a few components. Only the NumPy versions
skip the negligible terms, because counting them on a GPU would synchronize it with the host.
"""

from typing import Any

import numpy as np

from .._backend import tuning
from .._backend.arrays import eps
from .._backend.autodiff import Array
from .._backend.parallel.executor import is_in_parallel
from .._backend.tuning import kernel, tuned
from .products import folded_matmul, matmul
from .rowwise import square_in_place

# The cost of gathering one array element, in multiplications.
_GATHER_COST = 16


def is_sparse_sum_faster(like: Array, n_components: int, dim: int) -> bool:
    """Whether skipping negligible weights speeds up the sums on the backend of `like`."""
    return (
        isinstance(like, np.ndarray) and n_components > 1 and dim >= tuning.MIN_VECTORIZED_COLUMNS
    )


def _is_significant(weights: Array) -> Array:
    """Mask of the `weights` (n_components, n_samples) that can affect their component's sums.

    The relative threshold is eps² and not eps, since a weight may multiply an outlier's square.
    """
    return weights > eps(weights) ** 2 * np.maximum.reduce(weights, 1, keepdims=True)


@kernel
def sum_weighted_products(
    coefficients: Array, rows: Array, squares: Array, origin: Array
) -> tuple[Array, Array]:
    """Compute `coefficients @ v` and `coefficients[:, 0] @ v²`, where v is `rows - origin`.

    Parameters
    ----------
    coefficients : (n_components, n_sums, n_samples)
        `coefficients[:, 0]` holds the sample weights, and the others are multiples of those.
    rows : (n_samples, dim) or (n_components or 1, n_samples, dim)
    squares : array or None
        The elementwise squares of v, if they are already computed.
    origin : (n_components, dim) or None
        None means zero.
    """
    rows = rows if origin is None else rows - origin[:, None, :]
    squares = rows * rows if squares is None else squares
    products = folded_matmul(coefficients, rows)
    return products, folded_matmul(coefficients[:, :1, :], squares)[:, 0, :]


@tuned(sum_weighted_products, "numpy")
def _sum_weighted_products_numpy(
    coefficients: Array, rows: Array, squares: Array, origin: Array
) -> Any:
    """Compute `sum_weighted_products` from only the significant samples of each component."""
    n_components, n_sums, n_samples = coefficients.shape
    dim = rows.shape[-1]
    if (
        rows.ndim > 2
        or n_samples <= tuning.MIN_GATHER_ROWS
        or not is_sparse_sum_faster(rows, n_components, dim)
    ):
        return NotImplemented
    is_significant = _is_significant(coefficients[:, 0])
    dense_cost = n_components * n_samples * (n_sums + 1)
    sparse_cost = np.count_nonzero(is_significant) * (n_sums + _GATHER_COST)
    saved_ops = (dense_cost - sparse_cost) * dim
    if origin is None and saved_ops < n_components * tuning.MIN_GATHER_SAVED_OPS:
        return NotImplemented
    products = np.zeros((n_components, n_sums, dim))
    square_sums = np.zeros((n_components, dim))
    for k in np.flatnonzero(is_significant.any(1)):
        indices = is_significant[k].nonzero()[0]
        component_rows = rows[indices]
        component_coefficients = coefficients[k].take(indices, 1)
        if origin is not None:
            component_rows -= origin[k]
        products[k] = matmul(component_coefficients, component_rows)
        square_sums[k] = component_coefficients[0].dot(square_in_place(component_rows))
    return products, square_sums


@kernel
def sum_weighted_moments(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Compute Σ w v and Σ w v vᵀ over the samples v of each component.

    `rows` is (n_components or 1, n_samples, dim) and `weights` is (n_components, n_samples).
    """
    return matmul(weights[:, None, :], rows)[:, 0, :], matmul((rows * weights[..., None]).mT, rows)


@tuned(sum_weighted_moments, "numpy")
def _sum_weighted_moments_numpy(rows: Array, weights: Array) -> Any:
    """Compute `sum_weighted_moments` from only the significant samples of each component."""
    n_components, n_samples, dim = rows.shape
    if n_samples <= tuning.MIN_GATHER_ROWS or not is_sparse_sum_faster(rows, n_components, dim):
        return NotImplemented
    first_moments = np.empty((n_components, dim))
    second_moments = np.empty((n_components, dim, dim))
    for k, is_significant in enumerate(_is_significant(weights)):
        component_rows = rows[k, is_significant]
        component_weights = weights[k, is_significant]
        first_moments[k] = component_weights.dot(component_rows)
        component_rows *= np.sqrt(component_weights)[:, None]
        second_moments[k] = gram(component_rows)
    return first_moments, second_moments


@kernel
def gram(rows: Array) -> Array:
    """Compute the Gram matrix `rows.mT @ rows`."""
    return rows.mT @ rows


@tuned(gram, "numpy")
def _gram_numpy(rows: Array) -> Any:
    """Compute `gram` in a parallel region by `matmul`, which keeps BLAS on the calling thread."""
    return matmul(rows.mT, rows) if is_in_parallel() else NotImplemented
