"""Float identities that trade an op for ones with integer kernels, in LiteRT and on Ethos-U."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, COMPARISONS, WEIGHTED, bias_position
from lowering.graph.operation import CLAMPS, NO_ACTIVATION
from lowering.quantize.edit import replace_ops
from lowering.quantize.grid import HUGE, Range, hull
from lowering.quantize.observe import Statistics, observe
from lowering.quantize.operators import bias_of, real_operands
from lowering.quantize.samples import Feeds

LARGEST_MULTIPLIED_POWER = 8
LONGEST_CUMSUM = 1024
# Vela's limit on an axis of MEAN.
LONGEST_MEAN = 4095
# The int8 SOFTMAX counts in steps of 1/256, which leaves 32 of them for results below this.
FLAT_SOFTMAX = 1 / 8
# The int8 comparisons are exact for scales from 1/256 to 1, so for values of about this size.
COMPARABLE = Range(1.0, 60.0)


@dataclass(frozen=True, slots=True)
class Context:
    """`seen` covers the operands and results of the ops in `BY_RANGE`."""

    dtype: str
    seen: Mapping[Tensor, Statistics]
    producers: Mapping[Tensor, Op]


Rule = Callable[[Builder, Op, Context], Tensor | None]


def rewrite_for_integers(
    graph: Graph, dtype: str, samples: Iterable[Feeds], kept: Collection[Op]
) -> Graph:
    watched = [
        tensor
        for op in graph.ops
        if op.kind in BY_RANGE and op not in kept and real_operands(op)
        for tensor in (*op.operands, op.output)
    ]
    context = Context(dtype, observe(graph, watched, samples), graph.producers())
    rules = {**BY_RANGE, **BY_KIND, **(FOR_INT16 if dtype == "int16" else {})}

    def apply(builder: Builder, op: Op) -> Tensor | None:
        reals = real_operands(op)
        if op.kind in rules and reals and all(tensor.dtype == "float32" for tensor in reals):
            return rules[op.kind](builder, op, context)
        return None

    return replace_ops(graph, apply, kept)


def _reciprocal(b: Builder, positive: Tensor) -> Tensor:
    root = b.op("RSQRT", positive)
    return b.op("MUL", root, root)


def divide(b: Builder, op: Op, context: Context) -> Tensor | None:
    """a / d == a * rsqrt(d)², when d > 0."""
    dividend, divisor = op.operands
    seen = context.seen[divisor].seen
    if divisor.data is not None and divisor.data.all():
        inverse = b.constant(1 / divisor.data)
    elif seen.low > 0:
        inverse = _reciprocal(b, divisor)
    elif seen.high < 0:
        inverse = b.op("MUL", _reciprocal(b, b.op("MUL", divisor, -1.0)), -1.0)
    else:
        return None
    return b.op("MUL", dividend, inverse, fused_activation_function=op.activation)


def _by_logarithm(b: Builder, base: Tensor, exponent: Tensor | float) -> Tensor:
    return b.op("EXP", b.op("MUL", b.op("LOG", base), exponent))


def power(b: Builder, op: Op, context: Context) -> Tensor | None:
    """x^n is a product for a small whole n, and x^y == exp(y * log x) when x > 0."""
    base, exponent = op.operands
    fixed = exponent.data.item() if exponent.data is not None and exponent.size == 1 else 0
    if fixed in range(1, LARGEST_MULTIPLIED_POWER + 1) and base.shape == op.output.shape:
        result = base
        for bit in f"{int(fixed):b}"[1:]:
            result = b.op("MUL", result, result)
            result = b.op("MUL", result, base) if bit == "1" else result
        return result
    lowest = context.seen[base].seen.low
    if lowest > 0 or (lowest == 0 and fixed > 0):
        return _by_logarithm(b, base, exponent)
    return None


def square_root(b: Builder, op: Op, _: Context) -> Tensor:
    """Through the logarithm, which stays accurate near zero where x * rsqrt(x) does not."""
    return _by_logarithm(b, op.operands[0], 0.5)


def softplus(b: Builder, op: Op, context: Context) -> Tensor | None:
    """log(1 + e^x) == relu(x) + log(1 + e^-|x|), whose power no longer outgrows every grid."""
    total = context.producers.get(op.operands[0])
    if total is None or total.kind != "ADD" or total.activation != "NONE":
        return None
    one, term = sorted(total.operands, key=lambda tensor: tensor.data is None)
    growth = context.producers.get(term)
    if growth is None or growth.kind != "EXP" or one.data is None or (one.data != 1).any():
        return None
    x = growth.operands[0]
    decay = b.op("EXP", b.op("MUL", b.op("ABS", x), -1.0))
    return b.op("ADD", b.op("RELU", x), b.op("LOG", b.op("ADD", decay, one)))


def flat_softmax(b: Builder, op: Op, context: Context) -> Tensor | None:
    """Written out, so that its small results get a grid of their own."""
    if context.dtype != "int8" or context.seen[op.output].seen.high >= FLAT_SOFTMAX:
        return None
    logits, beta = op.operands[0], op.options.get("beta", 1.0)
    powers = b.op("EXP", _below_peak(b, logits if beta == 1 else b.op("MUL", logits, float(beta))))
    return b.op("MUL", powers, _reciprocal(b, _row_sum(b, powers)))


def log_softmax(b: Builder, op: Op, _: Context) -> Tensor:
    shifted = _below_peak(b, op.operands[0])
    return b.op("SUB", shifted, b.op("LOG", _row_sum(b, b.op("EXP", shifted))))


def _below_peak(b: Builder, x: Tensor) -> Tensor:
    return b.op("SUB", x, b.op("REDUCE_MAX", x, [x.rank - 1], keep_dims=True))


def _row_sum(b: Builder, x: Tensor) -> Tensor:
    return b.op("SUM", x, [x.rank - 1], keep_dims=True)


def compare(b: Builder, op: Op, context: Context) -> Tensor | None:
    """a > b is b < a, which int16 has; and a < b is k * a < k * b, for a scale that int8 takes."""
    if context.dtype == "int16":
        mirrored = {"GREATER": "LESS", "LESS_EQUAL": "GREATER_EQUAL"}.get(op.kind)
        return b.op(mirrored, *reversed(op.operands)) if mirrored else None
    reach = hull(context.seen[tensor].ordinary for tensor in op.operands).with_zero().reach
    if reach == 0 or COMPARABLE.low <= reach <= COMPARABLE.high:
        return None
    factor = 2.0 ** math.floor(math.log2(COMPARABLE.high / 2 / reach))
    return b.op(op.kind, *(b.op("MUL", tensor, factor) for tensor in op.operands))


def near_extreme(b: Builder, op: Op, context: Context) -> Tensor | None:
    """ARG_MAX takes only int8, so it is given just the int16 steps nearest to the winner."""
    x, axis = op.operands
    window = context.seen[x].ordinary.with_zero().width / 256
    if context.dtype != "int16" or not window:
        return None
    if op.kind == "ARG_MAX":
        behind = b.op("SUB", x, b.op("REDUCE_MAX", x, axis, keep_dims=True))
    else:
        behind = b.op("SUB", b.op("REDUCE_MIN", x, axis, keep_dims=True), x)
    return b.op("ARG_MAX", b.op("MAXIMUM", behind, -window), axis, dtype=op.output.dtype)


def select_constant(b: Builder, op: Op, _: Context) -> Tensor | None:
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
    result = b.op("MINIMUM", value, np.where(keeps, largest, fill.data))
    if fill.data.max() <= -HUGE:
        return result
    return b.op("MAXIMUM", result, np.where(keeps, -largest, fill.data))


def broadcast(b: Builder, op: Op, _: Context) -> Tensor:
    source, shape = op.operands[0], op.output.shape
    aligned = (1,) * (len(shape) - source.rank) + source.shape
    if aligned != source.shape:
        source = b.op("RESHAPE", source, aligned)
    return b.op("TILE", source, [new // old for new, old in zip(shape, aligned, strict=True)])


def cumulative_sum(b: Builder, op: Op, _: Context) -> Tensor | None:
    """A product with a triangle of ones."""
    source, axis = op.operands
    assert axis.data is not None
    order = list(range(source.rank))
    order[axis.data.item()], order[-1] = order[-1], order[axis.data.item()]
    length = source.shape[order[-1]]
    if length > LONGEST_CUMSUM:
        return None
    ones = np.tri(length, k=-1 if op.options.get("exclusive") else 0, dtype=np.float32)

    def swapped(x: Tensor) -> Tensor:
        return x if order == sorted(order) else b.op("TRANSPOSE", x, order)

    weights = np.ascontiguousarray(ones.T) if op.options.get("reverse") else ones
    zeros = np.zeros(length, np.float32)
    return swapped(b.op("FULLY_CONNECTED", swapped(source), weights, zeros, keep_num_dims=True))


def awkward_mean(b: Builder, op: Op, _: Context) -> Tensor | None:
    """A sum and a factor, in the shapes where Vela takes SUM but not MEAN."""
    source, axes = op.operands
    assert axes.data is not None
    reduced = [axis % source.rank for axis in axes.data.ravel().tolist()]
    is_batched = math.prod(source.shape[:-3]) > 1
    spans_depth = source.rank > 2 and source.rank - 1 in reduced and min(source.shape[-3:]) > 1
    if not (is_batched or spans_depth or any(source.shape[a] > LONGEST_MEAN for a in reduced)):
        return None
    return b.op("MUL", b.op("SUM", source, axes, **op.options), op.output.size / source.size)


def rearrange_blocks(b: Builder, op: Op, _: Context) -> Tensor:
    """DEPTH_TO_SPACE and its inverse swap two axes of a 4-D view."""
    source, block = op.operands[0], op.options["block_size"]
    deep = source if op.kind == "DEPTH_TO_SPACE" else op.output
    batch, height, width, depth = deep.shape
    middle = (width, block) if deep is source else (block, width)
    view = b.op("RESHAPE", source, [batch * height, *middle, depth // block])
    return b.op("RESHAPE", b.op("TRANSPOSE", view, [0, 2, 1, 3]), op.output.shape)


def separate_bias(b: Builder, op: Op, _: Context) -> Tensor | None:
    """An integer bias is at the products' scale, which only a constant can be given."""
    bias = bias_of(op)
    if bias is None or bias.data is not None:
        return None
    inputs = [*op.inputs[: bias_position(op)], np.zeros(bias.shape, np.float32)]
    (product,) = b.copy(op, inputs, **NO_ACTIVATION)
    return b.op("ADD", product, bias, fused_activation_function=op.activation)


