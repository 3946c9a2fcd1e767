"""Trees over tuples, such as (value, index), however their merge is spelled.

The cells that feed a reader give its lanes and the tuple's components. `induction.py` then tries to
prove each monoid that takes such components.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lowering.formula.core.index import modulo
from lowering.formula.core.linear import coefficient_of, minus, plus, scaled, volume
from lowering.formula.core.logic import is_zero
from lowering.formula.core.nodes import is_reduction
from lowering.formula.core.ranges import bounds
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import FALSE, REAL_ZERO, Integer, Term, by_age, integer, walk
from lowering.formula.indices.tabulate import MOST_POINTS, table_of
from lowering.lift.memory.versions import Memory, Reader, Store, Version, history
from lowering.lift.reduction_trees.induction import Induction
from lowering.lift.reduction_trees.levels import (
    Level,
    NoTree,
    Readers,
    level_of,
    open_version,
    shared_read,
)
from lowering.lift.reduction_trees.merges import counting_up_to, hypotheses

_PLAIN_OPS = (
    "add", "mul", "neg", "divide", "exp", "lin", "wrap", "to_float", "select", "and", "or", "not",
    "lt", "le", "eq", "min", "max", "ge0", "eq0",
)  # fmt: skip
_MOST_CELLS = 1 << 12
Component = tuple[Memory, int]


class _Tree:
    """The levels of a tree, and under them the leaves. A lane has `strides[memory]` cells."""

    def __init__(self, top: Store, reader: Reader) -> None:
        self.levels: dict[Version, Level] = {}
        self.bases: dict[Memory, Version] = {}
        self.strides: dict[Memory, int] = {}
        self._reader = reader
        self.sources: dict[Term, Version] = {}
        self._add(top)

    def _add(self, version: Version) -> Version:
        version = open_version(version)
        if version in self.levels:
            return version
        if not _reads_itself(version):
            if self.bases.setdefault(version.memory, version) is not version:
                self.bases[version.memory] = _later(version, self.bases[version.memory])
            return version
        assert isinstance(version, Store)
        level, memory = level_of(version, self._reader), version.memory
        self._add(version.previous)
        self.sources |= {read: self._add(level.source(read, self._reader)) for read in level.reads}
        parts = walk(level.value, into=lambda term: term.op != "lazy")
        if not all(part.op == "lazy" or _is_plain(part, level) for part in parts):
            raise NoTree
        steps = (coefficient_of(version.write.address, lane) for lane in memory.sharers)
        self.strides[memory] = math.gcd(self.strides.get(memory, 0), *steps)
        self.levels[version] = level
        return version

    def feeds(self, leaves: dict[Memory, np.ndarray], top: Version) -> np.ndarray:
        """[leaf, cell]: whether a cell of `top` depends on a leaf. `leaves` says so of `bases`."""
        states: dict[Version, np.ndarray] = {}

        def state(version: Version) -> np.ndarray:
            return states.get(version, leaves[version.memory])

        for version, level in self.levels.items():
            cells, after = level.cells, state(open_version(level.store.previous)).copy()
            after[:, cells] = False
            for read in level.reads:
                at = level.at(read.args[0], level.writers[cells])
                after[:, cells] |= state(self.sources[read]).take(at, axis=1, mode="clip")
            states[version] = after
        return states[top]


def _later(first: Version, second: Version) -> Version:
    """Of two versions of the leaves, the one that only adds other cells to the other."""
    for later, earlier in ((first, second), (second, first)):
        for store in history(later) if isinstance(earlier, Store) else ():
            assert isinstance(earlier, Store)
            gap = minus(store.write.address, earlier.write.address)
            if (
                not isinstance(gap, Integer)
                or not gap.value
                or store.write.epoch != earlier.write.epoch
            ):
                break
            if open_version(store.previous) is earlier:
                return later
    raise NoTree


def _reads_itself(version: Version) -> bool:
    if not isinstance(version, Store):
        return False
    reads = map(
        shared_read, walk(version.write.value, into=lambda term: term.op not in ("lazy", "reduce"))
    )
    return any(read is not None and read.memory is version.memory for read in reads)


def _is_plain(term: Term, level: Level) -> bool:
    """Does it need no data but the tree's own? No merge weighs its lanes, as an FFT does."""
    if term.kind == "float" and term.free and not term.is_data:
        return False
    return term.op in _PLAIN_OPS if term.is_data else term.op != "var" or term in level.axes


