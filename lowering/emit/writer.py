"""Writes graphs as a `.tflite` file.

The FlatBuffer is built without its constants. They follow it, and each buffer's offset is then
pointed at its place there, so a weight is copied only once, into the model's bytes.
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
from lowering.emit.schema import IDENTIFIER, pack_options, pack_values, stored_size
from lowering.graph.arrays import fingerprint, same_bits
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.lazy import release
from lowering.graph.table import OPERATIONS, version, with_defaults

DEFAULT_SIGNATURE = "serving_default"
SCHEMA_VERSION = 3
ALIGNMENT = 16
FLATBUFFER_LIMIT = 2**31 - 1
LAST_ONE_BYTE_CODE = 127
# Where a Buffer's vtable keeps the positions of these fields.
DATA_SLOT, OFFSET_SLOT = 4, 6

Signatures = Graph | Mapping[str, Graph]
Metadata = Mapping[str, bytes] | None


def serialize(graphs: Signatures, *, metadata: Metadata = None) -> bytes:
    """A model of one graph, or of several by signature key, which then share their constants."""
    file = io.BytesIO()  # joining would hold every piece at once
    file.writelines(chunks(graphs, metadata=metadata))
    return file.getvalue()


def chunks(
    graphs: Signatures,
    *,
    metadata: Metadata = None,
    limit: int = FLATBUFFER_LIMIT,
) -> Iterator[bytes | memoryview]:
    """The bytes of `serialize`, piece by piece. Past `limit`, the buffers are appended."""
    writer = _ModelWriter()
    model = writer.model({DEFAULT_SIGNATURE: graphs} if isinstance(graphs, Graph) else graphs)
    model.description = "nxpu"
    model.metadata = [
        schema.MetadataT(name, writer.buffer(np.frombuffer(value, np.uint8), "uint8"))
        for name, value in (metadata or {}).items()
    ] or None
    sizes = [stored_size(*contents) for contents in writer.contents]
    head, starts = _head(model, sizes, outside=False)
    if starts and starts[-1] + sizes[-1] > limit:
        head, starts = _head(model, sizes, outside=True)
    yield bytes(head)
    end = len(head)
    for contents, start, size in zip(writer.contents, starts, sizes, strict=True):
        yield struct.pack("<I", size % 2**32).rjust(start - end, b"\0")
        yield pack_values(*contents)
        release(*contents)
        end = start + size
    # XNNPACK's kernels may read a few bytes past their weights.
    yield bytes(ALIGNMENT)


def _head(model: Any, sizes: list[int], *, outside: bool) -> tuple[bytearray, list[int]]:
    """The FlatBuffer, and where each buffer's bytes start: aligned, and after their length."""
    model.buffers = [schema.BufferT()] + [
        schema.BufferT(offset=1, size=size) if outside else schema.BufferT([]) for size in sizes
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    head = bytearray(builder.Output())
    root = schema.Model.GetRootAs(head)
    starts, end = [], len(head)
    for index, size in enumerate(sizes, 1):
        start = -(-(end + 4) // ALIGNMENT) * ALIGNMENT
        table = root.Buffers(index)._tab
        if outside:
            struct.pack_into("<Q", head, table.Pos + table.Offset(OFFSET_SLOT), start)
        else:
            field = table.Pos + table.Offset(DATA_SLOT)
            struct.pack_into("<I", head, field, (start - 4 - field) % 2**32)
        starts.append(start)
        end = start + size
    return head, starts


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


class _ModelWriter:
    """What the subgraphs of a model share: buffers, operator codes, and each other."""

    def __init__(self) -> None:
        self.contents: list[tuple[np.ndarray, str]] = []
        self._buffers: dict[Hashable, list[int]] = {}
        self._codes: dict[tuple[str, int, str | None], int] = {}
        self._graphs: list[Graph] = []

    def model(self, signatures: Mapping[str, Graph]) -> Any:
        model = schema.ModelT(version=SCHEMA_VERSION, subgraphs=[], signatureDefs=[])
        self._graphs.extend(signatures.values())
        for graph in self._graphs:  # grows as ops name their subgraphs
            model.subgraphs.append(_SubgraphWriter(self, graph).subgraph())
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
        if data is None or data.size == 0:
            return 0
        candidates = self._buffers.setdefault((dtype, fingerprint(data)), [])
        for index in candidates:
            if same_bits(self.contents[index - 1][0], data):
                return index
        self.contents.append((data, dtype))
        candidates.append(len(self.contents))
        return len(self.contents)

    def code(self, op: Op) -> int:
        key = op.kind, version(op), op.options.get("custom_code")
        return self._codes.setdefault(key, len(self._codes))

    def subgraph_index(self, graph: Graph) -> int:
        self._graphs.append(graph)
        return len(self._graphs) - 1


class _SubgraphWriter:
    def __init__(self, model: _ModelWriter, graph: Graph) -> None:
        self._model = model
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
            scales = self._index(Tensor(halves.shape, "float16", halves, name=f"{name}_scales"))
            return schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization,
                details=schema.BlockwiseQuantizationT(scales, -1, quantization.block),
            )
        count = np.size(quantization.scales)
        return schema.QuantizationParametersT(
            scale=np.ravel(quantization.scales).astype(np.float32),
            zeroPoint=np.broadcast_to(np.ravel(quantization.zero_points), count).astype(np.int64),
            quantizedDimension=quantization.axis if count > 1 else 0,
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
