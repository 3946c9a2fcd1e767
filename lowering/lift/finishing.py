"""The last pass over a formula, once no reduction can grow any further."""

from __future__ import annotations

from lowering.formula import monoids
from lowering.formula.algebra import SENTINEL, is_sentinel
from lowering.formula.budget import Budget
from lowering.formula.counting import is_never_empty
from lowering.formula.linear import linear, minus, plus, volume
from lowering.formula.logic import any_of, negate
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import opened, rebuild, reduction
from lowering.formula.scalar import select
from lowering.formula.tabulate import MOST_POINTS, refitted
from lowering.formula.terms import FALSE, REAL_ZERO, TRUE, ZERO, Term, walk
from lowering.lift.networks.forcer import NetworkForcer

_MOST_CHOICES = 1 << 14


class Finisher(NetworkForcer):
    """Expands tuples, drops seeds, decides what tables can, and refits odd addresses."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, most_points=MOST_POINTS)

    def finish(self, term: Term, facts: Facts) -> Term:
        match term.op:
            case "max" | "min" | "best" if term.kind != "int":
                return _without_seed(term, facts)
            case "part":
                return self(monoids.expanded(term), facts)
            case "load":
                return rebuild(term, (refitted(term.args[0]),))
            case "select":
                return _as_one_load(*term.args) or term
            case "lt" if is_sentinel(term.args[0]) and term.args[1].height:
                has_a_value = _beats_its_seed(term.args[1])
                return self.condition(has_a_value, facts) if has_a_value else term
            case "lt" | "le" | "eq":
                return self._against_zero(term, facts)
        return term

    def _against_zero(self, test: Term, facts: Facts) -> Term:
        """Over the real numbers, a sum of exponentials is positive unless it is empty."""
        for position, (mass, other) in enumerate((test.args, test.args[::-1])):
            if other is REAL_ZERO and (occupied := _occupancy(mass)) is not None:
                occupied = self.condition(occupied, facts)
                if test.op == "eq" or (test.op, position) == ("le", 0):
                    return negate(occupied)
                return {("lt", 0): FALSE, ("lt", 1): occupied, ("le", 1): TRUE}[test.op, position]
        return test


def _without_seed(term: Term, facts: Facts) -> Term:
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


def _as_one_load(condition: Term, then: Term, otherwise: Term) -> Term | None:
    """Two loads that an index test chooses between, if together they step evenly."""
    if condition.is_data or not then.op == otherwise.op == "load" or then.attr != otherwise.attr:
        return None
    gap = minus(then.args[0], otherwise.args[0])
    if gap.is_data or volume(condition.free | gap.free) > _MOST_CHOICES:
        return None
    address = refitted(plus(otherwise.args[0], select(condition, gap, ZERO)))
    is_affine = all(atom.op == "var" or atom.is_data for atom in linear(address)[1])
    return rebuild(then, (address,)) if is_affine else None


def _has_a_value(term: Term, op: str, facts: Facts) -> bool:
    if term.op == op:
        return any(_has_a_value(arg, op, facts) for arg in term.args)
    if term.op == "reduce" and term.attr[0] == op:
        axes, (guard, _) = opened(term)
        return is_never_empty(axes, guard, facts)
    return term.is_data and term.op != "select"


def _beats_its_seed(peak: Term) -> Term | None:
    """When a maximum has seen any value that is not masked."""
    if is_sentinel(peak):
        return FALSE
    if peak.op == "reduce" and peak.attr[0] == "max":
        axes, (guard, body) = opened(peak)
        return None if _may_fall_below(body, -SENTINEL / 2) else reduction("or", axes, guard, TRUE)
    if peak.op in ("max", "select"):
        first, second = map(_beats_its_seed, peak.args[-2:])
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


def _occupancy(mass: Term) -> Term | None:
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
    is_shifted = peaks and _arrays(body) <= _arrays(*peaks)
    return reduction("or", axes, guard, TRUE) if is_shifted else None


def _arrays(*terms: Term) -> set[object]:
    return {part.attr.array for part in walk(*terms) if part.op == "load"}
