"""A softmax in steps that guards against a row of masked scores, by testing its sum of powers.

The test is moved to the row's maximum, which leaves the powers and their sum to become SOFTMAX:

    select(sum(exp(x - max(seed, max(x)))) > 0, powers / sum, 0)
    select(max(x) >= seed, softmax(x), 0)
"""

from __future__ import annotations

import numpy as np

from lowering.fuse.queries import float_source, is_plain_float, scalar, split_constant
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import COMPARISONS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.runs import reduced_runs, repeated_runs
from lowering.graph.table import OPERATIONS

# The float next below a seed this low is so far from it that its power is zero.
HIGHEST_SEED = -1e10


def seeded_peak(graph: Editor, total: Tensor) -> tuple[Tensor, float] | None:
    """max(x) and the seed, if `total` is the sum above. It is then zero, or at least 1."""
    summed = float_source(graph, total, "SUM")
    powers = summed and float_source(graph, summed.operands[0], "EXP")
    shifted = powers and float_source(graph, powers.operands[0], "SUB")
    floor = shifted and float_source(graph, shifted.operands[1], "MAXIMUM")
    if not summed or not shifted or not floor or not (split := split_constant(floor)):
        return None
    (x, shift), peak = shifted.operands, float_source(graph, split[0], "REDUCE_MAX")
    if not peak or split[1].size != 1 or not -np.inf < split[1].item() <= HIGHEST_SEED:
        return None
    rows = repeated_runs(shift.shape, shifted.output.shape)
    is_own = graph.before_reshapes(peak.operands[0]) is graph.before_reshapes(x)
    is_aligned = reduced_runs(summed) == rows == reduced_runs(peak)
    return (peak.output, split[1].item()) if is_own and is_aligned else None


@rule(*COMPARISONS)
def compare_the_peak(graph: Editor, op: Op) -> Tensor | None:
    """sum > 0 == max(x) >= seed"""
    total, other = sorted(op.operands, key=lambda tensor: tensor.data is not None)
    limit = scalar(other)
    if limit is None or not 0 <= limit < 1 or not (found := seeded_peak(graph, total)):
        return None
    operands = [np.array([0, 1]) if tensor is total else limit for tensor in op.operands]
    if_empty, otherwise = OPERATIONS[op.kind].reference(op, *operands)
    if if_empty == otherwise:
        return None
    return graph.reshape(graph.op("LESS" if if_empty else "GREATER_EQUAL", *found), op.output.shape)


@rule("MUL")
def guard_the_quotient(graph: Editor, op: Op) -> Tensor | None:
    """powers * select(c, 1 / sum, 0) == select(c, powers / sum, 0), as no power is infinite."""
    for x, factor in (op.operands, op.operands[::-1]) if is_plain_float(op) else ():
        select = float_source(graph, factor, "SELECT_V2", private=True)
        if not select or not float_source(graph, x, "EXP") or x.shape != op.output.shape:
            continue
        condition, *sides = select.operands
        zero, chosen = sorted(sides, key=lambda tensor: tensor.data is None)
        inverse = float_source(graph, chosen, "DIV", private=True)
        if not inverse or (scalar(zero), scalar(inverse.operands[0])) != (0, 1):
            continue
        total = inverse.operands[1]
        if condition.size == total.size == factor.size and _is_sum_of(graph, total, x):
            quotient = graph.op("DIV", x, graph.reshape(total, factor.shape))
            sides = [zero if side is zero else quotient for side in sides]
            return graph.remake(select, [graph.reshape(condition, factor.shape), *sides])
    return None


def _is_sum_of(graph: Editor, total: Tensor, powers: Tensor) -> bool:
    summed = float_source(graph, total, "SUM")
    if not summed or not seeded_peak(graph, total):
        return False
    return graph.before_reshapes(summed.operands[0]) is graph.before_reshapes(powers)


RULES = (compare_the_peak, guard_the_quotient)
