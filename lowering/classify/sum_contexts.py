"""Notes in each guarded sum the conditions under which its result is used.

In `select(i < n, sum{k | k <= i} w[i, k] * v[k], 0)`, the sum learns of `i < n`. That tells
`summing/unread.py` which rows of `v` no term reads.
"""

from __future__ import annotations

from lowering.classify.summing.unread import used_where
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import bind, opened, rebuild
from lowering.formula.core.scalar import apply, branches, select
from lowering.formula.core.terms import TRUE, Term, located

_MOST_DATA_FACTS = 3


class SumContexts:
    def __init__(self) -> None:
        self._done: dict[tuple[Term, Facts], Term] = {}

    def __call__(self, term: Term, facts: Facts) -> Term:
        if not term.is_data or not term.height:
            return term
        facts = facts.about(term)
        if len(facts.items) > _MOST_DATA_FACTS:  # or a chain of selects would explode
            facts = facts.only(lambda fact: fact.op == "ge0")
        if (term, facts) not in self._done:
            self._done[term, facts] = located(self._with_contexts(term, facts), term.span)
        return self._done[term, facts]

    def _with_contexts(self, term: Term, facts: Facts) -> Term:
        if isinstance(term, Binder):
            axes, (guard, body, *rest) = opened(term)
            body = self(body, facts.given(guard))
            if term.kind == "float" and term.name == "add" and guard is not TRUE:
                body = apply("mul", body, used_where(facts, guard))
            return bind(term.op, term.name, axes, (self(guard, facts), body, *rest))
        if term.op != "select":
            return rebuild(term, [self(arg, facts) for arg in term.args])
        sides = [self(value, facts.given(test)) for test, value, _ in branches(term)]
        return select(self(term.args[0], facts), *sides)
