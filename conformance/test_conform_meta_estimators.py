"""The outputs of the meta-estimators, against the derivations at their fitted parameters."""

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._meta_estimators.conditional import add_target_noise
from lrdgauss._meta_estimators.regularized_discriminant import ClassDensities

from . import em
from .accuracy import compute_mean_scale, get_std
from .claim_decorator import covers
from .exact import ExactGaussian, evaluate_exact, to_floats
from .test_conform_sampling import N_DRAWS, check_moments, patch_random_draws

# JAX would recompile for every fold and class.
pytestmark = pytest.mark.only("numpy", "strict", "cupy", "torch")
FIT_OPTIONS = {"kinds": ["dense", "low-rank"], "code_paths": ["small"]}


def make_data_and_estimator(context):
    """Return X of shape (24, 3) from two clusters, the cluster labels and an unfitted estimator."""
    labels = np.arange(24) % 2
    X = context.draw_normal(24, 1) + context.draw_normal(24, 3) + 3 * labels[:, None]
    options = {"shrinkage": 1, "random_state": 0, "progress": False}
    estimator_type = lg.EM if context.kind == "dense" else lg.FactorEM
    return context.round_to_dtype(X), labels, estimator_type(**options)


def make_rows_with_missing(context, X):
    """Return one complete row and one row whose first value is missing, and their masks."""
    return context.to_backend([X[0], [np.nan, *X[1, 1:]]]), [
        np.ones(X.shape[1], bool),
        np.arange(X.shape[1]) > 0,
    ]


@covers(
    "Classifier Classifier.fit Classifier.predict Classifier.predict_proba "
    "Classifier.predict_log_proba Classifier.score_samples",
    "class-blend class-posterior mixture-density",
    kinds=["dense"],
    code_paths=["small"],
)
def test_classifier(context):
    X, labels, _ = make_data_and_estimator(context)
    fitted = lg.Classifier(lg.EM(shrinkage=0)).fit(context.to_backend(X), labels)
    exact_mixture = em.to_exact_mixture(context, fitted.mixture_)
    unshrunk_fraction = 1 - fitted.shrinkage_
    centered = X - np.array([X[labels == k].mean(axis=0) for k in range(2)])[labels]
    target = np.mean(centered**2, axis=0 if fitted.shrinkage_target_ == "diagonal" else None)
    coefficients = {
        "a": unshrunk_fraction * (1 - fitted.pooling_),
        "b": unshrunk_fraction * fitted.pooling_,
        "gamma": 1 - unshrunk_fraction,
    }
    for k, component in enumerate(fitted.mixture_.components):
        class_factor = centered.T * (labels == k) / 12**0.5
        inputs = {"F": class_factor, "L": centered.T / 24**0.5, "D": np.zeros(3), "E": np.zeros(3)}
        values = evaluate_exact("class-blend", **inputs, **coefficients, T=target * np.ones(3))
        context.assert_moments_close(component, X[labels == k].mean(axis=0), values["cov"])

    fitted.temperature_ = 2.0
    x = context.to_backend(X[:1])
    logpdfs = [
        component.evaluate("normalising-constant", x=X[0])["logpdf"]
        for component in exact_mixture.components
    ]
    expected = to_floats(
        evaluate_exact("class-posterior", w=exact_mixture.w, l=logpdfs, tau=2)["probabilities"]
    )
    context.assert_close(fitted.predict_proba(x), [expected], scale=1)
    context.assert_log_close(fitted.predict_log_proba(x), [np.log(expected)], 3)
    assert fitted.predict(x) == expected.argmax()
    context.assert_log_close(
        fitted.score_samples(x), [exact_mixture.evaluate("mixture-density", x=X[0])["logpdf"]], 3
    )


@covers("Classifier.fit", "class-blend", kinds=["low-rank"], code_paths=["small"])
def test_regularized_low_rank_class_covariances(context):
    X, labels, _ = make_data_and_estimator(context)
    with pytest.MonkeyPatch.context() as patch:
        recorded_densities = []
        build_mixture = ClassDensities.build_mixture
        patch.setattr(
            ClassDensities,
            "build_mixture",
            lambda *args: recorded_densities.append(args[0]) or build_mixture(*args),
        )
        fitted = lg.Classifier(lg.FactorEM(1, 1, random_state=0)).fit(context.to_backend(X), labels)
    class_fields, pooled_fields = (
        map(context.backend.numpy, covariance._get_fields())
        for covariance in (
            recorded_densities[-1].covariance,
            recorded_densities[-1].pooled_covariance,
        )
    )
    (L, *_), (E, *_) = pooled_fields
    variance = np.sum(L**2, axis=1) + E
    unshrunk_fraction = 1 - fitted.shrinkage_
    target = variance if fitted.shrinkage_target_ == "diagonal" else np.full(3, variance.mean())
    coefficients = {
        "a": unshrunk_fraction * (1 - fitted.pooling_),
        "b": unshrunk_fraction * fitted.pooling_,
        "gamma": 1 - unshrunk_fraction,
    }
    for component, F, D in zip(fitted.mixture_.components, *class_fields, strict=True):
        context.assert_matrix_close(
            component.cov(),
            evaluate_exact("class-blend", F=F, D=D, L=L, E=E, T=target, **coefficients)["cov"],
        )


