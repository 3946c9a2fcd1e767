"""Operations on NHWC images: convolutions, pools and resizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import ACTIVATION, Op, Shape
from lowering.graph.operation import (
    INT8_2_INT16_3,
    NO_ACTIVATION,
    REAL,
    Call,
    Operation,
    Result,
    has_option,
    require,
    with_margins,
)
from lowering.graph.ops.products import (
    check_weights,
    has_int4_weights,
    is_hybrid,
    is_hybrid_per_channel,
)
from lowering.graph.traits import Trait

MOST_UNFOLDED = 1 << 22
"""Up to so many cells in all its windows, a convolution is run as one product."""

STRIDED = {**NO_ACTIVATION, "padding": "VALID", "stride_h": 1, "stride_w": 1}
DILATED = {**STRIDED, "dilation_h_factor": 1, "dilation_w_factor": 1}
POOLED = {**STRIDED, "filter_height": 1, "filter_width": 1}
RESIZED = {"align_corners": False, "half_pixel_centers": False}


@frozen
class Slide:
    """How a window of `size` taps moves along one axis."""

    size: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: int, padding: str) -> int:
        return (extent - (1 if padding == "SAME" else self.reach)) // self.stride + 1

    def margins(self, extent: int, padding: str) -> tuple[int, int]:
        """The cells added before and after. SAME puts an odd one after."""
        total = max((self.positions(extent, padding) - 1) * self.stride + self.reach - extent, 0)
        return total // 2, total - total // 2

    def tap(self, index: int, positions: int) -> slice:
        start = index * self.dilation
        return slice(start, start + (positions - 1) * self.stride + 1, self.stride)


def slides(options: Mapping[str, Any], filter_shape: Shape | None) -> tuple[Slide, Slide]:
    """The vertical and the horizontal slide of a convolution, or of a pool if it has no filter."""
    sizes = (
        filter_shape[1:3] if filter_shape else (options["filter_height"], options["filter_width"])
    )
    return (
        Slide(sizes[0], options["stride_h"], options.get("dilation_h_factor", 1)),
        Slide(sizes[1], options["stride_w"], options.get("dilation_w_factor", 1)),
    )


def _slid(shape: Shape, options: Mapping[str, Any], filter_shape: Shape | None) -> Shape:
    require(len(shape) == 4, "the image must have four axes")
    require(filter_shape is None or len(filter_shape) == 4, "the filter must have four axes")
    require(options["padding"] in ("SAME", "VALID"), "padding must be SAME or VALID")
    down, across = slides(options, filter_shape)
    require(min(down.stride, across.stride, down.dilation, across.dilation) > 0, "a step is zero")
    height = down.positions(shape[1], options["padding"])
    width = across.positions(shape[2], options["padding"])
    require(min(height, width) > 0, "the window is larger than the image")
    return shape[0], height, width


def image_margins(op: Op, shape: Shape, filter_shape: Shape | None) -> list[tuple[int, int]]:
    """The cells that the op's padding adds before and after each axis of an image."""
    down, across = slides(op.options, filter_shape)
    padding = op.options["padding"]
    return [(0, 0), down.margins(shape[1], padding), across.margins(shape[2], padding), (0, 0)]


