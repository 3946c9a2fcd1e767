"""Edits of a finished graph that leave every other op and tensor as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowering.graph.builder import Builder, prune
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.table import with_defaults

# Builds an op's results another way, each in any shape that has its elements in order.
# It returns None to leave the op.
Expansion = Callable[[Builder, Op], Tensor | Sequence[Tensor] | None]


def expand(op: Op, expansion: Expansion) -> tuple[Op, ...] | None:
    """The ops that `expansion` builds. They end in the op's own results, and credit its source."""
    builder = Builder()
    builder.spans, builder.steps = op.spans, op.steps
    if (made := expansion(builder, with_defaults(op))) is None:
        return None
    results: dict[Tensor, Tensor] = {}
    copies = []
    for new, old in zip([made] if isinstance(made, Tensor) else made, op.outputs, strict=True):
        new = builder.reshape(new, old.shape)
        if builder.producer(new) and new not in results:
            results[new] = old
        else:
            copies.append(replace(reshape_op(new, old), spans=op.spans, steps=op.steps))
    parts = builder.finish({}, {str(position): tensor for position, tensor in enumerate(results)})
    return with_tensors(replace(parts, ops=(*parts.ops, *copies)), results).ops


def expand_ops(graph: Graph, expansion: Expansion, kept: Collection[Op]) -> Graph:
    """`graph` with every op expanded, but for the `kept` ones."""
    ops: list[Op] = []
    for op in graph.ops:
        parts = None if op in kept else expand(op, expansion)
        ops += parts or [op]
    return prune(replace(graph, ops=tuple(ops)))


def substitute(graph: Graph, new: Mapping[Tensor, Tensor], kept: Collection[Op]) -> Graph:
    """Makes every op but the `kept` ones read other tensors."""
    ops = (
        op
        if op in kept or new.keys().isdisjoint(op.operands)
        else replace(op, inputs=op.inputs_through(new))
        for op in graph.ops
    )
    return prune(replace(graph, ops=tuple(ops)))


def with_tensors(graph: Graph, new: Mapping[Tensor, Tensor]) -> Graph:
    """`graph` with other tensors in every place: where they are made, read, fed or given out."""
    ops = (
        replace(op, inputs=op.inputs_through(new), outputs=tuple(new.get(t, t) for t in op.outputs))
        for op in graph.ops
    )
    inputs, outputs = (
        {key: new.get(tensor, tensor) for key, tensor in side.items()}
        for side in (graph.inputs, graph.outputs)
    )
    return Graph(inputs, outputs, tuple(ops))


def part(ops: Sequence[Op], results: Iterable[Tensor]) -> Graph:
    """`ops` as a graph that gives `results`. It takes what they read and do not make."""
    made = {tensor for op in ops for tensor in op.outputs}
    read = dict.fromkeys(t for op in ops for t in op.operands if t.data is None and t not in made)
    return Graph(
        {f"in{position}": tensor for position, tensor in enumerate(read)},
        {f"out{position}": tensor for position, tensor in enumerate(results)},
        tuple(ops),
    )


def cut(graph: Graph, ops: Sequence[Op]) -> Graph:
    """The part that gives what the rest of `graph` reads of `ops`, or what `graph` itself gives."""
    inside = set(ops)
    wanted = {t for op in graph.ops if op not in inside for t in op.operands}
    wanted.update(graph.outputs.values())
    return part(ops, (tensor for op in ops for tensor in op.outputs if tensor in wanted))


def separate_outputs(graph: Graph, *, is_loop: bool = False) -> Graph:
    """Gives each output a tensor of its own, so it has a name. A loop may pass state through."""
    inputs = list(graph.inputs.values())
    taken, ops, outputs = set(inputs), list(graph.ops), {}
    for position, (key, tensor) in enumerate(graph.outputs.items()):
        passes_through = is_loop and inputs[position : position + 1] == [tensor]
        if tensor in taken and not passes_through:
            copy = replace(tensor, name="")
            if tensor.data is None:
                ops.append(copy_op(tensor, copy) if tensor.signature else reshape_op(tensor, copy))
            tensor = copy
        taken.add(tensor)
        outputs[key] = tensor
    return graph if outputs == graph.outputs else Graph(graph.inputs, outputs, tuple(ops))


def reshape_op(source: Tensor, result: Tensor) -> Op:
    """A RESHAPE between two given tensors. Unlike the builder's, it may be idle."""
    return Op("RESHAPE", (source, _int32_list(result.shape)), (result,))


def copy_op(source: Tensor, result: Tensor) -> Op:
    """A SLICE of everything. Unlike a RESHAPE, it holds at any size and shares no memory."""
    begin, size = _int32_list([0] * source.rank), _int32_list([-1] * source.rank)
    return Op("SLICE", (source, begin, size), (result,))


def _int32_list(values: Sequence[int]) -> Tensor:
    return Tensor((len(values),), "int32", np.array(values, np.int32))
