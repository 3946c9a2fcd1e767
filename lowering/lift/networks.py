"""Trees, butterflies and scans inside a workgroup, settled on tables.

For each reader, the walk finds which lanes feed it, and how often. A run of lanes that each feed
it once is a reduction; a run that grows with the reader is a prefix.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.formula.evaluate import Evaluator
from lowering.formula.index import coordinates
from lowering.formula.linear import combine, minus, plus, row_major, volume
from lowering.formula.logic import all_of, at_least_zero, without
from lowering.formula.ranges import Facts, conjuncts
from lowering.formula.rewrite import Substitution, reduction, substitute
from lowering.formula.scalar import identity, join, select
from lowering.formula.tabulate import box_of, fitted, table_of
from lowering.formula.terms import TRUE, Kind, Term, by_age, extent, variable, walk
from lowering.lift.forcing import Forcer
from lowering.lift.loop_memory import Closed, Head
from lowering.lift.memory import Read, Reader, Store, Version

MOST_READERS = 1 << 12
_MOST_PATHS = 1 << 21
_OPS = ("add", "max", "min", "mul", "bit_and", "bit_or", "bit_xor")


class NoNetwork(Exception):
    pass


@dataclass(frozen=True)
class Lanes:
    """Each reader's set of lanes: `lane` at the points of `axes` where `guard` holds."""

    axes: list[Term]
    guard: Term
    lane: Term


class Readers:
    """Every point at which an address is read, as far as the facts allow it."""

    def __init__(self, reader: Reader) -> None:
        self.axes = by_age(reader.address.free)
        if reader.address.is_data or volume(self.axes) > MOST_READERS:
            raise NoNetwork
        tests = [t for t in reader.facts.ordered if not t.is_data and t.free <= reader.address.free]
        self._valid = table_of(all_of(*tests), self.axes)
        self._features = [
            *dict.fromkeys(
                (*self.axes, *(t for t in walk(reader.address, *tests) if t.op == "div"))
            )
        ]
        self.addresses = table_of(reader.address, self.axes)[self._valid]

    @property
    def pairs(self) -> np.ndarray:
        return np.stack([np.arange(len(self.addresses)), self.addresses])

    def _fit(self, values: np.ndarray) -> Term:
        if not self._valid.all():
            for features in ([], self.axes, self._features):
                columns = [
                    np.ones_like(values),
                    *(table_of(f, self.axes)[self._valid] for f in features),
                ]
                matrix = np.stack(columns, axis=1)
                weights = np.rint(np.linalg.lstsq(matrix, values, rcond=None)[0]).astype(int)
                if (matrix @ weights == values).all():
                    return combine(
                        int(weights[0]), zip(features, map(int, weights[1:]), strict=True)
                    )
        latest = np.maximum(np.cumsum(self._valid) - 1, 0)
        return fitted(values[latest].reshape(self._valid.shape), self.axes)

    def lanes(self, origins: np.ndarray, lanes: np.ndarray) -> Lanes:
        """The lanes of each reader, from the (reader, lane) pairs."""
        lanes = lanes[np.lexsort((lanes, origins))]
        counts = np.bincount(origins, minlength=len(self.addresses))
        if (counts == counts[0]).all():
            rows = lanes.reshape(len(counts), -1)
            if (rows - rows[:, :1] == rows[0] - rows[0, 0]).all():
                shape = box_of(rows[0][:, None])
                axes = [variable(size) for size in shape]
                pattern = fitted((rows[0] - rows[0, 0]).reshape(shape), axes)
                return Lanes(axes, TRUE, plus(self._fit(rows[:, 0]), pattern))
        starts = np.cumsum(counts) - counts
        if (
            lanes - np.repeat(lanes[np.minimum(starts, len(lanes) - 1)] - starts, counts)
            != np.arange(len(lanes))
        ).any():
            raise NoNetwork
        first = np.where(
            starts < len(lanes), lanes[np.minimum(starts, len(lanes) - 1)], lanes[-1] + 1
        )
        lane = variable(int(lanes.max()) + 1)
        bounds = (minus(lane, self._fit(first)), minus(self._fit(first + counts - 1), lane))
        return Lanes([lane], all_of(*map(at_least_zero, bounds)), lane)


def shared_read(term: Term) -> Version | None:
    if (
        term.op == "lazy"
        and isinstance(term.attr, Read)
        and term.attr.version.memory.space == "workgroup"
    ):
        return term.attr.version
    return None


def is_arithmetic(term: Term) -> bool:
    return term.is_lazy and term.op not in ("lazy", "reduce")


