"""Who wrote this cell? A store's address, solved for the variables of its writers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.formula.core.index import floor_divide, lookup, modulo
from lowering.formula.core.linear import (
    affine,
    combine,
    linear,
    minus,
    part_of,
    row_major,
    scaled,
    shifted,
    volume,
)
from lowering.formula.core.logic import (
    all_of,
    at_least_zero,
    equal,
    in_range,
    index_tests,
    is_zero,
    less,
    without,
)
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import Substitution, reduction, substitute
from lowering.formula.core.terms import FALSE, TRUE, Term, extent, variable
from lowering.formula.indices.dimensions import Dimension, dimensions, reach_of
from lowering.formula.indices.domain import normalize
from lowering.formula.indices.tabulate import refitted, table_of

_MOST_TABLE_CELLS = 1 << 23
_MOST_PAIRS = 1 << 26


@frozen
class Inverse:
    """Where `hit` holds, the cell was written by `writer`, for each value of the `loose` axes.

    `units` are the strides of the store, outermost first. `overlaps` means that a loose axis
    moves the address, so that its order says nothing of which write came last.
    """

    hit: Term
    writer: dict[Term, Term]
    loose: tuple[Term, ...] = ()
    units: tuple[int, ...] = ()
    overlaps: bool = False


def invert(axes: Sequence[Term], guard: Term, address: Term, cell: Term, facts: Facts) -> Inverse:
    """Solve address == cell digit by digit. What cannot be solved stays a test on loose axes."""
    if any(atom.op == "select" for atom in linear(address)[1]):
        address = refitted(address)  # a pointer that a loop of two turns moves on is a select
    # A run-time start, as in `start + lane + 32 * turn`, makes one digit of what is added to it.
    strides = linear(address)[1]
    starts = {k for atom, k in strides.items() if atom.is_data and not atom.free}
    has_start = any(strides.get(axis) in starts for axis in axes)
    domain = normalize(axes, guard, (address,), facts, fuse_all=has_start)
    if domain.guard is FALSE:
        return Inverse(FALSE, {})
    own = frozenset(domain.axes)
    offset, coefficients = linear(Substitution(domain.mapping)(address))
    inside = facts.given(domain.guard)
    moving = {
        a: k
        for a, k in coefficients.items()
        if not own.isdisjoint(a.free) or _is_position(a, inside)
    }
    rest = minus(cell, affine(0, {a: k for a, k in coefficients.items() if a not in moving}))
    found = dimensions(moving, inside)
    solved: dict[Term, Term] = {}
    tests = []
    for position, dimension in enumerate(found):
        # The constant is split apart from the cell, or `out[2p + 1]` would fill up with divisions.
        inner = found[position + 1 :]
        # Together, since a guard may keep the inner digits from being at their ends at once.
        low, high = reach_of(combine(0, ((d.index, d.unit) for d in inner)), inside)
        start = (offset + low) % dimension.unit
        if start + high - low >= dimension.unit:
            rest, offset, start = shifted(rest, -start), offset - start, 0
        digit = floor_divide(rest, dimension.unit)
        own_offset = (offset + low - start) // dimension.unit
        rest, offset = modulo(rest, dimension.unit), start - low
        tests.append(_solve(dimension, shifted(digit, -own_offset), own, solved))
    tests.append(is_zero(shifted(rest, -offset)))
    # A reader may have the same ids as the writer, so the axes that stay get new names.
    loose = {axis: variable(extent(axis)) for axis in domain.axes if axis not in solved}
    apply = Substitution(loose | {axis: substitute(value, loose) for axis, value in solved.items()})
    return Inverse(
        hit=all_of(*map(apply, tests), apply(domain.guard)),
        writer={axis: apply(value) for axis, value in domain.mapping.items()},
        loose=tuple(loose.values()),
        units=tuple(dimension.unit for dimension in found),
        overlaps=any(atom not in solved and not own.isdisjoint(atom.free) for atom in moving),
    )


def _is_position(atom: Term, facts: Facts) -> bool:
    """A run-time scalar with a short range, which can be a digit of its own."""
    low, high = facts.bounds(atom)
    return atom.is_data and not atom.free and high - low < _MOST_TABLE_CELLS


def _solve(
    dimension: Dimension, digit: Term, own: frozenset[Term], solved: dict[Term, Term]
) -> Term:
    """Solve index == digit for the longest axis, and give the test that it has a solution."""
    coefficients = linear(dimension.index)[1]
    tangled = frozenset().union(*(atom.free for atom in coefficients if atom.op != "var"))
    tangled = tangled.union(*(value.free for value in solved.values()))
    axes = [atom for atom in coefficients if atom in own and atom not in tangled]
    if not axes:
        return equal(dimension.index, digit)
    axis = max(axes, key=lambda axis: extent(axis) * abs(coefficients[axis]))
    k = coefficients[axis]
    rest = scaled(combine(0, ((digit, 1), (dimension.index, -1), (axis, k))), 1 if k > 0 else -1)
    # A start that is read from a buffer may depend on an axis that an outer digit has solved.
    solved[axis] = substitute(floor_divide(rest, abs(k)), solved)
    inside = in_range(shifted(digit, -dimension.low), dimension.high - dimension.low + 1)
    return all_of(is_zero(modulo(rest, abs(k))), in_range(solved[axis], extent(axis)), inside)


def invert_on_table(axes: Sequence[Term], guard: Term, address: Term, cell: Term) -> Inverse | None:
    """The last writer of each cell, in the order of `axes`, for an address that needs no data."""
    own = frozenset(axes)
    moving = minus(address, part_of(address, lambda atom: own.isdisjoint(atom.free)))
    if moving.is_data or not moving.free <= own or volume(axes) > _MOST_TABLE_CELLS:
        return None
    static = index_tests(guard, own)
    writers = np.flatnonzero(table_of(static, axes))
    cells = table_of(moving, axes).reshape(-1)[writers]
    if not cells.size:
        return Inverse(FALSE, {})
    low, size = int(cells.min()), int(np.ptp(cells)) + 1
    if size > _MOST_TABLE_CELLS:
        return None
    last = np.full(size, -1)
    last[cells - low] = writers
    dynamic = without(guard, static)
    if (last >= 0).sum() < len(writers) and not own.isdisjoint(dynamic.free):
        return None
    index = combine(-low, ((cell, 1), (address, -1), (moving, 1)))
    columns = np.unravel_index(np.maximum(last, 0), [extent(axis) for axis in axes])
    writer = {axis: lookup(column, index) for axis, column in zip(axes, columns, strict=True)}
    written = at_least_zero(lookup(np.minimum(last, 0), index))
    return Inverse(all_of(in_range(index, size), written, Substitution(writer)(dynamic)), writer)


def overwritten(turns: Sequence[Term], guard: Term, address: Term, stores: int) -> Term | None:
    """Does the same invocation store to the same cell again, at a later point of `turns`?

    None means that there are too many pairs of stores to compare.
    """
    digits = {dimension.index for dimension in dimensions(linear(address)[1], Facts())}
    free = [axis for axis in turns if axis not in digits]
    if not free:
        return FALSE
    if address.is_data and stores * volume(free) > _MOST_PAIRS:
        return None
    others = [variable(extent(axis)) for axis in free]
    later = Substitution(dict(zip(free, others, strict=True)))
    is_later = less(row_major(free), row_major(others))
    return reduction(
        "or", others, all_of(is_later, later(guard), equal(later(address), address)), TRUE
    )
