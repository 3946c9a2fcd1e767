"""The default calibration method: each tensor gets the range that disturbs the outputs least.

Rounding costs the step squared, times the tensor's squared gradient. Saturation costs what the
gradient says of the values that are cut off. That is kept as one curve for each end of a tensor:
the loss when a sample is cut at each share of its own peak. The samples to come are expected to
have the peaks that were seen, give or take their spread. So

    100 samples, of which one is 300 times as loud   ->   that one saturates
    8 samples with the peaks 1.1 to 2.4              ->   the range reaches about 4
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lowering.quantize.grid import HUGE, Range
from lowering.quantize.observing.statistics import Statistics, energy

SHARES = np.geomspace(1 / 16, 1, 65)
# Only this share of a large tensor's values may be cut off, which keeps the curve cheap.
TAIL = 1 / 32
SHORTEST_TAIL = 512
# At this noise-to-signal ratio a sample is spoilt, and more noise hardly makes it worse.
SPOILT = 0.03
RUINED = 10.0
# Loud samples that are more common than this are part of the job. Saturation may give them a
# little noise, and a few times what it gives the median sample.
MOST_OUTLIERS, TOLERABLE, UNFAIRNESS = 1 / 8, 5e-4, 8
# A gradient of zero may be that of a flat stretch that a large error would leave.
LEAST_WEIGHT = 0.1
# Saturation hits the values that stand out, and in an output those are the ones that users read.
CAUTION, OUTPUT_CAUTION = 2.0, 32.0
# Peaks from this many samples or fewer say nothing of their spread, which is then this share.
TOO_FEW, ASSUMED_SPREAD = 3, 0.15
# New peaks stray from the old ones by Student's t, whose tails allow for data of another kind.
FREEDOM = 5
_DEVIATIONS = np.array([-3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6.5, 8, 10, 13])
_CHANCES = (1 + _DEVIATIONS**2 / FREEDOM) ** (-(FREEDOM + 1) / 2) * np.gradient(_DEVIATIONS)
_CHANCES /= _CHANCES.sum()


@dataclass(slots=True)
class Tails:
    """`weights` has each sample's squared gradient. `losses` are the two curves, summed."""

    caution: float = CAUTION
    weights: list[float] = field(default_factory=list)
    losses: np.ndarray = field(default_factory=lambda: np.zeros((2, SHARES.size)))
    counts: list[int] = field(default_factory=lambda: [0, 0])

    def add(self, values: np.ndarray, gradient: np.ndarray) -> None:
        x, g = values.astype(np.float32, copy=False).ravel(), gradient.ravel()
        stride = (x.size // 2048) | 1
        while math.gcd(stride, x.size) > 1:  # or it would see only some of the channels
            stride += 2
        some = np.sort(x[::stride])
        # Zero is exact on every grid.
        weight = energy(g * (x != 0)) if (some == 0).any() else energy(g)
        self.weights.append(weight)
        rank = max(int(some.size * TAIL), SHORTEST_TAIL // stride)
        cuts = (-some[rank], some[-1 - rank]) if rank < some.size else (0, 0)
        for end, (sign, cut) in enumerate(zip((-1, 1), cuts, strict=True)):
            cut = max(float(cut), 0.0)
            (tail,) = np.nonzero(x > cut if end else x < -cut)
            if tail.size or cut:
                losses = _saturation(sign * x[tail], g[tail], cut, LEAST_WEIGHT * weight / x.size)
                self.losses[end] += _felt(self.caution * losses)
                self.counts[end] += 1


def _saturation(x: np.ndarray, g: np.ndarray, cut: float, least_weight: float) -> np.ndarray:
    """The loss at each of SHARES of the peak. `x` has all the values above `cut`."""
    if not (x.size and x.max() < HUGE):
        return np.where(SHARES < 1, RUINED, 0.0)
    order = np.argsort(-x)
    x, g = x[order].astype(np.float64), g[order].astype(np.float64)
    limits, w = SHARES * x[0], g * g + least_weight
    last = np.maximum(np.searchsorted(-x, -limits) - 1, 0)
    sums = np.cumsum([g, g * x, w, w * x, w * x * x], axis=1)[:, last]
    together = np.square(sums[1] - limits * sums[0])
    apart = sums[4] - 2 * limits * sums[3] + limits**2 * sums[2]
    return np.where(limits < cut, RUINED, np.maximum(together, apart)) * (SHARES < 1)


def _felt(noise: np.ndarray) -> np.ndarray:
    return SPOILT * np.log1p(np.minimum(noise, RUINED) / SPOILT)


def least_harmful(tails: Tails, statistics: Statistics, needed: Range, dtype: str) -> Range:
    """An end that the consumers' needs have moved into `needed` is left to them."""
    seen = statistics.seen.with_zero()
    levels = 2 ** np.iinfo(dtype).bits - 1
    if not any(tails.weights) or not seen.width or (statistics.is_whole and seen.width <= levels):
        return seen
    ends, losses = [], []
    for end, (far, near) in enumerate([(-seen.low, -needed.low), (seen.high, needed.high)]):
        if near < far or not tails.counts[end] or not 0 < far < HUGE:
            candidates, loss = np.array([min(near, far)]), np.zeros(1)
        else:
            curve = tails.losses[end] / tails.counts[end]
            candidates, loss = _expected_losses(curve, statistics.peaks[end], statistics.count)
        ends.append(candidates)
        losses.append(loss)
    lows, highs = ends[0][:, None], ends[1]
    widths = 2 * np.maximum(lows, highs) if dtype == "int16" else lows + highs
    rounding = np.median(tails.weights) * np.square(widths / levels) / 12
    total = SPOILT * np.log1p(rounding / SPOILT) + losses[0][:, None] + losses[1]
    low, high = np.unravel_index(total.argmin(), total.shape)
    return Range(
        -float(ends[0][low]) if ends[0].size > 1 else seen.low,
        float(ends[1][high]) if ends[1].size > 1 else seen.high,
    )


def _expected_losses(
    curve: np.ndarray, largest: Sequence[float], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Places for one end of a range, widest first, and the loss that each would cause."""
    peaks = np.sort(np.clip(largest, -HUGE, HUGE))
    spread, top = _spread(peaks) * peaks.size**-0.2, peaks[-1]
    positive = peaks[peaks > 0]
    usual = positive[-min(1 + int(count * MOST_OUTLIERS), positive.size)]
    widest, narrowest = top + _DEVIATIONS[-1] * spread, usual / 4
    places = np.geomspace(widest, narrowest, 16 + int(10 * math.log2(widest / narrowest)))
    places = np.unique([*places, top])[::-1]
    of_loud, of_median = (
        np.interp(places / p, SHARES, curve) for p in (usual, np.median(positive))
    )
    places = places[of_loud <= TOLERABLE + UNFAIRNESS * of_median]
    to_come = np.maximum(peaks[:, None] + spread * _DEVIATIONS, top * 1e-9)
    losses = [np.interp(places[:, None] / each, SHARES, curve).sum(axis=1) for each in to_come.T]
    return places, _CHANCES @ np.array(losses) / count


def _spread(peaks: np.ndarray) -> float:
    """The standard deviation of sorted peaks, unless a few loud samples account for it."""
    if peaks.size <= TOO_FEW:
        return max(float(peaks.std()), ASSUMED_SPREAD * peaks[-1])
    first, third = peaks[peaks.size // 4], peaks[-1 - peaks.size // 4]
    return min(float(peaks.std(ddof=1)), 1.5 * (third - first))
