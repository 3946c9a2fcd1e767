"""The built-in functions that a const-expression may call, on exact Python numbers.

The caller rounds each result to its type.
"""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from grammar.constants.numbers import NoValue, flatten, lanewise, represent
from grammar.types import F16

_MASK = 2**32 - 1

Lanes = tuple[Any, ...]


def dot(left: Lanes, right: Lanes) -> Any:
    return sum(a * b for a, b in zip(left, right, strict=True))


def transpose(matrix: Lanes) -> Lanes:
    return tuple(zip(*matrix, strict=True))


def _clamp(value: Any, low: Any, high: Any) -> Any:
    if low > high:
        raise NoValue(f"the low limit {low} is above the high limit {high}")
    return min(max(value, low), high)


def _smoothstep(low: float, high: float, value: float) -> float:
    t = _clamp((value - low) / (high - low), 0, 1)
    return t * t * (3 - 2 * t)


def _keeping_sign(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda value: math.copysign(rounding(value), value)


def _bit_field(offset: int, count: int) -> int:
    if offset + count > 32:
        raise NoValue(f"{count} bits from bit {offset} do not fit in 32")
    return (2**count - 1) << offset


def _extract_bits(value: int, offset: int, count: int, *, signed: bool) -> int:
    bits = (value & _bit_field(offset, count)) >> offset
    return bits - 2**count if signed and count and bits >> (count - 1) else bits


def _insert_bits(value: int, bits: int, offset: int, count: int) -> int:
    field = _bit_field(offset, count)
    return value & ~field | bits << offset & field


def _first_trailing_bit(value: int) -> int:
    return (value & -value).bit_length() - 1


def _length(value: Any) -> float:
    return math.hypot(*flatten(value))


def _cross(a: Lanes, b: Lanes) -> Lanes:
    return tuple(a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3))


def _determinant(matrix: Lanes) -> Any:
    if not matrix:
        return 1
    return sum(
        (-1) ** row * value * _determinant(tuple(c[:row] + c[row + 1 :] for c in matrix[1:]))
        for row, value in enumerate(matrix[0])
    )


def _reflect(incident: Lanes, normal: Lanes) -> Lanes:
    return lanewise(lambda i, n: i - 2 * dot(normal, incident) * n, incident, normal)


def _refract(incident: Lanes, normal: Lanes, ratio: float) -> Lanes:
    cosine = dot(normal, incident)
    k = 1 - ratio * ratio * (1 - cosine * cosine)
    if k < 0:
        return (0,) * len(incident)
    return lanewise(lambda i, n: ratio * i - (ratio * cosine + math.sqrt(k)) * n, incident, normal)


def _two_results(split: Callable[[float], Lanes], value: Any) -> Lanes:
    return transpose(tuple(map(split, value))) if isinstance(value, tuple) else split(value)


def _pack(lanes: Any) -> int:
    width = 32 // len(lanes)
    return sum(lane % 2**width << index * width for index, lane in enumerate(lanes))


def _unpack(codes: str, word: int) -> Lanes:
    return struct.unpack("<" + codes, word.to_bytes(4, "little"))


def _pack_normalized(low: int, scale: int, lanes: Lanes) -> int:
    return _pack([math.floor(0.5 + scale * _clamp(lane, low, 1)) for lane in lanes])


def _unpack_normalized(codes: str, scale: int, word: int) -> Lanes:
    return tuple(max(lane / scale, -1) for lane in _unpack(codes, word))


def _pack_halves(lanes: Lanes) -> int:
    return int.from_bytes(struct.pack("<2e", *(represent(lane, F16) for lane in lanes)), "little")


_FROM_MATH = "acos acosh asin asinh atan atan2 atanh cos cosh degrees exp exp2 ldexp log log2 pow \
    radians sin sinh sqrt tan tanh"
