"""Reductions over a variable that only its guard mentions have closed forms."""

from __future__ import annotations

from grammar.frozen import frozen
from lowering.formula.core.index import extreme, floor_divide
from lowering.formula.core.linear import minus, scaled, shifted, stride_along, volume, without_atom
from lowering.formula.core.logic import all_of, at_least_zero
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.scalar import join_all
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Term, by_age, extent, integer
from lowering.formula.indices.tabulate import MOST_POINTS, decided, table_of


@frozen
class Interval:
    """A guard is `first <= axis <= last`, and `rest`, which does not mention the axis."""

    lows: list[Term]
    highs: list[Term]
    rest: Term

    @property
    def first(self) -> Term:
        return join_all("max", self.lows)

    @property
    def last(self) -> Term:
        return join_all("min", self.highs)

    @property
    def size(self) -> Term:
        return extreme("max", shifted(minus(self.last, self.first), 1), ZERO)

    @property
    def is_occupied(self) -> Term:
        return all_of(
            *(at_least_zero(minus(high, low)) for high in self.highs for low in self.lows)
        )


def interval(axis: Term, guard: Term) -> Interval | None:
    lows, highs, rest = [ZERO], [integer(extent(axis) - 1)], []
    for test in conjuncts(guard):
        if axis not in test.free:
            rest.append(test)
            continue
        if test.op != "ge0" or not (k := stride_along(test.args[0], axis)):
            return None
        reach = floor_divide(without_atom(test.args[0], axis), abs(k))
        (lows if k > 0 else highs).append(scaled(reach, -1) if k > 0 else reach)
    return Interval(lows, highs, all_of(*rest))


def is_never_empty(axes: list[Term], guard: Term, facts: Facts) -> bool:
    """Is there, wherever `facts` hold, a point of `axes` where `guard` does?"""
    remaining = []
    for axis in axes:
        if found := interval(axis, guard):
            guard = all_of(found.rest, found.is_occupied)
        else:
            remaining.append(axis)
    if guard is FALSE:
        return False
    tests = [t for t in conjuncts(guard) if t.op != "ge0" or facts.bounds(t.args[0])[0] < 0]
    if not remaining:
        return all(test in facts.items or decided(test, facts) is TRUE for test in tests)
    guard = all_of(*tests)
    others = by_age(guard.free.difference(remaining))
    if guard.is_data or volume((*others, *remaining)) > MOST_POINTS:
        return False
    return bool(table_of(guard, (*others, *remaining)).reshape(volume(others), -1).any(1).all())
