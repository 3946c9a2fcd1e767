"""Reads a written model with the `tflite` package, and compares its structure with the graphs.

That package shares no code or schema with the writer, and the interpreter lets some faults pass,
such as a wrong declared shape. Its schema is older, so what it cannot name is not compared.
"""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from grammar.diagnostics import CompilerBug
from lowering.emit.writer import ALIGNMENT
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Graph, Tensor

DATA_SLOT = 4


def audit(data: bytes, signatures: Mapping[str, Graph]) -> None:
    """Raises CompilerBug if `data` is not a model of these graphs."""
    model = _generated("Model").Model.GetRootAs(data)
    graphs = list(signatures.values())
    for graph in graphs:
        graphs += [inner for op in graph.ops for inner in op.subgraphs.values()]
    _expect("the number of subgraphs", model.SubgraphsLength(), len(graphs))
    places = [_Subgraph(model, len(data), *each).places for each in enumerate(graphs)]
    _expect("the number of signatures", model.SignatureDefsLength(), len(signatures))
    for index, (key, graph) in enumerate(signatures.items()):
        found = model.SignatureDefs(index)
        _expect("a signature", (found.SignatureKey().decode(), found.SubgraphIndex()), (key, index))
        inputs = map(found.Inputs, range(found.InputsLength()))
        outputs = map(found.Outputs, range(found.OutputsLength()))
        for entries, ports in (inputs, graph.inputs), (outputs, graph.outputs):
            named = {entry.Name().decode(): entry.TensorIndex() for entry in entries}
            wanted = {name: places[index][tensor] for name, tensor in ports.items()}
            _expect(f"a side of the signature '{key}'", named, wanted)


class _Subgraph:
    """`places` has the file's number for each tensor of `graph`."""

    def __init__(self, model: Any, length: int, index: int, graph: Graph) -> None:
        self._model, self._length, self._found = model, length, model.Subgraphs(index)
        self.places: dict[Tensor | None, int] = {None: -1}
        found = self._found
        codes = [model.OperatorCodes(n).BuiltinCode() for n in range(model.OperatorCodesLength())]
        self._match(found.InputsAsNumpy(), list(graph.inputs.values()))
        _expect("the number of ops", found.OperatorsLength(), len(graph.ops))
        for position, op in enumerate(graph.ops):
            operator = found.Operators(position)
            code = codes[operator.OpcodeIndex()]
            _expect(f"the code of {op.kind}", code, _number("BuiltinOperator", op.kind, code))
            self._match(operator.InputsAsNumpy(), op.inputs)
            self._match(operator.OutputsAsNumpy(), op.outputs)
        self._match(found.OutputsAsNumpy(), list(graph.outputs.values()))
        _expect("the number of tensors", len(set(self.places.values())), len(self.places))

    def _match(self, numbers: Any, tensors: Sequence[Tensor | None]) -> None:
        _expect("the length of a list of tensors", len(numbers), len(tensors))
        for number, tensor in zip(numbers.tolist(), tensors, strict=True):
            if tensor and tensor not in self.places:
                self._tensor(self._found.Tensors(number), tensor)
            _expect("the number of a tensor", number, self.places.setdefault(tensor, number))

    def _tensor(self, found: Any, tensor: Tensor) -> None:
        what, code = f"{tensor.dtype}{list(tensor.shape)}", found.Type()
        _expect(f"the type of {what}", code, _number("TensorType", tensor.dtype.upper(), code))
        _expect(f"the shape of {what}", tuple(found.ShapeAsNumpy().tolist()), tensor.shape)
        if (grid := tensor.quantization) and not grid.block:
            counts = found.Quantization().ScaleLength(), found.Quantization().ZeroPointLength()
            _expect(f"the number of scales of {what}", counts, (grid.scales.size,) * 2)
        if tensor.data is None or not tensor.size:
            _expect(f"the buffer of {what}", found.Buffer(), 0)
            return
        buffer = self._model.Buffers(found.Buffer())
        start = buffer.Offset() or buffer._tab.Vector(buffer._tab.Offset(DATA_SLOT))
        size = buffer.Size() or buffer.DataLength()
        _expect(f"the size of {what}", min(size, self._length - start), byte_size(tensor))
        _expect(f"the misalignment of {what}", start % ALIGNMENT, 0)


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise CompilerBug(f"the model was written wrongly: {what} is {found}, not {wanted}")


def _number(enum: str, name: str, otherwise: int) -> int:
    return getattr(getattr(_generated(enum), enum), name, otherwise)


@cache
def _generated(name: str) -> Any:
    """One module of `tflite`. An ordinary import would load all 190 of them."""
    package: Any = find_spec("tflite")
    spec: Any = spec_from_file_location(name, Path(package.origin).with_name(f"{name}.py"))
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, *arguments: Any) -> Any:
    package, _, module = name.partition(".")
    return _generated(module) if package == "tflite" else __import__(name, *arguments)
