"""Data races, found on tables of who touches which cell.

Forwarding a load cannot see a write that comes after it, so this check is what makes a lifted
formula the only result that the kernel can have. Large dispatches and long loops are sampled.
Accesses whose place depends on data are the executor's to check.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grammar.diagnostics import UndefinedResult
from lowering.formula.dimensions import dimensions
from lowering.formula.evaluate import Evaluator
from lowering.formula.linear import linear, row_major
from lowering.formula.rewrite import substitute
from lowering.formula.terms import Term, by_age, extent, integer
from lowering.lift.forcing import Forcer
from lowering.lift.machine.state import Grid
from lowering.lift.memory.accesses import Access, Barrier, Event, flattened
from lowering.lift.memory.versions import Memory

_MOST_POINTS = 1 << 17
_MOST_EXAMPLES = 8
Turns = dict[Term, int]


@dataclass(frozen=True)
class _Touches:
    """The cells that one access touches, by whom, and the point of each touch."""

    access: Access
    cells: np.ndarray
    owners: np.ndarray
    point: dict[Term, Any]
    live: np.ndarray

    def example(self, number: int) -> dict[Term, int]:
        where = np.unravel_index(np.flatnonzero(self.live)[number], self.live.shape)
        return {
            axis: int(np.broadcast_to(values, self.live.shape)[where])
            for axis, values in self.point.items()
        }


def _intervals(
    events: Sequence[Event], turns: Turns, space: str
) -> Iterator[tuple[Access, Turns] | None]:
    """The accesses in order, with None at each barrier. A loop that has one runs a few turns."""
    for event in events:
        if isinstance(event, Access):
            yield from [(event, turns)] * (event.memory.space == space)
        elif isinstance(event, Barrier):
            yield from [None] * (event.orders_workgroup_memory or space == "storage")
        elif not any(isinstance(inner, Barrier) for inner in flattened(event.events)):
            yield from _intervals(event.events, turns, space)
        else:
            for turn in sorted({0, 1, extent(event.counter) - 1}):
                yield from [None] * (turn > 2)
                yield from _intervals(event.events, turns | {event.counter: turn}, space)


def check_races(events: Sequence[Event], grid: Grid, forcer: Forcer) -> None:
    groups = [group for group in grid.groups if group.op == "var"]
    lanes = grid.sharers("workgroup")
    everything = [event for event in flattened(events) if isinstance(event, Access)]
    risky = {
        m for m in dict.fromkeys(a.memory for a in everything) if _may_race(m, everything, forcer)
    }
    corners = [dict.fromkeys(groups, 0), *([{g: extent(g) - 1 for g in groups}] if groups else [])]
    ordered = [*_intervals(events, {}, "workgroup"), None, *_intervals(events, {}, "storage")]
    for is_barrier, run in itertools.groupby(ordered, key=lambda item: item is None):
        accesses = [
            item for item in run if item and item[0].memory in risky and _is_static(item[0])
        ]
        for corner in [] if is_barrier or not lanes else corners:
            _check(
                [(a, corner | turns) for a, turns in accesses],
                lanes,
                forcer,
                grid,
                "a barrier is missing between them",
            )
    across = [
        (a, Turns())
        for a in everything
        if a.memory in risky and a.memory.space == "storage" and _is_static(a)
    ]
    if groups:
        _check(
            across,
            groups,
            forcer,
            grid,
            "they are in different workgroups, which no barrier can order",
        )


def _is_static(access: Access) -> bool:
    return not access.path.is_data and not access.address.is_data


def _may_race(memory: Memory, everything: list[Access], forcer: Forcer) -> bool:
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
    found = dimensions(coefficients, forcer.no_facts.given(accesses[0].path))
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


def _check(
    accesses: list[tuple[Access, Turns]],
    owners: Sequence[Term],
    forcer: Forcer,
    grid: Grid,
    cause: str,
) -> None:
    for memory in dict.fromkeys(
        access.memory for access, _ in accesses if access.value is not None
    ):
        distinct = {
            (a.path, a.address, a.value is None, a.is_atomic, a.op, *turns.items()): (a, turns)
            for a, turns in reversed(accesses)
            if a.memory is memory
        }
        touches = [_touches(access, turns, owners) for access, turns in reversed(distinct.values())]
        writes = [touch for touch in touches if touch.access.value is not None]
        cells, who = (
            np.concatenate([getattr(w, name) for w in writes]) for name in ("cells", "owners")
        )
        if not cells.size:
            continue
        order = np.lexsort((who, cells))
        starts = np.cumsum([0, *(len(write.cells) for write in writes)])
        for touch in touches:
            for side in ("left", "right"):  # the least and the greatest writer of each cell
                found = np.searchsorted(cells[order], touch.cells, side) - (side == "right")
                rivals = order[np.clip(found, 0, len(order) - 1)]
                clashes = np.flatnonzero(
                    (cells[rivals] == touch.cells) & (who[rivals] != touch.owners)
                )
                for number in clashes[:: max(1, len(clashes) // _MOST_EXAMPLES)]:
                    which = int(np.searchsorted(starts, rivals[number], "right")) - 1
                    _judge(
                        touch,
                        int(number),
                        writes[which],
                        int(rivals[number] - starts[which]),
                        forcer,
                        grid,
                        cause,
                    )


def _judge(
    mine: _Touches,
    number: int,
    theirs: _Touches,
    their_number: int,
    forcer: Forcer,
    grid: Grid,
    cause: str,
) -> None:
    first, second = mine.access, theirs.access
    if (
        first.is_atomic
        and second.is_atomic
        and (first.value is None or first.op and first.op == second.op)
    ):
        return
    points = mine.example(number), theirs.example(their_number)
    if first.value is not None and second.value is not None:
        values = [
            forcer(substitute(value, {axis: integer(point.get(axis, 0)) for axis in value.free}))
            for value, point in zip((first.value, second.value), points, strict=True)
        ]
        if values[0] is values[1] and first.op == second.op:
            return
    who = [_invocation(point, grid) for point in points]
    verb = "reads" if first.value is None else "stores another value to"
    raise UndefinedResult(
        f"data race on `{first.memory.name}`: {who[0]} {verb} element {mine.cells[number]}, "
        f"which {who[1]} writes; {cause}",
        first.span,
        labels=[(second.span, "the other invocation writes it here")] * (second.span != first.span),
        help="give each element one writer, or put a barrier between the two accesses",
    )


def _invocation(point: dict[Term, int], grid: Grid) -> str:
    lane, group = (tuple(point.get(axis, 0) for axis in axes) for axes in (grid.lanes, grid.groups))
    return f"invocation {lane} of workgroup {group}"
