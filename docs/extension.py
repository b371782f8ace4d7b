"""A Markdown extension for the site: mathematics as MathML, and links to proofs and source."""

import html
import re

import griffe
from latex2mathml.converter import convert
from markdown import Extension
from markdown.postprocessors import Postprocessor

import lrdgauss
from derivations import DERIVATIONS

OPERATIONS = {name for derivation in DERIVATIONS.values() for name in derivation.operations}

_FORMULA_PATTERN = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_REFERENCE_HEADING_PATTERN = re.compile(r'(<h\d id="lrdgauss\.([\w.]+)".*?)(</h\d>)', re.DOTALL)
_FUNCTION_PATTERN = re.compile(r"<m[io][^>]*>([a-zA-Z]{2,})</m[io]>")

griffe.stdlib_decorators["lrdgauss._backend.pytree.cached_array_property"] = {"property"}


class _SitePostprocessor(Postprocessor):
    def run(self, text):
        text = text.replace('<details class="mkdocstrings-source"', '<details open class="source"')
        return _REFERENCE_HEADING_PATTERN.sub(
            _add_derivation_link, _FORMULA_PATTERN.sub(_convert_to_mathml, text)
        )


class _SiteExtension(Extension):
    def extendMarkdown(self, md):
        md.postprocessors.register(_SitePostprocessor(md), "lrdgauss", 1)


def makeExtension():
    return _SiteExtension()


def _add_derivation_link(match):
    """Return the API heading in `match` with a link to its row in derivations/operations.md.

    The operation may be listed under a base class. A heading without a row is returned unchanged.
    """
    class_name, _, member_name = match[2].partition(".")
    bases = getattr(getattr(lrdgauss, class_name, None), "__mro__", ()) if member_name else ()
    candidates = [match[2], *(f"{base.__name__}.{member_name}" for base in bases)]
    if (operation := next((name for name in candidates if name in OPERATIONS), None)) is None:
        return match[0]
    link = (
        f'<a class="derivation" href="../../derivations/operations/#{operation}">'
        "derivation and tests</a>"
    )
    return match[1] + link + match[3]


def _convert_to_mathml(match):
    """Return the LaTeX formula in `match` as an HTML element that contains MathML."""
    tag, latex = match[1], html.unescape(match[2]).strip()
    # latex2mathml supports `aligned` only as `split`, and sizes a bmatrix's brackets to its line.
    latex = latex.replace("{aligned}", "{split}")
    latex = latex.replace(r"\begin{bmatrix}", r"\left[\begin{matrix}")
    latex = latex.replace(r"\end{bmatrix}", r"\end{matrix}\right]")
    # Chromium ignores mathvariant, and spaces only what is marked as an operator.
    latex = latex.replace(r"\mathcal{N}", "\N{MATHEMATICAL SCRIPT CAPITAL N}")
    markup = convert(latex, display="block" if tag == "div" else "inline")
    markup = re.sub("<mi>(~|&#x0223C;|&#x0007E;)</mi>", "<mo>\N{TILDE OPERATOR}</mo>", markup)
    if unrendered := re.search(r">(\\[a-zA-Z]+|&)<", markup):
        raise ValueError(f"cannot render {unrendered[1]!r} as MathML in {latex!r}")
    markup = _FUNCTION_PATTERN.sub(r'<mo lspace="0.1em" rspace="0.1em">\1</mo>', markup)
    markup = re.sub(
        r"<mo>(&#x0002[89];|&#x0005[BD];)</mo>", r'<mo stretchy="false">\1</mo>', markup
    )
    css_classes = "formula aligned" if "{split}" in latex else "formula"
    return f'<{tag} class="{css_classes}">{markup}</{tag}>'
