"""Products over the channels of an image that are better off as 1x1 convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from lowering.fuse.rules.slices import picked_by
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import IMAGE_OPS
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.shapes import with_rank
from lowering.graph.strides import Digit, Order, strides_of

STRIDES = range(1, 5)


def _is_pointwise(op: Op) -> bool:
    """Whether it maps each row by plain constant weights, whatever shape the rows are in."""
    weights = op.operands[1]
    if weights.data is None or weights.dtype != "float32" or len(op.operands) < 3:
        return False
    return op.kind == "FULLY_CONNECTED" or (
        weights.shape[1:] == (1, 1, op.operands[0].shape[3])
        and op.operands[0].shape[:3] == op.output.shape[:3]
    )


def _convolve(graph: Editor, op: Op, image: Tensor, steps: Sequence[int] = (1, 1)) -> Tensor:
    _, weights, bias = op.operands
    graph.credit(op)
    return graph.op(
        "CONV_2D",
        image,
        graph.reshape(weights, (weights.shape[0], 1, 1, weights.shape[-1])),
        bias,
        stride_h=steps[0],
        stride_w=steps[1],
        fused_activation_function=op.activation,
    )


def _cells(shape: Shape, picked: Sequence[range]) -> Order:
    """The elements that a slice from the first one takes, in a form that ignores the shape."""
    strides = strides_of(shape)
    return Order.of(Digit(len(run), run.step * n) for run, n in zip(picked, strides, strict=True))


@rule("FULLY_CONNECTED", "CONV_2D")
def stride_instead_of_slicing(graph: Editor, op: Op) -> Tensor | None:
    """A product over the channels of every other pixel is a 1x1 convolution with a stride."""
    cut = graph.made_by(graph.before_reshapes(op.operands[0]), "SLICE", "STRIDED_SLICE")
    picked = picked_by(cut) if cut and cut.output.size and _is_pointwise(op) else None
    if not cut or not picked or any(run.start for run in picked):
        return None
    source, cells = cut.operands[0], _cells(cut.operands[0].shape, picked)
    for image in dict.fromkeys([graph.before_reshapes(source), source]):
        if image.rank not in (3, 4) or image.shape[-1] != op.operands[1].shape[-1]:
            continue
        shape = with_rank(image.shape, 4)
        for steps in product(STRIDES, STRIDES):
            thinned = [range(0, n, step) for n, step in zip(shape, (1, *steps, 1), strict=True)]
            if _cells(shape, thinned) == cells:
                result = _convolve(graph, op, graph.reshape(image, shape), steps)
                return graph.reshape(result, op.output.shape)
    return None


@rule("RESHAPE")
def convolve_between_images(graph: Editor, op: Op) -> Tensor | None:
    """Rows that become an image's pixels may as well be pixels before the product."""
    rows, shape = op.operands[0], op.output.shape
    layer = graph.made_by(rows, "FULLY_CONNECTED")
    if not layer or not graph.is_private(rows) or not _is_pointwise(layer):
        return None
    readers = graph.readers(op.output)
    is_image = len(shape) == 4 and any(reader.kind in (*IMAGE_OPS, "PAD") for reader in readers)
    if not is_image or shape[3] != rows.shape[-1] or shape[1] * shape[2] == 1:
        return None
    image = graph.reshape(layer.operands[0], (*shape[:3], layer.operands[1].shape[1]))
    return _convolve(graph, layer, image)


RULES = (stride_instead_of_slicing, convolve_between_images)
