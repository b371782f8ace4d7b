"""A derivation: its steps, its results, and their values at given inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from . import expressions as ex
from . import markdown
from .evaluation import Evaluator, create_evaluator
from .expressions import Expr
from .latex import LatexRenderer, is_abbreviation


class Step:
    """An explanation `text` and a `chain` of expressions (sides), each equal to the next."""

    def __init__(self, text: str, *chain: Expr) -> None:
        self.text = text
        self.chain: tuple[Expr, ...] = tuple(map(sp.sympify, chain))
        shapes = [getattr(side, "shape", "a scalar") for side in self.chain]
        if len(chain) < 2 or len(set(shapes)) > 1:
            raise ValueError(f"chain: expected two or more sides of one shape, got {shapes}")

    def _repr_markdown_(self) -> str:
        renderer = LatexRenderer(ex.find_component_variables(*self.chain))
        return f"{self.text}\n\n{markdown.render_equalities(self.chain, renderer)}"


class SideLocation(NamedTuple):
    """An expression `side` in the chain of `Derivation.steps[step_index]`."""

    step_index: int
    side: Expr


@dataclass(frozen=True, eq=False)
class Derivation:
    """One result with its proof.

    Attributes
    ----------
    name, title, statement : str
        The key for look-up and links, the heading, and the claim in words.
    steps : sequence of Step
        The equalities, all of which the checker proves.
    results : mapping
        Expressions by name, for `evaluate`. The checker requires a step that determines each.
    definitions : mapping
        Further expressions for `evaluate`, which need no proof.
    known_as : sequence of str
        Alternative names, by which the command line finds it.
    operations : sequence of str
        The public operations of the library that depend on this derivation.
    uses : sequence of Derivation
        Derivations whose steps serve as lemmas.
    cites : sequence of str
        Standard facts that lead from the equalities to the claim. They are not checked.
    size_restriction : str, optional
        The sizes that the claim is about, when it is not about all.
    """

    name: str
    title: str
    statement: str
    steps: Sequence[Step]
    results: Mapping[str, Expr] = field(default_factory=dict)
    definitions: Mapping[str, Expr] = field(default_factory=dict)
    known_as: Sequence[str] = ()
    operations: Sequence[str] = ()
    uses: Sequence[Derivation] = ()
    cites: Sequence[str] = ()
    size_restriction: str | None = None

    def __repr__(self) -> str:
        return f"Derivation({self.name!r})"

    def render_markdown(self) -> str:
        """Render the title, statement, assumptions, abbreviations, steps and formulas."""
        renderer = LatexRenderer(self.component_variables)
        paragraphs = [f"## {self.title}", self.statement]
        if assumptions := markdown.render_assumptions(self.expressions, renderer):
            paragraphs += ["**Given**", assumptions]
        if abbreviations := list(filter(is_abbreviation, ex.iterate_nodes(*self.expressions))):
            lines = map(renderer.render_definition, abbreviations)
            paragraphs += ["**Write**", markdown.render_display_math(lines)]
        for number, step in enumerate(self.steps, 1):
            equalities = markdown.render_equalities(step.chain, renderer)
            paragraphs += [f"**Step {number}.** {step.text}", equalities]
        results = {
            f"`{name}`, by step {self.locate_result(name).step_index + 1}": expr
            for name, expr in self.results.items()
        }
        if results:
            paragraphs += ["**Results**", markdown.render_formulas(results, renderer)]
        if definitions := {f"`{name}`": expr for name, expr in self.definitions.items()}:
            paragraphs.append("**Definitions**, which no step proves")
            paragraphs.append(markdown.render_formulas(definitions, renderer))
        return "\n\n".join(paragraphs)

    def _repr_markdown_(self) -> str:
        return self.render_markdown()

    @property
    def strength(self) -> str:
        """The sizes for which the proof holds, and whether it needs unchecked facts, in words."""
        restriction = self.size_restriction
        scope = f"checked exactly {restriction}" if restriction else "proved for all sizes"
        return f"{scope}, given cited facts" if self.cited_facts else scope

    @cached_property
    def lemmas(self) -> list[Derivation]:
        """The transitive closure of `uses`, with each derivation after its own lemmas."""
        return list(dict.fromkeys(lemma for used in self.uses for lemma in (*used.lemmas, used)))

    @cached_property
    def cited_facts(self) -> list[str]:
        """The unchecked facts in `cites` of this derivation and of its lemmas."""
        derivations = (*self.lemmas, self)
        return list(dict.fromkeys(fact for derivation in derivations for fact in derivation.cites))

    @cached_property
    def sides(self) -> list[Expr]:
        """The expressions in the chains of all steps."""
        return [side for step in self.steps for side in step.chain]

    @cached_property
    def formulas(self) -> dict[str, Expr]:
        """The results and the definitions, by name."""
        return {**self.results, **self.definitions}

    @cached_property
    def expressions(self) -> list[Expr]:
        """The sides of all steps, the results and the definitions."""
        return [*self.sides, *self.formulas.values()]

    @cached_property
    def component_variables(self) -> frozenset[Expr]:
        """The variables that take one value for each component of a mixture."""
        return ex.find_component_variables(*self.expressions)

    @cached_property
    def _inputs_by_name(self) -> dict[str, Expr]:
        return {variable.name: variable for variable in ex.find_input_variables(*self.expressions)}

    def locate_result(self, name: str) -> SideLocation:
        """Return the last side that equals the result `name`, or else the last that contains it."""
        result = self.results[name]
        locations = [
            SideLocation(step_index, side)
            for step_index, step in enumerate(self.steps)
            for side in step.chain
        ]
        body = ex.unwrap_names(result)
        matches = [location for location in locations if ex.unwrap_names(location.side) == body]
        # SymPy regroups scalars, so an unnamed scalar could be a subexpression by coincidence.
        if not matches and isinstance(result, ex.Matrix | ex.NamedScalar):
            matches = [
                location for location in locations if result in ex.iterate_nodes(location.side)
            ]
        if not matches:
            raise LookupError(f"{self.name}, result {name} is in no step")
        return matches[-1]

    def get_formula(self, name: str) -> Expr:
        """Return the expression of the result or definition `name`."""
        if name not in self.formulas:
            raise KeyError(f"{self.name}: expected a result in {list(self.formulas)}, got {name!r}")
        return self.formulas[name]

    def inputs(self, result: str) -> list[str]:
        """Return the names of the inputs that `evaluate` needs for the formula named `result`."""
        return [variable.name for variable in ex.find_input_variables(self.get_formula(result))]

    def at(self, /, **inputs: Any) -> FormulaValues:
        """Return all formulas at `inputs`, evaluated on demand with a shared cache."""
        variables = self._inputs_by_name
        if unknown := sorted(inputs.keys() - variables.keys()):
            raise TypeError(f"{self.name}: expected inputs in {list(variables)}, got {unknown}")
        values = {variables[name]: value for name, value in inputs.items()}
        return FormulaValues(self, create_evaluator(values, self.component_variables))

    def evaluate(self, result: str, /, **inputs: Any) -> Any:
        """Return the value at `inputs` of the result or definition named `result`.

        The value is exact, except that roots and transcendental functions keep 100 digits.
        Inputs are integers, fractions or floats, taken at their exact value, in nested lists
        or arrays. Vectors and diagonal matrices may be one-dimensional. An input that differs
        between the components of a mixture is a sequence with an item for each.

        Returns a `Fraction`, or an object array of them with one axis for a vector or a
        diagonal part and two for a matrix. A result that differs between components is a list of
        those. Shapes, symmetry and diagonality are checked; definiteness and orthonormality are
        the caller's to ensure. An inexact value below 2**-10000 is returned as zero.
        """
        return self.at(**inputs)[result]


@dataclass(frozen=True)
class FormulaValues:
    """The results and definitions of `derivation` at the inputs of `evaluator`, indexed by name."""

    derivation: Derivation
    evaluator: Evaluator

    def __getitem__(self, name: str) -> Any:
        """Return the value of the formula `name`, in the form that `Derivation.evaluate` gives."""
        expr = self.derivation.get_formula(name)

        def compute_value(evaluator: Evaluator) -> Any:
            value = evaluator.evaluate(expr)
            if not isinstance(expr, ex.Matrix):
                return value
            if isinstance(ex.unwrap_names(expr), ex.Diag):
                return value.diagonal().copy()
            return (value[:, 0] if expr.shape[1] == 1 else value).copy()

        components = self.evaluator.components
        if components and ex.find_free_variables(expr) & self.derivation.component_variables:
            return list(map(compute_value, components))
        return compute_value(self.evaluator)

    def assert_close(self, tolerance: float = 1e-9, /, **actual_values: Any) -> None:
        """Assert that each array in `actual_values` matches the formula named by its keyword.

        The shapes must be equal. `tolerance` is relative to the largest expected magnitude, or
        to 1 if that is larger.
        """
        for name, value in actual_values.items():
            actual, expected = np.asarray(value, float), np.array(self[name], float)
            atol = tolerance * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(actual, expected, 0, atol, err_msg=name, strict=True)
