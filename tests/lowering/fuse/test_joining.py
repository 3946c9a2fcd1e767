"""Operators that arrive in pieces, each beside near misses. Values are checked in every case."""

import numpy as np
import pytest

from lowering.fuse import optimize
from tests.support.graphs import Sketch, assert_equivalent, kinds

CASES = {}


def becomes(expected):
    """The ops of the optimized graph in any order, apart from reshapes."""

    def register(build):
        CASES[build.__name__] = build, sorted(expected.split())
        return build

    return register


def stored(s, x):
    """x as the next dispatch reads it from a flat buffer."""
    return s.RESHAPE(s.RESHAPE(x, [x.size]), x.shape)


def along(s, kind, x, *axes):
    return stored(s, s.op(kind, x, list(axes or [-1]), keep_dims=True))


def shifted(s, x, *axes):
    return s.SUB(x, along(s, "REDUCE_MAX", x, *axes))


def normalized(s, logits, *axes):
    powers = s.EXP(logits)
    return s.DIV(stored(s, powers), along(s, "SUM", powers, *axes))


@becomes("SOFTMAX")
def softmax(s):
    return normalized(s, shifted(s, s.x(3, 4, 5)))


@becomes("SOFTMAX")
def softmax_of_two_axes_without_a_shift(s):
    return normalized(s, s.x(3, 4, 5), 1, 2)


@becomes("SOFTMAX")
def softmax_by_a_reciprocal_with_a_seeded_maximum(s):
    x = s.x(3, 5)
    powers = s.EXP(s.SUB(x, s.MAXIMUM(-1e4, along(s, "REDUCE_MAX", x))))
    return s.MUL(s.DIV(1.0, along(s, "SUM", powers)), powers)


@becomes("SOFTMAX MUL")
def twice_a_softmax(s):
    powers = s.EXP(s.x(3, 5))
    return s.MUL(s.DIV(2.0, along(s, "SUM", powers)), powers)


@becomes("TANH MUL SOFTMAX")
def softmax_with_a_temperature(s):
    return normalized(s, s.DIV(shifted(s, s.TANH(s.x(3, 5))), 0.7))


@becomes("SOFTMAX")
def a_temperature_on_an_input_is_beta(s):
    return normalized(s, s.DIV(shifted(s, s.x(3, 5)), 0.7))


@becomes("NEG SOFTMAX")
def a_softmin(s):
    x = s.x(3, 5)
    return normalized(s, s.SUB(along(s, "REDUCE_MIN", x), x))


@becomes("PADV2 SOFTMAX SLICE")
def a_sum_over_padded_rows(s):
    x = s.x(3, 5)
    padded = s.PADV2(x, [[0, 0], [1, 2]], -2.0)
    peak = along(s, "REDUCE_MAX", padded)
    return s.DIV(s.EXP(s.SUB(x, peak)), along(s, "SUM", s.EXP(s.SUB(padded, peak))))


def seeded_powers(s, seed):
    x = s.fed(np.float32([[1, 2, 4], [-np.inf] * 3, [-1e30] * 3, [-50, -60, -np.inf]]))
    powers = s.EXP(s.SUB(x, s.MAXIMUM(along(s, "REDUCE_MAX", x), seed)))
    return powers, along(s, "SUM", powers)


@becomes("REDUCE_MAX GREATER_EQUAL SOFTMAX SELECT_V2")
def an_empty_row_has_an_inverse_of_zero(s):
    powers, total = seeded_powers(s, -1e30)
    return s.MUL(powers, s.SELECT_V2(s.LESS(0.0, total), s.DIV(1.0, total), 0.0))


@becomes("REDUCE_MAX GREATER_EQUAL SOFTMAX SELECT_V2")
def an_empty_row_is_replaced(s):
    powers, total = seeded_powers(s, -1e20)
    return s.SELECT_V2(s.EQUAL(total, 0.0), 0.0, s.DIV(powers, total))


