"""The tensors that depend on the position alone, evaluated at every position that there is.

That makes a proof of what would otherwise be a guess: that a mask is causal, or that each position
writes a row of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from lowering.graph.builder import Builder
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Tensor, prune
from lowering.language.batching import Batch
from lowering.language.roles import Step

ELEMENTS_AT_ONCE = 1 << 22
# Beside an ordinary score, one this low has a weight of exactly zero.
NEGLIGIBLE = -1e9

Interval = tuple[np.ndarray, np.ndarray]
"""The first and the last row of a cache, for each position."""


class Positions:
    def __init__(self, step: Step) -> None:
        self._step, self.count = step, step.context
        self.known, fixed = {step.position}, set[Tensor]()
        for op in step.graph.ops:
            sources = {t for t in op.operands if t.data is None and t not in fixed}
            if sources <= self.known:
                (self.known if sources else fixed).update(op.outputs)
        self._tables: dict[Tensor, np.ndarray] = {}
        self._intervals: dict[Hashable, Interval | None] = {}

    def table(self, tensor: Tensor) -> np.ndarray:
        """Its elements at each position, as [count, size]."""
        if tensor not in self._tables:
            self._tables[tensor] = np.concatenate(list(self._parts(tensor)))
        return self._tables[tensor]

    def interval(self, mask: Tensor, columns: np.ndarray, holds: bool = True) -> Interval | None:
        """The rows that a mask keeps, if they are one run. Row t goes by its element `columns[t]`.

        A condition keeps them where it equals `holds`, and an addend where it is 0.
        """
        key = mask, columns.tobytes(), holds
        if key not in self._intervals:
            found = [_run(part.take(columns, axis=1), holds) for part in self._parts(mask)]
            first, last, is_run = map(np.concatenate, zip(*found, strict=True))
            self._intervals[key] = (first, last) if is_run.all() else None
        return self._intervals[key]

    def _parts(self, tensor: Tensor) -> Iterator[np.ndarray]:
        ops = prune(replace(self._step.graph, outputs={"": tensor})).ops
        most = max(ELEMENTS_AT_ONCE // tensor.size, 1)
        for start in range(0, self.count, most):
            values = np.arange(start, min(start + most, self.count), dtype=np.int32)
            out = Builder()
            position = out.input(values.shape, "int32")
            batch = Batch(out, len(values), {self._step.position: position})
            for op in ops:
                batch.add(op)
            graph = out.finish({"position": position}, {"": batch.rows(tensor, [tensor.size])})
            yield evaluate(graph, {"position": values})[""]


def _run(values: np.ndarray, holds: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keeps = values == (holds if values.dtype == bool else 0)
    first, count = keeps.argmax(axis=1), keeps.sum(axis=1)
    last = keeps.shape[1] - 1 - keeps[:, ::-1].argmax(axis=1)
    last = np.where(count, last, -1)
    is_run = count == last - first + 1
    if values.dtype != bool:
        is_run &= (keeps | (values.astype(np.float32) <= NEGLIGIBLE)).all(axis=1)
    return first.astype(np.int32), last.astype(np.int32), is_run
