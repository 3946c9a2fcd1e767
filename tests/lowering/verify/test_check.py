"""Right models pass, and models with one planted fault do not."""

from functools import partial

import numpy as np
import pytest

from grammar.diagnostics import BadInput, UndefinedResult
from grammar.frontend import load
from lowering.verify import check
from lowering.verify.check import verify_step
from lowering.verify.gpu import Shader
from lowering.verify.ports import raw
from lowering.verify.results import Inconclusive, Options
from tests.support.planted import UNIFORM, F, fails, model, passes
from tests.support.steps import require_wgpu, step_of, wgsl

GELU = "0.5 * v * (1.0 + tanh(0.7978845608 * (v + 0.044715 * v * v * v)))"


@pytest.mark.parametrize(
    ("formula", "right", "wrong"),
    [
        ("v * 3.0", lambda op, x: op("MUL", x, F(3)), lambda op, x: op("MUL", x, F(3.00003))),
        ("clamp(v, 0.0, 6.0)", lambda op, x: op("RELU6", x), lambda op, x: op("RELU", x)),
        (
            GELU,
            lambda op, x: op("GELU", x, approximate=True),
            lambda op, x: op("GELU", x, approximate=False),
        ),
        (
            "round(v)",
            lambda op, x: op("ROUND", x),
            lambda op, x: op("FLOOR", op("ADD", x, F(0.5))),
        ),
        (
            "select(1.0 / v, 0.0, v == 0.0)",
            lambda op, x: op("SELECT_V2", op("EQUAL", x, F(0)), F(0), op("DIV", F(1), x)),
            lambda op, x: op("DIV", F(1), x),
        ),
        (
            "v * inverseSqrt(v * v + 1e-5)",
            lambda op, x: op("MUL", x, op("RSQRT", op("ADD", op("MUL", x, x), F(1e-5)))),
            lambda op, x: op("MUL", x, op("RSQRT", op("ADD", op("MUL", x, x), F(1.01e-5)))),
        ),
        (
            "v * v / (1.0 + exp(-clamp(v, -15.0, 15.0)))",
            lambda op, x: op("MUL", op("MUL", x, x), op("LOGISTIC", x)),
            lambda op, x: op("MUL", op("MUL", x, x), op("LOGISTIC", op("MAXIMUM", x, F(-9)))),
        ),
        ("log(v)", lambda op, x: op("LOG", x), lambda op, x: op("SUB", x, F(1))),
        ("(v + 4096.0) - 4096.0", lambda op, x: op("MUL", x, F(1)), lambda op, x: op("ABS", x)),
        (
            "f32(f16(v) * f16(v) + 1h)",
            lambda op, x: op("ADD", op("MUL", x, x), F(1)),
            lambda op, x: op("ADD", op("MUL", x, x), F(1.03)),
        ),
        (
            "select(-3e38, v, i % 4u == 0u)",
            lambda op, x: op("SELECT_V2", np.arange(256) % 4 == 0, x, F(-np.inf)),
            lambda op, x: op("SELECT_V2", np.arange(256) % 4 == 0, op("NEG", x), F(-3e38)),
        ),
    ],
)
def test_element_wise(formula, right, wrong):
    step = step_of(wgsl(f"let v = x[i]; y[i] = {formula};"), (32,))
    passes(step, model(right, x=(256,)))
    fails(step, model(wrong, x=(256,)))


def test_a_long_sum_may_be_reordered_but_not_shortened():
    step = step_of(
        wgsl("var s = 0.0; for (var k = 0u; k < 1024u; k++) { s += x[1024u * i + k]; } y[i] = s;")
    )
    passes(step, model(lambda op, x: op("SUM", x, [1]), x=(8, 1024)))
    fails(step, model(lambda op, x: op("SUM", op("SLICE", x, [0, 0], [8, 1023]), [1]), x=(8, 1024)))


