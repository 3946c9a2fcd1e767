import math
from collections import Counter

import numpy as np
import pytest

from lowering.devices.fit import fit
from lowering.devices.rewrites.composites import norm
from lowering.devices.rewrites.driver import rewrite
from lowering.devices.rewrites.rules import RULES, Rule
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Quantization
from tests.support.devices import chain, grid, profile_file, targets
from tests.support.graphs import Sketch, assert_close, interpret, kinds
from tests.support.random_graphs import RandomSketch


def q(s, *shape):
    return s.fed(s.random.integers(-128, 128, shape, np.int8), grid(0.05, 3))


def quantized_conv(s, depth, side=3, **options):
    scales = s.positive(6) / 200
    taps = s.constant(s.random.integers(-127, 128, (6, side, side, depth), np.int8), grid(scales))
    bias = s.constant(s.random.integers(-99, 99, 6, np.int32), grid(scales * np.float32(0.05)))
    return s.CONV_2D(q(s, 1, 9, 10, 4), taps, bias, quantization=grid(0.2, -5), **options)


def quantized_weights(s, *shape):
    return s.constant(s.random.integers(-127, 128, shape, np.int8), grid(0.01))


def ints(s, limit, *shape):
    return s.fed(s.random.integers(0, limit, shape, np.int32))


def appended(s, rows):
    starts = s.PAD(s.fed(np.array([4], np.int32)), [[0, 1]])
    return s.DYNAMIC_UPDATE_SLICE(s.x(9, 5), s.x(rows, 5), starts)


def codes(s, dtype, block=0):
    scales = s.positive(*((6, 2) if block else (6,))).astype(np.float16).astype(np.float32)
    steps = Quantization(scales, np.zeros(scales.shape, np.int64), block=block)
    return s.constant(s.random.integers(-2, 2, (6, 64), np.int8), steps, dtype)


