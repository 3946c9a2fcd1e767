"""Small graphs on both sides of each pattern that some runtime takes, and then gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lowering.devices.probes import Probe
from lowering.devices.rewrites.composites import norm
from lowering.graph.builder import Builder
from lowering.graph.ir import Quantization, Shape, Tensor

_BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
_POOL: dict[str, Any] = {
    "filter_height": 3,
    "filter_width": 3,
    "stride_h": 2,
    "stride_w": 2,
    "padding": "VALID",
}

Cases = Iterator[tuple[str, Tensor]]


def fault_probes() -> list[Probe]:
    out = _Sketch()
    families: list[Callable[[_Sketch], Cases]] = [
        _constants,
        _axes,
        _layers,
        _packed,
        _positions,
        _composites,
    ]
    found = []
    for note, result in (case for family in families for case in family(out)):
        *before, last = out.finish({}, {"y": result}).ops
        found.append(Probe(f"{last.kind} {result.dtype}, {note}", last, tuple(before)))
    return found


class _Sketch(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._random = np.random.default_rng(0)

    def x(self, *shape: int, dtype: str = "float32") -> Tensor:
        return self.input(shape, dtype)

    def table(self, *shape: int) -> np.ndarray:
        return self._random.normal(size=shape).astype(np.float32)

    def codes(self, shape: Shape, dtype: str, scales: Shape, block: int = 0) -> Tensor:
        steps = self._random.integers(1, 9, scales).astype(np.float32) / 16
        grid = Quantization(steps, np.zeros(scales, np.int64), block=block)
        return self.constant(self._random.integers(-2, 2, shape, np.int8), grid, dtype)


def _constants(s: _Sketch) -> Cases:
    shapes: list[tuple[Shape, Shape]] = [
        *(((9,), (9,)), ((9, 5), (5,)), ((9, 5), (9, 1)), ((9, 3, 5), (3, 5))),
        *(((9, 3, 5), (9, 1, 5)), ((2, 9, 3, 5), (2, 9, 1, 5)), ((1, 1, 1, 5), (2, 3, 4, 5))),
        ((4, 6), (1, 1, 6)),
    ]
    for computed, constant in shapes:
        yield (
            f"{computed} by a constant {constant}",
            s.op("MUL", s.x(*computed), s.table(*constant)),
        )
    for shape in (6,), (1, 6):
        steps = np.arange(6, dtype=np.int32).reshape(shape)
        yield f"(4, 6) and a constant {shape}", s.op("ADD", s.x(4, 6, dtype="int32"), steps)
    for number in 1 << 24, (1 << 24) + 1:
        yield f"and {number}", s.op("ADD", s.x(7, dtype="int32"), number)
    yield "by a reshaped scalar", s.op("MUL", s.reshape(s.x(1), ()), s.x(7))
    for shape in (6,), (1, 6):
        mask = s.op("GREATER", s.x(*shape), 0.0)
        yield f"(4, 6) under a mask {shape}", s.op("SELECT_V2", mask, s.x(4, 6), -3.0)
    mask = s.op("GREATER", s.x(1, 1, 4, 1), 0.0)
    yield "of a broadcast row", s.op("SELECT_V2", mask, s.x(1, 1, 1, 6), s.x(1, 1, 4, 6))


def _axes(s: _Sketch) -> Cases:
    shape: Shape
    for shape, axis in ((7,), 0), ((5, 7), 0), ((5, 7), 1), ((2, 3, 5, 7), 0):
        yield f"{shape} over {axis}", s.op("CUMSUM", s.x(*shape), axis)
    for option in "exclusive", "reverse":
        chosen: dict[str, Any] = {option: True}
        yield option, s.op("CUMSUM", s.x(1, 1, 5, 7), 3, **chosen)
    for shape, axis in ((8, 301), 1), ((8, 300), 1), ((8, 9, 1), 1):
        yield f"{shape} over {axis}", s.op("ARG_MAX", s.x(*shape), axis)
    for shape, axis in ((8, 4000), 1), ((8, 1024), 1), ((301, 8), 0), ((256, 8), 0):
        yield (
            f"ties, {shape} over {axis}",
            s.op("ARG_MAX", s.op("FLOOR", s.op("MINIMUM", s.x(*shape), 1.0)), axis),
        )
    for shape in (4, 6), (4, 8):
        yield f"{shape} along its depth", s.op("REVERSE_V2", s.x(*shape), [1])
    yield "of a vector", s.op("SOFTMAX", s.x(6))
    yield "beta 0.5", s.op("SOFTMAX", s.x(4, 6), beta=0.5)
    yield "rank 3", s.op("PAD", s.x(3, 4, 6), [[0, 0], [1, 2], [2, 1]])
    yield "rank 3", s.op("MIRROR_PAD", s.x(3, 4, 6), [[0, 0], [1, 1], [1, 1]], mode="REFLECT")
    yield "rank 2", s.op("MIRROR_PAD", s.x(4, 6), [[1, 1], [1, 1]], mode="REFLECT")
    yield "backwards", s.op("STRIDED_SLICE", s.x(4, 6), [3, 5], [0, 0], [-1, -1])
    yield "rank 5", s.op("TRANSPOSE", s.x(2, 3, 4, 5, 6), [0, 3, 1, 4, 2])
    yield "rank 6", s.op("TRANSPOSE", s.x(2, 3, 2, 3, 2, 3), [0, 3, 1, 4, 2, 5])
    yield "rank 5", s.op("ADD", s.x(2, 3, 4, 5, 6), s.x(2, 1, 4, 1, 6))
    halves = s.ops("SPLIT", 1, s.x(6, 2), num_splits=2)
    yield "of a split, swapped", s.op("CONCATENATION", *halves[::-1], axis=1)
    picked = s.op("GATHER", s.table(6, 4).astype(np.float16), s.x(3, dtype="int32"))
    yield "of rows of halves", s.op("CAST", picked, dtype="float32")
    yield "a matrix of indices", s.op("GATHER", s.x(5, 6), s.x(2, 3, dtype="int32"))


def _layers(s: _Sketch) -> Cases:
    for kind in "AVERAGE_POOL_2D", "MAX_POOL_2D":
        yield "of a PAD", s.op(kind, s.op("PAD", s.x(1, 11, 9, 4), _BORDER), **_POOL)
    for kind, value in ("PAD", ()), ("PADV2", (0.5,)):
        padded = s.op(kind, s.x(1, 11, 9, 4), _BORDER, *value)
        taps = s.table(3, 3, 3, 4), s.table(3)
        yield f"of a {kind}", s.op("CONV_2D", padded, *taps, padding="VALID")
    yield "run-time bias", s.op("CONV_2D", s.x(1, 5, 5, 4), s.table(3, 3, 3, 4), s.x(3))
    yield "a broadcast batch", s.op("BATCH_MATMUL", s.x(2, 3, 4, 5), s.x(1, 3, 5, 6))
    yield "two groups", s.op("CONV_2D", s.x(1, 5, 5, 8), s.table(8, 3, 3, 4), s.table(8))
    dense = {
        "run-time weights": (s.x(2, 8), s.x(5, 8)),
        "run-time weights and a bias": (s.x(2, 8), s.x(5, 8), s.table(5)),
        "run-time bias": (s.x(2, 8), s.table(5, 8), s.x(5)),
        "run-time weights and run-time bias": (s.x(2, 8), s.x(5, 8), s.x(5)),
        "of a constant": (s.table(2, 8), s.x(5, 8)),
        "of a vector": (s.x(16), s.table(5, 8), s.table(5)),
    }
    yield from ((note, s.op("FULLY_CONNECTED", *operands)) for note, operands in dense.items())
    x = s.x(14, 36)
    mean, squares = (s.op("MEAN", t, [1], keep_dims=True) for t in (x, s.op("MUL", x, x)))
    variance = s.op("ADD", s.op("SUB", squares, s.op("MUL", mean, mean)), 1e-5)
    yield "a norm in one pass", s.op("MUL", s.op("SUB", x, mean), s.op("RSQRT", variance))


def _packed(s: _Sketch) -> Cases:
    for dtype in "int8", "int4", "int2":
        for note, scales in ("one scale", (1,)), ("a scale a row", (12,)):
            for shape in (12, 64), (12, 1, 1, 64):
                widened = s.op("DEQUANTIZE", s.codes(shape, dtype, scales))
                yield f"and {dtype}{shape}, {note}", s.op("ADD", s.x(*shape), widened)
        table = s.codes((12, 64), dtype, (12,))
        yield f"{dtype}, a scale a row", s.op("EMBEDDING_LOOKUP", s.x(3, dtype="int32"), table)
    table = s.codes((12, 64), "int4", (12, 2), block=32)
    yield "int4 blocks", s.op("EMBEDDING_LOOKUP", s.x(3, dtype="int32"), table)
    weights = {
        "int8 weights": s.codes((12, 64), "int8", (12,)),
        "int4 weights": s.codes((12, 64), "int4", (12,)),
        "int4 blocks": s.codes((12, 64), "int4", (12, 2), block=32),
        "f16 weights": s.op("DEQUANTIZE", s.table(12, 64).astype(np.float16)),
    }
    for note, matrix in weights.items():
        yield note, s.op("FULLY_CONNECTED", s.x(2, 64), matrix, s.table(12))
    taps = s.codes((12, 3, 3, 8), "int8", (12,))
    yield "int8 weights", s.op("CONV_2D", s.x(1, 5, 5, 8), taps, s.table(12))
    grid = Quantization(np.array([1 / 16], np.float32), np.zeros(1, np.int64))
    for stride in 1, 2:
        image, taps = s.input((1, 6, 6, 8), "int8", "", grid), s.codes((4, 1, 1, 8), "int8", (1,))
        assert taps.quantization is not None
        steps = Quantization(taps.quantization.scales * grid.scales, grid.zero_points)
        operands = image, taps, s.constant(np.zeros(4, np.int32), steps)
        result = s.op("CONV_2D", *operands, quantization=grid, stride_h=stride, stride_w=stride)
        yield f"1x1, stride {stride}", result


def _positions(s: _Sketch) -> Cases:
    for whole, part in ((6,), (2,)), ((2, 6, 1, 5), (2, 1, 1, 5)):
        room = np.minimum(np.subtract(whole, part), 1).astype(np.int32)
        starts = s.op("MUL", s.x(len(whole), dtype="int32"), room)
        yield f"{part} into {whole}", s.op("DYNAMIC_UPDATE_SLICE", s.x(*whole), s.x(*part), starts)
    yield (
        "of a quantized table",
        s.op("DEQUANTIZE", s.op("GATHER", s.codes((6, 4), "int8", (1,)), s.x(3, dtype="int32"))),
    )
    yield "a position", s.op("PAD", s.x(1, dtype="int32"), [[0, 1]])
    for source, target in ("uint8", "float32"), ("int32", "float32"), ("float16", "float32"):
        yield f"from {source}", s.op("CAST", s.x(6, 4, dtype=source), dtype=target)
    for source, target in ("int8", "float32"), ("int8", "int32"), ("uint8", "int32"):
        yield f"from {source}", s.op("CAST", s.x(6, 4, dtype=source), dtype=target)
    for target in "uint8", "int8", "float16":
        yield "from float32", s.op("CAST", s.op("ABS", s.x(6, 4)), dtype=target)
    bits = s.op("BITCAST", s.x(7, dtype="int32"), dtype="uint32")
    shifted = s.op("BITCAST", s.op("RIGHT_SHIFT", bits, np.uint32(1)), dtype="int32")
    yield "of an unsigned shift", s.op("MINIMUM", shifted, 15)


def _composites(s: _Sketch) -> Cases:
    yield "RMS norm", norm(s, s.x(1, 1, 5, 12), [s.table(12)], {"epsilon": 1e-5})
    for groups in 1, 3:
        attributes = {"epsilon": 1e-5, "num_groups": groups}
        parameters = [s.table(12), s.table(12)]
        yield f"group norm of {groups}", norm(s, s.x(1, 1, 5, 12), parameters, attributes)
