"""Values that a loop carries: those with a closed form get it, and look-alikes keep their own."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers
from tests.support.references import softmax

X = floats(5, 45)
KEEP = integers(0, 2, 5, 45) * (np.arange(5) != 2)[:, None]  # row 2 is masked all along


def scan(start, step, result, buffers="x y!"):
    loop = f"for (var k = 0; k < 45; k++) {{ let at = i32(i) * 45 + k; let v = x[at]; {step} }}"
    return each(5, f"{start} {loop} y[i] = {result};", buffers)


@pytest.mark.parametrize(
    ("start", "is_first", "more"),
    [("", "k == 0", ""), ("", "best < 0", ""), ("var fresh = true;", "fresh", "fresh = false;")],
    ids=["counter", "index", "flag"],
)
def test_an_argmax_that_takes_its_first_value_unseen(start, is_first, more):
    step = f"if ({is_first} || v > top) {{ top = v; best = k; {more} }}"
    model = scan(f"{start} var top = 0.0; var best = -1;", step, "best", "x y:i32!")
    assert model.arithmetic == ["ARG_MAX"]
    model.check((X - 9).argmax(1), x=X - 9)


def test_a_masked_minimum_keeps_its_start_where_it_sees_nothing():
    step = "if (keep[at] == 0) { continue; } if (best < 0 || v < low) { low = v; best = k; }"
    model = scan("var low = 7.0; var best = -1;", step, "low + f32(best)", "x keep:i32 y!")
    assert model.is_native
    masked = np.where(KEEP, X + 9, np.inf)
    model.check(np.where(KEEP.any(1), masked.min(1) + masked.argmin(1), 6), x=X + 9, keep=KEEP)


@pytest.mark.parametrize(
    ("first", "ops", "expected"),
    [("v", ["SUM"], X.sum(1)), ("2.0 * v", None, X.sum(1) + X[:, 0])],
)
def test_a_sum_that_its_first_turn_assigns(first, ops, expected):
    model = scan("var sum = 9.0;", f"if (k == 0) {{ sum = {first}; }} else {{ sum += v; }}", "sum")
    assert ops in (None, model.ops)
    model.check(expected, x=X)


@pytest.mark.parametrize("scalar", ["i32", "u32"])
@pytest.mark.parametrize("holder", ["var low = S(-1i);", "var low = array(S(-1i));"])
def test_an_integer_minimum_is_a_reduction_in_its_own_order(scalar, holder):
    cell = "low[0]" if "array" in holder else "low"
    start, buffers = holder.replace("S", scalar), f"x:{scalar} y:{scalar}!"
    model = scan(start, f"if (v < {cell}) {{ {cell} = v; }}", cell, buffers)
    assert model.is_native
    x = integers(-(2**31), 2**31, 5, 45)
    model.check(x.view(np.uint32 if scalar == "u32" else np.int32).min(1), x=x)


def test_the_winners_of_vector_lanes_merge_into_one_argmax():
    body = """var top = vec4f(-3.4e38); var best = vec4u();
        for (var k = 0u; k < 37; k++) {
            let v = x[i * 37 + k];
            best = select(best, 4 * k + vec4u(0, 1, 2, 3), v > top); top = max(top, v);
        }
        var value = top.x; var index = best.x;
        for (var n = 1; n < 4; n++) {
            if (top[n] > value || (top[n] == value && best[n] < index)) {
                value = top[n]; index = best[n];
            }
        }
        y[i] = index;"""
    model, x = each(5, body, "x:vec4f y:u32!"), integers(0, 30, 5, 148, dtype=np.float32)
    assert model.arithmetic == ["ARG_MAX"]
    model.check(x.argmax(1), x=x)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (
            "if (v != 0.0) { n += 1.0; mean += (v - mean) / n; }",
            lambda x: x.sum(1) / (x != 0).sum(1),
        ),
        (
            "n += 1.0; mean += (v - mean) * max(1.0 / n, 0.025);",
            lambda x: (
                x[:, :40].mean(1) * 0.975**5 + x[:, 40:] @ (0.025 * 0.975 ** np.arange(5)[::-1])
            ),
        ),
    ],
    ids=["skips zeros", "has a floor"],
)
def test_a_running_mean_with_a_test_is_not_welford(step, expected):
    x = integers(0, 3, 5, 45, dtype=np.float32)
    scan("var n = 0.0; var mean = 0.0;", step, "mean").check(expected(x), x=x)


ONLINE = "var peak = -1e30; var mass = 0.0; var blend = 0.0;"


def test_attention_that_divides_at_every_turn():
    step = """let top = max(peak, v); let kept = mass * exp(peak - top); let e = exp(v - top);
        mass = kept + e; blend = blend * (kept / mass) + e / mass * w[k]; peak = top;"""
    model, w = scan(ONLINE, step, "blend", "x w y!"), floats(45)
    assert "SOFTMAX" in model.ops and len(model.arithmetic) <= 3
    model.check(softmax(X) @ w, x=X, w=w)


def test_an_online_softmax_keeps_its_test_for_a_masked_row():
    step = """let s = select(-1e30, v, keep[at] != 0); let top = max(peak, s);
        let e = select(0.0, exp(s - top), top > -1e30); let shrink = exp(peak - top);
        mass = mass * shrink + e; blend = blend * shrink + e * w[k]; peak = top;"""
    model = scan(ONLINE, step, "select(0.0, blend / mass, mass > 0.0)", "x keep:i32 w y!")
    weights, w = np.exp(X) * KEEP, floats(45)
    model.check(weights @ w / np.maximum(weights.sum(1), 1e-9), x=X, keep=KEEP, w=w)


@pytest.mark.parametrize(
    ("kept", "fresh"),
    [
        ("select(1.0, 0.0, token[k] == 50256)", "1.0"),
        ("1.0", "select(0.0, 1.0, v > top - 7.0)"),
    ],
    ids=["a rare token resets it", "small terms are skipped"],
)
def test_a_sum_with_a_rare_test_is_no_online_softmax(kept, fresh):
    step = f"""let top = max(peak, v);
        mass = mass * exp(peak - top) * {kept} + exp(v - top) * {fresh}; peak = top;"""
    model = scan(ONLINE, step, "mass + 0.0 * f32(token[0])", "x token:i32 y!")
    x, token = 4 * X, np.where(np.arange(45) == 30, 50256, 0)
    terms = np.exp(x - x.max(1, keepdims=True))
    is_summed = np.arange(45) >= 30 if "token" in kept else x > np.maximum.accumulate(x, 1) - 7
    feeds = {"token": token} if "token" in model.inputs else {}
    model.check((terms * is_summed).sum(1), x=x, **feeds)


def test_a_buffer_that_is_reset_only_sometimes_is_an_input():
    body = """if (reset[0] != 0) { y[i] = 0.0; }
        for (var k = 0u; k < 45; k++) { y[i] = tanh(y[i] + x[i * 45 + k] / 50.0); }"""
    model = each(5, body, "x reset:u32 y!")
    for reset in (0, 1):
        expected = floats(5) * (1 - reset)
        for column in X.T:
            expected = np.tanh(expected + column / 50)
        model.check(expected, x=X, reset=[reset], y=floats(5))


def test_a_count_of_records_includes_the_first():
    step = "if (k == 0 || v > top) { top = v; count += 1.0; }"
    peaks = np.maximum.accumulate(X - 9, 1)
    scan("var top = 0.0; var count = 0.0;", step, "count").check((peaks == X - 9).sum(1), x=X - 9)


def test_the_record_before_the_last_is_no_rescaled_sum():
    step = "if (v > top) { before = top; top = v; }"
    expected = [np.unique(np.append(-9, np.maximum.accumulate(row)))[-2] for row in X]
    scan("var top = -9.0; var before = -9.0;", step, "before").check(np.array(expected), x=X)


def test_stores_that_overlap_from_turn_to_turn_read_nothing():
    body = """for (var k = 0u; k < 9; k++) {
        let v = x[i * 9 + k]; let at = i * 30 + 3 * k;
        y[at + 1] = v; y[at + 3] = exp(v); y[at] = -v; y[at + 2] = sin(v); }"""
    model, x = each(3, body, shapes={"y": [90]}), floats(3, 9)
    assert list(model.inputs) == ["x"]
    rows = np.stack([-x, x, np.sin(x)], 2).reshape(3, 27)
    model.check(np.hstack([rows, np.exp(x[:, -1:]), np.zeros((3, 2))]), x=x)
