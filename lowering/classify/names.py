"""The pass over a formula that needs each term's context, before any operation is chosen.

It names softmaxes, and notes in each guarded sum where its result is used.
"""

from __future__ import annotations

from lowering.classify.softmax import SoftmaxFinder
from lowering.classify.summing.unread import used_where, zero_outside
from lowering.formula.core.logic import all_of, negate, without
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import bind, opened, rebuild
from lowering.formula.core.scalar import apply, select
from lowering.formula.core.terms import REAL_ZERO, TRUE, Term, located
from lowering.formula.floats.algebra import factors
from lowering.formula.floats.float_ranges import is_finite, may_be_mask
from lowering.formula.simplify import Simplifier

_MOST_DATA_FACTS = 3


class Namer:
    def __init__(self, simplify: Simplifier) -> None:
        self._softmax = SoftmaxFinder(simplify)
        self._done: dict[tuple[Term, Facts], Term] = {}

    def __call__(self, term: Term, facts: Facts) -> Term:
        if not term.is_data or not term.height:
            return term
        facts = facts.about(term)
        if len(facts.items) > _MOST_DATA_FACTS:  # or a chain of selects would explode
            facts = facts.none().given(*(fact for fact in facts.ordered if fact.op == "ge0"))
        if (term, facts) not in self._done:
            found = self._softmax(term, facts)
            self._done[term, facts] = located(
                self(found, facts) if found else self._inside(term, facts), term.span
            )
        return self._done[term, facts]

    def _inside(self, term: Term, facts: Facts) -> Term:
        if isinstance(term, Binder):
            axes, (guard, body, *rest) = opened(term)
            body = self(body, facts.given(guard))
            if term.kind == "float" and term.name == "add" and guard is not TRUE:
                body = apply("mul", body, used_where(facts, guard))
            return bind(term.op, term.name, axes, (self(guard, facts), body, *rest))
        if term.op != "select":
            return rebuild(term, [self(arg, facts) for arg in term.args])
        test = term.args[0]
        then = self(term.args[1], facts.given(test))
        otherwise = self(term.args[2], facts.given(negate(test)))
        for holds, kept, other in ((test, then, otherwise), (negate(test), otherwise, then)):
            if other is REAL_ZERO:
                return select(self(without(holds, _zero_outside(kept, facts)), facts), kept, other)
        return select(self(test, facts), then, otherwise)


def _zero_outside(term: Term, facts: Facts) -> Term:
    """Tests without which `term` is zero anyway, because a masked softmax is a factor of it."""
    _, above, below = factors(term)
    is_safe = not below and all(f.op == "softmax" or is_finite(f) for f in above)
    masks = [f for f in above if f.op == "softmax" and not may_be_mask(f.args[1])]
    return all_of(*(zero_outside(factor, facts) for factor in masks if is_safe))
