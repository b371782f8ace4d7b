"""Results evaluate exactly, and agree with SymPy's explicit matrices and with SciPy."""

import math
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp
from scipy import special, stats

from derivations import DERIVATIONS
from derivations.engine import expressions as ex
from derivations.engine.examples import create_example_inputs

DENSITY = DERIVATIONS["normalising-constant"]
COV = [[4, 1, 0], [1, 3, Fraction(1, 3)], [0, Fraction(1, 3), 2]]


@pytest.mark.parametrize("name", [name for name, d in DERIVATIONS.items() if d.formulas])
def test_every_formula_evaluates_from_its_listed_inputs(name):
    derivation = DERIVATIONS[name]
    example = create_example_inputs(derivation.expressions, derivation.component_variables)
    example = {variable.name: value for variable, value in example.items()}
    for result in derivation.formulas:
        inputs = {input_name: example[input_name] for input_name in derivation.inputs(result)}
        value = derivation.evaluate(result, **inputs)
        assert {type(entry) for entry in np.ravel(value)} == {Fraction}


def test_inverse_is_exact():
    assert sp.Matrix(DENSITY.evaluate("precision", Sigma=COV)) == sp.Matrix(COV).inv()


def test_elimination_swaps_rows_at_zero_pivot():
    values = DENSITY.at(Sigma=[[0, 2], [2, 0]])
    assert values["precision"].tolist() == [[0, Fraction(1, 2)], [Fraction(1, 2), 0]]
    assert float(values["logdet"]) == pytest.approx(math.log(4))


def test_logarithm_is_accurate_to_90_digits():
    exact = -sp.log(2 * sp.pi * 3) / 2 - sp.Rational(1, 6)
    value = DENSITY.evaluate("logpdf", Sigma=[[3]], mu=[0], x=[1])
    assert abs(sp.N(exact - sp.Rational(value), 30)) < 1e-90


def test_cholesky_factor_matches_numpy_and_reconstructs_covariance():
    factor = DERIVATIONS["cholesky"].evaluate("cholesky", Sigma=COV)
    np.testing.assert_allclose(factor.astype(float), np.linalg.cholesky(np.array(COV, float)))
    assert np.abs(factor @ factor.T - np.array(COV)).max() < 1e-90


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_array_inputs_are_converted_exactly(dtype):
    mean = np.array([1.1, 2.7]).astype(dtype)
    value = DERIVATIONS["moments"].evaluate("mean", mu=mean)
    assert value.tolist() == [Fraction(float(entry)) for entry in mean]


@pytest.mark.parametrize(("dim", "rank"), [(1, 1), (6, 2), (3, 0), (2, 5)])
def test_low_rank_density_matches_dense_density_at_any_rank(dim, rank):
    rng = np.random.default_rng(0)
    factor, diag = rng.normal(size=(dim, rank)), rng.uniform(1, 2, dim)
    mean, point = rng.normal(size=(2, dim))
    values = DERIVATIONS["least-squares-distance"].at(F=factor, D=diag, mu=mean, x=point)
    cov = factor @ factor.T + np.diag(diag)
    expected = stats.multivariate_normal(mean, cov).logpdf(point)
    assert float(values["logpdf"]) == pytest.approx(expected, rel=1e-12)
    exact_cov = DERIVATIONS["woodbury"].evaluate("cov", F=factor, D=diag)
    dense_distance = DENSITY.evaluate("squared_mahalanobis", Sigma=exact_cov, mu=mean, x=point)
    assert values["squared_mahalanobis"] == dense_distance


