"""A model that was read from a file, as text or JSON."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput
from lowering.compiler.model import Bounds, recorded_bounds
from lowering.devices import advice
from lowering.devices.placement import Placement
from lowering.devices.report import placement_report
from lowering.emit import Model, read, tensor_names
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.printer import format_type
from lowering.graph.table import OPERATIONS, version
from lowering.launch.files.reading import parse_json
from nxpu_cli.columns import columns

SCHEMA_VERSION = 1
LONGEST_METADATA = 1 << 20

Placements = Mapping[str, Placement]


def read_model(data: bytes, file: str) -> Model:
    model = read(data, file)
    for graph in model.signatures.values():
        _require_order(graph, file)
    return model


def _require_order(graph: Graph, file: str) -> None:
    """Partitions mean something only if each tensor is computed once, before it is read."""
    last = {tensor: position for position, op in enumerate(graph.ops) for tensor in op.outputs}
    for position, op in enumerate(graph.ops):
        early = any(last.get(tensor, -1) >= position for tensor in op.operands)
        if early or any(last[tensor] != position for tensor in op.outputs):
            fault = (
                "reads a tensor before it is computed" if early else "has a result written twice"
            )
            raise BadInput(f"{file} is a damaged TFLite model: op {position} ({op.kind}) {fault}")


def as_json(model: Model, placements: Placements) -> dict[str, Any]:
    signatures = []
    for key, graph in model.signatures.items():
        signatures.append({"key": key, **_graph_record(graph)})
        if bounds := recorded_bounds(model.metadata, key):
            signatures[-1]["bounds"] = bounds
        if key in placements:
            signatures[-1]["placement"] = placement_report(placements[key])
    return {
        "schema_version": SCHEMA_VERSION,
        "description": model.description,
        "metadata": {name: _metadata(value) for name, value in model.metadata.items()},
        "signatures": signatures,
    }


def _graph_record(graph: Graph) -> dict[str, Any]:
    names = tensor_names(graph)
    return {
        "inputs": {key: names[tensor] for key, tensor in graph.inputs.items()},
        "outputs": {key: names[tensor] for key, tensor in graph.outputs.items()},
        "tensors": [_tensor_record(tensor, names[tensor]) for tensor in graph.tensors()],
        "ops": [
            {
                "op": op.kind,
                "version": version(op),
                "inputs": [tensor and names[tensor] for tensor in op.inputs],
                "outputs": [names[tensor] for tensor in op.outputs],
                "options": {key: _plain(value) for key, value in op.options.items()},
            }
            for op in graph.ops
        ],
    }


def _tensor_record(tensor: Tensor, name: str) -> dict[str, Any]:
    grid = tensor.quantization
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "shape_signature": tensor.signature or tensor.shape,
        "constant": tensor.data is not None,
        "quantization": grid
        and {
            "scales": _plain(np.ravel(grid.scales).tolist()),
            "zero_points": np.ravel(grid.zero_points).tolist(),
            "axis": grid.axis,
            "block": grid.block,
        },
    }


def _plain(value: object) -> object:
    """`value` in a form that strict JSON can hold. A subgraph is only counted."""
    if isinstance(value, Graph):
        return f"<{advice.counted(len(value.ops), 'op')}>"
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else f"<{type(value).__name__}>"


def _metadata(value: bytes) -> object:
    """A JSON object (nxpu writes one), or text, or else just the size."""
    text = value[:LONGEST_METADATA].rstrip(b"\0").decode(errors="replace")
    with suppress(BadInput, ValueError):
        if isinstance(parsed := parse_json(text, "metadata"), dict):
            json.dumps(parsed, allow_nan=False)  # raises on what strict JSON cannot hold
            return parsed
    readable = text.isprintable() and "\ufffd" not in text and len(value) <= LONGEST_METADATA
    return text if readable else f"<{len(value)} bytes>"


def as_text(model: Model, placements: Placements) -> str:
    sections = [_section("description", [(model.description,)] if model.description else [])]
    sections.append(_section("metadata", list(_metadata_rows(model))))
    for key, graph in model.signatures.items():
        bounds = recorded_bounds(model.metadata, key)
        sections += _graph_sections(key, graph, bounds, placements.get(key))
    return "\n\n".join(filter(None, sections))


def _section(title: str, rows: Sequence[Sequence[object]]) -> str:
    return f"{columns([(f'{title}:',)])}\n{columns(rows, '  ')}" if rows else ""


def _metadata_rows(model: Model) -> Iterator[tuple[str, str]]:
    for name, raw in model.metadata.items():
        value = _metadata(raw)
        if not isinstance(value, dict):
            yield name, str(value)
            continue
        for key, item in value.items():
            shown = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
            yield f"{name}.{key}", shown


def _graph_sections(
    key: str, graph: Graph, bounds: Bounds, placement: Placement | None
) -> Iterator[str]:
    names = tensor_names(graph)
    limits = {name: f", from 0 to {most}" for name, most in bounds.items()}
    ends = [
        ("input", name, format_type(t) + limits.get(name, "")) for name, t in graph.inputs.items()
    ]
    ends += [("output", name, format_type(t)) for name, t in graph.outputs.items()]
    yield _section(f"signature {key}", ends)
    constants = [tensor for tensor in graph.tensors() if tensor.data is not None]
    rows = [(names[tensor], format_type(tensor)) for tensor in constants]
    yield _section(f"constants ({sum(map(byte_size, constants))} bytes)", rows)
    kinds = Counter(op.kind for op in graph.ops).most_common()
    lines = [[position, op.kind, _call(op, names)] for position, op in enumerate(graph.ops)]
    for line, assignment in zip(lines, placement.assignments if placement else (), strict=False):
        line.insert(2, assignment.device.name if assignment.device else "nowhere")
    yield _section(f"ops ({', '.join(f'{count} {kind}' for kind, count in kinds)})", lines)
    if placement is not None:
        yield from _placement_sections(placement, names)


def _call(op: Op, names: Mapping[Tensor, str]) -> str:
    defaults = OPERATIONS[op.kind].defaults if op.kind in OPERATIONS else {}
    arguments = [names[tensor] if tensor else "none" for tensor in op.inputs]
    arguments += [f"{k}={_plain(v)}" for k, v in op.options.items() if v != defaults.get(k)]
    results = ", ".join(f"{names[tensor]}: {format_type(tensor)}" for tensor in op.outputs)
    return f"({', '.join(arguments)}) -> {results}"


def _placement_sections(placement: Placement, names: Mapping[Tensor, str]) -> Iterator[str]:
    parts = enumerate(placement.partitions)
    rows = [(n, part.device, f"ops {' '.join(map(str, part.ops))}") for n, part in parts]
    yield _section("partitions", rows)
    transfers = [
        (names[t.tensor], f"{t.source} -> {t.target}", f"{t.bytes} bytes", t.path, t.estimated_us)
        for t in placement.transfers
    ]
    yield _section("transfers", [(*row[:4], f"an estimated {row[4]:.1f} µs") for row in transfers])
    yield advice.summary(placement)
