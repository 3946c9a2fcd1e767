"""Measures what f16 does to each output, by running the graph in NumPy with and without it.

Each op that an f16 device takes has its operands and results rounded. Inside an op, sums stay in
f32, which is kinder than some hardware. The inputs are random, and of ordinary size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from grammar.diagnostics import Diagnostic, Unsupported
from lowering.devices.half.ranges import LARGEST
from lowering.devices.placement import Loss, Placement
from lowering.devices.samples import INTEGER_LIMITS, draw
from lowering.graph.evaluate import trace
from lowering.graph.ir import Op, Tensor
from lowering.graph.operation import InvalidGraph
from lowering.verify.tolerance import typical_size

# A value is wrong if it is off by this share of its size plus the typical one.
WRONG_BY = 0.1
# So many may be: a comparison or a `floor` turns any rounding into a few such values.
MOST_WRONG = 0.05
EXACT_DECIBELS = 200.0


def measure(placement: Placement, bounds: Mapping[str, int]) -> dict[str, Loss]:
    """The loss of each output. Raises Unsupported at the op to blame if one of floats is wrong."""
    graph = placement.graph
    halved = {
        a.context.op: a.device for a in placement.assignments if a.device and a.device.is_half
    }
    rounded = {t for op in halved for t in (*op.operands, *op.outputs) if t.dtype == "float32"}
    samples = draw(graph, bounds, most=1, limits=INTEGER_LIMITS[1:]) if rounded else []

    def to_half(tensor: Tensor, _: Op | None, value: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return value.astype(np.float16).astype(np.float32) if tensor in rounded else value

    losses: dict[Tensor, Loss] = {}
    try:
        for feeds in samples:
            pairs = zip(trace(graph, feeds), trace(graph, feeds, to_half), strict=True)
            losses.update((t, _loss(t, exact, half)) for (t, exact), (_, half) in pairs)
    except InvalidGraph:  # rounding took an index out of range
        raise _refusal(placement, "an index is out of range", losses) from None
    for key, tensor in graph.outputs.items():
        if tensor in losses and "float" in tensor.dtype and losses[tensor].wrong > MOST_WRONG:
            raise _refusal(placement, f"{losses[tensor].wrong:.0%} of `{key}` is wrong", losses)
    return {key: losses[tensor] for key, tensor in graph.outputs.items() if tensor in losses}


def _loss(tensor: Tensor, exact: np.ndarray, half: np.ndarray) -> Loss:
    exact, half = (np.ravel(each).astype(np.float64) for each in (exact, half))
    # A mask is right for as long as it stays far below zero.
    counts = np.isfinite(exact) & ~((exact < -LARGEST) & (half < -LARGEST / 4))
    exact, half = exact[counts], half[counts]
    errors = np.abs(exact - half)
    is_whole = "float" not in tensor.dtype and tensor.quantization is None
    is_right = errors <= (0 if is_whole else WRONG_BY * (np.abs(exact) + typical_size(exact)))
    signal, noise = (float(np.square(each[is_right]).sum()) for each in (exact, errors))
    decibels = 10 * math.log10(signal / noise) if signal and noise else EXACT_DECIBELS
    wrong = 1 - float(is_right.mean()) if exact.size else 0.0
    return Loss(wrong, round(decibels, 1), not np.isfinite(half).all())


def _refusal(placement: Placement, symptom: str, losses: Mapping[Tensor, Loss]) -> Unsupported:
    ops = [op for op in placement.graph.ops if op.output in losses]
    overflowing = (op for op in ops if losses[op.output].overflows)
    spoilt = next((op for op in ops if losses[op.output].wrong > MOST_WRONG), ops[-1])
    op = min(next(overflowing, spoilt), spoilt, key=ops.index)
    device = next(profile for profile in placement.targets.available() if profile.is_half)
    cause = f"passes {LARGEST:,.0f}" if losses[op.output].overflows else "loses too many digits"
    later = device.levels[device.half_levels.stop :]
    wide = (
        f"; or `--device {device.family}@{later[0]}`, and have the app enforce it" if later else ""
    )
    return Unsupported(
        f"{device.name} computes in f16, in which this {op.kind} {cause}: "
        f"on random inputs, {symptom}",
        op.span,
        help=f"scale the values down, or compile with `--precision int8` or `int16x8`{wide}",
    )


def note(key: str, tensor: Tensor, loss: Loss) -> Diagnostic:
    """Integers that differ only get a warning: a random tie decides many an argmax."""
    if "float" not in tensor.dtype and tensor.quantization is None:
        message = f"in f16, {loss.wrong:.1%} of the integers of `{key}` differ on random inputs"
        return Diagnostic("warning" if loss.wrong > MOST_WRONG else "info", message)
    wrong = f", and {loss.wrong:.1%} of its values are wrong" if loss.wrong else ""
    ratio = f"a signal-to-noise ratio of {loss.decibels:.1f} dB on random inputs"
    return Diagnostic("info", f"in f16, `{key}` has {ratio}{wrong}")