@covers(
    "Regressor Regressor.fit Regressor.predict Regressor.predict_distribution",
    "mixture-conditional",
    **FIT_OPTIONS,
)
def test_regressor(context):
    X, _, estimator = make_data_and_estimator(context)
    fitted = lg.Regressor(estimator.set_params(n_components=2)).fit(
        context.to_backend(X[:, :2]), context.to_backend(X[:, 2:])
    )
    original_mixture = fitted.mixture_
    fitted.mixture_ = add_target_noise(fitted.mixture_, np.ones(1))
    context.assert_close(
        fitted.mixture_.variance, context.to_numpy(original_mixture.variance) + np.eye(3)[2]
    )
    exact_mixture = em.to_exact_mixture(context, fitted.mixture_)
    test_rows, observed_masks = make_rows_with_missing(context, X[:, :2])
    for k, observed_indices in enumerate(map(np.flatnonzero, observed_masks)):
        mean, cov = ExactGaussian.from_values(
            exact_mixture.evaluate_conditional(observed_indices, [2], x1=X[k, observed_indices])
        )
        context.assert_moments_close(
            fitted.predict_distribution(test_rows[k : k + 1, :]), [mean], cov
        )
        actual, std = fitted.predict(test_rows[k : k + 1, :], return_std=True)
        context.assert_close(actual, [mean], compute_mean_scale([mean], cov))
        context.assert_close(std, [get_std(cov)])


@covers(
    "Imputer Imputer.fit Imputer.transform Imputer.sample",
    "mixture-conditional conditional-draw",
    **FIT_OPTIONS,
)
def test_imputer(context):
    X, _, estimator = make_data_and_estimator(context)
    fitted = lg.Imputer(estimator, n_imputations=1).fit(context.to_backend(X))
    x = np.where([False, True, True], X[0], np.nan)
    mean, cov = ExactGaussian.from_values(
        em.to_exact_mixture(context, fitted.mixture_).evaluate_conditional([1, 2], [0], x1=x[1:])
    )
    context.assert_close(
        fitted.transform(context.to_backend([x]))[0, :1], mean, compute_mean_scale(mean, cov)
    )
    [component] = em.to_exact_mixture(context, fitted.mixtures_[0]).components
    expected = ExactGaussian.from_values(
        evaluate_exact("conditional-draw", **component.get_blocks([1, 2], [0]), x1=x[1:])
    )
    with patch_random_draws(context, np.zeros(N_DRAWS)):
        draws = context.to_numpy(fitted.sample(context.to_backend([x] * N_DRAWS), rng=0))
    check_moments(context, draws[0, :, :1], expected)


@covers(
    "FactorEM.transform Mixture.responsibilities",
    "latent-posterior mixture-conditional",
    kinds=["low-rank"],
    code_paths=["small"],
)
def test_factor_scores(context):
    X, _, estimator = make_data_and_estimator(context)
    fitted = estimator.set_params(n_components=2).fit(context.to_backend(X))
    exact_mixture = em.to_exact_mixture(context, fitted.mixture_)
    test_rows, observed_masks = make_rows_with_missing(context, X)
    for k, observed in enumerate(observed_masks):
        responsibilities = to_floats(
            em.score_row(exact_mixture, np.where(observed, X[k], np.nan))[1]
        )
        context.assert_close(
            fitted.mixture_.responsibilities(test_rows[k, :], observed.tolist()),
            responsibilities,
            scale=1,
        )
        scores = [
            evaluate_exact(
                "latent-posterior",
                x=X[k, observed],
                **{
                    name: context.to_numpy(array)[observed]
                    for name, array in (
                        ("mu", gaussian.mean),
                        ("F", gaussian.factor),
                        ("D", gaussian.diag),
                    )
                },
            )["mean"]
            for gaussian in fitted.mixture_.components
        ]
        context.assert_close(
            fitted.transform(test_rows[k : k + 1, :]),
            to_floats(scores).T * responsibilities,
            scale=1,
        )
