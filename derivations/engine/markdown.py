"""Rendering of equalities, assumptions and formulas as Markdown with LaTeX."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from . import expressions as ex
from .expressions import Expr
from .latex import LatexRenderer, is_abbreviation

_MAX_LINE_WIDTH = 56  # In typeset characters.
_MAX_LEFT_SIDE_LENGTH = 70  # In characters of LaTeX source.


def render_bullets(items: Iterable[str]) -> str:
    """Render `items` as a bulleted list."""
    return "\n".join(f"- {item}" for item in items)


def _estimate_width(latex: str) -> int:
    """Estimate the typeset width of `latex` in characters. A denominator of 2 adds no width."""
    latex = re.sub(r"\\(left|right|frac|operatorname|begin\{\w+\}|end\{\w+\})|\}\{2\}", "", latex)
    return len(re.sub(r"[{}^_ ]", "", re.sub(r"\\(?!log|det)[A-Za-z]+", "x", latex)))


def _wrap_line(line: str) -> Iterator[str]:
    """Split `line` of an aligned environment at plus and minus signs outside all brackets."""
    depth, start, last_sign_index = 0, line.index("&"), 0
    prefix = line[:start]
    for token in re.finditer(r"\\left|\\right|\\begin|\\end|[{}]|(?<!=) [+-] |$", line):
        is_bracket = bool(token[0].strip(" +-"))
        if is_bracket:
            depth += 1 if token[0] in (r"\left", r"\begin", "{") else -1
        elif depth == 0:
            width = _estimate_width(line[start : token.start()])
            if last_sign_index > start and width > _MAX_LINE_WIDTH:
                yield prefix + line[start:last_sign_index]
                prefix, start = r"& \quad", last_sign_index
            last_sign_index = token.start()
    yield prefix + line[start:]


def render_display_math(lines: Iterable[str]) -> str:
    """Render the LaTeX `lines`, each with an alignment mark `&`, as one displayed block."""
    body = " \\\\\n".join(wrapped for line in lines for wrapped in _wrap_line(line))
    return f"$$\n\\begin{{aligned}}\n{body}\n\\end{{aligned}}\n$$"


def render_equalities(chain: Sequence[Expr], renderer: LatexRenderer) -> str:
    """Render chain[0] = chain[1] = ... with `renderer`, one equality per line."""
    left_side, *right_sides = map(renderer.render_side, chain)
    lines = [f"&= {side}" for side in right_sides]
    if len(left_side) > _MAX_LEFT_SIDE_LENGTH:
        return render_display_math([f"& {left_side}", *lines])
    return render_display_math([f"{left_side} {lines[0]}", *lines[1:]])


def render_assumptions(exprs: list[Expr], renderer: LatexRenderer) -> str:
    """List the variables of `exprs` with `renderer`, one bullet per assumption; "" if none."""
    names_by_assumption: dict[str, list[str]] = {}
    matrices = [node for node in ex.iterate_nodes(*exprs) if isinstance(node, ex.Variable)]
    scalars = [v for v in ex.find_input_variables(*exprs) if not isinstance(v, ex.Variable)]
    for matrix in matrices:
        shape = r" \times ".join(map(renderer.render, matrix.shape))
        name = f"${renderer.render(matrix)}$ (${shape}$)"
        names_by_assumption.setdefault(matrix.kind.value, []).append(name)
    for scalar in scalars:
        assumption = "positive" if scalar.is_positive else "real"
        names_by_assumption.setdefault(assumption, []).append(f"${renderer.render(scalar)}$")
    return render_bullets(
        f"{', '.join(names)}: {assumption}" for assumption, names in names_by_assumption.items()
    )


def render_formulas(formulas: Mapping[str, Expr], renderer: LatexRenderer) -> str:
    """Render each label and expression in `formulas` with `renderer`, inline if it is short."""

    def render_formula(label: str, expr: Expr) -> str:
        if is_abbreviation(expr):
            line = renderer.render_definition(expr)
        else:
            line = f"& {renderer.render(expr)}"
        if _estimate_width(line) > _MAX_LINE_WIDTH:
            return f"{label}:\n\n{render_display_math([line])}"
        return f"{label}: ${line.replace('&=', '=').removeprefix('& ')}$"

    return "\n\n".join(render_formula(label, expr) for label, expr in formulas.items())
