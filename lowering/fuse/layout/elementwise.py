"""An element-wise op runs on its operands in whatever order they are stored."""

from __future__ import annotations

from dataclasses import replace

from lowering.fuse.layout.storage import Storage
from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Walk
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.axes import Labelled
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.shapes import with_rank, without_leading_units


def carry_elementwise(walk: Walk, op: Op) -> list[Value] | None:
    """Where its transposes must be made after all, the reshapes after them still sink."""
    if values := _in_stored_order(walk, op):
        return values
    operands = tuple(map(walk.tensor, op.operands))
    for old, made in zip(op.operands, operands, strict=True):
        if not walk.value(old).order.is_plain:
            walk.values[made] = Value.of(walk.out.before_reshapes(made))
    return _in_stored_order(walk, replace(op, inputs=operands))


def _in_stored_order(walk: Walk, op: Op) -> list[Value] | None:
    shape = op.output.shape
    whole = [x for x in op.operands if x.size == op.output.size and not walk.is_static(x)]
    if not whole:
        return None
    lead = walk.lead(whole)
    value = walk.value(lead)
    if not (storage := Storage.of(value, shape)):
        return None
    shapes = [with_rank(tensor.shape, len(shape)) for tensor in op.operands]
    absent = [[axis for axis, extent in enumerate(own) if extent == 1] for own in shapes]
    extents = [storage.without(axes) for axes in absent]
    # Digits may share an axis if each operand has all of them or none.
    labels = [tuple(axis in axes for axes in absent) for axis in storage.axes]
    preferred = [value.stored.shape, *([shape] if value.order.is_plain else [])]
    stored = next(storage.shapes(labels, preferred))
    if len(stored) > max(PREFERRED_RANK, len(shape)):
        return None
    if not walk.may_impose(lead, storage, op.operands, extents):
        return None
    operands = []
    for position, (tensor, own) in enumerate(zip(op.operands, extents, strict=True)):
        moved = walk.transpose(tensor, own, storage.stored)
        wanted = _operand_shape(stored, position)
        if tensor.size < op.output.size:
            wanted = _shortest_alias(wanted, moved.stored)
        operands.append(walk.realize(moved, wanted, tensor))
    return [Value(walk.out.copy(op, operands)[0], value.order)]


def _operand_shape(stored: Labelled, position: int) -> Shape:
    return tuple(1 if isinstance(absent, tuple) and absent[position] else n for n, absent in stored)


def _shortest_alias(shape: Shape, stored: Tensor) -> Shape:
    """A shape that broadcasts as `shape` does: the operand's own if it can, else the shortest."""
    if stored.data is None and with_rank(stored.shape, len(shape)) == shape:
        return stored.shape
    return without_leading_units(shape)
