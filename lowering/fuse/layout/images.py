"""Windows over images: what belongs beside them, and pools that run where their image lies."""

from __future__ import annotations

import math

from lowering.fuse.layout.axes import active_axes, per_axis_operands
from lowering.fuse.layout.storage import Storage
from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Walk
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import POOLS, VIEWS
from lowering.graph.ops.windows import slides
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.strides import Digit, Order, strides_of

# Ops that change the border of an image, which the window after them may be able to do.
BORDERS = ("PAD", "PADV2", "SLICE", "STRIDED_SLICE")


@rule("CONV_2D", "DEPTHWISE_CONV_2D", *POOLS)
def border_after_transposing(graph: Editor, op: Op) -> Tensor | None:
    """transpose(pad(x)) == pad(transpose(x)), which puts the pad beside its window."""
    image = _with_borders_last(graph, op.operands[0])
    return None if image is op.operands[0] else graph.remake(op, [image, *op.inputs[1:]])


def _with_borders_last(graph: Editor, image: Tensor) -> Tensor:
    views, source = [], image
    while (border := graph.producer(source)) and border.kind in VIEWS:
        views.append(border)
        source = border.operands[0]
    if not border or border.kind not in BORDERS:
        return image
    x = border.operands[0]
    if not views:
        above = _with_borders_last(graph, x)
        return image if above is x else graph.remake(border, [above, *border.inputs[1:]])
    storage = _storage_through(views, source, image)
    places = storage and _image_axes(storage, border)
    if not storage or not places or not graph.is_private(source):
        return image
    extents, shape = list(storage.extents), list(image.shape)
    for place, axis in places.items():
        extents[storage.axes.index(place)] = shape[place] = x.shape[axis]
    stored = graph.reshape(x, [extents[digit] for digit in storage.stored])
    moved = graph.op("TRANSPOSE", stored, [storage.stored.index(d) for d in range(len(extents))])
    labelled = [(extent, places.get(place)) for place, extent in enumerate(shape)]
    lists = per_axis_operands(border, labelled, lambda _: 1)
    operands = [lists.get(position, tensor) for position, tensor in enumerate(border.operands)]
    return graph.remake(border, [graph.reshape(moved, shape), *operands[1:]])


def _storage_through(views: list[Op], source: Tensor, image: Tensor) -> Storage | None:
    order: Order | None = Order.plain(source.size)
    for view in reversed(views):
        if order and view.kind == "TRANSPOSE":
            order = order.transposed(view.operands[0].shape, view.integers(1))
    storage = Storage.of(Value(source, order), image.shape) if order and source.size else None
    return storage if storage and len(storage.axes) <= image.rank else None


def _image_axes(storage: Storage, border: Op) -> dict[int, int] | None:
    """For the height and the width, the axis of `border` that it is, if `border` has no others."""
    shape = border.output.shape
    stored = strides_of([storage.extents[digit] for digit in storage.stored])
    places = {
        Digit(storage.extents[digit], stride): storage.axes[digit]
        for digit, stride in zip(storage.stored, stored, strict=True)
        if storage.axes[digit] in (1, 2) and storage.axes.count(storage.axes[digit]) == 1
    }
    axes = active_axes(border, border.operands[0]) or []
    digits = {Digit(shape[axis], strides_of(shape)[axis]): axis for axis in axes}
    if not digits.keys() <= places.keys() or len(digits) < len(axes):
        return None
    return {places[digit]: axis for digit, axis in digits.items()}


def carry_pool(walk: Walk, op: Op) -> list[Value] | None:
    """All that a window does not slide along may be batch or channels, as it is stored.

    Windows that do not overlap slide along just the last digit of their axis.
    """
    x = op.operands[0]
    storage = None if walk.value(x).order.is_plain else walk.storage(x)
    if not storage or not {1, 2} <= set(storage.axes):
        return None
    extents, sliding = list(storage.extents), []
    for axis, slide in enumerate(slides(op.options, None), 1):
        digit = storage.axes.index(axis) + storage.axes.count(axis) - 1
        tiles = slide.size == slide.stride and extents[digit] % slide.size == 0
        if extents[digit] != x.shape[axis] and not tiles:
            return None
        extents[digit] = slide.positions(extents[digit], op.options["padding"])
        sliding.append(storage.stored.index(digit))
    stored, top = [storage.extents[digit] for digit in storage.stored], sliding[0]
    channels = math.prod(stored[top + 2 :])
    # With one channel, a pool is far slower than the transposes that it would save.
    if sliding[1] != top + 1 or channels == 1:
        return None
    shape = math.prod(stored[:top]), stored[top], stored[top + 1], channels
    (pooled,) = walk.out.copy(op, [walk.out.reshape(walk.value(x).stored, shape)])
    return [Value(pooled, storage.order(tuple(extents)))]