@becomes("REDUCE_MAX GREATER_EQUAL SOFTMAX SELECT_V2")
def a_row_just_below_its_seed_is_not_empty(s):
    powers, total = seeded_powers(s, -20.0)
    return s.SELECT_V2(s.EQUAL(total, 0.0), 0.0, s.DIV(powers, total))


def scaled_apart(s, factor):
    x = s.x(3, 5)
    return normalized(s, s.SUB(s.MUL(x, 0.3), s.MUL(along(s, "REDUCE_MAX", x), factor)))


@becomes("MUL SOFTMAX")
def softmax_with_a_scaled_maximum(s):
    return scaled_apart(s, 0.3)


@becomes("MUL REDUCE_MAX MUL SUB SOFTMAX")
def a_shift_with_another_scale_stays(s):
    return scaled_apart(s, 0.4)


@becomes("TRANSPOSE SOFTMAX TRANSPOSE")
def softmax_of_a_middle_axis(s):
    return normalized(s, shifted(s, s.x(3, 4, 5), 1), 1)


@becomes("TRANSPOSE SOFTMAX TRANSPOSE")
def softmax_of_separate_axes(s):
    return normalized(s, shifted(s, s.x(2, 3, 4, 5), 0, 2), 0, 2)


@becomes("REDUCE_MAX SUB SOFTMAX")
def a_shift_along_the_other_axis_stays(s):
    return normalized(s, shifted(s, s.x(4, 4), 0))


@becomes("REDUCE_MAX SUB SOFTMAX")
def a_shift_by_the_maxima_of_columns_stays(s):
    x = s.x(4, 4)
    return normalized(s, s.SUB(x, s.RESHAPE(s.REDUCE_MAX(x, [0]), [4, 1])))


@becomes("EXP SUM DIV")
def rows_divided_by_the_sums_of_columns(s):
    powers = s.EXP(s.x(4, 4))
    return s.DIV(powers, s.RESHAPE(s.SUM(powers, [0]), [4, 1]))


@becomes("EXP EXP SUM DIV")
def powers_divided_by_the_sum_of_others(s):
    return s.DIV(s.EXP(s.x(3, 5)), along(s, "SUM", s.EXP(s.x(3, 5))))


@becomes("EXP SUM DIV")
def the_sum_is_an_output_too(s):
    powers = s.EXP(s.x(3, 5))
    total = along(s, "SUM", powers)
    return s.DIV(powers, total), total


@becomes("EXP SUM DIV TANH")
def the_powers_have_another_reader(s):
    powers = s.EXP(s.x(3, 5))
    return s.DIV(powers, along(s, "SUM", powers)), s.TANH(stored(s, powers))


def attend(s, mix, axis=-1):
    powers = s.EXP(shifted(s, s.x(2, 4, 4), axis))
    return s.DIV(mix(powers), s.RESHAPE(s.SUM(powers, [axis]), [2, 4, 1]))


@becomes("SOFTMAX BATCH_MATMUL")
def division_after_the_values(s):
    return attend(s, lambda powers: s.BATCH_MATMUL(powers, s.x(2, 4, 3)))


@becomes("SOFTMAX MUL FULLY_CONNECTED")
def division_after_a_dropout_and_constant_values(s):
    return attend(s, lambda powers: s.BATCH_MATMUL(s.MUL(s.x(2, 4, 4), powers), s.normal(4, 3)))


@becomes("SOFTMAX BATCH_MATMUL")
def division_after_values_on_the_left(s):
    powers = s.EXP(s.x(2, 5, 4))
    mixed = s.BATCH_MATMUL(s.x(2, 3, 4), powers, adj_y=True)
    return s.DIV(mixed, s.RESHAPE(s.SUM(powers, [2]), [2, 1, 5]))


