"""What the page shows: the JSON report, with each model's graph, steps and source added."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grammar.diagnostics import Diagnostic, Span
from lowering.compiler.build import Built
from lowering.compiler.model import Signature
from lowering.compiler.options import Verify
from lowering.compiler.program import Lowered
from lowering.compiler.report import report
from lowering.emit import tensor_names
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.printer import format_graph, format_options, format_type
from lowering.launch.pipeline import subject_of


def contents(
    models: Sequence[Built], diagnostics: Sequence[Diagnostic], verify: Verify
) -> dict[str, Any]:
    whole = report(models, diagnostics, verify)
    signatures = [signature for built in models for signature in built.model.signatures]
    for entry, signature in zip(whole["models"], signatures, strict=True):
        entry["nodes"] = _nodes(signature)
        entry["steps"] = {at: _step(step) for at, step in signature.program.steps.items()}
        entry["assumptions"] = [
            {"flag": str(each), "role": each.role, "place": _place(each.span)}
            for each in signature.assumptions
        ]
    return whole | {"sources": _sources(signatures)}


def _nodes(signature: Signature) -> list[dict[str, Any]]:
    """Inputs, ops and outputs in running order. Each one `reads` earlier ones, by position."""
    graph = signature.graph
    names = tensor_names(graph)
    measured = signature.accuracy.ops if signature.accuracy else ()
    noises = {
        each.result: {"snr_db": each.decibels, "noise_share": each.share} for each in measured
    }
    positions = {op: position for position, op in enumerate(graph.ops)}
    nodes: list[dict[str, Any]] = []
    makers: dict[Tensor, int] = {}
    for item in _in_order(graph):
        if isinstance(item, Op):
            reads, makes = item.operands, item.outputs
            node = (
                _op(item, names)
                | {"op": positions[item], "snr_db": None}
                | noises.get(item.output, {})
            )
        else:
            role, key, tensor = item
            reads, makes = ((), (tensor,)) if role == "input" else ((tensor,), ())
            node = {"role": role, "title": key, "results": [_tensor(tensor, names)]}
        node["reads"] = list(dict.fromkeys(makers[each] for each in reads if each in makers))
        makers.update(dict.fromkeys(makes, len(nodes)))
        nodes.append(node)
    return nodes


def _in_order(graph: Graph) -> Iterator[Op | tuple[str, str, Tensor]]:
    """An input stands just before its first reader, which keeps the lines short."""
    waiting = {tensor: key for key, tensor in graph.inputs.items()}
    for op in graph.ops:
        for tensor in op.operands:
            if tensor in waiting:
                yield "input", waiting.pop(tensor), tensor
        yield op
    yield from (("input", key, tensor) for tensor, key in waiting.items())
    yield from (("output", key, tensor) for key, tensor in graph.outputs.items())


def _op(op: Op, names: Mapping[Tensor, str]) -> dict[str, Any]:
    return {
        "role": "op",
        "title": op.kind,
        "operands": [_tensor(tensor, names) for tensor in op.operands],
        "results": [_tensor(tensor, names) for tensor in op.outputs],
        "options": format_options(op),
        "subgraphs": {key: format_graph(graph) for key, graph in op.subgraphs.items()},
        "places": [_place(span) for span in op.spans],
        "steps": op.steps,
    }


def _tensor(tensor: Tensor, names: Mapping[Tensor, str]) -> dict[str, Any]:
    return {"name": names[tensor], "type": format_type(tensor), "constant": tensor.data is not None}


def _step(step: Lowered) -> dict[str, Any]:
    return {
        "title": subject_of([step.dispatch]),
        "formula": str(step.lifted.formulas),
        "place": _place(step.dispatch.entry.function.span),
    }


def _place(span: Span) -> dict[str, Any]:
    return {"file": span.file, "line": span.line}


def _sources(signatures: Sequence[Signature]) -> list[tuple[str, dict[int, str]]]:
    """Each file's lines by number. Of an included file, only those that ops came from."""
    sources: dict[str, dict[int, str]] = {}
    for signature in signatures:
        for step in signature.program.steps.values():
            kernel = step.dispatch.kernel
            if kernel.file not in sources:
                sources[kernel.file] = dict(enumerate(kernel.text.rstrip().split("\n"), 1))
    for signature in signatures:
        for span in (span for op in signature.graph.ops for span in op.spans):
            sources.setdefault(span.file, {}).setdefault(span.line, span.text)
    return list(sources.items())
