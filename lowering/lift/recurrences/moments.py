"""Welford's running mean and variance.

A few turns on numbers suggest what each carried value is: a count, a mean, a sum of squared
deviations or a variance. Induction over the turns then proves it.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import Any

import numpy as np

from lowering.formula.core.evaluate import Evaluator, fold
from lowering.formula.core.linear import shifted
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import reduction, transform
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import (
    ONE,
    REAL_ONE,
    REAL_ZERO,
    ZERO,
    Term,
    extent,
    unknown,
    variable,
    walk,
)
from lowering.formula.floats.proofs import is_proved
from lowering.formula.indices.counting import interval
from lowering.formula.reductions import monoids
from lowering.lift.lazy_loads import Turn
from lowering.lift.recurrences.slots import Slot, needed_by, slots_in

_SAMPLES = np.array([0.3, -1.7, 2.9, 0.55, -0.8])


class Role(enum.Enum):
    """Each has its value after `_SAMPLES`."""

    COUNT = len(_SAMPLES)
    MEAN = float(_SAMPLES.mean())
    SQUARES = float(_SAMPLES.var() * len(_SAMPLES))
    VARIANCE = float(_SAMPLES.var())


def _samples(term: Term, turn: Turn) -> list[Term]:
    """The largest parts of `term` that are data and do not depend on the loop's state."""
    inner = functools.cache(lambda part: bool(slots_in(part, turn)))
    reached = walk(term, into=lambda part: inner(part) and part.op != "lazy")
    return [part for part in reached if part.is_data and part.kind == "float" and not inner(part)]


def solve_moments(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    """Welford's running mean, and its sum of squared deviations or its variance."""
    turn, group = slot.turn, needed_by(slot)
    if slot.initial is not REAL_ZERO or any(s.initial not in (ZERO, REAL_ZERO) for s in group):
        return False
    samples = list(dict.fromkeys(x for member in group for x in _samples(member.following, turn)))
    roles = _guessed_roles(samples[0], group) if len(samples) == 1 else None
    if not roles or roles[slot] is Role.COUNT or not _is_inductive(roles, samples[0]):
        return False

    def closed(guard: Term) -> Term:
        one = monoids.state(REAL_ONE, samples[0], REAL_ZERO)
        merged = reduction("moments", (turn.counter,), guard, one)
        part = monoids.part("moments", 1 if roles[slot] is Role.MEAN else 2, merged)
        size = apply("max", monoids.count(merged), REAL_ONE)
        return apply("divide", part, size) if roles[slot] is Role.VARIANCE else part

    slot.settle(functools.partial(closed))
    return True


def _guessed_roles(sample: Term, group: list[Slot]) -> dict[Slot, Role] | None:
    state: dict[Term, Any] = {member.term: fold(member.initial) for member in group}
    for number, value in enumerate(_SAMPLES):
        given = {**state, sample: value, group[0].turn.counter: np.int64(number)}
        evaluate = Evaluator(given, real=np.float64)
        try:
            state = {member.term: evaluate(member.following) for member in group}
        except ValueError:  # it depends on something else too
            return None
    roles = {
        member: role
        for member in group
        for role in Role
        if math.isclose(state[member.term], role.value, rel_tol=1e-9)
    }
    return roles if len(roles) == len(group) else None


def _is_inductive(roles: dict[Slot, Role], sample: Term) -> bool:
    """Does a turn take the moments of n samples to those of n + 1, for every n?"""
    turn = next(iter(roles)).turn
    counter = turn.counter
    turns = interval(counter, turn.guard)
    counts_samples = turns is not None and turns.first is ZERO
    x, mean, squares = unknown("float"), unknown("float"), unknown("float")

    def held(count: Term, state: tuple[Term, ...]) -> dict[Term, Term]:
        variance = apply("divide", state[2], apply("max", state[0], REAL_ONE))
        values = dict(zip(Role, (*state, variance), strict=True))
        return {s.term: count if s.term.kind == "int" else values[r] for s, r in roles.items()}

    def is_kept(count: Term, *moments: Term) -> bool:
        state = (apply("to_float", count), *moments)
        before = held(count, state) | {sample: x} | ({counter: count} if counts_samples else {})
        after = held(shifted(count, 1), monoids.merged_moments(state, (REAL_ONE, x, REAL_ZERO)))
        pairs = [(transform(slot.following, before.get), after[slot.term]) for slot in roles]
        return is_proved(lambda p: all(p.are_equal(*pair) for pair in pairs), (x, mean, squares))

    many = shifted(variable(extent(counter)), 2)
    return (
        is_kept(ZERO, REAL_ZERO, REAL_ZERO)
        and is_kept(ONE, mean, REAL_ZERO)
        and is_kept(many, mean, squares)
    )
