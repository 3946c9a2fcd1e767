"""The weights and bias of an integer convolution or FULLY_CONNECTED."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowering.graph.arrays import dequantize
from lowering.graph.evaluate import run
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import bias_position, channel_axis, data_position
from lowering.graph.operation import NO_ACTIVATION
from lowering.quantize.grid import Grid, channel_scales, int8_weights, symmetric
from lowering.quantize.integers.operators import bias_of

# Room is left for the products that are added to a bias. Ethos-U55 keeps 40 bits of an int64 one.
BIAS_TYPES = {"int8": ("int32", 2**30), "int16": ("int64", 2**38)}
# The kernels' fixed-point multipliers cannot be smaller.
SMALLEST_MULTIPLIER = 2.0**-30


def integer_weights(op: Op, data: Grid, result: Grid) -> Tensor:
    """Constant weights per channel, coarser only where the bias or multiplier would not fit."""
    weights, bias, axis = op.operands[1], bias_of(op), channel_axis(op)
    assert weights.data is not None
    least = np.full(weights.shape[axis], SMALLEST_MULTIPLIER * result.scale / data.scale)
    if bias is not None and bias.data is not None:
        least = np.maximum(least, np.abs(bias.data) / data.scale / BIAS_TYPES[data.dtype][1])
    scales = np.maximum(channel_scales(weights.data, axis), least).astype(np.float32)
    return int8_weights(weights, axis, scales)


def integer_bias(op: Op, data: Grid, weights: Tensor, mean: np.ndarray | None) -> Tensor:
    """The bias at the products' scale, less what rounding the weights adds to the `mean` input."""
    bias = bias_of(op)
    assert bias and bias.data is not None and weights.quantization is not None
    values = bias.data.astype(np.float64)
    if mean is not None and weights.data is not None:
        values -= _drift(op, weights, mean)
    scales = (weights.quantization.scales.astype(np.float64) * data.scale).astype(np.float32)
    dtype, limit = BIAS_TYPES[data.dtype]
    codes = np.clip(np.rint(values / scales), -limit, limit).astype(dtype)
    return Tensor(bias.shape, dtype, codes, symmetric(scales), bias.name)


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
