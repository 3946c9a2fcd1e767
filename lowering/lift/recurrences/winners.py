"""Values that a loop keeps whenever a running maximum or minimum is beaten: argmax and its kin."""

from __future__ import annotations

import enum
import functools

from grammar.frozen import frozen
from lowering.formula.core.index import WORD, wrap
from lowering.formula.core.linear import coefficient_of, minus, plus, scaled, shifted, stride_along
from lowering.formula.core.logic import all_of, any_of, less, negate, tests_of, without
from lowering.formula.core.nodes import Signed
from lowering.formula.core.ranges import Facts, bounds, conjuncts
from lowering.formula.core.rewrite import Substitution, reduction, transform
from lowering.formula.core.scalar import apply, identity, join, select, when_ordered
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Term, extent, located, variable, walk
from lowering.formula.reductions import monoids
from lowering.formula.reductions.contests import (
    Entrant,
    Flattener,
    as_states,
    is_winner,
    with_one_rank,
)
from lowering.lift.recurrences.slots import (
    Slot,
    as_reduction,
    assignment,
    before_and_after,
    last_written,
    only_where,
    reads_in,
    slots_in,
)

_MOST_PAIRED_TURNS = 64


class Tie(enum.Enum):
    """Which of equal values wins. The seed comes first, and has its own index."""

    FIRST = enum.auto()
    LAST = enum.auto()
    LOWEST_INDEX = enum.auto()
    HIGHEST_INDEX = enum.auto()


@frozen
class _Leader:
    """A running maximum or minimum, as one read of it sees it. `held` is what is compared."""

    op: str
    held: Term
    initial: Term
    change: Term
    takes_first: bool = False

    def key(self, value: Term) -> Term:
        """A value that is greater where `value` is better."""
        return value if self.op == "max" else monoids.reversed_order(value, like=self.held)


