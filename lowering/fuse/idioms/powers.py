"""Reads the denominator of a softmax off the graph.

In goes a tensor. Out come the parts of this formula, if the tensor is it. The mask, the rate, the
maximum and the seed may each be absent, and reshapes may lie anywhere between.

    sum(select(mask, exp(rate * (x - max(seed, max(select(mask, x, -inf))))), 0))
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.fuse.masking import Mask, chosen_where, masked, may_be_mask
from lowering.fuse.queries import (
    EXTREME,
    PREFERRED_RANK,
    float_source,
    is_same_float,
    split_constant,
)
from lowering.fuse.rules.affine import is_mild, scaling_of
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.bounds import LARGEST
from lowering.graph.rewriting.editor import Editor
from lowering.graph.rewriting.runs import Runs, extents_of, reduced_runs, repeated_runs, runs_along
from lowering.graph.strides import labels_for

# The power of anything lower is zero in float32.
UNDERFLOW = math.log(2.0**-150)


@frozen
class Powers:
    """`total` sums `power` along `rows`, where `mask` holds.

    Their quotient is the softmax of `rate * logits`. If the kernel takes the maximum away, `logits`
    are from before that, and the sum is zero just where `peak` is below `floor`. With `is_tight`,
    it is at least 1 elsewhere. A `sink` is one more logit for each row, which only the sum has.
    At `sink_floor` or above, it alone keeps the sum from zero.
    """

    total: Op
    power: Op
    rows: Runs
    mask: Mask | None
    logits: Tensor
    rate: float = 1.0
    peak: Tensor | None = None
    floor: float = -LARGEST
    is_tight: bool = False
    sink: Tensor | None = None
    sink_floor: float = -LARGEST
    with_sink: Tensor | None = None

    @property
    def whole(self) -> Tensor:
        """The sum, with the sink's power if there is one."""
        return self.with_sink or self.total.output


def sum_of_powers(graph: Editor, tensor: Tensor) -> Powers | None:
    total = float_source(graph, tensor, "SUM")
    if not total or not 0 < total.output.size < total.operands[0].size:
        return None
    choice, rows = masked(graph, total.operands[0]), reduced_runs(total)
    mask, terms = choice[:2] if choice and choice.fill == 0 else (None, total.operands[0])
    power = float_source(graph, terms, "EXP")
    if not power or len(rows) > PREFERRED_RANK:
        return None
    found = Powers(total, power, rows, mask, power.operands[0])
    return _without_maximum(graph, found) or found


def sum_with_sink(graph: Editor, tensor: Tensor) -> Powers | None:
    """sum(exp(x - m)) + exp(sink - m), where m is a maximum of x, with the sink or without."""
    add = float_source(graph, tensor, "ADD")
    for total, extra in (add.operands, add.operands[::-1]) if add else ():
        powers, power = sum_of_powers(graph, total), float_source(graph, extra, "EXP")
        if not powers or not power or not total.size == extra.size == tensor.size:
            continue
        found = shifted_by_row(graph, powers.power.operands[0], powers.rows, powers.mask)
        gap, rate = unscaled(graph, power.operands[0])
        if not found or found[2] <= 0 or not _is_maximum(graph, found[1]):
            continue
        shift, sub = graph.before_reshapes(found[1]), float_source(graph, gap, "SUB")
        if sub and graph.before_reshapes(sub.operands[1]) is shift and rate == found[2]:
            sink = graph.op("BROADCAST_TO", sub.operands[0], sub.output.shape)
        elif gap is shift and rate == -found[2]:  # a sink of 0 adds 1 to the unshifted sum
            sink = graph.constant(np.zeros(tensor.shape, np.float32))
        else:
            continue
        plain = Powers(
            powers.total, powers.power, powers.rows, powers.mask, found[0], found[2], sink=sink
        )
        plain = replace(plain, with_sink=graph.before_reshapes(tensor))
        # The maximum tells whether the sum is zero only if the sink is part of it.
        own = graph.before_reshapes(sub.operands[0]) if sub else None
        if _has_operand(graph, shift, own):
            whole = _without_maximum(graph, replace(plain, logits=powers.power.operands[0]), own)
            return whole or plain
        return plain
    return None


def _has_operand(graph: Editor, peak: Tensor, operand: Tensor | None) -> bool:
    op = float_source(graph, peak, "MAXIMUM")
    parts = [graph.before_reshapes(x) for x in op.operands] if op else []
    return any(x is operand or _has_operand(graph, x, operand) for x in parts)


def _is_maximum(graph: Editor, shift: Tensor) -> bool:
    op = float_source(graph, unscaled(graph, shift)[0], "MAXIMUM", "RELU", "REDUCE_MAX")
    return op is not None and (
        op.kind == "REDUCE_MAX" or any(_is_maximum(graph, x) for x in op.operands)
    )


