"""Rewrites on the values that break them: large offsets, masks, tiny sizes, zeros and NaN.

Each case names the condition that protects it, and must go wrong once that is switched off.
"""

import numpy as np
import pytest

from lowering.fuse import optimize, weights
from lowering.fuse.idioms import activations, softmax, softmax_ops
from lowering.fuse.masking import Mask
from lowering.fuse.rules import (
    affine,
    clamps,
    conversions,
    factors,
    folding,
    masks,
    reductions,
    roots,
)
from lowering.graph.evaluate import evaluate
from lowering.graph.rewriting.editor import Editor
from tests.lowering.fuse.test_joining import along, normalized, seeded_powers, shifted
from tests.lowering.fuse.test_rules import AROUND, dense, gelu_by_parts
from tests.support.graphs import Sketch, interpret, kinds

CASES = {}
CAUSAL = np.tri(4, dtype=bool)


def guarded_by(owner, condition, off=lambda *_: True):
    def register(build):
        CASES[build.__name__] = build, (owner, condition, off)
        return build

    return register


def near(s, centre, spread, *shape):
    return s.fed(np.float32(centre + spread * s.normal(*shape).astype(float)))


@guarded_by(affine, "can_regroup")
def metres_from_an_origin(s):
    return s.ADD(s.MUL(s.SUB(near(s, 51.4779, 1e-4, 40), 51.4779), 111320.0), 2.0)


@guarded_by(affine, "can_regroup")
def a_small_scale_after_a_large_origin(s):
    return s.MUL(s.MUL(s.SUB(near(s, 101325, 0.1, 40), 101325.0), 1e-2), 3e-2), s.ADD(
        s.MUL(s.SUB(near(s, 101325, 0.1, 40), 101325.0), 1e-4), 1e-5
    )


@guarded_by(affine, "can_regroup")
def a_padding_mask_with_a_bonus(s):
    return s.ADD(s.MUL(s.SUB(1.0, s.fed(np.float32([1, 1, 0]))), -1e9), 0.5)


@guarded_by(affine, "can_regroup")
def a_shift_there_and_back(s):
    return s.SUB(s.ADD(near(s, 0, 1e-6, 40), 100.0), 100.0)


@guarded_by(affine, "is_moderate")
def two_scales_whose_product_vanishes(s):
    return s.MUL(s.MUL(near(s, 0, 1e30, 9), 1e-25), 1e-25)


@guarded_by(Editor, "feeds_a_jump", lambda *_: False)
def a_quotient_that_is_floored_far_away(s):
    y = s.DIV(s.MUL(s.fed(np.arange(400, dtype=np.float32).reshape(-1, 1)), 2.0), 82.0)
    for _ in range(30):
        y = s.MAXIMUM(y, s.fed(np.zeros((400, 1), np.float32)))
    return s.FLOOR(s.REDUCE_MAX(s.CONCATENATION(y, y, axis=1), [1]))


@guarded_by(folding, "shift_can_enter")
def a_layer_on_differences_from_an_origin(s):
    return dense(s, s.SUB(near(s, 200, 1e-3, 3, 8), 200.0))


@guarded_by(folding, "MOST_DEVIATIONS", np.inf)
def a_layer_on_readings_many_deviations_from_zero(s):
    origin = 100 * s.positive(8)
    return dense(s, s.MUL(s.SUB(near(s, origin, 1e-3, 3, 8), origin), 1e3 * s.positive(8)))


@guarded_by(folding, "bias_can_absorb")
def a_layer_that_picks_a_reading(s):
    picked = s.BATCH_MATMUL(near(s, 51.4779, 1e-4, 9, 4), np.eye(4, 2, dtype=np.float32))
    return s.MUL(s.SUB(picked, 51.4779), 111320.0)


@guarded_by(folding, "bias_can_absorb")
def a_layer_that_is_rounded_by_a_shift(s):
    return s.SUB(s.ADD(dense(s, s.x(9, 32)), 12582912.0), 12582912.0)


