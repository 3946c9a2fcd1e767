"""Which extents of a model may be resized: those on which its graphs at two sizes agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowering.graph.arrays import quantization_key, same_bits
from lowering.graph.edit import with_tensors
from lowering.graph.ir import Graph, Op, Shape, Tensor
from lowering.graph.operation import Call, InvalidGraph
from lowering.graph.table import infer, with_defaults

# Operands that are lists of extents, in which -1 means "the rest".
OPEN_OPERANDS = {"RESHAPE": 1, "SLICE": 2, "SPLIT_V": 1}


def resizable(graph: Graph, others: Sequence[Graph]) -> Graph:
    """`graph` with -1 in its signatures wherever resizing it gives one of `others`.

    Each of `others` is the same program, optimised, with one extent changed.
    """
    accepted: list[Graph] = []
    for other in others:
        opened = _with_open_extents(graph, other)
        if opened and all(_resizes_to(opened, each) for each in (graph, *accepted, other)):
            graph = opened
            accepted.append(other)
    if not accepted:
        return graph
    free: dict[Tensor, set[int]] = defaultdict(set)
    for other in accepted:
        for mine, theirs in zip(_computed(graph), _computed(other), strict=True):
            free[mine].update(np.flatnonzero(np.not_equal(mine.shape, theirs.shape)).tolist())
    signed = {
        tensor: replace(tensor, signature=_opened(tensor.shape, axes))
        for tensor, axes in free.items()
        if axes
    }
    return with_tensors(graph, signed)


def resized(graph: Graph, shapes: Mapping[str, Shape]) -> Graph | None:
    """`graph` as the interpreter has it once these inputs are resized, or None if it cannot be."""
    new = {t: _with_shape(t, shapes[key]) for key, t in graph.inputs.items() if key in shapes}
    for op in map(with_defaults, graph.ops):
        inputs = op.inputs_through(new)
        try:
            results = infer(op.kind, Call(inputs, op.options, op.output.dtype))
        except InvalidGraph:
            return None
        for tensor, (shape, _) in zip(op.outputs, results, strict=True):
            new[tensor] = _with_shape(tensor, shape)
    return with_tensors(graph, new)


def _with_shape(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else replace(tensor, shape=shape)


def _opened(shape: Sequence[int], axes: set[int]) -> Shape:
    return tuple(-1 if axis in axes else extent for axis, extent in enumerate(shape))


def _computed(graph: Graph) -> list[Tensor]:
    return [*graph.inputs.values(), *(tensor for op in graph.ops for tensor in op.outputs)]


def _with_open_extents(graph: Graph, other: Graph) -> Graph | None:
    """`graph` with -1 for each listed extent that differs in `other`, if nothing else does."""
    if not _have_one_structure(graph, other):
        return None
    ops = []
    for op, theirs in zip(graph.ops, other.ops, strict=True):
        inputs = list(op.inputs)
        for position, (mine, its) in enumerate(zip(op.operands, theirs.operands, strict=True)):
            if mine.data is None or _are_equal_constants(mine, its):
                continue
            if OPEN_OPERANDS.get(op.kind) != position or mine.shape != its.shape:
                return None
            data = np.where(mine.data == its.data, mine.data, -1).astype(mine.data.dtype)
            inputs[position] = replace(mine, data=data)
        ops.append(replace(op, inputs=tuple(inputs)))
    return replace(graph, ops=tuple(ops))


def _have_one_structure(graph: Graph, other: Graph) -> bool:
    constants = zip(graph.outputs.values(), other.outputs.values(), strict=False)
    return _structure(graph) == _structure(other) and all(
        mine.data is None or _are_equal_constants(mine, its) for mine, its in constants
    )


def _structure(graph: Graph) -> object:
    """All but the extents and constants. Graphs with loops never agree: their state is fixed."""
    numbers = {tensor: number for number, tensor in enumerate(_computed(graph))}

    def describe(op: Op) -> object:
        return (
            op.kind,
            dict(op.options),
            [tensor and numbers.get(tensor, -1) for tensor in op.inputs],
        )

    types = [(t.rank, t.dtype, quantization_key(t.quantization)) for t in numbers]
    outputs = [(key, numbers.get(tensor)) for key, tensor in graph.outputs.items()]
    return list(graph.inputs), types, [describe(op) for op in graph.ops], outputs


def _are_equal_constants(first: Tensor, second: Tensor) -> bool:
    if first.data is None or second.data is None:
        return False
    types = {(t.shape, t.dtype, quantization_key(t.quantization)) for t in (first, second)}
    return len(types) == 1 and same_bits(first.data, second.data)


def _resizes_to(graph: Graph, other: Graph) -> bool:
    result = resized(graph, {key: tensor.shape for key, tensor in other.inputs.items()})
    wanted = [tensor.shape for tensor in _computed(other)]
    return result is not None and [tensor.shape for tensor in _computed(result)] == wanted
