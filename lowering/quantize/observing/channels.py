"""Statistics for each channel of a tensor, which is each index along its last axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lowering.graph.ir import Graph, Tensor
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import Prober, affordable
from lowering.quantize.observing.statistics import trace

# The work that ranges may take, and gradients, in multiply-adds of forward runs.
RANGE_WORK, GRADIENT_WORK = 3e10, 6e9


class Channels:
    """`powers` are mean squares, and `weights` the squared gradients of a sample."""

    def __init__(self, count: int) -> None:
        self.lows, self.highs = np.zeros(count, np.float32), np.zeros(count, np.float32)
        self.powers, self.weights = np.zeros(count), np.zeros(count)

    @property
    def reach(self) -> np.ndarray:
        return np.maximum(-self.lows, self.highs)


def observe_channels(
    graph: Graph, tensors: Iterable[Tensor], samples: Samples, parts: Mapping[str, Sequence[Part]]
) -> dict[Tensor, Channels]:
    found = {tensor: Channels(tensor.shape[-1]) for tensor in tensors}
    ranged = affordable(graph, samples, RANGE_WORK)
    probed, prober = affordable(graph, ranged, GRADIENT_WORK), Prober(graph, parts)

    def add_ranges(values: Mapping[Tensor, np.ndarray]) -> None:
        for tensor, channels in found.items():
            rows = values[tensor].reshape(-1, tensor.shape[-1])
            np.minimum(channels.lows, rows.min(axis=0), out=channels.lows)
            np.maximum(channels.highs, rows.max(axis=0), out=channels.highs)

    for values in trace(graph, graph.tensors(), probed):
        add_ranges(values)
        for each in prober.gradients(values):
            if each.reader is None and each.tensor in found:
                x, channels = values[each.tensor], found[each.tensor]
                channels.powers += _column_energies(x) / (x.size // x.shape[-1]) / len(probed)
                # Zero is exact on every grid.
                channels.weights += _column_energies(each.values * (x != 0)) / len(probed)
    if rest := ranged.without(probed):
        for values in trace(graph, found, rest):
            add_ranges(values)
    return found


def _column_energies(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(-1, values.shape[-1])
    with np.errstate(all="ignore"):
        return np.einsum("rc,rc->c", rows, rows)
