"""Reductions that take in their neighbours: an earlier stage, padding, a sign or a factor."""

from __future__ import annotations

import math

from lowering.fuse.queries import (
    PREFERRED_RANK,
    float_source,
    is_plain_float,
    is_same_float,
    multiplies_exactly,
)
from lowering.fuse.rules.affine import affine_of, is_mild, scaling_of
from lowering.fuse.rules.clamps import clamp_of
from lowering.fuse.rules.slices import fill_of
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import POOLS, REDUCTIONS, VIEWS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.jumps import JUMPS, is_jump
from lowering.graph.rewriting.runs import Runs, composed, extents_of, reduced_runs, runs_along
from lowering.graph.shapes import without_units
from lowering.graph.strides import labels_for, merged_runs

# The interpreter may add terms one by one, so a longer sum is more exact in two stages.
LONGEST_SUM = 1 << 16
SUMS = ("SUM", "MEAN")
OPPOSITES = {"REDUCE_MAX": "REDUCE_MIN", "REDUCE_MIN": "REDUCE_MAX"}
POOLED = {"AVERAGE_POOL_2D": "MEAN", "MAX_POOL_2D": "REDUCE_MAX"}


def _reduce(graph: Editor, kind: str, x: Tensor, runs: Runs, shape: Shape) -> Tensor:
    """A reduction of `runs` with a result of `shape`, which reshapes x only if it must."""
    for own in (graph.before_reshapes(x).shape, x.shape, extents_of(runs)):
        labels = labels_for(own, runs)
        if labels is not None and len(own) <= max(PREFERRED_RANK, len(runs)):
            break
    axes = [axis for axis, is_reduced in enumerate(labels or ()) if is_reduced]
    if not axes:
        return graph.reshape(x, shape)
    result = graph.op(kind, graph.reshape(x, own), axes, keep_dims=len(own) == len(shape))
    return graph.reshape(result, shape)


def _scaled_sum(graph: Editor, x: Tensor, runs: Runs, factor: float, shape: Shape) -> Tensor:
    if is_same_float(factor, math.prod(shape) / x.size):
        return _reduce(graph, "MEAN", x, runs, shape)
    total = _reduce(graph, "SUM", x, runs, shape)
    return total if is_same_float(factor, 1) else graph.op("MUL", total, factor)


def _weight(op: Op) -> float:
    """What each term of a sum, a mean or an average pool is multiplied by."""
    return 1.0 if op.kind == "SUM" else op.output.size / op.operands[0].size


def _stage_runs(op: Op) -> Runs | None:
    """What a reduction combines, or a pool whose windows tile its image."""
    if op.kind in REDUCTIONS:
        return reduced_runs(op)
    batch, rows, columns, channels = op.output.shape
    height, width = op.options["filter_height"], op.options["filter_width"]
    steps = (rows, height, op.options["stride_h"]), (columns, width, op.options["stride_w"])
    covers = op.operands[0].shape[1:3] == (rows * height, columns * width)
    abuts = all(count == 1 or size == stride for count, size, stride in steps)
    if not covers or not abuts or op.activation != "NONE":
        return None
    return runs_along((batch, rows, height, columns, width, channels), [2, 4])


@rule(*REDUCTIONS)
def merge_reductions(graph: Editor, op: Op) -> Tensor | None:
    """A reduction of partial results is one reduction."""
    partial, scale = scaling_of(graph, op.operands[0]) if op.kind in SUMS else (op.operands[0], 1)
    path = graph.private_path(partial, ("RESHAPE",))
    if not path or path[-1].kind not in (*REDUCTIONS, *POOLS) or op.output.quantization:
        return None
    first, shape = path[-1], op.output.shape
    x, kind = first.operands[0], POOLED.get(first.kind, first.kind)
    outer = _stage_runs(first) if x.size else None
    runs = None if outer is None else composed(outer, reduced_runs(op))
    if runs is None or len(runs) > max(PREFERRED_RANK, x.rank):
        return None
    if kind not in SUMS or op.kind not in SUMS:
        if kind != op.kind:
            return None
        graph.credit(first)
        return _reduce(graph, kind, x, runs, shape)
    if x.dtype != "float32" or x.size > LONGEST_SUM * op.output.size or not is_mild(scale):
        return None
    if not multiplies_exactly(_weight(first) * scale) and graph.feeds_a_jump(op.output):
        return None
    graph.credit(first)
    return _scaled_sum(graph, x, runs, _weight(first) * scale * _weight(op), shape)


