"""Truncated EM, the path for large mixtures, forced on for two overlapping components."""

import contextlib

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend.arrays import cast
from lrdgauss._fitting import fit
from lrdgauss._fitting.em import candidates, truncated

from . import cases, em
from .accuracy import compute_log_scale
from .claim_decorator import covers
from .exact import evaluate_exact, to_floats
from .test_conform_fitting import (
    DIM,
    check_dense_step,
    check_factor_step,
    check_init_from_labels,
    make_initial_state,
    run_unrelaxed_step,
)

MIN_RELATIVE_RESPONSIBILITY = 0.01


@contextlib.contextmanager
def force_truncated_em():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "TRUNCATED_MIN_COMPONENTS", 2)
        patch.setattr(candidates.CandidateSets, "is_truncation_ineffective", lambda _: False)
        patch.setattr(candidates, "_MIN_RELATIVE_RESPONSIBILITY", MIN_RELATIVE_RESPONSIBILITY)
        # Any responsibilities give a bound, but only a full-precision search is predictable.
        patch.setattr(truncated, "_MAX_BOUND_ERROR", 0.0)
        yield


def score_truncated_row(exact_mixture, row):
    """Return the lower bound on the log-density of `row`, and the truncated responsibilities."""
    logpdf, responsibilities = map(to_floats, em.score_row(exact_mixture, row))
    is_kept = responsibilities > MIN_RELATIVE_RESPONSIBILITY * responsibilities.max()
    terms = list(responsibilities[is_kept])
    values = evaluate_exact("truncated-bound", a=terms, u=terms)
    responsibilities[~is_kept] = 0
    responsibilities[is_kept] = to_floats(values["shares"])
    return logpdf + float(values["bound"]), responsibilities


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit", "truncated-bound", kinds=["complete", "missing"])
def test_truncated_steps(context):
    mixture, exact_mixture, component_cases, data = make_initial_state(context, "low-rank")
    statistics = em.compute_e_step(exact_mixture, data, score_truncated_row)
    with force_truncated_em():
        dense_em = em.run_one_iteration(context, lg.EM(2, init=mixture, shrinkage=0), data)
        factor_mixture = run_unrelaxed_step(
            context, lg.FactorEM(2, 1, init=mixture, shrinkage=0), data
        )
    check_dense_step(context, dense_em.mixture_, statistics)
    check_factor_step(
        context, factor_mixture, statistics, [case.parameters for case in component_cases]
    )

    fitted_mixture = em.to_exact_mixture(context, dense_em.mixture_)
    bound = np.average(
        [score_truncated_row(fitted_mixture, row)[0] for row in data.X], weights=data.weights
    )
    context.assert_close_on_host(dense_em.history_, [bound], compute_log_scale(bound, DIM))


@covers(
    "Gaussian.squared_mahalanobis", "normalising-constant", kinds=["dense", "low-rank", "spiked"]
)
def test_candidate_distances(context):
    context.severity = 0.0  # The estimate does not guard against cancellation.
    case = cases.make_gaussian(context)
    x = cases.draw_points(context, case.exact)
    expected = [
        case.exact.evaluate("normalising-constant", x=row)["squared_mahalanobis"] for row in x
    ]
    gaussian, samples = case.runtime, context.to_backend(x)
    context.assert_log_close(gaussian.squared_mahalanobis(samples), expected, case.dim)

    # One group of samples with one candidate, relative to the first sample.
    origin = samples[0, :]
    covariance = gaussian._stored_covariance.structure.broadcast_batch((1,))
    actual = covariance.estimate_candidate_distances(
        np.zeros((1, 1), int),
        (samples - origin)[None, ...],
        (gaussian.mean - origin)[None, None, :],
    )
    context.assert_log_close(cast(actual[0, 0, :], samples.dtype), expected, case.dim)


@pytest.mark.slow_on_jax
@covers("MixtureEstimator.fit", "maximum-likelihood", kinds=["complete"], code_paths=["small"])
def test_init_from_labels(context):
    with force_truncated_em():
        check_init_from_labels(context)