RANK_5 = (2, 3, 4, 5, 6)
CASES = {
    "fused activation": (
        "edgetpu",
        lambda s: s.MAX_POOL_2D(
            q(s, 1, 4, 6, 2),
            filter_width=2,
            fused_activation_function="RELU",
            quantization=grid(0.05, 3),
        ),
        "MAX_POOL_2D RELU",
    ),
    "fused and then no RELU6": (
        "mediatek",
        lambda s: s.TRANSPOSE_CONV(
            [1, 4, 5, 3],
            9 * s.normal(3, 2, 2, 2),
            s.x(1, 3, 4, 2),
            s.normal(3),
            fused_activation_function="RELU6",
        ),
        "TRANSPOSE_CONV MAXIMUM MINIMUM",
    ),
    "tanh GELU": ("nnapi@27", lambda s: s.GELU(s.x(5, 7), approximate=True), "MUL ADD LOGISTIC"),
    "erf GELU": ("mediatek", lambda s: s.GELU(s.x(5, 7)), "MUL ADD LOGISTIC"),
    "log softmax": ("gpu", lambda s: s.LOG_SOFTMAX(s.x(5, 7)), "REDUCE_MAX SUB EXP SUM LOG"),
    "softmax with a beta": (
        "gpu",
        lambda s: s.SOFTMAX(s.x(5, 7), beta=0.7),
        "REDUCE_MAX SUB MUL SOFTMAX",
    ),
    "crossed batches": (
        "nnapi",
        lambda s: s.BATCH_MATMUL(s.x(3, 1, 5, 7), s.x(2, 7, 4)),
        "TRANSPOSE RESHAPE SLICE FULLY_CONNECTED CONCATENATION",
    ),
    "square": ("nnapi", lambda s: s.SQUARE(s.x(5, 7)), "MUL"),
    "negation": ("mediatek", lambda s: s.NEG(s.x(5, 7)), "MUL"),
    "int8 leaky": (
        "edgetpu",
        lambda s: s.LEAKY_RELU(q(s, 5, 7), alpha=0.1, quantization=grid(0.04, -9)),
        "PRELU",
    ),
    "select": (
        "nnapi",
        lambda s: s.SELECT_V2(s.LESS(s.x(5, 7), 0.0), s.x(7), 2.0),
        "LESS SELECT TILE RESHAPE",
    ),
    "matmul": ("nnapi", lambda s: s.BATCH_MATMUL(s.x(5, 7), s.normal(7, 3)), "FULLY_CONNECTED"),
    "batches": (
        "nnapi",
        lambda s: s.BATCH_MATMUL(s.x(2, 3, 7, 5), s.x(2, 3, 4, 7), adj_x=True, adj_y=True),
        "TRANSPOSE RESHAPE SLICE FULLY_CONNECTED CONCATENATION",
    ),
    "one left matrix": (
        "nnapi",
        lambda s: s.BATCH_MATMUL(s.x(5, 7), s.normal(3, 7, 4)),
        "RESHAPE FULLY_CONNECTED CONCATENATION",
    ),
    "int8 matmul as a convolution": (
        "edgetpu",
        lambda s: s.BATCH_MATMUL(q(s, 5, 7), quantized_weights(s, 7, 3), quantization=grid(0.2)),
        "RESHAPE CONV_2D",
    ),
    "no bias, kept axes": (
        "nnapi@29",
        lambda s: s.FULLY_CONNECTED(s.x(2, 5, 7), s.normal(3, 7), keep_num_dims=True),
        "FULLY_CONNECTED RESHAPE",
    ),
    "groups": (
        "nnapi",
        lambda s: s.CONV_2D(s.x(1, 6, 7, 6), s.normal(9, 3, 2, 2), s.normal(9), padding="SAME"),
        "SLICE CONV_2D CONCATENATION",
    ),
    "int8 groups": ("edgetpu", lambda s: quantized_conv(s, 2), "SLICE CONV_2D CONCATENATION"),
    "long stride": (
        "ethos-u55",
        lambda s: quantized_conv(s, 4, padding="SAME", stride_h=4, stride_w=4),
        "PAD CONV_2D",
    ),
    "split": ("mediatek", lambda s: s.ops("SPLIT_V", s.x(5, 7), [2, 5], -1), "SLICE"),
    "mean of channels": (
        "ethos-u85",
        lambda s: s.MEAN(q(s, 1, 4, 5, 6), [3], quantization=grid(0.03)),
        "RESHAPE MEAN",
    ),
    "stride of channels": (
        "ethos-u55",
        lambda s: s.STRIDED_SLICE(q(s, 5, 8), [0, 1], [5, 8], [1, 2]),
        "RESHAPE STRIDED_SLICE",
    ),
    "constant rows": ("gpu", lambda s: s.MUL(s.x(9, 3, 5), s.normal(9, 1, 5)), "RESHAPE MUL"),
    "scalar": ("gpu", lambda s: s.MUL(s.reshape(s.x(1), ()), s.x(7)), "MUL"),
    "short mask": (
        "gpu",
        lambda s: s.SELECT_V2(s.LESS(s.x(6), 0.0), s.x(4, 6), -3.0),
        "LESS RESHAPE SELECT_V2",
    ),
    "short choice": (
        "gpu",
        lambda s: s.SELECT_V2(s.LESS(s.x(4, 6), 0.0), s.x(1, 6), s.x(4, 6)),
        "LESS TILE SELECT_V2",
    ),
    "flat input": (
        "gpu",
        lambda s: s.FULLY_CONNECTED(s.x(16), s.normal(5, 8), s.normal(5)),
        "RESHAPE FULLY_CONNECTED",
    ),
    "padded pool": (
        "gpu",
        lambda s: s.AVERAGE_POOL_2D(
            s.PAD(s.x(2, 5, 4, 3), [[0, 0], [1, 2], [2, 1], [0, 0]]), filter_width=3
        ),
        "RESHAPE PAD AVERAGE_POOL_2D",
    ),
    "large integer": ("gpu", lambda s: s.ADD(ints(s, 9, 2, 20), 1013904223), "RESHAPE ADD"),
    "cache": ("gpu", lambda s: appended(s, 1), "MUL RESHAPE DYNAMIC_UPDATE_SLICE"),
    "several rows": (
        "qualcomm",
        lambda s: appended(s, 3),
        "RESHAPE MAXIMUM MINIMUM SUB EQUAL GATHER SELECT_V2",
    ),
    "one row": ("openvino", lambda s: appended(s, 1), "RESHAPE MAXIMUM MINIMUM EQUAL SELECT_V2"),
    "matrix of indices": ("gpu", lambda s: s.GATHER(s.x(5, 6), ints(s, 5, 2, 3)), "RESHAPE GATHER"),
    "scatter": (
        "micro",
        lambda s: s.SCATTER_ND(ints(s, 4, 9, 1), s.x(9, 3), [5, 3]),
        "RESHAPE EQUAL SELECT_V2 SUM",
    ),
    "counts": (
        "gpu",
        lambda s: s.SCATTER_ND(ints(s, 4, 9, 1), ints(s, 99, 9), [5]),
        "RESHAPE EQUAL CAST MUL SUM",
    ),
    "ties": (
        "gpu",
        lambda s: s.ARG_MAX(s.fed(-np.rint(4 * s.positive(3, 301))), 1),
        "RESHAPE REDUCE_MAX EQUAL CAST MUL SUB",
    ),
    "integer pad": (
        "qualcomm",
        lambda s: s.PADV2(ints(s, 9, 2, 3), [[1, 0], [2, 1]], 7),
        "CONCATENATION",
    ),
    "backward scan": (
        "qualcomm",
        lambda s: s.CUMSUM(s.x(4, 6), 1, reverse=True, exclusive=True),
        "REVERSE_V2 CUMSUM SLICE PAD",
    ),
    "tile": ("micro", lambda s: s.TILE(s.x(2, 3, 4), [2, 1, 3]), "RESHAPE BROADCAST_TO"),
    "six axes": (
        "micro",
        lambda s: s.TRANSPOSE(s.x(2, 3, 2, 4, 2, 3), [3, 0, 5, 1, 4, 2]),
        "RESHAPE TRANSPOSE",
    ),
    "unsigned shift": (
        "gpu",
        lambda s: s.BITCAST(
            s.RIGHT_SHIFT(s.BITCAST(s.fed(s.normal(9).view("i4")), dtype="uint32"), np.uint32(12)),
            dtype="int32",
        ),
        "RIGHT_SHIFT FLOOR_MOD",
    ),
    "packed, with a bias": (
        "gpu",
        lambda s: s.FULLY_CONNECTED(s.x(2, 64), s.DEQUANTIZE(codes(s, "int8")), s.normal(6)),
        "DEQUANTIZE RESHAPE FULLY_CONNECTED ADD",
    ),
    "blocks": (
        "qualcomm",
        lambda s: s.FULLY_CONNECTED(s.x(2, 64), codes(s, "int4", block=32), s.normal(6)),
        "DEQUANTIZE MUL RESHAPE FULLY_CONNECTED",
    ),
    "two bits": ("micro", lambda s: s.DEQUANTIZE(codes(s, "int2")), "DEQUANTIZE MUL"),
    "halves": (
        "micro",
        lambda s: s.ADD(s.x(3, 4), s.DEQUANTIZE(s.normal(3, 4).astype(np.float16))),
        "ADD",
    ),
    "packed rows": (
        "qualcomm",
        lambda s: s.EMBEDDING_LOOKUP(ints(s, 6, 3), codes(s, "int4")),
        "GATHER DEQUANTIZE MUL",
    ),
    "gathered blocks": (
        "qualcomm",
        lambda s: s.EMBEDDING_LOOKUP(ints(s, 6, 3), codes(s, "int4", block=32)),
        "GATHER DEQUANTIZE RESHAPE MUL",
    ),
    "rows of blocks": (
        "gpu",
        lambda s: s.EMBEDDING_LOOKUP(ints(s, 6, 3), codes(s, "int4", block=32)),
        "RESHAPE MUL ADD EMBEDDING_LOOKUP",
    ),
    "pointwise stride": (
        "gpu",
        lambda s: quantized_conv(s, 4, side=1, stride_h=2, stride_w=2),
        "STRIDED_SLICE CONV_2D",
    ),
    "int8 exp": (
        "micro",
        lambda s: s.EXP(q(s, 5, 7), quantization=grid(0.5, -128)),
        "DEQUANTIZE EXP QUANTIZE",
    ),
    "composite": (
        "micro",
        lambda s: norm(s, s.x(1, 1, 3, 8), [s.normal(8)], {"epsilon": 0.1}),
        "MUL MEAN ADD RSQRT",
    ),
}
HIGH_RANK = {
    "ADD": lambda s, x: s.ADD(x, s.x(4, 5, 1)),
    "SUM": lambda s, x: s.SUM(x, [1, -1]),
    "SOFTMAX": lambda s, x: s.SOFTMAX(x),
    "CUMSUM": lambda s, x: s.CUMSUM(x, 2),
    "TRANSPOSE": lambda s, x: s.TRANSPOSE(x, [3, 4, 0, 2, 1]),
    "CONCATENATION": lambda s, x: s.CONCATENATION(x, s.x(2, 3, 1, 5, 6), axis=-3),
    "PADV2": lambda s, x: s.PADV2(x, [[0, 0], [0, 0], [1, 2], [0, 0], [0, 0]], 7.0),
    "SLICE": lambda s, x: s.SLICE(x, [0, 1, 0, 0, 2], [2, 1, 4, 5, 3]),
    "STRIDED_SLICE": lambda s, x: s.STRIDED_SLICE(x, [0, 0, 1, 0, 0], RANK_5, [1, 1, 2, 1, 1]),
    "TILE": lambda s, x: s.TILE(x, [1, 1, 1, 2, 1]),
    "BATCH_MATMUL": lambda s, x: s.BATCH_MATMUL(x, s.x(2, 3, 4, 6, 2)),
}