def test_values_on_a_jump_may_fall_either_way():
    step = step_of(wgsl("y[i] = floor(x[i] * 1000.1 * 3.3);", size=64), (64,))

    def floored(scale, op, x):
        return op("FLOOR", op("MUL", x, F(scale)))

    assert passes(step, model(partial(floored, 1000.1 * 3.3), x=(4096,))).worst_error < 1e-3
    fails(step, model(partial(floored, 1000.2 * 3.3), x=(4096,)))


def test_argmax_must_break_ties_as_the_kernel_does():
    body = """var best = 0u;
        for (var k = 1u; k < 12u; k++) { if (x[12u * i + k] %s x[12u * i + best]) { best = k; } }
        y[i] = best;"""
    first = model(lambda op, x: op("ARG_MAX", x, 1, dtype="int32"), x=(32, 12))
    passes(step_of(wgsl(body % ">", "x y:u32!"), (4,)), first)
    fails(step_of(wgsl(body % ">=", "x y:u32!"), (4,)), first)


def test_unsigned_values_use_their_top_bit():
    step = step_of(wgsl("y[i] = max(x[i], 5u);", "x:u32 y:u32!"), (4,))
    fails(step, model(lambda op, x: op("MAXIMUM", x, np.int32(5)), x=((32,), "int32")))


def test_a_conversion_may_saturate_at_the_largest_integer():
    step = step_of(wgsl("y[i] = i32(f32(i / 7u) * 1e20);", "y:i32!"))
    for top, expect in (2**31 - 1, passes), (2**31 - 128, passes), (-(2**31), fails):
        filled = np.int32([0] * 7 + [top])
        expect(step, model(partial(lambda filled, op: op("MAXIMUM", filled, filled), filled)))


def test_the_sine_of_a_huge_angle_means_nothing():
    step = step_of(wgsl("y[i] = sin(f32(x[i]));", "x:i32 y!"), (8,))
    for kind, expect in ("SIN", passes), ("COS", fails):
        wave = partial(lambda kind, op, x: op(kind, op("CAST", x, dtype="float32")), kind)
        expect(step, model(wave, x=((64,), "int32")))


