"""Joins the graphs of a pipeline's steps into one graph, by the bytes that pass between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from grammar.diagnostics import BadInput, Unsupported
from lowering.graph.arrays import byte_size
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Shape, Tensor
from lowering.launch.pipeline import Dispatch, within
from lowering.link.dataflow import Dataflow, Node
from lowering.link.memory import Buffer, Input, Piece, Result, Source, Weight

TENSOR_TYPES = {"f32": "float32", "f16": "float16", "i32": "int32", "u32": "int32"}
MAX_TENSOR_BYTES = (1 << 31) - 1

Reading = tuple[Sequence[Piece], Tensor | None]
"""Some bytes, and the tensor that a step takes them as."""


def link(flow: Dataflow) -> Graph:
    return _Linker(flow).graph()


def output_buffers(flow: Dataflow) -> list[str]:
    """Those that are listed, or else those that end with a result that nothing read. And state."""
    pipeline, buffers = flow.pipeline, flow.buffers
    written = [name for name in _port_order(flow) if name in buffers and buffers[name].is_written]
    state = [name for name in written if name in pipeline.inout]
    if pipeline.outputs is not None:
        for name in pipeline.outputs:
            if name not in written and name not in pipeline.inout:
                raise BadInput(f"`{name}` is listed in `outputs`, but no step writes it")
        return [name for name in dict.fromkeys((*pipeline.outputs, *state)) if name in written]
    return [
        name
        for name in written
        if name in state
        or name in pipeline.needed
        or any(p.writer and p.writer not in flow.consumed for p in buffers[name].pieces)
    ]


def _port_order(flow: Dataflow) -> list[str]:
    """Every buffer and open field: in binding order, and across kernels in order of first use."""
    slots: dict[str, tuple[int, int]] = {}
    for position, command in enumerate(flow.pipeline.commands):
        if not isinstance(command, Dispatch):
            slots |= {binding.buffer: (0, 0) for binding in command.bindings()}
            continue
        parameters = flow.nodes[position].step.parameters
        for variable in command.entry.resources:
            fields = [field.name for field in parameters if field.variable is variable]
            for name in fields or [command.binding(variable.name).buffer]:
                slots.setdefault(name, variable.slot or (0, 0))
    return list(slots) if flow.pipeline.manifest else sorted(slots, key=slots.__getitem__)


class _Linker:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.builder = Builder()
        self.tensors: dict[Source, Tensor] = {}
        self.fields: dict[str, Tensor] = {}

    def graph(self) -> Graph:
        flow = self.flow
        names = output_buffers(flow)
        if not names:
            with within(flow.pipeline.commands[-1]):
                raise BadInput(
                    "no result is left in any buffer, so the model would have no output",
                    help="list a buffer in `outputs`",
                )
        self._declare_inputs(names)
        for position, node in flow.nodes.items():
            self.builder.steps = (position,)
            with within(node.dispatch):
                self._inline(position, node)
        outputs = {name: self._output(flow.buffers[name]) for name in names}
        ports = {s.buffer: t for s, t in self.tensors.items() if isinstance(s, Input)} | self.fields
        inputs = {name: ports[name] for name in _port_order(flow) if name in ports}
        return self.builder.finish(inputs, outputs)

    def _size(self, buffer: Buffer) -> int:
        return self.flow.drafts.declared_bytes(buffer.name) or buffer.extent

    def _readings(self, outputs: Sequence[str]) -> Iterator[Reading]:
        for node in self.flow.nodes.values():
            for name, pieces in node.reads.items():
                yield pieces, node.graph.inputs[name]
        for buffer in map(self.flow.buffers.__getitem__, outputs):
            yield buffer.contents(0, self._size(buffer)), None

    def _declare_inputs(self, outputs: Sequence[str]) -> None:
        """An input reaches to the last byte that is read. State goes in at its output's size."""
        flow = self.flow
        sizes = {n: self._size(flow.buffers[n]) for n in outputs if n in flow.pipeline.inout}
        sizes = {name: size for name, size in sizes.items() if flow.buffers[name].is_input}
        views: dict[str, list[Tensor]] = {}
        for pieces, tensor in self._readings(outputs):
            for piece in pieces:
                if isinstance(piece.source, Input):
                    name = piece.source.buffer
                    sizes[name] = max(sizes.get(name, 0), piece.offset + piece.size)
                    views.setdefault(name, []).extend(filter(None, [tensor]))
        for name, size in sizes.items():
            size = max(size, flow.drafts.declared_bytes(name) or 0)
            if size > MAX_TENSOR_BYTES and not any(
                byte_size(t) == size for t in views.get(name, ())
            ):
                raise Unsupported(
                    f"`{name}` would be {size:,} bytes; the limit is {MAX_TENSOR_BYTES:,}",
                    help="check the offsets and sizes of its bindings",
                )
            candidates = views.get(name) or self._results_in(flow.buffers[name])
            shape, dtype = self._port_type(name, size, candidates)
            self.tensors[Input(name)] = self.builder.input(shape, dtype, name)

    def _results_in(self, buffer: Buffer) -> list[Tensor]:
        return [
            self.flow.nodes[piece.source.position].graph.outputs[piece.source.variable]
            for piece in buffer.pieces
            if isinstance(piece.source, Result)
        ]

    def _port_type(self, name: str, size: int, views: Sequence[Tensor]) -> tuple[Shape, str]:
        """The shape given, or that of a step which sees the whole buffer, or else a flat one."""
        if texture := self.flow.pipeline.textures.get(name):
            return texture.shape, texture.format.dtype
        whole = [tensor for tensor in views if byte_size(tensor) == size]
        bound = [TENSOR_TYPES[scalar.name] for scalar in self.flow.drafts.scalars.get(name, [])]
        types = [*(tensor.dtype for tensor in (*whole, *views)), *bound, "float32", "uint8"]
        declared = self.flow.pipeline.shapes.get(name)
        if declared and not (whole and whole[0].size != math.prod(declared)):
            for dtype in types:
                if math.prod(declared) * _width(dtype) == size:
                    return declared, dtype
        if whole:
            return whole[0].shape, whole[0].dtype
        dtype = next(dtype for dtype in types if not size % _width(dtype))
        return (size // _width(dtype),), dtype

    def _inline(self, position: int, node: Node) -> None:
        graph = node.graph
        fields = node.step.open_fields
        self.builder.spans = (node.dispatch.entry.function.span,)
        inputs = {}
        for name, tensor in graph.inputs.items():
            if name in node.reads:
                inputs[name] = self._assemble(node.reads[name], tensor.shape, tensor.dtype)
            else:
                inputs[name] = self._field(name, tensor) if name in fields else tensor
        for name, tensor in self.builder.inline(graph, inputs).items():
            self.tensors[Result(position, name)] = tensor

    def _field(self, name: str, like: Tensor) -> Tensor:
        tensor = self.fields.setdefault(name, self.builder.input(like.shape, like.dtype, name))
        if name in self.flow.buffers or (tensor.size, tensor.dtype) != (like.size, like.dtype):
            raise BadInput(
                f"`{name}` would name two different model inputs",
                help="give the field a value, or another name as a string in `params`",
            )
        return self.builder.reshape(tensor, like.shape)

    def _output(self, buffer: Buffer) -> Tensor:
        own = self.tensors.get(Input(buffer.name))
        size = max(self._size(buffer), byte_size(own) if own else 0)
        pieces = buffer.contents(0, size)
        sources = [self.tensors[piece.source] for piece in pieces if piece.source in self.tensors]
        if own and byte_size(own) == size and buffer.name in self.flow.pipeline.inout:
            sources.insert(0, own)
        return self._assemble(pieces, *self._port_type(buffer.name, size, sources))

    def _assemble(self, pieces: Sequence[Piece], shape: Shape, dtype: str) -> Tensor:
        """The tensor whose bytes are `pieces`."""
        if (size := sum(piece.size for piece in pieces)) > MAX_TENSOR_BYTES and len(pieces) > 1:
            raise Unsupported(
                f"this joins {size:,} bytes into one tensor; the limit is {MAX_TENSOR_BYTES:,}",
                help="check the offsets and sizes of the bindings",
            )
        whole = all(piece.size % _width(dtype) == 0 for piece in pieces)
        parts = [self._part(piece, dtype if whole else "uint8") for piece in pieces]
        if len(parts) > 1:
            parts = [self.builder.op("CONCATENATION", *map(self._flat, parts), axis=0)]
        return self.builder.reshape(self._viewed(parts[0], dtype), shape)

    def _part(self, piece: Piece, dtype: str) -> Tensor:
        if piece.source is None:
            return self.builder.op(
                "BROADCAST_TO", np.zeros(1, dtype), [piece.size // _width(dtype)]
            )
        if isinstance(piece.source, Weight):
            data = self.flow.bytes_of(piece)
            return self.builder.constant(data.view(dtype), name=piece.source.buffer)
        tensor = self.tensors[piece.source]
        if piece.size != byte_size(tensor):
            if piece.offset % _width(tensor.dtype) or piece.size % _width(tensor.dtype):
                tensor = self._viewed(tensor, "uint8")
            tensor = self._sliced(tensor, piece.offset, piece.size)
        return self._viewed(tensor, dtype)

    def _sliced(self, tensor: Tensor, offset: int, size: int) -> Tensor:
        """Whole rows keep their shape."""
        row = byte_size(tensor) // tensor.shape[0]
        if offset % row or size % row:
            tensor, row = self._flat(tensor), _width(tensor.dtype)
        begin = [offset // row] + [0] * (tensor.rank - 1)
        return self.builder.op("SLICE", tensor, begin, [size // row, *tensor.shape[1:]])

    def _viewed(self, tensor: Tensor, dtype: str) -> Tensor:
        """The same bytes as another type."""
        if tensor.dtype == dtype:
            return tensor
        lanes = _width(dtype) // _width(tensor.dtype)
        if lanes != 1:
            tensor = self.builder.reshape(
                tensor, (tensor.size // lanes, lanes) if lanes else (tensor.size,)
            )
        return self.builder.op("BITCAST", tensor, dtype=dtype)

    def _flat(self, tensor: Tensor) -> Tensor:
        return self.builder.reshape(tensor, (tensor.size,))


def _width(dtype: str) -> int:
    return np.dtype(dtype).itemsize
