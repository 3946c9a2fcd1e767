"""Writes graphs as a `.tflite` file.

The FlatBuffer is built without its constants and long lists of scales. They follow it, equal ones
once, and each offset is then pointed at its place there. So a weight is made only as it is written.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from grammar.diagnostics import Unsupported
from grammar.types import round_up
from lowering.emit.schema import IDENTIFIER, pack_options, pack_values, stored_size
from lowering.graph.arrays import fingerprint, same_bits
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.lazy import release, release_heap
from lowering.graph.table import OPERATIONS, version, with_defaults

DEFAULT_SIGNATURE = "serving_default"
SCHEMA_VERSION = 3
ALIGNMENT = 16
FLATBUFFER_LIMIT = 2**31 - 1
LAST_ONE_BYTE_CODE = 127
FEWEST_SHARED_SCALES = 64
# Where the vtables of Buffer and QuantizationParameters keep the positions of these fields.
DATA_SLOT, OFFSET_SLOT = 4, 6
SCALE_SLOT, ZERO_POINT_SLOT = 8, 10

Signatures = Graph | Mapping[str, Graph]
Metadata = Mapping[str, bytes] | None


def serialize(graphs: Signatures, *, metadata: Metadata = None) -> bytes:
    """A model of one graph, or of several by signature key, which then share their constants."""
    file = io.BytesIO()  # joining would hold every piece at once
    file.writelines(chunks(graphs, metadata=metadata))
    release_heap()  # an interpreter is about to load this
    return file.getvalue()


def chunks(
    graphs: Signatures,
    *,
    metadata: Metadata = None,
    limit: int = FLATBUFFER_LIMIT,
) -> Iterator[bytes | bytearray | memoryview]:
    """The bytes of `serialize`, piece by piece. Past `limit`, the buffers are appended."""
    writer = _ModelWriter()
    model = writer.model({DEFAULT_SIGNATURE: graphs} if isinstance(graphs, Graph) else graphs)
    model.description = "nxpu"
    model.metadata = [
        schema.MetadataT(name, writer.buffer(np.frombuffer(value, np.uint8), "uint8"))
        for name, value in (metadata or {}).items()
    ] or None
    head, starts = _head(model, writer, outside=False)
    if starts[-1] > limit:
        head, starts = _head(model, writer, outside=True)
    yield head
    end, pieces = len(head), [*writer.vectors.contents, *writer.buffers.contents]
    for index, ((data, dtype), start) in enumerate(zip(pieces, starts, strict=False)):
        size = stored_size(data, dtype)
        length = data.size if index < len(writer.vectors.contents) else size
        yield struct.pack("<I", length % 2**32).rjust(start - end, b"\0")
        yield pack_values(data, dtype)
        release(data)
        end = start + size
    # XNNPACK's kernels may read a few bytes past their weights.
    yield bytes(ALIGNMENT)


def _head(model: Any, writer: _ModelWriter, *, outside: bool) -> tuple[bytearray, list[int]]:
    """The FlatBuffer, and where each vector and buffer starts, aligned and after its length."""
    vectors, buffers = (
        [stored_size(*each) for each in pool.contents] for pool in (writer.vectors, writer.buffers)
    )
    model.buffers = [schema.BufferT()] + [
        schema.BufferT(offset=1, size=size) if outside else schema.BufferT([]) for size in buffers
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    head = bytearray(builder.Output())
    starts, end = [], len(head)
    for size in (*vectors, *buffers):
        starts.append(round_up(end + 4, ALIGNMENT))
        end = starts[-1] + size

    def point(table: Any, slot: int, start: int) -> None:
        field = table.Pos + table.Offset(slot)
        struct.pack_into("<I", head, field, (start - 4 - field) % 2**32)

    root = schema.Model.GetRootAs(head)
    for subgraph, tensor, slot, vector in writer.vector_uses:
        point(root.Subgraphs(subgraph).Tensors(tensor).Quantization()._tab, slot, starts[vector])
    for index, start in enumerate(starts[len(vectors) :], 1):
        table = root.Buffers(index)._tab
        if outside:
            struct.pack_into("<Q", head, table.Pos + table.Offset(OFFSET_SLOT), start)
        else:
            point(table, DATA_SLOT, start)
    return head, [*starts, end]


def tensor_names(graph: Graph) -> dict[Tensor, str]:
    """A distinct name for each tensor. An output with an input's key is `<key>_out`."""
    wanted = {tensor: key for key, tensor in graph.inputs.items()}
    for key, tensor in sorted(graph.outputs.items(), key=lambda item: item[0] in graph.inputs):
        wanted.setdefault(tensor, f"{key}_out" if key in graph.inputs else key)
    for position, op in enumerate(graph.ops):
        stem = f"{op.kind.lower()}_{position}"
        for index, operand in enumerate(op.operands):
            wanted.setdefault(operand, operand.name or f"{stem}_operand_{index}")
        for result in op.outputs:
            wanted.setdefault(result, result.name or stem)
    names: dict[Tensor, str] = {}
    repeats: dict[str, int] = {}
    for tensor, stem in wanted.items():
        name = stem
        while name in repeats:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        names[tensor], repeats[name] = name, 0
    return names


class _Pool:
    """Arrays with their types, each only once."""

    def __init__(self) -> None:
        self.contents: list[tuple[np.ndarray, str]] = []
        self._alike: dict[Hashable, list[int]] = {}

    def index(self, data: np.ndarray, dtype: str) -> int:
        candidates = self._alike.setdefault((dtype, fingerprint(data)), [])
        for index in candidates:
            if same_bits(self.contents[index][0], data):
                return index
        candidates.append(len(self.contents))
        self.contents.append((data, dtype))
        return candidates[-1]


