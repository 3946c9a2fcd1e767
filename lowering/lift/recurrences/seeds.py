"""Reductions that take their first value as it is: `if (k == 0 || v > best)`, or with a flag.

Such a loop is the same as one that starts from the operation's identity and needs no test.
"""

from __future__ import annotations

from dataclasses import replace

from grammar.frozen import frozen
from lowering.formula.core.logic import all_of, less, negate
from lowering.formula.core.rewrite import reduction, transform
from lowering.formula.core.scalar import apply, identity, select
from lowering.formula.core.terms import FALSE, ONE, TRUE, ZERO, Term, walk
from lowering.formula.indices.counting import interval
from lowering.lift.recurrences.slots import (
    Slot,
    assignment,
    before_and_after,
    mentions,
    only_where,
    slots_in,
)

_OPS = ("max", "min", "add", "mul")


@frozen
class Reseeded:
    """`twin` starts from an identity. `slot` is the same once a turn has `entered`."""

    slot: Slot
    twin: Slot
    entered: Term

    def restore(self) -> None:
        slot, twin, counter = self.slot, self.twin, self.slot.turn.counter
        if twin.after is None or twin.before is None:
            return

        def has_entered(guard: Term) -> Term:
            return reduction("or", (counter,), all_of(guard, self.entered), TRUE)

        earlier, ever = before_and_after(slot.turn, has_entered)
        slot.before = select(earlier, twin.before, slot.initial)
        slot.after = select(ever, twin.after, slot.initial)


def reseed(slots: list[Slot]) -> list[Reseeded]:
    """Take a test for the first turn out of the unsolved `slots`, if identities can replace it."""
    slots = [slot for slot in slots if slot.after is None]
    for is_first, entered, flag in _first_turn_tests(slots):
        users = [
            s
            for s in slots
            if s is not flag and _known(s.following, is_first, TRUE) is not s.following
        ]
        seeds = {s.term: seed for s in users if (seed := _seed(s, is_first, entered)) is not None}
        if seeds and all(_needs_no_test(slot, is_first, seeds) for slot in users):
            leaders = [slot for slot in users if slot.term in seeds]
            others = (slot for slot in slots if slot not in users and slot is not flag)
            if any(mentions(slot.following, term) for slot in others for term in seeds):
                continue
            twins = {
                slot: replace(slot, initial=seeds[slot.term], takes_first=True) for slot in leaders
            }
            renamed = {slot.term: twin.term for slot, twin in twins.items()}
            for user in (twins.get(slot, slot) for slot in users):
                user.following = transform(_known(user.following, is_first, FALSE), renamed.get)
            if flag:
                stays = all_of(is_first, negate(entered))
                flag.following = stays if is_first is flag.term else negate(stays)
            return [Reseeded(slot, twin, entered) for slot, twin in twins.items()]
    return []


def _first_turn_tests(slots: list[Slot]) -> list[tuple[Term, Term, Slot | None]]:
    """(a test that holds until a turn has `entered`, entered, the flag that holds the test)."""
    found: list[tuple[Term, Term, Slot | None]] = []
    for slot in slots[:1]:
        turns = interval(slot.turn.counter, slot.turn.guard)
        if turns and turns.first is ZERO:
            found.append((less(slot.turn.counter, ONE), TRUE, None))
    for slot in slots:
        if slot.initial.kind == "bool" and slot.initial.op == "const":
            test = slot.term if slot.initial is TRUE else negate(slot.term)
            stays = slot.following if slot.initial is TRUE else negate(slot.following)
            if _known(stays, test, FALSE) is FALSE:
                found.append((test, negate(_known(stays, test, TRUE)), slot))
        elif slot.initial.kind == "int" and (assigned := assignment(slot.following, slot.term)):
            when, value = assigned
            for test in _tests_on(slot, when):
                if (_at(test, slot, slot.initial), _at(test, slot, value)) == (TRUE, FALSE):
                    found.append((test, _known(when, test, TRUE), None))
    return [each for each in found if not slots_in(each[1], slots[0].turn)]


def _tests_on(slot: Slot, condition: Term) -> list[Term]:
    tests = (t for t in walk(condition) if t.op in ("ge0", "eq0") and mentions(t, slot.term))
    return [side for test in tests for side in (test, negate(test))]


def _at(test: Term, slot: Slot, value: Term) -> Term:
    return transform(test, {slot.term: value}.get)


def _known(term: Term, test: Term, outcome: Term) -> Term:
    return transform(term, {test: outcome, negate(test): negate(outcome)}.get)


def _seed(slot: Slot, is_first: Term, entered: Term) -> Term | None:
    """The identity from which the ordinary update gives what the first turn assigns."""
    assigned = assignment(_known(slot.following, is_first, TRUE), slot.term)
    if slot.initial.kind != "float" or assigned is None or assigned[0] is not entered:
        return None
    later = _known(slot.following, is_first, FALSE)
    for seed in (identity(op, "float") for op in _OPS):
        if only_where(_seeded(later, {slot.term: seed}), entered, seed) is assigned[1]:
            return seed
    return None


def _needs_no_test(slot: Slot, is_first: Term, seeds: dict[Term, Term]) -> bool:
    first, later = (_known(slot.following, is_first, outcome) for outcome in (TRUE, FALSE))
    reads_a_leader = any(mentions(first, term) for term in seeds if term is not slot.term)
    return not reads_a_leader and (
        slot.term in seeds or _seeded(first, seeds) is _seeded(later, seeds)
    )


def _seeded(term: Term, seeds: dict[Term, Term]) -> Term:
    """`term` with the seeds in place. Every value lies between the infinities."""
    lowest, highest = identity("max", "float"), identity("min", "float")

    def rule(part: Term) -> Term | None:
        if part.op not in ("lt", "le"):
            return seeds.get(part)
        left, right = (_seeded(arg, seeds) for arg in part.args)
        if left is lowest or right is highest:
            return TRUE
        return FALSE if left is highest or right is lowest else apply(part.op, left, right)

    return transform(term, lambda part: rule(part) if part.is_lazy else part)