def _reads_by_lane(term: Term, level: Level) -> bool:
    source = shared_read(term)
    is_own = source is not None and source.memory is level.store.memory
    return is_own and not term.args[0].free.isdisjoint(level.axes)


@dataclass(frozen=True, eq=False)
class Level:
    """A store on a table: `writers[cell]` is the row-major point that wrote the cell, or -1.

    `value` has the parts of the guard that depend on data folded in.
    """

    store: Store
    axes: tuple[Term, ...]
    writers: np.ndarray
    value: Term
    guard: Term

    def points(self, positions: np.ndarray) -> dict[Term, Any]:
        shape = [extent(axis) for axis in self.axes]
        return dict(
            zip(self.axes, np.unravel_index(positions, shape) if shape else (), strict=True)
        )


def level_of(store: Store, reader: Reader) -> Level:
    write = store.write
    axes = tuple(axis for axis in write.axes if axis.op == "var")
    static = all_of(*(t for t in conjuncts(write.guard) if not t.is_data and t.free.issubset(axes)))
    if write.address.is_data or not write.address.free.issubset(axes) or volume(axes) > 1 << 16:
        raise NoNetwork
    place, dynamic = Substitution(reader.scope), []
    for test in conjuncts(without(write.guard, static)):
        if test.is_data and not test.free.isdisjoint(axes):
            dynamic.append(test)
        elif not test.free.isdisjoint(axes) or reader.force(place(test)) is not TRUE:
            raise NoNetwork
    points = np.flatnonzero(table_of(static, axes))
    cells = table_of(write.address, axes).reshape(-1)[points]
    writers = np.full(store.memory.measure(), -1)
    if ((cells < 0) | (cells >= len(writers))).any() or len(np.unique(cells)) < len(cells):
        raise NoNetwork
    writers[cells] = points
    old = write.old or store.previous.at(write.address)
    value = join(write.op, old, write.value) if write.op else write.value
    return Level(store, axes, writers, select(all_of(*dynamic), value, old), write.guard)


def open_version(version: Version) -> Version:
    if isinstance(version, Closed):
        version = version.as_stores() or version
    return version.rolled() if isinstance(version, Store) else version


