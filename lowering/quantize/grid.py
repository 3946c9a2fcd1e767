"""Ranges of real values, and the integer grids that cover them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.graph.ir import Quantization, Tensor

# Magnitudes from here up are masks and seeds of a maximum, never data that a grid should cover.
HUGE = 1e29
# Keeps the product of two scales a normal float32.
SMALLEST_SCALE = 1e-18
WEIGHT_LIMIT = 127


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float")


@frozen
class Range:
    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    def covers(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high

    def clipped_to(self, bounds: Range) -> Range:
        low, high = (min(max(end, bounds.low), bounds.high) for end in (self.low, self.high))
        return Range(low, high)

    def with_zero(self) -> Range:
        return Range(min(self.low, 0.0), max(self.high, 0.0))


EVERYTHING = Range(-np.inf, np.inf)


def hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*((each.low, each.high) for each in ranges), strict=True)
    return Range(min(lows), max(highs))


@frozen
class Grid:
    """real = scale * (stored - zero_point), for a whole tensor."""

    dtype: str
    scale: float
    zero_point: int = 0

    @staticmethod
    def covering(values: Range, dtype: str, *, symmetric: bool = False) -> Grid:
        """The finest grid over `values` on which zero is exact. int16 is always symmetric."""
        values, limits = values.with_zero(), np.iinfo(dtype)
        if values.width == 0:
            values = Range(-1.0, 1.0)
        if symmetric or dtype == "int16":
            return Grid(dtype, _stored_scale(values.reach / limits.max))
        scale = _stored_scale(values.width / (limits.max - limits.min))
        return Grid(dtype, scale, limits.min - round(values.low / scale))

    @staticmethod
    def of(tensor: Tensor) -> Grid:
        assert tensor.quantization is not None
        scales, zero_points = tensor.quantization.scales, tensor.quantization.zero_points
        return Grid(tensor.dtype, float(scales[0]), int(zero_points[0]))

    @property
    def extent(self) -> Range:
        """The values that it holds to within a step."""
        limits = np.iinfo(self.dtype)
        first, last = limits.min - 1 - self.zero_point, limits.max + 1 - self.zero_point
        return Range(first * self.scale, last * self.scale)

    def no_finer_than(self, scale: float) -> Grid:
        return replace(self, scale=max(self.scale, _stored_scale(scale)))

    def encode(self, values: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.asarray(np.divide(values, self.scale, dtype=np.float32))
        steps[np.isnan(steps)] = 0
        np.rint(steps, out=steps)
        steps += self.zero_point
        return steps.clip(limits.min, limits.max, out=steps).astype(self.dtype)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def tensor_like(self, tensor: Tensor) -> Tensor:
        """`tensor` on this grid. A constant is encoded."""
        data = None if tensor.data is None else self.encode(tensor.data)
        quantization = Quantization(
            np.array([self.scale], np.float32), np.array([self.zero_point], np.int64)
        )
        return Tensor(tensor.shape, self.dtype, data, quantization, tensor.name)


def _stored_scale(scale: float) -> float:
    return float(np.float32(max(scale, SMALLEST_SCALE)))


def symmetric(scales: np.ndarray, axis: int = 0) -> Quantization:
    return Quantization(scales.astype(np.float32), np.zeros(scales.size, np.int64), axis)


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A vector shaped to broadcast along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])


def channel_scales(weights: np.ndarray, axis: int) -> np.ndarray:
    """Scales that put each channel's largest weight at 127. Empty channels take the smallest."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    reach = np.abs(weights).max(axis=others).astype(np.float64)
    used = reach[reach > 0]
    reach[reach == 0] = used.min() if used.size else 1.0
    return np.maximum(reach / WEIGHT_LIMIT, SMALLEST_SCALE).astype(np.float32)


def int8_weights(weights: Tensor, axis: int, scales: np.ndarray | None = None) -> Tensor:
    """A float constant as symmetric int8, with a scale for each index along `axis`."""
    assert weights.data is not None
    if scales is None:
        scales = channel_scales(weights.data, axis)
    steps = np.rint(weights.data / _along(scales, axis, weights.rank))
    codes = np.clip(steps, -WEIGHT_LIMIT, WEIGHT_LIMIT).astype(np.int8)
    return Tensor(weights.shape, "int8", codes, symmetric(scales, axis), weights.name)
