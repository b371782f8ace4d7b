"""The public constructors of Gaussians: `MvNormal` (dense) and `LRDMvNormal` (low rank)."""

import math
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from .._backend.arrays import (
    DType,
    as_read_only,
    broadcast_batch,
    cast,
    copy,
    eps,
    get_namespace,
    get_working_dtype,
    ignore_float_errors,
    take,
    upcast,
)
from .._backend.autodiff import Array, detach, is_inplace_unsafe, is_traced
from .._backend.host_transfer import read_any
from .._backend.linalg import cholesky, compute_semidefinite_root, diagonal
from .._backend.parallel.blocking import map_rows
from .._backend.pytree import with_backend_context
from .._backend.validation.alignment import (
    Labels,
    align_arguments,
    complete_square_labels,
    get_labels,
)
from .._backend.validation.arrays import (
    as_bool,
    as_float_arrays,
    check_broadcastable,
    check_finite,
    check_non_negative,
    check_shape,
)
from .._backend.validation.feature_names import (
    FeatureNames,
    get_permutation,
    read_error_location,
    select_names,
)
from .._covariance.base import Covariance
from .._covariance.dispatch import (
    attach_factor_model_surrogate,
    compute_latent_posterior,
    rotate_factor,
)
from .._covariance.operations import rotation
from .._covariance.structures import semidefinite
from .._covariance.structures.dense import DenseCovariance
from .._covariance.structures.low_rank import LowRankCovariance
from .._covariance.structures.semidefinite import (
    DenseSemidefiniteCovariance,
    SemidefiniteCovariance,
)
from .gaussian import Gaussian


class MvNormal(Gaussian):
    """A Gaussian with a dense covariance, stored as its Cholesky factor.

    Construction costs O(dim³), and each sample then O(dim²).

    Parameters
    ----------
    mean : (..., dim)
    cov : (..., dim, dim)
        Symmetric up to rounding, and positive definite.
    allow_singular : bool
        Whether `cov` may be positive semidefinite. Densities are then those on the support, as in
        SciPy, and the option carries over to every result that may be singular.

    Examples
    --------
    >>> lg.MvNormal([0, 0], [[2, 1], [1, 2]])
    MvNormal(dim=2, dtype=float64)
    """

    @with_backend_context
    @ignore_float_errors()
    def __init__(self, mean: Any, cov: Any, allow_singular: bool = False) -> None:
        mean, cov, self._names = _check_mean_and_matrix(mean, "cov", cov)
        covariance: Covariance
        if as_bool("allow_singular", allow_singular):
            message = "cov must be positive semidefinite, got an indefinite matrix"
            symmetric_cov = _symmetrize("cov", cov, self._names)
            covariance = semidefinite.factorize_semidefinite(symmetric_cov, eps(cov), message)
        else:
            covariance = _factorize_dense("cov", cov, self._names)
        self._set_fields(*_make_fields(mean, covariance))

    @classmethod
    @with_backend_context
    @ignore_float_errors()
    def from_precision(cls, mean: Any, precision: Any) -> Self:
        """The Gaussian with covariance `precision`⁻¹.

        Examples
        --------
        >>> lg.MvNormal.from_precision([0], [[4]]).variance
        array([0.25])
        """
        # Derivation: completing-the-square.
        mean, precision, names = _check_mean_and_matrix(mean, "precision", precision)
        xp = get_namespace(mean)
        # Factorizing in reverse order gives P = U Uᵀ with U upper triangular, so U⁻ᵀ is the
        # Cholesky factor of P⁻¹.
        reversed_names = names and FeatureNames(names[::-1])
        reversed_precision = _factorize_dense(
            "precision", xp.flip(precision, axis=(-2, -1)), reversed_names
        )
        lower = xp.flip(reversed_precision.inverse_lower, axis=(-2, -1)).mT
        return cls._from_fields(*_make_fields(mean, DenseCovariance(lower)))._with_names(names)

    @classmethod
    @with_backend_context
    @ignore_float_errors()
    def from_cholesky(cls, mean: Any, lower: Any) -> Self:
        """The Gaussian with covariance L Lᵀ, for lower-triangular L with a positive diagonal.

        Examples
        --------
        >>> lg.MvNormal.from_cholesky([0, 0], [[2, 0], [1, 1]]).cov()
        array([[4., 2.],
               [2., 2.]])
        """
        mean, root, names = _check_mean_and_matrix(mean, "lower", lower)
        xp = get_namespace(mean)
        order = None
        if read_any(xp.triu(root, k=1) != 0):
            # Aligning a labeled factor with the mean may have permuted it, so restore its order.
            row_labels = complete_square_labels(*get_labels(lower))[0]
            if (order := get_permutation("lower", names, row_labels)) is not None:
                root = take(take(root, order, -1), order, -2)
            if read_any(xp.triu(root, k=1) != 0):
                raise ValueError("lower must be lower triangular, got entries above the diagonal")
        is_nonpositive = diagonal(root) <= 0
        if read_any(is_nonpositive):
            root_names = names if order is None else select_names(names, order)
            location = read_error_location(root_names, is_nonpositive)
            raise ValueError(
                f"lower must have a positive diagonal{location}; "
                "a zero there makes the covariance singular"
            )
        covariance = DenseCovariance(upcast(xp.tril(root)))
        if order is not None:
            covariance = covariance.marginal(np.argsort(order))
        return cls._from_fields(*_make_fields(mean, covariance))._with_names(names)