def fitted_like_the_original(graph, feeds, device):
    fitted = fit(graph, targets(device))
    check(fitted.placement.graph)
    assert (fitted.placement.graph.inputs, fitted.placement.graph.outputs) == (
        graph.inputs,
        graph.outputs,
    )
    actual = interpret(fitted.placement.graph, feeds, xnnpack=False)
    # Beside packed weights, the interpreter rounds a float input.
    is_packed = any(tensor.dtype == "int4" for tensor in graph.tensors())
    expected = evaluate(graph, feeds) if is_packed else interpret(graph, feeds, xnnpack=False)
    for key, tensor in graph.outputs.items():
        assert actual[key].shape == tensor.shape
        if tensor.quantization:
            np.testing.assert_allclose(actual[key].astype(int), expected[key], atol=1)
        else:
            assert_close({key: actual[key]}, {key: expected[key]}, 2e-6)
    return fitted


@pytest.mark.parametrize("name", CASES)
def test_a_declined_op_becomes_parts_that_the_device_takes(name):
    device, build, parts = CASES[name]
    s = Sketch()
    made = build(s)
    graph = s.done(*made) if isinstance(made, tuple) else s.done(made)
    fitted = fitted_like_the_original(graph, s.feeds, device)
    assert set(kinds(fitted.placement.graph)) == set(parts.split())
    assert [part.device for part in fitted.placement.partitions] == [device]


