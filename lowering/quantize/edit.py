"""Small edits of a graph that leave every other op and tensor as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from lowering.graph.builder import Builder, prune
from lowering.graph.evaluate import run
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.grid import is_real

# Builds another way to compute the op's result, or returns None to leave the op.
Replacement = Callable[[Builder, Op], Tensor | None]


def replace_ops(graph: Graph, replacement: Replacement, kept: Collection[Op]) -> Graph:
    ops: list[Op] = []
    for op in graph.ops:
        builder = Builder()
        builder.spans, builder.steps = op.spans, op.steps
        result = None if op in kept else replacement(builder, op)
        if result is None:
            ops.append(op)
            continue
        if builder.producer(result) is None:
            shape = builder.constant(result.shape)
            ops.append(Op("RESHAPE", (result, shape), op.outputs, {}, op.spans, op.steps))
            continue
        *before, last = builder.finish({}, {"result": result}).ops
        ops += [*before, replace(last, outputs=op.outputs)]
    return prune(replace(graph, ops=tuple(ops)))


def substitute(graph: Graph, tensors: Mapping[Tensor, Tensor], kept: Collection[Op]) -> Graph:
    """Makes every op but the `kept` ones read other tensors."""
    ops = tuple(
        op
        if op in kept or not any(tensor in tensors for tensor in op.operands)
        else replace(op, inputs=op.inputs_through(tensors))
        for op in graph.ops
    )
    return prune(replace(graph, ops=ops))


def unpacked_constants(graph: Graph) -> dict[Tensor, Tensor]:
    """A float constant for each real tensor that depends on no input, such as packed weights."""
    known: dict[Tensor, np.ndarray] = {}
    for op in graph.ops:
        is_constant = all(tensor.data is not None or tensor in known for tensor in op.operands)
        # What was left unfolded to stay small is left so here.
        grows = op.output.size > sum(tensor.size for tensor in op.operands)
        if is_constant and not grows and not op.subgraphs:
            arrays = [known.get(tensor, tensor.data) if tensor else None for tensor in op.inputs]
            known.update(zip(op.outputs, run(op, arrays), strict=True))
    return {tensor: replace(tensor, data=data) for tensor, data in known.items() if is_real(tensor)}
