"""The last pass over a formula, once no reduction can grow any further."""

from __future__ import annotations

from lowering.formula import monoids
from lowering.formula.algebra import is_sentinel
from lowering.formula.budget import Budget
from lowering.formula.counting import is_never_empty
from lowering.formula.logic import negate
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import opened, rebuild, reduction
from lowering.formula.tabulate import MOST_POINTS, refitted
from lowering.formula.terms import FALSE, REAL_ZERO, TRUE, Term, walk
from lowering.lift.networks.forcer import NetworkForcer


class Finisher(NetworkForcer):
    """Expands tuples, drops seeds, decides what tables can, and refits odd addresses."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, most_points=MOST_POINTS)

    def finish(self, term: Term, facts: Facts) -> Term:
        if term.op in ("max", "min", "best") and term.kind != "int":
            for seed, rest in (term.args, term.args[::-1]):
                is_seed = monoids.is_seed(seed) if term.op == "best" else is_sentinel(seed, term.op)
                if is_seed and _has_a_value(rest, term.op, facts):
                    return rest
        elif term.op == "part":
            return self(monoids.expanded(term), facts)
        elif term.op == "load":
            return rebuild(term, (refitted(term.args[0]),))
        elif term.op in ("lt", "le", "eq"):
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


def _has_a_value(term: Term, op: str, facts: Facts) -> bool:
    if term.op == op:
        return any(_has_a_value(arg, op, facts) for arg in term.args)
    if term.op == "reduce" and term.attr[0] == op:
        axes, (guard, _) = opened(term)
        return is_never_empty(axes, guard, facts)
    return term.is_data and term.op != "select"


def _occupancy(mass: Term) -> Term | None:
    if mass.op != "reduce" or mass.attr[0] != "add" or mass.args[1].op != "exp":
        return None
    axes, (guard, body) = opened(mass)
    is_shifted = any(part.op == "reduce" and part.attr[0] == "max" for part in walk(body))
    return reduction("or", axes, guard, TRUE) if is_shifted else None
