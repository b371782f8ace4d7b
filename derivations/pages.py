"""Rendering of the derivations as the Markdown pages in docs/derivations."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from .catalog import DERIVATIONS, TOPICS, Topic
from .claims import find_claims
from .engine.derivation import Derivation
from .engine.markdown import render_bullets
from .engine.prover import Axiom, find_axioms
from .implementations import Implementation, find_implementations

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_TEMPLATE_DIRECTORY = Path(__file__).parent / "text"
_NOTICE = "<!-- Written by `python -m derivations --render docs/derivations`. Do not edit. -->"
_PAGE_BY_DERIVATION = {
    derivation.name: f"{topic.slug}.md" for topic in TOPICS for derivation in topic.derivations
}
# The mkdocstrings options that show a function's source and nothing else.
_SOURCE_ONLY_OPTIONS = """\
    options:
      show_source: true
      show_root_heading: false
      show_root_toc_entry: false
      show_docstring_description: false
      show_docstring_examples: false
      show_docstring_parameters: false"""


def _render_derivation_links(derivations: Iterable[Derivation]) -> str:
    """Render comma-separated links to the sections of `derivations`."""
    names = (derivation.name for derivation in derivations)
    return ", ".join(f"[{name}]({_PAGE_BY_DERIVATION[name]}#{name})" for name in names)


def _render_reference_link(operation: str) -> str:
    """Render a link to the public name `operation` in the API reference."""
    return f"[`{operation}`][lrdgauss.{operation}]"


def _render_code_spans(names: Iterable[str]) -> str:
    """Render `names` as comma-separated inline code."""
    return ", ".join(f"`{name}`" for name in names)


def render_section(derivation: Derivation) -> str:
    """Render the proof and the audit list of `derivation`."""
    return f"{derivation.render_markdown()}\n\n{_render_audit(derivation)}"


def _render_audit(derivation: Derivation) -> str:
    """Render the list of what `derivation` assumes, and what uses, implements and tests it."""
    name = derivation.name
    lemma_sides = (side for lemma in derivation.lemmas for side in lemma.sides)
    axioms = find_axioms(*lemma_sides, *derivation.sides)
    source_links = (
        f"[`{implementation.function}`](source.md#{implementation.anchor})"
        for implementation in find_implementations()
        if name in implementation.derivations
    )
    tests = (claim.test for claim in find_claims() if name in claim.derivations)
    fields = {
        "Name": f"`{name}`",
        "Also known as": ", ".join(derivation.known_as),
        "Strength": derivation.strength,
        "Axioms": ", ".join(f"[{axiom.name.lower()}](audit.md#axioms)" for axiom in axioms),
        "Builds on": _render_derivation_links(derivation.uses),
        "Cited, not checked": " ".join(derivation.cited_facts),
        "Used by": ", ".join(map(_render_reference_link, derivation.operations)),
        "Implemented in": ", ".join(source_links),
        "Tested by": _render_code_spans(tests),
    }
    bullets = render_bullets(f"**{label}:** {text}" for label, text in fields.items() if text)
    return f"**Audit**\n\n{bullets}"


@cache
def _read_code_cells(slug: str) -> dict[str, str]:
    """Return the cells of docs/comparisons/`slug`.py as code blocks, by the name after `# %%`.

    The setup code before the first cell has the name "".
    """
    source = (_DOCS_DIRECTORY / "comparisons" / f"{slug}.py").read_text(encoding="utf-8")
    setup_code, *names_and_code = re.split(r"^# %% (.*)\n", source, flags=re.MULTILINE)
    cells = zip(["", *names_and_code[::2]], [setup_code, *names_and_code[1::2]], strict=True)
    return {name: f"```python\n{code.strip()}\n```" for name, code in cells}


def _render_topic_page(topic: Topic) -> str:
    """Render the page of `topic`, with the proof, image, code and audit of each derivation."""
    cells = _read_code_cells(topic.slug)
    paragraphs = [
        f"# {topic.title}",
        topic.introduction,
        "The code on this page starts from:",
        cells[""],
    ]
    for derivation in topic.derivations:
        name = derivation.name
        heading, body = derivation.render_markdown().split("\n", 1)
        paragraphs += [f"{heading} {{ #{name} }}", body.strip()]
        image_path = f"images/derivations/{name}.png"
        if (_DOCS_DIRECTORY / image_path).exists():
            paragraphs.append(f"![{derivation.title}](../{image_path})")
        paragraphs += ["**In code**", cells[name], _render_audit(derivation)]
    return "\n\n".join(paragraphs)


def _render_table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _render_contents_table(topic: Topic) -> str:
    """Render the heading and the table of derivations of `topic`, for index.md."""
    header = [f"### {topic.title}\n", "| Name | Subject | Also known as |", "|---|---|---|"]
    rows = (
        _render_table_row(
            _render_derivation_links([derivation]), derivation.title, ", ".join(derivation.known_as)
        )
        for derivation in topic.derivations
    )
    return "\n".join([*header, *rows])


def _render_operation_row(operation: str) -> str:
    """Render the row of operations.md that lists the derivations and tests of `operation`."""
    derivations = (d for d in DERIVATIONS.values() if operation in d.operations)
    tests = (f"`{claim.test}`" for claim in find_claims() if operation in claim.operations)
    return _render_table_row(
        f"{_render_reference_link(operation)}{{ #{operation} }}",
        _render_derivation_links(derivations),
        "<br>".join(tests),
    )


def _render_source_section(implementation: Implementation) -> str:
    """Render the section of source.md that shows the source of `implementation`."""
    links = _render_derivation_links(DERIVATIONS[name] for name in implementation.derivations)
    return (
        f"## `{implementation.function}` {{ #{implementation.anchor} }}\n\nImplements {links}.\n\n"
        f"::: {implementation.module}.{implementation.function}\n{_SOURCE_ONLY_OPTIONS}"
    )


def _fill_template(file_name: str, substitutions: dict[str, str]) -> str:
    """Return the template `file_name` with each `<!-- key -->` replaced by `substitutions[key]`."""
    template = (_TEMPLATE_DIRECTORY / file_name).read_text(encoding="utf-8")
    return re.sub(r"<!-- (\w+) -->", lambda match: substitutions[match[1]], template).strip()


def render_pages() -> dict[str, str]:
    """Return the text of every page, by file name."""
    derivations = DERIVATIONS.values()
    operations = sorted({name for derivation in derivations for name in derivation.operations})
    derivations_by_fact: dict[str, list[Derivation]] = {}
    for derivation in derivations:
        for fact in derivation.cites:
            derivations_by_fact.setdefault(fact, []).append(derivation)
    substitutions = {
        "contents": "\n\n".join(map(_render_contents_table, TOPICS)),
        "rows": "\n".join(map(_render_operation_row, operations)),
        "functions": "\n\n".join(map(_render_source_section, find_implementations())),
        "axioms": render_bullets(f"**{axiom.name.lower()}:** {axiom.value}" for axiom in Axiom),
        "cited": render_bullets(
            f"{fact} ({_render_derivation_links(citing_derivations)})"
            for fact, citing_derivations in derivations_by_fact.items()
        ),
        "definitions": render_bullets(
            f"{_render_derivation_links([derivation])}: "
            f"{_render_code_spans(derivation.definitions)}"
            for derivation in derivations
            if derivation.definitions
        ),
    }
    template_names = "index.md", "audit.md", "operations.md", "source.md"
    pages = {name: _fill_template(name, substitutions) for name in template_names}
    pages |= {f"{topic.slug}.md": _render_topic_page(topic) for topic in TOPICS}
    return {name: f"{text}\n\n{_NOTICE}\n" for name, text in pages.items()}
