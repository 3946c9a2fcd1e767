"""Ops that move elements to or from positions, as comparisons, selects and gathers."""

from __future__ import annotations

import math

import numpy as np

from lowering.devices.rewrites.axes import sliced
from lowering.devices.rewrites.ranks import as_rows, moving_axis
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor

# A scatter as a sum handles every pair of an update and a place, so it suits only small ones.
MOST_PAIRS = 1 << 20


def _steps(count: int, axis: int = 0, rank: int = 1) -> np.ndarray:
    """0, 1, 2, ... along `axis`."""
    return np.arange(count, dtype=np.int32).reshape([-1 if n == axis else 1 for n in range(rank)])


def _clamped(out: Builder, x: Tensor, most: int) -> Tensor:
    return out.op("MINIMUM", out.op("MAXIMUM", x, [0]), [most])


def update_by_selecting(out: Builder, op: Op) -> Tensor | None:
    """Row i is row i - start of the update, if that has one, and otherwise the old row."""
    if (axis := moving_axis(op)) is None or op.operands[2].dtype != "int32":
        return None
    whole, part = (as_rows(out, tensor, axis) for tensor in op.operands[:2])
    total, count = whole.shape[1], part.shape[1]
    start = _clamped(out, sliced(op.operands[2], 0, axis, 1, out), total - count)
    if count == 1:
        is_new = out.op("EQUAL", _steps(total), start)
    else:
        offsets = out.op("SUB", _steps(total), start)
        nearest = _clamped(out, offsets, count - 1)
        is_new, part = out.op("EQUAL", offsets, nearest), out.op("GATHER", part, nearest, axis=1)
    mask = out.reshape(is_new, (1, total, 1, 1))
    return out.op("SELECT_V2", mask, part, whole, quantization=op.output.quantization)


def gather_by_a_vector(out: Builder, op: Op) -> Tensor | None:
    """The shape of the indices only shapes the result."""
    table, indices = op.operands
    if indices.rank == 1 or op.options["batch_dims"]:
        return None
    return out.copy(op, [table, out.reshape(indices, (indices.size,))])[0]


def scatter_by_summing(out: Builder, op: Op) -> Tensor | None:
    """Each place gets the sum of the updates whose index it is."""
    indices, updates, _ = op.operands
    count, places = math.prod(indices.shape[:-1]), op.output.shape[0]
    if indices.shape[-1] != 1 or count * op.output.size > MOST_PAIRS or updates.dtype == "bool":
        return None
    hits = out.op("EQUAL", out.reshape(indices, (1, count, 1, 1)), _steps(places, 2, 4))
    rows = out.reshape(updates, (1, count, 1, updates.size // count))
    if updates.dtype == "int32":
        terms = out.op("MUL", out.op("CAST", hits, dtype="int32"), rows)
    else:  # a product with zero would spread a NaN
        terms = out.op("SELECT_V2", hits, rows, np.zeros((), updates.dtype))
    return out.op("SUM", terms, [1], keep_dims=True)


def position_of_extreme(out: Builder, op: Op) -> Tensor | None:
    """Of the elements that equal the extreme, the first is the furthest from the end."""
    x, (axis,) = op.operands[0], op.integers(1)
    if op.output.dtype != "int32":
        return None
    axis %= x.rank
    x = out.reshape(
        x, (1, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    )
    last = x.shape[2] - 1
    kind = "REDUCE_MAX" if op.kind == "ARG_MAX" else "REDUCE_MIN"
    extreme = out.op(kind, x, [2], keep_dims=True, quantization=x.quantization)
    found = out.op("CAST", out.op("EQUAL", x, extreme), dtype="int32")
    distances = out.op("MUL", found, last - _steps(last + 1, 2, 4))
    return out.op("SUB", [last], out.op("REDUCE_MAX", distances, [2], keep_dims=True))


def pad_by_joining(out: Builder, op: Op) -> Tensor | None:
    """A margin is a constant that is concatenated."""
    x, margins = op.operands[0], op.integers(1)
    fill = op.operands[2].data if op.kind == "PADV2" else np.zeros(())
    if fill is None or (x.quantization and op.kind == "PAD"):
        return None
    for axis in range(x.rank):
        before, after = (
            [np.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), fill.item())] if width else []
            for width in margins[2 * axis : 2 * axis + 2]
        )
        sides = [
            [out.constant(a, x.quantization, x.dtype) for a in side] for side in (before, after)
        ]
        x = out.op("CONCATENATION", *sides[0], x, *sides[1], axis=axis) if before or after else x
    return x


def scan_forwards(out: Builder, op: Op) -> Tensor | None:
    """A reversed scan runs on the reversed data, and an exclusive one is shifted by one."""
    x, (axis,) = op.operands[0], op.integers(1)
    axis %= x.rank
    if not (op.options["reverse"] or op.options["exclusive"]) or x.shape[axis] == 1:
        return None

    def turned(tensor: Tensor) -> Tensor:
        return out.op("REVERSE_V2", tensor, [axis]) if op.options["reverse"] else tensor

    sums = out.op("CUMSUM", turned(x), axis)
    if op.options["exclusive"]:
        margins = [[int(each == axis), 0] for each in range(x.rank)]
        sums = out.op("PAD", sliced(sums, axis, 0, x.shape[axis] - 1, out), margins)
    return turned(sums)


def tile_as_broadcast(out: Builder, op: Op) -> Tensor:
    """Repeating an axis is broadcasting a new one in front of it."""
    x = op.operands[0]
    pairs = list(zip(op.integers(1), x.shape, strict=True))
    before = [n for times, extent in pairs for n in ((1, extent) if times > 1 else (extent,))]
    after = [n for times, extent in pairs for n in ((times, extent) if times > 1 else (extent,))]
    return out.op("BROADCAST_TO", out.reshape(x, before), after)
