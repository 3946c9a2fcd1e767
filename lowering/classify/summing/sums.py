"""Sums: windows, prefixes, scatters, contractions, and otherwise SUM."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.movement.scatters import scatter_sum
from lowering.classify.running import prefix_sum
from lowering.classify.summing.convolutions import convolution
from lowering.classify.summing.matmuls import matmul
from lowering.classify.summing.pools import average_pool, sum_of_window
from lowering.classify.summing.transposed import transposed_convolution
from lowering.classify.summing.unread import read_where
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.linear import volume
from lowering.formula.core.logic import all_of, negate
from lowering.formula.core.nodes import Lookup, is_reduction
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import opened, reduction
from lowering.formula.core.scalar import apply, select
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, Const, Term, located, real
from lowering.formula.floats.algebra import IsWhole, factors, is_moderate, product, with_factors
from lowering.formula.floats.float_ranges import is_finite, stays_finite
from lowering.formula.floats.sentinels import is_nonzero_mass
from lowering.formula.indices.counting import is_never_empty
from lowering.formula.reductions.pieces import is_nonzero

_MOST_DISTINCT_FACTORS = 8


@frozen
class Summand:
    """The body of a sum, which is zero where `tests` fail, and matters only where `context` holds.

    `is_whole` says which of its products are one factor.
    """

    body: Term
    tests: tuple[Term, ...]
    context: tuple[Term, ...]
    is_whole: IsWhole

    def part(self, kept: Collection[Term]) -> Term:
        """The product of the `kept` factors, grouped as the kernel has them."""
        return with_factors(self.body, lambda f: f if f in kept else REAL_ONE, self.is_whole)


@frozen
class Side:
    """Some factors of a summand, which are zeroed where `tests` fail."""

    factors: tuple[Term, ...] = ()
    tests: tuple[Term, ...] = ()

    @property
    def free(self) -> frozenset[Term]:
        return frozenset().union(*(term.free for term in (*self.factors, *self.tests)))

    def __or__(self, other: Side) -> Side:
        return Side(self.factors + other.factors, self.tests + other.tests)


def lower_sum(lowerer: Lowerer, term: Term) -> Labelled:
    axes, summand, outside, scale = _taken_apart(lowerer, term)
    lowerer = lowerer.masked if summand.tests else lowerer
    value, scale = _sum(lowerer, axes, summand, scale, may_pool=not lowerer.is_stepped(term))
    return _times(lowerer, value, outside, scale)


def scaled_pool(lowerer: Lowerer, term: Term) -> Labelled | None:
    """A sum over a window times a factor that needs no data, which may be the pool's own."""
    coefficient, above, below = factors(term)
    total, *others = [factor for factor in (*above, *below) if factor.is_data]
    if others or total in below or not is_reduction(total, "add"):
        return None
    known = product(coefficient, [factor for factor in above if factor is not total], below)
    if not known.free <= total.free or lowerer.is_stepped(total):
        return None
    axes, summand, outside, scale = _taken_apart(lowerer, total)
    lowerer = lowerer.masked if summand.tests else lowerer
    if _two_sides(lowerer, summand, frozenset(axes)):
        return None
    guard, scale = all_of(*summand.tests), product(1, (scale, known))
    pooled = average_pool(lowerer, axes, guard, summand.body, scale)
    return pooled and _times(lowerer, pooled[0], outside, pooled[1])


def _times(lowerer: Lowerer, value: Labelled, outside: Term, scale: Term) -> Labelled:
    if outside.op == "divide" and outside.args[0] is REAL_ONE:
        value, outside = (
            lowerer.layout.apply("DIV", value, lowerer.value(outside.args[1])),
            REAL_ONE,
        )
    rest = product(1, (outside, scale))
    if isinstance(rest, Const) and math.isclose(rest.value, 1, rel_tol=2e-7):
        return value
    return lowerer.layout.apply("MUL", value, lowerer.value(rest))


