"""Inputs for a graph that keep it defined, and ports that every runtime can be fed through."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lowering.graph.arrays import integer_range
from lowering.graph.evaluate import trace
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.operation import InvalidGraph

Feeds = Mapping[str, np.ndarray]
Sign = Callable[[np.ndarray], np.ndarray]

# Integers may be indices or trip counts, so they are drawn below ever smaller limits.
INTEGER_LIMITS = (1 << 31, 256, 16, 4, 2, 1)
MOST_TURNS = 16
# What stands in for a type that some runtimes cannot take or give.
_CARRIERS = {"bool": ("CAST", "float32"), "uint32": ("BITCAST", "int32")}


def negative(values: np.ndarray) -> np.ndarray:
    """Shows a runtime that pads with zeros where a maximum can see them."""
    return -np.abs(values)


def draw(
    graph: Graph, bounds: Mapping[str, int], most: int = 2, limits: Sequence[int] = INTEGER_LIMITS
) -> list[Feeds]:
    """Up to `most` sets of inputs, on which no index is out of range and no value is NaN."""
    loops = any(op.kind == "WHILE" for op in graph.ops)
    counts = any(t.dtype == "int32" and key not in bounds for key, t in graph.inputs.items())
    limits = [limit for limit in limits if limit <= MOST_TURNS or not loops][
        : None if counts else 1
    ]
    found: list[Feeds] = []
    signs: list[Sign] = [np.positive, negative, np.abs]
    for seed, sign in enumerate(signs):
        tries = (random_feeds(graph, sign, limit, bounds, seed) for limit in limits)
        if len(found) < most and (feeds := next((f for f in tries if _is_defined(graph, f)), None)):
            found.append(feeds)
    return found if graph.inputs else [{}]


def random_feeds(
    graph: Graph, sign: Sign, limit: int, bounds: Mapping[str, int], seed: int = 0
) -> Feeds:
    """Floats are normal, with `sign` applied. Integers of 32 bits and more are below `limit`."""
    random = np.random.default_rng(seed)

    def values(key: str, tensor: Tensor) -> np.ndarray:
        if tensor.dtype.startswith("float"):
            return sign(random.standard_normal(tensor.shape))
        if key in bounds:
            return random.integers(bounds[key] // 3, bounds[key], tensor.shape, endpoint=True)
        if tensor.dtype == "bool":
            return random.integers(0, 2, tensor.shape)
        if tensor.dtype not in ("int8", "uint8", "int16"):
            return random.integers(min(1, limit - 1), limit, tensor.shape)
        low, high = integer_range(tensor.dtype)
        zero = int(tensor.quantization.zero_points.flat[0]) if tensor.quantization else None
        if zero is not None and sign is np.abs:
            low = min(zero + 1, high)
        elif zero is not None and sign is negative:
            high = max(zero - 1, low)
        return random.integers(low, high, tensor.shape, endpoint=True)

    return {key: np.asarray(values(key, t)).astype(t.dtype) for key, t in graph.inputs.items()}


def _is_defined(graph: Graph, feeds: Feeds) -> bool:
    updates = {op.operands[2]: op for op in graph.ops if op.kind == "DYNAMIC_UPDATE_SLICE"}
    try:
        for tensor, value in trace(graph, feeds):
            if value.dtype.kind == "f" and np.isnan(value).any():
                return False
            # The interpreter clamps such a start, but other runtimes need not.
            if op := updates.get(tensor):
                room = np.subtract(op.output.shape, op.operands[1].shape)
                if np.any((value < 0) | (value > room)):
                    return False
    except (InvalidGraph, IndexError):
        return False
    return True


def with_plain_ports(graph: Graph) -> Graph:
    """Converts booleans and uint32 at the edges, where Vela and the GPU's binding fail on them."""
    inputs, outputs, ops = dict(graph.inputs), dict(graph.outputs), list(graph.ops)
    for side in inputs, outputs:
        for key, tensor in side.items():
            if tensor.dtype in _CARRIERS:
                kind, dtype = _CARRIERS[tensor.dtype]
                side[key] = port = replace(tensor, dtype=dtype, name="", data=None)
                if side is inputs:
                    ops.insert(0, Op(kind, (port,), (tensor,)))
                else:
                    ops.append(Op(kind, (tensor,), (port,)))
    return Graph(inputs, outputs, tuple(ops))
