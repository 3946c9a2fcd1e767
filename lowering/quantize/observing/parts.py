"""Finds the parts of an output that are in different units, such as a detector's boxes and scores.

In goes the largest magnitude that each element had. The output is viewed as [outer, n, inner] in
each plausible way, and the n slices are sorted by their peaks. A wide gap divides two parts:

    [100, 6] with the peaks 640 640 640 640 1 80   ->   columns 0 to 3 and 5, and column 4
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Shape
from lowering.quantize.grid import HUGE, is_real
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.statistics import trace

# Neighbours in order of size that differ by this factor are in different parts.
GAP = 6.0
# A part matters if it is this much quieter than the loudest, which costs it five bits.
QUIET = 32.0
# Anything this far below the loudest is a dead channel, or what rounding left of zero.
DUST = 1e-6
SMALLEST_SHARE = 1 / 64
FEWEST_VALUES = 32
FEWEST_IN_A_SLICE = 4
# A flat buffer may be rows of a matrix with up to this many rows or columns.
LONGEST_SIDE = 256
MOST_RUNS_NAMED = 3

View = tuple[int, int, int]


@frozen
class Part:
    """Some `runs` of the middle axis, when the elements are viewed as [outer, n, inner]."""

    view: View
    runs: tuple[range, ...]
    peak: float = 0.0

    @staticmethod
    def whole(size: int) -> Part:
        return Part((1, 1, size), (range(1),))

    def of(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.view)[:, np.concatenate(self.runs)]

    def mask(self) -> np.ndarray:
        chosen = np.zeros(self.view, bool)
        chosen[:, np.concatenate(self.runs)] = True
        return chosen

    def __str__(self) -> str:
        outer, count, inner = self.view
        ends = [(run.start * inner, run.stop * inner - 1) for run in self.runs]
        named = [f"{first} to {last}" if last > first else str(first) for first, last in ends]
        listed = ", ".join(named[:MOST_RUNS_NAMED] + ["..."] * (len(named) > MOST_RUNS_NAMED))
        noun = "element" if ends == [(ends[0][0],) * 2] else "elements"
        return f"{noun} {listed}" + f" of every {count * inner}" * (outer > 1)


def find_parts(graph: Graph, samples: Samples) -> dict[str, tuple[Part, ...]]:
    """The parts of each output that has several, loudest first."""
    outputs = {
        k: t for k, t in graph.outputs.items() if is_real(t) and t.data is None and t.size > 1
    }
    peaks = {tensor: np.zeros(tensor.shape, np.float32) for tensor in outputs.values()}
    reaches = dict.fromkeys(peaks, 0.0)
    for values in trace(graph, peaks, samples) if peaks else ():
        for tensor, peak in peaks.items():
            sizes = np.abs(values[tensor], dtype=np.float32)
            sizes[~(sizes < HUGE)] = 0
            reaches[tensor] = max(reaches[tensor], reach := float(sizes.max()))
            # Each sample counts the same, or one loud sample would speak for all.
            np.maximum(peak, sizes / (reach or 1), out=peak)
    found = {key: parts_of(peaks[t] * reaches[t], len(samples)) for key, t in outputs.items()}
    return {key: parts for key, parts in found.items() if parts}


def parts_of(peaks: np.ndarray, samples: int) -> tuple[Part, ...]:
    if peaks.max() <= 1.001:  # probabilities are in one unit, however small some of them are
        return ()
    best: tuple[float, tuple[Part, ...]] = (0, ())
    for view in _views(peaks.shape):
        outer, _, inner = view
        if outer * inner * samples < FEWEST_IN_A_SLICE:
            continue
        levels = peaks.reshape(view).max(axis=(0, 2))
        labels = _labels(levels)
        quiet = int(np.count_nonzero(labels)) * outer * inner
        if quiet <= best[0] or quiet < max(SMALLEST_SHARE * peaks.size, FEWEST_VALUES / samples):
            continue
        chosen = labels == np.unique(labels)[:, None]
        parts = tuple(Part(view, _runs(each), float(levels[each].max())) for each in chosen)
        # Cut coarsely enough, even a smooth slope has a gap between its slices' peaks.
        loud = parts[0].of(peaks)
        if np.quantile(loud[loud > DUST * parts[0].peak], 0.25) > GAP * parts[1].peak:
            best = quiet, parts
    return best[1]


def axis_views(shape: Shape) -> list[View]:
    return [
        (math.prod(shape[:axis]), extent, math.prod(shape[axis + 1 :]))
        for axis, extent in enumerate(shape)
        if extent > 1
    ]


def _views(shape: Shape) -> Iterator[View]:
    """The simplest first. An axis may be two that the kernel did not tell apart."""
    for outer, extent, inner in axis_views(shape):
        for side in range(2, min(extent, LONGEST_SIDE + 1)):
            if extent % side == 0:
                yield outer * extent // side, side, inner
                yield outer, side, inner * extent // side
        yield outer, extent, inner


def _labels(levels: np.ndarray) -> np.ndarray:
    """0 for the loudest slices, and one more below each gap that counts."""
    loudest = float(levels.max())
    alive = np.sort(levels[levels > DUST * loudest])[::-1]
    labels = np.zeros(levels.size, np.intp)
    for top in alive[1:][alive[:-1] > GAP * alive[1:]]:
        if top * QUIET < loudest:
            labels[(levels <= top) & (levels >= alive[-1])] += 1
            loudest = top
    # A dead slice goes with the one before it.
    living = np.flatnonzero(levels >= alive[-1])
    return labels[
        living[np.maximum(np.searchsorted(living, np.arange(levels.size), "right") - 1, 0)]
    ]


def _runs(chosen: np.ndarray) -> tuple[range, ...]:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
    return tuple(map(range, edges[::2], edges[1::2]))