def _without_maximum(graph: Editor, powers: Powers, sink: Tensor | None = None) -> Powers | None:
    """Any other shift stays: a large one rounds the logits, and the kernel's result shows that."""
    if not (found := shifted_by_row(graph, powers.logits, powers.rows, powers.mask)):
        return None
    x, shift, rate = found
    shift, scale = unscaled(graph, shift)
    sign, seed = math.copysign(1, rate), -math.inf
    while op := float_source(graph, shift, "MAXIMUM" if sign * scale > 0 else "MINIMUM"):
        others = [part for part in op.operands if graph.before_reshapes(part) is not sink]
        if len(others) == 1:
            shift, inner = unscaled(graph, others[0])
            scale *= inner
            continue
        if not (split := split_constant(op)) or split[1].size != 1:
            return None
        seed = max(seed, split[1].item() * scale * rate)
        shift, inner = unscaled(graph, split[0])
        scale *= inner
    peak = float_source(graph, shift, "REDUCE_MAX" if sign * scale > 0 else "REDUCE_MIN")
    if not peak:
        return None
    pad = float_source(graph, x, "PADV2")
    is_padded = pad is not None and _pads_only_rows(pad, powers.rows)
    scores = pad.operands[0] if pad and is_padded and x.size > peak.operands[0].size else x
    source, own = unscaled(graph, scores, powers.mask)
    theirs, inner = unscaled(graph, peak.operands[0], powers.mask)
    if reduced_runs(peak) != (powers.rows if scores is x else runs_along(scores.shape, [-1])):
        return None
    if source is not theirs or not is_same_float(own, scale * inner):
        return None
    powers = replace(powers, logits=x, rate=rate)
    # The maximum tells of the sum only if both leave out the same scores.
    choice = masked(graph, peak.operands[0])
    if powers.mask and not (
        choice and choice.fill == -math.inf and choice.mask.implies(graph, powers.mask)
    ):
        return powers
    if scores is not x or peak.kind != "REDUCE_MAX":
        return powers
    floor = max((seed + UNDERFLOW) / (rate * scale), -LARGEST)
    # The float next below a very low seed is so far from it that its power is zero.
    powers = replace(powers, sink_floor=max((seed + UNDERFLOW) / rate, -LARGEST))
    return replace(powers, peak=peak.output, floor=floor, is_tight=seed < UNDERFLOW * 2.0**26)


def shifted_by_row(
    graph: Editor, exponent: Tensor, rows: Runs, mask: Mask | None = None
) -> tuple[Tensor, Tensor, float] | None:
    """x, m and r, if `exponent` is (x - m) * r with one m for each row."""
    difference, rate = unscaled(graph, exponent, mask)
    if not (sub := float_source(graph, difference, "SUB")):
        return None
    x, shift = sorted(sub.operands, key=lambda tensor: -tensor.size)
    if x.size != exponent.size or repeated_runs(shift.shape, sub.output.shape) != rows:
        return None
    return x, shift, rate if x is sub.operands[0] else -rate


def _pads_only_rows(pad: Op, rows: Runs) -> bool:
    shape = pad.output.shape
    return pad.operands[0].shape[:-1] == shape[:-1] and runs_along(shape, [-1]) == rows


def unscaled(graph: Editor, tensor: Tensor, where: Mask | None = None) -> tuple[Tensor, float]:
    """x and s, such that `tensor` is x * s in any shape, at least `where` that holds."""
    scale = 1.0
    while True:
        x, factor = scaling_of(graph, tensor, private=False)
        x = (where and chosen_where(graph, tensor, where)) or x
        if x is tensor or not factor or not is_mild(scale * factor):
            return graph.before_reshapes(tensor), scale
        tensor, scale = x, scale * factor


def is_decided(powers: Powers, limit: float) -> bool:
    """Whether the maximum tells on which side of `limit` the sum is."""
    return powers.peak is not None and (limit == 0 or (powers.is_tight and 0 < limit < 1))


def is_nonzero(graph: Editor, powers: Powers, shape: tuple[int, ...]) -> Tensor:
    """Where the sum is not zero, as a tensor of `shape` that does not need the powers."""
    assert powers.peak
    mask = powers.mask
    if powers.sink:
        sunk = graph.op("GREATER_EQUAL", graph.reshape(powers.sink, shape), powers.sink_floor)
        return graph.op("LOGICAL_OR", sunk, is_nonzero(graph, replace(powers, sink=None), shape))
    if powers.floor <= -EXTREME and not may_be_mask(graph, powers.logits):
        if not mask:
            return graph.constant(np.ones(shape, bool))
        if mask.condition.shape == mask.shape:  # it may be flat
            whole = extents_of(powers.rows)
            mask = Mask(graph.reshape(mask.condition, whole), mask.holds, whole)
        if labels := labels_for(mask.shape, powers.rows):
            axes = [axis - len(labels) for axis, is_along in enumerate(labels) if is_along]
            own = [axis for axis in axes if axis >= -mask.condition.rank]
            keeps = mask.condition if mask.holds else graph.op("LOGICAL_NOT", mask.condition)
            any_kept = graph.op("REDUCE_ANY", keeps, own, keep_dims=True) if own else keeps
            rows = [1 if label else n for n, label in zip(mask.shape, labels, strict=True)]
            return graph.reshape(graph.op("BROADCAST_TO", any_kept, rows), shape)
    return graph.reshape(graph.op("GREATER_EQUAL", powers.peak, powers.floor), shape)
