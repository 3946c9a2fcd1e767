"""A softmax that was computed in steps: a maximum, a sum of powers, and a division."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from lowering.fuse.queries import (
    PREFERRED_RANK,
    count_readers,
    float_source,
    is_plain_float,
    is_rounded,
    multiplies_exactly,
    scalar,
    split_constant,
)
from lowering.fuse.rules.affine import is_mild, scaling_of
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.jumps import BLURS, is_jump
from lowering.graph.rewriting.runs import Runs, extents_of, reduced_runs, repeated_runs, runs_along

# How many products may lie between the powers and their division.
MOST_PRODUCTS = 3


@rule("DIV", "MUL")
def join_softmax(graph: Editor, op: Op) -> Tensor | None:
    """exp(x) / sum(exp(x)) == softmax(x), also where the powers are first multiplied by V."""
    for dividend, divisor, rows in _quotients(graph, op):
        total = _sum_of_powers(graph, divisor)
        if not total or count_readers(graph, graph.before_reshapes(total.operands[0])) != 2:
            continue
        if is_tested_for_nan(graph, op.output):
            return None
        if result := _divided(graph, dividend, rows, total, MOST_PRODUCTS):
            return graph.reshape(result, op.output.shape)
    return None


@rule("SUB")
def join_log_softmax(graph: Editor, op: Op) -> Tensor | None:
    """x - log(sum(exp(x))) == x - (m + log(sum(exp(x - m)))) == log_softmax(x)"""
    x, subtrahend = op.operands
    if not is_plain_float(op) or x.size != op.output.size:
        return None
    rows = repeated_runs(subtrahend.shape, op.output.shape)
    for term, shift in _terms(graph, subtrahend):
        log = float_source(graph, term, "LOG", private=True)
        total = _sum_of_powers(graph, log.operands[0]) if log else None
        if not total or reduced_runs(total) != rows:
            continue
        powers = float_source(graph, total.operands[0], "EXP", private=True)
        if not powers:
            continue
        exponent = powers.operands[0]
        found = _difference(graph, exponent, rows) if shift else [exponent]
        if _are_same(graph, found, [x, shift] if shift else [x]):
            graph.credit(total)
            return graph.reshape(_normalize(graph, "LOG_SOFTMAX", exponent, rows), op.output.shape)
    return None


@rule("EXP")
def undo_the_logarithm(graph: Editor, op: Op) -> Tensor | None:
    """exp(log_softmax(x)) == softmax(x)"""
    if not (log := float_source(graph, op.operands[0], "LOG_SOFTMAX", private=True)):
        return None
    graph.credit(log)
    return graph.reshape(graph.op("SOFTMAX", log.operands[0]), op.output.shape)


@rule("SOFTMAX")
def scale_the_logits(graph: Editor, op: Op) -> Tensor | None:
    """softmax(x, beta) == softmax(x * beta), which XNNPACK takes."""
    x, beta = op.operands[0], op.options["beta"]
    if beta == 1 or not is_plain_float(op) or not is_mild(beta):
        return None
    if not can_scale_first(graph, x, beta):
        return None
    return graph.remake(op, [graph.op("MUL", x, float(beta))], beta=1.0)


def is_tested_for_nan(graph: Editor, tensor: Tensor) -> bool:
    """Far below the seed of their maximum, the pieces give 0 / 0 where the op gives numbers."""
    reached = graph.readers(tensor) if graph.feeds_a_jump(tensor) else []
    for op in reached:  # grows as the search goes on
        reads_bits = op.kind == "BITCAST" and op.output.dtype in ("int32", "uint32")
        if reads_bits or (op.kind in ("EQUAL", "NOT_EQUAL") and len(set(op.operands)) == 1):
            return True
        if op.kind not in BLURS and not is_jump(op):
            reached.extend(set(graph.readers(op.output)).difference(reached))
    return False


def _quotients(graph: Editor, op: Op) -> Iterator[tuple[Tensor, Tensor, Runs]]:
    """Each reading of `op` as a / b or a * (1 / b), with the rows of a that share one b."""
    if not is_plain_float(op):
        return
    for x, other in [op.operands] if op.kind == "DIV" else [op.operands, op.operands[::-1]]:
        if x.size != op.output.size:
            continue
        rows = repeated_runs(other.shape, op.output.shape)
        inverse = float_source(graph, other, "DIV", private=True)
        if op.kind == "DIV":
            yield x, other, rows
        elif inverse and scalar(inverse.operands[0]) == 1:
            yield x, inverse.operands[1], rows


def _terms(graph: Editor, tensor: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    """Each reading of `tensor` as a term, and perhaps another of its size that is added to it."""
    add = float_source(graph, tensor, "ADD", private=True)
    if not add or any(term.size != tensor.size for term in add.operands):
        return [(tensor, None)]
    first, second = add.operands
    return [(first, second), (second, first)]


def _sum_of_powers(graph: Editor, tensor: Tensor) -> Op | None:
    total = float_source(graph, tensor, "SUM", private=True)
    if not total or not float_source(graph, total.operands[0], "EXP"):
        return None
    is_reducing = 0 < total.output.size < total.operands[0].size
    return total if is_reducing and len(reduced_runs(total)) <= PREFERRED_RANK else None


def _divided(graph: Editor, x: Tensor, rows: Runs, total: Op, products: int) -> Tensor | None:
    """x with its rows divided by `total`, if x is the powers that it sums or is linear in them."""
    powers = float_source(graph, total.operands[0], "EXP")
    if powers and graph.before_reshapes(x) is powers.output:
        if rows != reduced_runs(total):
            return None
        graph.credit(total)
        return graph.reshape(_normalize(graph, "SOFTMAX", powers.operands[0], rows), x.shape)
    product = float_source(graph, x, "MUL", "BATCH_MATMUL", "FULLY_CONNECTED", private=True)
    if not product or not products:
        return None
    for side, factor in enumerate(product.operands[:2]):
        own = _rows_of_factor(product, side, rows)
        if own and (divided := _divided(graph, factor, own, total, products - 1)):
            inputs = [*product.inputs[:side], divided, *product.inputs[side + 1 :]]
            return graph.reshape(graph.remake(product, inputs), x.shape)
    return None


def _rows_of_factor(product: Op, side: int, rows: Runs) -> Runs | None:
    """The rows of one factor, if dividing each of them divides one of the product's `rows`."""
    factor, shape = product.operands[side], product.output.shape
    if product.kind == "MUL":
        return rows if factor.size == product.output.size else None
    if product.kind == "FULLY_CONNECTED":
        has_bias = any(bias.data is None or bias.data.any() for bias in product.operands[2:])
        if side or has_bias or rows != runs_along(shape, [-1]):
            return None
        inner = product.operands[1].shape[-1]
        return runs_along((factor.size // inner, inner), [-1])
    is_last_summed = product.options["adj_y"] if side else not product.options["adj_x"]
    if rows != runs_along(shape, [-2 if side else -1]):
        return None
    return runs_along(factor.shape, [-1 if is_last_summed else -2])


def _difference(graph: Editor, tensor: Tensor, rows: Runs) -> list[Tensor]:
    """[x, m] if `tensor` is x - m with one m for each row, or else nothing."""
    sub = float_source(graph, tensor, "SUB")
    if not sub or sub.operands[0].size != tensor.size:
        return []
    is_per_row = repeated_runs(sub.operands[1].shape, sub.output.shape) == rows
    return list(sub.operands) if is_per_row else []


def _are_same(graph: Editor, first: list[Tensor], second: list[Tensor]) -> bool:
    return [*map(graph.before_reshapes, first)] == [*map(graph.before_reshapes, second)]


def _unshifted(graph: Editor, logits: Tensor, rows: Runs) -> tuple[Tensor, float]:
    """x and s for s * (x - max(x)), since the op takes the maximum away by itself.

    Any other shift stays: a large one rounds the logits, and the kernel's result shows that.
    """
    shifted, scale = scaling_of(graph, logits, private=False)
    if scale <= 0 or not is_mild(scale) or not (parts := _difference(graph, shifted, rows)):
        return logits, 1.0
    x, shift = parts
    return (x, scale) if _is_maximum(graph, shift, x, rows) else (logits, 1.0)


def can_scale_first(graph: Editor, x: Tensor, scale: float) -> bool:
    """x - max(x) is exact where x is large, and s * x is not. A lowest float must not overflow."""
    if graph.promises.quantized or (scale <= 1 and multiplies_exactly(scale)):
        return True
    return is_rounded(graph, x)


def _is_maximum(graph: Editor, shift: Tensor, x: Tensor, rows: Runs) -> bool:
    """Whether `shift` is the maximum of each row of x, perhaps taken before x was scaled."""
    shift, scale = scaling_of(graph, shift, private=False)
    if scale != 1:
        x, own = scaling_of(graph, x, private=False)
        if scale <= 0 or own != scale:
            return False
    if (floor := float_source(graph, shift, "MAXIMUM")) and (seeded := split_constant(floor)):
        shift = seeded[0]  # the constant is what the kernel's running maximum starts from
    peak = float_source(graph, shift, "REDUCE_MAX")
    return bool(peak and reduced_runs(peak) == rows and _are_same(graph, [peak.operands[0]], [x]))


def _normalize(graph: Editor, kind: str, logits: Tensor, rows: Runs) -> Tensor:
    """The op works along the last axis, so other rows are transposed there and back."""
    x, scale = _unshifted(graph, logits, rows)
    options: dict[str, Any] = {"beta": scale} if kind == "SOFTMAX" else {}
    if scale != 1 and not options:
        x = graph.op("MUL", x, scale) if can_scale_first(graph, x, scale) else logits
    length = math.prod(extent for extent, is_along in rows if is_along)
    if rows[-1] == (length, True):
        shape = x.shape if x.shape[-1] == length else (x.size // length, length)
        return graph.op(kind, graph.reshape(x, shape), **options)
    order = sorted(range(len(rows)), key=lambda axis: rows[axis][1])
    moved = graph.op("TRANSPOSE", graph.reshape(x, extents_of(rows)), order)
    kept = extents_of(run for run in rows if not run[1])
    result = graph.reshape(
        graph.op(kind, graph.reshape(moved, (*kept, length)), **options), moved.shape
    )
    return graph.op("TRANSPOSE", result, [order.index(axis) for axis in range(len(rows))])


RULES = (join_softmax, join_log_softmax, undo_the_logarithm, scale_the_logits)
