"""Contractions with a window: plain, grouped, depthwise and transposed convolutions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.movement.selects import box_of, pad, restricted
from lowering.classify.movement.windows import Window, find_windows, load_dimensions, unfolded
from lowering.classify.packed.matrices import packed_weights
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core.linear import combine, linear, volume
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import guarded, select
from lowering.formula.core.terms import REAL_ZERO, Term, extent, variable
from lowering.graph.ir import Tensor

Side = TypeVar("Side")


@frozen
class Image:
    """The axes of a convolution's input, as N, H, W and C. Those of `groups` lead the channels."""

    batch: Axes
    height: Axes
    width: Axes
    groups: Axes
    channels: Axes

    @property
    def dimensions(self) -> tuple[Axes, ...]:
        return self.batch, self.height, self.width, (*self.groups, *self.channels)

    def per_side(self, by_position: Mapping[Term, Side]) -> list[Side | None]:
        """What `by_position` has for the height, and for the width."""
        return [by_position.get(axes[0]) if axes else None for axes in (self.height, self.width)]

    def result(self, tensor: Tensor, outputs: dict[Term, Term], features: Axes) -> Labelled:
        axes = (*self.batch, *self.height, *self.width, *self.groups, *features)
        return Labelled(tensor, tuple(outputs.get(axis, axis) for axis in axes))


def image_of(
    data: Labelled, positions: Sequence[Term], groups: Sequence[Term], summed: Sequence[Term]
) -> Image:
    order = [
        *data.axes,
        *(axis for axis in (*positions, *groups, *summed) if axis not in data.axes),
    ]
    rest = [axis for axis in order if axis not in (*positions, *groups, *summed)]
    height, width = tuple(positions[:-1]), tuple(positions[-1:])
    if not height:  # a 1-D window, which may run down the columns of an image
        after = tuple(axis for axis in rest if order.index(axis) > order.index(positions[0]))
        height, width = (width, after) if after else (tuple(rest[-1:]), width)
        rest = [axis for axis in rest if axis not in (*height, *width)]
    return Image(
        tuple(rest),
        height,
        width,
        tuple(a for a in order if a in groups),
        tuple(a for a in order if a in summed),
    )


def convolution(
    lowerer: Lowerer, summed: Sequence[Term], data: Term, weights: Term
) -> Labelled | None:
    guard, value = guarded(data, REAL_ZERO)
    outputs = data.free - weights.free
    if (split := _channels_split_off(lowerer, summed, guard, value, outputs)) is not None:
        tap, parts, whole = split
        data, weights = (
            lowerer.simplify(substitute(term, {tap: whole})) for term in (data, weights)
        )
        summed = [axis for old in summed for axis in (parts if old is tap else (old,))]
        guard, value = guarded(data, REAL_ZERO)
    windows = find_windows(lowerer, guard, value, outputs, summed)
    if not windows:
        return None
    bare = unpadded(lowerer, windows, guard, value, REAL_ZERO)
    source = bare.value
    channels = [axis for axis in summed if all(axis is not window.tap for window in windows)]
    groups = lowerer.layout.in_order((data.free & weights.free).difference(summed))
    features = lowerer.layout.in_order(weights.free - data.free)
    if not (channels or groups or features) and not outputs.isdisjoint(source.axes[-1:]):
        groups = source.axes[-1:]  # one stencil for every channel
    image = image_of(source, list(bare.windows), groups, channels)
    along = image.per_side(bare.windows)
    flips = {w.tap: combine(extent(w.tap) - 1, ((w.tap, -1),)) for w in windows if w.dilation < 0}
    weights = lowerer.simplify(substitute(weights, flips))
    taps = [(window.tap,) if window else () for window in along]
    outer = (*image.groups, *features)
    if image.groups and not image.channels:
        kind, kernel = "DEPTHWISE_CONV_2D", filter_of(lowerer, weights, ((), *taps, outer))
    else:
        kind, kernel = "CONV_2D", filter_of(lowerer, weights, (outer, *taps, image.channels))
    down, across = (abs(window.dilation) if window else 1 for window in along)
    options = {"dilation_h_factor": down, "dilation_w_factor": across}
    bias = np.zeros(volume(outer), np.float32)
    return bare.windowed(lowerer, kind, image, kernel, bias, features=features, **options)


def filter_of(lowerer: Lowerer, weights: Term, groups: Sequence[Axes]) -> Tensor:
    shape = tuple(map(volume, groups))
    if not lowerer.is_constant(weights):
        return lowerer.layout.grouped(lowerer.reframed(weights), groups)
    inner = tuple(axis for group in groups[1:] for axis in group)
    packed = packed_weights(lowerer, weights, groups[0], inner, shape) if groups[0] else None
    return packed or lowerer.constant(lowerer.reframed(weights), groups)


def _channels_split_off(
    lowerer: Lowerer, summed: Sequence[Term], guard: Term, value: Term, outputs: frozenset[Term]
) -> tuple[Term, Axes, Term] | None:
    """Neighbouring pixels, read as one run, are taps times channels."""
    for found in load_dimensions(lowerer, guard, value):
        coefficients = linear(found[-1].index)[1]
        taps = [axis for axis, k in coefficients.items() if axis in summed and k == 1]
        strides = [k for axis, k in coefficients.items() if axis in outputs]
        if len(coefficients) == 2 and taps and strides and taps[0] not in guard.free:
            channels = math.gcd(strides[0], extent(taps[0]))
            has_channels = any(dimension.index in summed for dimension in found)
            if 1 < channels < extent(taps[0]) and not has_channels:
                parts = variable(extent(taps[0]) // channels), variable(channels)
                return taps[0], parts, combine(0, zip(parts, (channels, 1), strict=True))
    return None


@frozen
class Unpadded:
    """The input of some windows without its padding, which is added once it is an NHWC image.

    `windows` and `pads` are by the axis of `value` along which each window moves.
    """

    value: Labelled
    windows: dict[Term, Window]
    pads: dict[Term, list[int]]
    fill: Term

    def windowed(
        self,
        lowerer: Lowerer,
        kind: str,
        image: Image,
        *more: Any,
        features: Axes = (),
        **options: Any,
    ) -> Labelled:
        """A convolution or a pool."""
        tensor = lowerer.layout.grouped(self.value, image.dimensions)
        if self.pads:
            amounts = [[0, 0], *(pads or [0, 0] for pads in image.per_side(self.pads)), [0, 0]]
            tensor = pad(lowerer, tensor, amounts, self.fill)
        down, across = (window.stride if window else 1 for window in image.per_side(self.windows))
        tensor = lowerer.builder.op(kind, tensor, *more, stride_h=down, stride_w=across, **options)
        return image.result(tensor, {at: w.output for at, w in self.windows.items()}, features)


def unpadded(
    lowerer: Lowerer, windows: list[Window], guard: Term, value: Term, fill: Term
) -> Unpadded:
    positions, guard, value = unfolded(lowerer, windows, guard, value)
    spans = box_of(guard)[0].items()
    box = {axis: span for axis, span in spans if axis in positions and span[1] - span[0] > 1}
    short, inside = restricted(lowerer, select(guard, value, fill), box)
    pads = {short[axis]: [start, extent(axis) - end] for axis, (start, end) in box.items()}
    moving = {short.get(axis, axis): w for axis, w in zip(positions, windows, strict=True)}
    return Unpadded(lowerer.reframed(inside), moving, pads, fill)
