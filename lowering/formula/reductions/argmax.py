"""The index of a `best` state, in terms of `argmax` and plain reductions.

A seed such as (-1e30, -1) wins if no value beats it. It is dropped only where that cannot happen,
or cannot change the index.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from lowering.formula.core.linear import coefficient_of, combine, linear, minus
from lowering.formula.core.logic import all_of, any_of, less
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import bind, opened, reduction, substitute
from lowering.formula.core.scalar import apply, identity, join, select
from lowering.formula.core.terms import FALSE, TRUE, Const, Term, extent, located
from lowering.formula.floats.algebra import is_sentinel
from lowering.formula.floats.sentinels import is_above_sentinels, is_seed
from lowering.formula.indices.counting import is_never_empty
from lowering.formula.reductions import monoids

# WGSL has no literal for infinity, so kernels write the largest float, to a few digits.
_INFINITE = 3.3999e38


def best_index(combined: Term, simplify: Callable[[Term, Facts], Term], facts: Facts) -> Term:
    seeds = [entrant for entrant in monoids.entrants(combined) if monoids.is_seed(entrant)]
    rivals = monoids.rivals_in(combined)
    if not seeds or not rivals:
        return _unseeded_index(combined)
    seed, rest = (functools.reduce(functools.partial(join, "best"), x) for x in (seeds, rivals))
    floor, top = (simplify(monoids.greatest(x), facts) for x in (seed, rest))
    if is_seed(floor) and is_above_sentinels(top, facts):
        return _unseeded_index(rest)
    seed_index = simplify(_unseeded_index(seed), facts)
    first = simplify(monoids.over_states(rest, "min", "int", lambda _, index: index), facts)
    low, high = facts.bounds(minus(seed_index, first))
    if isinstance(floor, Const) and rest.op == "reduce" and rest.args[1].op == "tuple":
        axes, (guard, body) = opened(rest)
        if is_never_empty(axes, guard, facts):
            if low >= 0 and is_sentinel(floor) and floor.value <= -_INFINITE:
                return _unseeded_index(rest)
            if low == high == 0:  # all values up to the seed tie, and the first has its index
                raised = monoids.state(_at_least(body.args[0], floor), body.args[1])
                return _unseeded_index(reduction("best", axes, guard, raised))
    index = _unseeded_index(rest)
    wins_tie = simplify(less(index, seed_index, facts), facts) if high > 0 else FALSE
    beats, reaches = apply("lt", floor, top), apply("le", floor, top)
    wins = reaches if wins_tie is TRUE else any_of(beats, all_of(reaches, wins_tie))
    return select(wins, index, seed_index)


def _at_least(value: Term, floor: Term) -> Term:
    if value.op == "neg":  # an argmin
        return apply("neg", apply("min", value.args[0], apply("neg", floor)))
    return apply("max", value, floor)


def _unseeded_index(combined: Term) -> Term:
    if combined.op == "tuple":
        return combined.args[1]
    if (
        is_reduction(combined, "best")
        and len(combined.variables) == 1
        and combined.args[1].op == "tuple"
    ):
        (axis,), (guard, body) = opened(combined, fresh=True)
        value, index = body.args
        slope = coefficient_of(index, axis)
        is_plain = not any(axis in atom.free for atom in linear(index)[1] if atom is not axis)
        if slope and is_plain and value.is_data:
            if slope < 0:
                mirror = {axis: combine(extent(axis) - 1, ((axis, -1),))}
                guard, value, index = (substitute(t, mirror) for t in (guard, value, index))
            winner = located(bind("argmax", "first", (axis,), (guard, value)), value.span)
            return substitute(index, {axis: winner})
    top, nothing = monoids.greatest(combined), identity("min", "int")
    return monoids.over_states(
        combined, "min", "int", lambda value, index: select(apply("eq", value, top), index, nothing)
    )
