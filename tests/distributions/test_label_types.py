"""Labels of every dtype and container are aligned, and survive saving."""

import datetime
import decimal
import io

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
import xarray as xr

import lrdgauss as lg

DAYS = pd.date_range("2020-01-01", periods=3)
INDEXES = {
    "arrow strings": pd.Index(list("bac"), dtype=pd.ArrowDtype(pa.string())),
    "categories": pd.CategoricalIndex(list("bac")),
    "integers": pd.Index([10107, 14593, 93436]),
    "permuted range": pd.Index([2, 0, 1]),
    "offset range": pd.RangeIndex(1, 4),
    "nullable integers": pd.Index([5, None, 7], dtype="Int64"),
    "arrow integers": pd.Index([5, 6, 7], dtype="int64[pyarrow]"),
    "floats": pd.Index([0.25, 1.0, np.nan]),
    "decimals": pd.Index([decimal.Decimal(text) for text in ("0.1", "0.2", "0.5")]),
    "timestamps": DAYS,
    "time zones": DAYS.tz_localize("America/New_York"),
    "nanoseconds": pd.to_datetime([0, 1, 2], unit="ns"),
    "dates": pd.Index(DAYS.date),
    "periods": pd.period_range("2020-01", periods=3, freq="M"),
    "durations": pd.to_timedelta([1, 7, 30], unit="D"),
    "intervals": pd.interval_range(0, 3),
    "two levels": pd.MultiIndex.from_tuples([("open", 1), ("close", 1), ("close", 2)]),
}
MEAN = np.array([0.0, 50, -7])
COV = np.array([[1.0, 0.5, 0], [0.5, 4, 1], [0, 1, 9]])
REFERENCE = scipy.stats.multivariate_normal(MEAN, COV)
X = REFERENCE.rvs(40, random_state=0)
PERMUTATIONS = np.array([[1, 2, 0], [2, 0, 1], [1, 0, 2], [0, 2, 1]])


def make_frame(values, index, order):
    return pd.DataFrame(values, columns=index).iloc[:, order]


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_distributions_align_permuted_labels(index, is_reloaded, tmp_path):
    first, second, third, fourth = np.random.default_rng(len(str(index))).permutation(PERMUTATIONS)
    gaussian = lg.MvNormal(
        pd.Series(MEAN, index), pd.DataFrame(COV, index, index).iloc[first, second]
    )
    if is_reloaded:
        lg.save(gaussian, tmp_path / "model")
        gaussian = lg.load(tmp_path / "model")
    np.testing.assert_allclose(gaussian.cov(), COV, atol=1e-14)
    np.testing.assert_allclose(gaussian.logpdf(make_frame(X, index, third)), REFERENCE.logpdf(X))
    portfolio = pd.Series([1.0, 2, 3], index)
    np.testing.assert_allclose(gaussian.affine(portfolio.iloc[fourth]).mean, [MEAN @ [1, 2, 3]])
    expected = MEAN[0] + COV[0, 1:] @ np.linalg.solve(COV[1:, 1:], [2, 3] - MEAN[1:])
    np.testing.assert_allclose(gaussian.condition(portfolio.iloc[[2, 1]]).mean, [expected])
    np.testing.assert_allclose(lg.kl_divergence(gaussian.marginal(first), gaussian), 0, atol=1e-12)
    np.testing.assert_allclose(lg.Mixture([1, 1], [gaussian, gaussian.marginal(first)]).mean, MEAN)
    with pytest.raises(ValueError, match="lacks"):
        gaussian.logpdf(make_frame(X, index, [2, 0]))


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_estimators_align_permuted_labels(index):
    frame = pd.DataFrame(X, columns=index)
    expected = scipy.stats.multivariate_normal(X.mean(axis=0), np.cov(X.T, bias=True)).logpdf(X)
    estimator = lg.EM(shrinkage=0).fit(frame)
    np.testing.assert_allclose(
        estimator.score_samples(frame.iloc[:, PERMUTATIONS[0]]), expected, 1e-5
    )
    imputer = lg.Imputer(lg.EM(shrinkage=0)).fit(frame)
    np.testing.assert_array_equal(imputer.transform(frame.iloc[:, PERMUTATIONS[1]]), X)


@pytest.mark.parametrize(
    "name", ["integers", "permuted range", "timestamps", "dates", "two levels"]
)
def test_saving_keeps_the_values_of_labels(name, tmp_path):
    lg.save(lg.MvNormal(pd.Series(MEAN, INDEXES[name]), COV), tmp_path / "model")
    assert lg.load(tmp_path / "model").names == tuple(INDEXES[name])


