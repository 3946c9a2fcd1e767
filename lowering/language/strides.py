"""Sees through a buffer whose rows are as long as the text, and so move with the position.

    scores[head * length + t] = s      ...      if (t < length) { scores[head * length + t] }

is a SCATTER_ND and a GATHER under a mask. The elements of `s` are numbered and sent that way at
every position. If the mask only ever lets one and the same through to a place, it is read directly.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.edit import expand_ops
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Op, Tensor, prune
from lowering.language.ports import REARRANGING
from lowering.language.positions import Positions
from lowering.language.roles import Step

MOST_EXACT_NUMBERS = 1 << 23  # twice as many are exact in float32


def without_moving_rows(step: Step) -> Step:
    known, producers = Positions(step).known, step.graph.producers()
    proven: dict[Hashable, np.ndarray | None] = {}

    def is_data(tensor: Tensor) -> bool:
        return tensor.data is None and tensor not in known

    def expansion(out: Builder, select: Op) -> Tensor | None:
        path, op = list[Op](), select
        while (
            op.kind in (*REARRANGING, "SELECT_V2", "SCATTER_ND", "DIV") and op.activation == "NONE"
        ):
            source = op.operands[op.kind in ("SELECT_V2", "SCATTER_ND")]
            others = op.operands[:1] if op.kind == "SELECT_V2" else set(op.operands) - {source}
            if select.kind != "SELECT_V2" or any(map(is_data, others)) or source not in producers:
                return None
            path.insert(0, op)
            if op.kind == "SELECT_V2" and any(each.kind == "SCATTER_ND" for each in path):
                break
            op = producers[source]
        else:
            return None
        # Layers differ only in their data.
        key = tuple(
            (
                op.kind,
                str(op.options),
                t.shape,
                t in known and t,
                t.data is None or t.data.tobytes(),
            )
            for op in path
            for t in op.operands
        )
        if key not in proven:
            proven[key] = _origins(step, path, {t for x in path for t in x.operands if is_data(t)})
        if (origins := proven[key]) is None:
            return None
        picked = out.op("GATHER", out.reshape(source, [source.size]), origins)
        test, _, fill = select.operands
        return out.op("SELECT_V2", test, out.reshape(picked, select.output.shape), fill)

    return replace(step, graph=expand_ops(step.graph, expansion, ()))


def _origins(step: Step, path: list[Op], data: set[Tensor]) -> np.ndarray | None:
    """For each element that the last select keeps, which one the first select was given."""
    source, (test, result, _) = path[0].operands[1], path[-1].operands
    if source.size > MOST_EXACT_NUMBERS or any(t.dtype != "float32" for t in data):
        return None
    # No sum of two of these numbers is one of them, nor is a quotient, nor the NaN of other data.
    numbers = np.arange(source.size, 2 * source.size, dtype=np.float32)
    ports = {str(n): t for n, t in enumerate(data - {t for op in path for t in op.outputs})}
    feeds = {k: numbers if t is source else np.full(t.size, np.nan, "f4") for k, t in ports.items()}
    ops = tuple(op for op in step.graph.ops if {*op.outputs}.isdisjoint(ports.values()))
    sums = next(op.output for op in path if op.kind == "SCATTER_ND")
    outputs = {"test": test, "result": result, "sums": sums}
    graph = prune(Graph({**ports, "position": step.position}, outputs, ops))
    shape = path[-1].output.shape
    origins = np.full(shape, -1, np.float32)
    for position in range(step.context):
        found = evaluate(graph, {**feeds, "position": np.array(position)})
        kept, seen = found["test"], found["result"] - source.size
        origins = np.where(kept & (origins < 0), seen, origins)
        is_right = (seen == origins) & (seen >= 0) | ~kept
        if not is_right.all() or not found["sums"].max() < 2 * source.size:
            return None
    return np.maximum(origins, 0).astype(np.int32).ravel()
