"""Removes what the parts of neighbouring ops repeat or undo, such as two RESHAPEs in a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lowering.fuse.rules.conversions import drop_bitcast_round_trip
from lowering.fuse.rules.shapes import merge_reshapes
from lowering.fuse.rules.slices import slice_inside_padding, slice_the_parts
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import Builder
from lowering.graph.edit import separate_outputs, with_tensors
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.rewriting.editor import Editor

Rewrite = Callable[[Builder, Op], Tensor | None]
"""Gives an op's result another way, or None. The builder knows the producers of its operands."""


def tidy(graph: Graph) -> Graph:
    rules = merge_reshapes, drop_bitcast_round_trip, slice_the_parts, slice_inside_padding
    return _with_outputs_of(graph, Editor(graph).rewrite(rules).graph())


def rebuilt(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """`graph`, with each op replaced by the first rewrite that applies. Equal ops become one."""
    out = Builder()
    new: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        out.spans, out.steps = op.spans, op.steps
        op = replace(op, inputs=op.inputs_through(new))
        made = next(filter(None, (rewrite(out, op) for rewrite in rewrites)), None)
        results = [out.reshape(made, op.output.shape)] if made else out.adopt(op, op.inputs)
        new.update(zip(op.outputs, results, strict=True))
    outputs = {key: new.get(tensor, tensor) for key, tensor in graph.outputs.items()}
    return _with_outputs_of(graph, out.finish(graph.inputs, outputs))


def _with_outputs_of(graph: Graph, result: Graph) -> Graph:
    """An output stays the tensor that it was, with its name."""
    result = separate_outputs(result)
    present = set(result.tensors())
    pairs = zip(result.outputs.values(), graph.outputs.values(), strict=True)
    kept = {now: old for now, old in pairs if now.data is None and old not in present}
    return prevent_overwrites(with_tensors(result, kept))
