"""With no device named, a graph takes forms that the GPU accelerator gets right, at no cost."""

import numpy as np
import pytest

import nxpu
from lowering.devices.rewrites.portable import portable
from lowering.emit import DEFAULT_SIGNATURE, serialize
from lowering.graph.evaluate import evaluate
from lowering.runtimes.backends import attempt
from tests.support.devices import grid, installed
from tests.support.graphs import Sketch, assert_close, interpret, kinds
from tests.support.kernels import kernel
from tests.support.random_graphs import RandomSketch


def position(s):
    return s.fed(np.array([5], np.int32))


def up_to_a_position(s):
    mask = s.GREATER_EQUAL(s.reshape(position(s), ()), np.arange(12, dtype=np.int32))
    return s.SOFTMAX(s.SELECT_V2(mask, s.x(4, 12), -1e9))


def blocks(s, bias):
    codes = s.constant(s.random.integers(-8, 8, (12, 8), np.int8), grid(s.positive(12)), "int4")
    return s.FULLY_CONNECTED(s.x(2, 16), s.reshape(s.DEQUANTIZE(codes), (6, 16)), bias)


CASES = {
    "a mask from a position": up_to_a_position,
    "an append": lambda s: s.DYNAMIC_UPDATE_SLICE(
        s.x(9, 6), s.x(1, 6), s.PAD(position(s), [[0, 1]])
    ),
    "a table of rows": lambda s: s.MUL(s.x(9, 3, 5), s.normal(9, 1, 5)),
    "swapped pairs": lambda s: s.CONCATENATION(
        *s.ops("SPLIT", 1, s.x(6, 2), num_splits=2)[::-1], axis=1
    ),
    "a scan of columns": lambda s: s.CUMSUM(s.x(5, 7), 0),
    "a pad of planes": lambda s: s.PADV2(s.x(3, 4, 6), [[0, 0], [1, 2], [2, 1]], 0.5),
    "a negative maximum": lambda s: s.ARG_MAX(s.fed(-s.positive(8, 9)), 1),
    "many ties": lambda s: s.ARG_MAX(s.fed(-np.rint(4 * s.positive(8, 301))), 1),
    "a large integer": lambda s: s.MUL(s.fed(np.arange(40, dtype=np.int32)), 1013904223),
    "packed blocks": lambda s: blocks(s, np.zeros(6, np.float32)),
    "packed blocks and a bias": lambda s: blocks(s, s.normal(6)),
    "run-time weights and a bias": lambda s: s.FULLY_CONNECTED(s.x(3, 8), s.x(5, 8), s.normal(5)),
    "an exclusive scan": lambda s: s.CUMSUM(s.x(5, 7), 1, exclusive=True),
    "a reversed scan": lambda s: s.CUMSUM(s.x(5, 7), 0, reverse=True),
}


def work(graph):
    return sum(kind != "RESHAPE" for kind in kinds(graph))


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_is_right_with_no_more_ops(name):
    s = Sketch()
    graph = s.done(CASES[name](s))
    changed, expected = portable(graph), evaluate(graph, s.feeds)
    assert changed is not graph and work(changed) == work(graph)
    assert_close(interpret(changed, s.feeds), expected)
    installed("gpu")
    (actual,) = attempt("gpu", "", serialize(changed), [(DEFAULT_SIGNATURE, s.feeds)]).outputs
    assert_close(actual, expected, 1e-4)


def test_packed_weights_keep_their_form_for_the_quantizer():
    s = Sketch()
    graph = s.done(blocks(s, s.normal(6)))
    assert portable(graph, is_final=False) is graph


def test_random_graphs_keep_their_values_and_gain_no_work():
    for seed in range(60):
        s = RandomSketch(seed)
        graph = s.build(8)
        changed = portable(graph)
        assert work(changed) <= work(graph)
        assert_close(evaluate(changed, s.feeds), evaluate(graph, s.feeds))


def test_a_model_that_can_be_resized_is_right_on_the_gpu_too():
    source = kernel(
        "if (i >= p.n) { return; } var s = 0.0;"
        "for (var k = i; k < p.n; k++) { s += x[k]; } y[i] = s;"
    )
    model, x = nxpu.compile(nxpu.Source(source), symbolic_dim=3).model, np.float32([[3, 1, 4]])
    longer = interpret(model, {"x": np.tile(x, 2)})
    np.testing.assert_array_equal(longer["y"].ravel(), [16, 13, 12, 8, 5, 4])
    installed("gpu")
    (actual,) = attempt("gpu", "", model, [(DEFAULT_SIGNATURE, {"x": x})]).outputs
    np.testing.assert_array_equal(actual["y"].ravel(), [8, 5, 4])
