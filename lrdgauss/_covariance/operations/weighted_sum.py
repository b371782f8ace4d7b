"""Weighted sums of fitted covariances, with which the meta-estimators regularize them."""

import math
from collections.abc import Sequence

from ..._backend.arrays import concat_batched
from ..._backend.autodiff import Array
from ..._backend.linalg import add_to_diagonal, cholesky
from ..base import SINGULAR_MESSAGE, CovarianceStructure
from ..structures.dense import DenseCovariance
from ..structures.low_rank import LowRankCovariance


def compute_weighted_sum(
    terms: Sequence[tuple[float, CovarianceStructure]], diag: Array
) -> CovarianceStructure:
    """Return diag(`diag`) plus the sum of w Σ over the pairs (w, Σ) in `terms`, where w ≥ 0.

    If every Σ is low rank, so is the result, with the sum of their ranks.
    """
    # A term of zero weight would only add to the rank.
    terms = [(weight, term) for weight, term in terms if weight]
    if all(isinstance(term, LowRankCovariance) for _, term in terms):
        factor = concat_batched([math.sqrt(weight) * term.like for weight, term in terms], -1)
        diag = diag + sum(weight * term.get_diagonal_part() for weight, term in terms)
        return LowRankCovariance(factor, diag)
    matrix = sum(weight * term.to_array() for weight, term in terms)
    return DenseCovariance(cholesky(add_to_diagonal(matrix, diag), SINGULAR_MESSAGE))
