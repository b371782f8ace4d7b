"""The command line, and the pages and text that it writes."""

import collections
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import sympy as sp

from derivations import DERIVATIONS, TOPICS, Derivation, Step
from derivations.__main__ import find_derivations, main
from derivations.engine import expressions as ex
from derivations.engine.latex import LatexRenderer, is_abbreviation
from derivations.implementations import find_implementations
from derivations.pages import render_pages, render_section
from derivations.terminal import convert_to_plain_text
from derivations.topics.low_rank import D, F
from derivations.topics.notation import L, Sigma, mu, x

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_command_checks_all_derivations_without_importing_library():
    command = [sys.executable, "-X", "importtime", "-m", "derivations"]
    process = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=30, check=True
    )
    assert [line.split()[:2] for line in process.stdout.splitlines()] == [
        ["ok", n] for n in DERIVATIONS
    ]
    assert not re.search(r"\|\s+lrdgauss", process.stderr)


def test_failed_check_is_reported_and_writes_no_pages(monkeypatch, capsys, tmp_path):
    false_derivation = Derivation("wrong", "", "", [Step("", Sigma, L.T @ L)])
    monkeypatch.setitem(DERIVATIONS, "wrong", false_derivation)
    assert main(["--render", str(tmp_path)]) == 1
    assert re.search(r"^FAILED +wrong .* is false", capsys.readouterr().out, re.MULTILINE)
    assert not list(tmp_path.iterdir())


def test_single_match_prints_its_steps(capsys):
    assert main(["woodbury"]) == 0
    assert "Σ⁻¹ = D⁻¹ - D⁻¹ F M⁻¹ Fᵀ D⁻¹" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("Schur complement", ["block-inverse", "conditional"]),
        ("Woodbury", ["woodbury"]),
        ("Sherman-Morrison", ["woodbury"]),
        ("determinant lemma", ["determinant-lemma"]),
        ("Bayes' rule", ["linear-gaussian-posterior"]),
        ("bayes", ["linear-gaussian-posterior"]),
    ],
)
def test_derivation_is_found_by_alternative_name(query, expected_names):
    assert [derivation.name for derivation in find_derivations(query)] == expected_names


def test_misspelled_name_gets_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["woodberry"])
    assert "try woodbury" in capsys.readouterr().err


def test_jupyter_representations_contain_latex():
    derivation = DERIVATIONS["woodbury"]
    inverse = r"\Sigma^{-1} &= D^{-1} - D^{-1} F M^{-1} F^{\top} D^{-1}"
    assert inverse in derivation._repr_markdown_()
    assert inverse in derivation.steps[2]._repr_markdown_()
    assert inverse.partition("&= ")[2] in derivation.results["precision"]._repr_latex_()


def test_section_lists_results_and_definitions_separately():
    results, definitions = render_section(DERIVATIONS["woodbury"]).split("**Definitions**")
    assert "`precision`, by step 3: $D^{-1} - D^{-1} F M^{-1}" in results
    assert r"`cov`: $\Sigma = F F^{\top} + D$" in definitions


def test_committed_pages_are_current(tmp_path):
    def read_pages(directory):
        return {page.name: page.read_text(encoding="utf-8") for page in directory.glob("*.md")}

    assert main(["--render", str(tmp_path)]) == 0
    message = "run: python -m derivations --render docs/derivations"
    assert read_pages(ROOT / "docs" / "derivations") == read_pages(tmp_path), message


def test_derivation_and_source_links_resolve():
    pages = render_pages()
    anchors = {(page, a) for page, text in pages.items() for a in re.findall("{ #(.*?) }", text)}
    assert sum(len(topic.derivations) for topic in TOPICS) == len(DERIVATIONS)
    implementations = find_implementations()
    assert len({function.anchor for function in implementations}) == len(implementations)
    generated_links = re.findall(r"\(([\w-]+\.md)#(.*?)\)", "".join(pages.values()))
    docs_text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    manual_links = re.findall(r"derivations/([\w-]+\.md)#(.*?)\)", docs_text)
    assert {anchor for _, anchor in generated_links} >= DERIVATIONS.keys()
    assert ("low-rank.md", "woodbury") in manual_links
    links = {*generated_links, *manual_links}
    assert {link for link in links if link[0] != "audit.md"} <= anchors
    mkdocs_config = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    assert set(re.findall(r"derivations/(\S+)", mkdocs_config)) == set(pages)


@pytest.mark.slow
def test_committed_image_names_match_script_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    runpy.run_path(str(ROOT / "docs/comparisons/pictures.py"), run_name="__main__")
    image_names = {path.stem for path in tmp_path.iterdir()}
    assert (
        image_names
        == {path.stem for path in ROOT.glob("docs/images/derivations/*")}
        <= {*DERIVATIONS}
    )


