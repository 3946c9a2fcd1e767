"""Calibration methods that give up a tensor's rarest values for a finer grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lowering.quantize.grid import Grid, Range
from lowering.quantize.settings import Method

BINS = 2048
PERCENTILE = 99.99
# The ends that a search tries, as shares of the observed ones.
SHARES = np.geomspace(1, 1 / 64, 49)
# With fewer values than this, a histogram says nothing about the tails.
FEWEST_VALUES = 512


@dataclass(slots=True)
class Histogram:
    """Counts of the values inside `bounds`, but for zeros: they are exact on every grid."""

    bounds: Range
    counts: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int64))

    def add(self, values: np.ndarray) -> None:
        used = values[values != 0].astype(np.float64)
        self.counts += np.histogram(used, BINS, (self.bounds.low, self.bounds.high))[0]

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(self.bounds.low, self.bounds.high, BINS + 1)

    @property
    def centres(self) -> np.ndarray:
        return self.edges[:-1] + self.bounds.width / (2 * BINS)


def clipped_range(histogram: Histogram, method: Method, dtype: str) -> Range:
    if histogram.counts.sum() < FEWEST_VALUES:
        return histogram.bounds
    if method == "percentile":
        return _percentile(histogram)
    return _search(histogram, dtype, _squared_error if method == "mse" else _divergence)


def _percentile(histogram: Histogram) -> Range:
    below = np.cumsum(histogram.counts) / histogram.counts.sum()
    first = np.searchsorted(below, 1 - PERCENTILE / 100, side="right")
    last = np.searchsorted(below, PERCENTILE / 100, side="left")
    return Range(float(histogram.edges[first]), float(histogram.edges[last + 1])).with_zero()


def _search(histogram: Histogram, dtype: str, loss: Callable[[Histogram, Grid], float]) -> Range:
    """Moves both ends in together, then each alone. Ties go to the wider range."""
    bounds = histogram.bounds

    def best(candidates: list[Range]) -> Range:
        return min(
            dict.fromkeys(candidates), key=lambda c: loss(histogram, Grid.covering(c, dtype))
        )

    lows, highs = (bounds.low * SHARES).tolist(), (bounds.high * SHARES).tolist()
    found = best([Range(low, high) for low, high in zip(lows, highs, strict=True)])
    found = best([Range(found.low, high) for high in highs])
    return best([Range(low, found.high) for low in lows])


def _steps(histogram: Histogram, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's position on the grid, before and after saturation."""
    limits = np.iinfo(grid.dtype)
    exact = histogram.centres / grid.scale + grid.zero_point
    return exact, np.clip(exact, limits.min - 0.5, limits.max + 0.5)


def _squared_error(histogram: Histogram, grid: Grid) -> float:
    """Saturation error, plus the rounding error of a uniform step."""
    exact, saturated = _steps(histogram, grid)
    return float(histogram.counts @ (np.square(exact - saturated) + 1 / 12)) * grid.scale**2


def _divergence(histogram: Histogram, grid: Grid) -> float:
    """Kullback-Leibler divergence of the saturated histogram from its image on the grid."""
    exact, saturated = _steps(histogram, grid)
    (inside,) = np.nonzero(exact == saturated)
    counts = histogram.counts[inside].astype(np.float64)
    if not counts.any():
        return np.inf
    actual = counts.copy()
    actual[0] += histogram.counts[: inside[0]].sum()
    actual[-1] += histogram.counts[inside[-1] + 1 :].sum()
    levels = np.rint(exact[inside]).astype(np.int64)
    levels -= levels[0]
    used = actual > 0
    # A level's count is spread evenly over its bins. Half a count keeps the logarithm finite.
    spread = np.maximum(np.bincount(levels, counts), 0.5) / np.maximum(np.bincount(levels, used), 1)
    # Not normalised to its own sum, or a range that loses most of the values could look perfect.
    return float(actual[used] @ np.log(actual[used] / spread[levels][used]) / actual.sum())
