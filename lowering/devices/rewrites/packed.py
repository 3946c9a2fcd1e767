"""Packed weights in other forms. They stay packed in the file for as long as a device allows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowering.graph.arrays import dequantize, is_per_channel, unit_grid
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Quantization, Tensor
from lowering.graph.ops.products import is_hybrid

_WIDER = {"int2": "int4", "int4": "int8"}


def _by_row(out: Builder, weights: Tensor) -> Tensor:
    """Each block of a row becomes a row, with the block's scale."""
    grid = weights.quantization
    if weights.data is None or grid is None or not grid.block:
        return weights
    scales = np.ravel(grid.scales).astype(np.float32)
    rows = Quantization(scales, np.broadcast_to(np.int64(0), scales.shape))
    return out.constant(weights.data.reshape(-1, grid.block), rows, weights.dtype, weights.name)


def widen_weights(out: Builder, op: Op) -> Tensor | None:
    """An op on floats and packed weights is that op on the dequantized weights."""
    x, weights, *bias = op.operands
    if not is_hybrid(op) or weights.data is None:
        return None
    wide = out.reshape(out.op("DEQUANTIZE", _by_row(out, weights)), weights.shape)
    exact = dict.fromkeys(op.options.keys() & {"asymmetric_quantize_inputs"}, False)
    return out.copy(op, [x, wide, *bias], **exact)[0]


def dequantize_at_rank_4(out: Builder, op: Op) -> Tensor | None:
    """Axes of extent 1 after the first change no value of a constant, and no row's scale."""
    codes = op.operands[0]
    grid = codes.quantization
    if codes.data is None or grid is None or grid.block or not 0 < codes.rank < 4:
        return None
    added = 4 - codes.rank
    data = codes.data.reshape(codes.shape[0], *[1] * added, *codes.shape[1:])
    grid = replace(grid, axis=grid.axis + added if grid.axis else 0)
    return out.op("DEQUANTIZE", out.constant(data, grid, codes.dtype, codes.name))


def scale_after_widening(out: Builder, op: Op) -> Tensor | None:
    """scale * (code - zero) is the code as a float, and then that arithmetic."""
    codes = _by_row(out, op.operands[0])
    grid = codes.quantization
    if codes.data is None or grid is None or not is_per_channel(codes):
        return None
    shape = [-1 if axis == grid.axis else 1 for axis in range(codes.rank)]
    values = out.op("DEQUANTIZE", out.constant(codes.data, unit_grid(), codes.dtype))
    if np.any(grid.zero_points):
        values = out.op("SUB", values, np.reshape(grid.zero_points, shape).astype(np.float32))
    return out.op("MUL", values, np.reshape(grid.scales, shape).astype(np.float32))


def widen_codes(out: Builder, op: Op, source: str) -> Tensor | None:
    """A code of fewer bits is also one of twice as many."""
    codes = op.operands[0]
    if codes.data is None or codes.dtype != source:
        return None
    return out.op("DEQUANTIZE", out.constant(codes.data, codes.quantization, _WIDER[source]))


def store_as_floats(out: Builder, op: Op) -> Tensor | None:
    """The values of f16 weights, or of a few packed ones, as a constant."""
    codes = op.operands[0]
    if codes.data is None or (codes.quantization and codes.rank > 1):
        return None
    data = np.asarray(codes.data)
    wide = dequantize(data, codes.quantization) if codes.quantization else data.astype(np.float32)
    return out.constant(wide)


def look_up_by_gathering(out: Builder, op: Op) -> Tensor | None:
    """A packed row is its gathered codes, as floats, times its gathered scales."""
    rows, table = op.operands
    grid = table.quantization
    if table.data is None or grid is None:
        return None
    codes = out.op(
        "DEQUANTIZE", out.op("GATHER", out.constant(table.data, unit_grid(), "int8"), rows)
    )
    scales = np.asarray(grid.scales, np.float32)
    if scales.size == 1:
        return out.op("MUL", codes, scales.reshape(1))
    picked = out.op("GATHER", scales.reshape(table.shape[0], -1), rows)
    if picked.size == rows.size:
        return out.op("MUL", codes, picked)
    blocks = out.reshape(codes, (picked.size, codes.size // picked.size))
    return out.op("MUL", blocks, out.reshape(picked, (picked.size, 1)))


def look_up_blocks(out: Builder, op: Op) -> Tensor | None:
    """A row with a scale for each block is several rows of a table of blocks."""
    rows, table = op.operands
    if (blocks := _by_row(out, table)) is table:
        return None
    count = blocks.shape[0] // table.shape[0]
    first = out.op("MUL", out.reshape(rows, (rows.size, 1)), [count])
    places = out.op("ADD", first, np.arange(count, dtype=np.int32)[None])
    return out.op("EMBEDDING_LOOKUP", out.reshape(places, (places.size,)), blocks)
