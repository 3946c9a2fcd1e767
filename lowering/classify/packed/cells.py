"""Reads cells of any width from the bytes of weights, at many addresses at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.linear import common_divisor
from lowering.formula.core.nodes import Load
from lowering.formula.core.terms import Term

Weights = Mapping[str, np.ndarray]


def run_length(values: np.ndarray) -> int:
    """Along the last axis, `values` change only at multiples of this. 0 if they never do."""
    changes = (values[..., 1:] != values[..., :-1]).any(axis=tuple(range(values.ndim - 1)))
    return int(np.gcd.reduce(np.flatnonzero(changes) + 1))


class Address:
    """Places in a buffer: a `byte`, and a `bit` from that on, which may be past its end."""

    def __init__(self, bits: Any) -> None:
        self.byte, self.bit = bits >> 3, np.asarray(bits & 7, np.uint8)
        self.last_bit = int(self.bit.max())

    @cached_property
    def run(self) -> int:
        """The bytes of a row of places come in runs of so many neighbours."""
        count = np.size(self.byte)
        return math.gcd(run_length(np.ravel(self.byte) - np.arange(count)), count)

    def __add__(self, other: Address) -> Address:
        if self.last_bit + other.last_bit > 7:
            return Address(8 * (self.byte + other.byte) + self.bit + other.bit)
        total = Address(0)
        total.byte, total.last_bit = self.byte + other.byte, self.last_bit + other.last_bit
        total.bit = self.bit + other.bit if self.last_bit else other.bit
        return total


def read(weights: Weights, load: Load, address: Address) -> np.ndarray:
    """The cells, in a narrow type. Outside the buffer they are arbitrary."""
    cell, raw = load.cell, np.asarray(weights[load.cell.array.name])
    size = max(cell.width // 8, 1)
    if common_divisor(load.args[0]) % cell.width or raw.size < size:
        parts = (raw.take(address.byte + n, mode="clip").astype(np.int64) for n in range(size + 1))
        cells = (sum(part << 8 * n for n, part in enumerate(parts)) >> address.bit).astype(
            f"u{size}"
        )
    elif size > 1:
        whole = raw[: raw.size - raw.size % size].view(f"<u{size}")
        cells = whole.take(address.byte >> size // 2, mode="clip")
    else:
        cells = raw.take(address.byte, mode="clip")
        cells = cells >> address.bit if address.last_bit else cells
    return _typed(load, cells)


def read_runs(weights: Weights, load: Load, rows: Address, row: Address) -> np.ndarray | None:
    """As `read`, with one address for each run of bytes. None unless the cells lie in such."""
    raw, width = np.asarray(weights[load.cell.array.name]), load.cell.width
    if width > 8 or row.run == 1 or rows.last_bit or common_divisor(load.args[0]) % width:
        return None
    firsts = rows.byte + row.byte[:: row.run]
    if firsts.min() < 0 or firsts.max() + row.run > raw.size:
        return None
    runs = np.ndarray(raw.size - row.run + 1, f"V{row.run}", raw, strides=1)
    cells = runs[firsts].view(np.uint8)
    if row.last_bit:  # NumPy multiplies bytes faster than it shifts each by its own count
        cells = cells * (np.uint8(1) << np.uint8(row.last_bit) - row.bit) >> row.last_bit
    return _typed(load, cells)


def _typed(load: Load, cells: np.ndarray) -> np.ndarray:
    """The values of unsigned `cells`, whose higher bits may hold anything."""
    cell = load.cell
    if cell.width >= 8:
        kind = "f" if cell.kind == "float" else "i" if cell.signed else "u"
        return np.asarray(cells).view(f"{kind}{cell.width // 8}")
    sign = 1 << cell.width - 1
    cells = np.asarray(cells & 2 * sign - 1)
    return (cells.view(np.int8) ^ sign) - sign if cell.signed else cells


def widened(cells: np.ndarray) -> np.ndarray:
    return cells.astype(np.float32 if cells.dtype.kind == "f" else np.int64, copy=False)


def evaluator(known: Mapping[Term, Any], weights: Weights) -> Evaluator:
    def loaded(term: Term, operands: Sequence[Any]) -> np.ndarray:
        assert isinstance(term, Load)
        return widened(read(weights, term, Address(operands[0])))

    return Evaluator(known, loaded)
