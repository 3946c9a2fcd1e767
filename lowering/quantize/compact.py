"""Makes packed weights smaller in the file, with no change to any value.

The other stages know one form: int4 or int8 codes with a float32 scale and an int64 zero point for
each block, and float32 minima. That is up to 128 bits a block, so this last stage stores

- codes that lie in -2..1 as int2;
- scales and zero points as tables of their own, for a MUL and an ADD;
- a table as float16, or as codes where each run of it is small multiples of one number,

each where the bytes that it saves are worth the ops that it adds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lowering.graph.arrays import byte_size, is_per_channel, price_of_an_op, unit_grid
from lowering.graph.builder import Builder
from lowering.graph.edit import expand_ops
from lowering.graph.ir import Graph, Op, Quantization, Tensor

_SCALE_BYTES, _ZERO_POINT_BYTES = 4, 8
_RUN_LENGTHS = (16, 8)
_FIRST_TRIED = 1024


def compact(graph: Graph, *, has_int2: bool) -> Graph:
    compactor = _Compactor(graph, has_int2)
    return expand_ops(graph, compactor.expansion, ()) if compactor.prices else graph


class _Compactor:
    """`prices` has the tensors between codes and their floats, with the bytes an op must save."""

    def __init__(self, graph: Graph, has_int2: bool) -> None:
        self._has_int2, self.prices = has_int2, dict[Tensor, float]()
        for op in graph.ops:
            known = [self.prices[tensor] for tensor in op.operands if tensor in self.prices]
            if codes := _codes_of(op):
                self.prices[op.output] = price_of_an_op(codes.size)
            elif known and op.kind in ("RESHAPE", "CAST", "GATHER", "MUL", "ADD"):
                self.prices.update(dict.fromkeys((*op.operands, op.output), known[0]))
        # The file holds a list of equal zero points only once.
        stored = dict.fromkeys(filter(None, map(_codes_of, graph.ops)))
        self._sharers = Counter(codes.shape[0] for codes in stored)

    def expansion(self, out: Builder, op: Op) -> Tensor | None:
        if (price := self.prices.get(op.output)) is None:
            return None
        if codes := _codes_of(op):
            return self._widened(out, op, codes, price) if codes.quantization else None
        table = next((t for t in op.operands if t.data is not None and t.dtype == "float32"), None)
        if table is None or op.kind == "RESHAPE":
            return None
        if (is_gathered := op.kind == "GATHER") and any(op.options.values()):
            return None
        small = self._smallest(table, price, is_gathered)
        if small is table:
            return None
        if is_gathered:
            return _gathered(out, small, table, op.operands[1])
        return out.copy(op, op.inputs_through({table: _floats(out, small, table)}))[0]

    def _widened(self, out: Builder, op: Op, codes: Tensor, price: float) -> Tensor | None:
        """A DEQUANTIZE or an EMBEDDING_LOOKUP, with its own scales or with tables."""
        rows = op.operands[0] if op.kind == "EMBEDDING_LOOKUP" else None
        small = self._narrowed(codes) if codes.size / 4 >= price else codes
        tables = self._tables(codes, price, is_gathered=bool(rows))
        if not tables:
            return None if small is codes else out.copy(op, op.inputs_through({codes: small}))[0]
        assert codes.quantization is not None
        zero_point = 0 if len(tables) > 1 else int(codes.quantization.zero_points.flat[0])
        small = replace(small, quantization=unit_grid(zero_point))
        (values,) = out.copy(op, op.inputs_through({codes: small}))
        for kind, table, stored in tables:
            operand = _gathered(out, stored, table, rows) if rows else _floats(out, stored, table)
            values = out.op(kind, values, operand)
        return values

    def _tables(
        self, codes: Tensor, price: float, is_gathered: bool
    ) -> list[tuple[str, Tensor, Tensor]]:
        """The ops that would stand in for the grid, each with its table and how that is stored."""
        grid = codes.quantization
        if not grid or not is_per_channel(codes) or grid.axis or codes.rank != 2:
            return []
        is_shared = (grid.zero_points == grid.zero_points.flat[0]).all()
        steps = (
            [("MUL", grid.scales)]
            if is_shared
            else [("SUB", grid.zero_points), ("MUL", grid.scales)]
        )
        tables, cost = [], 0.0
        for kind, values in steps:
            column = np.asarray(values, np.float32).reshape(-1, 1)
            table = Tensor(
                column.shape, "float32", column, name=codes.name and f"{codes.name}_scales"
            )
            stored = self._smallest(table, price, is_gathered)
            tables.append((kind, table, stored))
            cost += _bytes(stored) + price * (1 + is_gathered + (stored is not table))
        sharers = self._sharers[codes.shape[0]] if is_shared else 1
        return (
            tables if cost < grid.scales.size * (_SCALE_BYTES + _ZERO_POINT_BYTES / sharers) else []
        )

    def _smallest(self, table: Tensor, price: float, is_gathered: bool) -> Tensor:
        """`table`, or the same values in a form that saves more than one op's price."""
        if byte_size(table) <= price or not np.isfinite(np.asarray(table.data)).all():
            return table
        codes = list(_as_codes(table))
        if is_gathered:  # a GATHER picks bytes, in runs that lie within the table's rows
            codes = [x for x in codes if x.dtype == "int8" and x.shape[0] % table.shape[0] == 0]
        forms = [*_as_halves(table), *map(self._narrowed, codes)]
        best = min(forms, key=_bytes, default=table)
        if is_gathered and best.quantization:  # up to six ops, though on a few rows only
            price = max(price, 6 * price_of_an_op(0))
        return best if _bytes(best) + price < _bytes(table) else table

    def _narrowed(self, codes: Tensor) -> Tensor:
        assert codes.data is not None
        if codes.dtype != "int4" or not self._has_int2 or codes.shape[-1] % 4:
            return codes
        return (
            replace(codes, dtype="int2")
            if -2 <= codes.data.min() <= codes.data.max() < 2
            else codes
        )


