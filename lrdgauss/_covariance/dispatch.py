"""The operations that build one covariance from others, with correct derivatives.

Each computes the value from the primal covariances. Where that formula cannot be differentiated
accurately, it is evaluated again on their surrogates. See `SurrogateGradientCovariance`.

In the linear-Gaussian operations y = A x + e, where `prior` is the covariance Σ of x, `matrix` is
A, of shape (..., n_measurements, dim), and `noise` is the covariance N of e.
"""

from collections.abc import Sequence
from typing import Any

from .._backend.arrays import concat_batched, eye, get_namespace, zeros
from .._backend.autodiff import Array, attach_derivatives, detach, has_autodiff, is_differentiated
from .._backend.host_transfer import read_any
from .._backend.linalg import add_to_diagonal, cholesky, diagonal
from .accuracy import is_accurate
from .autodiff.downdate import LowRankDowndate, PosteriorDowndate
from .autodiff.surrogate import (
    SurrogateGradientCovariance,
    attach_regression_surrogate,
    attach_surrogate,
    get_primal,
    get_surrogate,
    has_smooth_terms,
    make_differentiable,
)
from .base import SINGULAR_MESSAGE, Covariance, CovarianceStructure, RowTransform, SPDMatrix
from .operations import linear_gaussian, linear_singular, stacking
from .structures.dense import DenseCovariance
from .structures.latent_posterior import LatentPosterior
from .structures.semidefinite import DenseSemidefiniteCovariance


def _is_any_differentiated(*arguments: Any) -> bool:
    """Return whether a derivative may be taken through any covariance or array in `arguments`.

    The first argument must be a covariance.
    """
    return has_autodiff(arguments[0].like) and any(
        argument.is_differentiated
        if isinstance(argument, Covariance)
        else is_differentiated(argument)
        for argument in arguments
    )


def _is_surrogate_required(result: Covariance, *inputs: Covariance) -> bool:
    """Return whether any of `inputs` has a surrogate, or `result` needs one."""
    return SurrogateGradientCovariance in map(type, (*inputs, make_differentiable(result)))


def compute_affine_covariance(covariance: Covariance, matrix: Array) -> Covariance:
    """Return A Σ Aᵀ, where Σ is `covariance` and the rows of `matrix` A are independent."""
    primal = linear_gaussian.compute_affine_covariance(get_primal(covariance), matrix)
    if not (
        _is_any_differentiated(covariance, matrix) and _is_surrogate_required(primal, covariance)
    ):
        return primal
    return attach_surrogate(
        primal, linear_gaussian.compute_affine_covariance(get_surrogate(covariance), matrix)
    )


def mask_covariance(covariance: Covariance, observed: Array) -> Covariance:
    """Return `covariance` with independent unit variances where `observed` (..., dim) is false."""
    primal: CovarianceStructure = get_primal(covariance).mask(observed)
    needs_surrogate = (
        _is_any_differentiated(covariance)
        and not has_smooth_terms(covariance)
        and _is_surrogate_required(primal, covariance)
    )
    if not needs_surrogate:
        return primal
    downdate = LowRankDowndate.from_covariance(get_surrogate(covariance))
    return attach_surrogate(primal, downdate.mask(observed))


def rotate_factor(covariance: Covariance, rotation: Array) -> Covariance:
    """Return the low-rank `covariance` with its factor F replaced by F @ `rotation`.

    `rotation` (..., rank, rank) is orthogonal, so Σ is unchanged.
    """
    structure: Any = covariance.structure
    factor, diag, negative_factor = structure.get_terms()
    primal: CovarianceStructure = structure.with_terms(factor @ rotation, diag, negative_factor)
    if type(covariance) is SurrogateGradientCovariance:
        return SurrogateGradientCovariance(primal, covariance.explicit_surrogate)
    return primal


def compute_predictive_covariance(
    prior: Covariance, matrix: Array, noise: Covariance
) -> Covariance:
    """Return A Σ Aᵀ + N, the covariance of y = A x + e."""
    if noise.is_singular_allowed:
        return linear_singular.compute_predictive_covariance(prior, matrix, noise)
    primal: CovarianceStructure = linear_gaussian.compute_predictive_covariance(
        get_primal(prior), matrix, get_primal(noise)
    )
    if not (
        _is_any_differentiated(prior, matrix, noise)
        and _is_surrogate_required(primal, prior, noise)
    ):
        return primal
    return attach_surrogate(
        primal,
        linear_gaussian.compute_predictive_covariance(
            get_surrogate(prior), matrix, get_surrogate(noise)
        ),
    )


