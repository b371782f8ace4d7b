"""A covariance that takes its values from one representation and its derivatives from another."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from ..._backend.arrays import DType, Shape, broadcast_shapes, cast, get_namespace, upcast, zeros
from ..._backend.autodiff import Array, attach_derivatives, detach, has_autodiff, is_differentiated
from ..._backend.pytree import cached_array_property
from ..._backend.random import RandomGenerator
from ..._backend.tree_math import tree_map
from ..._kernels.rowwise import add_into
from ..base import ConditioningResult, Covariance, CovarianceStructure, RowTransform, SPDMatrix
from ..projection import Projection, Projector
from ..structures.dense import DenseCovariance
from ..structures.low_rank_terms import LowRankTerms
from .downdate import LowRankDowndate


class SurrogateGradientCovariance(Covariance):
    """A `primal` covariance with a surrogate: the same matrix in a form with accurate derivatives.

    The surrogate is `explicit_surrogate` if an earlier operation supplied one, and is otherwise
    built from the fields of `primal`. It is evaluated only where a derivative may be taken.
    """

    _fields: ClassVar = {"primal": 0, "explicit_surrogate": 0}
    primal: CovarianceStructure
    explicit_surrogate: SPDMatrix | None

    def __init__(
        self, primal: CovarianceStructure, explicit_surrogate: SPDMatrix | None = None
    ) -> None:
        if explicit_surrogate is not None:
            batch_shape = broadcast_shapes(primal.batch_shape, explicit_surrogate.batch_shape)
            primal = primal.broadcast_batch(batch_shape)
            explicit_surrogate = explicit_surrogate.broadcast_batch(batch_shape)
        self._set_fields(primal, explicit_surrogate)

    @cached_array_property
    def surrogate(self) -> SPDMatrix:
        """The representation of Σ from which derivatives are taken."""
        if self.explicit_surrogate is not None:
            return self.explicit_surrogate
        if self.primal.has_stable_inverse_gradient:
            return self.primal
        return LowRankDowndate.from_covariance(self.primal)

    @cached_array_property
    def _detached_primal(self) -> CovarianceStructure:
        """`primal` as a constant, cached so that its factorizations are reused."""
        return self.primal.detach()

    def apply_with_surrogate(
        self, function: Callable[..., Any], *arrays: Array, as_downdate: bool = False
    ) -> Any:
        """Return `function(primal, *arrays)` with the derivatives of `function(surrogate, ...)`.

        With `as_downdate`, the surrogate is first converted to a `LowRankDowndate`.
        """
        value = function(self._detached_primal, *map(detach, arrays))
        return self.attach_surrogate_gradient(value, function, *arrays, as_downdate=as_downdate)

    def attach_surrogate_gradient(
        self, value: Any, function: Callable[..., Any], *arrays: Array, as_downdate: bool = False
    ) -> Any:
        """Return the constant `value` with the derivatives of `function(surrogate, *arrays)`.

        `value` is an array or a tuple of arrays. With `as_downdate`, the surrogate is first
        converted to a `LowRankDowndate`.
        """
        if not self.is_differentiated and not any(map(is_differentiated, arrays)):
            return value
        surrogate = self.surrogate
        if as_downdate:
            surrogate = LowRankDowndate.from_covariance(surrogate)
        surrogate_value = function(surrogate, *map(upcast, arrays))
        return tree_map(
            lambda leaf, source: attach_derivatives(leaf, cast(source, leaf.dtype)),
            value,
            surrogate_value,
        )

    def apply_differentiable(self, function: Callable[..., Any], *arrays: Array) -> Any:
        return self.apply_with_surrogate(function, *arrays, as_downdate=True)

    @property
    def like(self) -> Array:
        return self.primal.like

    @property
    def structure(self) -> CovarianceStructure:
        return self.primal

    @cached_array_property
    def logdet(self) -> Array:
        return self.apply_with_surrogate(lambda matrix: matrix.logdet)

    def variance(self) -> Array:
        return self.apply_with_surrogate(lambda matrix: matrix.variance())

    def to_array(self) -> Array:
        return self.apply_with_surrogate(lambda matrix: matrix.to_array())

    def precision(self) -> Array:
        return self.apply_with_surrogate(lambda matrix: matrix.precision())

    def cholesky(self) -> Array:
        return self.apply_with_surrogate(lambda matrix: matrix.cholesky())

    def multiply(self, rows: Array) -> Array:
        return self.apply_with_surrogate(lambda matrix, rows: matrix.multiply(rows), rows)

    def solve(self, rows: Array) -> Array:
        return self.apply_with_surrogate(lambda matrix, rows: matrix.solve(rows), rows)

    def make_projector(
        self, mean: Array, dtype: DType, has_shared_rows: bool = False, keep_centered: bool = False
    ) -> Projector:
        return _SurrogateProjector(self, mean, dtype, has_shared_rows)

    def draw_samples(
        self, generator: RandomGenerator, shape: Shape, mean: Array, out: Array = None
    ) -> Array:
        if (
            self.explicit_surrogate is None
            or not self.is_differentiated
            or not self.primal.is_compact
        ):
            return self.primal.draw_samples(generator, shape, mean, out)
        detached = self._detached_primal
        centered_samples = detached.draw_samples(generator, shape, zeros((1, self.dim), mean))

        def apply_perturbation(rows: Array) -> Array:
            """Return X v for each row v: zero in value, with the derivatives of X."""
            perturbed = self.surrogate.multiply(detached.solve(rows)) - rows
            return attach_derivatives(get_namespace(rows).zeros_like(rows), perturbed)

        # For a constant Σ₀ and X = ΣΣ₀⁻¹ − I, the series √(I + X) = I + X/2 − X²/8 + … maps samples
        # with covariance Σ₀ to samples with covariance Σ.
        first_order = apply_perturbation(upcast(centered_samples))
        correction = first_order / 2 - apply_perturbation(first_order) / 8
        return add_into(centered_samples + cast(correction, centered_samples.dtype), mean, out)

    def marginal(self, keep: Array) -> Covariance:
        primal = get_primal(self).marginal(keep)
        if not self.is_differentiated or has_smooth_terms(self):
            return make_differentiable(primal)
        return attach_surrogate(
            primal.structure, LowRankDowndate.from_covariance(self.surrogate).marginal(keep)
        )

    def condition(self, given: Array, keep: Array) -> ConditioningResult:
        def compute_surrogate() -> tuple[RowTransform, SPDMatrix]:
            """Return the regression and the conditional covariance of the surrogate."""
            downdate = LowRankDowndate.from_covariance(self.surrogate)
            return downdate.marginal(given).compute_conditional(downdate.marginal(keep))

        conditional = get_primal(self).condition(given, keep)
        regression, covariance = attach_regression_surrogate(
            conditional.regression,
            conditional.covariance.structure,
            compute_surrogate,
            has_differentiated_parameters=self.is_differentiated,
        )
        return ConditioningResult(regression, covariance)


class _SurrogateProjector(Projector):
    """Projects complete rows with the primal's projector, and differentiates the surrogate.

    Rows with missing values need `apply_differentiable` instead.
    """

    def __init__(
        self,
        covariance: SurrogateGradientCovariance,
        mean: Array,
        dtype: DType,
        has_shared_rows: bool,
    ) -> None:
        super().__init__(covariance._detached_primal, mean)
        self._surrogate_covariance = covariance
        self._primal_projector = covariance._detached_primal.make_projector(
            detach(mean), dtype, has_shared_rows
        )

    def get_row_workspace_size(self, x: Array) -> int:
        return self._primal_projector.get_row_workspace_size(x)

    def _project_complete_rows(
        self, x: Array, return_latent: bool, log_weights: Array
    ) -> Projection:
        def project_surrogate(surrogate: SPDMatrix, x: Array, mean: Array) -> tuple[Array, Array]:
            """Return the squared distances of `x` and the log-determinant under `surrogate`."""
            projection = Projector(surrogate, mean)(x)
            return projection.squared_distance, projection.logdet

        primal = self._primal_projector(detach(x))
        distance, logdet = self._surrogate_covariance.attach_surrogate_gradient(
            (primal.squared_distance, primal.logdet), project_surrogate, x, self._mean
        )
        return Projection(distance, logdet, primal.n_observed)


def make_differentiable(covariance: Covariance) -> Covariance:
    """Wrap `covariance` with a surrogate if its backend has autodiff and its gradient is unstable.

    May synchronize with the device to read a condition number.
    """
    if type(covariance) is SurrogateGradientCovariance or not has_autodiff(covariance.like):
        return covariance
    structure = covariance.structure
    return structure if structure.has_stable_gradient else SurrogateGradientCovariance(structure)


def get_primal(covariance: Covariance) -> CovarianceStructure:
    """Return the representation of `covariance` from which to compute values.

    A wrapped spiked primal is detached. A low-rank one is not, because a low-rank result exposes
    the derivatives of its own `factor` and `diag`.
    """
    if type(covariance) is not SurrogateGradientCovariance:
        # Every other `Covariance` is a structure, and reading `structure` would add a call.
        return covariance  # type: ignore[return-value]
    if covariance.primal.has_stable_inverse_gradient:
        return covariance._detached_primal
    return covariance.primal


def get_surrogate(covariance: Covariance) -> SPDMatrix:
    """Return the representation of `covariance` from which to compute derivatives."""
    if type(covariance) is SurrogateGradientCovariance:
        return covariance.surrogate
    return covariance.structure


def has_smooth_terms(covariance: Covariance) -> bool:
    """Return whether `covariance` stores terms F and D that have accurate derivatives.

    Selecting, masking or stacking those terms preserves them, so the result needs no explicit
    surrogate.
    """
    return (
        isinstance(covariance.structure, LowRankTerms)
        and getattr(covariance, "explicit_surrogate", None) is None
    )


def attach_surrogate(primal: CovarianceStructure, surrogate: SPDMatrix) -> Covariance:
    """Return `primal` with the derivatives of `surrogate`, which represents the same matrix.

    A dense result needs no wrapper: its Cholesky factor is unique, so it takes them directly.
    """
    if not primal.is_compact:
        return DenseCovariance(attach_derivatives(primal.cholesky(), surrogate.cholesky()))
    return SurrogateGradientCovariance(primal, LowRankDowndate.from_covariance(surrogate))


def attach_regression_surrogate(
    regression: RowTransform,
    primal: CovarianceStructure,
    compute_surrogate: Callable[[], tuple[RowTransform, SPDMatrix]],
    *,
    has_differentiated_parameters: bool,
    attach: Callable[[CovarianceStructure, SPDMatrix], Covariance] = attach_surrogate,
) -> tuple[RowTransform, Covariance]:
    """Return `regression` and the conditional covariance `primal`, with surrogate derivatives.

    `compute_surrogate` returns the surrogates of both, and is called at most once, when a
    derivative is first needed. `has_differentiated_parameters` says whether one may be taken
    through the parameters that define them. `attach` combines `primal` with its surrogate.
    """
    compute_surrogate = functools.cache(compute_surrogate)

    def apply_regression(rows: Array) -> Array:
        """Return `regression(rows)` with the derivatives of the surrogate regression."""
        mean_shift = regression(detach(rows))
        if not (has_differentiated_parameters or is_differentiated(rows)):
            return mean_shift
        surrogate_regression, _ = compute_surrogate()
        return attach_derivatives(mean_shift, surrogate_regression(rows))

    if not has_differentiated_parameters:
        return apply_regression, primal
    _, surrogate = compute_surrogate()
    return apply_regression, attach(primal, surrogate)
