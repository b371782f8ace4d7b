"""Results depend on neither the scalar type of an option nor the scale of fractional weights."""

import numpy as np
import pytest

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_estimators,
)

X = make_mixture_data(60, 3)[0]


def test_normalized_weights_give_the_unweighted_criteria():
    x = np.random.default_rng(0).normal(size=(900, 2)) + 10 * (np.arange(900) % 3)[:, None]
    weights = np.full(900, 1 / 900)
    fits = [lg.EM(k, random_state=0).fit(x, sample_weight=weights) for k in range(1, 6)]
    assert min(fits, key=lambda fitted: fitted.bic(x, weights)).n_components == 3
    for fitted in fits:
        assert fitted.aic(x, weights) == pytest.approx(fitted.aic(x))
        assert fitted.bic(x, weights) == pytest.approx(fitted.bic(x))


@parametrize_estimators
def test_information_criteria_normalize_weights_like_fit(make_estimator):
    fitted = make_estimator(2).fit(X)
    rng = np.random.default_rng(0)
    for criterion in (fitted.aic, fitted.bic):
        for scale in 10 ** rng.uniform(-12, 0, 5):
            counts = rng.integers(4, size=60)
            assert criterion(X, counts) == pytest.approx(criterion(X.repeat(counts, axis=0)))
            weights = counts / counts[counts > 0].mean()
            assert criterion(X, scale * weights) == pytest.approx(criterion(X, weights))
            assert criterion(X, scale * (counts > 0)) == pytest.approx(criterion(X[counts > 0]))


def draw_options(estimator_type, rng):
    choices = {
        "n_components": [1, 3],
        "rank": [1, 3],
        "max_iter": [5, 12],
        "tol": [0.125, False],
        "n_init": [1, 2],
        "init": ["auto", "k-means++"],
        "shrinkage": ["auto", 0.5, 2, True],
        "shrinkage_target": ["auto", "isotropic"],
        "warm_start": [False, True],
        "random_state": [0, 127],
        "progress": [False],
        "tied": [False, True],
        "df": [None, 4, 4.5, "fit"],
        "noise": ["diagonal", "isotropic", "shared"],
    }
    names = estimator_type().get_params()
    return {name: choices[name][rng.integers(len(choices[name]))] for name in names}


def to_numpy_scalar(value, rng):
    numpy_types = {
        int: [np.int8, np.uint8, np.int64, np.uint64],
        float: [np.float16, np.float32, np.float64],
        bool: [np.bool_],
        str: [np.str_],
    }
    return None if value is None else rng.choice(numpy_types[type(value)])(value)


def assert_same_fit(actual, expected, x):
    np.testing.assert_array_equal(actual.mixture_.logpdf(x), expected.mixture_.logpdf(x))


@ignore_convergence_warning
@pytest.mark.parametrize("estimator_type", [lg.EM, lg.FactorEM, lg.PCAEM])
@pytest.mark.parametrize("meta_estimator_type", [None, lg.Classifier, lg.Regressor, lg.Imputer])
def test_numpy_scalar_options_equal_python_scalars(estimator_type, meta_estimator_type):
    rng = np.random.default_rng(0)
    x = X[:12]
    for _ in range(1 if meta_estimator_type else 6):
        options = draw_options(estimator_type, rng)
        numpy_options = {name: to_numpy_scalar(value, rng) for name, value in options.items()}
        actual = estimator_type(**numpy_options)
        expected = estimator_type(**options)
        if meta_estimator_type is None:
            assert actual.fit(X).bic(X) == expected.fit(X).bic(X)
        elif meta_estimator_type is lg.Imputer:
            actual = meta_estimator_type(actual, n_imputations=np.uint8(1)).fit(X)
            expected = meta_estimator_type(expected, n_imputations=1).fit(X)
            np.testing.assert_array_equal(actual.mixtures_[0].mean, expected.mixtures_[0].mean)
        else:
            data = (
                (x, np.arange(12) < 10)
                if meta_estimator_type is lg.Classifier
                else (x[:, :2], x[:, 2])
            )
            actual = meta_estimator_type(actual).fit(*data)
            expected = meta_estimator_type(expected).fit(*data)
        assert_same_fit(actual, expected, X)


@pytest.mark.parametrize(
    "make_estimator",
    [lambda size: lg.EM(size, random_state=0), lambda size: lg.FactorEM(1, size, random_state=0)],
)
def test_numpy_integer_n_components_and_rank_are_reduced_for_small_class(make_estimator):
    x = X[:12]
    labels = np.arange(12) < 10
    actual, expected = (
        lg.Classifier(make_estimator(size)).fit(x, labels) for size in (np.int64(3), 3)
    )
    np.testing.assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))
