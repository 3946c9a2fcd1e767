"""Checks that an inferred dispatch is large enough: more workgroups would write nothing more."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.verify.executor.run import Kernel, Written
from lowering.verify.ports import NO_BYTES, scalars_at
from lowering.verify.trial import Trial

FURTHER = 2
"""How many workgroups are added along each axis."""


def require_covered(trial: Trial, outputs: Mapping[str, np.ndarray]) -> None:
    """`outputs` are the model's on the trial's data, and stand for the whole dispatch."""
    step, is_entangled = trial.kernel.step, trial.kernel.flow.entangled
    for name, cells in _updated(trial) if is_entangled else _left_out(trial, outputs):
        if len(cells):
            raise BadInput(
                f"the inferred dispatch {','.join(map(str, step.dispatch))} is too small: more "
                f"workgroups would also write element {cells[0]} of `{name}`",
                step.entry.function.span,
                help="give the dispatch that the host program uses",
            )


def _widened(kernel: Kernel, axes: np.ndarray) -> Kernel:
    wider = copy.copy(kernel)
    x, y, z = (np.array(kernel.step.dispatch) + FURTHER * axes).tolist()
    wider.step, wider.workgroups = replace(kernel.step, dispatch=(x, y, z)), x * y * z
    return wider


def _run(trial: Trial, wider: Kernel, workgroups: np.ndarray) -> tuple[Written, ...]:
    budget = 8 * trial.outcome.steps + 1e5
    outcome = Trial.run(wider, trial.data, workgroups, budget, races=False).outcome
    return () if outcome.stalled else outcome.written


def _left_out(trial: Trial, outputs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The cells that further workgroups change, and the dispatch does not write."""
    wider = _widened(trial.kernel, np.ones(3, int))
    for written, own in zip(
        _run(trial, wider, _added(trial.kernel, wider)), trial.outcome.written, strict=False
    ):
        name, cells, dtype = written.buffer, written.cells, written.values.dtype
        before = scalars_at(trial.data.buffers.get(name, NO_BYTES), dtype, cells)
        is_news = (written.causes == 0) & (written.values != before) & (written.values != 0)
        if trial.is_whole:
            is_left_out = ~np.isin(cells, own.cells)
        else:
            is_left_out = cells >= len(outputs.get(name, NO_BYTES)) // dtype.itemsize
        yield name, cells[is_news & is_left_out]


def _updated(trial: Trial) -> Iterator[tuple[str, np.ndarray]]:
    """Where workgroups update the same cells: the integers that a larger dispatch leaves otherwise.

    An axis of one workgroup may be one that the kernel ignores, and would repeat the updates.
    """
    wider = _widened(trial.kernel, np.array(trial.kernel.step.dispatch) > 1)
    after = _run(trial, wider, np.arange(wider.workgroups))
    for written, own in zip(after, trial.outcome.written, strict=False):
        is_new = ~np.isin(written.cells, own.cells)
        if not written.scalar.is_float and np.array_equal(written.cells, own.cells):
            is_new = written.values != own.values
        yield written.buffer, written.cells[is_new & (written.causes == 0) & (written.values != 0)]


def _added(kernel: Kernel, wider: Kernel) -> np.ndarray:
    """The new workgroups that follow the first and the last one, along each axis and all three."""
    counts, extents = np.array(kernel.step.dispatch), wider.step.dispatch

    def places() -> Iterator[np.ndarray]:
        for further in range(FURTHER):
            yield counts + further
            for axis in np.eye(3, dtype=bool):
                yield from (np.where(axis, counts + further, rest) for rest in (0, counts - 1))

    return np.unique([np.ravel_multi_index(at, extents, order="F") for at in places()])
