"""Each row of the table of operations against the interpreter, with XNNPACK and without."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from lowering.devices.fault_probes import fault_probes
from lowering.devices.probes import probes
from lowering.graph.arrays import CODES_IN_A_BYTE, integer_range, quantize
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Quantization
from lowering.graph.kinds import REDUCTIONS
from lowering.graph.ops import elementwise
from lowering.graph.releases import RELEASES
from lowering.graph.table import OPERATIONS
from tests.support.graphs import Sketch, assert_close, interpret

NARROW = ("int8", "uint8", "int16")
POSITIVE = ("SQRT", "RSQRT", "LOG", "POW", "RIGHT_SHIFT")
# Outputs that TFLite fixes: steps in one unit for int8 and for int16, and the zero point.
FIXED_OUTPUTS = {
    "SOFTMAX": (256, 32768, -128),
    "LOGISTIC": (256, 32768, -128),
    "TANH": (128, 32768, 0),
    "LOG_SOFTMAX": (16, None, 127),
}
ON_PLAIN_INTEGERS = ("CAST", "BITCAST", "BITWISE_XOR", "RIGHT_SHIFT", "SCATTER_ND", "WHILE")


class Typed(Sketch):
    """Makes the data of one op in one type. Narrow integers are quantized."""

    def __init__(self, kind, dtype):
        super().__init__()
        self.kind, self.dtype = kind, dtype
        self.is_quantized = dtype in NARROW and kind not in ON_PLAIN_INTEGERS
        self.is_quantized |= (kind, dtype) == ("QUANTIZE", "int32")

    def scale(self, steps, zero=0):
        zero = 0 if self.dtype == "int16" else zero + 128 * (self.dtype == "uint8")
        return Quantization(np.float32([1 / steps]), np.int64([zero]))

    def data(self, *shape, away_from_zero=False):
        values = self.random.uniform(1 if away_from_zero or self.kind in POSITIVE else 0, 3, shape)
        if self.kind not in POSITIVE and self.dtype != "uint32":
            values *= self.random.choice([-1, 1], shape)
        if self.is_quantized:
            scale = self.scale(4096 if self.dtype == "int16" else 32)
            return self.fed(quantize(values, scale, self.dtype), scale)
        if self.dtype == "bool":
            return self.fed(values > 0)
        whole = np.trunc(values * 2) if "int" in self.dtype else values
        return self.fed(
            np.abs(whole).astype(self.dtype) if self.dtype[0] == "u" else whole.astype(self.dtype)
        )

    def parameters(self, x, *shape, channels):
        weights, bias = self.normal(*shape) / 4, self.normal(channels)
        if not self.is_quantized:
            return weights, bias
        stored = "uint8" if self.dtype == "uint8" else "int8"
        scale = Quantization(np.float32([1 / 128]), np.int64([128 * (stored == "uint8")]))
        product = Quantization(x.quantization.scales / 128, np.int64([0]))
        wide = "int64" if self.dtype == "int16" else "int32"
        return (
            self.constant(quantize(weights, scale, stored), scale),
            self.constant(quantize(bias, product, wide), product),
        )

    def call(self, *operands, **options):
        row = OPERATIONS[self.kind]
        if self.is_quantized and not row.moves and "quantization" not in options:
            drafted = Sketch().ops(self.kind, *operands, **options)[0]
            if drafted.dtype == self.dtype:
                options["quantization"] = self.result_scale(operands[row.data])
        return self.ops(self.kind, *operands, **options)

    def result_scale(self, x):
        if self.kind in FIXED_OUTPUTS:
            narrow, wide, zero = FIXED_OUTPUTS[self.kind]
            return self.scale(wide if self.dtype == "int16" else narrow, zero)
        keeps = ("MAX", "MIN", "POOL", "SELECT", "RESIZE", "NEG")
        if any(word in self.kind for word in keeps):
            return x.quantization
        return self.scale(1024 if self.dtype == "int16" else 4)


def binary(s):
    """The interpreter's 8-bit DIV is wrong for the smallest numerators, so they are left out."""
    return s.call(
        s.data(2, 1, 5, away_from_zero=s.kind == "DIV"), s.data(3, 5, away_from_zero=True)
    )


def convolution(filter_shape, channels, **options):
    def build(s):
        x = s.data(2, 7, 6, 4)
        return s.call(x, *s.parameters(x, *filter_shape, channels=channels), **options)

    return build


def transposed_convolution(height, width, **options):
    def build(s):
        x = s.data(1, 3, 4, 2)
        weights, bias = s.parameters(x, 5, 3, 2, 2, channels=5)
        return s.call([1, height, width, 5], weights, x, bias, stride_h=2, stride_w=3, **options)

    return build


def fully_connected(**options):
    def build(s):
        x = s.data(2, 3, 6)
        return s.call(x, *s.parameters(x, 4, 6, channels=4), **options)

    return build


def on(shape, *operands, **options):
    return lambda s: s.call(s.data(*shape), *operands, **options)


