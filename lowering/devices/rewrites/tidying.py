"""Removes what the parts of neighbouring ops repeat or undo, such as two RESHAPEs in a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import Builder
from lowering.graph.edit import separate_outputs, with_tensors
from lowering.graph.ir import Graph, Op, Tensor

Rewrite = Callable[[Builder, Op], Tensor | None]
"""Gives an op's result another way, or None. The builder knows the producers of its operands."""


def tidy(graph: Graph) -> Graph:
    return rebuilt(graph, [_shortcut])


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
    result = separate_outputs(out.finish(graph.inputs, outputs))
    # An output stays the tensor that it was, with its name.
    present = set(result.tensors())
    pairs = zip(result.outputs.values(), graph.outputs.values(), strict=True)
    kept = {now: old for now, old in pairs if now.data is None and old not in present}
    return prevent_overwrites(with_tensors(result, kept))


def _shortcut(out: Builder, op: Op) -> Tensor | None:
    x = op.operands[0]
    source = out.producer(x)
    if op.kind == "RESHAPE" and (source and source.kind == "RESHAPE" or x.shape == op.output.shape):
        return out.reshape(x, op.output.shape)
    if source is None:
        return None
    inner = source.operands[0]
    if op.kind == source.kind == "BITCAST" and inner.dtype == op.output.dtype:
        return inner if inner.shape == op.output.shape else None
    if op.kind == "SLICE" and op.output.shape == (1,):
        return _element(source, op.integers(1)[0])
    return None


def _element(vector: Op, position: int) -> Tensor | None:
    """The operand that is just this element of a list of coordinates."""
    if vector.kind not in ("PAD", "CONCATENATION"):
        return None
    is_pad = vector.kind == "PAD"
    start = vector.integers(1)[0] if is_pad else 0
    for part in vector.operands[:1] if is_pad else vector.operands:
        if start == position and part.shape == (1,):
            return part
        start += part.size
    return None
