"""Rewrites of formulas that bring out softmax and means, before any operation is chosen."""

from __future__ import annotations

import itertools
import math

from lowering.formula.algebra import addends, factors, is_finite, product, total
from lowering.formula.counting import is_never_empty
from lowering.formula.index import coordinates
from lowering.formula.linear import row_major, volume
from lowering.formula.logic import all_of, in_range, negate, without
from lowering.formula.ranges import Facts
from lowering.formula.rewrite import Substitution, bind, opened, rebuild, reduction, substitute
from lowering.formula.runs import position_of
from lowering.formula.scalar import apply, select
from lowering.formula.simplify import Simplifier
from lowering.formula.terms import (
    BINDERS,
    REAL_ZERO,
    TRUE,
    Term,
    by_age,
    extent,
    located,
    node,
    variable,
)

_MOST_DATA_FACTS = 3


class Namer:
    def __init__(self, simplify: Simplifier) -> None:
        self._simplify = simplify
        self._done: dict[tuple[Term, Facts], Term] = {}

    def __call__(self, term: Term, facts: Facts) -> Term:
        if not term.is_data or term.op == "load" and not term.args[0].height:
            return term
        facts = facts.about(term)
        if len(facts.items) > _MOST_DATA_FACTS:  # or a chain of selects would explode
            facts = facts.none().given(*(fact for fact in facts.ordered if fact.op == "ge0"))
        if (term, facts) not in self._done:
            found = self._softmax(term, facts) or self._log_softmax(term, facts)
            self._done[term, facts] = located(
                self(found, facts) if found else self._inside(term, facts), term.span
            )
        return self._done[term, facts]

    def _inside(self, term: Term, facts: Facts) -> Term:
        if not term.height:
            return term
        if term.op in BINDERS:
            axes, (guard, body, *rest) = opened(term)
            body = self(body, facts.given(guard))
            if term.op == "reduce" and term.attr[0] == "add":
                guard = without(guard, self._zero_outside(body, facts))
            return bind(term.op, term.attr[0], axes, (self(guard, facts), body, *rest))
        if term.op == "select":
            test = term.args[0]
            then, otherwise = (
                self(term.args[1], facts.given(test)),
                self(term.args[2], facts.given(negate(test))),
            )
            for holds, kept, other in ((test, then, otherwise), (negate(test), otherwise, then)):
                if other is REAL_ZERO:
                    return select(
                        self(without(holds, self._zero_outside(kept, facts)), facts), kept, other
                    )
            return select(self(test, facts), then, otherwise)
        return _as_mean(rebuild(term, [self(arg, facts) for arg in term.args]))

    def _zero_outside(self, term: Term, facts: Facts) -> Term:
        """Tests without which `term` is zero anyway, because a masked softmax is a factor of it."""
        _, above, below = factors(term) if term.kind == "float" else (1, [], [])
        for factor in above:
            others = [other for other in above if other is not factor]
            if (
                factor.op == "softmax"
                and factor.attr[0] == "plain"
                and not below
                and all(map(is_finite, others))
            ):
                (axis,), (guard, _, at) = opened(factor)
                if in_range(at, extent(axis)) is TRUE and is_never_empty([axis], guard, facts):
                    return substitute(guard, {axis: at})
        return TRUE

    def _softmax(self, term: Term, facts: Facts) -> Term | None:
        if term.op not in ("mul", "divide"):
            return None
        coefficient, above, below = factors(term)
        for mass in filter(_is_sum_of_powers, below):
            others = list(below)
            others.remove(mass)
            for position, factor in enumerate(above):
                if (share := self._share(factor, mass, facts)) is not None:
                    return product(
                        coefficient, [*above[:position], share, *above[position + 1 :]], others
                    )
        return None

    def _share(self, factor: Term, mass: Term, facts: Facts) -> Term | None:
        """factor / mass with a softmax in it: sum(e * v) / sum(e) == sum(softmax * v)."""
        if factor.op == "exp":
            found = self._normalized("plain", factor.args[0], mass, facts)
            return found[0] if found and found[1] is REAL_ZERO else None
        if factor.op != "reduce" or factor.attr[0] != "add":
            return None
        axes, (guard, body) = opened(factor)
        coefficient, above, below = factors(body)
        for position, inner in enumerate(above):
            if inner.op == "exp" and (share := self._share(inner, mass, facts.given(guard))):
                above[position] = share
                return located(
                    reduction("add", axes, guard, product(coefficient, above, below)), factor.span
                )
        return None

    def _log_softmax(self, term: Term, facts: Facts) -> Term | None:
        if term.op == "log" and term.args[0].op in ("mul", "divide"):
            share = self._softmax(term.args[0], facts)
            if share is not None and share.op == "softmax":
                return node("softmax", ("log", share.attr[1]), share.args, "float")
        if term.op != "add" or not term.height:
            return None
        offset, weights = addends(term)
        for part, weight in weights.items():
            if part.op == "log" and weight == -1 and _is_sum_of_powers(part.args[0]):
                rest = total(
                    offset, {other: w for other, w in weights.items() if other is not part}
                )
                if found := self._normalized("log", rest, part.args[0], facts):
                    return apply("add", *found)
        return None

    def _normalized(
        self, name: str, exponent: Term, mass: Term, facts: Facts
    ) -> tuple[Term, Term] | None:
        """The softmax whose denominator is `mass`, and what `exponent` has beyond its logit."""
        axes, (guard, power) = opened(mass)
        axis = axes[0] if len(axes) == 1 else variable(volume(axes))  # such as pages and their rows
        flatten = Substitution(coordinates(axis, axes))
        guard, power = flatten(guard), flatten(power)
        offset, weights = addends(power.args[0])
        their_offset, theirs = addends(exponent)
        moving = {part: weight for part, weight in weights.items() if axis in part.free}
        if not moving:
            return None
        guesses = [position_of(next(iter(moving)), part, axis) for part in theirs]
        orders = (
            itertools.permutations(by_age(exponent.free - mass.free))
            if axes[1:] and len(exponent.free - mass.free) == len(axes)
            else ()
        )
        for at in filter(None, (*guesses, *(row_major(axes, order) for order in orders))):
            inside = self._simplify.condition(
                all_of(substitute(guard, {axis: at}), in_range(at, extent(axis))), facts
            )
            wanted = {
                self._simplify(substitute(part, {axis: at}), facts): w
                for part, w in weights.items()
            }
            found = {self._simplify(part, facts): weight for part, weight in theirs.items()}
            if inside is TRUE and all(
                math.isclose(found.get(part, 0), w, rel_tol=1e-6) for part, w in wanted.items()
            ):
                surplus = total(
                    their_offset - offset, {p: w for p, w in found.items() if p not in wanted}
                )
                # What does not vary along the axis cancels, be it the maximum or not.
                logits = _without_shift(power.args[0], axis, total(0, moving))
                return located(
                    bind("softmax", name, (axis,), (guard, logits, at)), mass.span
                ), surplus
        return None


def _without_shift(exponent: Term, axis: Term, otherwise: Term) -> Term:
    """The logits as the kernel wrote them, where the shift is a plain operand."""
    while exponent.op == "add" and any(axis not in arg.free for arg in exponent.args):
        exponent = exponent.args[axis in exponent.args[1].free]
    offset, weights = addends(exponent)
    return exponent if not offset and all(axis in part.free for part in weights) else otherwise


def _is_sum_of_powers(term: Term) -> bool:
    return term.op == "reduce" and term.attr[0] == "add" and term.args[1].op == "exp"


def _as_mean(term: Term) -> Term:
    if term.op in ("mul", "divide") and term.kind == "float":
        coefficient, above, below = factors(term)
        if len(above) == 1 and not below and above[0].op == "reduce" and above[0].attr[0] == "add":
            (_, axes), args = above[0].attr, above[0].args
            if args[0] is TRUE and math.isclose(coefficient * volume(axes), 1, rel_tol=2e-7):
                return located(node("reduce", ("mean", axes), args, "float"), above[0].span)
    return term