def swap_three_times(s):
    state = [s.constant(0), s.data(2, 3), s.data(2, 3)]
    cond, body = Sketch(), Sketch()
    turn, _, _ = (cond.fed(np.zeros(tensor.shape, tensor.dtype)) for tensor in state)
    done = cond.done(cond.LESS(turn, 3))
    turn, first, second = (body.fed(np.zeros(tensor.shape, tensor.dtype)) for tensor in state)
    step = body.done(body.ADD(turn, 1), *(body.RESHAPE(x, [2, 3]) for x in (second, first)))
    return s.call(*state, cond=done, body=step)


def named_difference(s):
    inner = Sketch()
    decomposition = inner.done(inner.SUB(inner.x(2, 3), inner.x(3)))
    return s.call(s.data(2, 3), s.data(3), name="difference", decomposition=decomposition)


def widen(s):
    return s.call(s.data(3, 8 // np.dtype(s.dtype).itemsize), dtype="int64")


def codes_of(s, *shape):
    return s.random.integers(*integer_range(s.dtype), shape, np.int8, endpoint=True)


def dequantize(s):
    if s.dtype not in CODES_IN_A_BYTE:
        return s.call(s.data(3, 5))
    scales = Quantization(s.positive(3), np.zeros(3, np.int64))
    return s.call(s.constant(codes_of(s, 3, 5), scales, s.dtype))


IMAGE, CUBE = (2, 7, 6, 4), (3, 4, 5)
WINDOW = {"filter_height": 3, "filter_width": 2, "stride_h": 2}
POOLS = [on(IMAGE, **WINDOW), on(IMAGE, **WINDOW, padding="SAME", fused_activation_function="RELU")]
RESIZES = [
    on(IMAGE, [9, 15], **flag)
    for flag in ({}, {"align_corners": True}, {"half_pixel_centers": True})
]
MARGINS = [[0, 1], [2, 0], [1, 3]]


def lookup(scales):
    def build(s):
        codes = codes_of(s, 5, 12)
        grid = Quantization(s.positive(scales), np.zeros(scales, np.int64))
        return [s.EMBEDDING_LOOKUP(s.fed(np.int32([4, 0, 3])), s.constant(codes, grid, s.dtype))]

    return build


CASES = {
    **{row.kind: [on(CUBE)] for row in elementwise.UNARY},
    **{row.kind: [binary] for row in elementwise.BINARY},
    **{kind: [on((3, 2, 2), [1]), on((1, 4, 2), [0, -1], keep_dims=True)] for kind in REDUCTIONS},
    **dict.fromkeys(["ARG_MAX", "ARG_MIN"], [on(CUBE, 1), on(CUBE, [-1], dtype="int64")]),
    "TOPK_V2": [on(CUBE, 1), on((3, 7), 4)],
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D"], POOLS),
    "RESIZE_NEAREST_NEIGHBOR": RESIZES,
    # The integer kernel holds the ratio in 10 bits, so these ratios are exact there.
    "RESIZE_BILINEAR": [
        on(IMAGE, [14, 24]),
        on(IMAGE, [13, 21], align_corners=True),
        on(IMAGE, [14, 24], half_pixel_centers=True),
    ],
    "LEAKY_RELU": [on(CUBE, alpha=0.3)],
    "GELU": [on(CUBE), on(CUBE, approximate=True)],
    "ATAN2": [lambda s: s.call(s.data(3, 5), s.data(3, 5))],
    "PRELU": [lambda s: s.call(s.data(*IMAGE), s.data(4))],
    "SELECT": [lambda s: s.call(s.fed(s.normal(3, 5) > 0), s.data(3, 5), s.data(3, 5))],
    "SELECT_V2": [lambda s: s.call(s.fed(s.normal(3, 1) > 0), s.data(5), s.data(2, 1, 1))],
    "CAST": [on(CUBE, dtype=dtype) for dtype in ("float32", "int32", "bool", "float16")],
    "BITCAST": [on(CUBE, dtype="int8"), widen],
    "QUANTIZE": [
        on(CUBE, dtype="int8", quantization=Quantization(np.float32([0.03]), np.int64([5])))
    ],
    "DEQUANTIZE": [dequantize],
    "CUMSUM": [on(CUBE, 1), on(CUBE, -1, exclusive=True, reverse=True)],
    "SOFTMAX": [on(CUBE), on(CUBE, beta=0.5)],
    "LOG_SOFTMAX": [on(CUBE)],
    "BATCH_MATMUL": [
        lambda s: s.call(s.data(2, 1, 3, 4), s.data(3, 4, 5)),
        lambda s: s.call(s.data(2, 4, 3), s.data(5, 4), adj_x=True, adj_y=True),
    ],
    "FULLY_CONNECTED": [
        fully_connected(),
        fully_connected(keep_num_dims=True, fused_activation_function="RELU_N1_TO_1"),
    ],
    "CONV_2D": [
        convolution((5, 3, 2, 4), 5, padding="SAME", stride_w=2, fused_activation_function="RELU6"),
        convolution((6, 2, 2, 2), 6, dilation_h_factor=3),
    ],
    "DEPTHWISE_CONV_2D": [
        convolution((1, 3, 2, 4), 4, stride_h=2),
        convolution((1, 2, 2, 8), 8, padding="SAME", dilation_w_factor=2),
    ],
    "TRANSPOSE_CONV": [
        transposed_convolution(7, 11),
        transposed_convolution(6, 12, padding="SAME", fused_activation_function="RELU"),
    ],
    "RESHAPE": [on(CUBE, [6, -1]), on((1, 1), [])],
    "TRANSPOSE": [on(CUBE, [2, 0, 1])],
    "SLICE": [on(CUBE, [1, 0, 2], [2, -1, 1])],
    "STRIDED_SLICE": [
        on(CUBE, [0, 3, 1], [3, 0, 5], [2, -1, 3]),
        on(CUBE, [1, 0, -1], [2, 0, 0], [1, 1, -2], shrink_axis_mask=1, end_mask=6),
    ],
    "PAD": [on(CUBE, MARGINS)],
    "PADV2": [lambda s: s.call(s.data(*CUBE), MARGINS, s.data(1))],
    "MIRROR_PAD": [on(CUBE, MARGINS), on(CUBE, MARGINS, mode="SYMMETRIC")],
    "REVERSE_V2": [on(CUBE, [1]), on(CUBE, [1, 2])],
    "CONCATENATION": [lambda s: s.call(s.data(2, 3, 4), s.data(2, 1, 4), axis=-2)],
    "SPLIT": [lambda s: s.call(1, s.data(*CUBE), num_splits=2)],
    "SPLIT_V": [on(CUBE, [1, -1, 2], 2)],
    "BROADCAST_TO": [on((3, 1), [2, 3, 4])],
    "TILE": [on(CUBE, [2, 1, 3])],
    "DEPTH_TO_SPACE": [on((1, 2, 3, 8), block_size=2)],
    "SPACE_TO_DEPTH": [on((1, 4, 6, 3), block_size=2)],
    "GATHER": [
        on(CUBE, [[3, 0], [1, 1]], axis=1),
        on(CUBE, [[4, 0], [1, 1], [2, 3]], axis=2, batch_dims=1),
    ],
    "EMBEDDING_LOOKUP": [lookup(1), lookup(5)],
    "GATHER_ND": [on(CUBE, [[2, 1], [0, 3]])],
    "SCATTER_ND": [lambda s: s.call([[2], [0], [2]], s.data(3, 4), [5, 4])],
    "DYNAMIC_UPDATE_SLICE": [lambda s: s.call(s.data(*CUBE), s.data(1, 2, 3), [1, 9, 0])],
    "WHILE": [swap_three_times],
    "STABLEHLO_COMPOSITE": [named_difference],
}


def test_every_operation_has_a_case_a_release_and_a_probe():
    places = {
        "a case in tests/lowering/graph/test_table.py": CASES,
        "its first release in lowering/graph/releases.py": RELEASES,
        "a probe in lowering/devices/probes.py": {
            "WHILE",
            *(probe.op.kind for probe in (*probes(), *fault_probes())),
        },
    }
    lacks = [f"{kind} needs {at}" for kind in OPERATIONS for at in places if kind not in places[at]]
    assert not lacks, "\n".join(lacks)
    assert CASES.keys() == OPERATIONS.keys()


def test_every_operation_is_in_the_schema():
    for kind, row in OPERATIONS.items():
        assert hasattr(schema.BuiltinOperator, kind)
        assert hasattr(schema, f"{row.table}T") if row.table else not row.defaults
        assert {key for key in row.versions if isinstance(key, str)} <= row.dtypes


def compare(kind, dtype):
    for build in CASES[kind]:
        sketch = Typed(kind, dtype)
        graph = sketch.done(*build(sketch))
        assert graph.ops[-1].kind == kind
        check(graph)
        expected = evaluate(graph, sketch.feeds)
        for xnnpack in (True, False):
            actual = interpret(graph, sketch.feeds, xnnpack)
            for key, tensor in graph.outputs.items():
                assert actual[key].shape == tensor.shape
                if tensor.quantization and not OPERATIONS[kind].moves:
                    steps = 16 if dtype == "int16" else 1
                    np.testing.assert_allclose(actual[key], expected[key].astype(int), atol=steps)
                else:
                    tolerance = 2e-3 if tensor.dtype == "float16" else 1e-5
                    assert_close({key: actual[key]}, {key: expected[key]}, tolerance)


@pytest.mark.parametrize("kind", OPERATIONS)
def test_reference_agrees_with_the_interpreter_in_every_listed_type(kind):
    for dtype in sorted(OPERATIONS[kind].dtypes):
        compare(kind, dtype)
