"""Compatibility with scikit-learn's estimator checks, pipelines, cloning and pickling."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    make_mixture_data,
    parametrize_estimators,
)
from tests.support.structures import except_jax

X = make_mixture_data(180, n_components=3)[0]


@estimator_checks.parametrize_with_checks([lg.EM(), lg.FactorEM(), lg.PCAEM()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([lg.Classifier(), lg.Regressor(), lg.Imputer()])
def test_meta_estimator_checks(estimator, check):
    check(estimator)


@parametrize_estimators
def test_column_names_are_kept_and_checked(make_estimator):
    fitted = make_estimator().fit(pd.DataFrame(X, columns=list("abcdef")))
    assert fitted.feature_names_in_.tolist() == list("abcdef")
    assert not hasattr(fitted.fit(X), "feature_names_in_")
    with pytest.warns(UserWarning, match="fitted without feature names"):
        fitted.score(pd.DataFrame(X, columns=list("abcdef")))


@parametrize_estimators
def test_grid_search_over_a_pipeline_finds_the_number_of_components(make_estimator):
    pipeline = make_pipeline(StandardScaler(), make_estimator())
    name = f"{pipeline.steps[1][0]}__n_components"
    assert GridSearchCV(pipeline, {name: [1, 3]}, cv=2).fit(X).best_params_ == {name: 3}


@except_jax
@parametrize_estimators
def test_clones_and_pickles(backend, make_estimator):
    x = backend.array(X)
    fitted = make_estimator(3).fit(x)
    assert not hasattr(clone(fitted), "mixture_")
    assert_same_distribution(clone(fitted).fit(x), fitted, 1e-12)
    assert_same_distribution(clone(make_estimator(3, init=fitted.mixture_)).init, fitted, 0)
    restored = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(
        *(backend.numpy(model.score_samples(x)) for model in (restored, fitted))
    )