def test_derivation_and_operation_pages_link_to_each_other_and_to_tests():
    reference = "[`Gaussian.entropy`][lrdgauss.Gaussian.entropy]"
    test = "`conformance/test_conform_gaussian.py::test_density`"
    assert reference in render_section(DERIVATIONS["entropy"])
    assert test in render_section(DERIVATIONS["entropy"])
    [row] = [line for line in render_pages()["operations.md"].splitlines() if reference in line]
    assert "{ #Gaussian.entropy }" in row
    assert "[entropy](information.md#entropy)" in row
    assert test in row


# Symbols that keep their meaning, but have another formula in a special case on the same page.
REDEFINED_SYMBOLS = {
    "density": "Σ μ",
    "geometry": "Σ",
    "low-rank": "F Σ",
    "information": "Σ X Σ_p Σ_q",
    "mixtures": "Σ π γ",
    "estimation": "X W w x̄ S Δ",
    "em": "γ",
    "factor-analysis": "F Σ S M",
    "shrinkage": "n N",
    "missing": "μ_(2|1) C",
}


def count_symbols(*derivations):
    """Count the distinct variables and abbreviations in `derivations` by their plain text."""
    nodes = ex.iterate_nodes(
        *(expr for derivation in derivations for expr in derivation.expressions)
    )
    symbols = (n for n in nodes if is_abbreviation(n) or isinstance(n, ex.Variable | sp.Symbol))
    return collections.Counter(
        convert_to_plain_text(LatexRenderer().render(node)) for node in symbols
    )


@pytest.mark.parametrize("topic", TOPICS, ids=lambda topic: topic.slug)
def test_symbols_are_unambiguous_and_plain_text_has_no_markup(topic):
    repeated = {symbol for symbol, count in count_symbols(*topic.derivations).items() if count > 1}
    assert repeated == set(REDEFINED_SYMBOLS.get(topic.slug, "").split())
    assert not re.search(r"(?<![\w{])N\(", render_pages()[f"{topic.slug}.md"])
    for derivation in topic.derivations:
        assert set(count_symbols(derivation).values()) == {1}
        assert not re.search(r"[\\{}$&]", convert_to_plain_text(render_section(derivation)))


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (x - (mu + x), "x - (μ + x)"),
        (x - (mu - x), "x - (μ - x)"),
        ((D + Sigma) @ F, "(D + Σ) F"),
        ((D @ Sigma).I, "(D Σ)⁻¹"),
        ((D @ F).T @ L.I.T, "(D F)ᵀ L⁻ᵀ"),
        (D @ -Sigma, "D (- Σ)"),
        (2 * (D + Sigma), "2 (D + Σ)"),
        (2 * ex.Trace(x.T @ mu + mu.T @ mu), "2 (xᵀ μ + μᵀ μ)"),
        (ex.Trace(x.T @ mu) ** 2, "(xᵀ μ)^2"),
        (ex.squared_norm(L @ x), "‖L x‖^2"),
        (ex.Trace(F.T @ D @ F), "tr(Fᵀ D F)"),
        (-(ex.Trace(D) + ex.Trace(Sigma)) / 2, "- 1/2 (tr(D) + tr(Σ))"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rendered_parentheses_match_expression_structure(expr, expected):
    assert convert_to_plain_text(LatexRenderer().render(expr)) == expected


def test_source_markers_match_derivations_with_operations():
    implementations = find_implementations()
    marked_names = {name for function in implementations for name in function.derivations}
    assert marked_names == {
        name for name, derivation in DERIVATIONS.items() if derivation.operations
    }
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "lrdgauss").rglob("*.py")]
    assert sum(source.count("Derivation:") for source in sources) == len(implementations)


def test_source_anchors_are_unique_across_subpackages(tmp_path):
    # Maps a file to its marked method, and to the expected anchor of that method.
    expected_anchors = {
        "_covariance/base.py": ("solve", "covariance.base.Model.solve"),
        "_fitting/base.py": ("solve", "fitting.base.Model.solve"),
        "_distributions/base.py": ("__call__", "base.Model.call"),
        "_fitting/em/missing.py": ("impute", "fitting.em.missing.Model.impute"),
        "_meta/em/missing.py": ("impute", "meta.em.missing.Model.impute"),
        "_fitting/data/__init__.py": ("solve", "data.Model.solve"),
    }
    for file_name, (method, _) in expected_anchors.items():
        path = tmp_path / "library" / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'class Model:\n    def {method}(self):\n        "Derivation: woodbury."\n')
    actual = {
        function.anchor: function.module for function in find_implementations(tmp_path / "library")
    }
    assert actual.keys() == {anchor for _, anchor in expected_anchors.values()}
    assert actual["meta.em.missing.Model.impute"] == "library._meta.em.missing"
    assert actual["data.Model.solve"] == "library._fitting.data"
