"""Labeled, lazy and missing input to the meta-estimators, and the memory of their searches."""

import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import lrdgauss as lg
from tests.fitting.synthetic_data import add_missing, make_mixture_data

X, LABELS = make_mixture_data(40, 3, separation=1.0)
FRAME = pd.DataFrame(X, columns=list("abc"))
TARGETS = pd.DataFrame(X[:, :2] ** 2, columns=["u", "v"])


def make_regressor(**options):
    return lg.Regressor(lg.EM(**{"shrinkage": 1, "random_state": 0, **options}))


@pytest.mark.parametrize("seed", range(3))
def test_dask_input_equals_in_memory_input(seed):
    rng = np.random.default_rng(seed)
    x = add_missing(X, 0.1)
    weights = rng.uniform(1, 2, 40)
    y = TARGETS["u"].to_numpy()
    lazy_x, lazy_y, lazy_labels, lazy_weights = (
        da.from_array(array, chunks=int(rng.integers(2, 30))) for array in (x, y, LABELS, weights)
    )
    if seed == 1:  # Unknown chunk sizes.
        lazy_x = dd.from_pandas(pd.DataFrame(x), npartitions=3)
        lazy_y = dd.from_pandas(pd.Series(y), npartitions=2)
    imputer = lg.Imputer(lg.EM(random_state=0), n_imputations=2).fit(x)
    regressor = make_regressor().fit(x, lazy_y)
    classifier = lg.Classifier().fit(X, lazy_labels)
    for actual, expected in (
        (imputer.sample(lazy_x, rng=0), imputer.sample(x, rng=0)),
        (regressor.predict_distribution(lazy_x).mean, regressor.predict_distribution(x).mean),
        (regressor.predict(lazy_x, return_std=True)[1], regressor.predict(x, return_std=True)[1]),
        (regressor.score(lazy_x, lazy_y, lazy_weights), regressor.score(x, y, weights)),
        (classifier.predict(lazy_x), classifier.predict(x)),
        (classifier.score(lazy_x, lazy_labels, lazy_weights), classifier.score(x, LABELS, weights)),
    ):
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-10)


@pytest.mark.slow_on_jax
def test_regressor_score_equals_weighted_r2(backend):
    x = backend.array(X)
    y = TARGETS["u"].to_numpy()
    weights = np.linspace(1, 2, 40)
    regressor = make_regressor().fit(x, backend.array(y))
    residuals = y - backend.numpy(regressor.predict(x))
    expected = 1 - weights @ residuals**2 / (weights @ (y - np.average(y, weights=weights)) ** 2)
    assert regressor.score(x, backend.array(y), backend.array(weights)) == pytest.approx(expected)


@pytest.mark.parametrize("make_estimator", [lg.Classifier, make_regressor])
def test_in_memory_xarray_is_accepted(make_estimator):
    x = xr.DataArray(X)
    y = xr.DataArray(LABELS)
    assert make_estimator().fit(x, y).score(x, y) == pytest.approx(
        make_estimator().fit(X, LABELS).score(X, LABELS)
    )


@pytest.mark.parametrize("make_estimator", [lg.Classifier, make_regressor])
@pytest.mark.parametrize("index", [np.arange(40), pd.date_range("2020", periods=40)])
def test_permuted_row_labels_raise(make_estimator, index):
    frame = FRAME.set_axis(index)
    y = pd.Series(LABELS, index)
    weights = pd.Series(1.0, index)
    order = np.random.default_rng(0).permutation(40)
    fitted = make_estimator().fit(frame, y, weights)
    assert fitted.score(frame, y, weights) == fitted.score(frame, LABELS)
    for method in (make_estimator().fit, fitted.score):
        for permuted in (y.iloc[order], y.iloc[order].to_frame()):
            with pytest.raises(ValueError, match=r"^y .*order"):
                method(frame, permuted)
        with pytest.raises(ValueError, match=r"^sample_weight .*order"):
            method(frame, y, weights.iloc[order])
    with pytest.raises(ValueError, match=r"^sample_weight .*order"):
        lg.Imputer(lg.EM()).fit(frame, sample_weight=weights.iloc[order])
    with pytest.raises(ValueError, match=r"^init .*order"):
        lg.EM(2, init=y.iloc[order]).fit(frame)


