"""The code blocks in the README and the docs run, and print the output shown.

The blocks of a page share one namespace and an empty working directory. A block that mentions
CuPy, torch or JAX runs only with that `--backend`.
"""

import doctest
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(
    r"^```(?:python|pycon)\b[^\n]*\n(?!--8<--)(.*?)^```", re.DOTALL | re.MULTILINE
)


def find_required_backends(code):
    return set(re.findall(r"\b(cupy|torch|jax)\b", re.sub("#.*", "", code)))


def generate_page_params():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        blocks = CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
        for backend_name in sorted(
            {
                backend_name
                for code in blocks
                for backend_name in find_required_backends(code) or ["numpy"]
            }
        ):
            yield pytest.param(
                [code for code in blocks if find_required_backends(code) <= {backend_name}],
                marks=pytest.mark.only(backend_name),
                id=f"{page.relative_to(ROOT).as_posix()}-{backend_name}",
            )


def parse_examples(code):
    """Parse an interactive session into doctests, or wrap a script in one that ignores output."""
    if code.startswith(">>>"):
        return doctest.DocTestParser().get_examples(code)
    return [doctest.Example(f"exec({code!r})", "...", options={doctest.ELLIPSIS: True})]


@pytest.mark.parametrize("blocks", list(generate_page_params()))
def test_page_code_blocks_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    page_examples = [example for code in blocks for example in parse_examples(code)]
    page_doctest = doctest.DocTest(page_examples, {"__name__": "__main__"}, "page", None, 0, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    n_failed, n_attempted = runner.run(page_doctest, out=report.append)
    plt.close("all")
    assert n_attempted
    assert not n_failed, "".join(report)