def _taken_apart(lowerer: Lowerer, term: Term) -> tuple[list[Term], Summand, Term, Term]:
    """A sum's axes and summand, the factors that move out of it, and its constant factor."""
    axes, (guard, body) = opened(term)
    is_whole = functools.partial(_is_prescaled, lowerer, frozenset(axes))
    coefficient, above, below = factors(body, is_whole)
    context = [test for f in above if f.op == "context" for test in conjuncts(f.args[0])]
    above = [factor for factor in above if factor.op != "context"]
    facts = lowerer.simplify.no_facts.given(*context)
    can_be_empty = not is_never_empty(axes, guard, facts)

    def stays(factor: Term) -> bool:
        is_unsafe = can_be_empty and (factor in below or not _is_safe(lowerer, factor))
        return (
            is_unsafe
            or factor.op == "const"
            or not factor.free.isdisjoint(axes)
            or _scales_weights(lowerer, factor, above)
        )

    whole = Summand(body, conjuncts(guard), tuple(context), is_whole)
    inner = {factor for factor in (*above, *below) if stays(factor)}
    outside = whole.part({*above, *below} - inner)
    scale = real(coefficient / (volume(axes) if is_reduction(term, "mean") else 1))
    return axes, replace(whole, body=located(whole.part(inner), body.span)), outside, scale


def _is_prescaled(lowerer: Lowerer, reduced: frozenset[Term], term: Term) -> bool:
    """A value that is scaled before it meets another: that may be what keeps both in range."""
    for value, scale in (term.args, term.args[::-1]) if term.op in ("mul", "divide") else ():
        is_known = (
            is_moderate(scale.value) if isinstance(scale, Const) else lowerer.is_constant(scale)
        )
        is_known = is_known or is_nonzero_mass(scale, lowerer.simplify.no_facts)
        if not is_known and reduced.isdisjoint(scale.free) and scale.free <= value.free:
            return sum(not reduced.isdisjoint(f.free) for f in factors(value)[1]) == 1
    return False


def _is_safe(lowerer: Lowerer, factor: Term) -> bool:
    """Is it finite even where the kernel does not compute it?"""
    if factor.is_data and lowerer.is_constant(factor) and stays_finite(factor):
        return lowerer.has_finite_weights(factor)
    return is_finite(factor)


def _scales_weights(lowerer: Lowerer, factor: Term, above: list[Term]) -> bool:
    return lowerer.is_constant(factor) and any(
        other is not factor and factor.free < other.free and lowerer.is_constant(other)
        for other in above
    )


def _sum(
    lowerer: Lowerer, axes: list[Term], summand: Summand, scale: Term, may_pool: bool
) -> tuple[Labelled, Term]:
    """The sum, and what it has yet to be multiplied by."""
    guard, body = all_of(*summand.tests), summand.body
    if (
        found := prefix_sum(lowerer, axes, guard, body) or scatter_sum(lowerer, axes, guard, body)
    ) is not None:
        return found, scale
    if (sides := _two_sides(lowerer, summand, frozenset(axes))) is not None:
        return _contraction(lowerer, axes, summand, *_zeroed(lowerer, summand, sides)), scale
    masked = select(guard, body, REAL_ZERO)
    if may_pool and (pooled := average_pool(lowerer, axes, guard, body, scale)):
        return pooled
    if not may_pool and (found := sum_of_window(lowerer, axes, guard, body)):
        return found, scale
    value = lowerer.reframed(masked)
    present = [axis for axis in axes if axis in value.axes]
    scale = product(volume(axes) / volume(present), (scale,))
    return lowerer.layout.reduce("add", value, present), scale


