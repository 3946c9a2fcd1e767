"""`quant_params.json`: the scale and zero point of each quantized tensor of a model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowering.emit import tensor_names
from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Graph, Op, Tensor


def quant_params_json(*graphs: Graph) -> str | None:
    """The file's text for a model of these signatures, or None if nothing in it is quantized."""
    sections: dict[str, list[dict[str, Any]]] = {
        "quantization_params": [],
        "per_channel_params": [],
    }
    for graph in graphs:
        readers, offsets = graph.consumers(), _block_offsets(graph)
        for tensor, name in tensor_names(graph).items():
            if (quantization := tensor.quantization) is None or tensor in offsets:
                continue
            entry: dict[str, Any] = {"name": name}
            if block := quantization.block or _run_length(tensor, readers):
                entry |= {"channel_axis": quantization.axis, "block_size": block}
                sections["per_channel_params"].append(entry)
                continue
            scales = np.ravel(quantization.scales).astype(np.float32).tolist()
            zero_points = np.broadcast_to(np.ravel(quantization.zero_points), len(scales)).tolist()
            if len(scales) == 1:
                entry |= {"scale": scales[0], "zero_point": zero_points[0]}
            else:
                entry |= {"scales": scales, "zero_points": zero_points}
                entry["channel_axis"] = quantization.axis
            sections["per_channel_params" if scales[1:] else "quantization_params"].append(entry)
    # One line for each tensor.
    parts = [
        f'  "{key}": [\n    ' + ",\n    ".join(dict.fromkeys(map(json.dumps, entries))) + "\n  ]"
        for key, entries in sections.items()
        if entries
    ]
    return "{\n" + ",\n".join(parts) + "\n}\n" if parts else None


def _block_offsets(graph: Graph) -> set[Tensor]:
    """The tables of `packed.fast_product`, which belong to the blocks as their scales do."""
    weights = {op.output: op.operands[1] for op in graph.ops if op.kind == "FULLY_CONNECTED"}
    sums = ([weights.get(term) for term in op.operands] for op in graph.ops if op.kind == "ADD")
    return {
        table
        for blocks, table in sums
        if blocks and table and blocks.quantization and blocks.quantization.block
        if table.shape == blocks.quantization.scales.shape
    }


def _run_length(tensor: Tensor, readers: Mapping[Tensor, Sequence[Op]]) -> int:
    """The size of a block, for packed weights that are stored with a row for each. Else 0."""
    if tensor.data is None or not is_per_channel(tensor):
        return 0
    op = next(iter(readers[tensor]), None)
    while op and op.kind in ("DEQUANTIZE", "MUL", "ADD"):
        op = next(iter(readers[op.output]), None)
    is_joined = op and op.kind == "RESHAPE" and op.output.shape[:1] < tensor.shape[:1]
    return tensor.shape[-1] if is_joined or (op and op.kind == "EMBEDDING_LOOKUP") else 0
