"""Element-wise products and quotients, regrouped as a normalization is usually written."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import (
    feeds_a_jump,
    float_source,
    is_plain_float,
    is_same_float,
    scalar,
    split_constant,
)
from lowering.fuse.rules.affine import affine_of
from lowering.graph.ir import Op, Tensor


@rule("DIV")
def multiply_by_inverse_root(graph: Editor, op: Op) -> Tensor | None:
    """x / sqrt(v) == x * rsqrt(v), where v has an epsilon: XNNPACK's RSQRT of zero is NaN."""
    x, divisor = op.operands
    root = float_source(graph, divisor, "SQRT", private=True)
    if not root or not is_plain_float(op) or x is divisor or feeds_a_jump(graph, op.output):
        return None
    if not _has_epsilon(graph, root.operands[0]):
        return None
    graph.credit(root)
    inverse = graph.reshape(graph.op("RSQRT", root.operands[0]), divisor.shape)
    if scalar(x) == 1:
        return graph.reshape(inverse, op.output.shape)
    gain = _private_product(graph, x)
    split = split_constant(gain) if gain else None
    if gain and split:
        # The constant goes last, where the next layer may take it in.
        (constant,) = (factor for factor in gain.operands if factor is not split[0])
        return graph.remake(gain, [graph.op("MUL", split[0], inverse), constant])
    return graph.op("MUL", x, inverse)


@rule("MUL")
def reuse_a_product(graph: Editor, op: Op) -> Tensor | None:
    """(a * b) * c == (a * c) * b, which saves an op if a * c is needed anyway."""
    if not is_plain_float(op) or len(set(op.operands)) == 1:
        return None
    for product, c in (op.operands, op.operands[::-1]):
        inner = _private_product(graph, product)
        for a, b in (inner.operands, inner.operands[::-1]) if inner else ():
            known = (other for other in _products_of(graph, a) if set(other.operands) == {a, c})
            shared = next(known, None)
            if shared and shared is not inner and not feeds_a_jump(graph, op.output):
                return graph.op("MUL", shared.output, b)
    return None


@rule("MUL", "DIV")
def square_the_scaled(graph: Editor, op: Op) -> Tensor | None:
    """(x * x) * s² == (x * s)², which saves an op if x * s is needed anyway, as a mean is."""
    step = affine_of(op)
    square = _private_product(graph, step.x) if step and step.scale.size == 1 else None
    if not step or not square or len(set(square.operands)) > 1:
        return None
    for reader in graph.readers(square.operands[0]):
        other = affine_of(reader)
        if not other or other.shifts or other.scale.size != 1:
            continue
        is_root = is_same_float(other.scale.item() ** 2, step.scale.item())
        if is_root and not feeds_a_jump(graph, op.output):
            return graph.op("MUL", reader.output, reader.output)
    return None


def _has_epsilon(graph: Editor, tensor: Tensor) -> bool:
    op = float_source(graph, tensor, "ADD", "MAXIMUM")
    split = split_constant(op) if op else None
    return bool(split and np.all(split[1] >= np.finfo(np.float32).tiny))


def _private_product(graph: Editor, tensor: Tensor) -> Op | None:
    op = graph.made_by(tensor, "MUL")
    return op if op and is_plain_float(op) and graph.is_private(tensor) else None


def _products_of(graph: Editor, tensor: Tensor) -> list[Op]:
    """None for a constant, which half the graph may read."""
    readers = graph.readers(tensor) if tensor.data is None else []
    return [op for op in readers if op.kind == "MUL" and is_plain_float(op)]


RULES = (multiply_by_inverse_root, reuse_a_product, square_the_scaled)
