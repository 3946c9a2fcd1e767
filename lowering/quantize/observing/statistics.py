"""Runs a graph on samples and keeps running statistics, in memory that does not grow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.emit import serialize
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import prune
from lowering.graph.ir import Graph, Tensor
from lowering.quantize.grid import HUGE, Range, hull
from lowering.quantize.observing.clipping import Histogram
from lowering.quantize.observing.samples import Feeds
from lowering.runtimes.interpreter import InterpreterError, Session

NOTHING = Range(np.inf, -np.inf)
# A row of logits that is all below this is masked out, and its softmax is of no use to anyone.
MASKED_ROW = -5000.0


@dataclass(slots=True)
class Statistics:
    """What a tensor held, NaNs aside. `ordinary` also leaves out masks and infinities.

    `lowest_peak` is the least maximum of a row along the last axis. `total` is the sum of the
    samples and `energy` the sum of their squares; both are kept only where `total` is set.
    """

    seen: Range = NOTHING
    ordinary: Range = NOTHING
    lowest_peak: float = np.inf
    count: int = 0
    total: np.ndarray | None = field(default=None, repr=False)
    energy: float = 0.0

    @staticmethod
    def of(values: np.ndarray) -> Statistics:
        statistics = Statistics()
        statistics.add(values)
        return statistics

    def add(self, values: np.ndarray) -> None:
        values = np.atleast_1d(values).astype(np.float32, copy=False)
        self.count += 1
        if not values.size:
            return
        peaks = values.max(axis=-1)
        seen = ordinary = Range(float(values.min()), float(peaks.max()))
        if not (seen.low > -HUGE and seen.high < HUGE):
            seen = _extremes(values[~np.isnan(values)])
            ordinary = _extremes(values[np.abs(values) < HUGE])
        self.seen, self.ordinary = hull([self.seen, seen]), hull([self.ordinary, ordinary])
        self.lowest_peak = float(np.min(peaks, where=peaks > MASKED_ROW, initial=self.lowest_peak))
        if self.total is not None and seen == ordinary:
            self.total += values
            self.energy += float(np.square(values, dtype=np.float64).sum())

    def steady_mean(self) -> np.ndarray | None:
        """The mean sample, if it stands out from the noise of estimating it."""
        if self.total is None:
            return None
        stands_out = np.square(self.total, dtype=np.float64).sum() > 2 * self.energy
        return self.total / self.count if stands_out else None


def _extremes(values: np.ndarray) -> Range:
    return Range(float(values.min(initial=np.inf)), float(values.max(initial=-np.inf)))


def trace(
    graph: Graph, tensors: Iterable[Tensor], samples: Iterable[Feeds]
) -> Iterator[dict[Tensor, np.ndarray]]:
    """For each sample, the values of `tensors`, none of which is a constant."""
    fed = {tensor: name for name, tensor in graph.inputs.items()}
    wanted = list(dict.fromkeys(tensors))
    probes = {f"probe {number}": t for number, t in enumerate(wanted) if t not in fed}

    def given(feeds: Feeds) -> dict[Tensor, np.ndarray]:
        return {tensor: feeds[fed[tensor]] for tensor in wanted if tensor in fed}

    if not probes:
        yield from map(given, samples)
        return
    probed = prevent_overwrites(prune(replace(graph, outputs=probes)))
    with Session(serialize(probed)) as session:
        for feeds in samples:
            results = session.run(feeds)
            yield given(feeds) | {tensor: results[key] for key, tensor in probes.items()}


def observe(
    graph: Graph,
    tensors: Iterable[Tensor],
    samples: Iterable[Feeds],
    averaged: Iterable[Tensor] = (),
) -> dict[Tensor, Statistics]:
    """Statistics of `tensors`, with a mean for those in `averaged`."""
    found = {t: Statistics() if t.data is None else Statistics.of(t.data) for t in tensors}
    for tensor in averaged:
        found[tensor].total = np.zeros(tensor.shape or (1,), np.float32)
    if varying := [tensor for tensor in found if tensor.data is None]:
        try:
            for values in trace(graph, varying, samples):
                for tensor, value in values.items():
                    found[tensor].add(value)
        except InterpreterError as error:
            number = found[varying[0]].count
            raise BadInput(f"the model fails on calibration sample {number}: {error}") from None
    return found


def histograms(
    graph: Graph, bounds: Mapping[Tensor, Range], samples: Iterable[Feeds]
) -> dict[Tensor, Histogram]:
    found = {tensor: Histogram(each) for tensor, each in bounds.items()}
    for values in trace(graph, found, samples):
        for tensor, value in values.items():
            found[tensor].add(value)
    return found
