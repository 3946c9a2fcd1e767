"""Guards in the terms of the address that they protect.

Each tap or lane of a kernel may spell its own part of one bounds check in its own way: for the
first lane of four, `4*i + lane >= 1` is `i >= 1`. Put together they make a table, and this finds
the check again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowering.formula.core.linear import affine, linear, scaled, shifted, volume
from lowering.formula.core.logic import all_of, at_least_zero, without
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.terms import Term, by_age, walk
from lowering.formula.indices.tabulate import MOST_POINTS, components, table_of

_MOST_ADDRESSES = 3
_MOST_AXES_IN_A_CHECK = 4


def as_bounds_checks(guard: Term, value: Term) -> Term:
    """`guard`, with irregular tests as ranges of parts of an address in `value`, if they are."""
    tests = [test for test in conjuncts(guard) if not test.is_data]
    if not any(map(_is_irregular, tests)):
        return guard
    loads = (
        t for t in walk(value, into=lambda t: t.is_data and t.op != "reduce") if t.op == "load"
    )
    addresses = [load.args[0] for load in loads][:_MOST_ADDRESSES]
    for axes, group in components(tests):
        if any(map(_is_irregular, group)) and volume(axes) <= MOST_POINTS:
            holds = all_of(*group)
            own = by_age(axes)
            checks = (as_ranges(table_of(holds, own), own, address) for address in addresses)
            if found := next(filter(None, checks), None):
                guard = all_of(without(guard, holds), found)
    return guard


def _is_irregular(test: Term) -> bool:
    return test.op == "or" or any(part.op == "table" for part in walk(test))


def as_ranges(
    wanted: np.ndarray, axes: Sequence[Term], address: Term, matters: np.ndarray | bool = True
) -> Term | None:
    """Ranges of parts of `address` that hold just where `wanted` does, wherever it `matters`."""
    if not wanted.any():
        return None
    ranges: dict[Term, np.ndarray] = {}
    for form in _digit_runs(address, frozenset(axes)):
        values = table_of(form, axes)
        low, high = int(values[wanted].min()), int(values[wanted].max())
        for inside in (shifted(form, -low), shifted(scaled(form, -1), high)):
            if not (column := table_of(inside, axes) >= 0).all(where=matters):
                ranges[at_least_zero(inside)] = column & matters

    def suffice(tests: list[Term]) -> bool:
        return bool(tests) and (np.all([ranges[test] for test in tests], axis=0) == wanted).all()

    kept = list(ranges)
    if not suffice(kept):
        return None
    for test in reversed(ranges):  # the longest forms go first
        if suffice(fewer := [other for other in kept if other is not test]):
            kept = fewer
    return all_of(*kept)


def _digit_runs(address: Term, axes: frozenset[Term]) -> Iterator[Term]:
    """Sums of neighbouring terms of `address`, such as a row's or a column's, shortest first."""
    terms = [(a, k) for a, k in linear(address)[1].items() if a.op == "var" and a in axes]
    terms.sort(key=lambda term: abs(term[1]))
    for length in range(1, _MOST_AXES_IN_A_CHECK + 1):
        for start in range(len(terms) - length + 1):
            run = terms[start : start + length]
            unit = math.gcd(*(k for _, k in run))
            yield affine(0, {atom: k // unit for atom, k in run})
