"""Predicts the noise that each narrow type would add to the outputs, from gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.choice import Choice
from lowering.quantize.grid import Grid, Range
from lowering.quantize.integers.operators import CONVERSIONS, FIXED_GRIDS, SHARING, real_operands
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.sensitivity import Prober, affordable
from lowering.quantize.observing.statistics import energy, trace

# The work that this may take, in multiply-adds of forward runs.
WORK = 8e9


@frozen
class Noise:
    """Noise-to-signal ratios at the outputs, which add up.

    `int8` is what an op adds when it is narrow. `narrowing` is what a narrow reader adds by
    rounding the result of a wide op: (wide, narrow). `int4` is what its weights add.
    """

    int8: Mapping[Op, float]
    narrowing: Mapping[tuple[Op, Op], float]
    int4: Mapping[Op, float]

    def of(self, choice: Choice) -> float:
        wide = choice.int16
        return (
            sum(noise for op, noise in self.int8.items() if op not in wide)
            + sum(noise for (a, b), noise in self.narrowing.items() if a in wide and b not in wide)
            + sum(noise for op, noise in self.int4.items() if op in choice.int4)
        )


def predict_noise(
    graph: Graph,
    samples: Samples,
    parts: Mapping[str, Sequence[Part]],
    ranges: Mapping[str, Mapping[Tensor, Range]],
    int4_steps: Mapping[Op, np.ndarray],
) -> Noise:
    """`ranges` is empty if activations stay float. `int4_steps` has one for each row of weights."""
    producers, prober = graph.producers(), Prober(graph, parts, with_constants=True)
    found: dict[tuple[Tensor, Op | None], list[float]] = defaultdict(list)
    of_weights: dict[Op, list[float]] = defaultdict(list)
    for values in trace(graph, graph.tensors(), affordable(graph, samples, WORK)):
        errors: dict[Tensor, np.ndarray] = {}
        for each in prober.gradients(values):
            tensor, maker = each.tensor, producers.get(each.tensor)
            if ranges:
                if tensor not in errors:
                    held = values[tensor] if tensor.data is None else np.asarray(tensor.data)
                    errors[tensor] = _int8_error(held, tensor, maker, ranges)
                effects = each.values * (errors[tensor] if each.reader else errors.pop(tensor))
                # Errors may be independent, or all lean one way, as where small values become zero.
                found[tensor, each.reader].append(max(energy(effects), float(effects.sum()) ** 2))
            if each.reader is None and maker is not None and maker in int4_steps:
                rows = each.values.reshape(-1, int4_steps[maker].size) * int4_steps[maker]
                power = energy(values[maker.operands[0]]) / len(rows)
                of_weights[maker].append(energy(rows) * power / 12)
    int8: dict[Op, float] = defaultdict(float)
    narrowing: dict[tuple[Op, Op], float] = defaultdict(float)
    for (tensor, reader), noises in found.items():
        noise, maker = _typical(noises), producers.get(tensor)
        if reader and maker:
            narrowing[maker, reader] += noise
        elif reader:
            int8[reader] += noise
        elif maker and _rounds(maker):
            int8[maker] += noise
    return Noise(int8, narrowing, {op: _typical(each) for op, each in of_weights.items()})


def _typical(noises: Sequence[float]) -> float:
    """The mean, without what a loud sample would add."""
    finite = np.nan_to_num(noises, posinf=1e9)
    return float(np.minimum(finite, 8 * np.median(finite)).mean())


def _rounds(op: Op) -> bool:
    """An op that only moves one tensor's values keeps their grid."""
    operands = real_operands(op)
    is_move = op.kind in SHARING or op.kind in CONVERSIONS
    return not (is_move and len(operands) == 1 and operands[0].data is None)


def _int8_error(
    values: np.ndarray,
    tensor: Tensor,
    maker: Op | None,
    ranges: Mapping[str, Mapping[Tensor, Range]],
) -> np.ndarray:
    """What int16 would also saturate does not count."""
    grid, wide = Grid.covering(ranges["int8"][tensor], "int8"), ranges["int16"][tensor]
    if maker and maker.kind in FIXED_GRIDS:
        grid = FIXED_GRIDS[maker.kind]["int8"]
    values = np.clip(values.astype(np.float32, copy=False), wide.low, wide.high)
    steps = np.rint(values / grid.scale).clip(-128 - grid.zero_point, 127 - grid.zero_point)
    return steps * grid.scale - values
