"""The linear-Gaussian model."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._backend.arrays import (
    DType,
    Shape,
    as_read_only,
    broadcast_shapes,
    cast,
    concat_batched,
    copy,
    from_host,
    get_namespace,
    get_working_dtype,
    has_same_type,
    ignore_float_errors,
    take,
    upcast,
    zeros,
)
from .._backend.autodiff import Array, is_traced
from .._backend.host_transfer import read_all_finite, read_any, to_host
from .._backend.parallel.blocking import map_rows
from .._backend.parallel.executor import get_block_size
from .._backend.pytree import PyTree, with_backend_context
from .._backend.validation.alignment import Labels, align_arguments
from .._backend.validation.arrays import (
    as_float_arrays,
    as_lossless_float,
    check_broadcastable,
    check_finite,
    check_not_infinite,
    check_shape,
)
from .._backend.validation.feature_names import FeatureNames, concatenate_names, get_permutation
from .._covariance.base import Covariance
from .._covariance.dispatch import (
    compute_joint_covariance,
    compute_posterior_covariance,
    compute_predictive_covariance,
    supports_imputation,
)
from .._covariance.structures.dense import DenseCovariance
from .._kernels.rowwise import add_into
from .distant_samples import rescore_distant_rows
from .gaussian import Gaussian
from .mixture import Mixture


class LinearGaussian(PyTree):
    """The measurement y = A x + noise, for a Gaussian or mixture prior on x.

    With prior N(μ, Σ) and noise N(b, N), every mix of dense and low-rank structure works. No array
    is square in a large dimension: many measurements of a small state give low-rank results, and
    a few of a large low-rank state give a `Gaussian` of O(dim × (rank + m)) numbers.

    Parameters
    ----------
    A : (..., m, dim)
        Labeled rows are aligned with the noise's names, and labeled columns with the prior's.
    noise : Gaussian in m dimensions
        Its mean is the offset b.

    Examples
    --------
    >>> prior = lg.MvNormal([0, 0], np.eye(2))
    >>> model = lg.LinearGaussian([[1, 1]], lg.MvNormal([0], [[1]]))
    >>> model.posterior(prior, [3]).mean.round(3)
    array([1., 1.])
    >>> model.predict(prior).logpdf([3]).round(3)  # the log evidence
    np.float64(-2.968)
    """

    _fields: ClassVar = {"_matrix": 2, "_noise": 0}
    _matrix: Array
    _noise: Gaussian

    @with_backend_context
    @ignore_float_errors()
    def __init__(self, A: Any, noise: Gaussian) -> None:
        if not isinstance(noise, Gaussian):
            raise TypeError(f"noise must be a Gaussian, got {type(noise).__name__}")
        axis_labels: dict[str, Labels] = {"m": noise._names}
        (A,) = align_arguments(axis_labels, A=(A, "md"))
        A, dtype = as_lossless_float("A", A, noise._mean)
        self._names = FeatureNames.from_labels("A", axis_labels.get("d"))
        measurement_names = FeatureNames.from_labels("A", axis_labels.get("m"))
        check_shape("A", A, noise.dim, "dim")
        check_finite(self._names, A=A)
        check_broadcastable(A=A.shape[:-2], noise=noise.batch_shape)
        noise = noise._with_dtype(dtype)._with_names(measurement_names)
        self._set_fields(copy(A, get_working_dtype(A)), noise)

    def __repr__(self) -> str:
        return f"LinearGaussian(A of shape {tuple(self._matrix.shape)}, noise={self._noise})"

    @property
    def _like(self) -> Array:
        """An array that has this model's dtype and device."""
        return self._noise._mean

    @property
    @with_backend_context
    def A(self) -> Array:
        """The measurement matrix, of shape `(..., m, dim)`."""
        return as_read_only(self._matrix, self._noise._mean.dtype)

    @property
    def noise(self) -> Gaussian:
        """The distribution of y − A x."""
        return self._noise

    @with_backend_context
    def predict[Prior: (Gaussian, Mixture)](self, prior: Prior) -> Prior:
        """The distribution of y, N(Aμ + b, AΣAᵀ + N). Its `logpdf(y)` is the log evidence."""
        return self._apply_to_prior(LinearGaussian._predict, prior)._with_names(self._noise._names)

    @with_backend_context
    def joint[Prior: (Gaussian, Mixture)](self, prior: Prior) -> Prior:
        """The distribution of x followed by y, with cross-covariance ΣAᵀ.

        It has names if x and y both have them, and share none.
        """
        joint = self._apply_to_prior(LinearGaussian._joint, prior)
        return joint._with_names(concatenate_names(prior._names or self._names, self._noise._names))

    @with_backend_context
    @ignore_float_errors()
    def posterior[Prior: (Gaussian, Mixture)](self, prior: Prior, y: Any) -> Prior:
        """The distribution of x given y, with covariance C = (Σ⁻¹ + AᵀN⁻¹A)⁻¹.

        The mean is μ + C AᵀN⁻¹(y − Aμ − b). Both are computed in square-root form, by least
        squares if the prior is diffuse or the measurement precise, so these cases lose no accuracy.
        Rows of `y`, `(..., m)`, share one covariance and factorization. The weights of a mixture
        are multiplied by each component's evidence.

        NaN in `y` is a missing measurement. Rows with different patterns of missing values get
        their own covariances, which are computed on first use. So do all rows of a `y` that `jit`
        traces.
        """
        # Derivation: mixture-posterior.
        model, gaussian = self._align_with_prior(prior)
        noise = self._noise
        names = prior._names or self._names
        y, y_dtype = noise._check_vectors(
            "y", y, self._matrix.shape[-2], noise._names, require_finite=False
        )
        dtype = gaussian._mean.dtype if y_dtype == noise._mean.dtype else y_dtype
        if y.ndim > 1:
            check_broadcastable(y=y.shape[:-1], prior=prior.batch_shape, A=self._matrix.shape[:-2])
        is_finite_numpy = type(y) is np.ndarray and read_all_finite(y)
        observed = None if is_finite_numpy else self._read_observed_mask(y)
        if not isinstance(prior, Gaussian):  # Add an axis that broadcasts against the components.
            y = y[..., None, :]
            observed = None if observed is None else observed[..., None, :]
        if observed is not None:
            if model._should_defer(gaussian, y, observed):
                deferred = model._update_deferred(prior, gaussian, y, dtype)
                deferred._names = names  # `_with_names` would compute the covariance.
                return deferred
            model, y = model._mask_missing(y, observed)
        if isinstance(prior, Gaussian):
            return model._posterior(gaussian, y, dtype)._with_names(names)
        predictive = model._predict(gaussian)
        log_evidence = rescore_distant_rows(predictive, predictive._logpdf(upcast(y)), y)
        weights = prior._weights.reweight(log_evidence)
        components = model._posterior(gaussian, y, dtype)
        return Mixture._from_params(weights, components)._with_names(names)

    def _apply_to_prior[Prior: (Gaussian, Mixture)](
        self, operation: Callable[[LinearGaussian, Gaussian], Gaussian], prior: Prior
    ) -> Prior:
        """Apply `operation(model, gaussian)` to `prior`, or to its components if a mixture."""
        result = operation(*self._align_with_prior(prior))
        if isinstance(prior, Gaussian):
            return result
        return Mixture._from_params(prior._weights, result)

    def _align_with_prior(self, prior: Gaussian | Mixture) -> tuple[LinearGaussian, Gaussian]:
        """Validate `prior`, and return this model and the prior's Gaussian, ready to combine.

        The columns of A follow the names of `prior`, and the Gaussian has the common dtype. For a
        mixture, the Gaussian is the batch of components, and the model gains a matching axis.
        """
        gaussian = prior._components if isinstance(prior, Mixture) else prior
        if not isinstance(gaussian, Gaussian):
            if isinstance(prior, Mixture):
                raise TypeError(
                    "prior must have Gaussian components, got Student-t components, for which "
                    "the result has no closed form"
                )
            raise TypeError(f"prior must be a Gaussian or a Mixture, got {type(prior).__name__}")
        order = get_permutation("A", self._names, prior._names)
        matrix, noise = self._matrix, self._noise
        mean = gaussian._mean
        if mean.shape[-1] != matrix.shape[-1]:
            raise ValueError(
                f"prior must have dim {matrix.shape[-1]} to match A, got dim {prior.dim}"
            )
        if mean.ndim > 1:
            check_broadcastable(
                prior=prior.batch_shape, A=matrix.shape[:-2], noise=noise.batch_shape
            )
        model = self if order is None else self._from_fields(take(matrix, order, -1), noise)
        if gaussian is not prior:
            model = model._map_leaves(_append_batch_axis)
        if has_same_type(mean, noise._mean):
            return model, gaussian
        # Empty slices check the backends and devices, and give the promoted dtype without a copy.
        dtype = as_float_arrays(prior=mean[..., :0], noise=noise._mean[..., :0])[0].dtype
        return model, gaussian._with_dtype(dtype)

    def _read_observed_mask(self, y: Array) -> Array:
        """Return the mask of the entries of `y` that are not NaN, or None if none is missing.

        It has shape (m,) if all rows share it. For a traced `y`, whose values cannot be read, it
        always has the shape of `y`. Raises if `y` has an infinite entry.
        """
        # `jit` traces operations even on a constant, whose values the host can still read.
        values = to_host(y) if is_traced(y == y) and not is_traced(y) else y
        check_not_infinite("y", values, self._noise._names)
        observed = values == values
        if not read_any(~observed, default=True):
            return None
        if is_traced(observed):
            return observed
        first_row = observed[(0,) * (y.ndim - 1) + (...,)]
        if not read_any(observed != first_row):
            observed = first_row
        return observed if values is y else from_host(observed, y)

    def _mask_missing(self, y: Array, observed: Array) -> tuple[LinearGaussian, Array]:
        """Return an equivalent model and `y` (..., m) that have no missing measurements.

        Where `observed` is false, the row of A is zero, the noise is an independent N(0, 1), and
        `y` is 0, so the measurement carries no information.

        Derivation: missing-measurement.
        """
        xp = get_namespace(y)
        matrix = xp.where(observed[..., None], self._matrix, 0.0)
        model = self._from_fields(matrix, self._noise._mask_coordinates(observed))
        return model, xp.where(observed, y, 0.0)

    def _get_covariance_batch(self, prior: Gaussian) -> Shape:
        """Return the batch shape of the posterior covariance when no measurement is missing."""
        return broadcast_shapes(
            self._matrix.shape[:-2],
            prior._stored_covariance.batch_shape,
            self._noise._stored_covariance.batch_shape,
        )

    def _should_defer(self, prior: Gaussian, y: Array, observed: Array) -> bool:
        """Whether one posterior covariance per row of `observed` would exceed one block."""
        batch_shape = self._get_covariance_batch(prior)
        n_covariances = math.prod(broadcast_shapes(batch_shape, observed.shape[:-1]))
        n_masks = n_covariances // max(1, math.prod(batch_shape))
        return n_masks > self._get_masked_block_rows(prior, y)

    def _get_masked_block_rows(self, prior: Gaussian, y: Array) -> int:
        """Return how many rows of `y` fit in a block when each has its own masked model."""
        n_measurements, dim = self._matrix.shape[-2:]
        total_rank = prior._stored_covariance.rank + self._noise._stored_covariance.rank
        model_size = (n_measurements + dim) * (min(n_measurements, dim) + total_rank)
        row_size = model_size * math.prod(self._get_covariance_batch(prior))
        block_size = get_block_size(y, *self._get_leaves(), *prior._get_leaves())
        return max(1, block_size // max(1, row_size))

    def _update_deferred[Prior: (Gaussian, Mixture)](
        self, prior: Prior, gaussian: Gaussian, y: Array, dtype: DType
    ) -> Prior:
        """Return the posterior for rows of `y` with different NaN patterns, without covariances.

        `gaussian` is `prior` or its components. The means and weights need O(dim) numbers for each
        row and component, and the covariances O(dim²), so those are computed on first use.

        Derivation: missing-measurement.
        """
        xp = get_namespace(y)
        observed = y == y
        predictive = self._predict(gaussian)
        centered_prior = _with_zero_mean(gaussian)
        centered_model = self._from_fields(self._matrix, _with_zero_mean(self._noise))
        log_evidence = None
        if not supports_imputation(predictive._stored_covariance):
            means = self._map_masked(gaussian, y, dtype, lambda posterior: posterior._mean)
        else:
            # The posterior mean is linear in y, so a missing entry may take its conditional mean.
            innovations = upcast(y) - self._predict_mean(gaussian)
            imputation = _with_zero_mean(predictive)._impute_with_logpdf(innovations, observed)
            log_evidence = imputation.logpdf
            innovations = imputation.mean
            shifts = centered_model._posterior(centered_prior, innovations, innovations.dtype)._mean
            means = cast(add_into(shifts, gaussian._mean, None), dtype)
        # The posterior for one complete measurement has the class and structure of the result.
        template = centered_model._posterior(centered_prior, zeros((self._noise.dim,), y), dtype)
        is_dense = type(template._stored_covariance) is DenseCovariance
        # The covariance depends only on which entries of `y` are missing.
        zero_y = xp.where(observed, xp.zeros_like(y), math.nan)

        @ignore_float_errors()
        def compute_covariance() -> Covariance:
            if is_dense:
                roots = centered_model._map_masked(
                    centered_prior,
                    zero_y,
                    dtype,
                    lambda posterior: posterior._stored_covariance.like,
                )
                return DenseCovariance.from_root_lazy(roots)
            # The rank of a compact result depends on the mask, so blocks would differ in shape.
            model, masked_y = centered_model._mask_missing(zero_y, observed)
            return model._posterior(centered_prior, masked_y, dtype)._stored_covariance

        posterior = template._defer_covariance(means, compute_covariance)
        if isinstance(prior, Gaussian):
            return posterior
        if log_evidence is None:
            log_evidence = predictive._logpdf(upcast(y), observed)
        log_evidence = rescore_distant_rows(predictive, log_evidence, y, observed)
        weights = prior._weights.reweight(log_evidence).normalize(posterior.batch_shape)
        return Mixture._from_fields(weights, posterior)

    def _map_masked(
        self, prior: Gaussian, y: Array, dtype: DType, select: Callable[[Gaussian], Array]
    ) -> Array:
        """Return `select(posterior)` for each row of `y`, masking the model a block at a time."""
        # The parameters gain a batch axis that broadcasts against the rows of a block.
        matrix = self._matrix[..., None, :, :]
        prior_covariance = prior._stored_covariance._map_leaves(_append_batch_axis)
        noise_covariance = self._noise._stored_covariance._map_leaves(_append_batch_axis)

        def update_block(y: Array, prior_mean: Array, noise_mean: Array) -> Array:
            model = self._from_fields(matrix, Gaussian._from_params(noise_mean, noise_covariance))
            model, y = model._mask_missing(y, y == y)
            block_prior = Gaussian._from_params(prior_mean, prior_covariance)
            return select(model._posterior(block_prior, y, dtype))

        operands = (y, prior._mean, self._noise._mean)
        batch_shape = self._get_covariance_batch(prior)
        return map_rows(update_block, operands, batch_shape, self._get_masked_block_rows(prior, y))

    def _predict_mean(self, prior: Gaussian) -> Array:
        """Compute the mean Aμ + b of y under `prior`, in working precision."""
        return prior._compute_affine_mean(self._matrix, self._noise._mean)

    def _predict(self, prior: Gaussian) -> Gaussian:
        """Compute the distribution of y under the validated `prior`."""
        covariance = compute_predictive_covariance(
            prior._covariance, self._matrix, self._noise._covariance
        )
        return Gaussian._from_params(prior._downcast(self._predict_mean(prior)), covariance)

    def _joint(self, prior: Gaussian) -> Gaussian:
        """Compute the distribution of x followed by y under the validated `prior`."""
        covariance = compute_joint_covariance(
            prior._covariance, self._matrix, self._noise._covariance
        )
        predicted_mean = prior._downcast(self._predict_mean(prior))
        mean = concat_batched([prior._mean, predicted_mean], -1, core_ndim=1)
        return Gaussian._from_params(mean, covariance)

    def _posterior(self, prior: Gaussian, y: Array, dtype: DType) -> Gaussian:
        """Compute the distribution of x, in `dtype`, given complete measurements `y` (..., m)."""
        if self._noise._is_singular_allowed:
            # Singular noise has no inverse to weight the measurement, so condition the joint.
            joint_indices = np.arange(prior.dim + self._noise.dim)
            state_indices, measurement_indices = np.split(joint_indices, [prior.dim])
            return self._joint(prior)._condition(measurement_indices, y, state_indices, dtype)
        regress, covariance = compute_posterior_covariance(
            prior._covariance, self._matrix, self._noise._covariance
        )
        predicted_mean = self._predict_mean(prior)

        def compute_block_means(y: Array, predicted_mean: Array, prior_mean: Array) -> Array:
            return cast(add_into(regress(y - predicted_mean), prior_mean, None), dtype)

        if y.ndim == predicted_mean.ndim == 1:
            # For one row, the overhead of `map_rows` would dominate the run time.
            means = compute_block_means(y[None, :], predicted_mean[None, :], prior._mean[None, :])
            return Gaussian._from_params(means[0, :], covariance)
        operands = (y, predicted_mean, prior._mean)
        block_rows = prior._get_block_rows(y, max(prior.dim, self._noise.dim))
        means = map_rows(
            compute_block_means,
            operands,
            covariance.batch_shape,
            block_rows,
            threaded=covariance.is_threadable,
        )
        return Gaussian._from_params(means, covariance)


def _append_batch_axis(core_ndim: int, array: Array) -> Array:
    """Insert an axis of length 1 before the last `core_ndim` axes of `array`."""
    return array[(..., None, *[slice(None)] * core_ndim)]


def _with_zero_mean(gaussian: Gaussian) -> Gaussian:
    """Return the Gaussian with the covariance of `gaussian` and a mean of zero."""
    return Gaussian._from_params(
        zeros((gaussian.dim,), gaussian._mean), gaussian._stored_covariance
    )
