"""Every operation of a Student-t whose `scale` differs from 1, and from row to row.

Only conditioning produces such a distribution, so each test starts from a conditional. The
reference has no `scale`: it is a standard Student-t whose scale matrix includes that factor.
"""

import tempfile
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import lrdgauss as lg
from lrdgauss._backend.random import RandomGenerator

from . import cases
from .claim_decorator import covers
from .exact import ExactGaussian, ExactMixture, evaluate_exact, to_floats
from .test_conform_sampling import N_DRAWS, check_moments, patch_random_draws
from .test_conform_student import compute_standard_cdf

pytestmark = pytest.mark.slow_on_jax

KINDS = ("dense", "low-rank")
WEIGHTS = [0.25, 0.75]


class ReferenceStudentT(NamedTuple):
    """The exact location `mu`, scale matrix `Sigma` and degrees of freedom `nu` of a Student-t."""

    mu: np.ndarray
    Sigma: np.ndarray
    nu: Fraction

    def compute_logpdf(self, x):
        return evaluate_exact("student-density", **self._asdict(), x=x)["logpdf"]

    def compute_moments(self):
        inflation = evaluate_exact("student-moments", k=self.nu / 2 - 1)["inflation"]
        return ExactGaussian(self.mu, self.Sigma * inflation)

    def marginalize(self, mask):
        return ReferenceStudentT(self.mu[mask], self.Sigma[np.ix_(mask, mask)], self.nu)

    def condition(self, mask, values):
        n_given = int(mask.sum())
        density = evaluate_exact("student-density", **self.marginalize(mask)._asdict(), x=values)
        squared_distance = (self.nu + n_given) / density["precision"] - self.nu
        conditional_values = evaluate_exact(
            "student-conditional", nu=self.nu, q1=squared_distance, d1=n_given
        )
        blocks = ExactGaussian(self.mu, self.Sigma).get_blocks(mask, ~mask)
        mu, Sigma = ExactGaussian.from_values(evaluate_exact("conditional", **blocks, x1=values))
        return ReferenceStudentT(mu, Sigma * conditional_values["scale"], conditional_values["df"])


class ScaledCase(NamedTuple):
    """A Student-t of batch shape (2,), and for each row its own Student-t and its reference."""

    batch: lg.StudentT
    rows: list
    references: list
    x: np.ndarray
    observed_mask: np.ndarray

    def build_mixtures(self):
        """The mixture of the two rows, built from the batch and from the list."""
        return [lg.Mixture(WEIGHTS, components) for components in (self.batch, self.rows)]


def build_case(context):
    """Condition on one coordinate at 0.5 and 4 scale units, for a `scale` below and above 1."""
    case = cases.make_gaussian(
        context.make_well_conditioned(), column_scale=context.draw_column_scale(context.dim + 1)
    )
    nu = float(context.round_to_dtype(2 + context.draw_near_one()))
    joint = lg.StudentT(case.runtime, nu)
    reference = ReferenceStudentT(*case.exact, Fraction(nu))
    mask = np.arange(case.dim) == 0
    values = context.round_to_dtype(
        reference.mu[0] + np.sqrt(float(reference.Sigma[0, 0])) * np.c_[[0.5, 4]]
    )
    references = [reference.condition(mask, row) for row in values]
    return ScaledCase(
        batch=joint.condition(mask, context.to_backend(values)),
        rows=[joint.condition(mask, context.to_backend(row)) for row in values],
        references=references,
        x=cases.draw_points(context, references[1].compute_moments(), 1)[0],
        observed_mask=cases.draw_observed_mask(context, context.dim)[1],
    )


def compute_mixture_moments(weights, references):
    components = [reference.compute_moments() for reference in references]
    return ExactGaussian.from_values(
        ExactMixture(list(weights), components).evaluate("mixture-moments")
    )


