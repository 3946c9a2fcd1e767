"""Sums: windows, prefixes, scatters, contractions, and otherwise SUM or MEAN."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowering.classify.convolutions import convolution
from lowering.classify.labelled import Labelled
from lowering.classify.matmuls import matmul
from lowering.classify.pools import average_pool
from lowering.classify.scans import prefix_sum
from lowering.classify.scatters import scatter_sum
from lowering.classify.transposed import transposed_convolution
from lowering.formula.algebra import factors, is_finite, product
from lowering.formula.counting import is_never_empty
from lowering.formula.linear import volume
from lowering.formula.logic import all_of
from lowering.formula.ranges import conjuncts
from lowering.formula.rewrite import opened, reduction
from lowering.formula.scalar import select
from lowering.formula.terms import REAL_ONE, REAL_ZERO, Term, located, real

if TYPE_CHECKING:
    from lowering.classify.lowerer import Lowerer

_MOST_DISTINCT_FACTORS = 8


@dataclass(frozen=True)
class Side:
    """A product of factors, which is zero where `tests` fail."""

    above: tuple[Term, ...] = ()
    below: tuple[Term, ...] = ()
    tests: tuple[Term, ...] = ()

    @property
    def free(self) -> frozenset[Term]:
        return frozenset().union(*(term.free for term in (*self.above, *self.below, *self.tests)))

    @property
    def guard(self) -> Term:
        return all_of(*self.tests)

    @property
    def body(self) -> Term:
        return product(1, self.above, self.below)

    def summed(self, axes: Sequence[Term]) -> Term:
        return reduction("add", axes, self.guard, self.body)

    def __or__(self, other: Side) -> Side:
        return Side(self.above + other.above, self.below + other.below, self.tests + other.tests)


def scaled_sum(lowerer: Lowerer, term: Term, scale: Term = REAL_ONE) -> Labelled:
    """`scale`, which needs no data, times a sum or a mean."""
    axes, (guard, body) = opened(term)
    coefficient, above, below = factors(body)
    scale = product(coefficient / (volume(axes) if term.attr[0] == "mean" else 1), (scale,))
    reduced = frozenset(axes)
    can_be_empty = not is_never_empty(axes, guard, lowerer.simplify.no_facts)

    def stays(factor: Term, is_divisor: bool) -> bool:
        is_unsafe = can_be_empty and (is_divisor or not is_finite(factor))
        return (
            is_unsafe
            or not reduced.isdisjoint(factor.free)
            or _scales_weights(lowerer, factor, above)
        )

    inner = Side(
        tuple(f for f in above if stays(f, False)),
        tuple(f for f in below if stays(f, True)),
        conjuncts(guard),
    )
    outside = product(
        1, [f for f in above if not stays(f, False)], [f for f in below if not stays(f, True)]
    )
    lowerer = lowerer.masked if inner.tests else lowerer
    value, scale = _sum(lowerer, axes, inner, scale)
    rest = product(1, (outside, scale))
    if rest.op == "const" and math.isclose(rest.attr, 1, rel_tol=2e-7):
        return value
    return lowerer.layout.apply("MUL", value, lowerer.value(rest))


def _scales_weights(lowerer: Lowerer, factor: Term, above: list[Term]) -> bool:
    return lowerer.is_constant(factor) and any(
        other is not factor and factor.free < other.free and lowerer.is_constant(other)
        for other in above
    )


def _sum(lowerer: Lowerer, axes: list[Term], whole: Side, scale: Term) -> tuple[Labelled, Term]:
    """The sum, and what it has yet to be multiplied by."""
    guard, body = whole.guard, whole.body
    if (
        found := prefix_sum(lowerer, axes, guard, body) or scatter_sum(lowerer, axes, guard, body)
    ) is not None:
        return found, scale
    if (sides := _two_sides(lowerer, whole, frozenset(axes))) is not None:
        return _contraction(lowerer, axes, *sides), scale
    if (pooled := average_pool(lowerer, axes, guard, body, scale)) is not None:
        return pooled
    value = lowerer.reframed(select(guard, body, REAL_ZERO))
    present = [axis for axis in axes if axis in value.axes]
    scale = product(volume(axes) / volume(present), (scale,))
    if not present:
        return value, scale
    if scale.op == "const" and math.isclose(scale.attr * volume(present), 1, rel_tol=2e-7):
        return lowerer.layout.reduce("MEAN", value, present), REAL_ONE
    return lowerer.layout.reduce("SUM", value, present), scale


def _two_sides(lowerer: Lowerer, whole: Side, reduced: frozenset[Term]) -> tuple[Side, Side] | None:
    """The factors in two groups of least total size, if that is less work than one product."""
    parts = [*(Side(above=(f,)) for f in whole.above), *(Side(below=(f,)) for f in whole.below)]
    tests = Side(tests=whole.tests)
    if whole.tests:  # a masked factor that may be infinite cannot be multiplied by zero
        unsafe = [part for part in parts if part.below or not is_finite(part.above[0])]
        if unsafe:
            parts = [part for part in parts if part not in unsafe]
            parts.append(sum_of([*unsafe, tests]))
            tests = Side()
    groups: dict[tuple[frozenset[Term], bool], Side] = {}
    for part in parts:
        key = (part.free, all(map(lowerer.is_constant, (*part.above, *part.below))))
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
        for test in tests.tests:
            growth = [volume(side.free | test.free) - volume(side.free) for side in sides]
            is_second = (growth[1], volume(sides[1].free)) < (growth[0], volume(sides[0].free))
            sides[is_second] |= Side(tests=(test,))
        first, second = (side.free for side in sides)
        if first & second & reduced and (first ^ second) - reduced:
            mixes = sum(len({is_constant for _, is_constant in keys}) > 1 for keys in members)
            options.append(((volume(first) + volume(second)) * (1 + mixes), len(options), sides))
    if not options:
        return None
    first_side, second_side = min(options)[2]
    return first_side, second_side


def sum_of(sides: Sequence[Side]) -> Side:
    total = Side()
    for side in sides:
        total |= side
    return total


def _contraction(lowerer: Lowerer, axes: list[Term], first: Side, second: Side) -> Labelled:
    shared = [axis for axis in axes if axis in first.free and axis in second.free]
    own = [
        [axis for axis in axes if axis in side.free and axis not in shared]
        for side in (first, second)
    ]
    terms = [
        located(side.summed(only), side.body.span)
        for side, only in zip((first, second), own, strict=True)
    ]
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
