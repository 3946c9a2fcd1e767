"""Ops that move elements. What is placed by the end of an axis moves with the length.

A rule gives the op's new results, each with its need.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from lowering.fuse.lengths import needs
from lowering.fuse.lengths.combining import Results
from lowering.fuse.lengths.needs import Need, varies
from lowering.fuse.lengths.padded import Padded, Unbounded
from lowering.graph.ir import Op
from lowering.graph.table import OPERATIONS


def rearrangement(op: Op, graph: Padded) -> Results:
    """A need moves as the elements do."""
    operation = OPERATIONS[op.kind]
    x = op.operands[operation.data]
    if any(tensor.data is None for tensor in op.operands if tensor is not x):
        raise Unbounded
    if op.kind == "REVERSE_V2" and varies(graph.need(x), op.integers(1)):
        raise Unbounded
    if op.kind == "RESHAPE" and x in graph.zeroed and x.shape[-1:] == op.output.shape[-1:]:
        graph.zeroed.add(op.output)
    whole = np.broadcast_to(graph.need(x), x.shape)
    moved = operation.reference(op, *(whole if t is x else np.asarray(t.data) for t in op.operands))
    return list(zip(graph.copy(op), moved if isinstance(moved, list) else [moved], strict=True))


def _with_axis(need: Need, axis: int, own: Need) -> Need:
    rest = needs.least(need, [axis])
    return np.maximum(rest, own) if varies(rest) else own


def slice_(op: Op, graph: Padded) -> Results:
    """Most of an axis is that axis without its ends. A few rows are the first ones, or the last."""
    x, builder, limit = op.operands[0], graph.builder, graph.limit
    value, need = graph.value(x), graph.need(x)
    begin, size = op.integers(1), list(op.output.shape)
    for axis, (start, count, extent) in enumerate(zip(begin, size, x.shape, strict=True)):
        if count == extent or not varies(need, [axis]):
            continue
        row, taken = needs.row_of(need, axis, limit), np.arange(start, start + count)
        if row and 2 * count > extent:
            need = _with_axis(need, axis, needs.ending_at(limit, op.output.shape, axis, row))
        elif row and start > extent - start - count:
            positions = builder.op("MAXIMUM", graph.shifted(taken, row), np.int32(0))
            value, begin[axis] = builder.op("GATHER", value, positions, axis=axis), 0
            need = needs.least(need, [axis])
        else:
            need = need.take(taken, axis)
    if value.shape != op.output.shape:
        value = builder.op("SLICE", value, begin, size)
    return [(value, need)]


def pad(op: Op, graph: Padded) -> Results:
    """The padding after an axis follows its last row, wherever that is."""
    x, amounts = op.operands[0], np.reshape(op.integers(1), (-1, 2))
    need, ends = graph.need(x), []
    for axis, (before, after) in enumerate(amounts):
        row = needs.row_of(need, axis, graph.limit) if varies(need, [axis]) else None
        if row and before + after:
            need = _with_axis(need, axis, needs.ending_at(graph.limit, op.output.shape, axis, row))
            ends += [axis] * bool(after)
        elif varies(need, [axis]):
            need = np.pad(need, amounts * (np.arange(x.rank) == axis)[:, None], "edge")
    filler = op.operands[2].data if op.kind == "PADV2" else np.zeros(1)
    if filler is None:
        raise Unbounded
    return [(graph.copy(op, {0: graph.masked(x, ends, np.asarray(filler).item())})[0], need)]


def concatenation(op: Op, graph: Padded) -> Results:
    axis, builder = op.options["axis"] % op.output.rank, graph.builder
    parts = [graph.need(tensor) for tensor in op.operands]
    rest = reduce(np.maximum, (needs.least(part, [axis]) for part in parts))
    long = [at for at, part in enumerate(parts) if varies(part, [axis])]
    if not long:
        return [(graph.copy(op)[0], rest)]
    row = needs.row_of(parts[long[0]], axis, graph.limit)
    if len(long) > 1 or not row or op.activation != "NONE":
        # Such as three heads of [length, 64] each: the gaps stay where they are.
        whole = [np.broadcast_to(p, t.shape) for p, t in zip(parts, op.operands, strict=True)]
        return [(graph.copy(op)[0], np.concatenate(whole, axis))]
    own = needs.ending_at(graph.limit, op.output.shape, axis, row)
    need = np.maximum(rest, own) if varies(rest) else own
    values = [graph.value(tensor) for tensor in op.operands]
    front, back = values[: long[0] + 1], values[long[0] + 1 :]
    if not back:
        return [(graph.copy(op)[0], need)]
    roomy = graph.roomy.get(builder.before_reshapes(front[0])) if len(front) == 1 else None
    if roomy and roomy.size == op.output.size:
        target = builder.reshape(roomy, op.output.shape)
    else:
        target = graph.copy(op)[0]
    update = builder.op("CONCATENATION", *back, axis=axis) if len(back) > 1 else back[0]
    is_axis = np.arange(op.output.rank) == axis
    start = graph.shifted(is_axis * sum(part.shape[axis] for part in front), is_axis * row)
    return [(builder.op("DYNAMIC_UPDATE_SLICE", target, update, start), need)]


def gather(op: Op, graph: Padded) -> Results:
    """An index past the length may be anything, so it becomes 0."""
    position = OPERATIONS[op.kind].data
    table, indices = op.operands[position], op.operands[1 - position]
    axis, batch = op.options.get("axis", 0) % table.rank, op.options.get("batch_dims", 0)
    own, picks = graph.need(table), graph.need(indices)
    if varies(own, [axis]) and indices.data is not None:
        return rearrangement(op, graph)
    if varies(own, [axis]) and not needs.row_of(own, axis, graph.limit):
        raise Unbounded  # an index would have to skip the gaps
    own, added = needs.least(own, [axis]), indices.rank - batch
    own = own.reshape(own.shape[:axis] + (1,) * added + own.shape[axis + 1 :])
    between, after = (1,) * (axis - batch), (1,) * (table.rank - axis - 1)
    need = picks.reshape(picks.shape[:batch] + between + picks.shape[batch:] + after)
    safe = graph.masked(indices, range(indices.rank), 0)
    return [(graph.copy(op, {1 - position: safe})[0], np.maximum(own, need))]