@covers(
    "Distribution.logpdf StudentT.entropy StudentT.variance StudentT.cov",
    "student-density student-entropy student-moments",
    kinds=KINDS,
    code_paths=["small", "blocks"],
)
def test_density_and_moments(context):
    batch, _, references, x, _ = case = build_case(context)
    logpdfs = [reference.compute_logpdf(x) for reference in references]
    context.assert_log_close(batch.logpdf(context.to_backend(x)), logpdfs, context.dim)
    entropies = [
        evaluate_exact("student-entropy", Sigma=r.Sigma, nu=r.nu)["entropy"] for r in references
    ]
    context.assert_log_close(batch.entropy(), entropies, context.dim)
    means, covs = map(to_floats, zip(*(r.compute_moments() for r in references), strict=True))
    context.assert_moments_close(batch, means, covs)
    context.assert_close(batch.variance, np.diagonal(covs, axis1=1, axis2=2))

    moments = compute_mixture_moments(WEIGHTS, references)
    for mixture in case.build_mixtures():
        expected = logsumexp(to_floats(logpdfs), b=WEIGHTS)
        context.assert_log_close(mixture.logpdf(context.to_backend(x)), expected, context.dim)
        context.assert_moments_close(mixture, *moments)
        context.assert_close(mixture.variance, np.diagonal(moments.Sigma))
        for component, cov in zip(mixture.components, covs, strict=True):
            context.assert_matrix_close(component.cov(), cov)


@covers("Distribution.logpdf", "student-density", kinds=KINDS, code_paths=["small"])
def test_marginal_and_affine(context):
    batch, _, references, x, mask = build_case(context)
    expected = [reference.marginalize(mask).compute_logpdf(x[mask]) for reference in references]
    for marginal in (
        batch.marginal(mask),
        batch.condition([], [], keep=mask),
        batch.affine(context.to_backend(np.eye(context.dim)[mask])),
    ):
        context.assert_log_close(
            marginal.logpdf(context.to_backend(x[mask])), expected, context.dim
        )


@pytest.mark.only("numpy")
@covers("Distribution.logpdf", "student-density", kinds=["low-rank"], code_paths=["small"])
def test_save_and_load(context):
    batch, _, references, x, _ = case = build_case(context)
    logpdfs = to_floats([reference.compute_logpdf(x) for reference in references])
    mixture = case.build_mixtures()[0]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        for distribution, expected in ((batch, logpdfs), (mixture, logsumexp(logpdfs, b=WEIGHTS))):
            lg.save(distribution, path)
            context.assert_log_close(
                lg.load(path).logpdf(context.to_backend(x)), expected, context.dim
            )


@covers(
    "Distribution.condition Distribution.impute",
    "student-conditional",
    kinds=KINDS,
    code_paths=["small", "blocks"],
)
def test_second_conditional_and_missing_values(context):
    batch, _, references, x, mask = case = build_case(context)
    values = context.to_backend(x[mask])
    incomplete = np.where(mask, x, np.nan)
    conditionals = [reference.condition(mask, x[mask]) for reference in references]
    moments = [conditional.compute_moments() for conditional in conditionals]
    logpdfs = to_floats([r.marginalize(mask).compute_logpdf(x[mask]) for r in references])

    context.assert_moments_close(
        batch.condition(mask, values), *map(to_floats, zip(*moments, strict=True))
    )
    context.assert_log_close(
        batch.logpdf(context.to_backend(x), mask.tolist()), logpdfs, context.dim
    )
    means, variances = map(context.to_numpy, batch.impute(context.to_backend(incomplete)))
    for mean, variance, expected in zip(means, variances, moments, strict=True):
        context.assert_imputed_close((mean, variance), incomplete, expected)

    weights = softmax(logpdfs + np.log(WEIGHTS))
    expected = compute_mixture_moments(weights, conditionals)
    for mixture in case.build_mixtures():
        context.assert_mixture_close(
            mixture.condition(mask, values), ExactMixture(weights, moments)
        )
        context.assert_close(
            mixture.responsibilities(context.to_backend(x), mask.tolist()), weights, scale=1
        )
        imputed = map(context.to_numpy, mixture.impute(context.to_backend(incomplete)))
        context.assert_imputed_close(imputed, incomplete, expected)


