"""Ops with weights and a bias, and how a scale for each channel goes into their weights."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.graph.arrays import is_per_channel
from lowering.graph.builder import Builder
from lowering.graph.ir import Op, Quantization, Tensor
from lowering.graph.kinds import WEIGHTED, bias_position, channel_axis
from lowering.graph.lazy import deferred
from lowering.graph.rewriting.editor import Editor

# Weights that another op reads too are copied only up to this many elements.
LARGEST_DUPLICATE = 1 << 16
SMALLEST_WEIGHT = 1e-30


@frozen
class Layer:
    """A float convolution or FULLY_CONNECTED. Its channels are the last axis of its output."""

    op: Op

    @property
    def weights(self) -> Tensor:
        return self.op.operands[1]

    @property
    def channels(self) -> int:
        return self.op.output.shape[-1]

    @property
    def bias(self) -> np.ndarray | None:
        """None if it is known only at run time."""
        given = self.op.operands[bias_position(self.op) :]
        return given[0].data if given else np.zeros(self.channels, np.float32)

    def with_parameters(self, graph: Editor, weights: Tensor, bias: Tensor | np.ndarray) -> Tensor:
        if isinstance(bias, np.ndarray):
            bias = graph.constant(bias.astype(np.float32))
        first, _, *rest = self.op.inputs[: bias_position(self.op)]
        return graph.remake(self.op, [first, weights, *rest, bias])

    def may_copy_weights(self, graph: Editor) -> bool:
        if self.weights.size <= LARGEST_DUPLICATE:
            return True
        # A look-up holds the codes and scales of a tied table in another shape.
        tables = (op.operands[1].size for op in graph.ops_of("EMBEDDING_LOOKUP"))
        return graph.is_private(self.weights) and self.weights.size not in tables

    def scaled_weights(self, graph: Editor, scale: np.ndarray) -> Tensor | None:
        """The weights with each channel scaled, or None if they cannot be. Packed ones stay so."""
        weights, axis = self.weights, channel_axis(self.op)
        if not self.may_copy_weights(graph):
            return None
        if weights.data is not None and weights.dtype == "float32":
            along = scale.astype(np.float32).reshape(-1, *[1] * (weights.rank - 1 - axis))
            scaled = scaled_in_range(weights.data, along)
            return None if scaled is None else graph.constant(scaled, name=weights.name)
        return _scaled_while_packed(graph, weights, weights, axis, scale)


def _scaled_while_packed(
    graph: Editor, tensor: Tensor, weights: Tensor, axis: int, scale: np.ndarray
) -> Tensor | None:
    """`tensor`, a step on the way from codes to `weights`, with `scale` in its tables."""
    op = graph.producer(graph.before_reshapes(tensor))
    if op and op.kind == "DEQUANTIZE":
        packed = _rescaled(op.operands[0], weights, axis, scale)
        return packed and graph.reshape(graph.remake(op, [packed]), tensor.shape)
    if not op or op.kind not in ("MUL", "ADD") or op.activation != "NONE":
        return None
    source, table = op.operands
    if not graph.is_static(source) or table.data is None:
        return None
    if np.all(scale == scale[0]):
        scale = scale[:1]
    elif axis or table.shape != (*source.shape[:-1], 1) or table.shape[0] % scale.size:
        return None
    along = np.repeat(scale, table.size // scale.size).reshape(table.shape)
    values = scaled_in_range(np.asarray(table.data), along)
    inner = (
        source if op.kind == "MUL" else _scaled_while_packed(graph, source, weights, axis, scale)
    )
    if values is None or inner is None:
        return None
    return graph.reshape(graph.remake(op, [inner, graph.constant(values)]), tensor.shape)


def scaled_in_range(weights: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """The product, unless it overflows, or its largest element is so small that others vanish."""
    shape = np.broadcast_shapes(weights.shape, scale.shape)
    scaled = deferred(_product, weights, scale.astype(np.float32), shape=shape, dtype="float32")
    largest = max(scaled.max(), -scaled.min()) if scaled.size else 0
    fits = SMALLEST_WEIGHT <= largest < math.inf or not (weights.any() and scale.any())
    return scaled if fits else None


def _product(weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return weights * scale


def layer_of(op: Op | None) -> Layer | None:
    return Layer(op) if op and op.kind in WEIGHTED and op.output.dtype == "float32" else None


def linear_layer(op: Op | None) -> Layer | None:
    """`op` as a layer, if nothing follows its bias."""
    return layer_of(op) if op and op.activation == "NONE" else None


def as_weights(graph: Builder, matrix: Tensor, *, transposed: bool) -> Tensor | None:
    """A side of a product as [outputs, inputs], if it is one matrix known at compile time."""
    if (
        math.prod(matrix.shape[:-2]) != 1
        or matrix.dtype != "float32"
        or not graph.is_static(matrix)
    ):
        return None
    source = graph.producer(matrix)
    if transposed and source and source.kind != "DEQUANTIZE":
        return None  # it would be transposed on every run
    matrix = graph.reshape(matrix, matrix.shape[-2:])
    return graph.op("TRANSPOSE", matrix, [1, 0]) if transposed else matrix


def _rescaled(packed: Tensor, weights: Tensor, axis: int, scale: np.ndarray) -> Tensor | None:
    """The constant that `weights` is unpacked from, with `scale` in its own scales."""
    old = packed.quantization
    if packed.data is None or old is None or not np.all(scale > 0):
        return None
    scales, zero_points = np.ravel(old.scales), np.ravel(old.zero_points)
    if np.all(scale == scale[0]):
        scales, axis = scales * scale[0], old.axis
    elif packed.shape == weights.shape and (not is_per_channel(packed) or old.axis == axis):
        scales = scales * scale
    elif axis == old.axis == 0 and scales.size % scale.size == 0:
        scales = scales * np.repeat(scale, scales.size // scale.size)  # several blocks a channel
    else:
        return None
    if scaled_in_range(scales.astype(np.float32), np.ones(())) is None:
        return None
    zero_points = np.broadcast_to(zero_points, scales.size)
    return replace(packed, quantization=Quantization(scales.astype(np.float32), zero_points, axis))
