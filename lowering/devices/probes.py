"""One-op graphs that ask a real compiler or runtime what it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.frozen import frozen_by_identity
from lowering.devices.samples import with_plain_ports
from lowering.graph.edit import part
from lowering.graph.ir import Graph, Op, Quantization, Shape, Tensor
from lowering.graph.kinds import COMPARISONS, having
from lowering.graph.operation import QUANTIZED
from lowering.graph.table import OPERATIONS, with_defaults
from lowering.graph.traits import Trait

PROBED_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "uint32", "bool")

_IMAGE = (1, 6, 8, 4)
_SQUARE = (1, 12, 12, 4)
# The others have options or a result of another type or scale, and so a probe of their own.
_PLAIN = [
    kind
    for kind in having(Trait.ELEMENTWISE, without=Trait.COMPARISON | Trait.CONVERSION)
    if kind not in ("LEAKY_RELU", "PRELU", "LOGISTIC", "TANH", "SELECT", "SELECT_V2")
]
# Ops that only other converters write, with the schema's table for their options.
_OTHER_OPS = {
    "SQUEEZE": "SqueezeOptions",
    "EXPAND_DIMS": "ExpandDimsOptions",
    "PACK": "PackOptions",
    "UNPACK": "UnpackOptions",
    "L2_NORMALIZATION": "L2NormOptions",
}


@frozen_by_identity
class Probe:
    """`label` is the op, its type, and what is special about it. `before` leads up to it."""

    label: str
    op: Op
    before: tuple[Op, ...] = ()

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.before, self.op)


def probes() -> list[Probe]:
    """Each op on each type, and then int8 ops on both sides of the usual limits."""
    found = [
        Probe(f"{op.kind} {dtype}", op) for dtype in PROBED_TYPES for op in _Maker(dtype).plain()
    ]
    return found + [Probe(f"{op.kind} int8, {note}", op) for note, op in _Maker("int8").edges()]


def probe_graph(batch: Sequence[Probe]) -> Graph:
    """The probes side by side. They share no computed tensor, so each is judged alone."""
    ops = [op for probe in batch for op in probe.ops]
    return with_plain_ports(part(ops, (tensor for probe in batch for tensor in probe.op.outputs)))


def _scaled(scale: float, zero_point: int) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))


class _Maker:
    """Makes ops on one type. An operand given as a tuple is a shape, and as a list a constant."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.zero = 128 if dtype == "uint8" else 0

    def data(self, shape: Shape, scale: float = 1 / 16, offset: int = 0) -> Tensor:
        quantization = _scaled(scale, self.zero + offset) if self.dtype in QUANTIZED else None
        return Tensor(shape, self.dtype, quantization=quantization)

    def constant(self, shape: Shape) -> Tensor:
        return replace(self.data(shape), data=np.full(shape, self.zero + 1, self.dtype))

    def weights(self, shape: Shape) -> Tensor:
        return (_Maker("int8") if self.dtype == "int16" else self).constant(shape)

    def bias(self, size: int) -> Tensor:
        if self.dtype not in QUANTIZED:
            return self.constant((size,))
        dtype = "int64" if self.dtype == "int16" else "int32"
        return Tensor((size,), dtype, np.full(size, 200, dtype), _scaled(1 / 256, 0))

    def operand(self, value: Tensor | Shape | list | int) -> Tensor:
        if isinstance(value, list | int):
            return Tensor(np.shape(value), "int32", np.array(value, np.int32))
        return self.data(value) if isinstance(value, tuple) else value

    def op(self, kind: str, inputs: list, *outputs: Tensor | Shape, **options: Any) -> Op:
        operands, results = (tuple(map(self.operand, side)) for side in (inputs, outputs))
        foreign = {"version": 1, "table": _OTHER_OPS[kind]} if kind in _OTHER_OPS else None
        return with_defaults(Op(kind, operands, results, options, foreign=foreign))

    def plain(self) -> Iterator[Op]:
        yield from self.elementwise()
        yield from self.movement()
        yield from self.reductions()
        yield from self.windows()

    def elementwise(self) -> Iterator[Op]:
        op, x = self.op, _IMAGE
        steps = 32768 if self.dtype == "int16" else 256
        lowest = 0 if self.dtype == "int16" else -128
        yield from (op(kind, [x] if OPERATIONS[kind].arity == 1 else [x, x], x) for kind in _PLAIN)
        yield from (op(kind, [x, x], Tensor(x, "bool")) for kind in COMPARISONS)
        yield from (op(kind, [Tensor(x, "bool"), x, x], x) for kind in ("SELECT", "SELECT_V2"))
        yield op("LEAKY_RELU", [x], x, alpha=0.25)
        yield op("PRELU", [x, self.constant((1, 1, 4))], x)
        yield op("LOGISTIC", [x], self.data(x, 1 / steps, lowest))
        yield op("SOFTMAX", [x], self.data(x, 1 / steps, lowest), beta=1.0)
        yield op("LOG_SOFTMAX", [x], self.data(x, 1 / 16, 127))
        yield op("TANH", [x], self.data(x, 1 / (32768 if self.dtype == "int16" else 128)))
        yield op("L2_NORMALIZATION", [x], self.data(x, 1 / 128))
        yield op("CAST", [x], Tensor(x, "int16" if self.dtype == "int32" else "int32"))
        if self.dtype != "bool":
            yield op("BITCAST", [x], Tensor(x, self.dtype.replace("float", "int")))
        yield op("QUANTIZE", [x], _Maker("int8").data(x, 1 / 8))
        yield op("DEQUANTIZE", [x], Tensor(x, "float32"))

    def movement(self) -> Iterator[Op]:
        op, x, half = self.op, _IMAGE, (1, 6, 4, 4)
        margins, padded = [[0, 0], [1, 1], [1, 1], [0, 0]], (1, 8, 10, 4)
        yield op("RESHAPE", [x, [6, 32]], (6, 32))
        yield op("SQUEEZE", [x], x[1:], squeeze_dims=[0])
        yield op("EXPAND_DIMS", [x[1:], [0]], x)
        yield op("TRANSPOSE", [x, [0, 2, 1, 3]], (1, 8, 6, 4))
        yield op("REVERSE_V2", [x, [2]], x)
        yield op("SLICE", [x, [0, 0, 2, 0], list(half)], half)
        yield op("STRIDED_SLICE", [x, [0, 0, 0, 0], list(x), [1, 1, 2, 1]], half)
        yield op("SPLIT", [2, x], half, half, num_splits=2)
        yield op("SPLIT_V", [x, [4, 4], [2]], half, half, num_splits=2)
        yield op("CONCATENATION", [half, half], x, axis=2)
        yield op("PACK", [(6, 4), (6, 4)], (2, 6, 4), values_count=2, axis=0)
        yield op("UNPACK", [(2, 6, 4)], (6, 4), (6, 4), num=2, axis=0)
        yield op("PAD", [x, margins], padded)
        yield op("PADV2", [x, margins, self.constant(())], padded)
        yield op("MIRROR_PAD", [x, margins], padded, mode="REFLECT")
        yield op("TILE", [half, [1, 1, 2, 1]], x)
        yield op("BROADCAST_TO", [(1, 1, 8, 4), list(x)], x)
        yield op("GATHER", [(6, 4), Tensor((3,), "int32")], (3, 4), axis=0)
        if self.dtype == "float32":
            table = _Maker("int8").constant((6, 4))
            yield op("EMBEDDING_LOOKUP", [Tensor((3,), "int32"), table], (3, 4))
        yield op("GATHER_ND", [(6, 4), Tensor((3, 1), "int32")], (3, 4))
        yield op("SCATTER_ND", [[[4], [0], [2]], (3, 4), [6, 4]], (6, 4))
        yield op("DYNAMIC_UPDATE_SLICE", [(6, 4), (1, 4), Tensor((2,), "int32")], (6, 4))
        yield op("SPACE_TO_DEPTH", [x], (1, 3, 4, 16), block_size=2)
        yield op("DEPTH_TO_SPACE", [x], (1, 12, 16, 1), block_size=2)
        yield from (self.resize(kind, 2) for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"))

    def reductions(self) -> Iterator[Op]:
        for kind in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
            yield self.reduce(kind, _IMAGE, [1, 2])
        yield from (self.reduce(kind, _IMAGE, [3]) for kind in ("REDUCE_ANY", "REDUCE_ALL"))
        yield from (self.arg_reduce(kind, _IMAGE, 3) for kind in ("ARG_MAX", "ARG_MIN"))
        yield self.op("TOPK_V2", [(6, 8), [3]], (6, 3), Tensor((6, 3), "int32"))
        yield self.op("CUMSUM", [_IMAGE, 3], _IMAGE)

    def windows(self) -> Iterator[Op]:
        yield from (self.pool(kind, 2, 2) for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"))
        yield from (self.conv(kind, 1) for kind in ("CONV_2D", "DEPTHWISE_CONV_2D"))
        yield self.transpose_conv(2)
        yield self.op("FULLY_CONNECTED", [(6, 4), self.weights((5, 4)), self.bias(5)], (6, 5))
        yield self.op("BATCH_MATMUL", [(2, 6, 4), (2, 4, 5)], (2, 6, 5))

    def edges(self) -> Iterator[tuple[str, Op]]:
        op, x = self.op, _IMAGE
        for stride in (3, 4):
            for padding in ("SAME", "VALID"):
                note = f"stride {stride}, {padding}"
                yield note, self.conv("CONV_2D", stride, padding)
                yield note, self.conv("DEPTHWISE_CONV_2D", stride, padding)
                yield note, self.pool("MAX_POOL_2D", 3, stride, padding)
                yield note, self.pool("AVERAGE_POOL_2D", 3, stride, padding)
            yield f"stride {stride}", self.transpose_conv(stride)
        yield "stride 5, SAME", self.conv("CONV_2D", 5)
        yield "stride 5, SAME", self.pool("MAX_POOL_2D", 3, 5, "SAME")
        for side in (8, 9):
            yield f"{side}x{side}, SAME", self.pool("AVERAGE_POOL_2D", side, 1, "SAME")
        for factor in (3, 8, 16):
            yield f"by {factor}", self.resize("RESIZE_BILINEAR", factor)
            yield f"by {factor}", self.resize("RESIZE_NEAREST_NEIGHBOR", factor)
        yield "by 4, half-pixel", self.resize("RESIZE_BILINEAR", 4, half_pixel_centers=True)
        for shape, axes in ((x, [3]), ((6, 8), [1]), ((2, 6, 8, 4), [1, 2]), ((2, 5000), [1])):
            yield f"{shape} over {axes}", self.reduce("MEAN", shape, axes)
            yield f"{shape} over {axes}", self.reduce("SUM", shape, axes)
        for shape, axis in (((6, 127), 1), ((6, 128), 1), ((6, 8), 0)):
            yield f"{shape} over {axis}", self.arg_reduce("ARG_MAX", shape, axis)
        for axis in (0, 1, 3):
            yield f"axis {axis}", op("REVERSE_V2", [(2, 6, 8, 4), [axis]], (2, 6, 8, 4))
        conv, open_bias = self.conv("CONV_2D", 1), replace(self.bias(4), data=None)
        yield "run-time bias", replace(conv, inputs=(*conv.inputs[:2], open_bias))
        yield "run-time weights", op("FULLY_CONNECTED", [(6, 4), (5, 4), self.bias(5)], (6, 5))
        yield "two scales", op("MAXIMUM", [x, self.data(x, 1 / 8)], x)
        yield "rank 5", op("ADD", [(2, 3, 4, 5, 6), (2, 1, 4, 1, 6)], (2, 3, 4, 5, 6))
        yield "axis 1", op("GATHER", [(6, 4), Tensor((3,), "int32")], (6, 3), axis=1)
        yield "run-time offset", op("SLICE", [(6, 4), Tensor((2,), "int32"), [2, 2]], (2, 2))
        yield "depth stride", op("STRIDED_SLICE", [(6, 4), [0, 0], [6, 4], [1, 2]], (6, 2))
        for kind, operands in (("RESHAPE", [[4, 6]]), ("TRANSPOSE", [[1, 0]])):
            yield "no scale", op(kind, [Tensor((6, 4), "int8"), *operands], Tensor((4, 6), "int8"))
        nibbles = replace(self.constant((5, 4)), dtype="int4")
        yield "from int4", op("DEQUANTIZE", [nibbles], Tensor((5, 4), "float32"))
        yield "int4 weights", op("FULLY_CONNECTED", [(6, 4), nibbles, self.bias(5)], (6, 5))
        yield "a scalar", op("MUL", [x, ()], x)
        yield "a constant scalar", op("MUL", [x, self.constant(())], x)
        yield "two index axes", op("SCATTER_ND", [[[0, 1], [2, 3]], (2,), [6, 4]], (6, 4))
        yield "a long axis", op("TRANSPOSE", [(70000, 2), [1, 0]], (2, 70000))
        resizable = [replace(self.data(x), signature=(1, -1, 8, 4)) for _ in range(2)]
        yield "resizable height", op("RELU", resizable[:1], resizable[1])

    def reduce(self, kind: str, shape: Shape, axes: list[int]) -> Op:
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
        return self.op(kind, [shape, axes], kept, keep_dims=True)

    def arg_reduce(self, kind: str, shape: Shape, axis: int) -> Op:
        positions = Tensor(shape[:axis] + shape[axis + 1 :], "int32")
        return self.op(kind, [shape, [axis]], positions, output_type="INT32")

    def resize(self, kind: str, factor: int, **options: bool) -> Op:
        size = [3 * factor, 2 * factor]
        return self.op(kind, [(1, 3, 2, 4), size], (1, *size, 4), **options)

    def pool(self, kind: str, side: int, stride: int, padding: str = "VALID") -> Op:
        result, options = _window(side, stride, padding)
        return self.op(kind, [_SQUARE], result, filter_height=side, filter_width=side, **options)

    def conv(self, kind: str, stride: int, padding: str = "SAME") -> Op:
        result, options = _window(3, stride, padding)
        options |= {"dilation_h_factor": 1, "dilation_w_factor": 1}
        if kind == "DEPTHWISE_CONV_2D":
            options["depth_multiplier"] = 1
        weights = self.weights((4 if kind == "CONV_2D" else 1, 3, 3, 4))
        return self.op(kind, [_SQUARE, weights, self.bias(4)], result, **options)

    def transpose_conv(self, stride: int) -> Op:
        small, options = _window(3, stride, "SAME")
        inputs = [list(_SQUARE), self.weights((4, 3, 3, 4)), small, self.bias(4)]
        return self.op("TRANSPOSE_CONV", inputs, _SQUARE, **options)


def _window(side: int, stride: int, padding: str) -> tuple[Shape, dict[str, Any]]:
    """The shape that a window leaves of the square image, and its options."""
    extent = (_SQUARE[1] - (1 if padding == "SAME" else side)) // stride + 1
    return (1, extent, extent, 4), {"padding": padding, "stride_h": stride, "stride_w": stride}
