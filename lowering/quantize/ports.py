"""`--io float` for buffers that the kernel keeps as f16."""

from __future__ import annotations

from dataclasses import replace

from lowering.graph.builder import prune
from lowering.graph.edit import with_tensors
from lowering.graph.ir import Graph, Op, Tensor


def with_float32_ports(graph: Graph) -> Graph:
    """Casts at the edges. Where the graph casts straight back, both casts go."""
    if all(t.dtype != "float16" for t in (*graph.inputs.values(), *graph.outputs.values())):
        return graph
    # The float32 form of each float16 tensor that has one.
    wide = {t: _widened(t) for t in graph.inputs.values() if t.dtype == "float16"}
    ops = [Op("CAST", (wide[tensor],), (tensor,)) for tensor in wide]
    fed = dict(wide)
    skipped: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        x = op.operands[0]
        if op.kind == "CAST" and x in fed and op.output.dtype == "float32":
            skipped[op.output] = fed[x]
            continue
        if op.kind == "CAST" and (x.dtype, op.output.dtype) == ("float32", "float16"):
            wide[op.output] = x
        ops.append(op)
    producers = graph.producers()
    for tensor in graph.outputs.values():
        if tensor.dtype == "float16" and tensor not in wide:
            wide[tensor] = _widened(tensor)
            if last := producers.get(tensor):
                ops.append(Op("CAST", (tensor,), (wide[tensor],), {}, last.spans, last.steps))
    inputs, outputs = (
        {key: wide.get(tensor, tensor) for key, tensor in side.items()}
        for side in (graph.inputs, graph.outputs)
    )
    return prune(with_tensors(Graph(inputs, outputs, tuple(ops)), skipped))


def _widened(tensor: Tensor) -> Tensor:
    data = None if tensor.data is None else tensor.data.astype("float32")
    return replace(tensor, dtype="float32", data=data)
