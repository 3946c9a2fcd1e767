"""`int4-weights`: FULLY_CONNECTED's weights in four bits, with a scale for each block of 32."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from grammar.diagnostics import Diagnostic
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.quantize.observing.moments import MomentCollector
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.statistics import trace
from lowering.quantize.packed import BLOCK_MULTIPLE
from lowering.quantize.rounding import LIMITS, int4_scales, round_weights
from lowering.quantize.weights import float_weights

# Scales are float16, which holds those of weights whose largest is about this.
FITTING = (1e-4, 4e5)


class BlockRounder:
    """`ops` are those whose weights can be int4. Given samples, it rounds against their error."""

    def __init__(self, graph: Graph, kept: Collection[Op], samples: Samples | None) -> None:
        producers, notes = graph.producers(), []
        self._floats: dict[Op, Tensor] = {}
        for op in graph.ops:
            is_product = op.kind == "FULLY_CONNECTED" and op.output.dtype == "float32"
            if (
                op in kept
                or not is_product
                or not (found := float_weights(op.operands[1], producers))
            ):
                continue
            if reason := _why_not(found):
                notes.append(Diagnostic("info", f"these weights are int8: {reason}", op.span))
            else:
                self._floats[op] = found
        self.ops, self.notes = list(self._floats), tuple(dict.fromkeys(notes))
        collector = MomentCollector(self.ops if samples else (), len(samples) if samples else 1)
        for values in trace(graph, collector.tensors, samples) if samples and self.ops else ():
            collector.add(values)
        self._moments = collector.moments
        self._rounded: dict[Tensor, Tensor] = {}

    def weights(self, op: Op) -> Tensor:
        source = self._floats[op]
        if source not in self._rounded:
            values, moments = np.asarray(source.data, np.float32), self._moments.get(op)
            scales = _storable(int4_scales(values, values.shape[1] // BLOCK_MULTIPLE, moments))
            codes = round_weights(values, scales.astype(np.float32), LIMITS["int4"], moments)
            grid = Quantization(scales, np.zeros(1, np.int64), block=BLOCK_MULTIPLE)
            self._rounded[source] = Tensor(source.shape, "int4", codes, grid, source.name)
        return self._rounded[source]

    def steps(self, op: Op) -> np.ndarray:
        """The root mean square of each row's scales."""
        grid = self.weights(op).quantization
        assert grid is not None
        return np.sqrt(np.square(grid.scales, dtype=np.float32).mean(axis=1))


def _why_not(weights: Tensor) -> str | None:
    assert weights.data is not None
    if weights.shape[1] % BLOCK_MULTIPLE:
        return (
            f"int4 needs rows of a multiple of {BLOCK_MULTIPLE}, and these have {weights.shape[1]}"
        )
    reach = max(-float(weights.data.min()), float(weights.data.max()))
    return None if FITTING[0] <= reach <= FITTING[1] else "float16 cannot hold their scales"


def _storable(scales: np.ndarray) -> np.ndarray:
    """The file has float16, and XNNPACK keeps only the top eight bits of that."""
    bits = (scales.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000
    halves = bits.view(np.float32).astype(np.float16)
    return np.maximum(halves, np.finfo(np.float16).smallest_subnormal)