_PER_LANE: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "abs": abs,
    "min": min,
    "max": max,
    "clamp": _clamp,
    "ceil": _keeping_sign(math.ceil),
    "floor": _keeping_sign(math.floor),
    "round": _keeping_sign(round),
    "trunc": _keeping_sign(math.trunc),
    "fract": lambda value: value - math.floor(value),
    "fma": lambda a, b, c: a * b + c,
    "inverseSqrt": lambda value: 1 / math.sqrt(value),
    "mix": lambda a, b, t: a * (1 - t) + b * t,
    "quantizeToF16": lambda value: represent(value, F16),
    "saturate": lambda value: _clamp(value, 0, 1),
    "select": lambda if_false, if_true, condition: if_true if condition else if_false,
    "sign": lambda value: (value > 0) - (value < 0),
    "smoothstep": _smoothstep,
    "step": lambda edge, value: edge <= value,
    "countLeadingZeros": lambda value: 32 - (value & _MASK).bit_length(),
    "countOneBits": lambda value: (value & _MASK).bit_count(),
    "countTrailingZeros": lambda value: _first_trailing_bit(value | 2**32),
    "firstLeadingBit": lambda value: max(value, ~value).bit_length() - 1,
    "firstTrailingBit": _first_trailing_bit,
    "insertBits": _insert_bits,
    "reverseBits": lambda value: int(f"{value & _MASK:032b}"[::-1], 2),
}
_WHOLE: dict[str, Callable[..., Any]] = {
    "all": lambda value: all(flatten(value)),
    "any": lambda value: any(flatten(value)),
    "cross": _cross,
    "determinant": _determinant,
    "distance": lambda a, b: math.dist(flatten(a), flatten(b)),
    "dot": dot,
    "faceForward": lambda a, b, c: a if dot(b, c) < 0 else tuple(-lane for lane in a),
    "frexp": partial(_two_results, math.frexp),
    "length": _length,
    "modf": partial(_two_results, math.modf),
    "normalize": lambda value: tuple(lane / _length(value) for lane in value),
    "reflect": _reflect,
    "refract": _refract,
    "transpose": transpose,
    "dot4I8Packed": lambda a, b: dot(_unpack("4b", a), _unpack("4b", b)),
    "dot4U8Packed": lambda a, b: dot(_unpack("4B", a), _unpack("4B", b)),
    "pack4x8snorm": partial(_pack_normalized, -1, 127),
    "pack4x8unorm": partial(_pack_normalized, 0, 255),
    "pack2x16snorm": partial(_pack_normalized, -1, 32767),
    "pack2x16unorm": partial(_pack_normalized, 0, 65535),
    "pack2x16float": _pack_halves,
    "pack4xI8": _pack,
    "pack4xU8": _pack,
    "pack4xI8Clamp": lambda lanes: _pack([_clamp(lane, -128, 127) for lane in lanes]),
    "pack4xU8Clamp": lambda lanes: _pack([_clamp(lane, 0, 255) for lane in lanes]),
    "unpack4x8snorm": partial(_unpack_normalized, "4b", 127),
    "unpack4x8unorm": partial(_unpack_normalized, "4B", 255),
    "unpack2x16snorm": partial(_unpack_normalized, "2h", 32767),
    "unpack2x16unorm": partial(_unpack_normalized, "2H", 65535),
    "unpack2x16float": partial(_unpack, "2e"),
    "unpack4xI8": partial(_unpack, "4b"),
    "unpack4xU8": partial(_unpack, "4B"),
}

CONSTANT_FUNCTIONS = frozenset([*_PER_LANE, *_WHOLE, "extractBits", "bitcast"])


def call(name: str, arguments: list[Any], *, signed: bool) -> Any:
    """Any of `CONSTANT_FUNCTIONS` but `bitcast`. `signed` tells an i32 result from a u32."""
    if name == "extractBits":
        return lanewise(partial(_extract_bits, signed=signed), *arguments)
    if name in _PER_LANE:
        return lanewise(_PER_LANE[name], *arguments)
    return _WHOLE[name](*arguments)
