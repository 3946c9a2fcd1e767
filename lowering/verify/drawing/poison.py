"""Puts NaN in the bytes that no invocation reads, where it must change nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from grammar.types import round_up, size_of
from lowering.verify.executor.flow import Role
from lowering.verify.ports import cells_of
from lowering.verify.trial import Trial

POISON = 0xFF
"""Bytes of this make a NaN in every format."""
WHAT = "NaN in bytes that the kernel never reads"


def unread(trial: Trial, names: Collection[str]) -> dict[str, np.ndarray]:
    """For those of `names` that have any, marks the bytes of floats that the trial did not load."""
    flow, marks = trial.kernel.flow, dict[str, np.ndarray]()
    for (name, scalar), seen in trial.probe.read.items() if trial.probe else ():
        roles = flow.roles.get((name, scalar), set())
        holds_floats = scalar.is_float or roles & {Role.HALVES, Role.FLOAT_BITS}
        if name not in names or not holds_floats or roles & {Role.INDEX, Role.LOOP_BOUND}:
            continue
        size, width = len(trial.data.buffers[name]), size_of(scalar)
        cells, idle = (
            cells_of(flow.types[name], scalar, size),
            np.zeros(round_up(size, 4) // width, bool),
        )
        idle[cells] = ~seen[cells]
        if idle.any():
            marks[name] = marks.get(name, False) | idle.repeat(width)[:size]
    return marks


def with_poison(contents: np.ndarray, marks: np.ndarray) -> np.ndarray:
    return np.where(marks, np.uint8(POISON), contents)


def poisoned(trial: Trial, names: Collection[str]) -> Trial | None:
    """The trial has the same outcome on this data, so it need not run again."""
    buffers = trial.data.buffers
    changes = {name: with_poison(buffers[name], at) for name, at in unread(trial, names).items()}
    data = replace(trial.data, buffers={**buffers, **changes})
    return replace(trial, data=data, what=WHAT) if changes else None
