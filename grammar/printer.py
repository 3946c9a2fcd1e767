"""The typed program as text in the style of WGSL, for `--emit ast`."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from grammar import ir
from grammar.constants.numbers import PACKING
from grammar.limits import recursion_room
from grammar.types import BOOL, Array, Matrix, Pointer, Scalar, Struct, Type, Vector
from grammar.walk import reachable

_INDENT = "    "
_SUFFIXES = {"i32": "i", "u32": "u", "f32": "f", "f16": "h"}
_CHAINS = (("+", "-"), ("*", "/", "%"), ("&&",), ("||",), ("&",), ("|",), ("^",))


def format_module(module: ir.Module) -> str:
    """The module's overrides and variables, its entry points, and all that those use."""
    entries = {entry.function: entry for entry in module.entry_points}
    nodes = list(reachable(*entries))
    structs: dict[str, Struct] = {}
    for typed in (*module.variables, *nodes):
        if isinstance(typed, ir.Variable | ir.Expression):
            _collect_structs(typed.type, structs)
    with recursion_room():
        sections = [
            *(_struct(one) for one in structs.values()),
            [_override(one) for one in module.overrides],
            [_variable(one, one.initializer) for one in module.variables],
            *(_function(one, entries.get(one)) for one in nodes if isinstance(one, ir.Function)),
        ]
        return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def format_expression(node: ir.Expression) -> str:
    match node:
        case ir.Literal():
            return _constant(node.value, node.type)
        case ir.Use():
            return node.symbol.name
        case ir.OverrideUse():
            return node.override.name
        case ir.Load():
            return _place(node.pointer)
        case ir.Address() | ir.Index() | ir.Field():
            return f"&{_place(node)}" if isinstance(node.type, Pointer) else _place(node)
        case ir.Swizzle():
            return f"{_operand(node.base)}.{''.join('xyzw'[lane] for lane in node.lanes)}"
        case ir.Unary():
            return node.op + _operand(node.operand)
        case ir.Binary():
            return _binary(node)
        case ir.Construct():
            return _call(str(node.type), node.parts)
        case ir.Convert():
            return _call(str(node.type), [node.operand])
        case ir.Builtin():
            name = f"bitcast<{node.type}>" if node.name == "bitcast" else node.name
            return _call(name, node.arguments)
    assert isinstance(node, ir.Call)
    return _call(node.function.name, node.arguments)


def _call(name: str, arguments: Iterable[ir.Expression]) -> str:
    return f"{name}({', '.join([format_expression(argument) for argument in arguments])})"


def _operand(node: ir.Expression) -> str:
    text = format_expression(node)
    return f"({text})" if isinstance(node, ir.Binary) or text[0] in "-!~*&" else text


def _binary(node: ir.Binary) -> str:
    chain = next((ops for ops in _CHAINS if node.op in ops), ())
    parts = [_operand(node.right), node.op]
    while isinstance(node.left, ir.Binary) and node.left.op in chain:
        node = node.left
        parts += [_operand(node.right), node.op]
    return " ".join(reversed([*parts, _operand(node.left)]))


def _place(node: ir.Expression) -> str:
    """What a pointer points to, or a part of a value."""
    if isinstance(node, ir.Address):
        return node.variable.name
    if not isinstance(node, ir.Index | ir.Field):
        return f"(*{_operand(node)})" if isinstance(node.type, Pointer) else _operand(node)
    whole = node.base.type.target if isinstance(node.base.type, Pointer) else node.base.type
    if isinstance(node, ir.Field):
        assert isinstance(whole, Struct)
        return f"{_place(node.base)}.{whole.members[node.index].name}"
    lane = node.index.value if isinstance(node.index, ir.Literal) else None
    if isinstance(whole, Vector) and lane in range(whole.count) and isinstance(lane, int):
        return f"{_place(node.base)}.{'xyzw'[lane]}"
    return f"{_place(node.base)}[{format_expression(node.index)}]"


def _constant(value: Any, type_: Type | None) -> str:
    if isinstance(type_, Struct):
        parts = map(_constant, value, [member.type for member in type_.members])
        return f"{type_}({', '.join(parts)})"
    if isinstance(type_, Vector | Matrix | Array):
        return f"{type_}({', '.join([_constant(part, type_.element) for part in value])})"
    assert isinstance(type_, Scalar)
    if type_ == BOOL:
        return "true" if value else "false"
    return f"{_shortest(value, type_) if type_.is_float else value}{_SUFFIXES[type_.name]}"


