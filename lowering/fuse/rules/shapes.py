"""Reshapes and broadcasts that are idle, or that a neighbour can do."""

from __future__ import annotations

import math

import numpy as np

from lowering.fuse.layout.values import transposition_to
from lowering.fuse.queries import PREFERRED_RANK
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import REDUCTIONS, SOFTMAXES, having
from lowering.graph.operation import broadcast
from lowering.graph.repeats import is_upsampling, repeat
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.rewriting.runs import composed, repeated_runs
from lowering.graph.strides import Order
from lowering.graph.table import takes
from lowering.graph.traits import Trait

BROADCASTING = having(Trait.ELEMENTWISE, without=Trait.ONE_SHAPE)


@rule("RESHAPE")
def merge_reshapes(graph: Editor, op: Op) -> Tensor | None:
    """Only the last shape counts."""
    x = op.operands[0]
    if x.shape == op.output.shape or graph.made_by(x, "RESHAPE"):
        return graph.reshape(x, op.output.shape)
    return None


@rule("TRANSPOSE")
def reshape_instead_of_transpose(graph: Editor, op: Op) -> Tensor | None:
    """Moving axes of extent 1 moves no element."""
    x = op.operands[0]
    moved = [axis for axis in op.integers(1) if x.shape[axis] != 1]
    return graph.reshape(x, op.output.shape) if moved == sorted(moved) else None


@rule("BROADCAST_TO", "TILE", "PAD", "PADV2", "MIRROR_PAD", "SLICE", *REDUCTIONS)
def drop_idle_resizing(graph: Editor, op: Op) -> Tensor | None:
    """These change nothing when they keep the number of elements."""
    x = op.operands[0]
    idle = x.size == op.output.size > 0 and x.quantization is op.output.quantization
    return graph.reshape(x, op.output.shape) if idle else None


@rule("RESHAPE")
def reshape_the_operands(graph: Editor, op: Op) -> Tensor | None:
    """reshape(f(x)) == f(reshape(x)), which saves a reshape if x is reshaped anyway."""
    x, shape = op.operands[0], op.output.shape
    above = graph.made_by(x, *BROADCASTING, *SOFTMAXES)
    if not above or not graph.is_private(x) or len(shape) > PREFERRED_RANK:
        return None
    if above.kind in SOFTMAXES and shape[-1:] != x.shape[-1:]:
        return None
    spanning = [tensor for tensor in above.operands if tensor.size > 1 or tensor.rank > len(shape)]
    if not spanning or any(tensor.size != x.size for tensor in spanning):
        return None
    # One operand may need a new reshape if it is an input, which can then take that shape.
    costly = {tensor for tensor in spanning if not _is_reshaped(graph, tensor, shape)}
    affordable = 0 if graph.is_output(op.output) else 1
    if len(costly) > affordable or any(map(graph.producer, costly)):
        return None
    return graph.remake(
        above, [graph.reshape(t, shape) if t in spanning else t for t in above.operands]
    )


@rule("RESHAPE")
def reshape_before_transposing(graph: Editor, op: Op) -> Tensor | None:
    """Axes that are split after a transpose can be split before it, by an input or a reshape."""
    x = op.operands[0]
    above = graph.made_by(x, "TRANSPOSE")
    if not above or not graph.is_private(x) or op.output.rank > PREFERRED_RANK or not x.size:
        return None
    source = above.operands[0]
    is_input = not graph.producer(source) and not graph.is_output(op.output)
    if not graph.is_private(source) or not (is_input or graph.made_by(source, "RESHAPE")):
        return None
    order = Order.plain(x.size).transposed(source.shape, above.integers(1))
    form = transposition_to(order, op.output.shape) if order else None
    return graph.remake(above, [graph.reshape(source, form[0]), form[1]]) if form else None


def _is_reshaped(graph: Editor, tensor: Tensor, shape: Shape) -> bool:
    """Whether it can be had in `shape` without one more reshape."""
    source = graph.before_reshapes(tensor)
    if source.shape == shape or (source is not tensor and graph.is_private(tensor)):
        return True
    return any(op.kind == "RESHAPE" and op.output.shape == shape for op in graph.readers(source))


@rule(*BROADCASTING)
def broadcast_implicitly(graph: Editor, op: Op) -> Tensor | None:
    """f(broadcast(a), b) == broadcast(f(a, b)), and the outer broadcast is often idle."""
    growths = [graph.made_by(tensor, "BROADCAST_TO") for tensor in op.operands]
    if not any(growths):
        return None
    operands = [g.operands[0] if g else t for g, t in zip(growths, op.operands, strict=True)]
    if broadcast(*(tensor.shape for tensor in operands)) == op.output.shape:
        return graph.remake(op, operands)
    if takes("BROADCAST_TO", op.output) and all(graph.is_private(g.output) for g in growths if g):
        return graph.op("BROADCAST_TO", graph.remake(op, operands), op.output.shape)
    return None


@rule("BROADCAST_TO")
def merge_broadcasts(graph: Editor, op: Op) -> Tensor | None:
    """Two broadcasts are one, which is an upsampling if they repeat rows and columns."""
    path = graph.private_path(op.operands[0], ("RESHAPE",))
    if not path or path[-1].kind != "BROADCAST_TO" or not op.output.size:
        return None
    outer, inner = (repeated_runs(o.operands[0].shape, o.output.shape) for o in (op, path[-1]))
    x, runs = path[-1].operands[0], composed(outer, inner)
    if not runs or (len(runs) > PREFERRED_RANK and not is_upsampling(x, runs)):
        return None
    graph.credit(path[-1])
    return graph.reshape(repeat(graph, x, runs), op.output.shape)


@rule(*BROADCASTING)
def shrink_repeated_constant(graph: Editor, op: Op) -> Tensor | None:
    """A constant that repeats along an axis need not have that axis."""
    if not any(x.data is None and x.shape == op.output.shape for x in op.operands):
        return None
    operands = [_shrunk(graph, tensor) for tensor in op.operands]
    return graph.remake(op, operands) if tuple(operands) != op.operands else None


def _shrunk(graph: Editor, tensor: Tensor) -> Tensor:
    data = tensor.data
    if data is None or tensor.size <= 1 or tensor.quantization:
        return tensor
    for axis, extent in enumerate(tensor.shape):
        last = (extent - 1) * math.prod(data.shape[axis + 1 :])
        if extent > 1 and data.item(0) == data.item(last):
            first = data[(*(slice(None),) * axis, slice(1))]
            data = first if np.all(data == first) else data
    if data.size == tensor.size:
        return tensor
    return graph.constant(data.reshape(()) if data.size == 1 else data, name=tensor.name)


RULES = (
    merge_reshapes,
    reshape_instead_of_transpose,
    drop_idle_resizing,
    merge_broadcasts,
    broadcast_implicitly,
    shrink_repeated_constant,
)
