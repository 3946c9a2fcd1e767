"""Ops in terms of simpler ones, for integers or a device that has no kernel for them.

Constants have an axis, since some devices take no scalars.
"""

from __future__ import annotations

import math

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import bias_position
from lowering.graph.operation import CLAMPS, NO_ACTIVATION
from lowering.graph.shapes import with_rank


def as_product(out: Builder, op: Op) -> Tensor:
    """square(x) == x * x, and -x == x * -1."""
    x = op.operands[0]
    return out.op("MUL", x, x if op.kind == "SQUARE" else out.constant([-1], dtype=x.dtype))


def clamp_by_bounds(out: Builder, op: Op) -> Tensor:
    """relu6(x) == min(max(x, 0), 6), and likewise for the other clamps."""
    low, high = CLAMPS[op.kind]
    raised = out.op("MAXIMUM", op.operands[0], [low])
    return raised if math.isinf(high) else out.op("MINIMUM", raised, [high])


def broadcast_as_tile(out: Builder, op: Op) -> Tensor:
    """Broadcasting repeats each axis of extent 1."""
    shape = with_rank(op.operands[0].shape, op.output.rank)
    repeats = [new // old for old, new in zip(shape, op.output.shape, strict=True)]
    return out.op("TILE", out.reshape(op.operands[0], shape), repeats)


def log_softmax_by_sum(out: Builder, op: Op) -> Tensor:
    """log_softmax(x) == d - log(sum(exp(d))), where d = x - max(x)."""
    shifted = below_peak(out, op.operands[0])
    return out.op("SUB", shifted, out.op("LOG", row_sum(out, out.op("EXP", shifted))))


def below_peak(out: Builder, x: Tensor) -> Tensor:
    return out.op("SUB", x, out.op("REDUCE_MAX", x, [x.rank - 1], keep_dims=True))


def row_sum(out: Builder, x: Tensor) -> Tensor:
    return out.op("SUM", x, [x.rank - 1], keep_dims=True)


def hard_swish_by_clamp(out: Builder, op: Op) -> Tensor:
    """hard_swish(x) == x * (relu6(x + 3) / 6)."""
    gate = out.op("ADD", op.operands[0], [3.0], fused_activation_function="RELU6")
    return out.op("MUL", op.operands[0], out.op("MUL", gate, [1 / 6]))


def add_bias_afterwards(out: Builder, op: Op) -> Tensor | None:
    """A layer with a bias is the layer with one of zeros, and an ADD."""
    others, bias = op.inputs[: bias_position(op)], op.operands[bias_position(op) :]
    if not bias:
        return None
    (product,) = out.copy(op, [*others, np.zeros(bias[0].shape, np.float32)], **NO_ACTIVATION)
    return out.op("ADD", product, bias[0], fused_activation_function=op.activation)