def supports_imputation(predictive: Covariance) -> bool:
    """Return whether conditional means are accurate enough to replace missing measurements.

    `predictive` is a result of `compute_predictive_covariance`. The error of the conditional means
    must be small relative to their standard deviations. Synchronizes with the device.
    """
    structure: Any = predictive.structure  # Dense or low rank.
    return not structure.is_singular_allowed and is_accurate(
        100 * structure.condition_number**0.5, structure.like
    )


def compute_posterior_covariance(
    prior: Covariance, matrix: Array, noise: Covariance
) -> tuple[RowTransform, Covariance]:
    """Return the map from y − E[y] to E[x | y] − E[x], and the covariance of x given y."""
    if prior.is_singular_allowed:
        return linear_singular.compute_posterior_covariance(prior, matrix, noise)
    regression, primal = linear_gaussian.compute_posterior_covariance(
        get_primal(prior), matrix, get_primal(noise)
    )
    if not _is_surrogate_required(primal, prior, noise):
        return regression, primal

    def compute_surrogate() -> tuple[RowTransform, SPDMatrix]:
        """Return the regression and the posterior covariance, computed from the surrogates."""
        prior_surrogate = get_surrogate(prior)
        noise_surrogate = get_surrogate(noise)
        if not primal.is_compact:
            return linear_gaussian.compute_dense_posterior(prior_surrogate, matrix, noise_surrogate)
        whitened_matrix = noise_surrogate.whiten(matrix.mT).mT
        whitened_regression, posterior = PosteriorDowndate.from_measurement(
            prior_surrogate, whitened_matrix
        )
        return lambda rows: whitened_regression(noise_surrogate.whiten(rows)), posterior

    return attach_regression_surrogate(
        regression,
        primal,
        compute_surrogate,
        has_differentiated_parameters=_is_any_differentiated(prior, matrix, noise),
    )


def compute_joint_covariance(prior: Covariance, matrix: Array, noise: Covariance) -> Covariance:
    """Return the covariance of the concatenation (x, y), where y = A x + e."""
    if prior.is_singular_allowed or noise.is_singular_allowed:
        return linear_singular.compute_joint_covariance(prior, matrix, noise)
    primal: CovarianceStructure = linear_gaussian.compute_joint_covariance(
        get_primal(prior), matrix, get_primal(noise)
    )
    if not (
        _is_any_differentiated(prior, matrix, noise)
        and _is_surrogate_required(primal, prior, noise)
    ):
        return primal
    prior_surrogate = get_surrogate(prior)
    noise_surrogate = get_surrogate(noise)
    if not primal.has_stable_inverse_gradient:
        prior_lower = prior_surrogate.cholesky()
        return attach_surrogate(
            primal, noise_surrogate.prepend_coordinates(prior_lower, matrix @ prior_lower)
        )
    # Factorize with y first: y has a Cholesky factor, and x is its regression on y plus a residual
    # with the posterior covariance.
    predictive = DenseCovariance(
        linear_gaussian.compute_predictive_covariance(
            prior_surrogate, matrix, noise_surrogate
        ).cholesky()
    )
    gain = (predictive.inverse_lower @ prior_surrogate.multiply(matrix)).mT
    factor, diag, negative_factor = prior_surrogate.get_terms()

    def pad_measurement_rows(columns: Array) -> Array:
        """Append a row of zeros to `columns` for each coordinate of y."""
        return concat_batched([columns, zeros((noise.dim, columns.shape[-1]), columns)], -2)

    factor = concat_batched(
        [pad_measurement_rows(factor), concat_batched([gain, predictive.lower], -2)], -1
    )
    diag = concat_batched([diag, zeros((noise.dim,), diag)], -1, core_ndim=1)
    negative_factor = pad_measurement_rows(concat_batched([negative_factor, gain], -1))
    return attach_surrogate(primal, LowRankDowndate(factor, diag, negative_factor))


