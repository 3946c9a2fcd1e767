"""Proves that an operand of a product is a history: row t is what the step at position t wrote.

It does not matter how the kernels lay a cache out, or whether layers share one buffer. Each cell of
a buffer is labelled with the op, the position and the element that write it. The labels are then
moved as the graph moves the cells, and must arrive as [head, position, depth].
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from grammar.diagnostics import Unsupported
from grammar.frozen import frozen_by_identity
from lowering.graph.ir import Op, Tensor
from lowering.language import paths
from lowering.language.paths import Link
from lowering.language.positions import Interval, Positions
from lowering.language.roles import APPEND, Step


@frozen_by_identity
class Cache:
    """Each step adds the `elements`, [heads, depth], of `update`, converted to each of `casts`.

    `cells`, [heads, positions, depth], says where the step's own `port` keeps them.
    """

    port: str
    cells: np.ndarray
    update: Tensor
    elements: np.ndarray
    casts: tuple[str, ...]


class Reading(NamedTuple):
    """How a tensor comes from a port: by `updates`, the last first, and then along `path`."""

    port: str
    updates: list[Op]
    path: list[Link]
    start: Tensor


class History(NamedTuple):
    """A product's operand. Each select on the way leaves the rows in its `spared` as they are.

    If the operand is a window, `rows` says for each position which rows of the cache it holds.
    """

    cache: Cache
    spared: list[Interval]
    rows: np.ndarray | None


class Caches:
    def __init__(self, step: Step, positions: Positions) -> None:
        self._positions, self._producers = positions, step.graph.producers()
        self._ports = {tensor: key for key, tensor in step.caches.items()}
        self._appends = {key: self._kept(step, key) for key in step.caches}
        self._found: list[Cache] = []
        self._labels = lru_cache(2)(self._label)

    def _kept(self, step: Step, port: str) -> list[Op]:
        """The appends that the next step sees, in their order."""
        result = step.graph.outputs.get(f"cache {port}")
        reading = self.reading(result) if result else None
        if not reading or reading.port != port or not all(_keeps(x.op) for x in reading.path):
            raise Unsupported(f"`{port}` does not come out as it went in, with rows added")
        return [op for op in reversed(reading.updates) if op.kind == APPEND]

    def reading(self, tensor: Tensor) -> Reading | None:
        path: list[Link] = []
        while (op := self._producers.get(tensor)) and op.kind != APPEND:
            if not (step := paths.link(op, tensor, self._positions)):
                return None
            path.insert(0, step)
            tensor = step.source
        start, updates = tensor, []
        while (op := self._producers.get(tensor)) and (op.kind == APPEND or _keeps(op)):
            updates.append(op)
            tensor = op.operands[0]
        port = self._ports.get(tensor)
        return Reading(port, updates, path, start) if port is not None and updates else None

    def history(self, reading: Reading, rows_last: bool) -> History:
        def arrived(array: np.ndarray, path: list[Link]) -> np.ndarray:
            array = paths.follow(path, array)
            array = array.reshape(-1, *array.shape[-2:])
            return array.swapaxes(1, 2) if rows_last else array

        path, spared, window = reading.path, [], None
        for at, step in enumerate(path):
            mask = paths.mask_of(step, self._positions)
            if mask and paths.fill_of(step) == 0:
                by_row = arrived(paths.spread(mask, step), path[at + 1 :]).swapaxes(1, 2)
                spared.append(paths.kept_rows(step, mask, by_row, self._positions))
            elif mask and step.op.kind == "GATHER" and mask.rank == 1:
                window = at
            elif not _keeps(step.op) and step.op.kind not in paths.REARRANGING:
                raise Unsupported("this changes a cache on its way to attention", step.op.span)
        if window is None:
            cells, rows = arrived(paths.numbers(reading.start), path), None
        else:
            gather, whole, picked = path[window]
            cells = paths.follow(path[:window], paths.numbers(reading.start)).reshape(whole.shape)
            cells = _whole_of(gather, cells, arrived(paths.numbers(picked), path[window + 1 :]))
            rows = self._positions.table(gather.operands[1])
        return History(self._cache(reading, cells[:, : self._positions.count]), spared, rows)

    def _cache(self, reading: Reading, cells: np.ndarray) -> Cache:
        count = self._positions.count
        writer, written_at, element = (label[cells] for label in self._labels(reading.port))
        append = self._appends[reading.port][writer.flat[0]]
        is_history = (
            cells.shape[1] == count
            and {op for op in reading.updates if op.kind == APPEND}
            <= {*self._appends[reading.port]}
            and append in reading.updates
            and (writer == writer.flat[0]).all()
            and (written_at == np.arange(count)[:, None]).all()
            and (element == element[:, :1]).all()
        )
        if not is_history:
            message = "attention does not read this cache as a row for each position"
            raise Unsupported(message, append.span)
        later = reading.updates[: reading.updates.index(append)][::-1]
        later += [step.op for step in reading.path]
        casts = tuple(op.output.dtype for op in later if op.kind == "CAST")
        for known in self._found:
            is_alike = (known.port, known.casts) == (reading.port, casts)
            if is_alike and np.array_equal(known.cells, cells):
                return known
        self._found.append(
            Cache(reading.port, cells, append.operands[1], element[:, 0].copy(), casts)
        )
        return self._found[-1]

    def written(self, append: Op) -> tuple[np.ndarray, np.ndarray]:
        """Its first cell at each position, as [count, 1], and how far on each element lies."""
        whole, update, start = append.operands
        starts = np.clip(self._positions.table(start), 0, np.subtract(whole.shape, update.shape))
        offsets = np.ravel_multi_index(tuple(np.indices(update.shape)), whole.shape).ravel()
        return np.ravel_multi_index(tuple(starts.T), whole.shape)[:, None], offsets

    def _label(self, port: str) -> np.ndarray:
        """For each cell: which append writes it, at which position, and from which element."""
        appends, count = self._appends[port], self._positions.count
        labels = np.full((3, appends[0].output.size), -1, np.int32)
        for number, op in enumerate(appends):
            if op.operands[2] not in self._positions.known:
                raise Unsupported("the position alone does not say where this writes", op.span)
            starts, offsets = self.written(op)
            cells, positions = starts + offsets, np.arange(count)[:, None]
            was_free = ((labels[0, cells] < 0) | (labels[1, cells] == positions)).all()
            labels[0, cells], labels[2, cells] = number, np.arange(len(offsets))
            labels[1, cells] = positions
            if not was_free or (labels[1, cells] != positions).any():
                raise Unsupported(f"two positions write the same part of `{port}`", op.span)
        return labels


def _keeps(op: Op) -> bool:
    """Whether each element stays in its place, as a float."""
    return op.kind == "RESHAPE" or (op.kind == "CAST" and op.output.dtype.startswith("float"))


def _whole_of(gather: Op, cells: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """The `cells` that a product would read if `gather` took all rows. It does read `picks`."""
    axis, length = gather.options["axis"] % cells.ndim, gather.operands[1].size
    inner = math.prod(cells.shape[axis + 1 :])
    outer, row, within = np.unravel_index(
        picks, (picks.max() // inner // length + 1, length, inner)
    )
    is_by_row = picks.shape[1] == length and (row == np.arange(length)[:, None]).all()
    if not is_by_row or (outer != outer[:, :1]).any() or (within != within[:, :1]).any():
        raise Unsupported("this does not pick whole rows of a cache", gather.span)
    rows = np.arange(cells.shape[axis])[:, None]
    return cells.reshape(-1, len(rows), inner)[outer[:, :1], rows, within[:, :1]]
