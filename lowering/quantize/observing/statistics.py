"""Runs a graph on samples and keeps running statistics, in memory that does not grow."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from grammar.diagnostics import BadInput
from lowering.emit import serialize
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.builder import Producers, prune
from lowering.graph.ir import Graph, Tensor
from lowering.quantize.grid import HUGE, Range, hull
from lowering.quantize.observing.samples import Feeds, Samples
from lowering.runtimes.interpreter import InterpreterError, Session

Values = dict[Tensor, np.ndarray]

NOTHING = Range(np.inf, -np.inf)
# A row of logits that is all below this is masked out, and its softmax is of no use to anyone.
MASKED_ROW = -5000.0
MOST_PEAKS = 256


@dataclass(slots=True)
class Statistics:
    """What a tensor held, NaNs aside. `ordinary` also leaves out masks and infinities.

    `peaks` has the largest of the samples' maxima of -x, and of x. `lowest_peak` is the least
    maximum of a row along the last axis. `total` is the sum of the samples and `energy` the sum of
    their squares. These three are kept only where `total` is set, or `lowest_peak` is not None.
    """

    seen: Range = NOTHING
    ordinary: Range = NOTHING
    is_whole: bool = True
    count: int = 0
    peaks: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []), repr=False)
    lowest_peak: float | None = None
    total: np.ndarray | None = field(default=None, repr=False)
    energy: float = 0.0

    def add(self, values: np.ndarray) -> None:
        values = np.atleast_1d(values).astype(np.float32, copy=False)
        self.count += 1
        if not values.size:
            return
        seen = ordinary = Range(float(values.min()), float(values.max()))
        if not (seen.low > -HUGE and seen.high < HUGE):
            seen = _extremes(values[~np.isnan(values)])
            ordinary = _extremes(values[np.abs(values) < HUGE])
        self.seen, self.ordinary = hull([self.seen, seen]), hull([self.ordinary, ordinary])
        self.is_whole = self.is_whole and np.array_equal(values, np.rint(values))
        for peaks, peak in zip(self.peaks, (-seen.low, seen.high), strict=True):
            (heapq.heappush if len(peaks) < MOST_PEAKS else heapq.heappushpop)(peaks, peak)
        if self.lowest_peak is not None:
            rows = values.max(axis=-1)
            self.lowest_peak = float(rows.min(where=rows > MASKED_ROW, initial=self.lowest_peak))
        if self.total is not None and seen == ordinary:
            self.total += values
            self.energy += energy(values)

    def steady_mean(self) -> np.ndarray | None:
        """The mean sample, if it stands out from the noise of estimating it."""
        if self.total is None:
            return None
        return self.total / self.count if energy(self.total) > 2 * self.energy else None


def _extremes(values: np.ndarray) -> Range:
    return Range(float(values.min(initial=np.inf)), float(values.max(initial=-np.inf)))


def energy(values: np.ndarray) -> float:
    """The sum of squares. BLAS is many times quicker, where float32 can hold the result."""
    with np.errstate(all="ignore"):
        quick = float(np.vdot(values, values)) if values.dtype == np.float32 else 0.0
    return quick if 1e-20 < quick < np.inf else float(np.square(values, dtype=np.float64).sum())


@contextmanager
def probed(graph: Graph, tensors: Iterable[Tensor]) -> Iterator[Callable[[Feeds], Values]]:
    """A function from feeds to the values of those `tensors` that are not constants."""
    fed = {tensor: name for name, tensor in graph.inputs.items()}
    wanted = [tensor for tensor in dict.fromkeys(tensors) if tensor.data is None]
    producers = Producers(graph.ops)
    # The result of a RESHAPE need not be made, or sent from the interpreter, a second time.
    sources = {tensor: producers.before_reshapes(tensor) for tensor in wanted}
    made = dict.fromkeys(source for source in sources.values() if source not in fed)
    probes = {f"probe {number}": tensor for number, tensor in enumerate(made)}

    def values(feeds: Feeds, results: Feeds) -> Values:
        known = {tensor: feeds[key] for tensor, key in fed.items()}
        known |= {tensor: results[key] for key, tensor in probes.items()}
        return {tensor: known[source].reshape(tensor.shape) for tensor, source in sources.items()}

    if not probes:
        yield lambda feeds: values(feeds, {})
        return
    with Session(serialize(prevent_overwrites(prune(replace(graph, outputs=probes))))) as session:
        yield lambda feeds: values(feeds, session.run(feeds))


@contextmanager
def on_sample(number: int) -> Iterator[None]:
    """A float model that has loaded fails only on bad data, such as an index out of range."""
    try:
        yield
    except InterpreterError as error:
        raise BadInput(f"the model fails on calibration sample {number}: {error}") from None


def trace(graph: Graph, tensors: Iterable[Tensor], samples: Samples) -> Iterator[Values]:
    """For each sample, the values of those `tensors` that are not constants."""
    with probed(graph, tensors) as run:
        for number, feeds in zip(samples.numbers, samples, strict=True):
            with on_sample(number):
                values = run(feeds)
            yield values


def initial_statistics(tensors: Iterable[Tensor]) -> dict[Tensor, Statistics]:
    """Complete for constants, and empty for the rest."""
    found = {tensor: Statistics() for tensor in tensors}
    for tensor, statistics in found.items():
        if tensor.data is not None:
            statistics.add(tensor.data)
    return found


def observe(graph: Graph, tensors: Iterable[Tensor], samples: Samples) -> dict[Tensor, Statistics]:
    found = initial_statistics(tensors)
    for values in trace(graph, found, samples) if found else ():
        for tensor, value in values.items():
            found[tensor].add(value)
    return found