@becomes("REDUCE_MAX SUB EXP BATCH_MATMUL SUM DIV")
def the_product_sums_the_other_axis(s):
    return attend(s, lambda powers: s.BATCH_MATMUL(powers, s.x(2, 4, 3), adj_x=True))


@becomes("REDUCE_MAX SUB EXP FULLY_CONNECTED SUM DIV")
def a_bias_is_divided_too(s):
    def layer(powers):
        return s.FULLY_CONNECTED(powers, s.normal(3, 4), s.normal(3), keep_num_dims=True)

    return attend(s, layer)


def log_of_sum(s, x):
    return s.LOG(along(s, "SUM", s.EXP(x)))


@becomes("LOG_SOFTMAX")
def log_softmax(s):
    x = shifted(s, s.x(3, 5))
    return s.SUB(x, log_of_sum(s, x))


@becomes("MUL LOG_SOFTMAX")
def log_softmax_with_a_temperature(s):
    x = s.MUL(shifted(s, s.x(3, 5)), 0.5)
    return s.SUB(x, log_of_sum(s, x))


def less_log_sum_exp(s, x, added=None):
    peak = along(s, "REDUCE_MAX", x)
    return s.SUB(x, s.ADD(added or peak, log_of_sum(s, s.SUB(x, peak))))


@becomes("LOG_SOFTMAX")
def log_softmax_by_log_sum_exp(s):
    return less_log_sum_exp(s, s.x(3, 5))


@becomes("SOFTMAX")
def softmax_by_log_sum_exp(s):
    return s.EXP(less_log_sum_exp(s, s.x(3, 5)))


@becomes("REDUCE_MAX SUB EXP SUM LOG ADD SUB")
def another_shift_is_added_back(s):
    return less_log_sum_exp(s, s.x(3, 5), added=s.x(3, 1))


@becomes("REDUCE_MAX SUB EXP SUM LOG SUB")
def the_shift_is_not_added_back(s):
    x = s.x(3, 5)
    return s.SUB(x, log_of_sum(s, shifted(s, x)))


@becomes("REDUCE_MIN")
def a_minimum_by_negation(s):
    return s.MUL(along(s, "REDUCE_MAX", s.NEG(s.x(3, 4, 5)), 1), -1.0)


@becomes("NEG REDUCE_MAX NEG")
def the_lowest_integer_is_its_own_negation(s):
    return s.NEG(s.REDUCE_MAX(s.NEG(s.fed(np.int32([-(2**31), 3, 5]))), [0]))


@becomes("SUB REDUCE_MAX")
def a_difference_is_no_negation(s):
    return s.REDUCE_MAX(s.SUB(1.0, s.x(3, 5)), [1])


def in_blocks(s, kind, x, fill):
    """The partial results of rows of 10, in blocks of 4."""
    return s.op(kind, s.RESHAPE(s.PADV2(x, [[0, 0], [0, 2]], fill), [-1, 4]), [1])


@becomes("MEAN")
def a_mean_in_two_stages(s):
    return s.DIV(s.SUM(s.RESHAPE(in_blocks(s, "SUM", s.x(5, 10), 0.0), [5, 3]), [1]), 10.0)


@becomes("SUM MUL")
def a_mean_that_counts_the_padding(s):
    return s.MEAN(in_blocks(s, "MEAN", s.x(5, 10), 0.0), [0])


@becomes("REDUCE_MAX")
def a_maximum_in_two_stages(s):
    return s.REDUCE_MAX(in_blocks(s, "REDUCE_MAX", s.x(5, 10), -np.inf), [0])


@becomes("REDUCE_MAX RELU")
def zeros_count_in_a_maximum(s):
    return s.REDUCE_MAX(in_blocks(s, "REDUCE_MAX", s.fed(-s.positive(5, 10)), 0.0), [0])


@becomes("PAD SUM")
def padding_of_an_axis_that_is_kept(s):
    return s.SUM(s.PAD(s.x(5, 10), [[0, 1], [0, 2]]), [1])


