"""Selects that are idle, and a mask before a softmax as arithmetic, which XNNPACK takes."""

from __future__ import annotations

import numpy as np

from lowering.fuse.queries import LOWEST, bounds_against, scalar
from lowering.fuse.rules.affine import MILDEST_SCALE, affine_of, is_mild
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule

# Beside an ordinary score, one this low has a weight of exactly zero.
NEGLIGIBLE = -1e9
# Added to a score no larger than `SWALLOWED`, this is the sum.
SWALLOWING, SWALLOWED = -1e30, 1e22
# A run-time mask needs an op of its own, which pays only if it spares this many scores.
FEWEST_SPARED = 4096


@rule("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
def decide_comparison(graph: Editor, op: Op) -> Tensor | None:
    """Values whose bounds lie apart always compare alike."""
    is_less = is_always_less(graph, *op.operands)
    if not is_less and not is_always_less(graph, *op.operands[::-1]):
        return None
    holds = op.kind == "NOT_EQUAL" or op.kind.startswith("LESS" if is_less else "GREATER")
    return graph.constant(np.full(op.output.shape, holds))


def is_always_less(graph: Editor, first: Tensor, second: Tensor) -> bool:
    if first.dtype != "float32":
        return False
    a = bounds_against(graph, first, scalar(second) or 0)
    b = bounds_against(graph, second, scalar(first) or 0)
    return not (a.nan or b.nan) and a.high < b.low


@rule("SELECT", "SELECT_V2")
def drop_idle_select(graph: Editor, op: Op) -> Tensor | None:
    """select(true, a, b) == select(false, b, a) == a"""
    mask, first, second = op.operands
    if mask.data is None or mask.data.any() != mask.data.all():
        return None
    chosen = first if mask.data.all() else second
    return graph.reshape(chosen, op.output.shape) if chosen.size == op.output.size else None


@rule("SOFTMAX")
def add_the_mask(graph: Editor, op: Op) -> Tensor | None:
    """softmax(select(keep, x, low)) == softmax(x * keep + select(keep, 0, low)), for finite x.

    The product is not needed where `low` outweighs every score.
    """
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or path[-1].kind != "SELECT_V2" or not op.options["beta"] >= 1 / MILDEST_SCALE:
        return None
    *views, select = path
    mask, *sides = select.operands
    fills_first = sides[0].data is not None
    x, low = reversed(sides) if fills_first else sides
    fill = scalar(low)
    if fill is None or not fill <= NEGLIGIBLE or x.shape != select.output.shape:
        return None
    if mask.data is None and x.size - mask.size < FEWEST_SPARED:
        return None
    graph.spans, graph.steps = select.spans, select.steps
    keeps = None if mask.data is None else mask.data != fills_first
    if not hides_no_operand(graph, x, keeps) and not is_finite(graph, x):
        return None
    if is_outweighed(graph, x, fill):
        # A row that is all masked stays uniform only if the fill swallows the scores.
        fill = min(fill, SWALLOWING)
    elif keeps is None:
        return None
    elif fill > LOWEST:
        x = graph.op("MUL", x, keeps.astype(np.float32))
    addends = [fill, 0.0] if fills_first else [0.0, fill]
    masked = graph.op("ADD", x, graph.op("SELECT_V2", mask, *addends))
    graph.spans, graph.steps = op.spans, op.steps
    return graph.remake(op, [graph.replay(views, masked)])


def is_finite(graph: Editor, scores: Tensor) -> bool:
    """Whether they are finite even where the kernel never computes them."""
    return graph.promised.of(scores).is_finite


def is_outweighed(graph: Editor, scores: Tensor, fill: float) -> bool:
    return graph.promised.of(scores).size <= min(SWALLOWED, -fill / 2)


def hides_no_operand(graph: Editor, scores: Tensor, keeps: np.ndarray | None) -> bool:
    """Whether the scores are a product, and each of its rows and columns has one that is kept.

    Then the kernel uses every element of both factors, as under a causal mask.
    """
    op = graph.producer(graph.before_reshapes(scores))
    while op and (step := affine_of(op)) and is_mild(step.scale) and np.isfinite(step.shift).all():
        op = graph.producer(graph.before_reshapes(step.x))
    if keeps is None or not op or op.kind != "BATCH_MATMUL":
        return False
    kept = np.broadcast_to(keeps, scores.shape).reshape(op.output.shape)
    return bool(kept.any(axis=-1).all() and kept.any(axis=-2).all())


RULES = (decide_comparison, drop_idle_select)
