"""Welford's running mean and variance, recognised by running a few turns on random values."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lowering.formula import monoids
from lowering.formula.algebra import addends
from lowering.formula.counting import interval
from lowering.formula.evaluate import Evaluator, fold
from lowering.formula.linear import linear
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import reduction
from lowering.formula.scalar import apply
from lowering.formula.terms import REAL_ONE, REAL_ZERO, ZERO, Term, walk
from lowering.lift.forcing import Turn
from lowering.lift.recurrences.slots import Slot, mentions, slots_in

_WELFORD_TURNS = 5
_COUNTING = ("const", "var", "lazy", "lin", "wrap", "to_float", "add")
_SMOOTH = (*_COUNTING, "mul", "neg", "divide", "select", "and", "or", "not")


def _samples(term: Term, turn: Turn) -> list[Term]:
    """The largest parts of `term` that are data and do not depend on the loop's state."""
    inner = functools.cache(lambda part: bool(slots_in(part, turn)))
    reached = walk(term, into=lambda part: inner(part) and part.op != "lazy")
    return [part for part in reached if part.is_data and part.kind == "float" and not inner(part)]


def solve_moments(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """Welford's running mean, and its sum of squared deviations or its variance."""
    turn, group = slot.turn, _needed_by(slot)
    if slot.initial is not REAL_ZERO or any(s.initial not in (ZERO, REAL_ZERO) for s in group):
        return False
    samples = list(dict.fromkeys(x for member in group for x in _samples(member.following, turn)))
    if len(samples) != 1 or not all(_is_the_same_every_turn(m, samples[0], group) for m in group):
        return False
    values = np.random.default_rng(0).normal(size=_WELFORD_TURNS)
    try:
        result = _after(values, samples[0], group)[slot.term]
    except ValueError:  # it depends on something else too
        return False

    def closed(position: int, is_variance: bool, guard: Term) -> Term:
        one = monoids.state("moments", REAL_ONE, samples[0], REAL_ZERO)
        merged = reduction("moments", (turn.counter,), guard, one)
        part, count = monoids.part("moments", position, merged), monoids.count(merged)
        return apply("divide", part, apply("max", count, REAL_ONE)) if is_variance else part

    known = (
        (values.mean(), 1, False),
        (values.var() * len(values), 2, False),
        (values.var(), 2, True),
    )
    for expected, position, is_variance in known:
        if math.isclose(result, expected, rel_tol=1e-9):
            slot.settle(functools.partial(closed, position, is_variance))
            return True
    return False


def _needed_by(slot: Slot) -> list[Slot]:
    group = [slot]
    for member in group:
        group += [s for s in dict.fromkeys(slots_in(member.following, slot.turn)) if s not in group]
    return group


def _is_the_same_every_turn(slot: Slot, sample: Term, group: list[Slot]) -> bool:
    """A few turns show only that much: no test but whether the count is 0 or 1 yet."""
    turn = slot.turn
    averages = [member.term for member in group if mentions(member.following, sample)]

    def is_count(term: Term) -> bool:
        parts = list(walk(term, into=lambda part: part.op != "lazy"))
        return all(part.op in _COUNTING and part not in averages for part in parts)

    for term in walk(slot.following, into=lambda term: term is not sample and term.op != "lazy"):
        if term is turn.counter:
            turns = interval(term, turn.guard)
            if turns is None or turns.first is not ZERO:
                return False
        elif term.op in ("ge0", "eq0", "max", "lt", "le", "eq"):
            offsets = ((linear if x.kind == "int" else addends)(x)[0] for x in term.args)
            if any(abs(offset) > 1 for offset in offsets) or not all(map(is_count, term.args)):
                return False
        elif term is not sample and term.op not in _SMOOTH:
            return False
    return True


def _after(values: np.ndarray, sample: Term, group: list[Slot]) -> dict[Term, Any]:
    """The state when `sample` has been each of `values` in turn."""
    state: dict[Term, Any] = {member.term: fold(member.initial) for member in group}
    for number, value in enumerate(values):
        given = {**state, sample: value, group[0].turn.counter: np.int64(number)}
        evaluate = Evaluator(given, real=np.float64)
        state = {member.term: evaluate(member.following) for member in group}
    return state
