"""Builds a graph one op at a time, folding constants and sharing repeated work."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from grammar.diagnostics import Span
from lowering.graph.arrays import fingerprint, is_per_channel, quantization_key, same_bits, storage
from lowering.graph.evaluate import run
from lowering.graph.ir import Graph, Op, Quantization, Tensor, prune
from lowering.graph.kinds import having
from lowering.graph.lazy import SAMPLED_ELEMENTS, Lazy, deferred, reshaped
from lowering.graph.operation import Call, InvalidGraph, require
from lowering.graph.table import OPERATIONS, infer, operation_of, with_defaults
from lowering.graph.traits import Trait

Operand = Tensor | np.ndarray | np.generic | Sequence[Any] | int | float | None

# Folding may make a constant this many times the size of its operands,
FOLDED_GROWTH = 4
# or of this many elements (a mask made from two ranges), or fewer if it only repeats elements.
FOLDED_ELEMENTS = 1 << 18
REPEATED_ELEMENTS = 1 << 12
REPEATING = having(Trait.REPEATS)
NEVER_FOLDED = frozenset({"DEQUANTIZE", "WHILE"})


class Producers:
    """What made each tensor of a graph."""

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self._producers = {tensor: op for op in ops for tensor in op.outputs}

    def producer(self, tensor: Tensor) -> Op | None:
        return self._producers.get(tensor)

    def made_by(self, tensor: Tensor, *kinds: str) -> Op | None:
        op = self._producers.get(tensor)
        return op if op and op.kind in kinds else None

    def before_reshapes(self, tensor: Tensor, also: Container[str] = ()) -> Tensor:
        """What `tensor` is made from by RESHAPEs, and by ops of the kinds in `also`."""
        while (op := self._producers.get(tensor)) and (op.kind == "RESHAPE" or op.kind in also):
            tensor = op.operands[0]
        return tensor

    def plain_source(self, tensor: Tensor, *kinds: str) -> Op | None:
        """The op on floats, with no activation, that made `tensor` in any shape."""
        op = self.made_by(self.before_reshapes(tensor), *kinds)
        return op if op and tensor.dtype == "float32" and op.activation == "NONE" else None


class Builder(Producers):
    """New ops are stamped with the current `spans` and `steps`."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: tuple[Span, ...] = ()
        self.steps: tuple[int, ...] = ()
        self._ops: dict[Hashable, Op] = {}
        self._constants: dict[Hashable, list[Tensor]] = {}
        self._shapes: dict[tuple[int, ...], Tensor] = {}
        self._distinct: set[Tensor] = set()
        self._static: set[Tensor] = set()

    def input(
        self,
        shape: Iterable[int],
        dtype: str = "float32",
        name: str = "",
        quantization: Quantization | None = None,
    ) -> Tensor:
        return Tensor(tuple(map(int, shape)), dtype, None, quantization, name)

    def constant(
        self,
        array: Any,
        quantization: Quantization | None = None,
        dtype: str | None = None,
        name: str = "",
    ) -> Tensor:
        """An array is not copied. Python's ints and floats become int32 and float32."""
        if isinstance(array, np.ndarray | Lazy) and (not dtype or array.dtype == storage(dtype)):
            data = array
        else:
            data = np.asarray(array, storage(dtype) if dtype else None)
            if dtype is None and not isinstance(array, np.generic) and data.dtype != bool:
                data = data.astype(np.float32 if data.dtype.kind == "f" and data.size else np.int32)
        return self._shared(
            Tensor(data.shape, dtype or _name(data.dtype), data, quantization, name)
        )

    def op(self, kind: str, *inputs: Operand, **options: Any) -> Tensor:
        """The one output of an op."""
        (output,) = self.ops(kind, *inputs, **options)
        return output

    def ops(
        self,
        kind: str,
        *inputs: Operand,
        dtype: str | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """The outputs of an op. `dtype` and `quantization` are theirs, where needed."""
        operation = operation_of(kind)
        operands = tuple(map(self._operand, inputs))
        options = {**operation.defaults, **options}
        results = infer(kind, Call(operands, options, dtype))
        if operation.derived and len(options) > len(operation.defaults):
            # The writer derives these again, so they must not make equal ops look different.
            outputs = tuple(Tensor(*result) for result in results)
            derived = operation.derived(Op(kind, operands, outputs, options))
            options = {key: value for key, value in options.items() if key not in derived}
        if unknown := options.keys() - operation.defaults.keys():
            raise InvalidGraph(f"{kind} has no options {sorted(unknown)}")
        source = operands[operation.data]
        if operation.moves and source and not quantization:
            quantization = _moved_quantization(kind, source, operands)
        outputs = tuple([Tensor(shape, type_, None, quantization) for shape, type_ in results])
        return self._place(Op(kind, operands, outputs, options, self.spans, self.steps))

    def derive(self, function: Callable[..., Any], *constants: Tensor) -> Any:
        """`function(self, *constants)`, which may read their values. A `Tape` notes the call."""
        return function(self, *constants)

    def adopt(self, op: Op, inputs: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
        """`op` on operands of the same types. It keeps its outputs, unless folded or shared."""
        return self._place(with_defaults(op.with_inputs(tuple(map(self._operand, inputs)))))

    def reshape(self, tensor: Tensor, shape: Iterable[int]) -> Tensor:
        """`tensor` in another shape, with no RESHAPE that is idle or follows another."""
        shape = tuple(shape)
        if tensor.shape == shape:
            return tensor
        source = self.before_reshapes(tensor)
        if source.shape == shape:
            return source
        if shape not in self._shapes:
            self._shapes[shape] = self.constant(shape)
        return self.op("RESHAPE", source, self._shapes[shape])

    def is_static(self, tensor: Tensor) -> bool:
        """Whether it is a constant, or is made from constants that were left packed or small."""
        return tensor.data is not None or tensor in self._static

    def inline(self, graph: Graph, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies the ops of `graph` onto `inputs`. Where they have no spans or steps, it stamps."""
        values = {tensor: inputs[key] for key, tensor in graph.inputs.items()}
        for key, tensor in graph.inputs.items():
            given = inputs[key]
            fits = (given.shape, given.dtype) == (tensor.shape, tensor.dtype)
            require(fits, f"'{key}' must be {tensor.dtype}{list(tensor.shape)}")
        for op in graph.ops:
            outputs = tuple([Tensor(t.shape, t.dtype, None, t.quantization) for t in op.outputs])
            stamp = op.spans or self.spans, op.steps or self.steps
            fresh = Op(op.kind, op.inputs_through(values), outputs, op.options, *stamp)
            values.update(zip(op.outputs, self.adopt(fresh, fresh.inputs), strict=True))
        return {key: values.get(tensor, tensor) for key, tensor in graph.outputs.items()}

    def copy(self, op: Op, inputs: Sequence[Operand], **options: Any) -> tuple[Tensor, ...]:
        """The outputs of an op like `op` on other operands, with `options` changed."""
        moves = OPERATIONS[op.kind].moves
        return self.ops(
            op.kind,
            *inputs,
            dtype=op.output.dtype,
            quantization=None if moves else op.output.quantization,
            **{**op.options, **options},
        )

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Graph:
        """The graph of the ops that `outputs` need."""
        return prune(Graph(dict(inputs), dict(outputs), tuple(self._ops.values())))

    def _place(self, op: Op) -> tuple[Tensor, ...]:
        if _is_worth_folding(op):
            return self._fold(op)
        if known := self._ops.get(_identity(op)):
            return known.outputs
        self._add(op)
        return op.outputs

    def _add(self, op: Op) -> None:
        self._ops[_identity(op)] = op
        self._producers.update(dict.fromkeys(op.outputs, op))
        if all(map(self.is_static, op.operands)):
            self._static.update(op.outputs)

    def _remove(self, op: Op) -> None:
        del self._ops[_identity(op)]
        for tensor in op.outputs:
            del self._producers[tensor]

    def _operand(self, value: Operand) -> Tensor | None:
        if isinstance(value, Tensor):
            return value if value.data is None else self._shared(value)
        return None if value is None else self.constant(value)

    def _shared(self, constant: Tensor) -> Tensor:
        """The first constant seen with the same contents, or the same recipe for them."""
        if constant in self._distinct:
            return constant
        data = constant.data
        assert data is not None
        contents = data.key if isinstance(data, Lazy) else fingerprint(data)
        key = constant.shape, constant.dtype, quantization_key(constant.quantization), contents
        candidates = self._constants.setdefault(key, [])
        for known in candidates:
            assert known.data is not None
            if constant.size <= SAMPLED_ELEMENTS or same_bits(known.data, data):
                return known
        candidates.append(constant)
        self._distinct.add(constant)
        return constant

    def _fold(self, op: Op) -> tuple[Tensor, ...]:
        operands = [tensor.data if tensor else None for tensor in op.inputs]
        name = max(op.operands, key=lambda tensor: tensor.size).name
        if op.kind == "RESHAPE" and (source := op.operands[0].data) is not None:  # the commonest
            data = reshaped(source, op.output.shape)
            return (self.constant(data, op.output.quantization, op.output.dtype, name),)
        grids = [quantization_key(tensor.quantization) for tensor in (*op.operands, *op.outputs)]
        results = []
        for index, tensor in enumerate(op.outputs):
            data = deferred(
                partial(_result, op, index),
                *operands,
                shape=tensor.shape,
                dtype=storage(tensor.dtype),
                meaning=(op.kind, op.options, grids, tensor.dtype, index),
            )
            results.append(
                self._shared(Tensor(tensor.shape, tensor.dtype, data, tensor.quantization, name))
            )
        return tuple(results)


@cache
def _name(dtype: np.dtype) -> str:
    """NumPy works it out anew each time."""
    return dtype.name


def _result(op: Op, index: int, *operands: np.ndarray | None) -> np.ndarray:
    return run(op, operands)[index]


def _identity(op: Op) -> Hashable:
    output = op.outputs[0]
    grid = output.quantization and quantization_key(output.quantization)
    return op.kind, op.inputs, frozenset(op.options.items()), output.dtype, grid


def _is_worth_folding(op: Op) -> bool:
    for tensor in op.operands:
        if tensor.data is None or op.kind in NEVER_FOLDED:
            return False
    allowance = REPEATED_ELEMENTS if op.kind in REPEATING else FOLDED_ELEMENTS
    grown = FOLDED_GROWTH * sum(tensor.size for tensor in op.operands)
    return sum(tensor.size for tensor in op.outputs) <= max(allowance, grown)


def _moved_quantization(
    kind: str, source: Tensor, operands: Sequence[Tensor | None]
) -> Quantization | None:
    quantization = source.quantization
    if kind == "WHILE" or quantization is None:
        return None
    if not is_per_channel(source):
        return quantization
    movable = kind == "TRANSPOSE" and not quantization.block
    require(movable, f"{kind} cannot move per-channel values; dequantize them first")
    return replace(
        quantization, axis=Call(tuple(operands), {}).integers(1).index(quantization.axis)
    )
