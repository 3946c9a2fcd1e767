"""Maxima that start from a sentinel, and the sums of exponentials that are shifted by them.

A kernel's `top = -1e30` stands for minus infinity, but a masked score can be as low. So the seed
matters, and a sum of exponentials can be zero, unless the scores are known to be no masks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from lowering.formula.core.logic import any_of
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import Substitution, opened, reduction
from lowering.formula.core.scalar import join_all, select
from lowering.formula.core.terms import FALSE, TRUE, Term, extent, real, walk
from lowering.formula.floats.algebra import LOWEST, addends, is_sentinel
from lowering.formula.floats.float_ranges import may_be_mask
from lowering.formula.indices.counting import is_never_empty


def operands(term: Term, op: str = "max") -> Iterator[Term]:
    parts = walk(term, into=lambda part: part.op == op)
    return (part for part in parts if part.op != op)


def is_seed(term: Term, op: str = "max") -> bool:
    """Is it a sentinel, or a choice between sentinels?"""
    if term.op == "select":
        return all(is_seed(arg, op) for arg in term.args[1:])
    return is_sentinel(term, op)


def is_above_sentinels(peak: Term, facts: Facts, op: str = "max") -> bool:
    """Has the maximum surely seen a value that is no mask? For `min`, read "below"."""
    for part in operands(peak, op):
        if is_reduction(part, op):
            axes, (guard, body) = opened(part)
            if not may_be_mask(body) and is_never_empty(axes, guard, facts):
                return True
        elif not may_be_mask(part):
            return True
    return False


def without_seed(peak: Term, facts: Facts) -> Term:
    """A maximum or minimum, less the sentinels that no input can reach."""
    values = [part for part in operands(peak, peak.op) if not is_seed(part, peak.op)]
    if not any(is_seed(part, peak.op) for part in operands(peak, peak.op)):
        return peak
    if not is_above_sentinels(peak, facts, peak.op):
        return peak
    return join_all(peak.op, values)


def beats_its_seed(peak: Term) -> Term | None:
    """When a maximum is above every sentinel, if that is just when it has any value."""
    if is_seed(peak):
        return FALSE
    if is_reduction(peak, "max"):
        axes, (guard, body) = opened(peak)
        return None if may_be_mask(body) else reduction("or", axes, guard, TRUE)
    if peak.op in ("max", "select"):
        first, second = map(beats_its_seed, peak.args[-2:])
        if first and second and peak.op == "max":
            return any_of(first, second)
        if first and second:
            return select(peak.args[0], first, second)
    return None


def is_nonzero_mass(mass: Term, facts: Facts) -> bool:
    """Is it a sum of exp(score - the greatest score) that surely has a term, and so at least 1?"""
    if not is_reduction(mass, "add") or mass.args[1].op != "exp":
        return False
    axes, (guard, power) = opened(mass)
    offset, weights = addends(power.args[0])
    for peak in [part for part, weight in weights.items() if weight < 0]:
        greatest, *others = [part for part in operands(peak) if not is_seed(part)] or [peak]
        if others or not is_reduction(greatest, "max"):
            continue
        their_axes, parts = opened(greatest)
        if [*map(extent, axes)] != [*map(extent, their_axes)]:
            continue
        their_guard, score = map(Substitution(dict(zip(their_axes, axes, strict=True))), parts)
        their_offset, theirs = addends(score)
        if their_guard is not guard or {*theirs, peak} != {*weights}:
            continue
        pairs = [(offset, their_offset), *((weights[part], w) for part, w in theirs.items())]
        if all(math.isclose(mine, -weights[peak] * w, rel_tol=1e-12) for mine, w in pairs):
            return is_above_sentinels(greatest, facts)
    return False


def tested_sentinels(term: Term) -> set[float]:
    tests = (part for part in walk(term) if part.op in ("lt", "le", "eq"))
    return {arg.value for test in tests for arg in test.args if is_sentinel(arg)}


def sentinel_cases(tested: set[float], seed: Term) -> list[Term]:
    """A maximum from `seed` on, at each of the `tested` sentinels and once between any two."""
    least = seed.value if is_sentinel(seed) else -math.inf
    marks = sorted(mark for mark in {*tested, max(least, LOWEST.value)} if mark >= least)
    between = ((low + high) / 2 for low, high in itertools.pairwise(marks))
    return [real(mark) for mark in sorted({*marks, *between})]
