"""Closed forms for the values that a loop carries from one turn to the next."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowering.formula import monoids
from lowering.formula.algebra import addends, is_sentinel, total
from lowering.formula.counting import interval
from lowering.formula.index import in_ring, lookup, modulo
from lowering.formula.linear import coefficient_of, linear, minus, plus, scaled, shifted
from lowering.formula.logic import all_of, any_of, at_least_zero, less, without
from lowering.formula.ranges import Facts, conjuncts
from lowering.formula.rewrite import Substitution, reduction, substitute, transform
from lowering.formula.scalar import apply, identity, join, select, update_of, when_ordered
from lowering.formula.terms import (
    FALSE,
    REAL_ZERO,
    TRUE,
    ZERO,
    Term,
    extent,
    located,
    node,
    variable,
    walk,
)
from lowering.lift.forcing import Forcer, NoClosedForm, Turn, lazy

_LONGEST_CYCLE = 4
_OPS = {
    "float": ("add", "max", "min", "mul"),
    "int": ("add", "max", "min", "mul", "bit_or", "bit_and", "bit_xor"),
    "bool": ("or", "and"),
}


@dataclass(eq=False)
class Slot:
    """One scalar that a loop carries. Its terms are over `scope`, which has the loop's counter.

    `before` is its value at the top of a turn, and `after` its value when the loop has ended.
    """

    turn: Turn
    scope: tuple[Term, ...]
    initial: Term
    following: Term = FALSE
    before: Term | None = None
    after: Term | None = None
    op: str = ""

    @functools.cached_property
    def term(self) -> Term:
        return lazy(self, self.scope, self.initial.kind)

    def resolve(self, args: Sequence[Term], forcer: Forcer, facts: Facts) -> Term | None:
        if forcer.is_frozen(self.turn):
            return None
        with forcer.inside(self) as is_cycle:
            if is_cycle or self.before is None:
                raise self.failure()
            return forcer(substitute(self.before, dict(zip(self.scope, args, strict=True))), facts)

    def failure(self) -> NoClosedForm:
        reason = "it carries a value from turn to turn that is no known reduction"
        return NoClosedForm(self.turn.loop, f"loop/{self.initial.kind}-recurrence", reason)

    def settle(self, closed: functools.partial[Term]) -> None:
        """`closed(guard)` is the value after the turns at which the guard holds."""
        counter, guard = self.turn.counter, self.turn.guard
        now = variable(extent(counter))
        self.after = closed(guard)
        self.before = substitute(closed(all_of(guard, less(counter, now))), {now: counter})


def slots_in(term: Term, turn: Turn) -> list[Slot]:
    found = (part.attr for part in walk(term, into=lambda part: part.is_lazy) if part.op == "lazy")
    return [slot for slot in found if isinstance(slot, Slot) and slot.turn is turn]


def mentions(term: Term, part: Term) -> bool:
    return any(found is part for found in walk(term, into=lambda found: found.is_data))


def change_of(following: Term, old: Term, op: str) -> Term | None:
    """`change` such that following == op(old, change), where `change` does not mention `old`."""
    change: Term | None
    if following.kind == "bool" and following is not old:
        others = [part for part in following.args if part is not old]
        is_update = following.op == op and len(others) < len(following.args)
        change = (all_of if op == "and" else any_of)(*others) if is_update else None
    elif following.op == "select" and not mentions(following.args[0], old):
        then, otherwise = (change_of(branch, old, op) for branch in following.args[1:])
        change = then and otherwise and select(following.args[0], then, otherwise)
    else:
        change = update_of(following, old, op)
    if change is None and op == "add" and following.op == "add" and mentions(following, old):
        offset, weights = addends(following)
        change = total(offset, weights) if weights.pop(old, 0) == 1 else None
    return None if change is None or mentions(change, old) else change


def as_reduction(following: Term, old: Term) -> tuple[str, Term] | None:
    for op in _OPS[following.kind]:
        if (change := change_of(following, old, op)) is not None:
            return op, change
    return None


def assignment(following: Term, old: Term) -> tuple[Term, Term] | None:
    """(when, value) such that following == select(when, value, old), where `value` is new."""
    if following is old:
        return FALSE, old
    if following.op == "select":
        condition = following.args[0]
        then, otherwise = (assignment(branch, old) for branch in following.args[1:])
        if then and otherwise:
            when = select(condition, then[0], otherwise[0])
            values = [value for test, value in (then, otherwise) if test is not FALSE]
            return when, select(condition, values[0], values[-1])
    if following.op == "lin" and coefficient_of(following, old) == 1:
        step = minus(following, old)  # how a guarded integer update is kept
        if step.op == "select":
            branches = (plus(old, branch) for branch in step.args[1:])
            return assignment(node("select", None, (step.args[0], *branches), "int"), old)
    return None if mentions(following, old) else (TRUE, following)


def reduced(turn: Turn, op: str, initial: Term, change: Term, guard: Term) -> Term:
    whole = located(reduction(op, (turn.counter,), guard, change), turn.loop.span)
    return located(join(op, initial, whole), turn.loop.span)


def last_written(turn: Turn, initial: Term, when: Term, value: Term, guard: Term) -> Term:
    counter, guard = turn.counter, all_of(guard, when)
    last = substitute(value, {counter: reduction("max", (counter,), guard, counter)})
    return select(reduction("or", (counter,), guard, TRUE), last, initial)


def solve(slots: list[Slot], facts: Facts) -> None:
    """Give each slot a closed form, if it has one. A slot may use those solved before it."""
    from lowering.lift.statistics import solve_moments, solve_rescaled_slot

    rules = (
        _solve_periodic,
        _solve_plainly,
        _solve_compensation,
        _solve_winner,
        solve_moments,
        solve_rescaled_slot,
        functools.partial(_solve_plainly, uses_prefixes=True),
    )
    while any(rule(slot, slots, facts) for rule in rules for slot in slots if slot.after is None):
        pass


def _is_known(term: Term, turn: Turn, uses_prefixes: bool) -> bool:
    slots = slots_in(term, turn)
    return all(
        slot.before is not None and (uses_prefixes or not slot.before.height) for slot in slots
    )


def _solve_plainly(
    slot: Slot, slots: list[Slot], facts: Facts, uses_prefixes: bool = False
) -> bool:
    """A reduction, or the last value assigned. One that needs a prefix of another is tried last."""
    turn, counter = slot.turn, slot.turn.counter
    if (found := as_reduction(slot.following, slot.term)) and _is_known(
        found[1], turn, uses_prefixes
    ):
        slot.op = found[0]
        slot.settle(functools.partial(reduced, turn, slot.op, slot.initial, found[1]))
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


def _cancels(term: Term, own: Term) -> bool:
    if term is own:
        return True
    if term.op == "select":
        return all(_cancels(branch, own) for branch in term.args[1:])
    offset, weights = addends(term)
    return not offset and (
        not weights or term not in weights and all(_cancels(t, own) for t in weights)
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


def _solve_winner(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """A value that is kept whenever a running maximum or minimum is beaten."""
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
        value = change.args[1] if change.op == "select" and change.args[0] is entered else change
        if select(entered, value, identity(leader.op, value.kind)) is not change:
            continue
        direction = _tie_rule(contest, leader, value, slot, payload)
        if direction:
            slot.settle(
                functools.partial(_winner, slot, leader, entered, value, payload, direction, facts)
            )
            return True
    return False


def _tie_rule(contest: Term, leader: Slot, value: Term, slot: Slot, payload: Term) -> int:
    """1 if the first of equal values wins, -1 if the last does, 0 for any other contest."""
    beaten, beating = (leader.term, value) if leader.op == "max" else (value, leader.term)
    if (when_ordered(contest, beaten, beating), when_ordered(contest, beating, beaten)) != (
        TRUE,
        FALSE,
    ):
        return 0
    on_tie = when_ordered(contest, beaten, beating, is_tie=True)
    if on_tie.op == "const":
        return -1 if on_tie is TRUE else 1
    # `index < best index` never holds for a later index, if they rise.
    rises = payload.kind == "int" and coefficient_of(payload, slot.turn.counter) > 0
    is_lower = rises and _without_wraps(on_tie) is less(payload, slot.term)
    return int(is_lower and is_sentinel(leader.initial, leader.op))


def _without_wraps(test: Term) -> Term:
    return transform(test, lambda term: term.args[0] if term.op == "wrap" else None)


def _winner(
    slot: Slot,
    leader: Slot,
    entered: Term,
    value: Term,
    payload: Term,
    direction: int,
    facts: Facts,
    guard: Term,
) -> Term:
    counter, guard = slot.turn.counter, all_of(guard, entered)
    seed = leader.initial
    if leader.op == "min":
        seed, value = apply("neg", seed), apply("neg", value)
    slope = coefficient_of(payload, counter) if payload.kind == "int" else 0
    is_index = slope != 0 and not any(
        counter in a.free for a in linear(payload)[1] if a is not counter
    )
    sign = direction * (1 if slope > 0 else -1) if is_index else direction
    rank = scaled(payload if is_index else counter, sign)
    best = reduction("best", (counter,), guard, monoids.state("best", value, rank))
    if is_index:
        seed_rank = scaled(slot.initial, sign)
        low, high = facts.bounds(minus(rank, seed_rank))
        if is_sentinel(seed) or (low >= 0 if direction > 0 else high <= 0):
            seeded = join("best", monoids.state("best", seed, seed_rank), best)
            return scaled(located(monoids.part("best", 1, seeded), slot.turn.loop.span), sign)
    winner = scaled(monoids.part("best", 1, best), sign)
    kept = winner if is_index else substitute(payload, {counter: winner})
    return select(
        apply("lt" if direction > 0 else "le", seed, monoids.greatest(best)), kept, slot.initial
    )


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
            cycle = np.array([int(state[slot.term].attr) for state in orbit[:-1]])
            values = (
                lookup(cycle, modulo(turns, len(cycle)))
                for turns in (turn.counter, select(span.rest, span.size, ZERO))
            )
            slot.before, slot.after = (
                less(ZERO, v) if slot.initial.kind == "bool" else v for v in values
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
