"""Each rewrite beside a near miss that must not be rewritten. Values are checked in every case."""

import numpy as np
import pytest

from lowering.fuse import Promises, optimize
from lowering.graph.ir import Quantization
from tests.support.graphs import Sketch, assert_equivalent, kinds

AROUND = [[0, 0], [1, 1], [1, 1], [0, 0]]
CASES = {}


def becomes(expected, **promises):
    def register(build):
        CASES[build.__name__] = build, expected.split(), Promises(**promises)
        return build

    return register


def conv(s, x, **options):
    return s.CONV_2D(x, s.normal(5, 3, 3, x.shape[3]), s.normal(5), **options)


def dense(s, x, units=5):
    return s.BATCH_MATMUL(x, s.normal(x.shape[-1], units))


def packed(s, rows, columns, dtype="int8", axis=0):
    count = (rows, columns)[axis]
    scales = Quantization(s.positive(count), np.zeros(count, np.int64), axis)
    return s.DEQUANTIZE(s.constant(s.random.integers(-8, 8, (rows, columns)), scales, dtype))


@becomes("MUL ADD")
def batch_norm(s):
    centred = s.SUB(s.x(4, 6), s.normal(4, 1))
    return s.ADD(s.MUL(s.DIV(centred, s.positive(4, 1)), s.normal(4, 1)), s.normal(4, 1))


@becomes("MUL MUL")
def scales_of_rows_and_of_columns(s):
    return s.MUL(s.MUL(s.x(4, 6), s.normal(4, 1)), s.normal(6))


@becomes("ADD SUB")
def rounding_by_a_large_shift(s):
    return s.SUB(s.ADD(s.x(9), 12582912.0), 12582912.0)


@becomes("ADD MUL ADD")
def a_mask_is_not_scaled(s):
    return s.ADD(s.MUL(s.ADD(s.x(2), np.float32([0, -1e30])), 0.5), 1.0)


@becomes("MUL DIV FLOOR")
def a_floor_needs_the_exact_quotient(s):
    return s.FLOOR(s.DIV(s.MUL(s.fed(np.arange(400, dtype=np.float32)), 3.0), 41.0))


@becomes("TANH")
def neutral_operands(s):
    return s.TANH(s.DIV(s.ADD(s.x(3), np.zeros(3, np.float32)), 1.0))


@becomes("CONV_2D")
def batch_norm_and_relu6_fold_into_a_convolution(s):
    y = s.ADD(s.MUL(conv(s, s.PAD(s.x(1, 5, 6, 2), AROUND)), s.normal(5)), s.normal(5))
    return s.MINIMUM(s.MAXIMUM(s.RESHAPE(y, [-1]), 0.0), 6.0)


@becomes("DEPTHWISE_CONV_2D")
def a_scale_folds_into_a_depthwise_filter(s):
    return s.MUL(
        s.DEPTHWISE_CONV_2D(s.x(1, 4, 4, 2), s.normal(1, 2, 2, 4), s.normal(4)), s.normal(4)
    )


@becomes("TRANSPOSE_CONV")
def a_transposed_convolution_gains_a_bias(s):
    y = s.TRANSPOSE_CONV(
        [1, 6, 4, 3], s.normal(3, 2, 2, 2), s.x(1, 3, 2, 2), stride_h=2, stride_w=2
    )
    return s.RELU(s.ADD(s.MUL(y, s.normal(3)), s.normal(3)))


@becomes("TANH FULLY_CONNECTED FULLY_CONNECTED")
def a_scale_and_a_shift_go_into_every_layer_after_them(s):
    y = s.ADD(s.MUL(s.TANH(s.x(3, 4)), s.normal(4)), s.normal(4))
    return dense(s, y), s.RELU(dense(s, y))


@becomes("MUL FULLY_CONNECTED TANH")
def a_scale_that_is_needed_anyway_stays(s):
    y = s.MUL(s.x(3, 4), s.normal(4))
    return dense(s, y), s.TANH(y)


@becomes("ADD CONV_2D")
def a_shift_cannot_pass_padding(s):
    return conv(s, s.ADD(s.x(1, 5, 6, 2), s.normal(2)), padding="SAME")


@becomes("DEQUANTIZE RESHAPE BATCH_MATMUL")
def blocks_are_not_transposed_on_every_run(s):
    return s.BATCH_MATMUL(s.x(2, 3), s.RESHAPE(packed(s, 6, 8, "int4"), [3, 16]))


@becomes("CONV_2D MUL")
def a_scale_after_an_activation_stays(s):
    return s.MUL(s.RELU(conv(s, s.x(1, 5, 6, 2))), s.normal(5))


