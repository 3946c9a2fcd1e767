"""A model as a flat list of TFLite's built-in operations. Tensors and ops compare by identity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen_by_identity

Shape = tuple[int, ...]

ACTIVATION = "fused_activation_function"


@frozen_by_identity
class Quantization:
    """real = scale * (stored - zero_point), with one pair, or one for each index along `axis`.

    With `block`, the tensor is [N, K] and `scales` is [N, K / block]: one for each run of a row.
    """

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int = 0
    block: int = 0


@frozen_by_identity
class Tensor:
    """`dtype` is NumPy's name for it, or `int4`, whose `data` holds one value in each int8.

    A constant has `data`, which for a large one may be a `Lazy`. `signature` is the shape with -1
    on each axis that may be resized. `foreign` keeps the schema fields of a tensor read from a
    file that have no place here.
    """

    shape: Shape
    dtype: str
    data: np.ndarray | None = None
    quantization: Quantization | None = None
    name: str = ""
    signature: Shape | None = None
    foreign: Mapping[str, Any] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@frozen_by_identity
class Op:
    """A built-in by its schema name, with its operands in the schema's order (None if left out).

    `options` has the schema's field names in snake case, and enums by name ("SAME", "RELU").
    WHILE has the options `cond` and `body`, each a `Graph`. `spans` are the WGSL that the op came
    from, the most telling first, and `steps` the positions of those dispatches. `foreign` keeps
    what else a file said of the op, such as its `version`.
    """

    kind: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    steps: tuple[int, ...] = ()
    foreign: Mapping[str, Any] | None = None
    operands: tuple[Tensor, ...] = field(init=False, repr=False)  # the inputs that are present

    def __post_init__(self) -> None:
        present = self.inputs if all(self.inputs) else tuple(filter(None, self.inputs))
        object.__setattr__(self, "operands", present)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def span(self) -> Span | None:
        return self.spans[0] if self.spans else None

    @property
    def activation(self) -> str:
        return self.options.get(ACTIVATION, "NONE")

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {key: value for key, value in self.options.items() if isinstance(value, Graph)}

    def integers(self, position: int) -> list[int]:
        """The elements of an operand that is always constant, such as a list of axes."""
        data = self.operands[position].data
        assert data is not None
        return data.ravel().tolist()

    def with_inputs(self, inputs: tuple[Tensor | None, ...]) -> Op:
        if inputs == self.inputs:
            return self
        return Op(
            self.kind, inputs, self.outputs, self.options, self.spans, self.steps, self.foreign
        )

    def inputs_through(self, new: Mapping[Tensor, Tensor]) -> tuple[Tensor | None, ...]:
        """The inputs, with each one that `new` has replaced."""
        return tuple([tensor and new.get(tensor, tensor) for tensor in self.inputs])


@frozen_by_identity
class Graph:
    """`ops` run in order. The keys of `inputs` and `outputs` are the signature's."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ops: tuple[Op, ...]

    def tensors(self) -> list[Tensor]:
        """Each tensor of this graph (not of its subgraphs) once, in order of first appearance."""
        inner = [tensor for op in self.ops for tensor in (*op.operands, *op.outputs)]
        return list(dict.fromkeys([*self.inputs.values(), *inner, *self.outputs.values()]))

    def static(self) -> set[Tensor]:
        """The results that depend on constants alone, such as weights that stay packed."""
        found: set[Tensor] = set()
        for op in self.ops:
            if all(tensor.data is not None or tensor in found for tensor in op.operands):
                found.update(op.outputs)
        return found

    def producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def consumers(self) -> dict[Tensor, list[Op]]:
        """The ops that read each tensor, once for each operand. Unread tensors have none."""
        readers: dict[Tensor, list[Op]] = {tensor: [] for tensor in self.tensors()}
        for op in self.ops:
            for tensor in op.operands:
                readers[tensor].append(op)
        return readers


def prune(graph: Graph) -> Graph:
    """`graph` without the ops that no output needs."""
    needed = set(graph.outputs.values())
    kept = []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.operands)
            kept.append(op)
    return Graph(graph.inputs, graph.outputs, tuple(reversed(kept)))
