"""GELU that a program computes one dispatch at a time, so that no single kernel shows it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from lowering.fuse.editor import Editor, rule
from lowering.fuse.facts import scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.table import OPERATIONS

CURVES = frozenset({"EXP", "TANH", "LOGISTIC"})
ALLOWED = CURVES | {"ADD", "SUB", "MUL", "DIV", "NEG", "ABS", "SIGN", "SQUARE", "POW"}
FEWEST_OPS, MOST_OPS = 4, 40
TOLERANCE = 1e-6


@rule("MUL", "DIV", "ADD", "SUB")
def recognise_gelu(graph: Editor, op: Op) -> Tensor | None:
    """A function of one tensor is GELU if it is within 1e-6 of it on a dense grid and far out."""
    for x, ops in _functions_of_one_tensor(graph, op):
        if len(ops) < FEWEST_OPS or CURVES.isdisjoint(part.kind for part in ops):
            continue
        far = np.logspace(1, 6, 50)
        grid = np.concatenate([np.linspace(-10, 10, 2001), far, -far])
        values = _evaluate(ops, x, grid)
        for approximate in (True, False):
            gelu = OPERATIONS["GELU"].reference(
                Op("GELU", (), (), {"approximate": approximate}), grid
            )
            if np.all(np.abs(values - gelu) <= TOLERANCE * np.maximum(1, np.abs(gelu))):
                for part in ops:
                    graph.credit(part)
                return graph.op("GELU", x, approximate=approximate)
    return None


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


def _evaluate(ops: Sequence[Op], x: Tensor, grid: np.ndarray) -> np.ndarray:
    """In float64, so that only the function is compared and not its rounding."""
    values = {x: grid}
    with np.errstate(all="ignore"):
        for op in reversed(ops):
            operands = [values.get(tensor, scalar(tensor)) for tensor in op.operands]
            values[op.output] = OPERATIONS[op.kind].reference(op, *map(np.asarray, operands))
    return values[ops[0].output]


RULES = (recognise_gelu,)
