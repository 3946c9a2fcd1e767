"""Questions that several rules ask about a tensor or an op."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import COMPARISONS, NAMED_CLAMPS, VIEWS, having
from lowering.graph.rewriting.bounds import Bounds
from lowering.graph.rewriting.editor import Editor
from lowering.graph.shapes import without_units
from lowering.graph.table import OPERATIONS
from lowering.graph.traits import Trait

# Accelerators, and older runtimes, stop here.
PREFERRED_RANK = 4
# A fill this low is minus infinity: LiteRT's own arithmetic turns one into the other.
LOWEST = -3e38
# No data is this large.
EXTREME = 1e29
# The results of these are rounded to their own size, unless the data is special.
ROUNDING_OPS = having(Trait.PRODUCT | Trait.ROUNDED)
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
    op = graph.plain_source(tensor, *kinds)
    return op if not private or op in graph.private_path(tensor, ("RESHAPE",)) else None


def count_readers(graph: Editor, tensor: Tensor, ignored: Container[str] = ()) -> int:
    """The ops that read it in any shape, but for `ignored` kinds, and the outputs that it is."""
    return graph.is_output(tensor) + sum(
        count_readers(graph, op.output, ignored) if op.kind == "RESHAPE" else op.kind not in ignored
        for op in graph.readers(tensor)
    )


def has_as_many_axes(tensor: Tensor, other: Tensor) -> bool:
    return len(without_units(tensor.shape)) >= len(without_units(other.shape))


def split_constant(op: Op) -> tuple[Tensor, np.ndarray] | None:
    """The run-time operand and the constant of a binary op, if the constant does not enlarge it."""
    for x, other in (op.operands, op.operands[::-1]):
        if other.data is not None and x.data is None and x.shape == op.output.shape:
            return None if other.quantization else (x, other.data)
    return None


class Threshold(NamedTuple):
    """A comparison of `x` with the number `limit`."""

    op: Op
    x: Tensor
    limit: float

    def at(self, value: float) -> bool:
        """Its result where x has this value."""
        operands = (value if tensor is self.x else self.limit for tensor in self.op.operands)
        return bool(OPERATIONS[self.op.kind].reference(self.op, *operands))


def threshold_of(graph: Editor, condition: Tensor) -> Threshold | None:
    op = graph.made_by(graph.before_reshapes(condition), *COMPARISONS)
    split = split_constant(op) if op else None
    return Threshold(op, split[0], split[1].item()) if op and split and split[1].size == 1 else None


def bounds_against(graph: Editor, tensor: Tensor, limit: float) -> Bounds:
    """Its bounds for a comparison with `limit`. Promises count only against a mask or a seed."""
    return (graph.promised if abs(limit) >= EXTREME else graph.bounds).of(tensor)


def multiplies_exactly(factors: np.ndarray | float) -> bool:
    """Whether each is zero or a power of two."""
    fractions = np.abs(np.frexp(factors)[0])
    return bool(((fractions == 0) | (fractions == 0.5)).all())


def is_rounded(graph: Editor, tensor: Tensor) -> bool:
    """Whether the kernel has just rounded it, so that one more error of its own size is small.

    An input is not: its difference from a nearby number is exact.
    """
    op = graph.producer(graph.before_reshapes(tensor, (*VIEWS, *NAMED_CLAMPS, "MAX_POOL_2D")))
    if not op or op.kind not in ROUNDING_OPS:
        return False
    split = split_constant(op) if op.kind in ("MUL", "DIV") else None
    return not (split and multiplies_exactly(split[1]))