@pytest.mark.parametrize(
    ("convert", "label_type", "missing_marker"),
    [
        (list, str, None),
        (list, str, np.nan),
        (list, int, pd.NA),
        (np.array, float, np.nan),
        (lambda labels: np.ma.masked_equal(labels, -1), int, -1),
        (pd.Series, str, None),
        (lambda labels: pd.Series(labels, dtype="string"), str, pd.NA),
        (lambda labels: pd.Series(labels, dtype="Int64"), int, pd.NA),
        (lambda labels: pd.Series(labels, dtype="boolean"), bool, pd.NA),
        (pd.Categorical, str, None),
        (pl.Series, str, None),
        (pl.Series, int, None),
    ],
)
def test_missing_label_error_names_row_index(convert, label_type, missing_marker):
    labels = list(map(label_type, LABELS))
    fitted = lg.Classifier().fit(X, convert(labels))
    for row_index in np.random.default_rng(0).choice(40, 3):
        y = convert([*labels[:row_index], missing_marker, *labels[row_index + 1 :]])
        for method in (lg.Classifier().fit, fitted.score):
            with pytest.raises(ValueError, match=rf"^y .* position\(s\) {row_index}$"):
                method(X, y)
        with pytest.raises(ValueError, match=rf"^init .* position\(s\) {row_index}$"):
            lg.EM(2, init=y).fit(X)


@pytest.mark.parametrize("y", [TARGETS, LABELS], ids=["named", "unnamed"])
@pytest.mark.parametrize("column", FRAME.columns)
def test_regressor_names_an_empty_column(column, y):
    with pytest.raises(ValueError, match=rf"column\(s\) \['{column}'\]"):
        make_regressor().fit(FRAME.assign(**{column: np.nan}), y)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (FRAME, TARGETS, tuple("abcuv")),
        (FRAME, TARGETS["u"], tuple("abcu")),
        (FRAME, pl.Series("u", LABELS), tuple("abcu")),
        (FRAME, pl.Series(LABELS), None),
        (FRAME, pd.Series(LABELS), None),
        (FRAME, pd.Series(LABELS, name="a"), None),
        (FRAME, pd.Series(LABELS, name=7), None),
        (FRAME, pd.Series(LABELS, name=("u", 7)), None),
        (FRAME, LABELS, None),
        (X, TARGETS, None),
    ],
)
def test_regressor_mixture_has_the_names_of_x_and_y(x, y, expected):
    fitted = make_regressor().fit(x, y)
    assert fitted.mixture_.names == expected
    if expected:
        conditional = fitted.mixture_.condition(x.iloc[0].to_dict())
        np.testing.assert_allclose(conditional.mean, np.ravel(fitted.predict(x[:1])))


def test_regressor_joins_integer_labels():
    frame = FRAME.set_axis([30, 10, 20], axis=1)
    fitted = make_regressor().fit(frame, TARGETS["u"].rename(0))
    conditional = fitted.mixture_.condition(frame.iloc[0, ::-1].to_dict())
    np.testing.assert_allclose(conditional.mean, fitted.predict(frame.iloc[:1, ::-1]))
    np.testing.assert_allclose(
        conditional.mean, make_regressor().fit(X, X[:, 0] ** 2).predict(X[:1])
    )


def test_regressor_aligns_target_columns_and_the_initial_mixture():
    fitted = make_regressor(n_components=2).fit(FRAME, TARGETS)
    expected = fitted.score(FRAME, TARGETS)
    assert fitted.score(FRAME, TARGETS[["v", "u"]]) == expected
    scores = [
        make_regressor(n_components=2, init=fitted.mixture_).fit(x, TARGETS).score(FRAME, TARGETS)
        for x in (FRAME, FRAME[list("cab")])
    ]
    assert scores[1] == pytest.approx(scores[0])


@pytest.mark.usefixtures("_limit_to_one_thread")
def test_classifier_memory_is_a_small_multiple_of_rows_times_classes():
    n_samples, n_classes = 7500, 40
    x, labels = make_mixture_data(n_samples, 2, n_components=n_classes)
    lg.Classifier().fit(X, LABELS)  # Excludes imports from the measurement.
    tracemalloc.start()
    try:
        lg.Classifier().fit(x, labels)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * n_samples * n_classes * x.itemsize
