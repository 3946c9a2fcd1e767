"""The axes that an op works along, and the same op on a tensor with other axes.

A PAD of [2, 3, 4] along axis 1 is one of [1, 2, 3, 4] along axis 2. The table of operations says
which operands name an axis, or have an entry for each.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import data_position
from lowering.graph.table import OPERATIONS

Labelled = Sequence[tuple[int, Hashable]]
"""The extents of a shape, each with a label, such as the number of the axis that it stands for."""


def active_axes(op: Op) -> list[int] | None:
    """The axes that an op works along, or None if it has none or is in a form that cannot move."""
    row, x = OPERATIONS[op.kind], op.operands[data_position(op)]
    if op.kind == "CONCATENATION" or row.axis is not None:
        axes = [op.options["axis"]] if row.axis is None else op.integers(row.axis)
        return [axis % x.rank for axis in axes]
    is_masked = op.kind == "STRIDED_SLICE" and any(op.options.values())
    if not row.per_axis or is_masked or len(entries(op, 1)) != x.rank:
        return None
    return [
        axis
        for axis, extent in enumerate(x.shape)
        if any(
            np.any(entries(op, position)[axis] != (extent if neutral is None else neutral))
            for position, neutral in row.per_axis.items()
        )
    ]


def entries(op: Op, position: int) -> np.ndarray:
    if (op.kind, position) == ("SLICE", 2):
        return np.array(op.output.shape)
    return np.reshape(op.integers(position), op.operands[position].shape)


def on_axes(
    out: Builder,
    op: Op,
    operands: Sequence[Tensor],
    axes: Labelled,
    unit: Callable[[int], int] = lambda _: 1,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`op` on `operands`, whose `axes` stand for its active ones. A step there is `unit` of its."""
    row, inputs = OPERATIONS[op.kind], list[Any](operands)
    for position, neutral in row.per_axis.items():
        inputs[position] = [
            (entries(op, position)[axis] // unit(axis)).tolist()
            if isinstance(axis, int)
            else (extent if neutral is None else neutral)
            for extent, axis in axes
        ]
    moved = [place for place, (_, axis) in enumerate(axes) if axis is not None]
    if op.kind == "CONCATENATION":
        options["axis"] = moved[0]
    elif row.axis is not None:
        inputs[row.axis] = moved if op.operands[row.axis].rank else moved[0]
    return out.copy(op, inputs, **options)
