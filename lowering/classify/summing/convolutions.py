"""Contractions with a window: plain, grouped, depthwise and transposed convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.movement.selects import box_of, pad, restricted
from lowering.classify.movement.windows import (
    Window,
    find_windows,
    load_dimensions,
    unfolded,
)
from lowering.classify.packed.matrices import packed_weights
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core.linear import combine, linear, volume
from lowering.formula.core.rewrite import substitute
from lowering.formula.core.scalar import guarded, select
from lowering.formula.core.terms import REAL_ZERO, Term, extent, variable
from lowering.graph.ir import Tensor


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


def per_dimension(image: Image, windows: dict[Term, Window]) -> list[Window | None]:
    """The window along the height and along the width."""
    return [windows.get(axes[0]) if axes else None for axes in (image.height, image.width)]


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
    bare = unpadded(lowerer, *unfolded(lowerer, windows, guard, value), REAL_ZERO)
    source, positions = bare.value, bare.positions
    channels = [axis for axis in summed if all(axis is not window.tap for window in windows)]
    groups = lowerer.layout.in_order((data.free & weights.free).difference(summed))
    features = lowerer.layout.in_order(weights.free - data.free)
    if (
        not channels
        and not groups
        and not features
        and source.axes[-1:]
        and source.axes[-1] in outputs
    ):
        groups = source.axes[-1:]  # one stencil for every channel
    image = image_of(source, positions, groups, channels)
    along = per_dimension(image, dict(zip(positions, windows, strict=True)))
    flips = {w.tap: combine(extent(w.tap) - 1, ((w.tap, -1),)) for w in windows if w.dilation < 0}
    weights = lowerer.simplify(substitute(weights, flips))
    taps = [(window.tap,) if window else () for window in along]
    options: dict[str, Any] = {}
    for side, window in zip("hw", along, strict=True):
        options[f"stride_{side}"] = window.stride if window else 1
        options[f"dilation_{side}_factor"] = abs(window.dilation) if window else 1
    outer = (*image.groups, *features)
    if image.groups and not image.channels:
        kind, kernel = "DEPTHWISE_CONV_2D", filter_of(lowerer, weights, ((), *taps, outer))
    else:
        kind, kernel = "CONV_2D", filter_of(lowerer, weights, (outer, *taps, image.channels))
    bias = np.zeros(volume(outer), np.float32)
    tensor = lowerer.builder.op(
        kind, bare.padded(lowerer, image, REAL_ZERO), kernel, bias, **options
    )
    return image.result(
        tensor, {p: w.output for p, w in zip(positions, windows, strict=True)}, features
    )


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
    """The input of a window without its padding, which is added once it is an NHWC image."""

    value: Labelled
    positions: list[Term]
    pads: dict[Term, list[int]]

    def padded(self, lowerer: Lowerer, image: Image, fill: Term) -> Tensor:
        tensor = lowerer.layout.grouped(self.value, image.dimensions)
        amounts = [self.pads.get(axes[0], [0, 0]) if axes else [0, 0] for axes in image.dimensions]
        return pad(lowerer, tensor, amounts, fill) if self.pads else tensor


def unpadded(
    lowerer: Lowerer, positions: list[Term], guard: Term, value: Term, fill: Term
) -> Unpadded:
    box = {
        axis: span
        for axis, span in box_of(guard)[0].items()
        if axis in positions and span[1] - span[0] > 1
    }
    short, inside = restricted(lowerer, select(guard, value, fill), box)
    pads = {short[axis]: [start, extent(axis) - end] for axis, (start, end) in box.items()}
    return Unpadded(lowerer.reframed(inside), [short.get(axis, axis) for axis in positions], pads)
