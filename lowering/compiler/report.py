"""Everything that a compile learnt, as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from grammar.diagnostics import Diagnostic
from lowering.compiler.build import Built
from lowering.compiler.model import Signature
from lowering.compiler.options import Verify
from lowering.graph.ir import Tensor
from lowering.launch.assume.guess import Assumption
from lowering.misses import Miss
from lowering.version import VERSION

SCHEMA_VERSION = 1


def report(
    models: Sequence[Built], diagnostics: Sequence[Diagnostic], verify: Verify
) -> dict[str, Any]:
    """`models` has an entry for each signature of each file."""
    pairs = [(built, signature) for built in models for signature in built.model.signatures]
    return {
        "schema_version": SCHEMA_VERSION,
        "compiler": f"nxpu {VERSION}",
        "diagnostics": [diagnostic.as_json() for diagnostic in diagnostics],
        "models": [_model(built, signature, verify) for built, signature in pairs],
        "misses": [_miss(miss) for _, signature in pairs for miss in signature.misses],
    }


def as_strict_json(contents: Mapping[str, Any], indent: int | None = None) -> str:
    return json.dumps(_finite(contents), indent=indent) + "\n"


def _finite(item: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(item, Mapping):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _model(built: Built, signature: Signature, verify: Verify) -> dict[str, Any]:
    graph, verification = signature.graph, signature.verification
    unchecked = {"status": "loaded" if verify == "load" else "skipped"}
    steps = signature.program.steps.values()
    promises = dict.fromkeys(promise for step in steps for promise in step.fragment.promises)
    entry = {
        "file": built.file_name,
        "bytes": len(built.model.data),
        "signature": signature.name,
        "entry_points": signature.entry_points,
        "classified_as": signature.classified_as,
        "inputs": _ports(graph.inputs),
        "outputs": _ports(graph.outputs),
        "ops": [op.kind for op in graph.ops],
        "assumed": dict(map(_assumed, signature.assumptions)),
        "bounds": dict(signature.bounds),
        "promises": [promise.as_json() for promise in promises],
        "verification": verification.as_json() if verification else unchecked,
    }
    if signature.recording is not None:
        entry["recording"] = signature.recording
    if built.vela is not None:
        entry["vela"] = built.vela.as_json()
    if signature.accuracy is not None:
        entry["accuracy"] = signature.accuracy.as_json()
    if signature.placement is not None:
        from lowering.devices.report import placement_report

        entry["placement"] = placement_report(signature.placement)
    return entry


def _assumed(assumption: Assumption) -> tuple[str, Any]:
    name, values = assumption.name, assumption.values
    if assumption.flag == "--dispatch":
        name = f"{name}.dispatch" if name else "dispatch"
    return name, values[0] if len(values) == 1 else list(values)


def _ports(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "shape_signature": list(tensor.signature or tensor.shape),
        }
        for name, tensor in tensors.items()
    ]


def _miss(miss: Miss) -> dict[str, Any]:
    return {
        "key": miss.key,
        "fallback": miss.fallback,
        "device": miss.device,
        "reason": miss.reason,
        "source": miss.span and f"{miss.span.file}:{miss.span.line}",
        "count": miss.count,
    }