@becomes("CONV_2D ADD")
def a_shift_for_each_column_is_no_bias(s):
    return s.ADD(conv(s, s.x(1, 7, 7, 2)), s.normal(5, 1))


@becomes("FULLY_CONNECTED RELU")
def an_output_survives_fusion(s):
    y = dense(s, s.x(3, 4))
    return y, s.RELU(y)


@becomes("FULLY_CONNECTED MINIMUM")
def an_unnamed_clamp_stays(s):
    return s.MINIMUM(dense(s, s.x(3, 4)), 0.0)


@becomes("FULLY_CONNECTED ADD")
def a_run_time_bias_would_cost_delegation(s):
    return s.ADD(dense(s, s.x(3, 4)), s.x(5))


@becomes("CONV_2D")
def a_run_time_bias_joins_a_run_time_filter(s):
    y = s.CONV_2D(s.x(1, 4, 4, 2), s.x(3, 2, 2, 2), np.zeros(3, np.float32))
    return s.RELU(s.ADD(y, s.x(3)))


@becomes("DEQUANTIZE FULLY_CONNECTED")
def packed_weights_take_a_scale_and_a_transpose(s):
    return s.ADD(
        s.MUL(s.BATCH_MATMUL(s.x(3, 4), packed(s, 4, 6, axis=1)), s.positive(6)), s.normal(6)
    )


@becomes("DEQUANTIZE FULLY_CONNECTED TRANSPOSE")
def packed_weights_on_the_left_are_transposed_while_packed(s):
    return s.BATCH_MATMUL(packed(s, 4, 6), s.x(5, 4), adj_x=True, adj_y=True)


@becomes("DEQUANTIZE RESHAPE FULLY_CONNECTED")
def block_scales_take_a_scale(s):
    weights = s.RESHAPE(packed(s, 6, 8, "int4"), [3, 16])
    return s.MUL(s.BATCH_MATMUL(s.x(2, 16), weights, adj_y=True), s.positive(3))


@becomes("DEQUANTIZE FULLY_CONNECTED MUL")
def packed_scales_stay_positive(s):
    return s.MUL(s.BATCH_MATMUL(s.x(3, 4), packed(s, 6, 4), adj_y=True), -s.positive(6))


@becomes("FULLY_CONNECTED BATCH_MATMUL")
def a_score_scale_goes_into_the_projection(s):
    return s.MUL(s.BATCH_MATMUL(dense(s, s.x(3, 4)), s.TRANSPOSE(s.x(7, 5), [1, 0])), 0.3)


@becomes("MUL BATCH_MATMUL")
def few_queries_are_scaled_instead_of_many_scores(s):
    return s.DIV(s.BATCH_MATMUL(s.x(9, 2), s.x(2, 8)), 3.0)


@becomes("MUL MEAN")
def an_input_takes_the_shape_that_its_readers_want(s):
    x = s.x(1, 12)
    return s.MEAN(s.RESHAPE(s.MUL(x, x), [3, 4]), [1])


@becomes("SUM")
def a_sum_in_two_stages(s):
    return s.SUM(s.RESHAPE(s.SUM(s.x(2, 3, 4, 5), [2]), [1, 2, 3, 5]), [1, 3])


@becomes("SUM REDUCE_MAX")
def a_maximum_of_sums(s):
    return s.REDUCE_MAX(s.SUM(s.x(2, 3, 4), [2]), [1])


@becomes("MEAN")
def a_reduction_runs_on_the_axes_that_were_merged_for_it(s):
    return s.MEAN(s.RESHAPE(s.x(1, 3, 5, 4), [15, 4]), [0])


@becomes("FULLY_CONNECTED BATCH_MATMUL MUL")
def a_square_is_not_scaled_through_one_factor(s):
    y = dense(s, s.x(3, 4))
    return s.MUL(s.BATCH_MATMUL(y, y, adj_y=True), 0.3)


@becomes("BATCH_MATMUL")
def a_transposed_product_swaps_its_factors(s):
    return s.TRANSPOSE(s.BATCH_MATMUL(s.x(2, 3, 4), s.x(2, 5, 4), adj_y=True), [0, 2, 1])


@becomes("FULLY_CONNECTED")
def a_constant_matrix_times_a_column(s):
    return s.BATCH_MATMUL(s.normal(5, 4), s.x(4, 1))


@becomes("PAD CONV_2D")
def same_padding_puts_the_odd_cell_last(s):
    return conv(s, s.PAD(s.x(1, 6, 6, 2), AROUND), stride_h=2, stride_w=2)


@becomes("CONV_2D")
def padding_at_an_odd_size_is_same(s):
    return conv(s, s.PAD(s.x(1, 7, 5, 2), AROUND), stride_h=2, stride_w=2)


