"""The same op on other axes: fewer of them, or the number that a device wants."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby
from typing import Any

from lowering.graph.axes import active_axes, on_axes
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import ELEMENTWISE, REDUCTIONS, SOFTMAXES, data_position
from lowering.graph.shapes import with_rank
from lowering.graph.strides import Order, stored_order


def sliced(tensor: Tensor, axis: int, start: int, count: int, out: Builder) -> Tensor:
    if count == tensor.shape[axis]:
        return tensor
    begin, size = [0] * tensor.rank, list(tensor.shape)
    begin[axis], size[axis] = start, count
    return out.op("SLICE", tensor, begin, size)


def split_as_slices(out: Builder, op: Op) -> list[Tensor]:
    """Each part of a split is a slice."""
    whole, (axis,) = op.operands[data_position(op)], active_axes(op) or []
    counts = [part.shape[axis] for part in op.outputs]
    starts = accumulate(counts, initial=0)
    return [sliced(whole, axis, start, n, out) for start, n in zip(starts, counts, strict=False)]


def to_rank(out: Builder, op: Op, rank: int, trailing: int = 0) -> Tensor | None:
    """Neighbouring axes that the op treats alike are one axis, and axes of extent 1 may be added.

    `trailing` of those come last, and the rest first.
    """
    if op.kind == "TRANSPOSE":
        return _transpose_to_rank(out, op, rank)
    if op.kind == "BATCH_MATMUL":
        return _one_batch_axis(out, op, rank)
    is_pointwise = op.kind in (*ELEMENTWISE, "QUANTIZE", "DEQUANTIZE")
    roles = _broadcasts(op) if is_pointwise else _roles(op)
    if roles is None or (trailing and op.kind in SOFTMAXES):
        return None
    kept = (axis for axis, role in enumerate(roles) if role is not None)
    groups = [list(group) for _, group in groupby(kept, roles.__getitem__)] + [[]] * trailing
    groups = [[]] * (rank - len(groups)) + groups
    data = op.operands if is_pointwise or op.kind == "CONCATENATION" else op.operands[:1]
    is_same = groups == [[axis] for axis in range(len(roles))] and len({t.rank for t in data}) == 1
    if len(groups) > rank or is_same:
        return None
    views = [out.reshape(t, _merged(with_rank(t.shape, len(roles)), groups)) for t in data]
    if is_pointwise or op.kind in SOFTMAXES:
        return out.copy(op, views)[0]
    labels = [group[0] if group and roles[group[0]] != "kept" else None for group in groups]
    axes = list(zip(views[0].shape, labels, strict=True))
    options: dict[str, Any] = {"keep_dims": True} if op.kind in REDUCTIONS else {}
    return on_axes(out, op, [*views, *op.operands[len(views) :]], axes, **options)[0]


def _broadcasts(op: Op) -> list[Hashable]:
    """For each axis, which operands lack it. Equal neighbours can merge, and None can go."""
    columns = zip(*(with_rank(t.shape, op.output.rank) for t in op.operands), strict=True)
    return [tuple(n == 1 for n in column) if max(column) > 1 else None for column in columns]


def _roles(op: Op) -> list[Hashable] | None:
    """Likewise, what the op does along each axis."""
    shape = op.operands[0].shape
    axes = [len(shape) - 1] if op.kind in SOFTMAXES else active_axes(op)
    if axes is None or op.kind in ("SPLIT", "SPLIT_V"):
        return None
    active = {axis: "reduced" if op.kind in REDUCTIONS else axis for axis in axes}
    return [active.get(axis, "kept" if n > 1 else None) for axis, n in enumerate(shape)]


def _merged(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _one_batch_axis(out: Builder, op: Op, rank: int) -> Tensor | None:
    """The batch axes of a product are one, if neither operand broadcasts along only some."""
    batches = {math.prod(tensor.shape[:-2]) for tensor in (*op.operands, op.output)}
    if rank != 3 or op.output.rank <= 3 or len(batches - {1}) > 1:
        return None
    stacks = [out.reshape(t, (math.prod(t.shape[:-2]), *t.shape[-2:])) for t in op.operands]
    return out.copy(op, stacks)[0]


def _transpose_to_rank(out: Builder, op: Op, rank: int) -> Tensor | None:
    """Axes that are neighbours both before and after move as one."""
    x = op.operands[0]
    order = Order.plain(x.size).transposed(x.shape, op.integers(1))
    if not order or len(order.digits) != rank or rank == x.rank:
        return None
    stored = stored_order(order.digits)
    source = out.reshape(x, (order.digits[digit].extent for digit in stored))
    return out.op("TRANSPOSE", source, [stored.index(digit) for digit in range(rank)])


def transpose_in_steps(out: Builder, op: Op) -> Tensor | None:
    """Any order is reached by moving one axis forward at a time, which takes four axes at most."""
    x, order = op.operands[0], op.integers(1)
    if x.rank <= 4 or x.data is not None:
        return None
    shape, now = x.shape, list(range(x.rank))
    for position, axis in enumerate(each % len(shape) for each in order):
        if (found := now.index(axis)) > position:
            groups = [now[:position], now[position:found], [axis], now[found + 1 :]]
            x = out.op("TRANSPOSE", out.reshape(x, _merged(shape, groups)), [0, 2, 1, 3])
            now.insert(position, now.pop(found))
    return x
