"""`int4-weights`: FULLY_CONNECTED's weights in four bits, with a scale for each block of 32.

Sixteen levels are spent only on what tells the weights apart. A row m that all rows have in common,
as in a language model's last layer, is taken out, and uneven columns are evened by factors s:

    x @ W.T   ==   (x / s) @ ((W - m) * s).T + x @ m

The factors also turn down loud inputs, which the kernel rounds to int8 as it runs.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.graph.builder import Builder, Producers
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.operation import NO_ACTIVATION
from lowering.quantize.observing.moments import MomentCollector, Moments
from lowering.quantize.observing.samples import Samples
from lowering.quantize.observing.statistics import trace
from lowering.quantize.packed import BLOCK_MULTIPLE
from lowering.quantize.rounding import LIMITS, int4_scales, round_weights
from lowering.quantize.weights import float_weights

# Scales are float16, which holds those of weights whose largest is about this.
FITTING = (1e-4, 4e5)
# A column's factor is its input's spread to this power, over its weights' spread to the rest.
INPUT_POWER = 0.3
# Factors are worth a MUL if they differ by this much.
UNEVEN = 4.0
# The common row is worth a product if it has this share of the weights' energy, in enough rows.
COMMON, FEWEST_ROWS = 0.1, 64


@frozen
class Blocks:
    """`steps` has, for each row, the step that would cause as much noise on the plain input."""

    codes: Tensor
    factors: np.ndarray | None
    common_row: np.ndarray | None
    steps: np.ndarray

    def product(self, out: Builder, op: Op) -> Tensor:
        x = op.operands[0]
        evened = x
        if self.factors is not None:
            whole_rows = x.shape[-1:] == self.factors.shape
            rows = (
                x
                if whole_rows
                else out.reshape(x, (x.size // self.factors.size, self.factors.size))
            )
            evened = out.op("MUL", rows, 1 / self.factors)
        inputs = evened, self.codes, *op.inputs[2:]
        if self.common_row is None:
            return out.copy(op, inputs, asymmetric_quantize_inputs=True)[0]
        (own,) = out.copy(op, inputs, asymmetric_quantize_inputs=True, **NO_ACTIVATION)
        (common,) = out.copy(op, (x, self.common_row[None]), **NO_ACTIVATION)
        return out.op("ADD", own, common, fused_activation_function=op.activation)


class BlockRounder:
    """`ops` are those whose weights can be int4. Given samples, it rounds against their error."""

    def __init__(self, graph: Graph, kept: Collection[Op], samples: Samples | None) -> None:
        producers, notes = Producers(graph.ops), []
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
        self._rounded: dict[Tensor, Blocks] = {}

    def blocks(self, op: Op) -> Blocks:
        source = self._floats[op]
        if source not in self._rounded:
            moments = self._moments.get(op)
            self._rounded[source] = _in_blocks(
                source, moments if moments and moments.rows else None
            )
        return self._rounded[source]

    def steps(self, op: Op) -> np.ndarray:
        return self.blocks(op).steps


def _in_blocks(source: Tensor, moments: Moments | None) -> Blocks:
    values = np.array(source.data, np.float32)
    mean, powers = values.mean(axis=0), np.einsum("nk,nk->k", values, values) / len(values)
    is_common = len(values) >= FEWEST_ROWS and mean @ mean > COMMON * powers.sum()
    if is_common:
        values -= mean
        powers -= mean * mean
    variances = moments.variances() if moments else np.ones_like(powers)
    loudness = float(moments.powers().sum()) if moments else len(powers)
    factors = _spread(variances) ** INPUT_POWER / _spread(powers) ** (1 - INPUT_POWER)
    if is_uneven := len(values) >= FEWEST_ROWS and factors.max() > UNEVEN * factors.min():
        values *= factors
        variances, moments = variances / factors**2, moments and moments.divided_by(factors)
    scales = _storable(int4_scales(values, values.shape[1] // BLOCK_MULTIPLE, moments))
    codes = round_weights(values, scales.astype(np.float32), LIMITS["int4"], moments)
    grid = Quantization(scales, np.zeros(1, np.int64), block=BLOCK_MULTIPLE)
    squares = np.square(scales, dtype=np.float32).mean(axis=1)
    return Blocks(
        Tensor(source.shape, "int4", codes, grid, source.name),
        factors if is_uneven else None,
        mean if is_common else None,
        np.sqrt(squares * variances.sum() / loudness),
    )


def _spread(squares: np.ndarray) -> np.ndarray:
    """Their roots, relative to the median, and within a factor of 32 of it."""
    relative = squares / (np.median(squares) or squares.max() or 1)
    return np.sqrt(np.clip(relative, 2.0**-10, 2.0**10), dtype=np.float32)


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
