"""Proves an inequality on integers from data, once for each outcome of its `min`s and selects.

Bounds alone lose the link between two uses of one value. `min(n, 70) - 4 * min(n // 4, 17)` has
bounds below zero, but is not negative in any of its four cases.
"""

from __future__ import annotations

from lowering.formula.core.index import floor_divide, wrap
from lowering.formula.core.linear import minus
from lowering.formula.core.logic import at_least_zero, negate
from lowering.formula.core.nodes import Field
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import FALSE, Term, integer, walk

_MOST_SPLITS = 8
_PIECEWISE = ("min", "max", "select")


def is_never_negative(term: Term, facts: Facts, splits: int = _MOST_SPLITS) -> bool:
    term = transform(term, as_division)
    if facts.bounds(term)[0] >= 0:
        return True
    pieces = (t for t in walk(term, into=_is_arithmetic) if t.op in _PIECEWISE and t.kind == "int")
    atom = min(pieces, key=lambda piece: piece.serial, default=None)  # an innermost one
    if atom is None or not splits:
        return False
    first, second = atom.args[-2:]
    if atom.op == "select":
        test = atom.args[0]
    else:
        gap = minus(first, second) if atom.op == "max" else minus(second, first)
        test = at_least_zero(gap, facts)
    return all(
        when is FALSE
        or is_never_negative(transform(term, {atom: value}.get), facts.given(when), splits - 1)
        for when, value in ((test, first), (negate(test), second))
    )


def _is_arithmetic(term: Term) -> bool:
    return term.op in ("lin", "div", *_PIECEWISE)


def are_equal(left: Term, right: Term, facts: Facts) -> bool:
    return all(is_never_negative(gap, facts) for gap in (minus(left, right), minus(right, left)))


def as_division(term: Term) -> Term | None:
    """`n >> 2` is kept as a field of bits, of which bounds know less than of `n // 4`."""
    if isinstance(term, Field) and not term.signed and term.args[1] is integer(32 - term.width):
        return floor_divide(wrap(term.args[0], signed=False), 1 << 32 - term.width)
    return None