class LRDMvNormal(Gaussian):
    """A Gaussian with a low-rank plus diagonal covariance, Σ = F Fᵀ + diag(D).

    It is the distribution of μ + F z + √D ε for standard normal z and ε. Memory is
    O(dim × rank), construction costs O(dim × rank²), and each sample then O(dim × rank).

    Parameters
    ----------
    mean : (..., dim)
    factor : (..., dim, rank)
        The rank may be 0, and may exceed `dim`.
    diag : (..., dim) or a number
        Variances, not standard deviations. Zeros are valid while Σ stays positive definite.
    allow_singular : bool
        Whether zeros in `diag` may make Σ singular. See `MvNormal`.

    Examples
    --------
    >>> lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
    LRDMvNormal(dim=3, rank=1, dtype=float64)
    """

    @with_backend_context
    @ignore_float_errors()
    def __init__(self, mean: Any, factor: Any, diag: Any, allow_singular: bool = False) -> None:
        (mean, factor, diag), self._names = _convert_parameters(
            mean=(mean, "d"), factor=(factor, "dr"), diag=(diag, "d")
        )
        fields = _make_low_rank_fields(
            mean,
            factor,
            diag,
            factor_name="factor",
            names=self._names,
            allow_singular=allow_singular,
        )
        self._set_fields(*fields)

    @classmethod
    @with_backend_context
    @ignore_float_errors()
    def from_factor_model(
        cls, mean: Any, loadings: Any, factor_cov: Any, diag: Any, allow_singular: bool = False
    ) -> Self:
        """The Gaussian with covariance B C Bᵀ + diag(D), as in a factor risk model.

        Parameters
        ----------
        mean, diag : (..., dim)
        loadings : (..., dim, rank)
            The exposures B.
        factor_cov : (..., rank, rank)
            The covariance C of the factors, which may be singular. `factor` is B times its
            lower-triangular root. Labels are aligned with those of the loadings' columns.
        allow_singular : bool
            As for `LRDMvNormal`.

        Examples
        --------
        >>> lg.LRDMvNormal.from_factor_model([0, 0], [[1, 0], [1, 1]], [[4, 1], [1, 2]], 1).cov()
        array([[5., 5.],
               [5., 9.]])
        """
        # Derivation: factor-model.
        (mean, loadings, factor_cov, diag), names = _convert_parameters(
            mean=(mean, "d"),
            loadings=(loadings, "dr"),
            factor_cov=(factor_cov, "rr"),
            diag=(diag, "d"),
        )
        check_shape("loadings", loadings, "dim", "rank")
        check_shape("factor_cov", factor_cov, loadings.shape[-1], loadings.shape[-1])
        check_broadcastable(loadings=loadings.shape[:-2], factor_cov=factor_cov.shape[:-2])
        check_finite(factor_cov=factor_cov)
        loadings = upcast(loadings)
        symmetric_cov = _symmetrize("factor_cov", factor_cov)
        # Redundant factors are common, as when industry indicators sum to the market.
        root = compute_semidefinite_root(
            symmetric_cov,
            8 * eps(factor_cov) * factor_cov.shape[-1],
            "factor_cov must be positive semidefinite, got an indefinite matrix",
        )
        mean, covariance = _make_low_rank_fields(
            mean,
            loadings @ root,
            diag,
            factor_name="loadings",
            names=names,
            allow_singular=allow_singular,
        )
        if not allow_singular:
            covariance = attach_factor_model_surrogate(
                covariance.structure, loadings, symmetric_cov, root
            )
        return cls._from_fields(mean, covariance)._with_names(names)

    @property
    def _low_rank_covariance(self) -> LowRankCovariance:
        """The stored covariance, without any gradient surrogate."""
        structure = self._stored_covariance.structure
        assert isinstance(structure, LowRankCovariance)
        return structure

    @property
    def rank(self) -> int:
        """The number of columns of `factor`."""
        return self._stored_covariance.rank

    @property
    @with_backend_context
    def factor(self) -> Array:
        """F, of shape `(*batch_shape, dim, rank)`."""
        return self._to_output(as_read_only(self._low_rank_covariance.factor, self._mean.dtype), 2)

    @property
    @with_backend_context
    def diag(self) -> Array:
        """The variances D, of shape `(*batch_shape, dim)`."""
        # The raw leaf keeps its sign, so this property can also read a gradient from JAX.
        diag = self._low_rank_covariance._get_raw_children()[1]
        return self._to_output(as_read_only(diag, self._mean.dtype), 1)

    @with_backend_context
    @ignore_float_errors()
    def latent(self, x: Any, observed: Any = None) -> Gaussian:
        """The factor scores given x: N(M⁻¹FᵀD⁻¹(x − μ), M⁻¹), where M = I + FᵀD⁻¹F.

        Rows of `x`, `(..., dim)`, give a batch of dense Gaussians in `rank` dimensions that share
        one covariance, in O(dim × rank) each. With a mask `observed`, as in `logpdf`, each of its
        rows has its own covariance, in O(dim × rank²).

        Examples
        --------
        >>> scores = lg.LRDMvNormal([0, 0], [[1], [1]], [1, 1]).latent([3, 0])
        >>> scores.mean.round(3), scores.variance.round(3)
        (array([1.]), array([0.333]))
        """
        if not self.rank:
            raise ValueError("latent needs a rank of at least 1, got rank 0")
        if observed is None:
            x, dtype = self._check_vectors("x", x, self.dim, self._names)
            return compute_latent_gaussian(self, x, dtype)
        x, observed, dtype = self._check_masked_samples(x, observed)
        x = get_namespace(x).where(observed, x, 0.0)
        check_finite(self._names, x=x)
        if self.batch_shape or observed.ndim == 1 or self._is_singular_allowed:
            return compute_latent_gaussian(self._mask_coordinates(observed), x, dtype)

        def compute_block(x_block: Array, observed_block: Array) -> tuple[Array, Array]:
            posterior = compute_latent_gaussian(
                self._mask_coordinates(observed_block), x_block, dtype
            )
            lower = broadcast_batch(posterior._covariance.cholesky(), posterior.batch_shape, 2)
            return posterior._mean, lower

        # Each row needs its own masked copy of the factor.
        block_rows = self._get_block_rows(x, self.dim * self.rank)
        mean, lower = map_rows(compute_block, (x, observed), (), block_rows)
        return self._from_params(mean, DenseCovariance(lower))

    @with_backend_context
    def rotate(self, method: Literal["varimax", "principal"] = "varimax") -> Self:
        """Rotate the factor to make it easier to interpret, without changing the distribution.

        Both methods work on standardized loadings, each row of F divided by its coordinate's
        standard deviation, so units do not matter. Factors are sorted by decreasing explained
        variance, and each is signed so that the sum of its cubed loadings is positive.

        Parameters
        ----------
        method : "varimax" or "principal"
            "varimax" makes each factor load on few coordinates, without Kaiser normalization
            of the rows. "principal" makes the columns orthogonal, as they are after a fit.

        Examples
        --------
        >>> g = lg.LRDMvNormal(np.zeros(4), [[2, 2], [2, 2], [1, -1], [1, -1]], 1)
        >>> abs(g.rotate("varimax").factor).round(2)
        array([[2.83, 0.  ],
               [2.83, 0.  ],
               [0.  , 1.41],
               [0.  , 1.41]])
        """
        if not isinstance(method, str) or method not in _ROTATIONS:
            raise ValueError(f"method must be one of {tuple(_ROTATIONS)}, got {method!r}")
        if method == "varimax" and is_traced(self._low_rank_covariance.factor):
            raise TypeError(
                "method='varimax' iterates until convergence, so it cannot run on traced arrays"
            )
        if not self.rank:
            return self
        rotation_matrix = _ROTATIONS[method](self._standardize_loadings())
        covariance = rotate_factor(self._stored_covariance, rotation_matrix)
        return self._from_fields(self._mean, covariance)._with_names(self._names)

    def _standardize_loadings(self) -> Array:
        """Compute each coordinate's correlation with each factor, (..., dim, rank)."""
        xp, covariance = get_namespace(self._mean), self._low_rank_covariance
        variance = covariance.variance()[..., None]
        return covariance.factor / xp.sqrt(xp.where(variance > 0, variance, 1.0))

    if TYPE_CHECKING:

        def marginal(self, keep: Any) -> LRDMvNormal: ...
        def condition(self, given: Any, values: Any = None, keep: Any = None) -> LRDMvNormal: ...


