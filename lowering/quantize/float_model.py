"""Runs the float model that `int8-weights` starts from, without widening all its weights at once.

The interpreter holds each widened weight twice, which for four-bit weights is 14 times their
file. The products that read them are the very ops that `int8-weights` replaces, so NumPy runs
those, one at a time. Each run of ops between them is a signature, which the interpreter runs:

    norm ─▶ FULLY_CONNECTED(DEQUANTIZE(w)) ─▶ rotate, attend ─▶ FULLY_CONNECTED(DEQUANTIZE(v))
    interpreter        NumPy                   interpreter             NumPy
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from lowering.emit import serialize
from lowering.graph.builder import prune
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.settings import Settings
from lowering.runtimes.channel import Arrays
from lowering.runtimes.interpreter import Port, Session, Signature

MOST_WIDENED = 1 << 24
"""A model that widens no more weights than this is run whole."""


def in_parts(graph: Graph, settings: Settings, runtime: str = "litert") -> ModelInParts | None:
    """None if the model is to be run whole."""
    if not settings.precision.endswith("-weights") or settings.keep_float:
        return None
    widened = sum(op.operands[1].size for op in _widening(graph)[1])
    return ModelInParts(graph, runtime) if widened > MOST_WIDENED else None


def _widening(graph: Graph) -> tuple[dict[Tensor, Op], set[Op]]:
    """The op that makes each tensor which depends on no input, and the products by those."""
    fixed: dict[Tensor, Op] = {}
    results = set(graph.outputs.values())
    for op in graph.ops:
        is_fixed = all(tensor.data is not None or tensor in fixed for tensor in op.operands)
        if is_fixed and results.isdisjoint(op.outputs):
            fixed.update(dict.fromkeys(op.outputs, op))
    products = (op for op in graph.ops if op.kind == "FULLY_CONNECTED" and op.output not in fixed)
    return fixed, {op for op in products if op.operands[1] in fixed}


class ModelInParts:
    """Like a session of one graph, under any signature key."""

    def __init__(self, graph: Graph, runtime: str) -> None:
        self._graph, self._keys = graph, {t: str(n) for n, t in enumerate(graph.tensors())}
        fixed, products = _widening(graph)
        ops = [op for op in graph.ops if op.output not in fixed]
        runs = [list(run) for _, run in itertools.groupby(ops, lambda op: op in products and op)]
        self._last_part = {t: n for n, run in enumerate(runs) for op in run for t in op.operands}
        self._last_part |= dict.fromkeys(graph.outputs.values(), len(runs))
        self._parts, self._interpreted = [], {}
        for number, run in enumerate(runs):
            made = dict.fromkeys(tensor for op in run for tensor in op.outputs)
            read = (t for op in run for t in op.operands if t.data is None and t not in fixed)
            inputs = self._keyed(t for t in read if t not in made)
            outputs = self._keyed(t for t in made if self._last_part.get(t, 0) > number)
            self._parts.append(
                prune(Graph(inputs, outputs, (*dict.fromkeys(fixed.values()), *run)))
            )
            if run[0] not in products:
                self._interpreted[str(number)] = self._parts[-1]
        self._session = Session(serialize(self._interpreted), runtime=runtime)

    def _keyed(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        return {self._keys[tensor]: tensor for tensor in tensors}

    def close(self) -> None:
        self._session.close()

    def signature(self, key: str | None = None) -> Signature:
        return Signature(_ports(self._graph.inputs), _ports(self._graph.outputs))

    def run(self, feeds: Arrays, signature: str | None = None) -> dict[str, np.ndarray]:
        live = {self._keys[tensor]: feeds[key] for key, tensor in self._graph.inputs.items()}
        for number, part in enumerate(self._parts):
            given = {key: live[key] for key in part.inputs}
            if str(number) in self._interpreted:
                live |= self._session.run(given, str(number))
            else:
                live |= evaluate(part, given)
            for key, tensor in part.inputs.items():
                if self._last_part[tensor] == number:
                    del live[key]
        outputs = self._graph.outputs.items()
        return {key: np.asarray(live.get(self._keys[each], each.data)) for key, each in outputs}


def _ports(tensors: Mapping[str, Tensor]) -> dict[str, Port]:
    return {
        key: Port(each.shape, each.dtype, signature=each.shape) for key, each in tensors.items()
    }
