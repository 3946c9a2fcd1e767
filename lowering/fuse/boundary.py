"""The shapes and layouts of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.fuse.facts import PREFERRED_RANK, has_as_many_axes
from lowering.graph.builder import Builder, prune
from lowering.graph.ir import Graph, Op, Shape, Tensor
from lowering.graph.kinds import IMAGE_OPS

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def channels_last(graph: Graph, names: Collection[str]) -> Graph:
    """`graph` with these NCHW inputs and outputs as NHWC, by transposes that `optimize` cancels."""
    for name in names:
        if name not in graph.inputs and name not in graph.outputs:
            known = ", ".join(dict.fromkeys([*graph.inputs, *graph.outputs]))
            raise BadInput(
                f"--layout names '{name}', which is not one of the model's tensors: {known}"
            )
    shapes = _image_shapes(graph, names)
    builder = Builder()
    inputs, fed = dict(graph.inputs), dict(graph.inputs)
    for key, tensor in graph.inputs.items():
        if key in names:
            shape = [shapes[key][axis] for axis in TO_CHANNELS_LAST]
            inputs[key] = builder.input(shape, tensor.dtype, tensor.name, tensor.quantization)
            planar = builder.op("TRANSPOSE", inputs[key], TO_CHANNELS_FIRST)
            fed[key] = builder.reshape(planar, tensor.shape)
    outputs = builder.inline(graph, fed)
    for key, tensor in outputs.items():
        if key in names:
            shape = list(tensor.shape if tensor.rank == 4 else shapes[key])
            outputs[key] = builder.op("TRANSPOSE", builder.reshape(tensor, shape), TO_CHANNELS_LAST)
    return builder.finish(inputs, outputs)


def _image_shapes(graph: Graph, names: Collection[str]) -> dict[str, Shape]:
    """The four axes of each named tensor. A flat one gets them from the ops around it."""
    from lowering.fuse.optimizer import optimize  # it imports this module

    tensors = {**graph.outputs, **graph.inputs}
    if any(tensors[name].rank != 4 for name in names):
        fixed = [name for name in names if tensors[name].rank == 4]
        optimized = optimize(graph, fixed_shapes=fixed)
        tensors = {**optimized.outputs, **optimized.inputs}
    for name in names:
        if tensors[name].rank != 4:
            raise BadInput(
                f"--layout {name}=nhwc needs four axes, not {list(tensors[name].shape)}",
                help=f"give its shape with --shape {name}=N,C,H,W",
            )
    return {name: tensors[name].shape for name in names}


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


def separate_outputs(graph: Graph, *, is_loop: bool = False) -> Graph:
    """Gives each output a tensor of its own, so it has a name. A loop may pass state through."""
    inputs = list(graph.inputs.values())
    taken, ops, outputs = set(inputs), list(graph.ops), {}
    for position, (key, tensor) in enumerate(graph.outputs.items()):
        passes_through = is_loop and inputs[position : position + 1] == [tensor]
        if tensor in taken and not passes_through:
            copy = replace(tensor, name="")
            if tensor.data is None:
                shape = Tensor((tensor.rank,), "int32", np.array(tensor.shape, np.int32))
                ops.append(Op("RESHAPE", (tensor, shape), (copy,)))
            tensor = copy
        taken.add(tensor)
        outputs[key] = tensor
    return Graph(graph.inputs, outputs, tuple(ops))
