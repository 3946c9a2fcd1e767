"""Subgroup and quad operations. A subgroup is a run of consecutive local invocation indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from grammar.diagnostics import Span
from lowering.verify.executor.faults import AbsentLane
from lowering.verify.executor.machine import Machine
from lowering.verify.executor.values import Leaf, Operation, Tainted, causes_of, plain, taint

_COMBINE: dict[str, np.ufunc] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.bitwise_and,
    "Or": np.bitwise_or,
    "Xor": np.bitwise_xor,
    "All": np.logical_and,
    "Any": np.logical_or,
}

# From a lane's position in its subgroup, and the second argument, the position that it reads.
_SOURCES: dict[str, Callable[..., Any]] = {
    "subgroupBroadcast": lambda _, position: position,
    "subgroupShuffle": lambda _, position: position,
    "subgroupShuffleXor": lambda own, bits: own ^ bits,
    "subgroupShuffleUp": lambda own, delta: own - delta,
    "subgroupShuffleDown": lambda own, delta: own + delta,
    "quadBroadcast": lambda own, position: own & ~3 | position,
    "quadSwapX": lambda own: own ^ 1,
    "quadSwapY": lambda own: own ^ 2,
    "quadSwapDiagonal": lambda own: own ^ 3,
}


def is_collective(name: str) -> bool:
    return name.startswith(("subgroup", "quad"))


class _Table:
    """Lays lanes out with one row for each subgroup. The last of a workgroup may be short."""

    def __init__(self, machine: Machine) -> None:
        self.size, self.running = machine.subgroup_size, machine.mask.bits
        per_workgroup = -(-machine.width // self.size)
        subgroup, self.column = np.divmod(machine.local_index, self.size)
        self.row = machine.slots * per_workgroup + subgroup
        self.rows = len(machine.batch) * per_workgroup

    def of(self, values: Any, absent: Any) -> np.ndarray:
        table = np.full((self.rows, self.size), absent, values.dtype)
        table[self.row, self.column] = np.where(self.running, values, table.flat[0])
        return table

    def first_running(self) -> np.ndarray:
        return self.of(np.True_, False).argmax(axis=1)[self.row]


def _identity(combine: np.ufunc, dtype: np.dtype[Any]) -> Any:
    if combine.identity is not None:
        return np.array(combine.identity).astype(dtype)
    if dtype.kind == "f":
        return -np.inf if combine is np.maximum else np.inf
    return np.iinfo(dtype).min if combine is np.maximum else np.iinfo(dtype).max


def _combined(table: _Table, values: Any, combine: np.ufunc, form: str) -> np.ndarray:
    identity = _identity(combine, values.dtype)
    cells = table.of(values, identity)
    if not form:
        return combine.reduce(cells, axis=1, dtype=values.dtype)[table.row]
    if form == "Exclusive":
        cells = np.roll(cells, 1, axis=1)
        cells[:, 0] = identity
    return combine.accumulate(cells, axis=1, dtype=values.dtype)[table.row, table.column]


def _moved(machine: Machine, table: _Table, leaf: Leaf, source: Any, span: Span) -> Leaf:
    column = np.clip(source, 0, table.size - 1)
    absent = table.running & ((column != source) | ~table.of(np.True_, False)[table.row, column])
    causes = table.of(causes_of(leaf), 0)[table.row, column]
    if absent.any():
        who = machine.who(machine.first_lane + absent.argmax())
        cause = machine.faults.number(span, lambda: AbsentLane(span, who))
        causes = np.maximum(causes, absent * cause)
    return taint(table.of(plain(leaf), 0)[table.row, column], causes)


def componentwise(machine: Machine, name: str, span: Span) -> Operation:
    """Any subgroup operation but the ballot, as a function of leaves."""
    kind = name.removeprefix("subgroup")
    form = next((form for form in ("Inclusive", "Exclusive") if kind.startswith(form)), "")

    def combine(leaf: Leaf) -> Leaf:
        table = _Table(machine)
        value = _combined(table, plain(leaf), _COMBINE[kind.removeprefix(form)], form)
        if type(leaf) is not Tainted:
            return value
        return taint(value, np.maximum(_combined(table, leaf.causes, np.maximum, form), 0))

    def move(leaf: Leaf, *which: Leaf) -> Leaf:
        table = _Table(machine)
        if name == "subgroupBroadcastFirst":
            return _moved(machine, table, leaf, table.first_running(), span)
        source = _SOURCES[name](table.column, *(plain(each).astype(np.intp) for each in which))
        moved = _moved(machine, table, leaf, source, span)
        return taint(moved, causes_of(which[0])) if which else moved

    def elect() -> Leaf:
        table = _Table(machine)
        return table.first_running() == table.column

    if name == "subgroupElect":
        return elect
    return combine if kind.removeprefix(form) in _COMBINE else move


def ballot(machine: Machine, vote: Leaf) -> list[Leaf]:
    table = _Table(machine)
    word, bit = np.divmod(table.column, 32)
    flags = (plain(vote) << bit).astype(np.uint32)
    causes = np.maximum(_combined(table, causes_of(vote), np.maximum, ""), 0)
    words = (_combined(table, flags * (word == at), np.bitwise_or, "") for at in range(4))
    return [taint(each, causes) for each in words]
