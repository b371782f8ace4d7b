"""Matrices of symbolic size as noncommutative polynomials (see `rewriting.py`).

A variable, an inverse, a root, a diagonal part or a sum over components is a letter with its
defining relations. A trace or a log-determinant is a commuting symbol, shared by equal arguments.
A `size` parameter is the number of rows of a square matrix; a polynomial does not record it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import sympy as sp

from .expressions import Expr, Kind, Shape, Size, find_free_variables, is_random, is_square
from .rewriting import (
    NotProvedError,
    Polynomial,
    RewriteSystem,
    Word,
    add,
    collect_terms,
    create_monomial,
    get_shortlex_key,
    multiply,
    scale,
    subtract,
)


@dataclass
class LetterProperties:
    """What is known about the matrix that a letter denotes.

    Attributes
    ----------
    dependencies : frozenset
        The variables on which the matrix depends.
    transpose : int
        The letter of its transpose, which is its own letter if it is symmetric.
    inverse, logdet : optional
        Its inverse and its log-determinant, if they are known in terms of other letters.
    diagonal_of : Word, optional
        The product of which it is the diagonal part.
    """

    shape: Shape
    dependencies: frozenset[Expr]
    transpose: int
    is_diagonal: bool = False
    inverse: Polynomial | None = None
    logdet: Expr = None
    diagonal_of: Word | None = None


def is_zero_scalar(scalar: Expr) -> bool:
    """Return whether `scalar`, a rational function of commuting symbols, is identically zero."""
    if scalar.is_Rational:
        return bool(scalar == 0)
    return bool(sp.expand(scalar.as_numer_denom()[0]) == 0)


def _to_hashable(polynomial: Polynomial) -> Hashable:
    """Return the terms of `polynomial` as a dictionary key."""
    return frozenset(polynomial.items())


class Algebra:
    """The letters, commuting symbols and rewrite rules of one proof."""

    def __init__(self) -> None:
        self.rewrite_system = RewriteSystem()
        self._properties: list[LetterProperties] = []  # Indexed by letter.
        # Both caches are keyed by an operation and its operands.
        self._matrix_cache: dict[Hashable, Polynomial] = {}
        self._symbol_cache: dict[Hashable, Expr] = {}
        self._symbol_dependencies: dict[Expr, frozenset[Expr]] = {}

    def _add_letter(
        self,
        shape: Shape,
        dependencies: frozenset[Expr],
        is_symmetric: bool,
        is_diagonal: bool = False,
    ) -> int:
        """Return a new letter for a matrix of `shape` that depends on `dependencies`.

        Unless `is_symmetric` or `is_diagonal`, the next letter is added too, for its transpose.
        """
        letter = len(self._properties)
        if not (is_symmetric or is_diagonal):
            self._properties.append(LetterProperties(shape, dependencies, letter + 1))
            self._properties.append(LetterProperties((shape[1], shape[0]), dependencies, letter))
            return letter
        self._properties.append(LetterProperties(shape, dependencies, letter, is_diagonal))
        for other, properties in enumerate(self._properties[:letter]):
            if is_diagonal and properties.is_diagonal and properties.shape == shape:
                self._assume_equal(create_monomial(letter, other), create_monomial(other, letter))
        return letter

    def _get_symbol(self, key: Hashable, dependencies: frozenset[Expr]) -> Expr:
        """Return the symbol for `key`, which depends on `dependencies`; create it on first use."""
        if names := sorted(variable.name for variable in dependencies if is_random(variable)):
            raise NotProvedError(f"a scalar function of random variables {names} is not supported")
        if key not in self._symbol_cache:
            self._symbol_cache[key] = sp.Dummy()
            self._symbol_dependencies[self._symbol_cache[key]] = dependencies
        return self._symbol_cache[key]

    def get_opaque_symbol(self, scalar: Expr) -> Expr:
        """Return a symbol for `scalar` that equals only the symbol of an identical expression."""
        return self._get_symbol(scalar, find_free_variables(scalar))

    def _assume_equal(self, left: Polynomial, right: Polynomial) -> None:
        """Add the relation `left` = `right` and its transpose to the rewrite system."""
        relation = subtract(left, right)
        self.rewrite_system.add_relation(relation)
        self.rewrite_system.add_relation(self._transpose_terms(relation))
        self.rewrite_system.complete(max_overlaps=200, max_word_length=3)

    def _find_dependencies(self, polynomial: Polynomial) -> frozenset[Expr]:
        """Return the variables on which the letters and coefficients of `polynomial` depend."""
        symbols = {
            symbol
            for coefficient in polynomial.values()
            for symbol in coefficient.free_symbols
            if not isinstance(symbol, Size)
        }
        return frozenset[Expr]().union(
            *(self._properties[letter].dependencies for word in polynomial for letter in word),
            *(self._symbol_dependencies.get(symbol, {symbol}) for symbol in symbols),
        )

    def _is_random(self, word: Word) -> bool:
        """Return whether any letter of `word` depends on a random variable."""
        return any(any(map(is_random, self._properties[letter].dependencies)) for letter in word)

    def _is_diagonal(self, word: Word) -> bool:
        """Return whether every letter of `word` is a diagonal matrix."""
        return all(self._properties[letter].is_diagonal for letter in word)

    def _transpose_word(self, word: Word) -> Word:
        """Return the transposed letters of `word` in reverse order."""
        return tuple(self._properties[letter].transpose for letter in reversed(word))

    def _transpose_terms(self, polynomial: Polynomial) -> Polynomial:
        """Return the transpose of `polynomial`, without normalizing it."""
        return {self._transpose_word(word): coefficient for word, coefficient in polynomial.items()}

    def _get_square_factors(self, polynomial: Polynomial) -> Word | None:
        """Return the letters of `polynomial` if it is one product of square matrices, or None."""
        if list(polynomial.values()) != [1]:
            return None
        (word,) = polynomial
        return word if all(is_square(self._properties[letter]) for letter in word) else None

    def normalize(self, polynomial: Polynomial) -> Polynomial:
        """Reduce `polynomial`, then move each subword of shape (1, 1) into its coefficient."""
        terms = []
        for word, coefficient in self.rewrite_system.reduce(polynomial).items():
            # The indices at which the inner size is 1. A subword between two of them is a scalar.
            boundaries = [
                index for index, letter in enumerate(word) if self._properties[letter].shape[0] == 1
            ]
            if word and self._properties[word[-1]].shape[1] == 1:
                boundaries.append(len(word))
            if len(boundaries) < 2 or self._is_random(word):
                terms.append((word, coefficient))
            else:
                scalars = (
                    self._compute_word_trace(word[start:stop], sp.S.One)
                    for start, stop in pairwise(boundaries)
                )
                remaining_word = word[: boundaries[0]] + word[boundaries[-1] :]
                terms.append((remaining_word, coefficient * sp.Mul(*scalars)))
        return collect_terms(terms)

    def is_zero(self, polynomial: Polynomial) -> bool:
        """Return whether `polynomial` normalizes to zero under the current rules."""
        return all(map(is_zero_scalar, self.normalize(polynomial).values()))

    def multiply(self, *factors: Polynomial) -> Polynomial:
        """Return the normalized product of `factors`."""
        product = create_monomial()
        for factor in factors:
            product = self.normalize(multiply(product, factor))
        return product

    def transpose(self, polynomial: Polynomial) -> Polynomial:
        """Return the normalized transpose of `polynomial`."""
        return self.normalize(self._transpose_terms(polynomial))

    def convert_variable(self, variable: Expr) -> Polynomial:
        """Return the monomial for `variable`; on first use, add the relations of its kind."""
        if variable not in self._matrix_cache:
            kind = variable.kind
            letter = self._add_letter(
                variable.shape,
                frozenset([variable]),
                is_symmetric=kind in (Kind.POSITIVE_DEFINITE, Kind.SYMMETRIC),
                is_diagonal=kind is Kind.DIAGONAL,
            )
            self._matrix_cache[variable] = create_monomial(letter)
            if kind is Kind.ORTHONORMAL:
                transpose = self._properties[letter].transpose
                self._assume_equal(create_monomial(transpose, letter), create_monomial())
                if is_square(variable):
                    self._assume_equal(create_monomial(letter, transpose), create_monomial())
                    for orthogonal, inverse in ((letter, transpose), (transpose, letter)):
                        self._properties[orthogonal].inverse = create_monomial(inverse)
                        self._properties[orthogonal].logdet = sp.S.Zero
        return self._matrix_cache[variable]

    def invert(self, polynomial: Polynomial, size: Expr) -> Polynomial:
        """Return the inverse of `polynomial` (size, size), factor by factor where possible."""
        if self.is_zero(polynomial):
            raise NotProvedError(f"the zero matrix of size {size} has no inverse")
        factors = self._get_square_factors(polynomial)
        if factors is None:
            return self._get_inverse_monomial(polynomial, size)
        inverses = [
            self._properties[letter].inverse
            or self._get_inverse_monomial(create_monomial(letter), size)
            for letter in factors
        ]
        return self.multiply(*reversed(inverses))

    def _get_inverse_monomial(self, polynomial: Polynomial, size: Expr) -> Polynomial:
        """Return one letter for the inverse of `polynomial` (size, size); add it on first use."""
        key = ("inverse", _to_hashable(polynomial), size)
        if key not in self._matrix_cache:
            transposed = self.transpose(polynomial)
            is_symmetric = self.is_zero(subtract(polynomial, transposed))
            is_diagonal = all(map(self._is_diagonal, polynomial))
            dependencies = self._find_dependencies(polynomial)
            letter = self._add_letter((size, size), dependencies, is_symmetric, is_diagonal)
            transpose = self._properties[letter].transpose
            for inverse, operand in ((transpose, transposed), (letter, polynomial)):
                self._properties[inverse].inverse = operand
                operand_key = ("inverse", _to_hashable(operand), size)
                self._matrix_cache[operand_key] = create_monomial(inverse)
            self._assume_equal(multiply(polynomial, create_monomial(letter)), create_monomial())
            self._assume_equal(multiply(create_monomial(letter), polynomial), create_monomial())
        return self._matrix_cache[key]

    def compute_root(
        self, root: Expr, polynomial: Polynomial, size: Expr, is_diagonal: bool
    ) -> Polynomial:
        """Return an invertible R (size, size) with R R' = `polynomial`, diagonal if `is_diagonal`.

        A matrix has many roots, so each distinct expression `root` gets its own letter.
        """
        if root not in self._matrix_cache:
            if is_diagonal and not all(map(self._is_diagonal, polynomial)):
                raise NotProvedError(f"Sqrt: expected a diagonal matrix, got {root.args[0]}")
            if not self.is_zero(subtract(polynomial, self._transpose_terms(polynomial))):
                raise NotProvedError(f"Root: expected a symmetric matrix, got {root.args[0]}")
            dependencies = self._find_dependencies(polynomial)
            letter = self._add_letter(
                (size, size), dependencies, is_symmetric=False, is_diagonal=is_diagonal
            )
            self._matrix_cache[root] = create_monomial(letter)
            transpose = self._properties[letter].transpose
            self._assume_equal(create_monomial(letter, transpose), polynomial)
            self._get_inverse_monomial(create_monomial(letter), size)
        return self._matrix_cache[root]

    def compute_diagonal(self, polynomial: Polynomial, size: Expr) -> Polynomial:
        """Return `polynomial` (size, size) with its off-diagonal entries set to zero."""
        return add(
            *(
                scale(self._compute_word_diagonal(word, size), coefficient)
                for word, coefficient in polynomial.items()
            )
        )

    def _compute_word_diagonal(self, word: Word, size: Expr) -> Polynomial:
        """Return the diagonal part of `word` (size, size), with outer diagonal factors outside."""
        nondiagonal_indices = [
            index for index, letter in enumerate(word) if not self._properties[letter].is_diagonal
        ]
        if not nondiagonal_indices:
            return create_monomial(*word)
        start, stop = nondiagonal_indices[0], nondiagonal_indices[-1] + 1
        # A matrix and its transpose have the same diagonal, and so share one letter.
        subword = min(word[start:stop], self._transpose_word(word[start:stop]))
        key = ("diagonal", subword)
        if key not in self._matrix_cache:
            dependencies = self._find_dependencies(create_monomial(*subword))
            letter = self._add_letter(
                (size, size), dependencies, is_symmetric=True, is_diagonal=True
            )
            self._properties[letter].diagonal_of = subword
            self._matrix_cache[key] = create_monomial(letter)
        return self.multiply(create_monomial(*word[:start], *word[stop:]), self._matrix_cache[key])

    def compute_trace(self, polynomial: Polynomial, size: Expr) -> Expr:
        """Return the trace of `polynomial` (size, size)."""
        return sp.Add(
            *(
                coefficient * self._compute_word_trace(word, size)
                for word, coefficient in polynomial.items()
            )
        )

    def _compute_word_trace(self, word: Word, size: Expr) -> Expr:
        """Return the trace of `word` (size, size), equal for its cyclic shifts and transpose."""
        if not word:
            return size
        if self._is_diagonal(word):
            # tr(D diag(A)) = tr(D A) for a diagonal D.
            for index, letter in enumerate(word):
                if (subword := self._properties[letter].diagonal_of) is not None:
                    expanded = create_monomial(*word[:index], *subword, *word[index + 1 :])
                    return self.compute_trace(self.normalize(expanded), size)
        cyclic_shifts = [
            letters[index:] + letters[:index]
            for letters in (word, self._transpose_word(word))
            for index in range(len(letters))
        ]
        canonical_word = min(cyclic_shifts)
        for shifted_word in cyclic_shifts:
            reduced = self.rewrite_system.reduce(create_monomial(*shifted_word))
            if all(get_shortlex_key(term) < get_shortlex_key(canonical_word) for term in reduced):
                return self.compute_trace(reduced, self._properties[shifted_word[0]].shape[0])
        dependencies = self._find_dependencies(create_monomial(*word))
        return self._get_symbol(("trace", canonical_word), dependencies)

    def compute_logdet(self, polynomial: Polynomial, size: Expr) -> Expr:
        """Return log |det| of `polynomial` (size, size), factor by factor where possible."""
        if set(polynomial) == {()}:
            return size * self.compute_log(polynomial[()])
        factors = self._get_square_factors(polynomial)
        if factors is None:
            key = ("logdet", _to_hashable(polynomial), size)
            return self._get_symbol(key, self._find_dependencies(polynomial))
        terms = []
        for letter in factors:
            properties = self._properties[letter]
            if properties.logdet is not None:
                terms.append(properties.logdet)
            else:
                letter_key = ("logdet", min(letter, properties.transpose))
                terms.append(self._get_symbol(letter_key, properties.dependencies))
        return sp.Add(*terms)

    def compute_log(self, scalar: Expr) -> Expr:
        """Return log |scalar| as a sum over the irreducible factors of `scalar`."""
        terms = []
        numerator, denominator = scalar.as_numer_denom()
        for sign, product in ((1, numerator), (-1, denominator)):
            for base, exponent in sp.factor(product).as_powers_dict().items():
                if base.is_number:
                    log_base = sp.log(abs(base))
                elif isinstance(base, sp.gamma):
                    log_base = self.compute_log_gamma(base.args[0])
                else:
                    log_base = self._get_symbol(("log", base), self._find_dependencies({(): base}))
                terms.append(sign * exponent * log_base)
        return sp.Add(*terms)

    def compute_log_gamma(self, scalar: Expr) -> Expr:
        """Return log Γ(scalar), using Γ(a + 1) = a Γ(a) until the constant term is below 1."""
        scalar = sp.expand(scalar)
        if scalar.as_coeff_Add()[0] >= 1 and not scalar.is_number:
            return self.compute_log_gamma(scalar - 1) + self.compute_log(scalar - 1)
        return sp.loggamma(scalar)

    def compute_expectation(self, polynomial: Polynomial) -> Polynomial:
        """Return the mean of `polynomial`, from E[z] = 0, E[z z'] = I and independence."""
        return add(
            *(
                scale(self._compute_word_expectation(word), coefficient)
                for word, coefficient in polynomial.items()
            )
        )

    def _compute_word_expectation(self, word: Word) -> Polynomial:
        """Return the mean of `word`, which may contain at most two random letters."""
        indices = [index for index, letter in enumerate(word) if self._is_random((letter,))]
        if not indices:
            return create_monomial(*word)
        properties = [self._properties[word[index]] for index in indices]
        variables = [
            next(filter(is_random, operand_properties.dependencies))
            for operand_properties in properties
        ]
        for index, variable in zip(indices, variables, strict=True):
            monomial = self.convert_variable(variable)
            if create_monomial(word[index]) not in (monomial, self._transpose_terms(monomial)):
                raise NotProvedError(
                    f"an expectation must be polynomial in the random variable {variable}"
                )
        if len(indices) == 1 or (len(indices) == 2 and variables[0] != variables[1]):
            return {}
        first, last = indices[0], indices[-1]
        outer_word, inner_word = word[:first] + word[last + 1 :], word[first + 1 : last]
        if len(indices) == 2 and word[first] == properties[1].transpose:
            n_rows, n_columns = properties[0].shape
            if n_rows == 1:  # E[z' A z] = tr(A)
                inner_matrix = self.normalize(create_monomial(*inner_word))
                return {outer_word: self.compute_trace(inner_matrix, n_columns)}
            if not inner_word:  # E[z z'] = I
                return create_monomial(*outer_word)
        raise NotProvedError(
            "an expectation supports only the forms z, z z' and z' A z, "
            f"got a term with the random factors {variables}"
        )

    def sum_components(
        self, polynomial: Polynomial, component_variables: frozenset[Expr]
    ) -> Polynomial:
        """Sum `polynomial` over components, each of which has its own `component_variables`.

        Scalars and outer factors that do not depend on those variables move outside the sum.
        """
        terms = []
        for word, coefficient in polynomial.items():
            component_indices = [
                index
                for index, letter in enumerate(word)
                if self._properties[letter].dependencies & component_variables
            ]
            start = min(component_indices, default=0)
            stop = max(component_indices, default=-1) + 1
            component_symbols = [
                symbol
                for symbol in coefficient.free_symbols
                if self._find_dependencies({(): symbol}) & component_variables
            ]
            for term in sp.Add.make_args(sp.expand(coefficient)):
                shared_factor, weight = sp.factor_terms(term).as_independent(
                    *component_symbols, as_Add=False
                )
                word_sum = self._sum_weighted_word(word[start:stop], weight, component_variables)
                prefix, suffix = {word[:start]: shared_factor}, create_monomial(*word[stop:])
                terms.append(self.multiply(prefix, word_sum, suffix))
        return add(*terms)

    def _sum_weighted_word(
        self, word: Word, weight: Expr, component_variables: frozenset[Expr]
    ) -> Polynomial:
        """Return one letter or symbol for `weight` * `word`, summed over `component_variables`."""
        key = ("sum", word, weight, component_variables)
        dependencies = self._find_dependencies({word: weight}) - component_variables
        if not word:
            return {(): self._get_symbol(key, dependencies)}
        if key not in self._matrix_cache:
            shape = self._properties[word[0]].shape[0], self._properties[word[-1]].shape[1]
            transposed_word = self._transpose_word(word)
            letter = self._add_letter(shape, dependencies, is_symmetric=word == transposed_word)
            transposed_key = ("sum", transposed_word, weight, component_variables)
            self._matrix_cache[transposed_key] = create_monomial(self._properties[letter].transpose)
            self._matrix_cache[key] = create_monomial(letter)
        return self._matrix_cache[key]