@becomes("MAX_POOL_2D")
def minus_infinity_is_same_for_a_maximum(s):
    return s.MAX_POOL_2D(s.PADV2(s.x(1, 4, 5, 2), AROUND, -np.inf), filter_height=3, filter_width=3)


@becomes("PAD MAX_POOL_2D")
def zero_is_not_same_for_a_maximum(s):
    return s.MAX_POOL_2D(s.PAD(s.x(1, 4, 5, 2), AROUND), filter_height=3, filter_width=3)


@becomes("RELU PAD MAX_POOL_2D")
def after_a_relu_zero_is_low_enough(s):
    padded = s.PADV2(s.RELU(s.x(1, 4, 4, 2)), AROUND, -np.inf)
    return s.MAX_POOL_2D(padded, filter_height=3, filter_width=3, stride_h=2, stride_w=2)


@becomes("PAD AVERAGE_POOL_2D")
def an_average_counts_explicit_padding(s):
    return s.AVERAGE_POOL_2D(s.PAD(s.x(1, 4, 5, 2), AROUND), filter_height=3, filter_width=3)


@becomes("TANH EXP")
def an_arena_vanishes(s):
    stored = s.RESHAPE(s.BITCAST(s.TANH(s.x(2, 3)), dtype="int8"), [-1])
    arena = s.CONCATENATION(np.zeros(8, np.int8), stored, s.fed(np.int8([1, 2])), axis=0)
    return s.EXP(s.BITCAST(s.RESHAPE(s.SLICE(arena, [8], [24]), [2, 3, 4]), dtype="float32"))


@becomes("SPLIT")
def equal_slices(s):
    x = s.x(3, 6)
    return [s.SLICE(x, [0, start], [3, 2]) for start in (4, 0, 2)]


@becomes("SPLIT_V")
def unequal_slices(s):
    x = s.x(3, 6)
    return s.SLICE(x, [0, 0], [3, 2]), s.STRIDED_SLICE(x, [0, 2], [3, 6], [1, 1])


@becomes("TANH SLICE SLICE EXP")
def an_uneven_split_would_part_the_delegate(s):
    x = s.TANH(s.x(3, 6))
    return s.SLICE(x, [0, 0], [3, 2]), s.EXP(s.SLICE(x, [0, 2], [3, 4]))


@becomes("FULLY_CONNECTED MINIMUM")
def half_of_a_unit_clamp_is_fused(s):
    return s.RELU_0_TO_1(dense(s, s.x(3, 4)))


@becomes("SLICE SLICE")
def slices_with_a_gap(s):
    x = s.x(3, 6)
    return s.SLICE(x, [0, 0], [3, 2]), s.SLICE(x, [0, 3], [3, 3])


@becomes("NEG")
def a_cast_that_loses_nothing(s):
    return s.NEG(s.CAST(s.CAST(s.fed(np.int32([-5, 2**31 - 1])), dtype="uint32"), dtype="int32"))


@becomes("CAST CAST")
def a_cast_that_rounds(s):
    return s.CAST(s.CAST(s.fed(np.int32([2**24 + 1])), dtype="float32"), dtype="int32")


@becomes("CAST CAST")
def rounding_to_half(s):
    return s.CAST(s.CAST(s.x(9), dtype="float16"), dtype="float32")


@becomes("BATCH_MATMUL ADD SOFTMAX", finite=True)
def a_causal_mask_whose_first_row_is_all_masked(s):
    scores = s.BATCH_MATMUL(s.fed(s.normal(2, 4, 3) * 30), s.x(2, 3, 4))
    return s.SOFTMAX(s.SELECT_V2(np.tri(4, k=-1, dtype=bool), scores, -1e9))


@becomes("BATCH_MATMUL SELECT_V2 ADD SOFTMAX", finite=True)
def a_run_time_mask_is_made_once_for_all_rows(s):
    scores = s.BATCH_MATMUL(s.x(70, 3), s.x(3, 70))
    return s.SOFTMAX(s.SELECT_V2(s.fed(s.normal(70) > 0), -1e9, scores))


@becomes("BATCH_MATMUL ADD SELECT_V2 SOFTMAX")
def scores_that_hold_another_mask(s):
    scores = s.ADD(s.BATCH_MATMUL(s.x(3, 2), s.x(2, 3)), s.fed(np.float32([-1e9, 0, 0])))
    return s.SOFTMAX(s.SELECT_V2(np.tri(3, dtype=bool), scores, -1e9))


@becomes("FULLY_CONNECTED")
def a_bias_for_each_part_of_a_row(s):
    return s.ADD(s.RESHAPE(dense(s, s.x(3, 4), 6), [9, 2]), s.normal(2))


