"""Value constructors and conversions (specification section 17.1)."""

from collections.abc import Sequence

from grammar import ir
from grammar.check.conversions import (
    SCALARS,
    coerce,
    common_scalar,
    describe,
    to_scalar,
    try_coerce,
    type_of,
)
from grammar.check.properties import enforce_type_limits, enforce_value_limit, is_constructible
from grammar.constants.fold import fold, zero
from grammar.constants.numbers import FLOATS, scalar_of, with_scalar
from grammar.diagnostics import InvalidSource, Span
from grammar.types import BOOL, Array, Matrix, Scalar, Struct, Type, Vector

Arguments = Sequence[ir.Expression]


def construct(type_: Type, arguments: Arguments, span: Span) -> ir.Expression:
    if not is_constructible(type_):
        raise InvalidSource(f"a value of type {type_} cannot be constructed", span)
    enforce_value_limit(type_, span)
    if not arguments:
        return ir.Literal(type_, span, zero(type_))
    if len(arguments) == 1 and _is_conversion(type_, type_of(arguments[0])):
        if arguments[0].type == type_:
            return arguments[0]
        return fold(ir.Convert(type_, span, arguments[0]))
    if isinstance(type_, Array | Struct):
        parts = _members(type_, arguments, span)
    else:
        parts = _components(type_, arguments, span)
    return fold(ir.Construct(type_, span, parts))


def construct_inferred(shape: Vector | Matrix, arguments: Arguments, span: Span) -> ir.Expression:
    """`vec3(...)` or `mat2x2(...)`, whose scalar type comes from the arguments."""
    scalar = common_scalar(arguments, FLOATS if isinstance(shape, Matrix) else SCALARS)
    if scalar is None:
        raise _mismatch(str(shape).partition("<")[0], arguments, span)
    return construct(with_scalar(shape, scalar), arguments, span)


def construct_inferred_array(arguments: Arguments, span: Span) -> ir.Expression:
    if not arguments:
        raise InvalidSource("`array()` needs elements, or a type as in `array<f32, 4>()`", span)
    scalar = common_scalar(arguments)
    element = type_of(to_scalar(arguments[0], scalar) if scalar else arguments[0])
    if not is_constructible(element) or (scalar is None and scalar_of(element)):
        raise _mismatch("array", arguments, span)
    type_ = Array(element, len(arguments))
    enforce_type_limits(type_, span)
    return construct(type_, arguments, span)


def _is_conversion(target: Type, source: Type) -> bool:
    return (
        isinstance(target, Scalar | Vector | Matrix)
        and isinstance(source, Scalar | Vector | Matrix)
        and with_scalar(target, BOOL) == with_scalar(source, BOOL)
    )


def _members(type_: Array | Struct, arguments: Arguments, span: Span) -> tuple[ir.Expression, ...]:
    if isinstance(type_, Struct):
        wanted = [(member.type, f"`{member.name}`") for member in type_.members]
    else:
        wanted = [(type_.element, "this element")] * (type_.count or 0)
    if len(arguments) != len(wanted):
        raise InvalidSource(f"{type_} takes {len(wanted)} values, not {len(arguments)}", span)
    return tuple(coerce(value, *want) for value, want in zip(arguments, wanted, strict=True))


def _components(type_: Type, arguments: Arguments, span: Span) -> tuple[ir.Expression, ...]:
    wanted: list[Type] = []
    if isinstance(type_, Vector):
        counts = [one.type.count if isinstance(one.type, Vector) else 1 for one in arguments]
        if sum(counts) in (1, type_.count):
            wanted = [Vector(type_.element, n) if n > 1 else type_.element for n in counts]
    elif isinstance(type_, Matrix):
        wanted = [type_.element] * type_.count
        if len(arguments) > type_.count:
            wanted = [type_.element.element] * (type_.count * type_.element.count)
    parts = tuple(part for part in map(try_coerce, arguments, wanted) if part is not None)
    if not len(parts) == len(arguments) == len(wanted):
        raise _mismatch(str(type_), arguments, span)
    return parts


def _mismatch(name: str, arguments: Arguments, span: Span) -> InvalidSource:
    return InvalidSource(f"type mismatch: {name} cannot be made from {describe(arguments)}", span)