CONTAINERS = {
    "arrow-backed pandas": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow table": pa.table,
    "record batch": pa.record_batch,
    "polars struct": lambda frame: pl.from_pandas(frame).to_struct(),
    "arrow struct": lambda frame: pa.table(frame).to_struct_array(),
    "xarray": xr.DataArray,
    "objects": lambda frame: frame.astype(object),
}


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_keep_their_labels(convert):
    table = convert(make_frame(X, list("abc"), PERMUTATIONS[0]))
    gaussian = lg.MvNormal(dict(zip("abc", MEAN, strict=True)), COV)
    np.testing.assert_allclose(gaussian.logpdf(table), REFERENCE.logpdf(X))
    estimator = lg.EM().fit(table)
    np.testing.assert_allclose(estimator.mixture_.marginal(list("abc")).mean, X.mean(axis=0))
    reordered = convert(make_frame(X, list("abc"), PERMUTATIONS[1]))
    np.testing.assert_allclose(estimator.score_samples(reordered), estimator.score_samples(table))


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "pyarrow"}])
@pytest.mark.parametrize(("a", "b"), [("a", "b"), ("10107", "14593")])
def test_parameters_read_from_csv_are_aligned(a, b, options):
    """pandas parses an index of digits as integers, but leaves the header as text."""
    mean = pd.read_csv(io.StringIO(f"id,mean\n{b},50\n{a},0"), index_col=0, **options)["mean"]
    cov = pd.read_csv(io.StringIO(f"id,{a},{b}\n{a},1,0\n{b},0,4"), index_col=0, **options)
    gaussian = lg.MvNormal(mean, cov)
    assert gaussian.names == (b, a)
    np.testing.assert_array_equal([gaussian.mean, gaussian.variance], [[50, 0], [4, 1]])


def test_equivalent_dates_match():
    gaussian = lg.MvNormal(pd.Series(MEAN, DAYS), COV)
    for days in (DAYS, DAYS.date, DAYS.to_numpy(), list(DAYS.strftime("%Y-%m-%d"))):
        np.testing.assert_array_equal(gaussian.marginal(days[::-1]).mean, MEAN[::-1])
        assert gaussian.affine(dict(zip(days[::-1], [1, 0, 0], strict=True))).mean == MEAN[2]
    assert gaussian.marginal(datetime.date(2020, 1, 2)).mean == MEAN[1]
    with pytest.raises(IndexError, match="unknown name"):
        gaussian.marginal([datetime.date(1999, 1, 1)])
    timezone_aware = pd.Series(MEAN, INDEXES["time zones"])
    assert (
        lg.MvNormal(timezone_aware, COV).squared_mahalanobis(timezone_aware.tz_convert("UTC")[::-1])
        == 0
    )


def test_default_ranges_unrelated_labels_and_integer_indices_are_positional():
    gaussian = lg.MvNormal(pd.Series(MEAN, [2, 0, 1]), COV)
    for columns in (None, [9, 8, 7], list("cba"), DAYS):
        np.testing.assert_allclose(
            gaussian.logpdf(pd.DataFrame(X, columns=columns)), REFERENCE.logpdf(X)
        )
    assert (gaussian.marginal([0]).names, gaussian.marginal("0").names) == ((2,), (0,))
    assert (gaussian.condition([0], [1]).names, gaussian.condition({0: 1}).names) == (
        (0, 1),
        (2, 1),
    )
    assert lg.MvNormal(pd.Series(MEAN), pd.DataFrame(COV)).names is None
    assert lg.MvNormal(pd.Series(MEAN, [0, 1, 0]), COV).names is None


def test_unrelated_labels_are_still_aligned_with_each_other():
    gaussian = lg.MvNormal(pd.Series(MEAN, [1, 2, 3]), COV)
    x = pd.Series(X[0], [7, 8, 9])
    actual = gaussian.logpdf(x, pd.Series({9: False, 8: False, 7: True}))
    assert actual == pytest.approx(scipy.stats.norm.logpdf(X[0, 0]))


def test_row_numbers_of_a_square_matrix_follow_its_columns():
    cov = pd.DataFrame(COV[::-1, ::-1], [1, 2, 3], list("cba"))
    np.testing.assert_allclose(
        lg.MvNormal(pd.Series(MEAN, list("abc")), cov).cov(), COV, atol=1e-14
    )