def negate(b: Builder, op: Op, _: Context) -> Tensor:
    """The int8 NEG ignores zero points."""
    return b.op("MUL", op.operands[0], -1.0)


def square(b: Builder, op: Op, _: Context) -> Tensor:
    base = op.operands[0] if op.kind == "SQUARE" else b.op("SUB", *op.operands)
    return b.op("MUL", base, base)


def clamp(b: Builder, op: Op, _: Context) -> Tensor:
    low, high = CLAMPS[op.kind]
    return b.op("MINIMUM", b.op("MAXIMUM", op.operands[0], low), high)


def hard_swish(b: Builder, op: Op, _: Context) -> Tensor:
    x = op.operands[0]
    gate = b.op("ADD", x, 3.0, fused_activation_function="RELU6")
    return b.op("MUL", x, b.op("MUL", gate, 1 / 6))


def two_sided(b: Builder, op: Op, _: Context) -> Tensor:
    """ELU and PRELU are a RELU, plus a function of the negative part."""
    x = op.operands[0]
    negative = b.op("MINIMUM", x, 0.0)
    if op.kind == "ELU":
        return b.op("ADD", b.op("RELU", x), b.op("SUB", b.op("EXP", negative), 1.0))
    return b.op("ADD", b.op("RELU", x), b.op("MUL", negative, op.operands[1]))


BY_RANGE: Mapping[str, Rule] = {
    "DIV": divide,
    "POW": power,
    "SOFTMAX": flat_softmax,
    **dict.fromkeys(COMPARISONS, compare),
    **dict.fromkeys(ARG_REDUCTIONS, near_extreme),
}
BY_KIND: Mapping[str, Rule] = {
    "NEG": negate,
    "SQUARE": square,
    "SQRT": square_root,
    "LOG": softplus,
    "LOG_SOFTMAX": log_softmax,
    "SELECT": select_constant,
    "SELECT_V2": select_constant,
    "BROADCAST_TO": broadcast,
    "CUMSUM": cumulative_sum,
    "MEAN": awkward_mean,
    "DEPTH_TO_SPACE": rearrange_blocks,
    "SPACE_TO_DEPTH": rearrange_blocks,
    **dict.fromkeys(WEIGHTED, separate_bias),
}
FOR_INT16: Mapping[str, Rule] = {
    "SQUARED_DIFFERENCE": square,
    "RELU_N1_TO_1": clamp,
    "RELU_0_TO_1": clamp,
    "HARD_SWISH": hard_swish,
    "ELU": two_sided,
    "PRELU": two_sided,
}
