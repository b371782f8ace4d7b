"""Input that a direct conversion to floating point would misinterpret or round."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import lrdgauss as lg
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import Case, except_jax, limit_jax_params

GAUSSIAN = lg.MvNormal([0, 0], [[2, 1], [1, 2]])
DAY = datetime.datetime(2020, 1, 1)
CALLS = {
    "logpdf": GAUSSIAN.logpdf,
    "impute": GAUSSIAN.impute,
    "affine": GAUSSIAN.affine,
    "mean": lambda x: lg.MvNormal(x, np.eye(2)),
    "fit": lg.EM().fit,
    "partial_fit": lg.EM().partial_fit,
    "score": lg.EM().fit(pd.DataFrame({"a": [0, 1, 3], "b": [1, 0, 2]})).score,
}
NON_NUMERIC_FRAMES = {
    "date": pd.DataFrame({"a": [1.0], "b": [DAY]}),
    "timezone-aware date": pd.DataFrame({"a": [1.0], "b": [pd.Timestamp(DAY, tz="UTC")]}),
    "duration": pd.DataFrame({"a": [1], "b": [DAY - DAY]}),
    "period": pd.DataFrame({"a": [1], "b": pd.period_range(DAY, periods=1)}),
    "text": pd.DataFrame({"a": [1.0], "b": ["007"]}),
    "category": pd.DataFrame({"a": [1.0], "b": pd.Categorical(["1"])}),
    "polars date": pl.DataFrame({"a": [1.0], "b": [DAY.date()]}),
    "polars time": pl.DataFrame({"a": [1], "b": [DAY]}),
    "polars duration": pl.DataFrame({"a": [1.0], "b": [DAY - DAY]}),
}


@pytest.mark.parametrize("operation", CALLS)
@pytest.mark.parametrize("kind", NON_NUMERIC_FRAMES)
def test_error_names_non_numeric_column(kind, operation):
    with pytest.raises(TypeError, match="column 'b'"):
        CALLS[operation](NON_NUMERIC_FRAMES[kind])


@pytest.mark.parametrize("operation", CALLS)
@pytest.mark.parametrize("entry", [np.datetime64(1, "ns"), np.timedelta64(1, "ns"), "1", DAY])
def test_non_numeric_entry_is_rejected(entry, operation):
    for rows in ([[1.0, entry]], np.array([[1.0, entry]], object)):
        with pytest.raises(TypeError, match="numbers"):
            CALLS[operation](rows)


def test_categorical_and_boolean_numeric_columns_are_accepted():
    frame = pd.DataFrame({"a": pd.Categorical([3]), "b": pd.Series([True], dtype=object)})
    assert (
        GAUSSIAN.logpdf(frame)
        == GAUSSIAN.logpdf(pl.DataFrame({"a": [3], "b": [True]}))
        == GAUSSIAN.logpdf([[3, 1]])
    )


class MaskedSubclass(np.ma.MaskedArray):
    pass


MASKED_CONVERTERS = {
    "subclass": lambda rows: rows.view(MaskedSubclass),
    "list of rows": list,
    "tuple of rows": tuple,
    "list of entries": lambda rows: [list(row) for row in rows],
    "objects": lambda rows: rows.astype(object),
    "polars nulls": lambda rows: pl.DataFrame(rows.tolist(), orient="row"),
}


@pytest.mark.parametrize("convert", MASKED_CONVERTERS.values(), ids=MASKED_CONVERTERS)
@pytest.mark.parametrize("dtype", [int, float])
def test_masked_entry_is_missing(convert, dtype):
    rows = np.ma.masked_equal(np.array([[0, 0], [1, 2], [2, 1], [3, 3], [8, 999]], dtype), 999)
    x_missing = rows.astype(float).filled(np.nan)
    np.testing.assert_array_equal(GAUSSIAN.impute(convert(rows)), GAUSSIAN.impute(x_missing))
    fitted, expected = (lg.EM(random_state=0).fit(x).mixture_ for x in (convert(rows), x_missing))
    np.testing.assert_allclose(fitted.mean, expected.mean)
    with pytest.raises(ValueError, match="must be finite"):
        lg.MvNormal(convert(rows), np.eye(2))


@pytest.mark.parametrize(
    "observed",
    [
        pd.DataFrame([[True, False]], dtype="boolean"),
        pd.DataFrame([[True, None]], dtype="boolean"),
        pd.Series([True, None], dtype="boolean"),
        pl.DataFrame({"a": [True], "b": [None]}, schema_overrides={"b": pl.Boolean}),
        np.ma.masked_array([True, True], [False, True]),
    ],
)
def test_null_in_boolean_mask_is_false(observed):
    assert GAUSSIAN.logpdf([1, 9], observed) == pytest.approx(GAUSSIAN.marginal(0).logpdf([1]))
    assert observed.shape != (2,) or GAUSSIAN.marginal(observed).dim == 1


def test_masked_index_is_rejected():
    with pytest.raises(TypeError, match="keep must be integers"):
        GAUSSIAN.marginal(np.ma.masked_array([0, 1], [False, True]))


@pytest.mark.parametrize("form", limit_jax_params(["array", "integers", "floats"], "array"))
@pytest.mark.parametrize("is_mixture", limit_jax_params([False, True], False))
def test_float32_distribution_does_not_round_samples(backend, form, is_mixture):
    case = Case(backend, dtype="float32")
    large_mean = 2**25

    def convert(values):
        if form == "array":
            return backend.array(values, int)
        return np.array(values, int if form == "integers" else float).tolist()

    gaussian = lg.LRDMvNormal(case.to_backend([large_mean, 0]), [[1], [1]], [1, 1])
    distribution = lg.Mixture([1], [gaussian]) if is_mixture else gaussian
    reference = ReferenceGaussian(np.array([large_mean, 0.0]), np.eye(2) + 1)
    x = np.array([large_mean + 2, 0])
    case.assert_close(distribution.logpdf(convert(x)), reference.logpdf(x))
    case.assert_close(
        distribution.logpdf(convert(x), [True, False]), reference.marginal([0]).logpdf(x[:1])
    )
    case.assert_close(distribution.condition([0], convert(x[:1])).mean, [1])
    case.assert_close(distribution.affine([1, 0], convert([2 - large_mean])).mean, [2])
    model = lg.LinearGaussian([[1, 0]], lg.MvNormal(case.to_backend([0]), [[2]]))
    case.assert_close(model.posterior(distribution, convert(x[:1])).mean[1], 0.5)
    case.assert_close(gaussian.squared_mahalanobis(convert(x)), reference.squared_distance(x))
    case.assert_close(gaussian.latent(convert(x)).mean, [2 / 3])
    if form != "array":
        case.assert_close(distribution.impute([*convert(x[:1]), np.nan])[0][1], 1)


@except_jax
def test_float32_estimator_does_not_round_integer_samples(backend):
    x = 2**25 + 4 * np.random.default_rng(0).integers(-2, 3, (50, 1))
    fitted = lg.EM().fit(backend.array(x, "float32"))
    reference = ReferenceGaussian(
        *(backend.numpy(a).astype(float) for a in (fitted.mixture_.mean, fitted.mixture_.cov()))
    )
    Case(backend, dtype="float32").assert_close(
        fitted.score_samples(backend.array(x + 2, int)), reference.logpdf(x + 2)
    )


def make_unequal_variance_mixture(case, is_dense):
    """Return a mixture whose second component has a slightly larger variance in coordinate 0."""
    mean = np.array([[0.0, 0, 0], [1, 1, 1]])
    diag = np.array([[1, 4, 1], [1 + 2**-23, 1, 1]])
    components = lg.LRDMvNormal(case.to_backend(mean), [[0], [1], [1]], case.to_backend(diag))
    components = lg.MvNormal(components.mean, components.cov()) if is_dense else components
    cov = diag[..., None] * np.eye(3) + np.outer([0, 1, 1], [0, 1, 1])
    return lg.Mixture([1, 1], components), ReferenceMixture(
        np.zeros(2), ReferenceGaussian(mean, cov)
    )


@except_jax
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("dtype", "outlier"), [("float32", 9.97e36), ("float32", -1e8), ("float64", 1e300)]
)
def test_extreme_outlier_is_assigned_to_largest_variance_component(
    backend, is_dense, dtype, outlier
):
    case = Case(backend, dtype=dtype)
    mixture, reference = make_unequal_variance_mixture(case, is_dense)
    x = np.array([[outlier, 0, 0], [0, outlier, 0], [1, 0, 1]])
    expected = np.array([[0, 1], [1, 0], reference.responsibilities(x[2])])
    case.assert_close(mixture.responsibilities(case.to_backend(x)), expected)
    case.assert_close(
        mixture.condition([0, 1], case.to_backend(x[:, :2])).weights[:2, :], expected[:2]
    )
    sensor = lg.LinearGaussian([[1, 0, 0]], lg.MvNormal(case.to_backend([0]), [[1]]))
    case.assert_close(sensor.posterior(mixture, case.to_backend([outlier])).weights, [0, 1])
    case.assert_close(mixture.impute(case.to_backend([outlier, np.nan, np.nan]))[0][1:], [1, 1])
    fitted = lg.EM(2)
    fitted.mixture_ = mixture
    x[0, 2] = np.nan
    case.assert_close(fitted.predict_proba(case.to_backend(x)), expected)
    np.testing.assert_array_equal(backend.numpy(fitted.predict(case.to_backend(x)))[:2], [1, 0])


@pytest.mark.only("jax")
def test_extreme_outlier_responsibilities_under_jit_without_float64(backend):
    import jax

    with jax.enable_x64(False):
        mixture = lg.Mixture([1, 1], lg.MvNormal(backend.xp.zeros((2, 1)), [[[1]], [[2]]]))
        actual = jax.jit(mixture.responsibilities)(backend.xp.asarray([[9.97e36], [0]]))
    np.testing.assert_allclose(actual, [[0, 1], [0.5858, 0.4142]], atol=1e-4)
