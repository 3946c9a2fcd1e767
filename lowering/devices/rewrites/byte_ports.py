"""Bytes, such as an image's, for a device that knows uint8 only as a quantized type.

A byte is a quantized number whose scale is 1. Inside the model it is held as int8:

    uint8 ─SLICE→ ─CAST→ f32     becomes     uint8 ─QUANTIZE→ int8 ─SLICE→ ─DEQUANTIZE→ f32
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowering.graph.arrays import unit_grid
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import MOVES

_ZERO = -128


def _is_byte(tensor: Tensor) -> bool:
    return tensor.dtype == "uint8" and tensor.quantization is None


def _suits(op: Op) -> bool:
    """From an integer, a CAST wraps round, which QUANTIZE does not."""
    if op.kind == "CAST":
        return _is_byte(op.operands[0]) or op.operands[0].dtype == "float32"
    return op.kind in MOVES and not op.subgraphs and op.kind != "PAD"


def with_quantized_bytes(graph: Graph) -> Graph:
    """The same bytes at every port. The graph is left as it is if it does arithmetic on them."""
    touching = {op for op in graph.ops if any(map(_is_byte, (*op.operands, *op.outputs)))}
    if not touching or not all(map(_suits, touching)):
        return graph
    out, signed = Builder(), unit_grid(_ZERO)
    inputs, new = dict(graph.inputs), {}
    for key, tensor in graph.inputs.items():
        if _is_byte(tensor):
            inputs[key] = replace(tensor, quantization=unit_grid())
            new[tensor] = out.op("QUANTIZE", inputs[key], dtype="int8", quantization=signed)
    for tensor in filter(_is_byte, graph.tensors()):
        if tensor.data is not None:
            new[tensor] = out.constant(tensor.data.astype(np.int16) + _ZERO, signed, "int8")
    for op in graph.ops:
        out.spans, out.steps = op.spans, op.steps
        operands = op.inputs_through(new)
        if op not in touching:
            results = out.adopt(op, operands)
        elif op.kind != "CAST":
            results = out.ops(op.kind, *operands, **op.options)
        elif _is_byte(op.output):
            whole = out.op("FLOOR", operands[0])
            results = out.ops("QUANTIZE", whole, dtype="int8", quantization=signed)
        else:
            results = out.ops("DEQUANTIZE", operands[0])
            if op.output.dtype != "float32":
                results = out.ops("CAST", results[0], dtype=op.output.dtype)
        new.update(zip(op.outputs, results, strict=True))
    outputs = {
        key: out.op("QUANTIZE", new[tensor], dtype="uint8", quantization=unit_grid())
        if _is_byte(tensor)
        else new.get(tensor, tensor)
        for key, tensor in graph.outputs.items()
    }
    return out.finish(inputs, outputs)