def _codes_of(op: Op) -> Tensor | None:
    if op.kind not in ("DEQUANTIZE", "EMBEDDING_LOOKUP", "GATHER"):
        return None
    codes = op.operands[op.kind == "EMBEDDING_LOOKUP"]
    is_packed = codes.data is not None and codes.dtype in ("int4", "int8", "uint8")
    return codes if is_packed and (op.kind != "GATHER" or not codes.quantization) else None


def _bytes(stored: Tensor) -> int:
    channels = stored.quantization.scales.size if stored.quantization else 0
    return byte_size(stored) + channels * (_SCALE_BYTES + _ZERO_POINT_BYTES)


def _floats(out: Builder, stored: Tensor, table: Tensor) -> Tensor:
    return table if stored is table else out.reshape(out.op("DEQUANTIZE", stored), table.shape)


def _gathered(out: Builder, stored: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    def picked(values: np.ndarray) -> Tensor:
        found = out.op("GATHER", out.constant(values, name=stored.name), rows)
        return found if found.dtype == "float32" else out.op("CAST", found, dtype="float32")

    assert stored.data is not None
    if not (grid := stored.quantization):
        return picked(stored.data)
    runs = table.shape[0], stored.shape[0] // table.shape[0], -1
    values = picked(stored.data.reshape(runs))
    if grid.zero_points.any():
        values = out.op("SUB", values, picked(grid.zero_points.astype(np.int8).reshape(runs)))
    values = out.op("MUL", values, picked(grid.scales.reshape(runs)))
    return out.reshape(values, (*rows.shape, *table.shape[1:]))


def _as_halves(table: Tensor) -> Iterator[Tensor]:
    values = np.asarray(table.data)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if np.array_equal(halves, values):
        yield replace(table, dtype="float16", data=halves)


def _as_codes(table: Tensor) -> Iterator[Tensor]:
    """With one scale for the table, or for each run of it, as a K-quant's scales have."""
    values = np.asarray(table.data).ravel()
    for length in (values.size, *_RUN_LENGTHS):
        if values.size % length:
            continue
        runs = values.reshape(-1, length)
        if _factored(runs[: _FIRST_TRIED // 8, :_FIRST_TRIED]) and (found := _factored(runs)):
            codes, grid = found
            dtype = "int4" if -8 <= codes.min() <= codes.max() < 8 else "int8"
            yield Tensor(codes.shape, dtype, codes, grid, table.name)
            return


def _factored(runs: np.ndarray) -> tuple[np.ndarray, Quantization] | None:
    """Each row as whole multiples of its greatest common divisor, if those span at most a byte."""
    exponents = np.frexp(np.abs(runs).max(axis=1, keepdims=True))[1] - 32
    wholes = np.ldexp(runs, -exponents).astype(np.int64)
    divisors = np.maximum(np.gcd.reduce(wholes, axis=1, keepdims=True), 1)
    multiples, scales = wholes // divisors, np.ldexp(divisors, exponents).astype(np.float32)
    least, most = multiples.min(axis=1, keepdims=True), multiples.max(axis=1, keepdims=True)
    span = (most - least).max()
    is_exact = np.array_equal(multiples.astype(np.float32) * scales, runs)
    if not is_exact or span > 255 or scales.min() < np.finfo(np.float32).tiny:
        return None
    half = 2 if span < 4 else 8 if span < 16 else 128
    zero_points = np.clip(0, -half - least, half - 1 - most)
    if not -128 <= zero_points.min() <= zero_points.max() < 128:
        return None
    return (multiples + zero_points).astype(np.int8), Quantization(scales[:, 0], zero_points[:, 0])
