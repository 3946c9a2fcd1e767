"""Builds the SOFTMAX and LOG_SOFTMAX ops, and moves a scale or a logarithm across them."""

from __future__ import annotations

import math
from typing import Any

from lowering.fuse.idioms.powers import (
    Powers,
)
from lowering.fuse.masking import may_be_mask
from lowering.fuse.queries import (
    float_source,
    is_plain_float,
    is_rounded,
    multiplies_exactly,
)
from lowering.fuse.rules.affine import is_mild
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.bounds import LARGEST
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.runs import (
    extents_of,
)


def softmax_of(graph: Editor, kind: str, powers: Powers) -> Tensor:
    """SOFTMAX or LOG_SOFTMAX. It works along the last axis, so other rows are transposed."""
    graph.credit(powers.total)
    x = powers.logits if powers.rate > 0 else graph.op("NEG", powers.logits)
    rows, rate = powers.rows, abs(powers.rate)
    options: dict[str, Any] = {}
    if rate != 1 and not powers.sink and can_scale_first(graph, x, rate):
        x = graph.op("MUL", x, rate)
    elif kind == "SOFTMAX":
        options["beta"] = rate
    elif rate != 1:
        x = powers.power.operands[0]
    if powers.mask:
        x = powers.mask.apply(graph, x, -math.inf if may_be_mask(graph, x) else -LARGEST)
    length = math.prod(extent for extent, is_along in rows if is_along)

    def along_last(logits: Tensor) -> Tensor:
        if not powers.sink:
            return graph.op(kind, logits, **options)
        sinks = graph.reshape(powers.sink, (*logits.shape[:-1], 1))
        whole = graph.op(
            kind, graph.op("CONCATENATION", logits, sinks, axis=logits.rank - 1), **options
        )
        return graph.op("SLICE", whole, [0] * logits.rank, logits.shape)

    if rows[-1] == (length, True):
        shape = x.shape if x.shape[-1] == length else (x.size // length, length)
        return along_last(graph.reshape(x, shape))
    order = sorted(range(len(rows)), key=lambda axis: rows[axis][1])
    moved = graph.op("TRANSPOSE", graph.reshape(x, extents_of(rows)), order)
    kept = extents_of(run for run in rows if not run[1])
    result = graph.reshape(along_last(graph.reshape(moved, (*kept, length))), moved.shape)
    return graph.op("TRANSPOSE", result, [order.index(axis) for axis in range(len(rows))])


@rule("EXP", "LOG")
def switch_the_logarithm(graph: Editor, op: Op) -> Tensor | None:
    """exp(log_softmax(x)) == softmax(x), and log(softmax(x)) == log_softmax(x)"""
    old, new = ("LOG_SOFTMAX", "SOFTMAX") if op.kind == "EXP" else ("SOFTMAX", "LOG_SOFTMAX")
    source = float_source(graph, op.operands[0], old, private=True)
    if not source or source.options.get("beta", 1) != 1:
        return None
    graph.credit(source)
    return graph.reshape(graph.op(new, source.operands[0]), op.output.shape)


@rule("SOFTMAX")
def scale_the_logits(graph: Editor, op: Op) -> Tensor | None:
    """softmax(x, beta) == softmax(x * beta), which XNNPACK takes."""
    x, beta = op.operands[0], op.options["beta"]
    if beta == 1 or not is_plain_float(op) or not is_mild(beta):
        return None
    if not can_scale_first(graph, x, beta):
        return None
    return graph.remake(op, [graph.op("MUL", x, float(beta))], beta=1.0)


def can_scale_first(graph: Editor, x: Tensor, scale: float) -> bool:
    """x - max(x) is exact where x is large, and s * x is not. A lowest float must not overflow."""
    if graph.promises.quantized or (scale <= 1 and multiplies_exactly(scale)):
        return True
    return is_rounded(graph, x)


RULES = (switch_the_logarithm, scale_the_logits)
