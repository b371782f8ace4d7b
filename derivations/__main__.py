"""Check and list the derivations, find one and print its steps, or write their pages."""

import argparse
import difflib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import DERIVATIONS, CheckError, Derivation, check
from .pages import render_pages, render_section
from .terminal import convert_to_plain_text


def _split_words(*phrases: str) -> list[str]:
    """Return the words of `phrases` in lower case, without possessive endings."""
    return re.findall(r"[a-z]+", " ".join(phrases).lower().replace("'s", ""))


def _get_keywords(derivation: Derivation) -> list[str]:
    """Return the words in the name, title and alternative names of `derivation`."""
    return _split_words(derivation.name, derivation.title, *derivation.known_as)


def find_derivations(query: str) -> list[Derivation]:
    """Return the derivation named `query`, or else all that match it.

    A derivation matches if each word of `query` is a prefix of one of its keywords.
    """
    words = _split_words(query)
    if (name := "-".join(words)) in DERIVATIONS:
        return [DERIVATIONS[name]]

    def is_match(derivation: Derivation) -> bool:
        keywords = _get_keywords(derivation)
        return all(any(keyword.startswith(word) for keyword in keywords) for word in words)

    return list(filter(is_match, DERIVATIONS.values()))


def _suggest_keywords(query: str) -> list[str]:
    """Return up to two similarly spelled keywords for each word of `query`."""
    keywords = {word for derivation in DERIVATIONS.values() for word in _get_keywords(derivation)}
    words = _split_words(query)
    return [match for word in words for match in difflib.get_close_matches(word, keywords, n=2)]


def _check_and_report(derivations: list[Derivation]) -> bool:
    """Check `derivations`, print one status line for each, and return whether all passed."""
    name_width = max(len(derivation.name) for derivation in derivations)
    all_passed = True
    for derivation in derivations:
        try:
            check(derivation)
        except CheckError as error:
            all_passed = False
            print(f"FAILED  {derivation.name:{name_width}}  {error}")
        else:
            titles = "; ".join([derivation.title, *derivation.known_as])
            print(f"ok      {derivation.name:{name_width}}  {titles}")
    return all_passed


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (by default `sys.argv[1:]`), and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m derivations", description=__doc__)
    parser.add_argument("name", nargs="*", help="a derivation's name, or keywords to search for")
    parser.add_argument(
        "--render",
        metavar="DIRECTORY",
        type=Path,
        help="write the pages to DIRECTORY if every check passes",
    )
    options = parser.parse_args(arguments)
    query, output_directory = " ".join(options.name), options.render
    if options.name and output_directory:
        parser.error(f"--render writes all pages and takes no name, got name={query!r}")
    derivations = find_derivations(query)
    if not derivations:
        suggestions = " or ".join([*_suggest_keywords(query), "no name"])
        parser.error(f"no derivation matches name={query!r}; try {suggestions}")
    if not _check_and_report(derivations):
        return 1

    if len(derivations) == 1:
        print(f"\n{convert_to_plain_text(render_section(derivations[0]))}")
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        for file_name, text in render_pages().items():
            (output_directory / file_name).write_text(text, encoding="utf-8", newline="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
