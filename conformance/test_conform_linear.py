"""The linear-Gaussian model and the divergence, for every pair of structures."""

import numpy as np

import lrdgauss as lg

from . import cases
from .accuracy import get_std
from .claim_decorator import covers
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats

# Each is "prior_kind prior_dim noise_kind noise_dim". A low-rank prior in seven dimensions has
# a spiked posterior, and seven measurements with low-rank noise give low-rank results.
MODELS = (
    "dense 4 dense 2",
    "dense 2 zero 7",
    "dense 2 spiked 7",
    "tiny 4 dense 2",
    "zero 2 low-rank 7",
    "low-rank 4 tiny 2",
    "zero 7 dense 1",
    "spiked 7 low-rank 1",
    "spiked 7 dense 2",
)
PAIRS = [f"{p} {q}" for p in cases.STRUCTURES for q in cases.STRUCTURES]


def make_prior(context, build=cases.make_gaussian):
    kind, dim, *_ = context.kind.split()
    if int(dim) == cases.SPIKED_DIM:
        context.rank = 1
    # The condition numbers of the prior and the noise multiply.
    context.severity /= 2
    return build(context, kind, context.draw_column_scale(int(dim)))


def make_model(context, column_scale):
    """Return a `LinearGaussian` for a prior with `column_scale`, and its exact A, b and Psi."""
    *_, kind, dim = context.kind.split()
    noise = cases.make_gaussian(context, kind, context.draw_column_scale(int(dim)))
    A = context.round_to_dtype(
        context.draw_normal(noise.dim, len(column_scale))
        * noise.column_scale[:, None]
        / column_scale
    )
    inputs = {"A": A, "b": noise.exact.mu, "Psi": noise.exact.Sigma}
    return lg.LinearGaussian(context.to_backend(A), noise.runtime), inputs


@covers(
    "LinearGaussian.predict LinearGaussian.posterior", "linear-gaussian-posterior", kinds=MODELS
)
def test_predict_and_posterior(context):
    prior = make_prior(context)
    model, inputs = make_model(context, prior.column_scale)
    predicted = ExactGaussian.from_values(
        prior.exact.evaluate("linear-gaussian-posterior", **inputs), "predicted_"
    )
    context.assert_gaussian_close(model.predict(prior.runtime), *predicted)
    y = cases.draw_points(context, predicted)
    expected_rows = [
        prior.exact.evaluate("linear-gaussian-posterior", **inputs, y=row) for row in y
    ]
    posterior = model.posterior(prior.runtime, context.to_backend(y))
    context.assert_gaussian_close(
        posterior, [row["mean"] for row in expected_rows], expected_rows[0]["cov"]
    )


@covers(
    "LinearGaussian LinearGaussian.joint",
    "linear-gaussian-joint linear-gaussian-precision",
    kinds=MODELS,
)
def test_joint(context):
    prior = make_prior(context)
    model, inputs = make_model(context, prior.column_scale)
    joint = model.joint(prior.runtime)
    context.assert_moments_close(
        joint, *ExactGaussian.from_values(prior.exact.evaluate("linear-gaussian-joint", **inputs))
    )
    precision = prior.exact.evaluate("linear-gaussian-precision", **inputs)["precision"]
    context.assert_matrix_close(joint.precision(), precision)


@covers(
    "LinearGaussian.posterior",
    "missing-measurement",
    kinds=["dense 4 dense 3", "dense 2 zero 4", "dense 2 low-rank 7", "dense 2 spiked 7"],
)
def test_missing_measurements(context):
    prior = make_prior(context)
    model, inputs = make_model(context, prior.column_scale)
    predicted = ExactGaussian.from_values(
        prior.exact.evaluate("linear-gaussian-posterior", **inputs), "predicted_"
    )
    y = cases.draw_points(context, predicted)
    observed = cases.draw_observed_mask(context, len(inputs["b"]))[:2]
    expected_rows = [
        prior.exact.evaluate(
            "missing-measurement",
            A=inputs["A"][mask],
            b=inputs["b"][mask],
            Psi=inputs["Psi"][np.ix_(mask, mask)],
            y=row[mask],
        )
        for row, mask in zip(y, observed, strict=True)
    ]
    y = np.where(observed, y, np.nan)
    context.assert_gaussian_close(
        model.posterior(prior.runtime, context.to_backend(y[0])),
        *ExactGaussian.from_values(expected_rows[0]),
    )
    expected = (to_floats([row[name] for row in expected_rows]) for name in ("mean", "cov"))
    context.assert_moments_close(model.posterior(prior.runtime, context.to_backend(y)), *expected)


@covers("LinearGaussian.posterior", "linear-gaussian-root", kinds=["dense 4 dense 2"])
def test_low_noise_measurement(context):
    prior = cases.make_gaussian(
        context.make_well_conditioned(), "dense", context.draw_column_scale(2)
    )
    A = context.round_to_dtype((np.eye(2) + context.draw_normal(2, 2) / 4) / prior.column_scale)
    b = np.zeros(2)
    N = context.round_to_dtype(
        np.diag(context.get_min_variance("root") ** 2 * context.draw_near_one(2))
    )
    y = context.round_to_dtype(context.draw_normal(2))
    model = lg.LinearGaussian(
        context.to_backend(A), lg.MvNormal(context.to_backend(b), context.to_backend(N))
    )
    values = prior.exact.evaluate("linear-gaussian-root", A=A, b=b, Psi=N, y=y)
    context.assert_gaussian_close(
        model.posterior(prior.runtime, context.to_backend(y)), *ExactGaussian.from_values(values)
    )


