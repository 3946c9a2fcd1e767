"""The metadata and the table of contents of a GGUF file, versions 2 and 3."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

from grammar.types import round_up

PLAIN_TYPES = {0: "<f4", 1: "<f2", 24: "i1", 25: "<i2", 26: "<i4", 27: "<i8", 28: "<f8"}
BFLOAT16 = 30

# The elements and the bytes of one block, by ggml type number.
BLOCKS = {
    0: (1, 4),  # F32
    1: (1, 2),  # F16
    2: (32, 18),  # Q4_0
    3: (32, 20),  # Q4_1
    6: (32, 22),  # Q5_0
    7: (32, 24),  # Q5_1
    8: (32, 34),  # Q8_0
    10: (256, 84),  # Q2_K
    11: (256, 110),  # Q3_K
    12: (256, 144),  # Q4_K
    13: (256, 176),  # Q5_K
    14: (256, 210),  # Q6_K
    15: (256, 292),  # Q8_K
    16: (256, 66),  # IQ2_XXS
    17: (256, 74),  # IQ2_XS
    18: (256, 98),  # IQ3_XXS
    19: (256, 50),  # IQ1_S
    20: (32, 18),  # IQ4_NL
    21: (256, 110),  # IQ3_S
    22: (256, 82),  # IQ2_S
    23: (256, 136),  # IQ4_XS
    24: (1, 1),  # I8
    25: (1, 2),  # I16
    26: (1, 4),  # I32
    27: (1, 8),  # I64
    28: (1, 8),  # F64
    29: (256, 56),  # IQ1_M
    30: (1, 2),  # BF16
    34: (256, 54),  # TQ1_0
    35: (256, 66),  # TQ2_0
    39: (32, 17),  # MXFP4
    40: (64, 36),  # NVFP4
    41: (128, 18),  # Q1_0
}

_METADATA_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> memoryview:
        if self.position + size > len(self.data):
            raise ValueError("it ends inside its header")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, layout: str) -> int:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(layout)))[0]

    def string(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def skip(self, kind: int, count: int = 1) -> None:
        """Pass over `count` metadata values."""
        if kind in _METADATA_FORMATS:
            self.take(count * struct.calcsize(_METADATA_FORMATS[kind]))
            return
        if kind not in (_STRING, _ARRAY):
            raise ValueError(f"its metadata has the unknown type {kind}")
        for _ in range(count):
            if kind == _STRING:
                self.take(self.number("Q"))
            else:
                self.skip(self.number("I"), self.number("Q"))

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            return [self.value(kind) for _ in range(count)]
        if kind not in _METADATA_FORMATS:
            raise ValueError(f"its metadata has the unknown type {kind}")
        return self.number(_METADATA_FORMATS[kind])

    def counts(self) -> tuple[int, int]:
        """Of tensors and of metadata, from the start of the file."""
        if self.take(4) != b"GGUF" or self.number("I") not in (2, 3):
            raise ValueError("it does not begin as version 2 or 3 does")
        return self.number("Q"), self.number("Q")


def metadata(data: memoryview) -> dict[str, Any]:
    cursor = _Cursor(data)
    return {cursor.string(): cursor.value(cursor.number("I")) for _ in range(cursor.counts()[1])}


def tensors(data: memoryview) -> Iterator[tuple[str, tuple[int, ...], int, int, int]]:
    """Each tensor's name, shape in row-major order, first byte, bytes, and ggml type number."""
    cursor = _Cursor(data)
    tensor_count, metadata_count = cursor.counts()
    alignment = _DEFAULT_ALIGNMENT
    for _ in range(metadata_count):
        key, kind = cursor.string(), cursor.number("I")
        if key == "general.alignment":
            alignment = max(cursor.number("I"), 1)
        else:
            cursor.skip(kind)
    table = []
    for _ in range(tensor_count):
        name, rank = cursor.string(), cursor.number("I")
        if rank > 8:
            raise ValueError(f"`{name}` has {rank} dimensions")
        shape = tuple(cursor.number("Q") for _ in range(rank))[::-1]
        table.append((name, shape, cursor.number("I"), cursor.number("Q")))
    first = round_up(cursor.position, alignment)
    starts = sorted({offset for *_, offset in table} | {len(data) - first})
    following = dict(zip(starts, starts[1:], strict=False))
    for name, shape, kind, offset in table:
        if kind in BLOCKS:
            elements, block_bytes = BLOCKS[kind]
            size = math.prod(shape) // elements * block_bytes
        else:
            size = following.get(offset, offset) - offset
        yield name, shape, first + offset, size, kind
