"""A strided window on a flat tensor, by the fewest reshapes, slices and pads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from grammar.frozen import frozen
from lowering.graph.builder import Builder
from lowering.graph.ir import Tensor


@frozen
class _Cut:
    """`count` of a dimension's `size` indices, from `begin` on, `step` apart."""

    size: int
    begin: int
    step: int
    count: int

    @property
    def end(self) -> int:
        return self.begin + self.step * (self.count - 1) + 1

    @property
    def is_whole(self) -> bool:
        return self.count == self.size and self.begin == 0


def fitted_range(builder: Builder, tensor: Tensor, start: int, end: int, at: int = -1) -> Tensor:
    """Cells `start` to `end` of the dimension `at`, with zeros where it has none."""
    begins, sizes, pads = [0] * tensor.rank, list(tensor.shape), [[0, 0]] * tensor.rank
    begins[at] = min(max(start, 0), sizes[at] - 1)
    sizes[at] = max(min(end, sizes[at]) - begins[at], 1)
    if sizes[at] < tensor.shape[at]:
        tensor = builder.op("SLICE", tensor, begins, sizes)
    missing = end - start - sizes[at]
    before = min(max(begins[at] - start, 0), missing)
    pads[at] = [before, missing - before]
    return builder.op("PAD", tensor, pads) if missing else tensor


def strided(builder: Builder, flat: Tensor, start: int, steps: Sequence[tuple[int, int]]) -> Tensor:
    """The cells at start + sum(stride * i), i < count, for falling strides that do not overlap."""
    rows = builder.reshape(flat, (1, flat.size))
    for position in range(len(steps) + 1):
        remaining = steps[position:] or [(1, 1)]
        length = rows.shape[1]
        for unit in dict.fromkeys((math.gcd(remaining[0][0], length), remaining[0][0])):
            if (cuts := _cuts(length, start, remaining, unit)) is not None:
                return _sliced(builder, rows, cuts, unit)
        stride, count = remaining[0]
        rows = fitted_range(builder, rows, start, start + stride * count)
        rows, start = builder.reshape(rows, (rows.shape[0] * count, stride)), 0
    raise AssertionError("a single cell can always be sliced")


def _cuts(
    length: int, start: int, steps: Sequence[tuple[int, int]], unit: int
) -> list[_Cut] | None:
    """The window as one slice of some shape whose rows are `unit` long, if there is one."""
    cuts: list[_Cut] = []
    outer = 0
    for stride, count in [*steps, (1, 1)]:
        unit = math.gcd(outer, stride) if cuts else unit
        cut = _Cut(outer // unit if cuts else length // unit, start // unit, stride // unit, count)
        if cuts and cut.end > cut.size:
            return None
        cuts.append(cut)
        start, outer = start % unit, unit
    return cuts


def _sliced(builder: Builder, rows: Tensor, cuts: list[_Cut], unit: int) -> Tensor:
    top = cuts[0]
    if rows.shape[1] % unit or top.begin < 0 or top.end > top.size:
        rows = fitted_range(builder, rows, top.begin * unit, top.end * unit)
        cuts[0] = _Cut(top.end - top.begin, 0, top.step, top.count)
    merged = []
    for is_whole, run in itertools.groupby(
        [_Cut(rows.shape[0], 0, 1, rows.shape[0]), *cuts], lambda c: c.is_whole
    ):
        if not is_whole:
            merged += list(run)
        elif (size := math.prod(cut.size for cut in run)) > 1:
            merged.append(_Cut(size, 0, 1, size))
    if all(cut.is_whole for cut in merged):
        return builder.reshape(rows, (rows.size,))
    shaped, begins = (
        builder.reshape(rows, tuple(cut.size for cut in merged)),
        [cut.begin for cut in merged],
    )
    if all(cut.step == 1 or cut.count == 1 for cut in merged):
        return builder.op("SLICE", shaped, begins, [cut.count for cut in merged])
    return builder.op(
        "STRIDED_SLICE", shaped, begins, [cut.end for cut in merged], [cut.step for cut in merged]
    )
