"""A matrix product reads its operands in the order they are stored, by a flag or by its weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Walk
from lowering.fuse.queries import PREFERRED_RANK
from lowering.fuse.weights import as_weights
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE, IMAGE_OPS
from lowering.graph.shapes import last_two_swapped
from lowering.graph.strides import Digit, Order, stored_order


class Rows(NamedTuple):
    """Stored rows, weights whose columns are in the same order, and the order of their product."""

    source: Tensor
    weights: Tensor
    order: Order


def carry_fully_connected(walk: Walk, op: Op) -> list[Value] | None:
    x = op.operands[0]
    value = walk.value(x)
    is_pointwise = _is_image(walk, value.stored) and _has_plain_weights(op)
    if not (is_pointwise if value.order.is_plain else walk.may_sink(x)):
        return None
    weights, *bias = map(walk.tensor, op.operands[1:])
    if not (rows := _rows_in_place(walk, value, weights)):
        return None
    if is_pointwise and rows.source is value.stored:
        filter_ = walk.out.reshape(rows.weights, (weights.shape[0], 1, 1, weights.shape[1]))
        operands = rows.source, filter_, *bias
        image = walk.out.op("CONV_2D", *operands, fused_activation_function=op.activation)
        return [Value(image, rows.order)]
    (product,) = walk.out.copy(op, [rows.source, rows.weights, *bias], keep_num_dims=False)
    return [Value(product, rows.order)]


def _has_plain_weights(op: Op) -> bool:
    weights = op.operands[1]
    return weights.data is not None and weights.dtype == "float32" and len(op.operands) == 3


def _is_image(walk: Walk, tensor: Tensor) -> bool:
    """Whether it has the pixels of a window's result, so that a product is a 1x1 convolution."""
    if tensor.rank != 4 or tensor.shape[1] * tensor.shape[2] == 1:
        return False
    while (op := walk.out.producer(tensor)) and op.kind in (*ELEMENTWISE, "CONCATENATION"):
        tensor = max(op.operands, key=lambda operand: operand.size)
    return op is not None and op.kind in IMAGE_OPS


def carry_batch_matmul(walk: Walk, op: Op) -> list[Value]:
    return [_channel_mix(walk, op) or _with_adjoints(walk, op)]


def _rows_in_place(walk: Walk, value: Value, weights: Tensor) -> Rows | None:
    """None unless each row of `value` is stored in one piece."""
    units, inner = weights.shape
    count = value.stored.size // inner
    axes = value.order.by_axis((count, inner))
    if axes is None or any(digit.extent * digit.stride > inner for digit in axes[1]):
        return None
    rows, columns = axes
    if len(columns) > 1:
        if weights.data is None or weights.quantization:
            return None
        split = weights.data.reshape(units, *(digit.extent for digit in columns))
        data = split.transpose(0, *(1 + index for index in stored_order(columns)))
        weights = walk.out.constant(data.reshape(units, inner), name=weights.name)
    source = value.stored
    if source.shape[-1:] != (inner,) or not 2 <= source.rank <= PREFERRED_RANK:
        source = walk.out.reshape(source, (count, inner))
    digits = [Digit(extent, stride // inner * units) for extent, stride in rows]
    return Rows(source, weights, Order.of([*digits, Digit(units, 1)]))


def _channel_mix(walk: Walk, op: Op) -> Value | None:
    """constant @ x is a 1x1 convolution over x's columns, once they are stored as rows."""
    x = op.operands[1]
    if not walk.may_sink(x) or x.dtype != "float32" or not walk.is_static(op.operands[0]):
        return None
    weights = as_weights(walk.out, walk.tensor(op.operands[0]), transposed=op.options["adj_x"])
    if not weights:
        return None
    units, inner = weights.shape
    value = (
        walk.value(x)
        if op.options["adj_y"]
        else walk.transpose(x, x.shape, last_two_swapped(x.rank))
    )
    rows = _rows_in_place(walk, value, weights)
    if not rows and walk.may_force(x):
        rows = _rows_in_place(
            walk, Value.of(walk.realize(value, (x.size // inner, inner), x)), weights
        )
    if not rows:
        return None
    bias = np.zeros(units, np.float32)
    if rows.source.rank == 4:
        filter_ = walk.out.reshape(rows.weights, (units, 1, 1, inner))
        product = walk.out.op("CONV_2D", rows.source, filter_, bias)
    else:
        product = walk.out.op("FULLY_CONNECTED", rows.source, rows.weights, bias)
    shape = (*op.output.shape[:-2], op.output.shape[-1], units)
    value = walk.out.transpose(Value(product, rows.order), shape, last_two_swapped(op.output.rank))
    walk.note(value.stored, op.output)
    return value


def _effort(walk: Walk, value: Value) -> int:
    """In rising order: no transpose, one made already, one of whole runs, one of elements."""
    if walk.out.is_realized(value):
        return 0 if value.order.is_plain else 1
    return 2 if value.order.digits[-1].stride == 1 else 3


def _with_adjoints(walk: Walk, op: Op) -> Value:
    """A side is read transposed if that is nearer to how it is stored."""
    operands, flags = [], {}
    for x, flag in zip(op.operands, ("adj_x", "adj_y"), strict=True):
        value, swap = walk.value(x), last_two_swapped(x.rank)
        swapped = value.order.transposed(x.shape, swap)
        if swapped and _effort(walk, Value(value.stored, swapped)) < _effort(walk, value):
            flags[flag] = not op.options[flag]
            shape = tuple(x.shape[axis] for axis in swap)
            operands.append(walk.realize(Value(value.stored, swapped), shape, x))
        else:
            operands.append(walk.tensor(x))
    (product,) = walk.out.copy(op, operands, **flags)
    walk.note(product, op.output)
    return Value.of(product)