@pytest.mark.parametrize("kind", HIGH_RANK)
def test_a_rank_above_four_is_merged_down(kind):
    s = Sketch()
    graph = s.done(HIGH_RANK[kind](s, s.x(*RANK_5)))
    fitted = fitted_like_the_original(graph, s.feeds, "gpu")
    on_gpu = [a.context.op.kind for a in fitted.placement.assignments if a.device.name == "gpu"]
    assert [name for name in on_gpu if name != "RESHAPE"] == [kind]


def test_a_scalar_between_two_ops_gets_an_axis():
    s = Sketch()
    x = q(s, 5, 7)
    total = s.MEAN(x, [0, 1], quantization=grid(0.01))
    graph = s.done(s.SUB(x, total, quantization=grid(0.06)))
    fitted = fitted_like_the_original(graph, s.feeds, "ethos-u55")
    assert [part.device for part in fitted.placement.partitions] == ["ethos-u55"]


def test_reshapes_between_merged_ops_cancel():
    s = Sketch()
    x = s.RESHAPE(s.x(6, 120), RANK_5)
    graph = s.done(s.RESHAPE(s.TANH(s.MUL(x, s.x(6))), [6, 120]))
    fitted = fitted_like_the_original(graph, s.feeds, "gpu")
    assert [part.device for part in fitted.placement.partitions] == ["gpu"]


