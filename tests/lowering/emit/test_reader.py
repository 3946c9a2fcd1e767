from dataclasses import replace

import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.emit import read, serialize
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.printer import format_graph
from tests.support.graphs import Sketch, assert_close, interpret
from tests.support.random_graphs import RandomSketch


@pytest.mark.parametrize("seed", range(10))
def test_a_model_reads_back_to_the_same_values_and_bytes(seed):
    s = RandomSketch(seed)
    graph = s.build(12)
    data = serialize(graph, metadata={"note": b"\0\1"})
    model = read(data)
    assert_close(evaluate(model.graph, s.feeds), evaluate(graph, s.feeds))
    assert serialize(model.signatures, metadata=model.metadata) == data


def test_packed_weights_and_signatures_read_back():
    s = Sketch()
    values, scales = s.random.integers(-8, 8, (3, 64)), np.float32([[1, 2], [3, 4], [5, 6]])
    blocks = s.constant(values, Quantization(scales, np.zeros((3, 2), np.int64), block=32), "int4")
    x = replace(s.x(2, 64), signature=(-1, 64))
    (op,) = read(serialize(s.finish({"x": x}, {"y": s.FULLY_CONNECTED(x, blocks, None)}))).graph.ops
    source, weights, bias = op.inputs
    assert (source.signature, weights.dtype, weights.quantization.block) == ((-1, 64), "int4", 32)
    assert bias is None
    np.testing.assert_array_equal(weights.data, values)
    np.testing.assert_array_equal(weights.quantization.scales, scales)


def test_ops_outside_the_table_are_kept_and_written_again():
    x, y, z = Tensor((2, 3), "float32"), Tensor((2, 2, 3), "float32"), Tensor((1,), "string")
    pack = Op(
        "PACK",
        (x, x),
        (y,),
        {"values_count": 2, "axis": 1},
        foreign={"version": 1, "table": "PackOptions"},
    )
    custom = Op(
        "CUSTOM",
        (y,),
        (z,),
        {"custom_code": "Mine"},
        foreign={"version": 3, "custom_options": np.uint8([7, 8])},
    )
    data = serialize(Graph({"x": x}, {"y": y, "z": z}, (pack, custom)))
    graph = read(data).graph
    assert format_graph(graph).splitlines()[1:3] == [
        "%0: f32[2,2,3] = PACK(x, x, values_count=2, axis=1)",
        "%1: string[1] = CUSTOM(%0, custom_code=Mine)",
    ]
    assert serialize(graph) == data
    feed = np.arange(6, dtype=np.float32).reshape(2, 3)
    first = Graph(graph.inputs, {"y": graph.outputs["y"]}, graph.ops[:1])
    np.testing.assert_array_equal(interpret(first, {"x": feed})["y"], np.stack([feed, feed], 1))


def test_what_is_not_a_model_is_named():
    with pytest.raises(BadInput, match="a.bin is not a TFLite model"):
        read(b"PK\3\4 something else", "a.bin")


def test_a_damaged_file_is_read_or_refused_but_never_crashes():
    data, random = serialize(RandomSketch(3).build(5)), np.random.default_rng(0)
    for length in range(8, len(data) - 32, 97):
        with pytest.raises(BadInput, match="damaged"):
            read(data[:length])
    refused = 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[random.integers(8, len(data))] ^= 1 << int(random.integers(8))
        try:
            format_graph(read(damaged).graph)
        except BadInput:
            refused += 1
    assert refused > 0
