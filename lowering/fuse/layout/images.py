"""Windows over images: what belongs beside them, and pools and resizes in any layout."""

from __future__ import annotations

import math
from typing import NamedTuple

from lowering.fuse.layout.storage import Storage
from lowering.fuse.layout.values import Value
from lowering.fuse.layout.walk import Walk
from lowering.graph.axes import active_axes, on_axes
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import POOLS, VIEWS
from lowering.graph.ops.windows import slides
from lowering.graph.repeats import resizes_exactly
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
    graph.credit(border)
    return on_axes(graph, border, [graph.reshape(moved, shape), *border.operands[1:]], labelled)[0]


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
    axes = active_axes(border) or []
    digits = {Digit(shape[axis], strides_of(shape)[axis]): axis for axis in axes}
    if not digits.keys() <= places.keys() or len(digits) < len(axes):
        return None
    return {places[digit]: axis for digit, axis in digits.items()}


def carry_image(walk: Walk, op: Op) -> list[Value] | None:
    """All that a pool or a resize does not work along may be batch or channels, as it is stored."""
    x = op.operands[0]
    storage = None if walk.value(x).order.is_plain else walk.storage(x)
    if not storage or not {1, 2} <= set(storage.axes):
        return None
    extents = list(storage.extents)
    digits = [storage.axes.index(axis) + storage.axes.count(axis) - 1 for axis in (1, 2)]
    for axis, digit in enumerate(digits, 1):
        if extents[digit] != x.shape[axis] and not _works_on_planes(op, axis, extents[digit]):
            return None
        extents[digit] = extents[digit] * op.output.shape[axis] // x.shape[axis]
    stored = [storage.extents[digit] for digit in storage.stored]
    top, left = map(storage.stored.index, digits)
    channels = math.prod(stored[top + 2 :])
    # With one channel, a window is far slower than the transposes that it would save.
    if left != top + 1 or channels == 1:
        return None
    shape = math.prod(stored[:top]), stored[top], stored[left], channels
    size = [] if op.kind in POOLS else [[extents[digit] for digit in digits]]
    (result,) = walk.out.copy(op, [walk.out.reshape(walk.value(x).stored, shape), *size])
    return [Value(result, storage.order(tuple(extents)))]


def _works_on_planes(op: Op, axis: int, extent: int) -> bool:
    """Whether each run of `extent` along `axis` is treated by itself, as stacked planes are.

    So it is by windows that do not overlap, and by a resize that repeats rows.
    """
    if op.kind in POOLS:
        slide = slides(op.options, None)[axis - 1]
        return slide.size == slide.stride and extent % slide.size == 0
    whole = op.operands[0].shape[axis]
    factor, rest = divmod(op.output.shape[axis], whole)
    repeats = op.kind == "RESIZE_NEAREST_NEIGHBOR" and not rest and not any(op.options.values())
    return repeats and resizes_exactly(extent, factor) and resizes_exactly(whole, factor)


@rule("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize_both_sides_at_once(graph: Editor, op: Op) -> Tensor | None:
    """A resize of the rows and one of the columns, in either order, are one resize."""
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or (path[-1].kind, path[-1].options) != (op.kind, op.options):
        return None
    sides = [side for side in map(_only_side, (path[-1], op)) if side]
    if len(sides) < 2:
        return None
    rows, columns = sorted(sides, key=lambda side: side.outer)
    height = rows.after if rows is sides[0] else rows.before
    width = columns.after if columns is sides[0] else columns.before
    if columns.outer != rows.outer * height or rows.inner != width * columns.inner:
        return None
    graph.credit(path[-1])
    shape = rows.outer, rows.before, columns.before, columns.inner
    image = graph.reshape(path[-1].operands[0], shape)
    return graph.reshape(graph.remake(op, [image, [rows.after, columns.after]]), op.output.shape)


class _Side(NamedTuple):
    """An axis that goes from `before` to `after` pixels, between `outer` and `inner` elements."""

    outer: int
    before: int
    after: int
    inner: int


def _only_side(resize: Op) -> _Side | None:
    old, new = resize.operands[0].shape, resize.output.shape
    axes = [axis for axis in (1, 2) if old[axis] != new[axis]]
    if len(axes) != 1:
        return None
    (axis,) = axes
    return _Side(math.prod(old[:axis]), old[axis], new[axis], math.prod(old[axis + 1 :]))
