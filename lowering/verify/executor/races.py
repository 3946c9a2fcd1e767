"""Finds the accesses that race, in a log of the loads and stores between two barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen_by_identity
from lowering.verify.executor.faults import Access, Race
from lowering.verify.executor.machine import Machine
from lowering.verify.executor.values import Mask

Hazards = dict[int, np.ndarray]
"""By the serial number of an access, the cause that taints each of its lanes."""


@frozen_by_identity
class Site:
    """A load or store in the source. Atomic updates `commute`: they do not race with each other."""

    span: Span
    writes: bool
    steered: bool
    commutes: bool = False


class Entry(NamedTuple):
    """One access by the lanes of `mask`, to the cells `fixed + spread`.

    A store has the values it wrote (`new`) and those it replaced (`old`), for those lanes only.
    """

    serial: int
    site: Site
    fixed: int
    spread: np.ndarray | None
    mask: Mask
    first_lane: int
    barriers: int
    storage_barriers: int
    new: np.ndarray | None
    old: np.ndarray | None

    def cells(self) -> np.ndarray:
        if self.spread is None:
            return np.full(self.mask.count, self.fixed)
        return self.mask.pack(self.spread) + self.fixed

    def lanes(self) -> np.ndarray:
        return self.mask.lanes + self.first_lane


def shared_cells(entries: Sequence[Entry], size: int) -> np.ndarray | None:
    """Marks the cells that one lane writes and another touches. Nearly always there are none."""
    stores = [(entry.cells(), entry.lanes() + 1) for entry in entries if entry.site.writes]
    owners = np.zeros(size, np.intp)
    for cells, lanes in stores:
        owners[cells] = lanes
    loads = ((entry.cells(), entry) for entry in entries if not entry.site.writes)
    clashes = [cells[owners.take(cells) != lanes] for cells, lanes in stores]
    for cells, entry in loads:
        owner = owners.take(cells)
        if np.count_nonzero(owner):
            clashes.append(cells[(owner != 0) & (owner != entry.lanes() + 1)])
    if not any(map(len, clashes)):
        return None
    shared = np.zeros(size, bool)
    shared[np.concatenate(clashes)] = True
    return shared


class _Events:
    """One row for each lane of each access to a shared cell, in the order they ran."""

    def __init__(self, entries: Sequence[Entry], shared: np.ndarray) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.serial)
        columns = []
        for entry in self.entries:
            cells = entry.cells()
            keep = shared.take(cells).nonzero()[0]
            new, old = (_bits(values, keep) for values in (entry.new, entry.old))
            columns.append((cells[keep], entry.lanes()[keep], new, old))
        self.cell, self.lane, self.new, self.old = map(np.concatenate, zip(*columns, strict=True))
        self.entry = np.repeat(np.arange(len(columns)), [len(column[0]) for column in columns])
        self.writes = self._column(lambda entry: entry.site.writes)
        self.commutes = self._column(lambda entry: entry.site.commutes)
        self.barriers = self._column(lambda entry: entry.barriers)
        self.storage_barriers = self._column(lambda entry: entry.storage_barriers)

    def _column(self, field: Callable[[Entry], Any]) -> np.ndarray:
        return np.array([field(entry) for entry in self.entries])[self.entry]


def _bits(values: np.ndarray | None, keep: np.ndarray) -> np.ndarray:
    if values is None:
        return np.zeros(len(keep), np.int64)
    return (values[keep].astype(np.float64) + 0.0).view(np.int64)  # -0.0 + 0.0 is 0.0


def _groups(*columns: np.ndarray) -> np.ndarray:
    """Numbers from 0 that are equal where all of `columns` are."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        numbers = np.unique(numbers * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return numbers


def _first(groups: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each row, the first `chosen` row of its group, or -1."""
    rows = chosen.nonzero()[0][::-1]
    first = np.full(len(groups), -1)
    first[groups[rows]] = rows
    return first[groups]


def _rivals(events: _Events, group: np.ndarray, agent: np.ndarray) -> np.ndarray:
    """For each row that races, a store of another agent in its group. Otherwise -1."""
    rows, writes, new = np.arange(len(group)), events.writes, events.new

    def other_agents(chosen: np.ndarray) -> np.ndarray:
        first = _first(group, chosen)
        second = _first(group, chosen & (agent != agent[first]))
        return np.where(agent != agent[first], first, second)

    # A load is safe if every store has one value, and that value is already there.
    own = _groups(group, agent)
    leader, own_store = _first(group, writes), _first(own, writes)
    steady = _first(group, writes & ((new != new[leader]) | events.commutes)) < 0
    present = (events.old[leader] == new[leader]) | ((own_store >= 0) & (own_store < rows))
    rivals = np.where(writes | (steady & present), -1, other_agents(writes))

    # Stores are safe if each agent's last one leaves the same value.
    stores = writes & ~events.commutes
    last = np.zeros(len(rows), bool)
    last[::-1] = _first(own[::-1], stores[::-1]) == rows
    final = _first(group, last)
    differing = _first(group, last & (new != new[final]))
    against = np.where(differing < 0, -1, np.where(new != new[final], final, differing))
    rivals = np.where(last, against, rivals)
    return np.where(events.commutes, other_agents(stores), rivals)


def find_hazards(
    machine: Machine,
    entries: Sequence[Entry],
    shared: np.ndarray,
    name: str,
    element: Callable[[int], str],
    in_storage: bool,
) -> Hazards:
    """The accesses among `entries` whose result depends on the order of invocations."""
    events = _Events(entries, shared)
    workgroup = events.lane // machine.width
    interval = events.storage_barriers if in_storage else workgroup
    rivals = _rivals(events, _groups(events.cell, workgroup, interval), events.lane)
    # A store that follows a load needs only the order of execution, which every barrier gives.
    rivals[~events.writes & (events.barriers[rivals] > events.barriers)] = -1
    if in_storage:
        rivals = np.where(rivals < 0, _rivals(events, _groups(events.cell), workgroup), rivals)

    def describe(row: int) -> Race:
        rows = sorted((row, int(rivals[row])))
        sites = [events.entries[events.entry[each]].site for each in rows]
        first, second = (
            Access(site.span, site.writes, machine.who(events.lane[each]))
            for site, each in zip(sites, rows, strict=True)
        )
        barrier = "storageBarrier" if in_storage else "workgroupBarrier"
        return Race(
            name,
            element(int(events.cell[row])),
            first,
            second,
            barrier if first.who.workgroup == second.who.workgroup else None,
            has_other_barrier=bool(events.barriers[rows[0]] != events.barriers[rows[1]]),
            is_one_atomic=first.span == second.span and any(site.commutes for site in sites),
            steered=any(site.steered for site in sites),
        )

    hazards: Hazards = {}
    racing = (rivals >= 0).nonzero()[0]
    for rows in np.split(racing, np.diff(events.entry[racing]).nonzero()[0] + 1):
        if len(rows):
            entry, row = events.entries[events.entry[rows[0]]], int(rows[0])
            key = entry.site, events.entries[events.entry[rivals[row]]].site
            causes = hazards[entry.serial] = np.zeros(len(entry.mask.bits), np.int32)
            cause = machine.faults.number(key, partial(describe, row))
            causes[events.lane[rows] - entry.first_lane] = cause
    return hazards
