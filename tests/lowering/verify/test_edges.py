"""Models that are wrong only for inputs that no random draw gives, beside right ones."""

from functools import partial

import numpy as np
import pytest

from tests.support.planted import UNIFORM, F, fails, model, passes
from tests.support.steps import step_of, wgsl

ROW = "for (var j = 0u; j < 6u; j++)"


def softmax(seed, result):
    """`result` may use the element `v`, the maximum `m` and the sum `s`."""
    body = f"""var m = {seed}; {ROW} {{ m = max(m, x[6u * i + j]); }}
        var s = 0.0; {ROW} {{ s += exp(x[6u * i + j] - m); }}
        {ROW} {{ let v = x[6u * i + j]; y[6u * i + j] = {result}; }}"""
    return step_of(wgsl(body))


def test_a_row_of_masks():
    def guarded(op, x):
        top = op("MAXIMUM", op("REDUCE_MAX", x, [1], keep_dims=True), F(-1e9))
        terms = op("EXP", op("SUB", x, top))
        return op("DIV", terms, op("MAXIMUM", op("SUM", terms, [1], keep_dims=True), F(1e-20)))

    step = softmax("-1e9", "exp(v - m) / max(s, 1e-20)")
    passes(step, model(guarded, x=(8, 6)))
    fails(step, model(lambda op, x: op("SOFTMAX", x), x=(8, 6)))


@pytest.mark.parametrize("seed", ["-1e30", "-3.4e38"])
def test_a_difference_past_1e30_is_a_fault(seed):
    step = softmax(seed, "select(0.0, exp(v - m) / s, s > 0.0)")
    fails(step, model(lambda op, x: op("SOFTMAX", x), x=(8, 6)))


def test_a_mask_must_cancel_before_anything_is_added_to_it():
    def summed_first(op, x):
        top = op("REDUCE_MAX", x, [1], keep_dims=True)
        total = op("SUM", op("EXP", op("SUB", x, top)), [1], keep_dims=True)
        return op("SUB", x, op("ADD", top, op("LOG", total)))

    fails(softmax("-1e30", "v - m - log(s)"), model(summed_first, x=(8, 6)))
    native = model(lambda op, x: op("LOG_SOFTMAX", x), x=(8, 6))
    passes(softmax("-1e30", "v - m - log(s)"), native)
    passes(softmax("-1e30", "v - (m + log(s))"), native)


def test_a_row_of_negative_values():
    body = "var m = x[64u * i]; for (var j = 1u; j < 64u; j++) { m = max(m, x[64u * i + j]); }"
    step = step_of(wgsl(f"{body} y[i] = m;"))
    passes(step, model(lambda op, x: op("REDUCE_MAX", x, [1]), x=(8, 64)))
    fails(step, model(lambda op, x: op("RELU", op("REDUCE_MAX", x, [1])), x=(8, 64)))


def test_a_row_of_zeros():
    def normalized(floor, op, x):
        total = op("SUM", op("ABS", x), [1], keep_dims=True)
        return op("DIV", x, op("MAXIMUM", total, F(floor)))

    body = f"""var s = 0.0; {ROW} {{ s += abs(x[6u * i + j]); }}
        {ROW} {{ y[6u * i + j] = x[6u * i + j] / max(s, 1e-12); }}"""
    passes(step_of(wgsl(body)), model(partial(normalized, 1e-12), x=(8, 6)))
    fails(step_of(wgsl(body)), model(partial(normalized, 0), x=(8, 6)))


def test_values_that_nearly_tie():
    body = """var best = 0u; var m = x[6u * i];
        for (var j = 1u; j < 6u; j++) {
            let v = x[6u * i + j]; if (v > m + %s * abs(m)) { m = v; best = j; }
        }
        y[i] = best;"""
    exact = model(lambda op, x: op("ARG_MAX", x, 1, dtype="int32"), x=(32, 6))
    passes(step_of(wgsl(body % "0.0", "x y:u32!"), (4,)), exact)
    fails(step_of(wgsl(body % "1e-5", "x y:u32!"), (4,)), exact)


@pytest.mark.parametrize("special", ["50256u", "n"])
def test_a_constant_of_the_kernel_as_data(special):
    text = wgsl(f"y[i] = select(x[i], 0.0, ids[i] == {special});", "x ids:u32 y!", more=UNIFORM)
    step, inputs = step_of(text, params={"n": 50256}), {"x": (8,), "ids": ((8,), "int32")}

    def zeroed(token, op, x, ids):
        return op("SELECT_V2", op("EQUAL", ids, np.int32(token)), F(0), x)

    passes(step, model(partial(zeroed, 50256), **inputs))
    fails(step, model(partial(zeroed, 50300), **inputs))


def test_flags_that_are_all_zero():
    body = """var s = 0.0; var count = 0.0;
        for (var j = 0u; j < 64u; j++) { if (keep[j] != 0u) { s += x[j]; count += 1.0; } }
        y[0] = s / max(count, 1.0);"""

    def mean(floor, op, x, keep):
        kept = op("NOT_EQUAL", keep, np.int32(0))
        count = op("MAXIMUM", op("SUM", op("CAST", kept, dtype="float32"), [1]), F(floor))
        return op("DIV", op("SUM", op("SELECT_V2", kept, x, F(0)), [1]), count)

    step = step_of(wgsl(body, "x keep:u32 y!", 1))
    inputs = {"x": (1, 64), "keep": ((1, 64), "int32")}
    passes(step, model(partial(mean, 1), **inputs))
    fails(step, model(partial(mean, 0), **inputs))


def test_an_offset_that_wraps():
    def forwards(op, x, at):
        return op("GATHER", x, op("ADD", op("MAXIMUM", at, np.int32(0)), np.int32(4)))

    step = step_of(wgsl("y[i] = x[4u + at[i]];", "x at:u32 y!"), sizes={"x": 4 * 16})
    inputs = {"x": (16,), "at": ((8,), "int32")}
    passes(step, model(lambda op, x, at: op("GATHER", x, op("ADD", at, np.int32(4))), **inputs))
    fails(step, model(forwards, **inputs))


def test_an_index_out_of_range_is_not_held_against_a_model():
    """The `if` makes `w` a flag, so it is tried at zero, which hides what index -1 reads."""
    text = wgsl("y[i] = select(0.0, x[ids[i]], w[i] > 0.0); if (w[i] > 9.0) {}", "x ids:i32 w y!")

    def hoisted(op, x, ids, w):
        return op("SELECT_V2", op("GREATER", w, F(0)), op("GATHER", x, ids), F(0))

    built = model(hoisted, x=(16,), ids=((8,), "int32"), w=(8,))
    passes(step_of(text, sizes={"x": 4 * 16}), built)


def test_a_length_at_its_limit():
    def total(most, op, x, n):
        inside = op("LESS", np.arange(450, dtype=np.int32), op("MINIMUM", n, np.int32(most)))
        return op("SUM", op("SELECT_V2", inside, x, F(0)), [1])

    body = "var s = 0.0; for (var j = 0u; j < n[0]; j++) { s += x[450u * i + j]; } y[i] = s;"
    step = step_of(wgsl(body, "x n:u32 y!"), sizes={"x": 4 * 8 * 450})
    passes(step, model(partial(total, 450), x=(8, 450), n=((1,), "int32")))
    fails(step, model(partial(total, 449), x=(8, 450), n=((1,), "int32")))


def test_a_kernel_that_tests_no_data_gets_no_edges():
    step = step_of(wgsl("if (i < 7u) { y[i] = -x[i]; }"))
    assert passes(step, model(lambda op, x: op("NEG", x), x=(7,))).trials == 4
