"""Scalar types as the checker sees them, abstract ones included, and their ranges."""

import math
import struct
from typing import Any

from grammar.types import BOOL, F16, F32, I32, U32, Array, Matrix, Scalar, Type, Vector

ABSTRACT_INT, ABSTRACT_FLOAT = Scalar("abstract-int"), Scalar("abstract-float")
ABSTRACTS = (ABSTRACT_INT, ABSTRACT_FLOAT)
INTEGERS = (ABSTRACT_INT, I32, U32)
FLOATS = (ABSTRACT_FLOAT, F32, F16)
NUMBERS = (ABSTRACT_INT, ABSTRACT_FLOAT, I32, U32, F32, F16)

RANGES = {ABSTRACT_INT: range(-(2**63), 2**63), I32: range(-(2**31), 2**31), U32: range(2**32)}
PACKING = {I32: "i", U32: "I", F32: "f", F16: "e", ABSTRACT_FLOAT: "d"}
"""The `struct` module's code for each type."""

# A float becomes the nearest integer that its own type can hold too (section 15.7.6).
_LARGEST_FROM_F32 = {I32: 2**31 - 2**7, U32: 2**32 - 2**8}


class NoValue(Exception):
    """A constant operation has no result. The message says why."""


def scalar_of(type_: Type | None) -> Scalar | None:
    """The scalar type of a scalar, a vector, a matrix or an array of them."""
    while isinstance(type_, Vector | Matrix | Array):
        type_ = type_.element
    return type_ if isinstance(type_, Scalar) else None


def with_scalar(type_: Any, scalar: Scalar) -> Any:
    """The type of the same shape that is made of `scalar`."""
    if isinstance(type_, Vector | Matrix | Array):
        composite: Any = type(type_)
        return composite(with_scalar(type_.element, scalar), type_.count)
    return scalar


def represent(value: Any, scalar: Scalar) -> bool | int | float:
    """`value` rounded to `scalar`, which must be able to hold it."""
    if scalar == BOOL:
        return bool(value)
    if scalar in RANGES:
        if int(value) in RANGES[scalar]:
            return int(value)
    else:
        code = "<" + PACKING[scalar]
        try:
            if math.isfinite(value):
                return float(struct.unpack(code, struct.pack(code, float(value)))[0])
        except OverflowError:
            pass
    raise NoValue(f"{value} does not fit in {scalar}")


def wrap(value: Any, scalar: Scalar) -> bool | int | float:
    """As `represent`, but i32 and u32 wrap around."""
    if scalar in (I32, U32):
        lowest = RANGES[scalar].start
        return (int(value) - lowest) % 2**32 + lowest
    return represent(value, scalar)


def convert(value: Any, source: Scalar, target: Scalar) -> bool | int | float:
    """The explicit conversion `target(value)`."""
    if source in FLOATS and target in RANGES:
        largest = _LARGEST_FROM_F32[target] if source == F32 else RANGES[target][-1]
        return int(min(max(value, RANGES[target].start), largest))
    return represent(value, target) if source in ABSTRACTS else wrap(value, target)


def lanewise(function: Any, *values: Any) -> Any:
    """Apply `function` to each scalar. A scalar beside a composite goes with each of its parts."""
    count = next((len(value) for value in values if isinstance(value, tuple)), None)
    if count is None:
        return function(*values)
    parts = [value if isinstance(value, tuple) else (value,) * count for value in values]
    return tuple(lanewise(function, *lane) for lane in zip(*parts, strict=True))


def flatten(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [scalar for part in value for scalar in flatten(part)]
    return [value]
