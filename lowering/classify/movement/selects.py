"""Selects. One on a range of indices is a pad, a concatenation or an update of a slice."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.movement.views import view
from lowering.classify.movement.windows import find_windows, unfolded
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core.index import extreme
from lowering.formula.core.linear import coefficient_of, combine, minus, plus, row_major, shifted
from lowering.formula.core.logic import all_of, in_range, negate, without
from lowering.formula.core.ranges import conjuncts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import branches, select
from lowering.formula.core.terms import (
    FALSE,
    REAL_ZERO,
    TRUE,
    ZERO,
    Integer,
    Term,
    extent,
    integer,
    walk,
)
from lowering.formula.indices.counting import interval
from lowering.formula.indices.domain import split_guard
from lowering.formula.indices.tabulate import table_of
from lowering.formula.output_axes import framed
from lowering.graph.ir import Tensor

_MOST_PARTS = 32
Box = dict[Term, tuple[int, int]]


def box_of(condition: Term) -> tuple[Box, Term]:
    """The range [start, end) to which `condition` confines each axis, and its other tests."""
    tests: dict[Term, list[Term]] = {}
    for test in conjuncts(condition):
        if not test.is_data and len(test.free) == 1:
            tests.setdefault(next(iter(test.free)), []).append(test)
    box = {}
    for axis, own in tests.items():
        inside = np.flatnonzero(table_of(all_of(*own), (axis,)))
        if 0 < len(inside) < extent(axis) and inside[-1] - inside[0] + 1 == len(inside):
            box[axis] = (int(inside[0]), int(inside[-1]) + 1)
            condition = without(condition, all_of(*own))
    return box, condition


def restricted(lowerer: Lowerer, term: Term, box: Box) -> tuple[dict[Term, Term], Term]:
    """A shorter axis for each of `box`, and `term` over those."""
    short = {axis: lowerer.stand_in(axis, end - start) for axis, (start, end) in box.items()}
    moved = substitute(term, {axis: shifted(short[axis], box[axis][0]) for axis in box})
    return short, lowerer.simplify(moved)


def lower_select(lowerer: Lowerer, term: Term) -> Labelled:
    (condition, then, otherwise), cases = term.args, branches(term)
    for test, inside, outside in cases:
        box, rest = box_of(test)
        if box and outside.op == "const" and lowerer.may_cut(term):
            return _padded(lowerer, box, select(rest, inside, outside), outside)
    for test, inside, outside in cases:
        if found := _updated(lowerer, test, inside, outside):
            return found
    for test, _, _ in cases:
        if (box := box_of(test)[0]) and lowerer.may_cut(term):
            axis = lowerer.layout.in_order(box)[0]
            if len(cuts := _cuts(term, axis)) <= _MOST_PARTS:
                return _concatenated(lowerer, term, axis, cuts)
    for test, inside, outside in cases:
        is_padding = outside.op == "const" and not test.is_data
        if is_padding and (found := _patches(lowerer, test, inside, outside)):
            return found
    masked = lowerer.masked
    return lowerer.layout.apply(
        "SELECT_V2", lowerer.value(condition), masked.value(then), masked.value(otherwise)
    )


def _groups(order: Sequence[Term], alone: Sequence[Term]) -> list[tuple[Term, ...]]:
    runs = itertools.groupby(order, lambda axis: axis if axis in alone else None)
    return [tuple(run) for _, run in runs]


def _order_for(lowerer: Lowerer, value: Labelled, short: dict[Term, Term]) -> list[Term]:
    """The value's own order, in terms of the full axes, with those that it lacks put in."""
    full = {new: old for old, new in short.items() if new.op == "var"}
    order = [full.get(axis, axis) for axis in value.axes]
    for axis in short:
        if axis not in order:
            order.insert(lowerer.layout.place_for(axis, order), axis)
    return order


def _shaped(
    lowerer: Lowerer, value: Labelled, groups: list[tuple[Term, ...]], short: dict[Term, Term]
) -> Tensor:
    shortened = [
        [a for a in (short.get(axis, axis) for axis in group) if a.op == "var"] for group in groups
    ]
    return lowerer.layout.grouped(value, shortened)


def _padded(lowerer: Lowerer, box: Box, inside: Term, fill: Term) -> Labelled:
    short, inside = restricted(lowerer, inside, box)
    value = lowerer.reframed(inside)
    order = _order_for(lowerer, value, short)
    groups = _groups(order, list(box))
    amounts = [
        [box[g[0]][0], extent(g[0]) - box[g[0]][1]] if g[0] in box else [0, 0] for g in groups
    ]
    return Labelled(
        pad(lowerer, _shaped(lowerer, value, groups, short), amounts, fill), tuple(order)
    )


def pad(lowerer: Lowerer, tensor: Tensor, amounts: list[list[int]], fill: Term) -> Tensor:
    if fill in (ZERO, REAL_ZERO, FALSE):
        return lowerer.builder.op("PAD", tensor, amounts)
    return lowerer.builder.op("PADV2", tensor, amounts, lowerer.value(fill).tensor)


def _cuts(term: Term, axis: Term) -> list[int]:
    """Where along `axis` a chain of selects changes its choice."""

    def is_link(part: Term) -> bool:
        return part.op == "select" and axis in part.free

    conditions = dict.fromkeys(part.args[0] for part in walk(term, into=is_link) if is_link(part))
    spans = (box_of(test)[0].get(axis, ()) for c in conditions for test in (c, negate(c)))
    return sorted({0, extent(axis)}.union(*spans))