@pytest.mark.parametrize("device", ["nnapi@28", "gpu", "mediatek"])
def test_random_graphs_keep_their_values_and_no_rule_fails_its_check(device):
    devices, rewrites = targets(device), 0
    for seed in range(40):
        s = RandomSketch(seed)
        graph = s.build(8)
        rewritten, notes = rewrite(graph, devices)
        check(rewritten)
        assert all(note.level == "info" for note in notes)
        assert_close(evaluate(rewritten, s.feeds), evaluate(graph, s.feeds))
        rewrites += len(notes)
    assert rewrites >= 5


def test_an_op_stays_whole_where_it_is_taken_or_its_parts_are_not(tmp_path):
    graph = chain("GELU")
    no_logistic = profile_file(tmp_path, "toy", ["MUL", "ADD"])
    for devices in (targets("gpu,nnapi"), targets(no_logistic), targets("nnapi", off=["nnapi"])):
        assert rewrite(graph, devices) == (graph, [])


def test_an_op_that_would_fail_the_whole_model_takes_a_harmless_form_on_the_cpu():
    s = Sketch()
    fitted = fitted_like_the_original(s.done(s.HARD_SWISH(s.x(40))), s.feeds, "ethos-u55")
    assert kinds(fitted.placement.graph) == ["ADD", "MUL", "MUL"]


def test_bytes_pass_through_a_device_that_knows_them_only_as_quantized():
    s = Sketch()
    pixels = s.random.integers(0, 256, (64, 4), np.uint8)
    rgb = s.CAST(s.SLICE(s.fed(pixels), [0, 0], [64, 3]), dtype="float32")
    graph = fit(s.done(s.CAST(s.MUL(rgb, 0.75), dtype="uint8")), targets("micro")).placement.graph
    assert "CAST" not in kinds(graph)
    assert np.array_equal(interpret(graph, s.feeds)["y0"], (pixels[:, :3] * 0.75).astype(np.uint8))


def test_too_many_batches_stay_one_product():
    s = Sketch()
    graph = s.done(s.BATCH_MATMUL(s.x(33, 6, 4), s.x(33, 4, 5)))
    assert rewrite(graph, targets("nnapi")) == (graph, [])


def test_the_erf_form_says_that_it_is_approximate_and_keeps_its_bound():
    x = np.concatenate([np.linspace(-12, 12, 4801), [-1e30, -1e4, 1e4, 1e30]]).astype(np.float32)
    graph, (note,) = rewrite(chain("GELU", shape=x.shape), targets("nnapi"))
    assert "approximate, within 1e-06" in note.message
    assert {op.spans for op in graph.ops} == {(note.span,)}
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    for xnnpack in (True, False):
        actual = interpret(graph, {"x0": x}, xnnpack)["y0"]
        np.testing.assert_allclose(actual, exact, rtol=2e-7, atol=1e-6)


def test_a_wrong_rule_is_caught_and_not_used():
    def as_product(out, op):
        return out.op("ADD", *op.operands * 2)

    wrong = Rule("doubling", ["SQUARE"], as_product)
    graph = chain("SQUARE")
    rewritten, (note,) = rewrite(graph, targets("nnapi"), [wrong])
    assert (rewritten.ops[0].kind, note.level) == ("SQUARE", "warning")


def test_the_cases_use_every_rule():
    said = Counter()
    for device, build, _ in CASES.values():
        s = Sketch()
        made = build(s)
        _, notes = rewrite(
            s.done(*made) if isinstance(made, tuple) else s.done(made), targets(device)
        )
        said.update(rule.name for rule in RULES for note in notes if rule.name in note.message)
    assert {rule.name for rule in RULES} - said.keys() == {"clamp and product"}
