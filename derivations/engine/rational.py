"""Linear algebra on arrays of fractions. Irrational values are rounded to `DIGITS` digits."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import reduce
from numbers import Rational
from typing import Any

import mpmath
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.object_]

DIGITS = 100
_MPMATH = mpmath.mp.clone()  # A private context, so the global precision stays unchanged.
_MPMATH.dps = DIGITS
_MAX_BINARY_EXPONENT = 10_000
PI = +_MPMATH.pi


def to_fraction(number: Any) -> Fraction:
    """Return the exact value of `number`: an integer, a fraction or a float of any precision."""
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return Fraction(*number.as_integer_ratio())


def to_array(values: Any) -> Array:
    """Convert the array or nested lists `values` to an object array of fractions."""
    objects = np.asarray(values, dtype=object)
    fractions = [to_fraction(entry) for entry in objects.flat]
    return np.array(fractions, dtype=object).reshape(objects.shape)


def create_full(n_rows: int, n_columns: int, fill_value: int) -> Array:
    """Create a matrix (n_rows, n_columns) whose entries all equal `fill_value`."""
    return np.full((n_rows, n_columns), Fraction(fill_value), dtype=object)


def create_diagonal(entries: Any) -> Array:
    """Create the diagonal matrix (n, n) that has `entries` (n,) on its diagonal."""
    matrix = create_full(len(entries), len(entries), 0)
    np.fill_diagonal(matrix, entries)
    return matrix


def create_identity(size: int) -> Array:
    """Create the identity matrix (size, size)."""
    return create_diagonal([Fraction(1)] * size)


def _to_mpf(value: Any) -> Any:
    """Convert a rational `value` to an mpmath float; return any other `value` unchanged."""
    if not isinstance(value, Rational):
        return value
    return _MPMATH.mpf(value.numerator) / value.denominator


def call_mpmath(function_name: str, *arguments: Any, **options: Any) -> Any:
    """Call mpmath's `function_name` with `arguments` and `options`; require a finite real value.

    The value stays an mpmath float until `round_to_fraction`. As a fraction, the density of a
    distant point could exceed the available memory, although its logarithm and ratios are small.
    """
    value = getattr(_MPMATH, function_name)(*map(_to_mpf, arguments), **options)
    if not isinstance(value, _MPMATH.mpf) or not _MPMATH.isfinite(value):
        printed_arguments = ", ".join(_MPMATH.nstr(_to_mpf(argument)) for argument in arguments)
        raise ValueError(
            f"{function_name}({printed_arguments}): expected a finite real value, "
            f"got {_MPMATH.nstr(value)}"
        )
    return value


def reduce_numbers(operation: Callable[[Any, Any], Any], operands: Iterable[Any]) -> Any:
    """Reduce `operands` with `operation`: exactly, or in mpmath floats if any operand is one."""
    values = list(operands)
    is_inexact = any(isinstance(value, _MPMATH.mpf) for value in values)
    return reduce(operation, map(_to_mpf, values) if is_inexact else values)


def round_to_fraction(value: Any) -> Any:
    """Convert an mpmath float `value` to a fraction; return any other `value` unchanged.

    A magnitude below 2**-_MAX_BINARY_EXPONENT underflows to zero, and one above
    2**_MAX_BINARY_EXPONENT raises ValueError.
    """
    if not isinstance(value, _MPMATH.mpf):
        return value
    if _MPMATH.mag(value) < -_MAX_BINARY_EXPONENT:
        return Fraction(0)
    if _MPMATH.mag(value) > _MAX_BINARY_EXPONENT:
        raise ValueError(
            f"value: expected a magnitude below 2**{_MAX_BINARY_EXPONENT}, "
            f"got {_MPMATH.nstr(value)}"
        )
    mantissa, exponent = value.man_exp
    return int(_MPMATH.sign(value)) * abs(int(mantissa)) * Fraction(2) ** int(exponent)


def compute_inverse_and_determinant(matrix: Array) -> tuple[Array, Fraction]:
    """Return the exact inverse and determinant of `matrix` (n, n), by Gauss-Jordan elimination."""
    size = len(matrix)
    rows = np.hstack([matrix, create_identity(size)]).tolist()
    determinant = Fraction(1)
    for i in range(size):
        pivot_index = next((j for j in range(i, size) if rows[j][i]), None)
        if pivot_index is None:
            raise ValueError(
                f"matrix: expected an invertible matrix, got a singular one of shape {matrix.shape}"
            )
        rows[i], rows[pivot_index] = rows[pivot_index], rows[i]
        pivot = Fraction(rows[i][i])
        determinant *= pivot if pivot_index == i else -pivot
        rows[i] = [entry / pivot if entry else entry for entry in rows[i]]
        for j, row in enumerate(rows):
            if j != i and row[i]:
                rows[j] = [a - row[i] * b if b else a for a, b in zip(row, rows[i], strict=True)]
    return np.array(rows, dtype=object).reshape(size, 2 * size)[:, size:], determinant


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor of `matrix` (n, n).

    The elimination is exact, so the only rounding in each entry is that of one square root.
    """
    schur_complement, lower = matrix.copy(), create_full(len(matrix), len(matrix), 0)
    for i in range(len(matrix)):
        pivot, column = Fraction(schur_complement[i, i]), schur_complement[i:, i].copy()
        if pivot <= 0:
            raise ValueError(
                f"matrix: expected a positive definite matrix, got pivot {float(pivot)} in row {i}"
            )
        lower[i:, i] = column / round_to_fraction(call_mpmath("sqrt", pivot))
        schur_complement[i:, i:] -= np.outer(column, column / pivot)
    return lower