@becomes("SUM SUM")
def partial_sums_that_are_regrouped_unevenly(s):
    return s.SUM(s.RESHAPE(s.SUM(s.x(2, 5, 3), [1]), [3, 2]), [1])


def pooled(s, kind, stride=3):
    return s.op(kind, s.x(2, 4, 9, 5), filter_height=2, filter_width=3, stride_h=2, stride_w=stride)


@becomes("SUM")
def partial_sums_by_a_pool(s):
    return s.SUM(s.MUL(pooled(s, "AVERAGE_POOL_2D"), 6.0), [1, 2])


@becomes("AVERAGE_POOL_2D SUM")
def windows_that_overlap(s):
    return s.SUM(pooled(s, "AVERAGE_POOL_2D", stride=2), [1, 2])


@becomes("MAX_POOL_2D SUM")
def a_sum_of_maxima(s):
    return s.SUM(pooled(s, "MAX_POOL_2D"), [1, 2])


@becomes("SUM DIV")
def an_unbiased_mean(s):
    return s.DIV(s.SUM(s.x(3, 5), [1]), 4.0)


@becomes("PADV2")
def a_mask_of_the_padding(s):
    return s.SELECT_V2(np.arange(7) >= 5, 2.0, s.PAD(s.x(3, 5), [[0, 0], [0, 2]]))


@becomes("PAD SELECT_V2")
def a_mask_of_more_than_the_padding(s):
    return s.SELECT_V2(np.arange(7) < 4, s.PAD(s.x(3, 5), [[0, 0], [0, 2]]), 2.0)


def placed(s, start, length):
    return s.PAD(s.x(2, length, 3), [[0, 0], [start, 9 - start - length], [0, 0]])


@becomes("CONCATENATION")
def padded_terms_in_any_order(s):
    return s.ADD(s.ADD(placed(s, 6, 3), placed(s, 0, 2)), placed(s, 2, 4))


@becomes("CONCATENATION PAD")
def padded_terms_that_leave_a_margin(s):
    return s.ADD(placed(s, 1, 3), placed(s, 4, 3))


@becomes("PAD PAD ADD")
def padded_terms_that_overlap(s):
    return s.ADD(placed(s, 0, 5), placed(s, 4, 5))


@becomes("PAD PAD ADD")
def padded_terms_on_a_diagonal(s):
    return s.ADD(s.PAD(s.x(2, 3), [[0, 2], [0, 3]]), s.PAD(s.x(2, 3), [[2, 0], [3, 0]]))


def upsampled(s, factor):
    wide = s.BROADCAST_TO(s.x(20, 1, 3), [20, 2, 3])
    return s.BROADCAST_TO(s.RESHAPE(wide, [4, 1, 30]), [4, factor, 30])


@becomes("RESIZE_NEAREST_NEIGHBOR")
def columns_and_then_rows_are_repeated(s):
    return upsampled(s, 3)


@becomes("BROADCAST_TO BROADCAST_TO")
def a_factor_that_a_resize_would_round(s):
    return upsampled(s, 41)


@becomes("BROADCAST_TO")
def two_broadcasts(s):
    return s.BROADCAST_TO(s.BROADCAST_TO(s.x(4, 1), [4, 3]), [2, 4, 3])


@becomes("MUL MEAN ADD RSQRT MUL FULLY_CONNECTED")
def the_gain_of_a_norm_goes_into_the_next_layer(s):
    x = s.x(3, 5)
    root = s.SQRT(s.ADD(s.DIV(along(s, "SUM", s.MUL(x, x)), 5.0), 1e-5))
    return s.BATCH_MATMUL(s.DIV(s.MUL(x, s.normal(5)), stored(s, root)), s.normal(5, 4))


@becomes("MAXIMUM RSQRT")
def one_over_a_root(s):
    return s.DIV(1.0, s.SQRT(s.MAXIMUM(s.x(7), 0.1)))


