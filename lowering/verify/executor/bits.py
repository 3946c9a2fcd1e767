"""WGSL's built-in functions on bits: counting, fields, packing and `bitcast`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from grammar.types import F32, Scalar, size_of
from lowering.verify.executor.arithmetic import STORED, Precision
from lowering.verify.executor.values import Operation

Words = list[Any]
ALL_ONES = np.uint32(0xFFFFFFFF)


def _bit_length(word: Any) -> Any:
    return np.frexp(word.astype(np.float64))[1].astype(np.uint32)


def _count_ones(word: Any) -> Any:
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * np.uint32(0x01010101)) >> 24


def _on_word(function: Operation) -> Operation:
    return lambda value: function(value.view(np.uint32)).view(value.dtype)


def _first_leading_bit(value: Any) -> Any:
    """In a negative number, the highest bit that is 0."""
    word = (value ^ (value >> 31)).view(np.uint32) if value.dtype == np.int32 else value
    return (_bit_length(word) - np.uint32(1)).view(value.dtype)


def _field(offset: Any, count: Any) -> tuple[Any, Any]:
    start = np.minimum(offset, 32)
    return start, np.minimum(count, 32 - start)


def _extract_bits(value: Any, offset: Any, count: Any) -> Any:
    start, width = _field(offset, count)
    top = (value.view(np.uint32) << (32 - start - width)).view(value.dtype)
    return (top >> (32 - width).view(value.dtype)) * (width != 0)


def _insert_bits(value: Any, new: Any, offset: Any, count: Any) -> Any:
    start, width = _field(offset, count)
    field = ~(ALL_ONES << width) << start
    word = (value.view(np.uint32) & ~field) | ((new.view(np.uint32) << start) & field)
    return word.view(value.dtype)


def _reverse_bits(word: Any) -> Any:
    for shift, low in enumerate((0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF)):
        word = ((word & low) << (1 << shift)) | ((word >> (1 << shift)) & low)
    return word


COMPONENTWISE: dict[str, Operation] = {
    "countLeadingZeros": _on_word(lambda word: 32 - _bit_length(word)),
    "countOneBits": _on_word(_count_ones),
    "countTrailingZeros": _on_word(lambda word: _count_ones(~word & (word - np.uint32(1)))),
    "extractBits": _extract_bits,
    "firstLeadingBit": _first_leading_bit,
    "firstTrailingBit": _on_word(lambda word: _bit_length(word & -word) - np.uint32(1)),
    "insertBits": _insert_bits,
    "reverseBits": _on_word(_reverse_bits),
}


def _split(word: Any, count: int, signed: bool) -> Words:
    """The `count` fields of a word, lowest first."""
    width = 32 // count
    word = word.view(np.int32 if signed else np.uint32)
    return [(word << (32 - width * (at + 1))) >> (32 - width) for at in range(count)]


def _join(fields: Words) -> Words:
    width = 32 // len(fields)
    low = (1 << width) - 1
    shifted = ((field.astype(np.uint32) & low) << (width * at) for at, field in enumerate(fields))
    return [reduce(np.bitwise_or, shifted)]


def _largest(count: int, signed: bool) -> int:
    return (1 << (32 // count - signed)) - 1


def _pack_normalized(signed: bool, _: Any, values: Words) -> Words:
    scale = _largest(len(values), signed)
    clamped = (np.fmin(np.fmax(value, -int(signed)), 1) for value in values)
    return _join([np.floor(0.5 + scale * value).astype(np.int32) for value in clamped])


def _unpack_normalized(count: int, signed: bool, single: Any, word: Words) -> Words:
    fields = _split(word[0], count, signed)
    return [np.maximum(field.astype(single) / _largest(count, signed), -1) for field in fields]


def _pack_clamped(low: int, high: int, _: Any, values: Words) -> Words:
    return _join([np.minimum(np.maximum(value, low), high) for value in values])


def _dot_packed(signed: bool, _: Any, a: Words, b: Words) -> Words:
    products = map(np.multiply, _split(a[0], 4, signed), _split(b[0], 4, signed))
    return [reduce(np.add, products)]


def _join_halves(_: Any, values: Words) -> Words:
    return _join([value.astype(np.float16).view(np.uint16) for value in values])


def _split_halves(dtype: Any, word: Words) -> Words:
    halves = word[0].astype(np.uint16), (word[0] >> 16).astype(np.uint16)
    return [half.view(np.float16).astype(dtype) for half in halves]


_PACKING: dict[str, Callable[..., Words]] = {
    "dot4I8Packed": partial(_dot_packed, True),
    "dot4U8Packed": partial(_dot_packed, False),
    "pack2x16float": _join_halves,
    "pack2x16snorm": partial(_pack_normalized, True),
    "pack2x16unorm": partial(_pack_normalized, False),
    "pack4x8snorm": partial(_pack_normalized, True),
    "pack4x8unorm": partial(_pack_normalized, False),
    "pack4xI8": lambda _, values: _join(values),
    "pack4xU8": lambda _, values: _join(values),
    "pack4xI8Clamp": partial(_pack_clamped, -128, 127),
    "pack4xU8Clamp": partial(_pack_clamped, 0, 255),
    "unpack2x16float": _split_halves,
    "unpack2x16snorm": partial(_unpack_normalized, 2, True),
    "unpack2x16unorm": partial(_unpack_normalized, 2, False),
    "unpack4x8snorm": partial(_unpack_normalized, 4, True),
    "unpack4x8unorm": partial(_unpack_normalized, 4, False),
    "unpack4xI8": lambda _, word: _split(word[0], 4, True),
    "unpack4xU8": lambda _, word: _split(word[0], 4, False),
}


def packing(name: str, precision: Precision) -> Callable[..., Words] | None:
    """The function `name` of each argument's plain leaves, if it packs or unpacks."""
    return partial(_PACKING[name], precision.dtype(F32)) if name in _PACKING else None


def bitcast(source: Scalar, target: Scalar, precision: Precision) -> Callable[[Words], Words]:
    dtype = precision.dtype(target)

    def reinterpret(value: Any) -> Any:
        return value.astype(STORED[source]).view(STORED[target]).astype(dtype)

    def widen(values: Words) -> Words:
        words = (_join_halves(None, values[at : at + 2])[0] for at in range(0, len(values), 2))
        return [word.view(STORED[target]).astype(dtype) for word in words]

    def narrow(values: Words) -> Words:
        words = (value.astype(STORED[source]).view(np.uint32) for value in values)
        return [half for word in words for half in _split_halves(dtype, [word])]

    if size_of(source) == size_of(target):
        return lambda values: list(map(reinterpret, values))
    return widen if size_of(source) < size_of(target) else narrow