@guarded_by(weights, "SMALLEST_WEIGHT", 0)
def weights_that_would_vanish(s):
    return s.MUL(s.BATCH_MATMUL(near(s, 0, 1e30, 3, 4), s.normal(4, 5) * np.float32(1e-32)), 1e-11)


@guarded_by(folding, "is_mild")
def queries_that_would_vanish(s):
    return s.MUL(s.BATCH_MATMUL(near(s, 0, 1e-32, 8, 2), near(s, 0, 1e30, 2, 9)), 1e-11)


@guarded_by(factors, "keeps_its_range")
def a_square_that_vanishes_unless_scaled_first(s):
    a, b, c = near(s, 0, 1e-25, 9), near(s, 0, 1e25, 9), near(s, 0, 1e-25, 9)
    return s.MUL(s.MUL(a, b), c), s.ADD(s.MUL(a, c), s.x(9))


@guarded_by(roots, "avoids_zero")
def the_inverse_root_of_zero(s):
    return s.MINIMUM(s.RSQRT(s.fed(np.float32([0, 4, 9]))), 2.0)


@guarded_by(roots, "avoids_zero")
def a_root_that_a_shift_brings_to_zero(s):
    return s.MINIMUM(s.DIV(1.0, s.SQRT(s.ADD(s.fed(np.float32([-1, 3, 8])), 1.0))), 2.0)


@guarded_by(softmax_ops, "can_scale_first")
def a_temperature_on_large_logits(s):
    return normalized(s, s.DIV(shifted(s, near(s, 1e6, 1, 3, 5)), 0.7))


@guarded_by(softmax, "is_tested_for_nan", lambda *_: False)
def a_row_far_below_the_seed_of_its_maximum(s):
    x = s.fed(np.float32([[1, 2, 3], [-1e9] * 3]))
    y = normalized(s, s.SUB(x, s.MAXIMUM(along(s, "REDUCE_MAX", x), -1e4)))
    return s.SELECT_V2(s.NOT_EQUAL(y, y), 0.0, y)


@guarded_by(softmax, "is_decided")
def a_floor_under_a_sum_whose_seed_is_high(s):
    powers, total = seeded_powers(s, -20.0)
    return s.DIV(powers, s.MAXIMUM(total, 1e-9))


@guarded_by(softmax, "ONE_ROUNDING", 1)
def an_epsilon_that_a_sum_does_not_swallow(s):
    powers, total = seeded_powers(s, -1e30)
    return s.DIV(powers, s.ADD(total, 0.01))


def over_a_causal_sum(s):
    powers = s.EXP(s.x(4, 4))
    return s.DIV(powers, along(s, "SUM", s.SELECT_V2(CAUSAL, powers, 0.0)))


@guarded_by(softmax, "is_masked_later")
def shares_that_the_sum_leaves_out(s):
    return over_a_causal_sum(s)


@guarded_by(Mask, "implies")
def shares_under_another_mask_than_their_sum(s):
    return s.SELECT_V2(CAUSAL.T, over_a_causal_sum(s), 0.0)


@guarded_by(reductions, "_is_made_whole", lambda *_: False)
def a_mean_that_is_floored(s):
    return s.FLOOR(s.MEAN(s.fed(np.ones((3, 41), np.float32)), [1]))


@guarded_by(masks, "hides_no_operand")
def a_key_that_is_never_read(s):
    keys = s.normal(3, 4)
    keys[:, 3] = np.nan
    scores = s.BATCH_MATMUL(s.x(4, 3), s.fed(keys))
    return s.SOFTMAX(s.SELECT_V2(np.tri(4, k=-1, dtype=bool) | (np.arange(4) == 0), scores, -1e30))


@guarded_by(masks, "is_outweighed")
def scores_below_their_mask(s):
    return s.SOFTMAX(
        s.SELECT_V2(CAUSAL, s.BATCH_MATMUL(near(s, 1e5, 1, 4, 3), near(s, -1e5, 1e4, 3, 4)), -1e9)
    )


@guarded_by(clamps, "is_within")
def a_maximum_whose_padding_an_input_is_below(s):
    row = s.fed(np.float32([[1, 2, 3], [-np.inf] * 3]))
    return along(s, "REDUCE_MAX", s.PADV2(row, [[0, 0], [0, 1]], -1e30))


