"""Rearranges what would leave the range of f16, which ends at 65,504, while its result would not.

    rsqrt(mean(x²) + ε) * x     u = x / max|x|, and then the norm of u
    sum(x) * c                  mean(x) * (c n)
    (q @ k) * c                 (q * c) @ k
    softmax(x + mask)           a mask of -1e9 is -60,000, and a masked logit -30,000
    sin(position * frequency)   a row of a table, since f16 cannot hold a large angle exactly

All but the mask are identities, to rounding. The mask needs logits that are above -30,000.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from lowering.devices.rewrites.tidying import rebuilt
from lowering.graph.builder import Builder
from lowering.graph.edit import part
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.rewriting.norms import averaged, squared, squares_in, with_number

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
MASK, MASKED_LOGIT = -60000.0, -30000.0
MOST_TABULATED = 1 << 20


def within_half(graph: Graph, bounds: Mapping[str, int]) -> Graph:
    """`bounds` has the largest value of each dynamic input."""
    positions = {graph.inputs[key]: most for key, most in bounds.items()}
    return rebuilt(graph, [*REWRITES, partial(tabulate_angles, positions=positions)])


def centre_before_squaring(out: Builder, op: Op) -> Tensor | None:
    """mean(x²) - mean(x)² == mean((x - mean(x))²), which loses nothing to cancellation."""
    if op.kind != "SUB" or op.activation not in ("NONE", "RELU"):
        return None
    squares, mean = squares_in(out, op.operands[0]), squared(out, op.operands[1])
    if not (squares and mean) or out.producer(op.operands[0]) is not squares.reduction:
        return None
    x = out.reshape(squares.x, squares.shape)
    if squares.reduction.kind != "MEAN" or averaged(out, mean, x) != squares.axes:
        return None
    if not op.operands[0].shape == op.operands[1].shape == mean.shape:
        return None
    centred = out.op("SUB", x, mean)
    return out.op("MEAN", out.op("MUL", centred, centred), squares.axes, keep_dims=True)


def scale_before_squaring(out: Builder, op: Op) -> Tensor | None:
    """sqrt(Σx² + ε) == m * sqrt(Σ(x/m)² + ε/m²), where m is the largest of |x| and √ε."""
    if op.kind not in ("SQRT", "RSQRT") or not (squares := squares_in(out, op.operands[0])):
        return None
    x, least = (
        out.reshape(squares.x, squares.shape),
        max(math.sqrt(squares.epsilon), SMALLEST_NORMAL),
    )
    peak = out.op("REDUCE_MAX", out.op("ABS", x), squares.axes, keep_dims=True)
    size = out.op("MAXIMUM", peak, [least])
    total = _square(out, out.op("DIV", x, size))
    total = out.op(squares.reduction.kind, total, squares.axes, keep_dims=True)
    total = _times(out, total, squares.factor)
    if squares.epsilon:
        share = _square(out, out.op("DIV", [least], size))
        total = out.op("ADD", total, _times(out, share, squares.epsilon / least**2))
    return out.op("MUL" if op.kind == "SQRT" else "DIV", out.op(op.kind, total), size)


def divide_before_scaling(out: Builder, op: Op) -> Tensor | None:
    """x * (r / m) == (x / m) * r, where the norm has x / m already, and r / m may underflow."""
    for x, factor in (op.operands, op.operands[::-1]) if op.kind == "MUL" else ():
        quotient = _plain(out, factor, "DIV")
        if quotient and _plain(out, quotient.operands[0], "RSQRT"):
            root, size = quotient.operands
            if _is_size_of(out, size, x):
                return out.copy(op, [out.op("DIV", x, size), root])[0]
    return None


def _is_size_of(out: Builder, size: Tensor, x: Tensor) -> bool:
    for kind in "MAXIMUM", "REDUCE_MAX", "ABS":
        if (op := _plain(out, size, kind)) is None:
            return False
        size = op.operands[0]
    return size is x


def _plain(out: Builder, tensor: Tensor, *kinds: str) -> Op | None:
    """The op on floats, with no activation, that made `tensor` in its own shape."""
    op = out.made_by(tensor, *kinds)
    return op if op and op.activation == "NONE" and tensor.dtype == "float32" else None


def _square(out: Builder, x: Tensor) -> Tensor:
    return out.op("MUL", x, x)


def _times(out: Builder, x: Tensor, factor: float) -> Tensor:
    return x if np.float32(factor) == 1 else out.op("MUL", x, [factor])


def _shrinking(op: Op) -> tuple[Tensor, float] | None:
    """The operand and the factor, if the op makes it smaller by a constant."""
    found = with_number(op) if op.kind in ("MUL", "DIV") and op.activation == "NONE" else None
    if found and op.kind == "DIV":
        found = (found[0], 1 / found[1]) if found[1] and found[0] is op.operands[0] else None
    return found if found and 0 < abs(found[1]) < 1 else None


def average_before_scaling(out: Builder, op: Op) -> Tensor | None:
    """sum(x) * c == mean(x) * (c n)."""
    x, factor = _shrinking(op) or (op.output, 1.0)
    if (total := out.plain_source(x, "SUM")) is None:
        return None
    factor *= total.operands[0].size // x.size
    mean = out.op("MEAN", *total.operands, **total.options)
    return _times(out, mean, factor) if SMALLEST_NORMAL < abs(factor) < LARGEST else None


def scale_before_multiplying(out: Builder, op: Op) -> Tensor | None:
    """(a @ b) * c == (a * c) @ b, where c may also be a softmax's beta."""
    is_tempered = op.kind == "SOFTMAX" and 0 < op.options["beta"] < 1
    found = (op.operands[0], op.options["beta"]) if is_tempered else _shrinking(op)
    x, factor = found or (op.output, 1.0)
    product = out.plain_source(x, "BATCH_MATMUL")
    if product is None or abs(factor) < 2.0**-8 or product.operands[1].dtype != "float32":
        return None
    left, right = product.operands
    if left.size <= right.size:
        scaled = out.copy(product, [_times(out, left, factor), right])[0]
    else:
        scaled = out.copy(product, [left, _times(out, right, factor)])[0]
    return out.op("SOFTMAX", out.reshape(scaled, x.shape)) if is_tempered else scaled