@covers(
    "Distribution.marginal_cdf Distribution.quantile",
    "student-tail coordinate-quantile",
    kinds=["low-rank"],
    code_paths=["small"],
)
def test_quantiles(context):
    case = build_case(context)
    level = 0.125

    def compute_cdf(reference, x):
        standardized = to_floats(x - reference.mu) / np.sqrt(
            to_floats(np.diagonal(reference.Sigma))
        )
        return [compute_standard_cdf(z, reference.nu) for z in standardized]

    quantiles = context.to_numpy(case.batch.quantile(level))
    expected = list(map(compute_cdf, case.references, quantiles, strict=True))
    context.assert_close_on_host(np.full(quantiles.shape, level), expected)
    context.assert_close(case.batch.marginal_cdf(context.to_backend(quantiles)), expected)

    for mixture in case.build_mixtures():
        quantiles = context.to_numpy(mixture.quantile(level))
        cdfs = zip(*(compute_cdf(r, quantiles) for r in case.references), strict=True)
        expected = [
            evaluate_exact("coordinate-quantile", omega=WEIGHTS, F=list(F))["cdf"] for F in cdfs
        ]
        context.assert_close_on_host(np.full(context.dim, level), expected)
        context.assert_close(mixture.marginal_cdf(context.to_backend(quantiles)), expected)


@covers("StudentT.ellipse", "student-entropy", kinds=["dense"], code_paths=["small"])
def test_ellipse(context):
    batch, _, references, _, _ = build_case(context)
    for radii, reference in zip(
        context.to_numpy(batch.ellipse(0.9).radii), references, strict=True
    ):
        rho = radii[0] / np.sqrt(np.linalg.eigvalsh(to_floats(reference.Sigma))[-1])
        values = evaluate_exact("student-entropy", d=context.dim, nu=reference.nu, rho=rho)
        context.assert_close_on_host(0.9, values["probability"])


@covers(
    "Distribution.sample Distribution.sample_missing",
    "student-density conditional-draw",
    kinds=KINDS,
    code_paths=["small"],
)
def test_draws(context):
    """With Gamma(a) fixed at a², the precision is nu / 2 and the covariance is 2 Sigma / nu."""
    _, rows, references, x, mask = case = build_case(context)
    incomplete = context.to_backend(np.where(mask, x, np.nan))

    def draw_samples(method, *arguments, uniform=0.5):
        with (
            patch_random_draws(context, np.full(N_DRAWS, uniform)),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(RandomGenerator, "gamma", lambda _, shapes: shapes * shapes)
            return context.to_numpy(method(*arguments, N_DRAWS, rng=0))

    batch_draws = draw_samples(case.batch.sample)
    for index, (row, reference) in enumerate(zip(rows, references, strict=True)):
        expected = ExactGaussian(reference.mu, reference.Sigma * 2 / reference.nu)
        check_moments(context, draw_samples(row.sample), expected)
        check_moments(context, batch_draws[:, index], expected)
        for mixture in case.build_mixtures():  # A uniform draw of 0 or 0.5 selects this row.
            check_moments(context, draw_samples(mixture.sample, uniform=index / 2), expected)

        conditional = reference.condition(mask, x[mask])
        blocks = ExactGaussian(reference.mu, reference.Sigma).get_blocks(mask, ~mask)
        mean = evaluate_exact("conditional-draw", **blocks, x1=x[mask])["mean"]
        expected = ExactGaussian(mean, conditional.Sigma * 2 / conditional.nu)
        for distribution in (row, lg.Mixture(np.eye(2)[index].tolist(), rows)):
            check_moments(
                context, draw_samples(distribution.sample_missing, incomplete)[:, ~mask], expected
            )
