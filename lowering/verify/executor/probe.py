"""What a run can be asked to note about its inputs, so that harder ones can be made from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from grammar import ir
from grammar.types import Scalar
from lowering.verify.executor.values import Leaf, Mask, plain

MOST_PAIRS = 256
"""How many times the operands of one operation are noted."""


class Probe:
    """Watches the buffers that are `drawn`.

    `read` marks the cells of each that were loaded. `pairs` has, for each sum or floored quotient
    of drawn data and a fixed value (a literal, a uniform or a weight), those two operands.
    """

    def __init__(self, drawn: Collection[str]) -> None:
        self.drawn = drawn
        self.read: dict[tuple[str, Scalar], np.ndarray] = {}
        self.pairs: dict[ir.Binary, list[list[np.ndarray]]] = defaultdict(list)

    def note(self, node: ir.Binary, mask: Mask, data: Leaf, fixed: Leaf) -> None:
        if len(self.pairs[node]) < MOST_PAIRS:
            *both, running = np.broadcast_arrays(plain(data), plain(fixed), mask.bits)
            self.pairs[node].append([each[running] for each in both])
