"""Padding, cropping and striding that a convolution or a pool can do by itself."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.fuse.queries import LOWEST, is_plain_float
from lowering.fuse.rules.clamps import is_within
from lowering.fuse.rules.slices import fill_of, margins_of, picked_by
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE, IMAGE_OPS, POOLS
from lowering.graph.ops.windows import Slide, slides
from lowering.graph.rewriting.editor import Editor, rule

# A crop that keeps less than this share of an image saves enough work to stay where it is.
MOSTLY = 0.7


def _window(op: Op) -> tuple[Slide, Slide]:
    return slides(op.options, None if op.kind in POOLS else op.operands[1].shape)


def _thinning(graph: Editor, image: Tensor) -> tuple[Tensor, list[int]] | None:
    """What `image` is cut from and the steps, if only rows and columns go, but not the first."""
    cut = graph.made_by(image, "SLICE", "STRIDED_SLICE")
    picked = picked_by(cut) if cut and image.size else None
    if not cut or not picked or any(run.start or run.step < 0 for run in picked):
        return None
    before, after = cut.operands[0].shape, image.shape
    is_spatial = (before[0], before[3]) == (after[0], after[3])
    return (cut.operands[0], [run.step for run in picked[1:3]]) if is_spatial else None


@rule("CONV_2D", "DEPTHWISE_CONV_2D", *POOLS)
def crop_implicitly(graph: Editor, op: Op) -> Tensor | None:
    """Rows that no window reaches may stay, and so may those that a one-cell window steps over."""
    pad = graph.made_by(op.operands[0], "PAD", "PADV2")
    image = (pad or op).operands[0]
    found = _thinning(graph, image)
    if not found or op.options["padding"] != "VALID":
        return None
    (x, steps), strides = found, {}
    margins = margins_of(pad) if pad else np.zeros((4, 2), int)
    for axis, side, step, slide in zip((1, 2), "hw", steps, _window(op), strict=True):
        needs_thinning = step > 1 and (pad or slide.size > 1)
        pads_the_cut = x.shape[axis] > image.shape[axis] and margins[axis, 1]
        if needs_thinning or pads_the_cut:
            return None
        strides[f"stride_{side}"] = stride = slide.stride * step
        extent = x.shape[axis] + margins[axis].sum()
        if replace(slide, stride=stride).positions(extent, "VALID") != op.output.shape[axis]:
            return None
    source = graph.remake(pad, [x, *pad.inputs[1:]]) if pad else x
    return graph.remake(op, [source, *op.inputs[1:]], **strides)


@rule(*ELEMENTWISE)
def crop_after_computing(graph: Editor, op: Op) -> Tensor | None:
    """f(x[:h, :w]) == f(x)[:h, :w], so that f can join the window before, and the crop the next."""
    varying = [x for x in op.operands if x.data is None or x.size > math.prod(x.shape[-1:])]
    if len(varying) != 1 or not is_plain_float(op) or (image := varying[0]).rank != 4:
        return None
    found = _thinning(graph, image) if graph.is_private(image) else None
    if not found or image.shape != op.output.shape or image.size < MOSTLY * (x := found[0]).size:
        return None
    cut, above = graph.producer(image), graph.private_path(x, ELEMENTWISE)
    if not cut or not above or above[-1].kind not in IMAGE_OPS or x.dtype != "float32":
        return None
    return graph.remake(cut, [graph.remake(op, op.inputs_through({image: x})), *cut.inputs[1:]])


def _neutral_pad(graph: Editor, op: Op) -> Op | None:
    """The pad before `op`, if it only widens the image, with cells that do not affect `op`."""
    pad = graph.made_by(op.operands[0], "PAD", "PADV2")
    fill = fill_of(pad) if pad else None
    if not pad or fill is None or op.options["padding"] != "VALID" or margins_of(pad)[[0, 3]].any():
        return None
    if op.kind == "MAX_POOL_2D":
        return pad if fill <= LOWEST or is_within(graph, pad.operands[0], fill) else None
    return pad if fill == 0 else None


@rule("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
def pad_implicitly(graph: Editor, op: Op) -> Tensor | None:
    """Windows that start at the same cells, and are as many, cover the same cells."""
    if not (pad := _neutral_pad(graph, op)):
        return None
    x = pad.operands[0]
    for padding in ("VALID", "SAME"):
        if all(
            slide.positions(x.shape[axis], padding) == op.output.shape[axis]
            and slide.margins(x.shape[axis], padding)[0] == margins_of(pad)[axis, 0]
            for axis, slide in enumerate(_window(op), 1)
        ):
            return graph.remake(op, [x, *op.inputs[1:]], padding=padding)
    return None


@rule("MAX_POOL_2D")
def pad_with_zeros(graph: Editor, op: Op) -> Tensor | None:
    """Beside values that are not negative, zero is as low as minus infinity, and PAD is common."""
    pad = _neutral_pad(graph, op)
    if not pad or pad.kind != "PADV2" or not is_within(graph, pad.operands[0], 0):
        return None
    sizes = [slide.size for slide in slides(op.options, None)]
    if np.any(margins_of(pad)[1:3].max(axis=1) >= sizes):
        return None
    return graph.remake(op, [graph.op("PAD", *pad.inputs[:2])])


RULES = (crop_implicitly, pad_implicitly, pad_with_zeros)
