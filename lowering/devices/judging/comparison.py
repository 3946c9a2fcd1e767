"""Tells a runtime's wrong values from its rounding.

Another runtime has other kernels, so each of its ops may round another way, and a `floor` or a
quantized layer magnifies that. Where two results differ, the graph is therefore run again in NumPy
with every op's result disturbed, and each value may be off by about as much as that moves it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from lowering.devices.samples import Feeds
from lowering.graph.arrays import integer_range
from lowering.graph.evaluate import trace
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import MOVES
from lowering.graph.operation import InvalidGraph
from lowering.verify.tolerance import Part, compare, distance, pooled

# A GPU's `exp` and `sin` are good to about 11 bits, in WGSL as elsewhere.
ROUNDING = 2.0**-11
DISTURBANCE = 2.0**-16
DISTURBED_RUNS = 12
QUANTIZED_STEPS = 2


def difference(graph: Graph, feeds: Feeds | None, expected: Feeds, actual: Feeds) -> str:
    """How the outputs differ, or nothing. Without `feeds`, no disturbed runs are made."""
    runs: list[dict[Tensor, np.ndarray]] = []

    # A quantized value moves by whole steps, and a few runs do not move every one that could.
    is_quantized = any(op.output.quantization for op in graph.ops)

    def spreads(tensor: Tensor, part: Part) -> Iterator[list[np.ndarray]]:
        for seed in range(DISTURBED_RUNS if feeds is not None else 0):
            if seed == len(runs):
                runs.append(_disturbed(graph, feeds or {}, seed))
            if tensor in runs[seed]:
                moved = distance(runs[seed][tensor].ravel(), part.expected)
                yield [pooled(part, moved) if is_quantized else moved]

    for key, tensor in graph.outputs.items():
        dtype = "float32" if tensor.quantization else tensor.dtype.replace("bool", "int8")
        wanted, got = (np.ravel(side[key]).astype(dtype) for side in (expected, actual))
        if wanted.size != got.size:
            return f"`{key}` has {got.size} values, and should have {wanted.size}"
        part = Part(key, np.arange(wanted.size), wanted, got)
        floor = QUANTIZED_STEPS if tensor.quantization else 0
        if found := compare([part], ROUNDING, spreads(tensor, part), floor=floor).difference:
            return found
    return ""


def _disturbed(graph: Graph, feeds: Feeds, seed: int) -> dict[Tensor, np.ndarray]:
    outputs, disturb = set(graph.outputs.values()), partial(_disturb, np.random.default_rng(seed))
    with suppress(InvalidGraph):  # an index was disturbed out of range
        return {t: value for t, value in trace(graph, feeds, disturb) if t in outputs}
    return {}


def _disturb(
    random: np.random.Generator, tensor: Tensor, op: Op | None, value: np.ndarray
) -> np.ndarray:
    if op is None or op.kind in MOVES:
        return value
    if value.dtype.kind == "f":
        return (value * (1 + DISTURBANCE * random.uniform(-1, 1, value.shape))).astype(value.dtype)
    if tensor.quantization is None:
        return value
    steps = np.rint(random.uniform(-0.7, 0.7, value.shape))
    return np.clip(value + steps, *integer_range(tensor.dtype)).astype(value.dtype)
