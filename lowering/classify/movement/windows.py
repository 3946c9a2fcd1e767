"""Windows: an output axis and a summed one that only occur as `stride * o + dilation * k`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.formula.core.index import lookup
from lowering.formula.core.linear import coefficient_of, combine, linear, scaled, shifted
from lowering.formula.core.logic import all_of, at_least_zero, index_tests
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import Term, by_age, extent, walk
from lowering.formula.indices.dimensions import Dimension, dimensions
from lowering.formula.indices.domain import index_forms
from lowering.formula.indices.tabulate import table_of


@frozen
class Window:
    """A negative `dilation` means that the taps run against the output."""

    output: Term
    tap: Term
    stride: int
    dilation: int

    @property
    def length(self) -> int:
        """Of the stretch of input that all windows cover."""
        return (
            self.stride * (extent(self.output) - 1)
            + abs(self.dilation) * (extent(self.tap) - 1)
            + 1
        )

    @property
    def position(self) -> Term:
        start = max(0, -self.dilation * (extent(self.tap) - 1))
        return combine(start, ((self.output, self.stride), (self.tap, self.dilation)))

    def fits(self, form: Term) -> bool:
        return (
            coefficient_of(form, self.output) * self.dilation
            == coefficient_of(form, self.tap) * self.stride
        )


def load_dimensions(lowerer: Lowerer, guard: Term, value: Term) -> Iterator[list[Dimension]]:
    facts = lowerer.simplify.no_facts.given(guard)
    for load in (term for term in walk(value) if term.op == "load" and term.free):
        yield dimensions(linear(load.args[0])[1], facts)


def window_of(form: Term, outputs: frozenset[Term], taps: Sequence[Term]) -> Window | None:
    coefficients = linear(form)[1]
    output, tap = (next((a for a in coefficients if a in among), None) for among in (outputs, taps))
    if len(coefficients) != 2 or output is None or tap is None or output is tap:
        return None
    unit = math.gcd(*coefficients.values()) * (1 if coefficients[output] > 0 else -1)
    return Window(output, tap, coefficients[output] // unit, coefficients[tap] // unit)


def find_windows(
    lowerer: Lowerer, guard: Term, value: Term, outputs: frozenset[Term], taps: Sequence[Term]
) -> list[Window]:
    """At most two, outermost first. Windows that merely tile the input count only as a pair."""
    forms = index_forms((value,), (*outputs, *taps))
    shapes = list(load_dimensions(lowerer, guard, value))
    tests = [test for test in conjuncts(guard) if len(test.free) == 2 and not test.is_data]
    # A guard that came from a table says which axes belong together; the address says how.
    paired = [
        combine(0, ((a, coefficient_of(f, a)) for a in test.free)) for test in tests for f in forms
    ]
    overlapping = [
        *(d.index for found in shapes for d in found),
        *paired,
        *(f for f in forms if not _is_address(f, value)),
    ]
    pairs = itertools.product(forms[:2], by_age(outputs), taps)
    tiling = [
        combine(0, ((output, step), (tap, unit)))
        for form, output, tap in pairs
        if 0
        < (unit := coefficient_of(form, tap))
        <= (step := coefficient_of(form, output))
        <= unit * extent(tap)
        and step % unit == 0
    ]
    tiling.sort(key=lambda form: -max(linear(form)[1].values()))
    for candidates, least in ((overlapping, 1), (tiling[::-1], 2)):
        found: list[Window] = []
        for window in filter(None, (window_of(form, outputs, taps) for form in candidates)):
            is_new = all(window.output is not w.output and window.tap is not w.tap for w in found)
            if (
                is_new
                and all(map(window.fits, forms))
                and _guard_along(window, guard, window.output) is not None
            ):
                found.append(window)
        if len(found) >= least:
            return sorted(found, key=lambda window: _depth(window, forms, lowerer))[-2:]
    return []


def _is_address(form: Term, value: Term) -> bool:
    return any(term.op == "load" and term.args[0] is form for term in walk(value))


def _guard_along(window: Window, guard: Term, along: Term) -> Term | None:
    """`guard`, with its tests on the window's axes as tests on `along`, the position."""
    axes = (window.output, window.tap)
    own = [test for test in conjuncts(index_tests(guard, axes)) if test.free]
    own = [test for test in own if not all(map(window.fits, index_forms((test,), axes)))]
    others = [test for test in conjuncts(guard) if test not in own]
    if not all(map(window.fits, index_forms(others, axes))):
        return None
    if not own:
        return all_of(*(_moved(window, test, along) for test in others))
    holds, positions = table_of(all_of(*own), axes), table_of(window.position, axes)
    inside, outside = np.unique(positions[holds]), np.unique(positions[~holds])
    if not inside.size or np.intersect1d(inside, outside).size:
        return None
    first, last = int(inside[0]), int(inside[-1])
    tests = [at_least_zero(shifted(along, -first)), at_least_zero(combine(last, ((along, -1),)))]
    if ((outside > first) & (outside < last)).any():
        if inside.size + outside.size == positions.size:  # no two windows overlap
            return None  # rows under a mask, such as a causal one
        tests.append(
            at_least_zero(lookup(-np.isin(np.arange(window.length), outside).astype(int), along))
        )
    return all_of(*tests, *(_moved(window, test, along) for test in others))


def _moved(window: Window, term: Term, along: Term) -> Term:
    """`term` as a function of the position. Any solution of position == along will do."""
    steps = shifted(along, -linear(window.position)[0])
    output = pow(window.stride, -1, abs(window.dilation)) if abs(window.dilation) > 1 else 0
    tap = (1 - output * window.stride) // window.dilation
    return substitute(term, {window.output: scaled(steps, output), window.tap: scaled(steps, tap)})


def unfolded(
    lowerer: Lowerer, windows: Sequence[Window], guard: Term, value: Term
) -> tuple[list[Term], Term, Term]:
    """An axis for each window's positions, and the guard and the value over those."""
    positions = []
    for window in windows:
        positions.append(lowerer.stand_in(window.output, window.length))
        moved = _guard_along(window, guard, positions[-1])
        assert moved is not None
        guard, value = moved, _moved(window, value, positions[-1])
    guard = lowerer.simplify(guard)
    return positions, guard, lowerer.simplify(value, lowerer.simplify.no_facts.given(guard))


def _depth(
    window: Window, forms: Sequence[Term], lowerer: Lowerer
) -> tuple[int, tuple[float, int]]:
    """Sorts windows as they lie in memory, or else as they lie in the output."""
    return -abs(coefficient_of(forms[0], window.tap)) if forms else 0, lowerer.layout.rank(
        window.output
    )
