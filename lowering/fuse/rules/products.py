"""The best op, and the lowest rank, for each matrix product."""

from __future__ import annotations

import numpy as np

from lowering.fuse.queries import PREFERRED_RANK
from lowering.fuse.weights import as_weights
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.shapes import last_two_swapped, with_rank
from lowering.graph.strides import merged_runs


def _fully_connected(graph: Editor, x: Tensor, weights: Tensor, shape: Shape) -> Tensor:
    units, inner = weights.shape
    rows = x if x.shape[-1] == inner else graph.reshape(x, (x.size // inner, inner))
    product = graph.op("FULLY_CONNECTED", rows, weights, np.zeros(units, np.float32))
    return graph.reshape(product, shape)


@rule("BATCH_MATMUL")
def use_fully_connected(graph: Editor, op: Op) -> Tensor | None:
    """A product with one constant matrix is FULLY_CONNECTED, if that needs no transpose."""
    left, right = op.operands
    adj_x, adj_y, shape = op.options["adj_x"], op.options["adj_y"], op.output.shape
    has_rows = not adj_x or 1 in left.shape[-2:]
    if has_rows and (weights := as_weights(graph, right, transposed=not adj_y)):
        return _fully_connected(graph, left, weights, shape)
    if shape[-1] == 1 and (weights := as_weights(graph, left, transposed=adj_x)):
        return _fully_connected(graph, right, weights, shape)
    return None


@rule("FULLY_CONNECTED")
def complete_fully_connected(graph: Editor, op: Op) -> Tensor | None:
    """It flattens its own input, and with a bias it needs only the oldest version."""
    x, weights = op.operands[:2]
    if len(op.operands) == 2 and x.dtype == "float32":
        return graph.remake(op, [x, weights, np.zeros(weights.shape[0], np.float32)])
    source = graph.before_reshapes(x)
    has_rows = 2 <= source.rank <= PREFERRED_RANK and source.shape[-1] == weights.shape[1]
    if source is x or not has_rows or op.options["keep_num_dims"]:
        return None
    return graph.remake(op, [source, *op.inputs[1:]])


@rule("TRANSPOSE")
def swap_the_factors(graph: Editor, op: Op) -> Tensor | None:
    """(a @ b).T == b.T @ a.T"""
    x = op.operands[0]
    product = graph.made_by(x, "BATCH_MATMUL")
    if not product or not graph.is_private(x) or op.integers(1) != last_two_swapped(x.rank):
        return None
    if any(tensor.dtype != "float32" for tensor in product.operands):
        return None
    flags = {"adj_x": not product.options["adj_y"], "adj_y": not product.options["adj_x"]}
    return graph.remake(product, product.inputs[::-1], **flags)


@rule("BATCH_MATMUL")
def merge_batch_axes(graph: Editor, op: Op) -> Tensor | None:
    """Neighbouring batch axes that broadcast alike are one axis."""
    shape = op.output.shape
    if len(shape) <= PREFERRED_RANK:
        return None
    left, right = (with_rank(tensor.shape, len(shape))[:-2] for tensor in op.operands)
    runs = merged_runs(
        (extent, (a > 1, b > 1)) for extent, a, b in zip(shape[:-2], left, right, strict=True)
    )
    if len(runs) + 2 == len(shape):
        return None
    operands = [
        graph.reshape(x, (*(extent if has[side] else 1 for extent, has in runs), *x.shape[-2:]))
        for side, x in enumerate(op.operands)
    ]
    return graph.reshape(graph.remake(op, operands), shape)


RULES = (use_fully_connected, complete_fully_connected, swap_the_factors, merge_batch_axes)