def split_large_factor(out: Builder, op: Op) -> Tensor | None:
    """x * c is x times several factors in range, so that 0 * -1e9 is not 0 * -infinity."""
    x, factor = (with_number(op) if op.kind == "MUL" else None) or (op.output, 1.0)
    if x.dtype != "float32" or not LARGEST < abs(factor) < math.inf:
        return None
    while abs(factor) > LARGEST:
        x, factor = out.op("MUL", x, [2.0**15]), factor / 2.0**15
    return out.op("MUL", x, [factor], fused_activation_function=op.activation)


def narrow_the_mask(out: Builder, op: Op) -> Tensor | None:
    """A masked logit has no share either way, and a row of only those is uniform either way."""
    if op.kind != "SOFTMAX" or op.options["beta"] != 1:
        return None
    logits = _narrowed(out, op.operands[0])
    return logits and out.op("SOFTMAX", out.op("MAXIMUM", logits, [MASKED_LOGIT]))


def _narrowed(out: Builder, x: Tensor, depth: int = 5) -> Tensor | None:
    """`x` with its finite masks in range, or None if it shows none."""
    if x.data is not None:
        is_mask = (x.data < -LARGEST) & np.isfinite(x.data)
        return out.constant(np.where(is_mask, np.float32(MASK), x.data)) if is_mask.any() else None
    op = _plain(out, x, "ADD", "SELECT", "SELECT_V2", "RESHAPE", "MUL")
    if op is None or not depth:
        return None
    if op.kind == "MUL":  # by a factor that was split
        inner = with_number(_plain(out, (with_number(op) or (x,))[0], "MUL"))
        return x if inner and inner[1] == 2.0**15 else None
    parts = [_narrowed(out, t, depth - 1) if t.dtype == "float32" else None for t in op.operands]
    operands = [new or old for new, old in zip(parts, op.operands, strict=True)]
    return out.copy(op, operands)[0] if any(parts) else None


def tabulate_angles(out: Builder, op: Op, positions: Mapping[Tensor, int]) -> Tensor | None:
    """A sine or cosine that depends only on a bounded position is worked out for each position."""
    if op.kind not in ("SIN", "COS") or op.output.dtype != "float32":
        return None
    whole = part([*out.finish({}, {"angles": op.operands[0]}).ops, op], op.outputs)
    position = whole.inputs["in0"] if len(whole.inputs) == 1 else op.output
    count = positions.get(position, MOST_TABULATED) + 1
    if position.size > 1 or count * op.output.size > MOST_TABULATED:
        return None
    table = np.stack(
        [evaluate(whole, {"in0": np.array(at)})["out0"].ravel() for at in range(count)]
    )
    return out.op("GATHER", table, out.reshape(position, (1,)))


REWRITES = (
    *(centre_before_squaring, scale_before_squaring, divide_before_scaling),
    *(average_before_scaling, scale_before_multiplying, split_large_factor, narrow_the_mask),
)
