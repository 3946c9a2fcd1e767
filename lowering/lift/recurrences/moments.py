"""Welford's running mean and variance, recognised by running a few turns on random values."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lowering.formula import monoids
from lowering.formula.evaluate import Evaluator
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import reduction
from lowering.formula.scalar import apply
from lowering.formula.terms import (
    REAL_ONE,
    REAL_ZERO,
    ZERO,
    Term,
    walk,
)
from lowering.lift.forcing import Turn
from lowering.lift.recurrences.slots import (
    Slot,
    has_no_threshold,
    slots_in,
)

_WELFORD_TURNS = 5


def _samples(term: Term, turn: Turn) -> list[Term]:
    """The largest parts of `term` that are data and do not depend on the loop's state."""
    inner = functools.cache(lambda part: bool(slots_in(part, turn)))
    reached = walk(term, into=lambda part: inner(part) and part.op != "lazy")
    return [part for part in reached if part.is_data and part.kind == "float" and not inner(part)]


def solve_moments(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """Welford's running mean, and its sum of squared deviations or its variance."""
    turn = slot.turn
    group = list(dict.fromkeys([slot, *slots_in(slot.following, turn)]))
    group = list(dict.fromkeys([*group, *(s for g in group for s in slots_in(g.following, turn))]))
    if slot.initial is not REAL_ZERO or any(s.initial not in (ZERO, REAL_ZERO) for s in group):
        return False
    samples = list(dict.fromkeys(x for member in group for x in _samples(member.following, turn)))
    if len(samples) != 1 or not has_no_threshold(slot.following, [member.term for member in group]):
        return False
    values = np.random.default_rng(0).normal(size=_WELFORD_TURNS)
    state: dict[Term, Any] = {
        member.term: np.float64(0) if member.initial.kind == "float" else np.int64(0)
        for member in group
    }
    try:
        for number, value in enumerate(values):
            evaluate = Evaluator(
                {**state, samples[0]: value, turn.counter: np.int64(number)}, real=np.float64
            )
            state = {member.term: evaluate(member.following) for member in group}
    except ValueError:  # it depends on something else too
        return False

    def closed(position: int, is_variance: bool, guard: Term) -> Term:
        merged = reduction(
            "moments",
            (turn.counter,),
            guard,
            monoids.state("moments", REAL_ONE, samples[0], REAL_ZERO),
        )
        part = monoids.part("moments", position, merged)
        return (
            apply("divide", part, apply("max", monoids.count(merged), REAL_ONE))
            if is_variance
            else part
        )

    known = (
        (values.mean(), 1, False),
        (values.var() * len(values), 2, False),
        (values.var(), 2, True),
    )
    for expected, position, is_variance in known:
        if math.isclose(state[slot.term], expected, rel_tol=1e-9):
            slot.settle(functools.partial(closed, position, is_variance))
            return True
    return False
