"""Runs a graph with its roundings disturbed, to tell how far a right model may be from it.

It is to a pipeline's steps what a disturbed run of the executor is to a kernel. Only what rounds is
moved, so a difference of two inputs stays as exact as it is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from lowering.graph.evaluate import run
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import having
from lowering.graph.table import operation_of
from lowering.graph.traits import Trait
from lowering.verify.executor.arithmetic import SMALLEST_NORMAL
from lowering.verify.executor.numeric import ACTIVATION_ERROR, LARGEST_ANGLE
from lowering.verify.tolerance import EPSILON, rounding_of

_SUMS = having(Trait.SUMS | Trait.PRODUCT)
_APPROXIMATE = having(Trait.APPROXIMATE)
_EXACT = having(Trait.EXACT | Trait.PICKS | Trait.CLAMP)


class Disturbance:
    """`-jitter` moves each value the other way, and flushes denormals.

    It also takes a NaN or an overflow to be any number, where `jitter` takes both to be NaN.
    """

    def __init__(self, jitter: int) -> None:
        self._sign, self._rng = np.sign(jitter), np.random.default_rng(abs(jitter))

    def evaluate(self, graph: Graph, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        values: dict[Tensor, np.ndarray] = {graph.inputs[key]: feeds[key] for key in graph.inputs}
        for op in graph.ops:
            operands = [np.asarray(values.get(x, x.data)) if x else None for x in op.inputs]
            with np.errstate(all="ignore"):
                values.update(zip(op.outputs, self._run(op, operands), strict=True))
        return {key: np.asarray(values.get(each, each.data)) for key, each in graph.outputs.items()}

    def _run(self, op: Op, operands: list[np.ndarray | None]) -> list[np.ndarray]:
        if op.kind in _EXACT or (op.kind not in _SUMS and operation_of(op.kind).moves):
            return run(op, operands)
        floats = [each for each in operands if each is not None and each.dtype.kind == "f"]
        share = rounding_of(_terms(op, floats)) if op.kind in _SUMS else 4 * EPSILON
        if op.kind in _SUMS and floats:
            # In another order, a sum errs by a share of its terms, and not only of its result.
            operands = [self._moved(x, share * abs(x)) if x is floats[0] else x for x in operands]
        if op.kind in ("SIN", "COS"):
            operands = [np.where(abs(floats[0]) > LARGEST_ANGLE, np.nan, floats[0])]
        is_pole = floats[-1] == 0 if floats and op.kind in ("DIV", "RSQRT") else False
        may_be_infinite = any(np.isinf(each).any() for each in floats) | np.asarray(is_pole, bool)
        return [
            self._result(op, each, share, may_be_infinite) if each.dtype.kind == "f" else each
            for each in run(op, operands)
        ]

    def _result(
        self, op: Op, values: np.ndarray, share: float, may_be_infinite: np.ndarray
    ) -> np.ndarray:
        reach = max(share, float(np.finfo(values.dtype).eps)) * abs(values)
        moved = self._moved(values, reach + ACTIVATION_ERROR * (op.kind in _APPROXIMATE))
        anything = self._rng.normal(0, 1e3, values.shape)
        if self._sign < 0:
            moved = moved * (abs(values) >= SMALLEST_NORMAL)
        is_lost = np.isnan(values) | (np.isinf(values) & ~may_be_infinite)
        return np.where(is_lost, anything if self._sign < 0 else np.nan, moved).astype(values.dtype)

    def _moved(self, values: np.ndarray, reach: np.ndarray) -> np.ndarray:
        moved = values + self._sign * reach * self._rng.uniform(-1, 1, values.shape)
        return np.where(np.isfinite(values), moved, values).astype(values.dtype)


def _terms(op: Op, floats: list[np.ndarray]) -> float:
    """About how many go into each sum. An m by k and a k by n matrix give k."""
    sizes = [each.size for each in floats[:2]] or [1]
    if op.kind in ("CUMSUM", "WHILE"):
        return max(sizes)
    return (math.prod(sizes) / op.outputs[0].size) ** (1 / len(sizes))
