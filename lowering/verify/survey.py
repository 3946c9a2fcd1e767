"""Runs a step on buffers of zeros, to see how far it reaches and whether its loops run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grammar.diagnostics import Span
from lowering.launch.step import Step
from lowering.verify.executor.run import Data, Kernel
from lowering.verify.sampling import sample


@dataclass(frozen=True, slots=True)
class Survey:
    """`read` and `written` are the bytes of each buffer up to the last that was touched.

    `trips` has the most turns of each loop that was reached. `wraps` are subtractions of uniform
    `u32` values that went below zero, and `negative` the negative indices that mattered.
    """

    read: Mapping[str, int]
    written: Mapping[str, int]
    cells_written: Mapping[str, int]
    trips: Mapping[Span, int]
    wraps: tuple[Span, ...]
    negative: tuple[Span, ...]
    endless: bool


def survey(step: Step, workgroups: Sequence[int] | None = None) -> Survey:
    """Sizes may be missing, and open parameters are 1. By default, runs a sample with the edges."""
    kernel = Kernel(step)
    ones = {each.name: np.ones(len(each.offsets)) for each in step.parameters if not each.values}
    chosen = sample(kernel, 0) if workgroups is None else workgroups
    outcome = kernel.run(Data(parameters=ones), chosen, races=False, measure=True)
    ends: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for each in outcome.written:
        ends |= {each.buffer: (int(each.cells.max(initial=-1)) + 1) * each.values.itemsize}
        counts += {each.buffer: len(each.cells)}
    endless = outcome.stalled is not None
    return Survey(
        outcome.read, ends, counts, outcome.trips, outcome.wraps, outcome.negative, endless
    )
