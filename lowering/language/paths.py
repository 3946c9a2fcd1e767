"""Follows single elements along a chain of ops, by moving their numbers as the ops move them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grammar.diagnostics import Unsupported
from lowering.fuse.queries import scalar
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import ELEMENTWISE
from lowering.graph.table import OPERATIONS, with_defaults
from lowering.language.ports import REARRANGING
from lowering.language.positions import Interval, Positions


class Link(NamedTuple):
    """`op` makes `result` of `source`. Its other operands depend on the position at most."""

    op: Op
    source: Tensor
    result: Tensor

    @property
    def others(self) -> list[Tensor]:
        return [each for each in self.op.operands if each is not self.source]


def link(op: Op, result: Tensor, positions: Positions) -> Link | None:
    sources = [t for t in op.operands if t.data is None and t not in positions.known]
    if len(sources) != 1:
        return None
    found = Link(op, sources[0], result)
    if op.kind in REARRANGING:
        is_data = sources[0] is op.operands[OPERATIONS[op.kind].data]
        return found if is_data else None
    return found if op.kind in ELEMENTWISE and sources[0].size == result.size else None


def numbers(tensor: Tensor) -> np.ndarray:
    return np.arange(tensor.size, dtype=np.int32).reshape(tensor.shape)


def follow(path: Sequence[Link], array: np.ndarray) -> np.ndarray:
    """`array` stands for the first source, and the result for the last tensor made."""
    for op, source, result in path:
        if op.kind in REARRANGING[1:]:
            if any(each.data is None for each in op.operands if each is not source):
                raise Unsupported("this moves a cache's rows by the position", op.span)
            given = array.reshape(source.shape)
            operands = [given if each is source else each.data for each in op.operands]
            made = OPERATIONS[op.kind].reference(with_defaults(op), *operands)
            array = made[op.outputs.index(result)] if isinstance(made, list) else made
        array = array.reshape(result.shape)
    return array


def mask_of(step: Link, positions: Positions) -> Tensor | None:
    return next((each for each in step.others if each in positions.known), None)


def spread(mask: Tensor, step: Link) -> np.ndarray:
    """Which element of `mask` meets each element of the op's result."""
    return np.broadcast_to(numbers(mask), step.result.shape)


def fill_of(step: Link) -> float | None:
    """The number that a select puts in place of its source."""
    return scalar(step.others[1]) if step.op.kind in ("SELECT", "SELECT_V2") else None


def kept_rows(step: Link, mask: Tensor, by_row: np.ndarray, positions: Positions) -> Interval:
    """`by_row` has the element of `mask` that each value meets, with the rows on its last axis."""
    columns = by_row.reshape(-1, by_row.shape[-1])[0]
    holds = step.op.operands[1] is step.source
    kept = positions.interval(mask, columns, holds) if (by_row == columns).all() else None
    if kept is None:
        raise Unsupported("this does not keep one run of a cache's rows", step.op.span)
    return kept