Gaussian._class_by_structure.update(
    {
        DenseCovariance: MvNormal,
        DenseSemidefiniteCovariance: MvNormal,
        LowRankCovariance: LRDMvNormal,
        SemidefiniteCovariance: LRDMvNormal,
    }
)
_ROTATIONS = {
    "varimax": rotation.compute_varimax_rotation,
    "principal": rotation.compute_principal_rotation,
}


def compute_latent_gaussian(gaussian: Gaussian, x: Array, dtype: DType) -> Gaussian:
    """Compute the posterior, in `dtype`, of the factor scores of the low-rank `gaussian`.

    `x` (..., dim) holds validated samples without missing values.
    """
    regress, covariance = compute_latent_posterior(gaussian._covariance)
    means = cast(gaussian._transform_rows(regress, x, gaussian._mean), dtype)
    if gaussian._is_singular_allowed:
        means = gaussian._covariance.check_on_support(means, gaussian._squared_mahalanobis(x))
    return Gaussian._from_params(means, covariance)


def _convert_parameters(**parameters: tuple[Any, str]) -> tuple[list[Array], FeatureNames | None]:
    """Convert `parameters` to aligned floating arrays, and also return the feature names.

    Each is a value and one letter for each of its last axes, as for `align_arguments`. The letter
    "d" is the axis of coordinates.
    """
    axis_labels: dict[str, Labels] = {}
    aligned = align_arguments(axis_labels, **parameters)
    arrays = as_float_arrays(**dict(zip(parameters, aligned, strict=True)))
    return arrays, FeatureNames.from_labels("the parameters", axis_labels.get("d"))


