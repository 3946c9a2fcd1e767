"""Float identities that trade an op for ones with integer kernels, in LiteRT and on Ethos-U."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from lowering.graph import definitions
from lowering.graph.builder import Builder
from lowering.graph.edit import Expansion
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import WEIGHTED
from lowering.identities.graphs import justified
from lowering.quantize.grid import HUGE
from lowering.quantize.integers.operators import bias_of

LONGEST_CUMSUM = 1024
# Vela's limit on an axis of MEAN.
LONGEST_MEAN = 4095


def by_logarithm(out: Builder, base: Tensor, exponent: Tensor | float) -> Tensor:
    return out.op("EXP", out.op("MUL", out.op("LOG", base), exponent))


def square_root(out: Builder, op: Op) -> Tensor:
    """Through the logarithm, which stays accurate near zero where x * rsqrt(x) does not."""
    return by_logarithm(out, op.operands[0], 0.5)


def select_constant(out: Builder, op: Op) -> Tensor | None:
    """With a constant mask, choosing a constant is clamping between two."""
    condition, value, fill = op.operands
    if condition.data is None:
        return None
    keeps = condition.data
    if fill.data is None:
        keeps, value, fill = ~keeps, fill, value
    if fill.data is None:
        return None
    largest = np.finfo(np.float32).max
    result = out.op("MINIMUM", value, np.where(keeps, largest, fill.data))
    if is_below_every_grid(fill.data):
        return result
    return out.op("MAXIMUM", result, np.where(keeps, -largest, fill.data))


def is_below_every_grid(fill: np.ndarray) -> bool:
    return bool(fill.max() <= -HUGE)


def cumulative_sum(out: Builder, op: Op) -> Tensor | None:
    """A product with a triangle of ones."""
    source, (axis,) = op.operands[0], op.integers(1)
    order = list(range(source.rank))
    order[axis], order[-1] = order[-1], order[axis]
    length = source.shape[order[-1]]
    if length > LONGEST_CUMSUM:
        return None
    ones = np.tri(length, k=-1 if op.options["exclusive"] else 0, dtype=np.float32)

    def swapped(x: Tensor) -> Tensor:
        return x if order == sorted(order) else out.op("TRANSPOSE", x, order)

    weights = np.ascontiguousarray(ones.T) if op.options["reverse"] else ones
    zeros = np.zeros(length, np.float32)
    return swapped(out.op("FULLY_CONNECTED", swapped(source), weights, zeros, keep_num_dims=True))


def awkward_mean(out: Builder, op: Op) -> Tensor | None:
    """A sum and a factor, in the shapes where Vela takes SUM but not MEAN."""
    source, axes = op.operands
    reduced = [axis % source.rank for axis in op.integers(1)]
    is_batched = math.prod(source.shape[:-3]) > 1
    spans_depth = source.rank > 2 and source.rank - 1 in reduced and min(source.shape[-3:]) > 1
    if not (is_batched or spans_depth or any(source.shape[a] > LONGEST_MEAN for a in reduced)):
        return None
    return out.op("MUL", out.op("SUM", source, axes, **op.options), op.output.size / source.size)


def rearrange_blocks(out: Builder, op: Op) -> Tensor:
    """DEPTH_TO_SPACE and its inverse swap two axes of a 4-D view."""
    source, block = op.operands[0], op.options["block_size"]
    deep = source if op.kind == "DEPTH_TO_SPACE" else op.output
    batch, height, width, depth = deep.shape
    middle = (width, block) if deep is source else (block, width)
    view = out.op("RESHAPE", source, [batch * height, *middle, depth // block])
    return out.op("RESHAPE", out.op("TRANSPOSE", view, [0, 2, 1, 3]), op.output.shape)


def separate_bias(out: Builder, op: Op) -> Tensor | None:
    """An integer bias is at the products' scale, which only a constant can be given."""
    bias = bias_of(op)
    return definitions.add_bias_afterwards(out, op) if bias and bias.data is None else None


def two_sided(out: Builder, op: Op) -> Tensor:
    """ELU and PRELU are a RELU, plus a function of the negative part."""
    x = op.operands[0]
    negative = out.op("MINIMUM", x, 0.0)
    if op.kind == "ELU":
        return out.op("ADD", out.op("RELU", x), out.op("SUB", out.op("EXP", negative), 1.0))
    return out.op("ADD", out.op("RELU", x), out.op("MUL", negative, op.operands[1]))


def square_the_difference(out: Builder, op: Op) -> Tensor:
    difference = out.op("SUB", *op.operands)
    return out.op("MUL", difference, difference)


ALWAYS: Mapping[str, Expansion] = justified(
    {
        "NEG": definitions.as_product,  # the int8 NEG ignores zero points
        "SQUARE": definitions.as_product,
        "SQRT": square_root,
        "LOG_SOFTMAX": definitions.log_softmax_by_sum,
        "SELECT": select_constant,
        "SELECT_V2": select_constant,
        "BROADCAST_TO": definitions.broadcast_as_tile,
        "CUMSUM": cumulative_sum,
        "MEAN": awkward_mean,
        "DEPTH_TO_SPACE": rearrange_blocks,
        "SPACE_TO_DEPTH": rearrange_blocks,
        **dict.fromkeys(WEIGHTED, separate_bias),
    }
)
FOR_INT16: Mapping[str, Expansion] = justified(
    {
        "SQUARED_DIFFERENCE": square_the_difference,
        "RELU_N1_TO_1": definitions.clamp_by_bounds,
        "RELU_0_TO_1": definitions.clamp_by_bounds,
        "HARD_SWISH": definitions.hard_swish_by_clamp,
        "ELU": two_sided,
        "PRELU": two_sided,
    }
)
