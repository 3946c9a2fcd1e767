"""The same work on tensors of other shapes. These rules add only RESHAPEs, which cost nothing."""

from __future__ import annotations

import math

import numpy as np

from lowering.devices.rewrites.axes import sliced
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor
from lowering.graph.shapes import with_rank

# A row this long keeps a CPU's vector loop busy.
_GOOD_ROW, _LONGEST_ROW = 1024, 1 << 16


def without_scalars(out: Builder, op: Op) -> Tensor | None:
    """A computed scalar is a vector of one element."""
    scalars = {tensor for tensor in op.operands if tensor.data is None and not tensor.rank}
    operands = [out.reshape(t, (1,)) if t in scalars else t for t in op.operands]
    return out.copy(op, operands)[0] if scalars else None


def with_equal_ranks(out: Builder, op: Op) -> Tensor | None:
    """Broadcasting puts axes of extent 1 in front of an operand of lower rank."""
    rank = op.output.rank
    short = {t for t in op.operands if t.rank < rank and (t.size > 1 or t.data is None)}
    operands = [out.reshape(t, with_rank(t.shape, rank)) if t in short else t for t in op.operands]
    return out.copy(op, operands)[0] if short else None


def multiply_rows(out: Builder, op: Op, rank: int = 2) -> Tensor | None:
    """A FULLY_CONNECTED reads its input as a matrix, whatever its shape."""
    x, weights, *bias = op.operands
    rows = out.reshape(x, with_rank((x.size // weights.shape[1], weights.shape[1]), rank))
    return None if rows is x else out.copy(op, [rows, weights, *bias], keep_num_dims=False)[0]


def pad_whole_rows(out: Builder, op: Op) -> Tensor | None:
    """A border of an image is one of its rows, when the pixels of each are laid end to end."""
    image, margins = op.operands[0], op.integers(1)
    if image.rank != 4 or any(margins[6:]):
        return None
    batch, height, width, depth = image.shape
    wide = np.reshape([0, 0, *margins[:4], margins[4] * depth, margins[5] * depth], (4, 2))
    rows = out.reshape(image, (1, batch, height, width * depth))
    return out.copy(op, [rows, wide.tolist(), *op.operands[2:]])[0]


def spread_integer(out: Builder, op: Op) -> Tensor | None:
    """An integer constant of one element is a row of such elements."""
    size = op.output.size
    length = next((n for n in range(min(size, _GOOD_ROW), 15, -1) if size % n == 0), size)
    scalars = {t for t in op.operands if t.data is not None and t.size == 1 and t.dtype == "int32"}
    if not scalars or length > _LONGEST_ROW or any(t.size < size for t in {*op.operands} - scalars):
        return None
    operands = [
        np.full((1, 1, 1, length), tensor.data, np.int32)
        if tensor in scalars
        else out.reshape(tensor, (1, 1, size // length, length))
        for tensor in op.operands
    ]
    return out.copy(op, operands)[0]


def moving_axis(op: Op) -> int | None:
    """The one axis along which a DYNAMIC_UPDATE_SLICE has room to move. Other starts are idle."""
    pairs = enumerate(zip(op.operands[0].shape, op.operands[1].shape, strict=True))
    axes = [axis for axis, (whole, part) in pairs if whole != part]
    return axes[0] if len(axes) == 1 else None


def as_rows(out: Builder, tensor: Tensor, axis: int) -> Tensor:
    """`tensor` with four axes, of which `axis` has become the second."""
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    return out.reshape(tensor, (math.prod(before), tensor.shape[axis], 1, math.prod(after)))


def update_rows(out: Builder, op: Op) -> Tensor | None:
    """An update along one axis is one of the rows of an image, which is the form of a KV cache."""
    if (axis := moving_axis(op)) is None:
        return None
    whole, part, starts = op.operands
    start = sliced(starts, 0, axis, 1, out)
    starts = out.op("MUL", start, np.array([0, 1, 0, 0], start.dtype))
    return out.copy(op, [as_rows(out, whole, axis), as_rows(out, part, axis), starts])[0]
