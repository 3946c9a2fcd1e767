"""Selects that are idle, and a mask before a softmax as arithmetic, which XNNPACK takes."""

from __future__ import annotations

import numpy as np

from lowering.fuse.masking import chosen_where, masked, may_be_mask
from lowering.fuse.queries import EXTREME, LOWEST, bounds_against, float_source, scalar
from lowering.fuse.rules.affine import MILDEST_SCALE, affine_of, is_mild
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import COMPARISONS
from lowering.graph.rewriting.editor import Editor, rule

# Beside an ordinary score, one this low has a weight of exactly zero.
NEGLIGIBLE = -1e9
# Added to a score no larger than `SWALLOWED`, this is the sum.
SWALLOWING, SWALLOWED = -1e30, 1e22
# A run-time mask needs an op of its own, which pays only if it spares this many scores.
FEWEST_SPARED = 4096
# How many ops may lie between a value and the test that makes a function of it NaN.
NAN_DEPTH = 4


@rule(*COMPARISONS)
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
    """select(true, a, b) == select(false, b, a) == select(c, a, a) == a"""
    mask, first, second = op.operands
    if first is not second and (mask.data is None or mask.data.any() != mask.data.all()):
        return None
    chosen = first if mask.data is None or mask.data.all() else second
    return graph.reshape(chosen, op.output.shape) if chosen.size == op.output.size else None


@rule("SELECT_V2")
def pass_nan_on(graph: Editor, op: Op) -> Tensor | None:
    """select(x != x, NaN, f(x)) == f(x), if f of NaN is NaN anyway."""
    condition, fill, kept = op.operands
    test = graph.made_by(condition, "NOT_EQUAL")
    if not test or len(set(test.operands)) > 1 or fill.data is None or fill.dtype != "float32":
        return None
    is_whole = kept.shape == test.output.shape == op.output.shape and np.isnan(fill.data).all()
    return kept if is_whole and _spreads_nan(graph, kept, test.operands[0], NAN_DEPTH) else None


def _spreads_nan(graph: Editor, tensor: Tensor, x: Tensor, depth: int) -> bool:
    op = graph.made_by(tensor, "ADD", "SUB", "MUL", "DIV", "NEG", "ABS") if depth else None
    operands = op.operands if op and op.activation == "NONE" else ()
    return tensor is x or any(_spreads_nan(graph, each, x, depth - 1) for each in operands)


@rule("SELECT_V2")
def select_the_other_way(graph: Editor, op: Op) -> Tensor | None:
    """select(not c, a, b) == select(c, b, a)"""
    condition, first, second = op.operands
    if not (negation := graph.made_by(graph.before_reshapes(condition), "LOGICAL_NOT")):
        return None
    return graph.remake(op, [graph.reshape(negation.operands[0], condition.shape), second, first])


@rule("SELECT_V2")
def drop_inner_select(graph: Editor, op: Op) -> Tensor | None:
    """select(c, select(d, x, y), b) == select(c, x, b), if d holds wherever c does.

    The inner one may be rounded on its way.
    """
    if not (outer := masked(graph, op.output)):
        return None
    x, casts = outer.kept, list[Op]()
    while cast := graph.made_by(graph.before_reshapes(x), "CAST"):
        x, casts = cast.operands[0], [cast, *casts]
    if not (chosen := chosen_where(graph, x, outer.mask)):
        return None
    for cast in casts:
        chosen = graph.op("CAST", chosen, dtype=cast.output.dtype)
    return outer.mask.apply(graph, chosen, outer.fill)


@rule("SELECT_V2")
def drop_mask_after_softmax(graph: Editor, op: Op) -> Tensor | None:
    """A masked score has a share of zero, if its row has a score that is far higher."""
    outer = masked(graph, op.output)
    softmax = float_source(graph, outer.kept, "SOFTMAX") if outer and outer.fill == 0 else None
    inner = masked(graph, softmax.operands[0]) if softmax else None
    if not outer or not softmax or not inner or (keeps := inner.mask.keeps) is None:
        return None
    is_far = inner.fill <= -EXTREME and not may_be_mask(graph, inner.kept)
    has_scores = keeps.reshape(softmax.output.shape).any(axis=-1).all()
    is_idle = is_far and has_scores and inner.mask.implies(graph, outer.mask)
    return graph.reshape(outer.kept, op.output.shape) if is_idle else None


@rule("SOFTMAX")
def add_the_mask(graph: Editor, op: Op) -> Tensor | None:
    """softmax(select(keep, x, low)) == softmax(x * keep + select(keep, 0, low)), for finite x.

    The product is not needed where `low` outweighs every score.
    """
    select = float_source(graph, op.operands[0], "SELECT_V2", private=True)
    choice = masked(graph, op.operands[0])
    if not select or not choice or not op.options["beta"] >= 1 / MILDEST_SCALE:
        return None
    (condition, holds, shape), x, fill = choice
    if not fill <= NEGLIGIBLE or x.shape != shape:
        return None
    if condition.data is None and x.size - condition.size < FEWEST_SPARED:
        return None
    if not hides_no_operand(graph, x, choice.mask.keeps) and not is_finite(graph, x):
        return None
    graph.spans, graph.steps = select.spans, select.steps
    if is_outweighed(graph, x, fill):
        # A row that is all masked stays uniform only if the fill swallows the scores.
        fill = min(fill, SWALLOWING)
    elif condition.data is None:
        return None
    elif fill > LOWEST:
        x = graph.op("MUL", x, np.equal(condition.data, holds).astype(np.float32))
    addends = [0.0, fill] if holds else [fill, 0.0]
    scores = graph.op("ADD", x, graph.op("SELECT_V2", condition, *addends))
    graph.spans, graph.steps = op.spans, op.steps
    return graph.remake(op, [graph.reshape(scores, op.output.shape)])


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
    kept = keeps.reshape(op.output.shape)
    return bool(kept.any(axis=-1).all() and kept.any(axis=-2).all())


RULES = (
    decide_comparison,
    drop_idle_select,
    pass_nan_on,
    select_the_other_way,
    drop_inner_select,
    drop_mask_after_softmax,
)
