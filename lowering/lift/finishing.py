"""The last pass over a formula, once no reduction can grow any further."""

from __future__ import annotations

from lowering.formula.budget import Budget
from lowering.formula.core.linear import linear, minus, plus, volume
from lowering.formula.core.nodes import Binder, Lin, Load, Part
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import rebuild
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Const, Term, integer, located
from lowering.formula.floats.algebra import is_sentinel
from lowering.formula.floats.sentinels import beats_its_seed, is_nonzero_mass, without_seed
from lowering.formula.indices.tabulate import MOST_POINTS, refitted
from lowering.formula.reductions import monoids
from lowering.formula.reductions.argmax import least_index, picked, winner_of
from lowering.formula.reductions.contests import Flattener, is_nested_choice, is_winner
from lowering.formula.simplify import Simplifier
from lowering.lift.reduction_trees.load_resolver import TreeResolver

_MOST_CHOICES = 1 << 14
_ONE_ROUNDING = 2.0**-24


class Finisher(TreeResolver):
    """Expands tuples, drops idle seeds, decides what tables can, and refits odd addresses."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, most_points=MOST_POINTS)
        self._plainly = Simplifier(budget, MOST_POINTS)
        self._contests = Flattener(self._plainly)

    def begin(self, term: Term, facts: Facts) -> Term | None:
        """A contest is flattened from the outside in, while those inside it are still whole."""
        if is_winner(term):
            found = self._winner(term.args[0], facts)
            if found is None and isinstance(term, Part) and term.monoid == "pick":
                found = picked(term.args[0], term.kind)
            return found and located(found, term.span)
        if isinstance(term, Binder) and term.kind != "float" and term.name in ("min", "max", "or"):
            return (
                self._contests.second_pass(term, facts, self._winner) if term.height > 1 else None
            )
        if term.op == "select" and is_nested_choice(term):
            entrants = self._contests.of_choice(term, facts)
            if len(entrants) > 2 or any(entrant.axes for entrant in entrants):
                return winner_of(entrants, self._plainly, facts)
        return None

    def _winner(self, combined: Term, facts: Facts) -> Term | None:
        entrants = self._contests.of_states(self._plainly(combined, facts), facts)
        return winner_of(entrants, self._plainly, facts)

    def finish(self, term: Term, facts: Facts) -> Term:
        match term.op:
            case "max" | "min" if term.kind == "float":
                # A test on data would drop the seed in one use of a maximum, and not in the next.
                return self._floored_mass(term, facts) or without_seed(term, facts.of_indices())
            case "add" if term.kind == "float":
                return self._floored_mass(term, facts) or term
            case "part" if isinstance(term, Part):
                if term.monoid == "best":
                    return self(located(least_index(term.args[0]), term.span), facts)
                return self(monoids.moment(term.position, term.args[0]), facts)
            case "lin" if isinstance(term, Lin) and term.factors == (-1,) and term.height:
                return _negation_inside(term) or term
            case "load":
                return rebuild(term, (refitted(term.args[0]),))
            case "select":
                return _as_one_load(*term.args) or term
            case "lt" | "le" | "eq":
                return self._against_sentinel(term, facts) or self._against_zero(term, facts)
        return term

    def _against_sentinel(self, test: Term, facts: Facts) -> Term | None:
        """A test for a maximum that has seen no value, or only masks."""
        seed, peak = test.args
        if test.op != "lt" or not is_sentinel(seed) or not peak.height:
            return None
        if has_a_value := beats_its_seed(peak):
            return self.condition(has_a_value, facts)
        return (
            rebuild(test, (seed, peak.args[1]))
            if peak.op == "max" and peak.args[0] is seed
            else None
        )

    def _against_zero(self, test: Term, facts: Facts) -> Term:
        """A sum of exponentials against zero, or against an epsilon."""
        for position, (mass, limit) in enumerate((test.args, test.args[::-1])):
            if isinstance(limit, Const) and limit.value < 1 and is_nonzero_mass(mass, facts):
                return TRUE if position and test.op != "eq" else FALSE
        return test

    def _floored_mass(self, term: Term, facts: Facts) -> Term | None:
        """An epsilon does nothing to a sum of exponentials that is at least 1."""
        for mass, floor in (term.args, term.args[::-1]) if term.op != "min" else ():
            most = 1 if term.op == "max" else _ONE_ROUNDING
            if (
                isinstance(floor, Const)
                and 0 < floor.value <= most
                and is_nonzero_mass(mass, facts)
            ):
                return mass
        return None


def _negation_inside(term: Lin) -> Term | None:
    """-select(c, -x, 0) == select(c, x, 0): a search for the last of equals negates its index."""
    (choice,) = term.args
    if choice.op != "select" or not any(-1 in linear(x)[1].values() for x in choice.args[1:]):
        return None
    return select(choice.args[0], *(minus(integer(term.offset), x) for x in choice.args[1:]))


def _as_one_load(condition: Term, then: Term, otherwise: Term) -> Term | None:
    """Two loads that an index test chooses between, if together they step evenly."""
    if not (isinstance(then, Load) and isinstance(otherwise, Load) and then.cell == otherwise.cell):
        return None
    gap = minus(then.args[0], otherwise.args[0])
    if condition.is_data or gap.is_data or volume(condition.free | gap.free) > _MOST_CHOICES:
        return None
    address = refitted(plus(otherwise.args[0], select(condition, gap, ZERO)))
    is_affine = all(atom.op == "var" or atom.is_data for atom in linear(address)[1])
    return rebuild(then, (address,)) if is_affine else None
