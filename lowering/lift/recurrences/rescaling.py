"""Sums that are kept relative to a running maximum, as the online softmax keeps them.

A turn is evaluated at random points, and so is recognised however it is spelled. That is a test of
an identity between smooth functions, so a turn that compares its state with any threshold other
than zero or a sentinel is left alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.formula.algebra import addends, factors, is_sentinel, product
from lowering.formula.evaluate import Evaluator
from lowering.formula.logic import all_of, negate
from lowering.formula.ranges import Facts, conjuncts
from lowering.formula.rewrite import reduction, substitute, transform
from lowering.formula.scalar import apply, select, subtract
from lowering.formula.tabulate import witness
from lowering.formula.terms import (
    BINDERS,
    FALSE,
    REAL_ZERO,
    TRUE,
    Term,
    by_age,
    extent,
    unknown,
    walk,
)
from lowering.lift.forcing import Forcer, Turn
from lowering.lift.recurrences.slots import (
    Slot,
    Update,
    as_reduction,
    assignment,
    last_written,
    mentions,
    reduced,
    slots_in,
)

_POINTS = 32
_CELLS = 8191  # a prime, so that no stride meets the same few values
_RESCALED = "rescaled sum"
_TESTS = ("lt", "le", "eq", "ge0", "eq0")


def solve_rescaled_slot(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    turn = slot.turn
    if slot.initial.kind != "float":
        return False
    forcer = turn.frozen()
    inside = forcer.no_facts.given(*facts.ordered, turn.guard)
    following = forcer(slot.following, inside)
    own = forcer(slot.term, inside)
    if (update := as_reduction(following, own)) and not slots_in(update.change, turn):
        slot.op, slot.following = update.op, transform(following, {own: slot.term}.get)
        slot.settle(functools.partial(reduced, turn, update, slot.initial))
        return True
    slot.after = rescaled_sum(turn, own, following, slot.initial, forcer, inside)
    slot.op = _RESCALED if slot.after else ""
    return slot.after is not None


def solve_cell(
    turn: Turn, old: Term, following: Term, initial: Term, forcer: Forcer, facts: Facts
) -> Term | None:
    """The closed form of one cell of an array that a loop carries."""
    if update := as_reduction(following, old):
        return reduced(turn, update, initial, turn.guard)
    if (assigned := assignment(following, old)) and not mentions(assigned[0], old):
        return last_written(turn, initial, *assigned, turn.guard)
    return (
        rescaled_sum(turn, old, following, initial, forcer, facts) if old.kind == "float" else None
    )


def rescaled_sum(
    turn: Turn, old: Term, following: Term, initial: Term, forcer: Forcer, facts: Facts
) -> Term | None:
    """A sum that is kept relative to a running maximum m: each turn scales it by exp(m - m')."""
    for test in _ownership_tests(turn, following):
        if forcer(following, facts.given(negate(test))) is old:
            owned = facts.given(test)
            inner = rescaled_sum(turn, old, forcer(following, owned), initial, forcer, owned)
            return inner and select(test, inner, initial)
    if (mean := _weighted_mean(turn, old, following, initial, forcer, facts)) is not None:
        return mean
    return _relative_sum(turn, old, following, following, initial, forcer, facts)


def _weighted_mean(
    turn: Turn, old: Term, following: Term, initial: Term, forcer: Forcer, facts: Facts
) -> Term | None:
    """Such a sum over another, divided anew at every turn. Times that other, it is such a sum."""
    totals = [t for t in _carried_in(following, turn) if t is not old and t.attr.op == _RESCALED]
    if len(totals) != 1 or (total := totals[0]).attr.initial is not REAL_ZERO:
        return None
    next_total, last_total = (
        _as_read(total, term, forcer, facts) for term in (total.attr.following, total.attr.after)
    )
    fresh = _times(transform(following, {old: REAL_ZERO}.get), next_total)
    if fresh is None or mentions(fresh, total) or turn.counter in last_total.free:
        return None
    # The total's value must cancel, so any positive function of the old sum can stand for it.
    some_total = apply("exp", old)
    step = apply("mul", following, next_total)
    step = transform(step, {old: apply("divide", old, some_total), total: some_total}.get)
    weighted = _relative_sum(turn, old, step, fresh, REAL_ZERO, forcer, facts)
    has_run = reduction("or", (turn.counter,), turn.guard, TRUE)
    return weighted and select(has_run, apply("divide", weighted, last_total), initial)


def _times(term: Term, divisor: Term) -> Term | None:
    """`term` * `divisor`, if each of its addends is divided by that."""
    offset, weights = addends(term)
    result = REAL_ZERO
    for addend, weight in weights.items():
        coefficient, above, below = factors(addend)
        if offset or divisor not in below:
            return None
        below.remove(divisor)
        result = apply("add", result, product(weight * coefficient, above, below))
    return result


def _carried_in(term: Term, turn: Turn) -> list[Term]:
    return [t for t in walk(term) if t.op == "lazy" and t.attr in slots_in(t, turn)]


def _as_read(read: Term, term: Term, forcer: Forcer, facts: Facts) -> Term:
    """A term of some slot, for the invocation and the turn at which `read` reads that slot."""
    return forcer(substitute(term, dict(zip(read.attr.scope, read.args, strict=True))), facts)


def _relative_sum(
    turn: Turn, old: Term, following: Term, fresh: Term, initial: Term, forcer: Forcer, facts: Facts
) -> Term | None:
    """`fresh` is `following`, or any term that equals it where `old` is zero."""
    peaks = [t for t in _carried_in(following, turn) if t is not old]
    if not peaks or any(peak.attr is not peaks[0].attr or peak.attr.op != "max" for peak in peaks):
        return None
    leader: Slot = peaks[0].attr

    assert leader.after is not None
    finals = {_as_read(peak, leader.after, forcer, facts) for peak in peaks}
    if len(finals) > 1 or turn.counter in (final := finals.pop()).free:
        return None
    peak, top = unknown("float"), unknown("float")

    def with_state(term: Term, values: dict[Term, Term]) -> Term:
        return transform(
            term, lambda t: values.get(peak if t.op == "lazy" and t.attr is leader else t)
        )

    step = with_state(following, {peak: peak})
    raised = with_state(_as_read(peaks[0], leader.following, forcer, facts), {peak: peak})
    contribution = _at_the_top(with_state(fresh, {old: REAL_ZERO, peak: top}), top)
    if not _has_no_threshold(step, (old, peak)):
        return None
    rate = _rescaling_rate(step, raised, contribution, (old, peak, top), facts)
    if rate is None:
        return None
    gap = product(rate, (subtract(_as_read(peaks[0], leader.initial, forcer, facts), final),))
    start = apply("mul", initial, apply("exp", gap))
    return reduced(turn, Update("add", with_state(contribution, {top: final})), start, turn.guard)


def _at_the_top(term: Term, top: Term) -> Term:
    """Simplify for a `top` that no value exceeds."""

    def rule(part: Term) -> Term | None:
        if not part.is_data:
            return part
        if part.op not in ("max", "lt", "le", "eq", "add"):
            return None
        left, right = (_at_the_top(arg, top) for arg in part.args)
        if part.op == "add":
            return (
                REAL_ZERO
                if left is top and right is apply("neg", top)
                else apply("add", left, right)
            )
        if top not in (left, right):
            return apply(part.op, left, right)
        other = right if left is top else left
        if part.op == "max":
            return top
        if is_sentinel(other):  # a test for a row that is masked all along
            is_live = apply("lt", other, top)
            return is_live if part.op != "eq" and right is top else negate(is_live)
        if (part.op, left) == ("lt", top) or (part.op, right) == ("le", top):
            return FALSE if part.op == "lt" else TRUE
        return apply(part.op, left, right)

    return transform(term, rule)


@functools.cache
def _random_cells() -> np.ndarray:
    return np.random.default_rng(3).random(_CELLS)


def _noise(sources: dict[object, int], term: Term, args: Sequence[Any]) -> Any:
    """A repeatable random value for each cell of each array. `sources` numbers the arrays."""
    source = term.attr.array if term.op == "load" else term.attr
    mixed: Any = sources.setdefault(source, len(sources))
    for arg in args:
        mixed = mixed * 1_000_003 + np.asarray(arg, np.int64)
    noise = _random_cells().take(mixed % _CELLS)
    if term.kind != "int":
        return noise - 0.5 if term.kind == "float" else noise < 0.5
    low, high = (term.attr.array.limits if term.op == "load" else None) or (0, 7)
    return (low + noise * (high - low + 1)).astype(np.int64)


def _points(step: Term, raised: Term, facts: Facts) -> dict[Term, np.ndarray]:
    """Random points where `facts` hold, and one on each side of each index test."""
    random = np.random.default_rng(0)
    known = all_of(*(fact for fact in facts.ordered if not fact.is_data))
    axes = by_age(step.free | raised.free | known.free)
    many = {axis: (random.random(1 << 12) ** 3 * extent(axis)).astype(np.int64) for axis in axes}
    valid = np.flatnonzero(np.broadcast_to(Evaluator(many)(known), 1 << 12))[:_POINTS]
    selects = (t for t in walk(step, into=lambda t: t.op not in BINDERS) if t.op == "select")
    tests = [t.args[0] for t in selects if t.is_data and not t.args[0].is_data]
    sides = [witness(all_of(known, side)) for test in tests for side in (test, negate(test))]
    rare = [point for point in sides if point is not None]
    return {
        axis: np.array([*values[valid], *(point.get(axis, 0) for point in rare)], np.int64)
        for axis, values in many.items()
    }


def _rescaling_rate(
    step: Term, raised: Term, contribution: Term, state: Sequence[Term], facts: Facts
) -> float | None:
    """c, if step * exp(c(m' - top)) == old * exp(c(m - top)) + contribution at random points."""
    old, peak, top = state
    random, points = np.random.default_rng(1), _points(step, raised, facts)
    count = max(map(len, points.values()), default=_POINTS)
    peaks, olds = random.normal(size=count) * 2 - 1, random.random(count) + 0.5
    noise, tosses = functools.partial(_noise, {}), _coin_tosses(step, state, count)

    # Twice the old value goes along in a second row, to show what a turn multiplies it by.
    given = {**points, **tosses, old: np.stack([olds, 2 * olds]), peak: peaks}
    evaluate = Evaluator(given, noise, np.float64)
    new_peaks = np.broadcast_to(evaluate(raised), (2, count))[0]
    moved = new_peaks > peaks + 1e-3
    if not moved.any():
        return None
    once, twice = np.broadcast_to(evaluate(step), (2, count))
    tops = new_peaks + random.random(count)
    fresh = Evaluator({**given, old: olds, top: tops}, noise, np.float64)(contribution)
    with np.errstate(all="ignore"):
        rate = float(np.median((np.log((twice - once) / olds) / (peaks - new_peaks))[moved]))
        got = once * np.exp(rate * (new_peaks - tops))
        expected = olds * np.exp(rate * (peaks - tops)) + fresh
    agrees = 0 < rate < math.inf and np.allclose(got, expected, 1e-7, 1e-9)
    return float(np.float32(rate)) if agrees else None


def _ownership_tests(turn: Turn, following: Term) -> list[Term]:
    """Tests that are the same in every turn, and may say whether this sum is kept at all."""
    reached = walk(following, into=lambda part: part.op in ("select", "add", "mul"))
    conditions = [part.args[0] for part in reached if part.op == "select"]
    tests = (test for c in conditions for test in (*conjuncts(c), *conjuncts(negate(c))))
    return [t for t in dict.fromkeys(tests) if turn.counter not in t.free and not t.is_lazy]


def _has_no_threshold(term: Term, state: Sequence[Term]) -> bool:
    for part in walk(term, into=lambda part: part.is_data):
        if part.op in ("lt", "le", "eq", "min", "max") and part.args[0].kind == "float":
            gap = abs(addends(subtract(*part.args))[0])
            if 0 < gap < 1e29 and any(mentions(part, x) for x in state):
                return False
    return True


def _coin_tosses(step: Term, state: Sequence[Term], count: int) -> dict[Term, np.ndarray]:
    """An outcome for each test on data alone, which random data might never or always pass."""
    random, tosses = np.random.default_rng(2), dict[Term, np.ndarray]()
    for test in walk(step, into=lambda term: term.is_data and term.op not in BINDERS):
        is_open = test.is_data and test.op in _TESTS and test not in tosses
        if is_open and not any(mentions(test, term) for term in state):
            tosses[test] = random.random(count) < 0.5
            tosses[negate(test)] = ~tosses[test]
    return tosses
