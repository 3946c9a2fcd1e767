"""Readies a float graph for integers. The rules here depend on the samples, or on neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from grammar.frozen import frozen
from lowering.graph.builder import Builder, Producers
from lowering.graph.definitions import below_peak, row_sum
from lowering.graph.edit import Expansion, expand_ops
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, COMPARISONS
from lowering.graph.rewriting.bounds import Analysis
from lowering.identities.graphs import justified
from lowering.quantize.grid import HUGE, Range, hull
from lowering.quantize.integers.identities import ALWAYS, FOR_INT16, by_logarithm
from lowering.quantize.integers.norms import evened, find_norm
from lowering.quantize.integers.operators import real_operands
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import work
from lowering.quantize.observing.statistics import Statistics, observe

LARGEST_MULTIPLIED_POWER = 8
# The int8 SOFTMAX counts in steps of 1/256, which leaves 32 of them for results below this.
FLAT_SOFTMAX = 1 / 8
# The int8 comparisons are exact for scales from 1/256 to 1, so for values of about this size.
COMPARABLE = Range(1.0, 60.0)
# Below this share of its range, RSQRT's operand has too few int8 steps, or entries in its table.
WIDEST_SQUARES = 48
# The multiply-adds that choosing forms may take, once it has seen this many samples.
WORK, FEWEST_SAMPLES = 3e10, 16


@frozen
class Context:
    """`seen` covers the operands and results of the ops in `BY_RANGE`, and of norms.

    `dtypes` are the types that activations may get. Comparisons get the first.
    """

    dtypes: Sequence[str]
    seen: Mapping[Tensor, Statistics]
    producers: Producers


def rewrite_for_integers(
    graph: Graph, dtypes: Sequence[str], samples: Samples, kept: Collection[Op]
) -> Graph:
    watched = [
        tensor
        for op in graph.ops
        if op.kind in BY_RANGE and op not in kept and real_operands(op)
        for tensor in (op.outputs if op.kind == "SOFTMAX" else op.operands)
    ]
    producers = Producers(graph.ops)
    norms = (find_norm(op, producers) for op in graph.ops if op.kind in ("MUL", "DIV"))
    watched += [tensor for norm in norms if norm for tensor in (norm.x, norm.total)]
    context = Context(
        dtypes, observe(graph, watched, _enough(graph, producers, samples)), producers
    )
    rules: dict[str, Expansion] = {
        **{kind: partial(rule, context=context) for kind, rule in IN_CONTEXT.items()},
        **ALWAYS,
        **(FOR_INT16 if "int16" in dtypes else {}),
    }

    def apply(builder: Builder, op: Op) -> Tensor | Sequence[Tensor] | None:
        is_float32 = {tensor.dtype for tensor in real_operands(op)} == {"float32"}
        return rules[op.kind](builder, op) if op.kind in rules and is_float32 else None

    return expand_ops(graph, apply, kept)


def _enough(graph: Graph, producers: Producers, samples: Samples) -> Samples:
    """A sign that the graph does not prove must hold on every sample. The rest only picks forms."""
    bounds = Analysis(producers, assume_finite=False)
    signed = (op.operands[op.kind == "DIV"] for op in graph.ops if op.kind in ("DIV", "POW"))
    if not all(bounds.of(tensor).low > 0 for tensor in signed):
        return samples
    return samples.at_most(max(FEWEST_SAMPLES, int(WORK / max(work(graph), 1))))


def _reciprocal(out: Builder, positive: Tensor) -> Tensor:
    root = out.op("RSQRT", positive)
    return out.op("MUL", root, root)


def calibrated_range(context: Context, tensor: Tensor) -> Range:
    """The values that the user's samples give it. A quantized model holds only for those."""
    return context.seen[tensor].seen


def divide(out: Builder, op: Op, context: Context) -> Tensor | None:
    """a / d == a * rsqrt(d)², when d > 0. A norm may have a better form."""
    if (norm := steady_norm(out, op, context)) is not None:
        return norm
    dividend, divisor = op.operands
    seen, root = calibrated_range(context, divisor), context.producers.plain_source(divisor, "SQRT")
    if divisor.data is not None and (abs(divisor.data) >= 1 / HUGE).all():
        inverse = out.constant(1 / divisor.data)
    elif root and seen.low > 0:
        inverse = out.reshape(out.op("RSQRT", root.operands[0]), divisor.shape)
    elif seen.low > 0:
        inverse = _reciprocal(out, divisor)
    elif seen.high < 0:
        inverse = out.op("MUL", _reciprocal(out, out.op("MUL", divisor, -1.0)), -1.0)
    else:
        return None
    is_one = dividend.data is not None and dividend.size == 1 and dividend.data.item() == 1
    if is_one and op.activation == "NONE":
        return inverse
    return out.op("MUL", dividend, inverse, fused_activation_function=op.activation)


