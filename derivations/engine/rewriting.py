"""Noncommutative polynomials, and their reduction by known relations.

A letter is an integer that identifies one matrix. A word is a tuple of letters and denotes their
product; the empty word is the identity. A polynomial maps words to scalar coefficients.

A relation p = 0 becomes a rewrite rule that replaces the leading word of p, its largest in shortlex
order, with the remaining terms. Reduction therefore terminates, and preserves the value.
"""

import heapq
from collections.abc import Iterable

import sympy as sp

from .expressions import Expr

type Word = tuple[int, ...]
type Polynomial = dict[Word, Expr]


class NotProvedError(Exception):
    """The prover found no proof, which does not show that the equality is false."""


def get_shortlex_key(word: Word) -> tuple[int, Word]:
    """Return the sort key that orders `word` by length, and then lexicographically."""
    return len(word), word


def create_monomial(*letters: int) -> Polynomial:
    """Return the product of `letters` as a polynomial; with no letters, the identity."""
    return {letters: sp.S.One}


def collect_terms(terms: Iterable[tuple[Word, Expr]]) -> Polynomial:
    """Sum the (word, coefficient) pairs `terms`, and drop the words whose coefficient is zero."""
    sums: Polynomial = {}
    for word, coefficient in terms:
        sums[word] = sums[word] + coefficient if word in sums else coefficient
    return {word: coefficient for word, coefficient in sums.items() if coefficient != 0}


def add(*polynomials: Polynomial) -> Polynomial:
    """Return the sum of `polynomials`."""
    return collect_terms(term for polynomial in polynomials for term in polynomial.items())


def scale(polynomial: Polynomial, factor: Expr) -> Polynomial:
    """Return `polynomial` times the scalar `factor`."""
    return collect_terms((word, factor * coefficient) for word, coefficient in polynomial.items())


def subtract(left: Polynomial, right: Polynomial) -> Polynomial:
    """Return `left` minus `right`."""
    return add(left, scale(right, -1))


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    """Return the product of `left` and `right`, without reducing it."""
    return collect_terms(
        (left_word + right_word, left_coefficient * right_coefficient)
        for left_word, left_coefficient in left.items()
        for right_word, right_coefficient in right.items()
    )


def _multiply_by_words(prefix: Word, polynomial: Polynomial, suffix: Word) -> Polynomial:
    """Return the product of `prefix`, `polynomial` and `suffix`."""
    return {prefix + word + suffix: coefficient for word, coefficient in polynomial.items()}


def _find_subword(subword: Word, word: Word) -> int:
    """Return the first index at which `subword` occurs in `word`, or -1."""
    starts = range(len(word) - len(subword) + 1)
    return next((start for start in starts if word[start : start + len(subword)] == subword), -1)


class RewriteSystem:
    """A growing set of rewrite rules, with Knuth-Bendix completion on demand."""

    def __init__(self) -> None:
        # Maps each leading word to its replacement.
        self._rules: dict[Word, Polynomial] = {}
        # A heap of (combined length, left, right, overlap length), for leading words where a
        # suffix of `left` is a prefix of `right`.
        self._overlaps: list[tuple[int, Word, Word, int]] = []
        self._reduction_cache: dict[Word, Polynomial] = {}

    def reduce(self, polynomial: Polynomial) -> Polynomial:
        """Rewrite `polynomial` until no rule applies."""
        return add(*(scale(self._reduce_word(word), factor) for word, factor in polynomial.items()))

    def _reduce_word(self, word: Word) -> Polynomial:
        """Rewrite `word` until no rule applies."""
        if word not in self._reduction_cache:
            reduced = create_monomial(*word)
            for leading_word, replacement in self._rules.items():
                if leading_word[0] in word and (start := _find_subword(leading_word, word)) >= 0:
                    prefix, suffix = word[:start], word[start + len(leading_word) :]
                    reduced = self.reduce(_multiply_by_words(prefix, replacement, suffix))
                    break
            self._reduction_cache[word] = reduced
        return self._reduction_cache[word]

    def add_relation(self, polynomial: Polynomial) -> None:
        """Assume that `polynomial` is zero, and add the rewrite rule that follows."""
        polynomial = self.reduce(polynomial)
        if not polynomial:
            return
        leading_word = max(polynomial, key=get_shortlex_key)
        # A symbolic coefficient might be zero, so nothing may be divided by it.
        if not polynomial[leading_word].is_Rational:
            return
        if not leading_word:
            raise NotProvedError(
                f"the assumptions contradict each other: they imply {polynomial[()]} = 0"
            )
        factor = -1 / polynomial.pop(leading_word)
        # The new rule reduces these rules' leading words, so they are removed and added again.
        reducible_rules = {
            word: self._rules.pop(word)
            for word in list(self._rules)
            if _find_subword(leading_word, word) >= 0
        }
        self._rules[leading_word] = scale(polynomial, factor)
        self._reduction_cache.clear()
        self._queue_overlaps(leading_word)
        for word, replacement in reducible_rules.items():
            self.add_relation(subtract(create_monomial(*word), replacement))

    def _queue_overlaps(self, leading_word: Word) -> None:
        """Queue each overlap of `leading_word` with the leading word of a rule, for `complete`."""
        for other_word in self._rules:
            for left, right in {(leading_word, other_word), (other_word, leading_word)}:
                for overlap_length in range(1, min(len(left), len(right))):
                    if left[-overlap_length:] == right[:overlap_length]:
                        length = len(left) + len(right) - overlap_length
                        heapq.heappush(self._overlaps, (length, left, right, overlap_length))

    def complete(self, max_overlaps: int, max_word_length: int) -> bool:
        """Equate the two reductions of up to `max_overlaps` words in which two rules overlap.

        Takes the shortest words first, and none longer than `max_word_length`. Returns whether
        any overlap was processed.
        """
        n_processed = 0
        while n_processed < max_overlaps and self._overlaps:
            if self._overlaps[0][0] > max_word_length:
                break
            _, left, right, overlap_length = heapq.heappop(self._overlaps)
            if left in self._rules and right in self._rules:
                n_processed += 1
                by_left_rule = _multiply_by_words((), self._rules[left], right[overlap_length:])
                by_right_rule = _multiply_by_words(left[:-overlap_length], self._rules[right], ())
                self.add_relation(subtract(by_left_rule, by_right_rule))
        return n_processed > 0
