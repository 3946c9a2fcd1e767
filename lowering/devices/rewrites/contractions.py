"""Products and convolutions in other forms. Each rule returns None where it does not apply."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.devices.rewrites.axes import sliced
from lowering.graph.arrays import is_per_channel
from lowering.graph.builder import Builder
from lowering.graph.ir import ACTIVATION, Op, Quantization, Shape, Tensor
from lowering.graph.ops.windows import image_margins
from lowering.graph.shapes import last_two_swapped

# Past this many groups or batches, the copies of an op cost more than the device gains.
MAX_COPIES = 32


def matmul_as_fully_connected(out: Builder, op: Op) -> Tensor | None:
    """a @ b == fully_connected(a, transpose(b)): once if b is one matrix, else for each product."""
    left, right = op.operands
    batch = op.output.shape[:-2]
    is_single = math.prod(right.shape[:-2]) == 1
    if not is_single and math.prod(batch) > MAX_COPIES:
        return None
    if right.quantization is not None and np.any(right.quantization.zero_points):
        return None
    left = _swapped(left, out) if op.options["adj_x"] else left
    right = right if op.options["adj_y"] else _swapped(right, out)
    sides = ([_rows(t, out)] if is_single else _matrices(t, batch, out) for t in (left, right))
    grid = op.output.quantization
    products = [
        out.op("FULLY_CONNECTED", x, weights, _zero_bias(x, weights, out), quantization=grid)
        for x, weights in zip(*sides, strict=True)
    ]
    return products[0] if is_single else out.op("CONCATENATION", *products, axis=0)


def _swapped(tensor: Tensor, out: Builder) -> Tensor:
    return out.op("TRANSPOSE", tensor, last_two_swapped(tensor.rank))


def _rows(tensor: Tensor, out: Builder) -> Tensor:
    return out.reshape(tensor, (math.prod(tensor.shape[:-1]), tensor.shape[-1]))


def _matrices(tensor: Tensor, batch: Shape, out: Builder) -> list[Tensor]:
    """The matrix of `tensor` at each position of `batch`, to which it broadcasts."""
    *own, height, _ = tensor.shape
    numbers = np.broadcast_to(np.arange(math.prod(own)).reshape(own), batch)
    return [sliced(_rows(tensor, out), 0, int(n) * height, height, out) for n in numbers.flat]


def _zero_bias(x: Tensor, weights: Tensor, out: Builder) -> Tensor:
    zeros = np.zeros(weights.shape[0])
    if x.quantization is None or weights.quantization is None:
        return out.constant(zeros, dtype=x.dtype)
    scales = np.ravel(x.quantization.scales * weights.quantization.scales).astype(np.float32)
    grid = Quantization(scales, np.zeros(scales.size, np.int64))
    return out.constant(zeros, grid, "int64" if x.dtype == "int16" else "int32")


def plain_fully_connected(out: Builder, op: Op) -> Tensor | None:
    """The oldest form of the op: it has a bias, and its result is a matrix."""
    if len(op.operands) == 3 and not op.options["keep_num_dims"]:
        return None
    x, weights, *bias = op.operands
    operands = [x, weights, *(bias or [_zero_bias(x, weights, out)])]
    return out.copy(op, operands, keep_num_dims=False)[0]


def fully_connected_as_convolution(out: Builder, op: Op) -> Tensor | None:
    """Each row is a pixel, and the weights are a 1x1 filter."""
    if len(op.operands) < 3:
        return None
    x, weights, bias = op.operands
    if weights.data is None or (weights.quantization and weights.quantization.block):
        return None
    depth = weights.shape[1]
    taps = out.constant(weights.data[:, None, None], weights.quantization, weights.dtype)
    image = out.reshape(x, (1, x.size // depth, 1, depth))
    options = {ACTIVATION: op.options[ACTIVATION]}
    return out.op("CONV_2D", image, taps, bias, quantization=op.output.quantization, **options)


def convolve_each_group(out: Builder, op: Op) -> Tensor | None:
    """A grouped convolution is one convolution for each group, joined along the channels."""
    image, weights, bias = op.operands
    depth = weights.shape[3]
    groups = image.shape[3] // depth
    if not 1 < groups <= MAX_COPIES:
        return None
    units = weights.shape[0] // groups
    results: list[Tensor] = []
    for group in range(groups):
        parameters = [_channels(tensor, group * units, units, out) for tensor in (weights, bias)]
        results += out.copy(op, [sliced(image, 3, group * depth, depth, out), *parameters])
    return out.op("CONCATENATION", *results, axis=3)


def _channels(tensor: Tensor, start: int, count: int, out: Builder) -> Tensor:
    """Some output channels of a filter or a bias, with their scales."""
    if tensor.data is None or tensor.quantization is None or not is_per_channel(tensor):
        return sliced(tensor, 0, start, count, out)
    kept, grid = slice(start, start + count), tensor.quantization
    grid = replace(grid, scales=grid.scales[kept], zero_points=grid.zero_points[kept])
    return out.constant(tensor.data[kept], grid, tensor.dtype)


def pad_explicitly(out: Builder, op: Op) -> Tensor | None:
    """A SAME convolution is a VALID one on the image padded with zeros."""
    if op.options["padding"] != "SAME":
        return None
    image, weights, bias = op.operands
    margins = image_margins(op, image.shape, weights.shape)
    padded = out.op("PAD", image, margins) if np.any(margins) else image
    return out.copy(op, [padded, weights, bias], padding="VALID")[0]


def slice_instead_of_striding(out: Builder, op: Op) -> Tensor | None:
    """A 1x1 convolution with a stride reads only the pixels that a strided slice keeps."""
    image, weights, bias = op.operands
    steps = [1, op.options["stride_h"], op.options["stride_w"], 1]
    if weights.shape[1:3] != (1, 1) or max(steps) == 1:
        return None
    kept = out.op("STRIDED_SLICE", image, [0] * 4, image.shape, steps)
    return out.copy(op, [kept, weights, bias], stride_h=1, stride_w=1)[0]
