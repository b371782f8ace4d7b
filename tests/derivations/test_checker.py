"""The checker accepts true identities and rejects false ones, by either of its two methods."""

import dataclasses

import pytest
import sympy as sp

from derivations import DERIVATIONS, CheckError, Derivation, Step, check
from derivations.engine import checker
from derivations.engine import expressions as ex
from derivations.engine.examples import choose_example_sizes
from derivations.engine.expressions import Diag, Expectation, Identity, Kind, LogDet, Trace, outer
from derivations.engine.prover import Prover
from derivations.engine.rewriting import NotProvedError, RewriteSystem, create_monomial, subtract
from derivations.topics import density, geometry, low_rank, mixtures, partition
from derivations.topics.low_rank import F2, D, F, M, T
from derivations.topics.notation import L, Sigma, epsilon, m, mu, n, r, x

A, B = ex.matrix("A", n, n), ex.matrix("B", n, n)
U, Lambda = geometry.U, geometry.Lambda
tall_orthonormal = ex.matrix("U", n, r, Kind.ORTHONORMAL)
mixture = mixtures.mixture
offset = x - mu
residual = mu - A @ x

# Each case is a left side, a true right side and a false one.
IDENTITY_CASES = {
    "woodbury sign": (
        low_rank.Sigma.I,
        D.I - D.I @ F @ M.I @ F.T @ D.I,
        D.I + D.I @ F @ M.I @ F.T @ D.I,
    ),
    "woodbury missing inverse": (
        low_rank.Sigma.I,
        low_rank.model.precision,
        D.I - D.I @ F @ M @ F.T @ D.I,
    ),
    "commutation": ((A @ B).I, B.I @ A.I, A.I @ B.I),
    "symmetry": ((A @ Sigma).T, Sigma @ A.T, Sigma @ A),
    "a diagonal commutes only with diagonals": (D @ Lambda @ A, Lambda @ D @ A, Lambda @ A @ D),
    "dropped term": ((A + B) @ (A - B), A @ A - A @ B + B @ A - B @ B, A @ A - B @ B),
    "tall orthonormal": (
        outer(tall_orthonormal) @ outer(tall_orthonormal),
        outer(tall_orthonormal),
        Identity(n),
    ),
    "root transposed": (Sigma, L @ L.T, L.T @ L),
    "root of the inverse": (T.T @ M @ T, Identity(r), T @ M @ T.T),
    "trace order": (Trace(A @ B @ Sigma), Trace(Sigma @ A @ B), Trace(B @ A @ Sigma)),
    "trace size": (Trace(outer(tall_orthonormal)), r, n),
    "trace of a product": (Trace(outer(x) @ outer(mu)), Trace(x.T @ mu) ** 2, Trace(x.T @ mu)),
    "determinant of a sum": (LogDet(A @ B), LogDet(A) + LogDet(B), LogDet(A + B)),
    "determinant of a multiple": (LogDet(2 * Identity(n)), n * sp.log(2), sp.log(2)),
    "determinant of blocks": (
        LogDet(ex.block_diagonal(Sigma, D)),
        LogDet(Sigma) + LogDet(D),
        LogDet(ex.blocks([Sigma, A], [B, D])),
    ),
    "diagonal part": (Diag(D @ A @ B), D @ Diag(B.T @ A.T), D @ Diag(B @ A)),
    "block inverse": (
        partition.Sigma.I,
        partition.precision,
        ex.blocks(
            [partition.Lambda11, -partition.Lambda21.T], [-partition.Lambda21, partition.Lambda22]
        ),
    ),
    "second moment": (Expectation(outer(mu + L @ epsilon)), Sigma + outer(mu), Sigma),
    "mean quadratic form": (Trace(Expectation(epsilon.T @ A @ epsilon)), Trace(A), n),
    "log det is not constant": (ex.DirectionalDerivative(LogDet(A), A, B), Trace(A.I @ B), 0),
    "a sum of products": (
        mixture.sum(mixture.weight * outer(mu)),
        mixtures.second_moment - mixture.sum(mixture.weight * Sigma),
        outer(mixtures.mean),
    ),
    "eigenvalues inverted twice": (
        geometry.spectral.squared_mahalanobis(x),
        Trace(offset.T @ U @ Lambda.I @ U.T @ offset),
        Trace(offset.T @ U @ Lambda.I.I @ U.T @ offset),
    ),
    "A dropped from the quadratic term": (
        residual.T @ Sigma @ residual,
        mu.T @ Sigma @ mu - 2 * (mu.T @ Sigma @ A @ x) + x.T @ A.T @ Sigma @ A @ x,
        mu.T @ Sigma @ mu - 2 * (mu.T @ Sigma @ A @ x) + x.T @ A.T @ Sigma @ x,
    ),
    "A dropped from the cross term": (
        residual.T @ Sigma @ residual,
        mu.T @ Sigma @ mu - 2 * (x.T @ A.T @ Sigma @ mu) + x.T @ A.T @ Sigma @ A @ x,
        mu.T @ Sigma @ mu - 2 * (mu.T @ Sigma @ x) + x.T @ A.T @ Sigma @ A @ x,
    ),
    "distance for squared distance": (
        density.gaussian.squared_mahalanobis(x),
        ex.squared_norm(L.I @ offset),
        sp.sqrt(ex.squared_norm(L.I @ offset)),
    ),
    "low-rank conditional keeps its prior factor": (
        low_rank.Sigma22 - low_rank.Sigma21 @ low_rank.observed.cov.I @ low_rank.Sigma21.T,
        F2 @ low_rank.observed.M.I @ F2.T + low_rank.D2,
        outer(F2) + low_rank.D2,
    ),
}