def solve_winner(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """`if (v > best) { best = v; kept = payload; }`"""
    turn = slot.turn
    assigned = assignment(slot.following, slot.term)
    if assigned is None or slots_in(assigned[1], turn):
        return False
    when, payload = assigned
    contest = tests_of(when, lambda test: slots_in(test, turn))
    entered, leaders = without(when, contest), _leaders(slot, contest, without(when, contest))
    if (implied := _implied_leader(slot, contest, entered, payload)) is not None:
        leaders = [implied]
    for leader in leaders:
        value = only_where(
            leader.change, _moving(entered, slot), identity(leader.op, leader.held.kind)
        )
        if value is not None and (tie := _tie_rule(contest, leader, value, slot, payload)):
            slot.settle(
                functools.partial(_winner, slot, leader, entered, value, payload, tie, facts)
            )
            if implied is None and extent(turn.counter) > _MOST_PAIRED_TURNS:
                # A winner for each turn would compare all pairs. It is the latest to take the lead.
                latest = functools.partial(last_written, turn, slot.initial, when, payload)
                slot.before = (
                    slot.before
                    if slot in slots_in(when, turn)
                    else before_and_after(turn, latest)[0]
                )
            return True
    return False


def solve_winner_of_many(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """The same with several such tests in a turn, as for the lanes of a vector."""
    turn, resolver = slot.turn, slot.turn.frozen()
    if slot.following.op != "select" and not is_winner(slot.following):
        return False
    for leader in _leaders(slot, slot.following, TRUE):
        if leader.held.kind != "float" or leader.takes_first:
            continue
        top = leader.key(apply(leader.op, leader.held, leader.change))
        entrants = Flattener(resolver).behind(top, slot.following, resolver.no_facts)
        held = [e for e in entrants if (e.value, e.payload) == (leader.key(leader.held), slot.term)]
        fresh = [entrant for entrant in entrants if entrant not in held]
        direction = _lead(held, fresh)
        if any_of(*(entrant.guard for entrant in held)) is not TRUE or not direction:
            continue
        if any(slots_in(t, turn) for e in fresh for t in (e.guard, e.value, e.payload)):
            continue
        order = scaled(shifted(turn.counter, 1), direction)
        seed = Entrant((), TRUE, leader.key(leader.initial), (ZERO,), slot.initial)
        if with_one_rank([seed, *(e.within((), TRUE, order) for e in fresh)]):
            slot.settle(functools.partial(_winner_of_many, turn.counter, order, seed, fresh))
            return True
    return False


def _lead(held: list[Entrant], fresh: list[Entrant]) -> int:
    """1 if what is held wins every tie with what is fresh, -1 if it loses every one, else 0."""
    ranks = [entrant.rank[0] for entrant in with_one_rank([*held, *fresh]) or ()]
    gaps = [bounds(minus(new, old)) for old in ranks[: len(held)] for new in ranks[len(held) :]]
    return all(low > 0 for low, _ in gaps) - all(high < 0 for _, high in gaps)


def _winner_of_many(
    counter: Term, order: Term, seed: Entrant, fresh: list[Entrant], guard: Term
) -> Term:
    ranked = with_one_rank([seed, *(e.within((counter,), guard, order) for e in fresh)])
    assert ranked is not None
    return monoids.part("pick", 2, as_states(ranked), seed.payload.kind)


def _moving(entered: Term, slot: Slot) -> Term:
    return tests_of(entered, lambda test: slot.turn.counter in test.free)


def _leaders(slot: Slot, contest: Term, entered: Term) -> list[_Leader]:
    """The extremes that `contest` reads, where the tests of `entered` that never change hold."""
    found, resolver = [], slot.turn.frozen()
    fixed = without(entered, _moving(entered, slot))
    for read, other in reads_in(contest, slot.turn).items():
        update = as_reduction(other.following, other.term) if other.op in ("max", "min") else None
        if update is None:
            continue
        change, initial = update.change, update.start(other.initial)
        nothing = identity(update.op, change.kind)
        if read is not other.term:  # a cell of memory, or the variable of an invocation
            place = Substitution(dict(zip(other.scope, read.args, strict=True)))
            known = resolver.no_facts.given(slot.turn.path, slot.turn.guard, fixed)
            change = resolver(place(select(other.turn.guard, change, nothing)), known)
            initial = place(initial)
        elif fixed is not TRUE:
            change = transform(change, dict.fromkeys(conjuncts(fixed), TRUE).get)
        found.append(_Leader(update.op, update.start(read), initial, change, other.takes_first))
    return found


def _implied_leader(slot: Slot, contest: Term, entered: Term, payload: Term) -> _Leader | None:
    """`if (x[i] > x[best]) { best = i; }` keeps the running maximum without a variable for it."""
    if contest.op not in ("lt", "le") or slots_in(contest, slot.turn) != [slot]:
        return None
    for op, (held, rival) in (("max", contest.args), ("min", contest.args[::-1])):
        seed = transform(held, {slot.term: slot.initial}.get)
        is_kept = transform(held, {slot.term: payload}.get) is rival
        if is_kept and slot.turn.counter not in seed.free:
            change = select(_moving(entered, slot), rival, identity(op, "float"))
            return _Leader(op, held, seed, change)
    return None


def _outcomes(contest: Term, leader: _Leader, value: Term) -> list[Term]:
    """What is left of `contest` if `value` is better than the leader, worse, and equal to it."""
    if value.kind == "int":
        gap = scaled(shifted(variable(2 * WORD), 1), 1 if leader.op == "max" else -1)
        leads = (minus(value, gap), plus(value, gap), value)
        return [transform(contest, {leader.held: lead}.get) for lead in leads]
    low, high = (leader.held, value) if leader.op == "max" else (value, leader.held)
    cases = ((low, high, False), (high, low, False), (low, high, True))
    return [when_ordered(contest, *case) for case in cases]


def _tie_rule(contest: Term, leader: _Leader, value: Term, slot: Slot, payload: Term) -> Tie | None:
    """None if `contest` is no test for a better value."""
    *decided, on_tie = _outcomes(contest, leader, value)
    if decided != [TRUE, FALSE]:
        return None
    if on_tie.op == "const":
        return Tie.LAST if on_tie is TRUE else Tie.FIRST
    if payload.kind != "int":
        return None
    test, new = _without_wraps(on_tie), _without_wraps(payload)
    if test in (less(new, slot.term), negate(less(slot.term, new))):
        return Tie.LOWEST_INDEX
    return (
        Tie.HIGHEST_INDEX if test in (less(slot.term, new), negate(less(new, slot.term))) else None
    )


def _without_wraps(test: Term) -> Term:
    return transform(test, lambda term: term.args[0] if term.op == "wrap" else None)


def _winner(
    slot: Slot,
    leader: _Leader,
    entered: Term,
    value: Term,
    payload: Term,
    tie: Tie,
    facts: Facts,
    guard: Term,
) -> Term:
    counter, span = slot.turn.counter, slot.turn.loop.span
    moving = _moving(entered, slot)
    guard, seed, value = all_of(guard, moving), leader.key(leader.initial), leader.key(value)
    direction = 1 if tie in (Tie.FIRST, Tie.LOWEST_INDEX) else -1

    def by_index(sign: int, seed_rank: Term, rank: Term) -> Term:
        best = reduction("best", (counter,), guard, monoids.state(value, rank))
        if not leader.takes_first:
            best = join("best", monoids.state(seed, seed_rank), best)
        return scaled(located(monoids.part("best", 1, best), span), sign)

    kept = None
    if tie in (Tie.LOWEST_INDEX, Tie.HIGHEST_INDEX):
        signed = _is_signed(slot)
        kept = by_index(
            direction, *(scaled(wrap(x, signed), direction) for x in (slot.initial, payload))
        )
    elif payload.kind == "int" and not payload.is_data and stride_along(payload, counter):
        sign = direction * (1 if coefficient_of(payload, counter) > 0 else -1)
        seed_rank, rank = scaled(slot.initial, sign), scaled(payload, sign)
        if tie is Tie.FIRST and seed.op == "const" and not seed_rank.is_data:
            seed_rank = monoids.ranked_before(seed_rank, rank, facts)
        low, high = facts.bounds(minus(rank, seed_rank))
        if leader.takes_first or (low >= 0 if tie is Tie.FIRST else high <= 0):
            kept = by_index(sign, seed_rank, rank)
    if kept is None:
        rank = scaled(shifted(counter, 1), direction)
        states = reduction("pick", (counter,), guard, monoids.state(value, rank, payload))
        if not leader.takes_first:
            states = join("pick", monoids.state(seed, ZERO, slot.initial), states)
        kept = located(monoids.part("pick", 2, states, payload.kind), span)
    has_entered = reduction("or", (counter,), guard, TRUE) if leader.takes_first else TRUE
    return select(all_of(without(entered, moving), has_entered), kept, slot.initial)


def _is_signed(slot: Slot) -> bool:
    """How the kernel compares the index that it keeps."""
    wraps = (t for t in walk(slot.following) if isinstance(t, Signed) and t.args == (slot.term,))
    return next((term.signed for term in wraps), False)
