"""One exact EM step, built from the derivations, and helpers to run the library's step."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from . import cases
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats

N_SAMPLES = 12


class WeightedData(NamedTuple):
    X: np.ndarray
    weights: np.ndarray


def draw_data(context, exact_mixture, has_missing=False, n_samples=N_SAMPLES):
    """Draw equally many samples from each component, with sample weights of at least 1."""
    X = np.concatenate(
        [
            cases.draw_points(context, component, n_samples // len(exact_mixture.components))
            for component in exact_mixture.components
        ]
    )
    if has_missing:
        X[[1, 4, -1]] = np.where(
            cases.draw_observed_mask(context, X.shape[1]), X[[1, 4, -1]], np.nan
        )
    return WeightedData(X, context.round_to_dtype(2 * context.draw_near_one(n_samples)))


def run_one_iteration(context, estimator, data, method="fit"):
    estimator.set_params(max_iter=1, progress=False, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return getattr(estimator, method)(
            context.to_backend(data.X), sample_weight=context.to_backend(data.weights)
        )


def score_row(exact_mixture, row):
    """Return the log-density of the observed values in `row`, and its responsibilities."""
    observed = ~np.isnan(row)
    if observed.all():
        values = exact_mixture.evaluate("mixture-density", x=row)
        return values["logpdf"], values["responsibilities"]
    values = exact_mixture.evaluate_conditional(observed, ~observed, x1=row[observed])
    return values["marginal_logpdf"], values["weights"]


def compute_e_step(exact_mixture, data, score=score_row):
    """Return each component's total weight, and its expected mean and covariance."""
    responsibilities = np.array([score(exact_mixture, row)[1] for row in data.X]).T
    # Responsibilities are irrational. Rounding them once keeps later exact fractions short.
    responsibilities = responsibilities.astype(float) * data.weights
    total_weights = [
        evaluate_exact("maximum-likelihood", X=np.nan_to_num(data.X), W=w)["weight"]
        for w in responsibilities
    ]
    return ExactMixture(
        total_weights,
        [
            _compute_moments(component, data.X, w)
            for component, w in zip(exact_mixture.components, responsibilities, strict=True)
        ],
    )


def compute_mixing_weights(total_weights):
    return evaluate_exact("em-weights", n_c=total_weights, w=total_weights)["weights"]


def compute_ridge(exact_mixture, data, shrinkage, shrinkage_target):
    """Return the diagonal of the ridge for `shrinkage` and `shrinkage_target`.

    The target uses each column's minimum positive variance over the two initial clusters. A
    column whose values lie on a grid also gets the variance of its rounding error.
    """
    labels = np.argmax([score_row(exact_mixture, row)[1] for row in data.X], axis=1)
    clusters = [
        evaluate_exact("maximum-likelihood", X=data.X, W=data.weights * (labels == k))
        for k in {*labels}
    ]
    variances = np.array([np.diagonal(to_floats(cluster["cov"])) for cluster in clusters])
    T = np.where(variances > 0, variances, np.inf).min(axis=0)
    targets = evaluate_exact("shrinkage-target", T=T, nu=shrinkage, K=2, N=data.weights.sum())
    ridge = to_floats(targets[shrinkage_target])
    ridge = np.diagonal(ridge).copy() if ridge.ndim == 2 else ridge
    for j, column in enumerate(data.X.T):
        spacings = np.sort(np.diff(np.unique(column)))
        if 2 * (len(spacings) + 1) < data.weights.sum():
            median_spacing = spacings[(len(spacings) - 1) // 2]
            ridge[j] += evaluate_exact("rounded-rows", h=median_spacing)["variance"]
    return ridge


def compute_e_step_with_ridge(exact_mixture, data, Psi):
    """Run the E-step with the ridge `Psi`, which changes the responsibilities and scatters."""
    penalties = [
        evaluate_exact("em-shrinkage", Sigma=component.Sigma, Psi=Psi)["penalty"]
        for component in exact_mixture.components
    ]
    statistics = compute_e_step(
        exact_mixture._replace(w=list(to_floats(exact_mixture.w) * np.exp(-to_floats(penalties)))),
        data,
    )
    components = [
        ExactGaussian(mu, evaluate_exact("em-shrinkage", S=S, Psi=Psi)["cov"])
        for mu, S in statistics.components
    ]
    return ExactMixture(statistics.w, components)


def merge_incremental_statistics(previous_mixture, previous_weight, statistics):
    """Merge `statistics` with `previous_mixture`, which summarizes weight `previous_weight`."""
    merged = [
        evaluate_exact(
            "streaming-update",
            nu=previous_weight * nu,
            m0=previous.mu,
            S0=previous.Sigma,
            w=w,
            m=current.mu,
            S=current.Sigma,
        )
        for nu, previous, w, current in zip(*previous_mixture, *statistics, strict=True)
    ]
    return ExactMixture(
        [values["weight"] for values in merged], list(map(ExactGaussian.from_values, merged))
    )


def to_exact_mixture(context, mixture):
    """Build the `ExactMixture` of a fitted `mixture` from its public parameters."""

    def to_exact_gaussian(gaussian):
        if hasattr(gaussian, "factor"):
            cov = evaluate_exact(
                "woodbury", F=context.to_numpy(gaussian.factor), D=context.to_numpy(gaussian.diag)
            )["cov"]
        else:
            cov = evaluate_exact(
                "affine", A=context.to_numpy(gaussian.cholesky()), Sigma=np.eye(gaussian.dim)
            )["cov"]
        return ExactGaussian(context.to_numpy(gaussian.mean), cov)

    return ExactMixture(
        list(context.to_numpy(mixture.weights)), list(map(to_exact_gaussian, mixture.components))
    )


def _compute_moments(component, X, weights):
    if not np.isnan(X).any():
        return ExactGaussian.from_values(evaluate_exact("maximum-likelihood", X=X, W=weights))
    # Conditioned on the observed values, the data is a mixture with one component per row.
    row_mixture = ExactMixture(list(weights), [_impute_row(component, row) for row in X])
    return ExactGaussian.from_values(row_mixture.evaluate("mixture-moments"))


def _impute_row(component, row):
    observed = ~np.isnan(row)
    if observed.all():
        return ExactGaussian(row, np.zeros((len(row), len(row))))
    inputs = {**component.get_blocks(observed, ~observed), "x1": row[observed]}
    imputed = evaluate_exact("missing-expected-scatter", **inputs)["filled"]
    center = {"c1": imputed[: observed.sum()], "c2": imputed[observed.sum() :]}
    scatter = evaluate_exact("missing-expected-scatter", **inputs, **center)["scatter"]
    inverse_order = np.argsort(np.argsort(~observed, stable=True))
    return ExactGaussian(imputed[inverse_order], scatter[np.ix_(inverse_order, inverse_order)])
