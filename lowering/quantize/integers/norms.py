"""Layer, RMS and unit-length norms, in a form that survives rows of very different sizes.

A row 100 times as large as the others has squares 10,000 times as large, which leaves the others
no steps at all. But a norm's result does not change when a row is first multiplied by any r > 0:

    x * rsqrt(mean(x²) + eps)   ==   u * rsqrt(mean(u²) + eps * r²),   where u = x * r

So r is made about 1 / max|x|, in one stage or two. Its own errors, however large, cancel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from grammar.frozen import frozen
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor

# How far one stage can bring rows together. RSQRT has 256 steps, or entries in its int16 table.
GAINS = {"int8": 16, "int16": 128}
# Rows whose peaks are within this factor are near enough.
NEAR = 2


@frozen
class Norm:
    """x / sqrt(`squared_size`), which is `reduction`, a MEAN or SUM of x², plus `epsilon`."""

    x: Tensor
    reduction: Op
    epsilon: float
    squared_size: Tensor


def find_norm(op: Op, producers: Mapping[Tensor, Op]) -> Norm | None:
    """The norm that a MUL or DIV finishes."""

    def made_by(tensor: Tensor, *kinds: str) -> Op | None:
        maker = producers.get(tensor)
        return maker if maker and maker.kind in kinds and maker.activation == "NONE" else None

    orders = [op.operands, op.operands[::-1]] if op.kind == "MUL" else [op.operands]
    for x, factor in orders if op.activation == "NONE" else ():
        if not (root := made_by(factor, "RSQRT" if op.kind == "MUL" else "SQRT")):
            continue
        total, epsilon = root.operands[0], 0.0
        if shift := made_by(total, "ADD"):
            constant, total = sorted(shift.operands, key=lambda tensor: tensor.data is None)
            if constant.data is None or constant.size != 1:
                continue
            epsilon = constant.data.item()
        reduction = made_by(total, "MEAN", "SUM")
        square = reduction and made_by(reduction.operands[0], "MUL", "SQUARE")
        if reduction and square and set(square.operands) == {x} and total.rank == x.rank:
            return Norm(x, reduction, epsilon, root.operands[0])
    return None


def evened(out: Builder, norm: Norm, least: float, peak: float, dtype: str) -> Tensor:
    """`least` is the least that the norm's `squared_size` was, and `peak` the most that |x| was."""
    u, axes = norm.x, norm.reduction.operands[1]
    count, gain = u.size // norm.squared_size.size, GAINS[dtype]
    smallest_peak = 3 * math.sqrt(max(least, 0) / (count if norm.reduction.kind == "SUM" else 1))
    is_wide = dtype == "int16" and peak > NEAR * gain * smallest_peak
    factors = []
    for largest in [peak, 1.0] if is_wide else [peak]:
        peaks = out.op("REDUCE_MAX", out.op("ABS", u), axes, keep_dims=True)
        root = out.op("RSQRT", out.op("ADD", peaks, largest / gain))
        factors.append(out.op("MUL", root, root))
        u = out.op("MUL", u, factors[-1])
    total = out.op("SUM", out.op("MUL", u, u), axes, keep_dims=True)
    if norm.reduction.kind == "MEAN":
        total = out.op("MUL", total, 1 / count)
    if norm.epsilon:
        r = out.op("MUL", *factors) if is_wide else factors[0]
        total = out.op("ADD", total, out.op("MUL", out.op("MUL", r, r), norm.epsilon))
    return out.op("MUL", u, out.op("RSQRT", total))