def _check_mean(mean: Array) -> int:
    """Validate the shape of `mean` (..., dim), and return `dim`."""
    check_shape("mean", mean, "dim")
    if not mean.shape[-1]:
        raise ValueError(f"mean must have at least one coordinate, got shape {tuple(mean.shape)}")
    return int(mean.shape[-1])


def _make_fields(mean: Array, covariance: Covariance) -> tuple[Array, Covariance]:
    """Return a Gaussian's fields: a copy of `mean` with the full batch shape, and `covariance`."""
    batch_shape = check_broadcastable(mean=mean.shape[:-1], covariance=covariance.batch_shape)
    return broadcast_batch(copy(mean, mean.dtype), batch_shape, 1), covariance


def _check_mean_and_matrix(
    mean: Any, name: str, matrix: Any
) -> tuple[Array, Array, FeatureNames | None]:
    """Validate and align `mean` (..., dim) and `matrix` (..., dim, dim), the argument `name`.

    Returns both as floating arrays, and the feature names.
    """
    (mean, matrix), names = _convert_parameters(mean=(mean, "d"), **{name: (matrix, "dd")})
    dim = _check_mean(mean)
    check_shape(name, matrix, dim, dim)
    check_finite(names, mean=mean, **{name: matrix})
    return mean, matrix, names


