"""`quant_params.json`: the scale and zero point of each quantized tensor of a model."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from lowering.emit import tensor_names
from lowering.graph.ir import Graph


def quant_params_json(*graphs: Graph) -> str | None:
    """The file's text for a model of these signatures, or None if nothing in it is quantized."""
    sections: dict[str, list[dict[str, Any]]] = {
        "quantization_params": [],
        "per_channel_params": [],
    }
    for graph in graphs:
        for tensor, name in tensor_names(graph).items():
            if (quantization := tensor.quantization) is None:
                continue
            scales = np.ravel(quantization.scales).astype(np.float32).tolist()
            zero_points = np.broadcast_to(np.ravel(quantization.zero_points), len(scales)).tolist()
            if len(scales) == 1:
                entry = {"name": name, "scale": scales[0], "zero_point": zero_points[0]}
                sections["quantization_params"].append(entry)
                continue
            entry = {"name": name, "scales": scales, "zero_points": zero_points}
            entry["channel_axis"] = quantization.axis
            if quantization.block:
                entry["block_size"] = quantization.block
            sections["per_channel_params"].append(entry)
    # One line for each tensor: a large model has millions of scales.
    parts = [
        f'  "{key}": [\n    ' + ",\n    ".join(dict.fromkeys(map(json.dumps, entries))) + "\n  ]"
        for key, entries in sections.items()
        if entries
    ]
    return "{\n" + ",\n".join(parts) + "\n}\n" if parts else None
