"""Runs a graph in NumPy. A quantized op is run on real numbers, and its result rounded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowering.graph.arrays import dequantize, quantize, storage
from lowering.graph.ir import Graph, Op, Tensor, prune
from lowering.graph.lazy import release
from lowering.graph.operation import CLAMPS, InvalidGraph, require
from lowering.graph.table import operation_of, with_defaults

WIDENED_AT_ONCE = 1 << 17
"""So many floats stay in the processor's cache."""
Alteration = Callable[[Tensor, Op | None, np.ndarray], np.ndarray]
"""Changes the value of an op's result, or of an input or a constant, which has no op."""


def evaluate(graph: Graph, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs, by key. A feed may have any shape with the right number of elements."""
    values = {tensor: tensor.data for tensor in graph.outputs.values()}
    for tensor, value in trace(_without_widening(graph), feeds):
        if tensor in values:
            values[tensor] = value
    return {key: np.asarray(values[tensor]) for key, tensor in graph.outputs.items()}


def _without_widening(graph: Graph) -> Graph:
    """Products read packed weights as they are stored, which `run` widens a few rows at a time."""
    if not any(op.kind == "DEQUANTIZE" for op in graph.ops):
        return graph
    stored: dict[Tensor, Tensor] = {}
    ops = []
    for op in graph.ops:
        if op.kind == "DEQUANTIZE" and _is_packed_by_row(op.operands[0]):
            stored[op.output] = op.operands[0]
        elif op.kind == "RESHAPE" and op.operands[0] in stored:
            stored[op.output] = stored[op.operands[0]]
        codes = stored.get(op.operands[1]) if op.kind == "FULLY_CONNECTED" else None
        if codes and codes.shape[0] % op.output.shape[-1] == 0:
            op = replace(op, inputs=(op.inputs[0], codes, *op.inputs[2:]))
        ops.append(op)
    return prune(replace(graph, ops=tuple(ops)))


def _is_packed_by_row(tensor: Tensor) -> bool:
    grid = tensor.quantization
    is_large = tensor.data is not None and tensor.size > WIDENED_AT_ONCE
    return is_large and grid is not None and not grid.axis and not grid.block


def trace(
    graph: Graph, feeds: Mapping[str, np.ndarray], alter: Alteration = lambda _, __, value: value
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Each input and each computed tensor with its value, which is kept only while it is needed."""
    last_reader = {tensor: op for op in graph.ops for tensor in op.operands}
    live: dict[Tensor | None, np.ndarray] = {}
    for key, tensor in graph.inputs.items():
        fed = np.asarray(feeds[key], storage(tensor.dtype)).reshape(tensor.shape)
        live[tensor] = alter(tensor, None, fed)
        yield tensor, live[tensor]
    for op in graph.ops:
        operands = [
            alter(t, None, t.data) if t and t.data is not None else live.get(t) for t in op.inputs
        ]
        for tensor, value in zip(op.outputs, run(op, operands), strict=True):
            live[tensor] = alter(tensor, op, value)
            yield tensor, live[tensor]
        for tensor in op.operands:
            if last_reader[tensor] is op:
                live.pop(tensor, None)


def run(op: Op, operands: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The outputs of one op. Where NumPy can, they are views of the operands."""
    if op.kind == "RESHAPE":  # half of the ops of a step
        return [np.asarray(operands[0], storage(op.output.dtype)).reshape(op.output.shape)]
    op, operation = with_defaults(op), operation_of(op.kind)
    operands = [None if value is None else np.asarray(value) for value in operands]
    on_reals, reference = not operation.moves, operation.reference
    own = _ON_PACKED.get(op.kind)
    if own and op.output.dtype == "float32" and _is_packed_by_row(op.operands[1]):
        reference = own
    elif on_reals:
        operands = [
            dequantize(value, tensor.quantization)
            if tensor and tensor.quantization and value is not None
            else value
            for tensor, value in zip(op.inputs, operands, strict=True)
        ]
    with np.errstate(all="ignore"):
        results = reference(op, *operands)
        results = results if isinstance(results, list) else [results]
        if op.activation != "NONE":
            results = [np.clip(results[0], *CLAMPS[op.activation])]
        arrays = []
        for tensor, result in zip(op.outputs, map(np.asarray, results), strict=True):
            if result.shape != tensor.shape:
                raise InvalidGraph(f"{op.kind} gave the shape {result.shape}")
            if on_reals and tensor.quantization:
                result = quantize(result, tensor.quantization, tensor.dtype)
            arrays.append(result.astype(storage(tensor.dtype), copy=False))
    release(*operands)
    return arrays


def _widened(op: Op, codes: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    grid = op.operands[1].quantization
    assert grid is not None
    scales, zero_points = (
        np.asarray(each.reshape(-1, 1)[rows] if each.size > 1 else each, np.float32)
        for each in (grid.scales, grid.zero_points)
    )
    real = codes[rows].astype(np.float32).reshape(-1, codes.size // len(codes))
    if zero_points.any():
        real -= zero_points
    real *= scales
    return real


def _packed_product(
    op: Op, x: np.ndarray, codes: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    units = op.output.shape[-1]
    width, runs = codes.size // units, len(codes) // units
    x, step = x.reshape(-1, width), runs * max(WIDENED_AT_ONCE // width, 1)
    parts = (_widened(op, codes, slice(at, at + step)) for at in range(0, len(codes), step))
    product = np.concatenate([x @ part.reshape(-1, width).T for part in parts], axis=1)
    return (product if bias is None else product + bias).reshape(op.output.shape)


def _packed_lookup(op: Op, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    require(np.all((rows >= 0) & (rows < len(codes))), "an index is out of range")
    return _widened(op, codes, rows)


_ON_PACKED: dict[str, Callable[..., np.ndarray]] = {
    "FULLY_CONNECTED": _packed_product,
    "EMBEDDING_LOOKUP": _packed_lookup,
}
