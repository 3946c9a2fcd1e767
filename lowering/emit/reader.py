"""Reads any `.tflite` file into graphs. What the IR has no place for is kept as `foreign`."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.emit.schema import IDENTIFIER, names_of, unpack_options, unpack_values
from lowering.emit.writer import DEFAULT_SIGNATURE
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.table import OPERATIONS, with_defaults

T = TypeVar("T")

# Types whose constants stay raw bytes, since NumPy has no such element.
OPAQUE_TYPES = ("string", "resource", "variant", "bfloat16", "uint4", "float8")
# Options that name subgraphs by a bare number, which means nothing in another file.
NUMBERED_SUBGRAPHS = ("subgraph", "branch_subgraph_indices", "called_computations")
# What the generated readers raise when an offset or a length is wrong.
DAMAGE = (struct.error, IndexError, ValueError, TypeError, OverflowError, RecursionError)


@frozen
class Model:
    """A file without signatures has one: its first subgraph, keyed by tensor names."""

    signatures: Mapping[str, Graph]
    metadata: Mapping[str, bytes]
    description: str

    @property
    def graph(self) -> Graph:
        """The first signature's."""
        return next(iter(self.signatures.values()))


def read(data: bytes | bytearray | memoryview, file: str = "the model") -> Model:
    """Constants are views of `data`. Raises BadInput if it is not a whole model."""
    if bytes(data[4:8]) != IDENTIFIER:
        raise BadInput(f"{file} is not a TFLite model: it lacks the identifier TFL3")
    try:
        return _ModelReader(data).model()
    except _Damaged as error:
        raise BadInput(f"{file} is a damaged TFLite model: {error}") from None
    except DAMAGE:
        raise BadInput(f"{file} is a damaged TFLite model: it is cut short or corrupt") from None


class _Damaged(Exception):
    pass


def _item(items: Sequence[T] | None, index: int, what: str) -> T:
    if items is None or not 0 <= index < len(items):
        raise _Damaged(f"it refers to {what} {index}, which it does not have")
    return items[index]


def _text(value: bytes | None) -> str:
    return bytes(value or b"").decode(errors="replace")


def _integers(values: np.ndarray | None) -> tuple[int, ...]:
    return () if values is None else tuple(values.tolist())


