"""How the axes that an op sees lie in memory, so that it can run without a transpose.

An axis is cut into digits, each with one stride. An NHWC image that an op sees as [C, H * W] has
three: C on axis 0, and H and W on axis 1. They are stored in the order H, W, C.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

from grammar.frozen import frozen
from lowering.fuse.layout.values import Value
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.axes import Labelled
from lowering.graph.ir import Shape
from lowering.graph.strides import (
    Digit,
    Order,
    labels_for,
    merged_runs,
    stored_order,
    strides_of,
)


@frozen
class Storage:
    """The axis and extent of each digit of a tensor. `stored` lists them in storage order."""

    axes: tuple[int, ...]
    extents: Shape
    stored: tuple[int, ...]

    @staticmethod
    def of(value: Value, shape: Shape) -> Storage | None:
        if (by_axis := value.order.by_axis(shape)) is None:
            return None
        digits = [digit for own in by_axis for digit in own]
        axes = tuple(axis for axis, own in enumerate(by_axis) for _ in own)
        return Storage(axes, tuple(digit.extent for digit in digits), tuple(stored_order(digits)))

    def unit(self, axis: int) -> int:
        """How far one step of the axis's first digit goes along the axis."""
        own = [extent for a, extent in zip(self.axes, self.extents, strict=True) if a == axis]
        return math.prod(own[1:])

    def without(self, axes: Sequence[int]) -> Shape:
        """The extents of a tensor that is broadcast along `axes`, or reduced over them."""
        return tuple(1 if a in axes else n for a, n in zip(self.axes, self.extents, strict=True))

    def resized(self, shape: Shape) -> Shape:
        """The extents of a tensor that differs only in the first digit of some axes."""
        return tuple(
            shape[axis] // self.unit(axis) if self.axes.index(axis) == digit else extent
            for digit, (axis, extent) in enumerate(zip(self.axes, self.extents, strict=True))
        )

    def order(self, extents: Shape) -> Order:
        """The order of a tensor with these extents whose digits are stored in the same order."""
        strides = dict(zip(self.stored, strides_of([extents[d] for d in self.stored]), strict=True))
        return Order.of(Digit(extent, strides[digit]) for digit, extent in enumerate(extents))

    def shapes(self, labels: Sequence[Hashable], preferred: Sequence[Shape]) -> Iterator[Labelled]:
        """Shapes for the stored tensor in which no axis mixes digits of two labels, best first."""
        runs = merged_runs((self.extents[digit], labels[digit]) for digit in self.stored)
        for shape in preferred:
            if len(shape) <= PREFERRED_RANK and (found := labels_for(shape, runs)) is not None:
                yield list(zip(shape, found, strict=True))
        yield runs