@covers("LinearGaussian.posterior", "linear-gaussian-correction", kinds=["dense 4 dense 2"])
def test_moderate_noise_measurements(context):
    """The second update corrects a root that is no longer triangular."""
    prior = cases.make_gaussian(context, "dense", context.draw_column_scale(4))
    actual, expected = prior.runtime, prior.exact
    for form in ("correction", "posterior"):
        model, inputs = make_model(context.make_well_conditioned(), prior.column_scale)
        y = context.round_to_dtype(
            inputs["b"] + inputs["A"] @ to_floats(expected.mu) + get_std(inputs["Psi"])
        )
        context.assert_gaussian_close(
            model.posterior(actual, context.to_backend(y)),
            *ExactGaussian.from_values(expected.evaluate(f"linear-gaussian-{form}", **inputs, y=y)),
        )
        # Exact square roots are long fractions, which would slow the second step.
        expected = ExactGaussian.from_values(
            expected.evaluate("linear-gaussian-posterior", **inputs, y=y)
        )
        actual = model.posterior(actual, context.to_backend(y))


@covers(
    "LinearGaussian.predict LinearGaussian.posterior LinearGaussian.joint",
    "mixture-posterior linear-gaussian-joint",
    kinds=["dense 4 dense 2", "zero 2 low-rank 4", "zero 7 dense 1"],
)
def test_mixture_prior(context):
    mixture, exact_mixture, component_cases = make_prior(context, cases.make_mixture)
    model, inputs = make_model(context, component_cases[0].column_scale)
    weights = exact_mixture.evaluate("mixture-density")["weights"]
    predicted = [
        ExactGaussian.from_values(
            component.evaluate("linear-gaussian-posterior", **inputs), "predicted_"
        )
        for component in exact_mixture.components
    ]
    context.assert_mixture_close(model.predict(mixture), ExactMixture(weights, predicted))
    joints = [
        ExactGaussian.from_values(component.evaluate("linear-gaussian-joint", **inputs))
        for component in exact_mixture.components
    ]
    context.assert_mixture_close(model.joint(mixture), ExactMixture(weights, joints))
    y = cases.draw_points(context, predicted[0], 1)[0]
    values = exact_mixture.evaluate("mixture-posterior", **inputs, y=y)
    context.assert_mixture_close(
        model.posterior(mixture, context.to_backend(y)), ExactMixture.from_values(values)
    )


@covers(
    "LinearGaussian.posterior",
    "mixture-posterior",
    kinds=["dense 4 dense 2", "zero 2 low-rank 4", "zero 7 dense 1"],
)
def test_mixture_prior_with_missing_measurements(context):
    mixture, exact_mixture, component_cases = make_prior(context, cases.make_mixture)
    model, inputs = make_model(context, component_cases[0].column_scale)
    predicted = ExactGaussian.from_values(
        exact_mixture.components[0].evaluate("linear-gaussian-posterior", **inputs), "predicted_"
    )
    y = cases.draw_points(context, predicted)
    observed = cases.draw_observed_mask(context, len(inputs["b"]))[:2]
    observed[0] = True
    expected_rows = [
        ExactMixture.from_values(
            exact_mixture.evaluate(
                "mixture-posterior",
                A=inputs["A"][mask],
                b=inputs["b"][mask],
                Psi=inputs["Psi"][np.ix_(mask, mask)],
                y=row[mask],
            )
        )
        if mask.any()
        else ExactMixture(
            exact_mixture.evaluate("mixture-density")["weights"], exact_mixture.components
        )
        for row, mask in zip(y, observed, strict=True)
    ]
    posterior = model.posterior(mixture, context.to_backend(np.where(observed, y, np.nan)))
    context.assert_close(posterior.weights, [row.w for row in expected_rows], scale=1)
    for index, component in enumerate(posterior.components):
        moments = zip(*(row.components[index] for row in expected_rows), strict=True)
        context.assert_moments_close(component, *map(to_floats, moments))


def compute_exact_divergence(p, q):
    values = evaluate_exact("kl-divergence", mu_p=p.mu, Sigma_p=p.Sigma, mu_q=q.mu, Sigma_q=q.Sigma)
    return values["kl"]


@covers("kl_divergence", "kl-divergence", kinds=PAIRS)
def test_divergence(context):
    kinds = context.kind.split()
    column_scale = context.draw_column_scale(cases.get_dim(context, *kinds))
    p, q = (cases.make_gaussian(context, kind, column_scale) for kind in kinds)
    if kinds[0] == kinds[1]:
        # Independent ill-conditioned Gaussians have a divergence that hides the small terms.
        p, q = cases.make_overlapping_gaussians(context, 2, kinds[0], column_scale)
    context.assert_log_close(
        lg.kl_divergence(p.runtime, q.runtime), compute_exact_divergence(p.exact, q.exact), p.dim
    )