def test_a_sample_includes_the_ragged_end():
    count = 3_000_001
    step = step_of(wgsl(f"if (i < {count}u) {{ y[i] = -x[i]; }}", size=64), (count // 64 + 1,))
    verification = passes(step, model(lambda op, x: op("NEG", x), x=(count,)))
    assert verification.workgroups_run < verification.workgroups
    fails(step, model(lambda op, x: op("NEG", x), x=(count - 1,)), f"element {count - 1}")


def test_unwritten_cells_are_zero_or_kept():
    step, even = step_of(wgsl("if (i % 2u == 0u) { y[i] = x[i]; }")), np.arange(8) % 2 == 0
    zeroed = model(lambda op, x: op("SELECT_V2", even, x, F(0)), x=(8,))
    passes(step, zeroed)
    passes(step, model(lambda op, x, y: op("SELECT_V2", even, x, y), x=(8,), y=(8,)), keep=["y"])
    fails(step, zeroed, keep=["y"])
    fails(step, model(lambda op, x: op("MUL", x, F(1)), x=(8,)))


def test_an_input_that_the_model_ignores_or_invents():
    step = step_of(wgsl("y[i] += x[i];"))
    fails(step, model(lambda op, x: op("MUL", x, F(1)), x=(8,)))
    fails(step, model(lambda op, x, z: op("ADD", x, z), x=(8,), z=(8,)), "an input `z`")


def test_a_model_without_inputs_is_tried_in_every_style():
    step = step_of(wgsl("y[i] = f32(x[i] == 0.0);", size=64))
    fails(step, model(lambda op: op("NEG", np.zeros(64, F))))


def test_indices_are_drawn_from_the_whole_table(fed):
    text = wgsl("y[i] = x[3u * ids[i / 3u] + i % 3u];", "x ids:u32 y!", 6)
    step, inputs = (
        step_of(text, (4,), {"x": 4 * 3 * 1000}),
        {"x": (1000, 3), "ids": ((8,), "int32")},
    )
    passes(step, model(lambda op, x, ids: op("GATHER", x, ids), **inputs))
    assert fed[0]["ids"].max() == 999
    fails(step, model(lambda op, x, i: op("GATHER", x, op("MINIMUM", i, np.int32(998))), **inputs))


def test_scattered_indices_are_distinct(fed):
    step = step_of(wgsl("y[ids[i]] = x[i];", "x ids:u32 y!"), (3,), {"y": 4 * 24})
    scatter = model(lambda op, x, i: op("SCATTER_ND", i, x, [24]), x=(24,), ids=((24, 1), "int32"))
    passes(step, scatter)
    assert sorted(fed[0]["ids"].ravel()) == list(range(24))


def test_indices_that_the_kernel_guards_are_drawn_small_at_last():
    step = step_of(wgsl("if (ids[0] < 1u) { y[0] = x[ids[0]]; }", "x ids:u32 y!", 1))

    def guarded(sign, op, x, ids):
        return op("SELECT_V2", op("EQUAL", ids, np.int32(0)), op("MUL", x, F(sign)), F(0))

    passes(step, model(partial(guarded, 1), x=(1,), ids=((1,), "int32")))
    fails(step, model(partial(guarded, -1), x=(1,), ids=((1,), "int32")))


def test_packed_halves_are_finite():
    step = step_of(wgsl("y[i] = unpack2x16float(x[i]);", "x:u32 y:vec2f!"), (64,))
    verification = passes(
        step, model(lambda op, x: op("CAST", x, dtype="float32"), x=((1024,), "float16"))
    )
    assert verification.compared == 1024 * verification.trials


@pytest.mark.parametrize("broken", [None, 0, 40])
def test_a_dynamic_parameter_is_tried_at_both_ends(broken):
    step = step_of(wgsl("y[i] = x[n + i];", more=UNIFORM), dynamic={"n": 40})

    def build(op, x, n):
        start = (
            n
            if broken is None
            else op("SELECT_V2", op("EQUAL", n, np.int32(broken)), np.int32(1), n)
        )
        return op("GATHER", x, op("ADD", start, np.arange(8, dtype=np.int32)))

    (passes if broken is None else fails)(step, model(build, x=(48,), n=((1,), "int32")))


def test_weights_are_used_as_given():
    step, weights = step_of(wgsl("y[i] = x[i] * w[i];", "x w y!")), np.arange(8, dtype=F)
    scaled = model(lambda op, x: op("MUL", x, weights), x=(8,))
    passes(step, scaled, constants={"w": raw(weights)})
    fails(step, scaled, constants={"w": raw(weights[::-1])})


def test_given_data_is_used():
    step, clipped = (
        step_of(wgsl("y[i] = x[i];")),
        model(lambda op, x: op("MINIMUM", x, F(500)), x=(8,)),
    )
    passes(step, clipped, options=Options(given={"x": np.ones((2, 4))}))
    fails(
        step,
        clipped,
        "is 500.0, and should be 700.0",
        options=Options(given={"x": np.full(8, 700)}),
    )
    with pytest.raises(BadInput, match=r"float64\[7\], but the model takes float32\[8\]"):
        verify_step(step, clipped, options=Options(given={"x": np.ones(7)}))


def test_channels_last_and_resized_inputs(fed):
    step = step_of(wgsl("y[i] = x[i] * f32(i / 6u);"), (3,))
    scaled = model(lambda op, x: op("MUL", x, np.arange(4, dtype=F)), x=(1, 1, 3, 4))
    options = Options(channels_last=frozenset("xy"), shapes={"x": (1, 2, 3, 4)})
    passes(step, scaled, options=options)
    assert fed[0]["x"].shape == (1, 2, 3, 4)
    fails(step, scaled, options=Options(shapes=options.shapes))


def test_a_result_that_is_never_finite_is_inconclusive():
    step = step_of(wgsl("y[i] = sqrt(-1.0 - x[i] * x[i]);"))
    with pytest.raises(Inconclusive, match="not finite") as caught:
        verify_step(step, model(lambda op, x: op("NEG", x), x=(8,)))
    assert "--verify load" in caught.value.diagnostic.help


def test_an_endless_loop_is_inconclusive(monkeypatch):
    monkeypatch.setattr(check, "LONGEST_RUN", 1e4)
    step = step_of(wgsl("y[i] = x[i];\nwhile (i < 9u) {}"))
    with pytest.raises(Inconclusive, match="this code never ends") as caught:
        verify_step(step, model(lambda op, x: op("NEG", x), x=(8,)))
    assert caught.value.diagnostic.span.line == 2


def test_a_racy_kernel_has_no_right_model():
    with pytest.raises(UndefinedResult, match="data race"):
        verify_step(
            step_of(wgsl("y[0] = x[i];")), model(lambda op, x: op("SLICE", x, [7], [1]), x=(8,))
        )


def test_a_result_must_not_depend_on_an_unsaid_subgroup_size():
    text = wgsl("let sum = subgroupAdd(x[i]); if (t == 0u) { y[0] = sum; }", size=32)
    total = model(lambda op, x: op("SUM", x, [1]), x=(1, 32))
    passes(step_of(text, subgroup_size=32), total)
    with pytest.raises(BadInput, match="depends on the subgroup size") as caught:
        verify_step(step_of(text), total)
    assert "--subgroup-size" in caught.value.diagnostic.help


@pytest.mark.parametrize("attribute", ["", "@id(7)"])
def test_wgpu_as_the_reference(attribute):
    require_wgpu()
    text = wgsl(
        "if (i < n) { y[i] = exp(x[i]) * gain; }",
        more=f"{UNIFORM} {attribute} override gain = 2.0;",
    )
    (gain,) = load(text, "k.wgsl").overrides
    step, shader = step_of(text, (900,), params={"n": 7000}), Shader(text, {gain: 2.0})
    right = model(lambda op, x: op("MUL", op("EXP", x), F(2)), x=(7000,))
    verification = passes(step, right, shader=shader)
    assert (verification.reference, verification.workgroups_run) == ("wgpu", 900)
    fails(step, right, "the kernel on wgpu", shader=Shader(text, {gain: 2.01}))


def test_weights_that_are_indices_must_be_in_range():
    step = step_of(wgsl("y[i] = x[ids[i]];", "x ids:u32 y!"), sizes={"x": 4 * 8})
    ids = raw(np.arange(1, 9, dtype=np.uint32))
    with pytest.raises(UndefinedResult, match="index 8 of `x`"):
        verify_step(step, model(lambda op, x: op("NEG", x), x=(8,)), constants={"ids": ids})


def test_floats_that_are_added_as_atomic_words_may_be_reordered():
    body = """var old = atomicLoad(&y[0]);
        loop {
            let sum = bitcast<u32>(bitcast<f32>(old) + x[i]);
            let swap = atomicCompareExchangeWeak(&y[0], old, sum);
            if (swap.exchanged) { break; }
            old = swap.old_value;
        }"""

    def add(factor, op, x, y):
        total = op("MUL", op("SUM", x, [1]), F(factor))
        return op("BITCAST", op("ADD", total, op("BITCAST", y, dtype="float32")), dtype="int32")

    step, inputs = step_of(wgsl(body, "x y:atomic<u32>!"), (4,)), {"y": ((1,), "int32")}
    passes(step, model(partial(add, 1), x=(1, 32), **inputs))
    fails(step, model(partial(add, 1.001), x=(1, 32), **inputs))
