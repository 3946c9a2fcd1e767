"""The state that compiled code shares: which lanes run, and who they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from grammar.diagnostics import Span, UndefinedResult
from lowering.launch.step import Step
from lowering.verify.executor.arithmetic import Precision
from lowering.verify.executor.faults import Faults, Invocation, OutOfBounds, divergent_barrier
from lowering.verify.executor.probe import Probe
from lowering.verify.executor.values import (
    NOBODY,
    Irregular,
    Leaf,
    Mask,
    Tainted,
    Value,
    collapsed,
    taint,
)

LANES_PER_STEP = 1024
"""An operation on this many lanes takes about twice as long as on one."""


class OutOfSteps(Exception):
    """The loop or call at `span` used up the budget."""

    def __init__(self, span: Span) -> None:
        self.span = span


class Machine:
    """Runs the `workgroups` (numbered x first) of a dispatch, one batch at a time.

    `steps` counts the nodes that were run, weighted by the size of the batch: a measure of time
    that is the same on every computer. `control` taints stores under an undefined condition.
    """

    def __init__(
        self,
        step: Step,
        workgroups: np.ndarray,
        precision: Precision,
        subgroup_size: int,
        budget: float,
        faults: Faults,
        probe: Probe | None,
    ) -> None:
        self.step, self.workgroups, self.precision = step, workgroups, precision
        self.subgroup_size, self.budget, self.faults = subgroup_size, budget, faults
        self.width = math.prod(step.entry.local_size)
        self.probe, self.steps = probe, 0.0
        self.rows = 0  # while so many turns run at once, values have a row for each
        self.dropped: dict[Span, OutOfBounds] = {}
        self.divergence: UndefinedResult | None = None
        self.barriers = self.storage_barriers = self.accesses = 0
        self.begin(workgroups[:1], 0)

    def begin(self, batch: np.ndarray, first_slot: int) -> None:
        self.batch, self.first_lane = batch, first_slot * self.width
        self.lanes = self.living = len(batch) * self.width
        self.pace = 1 + self.lanes / LANES_PER_STEP
        self.mask = Mask(np.ones(self.lanes, bool), self.lanes)
        self.slots, self.local_index = np.divmod(np.arange(self.lanes), self.width)
        self.returned = np.zeros(self.lanes, bool)
        self.control: Any = None
        self.turns = 0

    def spend(self, nodes: int, span: Span) -> None:
        self.steps += nodes * self.pace
        if self.steps > self.budget:
            raise OutOfSteps(span)

    def require_uniform(self, span: Span) -> None:
        """At a barrier: each workgroup is here with all that have not returned, or not at all."""
        if self.mask.count == self.living or self.control is not None:
            return
        here = self.mask.bits.reshape(-1, self.width)
        absent = ~(here | self.returned.reshape(here.shape)) & here.any(axis=1, keepdims=True)
        if absent.any():
            self.divergence = divergent_barrier(span, self.who(self.first_lane + absent.argmax()))

    def split(self, condition: Leaf) -> tuple[Mask, Mask]:
        """The running lanes where `condition` holds, and those where it does not."""
        mask = self.mask
        if self.rows and (type(condition) is Tainted or condition.ndim > 1):
            raise Irregular
        if type(condition) is Tainted:
            causes = condition.causes * mask.bits
            if np.count_nonzero(causes):
                self.control = causes if self.control is None else np.maximum(self.control, causes)
            condition = condition.value
        if type(condition) is not np.ndarray:
            return (mask, NOBODY) if condition else (NOBODY, mask)
        bits = condition if mask.full else condition & mask.bits
        count = int(np.count_nonzero(bits))
        if count == mask.count:
            return mask, NOBODY
        if count == 0:
            return NOBODY, mask
        return Mask(bits, count), Mask(bits ^ mask.bits, mask.count - count)

    def within(self, spread: Tainted) -> Mask:
        """The running lanes whose address is in bounds."""
        bits = self.mask.bits & (spread.value >= 0)
        return Mask(bits, int(np.count_nonzero(bits)))

    def drop_outside(self, spread: Tainted) -> Mask:
        """As `within`, for a store: the others are noted."""
        mask = self.within(spread)
        for fault in self.faults.among(spread.causes[self.mask.bits ^ mask.bits]):
            if isinstance(fault, OutOfBounds):
                self.dropped.setdefault(fault.span, fault)
        return mask

    def controlled(self, leaf: Leaf) -> Leaf:
        return leaf if self.control is None else taint(leaf, self.control)

    def who(self, lane: int) -> Invocation:
        """The invocation in a lane, counted over all batches."""
        slot, local = divmod(int(lane), self.width)
        workgroup = coordinates(int(self.workgroups[slot]), self.step.dispatch)
        return Invocation(coordinates(local, self.step.entry.local_size), workgroup)

    def builtin_value(self, name: str | None) -> Value:
        size, dispatch = self.step.entry.local_size, self.step.dispatch
        local_id = coordinates(self.local_index, size)
        workgroup_id = coordinates(self.batch[self.slots], dispatch)
        x, y, z = (g * n + i for g, n, i in zip(workgroup_id, size, local_id, strict=True))
        values: dict[str | None, Any] = {
            "local_invocation_id": local_id,
            "local_invocation_index": self.local_index,
            "workgroup_id": workgroup_id,
            "global_invocation_id": (x, y, z),
            "num_workgroups": dispatch,
            "subgroup_size": self.subgroup_size,
            "subgroup_invocation_id": self.local_index % self.subgroup_size,
            "subgroup_id": self.local_index // self.subgroup_size,
            "num_subgroups": -(-self.width // self.subgroup_size),
        }
        value = values[name]
        return [_unsigned(part) for part in value] if isinstance(value, tuple) else _unsigned(value)


def pace_of_rows(elements: int) -> float:
    """The steps that a node takes in turns that run at once, on arrays of so many `elements`."""
    return 4 + elements / LANES_PER_STEP


def _unsigned(values: Any) -> Leaf:
    return collapsed(np.atleast_1d(values).astype(np.uint32))


def coordinates(number: Any, extents: tuple[int, int, int]) -> tuple[Any, Any, Any]:
    return (
        number % extents[0],
        number // extents[0] % extents[1],
        number // extents[0] // extents[1],
    )