def test_errors_for_integer_labels():
    gaussian = lg.MvNormal(pd.Series(MEAN, [1, 2, 30]), COV)
    with pytest.raises(IndexError, match="pass '30' for that name"):
        gaussian.marginal([30])
    with pytest.raises(ValueError, match="values must have the names 2 of the given"):
        gaussian.condition([1], pd.Series({1: 0.0}))
    with pytest.raises(ValueError, match="got 1 repeated"):
        gaussian.logpdf(pd.Series(MEAN, [1, 1, 2]))
    with pytest.raises(TypeError, match="needs names that its keys match"):
        gaussian.logpdf({7: 0, 8: 0, 9: 0})


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(40), pd.date_range("2020", periods=40), [1, 2] * 20]
)
def test_permuted_row_labels_are_rejected(index):
    frame = pd.DataFrame(X, index, list("abc"))
    weights = pd.Series(np.arange(40.0), index)
    labels = pd.Series([0, 1] * 20, index)
    estimator = lg.EM().fit(frame, sample_weight=weights)
    calls = {
        "sample_weight": lambda: lg.EM().fit(frame, sample_weight=weights[::-1]),
        "sample_weight ": lambda: estimator.score(frame[::-1], sample_weight=weights),
        "init": lambda: lg.EM(2, init=labels[::-1]).fit(frame),
        "observed": lambda: estimator.mixture_.logpdf(frame, (frame > 0)[::-1]),
        r"given\[1\]": lambda: estimator.mixture_.condition({"a": frame.a, "b": frame.b[::-1]}),
    }
    for argument, call in calls.items():
        with pytest.raises(
            ValueError, match=f"{argument.strip()} has the row labels .* another order"
        ):
            call()


def test_shifted_row_labels_are_positional():
    weights = pd.Series(np.arange(40.0), range(1, 41))
    actual = lg.EM().fit(pd.DataFrame(X), sample_weight=weights).mixture_.mean
    np.testing.assert_allclose(actual, np.average(X, axis=0, weights=weights))


@pytest.mark.parametrize("estimator", [lg.EM(), lg.FactorEM(1, 1), lg.PCAEM(1, 1), lg.Imputer()])
def test_fit_rejects_covariance_frame(estimator):
    frame = pd.DataFrame(X, columns=list("abc"))
    matrices = [
        frame.corr(),
        frame.cov()[::-1],
        pd.DataFrame(X).cov(),
        pl.from_pandas(frame).corr(),
    ]
    for matrix in matrices:
        with pytest.raises(ValueError, match="covariance or correlation matrix"):
            estimator.fit(matrix)


def make_masked_chunks(values):
    """Dask records unmasked arrays as the chunk type, so only the chunks show their masks."""
    chunks = da.from_array(np.nan_to_num(values, nan=1e6), (15, 2))
    return chunks.map_blocks(lambda chunk: np.ma.masked_equal(chunk, 1e6), meta=np.empty((0, 0)))


MISSING_VALUE_FORMS = {
    "xarray": xr.DataArray,
    "chunked xarray": lambda values: xr.DataArray(values).chunk(15),
    "objects": lambda values: pd.DataFrame(values).astype(object).mask(np.isnan(values), pd.NA),
    "masked chunks": make_masked_chunks,
    "dask frame": lambda values: dd.from_pandas(pd.DataFrame(values).convert_dtypes(), 2),
}


@pytest.mark.parametrize("convert", MISSING_VALUE_FORMS.values(), ids=MISSING_VALUE_FORMS)
def test_missing_values_in_any_container_give_the_same_fit(convert):
    values = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    expected, actual = (lg.EM(shrinkage=0).fit(table) for table in (values, convert(values)))
    np.testing.assert_allclose(actual.mixture_.cov(), expected.mixture_.cov(), 1e-7)
    np.testing.assert_allclose(
        actual.score_samples(convert(values)), expected.score_samples(values), 1e-7
    )


def test_lists_and_frames_convert_to_backend_of_fitted_estimator(backend):
    estimator = lg.EM(shrinkage=0).fit(backend.array(X))
    expected = scipy.stats.multivariate_normal(X.mean(axis=0), np.cov(X.T, bias=True)).logpdf(X)
    for table in (X.tolist(), pd.DataFrame(X)):
        np.testing.assert_allclose(backend.numpy(estimator.score_samples(table)), expected, 1e-5)
        assert estimator.score(table) == pytest.approx(expected.mean())
