"""Ops that combine elements. Along an axis that follows the length, the rest is made neutral.

A rule gives the op's new results, each with its need.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from lowering.fuse.lengths import needs
from lowering.fuse.lengths.needs import Need, varies
from lowering.fuse.lengths.padded import Padded, Unbounded
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import CONVOLUTIONS, POOLS
from lowering.graph.ops.windows import slides

Results = list[tuple[Tensor, Need]]


def elementwise(op: Op, graph: Padded) -> Results:
    each = (needs.at_rank(graph.need(tensor), op.output.rank) for tensor in op.operands)
    return [(graph.copy(op)[0], reduce(np.maximum, each))]


def bitcast(op: Op, graph: Padded) -> Results:
    """It may split each element into a last axis, or join that axis."""
    need, gained = graph.need(op.operands[0]), op.output.rank - op.operands[0].rank
    need = need[..., None] if gained > 0 else need.max(-1) if gained else need
    return [(graph.copy(op)[0], need)]


def _neutral(kind: str, dtype: str) -> float:
    if kind in ("REDUCE_MAX", "ARG_MAX", "MAX_POOL_2D"):
        return -np.inf if dtype.startswith("float") else np.iinfo(dtype).min
    if kind in ("REDUCE_MIN", "ARG_MIN"):
        return np.inf if dtype.startswith("float") else np.iinfo(dtype).max
    return int(kind in ("REDUCE_PROD", "REDUCE_ALL"))


def reduction(op: Op, graph: Padded) -> Results:
    x, builder = op.operands[0], graph.builder
    need, axes = graph.need(x), sorted({axis % x.rank for axis in op.integers(1)})
    rest = needs.least(need, axes)
    rest = rest if rest.ndim == op.output.rank else rest.squeeze(tuple(axes))
    if not varies(need, axes):
        return [(graph.copy(op)[0], rest)]
    if op.kind.startswith("ARG_") and not needs.row_of(need, axes[0], graph.limit):
        raise Unbounded  # the position would count the gaps
    masked = graph.masked(x, axes, _neutral(op.kind, x.dtype))
    (result,) = graph.copy(op, {0: masked})
    if op.kind == "MEAN":
        share = builder.op("CAST", graph.exists(needs.along(need, axes)), dtype=x.dtype)
        result = builder.op("DIV", result, graph.copy(op, {0: share})[0])
    return [(result, rest)]


def cumsum(op: Op, graph: Padded) -> Results:
    x = op.operands[0]
    return [(graph.copy(op, {0: graph.masked(x, op.integers(1), 0)})[0], graph.need(x))]


def softmax(op: Op, graph: Padded) -> Results:
    x = op.operands[0]
    if op.options.get("beta", 1) <= 0:
        raise Unbounded
    if op.kind == "SOFTMAX":
        graph.zeroed.add(op.output)
    return [(graph.copy(op, {0: graph.masked(x, [x.rank - 1], -np.inf)})[0], graph.need(x))]


def batch_matmul(op: Op, graph: Padded) -> Results:
    """Both sides are cleared along the inner axis, as zero times a NaN is not zero."""
    rank, turned = op.output.rank, (op.options["adj_x"], not op.options["adj_y"])
    # With the inner axis last.
    sides = [needs.at_rank(graph.need(tensor), rank) for tensor in op.operands]
    sides = [
        side.swapaxes(-1, -2) if turn else side for side, turn in zip(sides, turned, strict=True)
    ]
    rows, columns = (needs.least(side, [rank - 1]) for side in sides)
    need = np.maximum(rows, columns.swapaxes(-1, -2))
    inner = [side.min(-2, keepdims=True) for side in sides if varies(side, [rank - 1])]
    if not inner:
        return [(graph.copy(op)[0], need)]
    shared, changed = needs.compact(reduce(np.maximum, inner)), {}
    masks = [
        np.maximum(shared, needs.along(side, [rank - 1])) if varies(side, [rank - 1]) else shared
        for side in sides
    ]
    is_zero = [
        tensor in graph.zeroed and not turn and (needs.along(side, [rank - 1]) >= shared).all()
        for tensor, turn, side in zip(op.operands, turned, sides, strict=True)
    ]
    for at, (tensor, mask) in enumerate(zip(op.operands, masks, strict=True)):
        is_harmless = tensor.data is not None or (tensor in graph.finite and is_zero[1 - at])
        if not (is_zero[at] or is_harmless):
            changed[at] = graph.filled(tensor, mask.swapaxes(-1, -2) if turned[at] else mask, 0)
    return [(graph.copy(op, changed)[0], need)]


def fully_connected(op: Op, graph: Padded) -> Results:
    x, weights = op.operands[:2]
    if any(varies(graph.need(tensor)) for tensor in op.operands[2:]):
        raise Unbounded
    shape = (*op.output.shape[:-1], weights.shape[1])
    need = needs.compact(np.broadcast_to(graph.need(x), x.shape).reshape(shape))
    last, own = len(shape) - 1, graph.need(weights)
    result = np.maximum(
        needs.least(need, [last]), needs.at_rank(needs.least(own, [1]).T, len(shape))
    )
    inner = [needs.along(n, [n.ndim - 1]) for n in (need, own) if varies(n, [n.ndim - 1])]
    if any(each.size != each.shape[-1] for each in inner):
        raise Unbounded
    changed = {}
    if inner:
        exists = graph.exists(reduce(np.maximum, (each.ravel() for each in inner)))
        for at, tensor in enumerate(
            [graph.builder.reshape(graph.value(x), shape), graph.value(weights)]
        ):
            if not graph.builder.is_static(tensor) and tensor.data is None:
                changed[at] = graph.builder.op("SELECT_V2", exists, tensor, np.zeros((), x.dtype))
    return [(graph.copy(op, changed)[0], result)]


def image(op: Op, graph: Padded) -> Results:
    """A window may slide along the length, one step at a time, in whole rows, or block by block."""
    x, changed = op.operands[0], {}
    need, is_pool = graph.need(x), op.kind in POOLS
    if op.kind == "TRANSPOSE_CONV" or any(varies(graph.need(t)) for t in op.operands[1:]):
        raise Unbounded
    if varies(need, [3]) or (varies(need, [1, 2]) and not (is_pool or op.kind in CONVOLUTIONS)):
        raise Unbounded
    for axis in (axis for axis in (1, 2) if varies(need, [axis])):
        slide = slides(op.options, None if is_pool else op.operands[1].shape)[axis - 1]
        if slide.size == slide.stride == 1:
            continue
        row = needs.row_of(need, axis, graph.limit)
        pads = any(slide.margins(x.shape[axis], op.options["padding"]))
        if op.kind == "MAX_POOL_2D" and slide.size == slide.stride and not pads:
            changed[0] = graph.masked(x, [1, 2], -np.inf)
            whole = need.take(np.arange(op.output.shape[axis] * slide.size), axis)
            blocks = whole.reshape(*need.shape[:axis], -1, slide.size, *need.shape[axis + 1 :])
            need = blocks.min(axis + 1)
            continue
        if not row or row % slide.stride or (pads and op.kind == "AVERAGE_POOL_2D"):
            raise Unbounded
        if pads:
            changed[0] = graph.masked(x, [1, 2], _neutral(op.kind, x.dtype))
        own = needs.ending_at(graph.limit, op.output.shape, axis, row // slide.stride)
        need = (
            np.maximum(needs.least(need, [axis]), own) if varies(needs.least(need, [axis])) else own
        )
    return [(graph.copy(op, changed)[0], need)]
