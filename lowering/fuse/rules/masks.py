"""A constant mask before a softmax, as an addition, which accelerators and XNNPACK take."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import LOWEST, scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.table import OPERATIONS

# Beside any other score, one this low has a weight of exactly zero.
NEGLIGIBLE = -1e9
TOTAL = frozenset({"ADD", "SUB", "MUL", "NEG", "ABS", "MAXIMUM", "MINIMUM", "CAST", "DEQUANTIZE"})
TRUSTED = frozenset({"BATCH_MATMUL", "FULLY_CONNECTED", "TANH", "LOGISTIC"})
SEARCHED_TENSORS = 32


@rule("SOFTMAX")
def add_the_mask(graph: Editor, op: Op) -> Tensor | None:
    """softmax(select(mask, x, low)) == softmax(x + select(mask, 0, low)), for finite x."""
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or path[-1].kind != "SELECT_V2" or op.options["beta"] != 1:
        return None
    *views, select = path
    mask, x, other = select.operands
    if mask.data is None or select.output.shape[-1:] != op.output.shape[-1:]:
        return None
    kept = mask.data
    if x.data is not None:
        x, other, kept = other, x, ~kept
    fill = scalar(other)
    if fill is None or not fill <= NEGLIGIBLE or x.shape != select.output.shape:
        return None
    # In a row that is all masked, the fill must swallow x, or the row would not stay uniform.
    if not (fill <= LOWEST or np.all(np.any(np.atleast_1d(kept), axis=-1))) or not _is_finite(
        graph, x
    ):
        return None
    spans, steps = graph.spans, graph.steps
    graph.spans, graph.steps = select.spans, select.steps
    masked = graph.op("ADD", x, np.where(kept, np.float32(0), np.float32(fill)))
    graph.spans, graph.steps = spans, steps
    return graph.remake(op, [graph.replay(views, masked)])


def _is_finite(graph: Editor, tensor: Tensor) -> bool:
    """Whether even the masked elements, which the kernel may never compute, are finite."""
    reached = [tensor]
    for tensor in reached:  # grows as the search goes on
        op = graph.producer(tensor)
        if tensor.data is not None and not np.all(tensor.data < np.inf):
            return False
        if op is None or op.kind in TRUSTED:
            continue
        divisor = op.operands[1].data if op.kind == "DIV" else None
        total = op.kind in TOTAL or OPERATIONS[op.kind].moves
        if len(reached) > SEARCHED_TENSORS or not (
            total or (divisor is not None and divisor.all())
        ):
            return False
        reached.extend(op.operands)
    return True


RULES = (add_the_mask,)