def gelu_by_parts(s, x, cubic=0.044715):
    inner = s.MUL(s.ADD(x, s.MUL(s.MUL(s.MUL(x, x), x), cubic)), 0.7978845608)
    return s.MUL(s.MUL(x, 0.5), s.ADD(s.TANH(inner), 1.0))


@becomes("FULLY_CONNECTED GELU")
def gelu_over_several_steps(s):
    return gelu_by_parts(s, s.ADD(dense(s, s.x(3, 4)), 0.25))


@becomes("MUL MUL MUL ADD MUL MUL TANH ADD MUL")
def nearly_gelu(s):
    return gelu_by_parts(s, s.x(9), cubic=0.0447)


@becomes("MUL")
def a_square_needs_no_abs(s):
    size = s.ABS(s.x(5))
    return s.MUL(size, size)


@becomes("LOG SELECT_V2 SOFTMAX")
def a_mask_that_hides_nan(s):
    x = s.fed(np.float32([[1, -1], [2, 3]]))
    return s.SOFTMAX(s.SELECT_V2(np.tri(2, dtype=bool), s.LOG(x), -1e30))


@becomes("ADD")
def broadcasting_is_implicit(s):
    return s.ADD(s.x(3, 4), s.BROADCAST_TO(s.x(4), [3, 4]))


@becomes("RESHAPE RESHAPE")
def each_output_has_a_tensor_of_its_own(s):
    x = s.x(2, 3)
    return x, s.TRANSPOSE(s.TRANSPOSE(x, [1, 0]), [1, 0])


@pytest.mark.parametrize("name", CASES)
def test_rewrite(name):
    build, expected, promises = CASES[name]
    sketch = Sketch()
    outputs = build(sketch)
    graph = sketch.done(*(outputs if isinstance(outputs, list | tuple) else [outputs]))
    optimized = optimize(graph, promises=promises)
    assert kinds(optimized) == expected
    assert_equivalent(graph, optimized, sketch.feeds)


def test_loop_bodies_are_optimized():
    s, cond, body = Sketch(), Sketch(), Sketch()
    state = [s.constant(0), s.x(2, 5), s.x(3)]
    turn, *_ = (cond.fed(np.zeros(t.shape, t.dtype)) for t in state)
    test = cond.done(cond.LESS(turn, 3))
    turn, x, unchanged = (body.fed(np.zeros(t.shape, t.dtype)) for t in state)
    step = body.done(body.ADD(turn, 1), body.RELU(body.ADD(dense(body, x), 0.5)), unchanged)
    graph = s.done(*s.ops("WHILE", *state, cond=test, body=step)[1:])
    optimized = optimize(graph)
    assert kinds(optimized.ops[0].options["body"]) == ["ADD", "FULLY_CONNECTED"]
    assert_equivalent(graph, optimized, s.feeds)


def test_loop_state_may_be_swapped_repeated_or_constant():
    s, cond, body = Sketch(), Sketch(), Sketch()
    state = [s.constant(True), s.constant(0), *(s.x(3) for _ in range(5))]
    going, *_ = (cond.fed(np.zeros(t.shape, t.dtype)) for t in state)
    _, turn, a, b, *_ = (body.fed(np.zeros(t.shape, t.dtype)) for t in state)
    total, fixed = body.ADD(a, b), body.constant(body.normal(3))
    step = body.done(body.LESS(turn, 2), body.ADD(turn, 1), b, a, total, total, fixed)
    graph = s.done(*s.ops("WHILE", *state, cond=cond.done(going), body=step)[2:])
    assert_equivalent(graph, optimize(graph), s.feeds)


def test_halves_between_steps_stay_float32_only_in_a_quantized_model():
    s = Sketch()
    s.steps = (0,)
    stored = s.CAST(s.TANH(s.x(4)), dtype="float16")
    s.steps = (1,)
    result = s.EXP(s.CAST(stored, dtype="float32"))
    assert kinds(optimize(s.done(result))) == ["TANH", "CAST", "CAST", "EXP"]
    halves = s.done(s.CAST(result, dtype="float16"))
    assert kinds(optimize(halves)) == ["TANH", "CAST", "CAST", "EXP", "CAST"]
    assert kinds(optimize(halves, promises=Promises(quantized=True))) == ["TANH", "EXP", "CAST"]


def test_a_fused_op_credits_every_step():
    s = Sketch()
    y = s.x(2, 3)
    for step, layer in enumerate([lambda x: dense(s, x), lambda x: s.ADD(x, 1.0), s.RELU]):
        s.steps = (step,)
        y = layer(y)
    (op,) = optimize(s.done(y)).ops
    assert op.steps == (0, 1, 2)
