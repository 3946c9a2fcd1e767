"""Pointers, resolved when compiling to a variable and the code that computes an offset in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen
from grammar.types import Array, Matrix, Struct, Type, Vector, scalars_of, size_of, stride_of
from lowering.verify.executor.faults import OutOfBounds
from lowering.verify.executor.machine import Machine
from lowering.verify.executor.memory import LARGEST_BUFFER, Memory, Plane
from lowering.verify.executor.races import Site
from lowering.verify.executor.values import (
    Code,
    Irregular,
    Leaf,
    Mask,
    Tainted,
    Value,
    causes_of,
    choose,
    is_leaf,
    leaf_count,
    plain,
    taint,
)

OUTSIDE = -(1 << 40)
"""The offset of an index that is out of bounds: any sum with it is negative."""

Locate = Callable[[], tuple[int, Any]]


class Local:
    """The leaves of a variable that each lane has to itself, or of a value that is indexed.

    `home` is how many lanes declared it. While all of those run, a store needs no masking, so a
    value that they agree on stays a scalar.
    """

    __slots__ = ("leaves", "home")

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.home = 0


@frozen
class Place:
    """The `type` at `offset` plus the sum of `terms`: in leaves of a local, in units of a memory.

    A term gives an int, an array, or a tainted array. `steered`: one depends on a buffer.
    """

    root: Local | Memory
    name: str
    type: Type
    offset: int = 0
    terms: tuple[Code, ...] = ()
    steered: bool = False

    def member(self, index: int) -> Place:
        assert isinstance(self.type, Struct)
        member = self.type.members[index]
        if isinstance(self.root, Memory):
            offset = member.offset // self.root.unit
        else:
            offset = sum(leaf_count(earlier.type) for earlier in self.type.members[:index])
        name = f"{self.name}.{member.name}"
        return replace(self, name=name, type=member.type, offset=self.offset + offset)

    def element(self, machine: Machine, index: Code | int, span: Span, steered: bool) -> Place:
        assert isinstance(self.type, Array | Vector | Matrix)
        inner = replace(self, name=f"{self.name}[..]", type=self.type.element)
        if isinstance(index, int):
            if self.type.count is not None and 0 <= index < self.type.count:
                return replace(inner, offset=self.offset + index * self.stride)
            constant = np.int64(index).astype(np.uint32)
            return self.element(machine, lambda: constant, span, steered)
        term = _Indexing(machine, self, span, steered).term(index)
        return replace(inner, terms=(*self.terms, term), steered=self.steered or steered)

    @property
    def stride(self) -> int:
        assert isinstance(self.type, Array | Vector | Matrix)
        if isinstance(self.root, Memory):
            return stride_of(self.type) // self.root.unit
        return leaf_count(self.type.element)

    @property
    def count(self) -> int:
        """The elements that can be indexed now. The last may lack its padding."""
        assert isinstance(self.type, Array | Vector | Matrix)
        if self.type.count is not None or isinstance(self.root, Local):
            return self.type.count or 0
        room = self.root.size - self.offset * self.root.unit - size_of(self.type.element)
        return max(0, room // stride_of(self.type) + 1)

    def pinned(self) -> tuple[Callable[[], None], Place]:
        """Code that computes the indices now, and the place that they then name."""
        if not self.terms:
            return (lambda: None), self
        terms, saved = self.terms, [0] * len(self.terms)

        def pin() -> None:
            saved[:] = [term() for term in terms]

        def recall(position: int) -> Code:
            return lambda: saved[position]

        return pin, replace(self, terms=tuple(map(recall, range(len(terms)))))

    def locator(self) -> Locate:
        """Code for the address, as the part that all lanes share and the part that differs."""
        offset, terms, root = self.offset, self.terms, self.root
        shared = root if isinstance(root, Memory) and root.variable.space == "workgroup" else None
        cache: list[Any] = [None, None, None]  # the last sum: its two operands and its result

        def locate() -> tuple[int, Any]:
            fixed, spread = offset, None if shared is None else shared.base
            for term in terms:
                part = term()
                if type(part) is int:
                    fixed += part
                elif spread is None:
                    spread = part
                elif spread is cache[0] and part is cache[1]:
                    spread = cache[2]
                else:
                    cache[:] = spread, part, spread + part
                    spread = cache[2]
            return fixed, spread

        return locate


class _Indexing:
    """Turns an index of `place` into an offset, and checks its bounds."""

    def __init__(self, machine: Machine, place: Place, span: Span, steered: bool) -> None:
        self.machine, self.place, self.span, self.steered = machine, place, span, steered
        assert isinstance(place.type, Array | Vector | Matrix)
        unsized = isinstance(place.root, Memory) and not place.root.sized
        self.growing: Any = place.root if unsized and place.type.count is None else None

    def term(self, index: Code) -> Code:
        """The hottest code of a run. Seen as unsigned, one maximum checks both ends."""
        machine, stride, count = self.machine, self.place.stride, self.place.count
        ndarray, intp, uint32 = np.ndarray, np.intp, np.uint32
        last_index: Any = None
        last_offset: Any = None

        def offset() -> Any:
            nonlocal count, last_index, last_offset
            value = index()
            if type(value) is ndarray:
                if value is last_index:
                    return last_offset
                unsigned = value.view(uint32)
                if unsigned.item(unsigned.argmax()) < count:
                    last_index, last_offset = value, unsigned.astype(intp)
                    if stride != 1:
                        last_offset *= stride
                    return last_offset
                unsigned = unsigned * machine.mask.bits
                if unsigned.item(unsigned.argmax()) < count:
                    return unsigned * intp(stride)
            elif type(value) is not Tainted and 0 <= (number := int(value)) < count:
                return number * stride
            result = self._doubtful(value)
            count = self.place.count
            return result

        return offset

    def _doubtful(self, index: Leaf) -> Any:
        """The slow way: grow a buffer of unknown size, and taint what is still outside."""
        if np.ndim(plain(index)) > 1:
            raise Irregular
        running = self.machine.mask.bits
        numbers = plain(index).view(np.int32) * running.astype(np.intp)
        if self.growing is not None:
            ends = (self.place.offset + (numbers + 1) * self.place.stride) * self.growing.unit
            needed = int(ends.max(where=ends <= LARGEST_BUFFER, initial=0))
            if needed > self.growing.size:
                self.growing.grow(needed)
        causes = causes_of(index) * running
        offsets = numbers * self.place.stride
        for outside in numbers < 0, (numbers >= self.place.count) & running:
            if np.count_nonzero(outside):
                causes = np.maximum(causes, outside * self._fault(numbers, int(outside.argmax())))
                offsets[outside] = OUTSIDE
        return taint(offsets, causes)

    def _fault(self, numbers: np.ndarray, lane: int) -> np.int32:
        machine, index = self.machine, int(numbers[lane])
        count = None if self.growing is not None else self.place.count

        def describe() -> OutOfBounds:
            who = machine.who(machine.first_lane + lane)
            name = f"`{self.place.name}`"
            return OutOfBounds(self.span, name, index, count, who, self.steered)

        return machine.faults.number((self.span, index < 0), describe)


def loader(machine: Machine, place: Place, site: Site | None) -> Code:
    if isinstance(place.root, Local):
        return _local_loader(machine, place, place.root)
    locate, parts = place.locator(), planes_of(place)
    if is_leaf(place.type) and parts[0][2] == 0:
        read = parts[0][0].read

        def load_leaf() -> Leaf:
            fixed, spread = locate()
            return read(site, fixed, spread)

        return load_leaf

    def load() -> Value:
        fixed, spread = locate()
        return [
            plane.read(site, (fixed + delta) >> shift, halved(spread) if shift else spread)
            for plane, delta, shift in parts
        ]

    return (lambda: load()[0]) if is_leaf(place.type) else load


def storer(machine: Machine, place: Place, site: Site | None, value: Code) -> Callable[[], None]:
    if isinstance(place.root, Local):
        return _local_storer(machine, place, place.root, value)
    locate, parts, single = place.locator(), planes_of(place), is_leaf(place.type)

    def store() -> None:
        fixed, spread = locate()
        leaves = [value()] if single else value()
        for (plane, delta, shift), leaf in zip(parts, leaves, strict=True):
            plane.write(site, (fixed + delta) >> shift, halved(spread) if shift else spread, leaf)

    return store


def planes_of(place: Place) -> list[tuple[Plane, int, int]]:
    """For each leaf: its plane, its offset in units, and 1 if a cell there is two units."""
    memory = place.root
    assert isinstance(memory, Memory)
    return [
        (memory.planes[scalar], offset // memory.unit, size_of(scalar) // memory.unit - 1)
        for offset, scalar in scalars_of(place.type)
    ]


def halved(spread: Any) -> Any:
    return None if spread is None else taint(plain(spread) >> 1, causes_of(spread))


def _local_loader(machine: Machine, place: Place, local: Local) -> Code:
    leaves, start, count = local.leaves, place.offset, leaf_count(place.type)
    single, locate = is_leaf(place.type), place.locator()
    if not place.terms:
        return (lambda: leaves[start]) if single else (lambda: leaves[start : start + count])

    def load() -> Value:
        fixed, spread = locate()
        if spread is None:
            return leaves[fixed] if single else leaves[fixed : fixed + count]
        if np.ndim(plain(spread)) > 1:
            found = [_stacked(leaves, spread, fixed + delta) for delta in range(count)]
            return found[0] if single else found
        found = _gather(machine.mask, leaves, np.maximum(plain(spread), 0) + fixed, count)
        found = [taint(leaf, causes_of(spread)) for leaf in found]
        return found[0] if single else found

    return load


def _stacked(leaves: list[Leaf], column: Any, start: int) -> np.ndarray:
    """A row for each turn, where all lanes name the same leaf in each."""
    if type(column) is Tainted or column.shape[1] > 1:
        raise Irregular
    rows = [leaves[start + offset] for offset in column.ravel().tolist()]
    kinds = set(map(type, rows))
    if Tainted in kinds or any(row.ndim > 1 for row in rows):
        raise Irregular
    return np.array(np.broadcast_arrays(*rows) if len(kinds) > 1 else rows).reshape(len(rows), -1)


def _gather(mask: Mask, leaves: list[Leaf], offsets: np.ndarray, count: int) -> list[Leaf]:
    """`count` leaves from an offset that may differ from lane to lane."""
    wanted = np.bincount(mask.pack(offsets)).nonzero()[0].tolist()
    if len(wanted) == 1:
        return leaves[wanted[0] : wanted[0] + count]
    ranks = np.zeros(len(leaves), np.intp)
    ranks[wanted] = np.arange(len(wanted))
    rank = ranks.take(offsets)

    def pick(options: list[Any]) -> np.ndarray:
        if all(type(option) is not np.ndarray for option in options):
            return np.array(options).take(rank)
        if any(option.ndim > 1 for option in options):
            raise Irregular
        table = np.empty((len(options), len(rank)), options[0].dtype)
        for row, option in enumerate(options):
            table[row] = option
        return table[rank, np.arange(len(rank))]

    def pick_leaf(options: list[Leaf]) -> Leaf:
        if all(type(option) is not Tainted for option in options):
            return pick(options)
        return taint(pick(list(map(plain, options))), pick(list(map(causes_of, options))))

    return [pick_leaf([leaves[start + delta] for start in wanted]) for delta in range(count)]


def _local_storer(machine: Machine, place: Place, local: Local, value: Code) -> Callable[[], None]:
    leaves, start, single, locate = local.leaves, place.offset, is_leaf(place.type), place.locator()

    def assign(start: int, bits: np.ndarray | None, new: list[Leaf]) -> None:
        for position, leaf in enumerate(new, start):
            leaf = machine.controlled(leaf)
            leaves[position] = leaf if bits is None else choose(bits, leaf, leaves[position])

    # Masking is needless while every lane that can see the variable runs.
    def store_leaf() -> None:
        new, count = value(), machine.mask.count
        if (count == local.home or count == machine.living) and machine.control is None:
            leaves[start] = new
        else:
            assign(start, machine.mask.bits, [new])

    def store() -> None:
        fixed, spread = locate()
        new, mask = [value()] if single else value(), machine.mask
        if spread is None:
            if (
                mask.count == local.home or mask.count == machine.living
            ) and machine.control is None:
                leaves[fixed : fixed + len(new)] = new
            else:
                assign(fixed, mask.bits, new)
            return
        if type(spread) is Tainted:
            mask, new = machine.drop_outside(spread), [taint(leaf, spread.causes) for leaf in new]
        offsets = plain(spread)
        for offset in np.bincount(mask.pack(offsets)).nonzero()[0].tolist():
            assign(fixed + offset, mask.bits & (offsets == offset), new)

    return store_leaf if single and not place.terms else store