def test_mixture_accepts_one_input_per_component():
    weights, means, variances = [1, 2, 5], [-1, 0, 3], [1, 4, 2]
    inputs = {"w": weights, "mu": [[m] for m in means], "Sigma": [[[v]] for v in variances]}
    values = DERIVATIONS["mixture-density"].at(x=[0.5], **inputs)
    log_joint = np.log(np.divide(weights, 8)) + stats.norm(means, np.sqrt(variances)).logpdf(0.5)
    assert float(values["logpdf"]) == pytest.approx(special.logsumexp(log_joint))
    np.testing.assert_allclose(
        np.array(values["responsibilities"], float), special.softmax(log_joint)
    )
    variance = Fraction(1 * 2 + 2 * 4 + 5 * 11, 8) - Fraction(14, 8) ** 2
    assert DERIVATIONS["mixture-moments"].evaluate("variance", **inputs).tolist() == [variance]


def test_mixture_log_density_is_finite_at_distant_point():
    inputs = {"w": [1, 1], "mu": [[0], [1]], "Sigma": [[[1]], [[1]]], "x": [10**7]}
    values = DERIVATIONS["mixture-density"].at(**inputs)
    expected = stats.norm(1).logpdf(1e7) - math.log(2)
    assert float(values["logpdf"]) == pytest.approx(expected, rel=1e-15)
    assert [float(value) for value in values["responsibilities"]] == [0, 1]


def test_weighted_mean_and_covariance_match_numpy():
    rows, weights = np.array([[0, 1], [2, 5], [3, -1], [7, 2]]), [1, 2, 0, 3]
    values = DERIVATIONS["maximum-likelihood"].at(X=rows, W=weights)
    expected = np.cov(rows.T, aweights=weights, bias=True)
    np.testing.assert_allclose(values["cov"].astype(float), expected)
    assert values["mean"].tolist() == [Fraction(25, 6), Fraction(17, 6)]


def test_mutating_returned_array_does_not_change_cached_value():
    values = DENSITY.at(Sigma=[[2]])
    values["precision"][0, 0] = 7
    assert values["precision"][0, 0] == Fraction(1, 2)


@pytest.mark.parametrize(
    ("name", "result", "inputs", "error", "message"),
    [
        ("moments", "median", {}, KeyError, "expected a result in"),
        ("moments", "mean", {"nu": [1]}, TypeError, r"got \['nu'\]"),
        ("moments", "mean", {}, TypeError, "a value for mu"),
        ("moments", "mean", {"mu": [1], "Sigma": COV}, ValueError, r"shape \(1, 1\), got \(3, 3\)"),
        (
            "moments",
            "cov",
            {"Sigma": [[1, 2], [3, 4]]},
            ValueError,
            r"Sigma: .* symmetric .* 2.0 at \[0, 1\]",
        ),
        ("woodbury", "cov", {"D": COV}, ValueError, r"D: .* diagonal .* 1.0 at \[0, 1\]"),
        ("cholesky", "precision", {"Sigma": [[1, 1], [1, 1]]}, ValueError, "singular"),
        ("cholesky", "cholesky", {"Sigma": [[1, 2], [2, 1]]}, ValueError, "positive definite"),
        ("mixture-moments", "mean", {"w": [1, 1], "mu": [[0]]}, ValueError, "components"),
        ("mixture-moments", "mean", {}, TypeError, "at least one component"),
        (
            "ellipse-probability",
            "squared_radius",
            {"P": 2},
            ValueError,
            r"log\(-1.0\): .* finite real",
        ),
    ],
)
def test_invalid_input_raises_descriptive_error(name, result, inputs, error, message):
    with pytest.raises(error, match=message):
        DERIVATIONS[name].evaluate(result, **inputs)


@pytest.mark.parametrize("name", DERIVATIONS)
def test_input_names_are_unique_identifiers(name):
    names = [variable.name for variable in ex.find_input_variables(*DERIVATIONS[name].expressions)]
    assert len(set(names)) == len(names)
    assert all(map(str.isidentifier, names))


@pytest.mark.parametrize("actual", [[[0.5 + 1e-8]], [0.5], [[np.nan]]])
def test_assert_close_rejects_different_value_or_shape(actual):
    DENSITY.at(Sigma=[[2]]).assert_close(precision=[[0.5]])
    with pytest.raises(AssertionError):
        DENSITY.at(Sigma=[[2]]).assert_close(precision=actual)
