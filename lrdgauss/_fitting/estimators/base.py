"""The base class of the estimators: their parameters, an atomic fit, and scoring."""

import abc
import contextlib
import copy
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, Self

from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import check_is_fitted

from ..._backend.arrays import DType, get_namespace, ignore_float_errors, upcast
from ..._backend.autodiff import Array, detach
from ..._backend.host_transfer import read_any, read_scalar
from ..._backend.pytree import with_backend_context
from ..._backend.validation.arrays import as_bool
from ..._backend.validation.feature_names import FeatureNames
from ..._distributions.mixture import Mixture
from ..._distributions.normals import LRDMvNormal
from ..data.column_statistics import mask_empty_rows
from ..data.dataset import ArrayTuple, Dataset
from ..data.validation import validate_input
from ..em.family import ComponentFamily
from ..fit import fit_mixture
from ..result import FitResult
from ..settings import FitOptions, parse_options
from ..warmup_buffer import WarmupBuffer
from .array_api import adapt_to_input, check_same_backend
from .progress import show_progress
from .scoring import BlockScorer, compute_logpdf, predict_labels, score_block, score_dataset

type Auto = Literal["auto"]


@dataclasses.dataclass(repr=False, eq=False)
class MixtureEstimator(DensityMixin, BaseEstimator, abc.ABC):  # type: ignore[misc]
    """The parameters, attributes and methods that `EM`, `FactorEM` and `PCAEM` share.

    `X` is `(n_samples, dim)`: an array of any backend, a DataFrame, a memory map, or a Dask array
    or DataFrame. NaN marks a missing value. The fit runs on the device of `X`, and needs memory
    only for a few blocks of rows and the model. String column labels become the `names` of
    `mixture_`, with which later DataFrames are aligned.

    Parameters
    ----------
    n_components : int or "auto"
        The number of components. "auto" adds components while the held-out score improves.
    max_iter : int
        The maximum number of iterations for each initialization. Reaching it gives a
        `ConvergenceWarning`.
    tol : float, optional
        Stop when the last few iterations together gain less than this, in nats per sample. By
        default a small fraction of n_parameters / n_samples, and at most 1e-9 per parameter for a
        single component without shrinkage.
    n_init : int
        The number of initializations. The fit with the highest objective is kept.
    init : "auto", "k-means++", "random", Mixture or (n_samples,) labels
        "auto" compares as many kinds of initialization as are cheap, while "k-means++" and
        "random" make one each. Labels may be of any one type. Their sorted order is the order of
        the components.
    shrinkage : float or "auto"
        Adds `shrinkage` × n_components / n_samples times the target to each covariance. "auto"
        selects the amount by cross-validation, and uses 0 where there are enough samples.
        0 gives unregularized maximum likelihood.
    shrinkage_target : "auto", "diagonal" or "isotropic"
        "diagonal" is each column's within-cluster variance, and "isotropic" is the mean of those.
        Only "isotropic" depends on the columns' separate units. "auto" selects it only on strong
        evidence, and only when `shrinkage` is "auto" too.
    warm_start : bool
        Whether to start from the previous fit, if there is one.
    random_state : int, RandomState, or a generator or key of the data's backend, optional
        By default a seed is drawn from NumPy's global state, which `np.random.seed` sets.
    progress : bool, optional
        Whether to show a progress bar. By default, once a fit has run for two seconds, and only
        if stderr is a terminal or the code runs in a notebook.

    Attributes
    ----------
    mixture_ : Mixture
        The fitted model, on the data's backend and in its floating dtype. Factors are in the order
        and sign of `LRDMvNormal.rotate("principal")`.
    history_ : list of float
        The objective after each iteration: the mean log-likelihood, minus a penalty for shrinkage
        and for quantized columns. It never decreases.
    converged_ : bool
        Whether the fit met `tol` within `max_iter` iterations.
    n_iter_ : int
        The length of `history_`.
    floored_ : (n_components, dim) of bool
        Where a variance is at its floor, as for a constant column or a Heywood case.
    n_components_, shrinkage_, shrinkage_target_
        The values of those parameters, as given or selected.
    trials_ : list of dict
        The hyperparameters of each cross-validation trial, in order, with its mean held-out
        `score`.
    """

    n_components: int | Auto = 1
    _: dataclasses.KW_ONLY
    max_iter: int = 1000
    tol: float | None = None
    n_init: int = 1
    init: Any = "auto"
    shrinkage: float | Auto = "auto"
    shrinkage_target: Literal["auto", "diagonal", "isotropic"] = "auto"
    warm_start: bool = False
    random_state: Any = None
    progress: bool | None = None

    mixture_: Mixture = dataclasses.field(init=False)
    _names: FeatureNames | None = dataclasses.field(init=False, default=None)
    # The state of `partial_fit` before a model can summarize its samples.
    _warmup_buffer: WarmupBuffer | None = dataclasses.field(init=False, default=None)
    _unmet_requirement: str | None = dataclasses.field(init=False, default=None)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.array_api_support = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "mixture_")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. If this fails or is interrupted, an earlier fit stays intact.

        `sample_weight` holds frequencies: a weight of 3 equals three copies. `y` is ignored.
        """
        return self._fit_atomically(X, sample_weight)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit the mixture, and return each sample's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def score_samples(self, X: Any) -> Array:
        """The log-density of each sample's observed values, `(n_samples,)`."""
        return self._map_samples(X, compute_logpdf, 1)[:, 0]

    def predict_proba(self, X: Any) -> Array:
        """The posterior probability of each component, `(n_samples, n_components)`."""
        check_same_backend(self, "predict_proba", X)
        n_components = self._get_fitted_mixture()._like.shape[0]
        return self._map_samples(X, Mixture._compute_responsibilities, n_components)

    def predict(self, X: Any) -> Array:
        """The index of each sample's most probable component, `(n_samples,)`."""
        check_same_backend(self, "predict", X)
        return self._map_samples(X, predict_labels, 1, dtype="int64")[:, 0]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of the samples that have an observed value. Higher is better."""
        log_likelihood, n_samples = self._read_log_likelihood_and_weight(X, sample_weight)
        return log_likelihood / n_samples

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """−2 log L + p log n, for p free parameters and n samples. Lower is better.

        `sample_weight` holds frequencies, as in `fit`: positive weights that average less than 1
        are rescaled to average 1.
        """
        log_likelihood, n_samples = self._read_log_likelihood_and_weight(X, sample_weight)
        return -2 * log_likelihood + self._count_parameters() * math.log(n_samples)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """−2 log L + 2p, for p free parameters and weights as in `bic`. Lower is better."""
        log_likelihood, _ = self._read_log_likelihood_and_weight(X, sample_weight)
        return -2 * log_likelihood + 2 * self._count_parameters()

    @abc.abstractmethod
    def _build_family(self, dim: int, options: FitOptions) -> ComponentFamily[Any]:
        """Validate the subclass's own parameters, and build the family of its components."""

    def _fit_dataset(
        self, dataset: Dataset, options: FitOptions, previous_fit: FitResult | None
    ) -> FitResult:
        """Fit validated data. `previous_fit` is a warm start whose selection may be reused."""
        return fit_mixture(self._build_family(dataset.dim, options), dataset, options, previous_fit)

    @abc.abstractmethod
    def _count_component_parameters(self, n_components: int, dim: int, rank: int) -> int:
        """Count the free parameters of all means and covariances."""

    def _count_parameters(self) -> int:
        """Count the free parameters of the fitted mixture.

        Derivation: parameter-counts.
        """
        n_components, dim = self.mixture_._like.shape
        rank = self.mixture_._parameters.covariance.rank
        n_weights = n_components - 1
        n_df = 1 if getattr(self, "df", None) == "fit" else 0
        return int(n_weights + n_df + self._count_component_parameters(n_components, dim, rank))

    @with_backend_context
    @ignore_float_errors()
    def _fit_atomically(self, X: Any, sample_weight: Any, *, warn: bool = True) -> Self:
        """Fit a shallow copy, and adopt its state only if the fit succeeds.

        `warn=False` suppresses the `ConvergenceWarning`.
        """
        draft = copy.copy(self)
        is_warm = self._is_warm_start()
        dataset, dtype = draft._validate_fit_input(X, sample_weight, reset=not is_warm)
        draft._warmup_buffer = None
        result = draft._run_fit(dataset, dtype, is_warm)
        if warn:
            self._emit_convergence_warning(result)
        draft._store_result(result, dtype)
        self.__dict__ = draft.__dict__
        return self

    def _is_warm_start(self) -> bool:
        """Whether `warm_start` is set and there is a fit to start from."""
        return as_bool("warm_start", self.warm_start) and hasattr(self, "mixture_")

    def _validate_fit_input(self, X: Any, sample_weight: Any, reset: bool) -> tuple[Dataset, DType]:
        """Validate the data of a fit, and return them with the dtype for `mixture_`.

        With `reset` the feature names of `X` are recorded. Otherwise `X` is aligned with them.
        """
        weights = adapt_to_input(detach(sample_weight), X)
        known_names = None if reset else self._names
        dataset, dtype, names = validate_input(self, detach(X), weights, known_names, reset=reset)
        if reset:
            self._names = names or getattr(self.init, "names", None)
        return dataset, dtype

    def _show_progress(self) -> contextlib.AbstractContextManager[Callable[[float], None]]:
        """A context that yields the callback of the progress bar, as `progress` specifies."""
        is_explicit = self.progress is not None
        enabled = not is_explicit or as_bool("progress", self.progress)
        return show_progress(type(self).__name__, enabled, forced=is_explicit)

    def _run_fit(self, dataset: Dataset, dtype: DType, is_warm: bool) -> FitResult:
        """Validate the parameters and fit `dataset`, from `mixture_` if `is_warm`."""
        with self._show_progress() as report:
            init = self.mixture_ if is_warm else self.init
            options = parse_options(self, dataset, dtype, init, report)
            n_positive = dataset.read_n_positive_weights()
            if options.n_components > n_positive:
                raise ValueError(
                    f"n_components={options.n_components} needs at least as many rows of positive "
                    f"weight, got {n_positive}"
                )
            # The previous selection holds only if the shrinkage parameters have not changed.
            shrinkage_options = (self.shrinkage, self.shrinkage_target)
            is_reusable = is_warm and self._shrinkage_options == shrinkage_options
            return self._fit_dataset(dataset, options, self._fit_result if is_reusable else None)

    def _emit_convergence_warning(self, result: FitResult) -> None:
        """Warn the caller of the public method if `result` is degenerate or has not converged."""
        name = type(self).__name__
        if result.degeneracy_warning:
            message = f"X cannot determine this {name}: {result.degeneracy_warning}"
        elif not result.converged:
            message = (
                f"{name} has not converged after max_iter={self.max_iter} iterations; "
                "raise max_iter or tol, or continue with warm_start=True"
            )
        else:
            return
        # Skip this method, the atomic fit, its two decorators, and the public method.
        warnings.warn(message, ConvergenceWarning, stacklevel=6)

    def _store_result(self, result: FitResult, dtype: DType) -> None:
        """Set the fitted attributes from `result`, with `mixture_` in `dtype`."""
        mixture = _rotate_to_principal_axes(result.mixture)
        self.mixture_ = mixture._with_dtype(dtype)._with_names(self._names)
        self._fit_result = result
        self._shrinkage_options = (self.shrinkage, self.shrinkage_target)
        self.trials_ = list(result.selection.trials)
        self.history_ = result.history
        self.n_iter_ = len(result.history)
        self.converged_ = result.converged
        self.floored_ = result.floored
        hyperparameters = result.selection.hyperparameters
        self.n_components_ = hyperparameters.n_components
        self.shrinkage_ = hyperparameters.shrinkage
        self.shrinkage_target_ = hyperparameters.shrinkage_target

    def _get_fitted_mixture(self) -> Mixture:
        """Return `mixture_`, or raise a `NotFittedError` that says why there is none."""
        if self._unmet_requirement and not hasattr(self, "mixture_"):
            raise NotFittedError(
                f"partial_fit has no model yet: it needs {self._unmet_requirement}"
            )
        check_is_fitted(self)
        return self.mixture_

    def _map_samples(self, X: Any, scorer: BlockScorer, n_outputs: int, dtype: Any = None) -> Array:
        """Apply `scorer` with the fitted mixture to `X`, giving (n_samples, n_outputs)."""
        return score_dataset(self, self._get_fitted_mixture(), X, scorer, n_outputs, dtype)

    @with_backend_context
    def _read_log_likelihood_and_weight(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """The total log-likelihood and total weight of `X`, in units of one sample's weight.

        Derivation: information-criteria.
        """
        mixture = self._get_fitted_mixture()
        dataset, dtype, _ = validate_input(
            self, X, adapt_to_input(sample_weight, X), mixture._names, reset=False
        )

        def sum_block(x: Array, weights: Array) -> ArrayTuple:
            xp = get_namespace(x)
            weights = mask_empty_rows(x, weights)
            logpdf = xp.where(weights > 0, score_block(mixture, compute_logpdf, x)[:, 0], 0.0)
            return weights @ upcast(logpdf), xp.sum(weights)

        block_rows = 16 * dataset.get_block_rows(dataset.dim, 4)
        # Floating data keep their dtype. Other data are converted to the working dtype.
        block_dtype = dtype if dtype == dataset.array.dtype else None
        log_likelihood, total_weight = dataset.sum_blocks(
            sum_block, block_rows, threaded=False, dtype=block_dtype
        )
        if not read_any(total_weight > 0):
            raise ValueError("X must have an observed value in a row of positive weight, got none")
        unit_weight = dataset.compute_unit_weight()
        return (
            read_scalar(log_likelihood, math.nan) / unit_weight,
            read_scalar(total_weight, math.nan) / unit_weight,
        )


def _rotate_to_principal_axes(mixture: Mixture) -> Mixture:
    """Rotate low-rank factors to their principal axes.

    A factor is determined only up to a rotation, which the initialization would otherwise decide.
    """
    parameters = mixture._parameters
    if not isinstance(gaussian := parameters.to_gaussian(), LRDMvNormal):
        return mixture
    rotated = gaussian.rotate("principal")._stored_covariance
    return mixture._with_parameters(parameters._replace(covariance=rotated))
