"""The three scikit-learn estimators."""

import copy
import dataclasses
import math
from typing import Any, Literal, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from ..._backend.arrays import DType, ignore_float_errors
from ..._backend.autodiff import Array
from ..._backend.host_transfer import read_scalar
from ..._backend.pytree import with_backend_context
from ..._backend.validation.arrays import as_bool, as_integer
from ..._distributions.mixture import Mixture
from ..data.dataset import Dataset
from ..em.factor_analysis import NOISE_TYPES, FactorAnalysisFamily
from ..em.full_covariance import FullCovarianceFamily
from ..incremental import fit_incrementally, plan_update
from ..pca_mixture import fit_pca
from ..result import FitResult
from ..settings import FitOptions, is_auto, parse_choice, parse_df, parse_options, parse_size
from .array_api import check_same_backend
from .base import Auto, MixtureEstimator
from .scoring import compute_factor_scores

__all__ = ["EM", "PCAEM", "FactorEM", "MixtureEstimator"]


@dataclasses.dataclass(repr=False, eq=False)
class _IncrementalEstimator(MixtureEstimator):
    """The base of `EM` and `FactorEM`, which adds `partial_fit` and Student-t components."""

    df: float | Literal["fit"] | None = dataclasses.field(default=None, kw_only=True)

    def _store_result(self, result: FitResult, dtype: DType) -> None:
        super()._store_result(result, dtype)
        df = result.mixture._parameters.df
        self.df_ = None if df is None else read_scalar(df[0], math.nan)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the fit with a batch of samples, without needing the earlier ones again.

        While there are at most 256 samples in total, they are kept and refitted from scratch.
        Samples are also kept, with no model yet, while they are fewer than `n_components` or leave
        a column unobserved. After that, or after `fit`, the current model summarizes the earlier
        samples. That is exact for `EM(1, shrinkage=0)` on complete data. Otherwise the first
        samples locate the components and decide the "auto" parameters, so they should be
        representative of the later ones.
        `history_` and `n_iter_` describe the last call.
        """
        return self._partial_fit_atomically(X, sample_weight)

    @with_backend_context
    @ignore_float_errors()
    def _partial_fit_atomically(self, X: Any, sample_weight: Any) -> Self:
        """Update a shallow copy with one batch, and adopt its state only if that succeeds."""
        draft = copy.copy(self)
        previous_fit: FitResult | None = getattr(self, "_fit_result", None)
        is_continued = (
            self._is_warm_start() or previous_fit is not None or self._warmup_buffer is not None
        )
        batch, dtype = draft._validate_fit_input(X, sample_weight, reset=not is_continued)
        n_components = parse_size("n_components", self.n_components, 1)
        plan = plan_update(batch, self._warmup_buffer, previous_fit, n_components, draft._names)
        draft._warmup_buffer = plan.warmup_buffer
        draft._unmet_requirement = plan.unmet_requirement
        if plan.dataset is not None:
            if plan.previous_fit is None:
                result = draft._run_fit(plan.dataset, dtype, is_warm=False)
            else:
                result = draft._run_update(plan.dataset, dtype, plan.previous_fit)
            self._emit_convergence_warning(result)
            draft._store_result(result, dtype)
        self.__dict__ = draft.__dict__
        return self

    def _run_update(self, batch: Dataset, dtype: DType, previous_fit: FitResult) -> FitResult:
        """Validate the parameters, and update `previous_fit` with `batch`."""
        with self._show_progress() as report:
            options = parse_options(self, batch, dtype, self.mixture_, report)
            family = self._build_family(batch.dim, options)
            return fit_incrementally(family, batch, options, previous_fit)


@dataclasses.dataclass(repr=False, eq=False)
class EM(_IncrementalEstimator):
    """A mixture of Gaussians with full covariances. `EM(1)` is one Gaussian.

    An iteration costs O(n_samples × n_components × dim²). With missing values, the fit maximizes
    the likelihood of the observed values. See `MixtureEstimator` for the other parameters and the
    attributes.

    Parameters
    ----------
    tied : bool
        Whether all components share one covariance.
    df : float or "fit", optional
        Makes the components Student-t, with these degrees of freedom. `df_` holds the result.

    Examples
    --------
    >>> fitted = lg.EM(2, random_state=0).fit([[0], [1], [2], [100], [101], [102]])
    >>> sorted(float(c.mean[0]) for c in fitted.mixture_.components)
    [1.0, 101.0]
    """

    tied: bool = dataclasses.field(default=False, kw_only=True)

    def _build_family(self, dim: int, options: FitOptions) -> FullCovarianceFamily:
        return FullCovarianceFamily(dim, as_bool("tied", self.tied), parse_df(self.df))

    def _count_component_parameters(self, n_components: int, dim: int, rank: int) -> int:
        n_covariances = 1 if self.tied else n_components
        return n_components * dim + n_covariances * dim * (dim + 1) // 2


@dataclasses.dataclass(repr=False, eq=False)
class FactorEM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _IncrementalEstimator):  # type: ignore[misc]
    """A mixture of factor analyzers, each with its own factor.

    `FactorEM(1, rank)` is factor analysis. An iteration costs
    O(n_samples × n_components × dim × rank). With missing values, the fit maximizes the likelihood
    of the observed values. See `MixtureEstimator` for the other parameters and the attributes.

    Parameters
    ----------
    rank : int or "auto"
        The number of factors. A rank above `dim` is lowered to `dim`, and 0 gives diagonal
        covariances. "auto" increases it while the held-out score improves. `rank_` holds the
        result.
    noise : "diagonal", "isotropic" or "shared"
        "diagonal" gives each component a noise variance for each column, and "isotropic" one for
        all its columns, as in probabilistic PCA. With "shared" all components have one diagonal.
    df : float or "fit", optional
        Makes the components Student-t, with these degrees of freedom. `df_` holds the result.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> wine = load_wine().data
    >>> round(lg.FactorEM(1, rank=2, random_state=0).fit(wine).score(wine), 2)
    -19.53
    """

    rank: int | Auto = 1
    noise: Literal["diagonal", "isotropic", "shared"] = dataclasses.field(
        default="diagonal", kw_only=True
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def transform(self, X: Any) -> Array:
        """Compute each sample's posterior mean factor scores, given its observed values.

        The result is `(n_samples, n_components × rank)`: the scores under each component,
        multiplied by its responsibility and concatenated.
        """
        self._get_fitted_mixture()
        check_same_backend(self, "transform", X)
        if not self.rank_:
            raise ValueError("transform needs a rank of at least 1, got rank 0")
        return self._map_samples(X, compute_factor_scores, self._n_features_out)

    @property
    def _n_features_out(self) -> int:
        """The number of columns of `transform`, from which scikit-learn derives their names."""
        return self.n_components_ * self.rank_

    def _build_family(self, dim: int, options: FitOptions) -> FactorAnalysisFamily:
        rank = min(parse_size("rank", self.rank, 0), dim)
        if is_auto(self.rank) and isinstance(options.init, Mixture):
            rank = options.init._parameters.covariance.rank
        noise = parse_choice("noise", self.noise, NOISE_TYPES)
        return FactorAnalysisFamily(rank, noise, parse_df(self.df))

    def _store_result(self, result: FitResult, dtype: DType) -> None:
        super()._store_result(result, dtype)
        self.rank_ = result.selection.hyperparameters.rank

    def _count_component_parameters(self, n_components: int, dim: int, rank: int) -> int:
        n_noise = {"diagonal": n_components * dim, "isotropic": n_components, "shared": dim}
        # A factor is determined only up to a rotation.
        n_loadings = n_components * (dim * rank - rank * (rank - 1) // 2)
        n_full_covariance = n_components * dim * (dim + 1) // 2
        return n_components * dim + min(n_loadings + n_noise[self.noise], n_full_covariance)


@dataclasses.dataclass(repr=False, eq=False)
class PCAEM(MixtureEstimator):
    """A dense mixture in one shared PCA subspace, with the residual variances as the diagonal.

    After the PCA an iteration costs only O(n_samples × n_components × rank²), and `history_` is the
    objective in the subspace. Like any PCA it depends on the columns' units. Missing values are
    first imputed by a `FactorEM` of the same sizes. See `MixtureEstimator` for the other
    parameters.

    Parameters
    ----------
    rank : int
        The number of principal axes. A rank above `dim` is lowered to `dim`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> lg.PCAEM(3, rank=5, random_state=0).fit(load_digits().data).mixture_
    Mixture(dim=64, components=3 x LRDMvNormal, dtype=float64)
    """

    rank: int = 1

    def _build_family(self, dim: int, options: FitOptions) -> FullCovarianceFamily:
        return FullCovarianceFamily(min(as_integer("rank", self.rank, 1), dim))

    def _fit_dataset(
        self, dataset: Dataset, options: FitOptions, previous_fit: FitResult | None
    ) -> FitResult:
        rank = self._build_family(dataset.dim, options).rank
        return fit_pca(dataset, options, rank, previous_fit, self._is_warm_start())

    def _count_component_parameters(self, n_components: int, dim: int, rank: int) -> int:
        n_subspace = (rank + 1) * (dim - rank)  # Its orientation, and the mean outside it.
        n_diagonal = dim if rank < dim else 0
        return n_subspace + n_diagonal + n_components * (rank + rank * (rank + 1) // 2)
