"""Chooses the workgroups that stand for a large dispatch."""

from __future__ import annotations

from random import Random

import numpy as np

from lowering.verify.executor.machine import LANES_PER_STEP
from lowering.verify.executor.run import Kernel

FEWEST_WORKGROUPS = 6
MOST_WORKGROUPS = 1 << 24
SAMPLE_LANES = 1024
"""So few lanes cost little more than one."""
COMPARING_NODES = 500
"""What it costs to log and compare a lane's result."""


def sample(kernel: Kernel, seed: int, count: int = 0) -> np.ndarray:
    """At least `count` workgroups: the first, the last, the edges, neighbours, and random ones."""
    total = kernel.workgroups
    count = max(count, FEWEST_WORKGROUPS, SAMPLE_LANES // kernel.width)
    if total <= (MOST_WORKGROUPS if kernel.flow.entangled else count * 3 // 2):
        return np.arange(total)
    x, y, _ = kernel.step.dispatch
    others = Random(seed).sample(range(total), count)
    edges = [x - 1, (y - 1) * x, total - x * y]
    neighbours = [1, x % total, x * y % total]
    wanted = [0, total - 1, others[0], *edges, *neighbours, *others]
    return np.array(sorted(list(dict.fromkeys(wanted))[:count]))


def affordable(kernel: Kernel, ran: int, steps: float, budget: float) -> int:
    """How many workgroups `budget` pays for, given that `ran` of them took `steps`."""
    nodes = steps / (1 + ran * kernel.width / LANES_PER_STEP) + COMPARING_NODES
    return int((budget / nodes - 1) * LANES_PER_STEP / kernel.width)
