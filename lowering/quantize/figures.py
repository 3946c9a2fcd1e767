"""Compares a quantized model's outputs with the float model's, sample by sample, in decibels."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Tensor
from lowering.quantize.grid import HUGE, Grid, is_real
from lowering.quantize.observing.parts import Part, axis_views
from lowering.quantize.observing.samples import Feeds
from lowering.quantize.observing.statistics import energy

# Stands for "no noise at all", since JSON has no infinity.
EXACT_DECIBELS = 200.0
FEWEST_IN_A_CHANNEL = 16
# A channel with less than this share of the average one's energy is dead.
DEAD = 1e-6


@frozen
class Figures:
    """One output's signal-to-noise ratios. `worst` is that of the sample `worst_sample`.

    For integers, the signal is the number of elements and the noise the number that differ.
    `parts` has the typical figure of each, and `channel` the worst slice along any axis.
    """

    typical: float
    worst: float
    worst_sample: int
    parts: tuple[tuple[Part, float], ...] = ()
    channel: tuple[str, float] | None = None

    @property
    def weakest_part(self) -> tuple[Part | None, float]:
        """None stands for the whole output."""
        return min([(None, self.typical), *self.parts], key=lambda pair: pair[1])


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DECIBELS
    if signal == 0 or not math.isfinite(noise):
        return -EXACT_DECIBELS
    return round(min(10 * math.log10(signal / noise), EXACT_DECIBELS), 2)


def encoded(feeds: Feeds, graph: Graph) -> Feeds:
    return {
        key: feeds[key] if feeds[key].dtype == tensor.dtype else Grid.of(tensor).encode(feeds[key])
        for key, tensor in graph.inputs.items()
    }


def decoded(values: np.ndarray, original: Tensor, held: Tensor) -> np.ndarray:
    return Grid.of(held).decode(values) if is_real(original) and not is_real(held) else values


def signal_and_error(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both are zero at masks, infinities and NaNs."""
    if expected.dtype.kind != "f":
        return np.ones(expected.shape, np.float32), (expected != actual).astype(np.float32)
    expected = expected.astype(np.float32, copy=False)
    ordinary, zero = np.abs(expected) < HUGE, np.float32(0)
    with np.errstate(all="ignore"):
        return np.where(ordinary, expected, zero), np.where(ordinary, actual - expected, zero)


class _Series:
    """The signal and the noise of each sample."""

    def __init__(self) -> None:
        self.signals: list[float] = []
        self.noises: list[float] = []
        self.reach = 0.0

    def add(self, signal: np.ndarray, error: np.ndarray) -> None:
        self.signals.append(energy(signal))
        self.noises.append(energy(error))
        self.reach = max(self.reach, float(signal.max()) if signal.min() >= 0 else math.inf)

    def typical(self) -> float:
        """The median. Probabilities are rightly near zero on most samples, which is no loss."""
        floor = statistics.fmean(self.signals) if self.reach <= 1 else 0.0
        pairs = zip(self.signals, self.noises, strict=True)
        found = [decibels(max(signal, floor), noise) for signal, noise in pairs if signal or noise]
        return statistics.median_low(found or [EXACT_DECIBELS])


class _OutputTally:
    def __init__(self, tensor: Tensor, parts: Sequence[Part]) -> None:
        self._tensor, self._whole = tensor, _Series()
        self._numbers: list[int] = []
        self._parts = {part: _Series() for part in parts}
        self._channels = {view: np.zeros((2, view[1])) for view in axis_views(tensor.shape)}

    def add(self, number: int, expected: np.ndarray, actual: np.ndarray) -> None:
        if not np.any(np.abs(expected.astype(np.float32, copy=False)) < HUGE):
            return
        signal, error = signal_and_error(expected, actual)
        self._numbers.append(number)
        self._whole.add(signal, error)
        for part, series in self._parts.items():
            series.add(part.of(signal), part.of(error))
        if level := self._whole.signals[-1] + self._whole.noises[-1]:
            with np.errstate(all="ignore"):
                for view, sums in self._channels.items():
                    slices = (each.reshape(view) for each in (signal, error))
                    sums += np.array([np.einsum("anb,anb->n", x, x) for x in slices], float) / level

    def figures(self) -> Figures | None:
        if not self._numbers:
            return None
        signals, noises = self._whole.signals, self._whole.noises
        # A sample that happens to be nearly silent is held against a typical one.
        floor = statistics.median(signals)
        each = (decibels(max(s, floor), n) for s, n in zip(signals, noises, strict=True))
        worst, number = min(zip(each, self._numbers, strict=True))
        if not is_real(self._tensor):
            return Figures(decibels(sum(signals), sum(noises)), worst, number)
        typical = self._whole.typical()
        parts = tuple((part, series.typical()) for part, series in self._parts.items())
        return Figures(typical, min(worst, typical), number, parts, self._worst_channel())

    def _worst_channel(self) -> tuple[str, float] | None:
        axes = [axis for axis, extent in enumerate(self._tensor.shape) if extent > 1]
        found = []
        for axis, (signals, noises) in zip(axes, self._channels.values(), strict=True):
            count = self._tensor.size // signals.size * len(self._numbers)
            (alive,) = np.nonzero(signals > DEAD * signals.mean())
            if count >= FEWEST_IN_A_CHANNEL and alive.size:
                at = alive[np.argmax(noises[alive] / signals[alive])]
                name = f"index {at} of axis {axis}" if len(axes) > 1 else f"element {at}"
                found.append((name, decibels(signals[at], noises[at])))
        return min(found, key=lambda pair: pair[1], default=None)


class Tally:
    """Takes the outputs of the float graph `reference`, and those of graphs made from it."""

    def __init__(self, reference: Graph, parts: Mapping[str, Sequence[Part]]) -> None:
        self._outputs = reference.outputs
        self._tallies = {k: _OutputTally(t, parts.get(k, ())) for k, t in self._outputs.items()}
        self.count = 0

    def add(self, number: int, expected: Feeds, actual: Feeds, graph: Graph) -> None:
        self.count += 1
        for key, tensor in self._outputs.items():
            values = decoded(actual[key], tensor, graph.outputs[key])
            self._tallies[key].add(number, expected[key], values)

    def figures(self) -> dict[str, Figures | None]:
        """An output that was never finite has None."""
        return {key: tally.figures() for key, tally in self._tallies.items()}
