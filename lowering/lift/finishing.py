"""The last pass over a formula, once no reduction can grow any further."""

from __future__ import annotations

from lowering.formula import monoids
from lowering.formula.algebra import is_sentinel
from lowering.formula.budget import Budget
from lowering.formula.linear import linear, minus, plus, volume
from lowering.formula.logic import negate
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import rebuild
from lowering.formula.scalar import select
from lowering.formula.tabulate import MOST_POINTS, refitted
from lowering.formula.terms import FALSE, REAL_ZERO, TRUE, ZERO, Term
from lowering.lift.networks.forcer import NetworkForcer
from lowering.lift.sentinels import (
    beats_its_seed,
    occupancy,
    without_seed,
)

_MOST_CHOICES = 1 << 14


class Finisher(NetworkForcer):
    """Expands tuples, drops seeds, decides what tables can, and refits odd addresses."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, most_points=MOST_POINTS)

    def finish(self, term: Term, facts: Facts) -> Term:
        match term.op:
            case "max" | "min" | "best" if term.kind != "int":
                return without_seed(term, facts)
            case "part":
                return self(monoids.expanded(term), facts)
            case "load":
                return rebuild(term, (refitted(term.args[0]),))
            case "select":
                return _as_one_load(*term.args) or term
            case "lt" if is_sentinel(term.args[0]) and term.args[1].height:
                has_a_value = beats_its_seed(term.args[1])
                return self.condition(has_a_value, facts) if has_a_value else term
            case "lt" | "le" | "eq":
                return self._against_zero(term, facts)
        return term

    def _against_zero(self, test: Term, facts: Facts) -> Term:
        """Over the real numbers, a sum of exponentials is positive unless it is empty."""
        for position, (mass, other) in enumerate((test.args, test.args[::-1])):
            if other is REAL_ZERO and (occupied := occupancy(mass)) is not None:
                occupied = self.condition(occupied, facts)
                if test.op == "eq" or (test.op, position) == ("le", 0):
                    return negate(occupied)
                return {("lt", 0): FALSE, ("lt", 1): occupied, ("le", 1): TRUE}[test.op, position]
        return test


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