def _two_sides(lowerer: Lowerer, summand: Summand, reduced: frozenset[Term]) -> list[Side] | None:
    """The factors in two groups of least total size, if that is less work than one product."""
    _, above, below = factors(summand.body, summand.is_whole)
    parts, tests = [Side((factor,)) for factor in dict.fromkeys((*above, *below))], summand.tests
    # A masked factor that may be infinite cannot be multiplied by zero.
    unsafe = [p for p in parts if tests and (p.factors[0] in below or not stays_finite(*p.factors))]
    if unsafe:
        parts = [
            *(part for part in parts if part not in unsafe),
            sum_of([*unsafe, Side((), tests)]),
        ]
        tests = ()
    groups: dict[tuple[frozenset[Term], bool], Side] = {}
    for part in parts:
        key = (part.free, all(map(lowerer.is_constant, part.factors)))
        groups[key] = groups.get(key, Side()) | part
    if not 1 < len(groups) <= _MOST_DISTINCT_FACTORS:
        return None
    options: list[tuple[int, int, list[Side]]] = []
    for choice in itertools.product((0, 1), repeat=len(groups) - 1):
        members = [
            [key for key, side in zip(groups, (0, *choice), strict=True) if side == n]
            for n in (0, 1)
        ]
        sides = [sum_of([groups[key] for key in keys]) for keys in members]
        for test in tests:
            costs = [
                (
                    volume(side.free | test.free) - volume(side.free),
                    test not in _idle_tests(lowerer, summand, side),
                    volume(side.free),
                )
                for side in sides
            ]
            sides[costs[1] < costs[0]] |= Side(tests=(test,))
        first, second = (side.free for side in sides)
        if first & second & reduced and (first ^ second) - reduced:
            mixes = sum(len({is_constant for _, is_constant in keys}) > 1 for keys in members)
            options.append(((volume(first) + volume(second)) * (1 + mixes), len(options), sides))
    return min(options)[2] if options else None


def _idle_tests(lowerer: Lowerer, summand: Summand, side: Side) -> list[Term]:
    """Tests where the side is zero without being made so."""
    return [
        test
        for factor in side.factors
        if factor in factors(summand.body, summand.is_whole)[1]
        and all(_is_safe(lowerer, other) for other in side.factors if other is not factor)
        for test in conjuncts(is_nonzero(factor))
    ]


def _zeroed(lowerer: Lowerer, summand: Summand, sides: list[Side]) -> list[Side]:
    """Each side with the tests that it needs, so that no unread byte meets a zero."""
    taps = [f for side in sides for f in side.factors if isinstance(f, Lookup) and not f.is_data]
    holes = [negate(apply("eq", f, REAL_ZERO)) for f in taps if not f.table.values.all()]
    result = []
    for side in sides:
        idle = _idle_tests(lowerer, summand, side)
        tests = [test for test in side.tests if test not in idle]
        missing = [test for test in (*summand.tests, *holes) if test not in side.tests]
        if missing and not all(_is_safe(lowerer, factor) for factor in side.factors):
            body = summand.part(side.factors)
            tests += read_where(body, side.tests, missing, summand.context, lowerer.simplify)
        result.append(replace(side, tests=tuple(tests)))
    return result


def sum_of(sides: Sequence[Side]) -> Side:
    return functools.reduce(Side.__or__, sides, Side())


def _contraction(
    lowerer: Lowerer, axes: list[Term], summand: Summand, first: Side, second: Side
) -> Labelled:
    shared = [axis for axis in axes if axis in first.free and axis in second.free]
    terms = []
    for side in (first, second):
        own = [axis for axis in axes if axis in side.free and axis not in shared]
        body = summand.part(side.factors)
        terms.append(located(reduction("add", own, all_of(*side.tests), body), body.span))
    value = _product_of(lowerer, shared, terms)
    absent = volume(axis for axis in axes if axis not in first.free | second.free)
    return value if absent == 1 else lowerer.layout.apply("MUL", value, lowerer.value(real(absent)))


def _product_of(lowerer: Lowerer, shared: list[Term], terms: list[Term]) -> Labelled:
    for data, weights in (terms, terms[::-1]):
        if lowerer.is_constant(data) and not lowerer.is_constant(weights):
            continue
        for match in (transposed_convolution, convolution):
            if (found := match(lowerer, shared, data, weights)) is not None:
                return found
    return matmul(lowerer, shared, *terms)
