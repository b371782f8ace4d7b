"""`partial_fit` compared with a single `fit` on all the data."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    assert_same_distribution,
    ignore_convergence_warning,
    make_mixture_data,
    parametrize_exact_estimators,
    parametrize_missing,
    to_reference,
)
from tests.support.reference_distributions import ReferenceGaussian, ReferenceMixture
from tests.support.structures import except_jax

pytestmark = except_jax


@ignore_convergence_warning
@pytest.mark.parametrize(
    "split_indices", [range(1, 30), [10, 11, 25], [2]], ids=["single", "mixed", "two"]
)
@pytest.mark.parametrize(
    "weights", [np.ones(30), 0.5 + np.arange(30) % 3], ids=["unweighted", "weighted"]
)
@pytest.mark.parametrize(
    ("first_method", "column_scale"), [("fit", 1), ("fit", 1e-8), ("partial_fit", 1)]
)
def test_one_dense_component_is_exact(backend, split_indices, weights, first_method, column_scale):
    x = column_scale * (1e3 + make_mixture_data(30, 3)[0])
    estimator = lg.EM(shrinkage=0)
    for batch_indices in np.split(np.arange(30), split_indices):
        update = estimator.partial_fit if batch_indices[0] else getattr(estimator, first_method)
        update(backend.array(x[batch_indices]), sample_weight=backend.array(weights[batch_indices]))
    expected = ReferenceGaussian(
        np.average(x, 0, weights)[None], np.cov(x.T, aweights=weights, bias=True)
    )
    assert_same_distribution(estimator, ReferenceMixture(np.zeros(1), expected), 1e-8)


@pytest.mark.only("numpy", "torch", "cupy")
@parametrize_exact_estimators
@parametrize_missing
@pytest.mark.parametrize("n_components", [1, 2])
def test_partial_fit_after_fit_approaches_full_fit(
    backend, make_estimator, missing_fraction, n_components
):
    x = make_mixture_data(600, n_components=n_components, missing_fraction=missing_fraction)[0]
    backend_x = backend.array(x)
    estimator = make_estimator(n_components).fit(backend_x[:60, :])
    initial_score = estimator.score(backend_x)
    full_fit_score = make_estimator(n_components).fit(backend_x).score(backend_x)
    for batch in np.split(x[60:], [1, 2, 100, 200, 300, 400]):
        estimator.partial_fit(backend.array(batch))
    assert full_fit_score - estimator.score(backend_x) < (full_fit_score - initial_score) / 10


@ignore_convergence_warning
@parametrize_exact_estimators
@pytest.mark.parametrize(("n_components", "dtype"), [(1, "float32"), (2, "float64")])
def test_small_initial_batches_do_not_degrade_final_fit(make_estimator, n_components, dtype):
    x = make_mixture_data(400, n_components=n_components)[0].astype(dtype)
    estimator = make_estimator(n_components)
    for batch in np.split(x, [2, 3, 4, 5, 6, 250, *range(251, 280)]):
        estimator.partial_fit(batch)
    assert estimator.score(x) > make_estimator(n_components).fit(x).score(x) - 0.02
    assert estimator.mixture_.mean.dtype == dtype
    assert len(pickle.dumps(estimator)) < x[:256].nbytes


@parametrize_exact_estimators
def test_batch_from_one_component_changes_only_weights_of_other_components(backend, make_estimator):
    x, labels = make_mixture_data(200, separation=50)
    estimator = make_estimator(2, tol=1e-9, shrinkage=0).fit(backend.array(x[:100]))
    other_index = backend.numpy(estimator.predict(backend.array(x[1:2])))[0]
    before = to_reference(estimator)
    after = to_reference(estimator.partial_fit(backend.array(x[100:][labels[100:] == 0])))
    assert after.weights[other_index] == pytest.approx(1 / 3)
    np.testing.assert_allclose(
        after.components.cov[other_index], before.components.cov[other_index], atol=1e-5
    )


@parametrize_exact_estimators
def test_fully_missing_batch_does_not_change_the_model(backend, make_estimator):
    x = backend.array(make_mixture_data()[0])
    assert_same_distribution(
        make_estimator(2).fit(x).partial_fit(x[:3, :] * np.nan), make_estimator(2).fit(x), 1e-8
    )


@parametrize_exact_estimators
def test_fit_discards_partial_fit_state(make_estimator):
    x = make_mixture_data()[0]
    assert_same_distribution(
        make_estimator(2).partial_fit(x + 100).fit(x), make_estimator(2).fit(x), 1e-12
    )


def make_price_and_flag_data(seed):
    """Return 3,000 rows of a price, a rare flag that is 0 in the first 300, and a constant."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(3e5, 1e5, 3000), rng.random(3000) < 0.01, np.full(3000, 7.0)])
    x[:300, 1] = 0
    return x


