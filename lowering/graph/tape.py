"""Records how a graph was made from some weights, so that it can be made again from others.

A `Tape` is a builder that notes every op, those that it folds too, and every look at the values of
a constant (`derive`). `replay` does the same to other weights of the same sizes. A convolution that
transposed its filter and checked it to be finite is thus made again by one transpose and one check.
If a check comes out otherwise, another graph may be needed, and `replay` gives None.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen
from lowering.graph.builder import Builder, prune
from lowering.graph.ir import Graph, Op, Tensor


@frozen
class _Look:
    """`function(builder, *operands)` gave `result`: a tensor, or an answer that was acted on."""

    function: Callable[..., Any]
    operands: tuple[Tensor, ...]
    result: Any
    spans: tuple[Span, ...]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.result,) if isinstance(self.result, Tensor) else ()


class Tape(Builder):
    """`weights` are raw bytes, by name."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.weights = {n: Tensor(data.shape, "uint8", data, name=n) for n, data in weights.items()}
        self._from_weights = set(self.weights.values())
        self._is_private = False
        self._looks: dict[Any, _Look] = {}
        self._folds: dict[Any, tuple[Tensor, ...]] = {}
        self._log: list[_Look | Op] = []

    def derive(self, function: Callable[..., Any], *operands: Tensor) -> Any:
        if (function, operands) not in self._looks:
            with self._privately():
                look = _Look(function, operands, function(self, *operands), self.spans)
            self._looks[function, operands] = look
            self._log.append(look)
            if isinstance(look.result, Tensor):
                self._from_weights.add(look.result)
                self._producers.pop(look.result, None)  # other weights may need other ops
        return self._looks[function, operands].result

    @contextmanager
    def _privately(self) -> Iterator[None]:
        """What is made of weights is not shared with a constant that happens to equal it."""
        self._is_private = True
        yield
        self._is_private = False

    def _shared(self, constant: Tensor) -> Tensor:
        is_own = self._is_private or constant in self._from_weights
        return constant if is_own else super()._shared(constant)

    def _add(self, op: Op) -> None:
        super()._add(op)
        if not self._is_private:
            self._log.append(op)

    def _fold(self, op: Op) -> tuple[Tensor, ...]:
        if self._is_private or self._from_weights.isdisjoint(op.operands):
            return super()._fold(op)
        key = op.kind, op.inputs, frozenset(op.options.items()), op.output.dtype
        if key not in self._folds:
            with self._privately():
                self._folds[key] = super()._fold(op)
            self._from_weights.update(self._folds[key])
            self._log.append(replace(op, outputs=self._folds[key]))
        return self._folds[key]

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Graph:
        needed, kept = set(outputs.values()), []
        for entry in reversed(self._log):
            if not entry.outputs or not needed.isdisjoint(entry.outputs):
                needed.update(entry.operands)
                kept.append(entry)
        self._log = kept[::-1]
        return super().finish(inputs, outputs)

    def replay(self, graph: Graph, weights: Mapping[str, np.ndarray]) -> Graph | None:
        """`graph`, which `finish` gave, with other `weights`."""
        if any(op.subgraphs for op in graph.ops):
            return None  # their builders have folded weights unseen
        builder, ops = Tape(weights), list[Op]()
        builder._is_private = True
        new = {tensor: builder.weights[name] for name, tensor in self.weights.items()}
        for entry in self._log:
            if isinstance(entry, _Look):
                builder.spans = entry.spans
                result = entry.function(builder, *(new.get(t, t) for t in entry.operands))
                if isinstance(result, Tensor) and entry.outputs:
                    new[entry.result] = result
                elif result != entry.result:
                    return None
                ops += builder._ops.values()
                builder._ops.clear()
            elif new.keys().isdisjoint(entry.operands):
                ops.append(entry)
            elif (op := entry.with_inputs(entry.inputs_through(new))).output.data is None:
                ops.append(op)
            else:
                new.update(zip(op.outputs, builder._fold(op), strict=True))
        outputs = {key: new.get(tensor, tensor) for key, tensor in graph.outputs.items()}
        return prune(Graph(graph.inputs, outputs, tuple(ops)))
