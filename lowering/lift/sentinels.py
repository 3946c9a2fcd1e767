"""Seeds that stand for an infinity, and a softmax's tests for a row that is masked all along."""

from __future__ import annotations

from lowering.formula import monoids
from lowering.formula.algebra import SENTINEL, is_sentinel
from lowering.formula.contexts import arrays_in
from lowering.formula.counting import is_never_empty
from lowering.formula.logic import any_of
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import opened, rebuild, reduction
from lowering.formula.scalar import select
from lowering.formula.terms import FALSE, TRUE, Term, walk


def without_seed(term: Term, facts: Facts) -> Term:
    """A sentinel beside several values is their seed. Beside one it is a clamp, which stays."""
    op = term.op

    def unseeded(pair: Term) -> Term:
        for seed, rest in (pair.args, pair.args[::-1]) if pair.op == op else ():
            is_seed = monoids.is_seed(seed) if op == "best" else is_sentinel(seed, op)
            if is_seed and _has_a_value(rest, op, facts):
                return rest
        return pair

    if (rest := unseeded(term)) is not term:
        return rest if rest.op in (op, "reduce", "tuple") else term
    return rebuild(term, [unseeded(arg) for arg in term.args])


def _has_a_value(term: Term, op: str, facts: Facts) -> bool:
    if term.op == op:
        return any(_has_a_value(arg, op, facts) for arg in term.args)
    if term.op == "reduce" and term.attr[0] == op:
        axes, (guard, _) = opened(term)
        return is_never_empty(axes, guard, facts)
    return term.is_data and term.op != "select"


def beats_its_seed(peak: Term) -> Term | None:
    """When a maximum has seen any value that is not masked."""
    if is_sentinel(peak):
        return FALSE
    if peak.op == "reduce" and peak.attr[0] == "max":
        axes, (guard, body) = opened(peak)
        return None if _may_fall_below(body, -SENTINEL / 2) else reduction("or", axes, guard, TRUE)
    if peak.op in ("max", "select"):
        first, second = map(beats_its_seed, peak.args[-2:])
        if first and second:
            return (
                any_of(first, second) if peak.op == "max" else select(peak.args[0], first, second)
            )
    return None


def _may_fall_below(score: Term, floor: float) -> bool:
    """Through a mask, that is: one from a buffer, or a constant. A product of vectors does not."""
    parts = walk(score, into=lambda part: part.op in ("add", "mul", "neg", "select", "min", "max"))
    return any(
        part.op == "load" and part.free or part.op == "const" and part.attr < floor
        for part in parts
        if part.kind == "float"
    )


def occupancy(mass: Term) -> Term | None:
    """When a sum of exponentials is positive, if that is just when it has any term."""
    if mass.op != "reduce" or mass.attr[0] != "add" or mass.args[1].op != "exp":
        return None
    axes, (guard, body) = opened(mass)
    # Shifted by a maximum that saw all of its data, one exponent is 0, and the sum is not.
    peaks = [part for part in walk(body) if part.op == "reduce" and part.attr[0] == "max"]
    seeded = (part for part in walk(body) if part.op == "max" and part.height)
    floors = [
        x.attr for part in seeded for x in part.args if x.op == "const" and not is_sentinel(x)
    ]
    if any(_may_fall_below(peak.args[1], floor) for peak in peaks for floor in floors):
        return None
    is_shifted = peaks and set(arrays_in([body])) <= set(arrays_in(peaks))
    return reduction("or", axes, guard, TRUE) if is_shifted else None