@pytest.mark.parametrize(
    "make_estimator", [lg.EM, lambda: lg.FactorEM(1, 0), lambda: lg.FactorEM(1, 1)]
)
@pytest.mark.parametrize(
    "column_scale", [(1, 1, 1), (1e-12, 1e6, 1), (1e-30, 1e-30, 1e-30)], ids=str
)
@pytest.mark.parametrize("constant_columns", ["flag", "all"])
def test_variance_floor_does_not_bias_later_batches(
    backend, make_estimator, column_scale, constant_columns
):
    x = make_price_and_flag_data(0) * column_scale
    estimator = make_estimator()
    if constant_columns == "all":
        x[:300] = x[0]
    for batch in np.split(x, 10):
        estimator.partial_fit(backend.array(batch))
    actual = backend.numpy(estimator.mixture_.variance)
    np.testing.assert_allclose(actual[:2], x.var(0)[:2], rtol=1e-5)
    np.testing.assert_allclose(actual[2], make_estimator().fit(x).mixture_.variance[2], rtol=0.5)


@parametrize_exact_estimators
def test_variance_floor_does_not_bias_later_batches_in_mixture(make_estimator):
    x = make_price_and_flag_data(1)
    estimator = make_estimator(2)
    x[::2, 0] += 2e6
    for batch in np.split(x, 10):
        estimator.partial_fit(batch)
    assert estimator.mixture_.variance[1] == pytest.approx(x[:, 1].var(), rel=1e-3)


def test_column_observed_once_in_first_batch_is_not_treated_as_constant():
    x = np.random.default_rng(0).normal(size=(900, 2))
    estimator = lg.EM()
    x[0, 1] = 3
    x[1:300, 1] = np.nan
    for batch in np.split(x, 3):
        estimator.partial_fit(batch)
    np.testing.assert_allclose(estimator.mixture_.mean, np.nanmean(x, 0), atol=0.05)
    np.testing.assert_allclose(estimator.mixture_.variance, np.nanvar(x, 0), atol=0.05)


@parametrize_exact_estimators
@pytest.mark.parametrize("deficiency", ["rows", "column", "column of many rows"])
def test_batches_are_buffered_until_fit_is_possible(backend, make_estimator, deficiency):
    x = make_mixture_data(400)[0]
    estimator = make_estimator(3)
    n_buffered = {"rows": 2, "column": 50, "column of many rows": 300}[deficiency]
    x[:n_buffered, 4] = x[:n_buffered, 4] if deficiency == "rows" else np.nan
    for batch in np.split(x[:n_buffered], 2):
        estimator.partial_fit(backend_batch := backend.array(batch))
        backend_batch[...] = 0
        with pytest.raises(
            NotFittedError, match="3 rows" if deficiency == "rows" else r"column\(s\) \[4"
        ):
            estimator.predict(backend_batch)
    assert_same_distribution(
        estimator.partial_fit(backend.array(x[n_buffered:])),
        make_estimator(3).fit(backend.array(x)),
        1e-9,
    )


def test_warmup_buffer_size_is_limited(monkeypatch):
    monkeypatch.setattr("lrdgauss._fitting.warmup_buffer._MAX_WARMUP_ELEMENTS", 10)
    estimator = lg.EM().partial_fit([[1, np.nan]] * 5)
    for batch, message in (([[1, np.nan]], "at most 10 entries"), ([[np.inf, 1]], "infinity")):
        with pytest.raises(ValueError, match=message):
            estimator.partial_fit(batch)
    np.testing.assert_allclose(estimator.partial_fit([[7, 2]]).mixture_.mean, [2, 2])
