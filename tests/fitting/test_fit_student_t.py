"""Fitting Student-t components."""

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from scipy import optimize, stats
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import lrdgauss as lg
from tests.fitting.synthetic_data import (
    add_missing,
    make_mixture_data,
    parametrize_exact_estimators,
    parametrize_missing,
)
from tests.support.structures import except_jax


def make_student_t_data(n_samples, dim=6, n_components=2, df=4.0, missing_fraction=0.0, seed=0):
    x, labels = make_mixture_data(n_samples, dim, n_components, separation=0, seed=seed)
    rng = np.random.default_rng(seed + 1)
    x *= np.sqrt(df / rng.chisquare(df, (n_samples, 1)))
    return add_missing(
        x + 6 * rng.normal(size=(n_components, dim))[labels], missing_fraction
    ), labels


@except_jax
@parametrize_missing
@pytest.mark.parametrize("df", [3, "fit"])
@pytest.mark.parametrize("make_estimator", [lg.EM, lg.FactorEM])
def test_likelihood_is_maximized(backend, make_estimator, df, missing_fraction):
    x = make_student_t_data(150, 2, 1, missing_fraction=missing_fraction)[0]
    x = x[~np.isnan(x).all(1)]

    def compute_loss(parameters):
        cholesky = np.array([[parameters[2], 0], parameters[3:5]])
        nu = np.exp(parameters[5]) if df == "fit" else df
        log_likelihood = 0
        scale_matrix = cholesky @ cholesky.T
        for observed in np.unique(x == x, axis=0):
            observed_values = x[((x == x) == observed).all(1)][:, observed]
            log_likelihood += np.sum(
                stats.multivariate_t(
                    parameters[:2][observed], scale_matrix[observed][:, observed], nu
                ).logpdf(observed_values)
            )
        return -log_likelihood / len(x)

    optimum = optimize.minimize(compute_loss, [*np.nanmedian(x, 0), 1, 0, 1, 1])
    fitted = make_estimator(df=df, shrinkage=0, random_state=0).fit(backend_x := backend.array(x))
    assert fitted.score(backend_x) == pytest.approx(-optimum.fun, abs=1e-6)
    assert fitted.history_[-1] == pytest.approx(fitted.score(backend_x), abs=1e-10)
    assert fitted.df_ == pytest.approx(np.exp(optimum.x[5]) if df == "fit" else df, rel=0.01)
    assert (np.diff(fitted.history_) >= 0).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"noise": "shared"}, {"noise": "isotropic"}, {"tied": True}, {"tied": False}],
    ids=str,
)
@pytest.mark.parametrize("df", [1, 6])
def test_df_and_clusters_are_recovered(options, df):
    x, labels = make_student_t_data(4000, 10, 2, df)
    estimator = lg.EM(2, **options) if "tied" in options else lg.FactorEM(2, 2, **options)
    fitted = estimator.set_params(df="fit", random_state=0).fit(x)
    assert fitted.df_ == pytest.approx(df, rel=0.25)
    assert adjusted_rand_score(labels, fitted.predict(x)) > 0.85
    assert isinstance(fitted.mixture_.components[0], lg.StudentT)


@parametrize_exact_estimators
@pytest.mark.parametrize(("n_components", "dim"), [(1, 2), (3, 40)])
def test_fitted_df_matches_gaussian_fit_on_gaussian_data(make_estimator, n_components, dim):
    x = make_mixture_data(8000, dim, n_components)[0]
    student_fit, gaussian_fit = (
        make_estimator(n_components, df=df).fit(x[:4000]) for df in ("fit", None)
    )
    assert student_fit.df_ > 30
    assert student_fit.score(x[4000:]) > gaussian_fit.score(x[4000:]) - 1e-3 * dim
    assert student_fit.bic(x[:4000]) - gaussian_fit.bic(x[:4000]) == pytest.approx(
        np.log(4000), abs=6
    )


@pytest.mark.parametrize("outlier_scale", [10, 1e3, 1e7])
@pytest.mark.parametrize("n_components", [1, 4])
def test_outliers_change_neither_clusters_nor_loadings(n_components, outlier_scale):
    for seed in range(3):
        inliers, labels = make_mixture_data(2000, 20, n_components, separation=2, seed=seed)
        outliers = outlier_scale * np.random.default_rng(seed).normal(size=(100, 20))
        fitted = lg.FactorEM(n_components, 2, df="fit", random_state=seed).fit(
            np.r_[inliers, outliers]
        )
        predicted_labels = fitted.predict(inliers)
        assert adjusted_rand_score(labels, predicted_labels) > 0.99
        for k, component in enumerate(fitted.mixture_.components):
            expected = (
                lg.FactorEM(1, 2, random_state=0).fit(inliers[predicted_labels == k]).mixture_
            )
            angles = scipy.linalg.subspace_angles(
                component.gaussian.factor, expected.components[0].factor
            )
            assert angles.max() < 0.1


def test_auto_selects_n_components_and_rank_with_heavy_tails():
    fitted = lg.FactorEM("auto", "auto", df="fit", random_state=0).fit(
        make_student_t_data(900, 12, 3, 3)[0]
    )
    assert (fitted.n_components_, fitted.rank_) == (3, 2)


@parametrize_exact_estimators
def test_fit_is_consistent_across_weights_dask_scaling_partial_fit_and_warm_start(make_estimator):
    x, labels = make_student_t_data(1200, missing_fraction=0.05)
    weights = 1 + np.arange(1200) // 2 % 2
    estimator = make_estimator(2, df="fit", init=labels, tol=1e-9)
    expected = estimator.fit(x, sample_weight=weights).score_samples(x)
    assert estimator.set_params(warm_start=True).fit(x, sample_weight=weights).n_iter_ <= 3
    chunked = estimator.set_params(warm_start=False).fit(
        da.from_array(x, 500), sample_weight=weights
    )
    np.testing.assert_allclose(chunked.score_samples(x), expected, rtol=1e-4)
    column_scale = np.logspace(-6, 6, 6)
    estimator.set_params(init=labels.repeat(weights)).fit(np.repeat(x, weights, 0) * column_scale)
    log_jacobian = np.where(x == x, np.log(column_scale), 0).sum(1)
    np.testing.assert_allclose(
        estimator.score_samples(x * column_scale) + log_jacobian, expected, rtol=1e-4
    )
    incremental = make_estimator(2, df="fit")
    for batch in np.split(x, 4):
        incremental.partial_fit(batch)
    assert incremental.score(x) > expected.mean() - 0.02
    assert incremental.df_ == pytest.approx(estimator.df_, rel=0.25)


@pytest.mark.parametrize("n_components", [1, 5])
def test_discrete_and_constant_features_do_not_collapse_df(n_components):
    x = np.random.default_rng(0).permutation(load_digits().data)
    student_fit, gaussian_fit = (
        lg.FactorEM(n_components, 6, df=df, random_state=0).fit(x[:1200]) for df in ("fit", None)
    )
    assert student_fit.df_ > 2
    assert student_fit.score(x[1200:]) > gaussian_fit.score(x[1200:]) - 5


@pytest.mark.parametrize("df", [0, -2, np.nan, "auto", True])
def test_invalid_df_raises(df):
    with pytest.raises(ValueError, match="df must be a positive number"):
        lg.EM(df=df).fit(make_mixture_data()[0])