def steady_norm(out: Builder, op: Op, context: Context) -> Tensor | None:
    """A norm whose rows differ too much in size for one grid of squares."""
    norm = find_norm(op, context.producers)
    if norm is None:
        return None
    seen = calibrated_range(context, norm.total)
    if not WIDEST_SQUARES * seen.low < seen.high < HUGE:
        return None
    dtype = "int16" if "int16" in context.dtypes else "int8"
    return evened(out, norm, seen.low, calibrated_range(context, norm.x).reach, dtype)


def power(out: Builder, op: Op, context: Context) -> Tensor | None:
    """x^n is a product for a small whole n, and x^y == exp(y * log x) when x > 0."""
    base, exponent = op.operands
    fixed = exponent.data.item() if exponent.data is not None and exponent.size == 1 else 0
    if fixed in range(1, LARGEST_MULTIPLIED_POWER + 1) and base.shape == op.output.shape:
        result = base
        for bit in f"{int(fixed):b}"[1:]:  # square and multiply
            result = out.op("MUL", result, result)
            result = out.op("MUL", result, base) if bit == "1" else result
        return result
    lowest = calibrated_range(context, base).low
    if lowest > 0 or (lowest == 0 and fixed > 0):
        return by_logarithm(out, base, exponent)
    return None


def softplus(out: Builder, op: Op, context: Context) -> Tensor | None:
    """log(1 + e^x) == relu(x) + log(1 + e^-|x|), whose power no longer outgrows every grid."""
    total = context.producers.made_by(op.operands[0], "ADD")
    if total is None or total.activation != "NONE":
        return None
    one, term = sorted(total.operands, key=lambda tensor: tensor.data is None)
    growth = context.producers.made_by(term, "EXP")
    if growth is None or one.data is None or (one.data != 1).any():
        return None
    x = growth.operands[0]
    decay = out.op("EXP", out.op("MUL", out.op("ABS", x), -1.0))
    return out.op("ADD", out.op("RELU", x), out.op("LOG", out.op("ADD", decay, one)))


def flat_softmax(out: Builder, op: Op, context: Context) -> Tensor | None:
    """Written out, so that its small results get a grid of their own."""
    if "int8" not in context.dtypes or context.seen[op.output].seen.high >= FLAT_SOFTMAX:
        return None
    logits, beta = op.operands[0], op.options["beta"]
    powers = out.op(
        "EXP", below_peak(out, logits if beta == 1 else out.op("MUL", logits, float(beta)))
    )
    return out.op("MUL", powers, _reciprocal(out, row_sum(out, powers)))


def compare(out: Builder, op: Op, context: Context) -> Tensor | None:
    """a > b is b < a, which int16 has; and a < b is k * a < k * b, for a scale that int8 takes."""
    if context.dtypes[0] == "int16":
        mirrored = {"GREATER": "LESS", "LESS_EQUAL": "GREATER_EQUAL"}.get(op.kind)
        return out.op(mirrored, *reversed(op.operands)) if mirrored else None
    reach = hull(context.seen[tensor].ordinary for tensor in op.operands).with_zero().reach
    if reach == 0 or COMPARABLE.low <= reach <= COMPARABLE.high:
        return None
    factor = 2.0 ** math.floor(math.log2(COMPARABLE.high / 2 / reach))
    return out.op(op.kind, *(out.op("MUL", tensor, factor) for tensor in op.operands))


def near_extreme(out: Builder, op: Op, context: Context) -> Tensor | None:
    """ARG_MAX takes only int8, so it is given just the int16 steps nearest to the winner."""
    x, axis = op.operands
    window = context.seen[x].ordinary.with_zero().width / 256
    if context.dtypes[0] != "int16" or not window:
        return None
    if op.kind == "ARG_MAX":
        behind = out.op("SUB", x, out.op("REDUCE_MAX", x, axis, keep_dims=True))
    else:
        behind = out.op("SUB", out.op("REDUCE_MIN", x, axis, keep_dims=True), x)
    return out.op("ARG_MAX", out.op("MAXIMUM", behind, -window), axis, dtype=op.output.dtype)


BY_RANGE: Mapping[str, Callable[..., Tensor | None]] = justified(
    {
        "DIV": divide,
        "POW": power,
        "SOFTMAX": flat_softmax,
        **dict.fromkeys(COMPARISONS, compare),
        **dict.fromkeys(ARG_REDUCTIONS, near_extreme),
    }
)
IN_CONTEXT = justified({**BY_RANGE, "LOG": softplus, "MUL": steady_norm})
