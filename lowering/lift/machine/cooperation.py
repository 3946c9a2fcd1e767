"""Atomics and subgroup operations, in terms of memory."""

from __future__ import annotations

import functools

from grammar.diagnostics import Span, Unsupported
from grammar.ir import Builtin
from grammar.types import I32, scalar_type
from grammar.types import Pointer as PointerType
from lowering.formula.core import bits
from lowering.formula.core.index import floor_divide, modulo
from lowering.formula.core.linear import combine, minus, plus, scaled, volume
from lowering.formula.core.logic import is_zero, less, negate
from lowering.formula.core.ranges import Facts
from lowering.formula.core.rewrite import reduction, transform
from lowering.formula.core.scalar import identity, select
from lowering.formula.core.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    integer,
    unknown,
    variable,
)
from lowering.lift.lazy_loads import Resolver, lazy
from lowering.lift.machine.operators import exact
from lowering.lift.machine.places import Places
from lowering.lift.machine.state import State
from lowering.lift.machine.values import Pointer, Value, as_term, lanewise
from lowering.lift.memory.versions import Memory, Store, Version, filled
from lowering.lift.memory.writes import Write
from lowering.lift.recurrences.slots import Update, as_reduction, mentions

_OPS = {
    "Add": "add",
    "Sub": "add",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
    "And": "bit_and",
    "Or": "bit_or",
    "Xor": "bit_xor",
    "All": "and",
    "Any": "or",
}


class _OrderDependent:
    """The value that an atomic found in its cell. It is an error only if it reaches an output."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def resolve(self, args: object, resolver: Resolver, facts: Facts) -> Term | None:
        raise Unsupported(
            "unrecognized pattern: the result depends on the order in which atomics happen to run",
            self._span,
            help="a model is deterministic: compute positions with a prefix sum instead",
        )


def found_in_cell(span: Span, kind: Kind = "int") -> Term:
    return lazy(_OrderDependent(span), (), kind)


def atomic(builtin: Builtin, arguments: list[Value], places: Places, state: State) -> Value | None:
    name, span, pointer = builtin.name.removeprefix("atomic"), builtin.span, arguments[0]
    pointer_type = builtin.arguments[0].type
    assert isinstance(pointer, Pointer) and isinstance(pointer_type, PointerType)
    if name == "Load":
        return places.load(pointer, span, is_atomic=True)
    value, found = as_term(arguments[-1]), found_in_cell(span)
    if name == "CompareExchangeWeak":
        places.update(
            pointer, _retried_update(as_term(arguments[1]), value, state.path, span), span
        )
        return found, TRUE
    if name in _OPS:
        update = Update(_OPS[name], scaled(value, -1 if name == "Sub" else 1))
        if name in ("Max", "Min"):
            scalar = scalar_type(pointer_type.target)
            update = Update(update.op, exact(value, scalar, state.facts), scalar == I32)
        places.update(pointer, update, span)
    else:
        places.store(pointer, value, span, is_atomic=True)
    return found


def _retried_update(expected: Term, desired: Term, path: Term, span: Span) -> Update:
    """A compare-exchange that is retried until it succeeds is an atomic update."""
    as_float = bits.reinterpret("from_bits", expected)
    for old, new in ((as_float, bits.reinterpret("from_bits", desired)), (expected, desired)):
        stand_in = unknown(old.kind)
        update = as_reduction(transform(new, {old: stand_in}.get), stand_in)
        # Only an extreme may be skipped by a test on the cell: it would have changed nothing.
        if update and (
            update.op in ("min", "max") or not any(mentions(path, x) for x in (expected, as_float))
        ):
            return update
    raise Unsupported(
        "unrecognized pattern: a compare-exchange that is no sum, maximum or minimum", span
    )


class Subgroups:
    """Each operation stores its operand in a memory of its own, and reads other lanes from it."""

    def __init__(self, state: State, size: int) -> None:
        self._state, self.size = state, size
        index = state.grid.local_index
        self.count = -(-volume(state.grid.lanes) // size)
        self.number, self.lane = floor_divide(index, size), modulo(index, size)
        self._first = scaled(self.number, size)

    def _shared(self, value: Term, span: Span, rest: Term | None = None) -> Version:
        state = self._state
        sharers, size = (
            state.grid.sharers("workgroup"),
            functools.partial(int, self.count * self.size),
        )
        memory = Memory("subgroup", "workgroup", value.kind, sharers, size, span)
        return Store(
            filled(memory, rest), Write(sharers, state.path, state.grid.local_index, value, span)
        )

    def _combined(self, op: str, span: Span, reach: int | None, value: Term) -> Term:
        """Over the active lanes; with a `reach`, those before this lane plus that many."""
        source = variable(self.size)
        guard = TRUE if reach is None else less(source, combine(reach, ((self.lane, 1),)))
        shared = self._shared(value, span, identity(op, value.kind))
        return reduction(op, (source,), guard, shared.at(plus(self._first, source)))

    def _source(self, name: str, operand: Term, span: Span) -> Term:
        facts, quad = self._state.facts, scaled(floor_divide(self.lane, 4), 4)
        match name:
            case "BroadcastFirst":
                return self._combined("min", span, None, self.lane)
            case "Broadcast" | "Shuffle":
                return operand
            case "ShuffleUp":
                return minus(self.lane, operand)
            case "ShuffleDown":
                return plus(self.lane, operand)
            case "ShuffleXor":
                return bits.bitwise("bit_xor", self.lane, operand, facts)
            case "quadBroadcast":
                return plus(quad, operand)
        flips = {"quadSwapX": 1, "quadSwapY": 2, "quadSwapDiagonal": 3}[name]
        return bits.bitwise("bit_xor", self.lane, integer(flips), facts)

    def call(self, builtin: Builtin, arguments: list[Value]) -> Value:
        name, span = builtin.name.removeprefix("subgroup"), builtin.span
        if name == "Elect":
            return is_zero(minus(self.lane, self._source("BroadcastFirst", ZERO, span)))
        if name == "Ballot":
            return tuple(
                self._ballot(as_term(arguments[0]) if arguments else TRUE, n, span)
                for n in range(4)
            )
        reach = 1 if name.startswith("Inclusive") else 0 if name.startswith("Exclusive") else None
        if op := _OPS.get(name.removeprefix("Inclusive").removeprefix("Exclusive")):
            scalar, value = scalar_type(builtin.type), arguments[0]
            if op in ("min", "max"):
                value = lanewise(lambda term: exact(term, scalar, self._state.facts), value)
            return lanewise(functools.partial(self._combined, op, span, reach), value)
        source = plus(
            self._first, self._source(name, as_term(arguments[-1]) if arguments[1:] else ZERO, span)
        )
        return lanewise(lambda value: self._shared(value, span).at(source), arguments[0])

    def _ballot(self, vote: Term, word: int, span: Span) -> Term:
        counts = is_zero(minus(floor_divide(self.lane, 32), integer(word)))
        if counts is FALSE:
            return ZERO
        bit = select(
            negate(counts), ZERO, select(vote, bits.shift_left(ONE, modulo(self.lane, 32)), ZERO)
        )
        return self._combined("add", span, None, bit)
