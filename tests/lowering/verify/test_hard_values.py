"""Models that are wrong only on values that real data holds, each beside a right one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from lowering.verify.ports import raw
from lowering.verify.results import Options
from tests.support.planted import UNIFORM, F, fails, model, passes
from tests.support.steps import step_of, wgsl

ROW = "for (var j = 0u; j < 24u; j++)"
AT = "24u * i + j"


def half(op, x):
    return op("CAST", op("CAST", x, dtype="float16"), dtype="float32")


ELEMENT_WISE = {
    "a shift that is multiplied out": (
        "(v - 2019.5) * 365.25",
        lambda op, x: op("MUL", op("SUB", x, F(2019.5)), F(365.25)),
        lambda op, x: op("SUB", op("MUL", x, F(365.25)), F(2019.5 * 365.25)),
    ),
    "a small shift before a large factor": (
        "(v + -1.0) * 1e6",
        lambda op, x: op("MUL", op("SUB", x, F(1)), F(1e6)),
        lambda op, x: op("SUB", op("MUL", x, F(1e6)), F(1e6)),
    ),
    "a reciprocal before a floor": (
        "floor(v / 55.0)",
        lambda op, x: op("FLOOR", op("DIV", x, F(55))),
        lambda op, x: op("FLOOR", op("MUL", x, F(1) / F(55))),
    ),
    "a reciprocal after a shift": (
        "floor((v - 3.0) / 47.0)",
        lambda op, x: op("FLOOR", op("DIV", op("SUB", x, F(3)), F(47))),
        lambda op, x: op("FLOOR", op("MUL", op("SUB", x, F(3)), F(1) / F(47))),
    ),
    "scalings that underflow together": (
        "v * 1e-24 * 1e-24",
        lambda op, x: op("MUL", op("MUL", x, F(1e-24)), F(1e-24)),
        lambda op, x: op("MUL", x, F(0)),
    ),
    "a dropped conversion": (
        "(f32(f16(v)) - v) * 512.0",
        lambda op, x: op("MUL", op("SUB", half(op, x), x), F(512)),
        lambda op, x: op("MUL", x, F(0)),
    ),
    "a dropped clamp": (
        "log(1.0 / (1.0 + exp(-max(v, -45.0))))",
        lambda op, x: op("LOG", op("LOGISTIC", op("MAXIMUM", x, F(-45)))),
        lambda op, x: op("LOG", op("LOGISTIC", x)),
    ),
    "a softplus that overflows": (
        "max(v, 0.0) + log(1.0 + exp(-abs(v)))",
        lambda op, x: op(
            "ADD", op("RELU", x), op("LOG", op("ADD", op("EXP", op("NEG", op("ABS", x))), F(1)))
        ),
        lambda op, x: op("LOG", op("ADD", op("EXP", x), F(1))),
    ),
    "a dropped test of the bits": (
        "select(v, 7.0, (bitcast<u32>(v) << 1u) > 0xff000000u)",
        lambda op, x: op("SELECT_V2", op("NOT_EQUAL", x, x), F(7), x),
        lambda op, x: op("MUL", x, F(1)),
    ),
}


@pytest.mark.parametrize("fault", ELEMENT_WISE)
@pytest.mark.parametrize("workgroups", [8, 20_000])
def test_element_wise(fault, workgroups):
    formula, right, wrong = ELEMENT_WISE[fault]
    step = step_of(wgsl(f"let v = x[i]; y[i] = {formula};"), (workgroups,))
    passes(step, model(right, x=(8 * workgroups,)))
    fails(step, model(wrong, x=(8 * workgroups,)))


@pytest.mark.parametrize(("mean", "expect"), [(2.0, passes), (120.0, passes), (3e5, fails)])
def test_a_batch_norm_may_be_folded_where_few_bits_are_lost(mean, expect):
    means = F(mean) * np.linspace(1, 1.5, 64, dtype=F)
    step = step_of(wgsl("y[i] = (x[i] - m[i]) * 0.07;", "x m y!"), (8,))
    folded = model(lambda op, x: op("SUB", op("MUL", x, F(0.07)), means * F(0.07)), x=(64,))
    expect(step, folded, constants={"m": raw(means)})
    passes(step, folded, constants={"m": raw(means)}, options=Options(will_be_quantized=True))


def test_a_sum_of_differences_is_not_a_difference_of_sums():
    body = f"var s = 0.0; {ROW} {{ s += x[{AT}] - b[{AT}]; }} y[i] = s;"
    step, inputs = step_of(wgsl(body, "x b y!")), {"x": (8, 24), "b": (8, 24)}
    passes(step, model(lambda op, x, b: op("SUM", op("SUB", x, b), [1]), **inputs))
    apart = model(lambda op, x, b: op("SUB", op("SUM", x, [1]), op("SUM", b, [1])), **inputs)
    fails(step, apart, "a large mean")


def test_a_stencil_may_be_added_in_another_order():
    def outer_first(op, x):
        left, middle, right = (op("SLICE", x, [at], [64]) for at in range(3))
        return op("SUB", op("ADD", left, right), op("MUL", middle, F(2)))

    step = step_of(wgsl("y[i] = x[i] - 2.0 * x[i + 1u] + x[i + 2u];"), (8,))
    passes(step, model(outer_first, x=(66,)))


def test_a_variance_is_not_a_difference_of_squares():
    def centred(op, x):
        return op("MEAN", op("SQUARE", op("SUB", x, op("MEAN", x, [1], keep_dims=True))), [1])

    def expanded(op, x):
        return op("SUB", op("MEAN", op("SQUARE", x), [1]), op("SQUARE", op("MEAN", x, [1])))

    body = f"""var m = 0.0; {ROW} {{ m += x[{AT}]; }} m /= 24.0;
        var s = 0.0; {ROW} {{ let d = x[{AT}] - m; s += d * d; }} y[i] = s / 24.0;"""
    passes(step_of(wgsl(body)), model(centred, x=(8, 24)))
    fails(step_of(wgsl(body)), model(expanded, x=(8, 24)), "a large mean")
    # A model may be more accurate than its kernel, or just as inaccurate.
    sloppy = f"""var m = 0.0; var s = 0.0; {ROW} {{ m += x[{AT}]; s += x[{AT}] * x[{AT}]; }}
        y[i] = s / 24.0 - m * m / 576.0;"""
    for build in centred, expanded:
        passes(step_of(wgsl(sloppy)), model(build, x=(8, 24)))


@pytest.mark.parametrize("kind", ["f32", "i32"])
def test_a_mask_of_ones_and_zeros_is_not_multiplied_out(kind):
    def masked(is_expanded, op, x, keep):
        keep = op("CAST", keep, dtype="float32") if kind == "i32" else keep
        if is_expanded:
            return op("SUB", op("ADD", x, op("MUL", keep, F(1e9))), F(1e9))
        return op("ADD", x, op("MUL", op("SUB", F(1), keep), F(-1e9)))

    text = wgsl("y[i] = exp(min(x[i] + (1.0 - f32(keep[i])) * -1e9, 9.0));", f"x keep:{kind} y!")
    inputs = {"x": (64,), "keep": ((64,), {"f32": "float32", "i32": "int32"}[kind])}
    for is_expanded, expect in (False, passes), (True, fails):
        build = partial(masked, is_expanded)
        whole = partial(lambda build, op, *a: op("EXP", op("MINIMUM", build(op, *a), F(9))), build)
        expect(step_of(text, (8,)), model(whole, **inputs))


def test_a_length_that_is_scaled_against_overflow():
    def length(is_scaled, op, x):
        top = op("REDUCE_MAX", op("ABS", x), [1], keep_dims=True) if is_scaled else F(1)
        total = op("SUM", op("SQUARE", op("DIV", x, top)), [1], keep_dims=True)
        return op("MUL", op("SQRT", total), top)

    body = f"""var m = 0.0; {ROW} {{ m = max(m, abs(x[{AT}])); }}
        var s = 0.0; {ROW} {{ let r = x[{AT}] / m; s += r * r; }} y[i] = m * sqrt(s);"""
    step, plain = step_of(wgsl(body)), model(partial(length, False), x=(8, 24))
    passes(step, model(partial(length, True), x=(8, 24)))
    fails(step, plain, "tiny values")
    passes(replace(step, assume_finite=True), plain)


def test_a_pole_that_the_kernel_clamps():
    def limit(root, op, x):
        return op("MINIMUM", root(op, op("SUM", op("SQUARE", x), [1])), F(2))

    body = f"var s = 0.0; {ROW} {{ s += x[{AT}] * x[{AT}]; }} y[i] = min(2.0, 1.0 / sqrt(s));"
    divided = partial(limit, lambda op, s: op("DIV", F(1), op("SQRT", s)))
    passes(step_of(wgsl(body)), model(divided, x=(8, 24)))
    by_itself = partial(limit, lambda op, s: op("DIV", op("SQRT", s), op("MAXIMUM", s, F(1e-30))))
    fails(step_of(wgsl(body)), model(by_itself, x=(8, 24)), "zeros")


def test_a_seed_that_nothing_beats():
    def nearest(is_seeded, op, x):
        at = op("ARG_MIN", x, 1, dtype="int32")
        is_hit = op("LESS", op("REDUCE_MIN", x, [1]), F(3e38))
        return op("SELECT_V2", is_hit, at, np.int32(99)) if is_seeded else at

    body = f"""var best = 3e38; var at = 99;
        {ROW} {{ if (x[{AT}] < best) {{ best = x[{AT}]; at = i32(j); }} }} y[i] = at;"""
    step = step_of(wgsl(body, "x y:i32!"))
    passes(step, model(partial(nearest, True), x=(8, 24)))
    fails(step, model(partial(nearest, False), x=(8, 24)))


@pytest.mark.parametrize("rows", [8, 4096])
def test_what_is_never_read_does_not_matter(rows):
    def total(is_selected, op, x, n):
        inside = op("LESS", np.arange(24, dtype=np.int32), n)
        if is_selected:
            return op("SUM", op("SELECT_V2", inside, x, F(0)), [1])
        return op("SUM", op("MUL", x, op("CAST", inside, dtype="float32")), [1])

    body = f"var s = 0.0; for (var j = 0u; j < n; j++) {{ s += x[{AT}]; }} y[i] = s;"
    step = step_of(wgsl(body, more=UNIFORM), (rows // 8,), dynamic={"n": 24})
    inputs = {"x": (rows, 24), "n": ((1,), "int32")}
    passes(step, model(partial(total, True), **inputs))
    multiplied = model(partial(total, False), **inputs)
    fails(step, multiplied, "never reads")
    passes(replace(step, assume_finite=True), multiplied)


def test_what_only_another_workgroup_reads_is_not_poisoned():
    step = step_of(wgsl("y[i] = x[i];"), (1000,))
    mixed = model(lambda op, x: op("ADD", x, op("MUL", op("SUM", x, [0]), F(0))), x=(8000,))
    passes(step, mixed)


def test_repeated_indices_store_one_value():
    def marked(is_clamped, op, ids):
        counts = op("SCATTER_ND", ids, np.ones(16, F), [30])
        return op("MINIMUM", counts, F(1)) if is_clamped else counts

    step = step_of(wgsl("y[ids[i]] = 1.0;", "ids:u32 y!"), (2,), {"y": 4 * 30})
    passes(step, model(partial(marked, True), ids=((16, 1), "int32")))
    fails(step, model(partial(marked, False), ids=((16, 1), "int32")), "repeated indices")


def test_a_kernel_that_writes_only_for_its_own_constant_is_checked():
    def chosen(sign, op, x, mode):
        return op("SELECT_V2", op("EQUAL", mode, np.int32(7001)), op("MUL", x, F(sign)), F(0))

    step = step_of(wgsl("if (mode[0] == 7001u) { y[i] = x[i]; }", "x mode:u32 y!"))
    passes(step, model(partial(chosen, 1), x=(8,), mode=((1,), "int32")))
    fails(step, model(partial(chosen, -1), x=(8,), mode=((1,), "int32")))


def test_a_kernel_that_writes_only_where_two_inputs_are_equal_is_checked():
    def matched(value, op, x, z):
        return op(
            "SELECT_V2",
            op("EQUAL", op("SUM", op("ABS", op("SUB", x, z)), [1]), F(0)),
            F(value),
            F(0),
        )

    body = f"{ROW} {{ if (x[{AT}] != z[{AT}]) {{ return; }} }} y[i] = 2.0;"
    step, inputs = step_of(wgsl(body, "x z y!")), {"x": (8, 24), "z": (8, 24)}
    passes(step, model(partial(matched, 2), **inputs))
    fails(step, model(partial(matched, 3), **inputs), "all that the kernel tests")


def test_the_one_workgroup_that_writes_is_found():
    step = step_of(wgsl("if (i == 30001u) { y[0] = x[0]; }", size=64), (3000,))
    passes(step, model(lambda op, x: op("MUL", x, F(1)), x=(1,)))
    fails(step, model(lambda op, x: op("NEG", x), x=(1,)))
