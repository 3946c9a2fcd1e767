"""Trees over tuples, such as (value, index), however their merge is spelled.

The tree is run on numbers to guess which monoid it computes, and `induction.py` then proves that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.formula.core.evaluate import Evaluator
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
    past_head,
    shared_read,
)
from lowering.lift.reduction_trees.merges import Merge, counting_up_to, hypotheses

_TRIALS = 48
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
        for term in walk(level.value, into=lambda term: term.op != "lazy"):
            source = shared_read(term)
            if source and not term.args[0].is_data and term.args[0].free.issubset(level.axes):
                self.sources[term] = self._add(past_head(source, term, level, self._reader))
            elif not _is_plain(term, level):
                raise NoTree
        steps = (coefficient_of(version.write.address, lane) for lane in memory.sharers)
        self.strides[memory] = math.gcd(self.strides.get(memory, 0), *steps)
        self.levels[version] = level
        return version

    def run(
        self, contents: dict[Memory, np.ndarray], top: Version, *, links: bool = False
    ) -> np.ndarray:
        """[trial, cell] of `top`. With `links`, whether the cell depends on the trial's leaf."""
        states: dict[Version, np.ndarray] = {}

        def state(version: Version) -> np.ndarray:
            return states.get(version, contents[version.memory])

        def look_up(term: Term, args: Sequence[Any]) -> np.ndarray:
            return state(self.sources[term]).take(np.atleast_1d(args[0]), axis=1, mode="clip")

        for version, level in self.levels.items():
            cells = np.flatnonzero(level.writers >= 0)
            points = dict.fromkeys(level.value.free, 0) | level.points(level.writers[cells])
            evaluate, after = (
                Evaluator(points, look_up, np.float64),
                state(open_version(level.store.previous)).copy(),
            )
            reads = (t for t in walk(level.value, into=lambda t: t.op != "lazy") if t.op == "lazy")
            after[:, cells] = (
                functools.reduce(np.logical_or, map(evaluate, reads))
                if links
                else evaluate(level.value)
            )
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
    """Can it be run with no data but the tree's own? No merge weighs its lanes, as an FFT does."""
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
    try:
        return _merged(store, reader) if _reads_itself(store) else None
    except NoTree:
        return None


def _merged(store: Store, reader: Reader) -> Term | None:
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
    feeds = tree.run(dict(zip(sizes, each_leaf, strict=True)), store, links=True)[
        :, readers.addresses
    ]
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

    def seems_to_fit(merge: Merge, order: Sequence[Component]) -> bool:
        def trial() -> tuple[Sequence[np.ndarray], np.ndarray]:
            drawn = merge.draw(np.random.default_rng(0), (_TRIALS, lane_count))
            return drawn, tree.run(_laid_out(tree, sizes, order, drawn), store)

        drawn, cells = reader.resolver.once((store, merge.draw, order, *sizes), trial)
        got = cells[:, readers.addresses]
        with np.errstate(all="ignore"):
            return np.allclose(got, merge.expect(*(x[:, table] for x in drawn)), 1e-9, 1e-9)

    def leaf(memory: Memory, part: Term) -> Term:
        cell = plus(scaled(lanes.lane, tree.strides[memory]), part)
        return substitute(tree.bases[memory].at(memory.cell), reader.scope | {memory.cell: cell})

    for order in itertools.permutations(in_order):
        for merge in hypotheses([*(memory.kind for memory, _ in order), own.kind]):
            if not seems_to_fit(merge, order):
                continue
            parts = [leaf(memory, integer(part)) for memory, part in order]
            parts.append(leaf(own, modulo(reader.address, tree.strides[own])))
            values = [reader.resolved(part) for part in parts]
            if merge.counts and not (
                _is_natural(values[0]) and _is_zero_when_empty(values, reader)
            ):
                continue
            if merge.counts:
                merge = counting_up_to(merge, _most(values[0]) * lane_count)
            proof = Induction(tree, merge, {part: n for n, part in enumerate(order)}, values)
            cases = dict(zip(readers.addresses.tolist(), sources, strict=True))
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


def _laid_out(
    tree: _Tree, sizes: dict[Memory, int], order: Sequence[Component], drawn: Sequence[np.ndarray]
) -> dict[Memory, np.ndarray]:
    """The drawn components in their memories. The last fills every part that is left."""
    contents = {}
    for memory, size in sizes.items():
        lanes, parts = np.divmod(np.arange(size), tree.strides[memory])
        values = drawn[-1][:, lanes].astype(float)
        for (holder, part), component in zip(order, drawn, strict=False):
            if holder is memory:
                values[:, parts == part] = component[:, lanes[parts == part]]
        contents[memory] = values if memory.kind == "float" else values.astype(int)
    return contents
