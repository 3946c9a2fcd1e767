"""The smallest type that holds a matrix exactly, judged by its values alone.

-8, -7, ... 7          int4
-6, -4, -3, ... 0.5    int8, in steps of 0.5
-15, -13, ... 15       int4, shifted by 0.5, in steps of 2
11 bits of mantissa    float16, in steps of a power of two if it would not reach them
any 256 numbers        a byte that indexes a palette
"""

from __future__ import annotations

import math

import numpy as np

from grammar.frozen import frozen
from lowering.classify.packed.decoding import Matrix
from lowering.graph.arrays import price_of_an_op

MOST_LEVELS = 256
FEWEST_FOR_A_PALETTE = 1 << 16
"""A palette takes a GATHER, which few devices run: a smaller matrix is better off as floats."""
_LARGEST_HALF = float(np.finfo(np.float16).max)
_HALF_STEPS = [2.0**-n for n in (0, *range(2, 25, 2), *range(-2, -25, -2))]


@frozen
class Coding:
    """A value is (code + shift) * step, or else `palette[code]`. Codes take `bits` each."""

    bits: int
    step: float = 1.0
    shift: float = 0.0
    palette: np.ndarray | None = None

    @property
    def storage(self) -> str:
        return "float16" if self.bits == 16 else "int8" if self.palette is None else "uint8"

    def codes(self, values: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return np.searchsorted(self.palette, values)
        steps = values if self.step == 1 else values / np.float32(self.step)
        return steps if self.bits == 16 else np.rint(steps - np.float32(self.shift))


def coding_of(matrix: Matrix) -> Coding | None:
    levels: np.ndarray | None = np.zeros(0, np.float32)
    half_steps, size = _HALF_STEPS, math.prod(matrix.shape)
    for values in matrix.occurring():
        if levels is not None:
            new = _distinct(values)
            new = new[~np.isin(new, levels)] if len(new) <= MOST_LEVELS else new
            levels, values = np.concatenate([levels, new]), new
            levels = levels if len(levels) <= MOST_LEVELS and np.isfinite(new).all() else None
        half_steps = _steps_that_fit(values, half_steps)
        if levels is None and not half_steps:
            return None
    if levels is not None:
        levels = np.sort(levels)
        if found := _evenly_spaced(levels, size):
            return found
        bits = _bits_for(len(levels))
        if size >= FEWEST_FOR_A_PALETTE and (bits < 8 or not half_steps):
            return Coding(bits, palette=levels)
    return Coding(16, half_steps[0]) if half_steps else None


def _distinct(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values, axis=None)  # quicker than `unique`
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _steps_that_fit(values: np.ndarray, steps: list[float]) -> list[float]:
    """Those of `steps` in which the values are float16 numbers."""
    values = np.abs(values[np.isfinite(values) & (values != 0)])
    if not values.size or not steps:
        return steps
    if (values.view(np.uint32) & 0x1FFF).any():
        return []
    most = float(values.max())
    # Only a subnormal half has fewer bits than that.
    small = values[values < 2.0**-14 * max(steps)]
    fractions, exponents = np.frexp(small)
    digits = (fractions * 2048).astype(np.int32)
    finest = float(np.ldexp((digits & -digits) / 2048, exponents).min(initial=np.inf))
    return [step for step in steps if most <= _LARGEST_HALF * step and finest >= 2.0**-24 * step]


def _bits_for(count: int) -> int:
    return 2 if count <= 4 else 4 if count <= 16 else 8


def _evenly_spaced(levels: np.ndarray, size: int) -> Coding | None:
    """The coarsest grid that holds the levels. One that misses zero costs an addition."""
    exact = levels.astype(np.float64)
    span = exact[-1] - exact[0] or abs(exact[0]) or 1.0
    steps = span / np.arange(1, MOST_LEVELS)[:, None]
    counts, firsts = np.rint((exact - exact[0]) / steps), exact[0] / steps
    grids = []
    # Levels such as n / 127 are no nearer to their grid than their last bit.
    for first, error in ((np.rint(firsts), np.spacing(np.abs(levels))), (firsts, 0)):
        made = (counts + first).astype(np.float32) * steps.astype(np.float32)
        is_exact = ((counts + first).astype(np.float32) == counts + first) & (
            np.abs(made - levels) <= error
        )
        for n in np.flatnonzero(is_exact.all(axis=1))[:1]:
            grids.append(_centred(int(counts[n, -1]) + 1, float(steps[n, 0]), float(first[n, 0])))
    if len(grids) == 2 and size * (grids[0].bits - grids[1].bits) / 8 <= price_of_an_op(size):
        return grids[0]
    return grids[-1] if grids else None


def _centred(count: int, step: float, first: float) -> Coding:
    """For `count` steps from `first` on, with the shift nearest to zero that their type allows."""
    half = 1 << _bits_for(count) - 1
    lowest_code = min(max(math.floor(first), -half), half - count)
    return Coding(_bits_for(count), step, first - lowest_code)
