"""Division by a square root. XNNPACK's RSQRT is fast, but gives NaN for zero and subnormals."""

from __future__ import annotations

import numpy as np

from lowering.fuse.queries import float_source, is_plain_float, scalar, split_constant
from lowering.fuse.rules.affine import is_mild
from lowering.fuse.rules.factors import private_product
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.bounds import SMALLEST
from lowering.graph.rewriting.editor import Editor, rule

# A sum with a constant of this size is never subnormal, and the constant is there as a guard.
EPSILONS = 1e-30, 1e-2


def avoids_zero(graph: Editor, tensor: Tensor) -> bool:
    """Whether its bounds keep it from zero, or the kernel does by an epsilon.

    The second is zero only where a variance is exactly minus epsilon, and the kernel fails too.
    """
    op = float_source(graph, tensor, "ADD")
    split = split_constant(op) if op else None
    if split and np.all((split[1] >= EPSILONS[0]) & (split[1] <= EPSILONS[1])):
        return True
    return graph.bounds.of(tensor).low >= SMALLEST


@rule("DIV")
def multiply_by_inverse_root(graph: Editor, op: Op) -> Tensor | None:
    """x / sqrt(v) == x * rsqrt(v)"""
    x, divisor = op.operands
    root = float_source(graph, divisor, "SQRT", private=True)
    if not root or not is_plain_float(op) or x is divisor or graph.feeds_a_jump(op.output):
        return None
    if not avoids_zero(graph, root.operands[0]):
        return None
    graph.credit(root)
    inverse = graph.reshape(graph.op("RSQRT", root.operands[0]), divisor.shape)
    if scalar(x) == 1:
        return graph.reshape(inverse, op.output.shape)
    gain = private_product(graph, x)
    split = split_constant(gain) if gain else None
    if gain and split and (graph.promises.finite or is_mild(np.abs(split[1]).max())):
        # The constant goes last, where the next layer may take it in.
        (constant,) = (factor for factor in gain.operands if factor is not split[0])
        return graph.remake(gain, [graph.op("MUL", split[0], inverse), constant])
    return graph.op("MUL", x, inverse)


@rule("RSQRT")
def divide_by_root(graph: Editor, op: Op) -> Tensor | None:
    """rsqrt(v) == 1 / sqrt(v), which is infinite at zero as it is in the kernel."""
    if not is_plain_float(op) or avoids_zero(graph, op.operands[0]):
        return None
    return graph.op("DIV", 1.0, graph.op("SQRT", op.operands[0]))


@rule("MUL")
def divide_at_once(graph: Editor, op: Op) -> Tensor | None:
    """x * (1 / sqrt(v)) == x / sqrt(v)"""
    for x, factor in (op.operands, op.operands[::-1]):
        inverse = float_source(graph, factor, "DIV", private=True)
        if not inverse or scalar(inverse.operands[0]) != 1 or x is factor:
            continue
        root = inverse.operands[1]
        if float_source(graph, root, "SQRT") and not graph.feeds_a_jump(op.output):
            return graph.op("DIV", x, graph.reshape(root, factor.shape), **op.options)
    return None


RULES = (multiply_by_inverse_root, divide_by_root, divide_at_once)
