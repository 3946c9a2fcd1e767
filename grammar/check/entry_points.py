"""Compute entry points: their inputs, their workgroup size, and what they use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from grammar import ir, limits
from grammar.check.attributes import Attributes, builtin_of
from grammar.check.constructors import construct
from grammar.check.conversions import coerce, concretize
from grammar.check.declarations import ENTRY_ATTRIBUTES
from grammar.check.expressions import Expressions
from grammar.check.operators import binary
from grammar.check.scope import suggest
from grammar.check.type_names import positive_count
from grammar.diagnostics import InvalidSource, Span
from grammar.source import syntax
from grammar.types import I32, U32, Array, Struct, Type, Vector
from grammar.walk import Node, reachable

_INPUTS: dict[str, Type] = {
    **dict.fromkeys(
        ("global_invocation_id", "local_invocation_id", "workgroup_id", "num_workgroups"),
        Vector(U32, 3),
    ),
    **dict.fromkeys(
        (
            "local_invocation_index",
            "global_invocation_index",
            "workgroup_index",
            "subgroup_invocation_id",
            "subgroup_size",
            "subgroup_id",
            "num_subgroups",
        ),
        U32,
    ),
}
_FLATTENED = {"global_invocation_index": "global_invocation_id", "workgroup_index": "workgroup_id"}


def entry_point(
    node: syntax.Function,
    function: ir.Function,
    declarations: Mapping[str, syntax.Declaration],
    expressions: Expressions,
) -> ir.EntryPoint:
    attributes = Attributes(node.attributes, ENTRY_ATTRIBUTES, expressions)
    size = _workgroup_size(node, attributes, expressions)
    subgroups = [
        concretize(expressions.override_expression(argument, "a subgroup's size"))
        for argument in attributes.arguments("subgroup_size")
    ]
    subgroup_size = next(iter(subgroups), None)
    check_subgroup_size(subgroup_size, size[0])
    function = _derive_linear_indices(_flatten_inputs(function, declarations), size)
    variables, overrides = _uses(function, *size, *subgroups)
    position = {name: index for index, name in enumerate(declarations)}
    variables.sort(key=lambda one: (one.slot is None, one.slot, position[one.name]))
    overrides.sort(key=lambda one: position[one.name])
    for first, second in zip(variables, variables[1:], strict=False):
        if second.slot is not None and first.slot == second.slot:
            raise InvalidSource(
                f"`{first.name}` and `{second.name}` have the same group and binding, "
                f"and `{node.name}` uses both",
                second.span,
                labels=[(first.span, "the other one")],
            )
    return ir.EntryPoint(function, size, tuple(variables), tuple(overrides), subgroup_size)


def check_workgroup_size(size: Sequence[ir.Expression]) -> None:
    """Of the extents that are known."""
    known = [
        positive_count(extent, "a workgroup's size", extent.span)
        for extent in size
        if isinstance(extent, ir.Literal)
    ]
    what = "invocations in a workgroup"
    limits.enforce(prod(known), limits.WORKGROUP_INVOCATIONS, what, size[0].span)


def check_subgroup_size(size: ir.Expression | None, width: ir.Expression) -> None:
    """If it is known. `width` is the workgroup's size along x."""
    if not isinstance(size, ir.Literal):
        return
    lanes = positive_count(size, "a subgroup's size", size.span)
    count = positive_count(width, "", width.span) if isinstance(width, ir.Literal) else lanes
    if lanes.bit_count() != 1 or count % lanes:
        message = "a subgroup's size must be a power of two that divides the workgroup's width"
        raise InvalidSource(message, size.span)


def _workgroup_size(
    node: syntax.Function, attributes: Attributes, expressions: Expressions
) -> tuple[ir.Expression, ir.Expression, ir.Expression]:
    role = "a workgroup's size"
    given = [
        expressions.override_expression(argument, role)
        for argument in attributes.arguments("workgroup_size", most=3)
    ]
    if not given:
        raise InvalidSource(
            f"`{node.name}` has no workgroup size", node.span, help="add `@workgroup_size(64)`"
        )
    extents = [coerce(one, I32 if one.type == I32 else U32, role) for one in given]
    x, y, z = [*extents, *[ir.Literal(U32, node.span, 1)] * 2][:3]
    check_workgroup_size((x, y, z))
    return x, y, z


