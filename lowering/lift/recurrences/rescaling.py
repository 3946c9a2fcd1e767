"""Running statistics, recognised by what a turn computes rather than by how it is spelled.

A turn is evaluated at random points and compared with Welford's update, or with the online
softmax. That is a test of an identity between smooth functions, so a turn that compares its state
with any threshold other than zero or a sentinel is left alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.formula.algebra import is_sentinel, product
from lowering.formula.evaluate import Evaluator
from lowering.formula.logic import all_of, negate
from lowering.formula.ranges import Facts, conjuncts
from lowering.formula.rewrite import substitute, transform
from lowering.formula.scalar import apply, select, subtract
from lowering.formula.terms import (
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
    as_reduction,
    assignment,
    has_no_threshold,
    last_written,
    mentions,
    reduced,
    slots_in,
)

_POINTS = 24


def solve_rescaled_slot(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    turn = slot.turn
    if slot.initial.kind != "float":
        return False
    forcer = turn.frozen()
    inside = forcer.no_facts.given(*facts.ordered, turn.guard)
    following = forcer(slot.following, inside)
    own = forcer(slot.term, inside)
    if (found := as_reduction(following, own)) and not slots_in(found[1], turn):
        slot.op, slot.following = (
            found[0],
            transform(following, lambda t: slot.term if t is own else None),
        )
        slot.settle(functools.partial(reduced, turn, slot.op, slot.initial, found[1]))
        return True
    slot.after = rescaled_sum(turn, own, following, slot.initial, forcer, inside)
    return slot.after is not None


def solve_cell(
    turn: Turn, old: Term, following: Term, initial: Term, forcer: Forcer, facts: Facts
) -> Term | None:
    """The closed form of one cell of an array that a loop carries."""
    if found := as_reduction(following, old):
        return reduced(turn, found[0], initial, found[1], turn.guard)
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
    peaks = [
        t
        for t in walk(following)
        if t.op == "lazy" and t is not old and t.attr in slots_in(t, turn)
    ]
    if not peaks or any(peak.attr is not peaks[0].attr or peak.attr.op != "max" for peak in peaks):
        return None
    leader: Slot = peaks[0].attr

    def at(term: Term, peak: Term) -> Term:
        return forcer(substitute(term, dict(zip(leader.scope, peak.args, strict=True))), facts)

    assert leader.after is not None
    finals = {at(leader.after, peak) for peak in peaks}
    if len(finals) > 1 or turn.counter in (final := finals.pop()).free:
        return None
    peak, top = unknown("float"), unknown("float")

    def with_state(term: Term, values: dict[Term, Term]) -> Term:
        return transform(
            term, lambda t: values.get(peak if t.op == "lazy" and t.attr is leader else t)
        )

    step = with_state(following, {peak: peak})
    raised = with_state(at(leader.following, peaks[0]), {peak: peak})
    contribution = _at_the_top(with_state(step, {old: REAL_ZERO, peak: top}), top)
    if not has_no_threshold(step, (old, peak)):
        return None
    rate = _rescaling_rate(step, raised, contribution, (old, peak, top), facts)
    if rate is None:
        return None
    gap = product(rate, (subtract(at(leader.initial, peaks[0]), final),))
    start = apply("mul", initial, apply("exp", gap))
    return reduced(turn, "add", start, with_state(contribution, {top: final}), turn.guard)


def _at_the_top(term: Term, top: Term) -> Term:
    """Simplify for a `top` that no value exceeds, and that is no sentinel."""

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
        if is_sentinel(other):
            return TRUE if part.op != "eq" and right is top else FALSE
        if (part.op, left) == ("lt", top) or (part.op, right) == ("le", top):
            return FALSE if part.op == "lt" else TRUE
        return apply(part.op, left, right)

    return transform(term, rule)


def _noise(term: Term, args: Sequence[Any]) -> Any:
    """A repeatable random value for each cell of each array."""
    source = term.attr.array if term.op == "load" else term.attr
    mixed: Any = np.float64(sum(map(ord, getattr(source, "name", ""))) + len(args))
    for number, arg in enumerate(args):
        mixed = mixed + np.asarray(arg) % 9973 * math.sqrt(2 + number)
    noise = np.sin(mixed * 12.9898) * 437.585 % 1
    if term.kind == "float":
        return noise - 0.5
    limits = (term.attr.array.limits if term.op == "load" else None) or (0, 7)
    return (
        (limits[0] + noise * (limits[1] - limits[0] + 1)).astype(np.int64)
        if term.kind == "int"
        else noise < 0.5
    )


def _rescaling_rate(
    step: Term, raised: Term, contribution: Term, state: Sequence[Term], facts: Facts
) -> float | None:
    """c, if step * exp(c(m' - top)) == old * exp(c(m - top)) + contribution at random points."""
    old, peak, top = state
    random = np.random.default_rng(0)
    known = all_of(*(fact for fact in facts.ordered if not fact.is_data))
    axes = by_age(step.free | raised.free | known.free)
    many = {axis: (random.random(1 << 12) ** 3 * extent(axis)).astype(np.int64) for axis in axes}
    valid = np.flatnonzero(np.broadcast_to(Evaluator(many)(known), 1 << 12))[:_POINTS]
    points = {axis: values[valid] for axis, values in many.items()}
    peaks, olds = random.normal(size=len(valid)) * 2 - 1, random.random(len(valid)) + 0.5

    def value(term: Term, old_value: Any, top_value: Any = 0.0) -> np.ndarray:
        given = {**points, old: old_value, peak: peaks, top: top_value}
        return np.broadcast_to(Evaluator(given, _noise, np.float64)(term), peaks.shape)

    new_peaks = value(raised, olds)
    moved = new_peaks > peaks + 1e-3
    if not moved.any():
        return None
    with np.errstate(all="ignore"):
        shrink = (value(step, 2 * olds) - value(step, olds)) / olds
        rate = float(np.median(np.log(shrink[moved]) / (peaks - new_peaks)[moved]))
        tops = new_peaks + random.random(len(valid))
        got = value(step, olds) * np.exp(rate * (new_peaks - tops))
        expected = olds * np.exp(rate * (peaks - tops)) + value(contribution, olds, tops)
    return float(np.float32(rate)) if rate > 0 and np.allclose(got, expected, 1e-7, 1e-9) else None


def _ownership_tests(turn: Turn, following: Term) -> list[Term]:
    """Tests that are the same in every turn, and may say whether this sum is kept at all."""
    reached = walk(following, into=lambda part: part.op in ("select", "add", "mul"))
    conditions = [part.args[0] for part in reached if part.op == "select"]
    tests = (test for c in conditions for test in (*conjuncts(c), *conjuncts(negate(c))))
    return [t for t in dict.fromkeys(tests) if turn.counter not in t.free and not t.is_lazy]