def _is_natural(count: Term) -> bool:
    """Is `count` a whole number of things, whatever the data?"""
    if not count.is_data and volume(count.free) <= MOST_POINTS:
        values = table_of(count, by_age(count.free))
        return bool(((values >= 0) & (values % 1 == 0)).all())
    if count.op == "to_float":
        return _is_natural(count.args[0])
    if count.op in ("add", "mul", "select") or is_reduction(count, "add"):
        return all(_is_natural(arg) for arg in count.args if arg.kind != "bool")
    return count.kind == "int" and bounds(count)[0] >= 0


def _most(count: Term) -> float:
    if count.is_data or volume(count.free) > MOST_POINTS:
        return bounds(count)[1] if count.kind == "int" else math.inf
    return int(table_of(count, by_age(count.free)).max())


def tuple_tree_value(store: Store, reader: Reader) -> Term | None:
    if not _reads_itself(store):
        return None
    readers, tree, own = Readers(reader), _Tree(store, reader), store.memory
    sizes = {memory: memory.measure() for memory in tree.bases}
    if sum(sizes.values()) > _MOST_CELLS or not all(tree.strides.get(memory) for memory in sizes):
        return None
    if not all(0 <= cell < sizes[own] for cell in readers.addresses):
        return None
    leaves = [
        (m, *divmod(cell, tree.strides[m])) for m, size in sizes.items() for cell in range(size)
    ]
    each_leaf = np.split(
        np.eye(len(leaves), dtype=bool), np.cumsum(list(sizes.values()))[:-1], axis=1
    )
    feeds = tree.feeds(dict(zip(sizes, each_leaf, strict=True)), store)[:, readers.addresses]
    sources, others = [], set[Component]()
    for address, column in zip(readers.addresses, feeds.T, strict=True):
        found = [leaves[number] for number in np.flatnonzero(column)]
        sources.append(sorted({lane for _, lane, _ in found}))
        others.update({(m, part) for m, _, part in found} - {(own, address % tree.strides[own])})
    if len(others) > 2 or len({len(row) for row in sources}) > 1:
        return None
    table = np.array(sources)
    lanes = readers.lanes(np.repeat(np.arange(len(table)), table.shape[1]), table.ravel())
    in_order = sorted(others, key=lambda component: (list(sizes).index(component[0]), component[1]))
    lane_count = max(lane for _, lane, _ in leaves) + 1

    def leaf(memory: Memory, part: Term) -> Term:
        cell = plus(scaled(lanes.lane, tree.strides[memory]), part)
        return substitute(tree.bases[memory].at(memory.cell), reader.scope | {memory.cell: cell})

    cases = dict(zip(readers.addresses.tolist(), sources, strict=True))
    for order in itertools.permutations(in_order):
        parts = [leaf(memory, integer(part)) for memory, part in order]
        parts.append(leaf(own, modulo(reader.address, tree.strides[own])))
        for merge in hypotheses([part.kind for part in parts]):
            values = [reader.resolved(part) for part in parts]
            if merge.counts and not (
                _is_natural(values[0]) and _is_zero_when_empty(values, reader)
            ):
                continue
            if merge.counts:
                merge = counting_up_to(merge, _most(values[0]) * lane_count)
            proof = Induction(tree, merge, {part: n for n, part in enumerate(order)}, values)
            if all(proof.holds(open_version(store), *case) for case in cases.items()):
                return merge.formula(lanes, *parts)
    return None


def _is_zero_when_empty(state: Sequence[Term], reader: Reader) -> bool:
    """Has a leaf that counts no sample no moments either?"""
    count = state[0]
    is_empty = apply("eq", count, REAL_ZERO) if count.kind == "float" else is_zero(count)
    if (is_empty := reader.resolver.condition(is_empty, reader.facts)) is FALSE:
        return True
    facts = reader.facts.given(is_empty)
    return all(x.op == "part" or reader.resolver(x, facts) is REAL_ZERO for x in state[1:])
