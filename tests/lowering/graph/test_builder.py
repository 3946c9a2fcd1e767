import numpy as np
import pytest

from grammar.diagnostics import Span
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Quantization
from lowering.graph.operation import InvalidGraph
from lowering.graph.printer import format_graph
from tests.support.graphs import Sketch, kinds


def test_rearranged_constants_are_views():
    s = Sketch()
    weights = s.normal(6, 40)
    folded = s.SLICE(s.TRANSPOSE(s.RESHAPE(weights, [6, 4, 10]), [2, 0, 1]), [1, 0, 0], [3, -1, -1])
    np.testing.assert_array_equal(folded.data, weights.reshape(6, 4, 10).transpose(2, 0, 1)[1:4])
    assert np.shares_memory(folded.data, weights)


def test_packed_and_repeated_constants_are_not_expanded():
    s = Sketch()
    scale = Quantization(np.float32([0.5]), np.int64([0]))
    graph = s.done(
        s.DEQUANTIZE(s.constant([1, 2], scale, "int8")),
        s.BROADCAST_TO(s.normal(3), [5000, 3]),
        s.TILE(s.normal(3), [5000]),
        s.TILE(s.normal(3), [2]),
    )
    assert kinds(graph) == ["DEQUANTIZE", "BROADCAST_TO", "TILE"]


def test_transposing_packed_weights_moves_their_channel_axis():
    s = Sketch()
    packed = s.constant(
        [[1, 2, 3], [4, 5, 6]], Quantization(np.float32([1, 10]), np.int64([0, 0])), "int8"
    )
    graph = s.done(s.DEQUANTIZE(s.TRANSPOSE(packed, [1, 0])))
    np.testing.assert_array_equal(evaluate(graph, {})["y0"], [[1, 40], [2, 50], [3, 60]])


def test_equal_work_is_shared_and_unused_work_dropped():
    s = Sketch()
    x, weights = s.x(1000), s.normal(1000)
    almost = weights.copy()
    almost[501] += 1
    s.TANH(x)
    assert s.MUL(x, weights) is s.MUL(x, weights.copy())
    assert s.MUL(x, weights) is not s.MUL(x, almost)
    assert s.MUL(x, 0.0) is not s.MUL(x, -0.0)
    assert s.CAST(x, dtype="int32") is not s.CAST(x, dtype="bool")
    assert kinds(s.done(s.MUL(x, weights))) == ["MUL"]


def test_inlined_ops_keep_their_spans_and_take_the_step():
    inner, outer = Sketch(), Sketch()
    inner.spans, outer.steps = (Span("k.wgsl", 3, 1),), (7,)
    fragment = inner.done(inner.TANH(inner.x(4)))
    (op,) = outer.done(outer.inline(fragment, {"x0": outer.x(4)})["y0"]).ops
    assert (op.spans, op.steps) == (inner.spans, (7,))
    with pytest.raises(InvalidGraph, match=r"'x0' must be float32\[4\]"):
        outer.inline(fragment, {"x0": outer.x(5)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.ADD(s.x(2, 3), s.x(2)), "do not broadcast"),
        (lambda s: s.ADD(s.x(2), 1), "types .* differ"),
        (lambda s: s.RESHAPE(s.x(2, 3), [4, -1]), "cannot become"),
        (lambda s: s.SLICE(s.x(4), [2], [3]), "out of range"),
        (lambda s: s.BATCH_MATMUL(s.x(2, 3), s.x(2, 3)), "inner extents"),
        (lambda s: s.CONV_2D(s.x(1, 4, 4, 2), s.normal(3, 1, 1, 2)), "operand count"),
        (lambda s: s.SOFTMAX(s.x(3), axis=0), "no options"),
        (lambda s: s.SVDF(s.x(3)), "not in the table"),
    ],
)
def test_a_wrong_op_is_refused(build, message):
    with pytest.raises(InvalidGraph, match=message):
        build(Sketch())


def test_printing():
    s = Sketch()
    product = s.FULLY_CONNECTED(s.x(2, 5), s.constant(s.normal(3, 5), name="w"), None)
    assert format_graph(s.done(s.MEAN(s.MUL(product, 0.5), [1], keep_dims=True))).splitlines() == [
        "input x0: f32[2,5]",
        "%0: f32[2,3] = FULLY_CONNECTED(x0, w: f32[3,5], none)",
        "%1: f32[2,3] = MUL(%0, 0.5)",
        "%2: f32[2,1] = MEAN(%1, [1], keep_dims=True)",
        "output y0 = %2",
    ]