def _symmetrize(name: str, matrix: Array, names: FeatureNames | None = None) -> Array:
    """Return the symmetric part of `matrix` in working precision, or raise if it is asymmetric.

    Entry (i, j) may differ from (j, i) by √(ε |mᵢᵢ mⱼⱼ|), for the ε of the dtype of `matrix`. The
    error names the argument `name` and the feature `names` at fault. Synchronizes the device.
    """
    xp = get_namespace(matrix)
    upcast_matrix = upcast(matrix)
    if not is_inplace_unsafe(matrix) and not read_any(matrix != matrix.mT):
        return upcast_matrix
    sqrt_tolerance = xp.sqrt(xp.abs(diagonal(upcast_matrix)) * math.sqrt(eps(matrix)))
    asymmetry = upcast_matrix.mT - upcast_matrix
    is_asymmetric = xp.abs(asymmetry) > sqrt_tolerance[..., :, None] * sqrt_tolerance[..., None, :]
    if read_any(is_asymmetric):
        location = read_error_location(names, is_asymmetric)
        raise ValueError(f"{name} must be symmetric, got an asymmetric matrix{location}")
    return upcast_matrix + 0.5 * asymmetry


def _factorize_dense(name: str, matrix: Array, names: FeatureNames | None) -> DenseCovariance:
    """Factorize `matrix` (..., dim, dim), or raise unless it is symmetric positive definite.

    Errors name the argument `name` and the feature `names`. Synchronizes the device.
    """
    message_prefix = f"{name} must be positive definite, got a matrix that is"
    lower = cholesky(_symmetrize(name, matrix, names), f"{message_prefix} indefinite or singular")
    covariance = DenseCovariance(lower)
    covariance.check_nonsingular(2 * eps(matrix), f"{message_prefix} singular to working precision")
    return covariance


def _make_low_rank_fields(
    mean: Array,
    factor: Array,
    diag: Array,
    *,
    factor_name: str,
    names: FeatureNames | None,
    allow_singular: bool,
) -> tuple[Array, Covariance]:
    """Validate the parameters of an `LRDMvNormal`, and return its mean and covariance fields.

    Errors call `factor` by `factor_name`, and list the feature `names` at fault. Synchronizes the
    device.
    """
    dim = _check_mean(mean)
    if diag.ndim == 0:
        diag = broadcast_batch(diag, (dim,), 0)
    check_shape(factor_name, factor, dim, "rank")
    check_shape("diag", diag, dim)
    check_broadcastable(**{factor_name: factor.shape[:-2]}, diag=diag.shape[:-1])
    check_finite(names, mean=mean, diag=diag)
    check_finite(names, -2, **{factor_name: factor})
    working_dtype = get_working_dtype(mean)
    if is_traced(diag):
        # A traced value cannot raise, so an invalid entry becomes NaN and cannot pass as valid
        # later. 0 × diag does that on purpose for an infinite one.
        diag = diag + detach(get_namespace(diag).where(diag < 0, math.nan, 0 * diag))
    covariance = LowRankCovariance(copy(factor, working_dtype), copy(diag, working_dtype))
    if as_bool("allow_singular", allow_singular):
        check_non_negative("diag", diag, names)
        resolution = semidefinite.get_resolution(mean[..., None])
        semidefinite_covariance = SemidefiniteCovariance.from_nondifferentiable(
            *covariance._get_fields(), resolution
        )
        return _make_fields(mean, semidefinite_covariance)
    if read_any(diag <= 0):
        check_non_negative("diag", diag, names)
        has_zero_variance = covariance.variance() == 0
        if read_any(has_zero_variance):
            raise ValueError(
                f"the covariance is singular: diag is zero on a zero row of {factor_name}"
                + read_error_location(names, has_zero_variance)
            )
    covariance.latent_posterior.check_nonsingular()
    return _make_fields(mean, covariance)
