"""The estimators and meta-estimators under scikit-learn's `array_api_dispatch`."""

import re

import numpy as np
import pytest
from sklearn import config_context
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, get_tags

import lrdgauss as lg
from tests.fitting.synthetic_data import make_mixture_data

pytestmark = pytest.mark.only("torch")

X, LABELS = make_mixture_data(40, 3, separation=1.0)
OPTIONS = {"shrinkage": 1, "random_state": 0}
parametrize_all_estimators = pytest.mark.parametrize(
    "estimator",
    [
        lg.EM(**OPTIONS),
        lg.FactorEM(1, 1, noise="isotropic", tol=1e-13, **OPTIONS),
        lg.PCAEM(**OPTIONS),
        lg.Classifier(lg.EM(**OPTIONS)),
        lg.Regressor(lg.EM(**OPTIONS)),
        lg.Imputer(lg.EM(**OPTIONS)),
    ],
    ids=lambda estimator: type(estimator).__name__,
)


@pytest.fixture(autouse=True)
def _allow_dispatch(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    # One fold keeps the tests short.
    monkeypatch.setattr("lrdgauss._meta_estimators.classifier._HELD_OUT_BUDGET", 1)


@parametrize_all_estimators
def test_scikit_learn_array_api_checks(estimator):
    """Runs the checks that need no accelerator."""
    assert get_tags(estimator).array_api_support
    checks = [
        check
        for _, check in estimator_checks.estimator_checks_generator(estimator)
        if "check_array_api" in repr(check) and not re.search("cuda|cupy|dpnp|mps|xpu", repr(check))
    ]
    assert len(checks) >= 7
    for check in checks:
        check(estimator)


@parametrize_all_estimators
def test_model_selection_on_tensors_equals_numpy(backend, estimator):
    pipeline = Pipeline([("scale", StandardScaler()), ("model", estimator)])
    parameter = "model__shrinkage"
    if isinstance(estimator, lg.Imputer):
        pipeline.steps.append(("regressor", lg.Regressor(lg.EM(**OPTIONS))))
    if hasattr(estimator, "estimator"):
        parameter = "model__estimator__shrinkage"
    methods = [name for name in ("predict", "predict_proba") if hasattr(pipeline, name)]
    if not hasattr(estimator, "estimator"):
        methods = ["predict"]  # scikit-learn's other methods require `classes_` if there is a y.

    def run_model_selection(x, y):
        search = GridSearchCV(pipeline, {parameter: [1, 20]}, cv=2, error_score="raise").fit(x, y)
        scores = cross_val_score(pipeline, x, y, cv=2, error_score="raise")
        predictions = [cross_val_predict(pipeline, x, y, cv=2, method=name) for name in methods]
        return [*scores, *search.cv_results_["mean_test_score"]], [*predictions, search.predict(x)]

    expected_scores, expected_predictions = run_model_selection(X, LABELS)
    with config_context(array_api_dispatch=True):
        scores, predictions = run_model_selection(backend.array(X), backend.array(LABELS, "int64"))
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-6)
    for actual, expected in zip(predictions, expected_predictions, strict=True):
        np.testing.assert_allclose(backend.numpy(actual), expected, atol=1e-6)


def test_string_labels_and_host_weights(backend):
    x = backend.array(X)
    y = np.array(["a", "b"])[LABELS]
    weights = np.linspace(1, 2, 40)
    expected = lg.Classifier().fit(X, y, weights)
    with config_context(array_api_dispatch=True):
        fitted = lg.Classifier().fit(x, y, weights)
        np.testing.assert_array_equal(fitted.predict(x), expected.predict(X))
        assert fitted.score(x, y, weights) == expected.score(X, y, weights)
        assert fitted.component_classes_.tolist() == ["a", "b"]
        probabilities = cross_val_predict(lg.Classifier(), x, y, cv=2, method="predict_proba")
    np.testing.assert_allclose(
        backend.numpy(probabilities),
        cross_val_predict(lg.Classifier(), X, y, cv=2, method="predict_proba"),
    )
