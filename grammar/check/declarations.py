"""Module-scope declarations, each checked by itself."""

from __future__ import annotations

from grammar import ir
from grammar.check import properties
from grammar.check.attributes import STAGE_IO, Attributes, builtin_of
from grammar.check.expressions import Expressions, require_constant, require_override_expression
from grammar.check.flow import check_flow
from grammar.check.scope import redeclared
from grammar.check.statements import Statements
from grammar.check.type_names import IMMEDIATE_SPACES, address_space, word_of
from grammar.diagnostics import InvalidSource, Span
from grammar.source import syntax
from grammar.types import Array, Handle, Pointer, Scalar, Space, Struct, Type, align_of, size_of

FUNCTION_ATTRIBUTES = ("must_use", "diagnostic")
ENTRY_ATTRIBUTES = ("compute", "workgroup_size", "subgroup_size", "diagnostic")
_LARGEST_OVERRIDE_ID = 65535


def constant(node: syntax.Value, expressions: Expressions) -> ir.Literal:
    Attributes(node.attributes, (), expressions)
    _, value = expressions.declared(node)
    assert value is not None
    return require_constant(value, f"the value of `{node.name}`")


def override(node: syntax.Value, expressions: Expressions) -> ir.OverrideUse:
    number = Attributes(node.attributes, ("id",), expressions).integer("id")
    if number is not None and number > _LARGEST_OVERRIDE_ID:
        raise InvalidSource(f"`@id` can be at most {_LARGEST_OVERRIDE_ID}", node.span)
    type_, default = expressions.declared(node)
    if not isinstance(type_, Scalar):
        raise InvalidSource(f"an override must be a scalar, not {type_}", node.span)
    if default is not None:
        require_override_expression(default, f"the default of `{node.name}`")
    declared = ir.Override(node.name, type_, node.span, number, default)
    return ir.OverrideUse(type_, node.span, declared)


def variable(
    node: syntax.Value, slot: tuple[int, int] | None, expressions: Expressions
) -> ir.Variable:
    type_, value = expressions.declared(node)
    if isinstance(type_, Handle) and not node.template:
        return ir.Variable(node.name, type_, "handle", node.span, False, slot)
    space, writable = address_space(node.template) if node.template else ("function", True)
    if space == "function":
        raise InvalidSource(
            f"`{node.name}` needs an address space for a variable outside functions",
            node.span,
            help="write `var<storage>`, `var<uniform>`, `var<workgroup>` or `var<private>`",
        )
    if fault := _storage_fault(type_, space, writable):
        raise InvalidSource(f"a {space} variable cannot hold {type_}", node.span, help=fault)
    if slot is None:
        Attributes(node.attributes, (), expressions)
        properties.enforce_value_limit(type_, node.span)
    if value is not None:
        if space != "private":
            raise InvalidSource(f"a {space} variable cannot have an initial value", value.span)
        require_override_expression(value, f"the initial value of `{node.name}`")
    is_immediate = word_of(node.template[0]) in IMMEDIATE_SPACES
    return ir.Variable(node.name, type_, space, node.span, writable, slot, value, is_immediate)


def _storage_fault(type_: Type, space: Space, writable: bool) -> str | None:
    if isinstance(type_, Pointer):
        return "pointers cannot be stored"
    if isinstance(type_, Handle):
        return "declare a texture or a sampler with a plain `var`"
    if space == "private" and properties.is_opaque(type_):
        return "a `buffer` is in storage, uniform or workgroup memory"
    if space in ("uniform", "storage") and not properties.is_host_shareable(type_):
        return "a buffer cannot hold a bool (use u32), or an array sized by an override"
    if properties.has_atomic(type_) and not (writable and space in ("storage", "workgroup")):
        return "atomics need `var<storage, read_write>` or `var<workgroup>`"
    if properties.is_override_sized(type_):
        return None if space == "workgroup" else "only a workgroup array takes an override's size"
    if space != "storage" and not properties.has_fixed_size(type_):
        return "only a storage buffer can hold an array without a size"
    return None


def struct(node: syntax.Struct, expressions: Expressions) -> Struct:
    members = []
    seen: dict[str, Span] = {}
    for member in node.members:
        if member.name in seen:
            raise redeclared(member, seen[member.name])
        seen[member.name] = member.span
        type_ = expressions.type(member.type)
        is_open_array = isinstance(type_, Array) and not properties.is_override_sized(type_)
        may_be_open = is_open_array and member is node.members[-1]
        if properties.is_opaque(type_) or not (properties.has_fixed_size(type_) or may_be_open):
            raise InvalidSource(
                f"this member cannot be {type_}",
                member.span,
                help="members have fixed sizes, but the last may be an array without one",
            )
        attributes = Attributes(member.attributes, ("align", "size", *STAGE_IO), expressions)
        align = attributes.integer("align", least=align_of(type_))
        if align is not None and align.bit_count() != 1:
            raise InvalidSource("`@align` needs a power of two", member.span)
        members.append((member.name, type_, align, attributes.integer("size", size_of(type_))))
    result = properties.lay_out(node.name, members)
    properties.enforce_type_limits(result, node.span)
    return result


def function(node: syntax.Function, expressions: Expressions) -> ir.Function:
    is_entry = node.has("compute")
    Attributes(node.attributes, ENTRY_ATTRIBUTES if is_entry else FUNCTION_ATTRIBUTES, expressions)
    result = expressions.type(node.result) if node.result else None
    if result is not None and (is_entry or not properties.is_constructible(result)):
        raise InvalidSource(f"`{node.name}` cannot return {result}", node.span)
    parameters = []
    for parameter in node.parameters:
        Attributes(parameter.attributes, ("builtin",) if is_entry else (), expressions)
        type_ = expressions.type(parameter.type)
        if not isinstance(type_, Pointer | Handle) and not properties.is_constructible(type_):
            raise InvalidSource(
                f"a parameter cannot be {type_}", parameter.span, help="pass a pointer to it"
            )
        parameters.append(ir.Symbol(parameter.name, type_, parameter.span, builtin_of(parameter)))
    with expressions.scope.block():
        for parameter, symbol in zip(node.parameters, parameters, strict=True):
            expressions.scope.declare(parameter, symbol)
        body = Statements(expressions, result).sequence(node.body.statements)
    checked = ir.Function(node.name, tuple(parameters), result, body, node.span)
    check_flow(checked)
    return checked
