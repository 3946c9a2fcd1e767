"""Decides whether two results differ by more than rounding.

Nearly every right model is within a few roundings of the kernel. For the values that are not, the
reference is run again in float64, with its roundings disturbed, and each value may be off by twice
as much as that moves it. This follows cancellation, and the jumps of `floor`, comparisons and
argmax. On hard data a plain float64 run comes first, and gives the kernel's own error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.verify.executor.arithmetic import SATURATED
from lowering.verify.executor.numeric import ACTIVATION_ERROR

EPSILON = 2.0**-23
HUGE = 1e30
"""Beyond this all values count as equal: a maximum's seed may be dropped, an infinity clamped."""
SPREAD_FACTOR = 2.0
POOLED_FACTOR = 4.0
RUNS_BEFORE_GIVING_UP = 9

Spreads = Iterator[Sequence[np.ndarray]]
"""For each disturbed run, how far each value of each part moved: infinitely if it became NaN."""


@frozen
class Part:
    """The values of some `cells` of a buffer, by the reference and by the model."""

    buffer: str
    cells: np.ndarray
    expected: np.ndarray
    got: np.ndarray


@frozen
class Tally:
    """Of `total` values, `compared` had a meaning and a tight bound. `difference` is a failure."""

    total: int
    compared: int
    worst_error: float = 0.0
    difference: str = ""


def rounding_of(terms: float) -> float:
    """The relative error that is always allowed, for results that add up to `terms` values."""
    return EPSILON * (8 + 2 * math.sqrt(min(terms, 1e5)))


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Infinite where either is NaN."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(_clipped(first) - _clipped(second))
    return np.where(np.isnan(gap), np.inf, gap)


def _clipped(values: np.ndarray) -> np.ndarray:
    return np.clip(values.astype(np.float64), -HUGE, HUGE)


def meaningful(values: np.ndarray) -> np.ndarray:
    """Not NaN and not an overflow. Minus infinity is how masks are written."""
    return values < np.inf


def typical_size(values: np.ndarray) -> float:
    """The upper quartile of the distinct sizes, so that a mask's one large value does not count."""
    sizes = np.sort(np.abs(values[:: len(values) // 4096 + 1 | 1].astype(np.float64)))
    sizes = sizes[(sizes > 0) & (sizes < HUGE)]
    sizes = sizes[np.diff(sizes, prepend=0) > 0]
    return float(sizes[(len(sizes) - 1) * 3 // 4]) if len(sizes) else 0.0


def pooled(part: Part, errors: np.ndarray) -> np.ndarray:
    """The kernel's own errors, with none smaller than a few times what is usual among them."""
    known = np.sort(errors[np.isfinite(errors)])
    if part.expected.dtype.kind != "f" or not len(known):
        return errors
    return POOLED_FACTOR * np.maximum(errors, known[len(known) * 3 // 4])


class _Comparison:
    """Holds only the values that are not equal, `at` these positions: most of a cache is."""

    def __init__(self, part: Part, rounding: float, approximates: bool, floor: float) -> None:
        self.part, self.at = part, (part.expected != part.got).nonzero()[0]
        expected = self.expected = part.expected[self.at]
        self.error = distance(expected, part.got[self.at])
        self.is_float = expected.dtype.kind == "f"
        self.counts = meaningful(expected)
        self.equal = int(np.count_nonzero(meaningful(part.expected)) - self.counts.sum())
        self.scale = np.ones(len(expected))
        self.allowed = np.zeros(len(expected))
        if self.is_float:
            typical, limits = typical_size(part.expected), np.finfo(expected.dtype)
            size = np.abs(_clipped(np.where(self.counts, expected, 0)))
            self.scale = size + typical + np.finfo(np.float32).tiny / EPSILON
            stored = float(limits.eps) * size + float(limits.smallest_subnormal)
            self.allowed = rounding * self.scale + stored + floor
            if approximates:
                self.allowed += ACTIVATION_ERROR * (size + min(1.0, 10 * typical))
        self.suspects = (self.counts & (self.error > self.allowed)).nonzero()[0]

    def excuse(self, spread: np.ndarray) -> None:
        """An integer that moves at all sits on a jump, and may land anywhere, unless saturated."""
        at = self.suspects
        reach = SPREAD_FACTOR * spread[self.at[at]]
        if not self.is_float:
            saturated = np.isin(self.expected[at], list(SATURATED.values()))
            reach[(reach > 0) & ~saturated] = np.inf
        excused = self.error[at] <= self.allowed[at] + reach
        self.counts[at[excused & (reach > 0.1 * self.scale[at])]] = False
        self.suspects = at[~excused]

    def difference(self) -> str:
        part, at = self.part, self.at[self.suspects[0]]
        return (
            f"{len(self.suspects)} of {len(part.cells)} values of `{part.buffer}` differ; "
            f"element {part.cells[at]} is {part.got[at]!s}, and should be {part.expected[at]!s}"
        )


def compare(
    parts: Sequence[Part],
    rounding: float,
    spreads: Spreads,
    approximates: bool = False,
    floor: float = 0.0,
) -> Tally:
    """`approximates`: the kernel has a function that the model may replace by an activation."""
    comparisons = [_Comparison(part, rounding, approximates, floor) for part in parts]

    def suspects() -> int:
        return sum(len(comparison.suspects) for comparison in comparisons)

    at_first = suspects()
    for runs, spread in enumerate(spreads if at_first else (), 1):
        for comparison, moved in zip(comparisons, spread, strict=True):
            comparison.excuse(moved)
        left = suspects()
        if not left or (runs >= RUNS_BEFORE_GIVING_UP and left > max(8, 0.9 * at_first)):
            break
    errors = (each.error[each.counts] / each.scale[each.counts] for each in comparisons)
    return Tally(
        total=sum(len(part.cells) for part in parts),
        compared=sum(each.equal + int(each.counts.sum()) for each in comparisons),
        worst_error=max((float(error.max(initial=0)) for error in errors), default=0.0),
        difference=next((each.difference() for each in comparisons if len(each.suspects)), ""),
    )


def jitters(affordable: float) -> Iterator[int]:
    """Seeds for disturbed runs, in pairs of opposite sign: one of the two crosses a nearby jump."""
    for seed in range(1, 1 + int(min(24, max(4, affordable / 2)))):
        yield from (seed, -seed)
