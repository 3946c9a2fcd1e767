"""Resolves loads from workgroup memory that a sorting network has sorted.

Each cell of each level is shown to be the greater or the lesser of two wires. By the 0-1
principle, a wire then holds the r-th greatest input for all inputs if it does for all inputs of
zeros and ones. Those are 2^n, but a network that merges sorted halves has few distinct states.

Indices that move with the values are sorted too, if the network compares them on a tie.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from grammar.frozen import frozen_by_identity
from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.linear import stride_along
from lowering.formula.core.ranges import INT32, within
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import TRUE, Term, variable, walk
from lowering.formula.reductions.sorting import Top, only_compares
from lowering.lift.memory.versions import Reader, Store, Version
from lowering.lift.reduction_trees.levels import (
    Level,
    NoTree,
    Readers,
    level_of,
    open_version,
    shared_read,
)

_MOST_INPUTS, _MOST_STATES = 1024, 1 << 19
# Of the second wire against the first: the sign of its value, and that of its index.
_ORDERS = np.array(list(itertools.product((1, -1, 0), (1, -1))))
Gate = tuple[bool, int, int]  # whether it gives the greater, and its two wires


def sorted_value(store: Store, reader: Reader) -> Term | None:
    failures: set[Store] = reader.resolver.once("no sorting network", set)
    try:
        return None if store in failures else _sorted(store, reader)
    except NoTree:
        failures.add(store)
        return None


def _sorted(store: Store, reader: Reader) -> Term | None:
    if not _compares(store):
        raise NoTree
    network, readers = _Network(reader), Readers(reader)
    wires = network.wires(store)
    if not len(readers.addresses) or not within(
        (readers.addresses.min(), readers.addresses.max()), (0, len(wires) - 1)
    ):
        return None
    if len({is_greater for is_greater, _, _ in network.gates}) < 2:  # a tree for one extreme
        raise NoTree
    count, places = _places(list(network.gates), wires[readers.addresses].tolist())
    axis = variable(count)

    def leaf(kind: str) -> Term:
        base = network.bases[kind]
        return substitute(base.at(base.memory.cell), reader.scope | {base.memory.cell: axis})

    if (
        "float" not in network.bases
        or network.index_sign
        and not _rises(reader.resolved(leaf("int")), axis, reader)
    ):
        raise NoTree
    # Of equal values TOPK_V2 gives the lowest index first, which says from which end to count.
    is_from_least = (
        network.index_sign > 0 if network.index_sign else places.min() > count - 1 - places.max()
    )
    places = count - 1 - places if is_from_least else places
    values = apply("neg", leaf("float")) if is_from_least else leaf("float")
    top, place = Top(axis, TRUE, values, int(places.max()) + 1), readers.fit(places)
    if store.memory.kind == "int":
        return substitute(reader.resolved(leaf("int")), {axis: top.point(place)})
    return apply("neg", top.value(place)) if is_from_least else top.value(place)


def _rises(index: Term, axis: Term, reader: Reader) -> bool:
    return stride_along(index, axis) > 0 and within(reader.facts.bounds(index), (0, INT32[1]))


def _compares(version: Version) -> bool:
    """Does this store only move cells of its own memory, or the greater or lesser of them?"""
    if not isinstance(version, Store) or version.write.op:
        return False
    value = version.write.value
    reads = map(shared_read, walk(value, into=lambda term: term.op != "lazy"))
    is_own = any(read and read.memory is version.memory for read in reads)
    return is_own and only_compares(value, lambda term: shared_read(term) is not None)


class _Network:
    """Wires below `_MOST_INPUTS` are the cells of `bases`, and each later one is a gate's result.

    `index_sign` is 1 if of equal values that with the higher index is greater, or else -1.
    """

    def __init__(self, reader: Reader) -> None:
        self.gates: dict[Gate, int] = {}
        self.bases: dict[str, Version] = {}
        self.index_sign = 0
        self._reader = reader
        self._wires: dict[Version, np.ndarray] = {}

    def wires(self, version: Version) -> np.ndarray:
        """The wire that each cell holds."""
        version = open_version(version)
        if version not in self._wires:
            if isinstance(version, Store) and _compares(version):
                wires = self.wires(version.previous).copy()
                level = level_of(version, self._reader)
                wires[level.cells] = self._written(level)
            else:
                wires = np.arange(version.memory.measure())
                is_other = self.bases.setdefault(version.memory.kind, version) is not version
                if is_other or len(wires) > _MOST_INPUTS:
                    raise NoTree
            self._wires[version] = wires
        return self._wires[version]

    def _written(self, level: Level) -> list[int]:
        positions, held = level.writers[level.cells], dict[Term, np.ndarray]()
        parts = walk(level.value, into=lambda term: term.op != "lazy")
        if any(term.op == "var" and term not in level.axes for term in parts):
            raise NoTree
        if not only_compares(level.value, lambda term: shared_read(term) is not None):
            raise NoTree
        for term in level.reads:
            wires = self.wires(level.source(term, self._reader))
            at = level.at(term.args[0], positions)
            if ((at < 0) | (at >= len(wires))).any():
                raise NoTree
            held[term] = wires[at]
        first, second = np.min([*held.values()], 0), np.max([*held.values()], 0)
        if not all(((wires == first) | (wires == second)).all() for wires in held.values()):
            raise NoTree

        def read(term: Term, _: Sequence[Any]) -> np.ndarray:
            return 2 + (held[term] != first) * _ORDERS[:, int(term.kind == "int"), None]

        points = dict.fromkeys(level.value.free, 0) | level.points(positions)
        result = Evaluator(points, read)(level.value)
        takes_second = np.broadcast_to(result, (len(_ORDERS), len(positions))) != 2
        if not np.isfinite(result).all():
            raise NoTree
        is_index = level.store.memory.kind == "int"
        outcomes = map(tuple, takes_second.T[:, : None if is_index else 4].tolist())
        return [
            self._gate(*each)
            for each in zip(outcomes, first.tolist(), second.tolist(), strict=True)
        ]

    def _gate(self, takes_second: tuple[bool, ...], first: int, second: int) -> int:
        """The wire of a cell that takes the second of two in just these `_ORDERS`."""
        if len(set(takes_second)) == 1:
            return second if takes_second[0] else first
        is_greater, on_tie = takes_second[0], takes_second[4:]
        if takes_second[:4] != (is_greater, is_greater, not is_greater, not is_greater):
            raise NoTree
        if on_tie:
            sign = 1 if on_tie[0] == is_greater else -1
            if on_tie[0] == on_tie[1] or self.index_sign == -sign:
                raise NoTree
            self.index_sign = sign
        return self.gates.setdefault((is_greater, first, second), _MOST_INPUTS + len(self.gates))


@frozen_by_identity
class _States:
    """What linked wires can hold together. Bit n of a column is its value in the n-th state."""

    columns: dict[int, np.ndarray]
    ones: np.ndarray  # how many of the inputs are 1
    inputs: list[int]

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """[wire, state], and the ones of each state, with no state twice."""
        bits = np.unpackbits(np.stack([*self.columns.values()]), axis=1, count=len(self.ones))
        keys = np.ascontiguousarray(np.packbits(bits, axis=0).T)
        first = {
            (ones, key.tobytes()): n
            for n, (ones, key) in enumerate(zip(self.ones.tolist(), keys, strict=True))
        }
        kept = list(first.values())
        return bits[:, kept], self.ones[kept]

    def times(self, other: _States) -> _States:
        (mine, my_ones), (theirs, their_ones) = self.distinct(), other.distinct()
        if len(my_ones) * len(their_ones) > _MOST_STATES:
            raise NoTree
        rows = itertools.chain(
            (row.repeat(len(their_ones)) for row in mine),
            (np.tile(row, len(my_ones)) for row in theirs),
        )
        columns = dict(zip((*self.columns, *other.columns), map(np.packbits, rows), strict=True))
        return _States(
            columns, np.add.outer(my_ones, their_ones).ravel(), self.inputs + other.inputs
        )


def _places(gates: list[Gate], wanted: list[int]) -> tuple[int, np.ndarray]:
    """The number of inputs, and how many of them come before each wanted wire in falling order."""
    last_use = dict.fromkeys(wanted, len(gates))
    for number, (_, *operands) in reversed(list(enumerate(gates))):
        for wire in operands if _MOST_INPUTS + number in last_use else ():
            last_use.setdefault(wire, number)
    owner = {
        w: _States({w: np.packbits([0, 1])}, np.arange(2), [w])
        for w in last_use
        if w < _MOST_INPUTS
    }
    for number, (is_greater, *operands) in enumerate(gates):
        if (wire := _MOST_INPUTS + number) not in last_use:
            continue
        states, other = (owner[operand] for operand in operands)
        if states is not other:
            states = states.times(other)
            owner.update(dict.fromkeys(states.columns, states))
        combine_bits = np.bitwise_or if is_greater else np.bitwise_and
        states.columns[wire], owner[wire] = (
            combine_bits(*(states.columns[x] for x in operands)),
            states,
        )
        for operand in operands:
            if last_use[operand] == number:
                del states.columns[operand], owner[operand]
    states = owner[wanted[0]]
    count = len(states.inputs)
    if count < 4 or max(states.inputs) >= count or any(owner[w] is not states for w in wanted):
        raise NoTree
    places = []
    for wire in wanted:
        is_one = np.unpackbits(states.columns[wire], count=len(states.ones)).astype(bool)
        places.append(states.ones[~is_one].max())
        if (is_one != (states.ones > places[-1])).any():
            raise NoTree
    return count, np.array(places)