def create_derivation(*chain):
    """Create a derivation named "claim" whose only step is the equality `chain`."""
    return Derivation("claim", "A claim", "", [Step("", *chain)])


@pytest.fixture
def prover_only(monkeypatch):
    """Disable every check that evaluates the example."""
    monkeypatch.setattr(checker, "_compute_max_difference", lambda *_: 0)
    monkeypatch.setattr(checker, "_check_result", lambda *_: None)
    monkeypatch.setattr(checker, "_check_integration_constant", lambda *_: None)


@pytest.mark.parametrize("case", IDENTITY_CASES)
def test_true_identity_passes_and_example_refutes_false_identity(case):
    left, true_right, false_right = IDENTITY_CASES[case]
    check(create_derivation(left, true_right))
    with pytest.raises(CheckError, match="claim, step 1, equality 1 is false"):
        check(create_derivation(left, false_right))


@pytest.mark.usefixtures("prover_only")
@pytest.mark.parametrize("case", IDENTITY_CASES)
def test_prover_alone_rejects_false_identity(case):
    left, _, false_right = IDENTITY_CASES[case]
    with pytest.raises(CheckError, match="is not proved"):
        check(create_derivation(left, false_right))


@pytest.mark.usefixtures("prover_only")
@pytest.mark.parametrize("name", DERIVATIONS)
def test_prover_alone_rejects_relative_error_of_1e_minus_6(name):
    derivation = DERIVATIONS[name]
    *earlier_steps, last_step = derivation.steps
    perturbed_step = Step(
        "", *last_step.chain[:-1], last_step.chain[-1] * sp.Rational(1_000_001, 1_000_000)
    )
    with pytest.raises(CheckError, match=f"step {len(derivation.steps)}, .* is not proved"):
        check(dataclasses.replace(derivation, steps=[*earlier_steps, perturbed_step]))


def test_identity_true_only_at_example_size_is_not_proved():
    with pytest.raises(CheckError, match="is not proved"):
        check(create_derivation(Trace(Identity(n)), 2))


def test_false_intermediate_equality_is_reported():
    with pytest.raises(CheckError, match="equality 2 is false"):
        check(create_derivation(Sigma, L @ L.T, L.T @ L, Sigma))


def test_false_lemma_fails_dependent_derivation():
    lemma = create_derivation(Sigma.I, Sigma)
    with pytest.raises(CheckError, match="claim, step 1"):
        check(Derivation("user", "", "", [Step("", Sigma.I, Sigma)], uses=[lemma]))


def test_inverse_of_singular_matrix_is_reported_as_undefined():
    with pytest.raises(CheckError, match="undefined at the example"):
        check(create_derivation(outer(F).I @ outer(F), Identity(n)))


def test_distinct_roots_of_one_matrix_are_not_proved_equal():
    with pytest.raises(NotProvedError):
        Prover().prove(ex.root("R", Sigma), L)


def test_negated_root_has_same_square_and_different_value():
    check(create_derivation(outer(-L), Sigma))
    with pytest.raises(CheckError, match="is false"):
        check(create_derivation(-L, L))


def test_eigenvector_matrix_may_have_negative_determinant():
    swap = [[0, 1], [1, 0]]
    cov = DERIVATIONS["eigen"].evaluate("cov", U=swap, Lambda=[2, 3])
    assert cov.tolist() == [[3, 0], [0, 2]]
    assert sp.Matrix(swap).det() == -1


