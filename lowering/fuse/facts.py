"""Questions that several rules ask about a tensor or an op."""

from __future__ import annotations

import numpy as np

from lowering.fuse.editor import Editor
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.operation import ACTIVATION
from lowering.graph.table import ELEMENTWISE, OPERATIONS

# Accelerators, and older runtimes, stop here.
PREFERRED_RANK = 4
# A fill or a seed this low stands for minus infinity.
LOWEST = -1e30
VIEWS = ("RESHAPE", "TRANSPOSE")
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
SOFTMAXES = ("SOFTMAX", "LOG_SOFTMAX")
POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
IMAGE_OPS = (*CONVOLUTIONS, *POOLS, "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
JUMPS = frozenset({"FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD"})
SEARCHED_OPS = 24


def integers(op: Op, position: int) -> list[int]:
    """The elements of a constant operand."""
    data = op.operands[position].data
    assert data is not None
    return data.ravel().tolist()


def scalar(tensor: Tensor) -> float | None:
    """The value of a constant with one element."""
    plain = tensor.data is not None and tensor.size == 1 and not tensor.quantization
    return tensor.data.item() if plain and tensor.data is not None else None


def activation(op: Op) -> str:
    return op.options.get(ACTIVATION, "NONE")


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def without_units(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def has_as_many_axes(tensor: Tensor, other: Tensor) -> bool:
    return len(without_units(tensor.shape)) >= len(without_units(other.shape))


def last_two_swapped(matrix: Tensor) -> list[int]:
    return [*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2]


def split_constant(op: Op) -> tuple[Tensor, np.ndarray] | None:
    """The run-time operand and the constant of a binary op, if the constant does not enlarge it."""
    for x, other in (op.operands, op.operands[::-1]):
        if other.data is not None and x.data is None and x.shape == op.output.shape:
            return None if other.quantization else (x, other.data)
    return None


def feeds_a_jump(graph: Editor, tensor: Tensor) -> bool:
    """Whether a nearby op rounds or compares it, so that its last bit can change a result."""
    reached = graph.readers(tensor)[:SEARCHED_OPS]
    for op in reached:  # grows as the search goes on
        moves = OPERATIONS[op.kind].moves
        if op.kind in JUMPS or not (moves or op.output.dtype.startswith("float")):
            return True
        if (moves or op.kind in ELEMENTWISE) and len(reached) < SEARCHED_OPS:
            reached.extend(graph.readers(op.output))
    return False
