"""The one op that repeats a tensor along new axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor

# Rows, their copies, columns, their copies, and perhaps channels.
UPSAMPLINGS = ([False, True, False, True], [False, True, False, True, False])


def is_upsampling(x: Tensor, axes: Sequence[tuple[int, bool]]) -> bool:
    if [is_new for _, is_new in axes] not in UPSAMPLINGS:
        return False
    rows, down, columns, across = (extent for extent, _ in axes[:4])
    is_exact = resizes_exactly(rows, down) and resizes_exactly(columns, across)
    return is_exact and x.data is None and x.dtype == "float32"


def resizes_exactly(extent: int, factor: int) -> bool:
    """LiteRT finds each source in float32, where 41 * (1 / 41) is below 1."""
    targets = np.arange(extent * factor)
    scale = np.float32(extent) / np.float32(extent * factor)
    return np.array_equal(np.floor(targets.astype(np.float32) * scale), targets // factor)


def repeat(out: Builder, x: Tensor, axes: Sequence[tuple[int, bool]]) -> Tensor:
    """The elements of a tensor with these extents, where x lacks the axes that are marked."""
    if is_upsampling(x, axes):
        rows, down, columns, across = (extent for extent, _ in axes[:4])
        image = out.reshape(x, (1, rows, columns, x.size // (rows * columns)))
        return out.op("RESIZE_NEAREST_NEIGHBOR", image, [rows * down, columns * across])
    narrow = out.reshape(x, (1 if is_new else extent for extent, is_new in axes))
    return out.op("BROADCAST_TO", narrow, [extent for extent, _ in axes])
