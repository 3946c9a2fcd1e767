import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.fuse import optimize
from lowering.fuse.channels_last import channels_last
from lowering.graph.evaluate import evaluate
from tests.support.graphs import assert_close, assert_equivalent, interpret, kinds
from tests.support.planar import Planar

BLOCK = ["CONV_2D", "CONV_2D", "ADD"]


def optimized_kinds(s, *outputs):
    graph = s.done(*outputs)
    optimized = optimize(graph)
    assert_equivalent(graph, optimized, s.feeds)
    return kinds(optimized)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_residual_network_is_transposed_once(batch):
    s = Planar()
    y = s.dense(s.global_mean(s.block(s.block(s.x(batch, 3, 6, 7)))), 4)
    assert optimized_kinds(s, y) == ["TRANSPOSE", *BLOCK, *BLOCK, "MEAN", "FULLY_CONNECTED"]


def test_flattening_permutes_the_weights_instead():
    s = Planar()
    y = s.dense(s.flat("RELU", s.conv(s.x(2, 3, 4, 5), 6)), 7)
    assert optimized_kinds(s, y) == ["TRANSPOSE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED"]


def test_channels_joined_as_flat_buffers_stay_last():
    s = Planar()
    x = s.x(1, 3, 4, 5)
    joined = s.CONCATENATION(*(s.RESHAPE(s.conv(x, n), [-1]) for n in (2, 4)), axis=0)
    y = s.conv(s.RESHAPE(joined, [1, 6, 4, 5]), 2)
    assert optimized_kinds(s, y) == [
        "TRANSPOSE",
        "CONV_2D",
        "CONV_2D",
        "CONCATENATION",
        "CONV_2D",
        "TRANSPOSE",
    ]


def test_a_gate_for_each_channel_follows_its_image():
    s = Planar()
    y = s.conv(s.x(1, 3, 4, 5), 6)
    gate = s.LOGISTIC(s.dense(s.global_mean(y), 6))
    gated = s.RESHAPE(s.MUL(s.RESHAPE(y, [6, 20]), s.RESHAPE(gate, [6, 1])), y.shape)
    expected = "TRANSPOSE CONV_2D MEAN FULLY_CONNECTED LOGISTIC MUL CONV_2D TRANSPOSE"
    assert optimized_kinds(s, s.conv(gated, 2)) == expected.split()


def test_a_product_over_channels_is_a_convolution_between_convolutions():
    s = Planar()
    mixed = s.BATCH_MATMUL(s.normal(4, 6), s.RESHAPE(s.conv(s.x(1, 3, 4, 5), 6), [6, 20]))
    y = s.conv(s.batch_norm(s.RESHAPE(mixed, [1, 4, 4, 5])), 2)
    assert optimized_kinds(s, y) == ["TRANSPOSE", "CONV_2D", "CONV_2D", "CONV_2D", "TRANSPOSE"]


def test_a_pad_and_a_crop_before_the_transpose_move_beside_the_convolution():
    s = Planar()
    cropped = s.SLICE(s.x(3, 8, 7), [0, 0, 0], [3, 7, 7])
    image = s.TRANSPOSE(s.RESHAPE(s.PAD(cropped, [[0, 0], [0, 0], [1, 1]]), [3, -1]), [1, 0])
    y = s.CONV_2D(s.RESHAPE(image, [1, 7, 9, 3]), s.normal(2, 3, 3, 3), s.normal(2), stride_h=2)
    assert optimized_kinds(s, y) == ["TRANSPOSE", "PAD", "CONV_2D"]


@pytest.mark.parametrize(
    "thin",
    [
        lambda s, x: s.STRIDED_SLICE(x, [0] * 4, [1, 5, 6, 8], [1, 1, 2, 2]),
        lambda s, x: s.SLICE(s.RESHAPE(x, [15, 8, 2]), [0, 0, 0], [15, 4, 1]),
    ],
)
def test_every_other_pixel_becomes_a_stride(thin):
    s = Planar()
    thinned = thin(s, s.conv(s.x(1, 3, 6, 8), 5))
    y = s.RESHAPE(s.BATCH_MATMUL(s.normal(4, 5), s.RESHAPE(thinned, [5, 12])), [1, 4, 3, 4])
    y = s.flat("RELU", s.batch_norm(y))
    assert optimized_kinds(s, s.conv(y, 2)) == ["TRANSPOSE", *["CONV_2D"] * 3, "TRANSPOSE"]


