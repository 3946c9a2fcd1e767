"""A graph as text, one op a line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.table import OPERATIONS

SHOWN_ELEMENTS = 8
SHORT_TYPES = (("float", "f"), ("uint", "u"), ("int", "i"))


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def format_type(tensor: Tensor) -> str:
    """As in `f32[1,8]`. An extent that may be resized has a `?`."""
    dtype = tensor.dtype
    for long, short in SHORT_TYPES:
        dtype = dtype.replace(long, short)
    signature = tensor.signature or tensor.shape
    extents = (
        f"{n}?" if free < 0 else str(n) for n, free in zip(tensor.shape, signature, strict=False)
    )
    text = f"{dtype}[{','.join(extents)}]"
    if (quantization := tensor.quantization) is None:
        return text
    scales = np.ravel(quantization.scales)
    if scales.size == 1:
        return f"{text}<scale {scales[0]:.6g}, zero {np.ravel(quantization.zero_points)[0]}>"
    if quantization.block:
        return f"{text}<blocks of {quantization.block}>"
    return f"{text}<{scales.size} scales on axis {quantization.axis}>"


def _lines(graph: Graph) -> Iterator[str]:
    names = {tensor: key for key, tensor in graph.inputs.items()}
    for key, tensor in graph.inputs.items():
        yield f"input {key}: {format_type(tensor)}"
    for op in graph.ops:
        arguments = [_operand(tensor, names) for tensor in op.inputs] + format_options(op)
        for tensor in op.outputs:
            names[tensor] = f"%{len(names) - len(graph.inputs)}"
        results = ", ".join(f"{names[tensor]}: {format_type(tensor)}" for tensor in op.outputs)
        yield f"{results} = {op.kind}({', '.join(arguments)})"
        for key, subgraph in op.subgraphs.items():
            yield f"  {key}:"
            yield from (f"    {line}" for line in _lines(subgraph))
    for key, tensor in graph.outputs.items():
        yield f"output {key} = {_operand(tensor, names)}"


def _operand(tensor: Tensor | None, names: dict[Tensor, str]) -> str:
    if tensor is None:
        return "none"
    if tensor in names:
        return names[tensor]
    if tensor.data is None or tensor.size > SHOWN_ELEMENTS or tensor.quantization:
        return f"{tensor.name or 'constant'}: {format_type(tensor)}"
    return _value(tensor.data.tolist())


def format_options(op: Op) -> list[str]:
    """Those that differ from their defaults."""
    defaults = OPERATIONS[op.kind].defaults if op.kind in OPERATIONS else {}
    return [
        f"{key}={_value(value)}"
        for key, value in op.options.items()
        if not isinstance(value, Graph) and (key not in defaults or value != defaults[key])
    ]


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
