"""Written bytes, as the independent `tflite` package and the interpreter see them."""

import numpy as np
import pytest
import tflite

from lowering.emit import chunks, serialize, tensor_names
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Quantization
from tests.support.graphs import Sketch, assert_close, interpret


def dense(s, weights, rows=2):
    return s.done(s.FULLY_CONNECTED(s.x(rows, weights.shape[1]), weights, s.normal(len(weights))))


def buffers(data):
    model = tflite.Model.GetRootAs(data)
    return [model.Buffers(index) for index in range(1, model.BuffersLength())]


def test_header_signature_and_metadata():
    s = Sketch()
    data = serialize(s.done(s.GELU(s.x(3))), metadata={"note": b"hello"})
    model = tflite.Model.GetRootAs(data)
    assert (data[4:8], model.Version(), model.Buffers(0).DataLength()) == (b"TFL3", 3, 0)
    assert model.SignatureDefs(0).SignatureKey() == b"serving_default"
    code = model.OperatorCodes(0)
    assert (code.BuiltinCode(), code.DeprecatedBuiltinCode()) == (tflite.BuiltinOperator.GELU, 127)
    assert model.Metadata(0).Name() == b"note"
    assert model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().tobytes() == b"hello"


def test_buffers_are_aligned():
    s = Sketch()
    data = serialize(s.done(*(s.ADD(s.x(size), s.normal(size)) for size in (1, 3, 7, 2))))
    base = np.frombuffer(data, np.uint8).ctypes.data
    assert [(buffer.DataAsNumpy().ctypes.data - base) % 16 for buffer in buffers(data)] == [0] * 4


def test_signatures_share_equal_weights_however_they_are_laid_out():
    one, two = Sketch(1), Sketch(2)
    weights = one.normal(30, 20)
    graphs = {"one": dense(one, weights), "two": dense(two, np.asfortranarray(weights), rows=5)}
    data = serialize(graphs)
    assert sorted(buffer.DataLength() for buffer in buffers(data)) == [120, 120, 2400]
    for key, sketch in (("one", one), ("two", two)):
        assert_close(
            interpret(data, sketch.feeds, signature=key), evaluate(graphs[key], sketch.feeds)
        )


def test_weights_are_not_copied_before_the_pieces_are_joined():
    s = Sketch()
    weights = s.normal(30, 20)
    pieces = [np.frombuffer(piece, np.uint8) for piece in chunks(dense(s, weights))]
    assert any(np.shares_memory(piece, weights) for piece in pieces)


def test_past_the_limit_buffers_are_appended():
    s = Sketch()
    graph = dense(s, s.normal(30, 20))
    data = b"".join(chunks(graph, limit=1000))
    assert [(b.DataLength(), b.Offset() % 16, b.Size()) for b in buffers(data)] == [
        (0, 0, 2400),
        (0, 0, 120),
    ]
    assert_close(interpret(data, s.feeds), evaluate(graph, s.feeds))


def test_names_are_distinct_and_keys_come_first():
    s = Sketch()
    x, named = s.x(3), s.constant(s.normal(3), name="x")
    graph = s.finish({"x": x}, {"x": s.ADD(x, named), "x_out": s.TANH(x)})
    names = tensor_names(graph)
    assert [names[t] for t in (x, *graph.outputs.values(), named)] == [
        "x",
        "x_out_1",
        "x_out",
        "x_1",
    ]
    in_place = Graph(graph.inputs, {"x": graph.outputs["x"]}, graph.ops[:1])
    assert tensor_names(in_place)[graph.outputs["x"]] == "x_out"


def packed(s, *shape, dtype="int8"):
    scales = Quantization(s.positive(shape[0]), np.zeros(shape[0], np.int64))
    return s.constant(s.random.integers(-8, 8, shape), scales, dtype)


@pytest.mark.parametrize(
    ("build", "version"),
    [
        (lambda s: s.FULLY_CONNECTED(s.x(1, 4), s.normal(3, 4), s.normal(3)), 1),
        (lambda s: s.FULLY_CONNECTED(s.x(1, 4), s.normal(3, 4)), 6),
        (lambda s: s.FULLY_CONNECTED(s.x(1, 4), packed(s, 3, 4), s.normal(3)), 12),
        (lambda s: s.CONV_2D(s.x(1, 3, 3, 4), s.normal(2, 1, 1, 4), s.normal(2)), 1),
        (lambda s: s.CONV_2D(s.x(1, 3, 3, 4), s.normal(2, 1, 1, 2), s.normal(2)), 6),
        (lambda s: s.DEQUANTIZE(packed(s, 3, 4)), 5),
        (lambda s: s.DEQUANTIZE(packed(s, 3, 4, dtype="int4")), 6),
        (lambda s: s.TRANSPOSE(s.x(2, 2, 2, 2, 2), [4, 3, 2, 1, 0]), 4),
        (lambda s: s.BROADCAST_TO(s.x(2), [3, 2]), 2),
        (lambda s: s.CAST(s.x(2), dtype="float16"), 5),
    ],
)
def test_versions(build, version):
    s = Sketch()
    assert tflite.Model.GetRootAs(serialize(s.done(build(s)))).OperatorCodes(0).Version() == version


def test_signatures_share_long_lists_of_scales():
    codes = np.random.default_rng(0).integers(-8, 8, (512, 32), np.int8)
    scales = Sketch().positive(512)

    def packed(s, rows):
        grid = Quantization(scales.copy(), np.full(512, 3))
        weights = s.reshape(s.DEQUANTIZE(s.constant(codes.copy(), grid, "int4")), (128, 128))
        return s.done(s.FULLY_CONNECTED(s.x(rows, 128), weights))

    sketches = {"one": Sketch(1), "two": Sketch(2)}
    graphs = {"one": packed(sketches["one"], 1), "two": packed(sketches["two"], 4)}
    data = serialize(graphs)
    assert len(data) < len(serialize(graphs["one"])) + 1024
    for key, s in sketches.items():
        wanted = s.feeds["x0"] @ ((codes - 3) * scales[:, None]).reshape(128, 128).T
        assert_close(interpret(data, s.feeds, signature=key), {"y0": wanted})
