"""Rewrites each `buffer` variable as an array, and pointers into it as offsets.

    let v = bufferView<array<vec2f>>(&data, 16);  x = v[i].y;    becomes    x = data[4 + 2i + 1];

The array is of the one scalar type that the views have. Where they have several, it is of u32, and
loads and stores are bitcasts. A view is a vec2u: where it starts, and where it ends at the latest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from grammar import ir
from grammar.check.builtins import bitcast, call_builtin
from grammar.check.constructors import construct
from grammar.check.operators import binary
from grammar.constants.fold import fold
from grammar.diagnostics import Span, Unsupported
from grammar.expand.references import References
from grammar.types import (
    F16,
    U32,
    Array,
    Matrix,
    Pointer,
    Scalar,
    Struct,
    Type,
    Vector,
    align_of,
    is_byte_buffer,
    scalar_types,
    size_of,
    stride_of,
)

_VIEW = Vector(U32, 2)
_NO_END = 2**32 - 1
_VIEW_FUNCTIONS = ("bufferView", "bufferArrayView")


def without_views(module: ir.Module) -> ir.Module:
    # A first pass shows which scalar types each buffer is viewed as.
    buffers = [variable for variable in module.variables if is_byte_buffer(variable.type)]
    survey = _Views({buffer: [U32, F16] for buffer in buffers}, is_survey=True)
    survey.apply(module.entry_points)
    return _Views({buffer: survey.seen[buffer] or [U32] for buffer in buffers}).apply(module)


def _number(value: int, span: Span) -> ir.Expression:
    return ir.Literal(U32, span, value)


def _compute(left: ir.Expression, op: str, right: ir.Expression | int) -> ir.Expression:
    span = left.span
    right = _number(right, span) if isinstance(right, int) else construct(U32, [right], span)
    return binary(op, construct(U32, [left], span), right, span)


def _parts(type_: Type) -> Iterator[tuple[Type, int]]:
    """The type and the byte offset of each member or element."""
    if isinstance(type_, Struct):
        yield from ((member.type, member.offset) for member in type_.members)
    elif isinstance(type_, Vector | Matrix | Array):
        yield from ((type_.element, n * stride_of(type_)) for n in range(type_.count or 0))


def _part(value: ir.Expression, number: int, type_: Type) -> ir.Expression:
    if isinstance(value.type, Struct):
        return ir.Field(type_, value.span, value, number)
    return fold(ir.Index(type_, value.span, value, _number(number, value.span)))


def _target(pointer: ir.Expression) -> Any:
    assert isinstance(pointer.type, Pointer)
    return pointer.type.target


class _Cells:
    """The array that stands for one buffer. Views count `unit` bytes, their smallest scalar."""

    def __init__(self, buffer: ir.Variable, scalars: list[Scalar]) -> None:
        assert isinstance(buffer.type, Array)
        self.scalar = scalars[0] if len(scalars) == 1 else U32
        self.unit, self.width = min(map(size_of, scalars)), size_of(self.scalar)
        count, later = buffer.type.count, buffer.type.override_count
        array = Array(
            self.scalar,
            count and -(-count // self.width),
            later and _compute(_compute(later, "+", self.width - 1), "/", self.width),
        )
        self.variable, self._declared = replace(buffer, type=array), buffer.type

    def _address(self, span: Span) -> ir.Expression:
        variable = self.variable
        return ir.Address(Pointer(variable.space, variable.type, variable.writable), span, variable)

    def _cell(self, index: ir.Expression) -> ir.Expression:
        pointer = Pointer(self.variable.space, self.scalar, self.variable.writable)
        return ir.Index(pointer, index.span, self._address(index.span), index)

    def length(self, span: Span) -> ir.Expression:
        """In units."""
        if self._declared.count:
            return _number(self._declared.count // self.unit, span)
        if self._declared.override_count:
            return _compute(self._declared.override_count, "/", self.unit)
        cells = call_builtin("arrayLength", [self._address(span)], span)
        return _compute(cells, "*", self.width // self.unit)

    def load(self, type_: Type, at: ir.Expression) -> ir.Expression:
        span = at.span
        if not isinstance(type_, Scalar):
            parts = (self.load(t, _compute(at, "+", n // self.unit)) for t, n in _parts(type_))
            return ir.Construct(type_, span, tuple(parts))
        word = ir.Load(self.scalar, span, self._cell(_compute(at, "/", self.width // self.unit)))
        if size_of(type_) == self.width:
            return bitcast(type_, [word], span)
        return ir.Index(F16, span, bitcast(Vector(F16, 2), [word], span), _compute(at, "%", 2))

    def stores(self, at: ir.Expression, value: ir.Expression) -> Iterator[ir.Statement]:
        span, type_ = at.span, value.type
        assert type_ is not None
        for number, (part, offset) in enumerate(_parts(type_)):
            inside = _compute(at, "+", offset // self.unit)
            yield from self.stores(inside, _part(value, number, part))
        if not isinstance(type_, Scalar):
            return
        if size_of(type_) != self.width:
            raise Unsupported(
                f"`{self.variable.name}` is viewed as 32-bit numbers too, so storing an f16 in it "
                "is not supported",
                span,
                help="split it into two buffers",
            )
        cell = self._cell(_compute(at, "/", self.width // self.unit))
        yield ir.Store(span, cell, bitcast(self.scalar, [value], span))


class _Views(References):
    residue = _VIEW

    def __init__(self, scalars: Mapping[ir.Variable, list[Scalar]], is_survey: bool = False):
        super().__init__()
        self._cells = {buffer: _Cells(buffer, types) for buffer, types in scalars.items()}
        self._is_survey = is_survey
        self.seen: dict[ir.Variable, list[Scalar]] = defaultdict(list)

    def root(self, node: ir.Expression) -> ir.Variable | None:
        match node:
            case ir.Address() if node.variable in self._cells:
                return node.variable
            case ir.Index() | ir.Field() if isinstance(node.type, Pointer):
                return self.root(node.base)
            case ir.Builtin() if node.name in _VIEW_FUNCTIONS:
                return self.root(node.arguments[0])
        return super().root(node)

    def rebuild(self, node: Any) -> Any:
        match node:
            case ir.Variable() if node in self._cells:
                return self._cells[node].variable
            case ir.Address() if self.root(node):
                return ir.Literal(_VIEW, node.span, (0, _NO_END))
            case ir.Index() | ir.Field() if root := self.root(node):
                return self._inside(node, self._cells[root])
            case ir.Load() if root := self.root(node.pointer):
                return self._load(node.pointer, root, ())
            case ir.Store() if root := self.root(node.pointer):
                return self._store(node, root)
            case ir.Builtin() if node.arguments and (root := self.root(node.arguments[0])):
                return self._builtin(node, root)
        return super().rebuild(node)

    def _inside(self, node: ir.Index | ir.Field, cells: _Cells) -> ir.Expression:
        whole, span = _target(node.base), node.span
        if isinstance(node, ir.Field):
            step = _number(whole.members[node.index].offset // cells.unit, span)
        else:
            step = _compute(self.apply(node.index), "*", stride_of(whole) // cells.unit)
        shift = construct(_VIEW, [step, _number(0, span)], span)
        return binary("+", self.apply(node.base), shift, span)

    def _note(self, root: ir.Variable, type_: Type) -> None:
        self.seen[root] += [one for one in scalar_types(type_) if one not in self.seen[root]]

    def _load(self, pointer: ir.Expression, root: ir.Variable, fence: ir.Block) -> ir.Expression:
        """With the statements of `fence` before and after it."""
        type_, span = _target(pointer), pointer.span
        self._note(root, type_)
        view, loaded = ir.Symbol("view", _VIEW, span), ir.Symbol("loaded", type_, span)
        value = self._cells[root].load(type_, _part(ir.Use(_VIEW, span, view), 0, U32))
        result = ir.Return(span, ir.Use(type_, span, loaded))
        body = (*fence, ir.Let(span, loaded, value), *fence, result)
        function = ir.Function("load", (view,), type_, body, span)
        return ir.Call(type_, span, function, (self.apply(pointer),))

    def _store(self, node: ir.Store, root: ir.Variable) -> ir.Statement:
        type_, span = _target(node.pointer), node.span
        self._note(root, type_)
        view, value = ir.Symbol("view", _VIEW, span), ir.Symbol("value", type_, span)
        stores = self._cells[root].stores(
            _part(ir.Use(_VIEW, span, view), 0, U32), ir.Use(type_, span, value)
        )
        body = () if self._is_survey else tuple(stores)
        function = ir.Function("store", (view, value), None, body, span)
        arguments = self.apply(node.pointer), self.apply(node.value)
        return ir.Evaluate(span, ir.Call(None, span, function, arguments))

    def _builtin(self, node: ir.Builtin, root: ir.Variable) -> ir.Expression:
        span, cells, pointer = node.span, self._cells[root], node.arguments[0]
        if node.name == "workgroupUniformLoad":
            barrier = ir.Evaluate(span, call_builtin("workgroupBarrier", [], span))
            return self._load(pointer, root, (barrier,))
        arguments = self.apply(node.arguments)
        symbols = tuple(ir.Symbol("given", each.type, span) for each in arguments)
        view, *numbers = (ir.Use(symbol.type, span, symbol) for symbol in symbols)
        start, end = (_part(view, lane, U32) for lane in (0, 1))
        if node.name in _VIEW_FUNCTIONS:
            # An offset that is not aligned is rounded down.
            alignment = max(align_of(_target(node)), cells.unit)
            start = _compute(_compute(numbers[0], "/", alignment), "*", alignment // cells.unit)
            for size in numbers[1:]:
                limit = _compute(start, "+", _compute(size, "/", cells.unit))
                end = call_builtin("min", [end, limit], span)
            result = construct(_VIEW, [start, end], span)
        else:
            room = _compute(call_builtin("min", [end, cells.length(span)], span), "-", start)
            stride = 1 if node.name == "bufferLength" else stride_of(_target(pointer))
            result = _compute(_compute(room, "*", cells.unit), "/", stride)
        function = ir.Function(node.name, symbols, result.type, (ir.Return(span, result),), span)
        return ir.Call(result.type, span, function, arguments)
