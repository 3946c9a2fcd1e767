"""Checks that an inferred dispatch is large enough: more workgroups would write nothing more."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.verify.executor.run import Kernel
from lowering.verify.ports import NO_BYTES, scalars_at
from lowering.verify.trial import Trial

FURTHER = 2
"""How many workgroups are added along each axis."""


def require_covered(trial: Trial, outputs: Mapping[str, np.ndarray]) -> None:
    """`outputs` are the model's on the trial's data, and stand for the whole dispatch."""
    step = trial.kernel.step
    wider = copy.copy(trial.kernel)
    x, y, z = (count + FURTHER for count in step.dispatch)
    wider.step, wider.workgroups = replace(step, dispatch=(x, y, z)), math.prod((x, y, z))
    budget = 8 * trial.outcome.steps + 1e5
    beyond = Trial.run(wider, trial.data, _added(trial.kernel, wider), budget, races=False)
    for written in beyond.outcome.written:
        name, cells, dtype = written.buffer, written.cells, written.values.dtype
        before = scalars_at(trial.data.buffers.get(name, NO_BYTES), dtype, cells)
        after = scalars_at(outputs.get(name, NO_BYTES), dtype, cells)
        is_news = (written.causes == 0) & (written.values != before) & (written.values != 0)
        is_left_out = cells >= len(outputs.get(name, NO_BYTES)) // dtype.itemsize
        if not trial.kernel.flow.entangled and trial.is_whole:
            own = (each.cells for each in trial.outcome.written if each.buffer == name)
            is_left_out |= ((after == before) | (after == 0)) & ~np.isin(cells, np.hstack([*own]))
        if (missed := cells[is_news & is_left_out]).size:
            raise BadInput(
                f"the inferred dispatch {','.join(map(str, step.dispatch))} is too small: more "
                f"workgroups would also write element {missed[0]} of `{name}`",
                step.entry.function.span,
                help="give the dispatch that the host program uses",
            )


def _added(kernel: Kernel, wider: Kernel) -> np.ndarray:
    """The new workgroups that follow the first and the last one, along each axis and all three."""
    counts, extents = np.array(kernel.step.dispatch), wider.step.dispatch

    def places() -> Iterator[np.ndarray]:
        for further in range(FURTHER):
            yield counts + further
            for axis in np.eye(3, dtype=bool):
                yield from (np.where(axis, counts + further, rest) for rest in (0, counts - 1))

    return np.unique([np.ravel_multi_index(at, extents, order="F") for at in places()])
