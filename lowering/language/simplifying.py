"""Simplifies a step with what its tensors are at every position, which `fuse` cannot know.

Kernels spell one mask in several ways, guard against positions that never come, and read a new row
back from its cache. Here such a guard becomes a constant, each mask takes one form,

    first[position] <= row and row <= last[position]

and the row is taken from what was appended. The rules of `fuse` then find the softmax.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lowering.fuse.idioms import softmax
from lowering.fuse.rules import conversions, masks
from lowering.graph.builder import Builder
from lowering.graph.edit import expand_ops
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor
from lowering.language import paths
from lowering.language.caches import Caches
from lowering.language.positions import Positions
from lowering.language.roles import APPEND, Step
from lowering.language.strides import without_moving_rows

RULES = (*softmax.RULES, *masks.RULES, conversions.drop_bitcast_round_trip)


def simplified(step: Step) -> Step:
    step = without_moving_rows(step)
    # A softmax that the first round finds leaves a small test for an empty row to the second.
    for longest in math.inf, step.context - 1:
        graph = expand_ops(step.graph, _Simplifier(step, longest).expansion, ())
        step = replace(step, graph=Editor(graph).rewrite(RULES).graph())
    return step


class _Simplifier:
    def __init__(self, step: Step, longest: float) -> None:
        self._step, self._longest, self._positions = step, longest, Positions(step)
        self._caches = Caches(step, self._positions)

    def expansion(self, out: Builder, op: Op) -> Tensor | None:
        known = self._positions.known
        if (
            op.kind == "SELECT_V2"
            and op.operands[0] in known
            and op.operands[0].size <= self._longest
        ):
            return self._select(out, op)
        if op.kind == "GATHER" and op.operands[1] in known and op.operands[0] not in known:
            return self._read_back(out, op)
        return None

    def _select(self, out: Builder, op: Op) -> Tensor | None:
        test, *branches = op.operands
        rows = np.arange(test.size, dtype=np.int32)
        for holds in (False, True) if branches[0].data is not None else (True, False):
            run = self._positions.interval(test, rows, holds)
            if not run or (run[1] < 0).all():
                continue
            kept = out.constant(np.ones(rows.shape, bool))
            for kind, ends, idle in ("LESS_EQUAL", run[0], 0), ("GREATER_EQUAL", run[1], rows[-1]):
                if (ends != idle).any():
                    within = out.op(kind, out.op("GATHER", ends, self._step.position), rows)
                    kept = within if kept.data is not None else out.op("LOGICAL_AND", kept, within)
            branches = branches if holds else branches[::-1]
            return out.op("SELECT_V2", out.reshape(kept, test.shape), *branches)
        return None

    def _read_back(self, out: Builder, op: Op) -> Tensor | None:
        """If it picks the same elements of the last append to those cells at every position."""
        reading, table = self._caches.reading(op.operands[0]), self._positions.table
        if not reading or op.options.get("batch_dims"):
            return None
        if any(each.op.kind not in paths.REARRANGING for each in reading.path):
            return None
        cells = paths.follow(reading.path, paths.numbers(reading.start))
        axis, picks = op.options.get("axis", 0), table(op.operands[1])
        appends = (each for each in reading.updates if each.kind == APPEND)
        is_small = any(op.output.size <= each.operands[1].size for each in appends)
        if not is_small or picks.min() < 0 or picks.max() >= cells.shape[axis]:
            return None
        cells = np.moveaxis(cells.take(picks, axis), axis, 0).reshape(len(picks), -1)
        for update in (each for each in reading.updates if each.kind != "RESHAPE"):
            if update.kind != APPEND or update.operands[2] not in self._positions.known:
                return None
            starts, offsets = self._caches.written(update)
            if (is_written := np.isin(own := cells - starts, offsets)).any():
                if not is_written.all() or (own != own[0]).any():
                    return None
                new = out.reshape(update.operands[1], [len(offsets)])
                return out.op("GATHER", new, np.searchsorted(offsets, own[0]).astype(np.int32))
        return None
