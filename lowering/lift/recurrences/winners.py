"""Values that a loop keeps whenever a running maximum or minimum is beaten: argmax and its kin."""

from __future__ import annotations

import enum
import functools

from lowering.formula.core.linear import coefficient_of, linear, minus, scaled
from lowering.formula.core.logic import all_of, less, negate, without
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import reduction, substitute, transform
from lowering.formula.core.scalar import apply, identity, join, select, when_ordered
from lowering.formula.core.terms import FALSE, TRUE, Term, located
from lowering.formula.reductions import monoids
from lowering.lift.recurrences.slots import (
    Slot,
    assignment,
    change_of,
    mentions,
    only_where,
    slots_in,
)


class Tie(enum.Enum):
    """Which of equal values wins. The seed comes first, and has its own index."""

    FIRST = enum.auto()
    LAST = enum.auto()
    LOWEST_INDEX = enum.auto()


def solve_winner(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    turn = slot.turn
    assigned = assignment(slot.following, slot.term)
    if assigned is None or slots_in(assigned[1], turn):
        return False
    when, payload = assigned
    if (leader := _implied_leader(slot, when, payload)) is not None:
        slots = [leader]
        when = apply(
            when.op, *(leader.term if mentions(arg, slot.term) else arg for arg in when.args)
        )
    for leader in (o for o in slots if o.op in ("max", "min") and o.initial.kind == "float"):
        contest = all_of(*(test for test in conjuncts(when) if slots_in(test, turn)))
        entered = without(when, contest)
        change = change_of(leader.following, leader.term, leader.op)
        assert change is not None
        if (value := only_where(change, entered, identity(leader.op, "float"))) is None:
            continue
        if tie := _tie_rule(contest, leader, value, slot, payload):
            slot.settle(
                functools.partial(_winner, slot, leader, entered, value, payload, tie, facts)
            )
            return True
    return False


def _implied_leader(slot: Slot, when: Term, payload: Term) -> Slot | None:
    """`if (x[i] > x[best]) { best = i; }` keeps the running maximum without a variable for it."""
    if when.op not in ("lt", "le") or slots_in(when, slot.turn) != [slot]:
        return None
    for op, (held, rival) in (("max", when.args), ("min", when.args[::-1])):
        seed = transform(held, {slot.term: slot.initial}.get)
        if (
            transform(held, {slot.term: payload}.get) is rival
            and slot.turn.counter not in seed.free
        ):
            leader = Slot(slot.turn, slot.scope, seed, op=op)
            leader.following = apply(op, leader.term, rival)
            return leader
    return None


def _tie_rule(contest: Term, leader: Slot, value: Term, slot: Slot, payload: Term) -> Tie | None:
    """None if `contest` is no test for a better value."""
    beaten, beating = (leader.term, value) if leader.op == "max" else (value, leader.term)
    if (when_ordered(contest, beaten, beating), when_ordered(contest, beating, beaten)) != (
        TRUE,
        FALSE,
    ):
        return None
    on_tie = when_ordered(contest, beaten, beating, is_tie=True)
    if on_tie.op == "const":
        return Tie.LAST if on_tie is TRUE else Tie.FIRST
    # `index < best index` never holds for a later index, if they rise.
    rises = payload.kind == "int" and coefficient_of(payload, slot.turn.counter) > 0
    lower = (less(payload, slot.term), negate(less(slot.term, payload)))
    is_lower = rises and _without_wraps(on_tie) in lower
    return Tie.LOWEST_INDEX if is_lower and _is_index(payload, slot.turn.counter) else None


def _is_index(payload: Term, counter: Term) -> bool:
    if payload.kind != "int" or not coefficient_of(payload, counter):
        return False
    return not any(counter in atom.free for atom in linear(payload)[1] if atom is not counter)


def _without_wraps(test: Term) -> Term:
    return transform(test, lambda term: term.args[0] if term.op == "wrap" else None)


def _winner(
    slot: Slot,
    leader: Slot,
    entered: Term,
    value: Term,
    payload: Term,
    tie: Tie,
    facts: Facts,
    guard: Term,
) -> Term:
    counter, guard = slot.turn.counter, all_of(guard, entered)
    seed = leader.initial
    if leader.op == "min":
        seed, value = apply("neg", seed), apply("neg", value)
    is_index, direction = _is_index(payload, counter), -1 if tie is Tie.LAST else 1
    sign = direction * (1 if not is_index or coefficient_of(payload, counter) > 0 else -1)
    rank = scaled(payload if is_index else counter, sign)
    best = reduction("best", (counter,), guard, monoids.state(value, rank))
    if is_index and not leader.takes_first:
        seed_rank = scaled(slot.initial, sign)
        if tie is Tie.FIRST and seed.op == "const":
            seed_rank = monoids.ranked_before(seed_rank, rank, facts)
        low, high = facts.bounds(minus(rank, seed_rank))
        if {Tie.FIRST: low >= 0, Tie.LAST: high <= 0, Tie.LOWEST_INDEX: True}[tie]:
            seeded = join("best", monoids.state(seed, seed_rank), best)
            return scaled(located(monoids.part("best", 1, seeded), slot.turn.loop.span), sign)
    winner = scaled(monoids.part("best", 1, best), sign)
    kept = winner if is_index else substitute(payload, {counter: winner})
    if leader.takes_first:
        return select(reduction("or", (counter,), guard, TRUE), kept, slot.initial)
    return select(
        apply("lt" if direction > 0 else "le", seed, monoids.greatest(best)), kept, slot.initial
    )
