"""The multivariate Student-t distribution, over any covariance structure."""

import math
from typing import Any, ClassVar, Self

from .._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    copy,
    differentiable_abs,
    eye,
    from_host,
    get_device,
    get_namespace,
    get_working_dtype,
    ignore_float_errors,
    is_array,
    upcast,
)
from .._backend.autodiff import Array
from .._backend.host_transfer import read_any, read_scalar, to_host
from .._backend.pytree import cached_array_property, with_backend_context
from .._backend.random import RandomGenerator
from .._backend.validation.arrays import as_lossless_float, check_broadcastable
from .._covariance.density_generators import StudentDensityGenerator
from .._covariance.projection import Projection
from .._kernels.rowwise import add_into, scale_in_place
from .._kernels.tails import GAUSSIAN_LIMIT_DF
from .base import Distribution
from .ellipse import Ellipse
from .gaussian import Gaussian
from .missing import Imputation
from .quantiles import UnivariateMarginals


class StudentT(Distribution["StudentT"]):
    """A multivariate Student-t distribution: a Gaussian with a random scale for each sample.

    With squared Mahalanobis distance q under the Gaussian, the density is proportional to
    (1 + q / df)^(−(df + dim) / 2). Each method costs as much as for that Gaussian.

    For df ≤ 1, the mean and the covariance matrix are NaN. For 1 < df ≤ 2, variances are infinite
    and covariances are NaN. For df > 2, both are df / (df − 2) times those of the Gaussian.

    Parameters
    ----------
    gaussian : Gaussian
        Its mean is the location, and its covariance the scale matrix.
    df : (...)
        Degrees of freedom, which broadcast against its batch. Infinity gives the Gaussian.

    Examples
    --------
    >>> t = lg.StudentT(lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], 1), df=4)
    >>> t.variance, t.logpdf([1, 2, 0]).round(3)
    (array([ 4., 10.,  4.]), np.float64(-4.637))
    >>> conditional = t.condition([0], [[0], [10]])  # an outlier increases the other variances
    >>> conditional.variance.round(2)
    array([[ 4.,  2.],
           [54., 27.]])
    """

    _fields: ClassVar = {"_gaussian": 0, "_df": 0, "_scale": 0}
    _gaussian: Gaussian
    _df: Array
    _scale: Array

    @with_backend_context
    @ignore_float_errors()
    def __init__(self, gaussian: Gaussian, df: Any) -> None:
        if not isinstance(gaussian, Gaussian):
            raise TypeError(f"gaussian must be a Gaussian, got {type(gaussian).__name__}")
        df, _ = as_lossless_float("df", df, gaussian._mean)
        check_broadcastable(df=df.shape, gaussian=gaussian.batch_shape)
        xp = get_namespace(df)
        if read_any((df <= 0) | (df != df)):
            raise ValueError(f"df must be positive, got {read_scalar(xp.min(df), math.nan):g}")
        df = copy(df, get_working_dtype(df))
        scale = xp.ones((), dtype=df.dtype, device=get_device(df))
        student = self._from_params(gaussian._with_names(None), StudentDensityGenerator(df, scale))
        self._set_fields(*student._get_fields())
        self._names = gaussian._names

    @classmethod
    def _from_params(cls, gaussian: Gaussian, density: StudentDensityGenerator) -> Self:
        """Build a Student-t from `gaussian` and the `df` and `scale` of `density`, unvalidated."""
        batch_shape = broadcast_shapes(gaussian.batch_shape, density.df.shape, density.scale.shape)
        if batch_shape != gaussian.batch_shape:
            mean = broadcast_batch(gaussian._mean, batch_shape, 1)
            gaussian = Gaussian._from_params(mean, gaussian._stored_covariance)
        return cls._from_fields(gaussian, density.df, density.scale)

    def _get_jax_children(self) -> list[Any]:
        # vmap needs every leaf, so `df` and `scale` too, to have the full batch shape.
        gaussian, *parameters = self._get_fields()
        mean = gaussian._get_first_leaf()
        if is_array(mean) and all(is_array(leaf) and leaf.ndim < mean.ndim for leaf in parameters):
            parameters = [
                broadcast_batch(leaf, broadcast_shapes(leaf.shape, mean.shape[:-1]), 0)
                for leaf in parameters
            ]
        return [gaussian, *parameters]

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        gaussian, df, scale = leaves
        return gaussian, differentiable_abs(df), differentiable_abs(scale)

    def __repr__(self) -> str:
        details = self._gaussian._stored_covariance.structure.get_repr_fields()
        if self._df.ndim == 0:
            details["df"] = f"{read_scalar(self._df, math.nan):.4g}"
        return self._format_repr(**details)

    @property
    def _like(self) -> Array:
        return self._gaussian._mean

    @cached_array_property
    def _density_generator(self) -> StudentDensityGenerator:
        """The density generator, with `df` capped at `GAUSSIAN_LIMIT_DF` to keep it finite."""
        df = get_namespace(self._df).where(
            self._df > GAUSSIAN_LIMIT_DF, GAUSSIAN_LIMIT_DF, self._df
        )
        return StudentDensityGenerator(df, self._scale)

    @property
    def batch_shape(self) -> Shape:
        return self._gaussian.batch_shape

    @property
    def gaussian(self) -> Gaussian:
        """The Gaussian with this location, whose covariance times `scale` is the scale matrix."""
        return self._gaussian._with_names(self._names)

    @property
    @with_backend_context
    def df(self) -> Array:
        """The degrees of freedom, of shape `batch_shape`."""
        # Multiplying by 1 copies the field, which the caller could otherwise modify.
        return self._gaussian._to_output(self._df * 1, 0)

    @property
    @with_backend_context
    def scale(self) -> Array:
        """The multiplier of the Gaussian's covariance, of shape `batch_shape`.

        It is 1 until conditioning gives each row its own value.
        """
        # Multiplying by 1 copies the field, which the caller could otherwise modify.
        return self._gaussian._to_output(self._scale * 1, 0)

    @property
    @with_backend_context
    def mean(self) -> Array:
        return self._get_mean()

    @property
    @with_backend_context
    def variance(self) -> Array:
        return self._gaussian._to_output(self._compute_variance(), 1)

    @with_backend_context
    @ignore_float_errors()
    def cov(self) -> Array:
        covariance = self._gaussian._covariance
        factor = self._density_generator.compute_variance_factor()
        covariance.check_square_size(broadcast_shapes(covariance.batch_shape, factor.shape))
        cov = covariance.to_array() * factor[..., None, None]
        cov = mask_undefined_covariance(cov, self._compute_variance())
        return self._gaussian._to_output(cov, 2)

    @with_backend_context
    def entropy(self) -> Array:
        """The differential entropy in nats, of shape `batch_shape`."""
        covariance = self._gaussian._covariance
        entropy = self._density_generator.entropy(covariance.logdet, covariance.support_dim)
        return self._gaussian._to_output(entropy, 0)

    @with_backend_context
    def ellipse(self, probability: float) -> Ellipse:
        """The smallest region that contains `probability`, with the size limit of `cov`.

        The squared Mahalanobis distance under the scale matrix, divided by `dim`, follows an F
        distribution. SciPy computes its quantile, so `df` is read from the device.
        """
        # Derivation: student-density.
        from scipy.special import fdtri

        center, radii, axes = self._gaussian.ellipse(probability)
        df, scale = self._density_generator
        max_df = 1e12  # The F quantile here stands for its Gaussian limit.
        gaussian_quantile = fdtri(self.dim, max_df, float(probability))
        student_quantile = fdtri(self.dim, to_host(df).clip(max=max_df), float(probability))
        quantile_ratio = from_host(student_quantile / gaussian_quantile, df, df.dtype)
        radius_factor = get_namespace(radii).sqrt(scale * quantile_ratio)
        return Ellipse(center, radii * self._downcast(radius_factor)[..., None], axes)

    def _compute_variance(self) -> Array:
        """Compute the variance of each coordinate (..., dim), in working precision."""
        factor = self._density_generator.compute_variance_factor()
        return self._gaussian._compute_variance() * factor[..., None]

    def _get_mean(self) -> Array:
        """Return the mean (*batch_shape, dim): the location, or NaN where df ≤ 1."""
        return self._mask_undefined_mean(self._like, self._density_generator)

    @staticmethod
    def _mask_undefined_mean(location: Array, density: StudentDensityGenerator) -> Array:
        """Return `location` (..., dim), with NaN where `density.df` ≤ 1 and no mean exists."""
        return get_namespace(location).where(density.df[..., None] > 1, location, math.nan)

    def _with_dtype(self, dtype: Any) -> Self:
        return self._with_gaussian(self._gaussian._with_dtype(dtype))._with_names(self._names)

    @property
    def _is_singular_allowed(self) -> bool:
        return self._gaussian._is_singular_allowed

    def _with_gaussian(self, gaussian: Gaussian) -> Self:
        """Return the Student-t with this `df` and `scale` over another `gaussian`."""
        return self._from_params(gaussian, StudentDensityGenerator(self._df, self._scale))

    def _get_member(self, index: int) -> Self:
        """Return the Student-t at `index` of the last batch axis."""

        def select_member(parameter: Array) -> Array:
            shape = broadcast_shapes(parameter.shape, self.batch_shape[-1:])
            return broadcast_batch(parameter, shape, 0)[..., index]

        density = StudentDensityGenerator(select_member(self._df), select_member(self._scale))
        return self._from_params(self._gaussian._get_member(index), density)

    def _get_univariate_marginals(self) -> UnivariateMarginals:
        df, scale = (parameter[..., None] for parameter in self._density_generator)
        marginals = self._gaussian._get_univariate_marginals()
        marginal_scale = marginals.scale * get_namespace(scale).sqrt(scale)
        return UnivariateMarginals(marginals.location, marginal_scale, df)

    @cached_array_property
    def _log_normalizer(self) -> Array:
        """The log-density at the location, in working precision."""
        covariance = self._gaussian._covariance
        return self._density_generator.compute_log_normalizer(
            covariance.logdet, covariance.support_dim
        )

    def _logpdf(self, x: Array, observed: Array = None) -> Array:
        if observed is not None:
            projection = self._gaussian._project_observed(x, observed).projection
            return self._density_generator.logpdf(projection)
        squared_distance = self._gaussian._squared_mahalanobis(x)
        support_dim = self._gaussian._covariance.support_dim
        log_kernel = self._density_generator.compute_log_kernel(squared_distance, support_dim)
        return log_kernel + cast(self._log_normalizer, x.dtype)

    def _impute_with_logpdf(self, x: Array, observed: Array) -> Imputation:
        """Compute the log-density of the `observed` entries of `x`, and the conditional moments."""
        projection, location, gaussian_variance = self._gaussian._project_observed(
            x, observed, return_moments=True
        )
        conditional_density = self._density_generator.condition(
            projection.squared_distance, projection.n_observed
        )
        factor = cast(conditional_density.compute_variance_factor(), gaussian_variance.dtype)
        return Imputation(
            logpdf=self._density_generator.logpdf(projection),
            mean=self._mask_undefined_mean(location, conditional_density),
            variance=gaussian_variance * factor[..., None],
        )

    def _impute(self, x: Array, observed: Array) -> tuple[Array, Array]:
        imputation = self._impute_with_logpdf(x, observed)
        return imputation.mean, imputation.variance

    @ignore_float_errors()
    def _sample(self, shape: Shape, generator: RandomGenerator, out: Array) -> Array:
        samples = self._gaussian._sample_centered(self.batch_shape, generator, shape, out)
        df, scale = (
            broadcast_batch(parameter, (*shape, *self.batch_shape), 0)
            for parameter in self._density_generator
        )
        samples = apply_student_scaling(samples, StudentDensityGenerator(df, scale), generator)
        return add_into(samples, self._like, out)

    def _sample_missing(self, x: Array, observed: Array, generator: RandomGenerator) -> Array:
        projection = self._gaussian._project_observed(x, observed).projection
        squared_distance = projection.squared_distance
        n_observed = upcast(projection.n_observed)
        noise_density = self._density_generator.condition(squared_distance, n_observed)
        noise = self._gaussian._sample_centered(x.shape[:-1], generator)
        noise = apply_student_scaling(noise, noise_density, generator)
        return self._gaussian._condition_draws(x, observed, noise)

    def _marginal(self, keep: Array) -> StudentT:
        return self._with_gaussian(self._gaussian._marginal(keep))

    def _condition(self, given: Array, values: Array, keep: Array, dtype: DType) -> StudentT:
        if not given.size:
            return self._with_gaussian(self._gaussian._condition(given, values, keep, dtype))
        result = self._gaussian._condition_with_evidence(
            given, values, keep, dtype, return_evidence=True
        )
        return self._build_conditional(result.conditional, result.evidence)

    def _build_conditional(self, conditional: Gaussian, evidence: Projection) -> StudentT:
        """Build the conditional Student-t from the Gaussian's `conditional`.

        `evidence` is the projection of the given values, which updates `df` and `scale`.
        """
        density = self._density_generator.condition(evidence.squared_distance, evidence.n_observed)
        # `density.df` is capped, so add to the stored `df`, which may be infinite.
        df = self._df + evidence.n_observed
        return self._from_params(conditional, StudentDensityGenerator(df, density.scale))

    def _affine(self, matrix: Array, offset: Array, dtype: DType, allow_singular: bool) -> StudentT:
        return self._with_gaussian(self._gaussian._affine(matrix, offset, dtype, allow_singular))


def apply_student_scaling(
    samples: Array, density: StudentDensityGenerator, generator: RandomGenerator
) -> Array:
    """Turn zero-mean Gaussian `samples` (..., dim), which may be overwritten, into Student-t.

    Each is multiplied by √(scale / u), for u ~ Gamma(df / 2, rate df / 2). `density` holds the
    `df` and `scale`, and its `df` must have one entry per sample.

    Derivation: student-density.
    """
    half_df = density.df / 2
    multipliers = get_namespace(half_df).sqrt(density.scale * half_df / generator.gamma(half_df))
    return scale_in_place(samples, cast(multipliers, samples.dtype)[..., None])


def mask_undefined_covariance(cov: Array, variance: Array) -> Array:
    """Replace each row of `cov` (..., dim, dim) whose `variance` (..., dim) is not finite.

    Such a row has that variance on the diagonal, and NaN elsewhere.
    """
    xp = get_namespace(cov)
    undefined_cov = xp.where(eye(cov.shape[-1], cov) > 0, variance[..., None], math.nan)
    return xp.where(xp.isfinite(variance)[..., None], cov, undefined_cov)