@guarded_by(conversions, "is_finer_than_the_model")
def the_low_half_of_a_float(s):
    x = s.x(9)
    s.steps = (0,)
    high = s.CAST(x, dtype="float16")
    s.steps = (1,)
    return s.CAST(s.MUL(s.SUB(x, s.CAST(high, dtype="float32")), 2048.0), dtype="float16")


@guarded_by(activations, "is_activation")
def gelu_with_a_spike(s):
    x = s.fed(np.float32([-1, 3.0037, 2]))
    return s.ADD(gelu_by_parts(s, x), s.EXP(s.MUL(s.SQUARE(s.SUB(x, 3.0037)), -1e12)))


@guarded_by(activations, "is_activation")
def gelu_with_a_threshold_far_out(s):
    x = s.fed(np.float32([-1, 3e7, 2]))
    return s.MUL(gelu_by_parts(s, x), s.MUL(s.SIGN(s.SUB(2e7, x)), s.SIGN(s.SUB(3e38, x))))


def agrees(build):
    s = Sketch()
    outputs = build(s)
    graph = s.done(*(outputs if isinstance(outputs, tuple) else [outputs]))
    optimized = optimize(graph)
    feeds = {key: s.feeds[key].reshape(x.shape) for key, x in optimized.inputs.items()}
    actual = interpret(optimized, feeds)
    for key, wanted in evaluate(graph, s.feeds).items():
        wanted = wanted.ravel().astype(float)
        typical = np.abs(wanted[np.abs(wanted) < 1e5]).mean()
        if not np.allclose(actual[key].ravel(), wanted, rtol=2e-5, atol=2e-5 * typical):
            return False
    return True


@pytest.mark.parametrize("name", CASES)
def test_values_are_kept(name):
    assert agrees(CASES[name][0])


@pytest.mark.parametrize("name", CASES)
def test_the_condition_is_needed(name, monkeypatch):
    build, switch = CASES[name]
    monkeypatch.setattr(*switch)
    assert not agrees(build)


def test_a_pool_keeps_padding_that_an_input_can_be_below():
    s = Sketch()
    padded = s.PADV2(s.fed(np.full((1, 4, 4, 2), -1e35, np.float32)), AROUND, -1e30)
    graph = s.done(s.MAX_POOL_2D(padded, filter_height=3, filter_width=3))
    assert interpret(optimize(graph), s.feeds)["y0"].max() == np.float32(-1e30)


def erf_by_polynomial(s, x):
    """Abramowitz and Stegun, 7.1.26."""
    t = s.DIV(1.0, s.ADD(s.MUL(s.ABS(x), 0.3275911), 1.0))
    series = s.MUL(t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = s.MUL(s.ADD(series, coefficient), t)
    return s.MUL(s.SIGN(x), s.SUB(1.0, s.MUL(series, s.EXP(s.NEG(s.MUL(x, x))))))


def cubic(s, x, scale):
    return s.MUL(s.ADD(x, s.MUL(s.POW(x, 3.0), 0.044715)), scale * 0.7978845608)


GELUS = {
    "erf": lambda s, x: s.MUL(s.MUL(x, 0.5), s.ADD(erf_by_polynomial(s, s.DIV(x, 2**0.5)), 1.0)),
    "logistic": lambda s, x: s.MUL(x, s.LOGISTIC(cubic(s, x, 2))),
    "quotient": lambda s, x: s.DIV(x, s.ADD(s.EXP(cubic(s, x, -2)), 1.0)),
    "difference": lambda s, x: s.SUB(x, s.DIV(x, s.ADD(s.EXP(cubic(s, x, 2)), 1.0))),
    "sum": lambda s, x: s.MUL(s.ADD(x, s.MUL(x, s.TANH(cubic(s, x, 1)))), 0.5),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu_is_proved_in_its_usual_forms(form):
    s = Sketch()
    assert kinds(optimize(s.done(GELUS[form](s, s.x(9))))) == ["GELU"]
