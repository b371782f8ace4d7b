"""Finite mixtures of Gaussian or Student-t distributions."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .._backend import tuning
from .._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    concat_batched,
    copy,
    get_namespace,
    get_working_dtype,
    ignore_float_errors,
    indices_from_host,
    sum_last_axis,
    take,
    take_rows,
    upcast,
    zeros,
)
from .._backend.autodiff import Array, detach, is_traced
from .._backend.devices import backend_context
from .._backend.host_transfer import read_any, to_host
from .._backend.parallel.blocking import map_rows
from .._backend.parallel.executor import get_block_size, split_range
from .._backend.parallel.grouping import flatten_groups, make_padded_batches, map_index_batches
from .._backend.pytree import cached_array_property, with_backend_context
from .._backend.random import RandomGenerator
from .._backend.reductions import weighted_average
from .._backend.saturation import saturate_gradient
from .._backend.validation.arrays import (
    as_float_arrays,
    as_lossless_float,
    check_broadcastable,
    check_finite,
    check_non_negative,
    check_shape,
)
from .._backend.validation.feature_names import get_permutation
from .._covariance.density_generators import StudentDensityGenerator
from .._covariance.dispatch import stack_covariances
from .._kernels.rowwise import add_into
from .base import Distribution
from .component_parameters import ComponentParameters
from .distant_samples import rescore_distant_rows
from .gaussian import Gaussian, GaussianConditional
from .quantiles import UnivariateMarginals
from .student_t import StudentT, apply_student_scaling, mask_undefined_covariance
from .weights import MixtureWeights

Component = Gaussian | StudentT


class Mixture(Distribution["Mixture"]):
    """A mixture of Gaussian or Student-t components, p(x) = Σₖ wₖ pₖ(x), computed in log space.

    Conditioning one is mixture regression: the result's `mean` is the prediction and its
    `variance` the predictive variance. The cost per sample is the sum over the K components.

    Parameters
    ----------
    weights : (..., K)
        Non-negative. They are scaled to sum to 1. For log-weights, use `from_logits`.
    components : K Gaussian or StudentT distributions, or one whose last batch axis has length K
        Low-rank components are padded to a common rank. If any is dense, all become dense. Beside a
        Student-t, a Gaussian becomes one of infinite `df`. Names are aligned with those of the
        first component that has any.

    Examples
    --------
    >>> mixture = lg.Mixture([0.5, 0.5], lg.MvNormal([[0, 0], [2, 10]], np.eye(2)))
    >>> prediction = mixture.condition([0], [[1], [100]])
    >>> prediction.mean.round(3).ravel(), prediction.variance.round(3).ravel()
    (array([ 5., 10.]), array([26.,  1.]))
    """

    _fields: ClassVar = {"_weights": 0, "_components": 1}
    _weights: MixtureWeights
    _components: Component

    @with_backend_context
    @ignore_float_errors()
    def __init__(self, weights: Any, components: Component | Iterable[Component]) -> None:
        batched, weights, dtype = _validate_arguments("weights", weights, components)
        check_finite(weights=weights)
        check_non_negative("weights", weights)
        xp = get_namespace(weights)
        if read_any(xp.all(weights == 0, axis=-1)):
            raise ValueError("weights must not all be zero")
        with backend_context(weights):
            # d log p / dw is up to 1 / w per sample. If that overflowed, the gradient of a softmax
            # that produced `weights` would turn it into NaN.
            weights = saturate_gradient(upcast(weights), weights.dtype)
            mixture = self._from_params(
                MixtureWeights.from_array(weights), batched._with_dtype(dtype)
            )
            self._set_fields(*mixture._get_fields())
        self._names = batched._names

    @classmethod
    @with_backend_context
    @ignore_float_errors()
    def from_logits(cls, logits: Any, components: Component | Iterable[Component]) -> Self:
        """The mixture with weights wₖ = exp(logitsₖ) / Σⱼ exp(logitsⱼ), which stay in log space.

        Use it for learned weights. Unlike `Mixture(softmax(logits), components)`, it keeps the
        density and its gradient exact where a weight is too small for the dtype.

        Parameters
        ----------
        logits : (..., K)
            Log-weights, up to a constant. −∞ is a weight of zero; at least one must be finite.
        components : K Gaussian or StudentT distributions, or one whose last batch axis has length K
            As for `Mixture`.

        Examples
        --------
        >>> mixture = lg.Mixture.from_logits([0, -1000], lg.MvNormal([[0], [100]], [[1]]))
        >>> mixture.weights, mixture.logpdf([100]).round(3)
        (array([1., 0.]), np.float64(-1000.919))
        """
        # Derivation: mixture-density.
        batched, logits, dtype = _validate_arguments("logits", logits, components)
        if read_any((logits != logits) | (logits == math.inf)):
            raise ValueError("logits must be finite or -inf, got NaN or +inf")
        if read_any(get_namespace(logits).all(logits == -math.inf, axis=-1)):
            raise ValueError("logits must have a finite entry on the last axis, got only -inf")
        with backend_context(logits):
            mixture = cls._from_params(MixtureWeights(upcast(logits)), batched._with_dtype(dtype))
        return mixture._with_names(batched._names)

    @classmethod
    def _from_params(cls, weights: MixtureWeights, components: Component) -> Self:
        """Build a mixture without validation. `weights` (..., K) need not be normalized.

        The last batch axis of `components` has length K. The other batch axes broadcast.
        """
        batch_shape = broadcast_shapes(weights.log_weights.shape, components.batch_shape)
        mean, covariance = components._gaussian._get_fields()
        gaussian = Gaussian._from_params(broadcast_batch(mean, batch_shape, 1), covariance)
        return cls._from_fields(weights.normalize(batch_shape), components._with_gaussian(gaussian))

    @property
    def _gaussian(self) -> Gaussian:
        """The components as one batch of Gaussians, or for Student-t the Gaussians they wrap."""
        return self._components._gaussian

    @property
    def _parameters(self) -> ComponentParameters[Any]:
        """The means, covariance structure and degrees of freedom of the components."""
        components = self._components
        mean, covariance = components._gaussian._get_fields()
        df = components._df if isinstance(components, StudentT) else None
        return ComponentParameters(mean, covariance.structure, df)

    def _with_parameters(self, parameters: ComponentParameters[Any]) -> Self:
        """Return the mixture with the same weights, new component `parameters`, and no names."""
        return self._from_fields(self._weights, parameters.to_distribution())

    def __repr__(self) -> str:
        class_name = type(self._components).__name__
        return self._format_repr(components=f"{self._like.shape[-2]} x {class_name}")

    @property
    def _like(self) -> Array:
        return self._components._like

    @property
    def batch_shape(self) -> Shape:
        return tuple(self._like.shape[:-2])

    @property
    @with_backend_context
    def weights(self) -> Array:
        """The weight of each component, of shape `(*batch_shape, K)`."""
        return self._downcast(self._weights.to_array())

    @cached_array_property
    def components(self) -> tuple[Any, ...]:
        """The K Gaussian or Student-t distributions, each with the mixture's batch shape."""
        n_components = self._like.shape[-2]
        return tuple(
            self._components._get_member(index)._with_names(self._names)
            for index in range(n_components)
        )

    @property
    @with_backend_context
    def mean(self) -> Array:
        weights = self._weights.to_array()
        means = self._zero_unweighted_moments(weights, self._components._get_mean())
        return self._downcast(weighted_average(weights, means))

    @property
    @with_backend_context
    @ignore_float_errors()
    def variance(self) -> Array:
        return self._downcast(self._compute_variance())

    @with_backend_context
    @ignore_float_errors()
    def cov(self) -> Array:
        components = self._components
        covariance = components._gaussian._stored_covariance
        covariance.check_square_size(self.batch_shape)
        weights = self._weights.to_array()
        means = upcast(self._like)
        deviations = means - weighted_average(weights, means)[..., None, :]
        covariance_weights = weights
        if isinstance(components, StudentT):
            factors = components._density_generator.compute_variance_factor()[..., None]
            covariance_weights = weights * self._zero_unweighted_moments(weights, factors)[..., 0]
        # The law of total covariance: within components, plus between them.
        cov = (
            covariance.sum_weighted(covariance_weights)
            + (deviations.mT * weights[..., None, :]) @ deviations
        )
        cov = (cov + cov.mT) / 2
        if isinstance(components, StudentT):
            cov = mask_undefined_covariance(cov, self._compute_variance())
        return self._downcast(cov)

    @with_backend_context
    @ignore_float_errors()
    def responsibilities(self, x: Any, observed: Any = None) -> Array:
        """The probability that each component produced each row: `(..., dim)` to `(..., K)`.

        With a mask `observed`, as in `logpdf`, only those entries of a row count.

        Examples
        --------
        >>> lg.Mixture([1, 3], lg.MvNormal([[-1], [1]], [[1]])).responsibilities([0]).round(3)
        array([0.25, 0.75])
        """
        if observed is None:
            x, dtype = self._check_samples("x", x)
        else:
            x, observed, dtype = self._check_masked_samples(x, observed)
        return cast(self._compute_responsibilities(x, observed), dtype)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Raise `AttributeError`, with a hint if `name` is an attribute of the components."""
            hint = ""
            # Skip private names: if `_components` is not set, reading it calls this method again.
            if not name.startswith("_"):
                gaussian_class = type(self._gaussian)
                if hasattr(gaussian_class, name):
                    owner = "one component" if self._like.shape[-2] == 1 else "components"
                    path = name if hasattr(type(self._components), name) else f"gaussian.{name}"
                    hint = (
                        f"; it belongs to its {owner}, of type {gaussian_class.__name__}: "
                        f"use components[0].{path}"
                    )
            raise AttributeError(f"'Mixture' object has no attribute {name!r}{hint}", name=name)

    @property
    def _is_singular_allowed(self) -> bool:
        return self._components._is_singular_allowed

    def _compute_variance(self) -> Array:
        """Compute the variance of each coordinate (*batch_shape, dim), in working precision."""
        weights = self._weights.to_array()
        variances = self._zero_unweighted_moments(weights, self._components._compute_variance())
        _, variance = _compute_mixture_moments(weights, upcast(self._like), variances)
        return variance

    def _zero_unweighted_moments(self, weights: Array, moments: Array) -> Array:
        """Set non-finite `moments` (..., K, m) to 0 where `weights` (..., K) are 0.

        A Student-t moment may be infinite or undefined, and must not affect the mixture if its
        component has no weight.
        """
        if not isinstance(self._components, StudentT):
            return moments
        xp = get_namespace(moments)
        return xp.where((weights[..., None] == 0) & ~xp.isfinite(moments), 0.0, moments)

    def _get_univariate_marginals(self) -> UnivariateMarginals:
        def move_components_last(parameter: Array) -> Array:
            # (..., K, dim) becomes (..., dim, K). A shared parameter first gains an axis for K.
            return broadcast_batch(parameter, parameter.shape[:-1] or (1,), 1).mT

        marginals = self._components._get_univariate_marginals()
        return UnivariateMarginals(
            location=move_components_last(marginals.location),
            scale=move_components_last(marginals.scale),
            df=None if marginals.df is None else move_components_last(marginals.df),
            weights=self._weights._map_leaves(lambda _, array: array[..., None, :]),
        )

    def _with_dtype(self, dtype: Any) -> Self:
        components = self._components._with_dtype(dtype)
        return self._from_fields(self._weights, components)._with_names(self._names)

    def _map_blocks(
        self,
        function: Callable[..., Any],
        row_size: int,
        x: Array,
        observed: Array = None,
        generator: RandomGenerator | None = None,
    ) -> Any:
        """Apply `function` to blocks of rows, so that per-component results need bounded memory.

        `x` and any `observed` (..., dim) reach `function` as (..., 1, dim), which broadcasts
        against the components. Each row needs `row_size` elements of workspace. Pass the
        `generator` if `function` draws from it, because samples depend on the block boundaries.
        A batch of mixtures is processed as one block.
        """

        def apply_to_block(*blocks: Array) -> Array:
            return function(*(block[..., None, :] for block in blocks))

        operands = (x,) if observed is None else (x, observed)
        if self.batch_shape:
            return apply_to_block(*operands)
        # With one element per component, a block keeps enough rows for all components to share
        # one matrix product, however many there are.
        min_rows = 2 * tuning.MIN_PRECOMPUTE_ROWS if row_size == self._like.shape[-2] else 1
        block_rows = self._gaussian._get_block_rows(x, row_size, min_rows)
        if generator is not None:
            block_rows = generator.get_block_rows(block_rows, math.prod(self._like.shape))
        return map_rows(apply_to_block, operands, (), block_rows)

    def _logpdf(self, x: Array, observed: Array = None) -> Array:
        """Compute log Σₖ wₖ pₖ(x) for the `observed` entries of `x` (..., dim).

        Derivation: mixture-density.
        """

        def score_block(x_block: Array, observed_block: Array = None) -> Array:
            return self._weights.log_sum_exp(self._components._logpdf(x_block, observed_block))

        n_components = self._like.shape[-2]
        return self._map_blocks(score_block, n_components, x, observed)[..., 0]

    def _compute_responsibilities(self, x: Array, observed: Array = None) -> Array:
        """Compute the responsibilities (..., K) for the `observed` entries of `x` (..., dim).

        Derivation: mixture-density.
        """

        def compute_block(x_block: Array, observed_block: Array = None) -> Array:
            logpdf = self._compare_components(x_block, observed_block)
            return cast(self._weights.compute_responsibilities(logpdf), x.dtype)

        n_components = self._like.shape[-2]
        return self._map_blocks(compute_block, n_components, x, observed)

    def _compare_components(self, x: Array, observed: Array = None) -> Array:
        """Compute log pₖ(x) (..., K) for `x` (..., 1, dim), up to a constant for each sample.

        The differences between components stay accurate at samples far from all of them.
        """
        logpdf = self._components._logpdf(x, observed)
        return rescore_distant_rows(self._components, logpdf, x, observed)

    def _impute(self, x: Array, observed: Array) -> tuple[Array, Array]:
        components = self._components

        def impute_block(x_block: Array, observed_block: Array) -> tuple[Array, Array]:
            imputation = components._impute_with_logpdf(upcast(x_block), observed_block)
            logpdf = rescore_distant_rows(components, imputation.logpdf, x_block, observed_block)
            responsibilities = self._weights.compute_responsibilities(logpdf)
            mean, variance = _compute_mixture_moments(
                responsibilities,
                self._zero_unweighted_moments(responsibilities, imputation.mean),
                self._zero_unweighted_moments(responsibilities, imputation.variance),
            )
            return cast(mean, x.dtype), cast(variance, x.dtype)

        # Dividing by 8 gives larger blocks, in which more rows share a pattern's factorization.
        row_size = self._like.shape[-2] * self.dim // 8
        mean, variance = self._map_blocks(impute_block, row_size, x, observed)
        return mean, variance

    def _sample(self, shape: Shape, generator: RandomGenerator, out: Array) -> Array:
        like, batch_shape, dim = self._like, self.batch_shape, self.dim
        block_rows = self._gaussian._get_block_rows(like, dim)
        block_rows = generator.get_block_rows(block_rows, dim)
        max_rows = 4 * block_rows

        def draw_block(block_generator: RandomGenerator, n_rows: int, out: Array) -> Array:
            return self._draw_block(block_generator, n_rows, max_rows, out)

        if not batch_shape:
            samples = generator.draw_in_blocks(draw_block, (math.prod(shape), dim), block_rows, out)
            return get_namespace(like).reshape(samples, (*shape, dim)) if out is None else out

        def draw_batched_block(placeholder: Array) -> Array:
            return draw_block(generator, placeholder.shape[-2], out=None)

        # This view has one entry per sample. It only tells `map_rows` the shape of the result.
        placeholder = broadcast_batch(like[..., 0, :1], (*shape, *batch_shape), 1)
        rows_per_mixture = max(1, max_rows // max(1, math.prod(batch_shape)))
        return map_rows(draw_batched_block, (placeholder,), batch_shape, rows_per_mixture, out)

    def _draw_block(
        self, generator: RandomGenerator, n_samples: int, max_rows: int, out: Array
    ) -> Array:
        """Draw samples of shape (*batch_shape, n_samples, dim), into `out` unless it is None.

        Samples that have the same covariance are grouped to share a matrix product, in batches of
        about `max_rows` rows. Grouping synchronizes the device, unless the labels are traced.
        """
        xp, components = get_namespace(self._like), self._components
        means, covariance = components._gaussian._get_fields()
        shape = (*self.batch_shape, n_samples, self.dim)
        if 0 in shape:
            return zeros(shape, means)
        labels = generator.choice(detach(self._weights.to_array()), n_samples)

        # Each sample's index in the flattened batch of covariances, which components may share.
        if self.batch_shape or covariance.batch_shape != means.shape[:-1]:
            index_table = np.arange(math.prod(covariance.batch_shape)).reshape(
                covariance.batch_shape
            )
            index_table = np.broadcast_to(index_table, means.shape[:-1]).copy()
            indices = xp.take_along_axis(indices_from_host(index_table, means), labels, axis=-1)
            covariance_indices = xp.reshape(indices, (-1,))
        else:
            covariance_indices = labels
        # Traced indices cannot be read, so each sample then forms its own group.
        is_readable = not is_traced(covariance_indices)
        n_total = covariance_indices.shape[0]
        group_labels = to_host(covariance_indices) if is_readable else np.arange(n_total)
        zero_mean = zeros((1, 1, self.dim), means)

        def draw_index_batch(index_batch: Array) -> Array:
            # `index_batch` is (n_groups, n_rows), and each line indexes samples of one covariance.
            covariances = covariance.take_members(take(covariance_indices, index_batch[:, 0], 0))
            return flatten_groups(covariances.draw_samples(generator, index_batch.shape, zero_mean))

        index_batches = list(make_padded_batches(group_labels, max_rows, covariance.rank))
        samples = xp.reshape(map_index_batches(draw_index_batch, index_batches), shape)
        if isinstance(components, StudentT):

            def take_per_sample(parameter: Array) -> Array:
                per_component = broadcast_batch(parameter, components.batch_shape, 0)
                return take_rows(per_component[..., None], labels)[..., 0]

            per_sample = StudentDensityGenerator(
                *map(take_per_sample, components._density_generator)
            )
            samples = apply_student_scaling(samples, per_sample, generator)
        return add_into(samples, take_rows(means, labels), out)

    def _sample_missing(self, x: Array, observed: Array, generator: RandomGenerator) -> Array:
        n_components = self._like.shape[-2]

        def sample_block(x_block: Array, observed_block: Array) -> Array:
            responsibilities = self._compute_responsibilities(
                x_block[..., 0, :], observed_block[..., 0, :]
            )
            labels = generator.choice(upcast(detach(responsibilities)), 1)
            x_block = broadcast_batch(x_block, (*x_block.shape[:-2], n_components), 1)
            samples = self._components._sample_missing(x_block, observed_block, generator)
            return cast(take_rows(samples, labels)[..., 0, :], x.dtype)

        # Dividing by 8 gives larger blocks, in which more rows share a pattern's factorization.
        row_size = n_components * self.dim // 8
        return self._map_blocks(sample_block, row_size, x, observed, generator=generator)

    def _marginal(self, keep: Array) -> Mixture:
        return self._from_fields(self._weights, self._components._marginal(keep))

    def _condition(self, given: Array, values: Array, keep: Array, dtype: DType) -> Mixture:
        """Condition each component on `values`, and multiply its weight by their density.

        Derivation: mixture-conditional.
        """
        components = self._components
        values = values[..., None, :]
        if not given.size:
            return self._from_params(
                self._weights, components._condition(given, values, keep, dtype)
            )
        result = components._gaussian._condition_with_evidence(
            given, values, keep, dtype, return_evidence=True
        )
        return self._reweight_conditionals(result, values)

    def _condition_with_missing(self, values: Array, keep: Array, dtype: DType) -> Mixture:
        """Condition `keep` on all other coordinates, whose `values` may hold NaN for missing.

        `values` is (n_samples, dim − keep.size), and the result has batch shape (n_samples,).
        """
        # Each row needs a masked copy of every covariance, so process one block at a time.
        row_size = math.prod(self._gaussian._stored_covariance.like.shape)
        block_rows = get_block_size(values, *self._get_leaves()) // max(1, row_size)
        first, *others = (
            self._condition_masked(values[block_slice, :], keep, dtype)
            for block_slice in split_range(values.shape[0], block_rows)
        )
        xp = get_namespace(values)
        return first._map_leaves(lambda _, *arrays: xp.concat(arrays), *others) if others else first

    def _condition_masked(self, values: Array, keep: Array, dtype: DType) -> Mixture:
        """Condition on one block of `values` (n_rows, dim − keep.size), ignoring NaN entries."""
        given = np.setdiff1d(np.arange(self.dim), keep)
        values = values[..., None, :]
        observed = values == values
        n_observed = sum_last_axis(cast(observed, get_working_dtype(values)))
        values = get_namespace(values).where(observed, values, 0.0)
        # Mask the missing coordinates, and none of the kept ones, in the distribution's order.
        kept_mask = zeros((keep.size,), values) == 0
        mask = concat_batched([observed, kept_mask], -1, core_ndim=1)
        mask = take(mask, np.argsort([*given, *keep]), -1)
        gaussian = self._gaussian._mask_coordinates(mask)
        result = gaussian._condition_with_evidence(given, values, keep, dtype, return_evidence=True)
        evidence = result.evidence._replace(n_observed=n_observed)
        mixture = self._reweight_conditionals(result._replace(evidence=evidence), values)
        # Copy, because a view would keep the factors of the full masked covariances in memory.
        return mixture._map_leaves(lambda _, array: copy(array, array.dtype))

    def _reweight_conditionals(self, result: GaussianConditional, values: Array) -> Mixture:
        """Build the conditional mixture from the `result` of conditioning its Gaussians.

        `result` must include the evidence for the given `values` (..., 1, n_given).
        """
        components = self._components
        given_marginal = components._with_gaussian(result.given_marginal)
        log_evidence = components._density_generator.logpdf(result.evidence)
        log_evidence = rescore_distant_rows(given_marginal, log_evidence, values)
        conditionals = components._build_conditional(result.conditional, result.evidence)
        return self._from_params(self._weights.reweight(log_evidence), conditionals)

    def _affine(self, matrix: Array, offset: Array, dtype: DType, allow_singular: bool) -> Mixture:
        matrix, offset = matrix[..., None, :, :], offset[..., None, :]
        return self._from_params(
            self._weights, self._components._affine(matrix, offset, dtype, allow_singular)
        )


def _validate_arguments(
    name: str, values: Any, components: Component | Iterable[Component]
) -> tuple[Component, Array, DType]:
    """Return `components` as one batch, `values` as a (..., K) array, and the mixture's dtype.

    `name` is the argument that `values` came from, for error messages.
    """
    if isinstance(components, Component):
        batched = _to_invertible(components)
    else:
        batched = _stack_components(*map(_to_invertible, _check_components(components)))
    if not batched.batch_shape:
        raise ValueError(f"components must be several Gaussians or a batch, got {batched}")
    values, dtype = as_lossless_float(name, values, batched._like)
    check_shape(name, values, batched.batch_shape[-1])
    check_broadcastable(**{name: values.shape[:-1]}, components=batched.batch_shape[:-1])
    return batched, values, dtype


def _compute_mixture_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """Compute a mixture's mean and, by the law of total variance, its variance, each (..., dim).

    `weights` is (..., K), and the components' `means` and `variances` are (..., K, dim).

    Derivation: mixture-moments.
    """
    mean = weighted_average(weights, means)
    return mean, weighted_average(weights, variances + (means - mean[..., None, :]) ** 2)


def _to_invertible(component: Component) -> Component:
    """Return `component` with an invertible covariance structure, or raise if it is singular.

    A mixture cannot compare densities that have different supports.
    """
    mean, covariance = component._gaussian._get_fields()
    invertible = covariance.to_invertible("a component of a Mixture")
    if invertible is covariance:
        return component
    gaussian = Gaussian._from_params(mean, invertible)
    return component._with_gaussian(gaussian)._with_names(component._names)


def _check_components(components: Iterable[Component]) -> list[Component]:
    """Return `components` as a list, or raise if one is not a Gaussian or a Student-t."""
    component_list = list(components) if isinstance(components, Iterable) else [components]
    for component in component_list:
        if not isinstance(component, Component):
            raise TypeError(
                f"components must be Gaussians or Student-t, got {type(component).__name__}"
            )
    return component_list


@with_backend_context
def _stack_components(*components: Component) -> Component:
    """Stack `components` along a new last batch axis.

    If any is a Student-t, so is the result, in which a Gaussian has infinite `df`.
    """
    gaussian = _stack_gaussians(
        [component._gaussian._with_names(component._names) for component in components]
    )
    if not any(isinstance(component, StudentT) for component in components):
        return gaussian
    students = [
        component if isinstance(component, StudentT) else StudentT(component, math.inf)
        for component in components
    ]
    df = concat_batched([student._df[..., None] for student in students], -1, core_ndim=1)
    scale = concat_batched([student._scale[..., None] for student in students], -1, core_ndim=1)
    stacked = StudentT._from_params(gaussian._with_names(None), StudentDensityGenerator(df, scale))
    return stacked._with_names(gaussian._names)


def _stack_gaussians(gaussians: list[Gaussian]) -> Gaussian:
    """Stack `gaussians` along a new last batch axis, aligned with the first that has names."""
    names = next((gaussian._names for gaussian in gaussians if gaussian._names), None)
    aligned = {}  # The keys name the arguments in error messages.
    for index, gaussian in enumerate(gaussians):
        argument = f"components[{index}]"
        order = get_permutation(argument, gaussian._names, names)
        aligned[argument] = gaussian if order is None else gaussian._marginal(order)
    dims = sorted({gaussian.dim for gaussian in gaussians})
    if len(dims) != 1:
        raise ValueError(f"components must be one or more Gaussians of one dim, got dims {dims}")
    means = as_float_arrays(**{key: gaussian._mean for key, gaussian in aligned.items()})
    check_broadcastable(**{key: gaussian.batch_shape for key, gaussian in aligned.items()})
    stacked_mean = concat_batched([mean[..., None, :] for mean in means], -2)
    covariance = stack_covariances([gaussian._covariance for gaussian in aligned.values()])
    return Gaussian._from_params(stacked_mean, covariance)._with_names(names)
