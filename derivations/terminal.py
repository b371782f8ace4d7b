"""Conversion of a derivation's Markdown and LaTeX to plain text for the terminal."""

import re
import unicodedata

_BRACE_GROUP = r"\{([^{}]*)\}"
_COMMAND_TEXT = {
    **dict.fromkeys(["left", "right", "limits", "operatorname", "quad", "mathrm", "mathbf"], ""),
    **{"top": "ᵀ", "times": "by", "mid": "|", "ge": "≥", "ne": "≠", "infty": "∞", "ell": "ℓ"},
    **{"sum": "∑", "int": "∫", "partial": "∂", "sim": "~", "sqrt": "√", "cdot": "·"},
    **{"nabla": "∇", "to": "→"},
}
_COMBINING_ACCENTS = {"hat": "\u0302", "bar": "\u0304", "tilde": "\u0303"}
# Pairs of a pattern and its replacement, applied in order.
_MARKUP_SUBSTITUTIONS = [
    (r"\\mathcal\{N\}", "𝒩"),
    (r"^## |\*\*|`|\$\$\n\\begin\{aligned\}\n|\n\\end\{aligned\}\n\$\$|\$", ""),
    (r"\[([\w.-]+)\]\([\w-]+\.md#[\w.-]+\)", r"\1"),
    (r"\[([\w.]+)\]\[lrdgauss\.[\w.]+\]", r"\1"),
    (r"^&= ", "      = "),
    (r"^& ", "    "),
    (r"^(.*) &= ", r"    \1 = "),
    (r" \\\\$", ""),
    (r"\\begin\{bmatrix\} ", "["),
    (r" \\end\{bmatrix\}", "]"),
    (r" \\\\ ", "; "),
    (r" & ", ", "),
    (r" ?\\, ?", " "),
    (r" \\right", r"\\right"),
    (r"\\\|", "‖"),
]


def _convert_command(match: re.Match[str]) -> str:
    """Return the text for the LaTeX command in `match`; accents and fractions stay unchanged."""
    command = match[1]
    if command in _COMMAND_TEXT:
        return _COMMAND_TEXT[command]
    if command in _COMBINING_ACCENTS or command == "frac":
        return match[0]
    case = "CAPITAL" if command[0].isupper() else "SMALL"
    letter = command.upper().replace("LAMBDA", "LAMDA")  # Unicode's spelling.
    try:
        return unicodedata.lookup(f"GREEK {case} LETTER {letter}")
    except KeyError:
        return command


def _parenthesize_compound(text: str) -> str:
    """Return `text` in parentheses, unless it is one token or already has them."""
    return text if re.fullmatch(r"-?\w+|\([^()]*\)", text) else f"({text})"


def convert_to_plain_text(markdown: str) -> str:
    """Return `markdown` without markup, and with Unicode symbols for its LaTeX commands."""
    text = markdown
    for pattern, replacement in _MARKUP_SUBSTITUTIONS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    text = re.sub(r"\\([A-Za-z]+)", _convert_command, text)
    text = re.sub(
        r"\\(hat|bar|tilde) ?(\w)", lambda match: match[2] + _COMBINING_ACCENTS[match[1]], text
    )
    # Remove braces from the inside out. A fraction is converted once neither operand has braces.
    previous_text = None
    while text != previous_text:
        previous_text = text
        text = re.sub(
            rf"\\frac{_BRACE_GROUP}{_BRACE_GROUP}",
            lambda match: "/".join(map(_parenthesize_compound, match.groups())),
            text,
        )
        text = re.sub(
            rf"([\^_√]){_BRACE_GROUP}",
            lambda match: match[1] + _parenthesize_compound(match[2]),
            text,
        )
        text = re.sub(rf"(?<![\^_√}}])(?<!\\frac){_BRACE_GROUP}", r"\1", text)
    return text.replace("^-ᵀ", "⁻ᵀ").replace("^ᵀ", "ᵀ").replace("^-1", "⁻¹")
