"""A mask before a softmax, as an addition, which accelerators and XNNPACK take."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import LOWEST, scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.table import OPERATIONS

# Beside an ordinary score, one this low has a weight of exactly zero.
NEGLIGIBLE = -1e9
LARGEST_ORDINARY = 1e6
TOTAL = frozenset({"ADD", "SUB", "MUL", "NEG", "ABS", "MAXIMUM", "MINIMUM", "CAST", "DEQUANTIZE"})
ORDINARY = frozenset({"BATCH_MATMUL", "FULLY_CONNECTED", "TANH", "LOGISTIC"})
SEARCHED_TENSORS = 32
# A run-time mask needs an op of its own, which pays only if it spares this many scores.
FEWEST_SPARED = 4096


@rule("SOFTMAX")
def add_the_mask(graph: Editor, op: Op) -> Tensor | None:
    """softmax(select(mask, x, low)) == softmax(x + select(mask, 0, low)), for ordinary x."""
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or path[-1].kind != "SELECT_V2" or op.options["beta"] != 1:
        return None
    *views, select = path
    mask, *sides = select.operands
    fills_first = sides[0].data is not None
    x, low = reversed(sides) if fills_first else sides
    fill = scalar(low)
    if fill is None or not fill <= NEGLIGIBLE or x.shape != select.output.shape:
        return None
    if (mask.data is None and x.size - mask.size < FEWEST_SPARED) or not _is_ordinary(graph, x):
        return None
    # A row that is all masked stays uniform only if the fill swallows the scores.
    addends = [min(fill, LOWEST), 0.0] if fills_first else [0.0, min(fill, LOWEST)]
    graph.spans, graph.steps = select.spans, select.steps
    masked = graph.op("ADD", x, graph.op("SELECT_V2", mask, *addends))
    graph.spans, graph.steps = op.spans, op.steps
    return graph.remake(op, [graph.replay(views, masked)])


def _is_ordinary(graph: Editor, scores: Tensor) -> bool:
    """Whether they are finite even where the kernel never computes them, and hold no other mask."""
    reached = [scores]
    for tensor in reached:  # grows as the search goes on
        op = graph.producer(tensor)
        if tensor.data is not None:
            if not np.all(np.abs(tensor.data) < LARGEST_ORDINARY):
                return False
        elif op is None:
            if tensor.size > 1:
                return False
        elif op.kind not in ORDINARY:
            if len(reached) > SEARCHED_TENSORS or not _is_total(op):
                return False
            reached.extend(op.operands)
    return True


def _is_total(op: Op) -> bool:
    if op.kind == "DIV":
        return op.operands[1].data is not None and bool(op.operands[1].data.all())
    return op.kind in TOTAL or (OPERATIONS[op.kind].moves and not op.subgraphs)


RULES = (add_the_mask,)
