"""Storage, uniform and workgroup variables: flat arrays of cells, with a log of their accesses."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from grammar.ir import Variable
from grammar.types import Array, Scalar, round_up, scalar_types, size_of
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.machine import Machine
from lowering.verify.executor.races import Entry, Hazards, Site, find_hazards, shared_cells
from lowering.verify.executor.values import (
    Irregular,
    Leaf,
    Mask,
    Tainted,
    causes_of,
    is_leaf,
    plain,
    taint,
)

LARGEST_BUFFER = 1 << 32
"""In bytes. A buffer of unknown size grows to hold whatever is touched, up to this."""
LONGEST_REPEAT = 1 << 26
"""What a buffer gains repeats its first contents for this many cells, and is zero after that."""
LOGGED_LANES = 1 << 21
"""How many accesses of one site, between two barriers, are searched for races."""
SINGLY_WATCHED_STEPS = 3e6
"""Until a run has cost this, a loop that loads what may race takes its turns one by one."""


class RaceWatch:
    """A first run logs accesses and collects `hazards`; a `replay` taints those accesses.

    A load can race with a store that comes later, so one run cannot know what to taint. The
    replay counts accesses, so it needs a log that `is_complete`.
    """

    def __init__(self, hazards: Hazards | None = None, is_complete: bool = False) -> None:
        self.replay = hazards is not None
        self.is_complete, self.has_gaps = is_complete or self.replay, False
        self.hazards: Hazards = hazards or {}


class Plane:
    """A variable seen as an array of one scalar type. Lane `i` names cell `fixed + spread[i]`.

    A `spread` is None where all lanes agree, and tainted and negative where out of bounds.
    """

    def __init__(self, memory: Memory, scalar: Scalar) -> None:
        self.memory, self.machine = memory, memory.machine
        self.itemsize = size_of(scalar)
        working = self.machine.precision.dtype(scalar)
        self.dtype = working if memory.variable.space == "workgroup" else STORED[scalar]
        self._widen = None if working is self.dtype else working
        self.data: np.ndarray = np.zeros(0, self.dtype)
        self.written: np.ndarray | None = None
        self.seen: np.ndarray | None = None
        self.causes: np.ndarray | None = None
        self._log: dict[Site, list[Entry]] = defaultdict(list)
        self._stored = False

    def read(self, site: Site | None, fixed: int, spread: Any) -> Leaf:
        """A load with no `site` cannot race."""
        if type(spread) is Tainted:
            return self._read_outside(site, fixed, spread)
        value = self.data[fixed] if spread is None else self.data[fixed:].take(spread)
        if self._widen is not None:
            value = value.astype(self._widen)
        if self.causes is not None:
            causes = self.causes[fixed] if spread is None else self.causes[fixed:].take(spread)
            value = taint(value, causes * self.machine.mask.bits)
        if self.seen is not None:
            self._see(self.seen, fixed, spread)
        if site is None or (self.machine.rows and self._goes_unwatched()):
            return value
        return self.watch(site, fixed, spread, value, self.machine.mask, None, None)

    def _goes_unwatched(self) -> bool:
        """A load of many turns cannot be logged. A long run does without, and others step back."""
        watch = self.memory.watch
        if watch.is_complete or self.machine.steps < SINGLY_WATCHED_STEPS:
            raise Irregular
        watch.has_gaps = True
        return True

    def _see(self, seen: np.ndarray, fixed: int, spread: Any) -> None:
        mask = self.machine.mask
        if spread is None:
            seen[fixed] = True
        elif mask.full or spread.shape[-1] == 1:
            seen[fixed:][spread] = True
        else:
            seen[fixed:][spread.take(mask.lanes, axis=-1)] = True

    def _read_outside(self, site: Site | None, fixed: int, spread: Tainted) -> Leaf:
        machine, mask = self.machine, self.machine.mask
        if spread.value.ndim > 1:
            raise Irregular
        machine.mask = machine.within(spread)
        inside = np.maximum(spread.value, 0)
        value = self.read(site, fixed, inside) if machine.mask.count else self.read(None, 0, None)
        machine.mask = mask
        return taint(value, spread.causes)

    def write(self, site: Site | None, fixed: int, spread: Any, value: Leaf) -> None:
        mask, value = self.machine.mask, self.machine.controlled(value)
        if type(spread) is Tainted:
            mask = self.machine.drop_outside(spread)
            value, spread = taint(value, spread.causes), spread.value
        if not mask.count:
            return
        cells = np.full(mask.count, fixed) if spread is None else mask.pack(spread) + fixed
        new = mask.pack(plain(value)).astype(self.dtype, copy=False)
        if site is not None:
            value = self.watch(site, fixed, spread, value, mask, new, self.data.take(cells))
        self.data[cells] = new
        self.mark(cells, mask.pack(causes_of(value)) if type(value) is Tainted else None)

    def mark(self, cells: np.ndarray, causes: np.ndarray | None) -> None:
        """Note that `cells` were written, and why they are now undefined."""
        if self.written is not None:
            self.written[cells] = True
        if self.causes is not None:
            self.causes[cells] = 0
        if causes is not None and np.count_nonzero(causes):
            if self.causes is None:
                self.causes = np.zeros(len(self.data), np.int32)
            np.maximum.at(self.causes, cells, causes)

    def watch(
        self, site: Site, fixed: int, spread: Any, value: Leaf, mask: Mask, new: Any, old: Any
    ) -> Leaf:
        """Log an access. In a replay, taint its `value` instead, where it was found to race."""
        machine, watch = self.machine, self.memory.watch
        machine.accesses = serial = machine.accesses + 1
        if watch.replay:
            return taint(value, watch.hazards[serial]) if serial in watch.hazards else value
        entries = self._log[site]
        if len(entries) * machine.lanes < LOGGED_LANES:
            clocks = machine.first_lane, machine.barriers, machine.storage_barriers
            entries.append(Entry(serial, site, fixed, spread, mask, *clocks, new, old))
            self._stored |= site.writes
        return value

    def settle(self) -> None:
        """Search the log for races, and empty it."""
        if self._stored:
            entries = [entry for entries in self._log.values() for entry in entries]
            shared = shared_cells(entries, len(self.data))
            if shared is not None:
                variable = self.memory.variable
                in_storage = variable.space == "storage"
                self.memory.watch.hazards |= find_hazards(
                    self.machine, entries, shared, variable.name, self._element, in_storage
                )
        self._log.clear()
        self._stored = False

    def _element(self, cell: int) -> str:
        variable = self.memory.variable
        if variable.space == "workgroup":
            cell %= self.memory.pitch // self.itemsize
        if is_leaf(variable.type):
            return "it"
        if isinstance(variable.type, Array) and is_leaf(variable.type.element):
            return f"`{variable.name}[{cell}]`"
        return f"its scalar number {cell}"


class Memory:
    """A module-scope variable. Addresses count `unit` bytes, the size of its smallest scalar."""

    def __init__(self, machine: Machine, variable: Variable, watch: RaceWatch) -> None:
        self.machine, self.variable, self.watch = machine, variable, watch
        self.planes = {scalar: Plane(self, scalar) for scalar in scalar_types(variable.type)}
        self.unit = min(plane.itemsize for plane in self.planes.values())
        self.pitch = round_up(size_of(variable.type), 4)
        self.size = 0
        self.sized = True
        self.base: np.ndarray | None = None
        self._contents = np.zeros(0, np.uint8)

    def begin(self) -> None:
        """Give each workgroup of a new batch its zeroed copy of a workgroup variable."""
        machine = self.machine
        self.base = machine.slots * (self.pitch // self.unit) if len(machine.batch) > 1 else None
        for plane in self.planes.values():
            plane.data = np.zeros(len(machine.batch) * self.pitch // plane.itemsize, plane.dtype)
            plane.causes = None

    def bind(self, contents: np.ndarray, size: int | None, writable: bool) -> None:
        """Start from the bytes `contents`, which are never changed. Zeros follow up to `size`."""
        if size and size % self.unit:  # a texture of single bytes may end inside a word
            size = round_up(size, self.unit)
            contents = _padded(contents[:size], size)
        self._contents, self.sized = contents, size is not None
        self.size = len(contents) if size is None else size
        for plane in self.planes.values():
            given = _cells(contents, plane)
            count = max(-(-max(self.size, self.pitch) // plane.itemsize), len(given))
            plane.data = given if len(given) == count and not writable else _padded(given, count)
            plane.written = np.zeros(count, bool) if writable else None
            if self.machine.probe and self.variable.name in self.machine.probe.drawn:
                plane.seen = np.zeros(count, bool)

    def report_reads(self) -> None:
        for scalar, plane in self.planes.items():
            if self.machine.probe and plane.seen is not None:
                self.machine.probe.read[self.variable.name, scalar] = plane.seen

    def grow(self, size: int) -> None:
        self.size = min(max(size, self.size * 3 // 2), LARGEST_BUFFER)
        for plane in self.planes.values():
            count, old = -(-self.size // plane.itemsize), plane.data
            if count <= len(old):
                continue
            given = _cells(self._contents, plane)
            plane.data = _padded(
                np.resize(given, min(count, LONGEST_REPEAT if given.any() else 0)), count
            )
            if plane.written is not None or given.size:
                plane.data[: len(old)] = old
            if plane.written is not None:
                plane.written = _padded(plane.written, count)
            if plane.seen is not None:
                plane.seen = _padded(plane.seen, count)
            if plane.causes is not None:
                plane.causes = _padded(plane.causes, count)

    def settle(self) -> None:
        for plane in self.planes.values():
            plane.settle()


def _cells(contents: np.ndarray, plane: Plane) -> np.ndarray:
    if missing := -len(contents) % plane.itemsize:  # packed blocks may end within a word
        contents = _padded(contents, len(contents) + missing)
    cells = np.asarray(contents).view(plane.dtype)
    return cells if cells.flags.aligned else cells.copy()  # else every `take` would copy it


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    padded = np.zeros(count, values.dtype)  # untouched pages cost nothing
    padded[: len(values)] = values
    return padded
