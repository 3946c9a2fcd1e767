"""Estimates of what moving a tensor and running an op cost. They rank choices, no more."""

from __future__ import annotations

import math

from lowering.devices.op_context import OpContext
from lowering.devices.profile import Profile
from lowering.graph.kinds import WEIGHTED


def route(size: int, source: Profile, target: Profile, host: Profile) -> tuple[str, float]:
    """The path that `size` bytes take between two devices, and its cost in microseconds."""
    if source.memory == target.memory:
        return "shared", 0.0
    links = [device for device in (source, target) if device.memory != host.memory]
    cost = sum(
        link.costs.transfer_us + size / link.costs.bytes_per_us + size / host.costs.bytes_per_us
        for link in links
    )
    return ("staged" if len(links) == 2 else "direct"), cost


def operations(context: OpContext) -> int:
    """Multiply-adds for a contraction, and otherwise one for each element of the largest tensor."""
    kind, weights = context.op.kind, context.weights
    if weights is None or weights.rank < 2 or context.main is None or context.result is None:
        return max((tensor.size for tensor in context.data_tensors()), default=0)
    if kind not in WEIGHTED:
        return context.result.size * weights.shape[-1 if context.op.options.get("adj_y") else -2]
    if kind == "TRANSPOSE_CONV":
        return context.main.size * math.prod(weights.shape[:-1])
    taps = weights.shape[:-1] if kind == "DEPTHWISE_CONV_2D" else weights.shape[1:]
    return context.result.size * math.prod(taps)
