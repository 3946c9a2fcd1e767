"""Checks a rewrite by evaluating the op and its replacement on the same random operands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowering.devices.samples import draw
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
    whole = subgraph(op, [op])
    for drawn in draw(whole, {}, most=1):
        # Wide enough to meet every clamp.
        feeds = {key: 4 * x if x.dtype.kind == "f" else x for key, x in drawn.items()}
        expected, actual = evaluate(whole, feeds), evaluate(subgraph(op, parts), feeds)
        if not all(_close(actual[k], expected[k], t, error) for k, t in whole.outputs.items()):
            return False
    return True


def _close(actual: np.ndarray, expected: np.ndarray, tensor: Tensor, error: float) -> bool:
    if tensor.quantization is not None:
        return bool(np.all(np.abs(actual.astype(np.int64) - expected) <= 1))
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    sizes = np.abs(expected[np.isfinite(expected)]).astype(np.float64)
    slack = error + _ROUNDING * sizes.sum() / max(sizes.size, 1)
    return np.allclose(actual, expected, rtol=_ROUNDING, atol=slack, equal_nan=True)
