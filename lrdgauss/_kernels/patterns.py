"""Products with a factor (..., dim, rank) whose rows are weighted per missing-value pattern.

If n_patterns exceeds rank, all patterns share one large matrix product, so that no temporary has
n_patterns × dim × rank elements.
"""

from .._backend.arrays import get_namespace
from .._backend.autodiff import Array
from .products import folded_matmul, matmul, transform_rows


def compute_pattern_grams(weights: Array, factor: Array) -> Array:
    """Compute `factor.mT @ diag(w) @ factor` for each row w of `weights` (..., n_patterns, dim).

    The result has shape (..., n_patterns, rank, rank).
    """
    xp = get_namespace(factor)
    dim, rank = factor.shape[-2:]
    if weights.shape[-2] <= rank:
        weighted_factor = factor.mT[..., None, :, :] * weights[..., None, :]
        return folded_matmul(weighted_factor, factor[..., None, :, :])
    outer_products = factor.mT[..., :, None, :] * factor.mT[..., None, :, :]
    outer_products = xp.reshape(outer_products, (*factor.shape[:-2], rank * rank, dim))
    flat_grams = transform_rows(outer_products, weights)
    return xp.reshape(flat_grams, (*flat_grams.shape[:-1], rank, rank))


def sum_over_patterns(matrices: Array, weights: Array, factor: Array) -> Array:
    """Sum `matrix @ factor.mT @ diag(w)` over the patterns, giving (n_components, rank, dim).

    `matrices` is (n_components, n_patterns, rank, rank), and `weights` holds one row w of length
    dim for each component and pattern.
    """
    xp = get_namespace(factor)
    n_components, n_patterns, rank, _ = matrices.shape
    transposed_factor = factor.mT[:, None, ...]
    if n_patterns <= rank:
        return xp.sum(folded_matmul(matrices, transposed_factor) * weights[..., None, :], axis=1)
    flat_sums = matmul(xp.reshape(matrices, (n_components, n_patterns, rank * rank)).mT, weights)
    sums = xp.reshape(flat_sums, (n_components, rank, rank, factor.shape[-2]))
    return xp.sum(sums * transposed_factor, axis=2)