@pytest.mark.parametrize(
    "operand",
    [outer(epsilon) @ outer(epsilon), (Sigma + outer(epsilon)).I, Trace(outer(epsilon)) * Sigma],
    ids=["quartic", "inverse", "scalar factor"],
)
def test_prover_rejects_unsupported_expectation(operand):
    with pytest.raises(NotProvedError, match=r"expectation|random"):
        Prover().prove(Expectation(operand), Sigma)


def test_contradictory_relations_raise_not_proved_error():
    rewrite_system = RewriteSystem()
    rewrite_system.add_relation(subtract(create_monomial(0), create_monomial()))
    with pytest.raises(NotProvedError, match="contradict"):
        rewrite_system.add_relation(create_monomial(0))


@pytest.mark.parametrize(
    "create_expression",
    [
        lambda: F @ F,
        lambda: F + D,
        lambda: F.I,
        lambda: D * D,
        lambda: Trace(F),
        lambda: ex.blocks([D, F], [F, D]),
        lambda: Step("", F, D),
        lambda: Step("", F),
    ],
)
def test_incompatible_shapes_raise_value_error(create_expression):
    with pytest.raises(ValueError, match="expected"):
        create_expression()


G, Z = ex.matrix("G", m, r), ex.matrix("Z", n, m, Kind.STANDARD_NORMAL)
a, b = ex.positive_scalars("a b")
projection = G @ (G.T @ G).I @ G.T
# Each case is a chain of equal sides and a pattern for the error message.
UNSUPPORTED_CASES = {
    "a derivative in a summed variable": (
        [ex.DirectionalDerivative(mixtures.density, mu, x), 0],
        "derivative in mu is ambiguous",
    ),
    "a derivative in a summed scalar": (
        [sp.Derivative(ex.sum_components(a**2, [a]), a), 0],
        "derivative in a is ambiguous",
    ),
    "a derivative of an integral": (
        [ex.DirectionalDerivative(sp.Integral(a * Trace(A), (a, 0, 1)), A, B), 0],
        "is false",
    ),
    "a component variable missing from one sum": (
        [
            ex.sum_components(a * b, [a]) + ex.sum_components(b, [b]),
            b * ex.sum_components(a, [a]) + ex.sum_components(b, [b]),
        ],
        "b differs between components in one sum",
    ),
    "a matrix of noise": (
        [Expectation(outer(Z)), Identity(n)],
        r"Z: expected a column vector, got shape \(n, m\)",
    ),
    "noise outside an expectation": ([2 * epsilon, epsilon + epsilon], "a value for epsilon"),
    "inverses that exist only at equal sizes": (
        [projection, projection @ outer(G) @ outer(G).I, Identity(m)],
        "undefined at the example",
    ),
    "a limit in a summed variable": (
        [ex.sum_components(ex.Limit(a * b, a, 1), [a]), ex.sum_components(b, [a])],
        "variable a of a limit differs between components",
    ),
    "a float": ([0.5 * A, A / 2], "0.5 is a float"),
    "an unknown function": (
        [sp.sin(a) ** 2, 1 - sp.cos(a) ** 2],
        "expected a function in .*, got sin",
    ),
    "an integral with no closed form": ([sp.Integral(a**a, (a, 0, b)), b], "no closed form"),
    "a double integral": (
        [sp.Integral(a * b, (a, 0, 1), (b, 0, 2)), 1],
        r"one variable, got the variables \[a, b\]",
    ),
    "identical sides": ([A, A], "same expression"),
}


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_construct_is_rejected_with_its_reason(case):
    chain, reason = UNSUPPORTED_CASES[case]
    with pytest.raises(CheckError, match=reason):
        check(create_derivation(*chain))


def test_result_requires_step_that_determines_it():
    with pytest.raises(CheckError, match="has no steps"):
        check(Derivation("empty", "", "", [], {"cov": Sigma}))
    derivation = dataclasses.replace(create_derivation(A @ A.I @ B, B), results={"any": A})
    with pytest.raises(CheckError, match="not determined by step 1"):
        check(derivation)


def test_example_axis_lengths_are_distinct():
    sizes = choose_example_sizes([ex.stack(x, G @ F.T @ x), ex.Zero(ex.sizes("n1"), 1)])
    values = [*sizes.values(), sizes[n] + sizes[m]]
    assert len(set(values)) == len(values) == 5
