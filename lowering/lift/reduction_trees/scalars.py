"""Trees, butterflies and scans inside a workgroup, settled on tables.

For each reader, the walk finds which lanes feed it, and how often. A run of lanes that each feed
it once is a reduction; a run that grows with the reader is a prefix.
"""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np

from lowering.formula.core.index import coordinates
from lowering.formula.core.linear import row_major
from lowering.formula.core.nodes import Lin
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import Substitution, reduction, substitute
from lowering.formula.core.scalar import identity, join
from lowering.formula.core.terms import TRUE, Kind, Term, walk
from lowering.lift.lazy_loads import Resolver
from lowering.lift.memory.versions import Reader, Store, Version
from lowering.lift.reduction_trees.levels import (
    Level,
    NoTree,
    Readers,
    level_of,
    open_version,
    shared_read,
)

_MOST_PATHS = 1 << 21
_OPS = ("add", "max", "min", "mul", "bit_and", "bit_or", "bit_xor")


def is_arithmetic(term: Term) -> bool:
    return term.is_lazy and term.op not in ("lazy", "reduce")


def _reads_by_lane(term: Term, level: Level) -> bool:
    source = shared_read(term)
    is_own = source is not None and source.memory is level.store.memory
    return is_own and not term.args[0].free.isdisjoint(level.axes)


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
                raise NoTree
            points = level.writers[pairs[1]]
            self.visit_later(level.value, level, np.stack([pairs[0], points])[:, points >= 0])
            version, pairs = version.previous, pairs[:, points < 0]

    def visit_later(self, term: Term, level: Level, pairs: np.ndarray) -> None:
        self._paths += pairs.shape[1]
        if self._paths > _MOST_PATHS * 8:
            raise NoTree
        if pairs.size:
            if (term, level) not in self._pending:
                heapq.heappush(self._queue, (-term.serial, self._paths, term, level))
            self._pending.setdefault((term, level), []).append(pairs)

    def run(self) -> None:
        while self._queue:
            *_, term, level = heapq.heappop(self._queue)
            self._visit(term, level, np.concatenate(self._pending.pop((term, level)), axis=1))

    def _visit(self, term: Term, level: Level, pairs: np.ndarray) -> None:

        op = (
            "add"
            if isinstance(term, Lin) and set(term.factors) == {1} and not term.offset
            else term.op
        )
        if shared_read(term) and level.knows(term.args[0]):
            cells = level.at(term.args[0], pairs[1])
            self.read(level.source(term, self._reader), np.stack([pairs[0], cells]))
        elif op == "select" and self._passes_on(term) and level.knows(term.args[0]):
            holds = level.at(term.args[0], pairs[1])
            self.visit_later(term.args[1], level, pairs[:, holds])
            self.visit_later(term.args[2], level, pairs[:, ~holds])
        elif op in _OPS and self._passes_on(term) and self.op in ("", op):
            self.op, self.depth = op, self.depth + 1
            self._registers.update(term.args)
            for operand in term.args:
                self.visit_later(operand, level, pairs)
        elif any(_reads_by_lane(part, level) for part in walk(term, into=is_arithmetic)):
            raise NoTree
        else:
            self.leaves.setdefault((term, level.axes), []).append(pairs)


def tree_value(store: Store, reader: Reader) -> Term | None:
    """What `reader` reads as a reduction over lanes, if `store` is the last level of a tree."""
    readers, found = Readers(reader), _Walk(reader)
    found.read(store, readers.pairs)
    return _reduction_of(found, readers, reader, store.memory.kind)


def register_tree_value(term: Term, resolver: Resolver, facts: Facts) -> Term | None:
    """The same for a tree whose last level is in registers, as that of a butterfly is."""
    if term.op not in _OPS and term.op != "lin":
        return None
    reads = [part for part in walk(term, into=lambda part: part.op == term.op) if shared_read(part)]
    stores = (version for version in map(shared_read, reads) if isinstance(version, Store))
    source = next((store for store in stores if store.write.value.is_lazy), None)
    if source is None or not all(
        part.args[0].free and part.args[0].free.issubset(source.memory.sharers) for part in reads
    ):
        return None
    lanes = source.memory.sharers
    reader = Reader(row_major(lanes), {}, Substitution({}), resolver, facts, False)
    readers, found = Readers(reader), _Walk(reader)
    found.visit_later(term, Level(source, lanes, readers.addresses, term, TRUE), readers.pairs)
    return _reduction_of(found, readers, reader, term.kind)


def _reduction_of(found: _Walk, readers: Readers, reader: Reader, kind: Kind) -> Term:
    found.run()
    if found.depth < 2:
        raise NoTree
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
                reader.resolver(leaf[0]), reader.scope | coordinates(lanes.lane, leaf[1])
            )
        result = join(found.op, result, reduction(found.op, lanes.axes, lanes.guard, body))
    return result
