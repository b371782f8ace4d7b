"""Imputation of missing values by their conditional means, or by random draws."""

import copy
import dataclasses
from typing import Any, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from .._backend.arrays import cast, get_device, get_namespace
from .._backend.autodiff import Array, detach
from .._backend.pytree import with_backend_context
from .._backend.random import RandomGenerator
from .._backend.validation.arrays import as_integer
from .._distributions.mixture import Mixture
from .._fitting.data.targets import compute_if_lazy
from .._fitting.data.validation import validate_input
from .._fitting.estimators.array_api import check_same_backend
from .._fitting.estimators.mixtures import FactorEM
from .._fitting.estimators.scoring import score_dataset
from .._fitting.settings import create_generator
from .base import MetaEstimator

# A bootstrap refit that stopped near its initial parameters would understate their uncertainty.
# Resampling changes the objective by about n_parameters / n_samples / 2, so the refit's `tol` is
# this fraction of n_parameters / n_samples.
_BOOTSTRAP_RELATIVE_TOLERANCE = 1e-3


@dataclasses.dataclass(repr=False, eq=False)
class Imputer(OneToOneFeatureMixin, TransformerMixin, MetaEstimator):  # type: ignore[misc]
    """Impute each NaN from the rest of its sample, under a mixture fitted to the incomplete data.

    Parameters
    ----------
    estimator : EM, FactorEM or PCAEM, optional
        The estimator of the mixture. By default `FactorEM("auto", "auto")`.
    n_imputations : int
        The number of completed datasets that `sample` returns. Each costs one more fit with random
        sample weights (the Bayesian bootstrap), so that the datasets also reflect the uncertainty
        of the parameters.

    Attributes
    ----------
    estimator_ : EM, FactorEM or PCAEM
        The estimator fitted to all samples.
    mixture_ : Mixture
        The mixture of `estimator_`, which `transform` uses.
    mixtures_ : list of Mixture
        The bootstrap mixture of each imputation.

    Examples
    --------
    >>> X = [[1, 2], [2, 4.1], [3, 5.9], [4, np.nan], [5, 10]]
    >>> imputer = lg.Imputer(lg.EM(random_state=0), n_imputations=20).fit(X)
    >>> imputer.transform(X)[3].round(1), imputer.sample(X, rng=0).shape
    (array([4., 8.]), (20, 5, 2))
    """

    n_imputations: int = dataclasses.field(default=0, kw_only=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixtures to `X` `(n_samples, dim)`.

        `sample_weight` holds frequency weights, and `y` is ignored.
        """
        return self._fit_atomically(X, y, sample_weight)

    def transform(self, X: Any) -> Array:
        """Replace each missing value in `X` by its conditional mean.

        The columns of the result are in the order that `fit` saw.
        """
        check_is_fitted(self)
        check_same_backend(self, "transform", X)
        return score_dataset(self, self.mixture_, X, _impute_block, self.mixture_.dim)

    @with_backend_context
    def sample(self, X: Any, rng: Any = None) -> Array:
        """Draw completed copies of `X`, of shape `(n_imputations, n_samples, dim)`.

        Analyses of the copies can be combined by Rubin's rules. `rng` is a seed, or a generator or
        key of the backend.
        """
        check_is_fitted(self)
        if not self.mixtures_:
            raise ValueError("sample needs a fit with n_imputations of at least 1, got 0")
        dataset = validate_input(self, X, None, self.mixture_._names, reset=False).dataset
        x, dtype = self.mixture_._check_samples_with_missing("X", compute_if_lazy(dataset.array))
        generator = RandomGenerator(rng, self.mixture_._like)
        xp = get_namespace(x)
        observed = ~xp.isnan(x)
        draws = [mixture._sample_missing(x, observed, generator) for mixture in self.mixtures_]
        return cast(xp.where(observed, x, xp.stack(draws)), dtype)

    def _fit_in_place(self, X: Any, y: Any, sample_weight: Any) -> None:
        n_imputations = as_integer("n_imputations", self.n_imputations, 0)
        dataset = validate_input(self, detach(X), detach(sample_weight), None, reset=True).dataset
        template = self._clone_estimator(FactorEM("auto", "auto", random_state=0))
        estimator = template.fit(X, sample_weight=sample_weight)
        self.estimator_ = estimator
        self.mixture_ = estimator.mixture_
        self.mixtures_ = []
        if not n_imputations:
            return

        like = dataset.like
        if sample_weight is None:
            shape = (dataset.n_samples,)
            weights = get_namespace(like).ones(shape, dtype=like.dtype, device=get_device(like))
        else:
            weights = dataset.weights
        xp = get_namespace(weights)
        generator = create_generator(estimator.random_state, like)
        column_statistics = estimator._fit_result.column_statistics
        hyperparameters = estimator._fit_result.selection.hyperparameters._asdict()
        option_names = hyperparameters.keys() & (vars(estimator).keys() - {"rank"})
        options = {name: hyperparameters[name] for name in option_names}
        n_parameters = estimator._count_parameters()
        tol = _BOOTSTRAP_RELATIVE_TOLERANCE * n_parameters / column_statistics.n_effective_samples
        # Each copy of a sample gets an exponential weight, and their sum has a gamma distribution.
        n_copies = xp.where(weights > 0, weights / column_statistics.unit_weight, 1.0)
        for _ in range(n_imputations):
            bootstrap_weights = xp.where(weights > 0, generator.gamma(n_copies), 0.0)
            refit = copy.copy(estimator)
            refit.__dict__.update(options, tol=tol, warm_start=True, progress=False)
            refit._fit_atomically(X, bootstrap_weights, warn=False)
            self.mixtures_.append(refit.mixture_)


def _impute_block(mixture: Mixture, x: Array, observed: Array = None) -> Array:
    """Replace the unobserved entries of `x` (n_samples, dim) by their conditional means."""
    if observed is None:
        return x
    mean, _ = mixture._impute(x, observed)
    return get_namespace(x).where(observed, x, mean)
