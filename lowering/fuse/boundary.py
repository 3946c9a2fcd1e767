"""The shapes of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection

from lowering.fuse.queries import PREFERRED_RANK, has_as_many_axes
from lowering.graph.builder import prune
from lowering.graph.ir import Graph, Tensor
from lowering.graph.kinds import IMAGE_OPS


def absorb_reshapes(graph: Graph, fixed_shapes: Collection[str]) -> Graph:
    """Gives an input or output the shape that it is reshaped to or from, unless that loses axes."""
    producers, consumers = graph.producers(), graph.consumers()

    def is_image(tensor: Tensor) -> bool:
        near = [*consumers[tensor], *filter(None, [producers.get(tensor)])]
        for op in [op for op in near if op.kind == "TRANSPOSE"]:
            near += [*consumers[op.output], *filter(None, [producers.get(op.operands[0])])]
        return tensor.rank == 4 and any(op.kind in IMAGE_OPS for op in near)

    def says_as_much(inner: Tensor, outer: Tensor) -> bool:
        return 1 <= inner.rank <= PREFERRED_RANK and (
            has_as_many_axes(inner, outer) or is_image(inner)
        )

    inputs, outputs = dict(graph.inputs), dict(graph.outputs)
    for key, tensor in graph.outputs.items():
        op = producers.get(tensor)
        if op and op.kind == "RESHAPE" and key not in fixed_shapes:
            outputs[key] = op.operands[0] if says_as_much(op.operands[0], tensor) else tensor
    exposed = {*graph.outputs.values(), *outputs.values()}
    for key, tensor in graph.inputs.items():
        readers = consumers[tensor]
        if key in fixed_shapes or tensor in exposed or len(readers) != 1:
            continue
        if readers[0].kind == "RESHAPE" and says_as_much(readers[0].output, tensor):
            inputs[key] = readers[0].output
    # State that is fed back keeps one shape.
    for key in inputs.keys() & outputs.keys():
        if inputs[key].shape != outputs[key].shape:
            inputs[key], outputs[key] = graph.inputs[key], graph.outputs[key]
    given = set(inputs.values())
    return prune(Graph(inputs, outputs, tuple(op for op in graph.ops if op.output not in given)))
