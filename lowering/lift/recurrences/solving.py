"""Finds a closed form for each value that a loop carries, trying the simplest rules first."""

from __future__ import annotations

import functools

import numpy as np

from lowering.formula.core.evaluate import fold
from lowering.formula.core.index import in_ring, lookup, modulo
from lowering.formula.core.linear import shifted
from lowering.formula.core.logic import all_of, at_least_zero, less
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import Substitution, transform
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import REAL_ZERO, TRUE, ZERO, Term
from lowering.formula.floats.algebra import addends
from lowering.formula.indices.counting import interval
from lowering.lift.lazy_loads import Turn
from lowering.lift.recurrences.insertion import solve_insertion
from lowering.lift.recurrences.moments import solve_moments
from lowering.lift.recurrences.rescaling import solve_rescaled_slot
from lowering.lift.recurrences.seeds import reseed
from lowering.lift.recurrences.slots import (
    Slot,
    as_reduction,
    assignment,
    last_written,
    reduced,
    slots_in,
    with_plain_extremes,
)
from lowering.lift.recurrences.winners import solve_winner, solve_winner_of_many

_LONGEST_CYCLE = 4


def solve(slots: list[Slot], facts: Facts) -> None:
    """Give each slot a closed form, if it has one. A slot may use those solved before it."""
    rules = (
        _solve_periodic,
        _solve_plainly,
        _solve_compensation,
        solve_winner,
        solve_winner_of_many,
        solve_insertion,
        solve_moments,
        solve_rescaled_slot,
        functools.partial(_solve_plainly, uses_prefixes=True),
    )
    for slot in slots:
        slot.following = with_plain_extremes(slot.following)
    reseeded = reseed(slots)
    twins = {each.slot: each.twin for each in reseeded}
    slots = [twins.get(slot, slot) for slot in slots]
    while any(rule(slot, slots, facts) for rule in rules for slot in slots if slot.after is None):
        pass
    for each in reseeded:
        each.restore()


def _solve_periodic(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """An integer that cycles through a few constants, such as the index of a double buffer."""
    turn = slot.turn
    group = list(dict.fromkeys([slot, *slots_in(slot.following, turn)]))
    span = interval(turn.counter, turn.guard)
    if slot.initial.kind == "float" or span is None or span.first is not ZERO:
        return False
    orbit = [{member.term: member.initial for member in group}]
    while all(value.op == "const" for value in orbit[-1].values()) and len(orbit) <= _LONGEST_CYCLE:
        following = (transform(member.following, orbit[-1].get) for member in group)
        orbit.append(
            {
                m.term: in_ring(v) if v.kind == "int" else v
                for m, v in zip(group, following, strict=True)
            }
        )
        if orbit[-1] == orbit[0]:
            cycle = np.array([int(fold(state[slot.term])) for state in orbit[:-1]])
            values = (
                lookup(cycle, modulo(turns, len(cycle)))
                for turns in (turn.counter, select(span.rest, span.size, ZERO))
            )
            slot.before, slot.after = (
                less(ZERO, v) if slot.initial.kind == "bool" else v for v in values
            )
            return True
    return False


def _solve_plainly(
    slot: Slot, slots: list[Slot], facts: Facts, uses_prefixes: bool = False
) -> bool:
    """A reduction, or the last value assigned. One that needs a prefix of another is tried last."""
    turn, counter = slot.turn, slot.turn.counter
    update = as_reduction(slot.following, slot.term)
    if update and _is_known(update.change, turn, uses_prefixes):
        slot.op = update.op
        slot.settle(functools.partial(reduced, turn, update, slot.initial))
        return True
    assigned = assignment(slot.following, slot.term)
    if (
        assigned is None
        or any(slots_in(assigned[0], turn))
        or not _is_known(assigned[1], turn, uses_prefixes)
    ):
        return False
    slot.settle(functools.partial(last_written, turn, slot.initial, *assigned))
    if assigned[0] is TRUE:  # such as a prefetched value
        earlier = Substitution({counter: shifted(counter, -1)})
        ran = all_of(at_least_zero(shifted(counter, -1)), earlier(turn.guard))
        slot.before = select(ran, earlier(assigned[1]), slot.initial)
    return True


def _is_known(term: Term, turn: Turn, uses_prefixes: bool) -> bool:
    slots = slots_in(term, turn)
    return all(
        slot.before is not None and (uses_prefixes or not slot.before.height) for slot in slots
    )


def _solve_compensation(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """Kahan's compensation is zero over the real numbers."""
    if slot.initial is not REAL_ZERO or not _cancels(slot.following, slot.term):
        return False
    slot.before = slot.after = REAL_ZERO
    for other in slots:
        other.following = transform(
            other.following, lambda t: REAL_ZERO if t is slot.term else None
        )
    return True


def _cancels(term: Term, own: Term) -> bool:
    if term is own:
        return True
    if term.op == "select":
        return all(_cancels(branch, own) for branch in term.args[1:])
    offset, weights = addends(term)
    return not offset and (
        not weights or term not in weights and all(_cancels(t, own) for t in weights)
    )
