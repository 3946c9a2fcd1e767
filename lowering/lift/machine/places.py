"""Loads and stores: where each variable lives, and which cell a pointer means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from grammar import types
from grammar.diagnostics import BadInput, Span, Unsupported
from grammar.frozen import frozen
from grammar.ir import Variable
from grammar.types import (
    Array,
    Matrix,
    Scalar,
    Struct,
    Type,
    Vector,
    has_array,
    is_runtime_sized,
    runtime_array,
    scalar_type,
    size_of,
    stride_of,
)
from lowering.formula.core import bits
from lowering.formula.core.arrays import Cell, Input, Unwritten
from lowering.formula.core.index import floor_divide, in_ring
from lowering.formula.core.linear import (
    combine,
    exact_quotient,
    linear,
    minus,
    plus,
    scaled,
    shifted,
)
from lowering.formula.core.logic import all_of, equal, without
from lowering.formula.core.nodes import Div, Field, Load, Signed
from lowering.formula.core.ranges import bounds, conjuncts
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import TRUE, ZERO, Integer, Term, integer, located, variable
from lowering.launch.step import Parameter, Step
from lowering.lift.machine.state import State
from lowering.lift.machine.uniforms import open_input, table_value, uniform_value
from lowering.lift.machine.values import (
    Elements,
    Pointer,
    Value,
    as_term,
    as_tuple,
    chosen,
    element,
    kind_of,
)
from lowering.lift.memory.accesses import Access
from lowering.lift.memory.versions import Contents, Memory, Store, Version, filled
from lowering.lift.memory.writes import Write
from lowering.lift.recurrences.slots import Update, as_reduction, mentions

_MOST_SKIPPED_STORES = 256


class MissingSize(BadInput):
    """The kernel cannot tell how large `buffer` is."""

    def __init__(self, buffer: str, span: Span | None = None) -> None:
        hint = f"give it with --shape {buffer}=D0,D1,..."
        super().__init__(f"the size of `{buffer}` is not known", span, help=hint)
        self.buffer = buffer


@frozen
class _Place:
    """A part of a variable. In a buffer `offset` is in bytes.

    Elsewhere each member of a struct is a memory of its own, `members` selects it, and `offset`
    is the row-major index so far.
    """

    variable: Variable
    type: Type
    offset: Term = ZERO
    members: tuple[int, ...] = ()

    def step(self, step: int | Term) -> _Place:
        is_buffer, type_ = self.variable.space in ("storage", "uniform"), self.type
        if isinstance(step, int):
            assert isinstance(type_, Struct)
            member = type_.members[step]
            offset = shifted(self.offset, member.offset) if is_buffer else self.offset
            return _Place(self.variable, member.type, offset, (*self.members, step))
        assert isinstance(type_, Array | Vector | Matrix)
        strides = (1, stride_of(type_)) if is_buffer else (type_.count or 1, 1)
        if is_buffer:
            lanes = type_.element.count if isinstance(type_.element, Vector) else 1
            step = _vector_index(step, lanes)
        offset = combine(0, zip((self.offset, in_ring(step)), strides, strict=True))
        return _Place(self.variable, type_.element, offset, self.members)


def _vector_index(index: Term, lanes: int) -> Term:
    """`vectors[row * width / 4]` is `scalars[row * width]`, so that product does not wrap either.

    The same goes for `words[(row * width + column) / 2]`, where a word packs two scalars.
    A row that comes from a buffer is promised to lie in this one. A hash is taken modulo something,
    and so has a second term of data. `(row << 2) >> 2` is meant to lose bits, and has no width.
    """
    vector: Term
    match _data_terms(index):
        case [(Div(args=(Signed(op="wrap", args=(scalar,)),)) as vector, 1)]:
            divisor = vector.divisor
        case [(Field(args=(scalar, Integer(value=shift))) as vector, 1)]:
            divisor = 1 << shift if shift + vector.width == 32 else 0
        case _:
            return index
    match _data_terms(scalar):
        case [(Load() as row, width)] if 1 < divisor < width:
            is_packed = divisor <= 32 and width % divisor == 0 and scalar.free > row.free
            if divisor == lanes or is_packed:
                return plus(minus(index, vector), floor_divide(scalar, divisor))
    return index


def _data_terms(term: Term) -> list[tuple[Term, int]]:
    return [(atom, k) for atom, k in linear(term)[1].items() if atom.is_data]


def _cells(
    type_: Type, members: tuple[int, ...] = (), count: int = 1
) -> Iterator[tuple[tuple[int, ...], Scalar, int]]:
    """The members, scalar type and number of cells of each memory of a variable."""
    if isinstance(type_, Struct):
        for number, member in enumerate(type_.members):
            yield from _cells(member.type, (*members, number), count)
    elif isinstance(type_, Array | Vector | Matrix):
        yield from _cells(type_.element, members, count * (type_.count or 1))
    else:
        yield members, scalar_type(type_), count


def _buffer(variable: Variable, step: Step) -> Input:
    scalars = [scalar for _, scalar, _ in _cells(variable.type)]
    narrowest = min(scalars, key=size_of)
    same = len({kind_of(scalar) for scalar in scalars}) == 1 or narrowest == types.F16
    is_open = is_runtime_sized(variable.type)
    size = step.sizes.get(variable.name, None if is_open else size_of(variable.type))
    row = runtime_array(variable.type)[1] if is_open else size_of(variable.type)
    scalar = narrowest if same else types.U32
    return Input(variable.name, variable.span, scalar, size, row, step.assume_finite)


class Places:
    """`measure` gives the number of cells of a storage buffer that the kernel writes."""

    def __init__(self, step: Step, state: State, measure: Callable[[Memory, Input], int]) -> None:
        self._state, self._measure, self._size_tables = state, measure, step.size_tables
        self._parameters: dict[Variable, list[tuple[Parameter, Input | None]]] = {}
        self._memories: dict[Variable, dict[tuple[int, ...], Memory]] = {}
        self.buffers: dict[Variable, Input] = {}
        self.inputs: list[Input] = []
        self.results: dict[Memory, Input] = {}
        self.sizes_end: dict[Input, int] = {}  # the last byte that was read as a constant, plus 1
        self.bounded_reads: list[tuple[Term, Term, int]] | None = None
        for parameter in step.parameters:
            self._parameters.setdefault(parameter.variable, []).append(
                (parameter, open_input(parameter, step.assume_finite))
            )
        for resource in step.entry.variables:
            if resource in self._parameters:
                self.inputs += [array for _, array in self._parameters[resource] if array]
            elif resource.space in ("storage", "uniform"):
                self._add_buffer(resource, _buffer(resource, step))
            elif resource.space == "workgroup":
                self.declare(resource)

    def _add_buffer(self, variable: Variable, buffer: Input) -> None:
        self.buffers[variable] = buffer
        self.inputs.append(buffer)
        if variable.space != "storage" or not variable.writable:
            return
        kind, width = kind_of(buffer.scalar), 8 * size_of(buffer.scalar)
        sharers = self._state.grid.sharers("storage")
        memory = Memory(
            variable.name,
            "storage",
            kind,
            sharers,
            lambda: self._measure(memory, buffer),
            variable.span,
        )
        arrays = (buffer, Unwritten("unwritten " + buffer.name, buffer.span, buffer))
        signed = buffer.scalar != types.U32

        def initial(cell: Term, is_result: bool) -> Term:
            return bits.load(Cell(arrays[is_result], width, kind, signed), scaled(cell, width))

        self._memories[variable] = {(): memory}
        self.results[memory] = buffer
        self._state.versions[memory] = Contents(memory, initial)

    def is_register(self, variable: Variable) -> bool:
        return variable.space in ("function", "private") and not has_array(variable.type)

    def memories(self, variable: Variable) -> list[Memory]:
        return list(self._memories.get(variable, {}).values())

    def declare(self, variable: Variable) -> None:
        """Make a variable that lives in memory anew, full of zeros."""
        sharers = self._state.grid.sharers(variable.space)
        self._memories[variable] = {}
        for members, scalar, count in _cells(variable.type):
            size = functools.partial(int, count)
            memory = Memory(
                variable.name, variable.space, kind_of(scalar), sharers, size, variable.span
            )
            self._memories[variable][members] = memory
            self._state.versions[memory] = filled(memory)

    def array_length(self, pointer: Pointer, span: Span) -> Term:
        buffer, (offset, stride) = (
            self.buffers[pointer.variable],
            runtime_array(pointer.variable.type),
        )
        if buffer.size is None:
            raise MissingSize(buffer.name, span)
        return integer((buffer.size - offset) // stride)

    def _place(self, pointer: Pointer) -> _Place:
        return functools.reduce(
            _Place.step, pointer.path, _Place(pointer.variable, pointer.variable.type)
        )

    def load(self, pointer: Pointer, span: Span, is_atomic: bool = False) -> Value:
        if self.is_register(pointer.variable):
            value = self._state.registers[pointer.variable]
            for step in pointer.path:
                value = as_tuple(value)[step] if isinstance(step, int) else element(value, step)
            return value
        versions = {
            memory: self._state.versions[memory] for memory in self.memories(pointer.variable)
        }
        return self._load(self._place(pointer), versions, span, is_atomic)

    def _load(
        self, place: _Place, versions: dict[Memory, Version], span: Span, is_atomic: bool
    ) -> Value:
        """`versions` are those at the time of the load, since an array's cells are read later."""
        type_ = place.type
        if isinstance(type_, Array):
            return Elements(lambda index: self._load(place.step(index), versions, span, is_atomic))
        if isinstance(type_, Struct | Vector | Matrix):
            return tuple(
                self._load(place.step(step), versions, span, is_atomic) for step in _steps(type_)
            )
        scalar = scalar_type(type_)
        if fields := self._parameters.get(place.variable):
            return located(uniform_value(fields, place.offset, scalar), span)
        if buffer := self.buffers.get(place.variable):
            # What all invocations read alike is a size or a stride. The rest may be weights.
            table = self._size_tables.get(buffer.name)
            is_common = table and place.offset.free.isdisjoint(self._state.grid.everyone)
            if table and is_common and (known := table_value(table, place.offset, scalar)):
                end = bounds(place.offset)[1] + size_of(scalar)
                self.sizes_end[buffer] = max(self.sizes_end.get(buffer, 0), end)
                return known
            if buffer.size is not None and self.bounded_reads is not None:
                self.bounded_reads.append((self._state.path, place.offset, buffer.size))
            is_unwritten = all(isinstance(v, Contents) and not v.scope for v in versions.values())
            if not versions or is_unwritten and size_of(scalar) != size_of(buffer.scalar):
                cell = Cell(buffer, 8 * size_of(scalar), kind_of(scalar), scalar != types.U32)
                return located(bits.load(cell, scaled(place.offset, 8)), span)
        position = 0 if buffer else list(self._memories[place.variable]).index(place.members)
        memory, address = list(versions)[position], self._address(place, span)
        value, is_own = self._cell(versions[memory], address)
        if not is_own and memory.space in ("storage", "workgroup"):
            self._state.events.append(
                Access(memory, self._state.path, address, span, None, is_atomic)
            )
        return located(bits.as_kind(value, kind_of(scalar)), span)

    def _address(self, place: _Place, span: Span) -> Term:
        buffer = self.buffers.get(place.variable)
        if buffer is None:
            return place.offset
        address = exact_quotient(place.offset, size_of(buffer.scalar))
        if address is None or size_of(scalar_type(place.type)) != size_of(buffer.scalar):
            message = f"`{buffer.name}` is written, and mixes 16-bit with 32-bit members"
            raise Unsupported(
                f"unrecognized pattern: {message}", span, help="split it into two buffers"
            )
        return address

    def _cell(self, version: Version, address: Term, untested: Term = TRUE) -> tuple[Term, bool]:
        """A cell's value, and whether this invocation has just stored it there itself.

        The value holds on the current path, even where its `untested` conditions fail.
        """
        state, space = self._state, version.memory.space
        path = without(state.path, untested)
        for _ in range(_MOST_SKIPPED_STORES):
            if not isinstance(version, Store) or version.write.axes != version.memory.sharers:
                break
            write, gap = version.write, minus(address, version.write.address)
            may_be_anothers = write.axes and (write.epoch != state.epoch or write.op)
            if gap.op != "const" or may_be_anothers:
                break
            if gap is ZERO:
                if space == "workgroup" or write.op or without(write.guard, path) is not TRUE:
                    break
                return write.value, True
            version = version.previous
        if isinstance(version, Contents):
            return version.value(address, False), False
        return version.at(address), False

    def store(self, pointer: Pointer, value: Value, span: Span, is_atomic: bool = False) -> None:
        state, variable = self._state, pointer.variable
        if self.is_register(variable):
            state.registers[variable] = _replaced(state.registers[variable], pointer.path, value)
            return
        for place, scalar, axes in _scalars(self._place(pointer), value, ()):
            memory, address = self._locate(place, span)
            stored, guard = bits.as_kind(scalar, memory.kind), state.path
            lazy_tests = [test for test in conjuncts(guard) if test.is_lazy]
            old = self._cell(state.versions[memory], address, all_of(*lazy_tests))[0]
            # `if (v > cell) { cell = v; }` is an update too, which happens whatever the cell holds.
            contest = all_of(*(test for test in lazy_tests if mentions(test, old)))
            update = as_reduction(select(contest, stored, old), old) if old.is_lazy else None
            if update:
                guard, stored = without(guard, contest), select(contest, stored, old)
            axes = (*memory.sharers, *(axis for axis in axes if axis.op == "var"))
            write = Write(
                axes, guard, address, stored, span, update=update, old=old, epoch=state.epoch
            )
            self._write(memory, write, is_atomic)

    def update(self, pointer: Pointer, update: Update, span: Span) -> None:
        """An atomic update, which needs no order among the invocations."""
        state, (memory, address) = self._state, self._locate(self._place(pointer), span)
        write = Write(memory.sharers, state.path, address, update.change, span, epoch=state.epoch)
        self._write(memory, replace(write, op=update.op, signed=update.signed), is_atomic=True)

    def _locate(self, place: _Place, span: Span) -> tuple[Memory, Term]:
        members = () if place.variable in self.buffers else place.members
        return self._memories[place.variable][members], self._address(place, span)

    def _write(self, memory: Memory, write: Write, is_atomic: bool) -> None:
        state = self._state
        state.versions[memory] = Store(state.versions[memory], write)
        if memory.space in ("storage", "workgroup"):
            state.events.append(
                Access(
                    memory, state.path, write.address, write.span, write.value, is_atomic, write.op
                )
            )


def _scalars(
    place: _Place, value: Value, axes: tuple[Term, ...]
) -> Iterator[tuple[_Place, Term, tuple[Term, ...]]]:
    """Each scalar of `value` with its place. All elements of an array are one, over an axis."""
    if isinstance(place.type, Array):
        index = variable(place.type.count or 1)
        yield from _scalars(place.step(index), element(value, index), (*axes, index))
    elif isinstance(place.type, Struct | Vector | Matrix):
        for step, part in zip(_steps(place.type), as_tuple(value), strict=True):
            yield from _scalars(place.step(step), part, axes)
    else:
        yield place, as_term(value), axes


def _steps(type_: Struct | Vector | Matrix) -> list[int | Term]:
    if isinstance(type_, Struct):
        return list(range(len(type_.members)))
    return [integer(index) for index in range(type_.count)]


def _replaced(whole: Value, path: tuple[int | Term, ...], value: Value) -> Value:
    if not path:
        return value
    step = integer(path[0]) if isinstance(path[0], int) else in_ring(path[0])
    return tuple(
        part
        if isinstance(step, Integer) and step.value != number
        else chosen(equal(step, integer(number)), _replaced(part, path[1:], value), part)
        for number, part in enumerate(as_tuple(whole))
    )
