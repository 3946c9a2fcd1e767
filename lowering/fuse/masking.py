"""Questions about masks: what a select against a constant keeps, and what attention scores hold."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lowering.fuse.queries import EXTREME, float_source, scalar
from lowering.graph.ir import Op, Shape, Tensor
from lowering.graph.kinds import ELEMENTWISE, PRODUCTS, VIEWS
from lowering.graph.rewriting.editor import Editor
from lowering.graph.rewriting.runs import repeated_runs


class Mask(NamedTuple):
    """The elements of a tensor of `shape` at which the broadcast `condition` equals `holds`."""

    condition: Tensor
    holds: bool
    shape: Shape

    @property
    def keeps(self) -> np.ndarray | None:
        data = self.condition.data
        return None if data is None else np.broadcast_to(np.equal(data, self.holds), self.shape)

    def implies(self, graph: Editor, other: Mask) -> bool:
        """Whether `other` is on as many elements, and keeps all that this one does."""
        if math.prod(self.shape) != math.prod(other.shape):
            return False
        mine, theirs = self.keeps, other.keeps
        if mine is not None and theirs is not None:
            return bool(np.all(mine.ravel() <= theirs.ravel()))
        own, their = (
            (graph.before_reshapes(m.condition), m.holds, repeated_runs(m.condition.shape, m.shape))
            for m in (self, other)
        )
        both = graph.made_by(self.condition, "LOGICAL_AND" if self.holds else "LOGICAL_OR")
        parts = (self._replace(condition=part) for part in (both.operands if both else ()))
        return own == their or any(part.implies(graph, other) for part in parts)

    def apply(self, graph: Editor, x: Tensor, fill: float) -> Tensor:
        kept = graph.reshape(x, self.shape)
        sides: tuple[Tensor | float, ...] = (kept, fill) if self.holds else (fill, kept)
        return graph.op("SELECT_V2", self.condition, *sides)


class Masked(NamedTuple):
    mask: Mask
    kept: Tensor
    fill: float


def masked(graph: Editor, tensor: Tensor) -> Masked | None:
    """The parts of `tensor`, if in any shape it is a select between a tensor and a number."""
    select = float_source(graph, tensor, "SELECT_V2")
    for holds in (True, False) if select else ():
        assert select
        condition, kept, other = (select.operands[n] for n in ((0, 1, 2) if holds else (0, 2, 1)))
        if (fill := scalar(other)) is not None and kept.size == tensor.size:
            return Masked(Mask(condition, holds, select.output.shape), kept, fill)
    return None


def chosen_where(graph: Editor, tensor: Tensor, mask: Mask) -> Tensor | None:
    """If `tensor` is a select, the branch that it takes in all the elements of `mask`."""
    if select := float_source(graph, tensor, "SELECT_V2"):
        condition, *branches = select.operands
        for holds, x in zip((True, False), branches, strict=True):
            own = Mask(condition, holds, select.output.shape)
            if x.size == tensor.size and mask.implies(graph, own):
                return x
    return None


def is_masked_later(graph: Editor, tensor: Tensor, mask: Mask | None, depth: int = 5) -> bool:
    """Whether the elements outside `mask` are thrown away, so that they may be anything."""

    def discards(op: Op) -> bool:
        if op.output.size != tensor.size or op.kind not in (*ELEMENTWISE, "RESHAPE"):
            return False
        choice = masked(graph, op.output) if op.kind == "SELECT_V2" else None
        if mask and choice and choice.kept is tensor and choice.mask.implies(graph, mask):
            return True
        return is_masked_later(graph, op.output, mask, depth - 1)

    if not mask:
        return True
    return depth > 0 and not graph.is_output(tensor) and all(map(discards, graph.readers(tensor)))


def may_be_mask(graph: Editor, scores: Tensor, depth: int = 6) -> bool:
    """Whether they can be as low as -1e30. Masks come from buffers and from constants.

    As for formulas, a dot product is taken to be none, and so is a run-time number that scales it.
    """
    op = graph.producer(scores)
    if op and op.kind in PRODUCTS:
        return False
    if graph.promised.of(scores).size < EXTREME**0.5:
        return False
    if not op or not depth or op.kind not in (*VIEWS, "ADD", "SUB", "MUL", "DIV"):
        return True
    scales = op.kind in ("MUL", "DIV")
    if op.kind == "DIV" and op.operands[1].size > 1:
        return True
    parts = (t for t in op.operands if not (scales and t.size == 1 and t.data is None))
    return any(may_be_mask(graph, part, depth - 1) for part in parts)
