"""Data races, found on tables of who touches which cell.

Forwarding a load cannot see a write that comes after it, so this check is what makes a lifted
formula the only result that the kernel can have. Large dispatches and long loops are sampled.
Accesses whose place depends on data are the executor's to check.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grammar.diagnostics import UndefinedResult
from grammar.frozen import frozen
from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.linear import linear, row_major
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.terms import Term, by_age, extent, integer
from lowering.formula.indices.dimensions import dimensions
from lowering.lift.lazy_loads import Resolver
from lowering.lift.machine.state import Grid
from lowering.lift.memory.accesses import Access, Barrier, Event, flattened
from lowering.lift.memory.versions import Memory

_MOST_POINTS = 1 << 17
_MOST_EXAMPLES = 8
Turns = dict[Term, int]


@frozen
class _Touch:
    access: Access
    cell: int
    point: dict[Term, int]


@frozen
class _Touches:
    """The cells that one access touches, by whom, and the point of each touch."""

    access: Access
    cells: np.ndarray
    owners: np.ndarray
    point: dict[Term, Any]
    live: np.ndarray

    def __getitem__(self, number: int) -> _Touch:
        where = np.unravel_index(np.flatnonzero(self.live)[number], self.live.shape)
        point = {
            axis: int(np.broadcast_to(values, self.live.shape)[where])
            for axis, values in self.point.items()
        }
        return _Touch(self.access, int(self.cells[number]), point)


def _intervals(
    events: Sequence[Event], turns: Turns, space: str
) -> Iterator[tuple[Access, Turns] | None]:
    """The accesses in order, with None at each barrier. A loop that has one runs a few turns."""
    for event in events:
        if isinstance(event, Access):
            if event.memory.space == space:
                yield event, turns
        elif isinstance(event, Barrier):
            if event.orders_workgroup_memory or space == "storage":
                yield None
        elif not any(isinstance(inner, Barrier) for inner in flattened(event.events)):
            yield from _intervals(event.events, turns, space)
        else:
            for turn in sorted({0, 1, extent(event.counter) - 1}):
                if turn > 2:  # the turns that are left out have barriers
                    yield None
                yield from _intervals(event.events, turns | {event.counter: turn}, space)


def check_races(events: Sequence[Event], grid: Grid, resolver: Resolver) -> None:
    everything = [event for event in flattened(events) if isinstance(event, Access)]
    risky = {
        m
        for m in dict.fromkeys(a.memory for a in everything)
        if _may_race(m, everything, resolver.no_facts)
    }

    def is_checked(access: Access) -> bool:
        return access.memory in risky and _is_static(access)

    def check(accesses: list[tuple[Access, Turns]], owners: Sequence[Term], cause: str) -> None:
        for mine, theirs in _clashes(accesses, owners) if owners else ():
            if not _is_harmless(mine, theirs, resolver):
                raise _race(mine, theirs, grid, cause)

    groups = [group for group in grid.groups if group.op == "var"]
    first, last = dict.fromkeys(groups, 0), {group: extent(group) - 1 for group in groups}
    ordered = [*_intervals(events, {}, "workgroup"), None, *_intervals(events, {}, "storage")]
    for _, interval in itertools.groupby(ordered, key=lambda item: item is None):
        accesses = [item for item in interval if item and is_checked(item[0])]
        for workgroup in (first, last) if groups else (first,):
            inside = [(access, workgroup | turns) for access, turns in accesses]
            check(inside, grid.sharers("workgroup"), "a barrier is missing between them")
    across = [(a, Turns()) for a in everything if is_checked(a) and a.memory.space == "storage"]
    check(across, groups, "they are in different workgroups, which no barrier can order")


def _is_static(access: Access) -> bool:
    return not access.path.is_data and not access.address.is_data


def _may_race(memory: Memory, everything: list[Access], facts: Facts) -> bool:
    """False where every access is to one address that no two invocations share."""
    accesses = [access for access in everything if access.memory is memory]
    if all(access.value is None or access.is_atomic for access in accesses):
        ops = {access.op for access in accesses if access.value is not None}
        return bool(ops) and (len(ops) > 1 or None in ops or not all(a.is_atomic for a in accesses))
    if len({(access.address, access.path) for access in accesses}) > 1 or not _is_static(
        accesses[0]
    ):
        return True
    coefficients = linear(accesses[0].address)[1]
    found = dimensions(coefficients, facts.given(accesses[0].path))
    return not coefficients.keys() >= set(memory.sharers) or any(d.index.op != "var" for d in found)


def _touches(access: Access, fixed: Turns, owners: Sequence[Term]) -> _Touches:
    axes = [
        a for a in by_age((access.path.free | access.address.free).union(owners)) if a not in fixed
    ]
    sizes = {axis: extent(axis) for axis in axes}
    while math.prod(sizes.values()) > _MOST_POINTS:
        longest = max(
            axes, key=lambda axis: sizes[axis] // (8 if axis in access.memory.sharers else 1)
        )
        sizes[longest] = (sizes[longest] + 1) // 2
    point: dict[Term, Any] = {axis: np.int64(value) for axis, value in fixed.items()}
    for position, axis in enumerate(axes):
        values = _sampled(extent(axis), sizes[axis])
        point[axis] = values.reshape([-1 if n == position else 1 for n in range(len(axes))])
    evaluate = Evaluator(point)
    live, cells, who, *_ = np.broadcast_arrays(
        evaluate(access.path),
        evaluate(access.address),
        evaluate(row_major(owners)),
        *point.values(),
    )
    return _Touches(access, cells[live], who[live], point, live)


def _sampled(size: int, count: int) -> np.ndarray:
    """The first, middle and last values."""
    if count >= size:
        return np.arange(size)
    run = np.arange(max(count // 4, 1))
    return np.unique(np.concatenate([run, run + len(run), size // 2 + run, size - 1 - run]) % size)


def _clashes(
    accesses: list[tuple[Access, Turns]], owners: Sequence[Term]
) -> Iterator[tuple[_Touch, _Touch]]:
    """Examples of a touch, and a write to the same cell by another owner."""
    for memory in dict.fromkeys(a.memory for a, _ in accesses if a.value is not None):
        distinct: dict[object, tuple[Access, Turns]] = {}
        for a, turns in accesses:
            if a.memory is memory:
                key = a.path, a.address, a.value is None, a.is_atomic, a.op, *turns.items()
                distinct.setdefault(key, (a, turns))
        touches = [_touches(access, turns, owners) for access, turns in distinct.values()]
        writes = [touch for touch in touches if touch.access.value is not None]
        cells = np.concatenate([write.cells for write in writes])
        writers = np.concatenate([write.owners for write in writes])
        order = np.lexsort((writers, cells))
        starts = np.cumsum([0, *(len(write.cells) for write in writes)])
        for touch in touches if cells.size else ():
            for side in ("left", "right"):  # the least and the greatest writer of each cell
                found = np.searchsorted(cells[order], touch.cells, side) - (side == "right")
                rivals = order[np.clip(found, 0, len(order) - 1)]
                is_clash = (cells[rivals] == touch.cells) & (writers[rivals] != touch.owners)
                clashes = np.flatnonzero(is_clash)
                for number in clashes[:: max(1, len(clashes) // _MOST_EXAMPLES)]:
                    which = int(np.searchsorted(starts, rivals[number], "right")) - 1
                    yield touch[number], writes[which][rivals[number] - starts[which]]


def _is_harmless(mine: _Touch, theirs: _Touch, resolver: Resolver) -> bool:
    """Atomics that commute, and stores of one value, give the same in any order."""
    first, second = mine.access, theirs.access
    if (
        first.is_atomic
        and second.is_atomic
        and (first.value is None or first.op and first.op == second.op)
    ):
        return True
    if first.value is None or second.value is None or first.op != second.op:
        return False

    def at(value: Term, point: dict[Term, int]) -> Term:
        return resolver(
            substitute(value, {axis: integer(point.get(axis, 0)) for axis in value.free})
        )

    return at(first.value, mine.point) is at(second.value, theirs.point)


def _race(mine: _Touch, theirs: _Touch, grid: Grid, cause: str) -> UndefinedResult:
    first, second = mine.access, theirs.access
    verb = "reads" if first.value is None else "stores another value to"
    elsewhere = [(second.span, "the other invocation writes it here")]
    return UndefinedResult(
        f"data race on `{first.memory.name}`: {_invocation(mine.point, grid)} {verb} element "
        f"{mine.cell}, which {_invocation(theirs.point, grid)} writes; {cause}",
        first.span,
        labels=elsewhere if second.span != first.span else [],
        help="give each element one writer, or put a barrier between the two accesses",
    )


def _invocation(point: dict[Term, int], grid: Grid) -> str:
    lane, group = (tuple(point.get(axis, 0) for axis in axes) for axes in (grid.lanes, grid.groups))
    return f"invocation {lane} of workgroup {group}"
