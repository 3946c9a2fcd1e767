"""Checks a rewrite by evaluating the op and its replacement on the same random operands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.graph.arrays import integer_range
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Op, Tensor

# Sums in another order differ by rounding, in proportion to their typical size.
_ROUNDING = 1e-5


def subgraph(op: Op, parts: Sequence[Op]) -> Graph:
    """`parts` as a graph with the operands and results of `op`."""
    inputs = dict.fromkeys(tensor for tensor in op.operands if tensor.data is None)
    return Graph(
        {f"in{position}": tensor for position, tensor in enumerate(inputs)},
        {f"out{position}": tensor for position, tensor in enumerate(op.outputs)},
        tuple(parts),
    )


def agrees(op: Op, parts: Sequence[Op], error: float = 0.0) -> bool:
    whole, random = subgraph(op, [op]), np.random.default_rng(0)
    feeds = {key: _sample(tensor, random) for key, tensor in whole.inputs.items()}
    expected, actual = evaluate(whole, feeds), evaluate(subgraph(op, parts), feeds)
    return all(_close(actual[key], expected[key], t, error) for key, t in whole.outputs.items())


def _sample(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
    if tensor.dtype == "bool":
        return random.random(tensor.shape) < 0.5
    if tensor.dtype.startswith("float"):
        return random.normal(0, 4, tensor.shape)  # wide enough to meet every clamp
    low, high = integer_range(tensor.dtype) if tensor.quantization else (1, 100)
    return random.integers(low, high, tensor.shape, endpoint=True)


def _close(actual: np.ndarray, expected: np.ndarray, tensor: Tensor, error: float) -> bool:
    if tensor.quantization is not None:
        return bool(np.all(np.abs(actual.astype(np.int64) - expected) <= 1))
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    sizes = np.abs(expected[np.isfinite(expected)]).astype(np.float64)
    slack = error + _ROUNDING * sizes.sum() / max(sizes.size, 1)
    return np.allclose(actual, expected, rtol=_ROUNDING, atol=slack, equal_nan=True)
