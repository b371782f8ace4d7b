"""The Gaussian distribution, implemented once for all covariance structures."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from .._backend import tuning
from .._backend.arrays import (
    DType,
    Shape,
    as_read_only,
    broadcast_batch,
    broadcast_shapes,
    cast,
    get_namespace,
    ignore_float_errors,
    is_array,
    take,
    upcast,
    zeros,
)
from .._backend.autodiff import Array, has_autodiff, is_immutable, is_inplace_unsafe
from .._backend.host_transfer import clip_negative
from .._backend.parallel.blocking import map_rows
from .._backend.parallel.executor import get_block_size
from .._backend.pytree import cached_array_property, with_backend_context
from .._backend.random import RandomGenerator
from .._backend.validation.arrays import as_integer
from .._covariance.autodiff.surrogate import SurrogateGradientCovariance, make_differentiable
from .._covariance.base import Covariance, RowTransform
from .._covariance.density_generators import GAUSSIAN_DENSITY, LOG_2PI
from .._covariance.dispatch import compute_affine_covariance, mask_covariance
from .._covariance.operations import linear_singular
from .._covariance.operations.eigenpairs import compute_covariance_eigenpairs
from .._covariance.projection import Projection, Projector
from .._kernels.products import matmul, transform_rows
from .._kernels.rowwise import add_into, center_rows
from .base import Distribution
from .ellipse import Ellipse
from .missing import Imputation, ObservedProjection, project_observed_rows
from .quantiles import UnivariateMarginals


class GaussianConditional(NamedTuple):
    """A conditional Gaussian, with the evidence that a mixture or a Student-t also needs."""

    conditional: Gaussian
    """The distribution of the kept coordinates."""
    given_marginal: Any
    """The marginal `Gaussian` of the given coordinates. May be None if not requested."""
    evidence: Any
    """The `Projection` of the values under `given_marginal`, in working precision, or None."""


class Gaussian(Distribution["Gaussian"]):
    """A multivariate normal distribution N(μ, Σ), whatever the structure of Σ.

    Build one as `MvNormal` or `LRDMvNormal`. `LinearGaussian` returns the base class `Gaussian`
    for a large state: it stores O(dim × rank) numbers, but Σ is not of the form F Fᵀ + D.
    """

    _fields: ClassVar = {"_mean": 1, "_stored_covariance": 0}
    _class_by_structure: ClassVar[dict[type[Covariance], type[Gaussian]]] = {}
    _mean: Array
    _compute_covariance: Callable[[], Covariance]
    _density_generator: ClassVar = GAUSSIAN_DENSITY

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("Gaussian has no constructor of its own: use MvNormal or LRDMvNormal")

    @staticmethod
    def _from_params(mean: Array, covariance: Covariance) -> Gaussian:
        """Build a Gaussian from `mean` (..., dim) and `covariance`, without validation.

        The structure of `covariance` selects the subclass, and `mean` sets the dtype.
        """
        like = covariance.like
        if like.ndim > 2:
            mean = broadcast_batch(mean, broadcast_shapes(mean.shape[:-1], like.shape[:-2]), 1)
        subclass = Gaussian._class_by_structure.get(type(covariance.structure), Gaussian)
        gaussian = subclass._from_fields(mean, _drop_unused_surrogate(covariance))
        if not has_autodiff(like):
            gaussian._covariance = covariance
        return gaussian

    @classmethod
    def _defer_covariance(cls, mean: Array, compute: Callable[[], Covariance]) -> Self:
        """Build a Gaussian that calls `compute` when its covariance is first needed.

        `mean` has the full batch shape, and `compute` returns this class's structure.
        """
        gaussian = object.__new__(cls)
        gaussian._mean = mean
        gaussian._compute_covariance = compute
        return gaussian

    @cached_array_property
    def _stored_covariance(self) -> Covariance:
        """The covariance field. Only `_defer_covariance` leaves it to be computed here."""
        return self._compute_covariance()

    @cached_array_property
    def _covariance(self) -> Covariance:
        """The covariance to compute with: the stored one, with a surrogate if gradients need it."""
        return make_differentiable(self._stored_covariance)

    def _get_jax_children(self) -> list[Any]:
        # vmap maps the first axis of every leaf, so all leaves need the same number of batch axes.
        mean, covariance = self._get_fields()
        leaf = covariance._get_first_leaf()
        if is_array(mean) and is_array(leaf):
            covariance = _drop_unused_surrogate(covariance)
        if hasattr(mean, "ndim") and hasattr(leaf, "ndim") and mean.ndim >= leaf.ndim:
            n_new_axes = mean.ndim + 1 - leaf.ndim
            covariance = covariance.broadcast_batch((1,) * n_new_axes + covariance.batch_shape)
        return [mean, covariance]

    def __repr__(self) -> str:
        return self._format_repr(**self._stored_covariance.structure.get_repr_fields())

    @property
    def _like(self) -> Array:
        return self._mean

    @property
    def batch_shape(self) -> Shape:
        return tuple(self._mean.shape[:-1])

    @property
    @with_backend_context
    def mean(self) -> Array:
        # Derivation: mode.
        return as_read_only(self._mean, self._mean.dtype)

    @property
    @with_backend_context
    def variance(self) -> Array:
        return self._to_output(self._covariance.variance(), 1)

    @with_backend_context
    def cov(self) -> Array:
        return self._to_output(self._covariance.to_array_as(self._mean.dtype), 2)

    @with_backend_context
    def precision(self) -> Array:
        """Σ⁻¹, with the shape and size limit of `cov`. To apply it to vectors, use `solve`."""
        return self._to_output(self._covariance.precision(), 2)

    @with_backend_context
    def cholesky(self) -> Array:
        """The lower-triangular L with L Lᵀ = Σ, with the shape and size limit of `cov`."""
        lower = self._covariance.cholesky()
        return self._to_output(as_read_only(lower, self._mean.dtype), 2)

    def second_moment(self) -> Array:
        self._covariance.check_square_size(self.batch_shape)
        return super().second_moment()

    @with_backend_context
    def logdet(self) -> Array:
        """log det Σ, of shape `batch_shape`; for low rank, log det D + log det(I + FᵀD⁻¹F).

        For a singular Σ the determinant is the product of its positive eigenvalues.
        """
        # Multiplying by 1 copies the cached array, which the caller could otherwise modify.
        return self._to_output(self._covariance.logdet * 1, 0)

    @with_backend_context
    def entropy(self) -> Array:
        """½ log det 2πeΣ, in nats, of shape `batch_shape`.

        Examples
        --------
        >>> lg.MvNormal([0], [[1]]).entropy().round(3)
        np.float64(1.419)
        """
        # Derivation: entropy, low-rank-entropy.
        mean, covariance = self._mean, self._covariance
        entropy = 0.5 * (covariance.logdet + covariance.support_dim * (1 + LOG_2PI))
        entropy = cast(entropy, mean.dtype)
        return entropy if mean.ndim == 1 else broadcast_batch(entropy, self.batch_shape, 0)

    @with_backend_context
    @ignore_float_errors()
    def solve(self, v: Any) -> Array:
        """Σ⁻¹v for each row of `v`: `(..., dim)` to `(..., dim)`, in O(dim × rank) each.

        Examples
        --------
        >>> lg.MvNormal([0, 0], [[2, 0], [0, 4]]).solve([1, 1]).round(3)
        array([0.5 , 0.25])
        """
        v, dtype = self._check_samples("v", v)
        solution = cast(self._transform_rows(self._covariance.solve, v), dtype)
        return broadcast_batch(solution, broadcast_shapes(v.shape[:-1], self.batch_shape), 1)

    @with_backend_context
    @ignore_float_errors()
    def squared_mahalanobis(self, x: Any, observed: Any = None) -> Array:
        """(x − μ)ᵀΣ⁻¹(x − μ): `(..., dim)` to `(...)`, in O(dim × rank) per sample.

        With a mask `observed`, as in `logpdf`, each row uses only its observed coordinates.

        Examples
        --------
        >>> lg.MvNormal([0, 0], [[4, 0], [0, 1]]).squared_mahalanobis([2, 2]).round(3)
        np.float64(5.0)
        """
        if observed is None:
            x, dtype = self._check_samples("x", x)
            return cast(clip_negative(self._squared_mahalanobis(x)), dtype)
        x, observed, dtype = self._check_masked_samples(x, observed)
        projection = self._project_observed(x, observed).projection
        return cast(clip_negative(projection.squared_distance), dtype)

    @with_backend_context
    def principal_axes(self, k: int) -> tuple[Array, Array]:
        """The `k` directions of greatest variance: the leading eigenpairs of Σ.

        A large low-rank Σ is never formed; a few iterations of O(dim × (k + rank)²) find them.

        Returns
        -------
        variances : (*batch_shape, k)
            The eigenvalues, largest first.
        axes : (*batch_shape, dim, k)
            Unit eigenvectors in columns, each with its largest entry positive.

        Examples
        --------
        >>> variances, axes = lg.MvNormal([0, 0], [[2, 1], [1, 2]]).principal_axes(1)
        >>> variances.round(3), axes.T.round(3)
        (array([3.]), array([[0.707, 0.707]]))
        """
        variances, axes = compute_covariance_eigenpairs(
            self._covariance, as_integer("k", k, 1, self.dim)
        )
        return self._to_output(variances, 1), self._to_output(axes, 2)

    @with_backend_context
    def ellipse(self, probability: float) -> Ellipse:
        """The smallest region that contains `probability`, with the size limit of `cov`.

        Its radii are √(c λᵢ), where c is that quantile of χ² with `dim` degrees of freedom.

        Examples
        --------
        >>> lg.MvNormal([0, 0], [[4, 0], [0, 1]]).ellipse(0.95).radii.round(3)
        array([4.895, 2.448])
        """
        # Derivation: ellipse-probability, ellipsoid-probability.
        from scipy.special import gammaincinv

        if not hasattr(probability, "__float__"):
            raise TypeError(f"probability must be a number, got {probability!r}")
        if not 0 < probability < 1:
            raise ValueError(f"probability must lie strictly between 0 and 1, got {probability}")
        self._covariance.to_invertible("ellipse")
        variances, axes = self.principal_axes(self.dim)
        quantile = 2 * float(gammaincinv(self.dim / 2, float(probability)))
        return Ellipse(self.mean, get_namespace(axes).sqrt(quantile * variances), axes)

    def _to_output(self, array: Array, core_ndim: int) -> Array:
        """Cast `array` to this distribution's dtype, and broadcast it to `batch_shape`.

        The last `core_ndim` axes of `array` are not batch axes.
        """
        if core_ndim == 2 and is_immutable(array) and array.shape[-1] == self.dim:
            self._covariance.check_square_size(self.batch_shape)  # JAX copies what it broadcasts.
        return broadcast_batch(self._downcast(array), self.batch_shape, core_ndim)

    def _with_dtype(self, dtype: Any) -> Self:
        mean = cast(self._mean, dtype)
        covariance = _drop_unused_surrogate(self._stored_covariance)
        return self._from_fields(mean, covariance)._with_names(self._names)

    @property
    def _gaussian(self) -> Gaussian:
        """This distribution. It mirrors `StudentT._gaussian`, so a mixture can hold either."""
        return self

    @property
    def _is_singular_allowed(self) -> bool:
        return self._stored_covariance.is_singular_allowed

    def _with_gaussian(self, gaussian: Gaussian) -> Gaussian:
        """Return `gaussian`. It mirrors `StudentT._with_gaussian`, for use by a mixture."""
        return gaussian

    def _get_member(self, index: int) -> Gaussian:
        """Return the Gaussian at `index` of the last batch axis."""
        mean, covariance = self._get_fields()
        batch_shape = broadcast_shapes(covariance.batch_shape, mean.shape[-2:-1])
        covariance = covariance.broadcast_batch(batch_shape)
        return self._from_params(mean[..., index, :], covariance.get_member(index))

    def _get_mean(self) -> Array:
        """Return the mean (*batch_shape, dim), without making it read-only."""
        return self._mean

    def _compute_variance(self) -> Array:
        """Compute the diagonal of Σ in working precision, with the covariance's batch shape."""
        return self._covariance.variance()

    def _get_univariate_marginals(self) -> UnivariateMarginals:
        std = get_namespace(self._mean).sqrt(self._compute_variance())
        return UnivariateMarginals(upcast(self._mean), std)

    def _get_block_rows(self, x: Array, row_size: int, min_rows: int = 1) -> int:
        """Return the rows per block of `x`, if each needs `row_size` elements of workspace.

        The result is at least `min_rows`.
        """
        block_size, min_rows_for_rank = self._block_limits
        block_size = max(block_size, get_block_size(x))
        return max(block_size // max(1, row_size), min_rows_for_rank, min_rows)

    @cached_array_property
    def _block_limits(self) -> tuple[int, int]:
        """The elements per block for these parameters, and the minimum rows per block.

        With at least `rank` rows (capped at 256), a matrix product is not limited by memory
        bandwidth.
        """
        return get_block_size(*self._get_leaves()), min(max(self._covariance.rank, 1), 256)

    def _map_rows(
        self,
        function: Callable[..., Any],
        operands: tuple[Array, ...],
        row_size: int,
        min_rows: int = 1,
    ) -> Any:
        """Apply `function` to blocks of `operands`, which broadcast against the covariance batch.

        Each row needs `row_size` elements of workspace, and the block length is at least
        `min_rows`. See `map_rows` for the layout of a block.
        """
        covariance = self._covariance
        block_rows = self._get_block_rows(operands[0], row_size, min_rows)
        return map_rows(
            function,
            operands,
            covariance.batch_shape,
            block_rows,
            threaded=covariance.is_threadable,
        )

    def _transform_rows(self, transform: RowTransform, x: Array, center: Array = None) -> Array:
        """Apply the linear `transform` to the rows of `x` (..., dim), minus `center` if given.

        It is computed in working precision, and returned in the dtype of `x`.
        """

        def transform_block(x_block: Array, center: Array = None) -> Array:
            centered = upcast(x_block) if center is None else center_rows(x_block, center)
            return cast(transform(centered), x.dtype)

        operands = (x,) if center is None else (x, upcast(center))
        row_size = self.dim * math.prod(self._covariance.batch_shape)
        return self._map_rows(transform_block, operands, row_size)

    def _project_blocks(
        self, x: Array, dtype: DType, extract: Callable[[Projection], Any], latent_size: int = 0
    ) -> Any:
        """Project `x` (..., dim) in blocks, and assemble `extract(projection)` of each block.

        The projections are accurate to `dtype`. A positive `latent_size` requests
        `Projection.latent`, and is the number of workspace elements per row that this needs.
        """
        mean, covariance = self._mean, self._covariance
        return_latent = latent_size > 0
        operands: tuple[Array, ...] = (x,)
        if not self._has_shared_rows(x):
            # The means may differ between blocks, so each block builds a projector. This one only
            # gives the workspace size.
            projector = self._projector
            operands = (x, mean)
        elif dtype == mean.dtype:
            projector = self._shared_projector
        else:
            projector = covariance.make_projector(mean[..., None, :], dtype, has_shared_rows=True)

        def project_block(x_block: Array, means: Array = None) -> Any:
            project = projector if means is None else covariance.make_projector(means, dtype)
            return extract(project(x_block, return_latent=return_latent))

        row_size = max(projector.get_row_workspace_size(x), latent_size, 1)
        # Each block reads all parameters of the batch, so it may use as much memory as they do.
        min_rows = min(math.prod(covariance.like.shape) // row_size, 2 * tuning.MIN_PRECOMPUTE_ROWS)
        return self._map_rows(project_block, operands, row_size, min_rows)

    def _has_shared_rows(self, x: Array) -> bool:
        """Whether all batch members share the rows of `x`, and enough to justify precomputation."""
        batch_shape = self._covariance.batch_shape
        return (
            math.prod(x.shape[-len(batch_shape) - 1 : -1]) == 1
            and batch_shape == self.batch_shape
            and math.prod(x.shape[:-1]) >= tuning.MIN_PRECOMPUTE_ROWS
            and not is_inplace_unsafe(x)
        )

    @cached_array_property
    def _projector(self) -> Projector:
        """The projector about the mean, accurate to this distribution's dtype."""
        return self._covariance.make_projector(self._mean, self._mean.dtype)

    @cached_array_property
    def _shared_projector(self) -> Projector:
        """The projector for many rows that all batch members share. See `_has_shared_rows`."""
        mean = self._mean
        return self._covariance.make_projector(mean[..., None, :], mean.dtype, has_shared_rows=True)

    def _squared_mahalanobis(self, x: Array) -> Array:
        """Compute the squared Mahalanobis distance (...) of `x` (..., dim), in the dtype of `x`.

        Rounding can make it slightly negative.
        """
        if self._is_small_input(x):
            return cast(self._project_unblocked(x).squared_distance, x.dtype)
        return self._project_blocks(
            x, x.dtype, lambda projection: cast(projection.squared_distance, x.dtype)
        )

    def _make_projection(self, squared_distance: Array) -> Projection:
        """Build the `Projection` of complete rows from their `squared_distance`, in its dtype."""
        dtype = squared_distance.dtype
        logdet, support_dim = self._covariance.logdet, self._covariance.support_dim
        if not isinstance(support_dim, int):
            support_dim = cast(support_dim, dtype)
        return Projection(squared_distance, cast(logdet, dtype), support_dim)

    def _logpdf(self, x: Array, observed: Array = None) -> Array:
        if observed is not None:
            return GAUSSIAN_DENSITY.logpdf(self._project_observed(x, observed).projection)
        if not self._is_small_input(x):
            return GAUSSIAN_DENSITY.logpdf(self._make_projection(self._squared_mahalanobis(x)))
        if x.ndim == 2 and x.shape[0] == 1:  # Arithmetic on scalars is several times faster.
            return cast(GAUSSIAN_DENSITY.logpdf(self._project_unblocked(x[0, :])), x.dtype)[None]
        return cast(GAUSSIAN_DENSITY.logpdf(self._project_unblocked(x)), x.dtype)

    def _is_small_input(self, x: Array) -> bool:
        """Whether `x` is so small that splitting it into blocks would dominate the run time."""
        return bool(
            self._mean.ndim == 1 and x.ndim <= 2 and math.prod(x.shape) <= tuning.MAX_UNBLOCKED_SIZE
        )

    def _project_unblocked(self, x: Array) -> Projection:
        """Project `x`, of shape (dim,) or (n_samples, dim), in one call of a cached projector."""
        projector = self._projector if x.dtype == self._mean.dtype else self._upcast_projector
        return projector(x)

    @cached_array_property
    def _upcast_projector(self) -> Projector:
        """The projector that is accurate to working precision, for rows of another dtype."""
        return self._covariance.make_projector(self._mean, self._covariance.like.dtype)

    def _impute_with_logpdf(self, x: Array, observed: Array) -> Imputation:
        """Compute the log-density of the `observed` entries of `x`, and the conditional moments."""
        projection, mean, variance = self._project_observed(x, observed, return_moments=True)
        return Imputation(GAUSSIAN_DENSITY.logpdf(projection), mean, variance)

    def _impute(self, x: Array, observed: Array) -> tuple[Array, Array]:
        imputation = self._impute_with_logpdf(x, observed)
        return imputation.mean, imputation.variance

    def _project_observed(
        self, x: Array, observed: Array, *, return_moments: bool = False
    ) -> ObservedProjection:
        """Project the `observed` entries of `x` (..., dim), in blocks.

        With `return_moments`, also compute each entry's conditional mean and variance.
        Grouping the rows by pattern may synchronize the device.
        """
        batch_shape = self._covariance.batch_shape
        project_block = functools.partial(project_observed_rows, self._covariance, return_moments)
        # Larger blocks than usual let more rows share the factorization of a pattern.
        block_rows = 8 * self._get_block_rows(x, self.dim * math.prod(batch_shape))
        squared_distance, logdet, n_observed, *moments = map_rows(
            project_block, (x, self._mean, observed), batch_shape, block_rows
        )
        projection = Projection(squared_distance, logdet, n_observed)
        if not return_moments:
            return ObservedProjection(projection)
        mean, variance = moments
        mean = self._covariance.check_on_support(mean, squared_distance)
        return ObservedProjection(projection, mean, variance)

    def _mask_coordinates(self, observed: Array) -> Gaussian:
        """Return this Gaussian with an independent N(0, 1) where `observed` (..., dim) is false."""
        mean = get_namespace(observed).where(observed, self._mean, 0.0)
        return self._from_params(mean, mask_covariance(self._covariance, observed))

    def _sample_centered(
        self, batch_shape: Shape, generator: RandomGenerator, shape: Shape = (), out: Array = None
    ) -> Array:
        """Draw samples of x − μ, of shape (*shape, *batch_shape, dim), into `out` if given.

        This distribution's batch shape must broadcast to `batch_shape`.
        """
        zero_mean = broadcast_batch(zeros((self.dim,), self._mean), batch_shape, 1)
        return self._from_params(zero_mean, self._stored_covariance)._sample(shape, generator, out)

    def _sample_missing(self, x: Array, observed: Array, generator: RandomGenerator) -> Array:
        return self._condition_draws(x, observed, self._sample_centered(x.shape[:-1], generator))

    def _condition_draws(self, x: Array, observed: Array, noise: Array) -> Array:
        """Turn zero-mean samples `noise` into samples given the `observed` entries of `x`.

        This is Matheron's rule: the conditional mean of the missing values, plus the residual of
        `noise` after regression on its own observed entries. All arrays are (..., dim).

        Derivation: conditional-draw.
        """
        noise = upcast(noise)
        return self._project_observed(upcast(x) - noise, observed, return_moments=True).mean + noise

    def _sample(self, shape: Shape, generator: RandomGenerator, out: Array) -> Array:
        mean, covariance = self._mean, self._covariance
        if mean.ndim > 1:
            # This view has one entry per sample. It only tells `map_rows` the shape of the result.
            placeholder = broadcast_batch(mean[..., :1], (*shape, *self.batch_shape), 1)

            def draw_batched_block(mean: Array, placeholder: Array) -> Array:
                return covariance.draw_samples(generator, tuple(placeholder.shape[:-1]), mean)

            row_size = self.dim * math.prod(covariance.batch_shape)
            block_rows = generator.get_block_rows(self._get_block_rows(mean, row_size), row_size)
            return map_rows(
                draw_batched_block, (mean, placeholder), covariance.batch_shape, block_rows, out
            )

        def draw_block(block_generator: RandomGenerator, n_rows: int, out: Array) -> Array:
            return covariance.draw_samples(block_generator, (n_rows,), mean, out)

        n_samples, dim = math.prod(shape), mean.shape[0]
        if n_samples * dim < tuning.MIN_THREADED_DRAW_SIZE // 2 and out is None:
            samples = draw_block(generator, n_samples, out=None)
        else:
            block_rows = self._get_block_rows(mean, dim)
            samples = generator.draw_in_blocks(draw_block, (n_samples, dim), block_rows, out)
        has_final_shape = len(shape) == 1 or out is not None
        return samples if has_final_shape else get_namespace(mean).reshape(samples, (*shape, dim))

    def _marginal(self, keep: Array) -> Gaussian:
        return self._from_params(take(self._mean, keep, -1), self._covariance.marginal(keep))

    def _condition(self, given: Array, values: Array, keep: Array, dtype: DType) -> Gaussian:
        if given.size:
            result = self._condition_with_evidence(
                given, values, keep, dtype, return_evidence=False
            )
            return result.conditional
        batch_shape = broadcast_shapes(values.shape[:-1], self.batch_shape)
        mean = broadcast_batch(cast(take(self._mean, keep, -1), dtype), batch_shape, 1)
        return self._from_params(mean, self._covariance.marginal(keep))

    def _condition_with_evidence(
        self, given: Array, values: Array, keep: Array, dtype: DType, return_evidence: bool
    ) -> GaussianConditional:
        """Condition the coordinates `keep` on `values` (..., given.size), with results in `dtype`.

        With `return_evidence`, the result also has the marginal of `given` and the projection of
        `values` under it.
        """
        regress, covariance, given_covariance, loadings = self._covariance.condition(given, keep)
        given_mean = upcast(take(self._mean, given, -1))
        kept_mean = upcast(take(self._mean, keep, -1))
        given_marginal: Any = None
        if self._is_singular_allowed:
            # The support check needs the evidence. Its tolerance depends on the dtype of the mean,
            # so this marginal is not upcast.
            given_marginal = self._marginal(given)
            return_evidence = True
        elif return_evidence or loadings is not None:
            given_covariance = given_covariance or self._covariance.marginal(given)
            given_marginal = self._from_params(given_mean, given_covariance)

        batch_size = math.prod(covariance.batch_shape)
        if batch_size > 1 and loadings is not None and given_marginal._has_shared_rows(values):
            # One projection of the rows gives the means and the evidence of all batch members.
            def compute_means_and_distance(projection: Projection) -> tuple[Array, Array]:
                shifts = transform_rows(loadings, projection.latent)
                means = add_into(shifts, kept_mean[..., None, :], None)
                return cast(means, dtype), projection.squared_distance

            latent_size = batch_size * (covariance.dim + loadings.shape[-1])
            means, squared_distance = given_marginal._project_blocks(
                values, given_mean.dtype, compute_means_and_distance, latent_size
            )
            evidence = given_marginal._make_projection(squared_distance)
            return GaussianConditional(
                self._from_params(means, covariance), given_marginal, evidence
            )

        def compute_block_means(values: Array, given_mean: Array, kept_mean: Array) -> Array:
            return cast(add_into(regress(center_rows(values, given_mean)), kept_mean, None), dtype)

        row_size = batch_size * (given.size + keep.size)
        means = self._map_rows(compute_block_means, (values, given_mean, kept_mean), row_size)
        evidence = None
        if return_evidence:
            squared_distance = given_marginal._squared_mahalanobis(upcast(values))
            evidence = given_marginal._make_projection(squared_distance)
            means = self._covariance.check_on_support(means, squared_distance)
        return GaussianConditional(self._from_params(means, covariance), given_marginal, evidence)

    def _build_conditional(self, conditional: Gaussian, evidence: Projection) -> Gaussian:
        """Return `conditional`. It mirrors `StudentT._build_conditional`, for use by a mixture."""
        return conditional

    def _compute_affine_mean(self, matrix: Array, offset: Array) -> Array:
        """Compute `matrix` μ + `offset`, for `matrix` (..., m, dim) in working precision."""
        mean, offset = cast(self._mean, matrix.dtype), cast(offset, matrix.dtype)
        if matrix.ndim == 2:
            return matmul(mean, matrix.mT) + offset
        batch_shape = tuple(matrix.shape[:-2])
        block_rows = max(1, math.prod(self.batch_shape))
        return map_rows(lambda means: means @ matrix.mT, (mean,), batch_shape, block_rows) + offset

    def _affine(self, matrix: Array, offset: Array, dtype: DType, allow_singular: bool) -> Gaussian:
        mean = cast(self._compute_affine_mean(matrix, offset), dtype)
        covariance: Covariance
        if allow_singular:
            covariance = linear_singular.compute_affine_covariance(self._covariance, matrix, dtype)
        else:
            covariance = compute_affine_covariance(self._covariance, matrix)
        return self._from_params(mean, covariance)


def _drop_unused_surrogate(covariance: Covariance) -> Covariance:
    """Remove the gradient surrogate of `covariance`, unless it is still needed.

    It is needed if it cannot be derived from the primal covariance, and a derivative may be taken.
    """
    if type(covariance) is SurrogateGradientCovariance and not (
        covariance.explicit_surrogate and covariance.is_differentiated
    ):
        return covariance.primal
    return covariance
