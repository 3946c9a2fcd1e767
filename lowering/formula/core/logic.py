"""Conditions: and/or over integer comparisons and opaque tests, in negation normal form."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from lowering.formula.core.index import WORD
from lowering.formula.core.linear import (
    affine,
    combine,
    common_divisor,
    exact_quotient,
    linear,
    minus,
    scaled,
    shifted,
)
from lowering.formula.core.nodes import Div, Signed
from lowering.formula.core.ranges import Facts, bounds, conjuncts
from lowering.formula.core.terms import FALSE, TRUE, Operation, Term, boolean, by_age, node

_MOST_CASE_SPLITS = 4


def at_least_zero(term: Term, facts: Facts | None = None) -> Term:
    low, high = bounds(term, facts)
    if low >= 0 or high < 0:
        return boolean(low >= 0)
    offset, coefficients = linear(term)
    piecewise = [atom for atom, k in coefficients.items() if _splits_into_cases(atom, k)]
    if 0 < len(piecewise) <= _MOST_CASE_SPLITS:
        return _by_cases(term, piecewise[0], coefficients[piecewise[0]], facts)
    clamps = [atom for atom in coefficients if atom.op in ("min", "max")]
    is_related = len(clamps) == 1 < len(coefficients)  # as in max(0, n) - n, which bounds miss
    if is_related and _by_cases(term, clamps[0], coefficients[clamps[0]], facts) is TRUE:
        return TRUE
    for factor in sorted({abs(k) for k in coefficients.values()} - {1}, reverse=True):
        # g*x + small >= 0 is a test on x alone, if `small` stays between two multiples of g.
        fine = {atom: k for atom, k in coefficients.items() if k % factor}
        low, high = bounds(affine(offset, fine), facts)
        if fine and low // factor == high // factor:
            coarse = {atom: k // factor for atom, k in coefficients.items() if atom not in fine}
            return at_least_zero(affine(low // factor, coarse), facts)
    divisor = math.gcd(*coefficients.values())
    offset //= divisor
    coefficients = {atom: k // divisor for atom, k in coefficients.items()}
    if len(coefficients) == 1:
        ((atom, k),) = coefficients.items()
        if isinstance(atom, Div):
            edge = offset * atom.divisor if k > 0 else (offset + 1) * atom.divisor - 1
            return at_least_zero(combine(edge, ((atom.args[0], k),)), facts)
    return node(Operation, (affine(offset, coefficients),), "ge0", "bool")


def _splits_into_cases(atom: Term, coefficient: int) -> bool:
    if atom.op == "wrap" and isinstance(atom, Signed):
        low, high = bounds(atom.args[0])
        return not atom.signed and low >= -WORD // 2 and high < WORD // 2
    if atom.op in ("min", "max") and atom.is_data:  # only where it gives a conjunction
        return (atom.op == "min") == (coefficient > 0)
    return atom.op in ("min", "max") or atom.op == "select" and not atom.args[0].is_data


def _by_cases(term: Term, atom: Term, coefficient: int, facts: Facts | None) -> Term:
    def with_value(value: Term) -> Term:
        replaced = combine(0, ((term, 1), (atom, -coefficient), (value, coefficient)))
        return at_least_zero(replaced, facts)

    if atom.op == "wrap":
        inner = atom.args[0]
        natural, wrapped = at_least_zero(inner, facts), with_value(shifted(inner, WORD))
        return choose(natural, with_value(inner), wrapped)
    first, second = with_value(atom.args[-2]), with_value(atom.args[-1])
    if atom.op == "select":
        return choose(atom.args[0], first, second)
    return (all_of if (atom.op == "min") == (coefficient > 0) else any_of)(first, second)


def less(left: Term, right: Term, facts: Facts | None = None) -> Term:
    return at_least_zero(combine(-1, ((right, 1), (left, -1))), facts)


def is_zero(term: Term, facts: Facts | None = None) -> Term:
    if not term.is_data:
        return all_of(at_least_zero(term, facts), at_least_zero(scaled(term, -1), facts))
    low, high = bounds(term, facts)
    if low > 0 or high < 0 or low == high:
        return boolean(low == high == 0)
    first_coefficient = next(iter(linear(term)[1].values()))
    unit = common_divisor(term) * (1 if first_coefficient > 0 else -1)
    return node(Operation, (exact_quotient(term, unit) or term,), "eq0", "bool")


def equal(left: Term, right: Term, facts: Facts | None = None) -> Term:
    return is_zero(minus(left, right), facts)


def in_range(term: Term, size: int, facts: Facts | None = None) -> Term:
    return all_of(
        at_least_zero(term, facts), at_least_zero(combine(size - 1, ((term, -1),)), facts)
    )


def negate(condition: Term) -> Term:
    if condition.negation is None:
        condition.negation = _negated(condition)
    return condition.negation


def _negated(condition: Term) -> Term:
    match condition.op:
        case "const":
            return boolean(condition is FALSE)
        case "ge0":
            return node(Operation, (combine(-1, ((condition.args[0], -1),)),), "ge0", "bool")
        case "and":
            return any_of(*map(negate, condition.args))
        case "or":
            return all_of(*map(negate, condition.args))
        case "not":
            return condition.args[0]
    return node(Operation, (condition,), "not", "bool")


def all_of(*conditions: Term) -> Term:
    return _junction("and", TRUE, FALSE, conditions)


def any_of(*conditions: Term) -> Term:
    return _junction("or", FALSE, TRUE, conditions)


def _junction(op: str, unit: Term, decisive: Term, conditions: Iterable[Term]) -> Term:
    members = {part for c in conditions for part in (c.args if c.op == op else (c,))} - {unit}
    if decisive in members:
        return decisive
    if len(members) > 1:
        if any(member.op == "not" and member.args[0] in members for member in members):
            return decisive
        if _merge_parallel_bounds(op, members):
            return decisive
    if len(members) < 2:
        return members.pop() if members else unit
    return node(Operation, tuple(by_age(members)), op, "bool")


def _merge_parallel_bounds(op: str, members: set[Term]) -> bool:
    """Keep one bound for each direction, and say whether two opposite ones decide the whole."""
    kept: dict[tuple[tuple[Term, int], ...], tuple[int, Term]] = {}
    for member in [member for member in members if member.op == "ge0"]:
        offset, coefficients = linear(member.args[0])
        direction = tuple(coefficients.items())
        if direction in kept:
            if (kept[direction][0] < offset) == (op == "and"):
                members.remove(member)
                continue
            members.remove(kept[direction][1])
        kept[direction] = (offset, member)
    for direction, (offset, _) in kept.items():
        opposite = kept.get(tuple((atom, -k) for atom, k in direction))
        if opposite and (offset + opposite[0] < 0 if op == "and" else offset + opposite[0] >= -1):
            return True
    return False


def choose(condition: Term, then: Term, otherwise: Term) -> Term:
    """A select between conditions."""
    if then is TRUE or then is otherwise:
        return otherwise if then is otherwise else any_of(condition, otherwise)
    if otherwise is TRUE:
        return any_of(negate(condition), then)
    return any_of(all_of(condition, then), all_of(negate(condition), otherwise))


def tests_of(condition: Term, is_kept: Callable[[Term], object]) -> Term:
    """Some of the conjuncts of `condition`."""
    return all_of(*filter(is_kept, conjuncts(condition)))


def index_tests(condition: Term, axes: Collection[Term]) -> Term:
    """The conjuncts that need nothing but `axes`."""
    return tests_of(condition, lambda test: not test.is_data and test.free.issubset(axes))


def without(condition: Term, known: Term) -> Term:
    """`condition`, less the conjuncts that `known` has too."""
    shared = set(conjuncts(known))
    return tests_of(condition, lambda test: test not in shared)


def either(first: Term, second: Term) -> Term:
    """`first or second`, with what they share kept outside, where it can serve as a fact."""
    if first is FALSE or second is FALSE:
        return any_of(first, second)
    only_first, only_second = without(first, second), without(second, first)
    covered = only_first is negate(only_second)
    return all_of(without(first, only_first), TRUE if covered else any_of(only_first, only_second))
