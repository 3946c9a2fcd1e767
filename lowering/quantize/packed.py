"""Weights that the kernel already packs: as plain floats, or for a fast FULLY_CONNECTED."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from lowering.graph.arrays import integer_range, is_per_channel
from lowering.graph.builder import Builder
from lowering.graph.evaluate import run
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.operation import NO_ACTIVATION
from lowering.quantize.grid import WEIGHT_LIMIT, is_real, symmetric

# XNNPACK takes blocks of a multiple of this.
BLOCK_MULTIPLE = 32
# How far, relative to the largest, a block's scale may move when it is stored as float16.
SCALE_TOLERANCE = 2.0**-10


@dataclass(frozen=True, slots=True)
class Packed:
    """weight[n, g, b] = scales[n, g] * codes[n, g, b] + offsets[n, g], with positive scales."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    name: str


def unpacked_constants(graph: Graph) -> dict[Tensor, Tensor]:
    """A float constant for each real tensor that depends on no input, such as packed weights."""
    known: dict[Tensor, np.ndarray] = {}
    for op in graph.ops:
        is_constant = all(tensor.data is not None or tensor in known for tensor in op.operands)
        # What was left unfolded to stay small is left so here.
        grows = op.output.size > sum(tensor.size for tensor in op.operands)
        if is_constant and not grows and not op.subgraphs:
            arrays = [known.get(tensor, tensor.data) if tensor else None for tensor in op.inputs]
            known.update(zip(op.outputs, run(op, arrays), strict=True))
    return {tensor: replace(tensor, data=data) for tensor, data in known.items() if is_real(tensor)}


def find_packed(weights: Tensor, producers: Mapping[Tensor, Op]) -> Packed | None:
    """Matches DEQUANTIZE of a constant, then factors and terms that are the same along each run."""
    op, adjustments = producers.get(weights), []
    while op is not None and op.kind in ("RESHAPE", "MUL", "ADD"):
        source = op.operands[0]
        if op.kind != "RESHAPE":
            constant, source = sorted(op.operands, key=lambda tensor: tensor.data is None)
            is_per_run = constant.size == 1 or constant.shape == (*source.shape[:-1], 1)
            if constant.data is None or not is_per_run or op.activation != "NONE":
                return None
            adjustments.append((op.kind, constant.data))
        op = producers.get(source)
    if op is None or op.kind != "DEQUANTIZE":
        return None
    stored = op.operands[0]
    quantization = stored.quantization
    if stored.data is None or quantization is None or quantization.block:
        return None
    rows = weights.shape[0]
    counts = [rows, quantization.scales.size, *(values.size for _, values in adjustments)]
    runs = max(counts)
    if any(runs % count for count in counts) or (is_per_channel(stored) and quantization.axis):
        return None

    def per_run(values: np.ndarray, dtype: type) -> np.ndarray:
        return np.repeat(np.ravel(values), runs // values.size).reshape(rows, -1).astype(dtype)

    scales = per_run(quantization.scales, np.float32)
    offsets = np.zeros_like(scales)
    for kind, values in reversed(adjustments):
        spread = per_run(values, np.float32)
        if kind == "MUL":
            scales, offsets = scales * spread, offsets * spread
        else:
            offsets = offsets + spread
    codes = stored.data.reshape(rows, runs // rows, -1).astype(np.int16)
    codes -= per_run(quantization.zero_points, np.int16)[..., None]
    return _normalized(codes, scales, offsets, stored.name)


def _normalized(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, name: str) -> Packed:
    """The fast kernels take only positive scales."""
    codes = codes * np.sign(scales).astype(np.int16)[..., None]
    scales = np.abs(scales)
    scales[scales == 0] = scales.max() or 1.0
    # A zero point, or negating -8, moves codes out of their type, so such runs are shifted back.
    low, high = integer_range("int4") if codes.shape[1] > 1 else (-128, 128)
    shifts = np.maximum(codes.max(axis=-1) - high, 0) + np.minimum(codes.min(axis=-1) - low, 0)
    return Packed(codes - shifts[..., None], scales, offsets + shifts * scales, name)


def fast_weights(packed: Packed) -> Tensor | None:
    """The codes as weights of a FULLY_CONNECTED, or None if no fast kernel takes them."""
    rows, groups, length = packed.codes.shape
    codes = packed.codes.reshape(rows, -1)
    low, high = integer_range("int4")
    is_int4 = low <= codes.min() and codes.max() <= high
    if groups == 1:
        # Without XNNPACK, the x86 kernel negates weights, and -128 overflows.
        codes = np.clip(codes, -WEIGHT_LIMIT, WEIGHT_LIMIT)
        quantization = symmetric(packed.scales.ravel())
    else:
        with np.errstate(over="ignore"):
            halves = np.maximum(
                packed.scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal
            )
        moved = np.abs(halves - packed.scales).max() / packed.scales.max()
        if not is_int4 or length % BLOCK_MULTIPLE or moved > SCALE_TOLERANCE:
            return None
        quantization = Quantization(halves.astype(np.float32), np.zeros(1, np.int64), block=length)
    dtype = "int4" if is_int4 else "int8"
    return Tensor(codes.shape, dtype, codes.astype(np.int8), quantization, packed.name)


def fast_product(out: Builder, op: Op, weights: Tensor, offsets: np.ndarray) -> Tensor:
    """Each run's offset multiplies the sum of that run of the input: a second, small product."""
    source, inputs = op.operands[0], (op.inputs[0], weights, *op.inputs[2:])
    if not offsets.any():
        return out.copy(op, inputs, asymmetric_quantize_inputs=True)[0]
    (product,) = out.copy(op, inputs, asymmetric_quantize_inputs=True, **NO_ACTIVATION)
    groups, width = offsets.shape[1], weights.shape[1]
    runs = out.op("RESHAPE", source, [source.size // width, groups, width // groups])
    name = weights.name and f"{weights.name}_offsets"
    halves = offsets.astype(np.float16)
    if np.array_equal(halves, offsets):
        table = out.op("DEQUANTIZE", out.constant(halves, name=name))
    else:
        table = out.constant(offsets.astype(np.float32), name=name)
    correction = out.op("FULLY_CONNECTED", out.op("SUM", runs, [2]), table)
    correction = out.reshape(correction, product.shape)
    return out.op("ADD", product, correction, fused_activation_function=op.activation)
