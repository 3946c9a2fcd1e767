"""An op along some axes runs along the places where those axes are stored."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.fuse.layout.storage import Storage
from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Walk
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.axes import Labelled, active_axes, entries, on_axes
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, REDUCTIONS, data_position, having
from lowering.graph.strides import Digit
from lowering.graph.table import OPERATIONS
from lowering.graph.traits import Trait

ALONG_AXES = {kind for kind, row in OPERATIONS.items() if row.per_axis or row.axis is not None}
ALONG_AXES = (ALONG_AXES | {"CONCATENATION"}) - {*REDUCTIONS, *ARG_REDUCTIONS}
# These can work in blocks, on the first digit of an axis that has several.
BLOCKWISE = having(Trait.BLOCKWISE)


def carry_reduction(walk: Walk, op: Op) -> list[Value] | None:
    x = op.operands[0]
    if not (storage := walk.storage(x)):
        return None
    value, axes = walk.value(x), [axis % x.rank for axis in op.integers(1)]
    stored = next(storage.shapes([axis in axes for axis in storage.axes], [value.stored.shape]))
    reduced = [axis for axis, (_, is_reduced) in enumerate(stored) if is_reduced]
    if not reduced or not _is_gain(value, stored, x):
        return None
    source = walk.out.reshape(value.stored, [extent for extent, _ in stored])
    return [Value(walk.out.copy(op, [source, reduced])[0], storage.order(storage.without(axes)))]


def carry_softmax(walk: Walk, op: Op) -> list[Value] | None:
    """Rows that are stored whole can be normalized in any order and shape."""
    x = op.operands[0]
    value, length = walk.value(x), x.shape[-1]
    axes = value.order.by_axis((x.size // length, length))
    if not axes or axes[1] != [Digit(length, 1)] or not (value.order.is_plain or walk.may_sink(x)):
        return None
    shapes = (value.stored.shape, x.shape, (x.size // length, length))
    shape = next(s for s in shapes if s[-1] == length and len(s) <= PREFERRED_RANK)
    return [Value(walk.out.copy(op, [walk.out.reshape(value.stored, shape)])[0], value.order)]


def carry_along_axes(walk: Walk, op: Op) -> list[Value] | None:
    parts = op.operands if op.kind == "CONCATENATION" else [op.operands[data_position(op)]]
    lead = walk.lead(parts)
    storage = walk.storage(lead)
    active = active_axes(op) if storage else None
    if not storage or not active or not _works_in_blocks(op, storage, active):
        return None
    if op.kind == "REVERSE_V2" and len(active) > 1:  # its axes must stay neighbours
        return None
    extents = [storage.resized(part.shape) for part in parts]
    stored = _stored_shape(storage, active, walk.value(lead).stored)
    if not _is_gain(walk.value(lead), stored, lead):
        return None
    if not walk.may_impose(lead, storage, parts, extents):
        return None
    moved = {}
    for part, own in zip(parts, extents, strict=True):
        shape = tuple(
            part.shape[a] // storage.unit(a) if isinstance(a, int) else n for n, a in stored
        )
        moved[part] = walk.realize(walk.transpose(part, own, storage.stored), shape, part)
    operands = [moved.get(tensor) or walk.tensor(tensor) for tensor in op.operands]
    results = on_axes(walk.out, op, operands, stored, storage.unit)
    return [
        Value(result, storage.order(storage.resized(old.shape)))
        for result, old in zip(results, op.outputs, strict=True)
    ]


def _is_gain(value: Value, stored: Labelled, x: Tensor) -> bool:
    """Whether an op is better off in the shape `stored` than in its own, that of x."""
    if value.order.is_plain and x.rank <= PREFERRED_RANK:
        return tuple(extent for extent, _ in stored) == value.stored.shape
    return len(stored) <= max(PREFERRED_RANK, x.rank)


def _stored_shape(storage: Storage, active: Sequence[int], stored: Tensor) -> Labelled:
    """A shape with one axis for the first digit of each active axis, which labels it."""
    labels = [
        axis if axis in active and storage.axes.index(axis) == digit else None
        for digit, axis in enumerate(storage.axes)
    ]
    shapes = storage.shapes(labels, [stored.shape])
    return next(s for s in shapes if sum(label is not None for _, label in s) == len(active))


def _works_in_blocks(op: Op, storage: Storage, active: Sequence[int]) -> bool:
    """Whether all that the op does along each active axis is done to its first digit."""
    for axis in active:
        unit = storage.unit(axis)
        if axis not in storage.axes or (unit > 1 and op.kind not in BLOCKWISE):
            return False
        parts = op.operands if op.kind == "CONCATENATION" else op.outputs
        counts = [part.shape[axis] for part in parts]
        counts += [entries(op, position)[axis] for position in OPERATIONS[op.kind].per_axis]
        if any(np.any(count % unit) for count in counts):
            return False
    return True