def test_a_pool_over_stacked_planes_runs_on_the_image():
    s = Planar()
    planes = s.RESHAPE(s.conv(s.x(1, 3, 4, 6), 5), [1, 20, 6, 1])
    pooled = s.MAX_POOL_2D(planes, filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    expected = ["TRANSPOSE", "CONV_2D", "MAX_POOL_2D", "CONV_2D", "TRANSPOSE"]
    assert optimized_kinds(s, s.conv(s.RESHAPE(pooled, [1, 5, 2, 3]), 2)) == expected


def test_a_first_product_over_channels_gives_the_input_its_axes():
    s = Planar()
    mixed = s.RESHAPE(s.BATCH_MATMUL(s.normal(4, 6), s.x(6, 20)), [1, 4, 4, 5])
    graph = s.done(s.conv(s.flat("RELU", s.batch_norm(mixed)), 2))
    optimized = optimize(graph)
    assert kinds(optimized) == ["TRANSPOSE", "CONV_2D", "CONV_2D", "TRANSPOSE"]
    assert optimized.inputs["x0"].shape == (1, 6, 4, 5)
    assert_equivalent(graph, optimized, s.feeds)


def test_the_same_product_alone_needs_no_transpose():
    s = Planar()
    assert optimized_kinds(s, s.BATCH_MATMUL(s.normal(4, 6), s.x(6, 20))) == ["BATCH_MATMUL"]


def test_heads_are_moved_in_whole_rows_and_softmax_needs_no_reshape():
    s = Planar()
    scores = s.BATCH_MATMUL(s.x(2, 5, 3), s.TRANSPOSE(s.x(7, 2, 3), [1, 2, 0]))
    graph = s.done(s.RESHAPE(s.SOFTMAX(s.RESHAPE(scores, [10, 7])), [2, 5, 7]))
    optimized = optimize(graph)
    assert kinds(optimized) == ["TRANSPOSE", "BATCH_MATMUL", "SOFTMAX"]
    assert optimized.ops[0].output.shape == (2, 7, 3)
    assert_equivalent(graph, optimized, s.feeds)


def test_a_transpose_is_not_copied_into_branches():
    s = Planar()
    y = s.TRANSPOSE(s.x(3, 4), [1, 0])
    assert optimized_kinds(s, s.TANH(y), s.EXP(y)) == ["TRANSPOSE", "TANH", "EXP"]


def test_transposes_that_share_no_digits_both_stay():
    s = Planar()
    y = s.TRANSPOSE(s.RESHAPE(s.TRANSPOSE(s.x(4, 6), [1, 0]), [4, 6]), [1, 0])
    assert optimized_kinds(s, y).count("TRANSPOSE") == 2


def test_axes_are_merged_down_to_four():
    s = Planar()
    y = s.ADD(s.TRANSPOSE(s.x(2, 3, 2, 4, 5), [0, 3, 4, 1, 2]), s.normal(3, 2))
    y = s.SUM(s.BATCH_MATMUL(y, s.x(2, 4, 5, 2, 3)), [1, 2])
    graph = s.done(y)
    optimized = optimize(graph)
    assert max(t.rank for op in optimized.ops if op.kind != "RESHAPE" for t in op.operands) <= 4
    assert_equivalent(graph, optimized, s.feeds)


def test_a_flat_output_takes_the_shape_before_it_unless_that_was_given():
    s = Planar()
    graph = s.done(s.RELU(s.RESHAPE(s.conv(s.x(1, 3, 4, 5), 6), [-1])))
    assert optimize(graph).outputs["y0"].shape == (1, 6, 4, 5)
    assert optimize(graph, fixed_shapes=["y0"]).outputs["y0"].shape == (120,)


def test_channels_last_leaves_no_transpose():
    s = Planar()
    graph = s.done(s.RESHAPE(s.block(s.x(1, 3, 6, 7)), [-1]))
    optimized = optimize(channels_last(graph, ["x0", "y0"]))
    assert kinds(optimized) == BLOCK
    actual = interpret(optimized, {"x0": np.ascontiguousarray(s.feeds["x0"].transpose(0, 2, 3, 1))})
    assert_close({"y0": actual["y0"].transpose(0, 3, 1, 2)}, evaluate(graph, s.feeds))


def test_channels_last_needs_an_image():
    s = Planar()
    with pytest.raises(BadInput, match=r"four axes, not \[2, 3\]"):
        channels_last(s.done(s.TANH(s.x(2, 3))), ["x0"])