@rule(*SUMS, *OPPOSITES)
def reduce_without_padding(graph: Editor, op: Op) -> Tensor | None:
    """Zeros add nothing to a sum, and the fill under a maximum counts once."""
    pad = float_source(graph, op.operands[0], "PAD", "PADV2", private=True)
    fill = fill_of(pad) if pad else None
    if not pad or fill is None or (op.kind in SUMS and fill != 0) or not pad.operands[0].size:
        return None
    x, labels = pad.operands[0], labels_for(pad.output.shape, reduced_runs(op))
    if labels is None:
        return None
    axes = zip(x.shape, pad.output.shape, labels, strict=True)
    if any(extent != padded and not is_reduced for extent, padded, is_reduced in axes):
        return None
    runs = merged_runs(zip(x.shape, map(bool, labels), strict=True))
    if op.kind in SUMS:
        return _scaled_sum(graph, x, runs, _weight(op), op.output.shape)
    if x.size == pad.output.size:
        return None
    extreme = _reduce(graph, op.kind, x, runs, op.output.shape)
    return graph.op("MAXIMUM" if op.kind == "REDUCE_MAX" else "MINIMUM", extreme, float(fill))


@rule(*OPPOSITES)
def negate_after_reducing(graph: Editor, op: Op) -> Tensor | None:
    """max(-x) == -min(x), which negates less and may meet another negation."""
    x, scale = scaling_of(graph, op.operands[0])
    if scale != -1:
        return None
    opposite = OPPOSITES[op.kind]
    return graph.op("NEG", _reduce(graph, opposite, x, reduced_runs(op), op.output.shape))


@rule("MUL", "DIV")
def divide_into_mean(graph: Editor, op: Op) -> Tensor | None:
    """sum(x) / n == mean(x)"""
    step = affine_of(op) if "SUM" in graph.kinds else None
    total = float_source(graph, step.x, "SUM", private=True) if step else None
    if not step or not total or step.scale.size != 1 or not total.operands[0].size:
        return None
    x = total.operands[0]
    if not is_same_float(step.scale.item(), total.output.size / x.size):
        return None
    if graph.feeds_a_jump(op.output) and not multiplies_exactly(step.scale):
        return None
    graph.credit(total)
    return _reduce(graph, "MEAN", x, reduced_runs(total), op.output.shape)


@rule("MEAN")
def divide_before_rounding(graph: Editor, op: Op) -> Tensor | None:
    """mean(x) == sum(x) / n. MEAN multiplies by 1 / n, so that of 41 ones would floor to 0."""
    x = op.operands[0]
    if not is_plain_float(op) or not op.output.size or graph.promises.quantized:
        return None
    count = x.size / op.output.size
    if multiplies_exactly(count) or not _is_made_whole(graph, op.output):
        return None
    return graph.op("DIV", graph.op("SUM", *op.operands, **op.options), count)


def _is_made_whole(graph: Editor, tensor: Tensor) -> bool:
    """Whether it is rounded to a whole number as it stands, or after a clamp."""
    return any(
        op.kind in JUMPS
        or (op.kind == "CAST" and is_jump(op))
        or ((op.kind in VIEWS or clamp_of(op)) and _is_made_whole(graph, op.output))
        for op in graph.readers(tensor)
    )


@rule("RESHAPE")
def choose_keep_dims(graph: Editor, op: Op) -> Tensor | None:
    """A reduction can keep or drop its axes by itself."""
    x, shape = op.operands[0], op.output.shape
    reduction = graph.made_by(x, *REDUCTIONS)
    if not reduction or not graph.is_private(x) or without_units(x.shape) != without_units(shape):
        return None
    other = graph.remake(reduction, reduction.inputs, keep_dims=not reduction.options["keep_dims"])
    return other if other.shape == shape else None


RULES = (
    merge_reductions,
    reduce_without_padding,
    negate_after_reducing,
    divide_into_mean,
    divide_before_rounding,
    choose_keep_dims,
)