def taps(
    op: Op, padded: np.ndarray, filter_shape: Shape | None, positions: Shape
) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each cell of the window, a view of what it covers at every position."""
    down, across = slides(op.options, filter_shape)
    for row, column in np.ndindex(down.size, across.size):
        yield row, column, padded[:, down.tap(row, positions[1]), across.tap(column, positions[2])]


def windows(
    op: Op, x: np.ndarray, filter_shape: Shape | None, fill: float = 0.0
) -> Iterator[tuple[int, int, np.ndarray]]:
    padded = with_margins(x, image_margins(op, x.shape, filter_shape), fill)
    return taps(op, padded, filter_shape, op.output.shape)


def _infer_conv(call: Call) -> list[Result]:
    x, weights = call[0], call[1]
    shape = _slid(x.shape, call.options, weights.shape)
    groups, rest = divmod(x.shape[3], weights.shape[3])
    require(not rest and weights.shape[0] % groups == 0, "the channels do not form whole groups")
    check_weights(x, weights, call[2], weights.shape[0])
    return [((*shape, weights.shape[0]), x.dtype)]


def _conv(op: Op, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    depth = weights.shape[3]
    groups = x.shape[3] // depth
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    if groups == 1 and math.prod(op.output.shape[:3]) * weights[0].size <= MOST_UNFOLDED:
        patches = np.concatenate([cells for *_, cells in windows(op, x, weights.shape)], axis=3)
        columns = weights.reshape(len(weights), -1).T
        return (patches.reshape(-1, len(columns)) @ columns).reshape(op.output.shape) + bias
    total = np.zeros((), np.float32)
    for row, column, cells in windows(op, x, weights.shape):
        rows = cells.reshape(-1, groups, depth).swapaxes(0, 1)
        total = total + rows @ np.ascontiguousarray(grouped[:, :, row, column]).swapaxes(1, 2)
    return total.swapaxes(0, 1).reshape(op.output.shape) + bias


def _infer_depthwise(call: Call) -> list[Result]:
    x, weights = call[0], call[1]
    shape = _slid(x.shape, call.options, weights.shape)
    fits = weights.shape[0] == 1 and weights.shape[3] % x.shape[3] == 0
    require(fits, "the filter must be [1, height, width, channels * multiplier]")
    check_weights(x, weights, call[2], weights.shape[3])
    return [((*shape, weights.shape[3]), x.dtype)]


def _depthwise(op: Op, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    repeated = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
    covered = windows(op, repeated, weights.shape)
    return sum((cells * weights[0, row, column] for row, column, cells in covered), bias)


def _infer_transpose_conv(call: Call) -> list[Result]:
    shape, weights, x = tuple(call.integers(0)), call[1], call[2]
    source = (*_slid(shape, call.options, weights.shape), weights.shape[3])
    require(x.shape == source, f"an output of {shape} needs an input of {source}")
    require(shape[3] == weights.shape[0], "the filter must be [outputs, height, width, inputs]")
    check_weights(x, weights, call.optional(3), shape[3])
    return [(shape, x.dtype)]


def _transpose_conv(
    op: Op, _: np.ndarray, weights: np.ndarray, x: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    shape = op.output.shape
    margins = image_margins(op, shape, weights.shape)
    total = np.pad(np.zeros(shape, np.float32), margins)
    for row, column, cells in taps(op, total, weights.shape, x.shape):
        cells += x @ weights[:, row, column].T
    top, left = margins[1][0], margins[2][0]
    total = total[:, top : top + shape[1], left : left + shape[2]]
    return total if bias is None else total + bias


def _infer_pool(call: Call) -> list[Result]:
    return [((*_slid(call[0].shape, call.options, None), call[0].shape[3]), call[0].dtype)]


def _max_pool(op: Op, x: np.ndarray) -> np.ndarray:
    largest = np.full(op.output.shape, -np.inf, x.dtype)
    for _, _, cells in windows(op, x, None, -np.inf):
        np.maximum(largest, cells, out=largest)
    return largest


def _average_pool(op: Op, x: np.ndarray) -> np.ndarray:
    """Padding is left out of the divisor."""
    total, count = (
        sum((cells for _, _, cells in windows(op, values, None)), np.zeros(()))
        for values in (x, np.ones_like(x[:1, :, :, :1]))
    )
    return total / count


def _infer_resize(call: Call) -> list[Result]:
    require(call[0].rank == 4 and call[1].shape == (2,), "it takes an image and [height, width]")
    return [((call[0].shape[0], *call.integers(1), call[0].shape[3]), call[0].dtype)]


def _source_positions(op: Op, axis: int) -> np.ndarray:
    before, after = op.operands[0].shape[axis], op.output.shape[axis]
    corner = int(op.options["align_corners"] and after > 1)
    centre = np.float32(0.5 if op.options["half_pixel_centers"] else 0)
    ratio = np.float32(before - corner) / np.float32(after - corner)
    return (np.arange(after, dtype=np.float32) + centre) * ratio


def _resize_nearest(op: Op, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        nearest = _source_positions(op, axis) + (0.5 if op.options["align_corners"] else 0)
        x = np.take(x, nearest.astype(int), axis, mode="clip")
    return x


def _resize_bilinear(op: Op, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        position = _source_positions(op, axis) - (0.5 if op.options["half_pixel_centers"] else 0)
        below = np.floor(position).astype(int)
        share = (position - below).reshape(-1, *[1] * (3 - axis))
        low, high = (np.take(x, below + step, axis, mode="clip") for step in (0, 1))
        x = low * (1 - share) + high * share
    return x


def _is_dilated(op: Op) -> bool:
    return (op.options["dilation_h_factor"], op.options["dilation_w_factor"]) != (1, 1)


def _is_grouped(op: Op) -> bool:
    return op.operands[0].shape[3:] != op.operands[1].shape[3:]


def _pool(kind: str, reference: Any, traits: Trait) -> Operation:
    traits |= Trait.POOL | Trait.IMAGE
    return Operation(
        kind,
        1,
        _infer_pool,
        reference,
        REAL,
        "Pool2DOptions",
        POOLED,
        INT8_2_INT16_3,
        traits=traits,
    )


OPERATIONS = [
    Operation(
        "CONV_2D",
        3,
        _infer_conv,
        _conv,
        REAL,
        "Conv2DOptions",
        DILATED,
        {
            is_hybrid: 2,
            "int8": 3,
            "int16": 4,
            is_hybrid_per_channel: 5,
            _is_grouped: 6,
            has_int4_weights: 7,
        },
        traits=Trait.IMAGE | Trait.WEIGHTED | Trait.PRODUCT,
    ),
    Operation(
        "DEPTHWISE_CONV_2D",
        3,
        _infer_depthwise,
        _depthwise,
        REAL,
        "DepthwiseConv2DOptions",
        DILATED,
        {
            _is_dilated: 2,
            "int8": 3,
            is_hybrid: 4,
            "int16": 5,
            is_hybrid_per_channel: 6,
            has_int4_weights: 7,
        },
        derived=lambda op: {"depth_multiplier": op.output.shape[3] // op.operands[0].shape[3]},
        traits=Trait.IMAGE | Trait.WEIGHTED | Trait.PRODUCT,
    ),
    Operation(
        "TRANSPOSE_CONV",
        range(3, 5),
        _infer_transpose_conv,
        _transpose_conv,
        REAL,
        "TransposeConvOptions",
        STRIDED,
        {
            lambda op: op.operands[1].dtype == "int8": 2,
            lambda op: len(op.operands) == 4: 3,
            has_option(ACTIVATION): 4,
        },
        data=2,
        traits=Trait.IMAGE | Trait.WEIGHTED | Trait.PRODUCT,
    ),
    _pool("MAX_POOL_2D", _max_pool, traits=Trait.PICKS),
    _pool("AVERAGE_POOL_2D", _average_pool, traits=Trait.SUMS | Trait.SHARES_SCALE),
    Operation(
        "RESIZE_NEAREST_NEIGHBOR",
        2,
        _infer_resize,
        _resize_nearest,
        REAL,
        "ResizeNearestNeighborOptions",
        RESIZED,
        {
            "int8": 2,
            has_option("align_corners"): 3,
            has_option("half_pixel_centers"): 3,
            "int16": 4,
        },
        moves=True,
        traits=Trait.IMAGE,
    ),
    Operation(
        "RESIZE_BILINEAR",
        2,
        _infer_resize,
        _resize_bilinear,
        REAL,
        "ResizeBilinearOptions",
        RESIZED,
        {"int8": 2, has_option("half_pixel_centers"): 3, "int16": 4},
        traits=Trait.IMAGE | Trait.SUMS | Trait.SHARES_SCALE,
    ),
]
