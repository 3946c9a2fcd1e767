"""Index arithmetic that a kernel does in floats, as the integer arithmetic that it equals.

In goes a float term that is known at compile time; out comes an integer term, or None. For `n`
below 128, `u32(f32(n) * 0.11111111)` is `n // 9`. Sums and products of whole numbers are exact up
to 2^24. Anything else that depends on one integer is computed in float32 at each of its values,
so a reciprocal that is too coarse for its range is never taken for a division.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.index import extreme, floor_divide, multiply
from lowering.formula.core.linear import combine, plus, scaled, shifted
from lowering.formula.core.logic import equal, less, negate
from lowering.formula.core.ranges import EXACT_IN_FLOAT, Facts, bounds, within
from lowering.formula.core.terms import Const, Term, integer

_MOST_VALUES = 1 << 22
_FIRST_VALUES = 1 << 10  # on which most terms are seen to be no division
_MOST_DEPTH, _MOST_TERMS = 24, 64
_ROUNDINGS = ("floor", "ceil", "round")


def as_index(term: Term, facts: Facts | None = None) -> Term | None:
    """The integer that a float term is, or that a `to_int` term gives."""
    return None if term.is_data else _Reader(facts).whole(term, _MOST_DEPTH)


def as_index_test(op: str, left: Term, right: Term) -> Term | None:
    """`lt`, `le` or `eq` of two floats, as a test on integers."""
    if op != "eq" and isinstance(left, Const):  # x > 1.5 is not x <= 1.5
        is_number = math.isfinite(left.value)
        opposite = as_index_test("le" if op == "lt" else "lt", right, left) if is_number else None
        return opposite and negate(opposite)
    first, second = as_index(left), as_index(right)
    if op != "eq" and isinstance(right, Const) and abs(right.value) <= EXACT_IN_FLOAT[1]:
        second = integer(math.ceil(right.value) if op == "lt" else math.floor(right.value))
    if first is None or second is None:
        return None
    if op == "eq":
        return equal(first, second)
    return less(first, second) if op == "lt" else negate(less(second, first))


class _Reader:
    def __init__(self, facts: Facts | None) -> None:
        self._facts = facts
        self.whole = functools.cache(self._whole)

    def _whole(self, term: Term, depth: int) -> Term | None:
        if isinstance(term, Const):
            found = integer(int(term.value)) if term.value % 1 == 0 else None
        elif term.op == "to_float":
            found = term.args[0]
        elif depth and term.op != "table":
            found = self._combined(term, depth - 1)
        else:
            return None
        return found if found and within(bounds(found, self._facts), EXACT_IN_FLOAT) else None

    def _combined(self, term: Term, depth: int) -> Term | None:
        found = (self.whole(arg, depth) for arg in term.args if arg.kind == "float")
        args = [arg for arg in found if arg is not None]
        if args and len(args) == len(term.args):
            match term.op:
                case "add":
                    return plus(*args)
                case "mul":
                    return multiply(*args)
                case "neg":
                    return scaled(args[0], -1)
                case "min" | "max":
                    return extreme(term.op, args[0], args[1], self._facts)
                case "floor" | "ceil" | "round":
                    return args[0]
                case "to_int" if bounds(args[0], self._facts)[0] >= 0 or bounds(term)[0] < 0:
                    return args[0]
                case "to_int":
                    return extreme("max", args[0], integer(0))
        is_rounded = any(part.op in (*_ROUNDINGS, "to_int") for part in (term, *term.args))
        return self._tabulated(term, depth) if is_rounded else None

    def _tabulated(self, term: Term, depth: int) -> Term | None:
        """A function of one integer, if it has one slope and evenly spaced, equal steps."""
        for reach in (depth, 0):  # the largest whole parts, or else the conversions below them
            if len(set((moving := self._sources(term, reach)).values())) == 1:
                break
        else:
            return None
        source = next(iter(moving.values()))
        low, high = bounds(source, self._facts)
        if not 0 < high - low < _MOST_VALUES:
            return None
        for last in dict.fromkeys((min(high, low + _FIRST_VALUES), high)):
            points = np.arange(low, last + 1, dtype=np.float32)
            values = Evaluator(dict.fromkeys(moving, points))(term)
            if (found := _staircase(values, shifted(source, -low))) is None:
                return None
        return found

    def _sources(self, term: Term, depth: int) -> dict[Term, Term]:
        """The whole floats through which alone `term` varies, each with its integer."""
        sources = {}
        stack, seen = [(arg, depth) for arg in term.args], set(term.args)
        for part, left in stack:
            if not part.free:
                continue
            if part.kind != "float" or part.op == "reduce" or len(seen) > _MOST_TERMS:
                return {}
            if source := self.whole(part, left):
                sources[part] = source
            else:
                stack += [(arg, max(left - 1, 0)) for arg in part.args if arg not in seen]
                seen.update(part.args)
        return sources


def _staircase(values: np.ndarray, n: Term) -> Term | None:
    """values[n], as `start + slope * n + step * ((n + shift) // period)`."""
    if not (np.abs(values) <= EXACT_IN_FLOAT[1]).all() or (values % 1).any():
        return None
    start, changes = int(values[0]), np.diff(values.astype(np.int64))
    for slope in sorted(np.unique(changes)[:3].tolist(), key=lambda slope: (abs(slope), -slope)):
        places = np.flatnonzero(changes != slope) + 1
        if not places.size:
            return combine(start, ((n, slope),))
        first = int(places[0])
        period = int(places[1]) - first if places.size > 1 else max(first, len(values) - first)
        is_even = first <= period and np.array_equal(places, np.arange(first, len(values), period))
        if is_even and not np.ptp(changes[places - 1]):
            stairs = floor_divide(shifted(n, period - first), period)
            return combine(start, ((n, slope), (stairs, int(changes[first - 1]) - slope)))
    return None
