"""Runs a graph in NumPy. A quantized op is run on real numbers, and its result rounded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lowering.graph.arrays import dequantize, quantize, storage
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.lazy import release
from lowering.graph.operation import CLAMPS, require
from lowering.graph.table import operation_of, with_defaults


def evaluate(graph: Graph, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs, by key. A feed may have any shape with the right number of elements."""
    values = {tensor: tensor.data for tensor in graph.outputs.values()}
    for tensor, value in trace(graph, feeds):
        if tensor in values:
            values[tensor] = value
    return {key: np.asarray(values[tensor]) for key, tensor in graph.outputs.items()}


def trace(graph: Graph, feeds: Mapping[str, np.ndarray]) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Each input and each computed tensor with its value, which is kept only while it is needed."""
    last_reader = {tensor: op for op in graph.ops for tensor in op.operands}
    live: dict[Tensor, np.ndarray] = {}
    for key, tensor in graph.inputs.items():
        live[tensor] = np.asarray(feeds[key], storage(tensor.dtype)).reshape(tensor.shape)
        yield tensor, live[tensor]
    for op in graph.ops:
        operands = [live.get(tensor, tensor.data) if tensor else None for tensor in op.inputs]
        for tensor, value in zip(op.outputs, run(op, operands), strict=True):
            live[tensor] = value
            yield tensor, value
        for tensor in op.operands:
            if last_reader[tensor] is op:
                live.pop(tensor, None)


def run(op: Op, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The outputs of one op. Where NumPy can, they are views of the operands."""
    op, operation = with_defaults(op), operation_of(op.kind)
    operands = [None if value is None else np.asarray(value) for value in operands]
    on_reals = not operation.moves
    if on_reals:
        operands = [
            dequantize(value, tensor.quantization)
            if tensor and tensor.quantization and value is not None
            else value
            for tensor, value in zip(op.inputs, operands, strict=True)
        ]
    with np.errstate(all="ignore"):
        results = operation.reference(op, *operands)
        results = results if isinstance(results, list) else [results]
        if op.activation != "NONE":
            results = [np.clip(results[0], *CLAMPS[op.activation])]
        arrays = []
        for tensor, result in zip(op.outputs, map(np.asarray, results), strict=True):
            require(result.shape == tensor.shape, f"{op.kind} gave the shape {result.shape}")
            if on_reals and tensor.quantization:
                result = quantize(result, tensor.quantization, tensor.dtype)
            arrays.append(result.astype(storage(tensor.dtype), copy=False))
    release(*operands)
    return arrays
