"""Keeps LiteRT from overwriting a tensor that is still needed.

LiteRT lets a RESHAPE share its input's memory, and an op write its result over an operand that has
no other reader. Along a chain of such ops it counts the readers of the first and the last tensor
only, so a tensor in the middle can be lost to its other readers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowering.graph.ir import Graph, Op, Tensor

_IN_PLACE = frozenset({"ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"})


def protect_reshaped(graph: Graph) -> Graph:
    """Later readers of such a tensor read its reshaped view, which then is not written over."""
    producers, readers = graph.producers(), graph.consumers()
    position = {op: n for n, op in enumerate(graph.ops)}

    def endangered(view: Tensor, writer: Op) -> Tensor | None:
        reshape = producers.get(view)
        if not reshape or reshape.kind != "RESHAPE" or view.size != writer.output.size:
            return None
        source = reshape.operands[0]
        is_in_chain = source in producers and producers[source].kind in _IN_PLACE
        is_needed = position[readers[source][-1]] > position[writer]
        return source if is_in_chain and is_needed and len(readers[view]) == 1 else None

    ops: list[Op] = []
    stand_ins: dict[Tensor | None, Tensor] = {}
    for op in graph.ops:
        ops.append(replace(op, inputs=tuple(stand_ins.get(x, x) for x in op.inputs)))
        for view in op.operands if op.kind in _IN_PLACE else ():
            if (source := endangered(view, op)) and source not in stand_ins:
                stand_ins[source] = replace(source, name="")
                shape = Tensor((source.rank,), "int32", np.array(source.shape, np.int32))
                ops.append(
                    replace(producers[view], inputs=(view, shape), outputs=(stand_ins[source],))
                )
    return replace(graph, ops=tuple(ops)) if stand_ins else graph
