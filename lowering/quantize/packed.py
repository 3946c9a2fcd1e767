"""Weights that the kernel already packs: as plain floats, or for a fast FULLY_CONNECTED."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.graph.arrays import integer_range, is_per_channel
from lowering.graph.builder import FOLDED_GROWTH, Builder, Producers
from lowering.graph.evaluate import run
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.lazy import deferred
from lowering.graph.operation import NO_ACTIVATION
from lowering.quantize.grid import WEIGHT_LIMIT, int8_weights, is_real, symmetric

# XNNPACK takes blocks of a multiple of this.
BLOCK_MULTIPLE = 32
# How far, relative to the largest, a block's scale may move when it is stored as float16.
SCALE_TOLERANCE = 2.0**-10
# With fewer runs in a row, an offset for each takes no more room than the row's scale would.
FEWEST_ROUNDED_RUNS = 8

Adjustments = Sequence[tuple[str, Tensor]]
"""MUL or ADD, each with its operand, in the order in which they act."""


@frozen
class Packed:
    """weight[n, g, b] = scales[n, g] * codes[n, g, b] + offsets[n, g], with positive scales."""

    codes: np.ndarray
    limits: tuple[int, int]  # no code is outside these
    scales: np.ndarray
    offsets: np.ndarray
    name: str


def unpacked_constants(graph: Graph) -> dict[Tensor, Tensor]:
    """A float constant for each real tensor that depends on no input, such as packed weights."""
    known: dict[Tensor, np.ndarray] = {}
    for op in graph.ops:
        is_constant = all(tensor.data is not None or tensor in known for tensor in op.operands)
        # What was left unfolded to stay small is left so here.
        grows = op.output.size > FOLDED_GROWTH * sum(tensor.size for tensor in op.operands)
        if is_constant and not grows and not op.subgraphs:
            arrays = [known.get(tensor, tensor.data) if tensor else None for tensor in op.inputs]
            known.update(zip(op.outputs, run(op, arrays), strict=True))
    return {tensor: replace(tensor, data=data) for tensor, data in known.items() if is_real(tensor)}


def adjusted(tensor: Tensor, producers: Producers) -> tuple[Op | None, Adjustments]:
    """The op behind the factors and terms that are the same along each run, and those."""
    op, adjustments = producers.producer(tensor), list[tuple[str, Tensor]]()
    while op is not None and op.kind in ("RESHAPE", "MUL", "ADD"):
        source = op.operands[0]
        if op.kind != "RESHAPE":
            operand, source = sorted(op.operands, key=lambda each: (each.size, each.data is None))
            is_per_run = operand.size == 1 or operand.shape == (*source.shape[:-1], 1)
            if not is_per_run or op.activation != "NONE":
                return None, ()
            adjustments.insert(0, (op.kind, operand))
        op = producers.producer(source)
    return op, adjustments


def find_packed(weights: Tensor, producers: Producers) -> Packed | None:
    """Matches DEQUANTIZE of a constant, and constant adjustments."""
    op, adjustments = adjusted(weights, producers)
    if op is None or op.kind != "DEQUANTIZE":
        return None
    return _packed(op.operands[0], weights.shape[0], adjustments)


def per_run(
    stored: Tensor, rows: int, adjustments: Adjustments
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Scales, offsets and zero points, each [rows, runs]. None if they are not all constant."""
    quantization = stored.quantization
    if quantization is None or quantization.block:
        return None
    counts = [rows, quantization.scales.size, *(each.size for _, each in adjustments)]
    runs = max(counts)
    if any(runs % count for count in counts) or (is_per_channel(stored) and quantization.axis):
        return None

    def spread(values: np.ndarray, dtype: type) -> np.ndarray:
        return np.repeat(np.ravel(values), runs // values.size).reshape(rows, -1).astype(dtype)

    scales = spread(quantization.scales, np.float32)
    offsets = np.zeros_like(scales)
    for kind, operand in adjustments:
        if operand.data is None:
            return None
        values = spread(operand.data, np.float32)
        if kind == "MUL":
            scales, offsets = scales * values, offsets * values
        else:
            offsets = offsets + values
    return scales, offsets, spread(quantization.zero_points, np.int16)


def _packed(stored: Tensor, rows: int, adjustments: Adjustments = ()) -> Packed | None:
    if stored.data is None or not (found := per_run(stored, rows, adjustments)):
        return None
    scales, offsets, zero_points = found
    codes = stored.data.reshape(*scales.shape, -1)
    limits = int(stored.data.min()), int(stored.data.max())
    return _normalized(codes, limits, zero_points, scales, offsets, stored.name)


def _normalized(
    codes: np.ndarray,
    limits: tuple[int, int],
    zero_points: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    name: str,
) -> Packed:
    """The fast kernels take only positive scales, and no zero point. `limits` are the codes'."""
    signs, scales = np.sign(scales).astype(np.int8), np.abs(scales)
    scales[scales == 0] = scales.max() or 1.0
    ends = [(limit - zero_points) * signs for limit in limits]
    least, most = np.minimum(*ends), np.maximum(*ends)
    # A zero point, or negating -8, moves codes out of their type, so such runs are shifted back.
    low, high = integer_range("int4") if codes.shape[1] > 1 else (-128, 128)
    shifts = np.maximum(most - high, 0) + np.minimum(least - low, 0)
    limits = int((least - shifts).min()), int((most - shifts).max())
    dtype = np.dtype(np.int8 if max(map(abs, limits)) <= WEIGHT_LIMIT else np.int16)
    terms = (-zero_points * signs - shifts).astype(dtype)
    codes = deferred(_each_run, codes, signs, terms, shape=codes.shape, dtype=dtype)
    return Packed(codes, limits, scales, offsets + shifts * scales, name)


def _each_run(codes: np.ndarray, factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    result = np.multiply(codes, factors[..., None], dtype=terms.dtype)
    result += terms[..., None]
    return result


def fast_weights(packed: Packed) -> Tensor | None:
    """The codes as weights of a FULLY_CONNECTED, or None if no fast kernel takes them."""
    rows, groups, length = packed.codes.shape
    codes = packed.codes.reshape(rows, -1)
    low, high = integer_range("int4")
    is_int4 = low <= packed.limits[0] and packed.limits[1] <= high
    if groups == 1:
        if codes.dtype != np.int8:
            codes = deferred(_within_limit, codes, shape=codes.shape, dtype="int8")
        quantization = symmetric(packed.scales.ravel())
    else:
        with np.errstate(over="ignore"):
            halves = np.maximum(
                packed.scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal
            )
        moved = np.abs(halves - packed.scales).max() / packed.scales.max()
        if not is_int4 or length % BLOCK_MULTIPLE or moved > SCALE_TOLERANCE:
            return None
        quantization = Quantization(halves, np.zeros(1, np.int64), block=length)
    return Tensor(codes.shape, "int4" if is_int4 else "int8", codes, quantization, packed.name)


def _within_limit(codes: np.ndarray) -> np.ndarray:
    """Without XNNPACK, the x86 kernel negates weights, and -128 overflows."""
    return np.clip(codes, -WEIGHT_LIMIT, WEIGHT_LIMIT).astype(np.int8)


def fast_product(out: Builder, op: Op, weights: Tensor, offsets: np.ndarray) -> Tensor:
    """Each run's offset multiplies the sum of that run of the input: a second, small product."""
    source, inputs = op.operands[0], (op.inputs[0], weights, *op.inputs[2:])
    if not offsets.any():
        return out.copy(op, inputs, asymmetric_quantize_inputs=True)[0]
    (product,) = out.copy(op, inputs, asymmetric_quantize_inputs=True, **NO_ACTIVATION)
    groups, width = offsets.shape[1], weights.shape[1]
    runs = out.op("RESHAPE", source, [source.size // width, groups, width // groups])
    correction = _times_offsets(out, out.op("SUM", runs, [2]), offsets, weights.name)
    correction = out.reshape(correction, product.shape)
    return out.op("ADD", product, correction, fused_activation_function=op.activation)


def _times_offsets(out: Builder, sums: Tensor, offsets: np.ndarray, name: str) -> Tensor:
    """As floats, many offsets would be a fifth of all that a product reads, so they are int8.

    That moves a weight by at most 1/254 of its row's largest offset: less than the rounding of
    the input does to the product.
    """
    if offsets.shape[1] >= FEWEST_ROUNDED_RUNS:
        floats = Tensor(offsets.shape, "float32", offsets, name=name and f"{name}_offsets")
        table = int8_weights(floats, 0)
        return out.op("FULLY_CONNECTED", sums, table, asymmetric_quantize_inputs=True)
    table = _table(out, offsets, name)
    table = out.op("DEQUANTIZE", table) if table.dtype == "float16" else table
    return out.op("FULLY_CONNECTED", sums, table)


def fast_lookup(out: Builder, op: Op) -> Tensor | None:
    """An int4 table is stored as `fast_weights` stores blocks, so that a tied product shares it."""
    rows, stored = op.operands
    # As one row of many blocks.
    packed = _packed(stored, 1) if stored.dtype == "int4" and is_per_channel(stored) else None
    if packed is None or not (fast := fast_weights(packed)):
        return None
    assert fast.data is not None and fast.quantization is not None
    grid = replace(fast.quantization, scales=fast.quantization.scales.reshape(-1, 1))
    table = replace(stored, data=fast.data.reshape(stored.shape), quantization=grid)
    values = out.op("EMBEDDING_LOOKUP", rows, table)
    if not packed.offsets.any():
        return values
    offsets = out.op("GATHER", _table(out, packed.offsets.reshape(-1, 1), stored.name), rows)
    is_half = offsets.dtype == "float16"
    return out.op("ADD", values, out.op("CAST", offsets, dtype="float32") if is_half else offsets)


def fast_rows(out: Builder, ids: Tensor, codes: Tensor, offsets: np.ndarray) -> Tensor:
    """Rows of the very weights that `fast_product` multiplies by."""
    rows = out.op("EMBEDDING_LOOKUP", ids, codes)
    if not offsets.any():
        return rows
    table = int8_weights(Tensor(offsets.shape, "float32", offsets), 0)
    runs = ids.size, offsets.shape[1]
    terms = out.reshape(out.op("EMBEDDING_LOOKUP", ids, table), (*runs, 1))
    return out.op("ADD", out.reshape(rows, (*runs, codes.shape[1] // runs[1])), terms)


def _table(out: Builder, offsets: np.ndarray, name: str) -> Tensor:
    """In float16 where that is exact."""
    with np.errstate(over="ignore"):
        halves = offsets.astype(np.float16)
    values = halves if np.array_equal(halves, offsets) else offsets.astype(np.float32)
    return out.constant(values, name=name and f"{name}_offsets")
