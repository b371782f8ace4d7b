"""The Kullback-Leibler divergence between Gaussians."""

from .._backend.arrays import cast, ignore_float_errors, upcast
from .._backend.autodiff import Array
from .._backend.host_transfer import clip_negative
from .._backend.pytree import with_backend_context
from .._backend.validation.arrays import check_broadcastable
from .._backend.validation.feature_names import get_permutation
from .._covariance.dispatch import compute_relative_trace
from .gaussian import Gaussian


@with_backend_context
@ignore_float_errors()
def kl_divergence(p: Gaussian, q: Gaussian) -> Array:
    """KL(p ‖ q) = ½[tr(Σq⁻¹Σp) + (μp − μq)ᵀΣq⁻¹(μp − μq) − dim + log det Σq − log det Σp].

    Any two Gaussians of the same `dim` work, and their batch shapes broadcast. Names are
    aligned. The result is in nats. It costs O(dim × rank²) unless one of them is dense.

    Examples
    --------
    >>> p = lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
    >>> lg.kl_divergence(p, lg.MvNormal([0, 0, 0], np.eye(3))).round(3)
    np.float64(2.027)
    """
    # Derivation: kl-divergence.
    for name, value in (("p", p), ("q", q)):
        if not isinstance(value, Gaussian):
            raise TypeError(f"{name} must be a Gaussian, got {type(value).__name__}")
    if p.dim != q.dim:
        raise ValueError(f"p and q must have the same dim, got {p.dim} and {q.dim}")
    if (order := get_permutation("p", p._names, q._names)) is not None:
        p = p._marginal(order)
    check_broadcastable(p=p.batch_shape, q=q.batch_shape)
    p_mean, _ = q._check_samples("p", p._mean)
    p_covariance = p._covariance.to_invertible("kl_divergence")
    q_covariance = q._covariance.to_invertible("kl_divergence")
    trace = compute_relative_trace(p_covariance, q_covariance)
    covariance_term = trace - p.dim + (q_covariance.logdet - p_covariance.logdet)
    mean_term = q._squared_mahalanobis(upcast(p_mean))
    return cast(0.5 * clip_negative(covariance_term + mean_term), p_mean.dtype)
