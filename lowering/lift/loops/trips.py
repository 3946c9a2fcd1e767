"""When a loop ends: its exits as a guard on a counter, and a bound on its number of turns."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from grammar.frozen import frozen
from lowering.formula.core.linear import (
    coefficient_of,
    combine,
    common_divisor,
    plus,
    shifted,
    stride_along,
    without_atom,
)
from lowering.formula.core.logic import all_of, any_of, at_least_zero, negate
from lowering.formula.core.nodes import Lin
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Integer, Term, extent, integer, walk
from lowering.formula.indices.tabulate import extremes
from lowering.formula.simplify import Simplifier


@frozen
class Exit:
    """The loop is left if `condition` holds. `is_late`: the turn has had effects by then."""

    condition: Term
    is_late: bool


def slope(term: Term, counter: Term) -> int | None:
    """The sign of the change of `term` as `counter` grows; None if it may go either way."""
    if counter not in term.free:
        return 0
    if term is counter:
        return 1
    if term.op not in ("lin", "div", "min", "max"):
        return None
    weights = term.factors if isinstance(term, Lin) else (1,) * len(term.args)
    signs = set()
    for part, weight in zip(term.args, weights, strict=True):
        if (sign := slope(part, counter)) is None:
            return None
        signs.add(sign if weight > 0 else -sign)
    return None if {1, -1} <= signs else sum(signs)


def _until_first_failure(test: Term, counter: Term, facts: Facts) -> Term | None:
    """A test that holds until `test` first fails, and never again."""
    if any(term.op == "unknown" for term in walk(test)):
        return None
    if counter not in test.free:
        return test
    if test.op == "ge0":
        sign = slope(test.args[0], counter)
        return None if sign is None else test if sign < 0 else substitute(test, {counter: ZERO})
    if test.op == "not" and test.args[0].op == "eq0":
        form = test.args[0].args[0]
        test = any_of(at_least_zero(shifted(form, -1)), at_least_zero(combine(-1, ((form, -1),))))
    if test.op not in ("and", "or"):
        return None
    if test.op == "or" and (stepped := _until_gap(test, counter, facts)) is not None:
        return stepped
    parts = [_until_first_failure(part, counter, facts) for part in test.args]
    if None in parts or test.op == "or" and tuple(parts) != test.args:
        return None
    return (all_of if test.op == "and" else any_of)(*filter(None, parts))


def _until_gap(test: Term, counter: Term, facts: Facts) -> Term | None:
    """`i != end`, or an unsigned `i > 0`: two half-lines with a gap that the counter falls into."""
    if len(test.args) != 2 or any(part.op != "ge0" for part in test.args):
        return None
    falling, rising = sorted(test.args, key=lambda part: coefficient_of(part.args[0], counter))
    form = falling.args[0]
    step, gap = -coefficient_of(form, counter), plus(form, rising.args[0])
    if step <= 0 or not isinstance(gap, Integer) or slope(form, counter) != -1:
        return None
    width = -gap.value - 1
    lands = step <= width or common_divisor(shifted(form, width)) % step == 0
    starts_before = facts.bounds(substitute(form, {counter: ZERO}))[0] >= -width
    return falling if lands and starts_before else None


def running(
    exits: Sequence[Exit], counter: Term, simplify: Simplifier, facts: Facts
) -> tuple[Term, bool]:
    """A test for the turns that have effects, and whether it accounts for every exit."""
    tests, is_complete = [], True
    for leaving in exits:
        for part in conjuncts(simplify(negate(leaving.condition), facts)):
            test = _until_first_failure(part, counter, facts)
            if test is None:
                is_complete = False
                continue
            if leaving.is_late:
                is_first = at_least_zero(combine(0, ((counter, -1),)))
                test = substitute(test, {counter: shifted(counter, -1)})
                if simplify(substitute(test, {counter: ZERO}), facts) is not TRUE:
                    test = any_of(is_first, test)
            tests.append(test)
    return all_of(*tests), is_complete


def most_turns(guard: Term, counter: Term, facts: Facts) -> int:
    """How many values of `counter` the guard can allow; all of them if nothing bounds it."""
    most = extent(counter)
    if guard.op in ("and", "or"):
        counts = [most_turns(part, counter, facts) for part in guard.args]
        return min(counts) if guard.op == "and" else max(counts)
    if guard.op != "ge0" or slope(guard.args[0], counter) != -1:
        return 0 if guard is FALSE else most
    form = guard.args[0]
    if step := -stride_along(form, counter):
        reach = extremes(without_atom(form, counter), facts)
        return min(most, max(0, reach[1] // step + 1)) if reach else 0

    def has_ended(turn: int) -> bool:
        return facts.bounds(substitute(form, {counter: integer(turn)}))[1] < 0

    return bisect.bisect_left(range(most), True, key=has_ended)