def _shortest(value: float, type_: Scalar) -> float:
    """The number with the fewest digits that rounds to `value`."""
    code = PACKING[type_]
    for digits in range(1, 9):
        short = float(f"{value:.{digits}g}")
        try:
            if struct.pack("<" + code, short) == struct.pack("<" + code, value):
                return short
        except OverflowError:
            continue
    return float(f"{value:.9g}")


def _collect_structs(type_: Type | None, found: dict[str, Struct]) -> None:
    if isinstance(type_, Array):
        _collect_structs(type_.element, found)
    elif isinstance(type_, Pointer):
        _collect_structs(type_.target, found)
    elif isinstance(type_, Struct) and type_.name not in found:
        for member in type_.members:
            _collect_structs(member.type, found)
        found[type_.name] = type_


def _struct(type_: Struct) -> list[str]:
    return [
        f"struct {type_.name} {{  // {type_.size} bytes",
        *(f"{_INDENT}{one.name}: {one.type},  // at {one.offset}" for one in type_.members),
        "}",
    ]


def _assigned(value: ir.Expression | None) -> str:
    return ";" if value is None else f" = {format_expression(value)};"


def _override(override: ir.Override) -> str:
    number = "" if override.id is None else f"@id({override.id}) "
    return f"{number}override {override.name}: {override.type}{_assigned(override.default)}"


def _variable(variable: ir.Variable, value: ir.Expression | None) -> str:
    slot = "@group({}) @binding({}) ".format(*variable.slot) if variable.slot else ""
    access = ", read_write" if variable.space == "storage" and variable.writable else ""
    space = "" if variable.space in ("function", "handle") else f"<{variable.space}{access}>"
    type_ = variable.type
    written = str(type_)
    if isinstance(type_, Array) and type_.override_count:
        written = f"array<{type_.element}, {_operand(type_.override_count)}>"
    return f"{slot}var{space} {variable.name}: {written}{_assigned(value)}"


def _function(function: ir.Function, entry: ir.EntryPoint | None) -> Iterator[str]:
    if entry:
        yield _call("@compute @workgroup_size", entry.workgroup_size)
    parameters = ", ".join(
        (f"@builtin({one.builtin}) " if one.builtin else "") + f"{one.name}: {one.type}"
        for one in function.parameters
    )
    result = f" -> {function.result}" if function.result else ""
    yield f"fn {function.name}({parameters}){result} {{"
    yield from _block(function.body, _INDENT)
    yield "}"


def _block(block: ir.Block, margin: str) -> list[str]:
    lines = []
    for statement in block:
        lines += _statement(statement, margin)
    return lines


def _statement(node: ir.Statement, margin: str) -> list[str]:
    inner = margin + _INDENT
    match node:
        case ir.If():
            lines = [
                f"{margin}if {format_expression(node.condition)} {{",
                *_block(node.then, inner),
            ]
            if node.otherwise:
                lines += [f"{margin}}} else {{", *_block(node.otherwise, inner)]
        case ir.Switch():
            lines = [f"{margin}switch {format_expression(node.selector)} {{"]
            for case in node.cases:
                labels = ", ".join([*map(str, case.values), *["default"] * case.is_default])
                lines += [f"{inner}case {labels} {{", *_block(case.body, inner + _INDENT)]
                lines.append(inner + "}")
        case ir.Loop():
            lines = [f"{margin}loop {{", *_block(node.body, inner)]
            tail = _block(node.continuing, inner + _INDENT)
            if node.break_if:
                tail.append(f"{inner}{_INDENT}break if {format_expression(node.break_if)};")
            if tail:
                lines += [f"{inner}continuing {{", *tail, inner + "}"]
        case _:
            return [margin + _simple_statement(node)]
    return [*lines, margin + "}"]


def _simple_statement(node: ir.Statement) -> str:
    match node:
        case ir.Let():
            return f"let {node.symbol.name}: {node.symbol.type}{_assigned(node.value)}"
        case ir.Declare():
            return _variable(node.variable, node.value)
        case ir.Store():
            return _place(node.pointer) + _assigned(node.value)
        case ir.Evaluate():
            return f"{'_ = ' if node.value.type else ''}{format_expression(node.value)};"
        case ir.Return():
            return f"return {format_expression(node.value)};" if node.value else "return;"
    return "break;" if isinstance(node, ir.Break) else "continue;"
