"""A sum of products of two tensors: FULLY_CONNECTED with constant weights, else BATCH_MATMUL."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.classify.context import Lowerer
from lowering.classify.packed.matrices import packed_blocks
from lowering.classify.packed.products import packed_product
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core.terms import Term
from lowering.graph.ir import Tensor


def matmul(lowerer: Lowerer, summed: Sequence[Term], first: Term, second: Term) -> Labelled:
    layout = lowerer.layout
    if lowerer.is_constant(first):
        first, second = second, first
    batch = (first.free & second.free).difference(summed)
    data = lowerer.reframed(first)
    if lowerer.is_constant(second) and not batch:
        columns = layout.in_order(second.free.difference(summed))
        rows = [axis for axis in data.axes if axis not in summed]
        is_channels_first = (
            rows
            and columns
            and data.axes[-1] is rows[-1]
            and layout.rank(columns[-1]) < layout.rank(rows[-1])
        )
        if not is_channels_first or lowerer.reads_codes(second):
            return _fully_connected(lowerer, data, _order(data, summed), second, columns)
    order = (*layout.in_order(second.free.difference(summed)), *_order(data, summed))
    other = packed_blocks(lowerer, second, order) or lowerer.reframed(second)
    own = [[a for a in value.axes if a not in summed and a not in batch] for value in (data, other)]
    if (
        own[0]
        and own[1]
        and layout.rank(own[1][-1]) < layout.rank(own[0][-1])
        or not own[0]
        and not own[1]
    ):
        data, other = other, data
    return _batch_matmul(
        lowerer, data, other, _order(other if data.is_constant else data, summed), batch
    )


def _order(value: Labelled, summed: Sequence[Term]) -> Axes:
    return (
        *(axis for axis in value.axes if axis in summed),
        *(a for a in summed if a not in value.axes),
    )


def _fully_connected(
    lowerer: Lowerer, data: Labelled, summed: Axes, weights: Term, columns: Axes
) -> Labelled:
    layout = lowerer.layout
    rows = tuple(axis for axis in data.axes if axis not in summed)
    inputs = layout.grouped(data, (rows, summed))
    product = packed_product(lowerer, inputs, weights, columns, summed)
    if product is None:
        matrix = lowerer.constant(lowerer.reframed(weights), (columns, summed))
        product = lowerer.builder.op("FULLY_CONNECTED", inputs, matrix, None)
    return Labelled(product, (*rows, *columns))


def _outer_and_last(value: Labelled, summed: Axes, batch: frozenset[Term]) -> tuple[Axes, Axes]:
    """A side's own axes. Those apart from its last run are broadcast, which spares a transpose."""
    own = [axis for axis in value.axes if axis not in summed and axis not in batch]
    start = len(own) - 1
    while start > 0 and value.axes.index(own[start - 1]) == value.axes.index(own[start]) - 1:
        start -= 1
    leading = value.axes[: len(value.axes) - len(own[start:]) - len(summed)]
    if not own or not set(own[:start]) <= set(leading):
        return (), tuple(own)
    return tuple(own[:start]), tuple(own[start:])


def _batch_matmul(
    lowerer: Lowerer, left: Labelled, right: Labelled, summed: Axes, batch: frozenset[Term]
) -> Labelled:
    layout = lowerer.layout
    (left_outer, rows), (right_outer, columns) = (
        _outer_and_last(v, summed, batch) for v in (left, right)
    )
    stacked = batch.union(left_outer, right_outer)
    order = [axis for axis in layout.joint_order((left, right)) if axis in stacked]
    groups: list[list[Term]] = []
    for previous, axis in zip((None, *order), order, strict=False):
        if previous is None or any((axis in v.axes) != (previous in v.axes) for v in (left, right)):
            groups.append([])
        groups[-1].append(axis)

    def operand(value: Labelled, *matrix: Axes) -> Tensor:
        own = [group if group[0] in value.axes else () for group in groups]
        return layout.grouped(value, (*own, *matrix))

    product = lowerer.builder.op(
        "BATCH_MATMUL", operand(left, rows, summed), operand(right, summed, columns)
    )
    return Labelled(product, (*order, *rows, *columns))
