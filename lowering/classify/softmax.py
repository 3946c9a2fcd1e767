"""Finds the softmax in a formula: `exp(x[i] - m) / sum{k} exp(x[k] - m)` and its logarithm.

The quotient may be taken after a weighted sum, as attention takes it, and behind a test for a row
that is masked all along. That test stays, around the softmax.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from lowering.formula.core.index import coordinates
from lowering.formula.core.linear import row_major, volume
from lowering.formula.core.logic import all_of, in_range, negate, without
from lowering.formula.core.nodes import Binder, is_reduction
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import Substitution, bind, opened, reduction, substitute
from lowering.formula.core.scalar import apply, select
from lowering.formula.core.terms import (
    REAL_ONE,
    REAL_ZERO,
    TRUE,
    Term,
    by_age,
    extent,
    located,
    node,
    real,
    variable,
)
from lowering.formula.floats.algebra import addends, factors, product, with_factors, without_addends
from lowering.formula.floats.float_ranges import is_rounded
from lowering.formula.floats.sentinels import is_nonzero_mass
from lowering.formula.reductions.pieces import is_nonzero
from lowering.formula.reductions.runs import position_of
from lowering.formula.simplify import Simplifier

_SAME = 1e-6


def _replacing(new: dict[Term, Term]) -> Callable[[Term], Term]:
    """Replaces each factor once, however often it occurs."""
    return lambda factor: new.pop(factor, factor)


def _with_replaced(term: Term, new: dict[Term, Term]) -> Term:
    return located(product(factors(term)[0], (with_factors(term, _replacing(new)),)), term.span)


class SoftmaxFinder:
    def __init__(self, simplify: Simplifier) -> None:
        self._simplify = simplify

    def __call__(self, term: Term, facts: Facts) -> Term | None:
        """`term` with a softmax in place of its outermost operations, if they are one."""
        if term.op in ("mul", "divide"):
            return self._quotient(term, facts) or self._guarded_quotient(term, facts)
        return self._logarithm(term, facts)

    def _quotient(self, term: Term, facts: Facts) -> Term | None:
        _, above, below = factors(term)
        for mass in filter(_is_sum_of_powers, below):
            for factor in above if mass not in above else ():
                if factor not in below and (share := self._share(factor, mass, facts)):
                    return _with_replaced(term, {factor: share, mass: REAL_ONE})
        return None

    def _guarded_quotient(self, term: Term, facts: Facts) -> Term | None:
        """e * select(z > 0, 1 / z, 0) and e / select(z > 0, z, 1) are select(z > 0, e / z, 0)."""
        _, above, below = factors(term)
        for choice in (factor for factor in (*above, *below) if factor.op == "select"):
            test, then, otherwise = choice.args
            for holds, kept, other in ((test, then, otherwise), (negate(test), otherwise, then)):
                if other.op != "const":
                    continue
                live = _with_replaced(term, {choice: kept})
                if (named := self._quotient(live, facts.given(holds))) is None:
                    continue
                masses = filter(_is_sum_of_powers, factors(live)[2])
                is_zero = any(self._is_zero_unless(holds, mass, facts) for mass in masses)
                rest = REAL_ZERO if is_zero else _with_replaced(term, {choice: other})
                return select(holds, named, rest)
        return None

    def _is_zero_unless(self, test: Term, mass: Term, facts: Facts) -> bool:
        """Where `test` fails, is the sum zero, and with it each of its terms?"""
        if test in (apply("lt", REAL_ZERO, mass), negate(apply("eq", mass, REAL_ZERO))):
            return True
        live = is_nonzero_mass(mass)
        known = conjuncts(self._simplify.condition(live, facts)) if live else ()
        return all(part in known for part in conjuncts(test))

    def _share(self, factor: Term, mass: Term, facts: Facts) -> Term | None:
        """factor / mass with a softmax in it: sum(e * v) / sum(e) == sum(softmax * v)."""
        if factor.op == "exp":
            found = self._normalized("plain", factor.args[0], mass, facts)
            return found[0] if found and found[1] is REAL_ZERO else None
        if not is_reduction(factor, "add"):
            return None
        axes, (guard, body) = opened(factor)
        _, above, below = factors(body)
        for inner in (f for f in above if f.op == "exp" and f not in below):
            if share := self._share(inner, mass, facts.given(guard)):
                body = _with_replaced(body, {inner: share})
                if (others := without(guard, is_nonzero(inner))) is not guard:  # a skip of zeros
                    guard = all_of(others, negate(apply("eq", share, REAL_ZERO)))
                return located(reduction("add", axes, guard, body), factor.span)
        return None

    def _logarithm(self, term: Term, facts: Facts) -> Term | None:
        if term.op == "log" and term.args[0].op in ("mul", "divide"):
            share = self._quotient(term.args[0], facts)
            if isinstance(share, Binder) and share.op == "softmax" and share.args[3] is REAL_ONE:
                return node(Binder, share.args, "softmax", "float", "log", share.variables)
        if term.op != "add" or not term.height:
            return None
        for part, weight in addends(term)[1].items():
            if part.op == "log" and weight == -1 and _is_sum_of_powers(part.args[0]):
                rest = without_addends(term, {part})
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
        if (moving := next((part for part in weights if axis in part.free), None)) is None:
            return None
        guesses = [position_of(moving, part, axis) for part in theirs]
        orders = (
            itertools.permutations(by_age(exponent.free - mass.free))
            if axes[1:] and len(exponent.free - mass.free) == len(axes)
            else ()
        )
        found = {self._simplify(part, facts): part for part in theirs}
        for at in filter(None, (*guesses, *(row_major(axes, order) for order in orders))):
            inside = self._simplify.condition(
                all_of(substitute(guard, {axis: at}), in_range(at, extent(axis))), facts
            )
            wanted = {
                found.get(self._simplify(substitute(part, {axis: at}), facts)): weight
                for part, weight in weights.items()
            }
            if inside is not TRUE or len(wanted) < len(weights):
                continue
            if not all(p and math.isclose(theirs[p], w, rel_tol=_SAME) for p, w in wanted.items()):
                continue
            if len(wanted) == len(theirs):
                surplus = real(their_offset - offset)
            elif not offset:
                surplus = without_addends(exponent, {*filter(None, wanted)})
            else:
                continue
            logits, rate = _logits(power.args[0], axis, has_rate=name == "plain")
            return located(
                bind("softmax", name, (axis,), (guard, logits, at, rate)), mass.span
            ), surplus
        return None


def _logits(exponent: Term, axis: Term, has_rate: bool) -> tuple[Term, Term]:
    """The exponent less the shift that a softmax cancels, and a rate that is applied after it."""
    rate, (inner, *others), below = factors(exponent)
    if others or below or inner.op != "add":
        return exponent, REAL_ONE
    fixed = [part for part in addends(inner)[1] if axis not in part.free]
    shifts = [part for part in fixed if part.op in ("max", "min") or part.op == "reduce"]
    if axis not in inner.args[1].free:
        logits = inner.args[0]
    elif shifts and not any(is_reduction(part, "add") for part in shifts):
        logits = without_addends(inner, shifts)
    else:
        return exponent, REAL_ONE
    if math.isclose(rate, 1, rel_tol=_SAME):
        return logits, REAL_ONE
    if can_scale_first(logits, rate):
        return product(rate, (logits,)), REAL_ONE
    return (logits, real(rate)) if has_rate and rate > 0 else (exponent, REAL_ONE)


def can_scale_first(logits: Term, rate: float) -> bool:
    """`(x - m) * rate` is exact where `x * rate` rounds away the differences of large `x`."""
    return abs(math.frexp(rate)[0]) == 0.5 or is_rounded(logits)


def _is_sum_of_powers(term: Term) -> bool:
    return is_reduction(term, "add") and term.args[1].op == "exp"
