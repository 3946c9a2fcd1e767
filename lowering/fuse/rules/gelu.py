"""GELU that a program computes one dispatch at a time, so that no single kernel shows it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lowering.fuse.enclosure import Curve, stays_close
from lowering.fuse.queries import scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.table import OPERATIONS

CURVES = frozenset({"EXP", "TANH", "LOGISTIC"})
ALLOWED = CURVES | {"ADD", "SUB", "MUL", "DIV", "NEG", "ABS", "SIGN", "SQUARE", "POW"}
FEWEST_OPS, MOST_OPS = 4, 40
TOLERANCE = 1e-6
# Both forms have a second derivative below 1, and are straight to float64 beyond this.
STRAIGHT = 16.0


@rule("MUL", "DIV", "ADD", "SUB")
def recognise_gelu(graph: Editor, op: Op) -> Tensor | None:
    """A function of one tensor that is proved to be within 1e-6 of GELU."""
    for x, ops in _functions_of_one_tensor(graph, op):
        if len(ops) < FEWEST_OPS or CURVES.isdisjoint(part.kind for part in ops):
            continue
        for approximate in (True, False):
            if is_gelu(ops[::-1], x, approximate):
                for part in ops:
                    graph.credit(part)
                return graph.op("GELU", x, approximate=approximate)
    return None


def is_gelu(ops: Sequence[Op], x: Tensor, approximate: bool) -> bool:
    return stays_close(ops, x, partial(_gelu, approximate=approximate))


def _gelu(x: np.ndarray, radius: np.ndarray, approximate: bool) -> Curve:
    value = OPERATIONS["GELU"].reference(Op("GELU", (), (), {"approximate": approximate}), x)
    nearest = np.abs(x) - radius
    if approximate:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        density = (1 + 3 * 0.044715 * x**2) / math.sqrt(2 * math.pi) / np.cosh(inner) ** 2
    else:
        density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    size = np.where(x > 0, nearest, np.minimum(nearest, 1))
    return Curve(value, value / x + x * density, 1.0 * (nearest < STRAIGHT), TOLERANCE * size)


def _functions_of_one_tensor(graph: Editor, last: Op) -> Iterator[tuple[Tensor, list[Op]]]:
    """Ever larger groups of ops, last first, that read one tensor and serve only `last`."""
    ops: list[Op] = []
    sources: dict[Tensor, None] = {}
    op: Op | None = last
    while op and len(ops) < MOST_OPS and _is_scalar_function(op):
        ops.append(op)
        sources.pop(op.output, None)
        sources.update(dict.fromkeys(tensor for tensor in op.operands if tensor.data is None))
        if len(sources) == 1:
            yield next(iter(sources)), ops
        inner = (t for t in sources if not graph.is_output(t) and set(graph.readers(t)) <= set(ops))
        op = next(filter(None, map(graph.producer, inner)), None)


def _is_scalar_function(op: Op) -> bool:
    fits = (
        t.shape == op.output.shape if t.data is None else scalar(t) is not None for t in op.operands
    )
    is_plain = op.kind in ALLOWED and op.activation == "NONE"
    return is_plain and op.output.dtype == "float32" and all(fits)


RULES = (recognise_gelu,)
