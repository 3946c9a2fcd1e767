"""Keeps bytes that the kernel never reads out of a product of matrices.

In `sum{k | k < n} w[k] * v[k, d]` it is enough to zero `w` past `n`, but only if `v` is finite
there: a NaN in an unfilled row would spread. So each side is zeroed at the points that no term of
the sum uses. Under a causal mask every row is used by some query, and nothing is added.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.formula.core.index import lookup
from lowering.formula.core.linear import combine, linear, shifted, volume
from lowering.formula.core.logic import all_of, at_least_zero
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.rewrite import reduction
from lowering.formula.core.terms import REAL_ONE, TRUE, Operation, Term, by_age, node, walk
from lowering.formula.indices.counting import is_never_empty
from lowering.formula.indices.dimensions import dimensions
from lowering.formula.indices.tabulate import components, table_of
from lowering.formula.simplify import Simplifier

_MOST_POINTS = 1 << 26


def used_where(facts: Facts, guard: Term) -> Term:
    """A factor of 1, which says that a sum under `guard` matters only where `facts` hold."""
    related = [
        fact
        for fact in facts.ordered
        if not fact.free.isdisjoint(guard.free) or guard.is_data and not fact.free
    ]
    return node(Operation, (all_of(*related),), "context", "float") if related else REAL_ONE


def read_where(
    side: Term,
    own: Sequence[Term],
    missing: Sequence[Term],
    context: Sequence[Term],
    simplify: Simplifier,
) -> list[Term]:
    """Tests on the variables of `side` that hold wherever some term of the sum reads it.

    The side is zero already where its `own` tests fail. `missing` are the sum's other tests, and
    `context` those under which the sum is used.
    """
    variables = side.free.union(*(test.free for test in own))
    found = []
    for free, tests in components([*missing, *context], variables):
        if not any(test in missing for test in tests):
            continue
        guard, others = all_of(*tests), by_age(free)
        if (by_cell := _cells_read(side, own, guard)) is not None:
            found.append(by_cell)
        elif not others or not is_never_empty(others, guard, simplify.no_facts.given(*own)):
            found.append(
                simplify.condition(reduction("or", others, guard, TRUE), simplify.no_facts)
            )
    return [test for test in found if test is not TRUE]


def _cells_read(side: Term, own: Sequence[Term], guard: Term) -> Term | None:
    """For a window, whose points share cells: whether any point under `guard` reads the cell."""
    loads = [t for t in walk(side) if t.op == "load" and not t.free.isdisjoint(guard.free)]
    if len(loads) != 1 or guard.is_data or loads[0].args[0].is_data:
        return None
    padding = all_of(*(test for test in own if not test.is_data))
    found = dimensions(linear(loads[0].args[0])[1], Facts().given(padding))
    found = [d for d in found if not d.index.free.isdisjoint(guard.free)]
    if all(d.index.op == "var" for d in found):
        return None
    unit = np.gcd.reduce([d.unit for d in found])
    cell = combine(0, ((d.index, d.unit // int(unit)) for d in found))
    inside = all_of(*(t for t in own if not t.is_data and t.free <= cell.free))
    axes, (low, high) = by_age(cell.free | guard.free), bounds(cell)
    if max(volume(axes), high - low) > _MOST_POINTS:
        return None
    cells, is_inside = table_of(shifted(cell, -low), axes), table_of(inside, axes)
    marks = np.zeros(high - low + 1, np.int8)
    marks[cells[is_inside]] = -1
    marks[cells[is_inside & table_of(guard, axes)]] = 0
    return (
        at_least_zero(lookup(marks.astype(np.int64), shifted(cell, -low))) if marks.any() else TRUE
    )