@becomes("SQRT DIV MINIMUM")
def a_root_that_may_be_zero(s):
    return s.MINIMUM(s.DIV(1.0, s.SQRT(s.fed(np.float32([0, 4, 9])))), 2.0)


def moments(s, factor):
    x = s.x(3, 5)
    total = along(s, "SUM", x)
    return s.MUL(total, 0.2), s.MUL(s.MUL(total, total), factor)


@becomes("MEAN MUL")
def the_square_of_a_mean(s):
    return moments(s, 0.04)


@becomes("SUM MUL MUL MUL")
def not_the_square_of_a_mean(s):
    return moments(s, 0.0401)


@becomes("MUL MUL")
def a_product_that_is_known(s):
    a, b, c = s.x(3, 1), s.x(3, 5), s.normal(5)
    return s.MUL(c, a), s.MUL(s.MUL(b, a), c)


@becomes("MUL MUL MUL")
def a_product_that_is_not_known(s):
    a, b = s.x(3, 1), s.x(3, 5)
    return s.MUL(a, a), s.MUL(s.MUL(b, a), s.normal(5))


def gate(s, *sources):
    return s.ADD(*(s.FULLY_CONNECTED(x, s.normal(4, x.shape[1]), s.normal(4)) for x in sources))


@becomes("FULLY_CONNECTED FULLY_CONNECTED ADD SPLIT TANH LOGISTIC LOGISTIC")
def the_gates_of_a_cell(s):
    x, h = s.x(2, 3), s.x(2, 5)
    return s.TANH(gate(s, x, h)), s.LOGISTIC(gate(s, h, x)), s.LOGISTIC(gate(s, x, h))


@becomes("FULLY_CONNECTED FULLY_CONNECTED ADD " * 2)
def gates_of_different_states(s):
    x = s.x(2, 3)
    return gate(s, x, s.x(2, 5)), gate(s, x, s.x(2, 5))


def neighbours(s, x, shifts, width=7):
    windows = (s.SLICE(x, [0, start], [3, width]) for start in range(len(shifts)))
    floats = (s.CAST(window, dtype="float32") for window in windows)
    return tuple(s.TANH(s.SUB(shift, y)) for y, shift in zip(floats, shifts, strict=True))


def integers(s):
    return s.fed(s.random.integers(-2, 3, (3, 9), np.int32))


@becomes("CAST SUB TANH SLICE SLICE SLICE")
def one_function_of_three_neighbours(s):
    return neighbours(s, integers(s), [0.5, 0.5, 0.5])


@becomes("CAST SLICE SUB TANH SLICE SUB TANH")
def two_functions_of_neighbours(s):
    return neighbours(s, integers(s), [0.5, 0.25])


@becomes("SLICE CAST SUB TANH " * 2)
def one_function_of_narrow_slices(s):
    return neighbours(s, integers(s), [0.5, 0.5], width=2)


@becomes("EXP SLICE MIRROR_PAD SUB")
def a_function_of_a_pixel_and_of_its_clamped_neighbour(s):
    x = s.x(9)
    return s.SUB(s.EXP(x), s.EXP(s.MIRROR_PAD(s.SLICE(x, [1], [8]), [[0, 1]], mode="SYMMETRIC")))


@becomes("PAD EXP PAD EXP")
def a_function_changes_the_padding(s):
    x = s.x(9)
    return s.EXP(s.PAD(x, [[0, 1]])), s.EXP(s.PAD(x, [[1, 0]]))


@pytest.mark.parametrize("name", CASES)
def test_joining(name):
    build, expected = CASES[name]
    sketch = Sketch()
    outputs = build(sketch)
    graph = sketch.done(*(outputs if isinstance(outputs, tuple) else [outputs]))
    optimized = optimize(graph)
    assert sorted(kind for kind in kinds(optimized) if kind != "RESHAPE") == expected
    assert_equivalent(graph, optimized, sketch.feeds)