def stack_covariances(members: Sequence[Covariance]) -> Covariance:
    """Stack the covariances in `members` along a new last batch axis."""
    primal: CovarianceStructure = stacking.stack_covariances(
        [get_primal(member) for member in members]
    )
    if all(map(has_smooth_terms, members)):
        return primal
    if not (_is_any_differentiated(*members) and _is_surrogate_required(primal, *members)):
        return primal
    if not primal.is_compact:
        return attach_surrogate(
            primal,
            stacking.stack_covariances([DenseCovariance(member.cholesky()) for member in members]),
        )
    return attach_surrogate(
        primal,
        stacking.stack_covariances(
            [LowRankDowndate.from_covariance(get_surrogate(member)) for member in members]
        ),
    )


def compute_relative_trace(p: Covariance, q: Covariance) -> Array:
    """Return tr(Q⁻¹P) for the covariances `p` and `q`."""
    trace = get_primal(p).compute_relative_trace(get_primal(q))
    if not (_is_any_differentiated(p, q) and _is_surrogate_required(p, q)):
        return trace
    return attach_derivatives(
        trace,
        LowRankDowndate.from_covariance(get_surrogate(p)).compute_relative_trace(get_surrogate(q)),
    )


def compute_latent_posterior(covariance: Covariance) -> tuple[RowTransform, Covariance]:
    """Return the posterior of z in x = μ + F z + noise, for a low-rank `covariance`.

    The results are the map from x − μ to E[z | x], and the covariance of z given x.
    """
    structure: Any = covariance.structure
    if structure.is_singular_allowed:
        identity = eye(structure.rank, structure.like)
        zero_diag = zeros((structure.rank,), identity)
        regression, root = structure.compute_regression(identity, zero_diag)
        return regression, DenseSemidefiniteCovariance(root, zero_diag, structure.resolution)
    posterior: LatentPosterior = structure.latent_posterior
    primal = DenseCovariance.from_root_lazy(posterior.root)
    if type(covariance) is not SurrogateGradientCovariance:
        return posterior.compute_latent_mean, primal

    def compute_surrogate() -> tuple[RowTransform, SPDMatrix]:
        """Return the regression and the covariance of z, computed from the surrogate."""
        # Treat z as additional coordinates with an identity factor and no noise.
        downdate = LowRankDowndate.from_covariance(covariance.surrogate)
        factor = posterior.factor
        rank = factor.shape[-1]
        identity = eye(rank, factor)
        zero_diag = zeros((rank,), factor)
        if covariance.explicit_surrogate is None:
            latent_prior = LowRankDowndate(identity, zero_diag, identity[:, :0])
            return downdate.compute_conditional(latent_prior)
        # An explicit surrogate determines F only up to a rotation, so differentiate F itself.
        gain = downdate.solve(factor.mT)
        latent_covariance = LowRankDowndate(identity, zero_diag, downdate.whiten(factor.mT))
        return lambda rows: rows @ gain.mT, latent_covariance

    return attach_regression_surrogate(
        posterior.compute_latent_mean,
        primal,
        compute_surrogate,
        has_differentiated_parameters=covariance.is_differentiated,
        attach=SurrogateGradientCovariance,
    )


def attach_factor_model_surrogate(
    primal: CovarianceStructure, loadings: Array, factor_covariance: Array, factor_root: Array
) -> Covariance:
    """Return `primal` = B C Bᵀ + D, with a surrogate if C is differentiated and nearly singular.

    B is `loadings`, C is `factor_covariance` and `factor_root` is its triangular root, whose
    derivatives are inaccurate near singularity. The surrogate is B (C + S) Bᵀ + D − B S Bᵀ for a
    constant positive diagonal S. May synchronize with the device.
    """
    if not is_differentiated(factor_covariance):
        return primal
    xp = get_namespace(factor_covariance)
    variances = detach(diagonal(factor_covariance))
    if not read_any(diagonal(factor_root) ** 2 <= 1e-3 * variances, default=True):
        return primal
    std = xp.sqrt(xp.where(variances > 0, variances, 1.0))
    shifted_root = cholesky(add_to_diagonal(factor_covariance, std**2), SINGULAR_MESSAGE)
    surrogate = LowRankDowndate(
        loadings @ shifted_root, primal.get_diagonal_part(), loadings * std[..., None, :]
    )
    return SurrogateGradientCovariance(primal, surrogate)