class _ModelWriter:
    """What the subgraphs of a model share: buffers, operator codes, and each other."""

    def __init__(self) -> None:
        self.buffers, self.vectors = _Pool(), _Pool()
        self.vector_uses: list[tuple[int, int, int, int]] = []  # subgraph, tensor, slot, vector
        self._codes: dict[tuple[str, int, str | None], int] = {}
        self._graphs: list[Graph] = []

    def model(self, signatures: Mapping[str, Graph]) -> Any:
        model = schema.ModelT(version=SCHEMA_VERSION, subgraphs=[], signatureDefs=[])
        self._graphs.extend(signatures.values())
        for index, graph in enumerate(self._graphs):  # grows as ops name their subgraphs
            model.subgraphs.append(_SubgraphWriter(self, graph, index).subgraph())
        for index, (key, graph) in enumerate(signatures.items()):
            subgraph = model.subgraphs[index]
            subgraph.name = key
            inputs = list(map(schema.TensorMapT, graph.inputs, subgraph.inputs))
            outputs = list(map(schema.TensorMapT, graph.outputs, subgraph.outputs))
            model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, key, index))
        model.operatorCodes = []
        for kind, op_version, custom_code in self._codes:
            code = getattr(schema.BuiltinOperator, kind)
            short_code = min(code, LAST_ONE_BYTE_CODE)
            model.operatorCodes.append(
                schema.OperatorCodeT(short_code, custom_code, op_version, code)
            )
        return model

    def buffer(self, data: np.ndarray | None, dtype: str) -> int:
        """The index of the buffer with these contents. Buffer 0 is the empty one."""
        return 0 if data is None or data.size == 0 else 1 + self.buffers.index(data, dtype)

    def code(self, op: Op) -> int:
        key = op.kind, version(op), op.options.get("custom_code")
        return self._codes.setdefault(key, len(self._codes))

    def subgraph_index(self, graph: Graph) -> int:
        self._graphs.append(graph)
        return len(self._graphs) - 1


class _SubgraphWriter:
    def __init__(self, model: _ModelWriter, graph: Graph, number: int) -> None:
        self._model, self._number = model, number
        self._graph = graph
        self._names = tensor_names(graph)
        self._indices: dict[Tensor, int] = {}
        self._tensors: list[Any] = []

    def subgraph(self) -> Any:
        inputs = [self._index(tensor) for tensor in self._graph.inputs.values()]
        operators = [self._operator(with_defaults(op)) for op in self._graph.ops]
        outputs = [self._index(tensor) for tensor in self._graph.outputs.values()]
        return schema.SubGraphT(self._tensors, inputs, outputs, operators)

    def _index(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return -1
        if tensor not in self._indices:
            packed = self._tensor(tensor)
            self._indices[tensor] = len(self._tensors)
            self._tensors.append(packed)
        return self._indices[tensor]

    def _tensor(self, tensor: Tensor) -> Any:
        name = self._names.get(tensor, tensor.name)
        packed = schema.TensorT(
            shape=list(tensor.shape),
            type=getattr(schema.TensorType, tensor.dtype.upper()),
            buffer=self._model.buffer(tensor.data, tensor.dtype),
            name=name,
            hasRank=True,
        )
        if tensor.signature is not None and tensor.signature != tensor.shape:
            packed.shapeSignature = list(tensor.signature)
        if tensor.quantization is not None:
            packed.quantization = self._quantization(tensor.quantization, name)
        for field, value in (tensor.foreign or {}).items():
            if field == "raw":
                packed.buffer = self._model.buffer(value, "uint8")
            elif field == "unwritable":
                raise Unsupported(f"tensor '{name}' cannot be written again: it has {value}")
            else:
                setattr(packed, field, value)
        return packed

    def _quantization(self, quantization: Quantization, name: str) -> Any:
        if quantization.block:
            halves = np.asarray(quantization.scales, np.float16)
            table = self._index(Tensor(halves.shape, "float16", halves, name=f"{name}_scales"))
            return schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(table, -1, quantization.block),
            )
        count = np.size(quantization.scales)
        scales = np.ravel(quantization.scales).astype(np.float32, copy=False)
        zero_points = np.broadcast_to(
            np.asarray(quantization.zero_points, np.int64).reshape(-1), count
        )
        if count >= FEWEST_SHARED_SCALES:
            for slot, values in (SCALE_SLOT, scales), (ZERO_POINT_SLOT, zero_points):
                vector = self._model.vectors.index(values, values.dtype.name)
                self._model.vector_uses.append((self._number, len(self._tensors), slot, vector))
            scales, zero_points = scales[:0], zero_points[:0]
        axis = quantization.axis if count > 1 else 0
        return schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=axis
        )

    def _operator(self, op: Op) -> Any:
        foreign = op.foreign or {}
        if "unwritable" in foreign:
            raise Unsupported(f"{op.kind} cannot be written again: it has {foreign['unwritable']}")
        packed = schema.OperatorT(
            opcodeIndex=self._model.code(op),
            inputs=[self._index(tensor) for tensor in op.inputs],
            outputs=[self._index(tensor) for tensor in op.outputs],
            customOptions=foreign.get("custom_options"),
            intermediates=[self._index(t) for t in foreign.get("intermediates", ())] or None,
        )
        table, options = foreign.get("table"), op.options
        if (operation := OPERATIONS.get(op.kind)) is not None:
            table = operation.table or table
            if operation.derived and not foreign:
                options = {**options, **operation.derived(op)}
        if table is not None:
            table_object = pack_options(table, options, self._model.subgraph_index)
            if hasattr(schema.BuiltinOptions, table):
                packed.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                packed.builtinOptions = table_object
            else:
                packed.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
                packed.builtinOptions2 = table_object
        return packed