def _flatten_inputs(
    function: ir.Function, declarations: Mapping[str, syntax.Declaration]
) -> ir.Function:
    """Give each member of a struct of built-in values a parameter of its own."""
    inputs: list[ir.Symbol] = []
    rebuilt: list[ir.Statement] = []
    for parameter in function.parameters:
        type_, span = parameter.type, parameter.span
        if parameter.builtin or not isinstance(type_, Struct):
            inputs.append(parameter)
            continue
        declaration = declarations[type_.name]
        assert isinstance(declaration, syntax.Struct)
        symbols = [
            ir.Symbol(member.name, member.type, written.span, builtin_of(written))
            for member, written in zip(type_.members, declaration.members, strict=True)
        ]
        inputs += symbols
        parts = tuple(ir.Use(symbol.type, span, symbol) for symbol in symbols)
        rebuilt.append(ir.Let(span, parameter, ir.Construct(type_, span, parts)))
    _check_inputs(inputs)
    return replace(function, parameters=tuple(inputs), body=(*rebuilt, *function.body))


def _derive_linear_indices(function: ir.Function, size: Sequence[ir.Expression]) -> ir.Function:
    """Compute `global_invocation_index` and `workgroup_index` from the ids that they flatten."""
    inputs = {symbol.builtin: symbol for symbol in function.parameters}
    derived: list[ir.Statement] = []

    def lane(builtin: str, axis: int, span: Span) -> ir.Expression:
        symbol = inputs.setdefault(builtin, ir.Symbol(builtin, _INPUTS[builtin], span, builtin))
        return ir.Index(U32, span, ir.Use(symbol.type, span, symbol), ir.Literal(I32, span, axis))

    for name, ids in _FLATTENED.items():
        if (symbol := inputs.pop(name, None)) is None:
            continue
        span = symbol.span
        index = lane(ids, 2, span)
        for axis in (1, 0):
            extent = lane("num_workgroups", axis, span)
            if ids == "global_invocation_id":
                extent = binary("*", extent, construct(U32, [size[axis]], span), span)
            index = binary("+", binary("*", index, extent, span), lane(ids, axis, span), span)
        derived.append(ir.Let(span, symbol, index))
    return replace(function, parameters=tuple(inputs.values()), body=(*derived, *function.body))


def _check_inputs(inputs: list[ir.Symbol]) -> None:
    seen: dict[str, Span] = {}
    for symbol in inputs:
        name, span = symbol.builtin, symbol.span
        if name is None:
            raise InvalidSource(
                f"`{symbol.name}` is an input of a compute entry point, so it needs `@builtin`",
                span,
            )
        if name not in _INPUTS:
            raise InvalidSource(
                f"`{name}` is not a built-in value of compute shaders",
                span,
                help=suggest(name, _INPUTS),
            )
        if symbol.type != _INPUTS[name]:
            raise InvalidSource(
                f"type mismatch: `{name}` is {_INPUTS[name]}, not {symbol.type}", span
            )
        if name in seen:
            raise InvalidSource(f"`{name}` is given twice", span, labels=[(seen[name], "and here")])
        seen[name] = span


def _uses(*roots: Node) -> tuple[list[ir.Variable], list[ir.Override]]:
    """The module's variables and overrides under `roots`, and under their own declarations."""
    variables: dict[ir.Variable, None] = {}
    overrides: dict[ir.Override, None] = {}
    pending: list[Node | None] = list(roots)
    for root in pending:
        for node in reachable(root) if root else ():
            if isinstance(node, ir.OverrideUse) and node.override not in overrides:
                overrides[node.override] = None
                pending.append(node.override.default)
            elif isinstance(node, ir.Address) and node.variable not in variables:
                variables[node.variable] = None
                pending.append(node.variable.initializer)
                if isinstance(node.variable.type, Array):
                    pending.append(node.variable.type.override_count)
    return [one for one in variables if one.space != "function"], list(overrides)
