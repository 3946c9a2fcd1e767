"""The weights and bias of an integer convolution or FULLY_CONNECTED."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lowering.graph.arrays import dequantize
from lowering.graph.evaluate import run
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import bias_position, channel_axis, data_position
from lowering.graph.operation import NO_ACTIVATION
from lowering.quantize.grid import Grid, channel_scales, symmetric
from lowering.quantize.integers.operators import bias_of
from lowering.quantize.observing.moments import Moments
from lowering.quantize.rounding import LIMITS, int4_scales, round_weights

# Room is left for the products that are added to a bias. Ethos-U55 keeps 40 bits of an int64 one.
BIAS_TYPES = {"int8": ("int32", 2**30), "int16": ("int64", 2**38)}
# The kernels' fixed-point multipliers cannot be smaller.
SMALLEST_MULTIPLIER = 2.0**-30


class Rounder:
    """Rounds each layer's weights once, however many models are tried with them."""

    def __init__(self, moments: Mapping[Op, Moments]) -> None:
        self._moments = moments
        self._rounded: dict[tuple[Tensor, str, bytes], Tensor] = {}
        self._scales: dict[tuple[Op, str], np.ndarray] = {}
        self._drifts: dict[tuple[Op, Tensor], np.ndarray] = {}

    def weights(self, op: Op, dtype: str, data: Grid, result: Grid) -> Tensor:
        """Per channel, and coarser only where the bias or the multiplier would not fit."""
        weights, bias = op.operands[1], bias_of(op)
        least = SMALLEST_MULTIPLIER * result.scale / data.scale
        scales = np.maximum(self.scales(op, dtype), least)
        if bias is not None and bias.data is not None:
            scales = np.maximum(scales, np.abs(bias.data) / data.scale / BIAS_TYPES[data.dtype][1])
        scales = scales.astype(np.float32)
        if (key := (weights, dtype, scales.tobytes())) not in self._rounded:
            axis, rows = channel_axis(op), _rows(op)
            codes = round_weights(rows, scales[:, None], LIMITS[dtype], self._moments.get(op))
            codes = np.ascontiguousarray(codes.T if axis else codes).reshape(weights.shape)
            grid = symmetric(scales, axis)
            self._rounded[key] = Tensor(weights.shape, dtype, codes, grid, weights.name)
        return self._rounded[key]

    def scales(self, op: Op, dtype: str) -> np.ndarray:
        if (op, dtype) not in self._scales:
            self._scales[op, dtype] = (
                int4_scales(_rows(op), 1, self._moments.get(op)).ravel()
                if dtype == "int4"
                else channel_scales(_rows(op), 0)
            )
        return self._scales[op, dtype]

    def bias(self, op: Op, data: Grid, weights: Tensor, mean: np.ndarray | None) -> Tensor:
        """At the products' scale, less what rounding the weights adds to the `mean` input."""
        bias = bias_of(op)
        assert bias and bias.data is not None and weights.quantization is not None
        values = bias.data.astype(np.float64)
        if mean is not None and weights.data is not None:
            if (op, weights) not in self._drifts:
                self._drifts[op, weights] = _drift(op, weights, mean)
            values -= self._drifts[op, weights]
        scales = (weights.quantization.scales.astype(np.float64) * data.scale).astype(np.float32)
        dtype, limit = BIAS_TYPES[data.dtype]
        codes = np.clip(np.rint(values / scales), -limit, limit).astype(dtype)
        return Tensor(bias.shape, dtype, codes, symmetric(scales), bias.name)


class Sketcher(Rounder):
    """Gives weights of the right type and shape but no values, to ask what a device takes."""

    def __init__(self) -> None:
        super().__init__({})

    def weights(self, op: Op, dtype: str, data: Grid, result: Grid) -> Tensor:
        shape, axis = op.operands[1].shape, channel_axis(op)
        return Tensor(shape, dtype, np.zeros(shape, np.int8), symmetric(np.ones(shape[axis]), axis))

    def bias(self, op: Op, data: Grid, weights: Tensor, mean: np.ndarray | None) -> Tensor:
        return super().bias(op, data, weights, None)


def _rows(op: Op) -> np.ndarray:
    """The constant weights, with a row for each output channel."""
    weights = np.moveaxis(np.asarray(op.operands[1].data), channel_axis(op), 0)
    return weights.reshape(len(weights), -1)


def _drift(op: Op, rounded: Tensor, mean: np.ndarray) -> np.ndarray:
    """The mean error of each output channel. The op is linear, so one run on the mean gives it."""
    assert rounded.data is not None and rounded.quantization is not None
    arrays = [tensor.data if tensor else None for tensor in op.inputs]
    arrays[data_position(op)] = mean.reshape(op.operands[data_position(op)].shape)
    arrays[1] = dequantize(rounded.data, rounded.quantization) - arrays[1]
    channels = rounded.shape[channel_axis(op)]
    arrays[bias_position(op)] = np.zeros(channels, np.float32)
    (error,) = run(replace(op, options={**op.options, **NO_ACTIVATION}), arrays)
    return error.reshape(-1, channels).mean(axis=0, dtype=np.float64)
