"""Questions that several rules ask about a tensor or an op."""

from __future__ import annotations

import math

import numpy as np

from lowering.fuse.editor import Editor
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE
from lowering.graph.shapes import without_units
from lowering.graph.table import OPERATIONS

# Accelerators, and older runtimes, stop here.
PREFERRED_RANK = 4
# A fill or a seed this low stands for minus infinity.
LOWEST = -1e30
JUMPS = frozenset({"FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD"})
SEARCHED_OPS = 24
# The relative error of a float32 constant after two or three roundings.
ROUNDING = 2e-7


def scalar(tensor: Tensor) -> float | None:
    """The value of a constant with one element."""
    if tensor.data is None or tensor.size != 1 or tensor.quantization:
        return None
    return tensor.data.item()


def is_same_float(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=ROUNDING)


def is_plain_float(op: Op) -> bool:
    return op.output.dtype == "float32" and op.activation == "NONE"


def float_source(graph: Editor, tensor: Tensor, *kinds: str, private: bool = False) -> Op | None:
    """The plain float op that made `tensor` in any shape. If `private`, for no other reader."""
    op = graph.made_by(graph.before_reshapes(tensor), *kinds)
    if not op or not is_plain_float(op):
        return None
    return op if not private or op in graph.private_path(tensor, ("RESHAPE",)) else None


def has_as_many_axes(tensor: Tensor, other: Tensor) -> bool:
    return len(without_units(tensor.shape)) >= len(without_units(other.shape))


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
