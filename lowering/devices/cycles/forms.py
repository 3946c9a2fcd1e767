"""Other forms of quantized ops that may keep more of an Ethos-U busy. They differ only in rounding.

The NPU works on 8 or 16 channels at a time, so an image of 3 wastes most of it. Neighbouring pixels
lie end to end in memory, and a RESHAPE makes them one pixel with more channels at no cost.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.devices.rewrites.axes import sliced, to_rank
from lowering.graph.arrays import dequantize, is_per_channel
from lowering.graph.builder import Builder
from lowering.graph.ir import ACTIVATION, Op, Quantization, Tensor
from lowering.graph.kinds import ELEMENTWISE, REDUCTIONS
from lowering.graph.ops.windows import image_margins
from lowering.graph.shapes import with_rank

SHALLOW, FULL_DEPTH = 4, 16


def _is_int8_layer(op: Op, kind: str) -> bool:
    if op.kind != kind or len(op.operands) < 3 or op.output.quantization is None:
        return False
    _, weights, bias = op.operands
    is_baked = weights.data is not None and bias.data is not None and weights.dtype == "int8"
    return is_baked and not np.any(_grid(weights).zero_points)


def _grid(tensor: Tensor) -> Quantization:
    assert tensor.quantization is not None
    return tensor.quantization


def _repeated(out: Builder, like: Tensor, data: np.ndarray, times: int) -> Tensor:
    """A constant whose output channels are those of `like`, several times over."""
    grid = _grid(like)
    if is_per_channel(like):
        scales, zeros = (np.tile(np.ravel(each), times) for each in (grid.scales, grid.zero_points))
        grid = replace(grid, scales=scales, zero_points=zeros)
    return out.constant(data, grid, like.dtype)


def _unpadded(out: Builder, op: Op) -> tuple[Tensor, np.ndarray]:
    """The image of a convolution before any PAD, and all the zeros around each of its axes."""
    image, weights = op.operands[:2]
    margins = np.array(image_margins(op, image.shape, weights.shape))
    pad = out.producer(image)
    if pad and pad.kind == "PAD" and not np.reshape(pad.integers(1), (4, 2))[[0, 3]].any():
        return pad.operands[0], margins + np.reshape(pad.integers(1), (4, 2))
    return image, margins


def _folded_taps(
    taps: np.ndarray, stride: int, margin: int, together: int, counts: tuple[int, int]
) -> tuple[np.ndarray, list[int]]:
    """The filter and the margins, once the width is cut into groups that move with a stride of 1.

    A group of results is `together` pixels. `counts` are the groups of the image and the result.
    """
    filters, height, width, depth = taps.shape
    size = stride * together
    offsets = np.arange(together)[:, None] * stride + np.arange(width) - margin
    first, last = offsets.min() // size, max(offsets.max() // size, counts[0] - counts[1])
    wide = np.zeros((together, filters, height, (last - first + 1) * size, depth), taps.dtype)
    for pixel, columns in enumerate(offsets - first * size):
        wide[pixel][:, :, columns] = taps
    margins = [int(-first), int(last + counts[1] - counts[0])]
    return wide.reshape(together * filters, height, -1, size * depth), margins


def fold_pixels(out: Builder, op: Op, together: int, rows: bool = False) -> Tensor | None:
    """Space to depth for a shallow convolution: along the width, and with `rows` the height too."""
    if not _is_int8_layer(op, "CONV_2D"):
        return None
    (image, margins), (_, weights, bias) = _unpadded(out, op), op.operands
    batch, height, width, depth = image.shape
    down, across = op.options["stride_h"], op.options["stride_w"]
    size, dilations = across * together, [op.options[f"dilation_{a}_factor"] for a in "hw"]
    if depth > SHALLOW or depth != weights.shape[3] or size == 1 or batch > 1 or max(dilations) > 1:
        return None
    if width % size or op.output.shape[2] % together or (rows and down == 1):
        return None
    counts = width // size, op.output.shape[2] // together
    taps, margins[2] = _folded_taps(
        np.asarray(weights.data), across, margins[2, 0], together, counts
    )
    image = out.reshape(image, (1, height, counts[0], size * depth))
    if rows:
        heights = -(-height // down), op.output.shape[1]
        turned, margins[1] = _folded_taps(taps.swapaxes(1, 2), down, margins[1, 0], 1, heights)
        taps, image = turned.swapaxes(1, 2), _rows_into_channels(out, image, down)
    padded = out.op("PAD", image, margins.tolist()) if margins.any() else image
    parameters = (
        _repeated(out, weights, np.ascontiguousarray(taps), together),
        _repeated(out, bias, np.tile(np.asarray(bias.data), together), together),
    )
    strides = {"stride_w": 1, "stride_h": 1 if rows else down}
    return out.copy(op, [padded, *parameters], padding="VALID", **strides)[0]


def _rows_into_channels(out: Builder, image: Tensor, count: int) -> Tensor:
    """Each `count` rows become one, whose pixels have the channels of all of them."""
    _, height, width, depth = image.shape
    if missing := -height % count:
        image = out.op("PAD", image, [[0, 0], [0, missing], [0, 0], [0, 0]])
    bands = out.reshape(image, (1, (height + missing) // count, count * width, depth))
    parts = (sliced(bands, 2, row * width, width, out) for row in range(count))
    return out.op("CONCATENATION", *parts, axis=3)


def fold_margins(out: Builder, op: Op) -> Tensor | None:
    """A PAD before a convolution is SAME padding, for a filter with zero taps that centre it."""
    if not _is_int8_layer(op, "CONV_2D") or op.options["padding"] != "VALID":
        return None
    (image, margins), (padded, weights, bias) = _unpadded(out, op), op.operands
    if image is padded or op.options["dilation_h_factor"] * op.options["dilation_w_factor"] > 1:
        return None
    same = replace(op, options={**op.options, "padding": "SAME"})
    for before, after in (0, 0), (0, 1), (1, 0):
        taps = np.pad(np.asarray(weights.data), [(0, 0), *[(before, after)] * 2, (0, 0)])
        starts = np.array(image_margins(same, image.shape, taps.shape))[1:3, 0]
        if np.array_equal(starts, margins[1:3, 0] + before):
            (result,) = out.copy(same, [image, _repeated(out, weights, taps, 1), bias])
            return result if result.shape == op.output.shape else None
    return None


def convolve_pixels(out: Builder, op: Op) -> Tensor | None:
    """A FULLY_CONNECTED on the channels of an image is a 1x1 convolution of that image."""
    if not _is_int8_layer(op, "FULLY_CONNECTED"):
        return None
    x, weights, bias = op.operands
    image = out.before_reshapes(x)
    if image.rank != 4 or image.shape[3] != weights.shape[1] or image.size == image.shape[3]:
        return None
    taps = _repeated(out, weights, np.asarray(weights.data)[:, None, None], 1)
    options = {ACTIVATION: op.activation}
    return out.op("CONV_2D", image, taps, bias, quantization=op.output.quantization, **options)


def widen_rows(out: Builder, op: Op) -> Tensor | None:
    """An element-wise op on few channels works on runs of pixels, with its constants repeated."""
    if op.kind not in (*ELEMENTWISE, "QUANTIZE") or op.output.quantization is None:
        return None
    depth = with_rank(op.output.shape, 1)[-1]
    length = depth * math.gcd(op.output.size // depth, FULL_DEPTH * 4)
    if depth >= FULL_DEPTH or length == depth:
        return None
    operands = []
    for tensor in op.operands:
        if tensor.size == op.output.size:
            operands.append(out.reshape(tensor, _near_square(tensor.size // length, length)))
        elif tensor.size == 1:
            operands.append(tensor)
        elif tensor.data is not None and tensor.size == tensor.shape[-1] == depth:
            row = np.tile(np.ravel(tensor.data), length // depth)
            operands.append(out.constant(row, tensor.quantization, tensor.dtype))
        else:
            return None
    return out.copy(op, operands)[0]


def _near_square(pixels: int, depth: int) -> tuple[int, ...]:
    height = next(n for n in range(math.isqrt(pixels), 0, -1) if pixels % n == 0)
    return 1, height, pixels // height, depth


def pick_by_convolving(out: Builder, op: Op) -> Tensor | None:
    """A slice of a few channels, as RGB of RGBA, is a product of runs of pixels with ones."""
    cut = out.producer(op.operands[0]) if op.kind == "QUANTIZE" else op
    if (
        cut is None
        or cut.kind != "SLICE"
        or op.output.dtype != "int8"
        or not op.output.quantization
    ):
        return None
    x, begins, _ = cut.operands
    depth, kept = with_rank(x.shape, 1)[-1], with_rank(op.output.shape, 1)[-1]
    together = math.gcd(x.size // depth, FULL_DEPTH)
    if begins.data is None or x.shape[:-1] != op.output.shape[:-1] or depth >= FULL_DEPTH:
        return None
    picks = np.kron(np.eye(together), np.eye(kept, depth, cut.integers(1)[-1])).astype(np.int8)
    image = out.reshape(x, _near_square(x.size // depth // together, together * depth))
    if cut is not op:  # bytes become int8 first
        (image,) = out.copy(op, [image])
    # The largest weight leaves the finest steps for a bias that is folded in later.
    return _weighted(out, "CONV_2D", image, 127 * picks[:, None, None], 1 / 127, _grid(op.output))


def fold_normalization(out: Builder, op: Op) -> Tensor | None:
    """A factor for each channel joins the scales of the convolution before, and a term its bias."""
    if op.kind not in ("MUL", "ADD") or op.output.dtype != "int8":
        return None
    x, constant = op.operands
    layer, depth = out.producer(out.before_reshapes(x)), with_rank(x.shape, 1)[-1]
    if layer is None or not _is_int8_layer(layer, "CONV_2D") or layer.activation != "NONE":
        return None
    image, weights, bias = layer.operands
    filters = weights.shape[0]
    is_by_channel = constant.size == with_rank(constant.shape, 1)[-1] and constant.size in (
        1,
        depth,
    )
    if constant.data is None or not is_by_channel or filters % depth:
        return None
    values = np.resize(dequantize(np.asarray(constant.data), _grid(constant)), filters)
    gains, terms = (values, 0) if op.kind == "MUL" else (np.ones(filters, np.float32), values)
    scales = Quantization(
        np.resize(_grid(weights).scales, filters) * abs(gains), np.zeros(filters, np.int64)
    )
    steps = replace(scales, scales=scales.scales * _grid(image).scales)
    if not steps.scales.all():
        return None
    signs = np.sign(gains).astype(np.int8)
    sums = np.rint(np.asarray(bias.data) * signs + terms / steps.scales.astype(np.float64))
    if np.abs(sums).max() >= 1 << 30 or np.asarray(weights.data).min() < -127:
        return None
    taps = out.constant(np.asarray(weights.data) * signs[:, None, None, None], scales)
    options = {**layer.options, ACTIVATION: op.activation}
    new_bias = out.constant(sums.astype(np.int32), steps)
    return out.op("CONV_2D", image, taps, new_bias, quantization=op.output.quantization, **options)


def _weighted(
    out: Builder, kind: str, image: Tensor, taps: np.ndarray, scale: float, result: Quantization
) -> Tensor:
    """A VALID convolution with no bias, by whole numbers times `scale`."""
    steps = Quantization(np.array([scale], np.float32), np.zeros(1, np.int64))
    sums = replace(steps, scales=steps.scales * _grid(image).scales)
    bias = out.constant(np.zeros(taps.shape[0 if kind == "CONV_2D" else 3], np.int32), sums)
    return out.op(
        kind, image, out.constant(taps, steps), bias, quantization=result, padding="VALID"
    )


def sum_by_convolving(out: Builder, op: Op) -> Tensor | None:
    """A SUM or a MEAN of neighbouring axes is a convolution with ones."""
    x = op.operands[0]
    if op.kind not in ("SUM", "MEAN") or x.dtype != "int8" or op.output.quantization is None:
        return None
    axes = sorted(axis % x.rank for axis in op.integers(1))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    before, after = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    count = x.size // before // after
    scale, grid = 1 / count if op.kind == "MEAN" else 1.0, op.output.quantization
    if after == 1:
        image = out.reshape(x, _near_square(before, count))
        return _weighted(out, "CONV_2D", image, np.ones((1, 1, 1, count), np.int8), scale, grid)
    window = _near_square(count, after) if before == 1 else (1, 1, count, after)
    image = out.reshape(x, (1, before * window[1], *window[2:]))
    return _weighted(out, "DEPTHWISE_CONV_2D", image, np.ones(window, np.int8), scale, grid)


def reduce_along_width(out: Builder, op: Op) -> Tensor | None:
    """A reduction of the channels is one of the width, in an image of one channel."""
    x = op.operands[0]
    if op.kind not in REDUCTIONS or x.quantization is None:
        return None
    is_last = any(axis % x.rank == x.rank - 1 for axis in op.integers(1))
    return to_rank(out, op, rank=4, trailing=1) if is_last else None
