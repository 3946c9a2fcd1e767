"""`--io float` for buffers that the kernel keeps as f16."""

from __future__ import annotations

from dataclasses import replace

from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Tensor


def with_float32_ports(graph: Graph) -> Graph:
    """Casts at the edges. Where the graph casts straight back, both casts go."""
    if all(t.dtype != "float16" for t in (*graph.inputs.values(), *graph.outputs.values())):
        return graph
    builder = Builder()

    def cast(tensor: Tensor, dtype: str) -> Tensor:
        producer = builder.producer(tensor)
        if producer and producer.kind == "CAST" and producer.operands[0].dtype == dtype:
            return producer.operands[0]
        return tensor if tensor.dtype == dtype else builder.op("CAST", tensor, dtype=dtype)

    inputs = {
        key: replace(tensor, dtype="float32") if tensor.dtype == "float16" else tensor
        for key, tensor in graph.inputs.items()
    }
    values = {tensor: cast(inputs[key], tensor.dtype) for key, tensor in graph.inputs.items()}
    narrowed = {value for tensor, value in values.items() if tensor.dtype == "float16"}
    for op in graph.ops:
        builder.spans, builder.steps = op.spans, op.steps
        operands = op.inputs_through(values)
        if op.kind == "CAST" and (source := operands[0]) is not None and source in narrowed:
            values[op.output] = cast(source, op.output.dtype)
        else:
            values.update(zip(op.outputs, builder.copy(op, operands), strict=True))
    outputs = {key: values.get(tensor, tensor) for key, tensor in graph.outputs.items()}
    return builder.finish(
        inputs,
        {key: cast(t, "float32") if t.dtype == "float16" else t for key, t in outputs.items()},
    )
