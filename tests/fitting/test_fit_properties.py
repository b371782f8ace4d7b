"""Properties of every fit: equivariance, monotonicity, sample weights and cluster recovery."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from tests.fitting.synthetic_data import (
    ESTIMATORS,
    assert_same_distribution,
    compute_observed_logpdf,
    ignore_convergence_warning,
    make_initial_mixture,
    make_mixture_data,
    parametrize_estimators,
    parametrize_exact_estimators,
    parametrize_missing,
    to_reference,
)
from tests.support.structures import except_jax, limit_jax_params


@except_jax
@parametrize_exact_estimators
@parametrize_missing
@pytest.mark.parametrize("n_components", [1, 2])
def test_fit_is_equivariant_to_column_scales_and_offsets(
    backend, make_estimator, missing_fraction, n_components
):
    x = make_mixture_data(n_components=n_components, missing_fraction=missing_fraction)[0]
    column_scale = np.array([1e-7, 1e-3, 1, 10, 1e4, 1e7])
    offsets = column_scale * [1e4, 0, -300, 5, 1, -1e3]
    original, transformed = (
        make_estimator(n_components).fit(backend.array(data))
        for data in (x, x * column_scale + offsets)
    )
    assert_same_distribution(
        transformed, to_reference(original).affine(np.diag(column_scale), offsets), 1e-4
    )


@except_jax
@parametrize_exact_estimators
@parametrize_missing
@pytest.mark.parametrize(("n_components", "init"), [(1, "random"), (2, "random"), (3, "k-means++")])
def test_history_is_monotonic_and_ends_at_log_likelihood(
    backend, make_estimator, missing_fraction, n_components, init
):
    x = make_mixture_data(
        200, n_components=n_components, separation=2, missing_fraction=missing_fraction
    )[0]
    weights = 1 + np.arange(200) % 3
    fitted = make_estimator(n_components, shrinkage=0, init=init)
    fitted.fit(backend.array(x), sample_weight=backend.array(weights))
    expected = np.average(compute_observed_logpdf(to_reference(fitted), x), weights=weights)
    assert fitted.history_[-1] == pytest.approx(expected, rel=1e-9)
    assert (np.diff(fitted.history_) >= 0).all()
    assert fitted.n_iter_ == len(fitted.history_)


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("name", limit_jax_params(ESTIMATORS, "FactorEM"))
@pytest.mark.parametrize("missing_fraction", limit_jax_params([0, 0.15], 0))
def test_scores_and_labels_match_fitted_mixture(backend, name, missing_fraction):
    x = make_mixture_data(missing_fraction=missing_fraction)[0]
    backend_x = backend.array(x)
    weights = np.arange(120) % 3
    fitted = ESTIMATORS[name](2, init=make_initial_mixture(x, to_backend=backend.array)).fit(
        backend_x
    )
    reference = to_reference(fitted)
    expected = compute_observed_logpdf(reference, x)
    np.testing.assert_allclose(backend.numpy(fitted.score_samples(backend_x)), expected, rtol=1e-9)
    score = fitted.score(backend_x, sample_weight=weights.tolist())
    assert score == pytest.approx(np.average(expected, weights=weights), rel=1e-9)
    responsibilities = [
        reference.marginal(np.flatnonzero(row == row)).responsibilities(row[row == row])
        for row in x
    ]
    np.testing.assert_allclose(
        backend.numpy(fitted.predict_proba(backend_x)), responsibilities, atol=1e-9
    )
    np.testing.assert_array_equal(
        backend.numpy(fitted.predict(backend_x)), np.argmax(responsibilities, axis=1)
    )


@except_jax
@ignore_convergence_warning
@parametrize_exact_estimators
@parametrize_missing
@pytest.mark.parametrize("n_components", [1, 2])
def test_integer_weights_equal_repeated_rows(
    backend, make_estimator, missing_fraction, n_components
):
    x = make_mixture_data(missing_fraction=missing_fraction)[0]
    weights = np.arange(120) // 2 % 4
    options = {
        "init": make_initial_mixture(x, n_components, to_backend=backend.array),
        "max_iter": 8,
    }
    weighted = make_estimator(n_components, **options).fit(
        backend.array(x), sample_weight=backend.array(weights)
    )
    assert_same_distribution(
        weighted,
        make_estimator(n_components, **options).fit(backend.array(np.repeat(x, weights, 0))),
        1e-8,
    )


@except_jax
@parametrize_estimators
def test_uniform_normalized_weights_equal_no_weights(backend, make_estimator):
    x = backend.array(make_mixture_data()[0])
    assert_same_distribution(
        make_estimator(2).fit(x, sample_weight=[1 / 120] * 120), make_estimator(2).fit(x), 1e-8
    )


@except_jax
@ignore_convergence_warning
@parametrize_estimators
@pytest.mark.parametrize("n_components", [1, 2])
def test_rows_of_zero_weight_have_no_effect(backend, make_estimator, n_components):
    x = make_mixture_data()[0]
    padded = np.r_[x, 1e9 * x[:5]]
    weights = np.arange(125) < 120
    options = {
        "init": make_initial_mixture(x, n_components, to_backend=backend.array),
        "max_iter": 8,
    }
    fitted = make_estimator(n_components, **options).fit(
        backend.array(padded), sample_weight=weights.tolist()
    )
    assert_same_distribution(
        fitted, make_estimator(n_components, **options).fit(backend.array(x)), 1e-8
    )


@parametrize_estimators
def test_default_init_recovers_synthetic_clusters(make_estimator):
    options = {"rank": 4} if make_estimator.func.__name__ == "PCAEM" else {}
    n_recovered = 0
    for seed in range(20):
        x, labels = make_mixture_data(500, 10, n_components=5, separation=3, seed=seed)
        predicted_labels = make_estimator(5, random_state=seed, **options).fit_predict(x)
        n_recovered += adjusted_rand_score(labels, predicted_labels) > 0.9
    assert n_recovered >= 19


@except_jax
@parametrize_estimators
def test_seeded_fit_is_reproducible_and_preserves_input(backend, make_estimator):
    x = make_mixture_data(missing_fraction=0.1)[0]
    backend_x = backend.array(x)
    assert_same_distribution(
        make_estimator(3).fit(backend_x), make_estimator(3).fit(backend_x), 1e-12
    )
    np.testing.assert_array_equal(backend.numpy(backend_x), x)