class _Walk:
    """Carries (reader, point) pairs down from a read to the leaves, newest terms first."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.op, self.depth = reader, "", 0
        self._levels: dict[Store, Level] = {}
        self._registers: set[Term] = set()  # a leaf that a lane both keeps and shares is one leaf
        self._feeds: dict[Term, bool] = {}
        self._pending: dict[tuple[Term, Level], list[np.ndarray]] = {}
        self.leaves: dict[Any, list[np.ndarray]] = {}
        self._queue: list[tuple[int, int, Term, Level]] = []
        self._paths = 0

    def _passes_on(self, term: Term) -> bool:
        """Does `term` combine or select values from shared memory?"""
        if term not in self._feeds:
            is_link = term.op in _OPS or term.op in ("select", "lin")
            operands = term.args[1:] if term.op == "select" else term.args
            self._feeds[term] = shared_read(term) is not None or (
                is_link and term.is_lazy and any(map(self._passes_on, operands))
            )
        return self._feeds[term]

    def _is_level(self, version: Version) -> bool:
        if not isinstance(version, Store):
            return False
        if self._passes_on(version.write.value) or version.write.value in self._registers:
            return True
        below = open_version(version.previous)  # a cell that is reset between two sweeps
        return version.write.value.op == "const" and self._is_level(below)

    def read(self, version: Version, pairs: np.ndarray) -> None:
        """`pairs` has the readers in its first row, and the cells in its second."""
        while pairs.size:
            version = open_version(version)
            if not isinstance(version, Store) or not self._is_level(version):
                self.leaves.setdefault(version, []).append(pairs)
                return
            if version not in self._levels:
                self._levels[version] = level_of(version, self._reader)
            level = self._levels[version]
            if ((pairs[1] < 0) | (pairs[1] >= len(level.writers))).any():
                raise NoNetwork
            points = level.writers[pairs[1]]
            self.visit_later(level.value, level, np.stack([pairs[0], points])[:, points >= 0])
            version, pairs = version.previous, pairs[:, points < 0]

    def visit_later(self, term: Term, level: Level, pairs: np.ndarray) -> None:
        self._paths += pairs.shape[1]
        if self._paths > _MOST_PATHS * 8:
            raise NoNetwork
        if pairs.size:
            if (term, level) not in self._pending:
                heapq.heappush(self._queue, (-term.serial, self._paths, term, level))
            self._pending.setdefault((term, level), []).append(pairs)

    def run(self) -> None:
        while self._queue:
            *_, term, level = heapq.heappop(self._queue)
            self._visit(term, level, np.concatenate(self._pending.pop((term, level)), axis=1))

    def _visit(self, term: Term, level: Level, pairs: np.ndarray) -> None:
        def at_points(index: Term) -> np.ndarray | None:
            if index.is_data or not index.free.issubset(level.axes):
                return None
            return np.broadcast_to(Evaluator(level.points(pairs[1]))(index), pairs[1].shape)

        op = (
            "add" if term.op == "lin" and set(term.attr[1]) == {1} and not term.attr[0] else term.op
        )
        version = shared_read(term)
        if version is not None and (cells := at_points(term.args[0])) is not None:
            self.read(past_head(version, term, level, self._reader), np.stack([pairs[0], cells]))
        elif (
            op == "select"
            and self._passes_on(term)
            and (holds := at_points(term.args[0])) is not None
        ):
            self.visit_later(term.args[1], level, pairs[:, holds])
            self.visit_later(term.args[2], level, pairs[:, ~holds])
        elif op in _OPS and self._passes_on(term) and self.op in ("", op):
            self.op, self.depth = op, self.depth + 1
            self._registers.update(term.args)
            for operand in term.args:
                self.visit_later(operand, level, pairs)
        elif any(_reads_by_lane(part, level) for part in walk(term, into=is_arithmetic)):
            raise NoNetwork
        else:
            self.leaves.setdefault((term, level.axes), []).append(pairs)


def past_head(version: Version, term: Term, level: Level, reader: Reader) -> Version:
    """Inside a loop over rows, a level reads what the loop found there."""
    forcer = reader.forcer
    if not isinstance(version, Head) or version.turn.counter not in level.axes:
        if any(a is not b for a, b in zip(version.scope, term.args[1:], strict=True)) or not set(
            version.scope
        ).isdisjoint(level.axes):
            raise NoNetwork
        return version
    place = Substitution({version.memory.cell: term.args[0]})
    own = replace(
        reader,
        address=term.args[0],
        place=place,
        facts=forcer.no_facts.given(level.guard),
    )
    if not version.is_untouched(own):
        raise NoNetwork
    return version.previous


def network_value(store: Store, reader: Reader) -> Term | None:
    """What `reader` reads as a reduction over lanes, if `store` is the last level of a network."""
    try:
        readers, found = Readers(reader), _Walk(reader)
        found.read(store, readers.pairs)
        return _reduction_of(found, readers, reader, store.memory.kind)
    except NoNetwork:
        return None


def register_network_value(term: Term, forcer: Forcer, facts: Facts) -> Term | None:
    """The same for a network whose last level is in registers, as that of a butterfly is."""
    if term.op not in _OPS and term.op != "lin":
        return None
    reads = [part for part in walk(term, into=lambda part: part.op == term.op) if shared_read(part)]
    source = next(
        (
            version
            for part in reads
            if isinstance(version := shared_read(part), Store) and version.write.value.is_lazy
        ),
        None,
    )
    if source is None or not all(
        part.args[0].free and part.args[0].free.issubset(source.memory.sharers) for part in reads
    ):
        return None
    lanes = source.memory.sharers
    reader = Reader(row_major(lanes), {}, Substitution({}), forcer, facts, False)
    try:
        readers, found = Readers(reader), _Walk(reader)
        found.visit_later(term, Level(source, lanes, readers.addresses, term, TRUE), readers.pairs)
        return _reduction_of(found, readers, reader, term.kind)
    except NoNetwork:
        return None


def _reduction_of(found: _Walk, readers: Readers, reader: Reader, kind: Kind) -> Term:
    found.run()
    if found.depth < 2:
        raise NoNetwork
    result = nothing = identity(found.op, kind)
    for leaf, parts in found.leaves.items():
        if not isinstance(leaf, Version) and leaf[0] is nothing:
            continue
        pairs = np.concatenate(parts, axis=1)
        lanes = readers.lanes(*(np.unique(pairs, axis=1) if found.op in ("min", "max") else pairs))
        if isinstance(leaf, Version):
            body = substitute(
                leaf.at(leaf.memory.cell), reader.scope | {leaf.memory.cell: lanes.lane}
            )
        else:
            body = substitute(
                reader.forcer(leaf[0]), reader.scope | coordinates(lanes.lane, leaf[1])
            )
        result = join(found.op, result, reduction(found.op, lanes.axes, lanes.guard, body))
    return result
