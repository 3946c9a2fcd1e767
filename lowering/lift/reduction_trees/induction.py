"""Proves that a tree over tuples computes a monoid, by induction on its levels.

Each cell is claimed to hold one component of the monoid's result for some set of lanes. That is
true of a leaf. For a store, the cells that it reads become symbols, and the stored value must
equal their merge in every case. Stores that are spelled alike are proved once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from lowering.formula.core.rewrite import transform
from lowering.formula.core.terms import Term, constant, walk
from lowering.formula.floats.proofs import Prover, is_proved
from lowering.formula.floats.sentinels import tested_sentinels
from lowering.lift.memory.versions import Memory, Version
from lowering.lift.reduction_trees.levels import Level, NoTree, open_version
from lowering.lift.reduction_trees.merges import Merge, State

_MOST_OPERANDS = 4
LaneSet = frozenset[int]


class Tree(Protocol):
    levels: dict[Version, Level]
    sources: dict[Term, Version]
    strides: dict[Memory, int]


class Induction:
    """`positions` gives the place in the tuple of each (memory, cell within a lane) but the last.

    `leaves` are the components' values before the first level.
    """

    def __init__(
        self,
        tree: Tree,
        merge: Merge,
        positions: Mapping[tuple[Memory, int], int],
        leaves: Sequence[Term],
    ) -> None:
        self._tree, self._merge, self._positions = tree, merge, positions
        tested = set[float]().union(*(tested_sentinels(x.value) for x in tree.levels.values()))
        self._cases = [merge.cases(leaves, tested) for _ in range(_MOST_OPERANDS)]
        self._is_merge = functools.cache(self._proves)
        self._points = functools.cache(self._at_every_point)

    def holds(self, top: Version, cell: int, lanes: Sequence[int]) -> bool:
        """Does `cell` hold the merge of just these lanes, each taken once?"""
        priority = self._merge.priority
        ranks = dict(zip(lanes, priority(len(lanes)), strict=True)) if priority else None

        @functools.cache
        def lanes_of(version: Version, cell: int) -> LaneSet:
            level = self._tree.levels.get(version)
            if level is None:
                return frozenset({cell // self._tree.strides[version.memory]})
            if not 0 <= cell < len(level.writers):
                raise NoTree
            if level.writers[cell] < 0:
                return lanes_of(open_version(level.store.previous), cell)
            value, reads = self._stored(level, cell)
            sets = {read: lanes_of(*place) for read, place in reads.items()}
            operands = self._operands(set(sets.values()), ranks)
            roles = tuple(
                (read, self._position(*reads[read]), tuple(part <= lanes for part in operands))
                for read, lanes in sets.items()
            )
            if not self._is_merge(value, self._position(version, cell), roles, len(operands)):
                raise NoTree
            return frozenset().union(*operands)

        try:
            return lanes_of(top, cell) == set(lanes)
        except NoTree:
            return False

    def _position(self, version: Version, cell: int) -> int:
        component = version.memory, cell % self._tree.strides[version.memory]
        return self._positions.get(component, len(self._positions))

    def _at_every_point(self, level: Level) -> dict[Term, np.ndarray]:
        """By cell, the parts of a level's value that need no data, and the addresses it reads."""
        parts = walk(level.value, into=lambda term: term.is_data and term.op != "lazy")
        known = [part for part in parts if not part.is_data and part.op != "const"]
        known += (read.args[0] for read in level.reads)
        return {part: level.at(part, np.maximum(level.writers, 0)) for part in known}

    def _stored(self, level: Level, cell: int) -> tuple[Term, dict[Term, tuple[Version, int]]]:
        """The value that one cell gets, and the place of each read that is left in it."""
        tables = self._points(level)
        values = {part: constant(table[cell], part.kind) for part, table in tables.items()}
        value = transform(level.value, (values | {read: read for read in level.reads}).get)
        left = replace(level, value=value).reads
        return value, {x: (self._tree.sources[x], int(tables[x.args[0]][cell])) for x in left}

    def _operands(self, sets: set[LaneSet], ranks: Mapping[int, int] | None) -> list[LaneSet]:
        """The sets that are merged, in order. A store may also read what is merged already."""
        found = [x for x in sets if x != frozenset().union(*(y for y in sets if y < x))]
        is_disjoint = sum(map(len, found)) == len(frozenset().union(*found))
        if not 0 < len(found) <= _MOST_OPERANDS or not (is_disjoint or self._merge.is_idempotent):
            raise NoTree
        if ranks is None:
            return sorted(found, key=min)
        spans = sorted((sorted(ranks.get(lane, -1) for lane in x), x) for x in found)
        if any(first[0][-1] >= second[0][0] for first, second in itertools.pairwise(spans)):
            raise NoTree
        return [x for _, x in spans]

    def _proves(
        self,
        value: Term,
        position: int,
        roles: tuple[tuple[Term, int, tuple[bool, ...]], ...],
        count: int,
    ) -> bool:
        """`roles` has, for each read, its position in the tuple and the operands that it merges."""

        def holds_for(states: Sequence[State]) -> bool:
            def merged(chosen: Sequence[bool]) -> State:
                return functools.reduce(self._merge.combine, itertools.compress(states, chosen))

            whole = merged([True] * count)
            given = {read: merged(chosen)[at] for read, at, chosen in roles}
            stored = transform(value, lambda term: self._merge.stand_in(term, given))

            def claim(prover: Prover) -> bool:
                return prover.are_equal(stored, whole[position])

            symbols = {part for state in states for part in walk(*state)}
            is_free = self._merge.is_free(whole, position)
            return is_free or is_proved(
                claim, symbols, live=symbols if self._merge.has_peaks else ()
            )

        return all(map(holds_for, itertools.product(*self._cases[:count])))
