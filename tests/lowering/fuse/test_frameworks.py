"""What WebGPU frameworks spread over several dispatches, and an expert writes as one op."""

import numpy as np
import pytest

from lowering.fuse import optimize
from tests.support.graphs import assert_equivalent, interpret, kinds
from tests.support.planar import Planar


def optimized_kinds(s, *outputs):
    graph = s.done(*outputs)
    optimized = optimize(graph)
    assert_equivalent(graph, optimized, s.feeds)
    return [kind for kind in kinds(optimized) if kind != "RESHAPE"]


def weights(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def patches(s, image, taps, stride, pad):
    """[pixels, taps * channels] of an NHWC image. `taps` are offsets, down and across."""
    padded = s.PAD(image, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
    reach, (batch, height, width, channels) = np.max(taps, axis=0), padded.shape
    ends = [[batch, height - reach[0] + r, width - reach[1] + c, channels] for r, c in taps]
    parts = [
        s.STRIDED_SLICE(padded, [0, *tap, 0], list(map(int, end)), [1, stride, stride, 1])
        for tap, end in zip(taps, ends, strict=True)
    ]
    return s.RESHAPE(s.CONCATENATION(*parts, axis=3), [-1, len(taps) * channels])


def box(rows, columns, dilation=1):
    return [(r * dilation, c * dilation) for r in range(rows) for c in range(columns)]


@pytest.mark.parametrize(
    "taps, stride, pad, expected",
    [
        (box(3, 3), 1, 1, ["CONV_2D"]),
        (box(3, 3), 2, 1, ["PAD", "CONV_2D"]),
        (box(2, 3, 2), 1, 0, ["CONV_2D"]),
        (box(3, 2)[::-1], 3, 0, ["CONV_2D"]),
        (box(1, 1), 2, 0, ["CONV_2D"]),
    ],
)
def test_a_product_with_patches_is_a_convolution(taps, stride, pad, expected):
    s = Planar()
    rows = patches(s, s.x(2, 8, 9, 3), taps, stride, pad)
    y = s.FULLY_CONNECTED(rows, weights(5, rows.shape[1]), weights(5))
    assert optimized_kinds(s, y) == expected


def test_weights_on_the_left_of_planar_patches_are_a_convolution():
    s = Planar()
    rows = patches(s, s.TRANSPOSE(s.x(1, 3, 8, 9), [0, 2, 3, 1]), box(3, 3), 1, 1)
    y = s.BATCH_MATMUL(weights(5, 27), s.TRANSPOSE(rows, [1, 0]))
    assert optimized_kinds(s, y) == ["TRANSPOSE", "CONV_2D", "TRANSPOSE"]


@pytest.mark.parametrize("taps", [box(2, 2)[:3], [(0, 0), (0, 1), (0, 3)], [(0, 0), (0, 1)] * 2])
def test_patches_that_are_no_box_stay_a_product(taps):
    s = Planar()
    rows = patches(s, s.x(1, 8, 9, 3), taps, 1, 0)
    y = s.FULLY_CONNECTED(rows, weights(5, rows.shape[1]), weights(5))
    assert "FULLY_CONNECTED" in optimized_kinds(s, y)


def test_stacked_planes_are_upsampled_and_joined_with_channels_last():
    s = Planar()
    small, large = s.conv(s.x(1, 3, 4, 6), 6), s.conv(s.x(1, 3, 8, 12), 2)
    grown = s.RESIZE_NEAREST_NEIGHBOR(s.RESHAPE(small, [1, 24, 6, 1]), [48, 12])
    joined = s.CONCATENATION(*(s.RESHAPE(x, [-1, 64]) for x in (grown, large)), axis=0)
    found = optimized_kinds(s, s.conv(s.RESHAPE(joined, [1, 8, 8, 12]), 2))
    assert found.count("TRANSPOSE") == 3


@pytest.mark.parametrize("shape, size", [([6, 4, 5, 1], [7, 9]), ([1, 24, 5, 1], [48, 10])])
def test_a_bilinear_resize_runs_channels_last_unless_it_mixes_planes(shape, size):
    s = Planar()
    grown = s.RESIZE_BILINEAR(s.RESHAPE(s.conv(s.x(1, 3, 4, 5), 6), shape), size)
    found = optimized_kinds(s, s.conv(s.RESHAPE(grown, [1, 6, -1, size[1]]), 2))
    assert found.count("TRANSPOSE") == (2 if shape[0] > 1 else 4)


@pytest.mark.parametrize("size, adds", [(1, 1), (1e6, 2)])
def test_a_small_bias_after_a_residual_goes_into_its_layer(size, adds):
    s = Planar()
    x = s.x(4, 6)
    y = s.ADD(s.ADD(x, s.FULLY_CONNECTED(x, weights(6, 6), None)), size * weights(6))
    assert optimized_kinds(s, y) == ["FULLY_CONNECTED", *["ADD"] * adds]


def test_a_gain_goes_into_all_three_layers_that_read_it():
    s = Planar()
    x = s.ADD(s.MUL(s.MUL(s.x(4, 6), s.x(4, 6)), weights(6)), weights(1, 6))
    layers = [s.FULLY_CONNECTED(x, weights(n, 6), weights(n)) for n in (3, 4, 5)]
    assert optimized_kinds(s, *layers) == ["MUL", *["FULLY_CONNECTED"] * 3]


@pytest.mark.parametrize("spreads", [True, False])
def test_a_test_for_nan_stays_unless_the_result_is_nan_anyway(spreads):
    s = Planar()
    x, other = s.x(6), s.x(6)
    y = s.SELECT_V2(s.NOT_EQUAL(x, x), np.float32("nan"), s.MUL(x if spreads else other, other))
    graph = optimize(s.done(y))
    next(iter(s.feeds.values()))[2] = np.nan
    (result,) = interpret(graph, s.feeds).values()
    assert ("SELECT_V2" not in kinds(graph)) == spreads
    assert np.isnan(result).tolist() == [n == 2 for n in range(6)]


@pytest.mark.parametrize("mode", [{}, {"half_pixel_centers": True}, {"align_corners": True}])
@pytest.mark.parametrize("is_rows_first", [True, False])
def test_a_resize_of_each_side_in_turn_is_one_resize(mode, is_rows_first):
    s = Planar()
    x = s.x(2, 4, 5, 3)
    rows_first = ([2, 1, 4, 15], 9), ([18, 1, 5, 3], 7)
    for shape, size in rows_first if is_rows_first else (([8, 1, 5, 3], 7), ([2, 1, 4, 21], 9)):
        x = s.RESIZE_BILINEAR(s.RESHAPE(x, shape), [1, size], **mode)
    assert optimized_kinds(s, x) == ["RESIZE_BILINEAR"]


def test_a_padded_pool_over_a_batch_of_planes_runs_channels_last():
    s = Planar()
    planes = s.TRANSPOSE(s.RESHAPE(s.conv(s.x(2, 3, 6, 6), 4), [1, 8, 6, 6]), [0, 2, 3, 1])
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2}
    pooled = s.AVERAGE_POOL_2D(s.PAD(planes, [[0, 0], [1, 0], [1, 0], [0, 0]]), **window)
    y = s.conv(s.RESHAPE(s.TRANSPOSE(pooled, [0, 3, 1, 2]), [2, 4, 3, 3]), 2)
    assert optimized_kinds(s, y).count("TRANSPOSE") == 2


def test_a_crop_that_a_pool_implies_does_not_part_a_convolution_from_its_bias():
    s = Planar()
    image = s.CONV_2D(s.x(1, 8, 8, 3), weights(4, 3, 3, 3), weights(4), padding="SAME")
    biased = s.RELU(s.ADD(s.SLICE(image, [0, 0, 0, 0], [1, 7, 7, 4]), weights(1, 4)))
    y = s.MAX_POOL_2D(biased, filter_height=3, filter_width=3, stride_h=2, stride_w=2)
    assert optimized_kinds(s, y) == ["CONV_2D", "MAX_POOL_2D"]
