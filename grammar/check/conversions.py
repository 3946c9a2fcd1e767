"""WGSL's only implicit conversions: those from abstract numbers (specification section 6.1.2)."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from grammar import ir
from grammar.constants.fold import ConstantError
from grammar.constants.numbers import (
    ABSTRACT_FLOAT,
    ABSTRACT_INT,
    FLOATS,
    NUMBERS,
    NoValue,
    lanewise,
    represent,
    scalar_of,
    with_scalar,
)
from grammar.diagnostics import InvalidSource
from grammar.types import BOOL, F32, I32, U32, Pointer, Scalar, Type, Vector, is_byte_buffer

SCALARS = (*NUMBERS, BOOL)
_WIDENINGS = {ABSTRACT_INT: NUMBERS, ABSTRACT_FLOAT: FLOATS}
_DEFAULTS = {ABSTRACT_INT: I32, ABSTRACT_FLOAT: F32}


def type_of(value: ir.Expression) -> Type:
    if value.type is None:
        raise InvalidSource("this call returns no value", value.span)
    return value.type


def converts(source: Scalar | None, target: Scalar | None) -> bool:
    return source is not None and target in _WIDENINGS.get(source, (source,))


def common_scalar(
    values: Sequence[ir.Expression], allowed: Iterable[Scalar] = SCALARS, *, concrete: bool = False
) -> Scalar | None:
    """The first of `allowed` that all `values` convert to. It is abstract only for constants."""
    concrete = concrete or not all(isinstance(value, ir.Literal) for value in values)
    sources = {scalar_of(value.type) for value in values}
    for target in allowed:
        if not (concrete and target in _DEFAULTS) and all(converts(s, target) for s in sources):
            return target
    return None


def to_scalar(value: ir.Expression, scalar: Scalar) -> ir.Expression:
    """`value` with its abstract numbers made `scalar`, which they are known to convert to."""
    if not isinstance(value, ir.Literal) or scalar_of(value.type) in (scalar, None):
        return value
    try:
        converted = lanewise(partial(represent, scalar=scalar), value.value)
    except NoValue as error:
        raise ConstantError(str(error), value.span) from None
    return ir.Literal(with_scalar(value.type, scalar), value.span, converted)


def concretize(value: ir.Expression) -> ir.Expression:
    scalar = scalar_of(value.type)
    return to_scalar(value, _DEFAULTS[scalar]) if scalar in _DEFAULTS else value


def try_coerce(value: ir.Expression, target: Type) -> ir.Expression | None:
    if value.type == target:
        pointers = [one for one in (value.type, target) if isinstance(one, Pointer)]
        return value if len({pointer.writable for pointer in pointers}) < 2 else None
    if isinstance(value.type, Pointer) and isinstance(target, Pointer):
        return _as_smaller_buffer(value, value.type, target)
    scalar = scalar_of(target)
    if scalar and converts(scalar_of(value.type), scalar):
        return to_scalar(value, scalar) if with_scalar(value.type, scalar) == target else None
    return None


def _as_smaller_buffer(value: ir.Expression, source: Any, target: Any) -> ir.Expression | None:
    """A pointer to a `buffer` converts to one to a smaller buffer, or to one without a size."""
    is_alike = (source.space, source.writable) == (target.space, target.writable)
    if not (is_alike and is_byte_buffer(source.target) and is_byte_buffer(target.target)):
        return None
    if (size := target.target.count) is None:
        return None if target.target.override_count else value
    if size > (source.target.count or 0):
        return None
    start, length = (ir.Literal(U32, value.span, number) for number in (0, size))
    return ir.Builtin(target, value.span, "bufferArrayView", (value, start, length))


def coerce(value: ir.Expression, target: Type, role: str) -> ir.Expression:
    """`value` as a `target`. `role` names it in the message: "the condition"."""
    converted = try_coerce(value, target)
    if converted is not None:
        return converted
    if value.type == target:
        raise InvalidSource(f"{role} is a pointer with another access mode", value.span)
    scalar = scalar_of(target)
    is_castable = (
        scalar is not None
        and isinstance(value.type, Scalar | Vector)
        and with_scalar(value.type, scalar) == target
    )
    raise InvalidSource(
        f"type mismatch: {role} must be {target}, but is {value.type}",
        value.span,
        help=f"convert it with `{target}(...)`" if is_castable else "",
    )


def describe(values: Iterable[ir.Expression]) -> str:
    return f"({', '.join(str(value.type) for value in values)})"