class _ModelReader:
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._model = schema.ModelT.InitFromPackedBuf(data)
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._graphs: dict[int, Graph | None] = {}

    def model(self) -> Model:
        signatures = {}
        for signature in self._model.signatureDefs or ():
            index = signature.subgraphIndex
            inputs, outputs = (
                {_text(entry.name): self._tensor(index, entry.tensorIndex) for entry in side or ()}
                for side in (signature.inputs, signature.outputs)
            )
            ops = self._graph(index).ops
            signatures[_text(signature.signatureKey)] = Graph(inputs, outputs, ops)
        metadata = {
            _text(entry.name): self._buffer(entry.buffer).tobytes()
            for entry in self._model.metadata or ()
        }
        signatures = signatures or {DEFAULT_SIGNATURE: self._graph(0)}
        return Model(signatures, metadata, _text(self._model.description))

    def _graph(self, index: int) -> Graph:
        if index not in self._graphs:
            self._graphs[index] = None
            subgraph = _item(self._model.subgraphs, index, "subgraph")
            ops = tuple(self._op(index, operator) for operator in subgraph.operators or ())
            inputs, outputs = (
                self._keyed(index, side) for side in (subgraph.inputs, subgraph.outputs)
            )
            self._graphs[index] = Graph(inputs, outputs, ops)
        if (graph := self._graphs[index]) is None:
            raise _Damaged(f"subgraph {index} calls itself")
        return graph

    def _keyed(self, subgraph: int, indices: np.ndarray | None) -> dict[str, Tensor]:
        keyed: dict[str, Tensor] = {}
        for index in _integers(indices):
            tensor = self._tensor(subgraph, index)
            key = tensor.name or f"tensor_{index}"
            while key in keyed:
                key += f"_{len(keyed)}"
            keyed[key] = tensor
        return keyed

    def _span(self, offset: int, size: int) -> np.ndarray:
        if offset + size > self._bytes.size:
            raise _Damaged("a buffer lies past its end")
        return self._bytes[offset : offset + size]

    def _buffer(self, index: int) -> np.ndarray:
        if index == 0 and not self._model.buffers:
            return self._span(0, 0)
        buffer = _item(self._model.buffers, index, "buffer")
        if buffer.offset > 1:
            return self._span(buffer.offset, buffer.size)
        return self._span(0, 0) if buffer.data is None else buffer.data

    def _tensor(self, subgraph: int, index: int) -> Tensor:
        if (subgraph, index) not in self._tensors:
            tensors = _item(self._model.subgraphs, subgraph, "subgraph").tensors
            packed = _item(tensors, index, "tensor")
            self._tensors[subgraph, index] = self._unpack_tensor(subgraph, packed)
        return self._tensors[subgraph, index]

    def _unpack_tensor(self, subgraph: int, packed: Any) -> Tensor:
        shape, name, raw = _integers(packed.shape), _text(packed.name), self._buffer(packed.buffer)
        dtype = names_of(schema.TensorType).get(packed.type, f"type_{packed.type}").lower()
        foreign = {
            field: getattr(packed, field)
            for field in ("isVariable", "sparsity", "variantTensors")
            if getattr(packed, field)
        }
        if packed.externalBuffer:
            foreign["unwritable"] = "its values in another file"
        if dtype.startswith("type_"):
            foreign["unwritable"] = "a type that is newer than this schema"
        data = None
        if raw.size and (packed.sparsity or dtype.startswith((*OPAQUE_TYPES, "type_"))):
            foreign["raw"] = raw
            data = np.broadcast_to(np.uint8(0), shape)
        elif raw.size or (0 in shape and not dtype.startswith(OPAQUE_TYPES)):
            data = unpack_values(raw, dtype, math.prod(shape))
            if data.size != math.prod(shape):
                raise _Damaged(f"tensor '{name}' has {data.size} values for the shape {shape}")
            data = data.reshape(shape)
        quantization = self._quantization(subgraph, packed.quantization, shape, foreign)
        signature = _integers(packed.shapeSignature)
        resizable = signature if -1 in signature and len(signature) == len(shape) else None
        return Tensor(shape, dtype, data, quantization, name, resizable, foreign or None)

    def _quantization(
        self, subgraph: int, packed: Any, shape: tuple[int, ...], foreign: dict[str, Any]
    ) -> Quantization | None:
        if packed is None:
            return None
        details = packed.details
        if isinstance(details, schema.BlockwiseQuantizationT) and details.zeroPoints < 0:
            scales = self._tensor(subgraph, details.scales).data
            if scales is not None and details.blockSize > 0 and len(shape) == 2:
                scales = scales.astype(np.float32).reshape(shape[0], -1)
                return Quantization(scales, np.zeros(scales.shape, np.int64), 0, details.blockSize)
        if details is not None:
            foreign["unwritable"] = "a kind of quantization that nxpu does not know"
        if packed.scale is None or not packed.scale.size:
            return None
        zero_points = np.zeros(packed.scale.size, np.int64)
        if packed.zeroPoint is not None and packed.zeroPoint.size:
            zero_points += packed.zeroPoint
        return Quantization(packed.scale, zero_points, packed.quantizedDimension)

    def _op(self, subgraph: int, packed: Any) -> Op:
        code = _item(self._model.operatorCodes, packed.opcodeIndex, "operator code")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = names_of(schema.BuiltinOperator).get(number, f"BUILTIN_{number}")
        foreign: dict[str, Any] = {"version": code.version}
        options = {}
        if (table := packed.builtinOptions or packed.builtinOptions2) is not None:
            foreign["table"] = type(table).__name__.removesuffix("T")
            known = OPERATIONS[kind].defaults if kind in OPERATIONS else ()
            options = unpack_options(table, known, self._graph)
        if kind == "CUSTOM":
            options["custom_code"] = _text(code.customCode)
        if packed.largeCustomOptionsOffset > 1:
            span = packed.largeCustomOptionsOffset, packed.largeCustomOptionsSize
            foreign["custom_options"] = self._span(*span)
        elif packed.customOptions is not None:
            foreign["custom_options"] = packed.customOptions
        if intermediates := _integers(packed.intermediates):
            foreign["intermediates"] = [self._tensor(subgraph, index) for index in intermediates]
        if kind.startswith("BUILTIN_"):
            foreign["unwritable"] = "a code that is newer than this schema"
        if any(options.get(key) for key in NUMBERED_SUBGRAPHS):
            foreign["unwritable"] = "a list of subgraphs"
        inputs = (None if i == -1 else self._tensor(subgraph, i) for i in _integers(packed.inputs))
        outputs = (self._tensor(subgraph, index) for index in _integers(packed.outputs))
        return with_defaults(Op(kind, tuple(inputs), tuple(outputs), options, foreign=foreign))
