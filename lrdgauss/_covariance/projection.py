"""Squared distances of rows, shared by densities, conditioning, imputation and the E-step."""

import abc
import math
from typing import NamedTuple, Protocol

from .._backend.arrays import broadcast_batch, cast, get_namespace, sum_last_axis, upcast
from .._backend.autodiff import Array
from .._backend.host_transfer import read_any
from .._backend.parallel.grouping import flatten_groups
from .._kernels.project import CenteredRows
from .._kernels.rowwise import center_rows


class PatternSolver(abc.ABC):
    """A batch of covariances, factorized for each pattern of a mask (..., n_patterns, dim)."""

    logdet: Array
    """The log-determinant of the observed coordinates' covariance, (*batch, n_patterns)."""

    @abc.abstractmethod
    def impute_rows(self, centered: Array) -> tuple[Array, Array]:
        """Return the squared distances of `centered`, and `centered` with missing values imputed.

        `centered` is x − μ, of shape (*batch, n_patterns, n_samples, dim), with zeros for the
        missing values. They are replaced by their conditional means.
        """

    @abc.abstractmethod
    def conditional_variance(self) -> Array:
        """Return the conditional variances (*batch, n_patterns, dim), zero where observed."""

    def restrict_to_support(
        self, squared_distance: Array, n_observed: Array, centered: Array, mean: Array
    ) -> tuple[Array, Array]:
        """Return `squared_distance`, set to infinity off the support, and the support's dimension.

        `centered` is x − `mean`. The dimension is that within the `n_observed` observed
        coordinates, so both are unchanged for a positive definite covariance.
        """
        return squared_distance, n_observed


class Projection(NamedTuple):
    """The distances of rows (..., n_samples, dim) under a batch of covariances, and by-products."""

    squared_distance: Array
    """(x − μ)ᵀΣ⁻¹(x − μ) over the observed coordinates, (..., n_samples)."""
    logdet: Array
    """log det Σ over the observed coordinates. It broadcasts against `squared_distance`."""
    n_observed: Array
    """The number of observed coordinates, or the support's dimension in them. It broadcasts too."""
    latent: Array = None
    """With `return_latent`, the whitened factor scores if Σ is low rank, and otherwise x − μ."""
    centered: CenteredRows | None = None
    """With `return_latent`, the rows minus `Projector.center`, if that is not None."""
    pattern_solver: PatternSolver | None = None
    """Set if there are missing values. `latent` is then x − μ, imputed by conditional means."""


class Projectable(Protocol):
    """The members of `SPDMatrix` that a `Projector` uses."""

    @property
    def like(self) -> Array: ...
    @property
    def logdet(self) -> Array: ...
    def squared_mahalanobis(self, rows: Array) -> Array: ...
    def factorize_patterns(self, observed: Array) -> PatternSolver: ...


class Projector:
    """Computes the `Projection` of rows under `covariance`, centered on `mean`.

    `mean` has shape (..., 1 or n_samples, dim). Without batch axes, it and the rows may be 1-D.
    Results are in the working dtype, or in float32 where the structure knows that to be accurate.
    """

    center: Array = None
    """An origin, shared or per member, close enough to the means for accurate weighted moments."""

    def __init__(self, covariance: Projectable, mean: Array) -> None:
        self._covariance = covariance
        self._mean = mean
        self.dtype = mean.dtype
        """The dtype in which rows are processed."""
        logdet = cast(covariance.logdet, mean.dtype)
        self._logdet = logdet[..., None] if logdet.ndim else logdet

    def get_row_workspace_size(self, x: Array) -> int:
        """Return the number of workspace elements needed per row of `x`, over the whole batch."""
        return int(math.prod(self._covariance.like.shape[:-1]))

    def __call__(
        self,
        x: Array,
        observed: Array = None,
        return_latent: bool = False,
        log_weights: Array = None,
    ) -> Projection:
        """Project the rows of `x` (..., n_samples, dim). May synchronize with the device.

        Parameters
        ----------
        observed : array (..., n_patterns, dim), optional
            Masks of observed values. Each applies to n_samples / n_patterns consecutive rows.
        return_latent : bool
            Whether `Projection.latent` is required. If so, the rows must be finite.
        log_weights : array (n_components,), optional
            The log weights of a mixture. If given, the distance of a row from a component whose
            responsibility for it is below ε² need not be accurate.
        """
        if observed is None:
            return self._project_complete_rows(x, return_latent, log_weights)
        xp = get_namespace(x)
        solver = self._covariance.factorize_patterns(observed)
        n_samples, dim = x.shape[-2:]
        n_patterns = observed.shape[-2]
        rows_per_pattern = n_samples // n_patterns
        grouped_shape = (n_patterns, rows_per_pattern, dim)
        centered = center_rows(x, upcast(self._mean))
        centered = xp.reshape(centered, (*centered.shape[:-2], *grouped_shape))
        centered = xp.where(observed[..., None, :], centered, 0.0)
        distance, imputed = solver.impute_rows(centered)

        def expand_to_rows(values: Array) -> Array:
            """Convert (..., n_patterns, 1 or rows_per_pattern) to (..., n_samples)."""
            expanded = broadcast_batch(values, (*values.shape[:-1], rows_per_pattern), 0)
            return xp.reshape(expanded, (*values.shape[:-2], n_samples))

        n_observed = sum_last_axis(cast(observed, centered.dtype))
        mean = self._mean[..., None, :, :]
        if mean.shape[-2] != 1:
            mean = xp.reshape(self._mean, (*mean.shape[:-3], *grouped_shape))
        distance, n_observed = solver.restrict_to_support(distance, n_observed, centered, mean)
        return Projection(
            squared_distance=expand_to_rows(self._replace_overflow_nan(distance, centered)),
            logdet=expand_to_rows(solver.logdet[..., None]),
            n_observed=expand_to_rows(n_observed[..., None]),
            latent=flatten_groups(imputed),
            pattern_solver=solver,
        )

    def _project_complete_rows(
        self, x: Array, return_latent: bool, log_weights: Array
    ) -> Projection:
        """Project rows `x` without missing values. The parameters are as in `__call__`."""
        centered = center_rows(x, self._mean)
        distance = self._covariance.squared_mahalanobis(centered)
        if not return_latent:
            distance = self._replace_overflow_nan(distance, x)
        return Projection(distance, self._logdet, x.shape[-1], centered)

    def _replace_overflow_nan(self, distance: Array, x: Array) -> Array:
        """Replace NaN in `distance` by infinity, except for the rows of `x` that contain NaN.

        Such a NaN comes from arithmetic on infinities. Synchronizes with the device.
        """
        if not read_any(distance != distance, default=True):
            return distance
        xp = get_namespace(x)
        has_overflowed = xp.isnan(distance) & ~xp.any(xp.isnan(x), axis=-1)
        # Invalid parameters, which cannot be rejected under a trace, must still give NaN.
        return xp.where(
            has_overflowed & xp.all(xp.isfinite(self._covariance.logdet)), math.inf, distance
        )
