"""Checks a rewrite by evaluating the op and its replacement on the same random operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowering.devices.samples import draw
from lowering.graph.edit import part
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Op, Tensor

# Sums in another order differ by rounding, in proportion to their typical size.
_ROUNDING = 1e-5


def agrees(op: Op, parts: Sequence[Op], error: float = 0.0) -> bool:
    whole = part([op], op.outputs)
    for drawn in draw(whole, {}, most=1):
        # Wide enough to meet every clamp.
        feeds = {key: 4 * x if x.dtype.kind == "f" else x for key, x in drawn.items()}
        expected, actual = evaluate(whole, feeds), evaluate(replace(whole, ops=tuple(parts)), feeds)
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
