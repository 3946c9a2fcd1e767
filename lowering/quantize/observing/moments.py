"""The second moments of what each layer's weights multiply, for rounding them well.

An error E in the weights adds `E @ H @ E.T` of noise to a layer's result, where H = Xᵀ X and the
rows of X are the layer's inputs: vectors for FULLY_CONNECTED, and patches for CONV_2D.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from lowering.graph.ir import Op
from lowering.graph.ops.windows import windows
from lowering.graph.table import with_defaults
from lowering.quantize.grid import HUGE
from lowering.quantize.observing.statistics import Values, energy

MOST_ROWS = 6144
# A longer row is cut into pieces, and what two pieces have in common is not used.
LONGEST_PIECE = 3072
MOST_BYTES = 1 << 29
# Rows wait until there are this many, since each product rewrites the whole matrix.
BATCH = 1024


class Moments:
    """H for one input, as the blocks on its diagonal."""

    def __init__(self, width: int, longest: int) -> None:
        count = math.ceil(width / longest)
        self.pieces = [slice(n * width // count, (n + 1) * width // count) for n in range(count)]
        self.rows = 0
        self._sums = np.zeros(width, np.float32)
        self._blocks = [np.zeros((p.stop - p.start,) * 2, np.float32) for p in self.pieces]
        self._waiting: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        """Every sample counts the same, however loud it is."""
        if 0 < (level := energy(rows)) < HUGE:
            self._waiting.append(rows * np.float32((level / rows.size) ** -0.5))
            self._sums += self._waiting[-1].sum(axis=0)
            self.rows += len(rows)
        if sum(map(len, self._waiting)) >= BATCH:
            self.blocks()

    def blocks(self) -> list[np.ndarray]:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            for block, piece in zip(self._blocks, self.pieces, strict=True):
                block += rows[:, piece].T @ rows[:, piece]
        return self._blocks

    def powers(self) -> np.ndarray:
        """The mean square of each column."""
        return np.concatenate([block.diagonal() for block in self.blocks()]) / self.rows

    def variances(self) -> np.ndarray:
        """With few rows the mean is in doubt, so a part of its square counts."""
        return self.powers() - np.square(self._sums / (self.rows + 1))

    def divided_by(self, factors: np.ndarray) -> Moments:
        """Those of an input whose columns are divided by `factors`."""
        pairs = list(zip(self.blocks(), self.pieces, strict=True))
        other = copy.copy(self)
        other._blocks = [block / np.outer(factors[at], factors[at]) for block, at in pairs]
        other._sums = self._sums / factors
        return other


class MomentCollector:
    """`moments` has those `ops` whose weights can use them.

    Layers on one input share theirs. So do layers with the same weights, which are stored once.
    """

    def __init__(self, ops: Iterable[Op], sample_count: int) -> None:
        ops = list(filter(_takes_whole_rows, ops))
        uses = Counter(op.operands[1] for op in ops)
        keys = {op: op.operands[1] if uses[op.operands[1]] > 1 else _input_of(op) for op in ops}
        widths = {key: math.prod(op.operands[1].shape[1:]) for op, key in keys.items()}
        longest = LONGEST_PIECE
        while sum(4 * width * min(width, longest) for width in widths.values()) > MOST_BYTES:
            longest //= 2
        found = {key: Moments(width, longest) for key, width in widths.items()}
        self.moments = {op: found[key] for op, key in keys.items()}
        self._readers = list({(key, _input_of(op)): op for op, key in keys.items()}.values())
        self.tensors = [op.operands[0] for op in self._readers]
        self._rows_each = math.ceil(MOST_ROWS / sample_count)
        self._random = np.random.default_rng(0)

    def add(self, values: Values) -> None:
        for op in self._readers:
            x, weights, moments = values[op.operands[0]], op.operands[1], self.moments[op]
            count = op.output.size // weights.shape[0]
            chosen = self._random.permutation(count)[: self._rows_each]
            if op.kind == "CONV_2D":
                places = np.unravel_index(chosen, op.output.shape[:3])
                covered = windows(with_defaults(op), x, weights.shape)
                moments.add(np.hstack([cells[places] for _, _, cells in covered]))
            else:
                moments.add(x.reshape(count, -1)[chosen])


def _input_of(op: Op) -> Hashable:
    window = op.output.shape[1:-1] if op.kind == "CONV_2D" else ()
    return op.operands[0], op.operands[1].shape[1:], window


def _takes_whole_rows(op: Op) -> bool:
    if op.kind not in ("FULLY_CONNECTED", "CONV_2D") or op.operands[0].data is not None:
        return False
    x, weights = op.operands[:2]
    return weights.size > 0 and (op.kind != "CONV_2D" or x.shape[-1] == weights.shape[-1])
