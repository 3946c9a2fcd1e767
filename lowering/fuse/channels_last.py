"""`--layout NAME=nhwc`: inputs and outputs whose channels come last."""

from __future__ import annotations

from collections.abc import Collection

from grammar.diagnostics import BadInput
from lowering.fuse.optimizer import optimize
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Shape

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def channels_last(graph: Graph, names: Collection[str]) -> Graph:
    """`graph` with these NCHW inputs and outputs as NHWC, by transposes that `optimize` cancels."""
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
