"""Padding that a convolution or a pool can do by itself."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import LOWEST
from lowering.fuse.rules.clamps import bounds
from lowering.fuse.rules.slices import fill_of, margins_of
from lowering.graph.ir import Op, Tensor
from lowering.graph.ops.windows import slides


def _neutral_pad(graph: Editor, op: Op) -> Op | None:
    """The pad before `op`, if it only widens the image, with cells that do not affect `op`."""
    pad = graph.made_by(op.operands[0], "PAD", "PADV2")
    fill = fill_of(pad) if pad else None
    if not pad or fill is None or op.options["padding"] != "VALID" or margins_of(pad)[[0, 3]].any():
        return None
    if op.kind == "MAX_POOL_2D":
        return pad if fill <= max(LOWEST, bounds(graph, pad.operands[0])[0]) else None
    return pad if fill == 0 else None


@rule("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
def pad_implicitly(graph: Editor, op: Op) -> Tensor | None:
    """Windows that start at the same cells, and are as many, cover the same cells."""
    if not (pad := _neutral_pad(graph, op)):
        return None
    x = pad.operands[0]
    window = slides(op.options, op.operands[1].shape if len(op.operands) > 1 else None)
    for padding in ("VALID", "SAME"):
        if all(
            slide.positions(x.shape[axis], padding) == op.output.shape[axis]
            and slide.margins(x.shape[axis], padding)[0] == margins_of(pad)[axis, 0]
            for axis, slide in enumerate(window, 1)
        ):
            return graph.remake(op, [x, *op.inputs[1:]], padding=padding)
    return None


@rule("MAX_POOL_2D")
def pad_with_zeros(graph: Editor, op: Op) -> Tensor | None:
    """Beside values that are not negative, zero is as low as minus infinity, and PAD is common."""
    pad = _neutral_pad(graph, op)
    if not pad or pad.kind != "PADV2" or bounds(graph, pad.operands[0])[0] < 0:
        return None
    sizes = [slide.size for slide in slides(op.options, None)]
    if np.any(margins_of(pad)[1:3].max(axis=1) >= sizes):
        return None
    return graph.remake(op, [graph.op("PAD", *pad.inputs[:2])])


RULES = (pad_implicitly, pad_with_zeros)
