"""Integer arithmetic beyond sums: division, wrapping, extremes, products and tables.

Rewriting divisions is not confluent, so there are few rules here. What they leave is settled on
tables (`tabulate.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.formula.core.arrays import Cell
from lowering.formula.core.linear import (
    affine,
    combine,
    common_divisor,
    exact_quotient,
    linear,
    minus,
    plus,
    scaled,
    shifted,
)
from lowering.formula.core.nodes import Div, Load, Lookup, Signed, Table
from lowering.formula.core.ranges import INT32, Facts, bounds, range_of_bits, within
from lowering.formula.core.terms import (
    ZERO,
    Integer,
    Kind,
    Operation,
    Term,
    constant,
    extent,
    integer,
    node,
)

WORD = 2**32


def floor_divide(term: Term, divisor: int, facts: Facts | None = None) -> Term:
    if divisor == 1:
        return term
    low, high = bounds(term, facts)
    if low // divisor == high // divisor:
        return integer(low // divisor)
    offset, coefficients = linear(term)
    whole = {atom: k // divisor for atom, k in coefficients.items() if k % divisor == 0}
    quotient = affine(offset // divisor, whole)
    if quotient is not ZERO:
        rest = combine(0, ((term, 1), (quotient, -divisor)))
        return plus(quotient, floor_divide(rest, divisor, facts))
    for factor in sorted({math.gcd(divisor, k) for k in coefficients.values()} - {1}, reverse=True):
        # (g*x + small) // (g*n) == x // n
        coarse = affine(0, {a: k // factor for a, k in coefficients.items() if k % factor == 0})
        least, most = bounds(combine(0, ((term, 1), (coarse, -factor))), facts)
        if least // factor == most // factor:
            return floor_divide(shifted(coarse, least // factor), divisor // factor, facts)
    if (multiplier := common_divisor(term)) > 1 and low >= 0:
        # A multiplication and a shift, in place of a division by `meant`.
        meant = -(-divisor // multiplier)
        if meant > 1 and (multiplier * meant - divisor) * (high // multiplier) < divisor:
            return floor_divide(exact_quotient(term, multiplier) or term, meant, facts)
    nested = [atom for atom, k in coefficients.items() if isinstance(atom, Div) and k == 1]
    if len(nested) == 1:  # (x // a + z) // m == (x + a*z) // (a*m)
        inner = nested[0]
        merged = combine(0, ((inner.args[0], 1), (minus(term, inner), inner.divisor)))
        return floor_divide(merged, divisor * inner.divisor, facts)
    return node(Div, (term,), divisor)


def modulo(term: Term, divisor: int, facts: Facts | None = None) -> Term:
    return combine(0, ((term, 1), (floor_divide(term, divisor, facts), -divisor)))


def in_ring(term: Term) -> Term:
    """The simplest term that is equal modulo 2^32."""
    offset, coefficients = linear(term)
    half = WORD // 2
    if -half <= offset < half and all(-half <= k < half for k in coefficients.values()):
        wraps = any(atom.op == "wrap" for atom in coefficients)
        # Without its wrap, the remainder in `byte % 4 * 8` would lose its bounds.
        if not wraps or (len(coefficients) > 1 and within(bounds(term), INT32)):
            return term
    parts = (
        (atom.args[0] if atom.op == "wrap" else atom, (k + half) % WORD - half)
        for atom, k in coefficients.items()
    )
    return in_ring(combine((offset + half) % WORD - half, parts))


def wrap(term: Term, signed: bool, facts: Facts | None = None) -> Term:
    """The i32 or u32 that `term` is equal to modulo 2^32."""
    least, most = range_of_bits(32, signed)
    for candidate in (in_ring(term), term):
        low, high = bounds(candidate, facts)
        turns = (low - least) // WORD
        if turns == (high - least) // WORD:
            return shifted(candidate, -turns * WORD)
    term = in_ring(term)
    if isinstance(term, Load) and term.cell.width == 32 and not within(bounds(term), (least, most)):
        return node(Load, term.args, "int", Cell(term.cell.array, 32, "int", signed))
    return node(Signed, (term,), "wrap", signed)


def as_int32(value: int) -> int:
    return (value + WORD // 2) % WORD - WORD // 2


def multiply(left: Term, right: Term) -> Term:
    if isinstance(right, Integer):
        return scaled(left, right.value)
    if isinstance(left, Integer):
        return scaled(right, left.value)
    return node(Operation, (left, right), "mul", "int")


def extreme(op: str, left: Term, right: Term, facts: Facts | None = None) -> Term:
    """The `min` or `max` of two integers."""
    low, high = bounds(minus(left, right), facts)
    if low >= 0 or high <= 0:
        return right if (low >= 0) == (op == "min") else left
    return node(Operation, (left, right), op, "int")


def lookup(values: np.ndarray, index: Term) -> Term:
    """values[index]. An index out of range gives some element."""
    kind: Kind = "float" if values.dtype.kind == "f" else "int"
    if isinstance(index, Integer):
        return constant(values[min(max(index.value, 0), len(values) - 1)], kind)
    if (values == values[0]).all():
        return constant(values[0], kind)
    values = values.astype(np.float32 if kind == "float" else np.int64)
    if kind == "int" and ((steps := np.diff(values)) == steps[0]).all():
        return combine(int(values[0]), ((index, int(steps[0])),))
    return node(Lookup, (index,), kind, Table(values))


def coordinates(position: Term, axes: Sequence[Term]) -> dict[Term, Term]:
    """The point of `axes` at a row-major position."""
    point = {}
    for axis in reversed(axes[1:]):
        point[axis], position = modulo(position, extent(axis)), floor_divide(position, extent(axis))
    return point | dict.fromkeys(axes[:1], position)
