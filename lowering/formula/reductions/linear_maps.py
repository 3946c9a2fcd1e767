"""Small constant linear maps that are written out, one result at a time.

In goes a value that chooses its formula by an index; out comes one sum with a table of weights,
which is then a product or a convolution:

    y[i, b<2] = select(b >= 1, x[2i] - x[2i + 1], x[2i] + x[2i + 1])
              = sum{k<2} x[2i + k] * table(b, k)

The results are *bands*, and the values that they mix are *taps*. A tap may be any term, so long as
all taps differ only in their indices. What is done alike to every band stays outside the sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowering.formula.core.index import lookup
from lowering.formula.core.linear import row_major, volume
from lowering.formula.core.logic import all_of, equal
from lowering.formula.core.nodes import Binder, is_reduction
from lowering.formula.core.rewrite import at_each_point, opened, rebuild, reduction, substitute
from lowering.formula.core.scalar import STEPS, apply, is_index_choice, select
from lowering.formula.core.terms import (
    FALSE,
    REAL_ZERO,
    TRUE,
    Const,
    Term,
    extent,
    integer,
    located,
    real,
    variable,
    walk,
)
from lowering.formula.floats.algebra import factors
from lowering.formula.floats.float_ranges import may_be_mask
from lowering.formula.indices.tabulate import fitted, table_of
from lowering.formula.reductions.rerolling import as_function, pattern_of, roll
from lowering.formula.reductions.stencils import completed

_MOST_BANDS = _MOST_TAPS = 64
_MOST_TERMS = 4000
_MOST_POINTS = 1 << 22
_LEAST_USES_OF_A_TAP = 1.5  # on average. Below it, the bands are separate sums or mere copies
_LEAST_DENSITY = 1 / 8
_LARGEST_BIAS = 256.0  # a larger constant may be a baseline, which must be taken away first
_Tap = tuple[Term, Term]  # a guard, and the value where it holds


def with_bands_mixed(
    axes: Sequence[Term], value: Term, simplify: Callable[[Term], Term]
) -> tuple[tuple[Term, ...], Term] | None:
    """The same values in the same order, with a linear map in place of a choice between bands."""
    blocks = _blocks(value)
    if not blocks or not blocks.keys() <= set(axes):
        return None
    parts = {a: (variable(extent(a) // size), variable(size)) for a, size in blocks.items()}
    bands = [parts[axis][0] for axis in axes if axis in parts]
    blocked = substitute(value, {axis: row_major(own) for axis, own in parts.items()})
    cases = [simplify(at(blocked)) for at in at_each_point(bands)]
    if (mixed := as_linear_map(cases, bands)) is None:
        return None
    split = (part for axis in axes for part in parts.get(axis, (axis,)))
    return tuple(part for part in split if part.op == "var"), simplify(mixed)


def _blocks(value: Term) -> dict[Term, int]:
    """The axes along which `value` changes its formula, each with the length of one band."""
    terms = list(walk(value, into=lambda term: term.is_data and not isinstance(term, Binder)))
    if len(terms) > _MOST_TERMS:
        return {}
    choices = (t for t in terms if t.op == "select" and t.args[1].is_data and t.args[2].is_data)
    cuts: dict[Term, set[int]] = {}
    for test in (choice.args[0] for choice in choices):
        if test.is_data or volume(test.free) > _MOST_POINTS:
            continue
        own = list(test.free)
        table = table_of(test, own)
        for n, axis in enumerate(own):
            changes = np.moveaxis(np.diff(table, axis=n), n, 0).reshape(extent(axis) - 1, -1)
            cuts.setdefault(axis, set()).update((np.flatnonzero(changes.any(1)) + 1).tolist())
    tables = [t for t in terms if t.op == "table" and t.kind == "float"]
    for axis in (axis for table in tables for axis in table.free if len(tables) > 1):
        cuts[axis] = set(range(1, min(extent(axis), _MOST_BANDS + 1)))
    blocks = {axis: math.gcd(extent(axis), *own) for axis, own in cuts.items() if own}
    count = math.prod(extent(axis) // size for axis, size in blocks.items())
    formulas = math.prod(len(own) + 1 for own in cuts.values())
    return blocks if count <= min(_MOST_BANDS, 2 * formulas) else {}


def as_linear_map(cases: Sequence[Term], bands: Sequence[Term]) -> Term | None:
    """A term that is each of `cases` in turn, at the points of `bands`."""
    some = next((case for case in cases if case.is_data), None)
    found: list[Term] = []
    mixed = some and _shared([case if case.is_data else some for case in cases], bands, found)
    if not found:
        return None
    for number, case in enumerate(cases):
        if mixed and not case.is_data:
            mixed = select(equal(row_major(bands), integer(number)), case, mixed)
    return mixed


def _shared(
    cases: Sequence[Term], bands: Sequence[Term], found: list[Term], is_stepped: bool = False
) -> Term | None:
    """A map, which is added to `found`, or the operation that all cases end with, on such terms."""
    first = cases[0]
    if len(set(cases)) == 1:
        return first
    if first.kind == "float" and (mixed := _mixed(cases, bands, is_stepped)):
        found.append(mixed)
        return mixed
    alike, known = as_function(cases), len(found)
    whole = alike and substitute(alike[1], {alike[0]: row_major(bands)})
    kinds = {(case.op, len(case.args), case.fields[1:]) for case in cases}
    if len(kinds) > 1 or not first.is_data or first.op == "load" or isinstance(first, Binder):
        return whole
    args = []
    for column in zip(*(case.args for case in cases), strict=True):
        if (arg := _shared(column, bands, found, is_stepped or first.op in STEPS)) is None:
            return whole
        args.append(arg)
    return rebuild(first, args) if len(found) > known or not whole else whole


@dataclass
class _Band:
    """The sum of `bias` and each (tap + its shift) times its weight.

    If it `is_stepped`, a rounding follows, so a factor of a sum moves inside only if that is exact.
    """

    is_stepped: bool
    bias: float = 0.0
    weights: dict[tuple[_Tap, float], float] = field(default_factory=dict)
    spent: int = 0

    def take(self, term: Term, weight: float, guard: Term) -> bool:
        """Whether `term` could be taken apart."""
        self.spent += 1
        if guard is FALSE or term is REAL_ZERO:
            return True
        if not term.is_data or self.spent > _MOST_TERMS:
            is_bias = isinstance(term, Const) and guard is TRUE and abs(term.value) <= _LARGEST_BIAS
            self.bias += weight * term.value if isinstance(term, Const) else 0
            return is_bias
        scale, above, below = factors(term)
        if len(above) == 1 and not below and above[0] is not term:
            return self.take(above[0], weight * scale, guard)
        if is_index_choice(term) and term.args[2] is REAL_ZERO:
            return self.take(term.args[1], weight, all_of(guard, term.args[0]))
        shift = 0.0
        for other, number in (term.args, term.args[::-1]) if term.op == "add" else ():
            if isinstance(number, Const) and abs(weight) != 1:  # (x - origin) * k stays so
                term, shift = other, number.value
        if not shift and (parts := _summands(term)):
            is_exact = not self.is_stepped or abs(math.frexp(weight)[0]) == 0.5
            return is_exact and all(self.take(x, weight, all_of(guard, own)) for own, x in parts)
        key = (guard, term), shift
        self.weights[key] = self.weights.get(key, 0.0) + weight
        return True


def _summands(term: Term) -> list[_Tap]:
    """The terms of an addition or of a short sum with constant weights, with their guards."""
    if term.op == "add":
        return [(TRUE, arg) for arg in term.args]
    if not is_reduction(term, "add") or volume(term.variables) > _MOST_TAPS:
        return []
    axes, (guard, body) = opened(term)
    if guard.is_data or sum(factor.is_data for factor in factors(body)[1]) > 1:
        return []
    return [(at(guard), at(body)) for at in at_each_point(axes)]


def _mixed(cases: Sequence[Term], axes: Sequence[Term], is_stepped: bool) -> Term | None:
    bands = [_Band(is_stepped) for _ in cases]
    if not all(band.take(case, 1.0, TRUE) for band, case in zip(bands, cases, strict=True)):
        return None
    keys = list(dict.fromkeys(key for band in bands for key in band.weights))
    taps, shifts = [tap for tap, _ in keys], [shift for _, shift in keys]
    # Tap 0 stands for the holes in their box.
    weights = np.array([[0, *(band.weights.get(key, 0) for key in keys)] for band in bands], "f")
    least = len(taps) * max(_LEAST_USES_OF_A_TAP, _LEAST_DENSITY * len(bands))
    is_mix = np.count_nonzero(weights) >= least and np.count_nonzero(weights, axis=1).max() > 1
    if not is_mix or not len(set(taps)) == len(taps) <= _MOST_TAPS or not (box := _boxed(taps)):
        return None
    # Plain sums may be of log-probabilities, where zero times minus infinity must not arise.
    if set(weights[:, 1:].flat) == {0, 1} and any(may_be_mask(value) for _, value in taps):
        return None
    summed, guard, value, numbers = box
    value = apply("add", value, fitted(np.array([0, *shifts], "f")[numbers], summed))
    table = lookup(weights[:, numbers].ravel(), row_major((*axes, *summed)))
    body = located(apply("mul", value, table), cases[0].span)
    biases = np.array([band.bias for band in bands], "f").reshape([*map(extent, axes)])
    return apply("add", reduction("add", summed, guard, body), fitted(biases, axes))


def _boxed(taps: Sequence[_Tap]) -> tuple[list[Term], Term, Term, np.ndarray] | None:
    """The axes, guard and value of a box of taps, and which tap, from 1, is at each point."""
    found = (pattern_of((), g, (x,), weight=real(n)) for n, (g, x) in enumerate(taps, 1))
    patterns = [pattern for pattern in found if pattern and pattern.size]
    if len(patterns) < len(taps) or len({pattern.template for pattern in patterns}) > 1:
        return None
    box = roll(patterns)
    if not box.is_affine and (whole := completed(patterns)):
        box = roll([whole])
    if not box.is_affine:
        return None
    return box.axes, box.guard, box.terms[0], table_of(box.weight, box.axes).astype(int)
