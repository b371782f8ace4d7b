"""`PCAEM`: one shared PCA, a dense mixture in its subspace, and diagonal residual variances."""

import dataclasses
import math

from .._backend.arrays import eps, get_namespace
from .._backend.autodiff import Array
from .._covariance.structures.low_rank import LowRankCovariance
from .._distributions.mixture import Mixture
from .._kernels.products import matmul
from .._kernels.rowwise import square_in_place
from .data.column_statistics import N_SHIFT_SAMPLES, compute_column_statistics
from .data.dataset import ArrayTuple, Dataset
from .data.pca import compress_to_sigma_points, compute_principal_axes
from .em.factor_analysis import FactorAnalysisFamily
from .em.full_covariance import FullCovarianceFamily
from .em.parameters import MixtureParameters
from .em.regularization import VarianceScales
from .fit import fit_mixture
from .result import FitResult
from .settings import FitOptions

_MAX_SUBSPACE_ITERATIONS = 8


def fit_pca(
    dataset: Dataset, options: FitOptions, rank: int, previous_fit: FitResult | None, is_warm: bool
) -> FitResult:
    """Fit components N(μ + P mₖ, P Cₖ Pᵀ + D), for `rank` principal axes P and a diagonal D.

    `previous_fit` is passed to `fit_mixture`. `is_warm` says that `options.init` is an earlier
    result of this function, whose covariances include D.

    Derivation: pca-mixture.
    """
    # A fit of the column variances alone selects the shrinkage of the residual variances.
    shrinkage_options = options.auto_options - {"n_components"}
    diagonal_options = dataclasses.replace(
        options, n_components=1, init="auto", n_init=1, auto_options=shrinkage_options, max_iter=1
    )
    diagonal_fit = fit_mixture(FactorAnalysisFamily(0), dataset, diagonal_options)
    observed_statistics = diagonal_fit.column_statistics

    imputer, completed, completed_statistics = None, dataset, observed_statistics
    if observed_statistics.has_missing:
        imputer = _fit_imputation_mixture(dataset, options, rank)
        # Imputed samples lie closer together than real ones, and would look like extra clusters.
        options = dataclasses.replace(
            options, n_components=imputer.weights.shape[0], auto_options=shrinkage_options
        )
        # An empty row becomes the mean, so it adds nothing to the scatter or the residuals.
        completed = dataset.transform(lambda x: imputer.impute(x)[0], dataset.dim)
        completed_statistics = compute_column_statistics(
            completed, *completed.draw_subsample(N_SHIFT_SAMPLES, options.generator), options.names
        )

    xp, mean = get_namespace(dataset.like), completed_statistics.mean
    compressed = compress_to_sigma_points(completed, mean, completed_statistics.total_weight, rank)
    _, axes = compute_principal_axes(
        compressed, mean, xp.ones_like(mean), rank, options.generator, _MAX_SUBSPACE_ITERATIONS
    )

    def project_block(x: Array) -> Array:
        if imputer is None:
            return matmul(x - mean, axes.mT)
        xp = get_namespace(x)
        is_empty = xp.all(xp.isnan(x), axis=1, keepdims=True)
        return xp.where(is_empty, math.nan, (imputer.impute(x)[0] - mean) @ axes.mT)

    subspace_options = dataclasses.replace(options, names=None)
    if isinstance(options.init, Mixture):
        init = _remove_residual_variance(options.init) if is_warm else options.init
        projected_init = init.affine(axes, -(axes @ mean))
        subspace_options = dataclasses.replace(subspace_options, init=projected_init)
    scores = dataset.transform(project_block, rank)
    subspace_fit = fit_mixture(FullCovarianceFamily(rank), scores, subspace_options, previous_fit)
    subspace_mixture = subspace_fit.mixture
    subspace_means, subspace_covariance, _ = subspace_mixture._parameters

    def sum_squared_residuals(x: Array, weights: Array) -> ArrayTuple:
        residuals = x - mean
        residuals -= matmul(matmul(residuals, axes.mT), axes)
        return (weights @ square_in_place(residuals),)

    block_rows = dataset.get_block_rows(dataset.dim, rank)
    (residual_scatter,) = compressed.sum_blocks(sum_squared_residuals, block_rows)
    # Imputed values leave almost no residual, so only the observed ones count.
    residual_variance = residual_scatter / observed_statistics.observed_weight

    factor = axes.mT @ subspace_covariance.lower
    component_variances = LowRankCovariance(factor, residual_variance).variance()
    _, floor = observed_statistics.compute_scale_and_floor(
        subspace_mixture.weights @ component_variances, options.input_eps
    )
    ridge = diagonal_fit.selection.hyperparameters.compute_ridge(
        VarianceScales(xp.maximum(residual_variance, floor), floor),
        observed_statistics.n_effective_samples,
    )
    diag = residual_variance if ridge is None else residual_variance + ridge
    covariance = LowRankCovariance(factor, xp.maximum(diag, floor))
    parameters = MixtureParameters(
        subspace_mixture._weights.log_weights, mean + subspace_means @ axes, covariance
    )
    return subspace_fit._replace(mixture=parameters.to_mixture(), floored=covariance.diag <= floor)


def _remove_residual_variance(mixture: Mixture) -> Mixture:
    """Make the diagonal of an earlier result negligible, leaving the mixture in the subspace."""
    mean, covariance, _ = mixture._parameters
    subspace_covariance = LowRankCovariance(covariance.factor, eps(mean) * covariance.diag)
    return MixtureParameters(mixture._weights.log_weights, mean, subspace_covariance).to_mixture()


def _fit_imputation_mixture(dataset: Dataset, options: FitOptions, rank: int) -> Mixture:
    """Fit the mixture of factor analyzers that imputes the missing values before the PCA.

    A single component would put some imputed samples between the clusters.
    """
    init = "auto" if isinstance(options.init, Mixture) else options.init
    options = dataclasses.replace(options, init=init, n_init=1, tol=1e-3)
    return fit_mixture(FactorAnalysisFamily(rank), dataset, options).mixture
