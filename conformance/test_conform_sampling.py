"""Sampling as a linear map: noise with exactly standard moments gives exactly μ and Σ."""

import contextlib
import math

import numpy as np
import pytest

import lrdgauss as lg
from lrdgauss._backend.random import RandomGenerator

from . import cases
from .accuracy import TOLERANCE, compute_matrix_scale, compute_mean_scale
from .claim_decorator import covers
from .code_paths import UNBLOCKED_PATHS
from .exact import ExactGaussian, evaluate_exact, to_floats

N_DRAWS = 16


@contextlib.contextmanager
def patch_random_draws(context, uniforms=None):
    """Patch the generator to return `uniforms`, and orthogonal normals of mean 0, variance 1."""
    basis = np.linalg.qr(np.c_[np.ones(N_DRAWS), context.draw_normal(N_DRAWS, N_DRAWS - 1)])[0]
    columns = list(basis.T[1:] * math.sqrt(N_DRAWS))

    def draw_normal(_, shape):
        noise = np.transpose([columns.pop() for _ in range(shape[-1])]).reshape(N_DRAWS, shape[-1])
        if shape[:-1] == (2, N_DRAWS):  # Both components of a mixture get the same noise.
            return context.to_backend(np.broadcast_to(noise, shape))
        if shape[:-1] == (2 * N_DRAWS,):  # So do two batch members that share a covariance.
            return context.to_backend(np.repeat(noise, 2, axis=0))
        # A mixture pads its batches of draws by repeating the last row.
        return context.to_backend(
            noise.take(range(math.prod(shape[:-1])), 0, mode="clip").reshape(shape)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RandomGenerator, "normal", draw_normal)
        patch.setattr(
            RandomGenerator,
            "uniform",
            lambda _, shape: context.to_backend(np.reshape(uniforms, shape)),
        )
        yield


def check_draws(context, distribution, expected):
    check_moments(context, context.to_numpy(distribution.sample(N_DRAWS, rng=0)), expected)


def check_moments(context, draws, expected):
    context.assert_close_on_host(draws.mean(axis=0), expected.mu, compute_mean_scale(*expected))
    context.assert_close_on_host(
        np.atleast_2d(np.cov(draws.T, bias=True)),
        expected.Sigma,
        compute_matrix_scale(expected.Sigma),
    )


@covers("Distribution.sample", "moments", kinds=cases.STRUCTURES, code_paths=UNBLOCKED_PATHS)
def test_draws(context):
    case = cases.make_gaussian(context)
    with patch_random_draws(context):
        check_draws(
            context, case.runtime, ExactGaussian.from_values(case.exact.evaluate("moments"))
        )


@covers(
    "Distribution.sample",
    "low-rank-sampling",
    kinds=("low-rank", "tiny", "collinear"),
    code_paths=UNBLOCKED_PATHS,
)
def test_low_rank_draws(context):
    case = cases.make_gaussian(context)
    expected = ExactGaussian.from_values(
        evaluate_exact("low-rank-sampling", mu=case.exact.mu, **case.parameters)
    )
    with patch_random_draws(context):
        check_draws(context, case.runtime, expected)


@covers(
    "Distribution.sample", "mixture-density", kinds=cases.STRUCTURES, code_paths=UNBLOCKED_PATHS
)
def test_mixture_draws(context):
    """Uniform draws across a component's interval of cumulative weight all select it."""
    mixture, exact_mixture, _ = cases.make_mixture(context)
    cumulative_weights = np.cumsum(
        [0, *to_floats(exact_mixture.evaluate("mixture-density")["weights"])]
    )
    margin = TOLERANCE[context.dtype]
    for low, high, component in zip(
        cumulative_weights, cumulative_weights[1:], exact_mixture.components, strict=False
    ):
        with patch_random_draws(context, np.linspace(low + margin, high - margin, N_DRAWS)):
            check_draws(context, mixture, component)


@covers(
    "Distribution.sample_missing",
    "conditional-draw",
    kinds=["dense", "low-rank"],
    code_paths=UNBLOCKED_PATHS,
)
def test_sample_missing(context):
    """A Student-t with infinite `df`, and a mixture's first component, match the Gaussian."""
    mixture, exact_mixture, component_cases = cases.make_mixture(context.make_well_conditioned())
    x = cases.draw_points(context, exact_mixture.components[0], 1)[0]
    observed = cases.draw_observed_mask(context, component_cases[0].dim)[1]
    expected = ExactGaussian.from_values(
        evaluate_exact(
            "conditional-draw",
            **exact_mixture.components[0].get_blocks(observed, ~observed),
            x1=x[observed],
        )
    )
    incomplete = context.to_backend(np.where(observed, x, np.nan))
    gaussian = component_cases[0].runtime
    for distribution in (gaussian, lg.StudentT(gaussian, np.inf), mixture):
        with patch_random_draws(context, np.zeros(N_DRAWS)):
            draws = context.to_numpy(distribution.sample_missing(incomplete, N_DRAWS, rng=0))
        check_moments(context, draws[:, ~observed], expected)
