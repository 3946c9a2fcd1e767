"""Layer, RMS and unit-length norms, in a form that survives rows of very different sizes.

A row 100 times as large as the others has squares 10,000 times as large, which leaves the others
no steps at all. But a norm's result does not change when a row is first multiplied by any r > 0:

    x * rsqrt(mean(x²) + eps)   ==   u * rsqrt(mean(u²) + eps * r²),   where u = x * r

So r is made about 1 / max|x|, in one stage or two. Its own errors, however large, cancel.
"""

from __future__ import annotations

import math

from lowering.graph.builder import Builder, Producers
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.norms import Squares, norm_of

# How far one stage can bring rows together. RSQRT has 256 steps, or entries in its int16 table.
GAINS = {"int8": 16, "int16": 128}
# Rows whose peaks are within this factor are near enough.
NEAR = 2


def find_norm(op: Op, producers: Producers) -> Squares | None:
    """The norm that a MUL or DIV finishes."""
    norm = norm_of(producers, op) if op.activation == "NONE" else None
    return norm if norm and norm.factor == 1 and norm.x.shape == norm.shape else None


def evened(out: Builder, norm: Squares, least: float, peak: float, dtype: str) -> Tensor:
    """`least` is the least that the norm's `total` was, and `peak` the most that |x| was."""
    u, axes = norm.x, norm.reduction.operands[1]
    count, gain = u.size // norm.total.size, GAINS[dtype]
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