def _concatenated(lowerer: Lowerer, term: Term, axis: Term, cuts: list[int]) -> Labelled:
    pieces = [restricted(lowerer, term, {axis: span}) for span in itertools.pairwise(cuts)]
    values = [_in_its_own_axes(lowerer, piece) for _, piece in pieces]
    largest = max(
        range(len(values)), key=lambda n: (not values[n].is_constant, len(values[n].axes))
    )
    others = {a: a for value in values for a in value.axes if a in term.free}
    order = _order_for(lowerer, values[largest], others | pieces[largest][0])
    groups = _groups(order, (axis,))
    tensors = [
        _shaped(lowerer, value, groups, short)
        for value, (short, _) in zip(values, pieces, strict=True)
    ]
    return Labelled(
        lowerer.builder.op("CONCATENATION", *tensors, axis=groups.index((axis,))), tuple(order)
    )


def _in_its_own_axes(lowerer: Lowerer, part: Term) -> Labelled:
    """The axes of a concatenation suit all its parts at once, and so may cut through each."""
    old, ranks = lowerer.layout.in_order(part.free), lowerer.layout.ranks
    is_plain = not part.height and not any(term.op == "div" for term in walk(part))
    if is_plain or not old or not ranks.keys() >= part.free:
        return lowerer.reframed(part)
    new, term = framed(old, part, lowerer.simplify)
    if new == old:
        return lowerer.reframed(part)
    ranks.update((axis, ranks[old[0]] + n / (len(new) + 1)) for n, axis in enumerate(new))
    return Labelled(lowerer.layout.spread(lowerer.reframed(term), new), old)


def _moving_range(condition: Term, axis: Term) -> tuple[Term, int, Term] | None:
    """(start, count, other tests), if `condition` keeps `axis` to a run that starts at a scalar."""
    own, rest = split_guard(condition, (axis,))
    if own.op == "eq0" and abs(k := coefficient_of(own.args[0], axis)) == 1:
        start = combine(0, ((axis, 1), (own.args[0], -k)))
        return None if start.free else (start, 1, rest)
    found = interval(axis, own)
    if found is None or len(found.lows) != 2 or len(found.highs) != 2:
        return None
    start, count = found.lows[1], shifted(minus(found.highs[1], found.lows[1]), 1)
    return (
        (start, count.value, rest)
        if start.is_data and not start.free and isinstance(count, Integer)
        else None
    )


def _updated(lowerer: Lowerer, condition: Term, fresh: Term, old: Term) -> Labelled | None:
    """A run of rows at an offset that is known only at run time, such as a step of a KV cache."""
    for axis in lowerer.layout.in_order(condition.free):
        if (found := _moving_range(condition, axis)) is None or found[1] > extent(axis):
            continue
        start, count, rest = found
        last_start = extent(axis) - count
        short = lowerer.stand_in(axis, count)
        promised = lowerer.simplify.no_facts.given(lowerer.promised)
        fits, rest = in_range(start, last_start + 1, promised), lowerer.simplify(rest, promised)
        if count > 1 and in_range(start, last_start + 1, promised.given(rest)) is not TRUE:
            continue
        if lowerer.promised is not TRUE:
            lowerer.promise("a position that comes from a buffer keeps the stores inside theirs")
        # A row outside lands on the nearest one, which must be written back as it was.
        clamped = extreme("min", extreme("max", start, ZERO), integer(last_start))
        clamped, keeps = start if fits is TRUE else clamped, all_of(rest, fits)
        rows = [
            substitute(x, {axis: plus(at, short)}) for x, at in ((fresh, start), (old, clamped))
        ]
        outside = _outside_of(old, without(condition, rest))
        # A part of a row is written alone, unless other parts were written with it.
        box = box_of(rest)[0] if outside is old else {}
        narrow, update = restricted(lowerer, select(keeps, *rows), box)
        base, value = lowerer.value(outside), lowerer.reframed(update)
        narrow[axis] = short
        others = (a for a in value.axes if a not in narrow.values())
        order = _order_for(lowerer, base, {a: a for a in (axis, *box, *others)})
        groups = _groups(order, list(narrow))
        index = lowerer.builder.reshape(lowerer.masked.value(clamped).tensor, (1,))
        if len(groups) > 1:
            at = groups.index((axis,))
            index = lowerer.builder.op("PAD", index, [[at, len(groups) - 1 - at]])
        if any(corner := [box.get(group[0], (0, 0))[0] for group in groups]):
            index = lowerer.builder.op("ADD", index, np.array(corner, np.int32))
        operands = _shaped(lowerer, base, groups, {}), _shaped(lowerer, value, groups, narrow)
        return Labelled(lowerer.builder.op("DYNAMIC_UPDATE_SLICE", *operands, index), tuple(order))
    return None


def _outside_of(term: Term, run: Term) -> Term:
    """`term` without what it has only in `run`, such as the other lanes of an appended vector."""
    while term.op == "select" and without(run, term.args[0]) is TRUE:
        term = term.args[2]
    return term


def _patches(lowerer: Lowerer, guard: Term, value: Term, fill: Term) -> Labelled | None:
    """Overlapping windows of a padded image, as im2col takes them: pad first, then slice."""
    pairs = [
        sorted(test.free, key=lambda axis: (extent(axis), axis.serial))
        for test in conjuncts(guard)
        if len(test.free) == 2
    ]
    taps = list(dict.fromkeys(pair[0] for pair in pairs))
    windows = (
        find_windows(lowerer, guard, value, value.free.difference(taps), taps)
        if value.op == "load"
        else []
    )
    if not windows:
        return None
    positions, guard, value = unfolded(lowerer, windows, guard, value)
    padded = lowerer.reframed(select(guard, value, fill))
    at = {position: window.position for position, window in zip(positions, windows, strict=True)}
    return view(
        lowerer,
        padded.tensor,
        row_major(padded.axes, [at.get(axis, axis) for axis in padded.axes]),
        lowerer.name_of(value),
    )
