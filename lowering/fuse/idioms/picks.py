"""Shares of a softmax that a kernel works out again for some scores, or in another order.

In go the summed scores, and the scores that are divided by that sum. The ops between the two are
run on the numbers of the rows. If each score stays in its row, the same ops can pick its share:

    exp(reverse(x) - m) / sum(exp(x - m))   becomes   reverse(softmax(x))
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowering.fuse.idioms.powers import Powers
from lowering.fuse.masking import Mask
from lowering.fuse.queries import split_constant
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor
from lowering.graph.rewriting.runs import Runs, extents_of
from lowering.graph.table import OPERATIONS, takes

PICKING = ("SLICE", "STRIDED_SLICE", "REVERSE_V2", "GATHER", "PAD")


class Picks(NamedTuple):
    """The ops, first to last. Outside `mask`, they pick something that the sum does not have."""

    ops: list[Op]
    mask: Mask | None

    def of(self, graph: Editor, shares: Tensor) -> Tensor:
        for op in self.ops:
            shares = graph.remake(op, [graph.reshape(shares, op.operands[0].shape), *op.inputs[1:]])
        return shares


def picks_of(graph: Editor, x: Tensor, rows: Runs, scores: Tensor, powers: Powers) -> Picks | None:
    """How x, which has these `rows`, is taken from the `scores` that `powers` sums."""
    x, scores = graph.before_reshapes(x), graph.before_reshapes(scores)
    source, ops = _picked_from(graph, _from_scores(graph, x, scores), scores)
    if source is not scores:
        source, ops = _picked_from(graph, _gathered(graph, x, scores), scores)
    keeps = powers.mask.keeps if powers.mask else np.array(True)
    if source is not scores or keeps is None:
        return None
    numbers = _picked(graph, ops, _row_numbers(powers.rows) * keeps.ravel())
    if numbers is None or np.any((numbers != _row_numbers(rows)) & (numbers > 0)):
        return None
    return Picks(ops, None if numbers.all() else Mask(graph.constant(numbers > 0), True, (x.size,)))


def _picked_from(graph: Editor, x: Tensor, stop: Tensor | None = None) -> tuple[Tensor, list[Op]]:
    ops = list[Op]()
    while x is not stop and (op := graph.made_by(x, *PICKING)):
        ops.insert(0, op)
        x = graph.before_reshapes(op.operands[0])
    return x, ops


def _gathered(graph: Editor, x: Tensor, scores: Tensor) -> Tensor:
    """x, or if it and the scores are parts of one tensor, and they cover it, a gather from them."""
    (source, mine), (other, theirs) = _picked_from(graph, x), _picked_from(graph, scores)
    if source is not other:
        return x
    numbers = np.arange(1, source.size + 1, dtype=np.int32)
    wanted, held = _picked(graph, mine, numbers), _picked(graph, theirs, numbers)
    if wanted is None or held is None or not np.isin(wanted, held).all():
        return x
    places = np.zeros(source.size + 1, np.int32)
    places[held] = np.arange(held.size)
    return graph.op("GATHER", graph.reshape(scores, (held.size,)), places[wanted])


def _from_scores(graph: Editor, x: Tensor, scores: Tensor) -> Tensor:
    """x, or if the scores are a pad or a slice of x, the op on them that undoes that."""
    op = graph.made_by(scores, "PAD", "PADV2", "SLICE")
    if not op or graph.before_reshapes(op.operands[0]) is not x or not takes("PAD", scores):
        return x
    shape, starts = op.operands[0].shape, op.integers(1)
    if op.kind != "SLICE":
        return graph.op("SLICE", scores, starts[::2], shape)
    rests = np.subtract(shape, scores.shape) - starts
    return graph.op("PAD", scores, np.transpose([starts, rests]).tolist())


def _row_numbers(rows: Runs) -> np.ndarray:
    """The row of each element, counted from 1."""
    kept = [1 if is_along else extent for extent, is_along in rows]
    numbers = np.arange(1, np.prod(kept, dtype=int) + 1, dtype=np.int32).reshape(kept)
    return np.broadcast_to(numbers, extents_of(rows)).ravel()


def _picked(graph: Editor, ops: list[Op], numbers: np.ndarray | None) -> np.ndarray | None:
    """None if the number that an element gets depends on the data."""
    for op in ops:
        numbers = None if numbers is None else _picked_by(graph, op, numbers)
    return numbers


def _picked_by(graph: Editor, op: Op, numbers: np.ndarray) -> np.ndarray | None:
    numbers, reference = numbers.reshape(op.operands[0].shape), OPERATIONS[op.kind].reference
    if all(tensor.data is not None for tensor in op.operands[1:]):
        return reference(op, numbers, *(tensor.data for tensor in op.operands[1:])).ravel()
    if op.kind != "GATHER" or not numbers.all():
        return None
    # Between two indices that find one row, all do, if the numbers only rise along the axis.
    axis, shift = op.options["axis"], graph.made_by(graph.before_reshapes(op.operands[1]), "ADD")
    split = split_constant(shift) if shift and shift.activation == "NONE" else None
    index, offsets = split or (op.operands[1], np.zeros((), np.int32))
    known = graph.bounds.of(index)
    offsets = np.broadcast_to(offsets, index.shape).reshape(op.operands[1].shape).astype(np.int64)
    low, high = offsets + int(known.low), offsets + int(known.high)
    if low.min() < 0 or high.max() >= numbers.shape[axis] or np.any(np.diff(numbers, 1, axis) < 0):
        return None
    first, last = reference(op, numbers, low), reference(op, numbers, high)
    return first.ravel() if np.array_equal(first, last) else None
