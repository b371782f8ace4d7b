"""The classifier, the regressor, the imputer and factor scores, on held-out data."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.decomposition import FactorAnalysis
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, roc_auc_score

import lrdgauss as lg
from tests.fitting.synthetic_data import add_missing, make_mixture_data
from tests.support.structures import except_jax

WINE, WINE_LABELS = datasets.load_wine(return_X_y=True, as_frame=True)
BASE_ESTIMATORS = [
    lg.EM(),
    lg.EM(2, df="fit"),
    lg.FactorEM(1, 2),
    lg.FactorEM(2, 1),
    lg.PCAEM(1, 3),
]


def test_classifier_outperforms_lda_on_digits_and_detects_shuffled_pixels():
    X, y = datasets.load_digits(return_X_y=True)
    fitted = lg.Classifier().fit(X[::2], y[::2])
    reference = LinearDiscriminantAnalysis("lsqr", "auto").fit(X[::2], y[::2])
    assert fitted.score(X[1::2], y[1::2]) > max(0.98, reference.score(X[1::2], y[1::2]))
    losses = [log_loss(y[1::2], model.predict_proba(X[1::2])) for model in (fitted, reference)]
    assert losses[0] < losses[1] / 2
    shuffled = np.random.default_rng(0).permuted(X[1::2], axis=0)
    scores = fitted.score_samples(np.r_[shuffled, X[1::2]])
    assert roc_auc_score(np.arange(len(scores)) >= len(shuffled), scores) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("estimator", BASE_ESTIMATORS, ids=str)
def test_classifier_accepts_missing_values_feature_names_and_any_estimator(estimator):
    X = pd.DataFrame(add_missing(WINE.to_numpy(), 0.1), columns=WINE.columns)
    X.loc[WINE_LABELS == 0, "ash"] = np.nan
    if isinstance(estimator, lg.PCAEM):
        X = X / X.std()
    y = WINE_LABELS.map(dict(enumerate("abc")))
    fitted = lg.Classifier(estimator.set_params(random_state=0)).fit(X[::2], y[::2])
    fitted = pickle.loads(pickle.dumps(fitted))
    assert fitted.score(X.iloc[1::2, ::-1], y[1::2]) > 0.88
    class_priors = y[::2].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(fitted.predict_proba(X[:1] * np.nan)[0], class_priors)


def test_high_dimensional_classifier_with_singleton_and_zero_weight_classes():
    x, labels = make_mixture_data(60, 300, n_components=3, separation=0.5)
    labels[:2] = [3, 4]
    weights = np.arange(60) != 1
    fitted = lg.Classifier().fit(x[:45], labels[:45], weights[:45])
    assert fitted.score(x[45:], labels[45:]) == 1
    assert fitted.predict(x[:1]) == 3
    assert not fitted.predict_proba(x)[:, 4].any()


def make_trajectories(n_trajectories, rng):
    """Return positions and speeds on noiseless half circles, each of random radius and speed."""
    angle = np.linspace(0, np.pi, 100)
    radius, speed = rng.normal(1, 0.1, (2, n_trajectories, 1))
    positions = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)
    return positions.reshape(-1, 2), (speed * np.sin(angle)).ravel()


def test_regressor_intervals_cover_new_trajectories_despite_autocorrelation():
    rng = np.random.default_rng(0)
    fitted = lg.Regressor(lg.EM(8, random_state=0)).fit(*make_trajectories(5, rng))
    X, y = make_trajectories(50, rng)
    lower, upper = fitted.predict_distribution(X).interval(0.95)
    assert np.mean((lower[:, 0] < y) & (y < upper[:, 0])) > 0.85
    assert fitted.score(X, y) > 0.8


def test_sorted_samples_are_not_held_out_in_contiguous_blocks():
    t = np.linspace(0, 12, 400)[:, None]
    y = np.sin(t[:, 0]) + np.random.default_rng(0).normal(0, 0.05, 400)
    mean, std = lg.Regressor(lg.EM(8, random_state=0)).fit(t, y).predict(t, return_std=True)
    unshrunk = lg.EM(8, shrinkage=0, random_state=0).fit(np.c_[t, y]).mixture_.condition([0], t)
    assert np.std(mean - np.sin(t[:, 0])) < 1.2 * np.std(unshrunk.mean - np.sin(t))
    assert np.median(std) < 1.2 * np.median(unshrunk.variance) ** 0.5


def test_high_dimensional_regressor_matches_ridge_with_calibrated_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1080, 5)) @ rng.normal(size=(5, 100)) + rng.normal(size=(1080, 100))
    y = X @ rng.normal(size=100) + 5 * rng.normal(size=1080)
    fitted, reference = (
        model.fit(X[:80], y[:80])
        for model in (lg.Regressor(lg.EM()), RidgeCV(2.0 ** np.arange(12)))
    )
    mean, std = fitted.predict(X[80:], return_std=True)
    assert fitted.score(X[80:], y[80:]) > reference.score(X[80:], y[80:]) - 0.02
    assert 0.9 < np.mean(np.abs(mean - y[80:]) < 1.96 * std) < 0.99


@pytest.mark.parametrize("estimator", BASE_ESTIMATORS, ids=str)
def test_regressor_accepts_missing_values_feature_names_and_any_estimator(estimator):
    standardized = (WINE - WINE.mean()) / WINE.std()
    y = standardized[["flavanoids", "proline"]]
    X = standardized.drop(columns=y.columns)
    X[:] = add_missing(X.to_numpy(), 0.1)
    fitted = lg.Regressor(estimator.set_params(random_state=0)).fit(X[::2], y[::2])
    assert fitted.score(X.iloc[1::2, ::-1], y[1::2]) > 0.45
    mean, std = fitted.predict(X, return_std=True)
    prediction = fitted.predict_distribution(X.iloc[:, ::-1])
    assert prediction.names == ("flavanoids", "proline")
    np.testing.assert_allclose([prediction.mean, prediction.variance], [mean, std**2], atol=1e-9)


def test_multiple_imputations_reflect_parameter_uncertainty():
    """With 20 values, the mean of 2,000 imputed ones has a standard deviation near 20^-½."""
    x = np.random.default_rng(0).normal(size=(2020, 2))
    x[:20, 1] = (x[:20, 1] - x[:20, 1].mean()) / x[:20, 1].std()
    x[20:, 1] = np.nan
    estimator = lg.FactorEM(1, 0, shrinkage=0, random_state=0)
    imputations = lg.Imputer(estimator, n_imputations=40).fit(x).sample(x, rng=0)
    assert ((imputations == x) == (x == x)).all()
    assert imputations[..., 1].mean(axis=1).std() == pytest.approx(20**-0.5, rel=0.3)


@pytest.mark.parametrize("estimator", [None, *BASE_ESTIMATORS], ids=str)
def test_imputer_outperforms_mean_imputation_and_supports_set_output(estimator):
    standardized = ((WINE - WINE.mean()) / WINE.std()).iloc[:, 5:]
    X = standardized.where(np.isfinite(add_missing(standardized.to_numpy(), 0.1)))
    estimator = estimator and estimator.set_params(random_state=0)
    imputer = lg.Imputer(estimator, n_imputations=1).set_output(transform="pandas")
    imputed = imputer.fit(X, sample_weight=np.arange(len(X)) % 9).transform(X.iloc[:, ::-1])
    pd.testing.assert_frame_equal(imputed.where(X.notna()), X)
    assert ((imputed - standardized) ** 2).sum().sum() < 0.7 * (
        (X.fillna(0) - standardized) ** 2
    ).sum().sum()
    assert np.isfinite(imputer.sample(X, rng=0)).all()


def test_factor_scores_agree_with_scikit_learn_up_to_rotation():
    x = make_mixture_data(400, 12, n_components=1)[0]
    actual = lg.FactorEM(1, 2, random_state=0).set_output(transform="pandas").fit_transform(x)
    expected = FactorAnalysis(2, tol=1e-9, max_iter=10_000, svd_method="lapack").fit_transform(x)
    assert list(actual.columns) == ["factorem0", "factorem1"]
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=5e-3)


def test_information_criteria_treat_weights_as_repeated_rows():
    x = make_mixture_data()[0]
    weights = np.arange(120) % 4
    fitted = lg.EM(2, random_state=0).fit(x)
    for criterion in (fitted.aic, fitted.bic):
        assert criterion(x, weights) == pytest.approx(criterion(x.repeat(weights, axis=0)))


@except_jax
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_results_stay_on_the_backend(backend, dtype):
    x, labels = make_mixture_data(40, 3, separation=40, missing_fraction=0.1)
    X = backend.array(x, dtype)
    y = backend.array(labels, dtype)
    estimator = lg.EM(random_state=0)
    for actual in (
        lg.Classifier().fit(X, labels).predict_proba(X)[:, 1],
        lg.Regressor(estimator).fit(X, y).predict(X),
    ):
        assert backend.numpy(actual).dtype == dtype
        assert np.mean(backend.numpy(actual).round() == labels) > 0.9
    imputations = backend.numpy(lg.Imputer(estimator, n_imputations=2).fit(X).sample(X, rng=0))
    assert (imputations.dtype, imputations.shape) == (dtype, (2, 40, 3))


def test_dask_predictions_equal_in_memory_predictions():
    x, labels = make_mixture_data(missing_fraction=0.1)
    chunked = da.from_array(x, chunks=(50, -1))
    for method in (
        lg.Imputer(lg.EM(random_state=0), n_imputations=1).fit(chunked).transform,
        lg.Classifier().fit(x, labels).predict_proba,
        lg.Classifier().fit(x, labels).predict,
        lg.Regressor(lg.EM()).fit(x, labels).predict,
        lg.FactorEM(2, 1, random_state=0).fit(chunked).transform,
    ):
        np.testing.assert_allclose(np.asarray(method(chunked)), method(x), atol=1e-12)


SMALL_X, SMALL_LABELS = make_mixture_data(20, 2, separation=40)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: lg.Classifier(RidgeCV()).fit(SMALL_X, SMALL_LABELS),
            TypeError,
            "estimator must be",
        ),
        (lambda: lg.Classifier().fit(SMALL_X, SMALL_LABELS[1:]), ValueError, "each of 20 rows"),
        (lambda: lg.Classifier().fit(da.from_array(SMALL_X), SMALL_LABELS), TypeError, "in memory"),
        (
            lambda: lg.Regressor(lg.EM(2, init=SMALL_LABELS)).fit(SMALL_X, SMALL_LABELS),
            TypeError,
            "labels",
        ),
        (
            lambda: lg.Regressor().fit(SMALL_X, SMALL_LABELS * np.nan),
            ValueError,
            "y must be finite",
        ),
        (
            lambda: lg.Regressor().fit(SMALL_X, SMALL_LABELS[1:]),
            ValueError,
            r"y must have shape \(20,\)",
        ),
        (lambda: lg.Imputer(n_imputations=-1).fit(SMALL_X), ValueError, "n_imputations"),
        (lambda: lg.Imputer(lg.EM()).fit(SMALL_X).sample(SMALL_X), ValueError, "n_imputations"),
        (lambda: lg.FactorEM(1, 0).fit_transform(SMALL_X), ValueError, "rank of at least 1"),
    ],
)
def test_invalid_input_is_named_in_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_failed_fit_preserves_previous_fit():
    fitted = lg.Classifier().fit(SMALL_X, SMALL_LABELS)
    with pytest.raises(ValueError, match="infinity"):
        fitted.fit(np.c_[SMALL_X, np.full(20, np.inf)], SMALL_LABELS + 5)
    assert fitted.score(SMALL_X, SMALL_LABELS) == 1
