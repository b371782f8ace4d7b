"""Validation of an estimator's constructor parameters."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_random_state

from .._backend.arrays import DType, cast, eps, indices_from_host, is_array
from .._backend.autodiff import Array, detach
from .._backend.random import RandomGenerator
from .._backend.validation.arrays import as_float_arrays, as_integer
from .._backend.validation.feature_names import FeatureNames, get_permutation
from .._distributions.component_parameters import ComponentParameters
from .._distributions.mixture import Mixture
from .._distributions.weights import MixtureWeights
from .._kernels.tails import GAUSSIAN_LIMIT_DF
from .data.dataset import Dataset
from .data.targets import check_no_missing_labels, load_to_host
from .em.regularization import SHRINKAGE_TARGETS
from .initialization.initializer import INIT_METHODS

_SELECTABLE_OPTIONS = ("n_components", "rank", "shrinkage", "shrinkage_target")


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The validated options of one fit, with the precision and feature names of its data."""

    n_components: int
    init: str | Mixture | Array
    """One of `INIT_METHODS`, an initial mixture, or each sample's component index."""
    n_init: int
    max_iter: int
    tol: float | None
    shrinkage: float
    shrinkage_target: str
    auto_options: frozenset[str]
    """The names of the options to select from the data. Their values here are initial values."""
    generator: RandomGenerator
    input_eps: float
    """The machine epsilon of the data's dtype."""
    names: FeatureNames | None
    report: Callable[[float], None]
    """The progress callback, which receives the objective of each iteration or trial."""


def parse_options(
    estimator: Any, dataset: Dataset, dtype: DType, init: Any, report: Callable[[float], None]
) -> FitOptions:
    """Validate the parameters of `estimator` for a fit to `dataset`, whose values have `dtype`.

    `init` takes the place of `estimator.init`, so that a warm start can pass the last mixture.
    """
    auto_options = {name for name in _SELECTABLE_OPTIONS if is_auto(getattr(estimator, name, None))}
    n_components = parse_size("n_components", estimator.n_components, 1)
    fixed_n_components = None if "n_components" in auto_options else n_components
    if isinstance(init, Mixture):
        init = _parse_initial_mixture(init, dataset, fixed_n_components, estimator._names)
        n_components = init._like.shape[0]
        auto_options -= {"n_components", "rank"}
    elif isinstance(init, str) or (not hasattr(init, "__len__") and not is_array(init)):
        parse_choice("init", init, INIT_METHODS, ", a Mixture or a label for each row")
    else:
        init, n_components = _parse_initial_labels(init, dataset, fixed_n_components)
        auto_options -= {"n_components"}
    if "shrinkage" not in auto_options:
        auto_options -= {"shrinkage_target"}
    shrinkage_target = parse_choice(
        "shrinkage_target", estimator.shrinkage_target, ("auto", *SHRINKAGE_TARGETS)
    )
    shrinkage = 0.0 if "shrinkage" in auto_options else estimator.shrinkage
    return FitOptions(
        n_components=n_components,
        init=init,
        n_init=as_integer("n_init", estimator.n_init, 1),
        max_iter=as_integer("max_iter", estimator.max_iter, 1),
        tol=None if estimator.tol is None else _parse_non_negative("tol", estimator.tol),
        shrinkage=_parse_non_negative("shrinkage", shrinkage, ' or "auto"'),
        shrinkage_target=shrinkage_target,
        auto_options=frozenset(auto_options),
        generator=create_generator(estimator.random_state, dataset.like),
        input_eps=eps(cast(dataset.like, dtype)),
        names=estimator._names,
        report=report,
    )


def is_auto(value: Any) -> bool:
    """Whether `value` is the string "auto". Safe for arrays, whose `==` is elementwise."""
    return isinstance(value, str) and value == "auto"


def parse_size(name: str, value: Any, minimum: int) -> int:
    """Validate the integer option `name`. "auto" gives 1, at which the search begins."""
    return 1 if is_auto(value) else as_integer(name, value, minimum)


def parse_choice(name: str, value: Any, choices: tuple[str, ...], alternatives: str = "") -> str:
    """Validate that the option `name` is in `choices`. `alternatives` extends the error message."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}{alternatives}, got {value!r}")
    return str(value)


def parse_df(value: Any) -> float | str | None:
    """Validate the `df` option. A number is capped where the Student-t equals the Gaussian."""
    if value is None or (isinstance(value, str) and value == "fit"):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f'df must be a positive number, "fit" or None, got {value!r}')
    return min(float(value), GAUSSIAN_LIMIT_DF)


def _parse_initial_mixture(
    mixture: Mixture, dataset: Dataset, n_components: int | None, names: FeatureNames | None
) -> Mixture:
    """Validate `mixture` as `init`, detach it from autograd, and order its columns as `names`.

    `n_components` is None if any number of components is acceptable.
    """
    as_float_arrays(mixture._like, X=dataset.like)  # Raises if backends or devices differ.
    permutation = get_permutation("init", mixture._names, names)
    if mixture._like.shape != (n_components or mixture._like.shape[-2], dataset.dim):
        expected = f"{n_components} components" if n_components else "components"
        raise ValueError(
            f"the starting mixture (init, or mixture_ in a warm start) must have {expected} of "
            f"dim {dataset.dim} and no batch axes, got {mixture}"
        )
    mean, covariance, df = mixture._parameters
    detached_df = None if df is None else detach(df)
    parameters = ComponentParameters(detach(mean), covariance.detach(), detached_df)
    weights = MixtureWeights(mixture._weights.get_detached_log_weights())
    detached = Mixture._from_fields(weights, parameters.to_distribution())
    return detached if permutation is None else detached._marginal(permutation)


def _parse_initial_labels(
    labels: Any, dataset: Dataset, n_components: int | None
) -> tuple[Array, int]:
    """Encode `labels` as indices into their sorted distinct values, and count those values.

    `n_components` is None if any number of distinct labels is acceptable.
    """
    labels = load_to_host(labels)
    if (shape := np.shape(labels)) != (dataset.n_samples,):
        raise ValueError(
            f"init must hold one label for each of {dataset.n_samples} rows, got shape {shape}"
        )
    check_no_missing_labels("init", labels)
    try:
        distinct_labels, indices = np.unique(np.asarray(labels), return_inverse=True)
    except TypeError as error:
        raise ValueError(f"init must hold labels of one type: {error}") from error
    n_distinct = distinct_labels.size
    if n_components not in (None, n_distinct):
        raise ValueError(
            f"init must hold n_components={n_components} different labels, got {n_distinct}"
        )
    return indices_from_host(indices, dataset.like), n_distinct


def _parse_non_negative(name: str, value: Any, alternatives: str = "") -> float:
    """Validate the real option `name`. `alternatives` extends the error message."""
    if not isinstance(value, numbers.Real | np.bool_) or not 0 <= float(value) < math.inf:
        raise ValueError(
            f"{name} must be a finite number of at least 0{alternatives}, got {value!r}"
        )
    return float(value)


def create_generator(random_state: Any, like: Array) -> RandomGenerator:
    """Create the generator for an estimator's `random_state`, on the backend of `like`."""
    # Other backends cannot draw from a RandomState, so it supplies only their seed.
    is_foreign = isinstance(random_state, np.random.RandomState) and type(like) is not np.ndarray
    if random_state is None or is_foreign:
        random_state = int(check_random_state(random_state).randint(2**32, dtype=np.int64))
    try:
        return RandomGenerator(random_state, like)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("rng", "random_state", 1)) from None
