"""What a kernel does at the edge of a range, for which a simpler graph would be nearly right."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers
from tests.support.references import sigmoid, softmax

X = np.float32([-60, -20, -1, 0, 1e-9, 1, 20, 100])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("log(max(v, 0.0) + 1e-7)", np.log(np.maximum(X, 0) + 1e-7)),
        ("v / (abs(v) + 1e-8)", X / (np.abs(X) + 1e-8)),
        ("log(1.0 / (1.0 + exp(-v)) + 1e-12)", np.log(sigmoid(X.astype(float)) + 1e-12)),
        ("log(max(1.0 / (1.0 + exp(-v)), 1e-7))", np.log(np.maximum(sigmoid(X), 1e-7))),
        ("log(min(exp(v), 1e30))", np.minimum(X, np.log(1e30))),
    ],
)
def test_an_epsilon_or_a_limit_is_not_lost(value, expected):
    each(8, f"let v = x[i]; y[i] = {value};").check(expected, x=X)


def test_a_float_remainder_of_a_multiple_is_zero():
    x = np.arange(400, dtype=np.float32)
    each(400, "y[i] = x[i] % 41.0;").check(x % 41, x=x)


def test_a_power_of_two_is_exact():
    n = np.arange(31)
    each(31, "y[i] = u32(ldexp(1.0, n[i]));", "n:i32 y:u32!").check(2**n, n=n)


@pytest.mark.parametrize(("op", "reference"), [("/", lambda a, b: np.trunc(a / b)), ("%", np.fmod)])
def test_a_guarded_divisor_keeps_its_sign(op, reference):
    model = each(40, f"if (n[i] > 1) {{ y[i] = a[i] {op} (n[i] - 1); }}", "a:i32 n:i32 y:i32!")
    a, n = integers(-50, 50, 40), np.arange(40) % 9
    model.check(np.where(n > 1, reference(a, np.maximum(n - 1, 1)), 0), a=a, n=n)


def test_a_large_integer_weight_is_not_rounded():
    body = "y[i] = x[3 * i] * 16777619u + x[3 * i + 1] * 16777619u + x[3 * i + 2] * 16777619u;"
    x = integers(0, 99, 5, 3)
    each(5, body, "x:u32 y:u32!").check(x.sum(1) * 16777619 % 2**32, x=x)


def test_a_skipped_weight_keeps_its_index_out_of_the_gather():
    body = """for (var k = 0u; k < 5; k++) {
        let v = w[i * 5 + k]; if (v != 0.0) { y[i] += v * x[at[i * 5 + k]]; } }"""
    at, x = integers(-1, 6, 7, 5), floats(6)
    w = floats(7, 5) * (at >= 0)
    model = each(7, body, "w at:i32 x y!", shapes={"x": [6]})
    model.check((w * x[at]).sum(1), w=w, at=at, x=x, y=np.zeros(7))


def test_a_factor_of_an_empty_sum_is_not_gathered():
    body = """var sum = 0.0;
        for (var k = 0; k < 9; k++) { if (k <= at[i]) { sum += w[at[i]] * x[i32(i) * 9 + k]; } }
        y[i] = sum;"""
    at, w, x = np.arange(-1, 5), floats(5), floats(6, 9)
    expected = w[at] * (x * (np.arange(9) <= at[:, None])).sum(1)
    each(6, body, "at:i32 w x y!", shapes={"w": [5]}).check(expected, at=at, w=w, x=x)


def test_a_negative_offset_in_an_unsigned_word():
    model = each(5, "y[i] = x[i32(i) + 4 + i32(by[0])];", "x by:u32 y!", shapes={"x": [12]})
    model.check(floats(12)[1:6], x=floats(12), by=[-3])


def test_a_store_at_a_negative_position():
    model = each(5, "y[i32(i) + 6 + by[0]] = x[i];", "x by:i32 y!", shapes={"y": [14]})
    model.check(np.pad(floats(5), (3, 6)), x=floats(5), by=[-3], y=np.zeros(14))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "if (i + n[0] > 20) { return; } for (var k = 0u; k < n[0]; k++) { sum += x[i + k]; }",
            lambda x: np.pad(np.convolve(x, np.ones(5), "valid"), (0, 4)),
        ),
        (
            "for (var k = 0u; k < n[0]; k++) { sum += x[k * 4 + i]; } if (i >= 4) { return; }",
            lambda x: x.reshape(5, 4).sum(0),
        ),
        (
            """if (i >= 4) { return; } var v = x[i * 5];
            for (var k = 0u; k < n[0]; k++) { sum += v; v = x[i * 5 + k + 1]; }""",
            lambda x: x.reshape(4, 5).sum(1),
        ),
    ],
    ids=["a guard on data", "surplus columns", "a prefetch"],
)
def test_a_read_that_does_not_count_does_not_shorten_a_loop(body, expected):
    model = each(20, f"var sum = 0.0; {body} y[i] = sum;", "x n:u32 y!", shapes={"x": [20]})
    model.check(expected(floats(20)), x=floats(20), n=[5])


def test_a_row_that_the_kernel_masks_does_not_see_the_future():
    score = "select(-1e30, x[i * 6 + k], keep[k] != 0)"
    body = f"""var top = -3.4e38; var mass = 0.0; var blend = 0.0;
        for (var k = 0u; k <= i; k++) {{ top = max(top, {score}); }}
        for (var k = 0u; k <= i; k++) {{
            let e = exp({score} - top); mass += e; blend += e * v[k];
        }}
        y[i] = blend / mass;"""
    x, keep, v = floats(6, 6), np.array([0, 0, 0, 1, 1, 1]), floats(6)
    scores = np.where(np.tri(6), np.where(keep, x, -1e30), -np.inf)
    each(6, body, "x keep:u32 v y!").check(softmax(scores) @ v, x=x, keep=keep, v=v)


def test_a_missing_tap_is_not_read():
    taps = " + ".join(f"select(0.0, x[i32(i) - {k}], i >= {k}) * {k + 1}.0" for k in (0, 1, 2, 4))
    x = floats(9)
    each(9, f"y[i] = {taps};").check(np.convolve(x, [1, 2, 3, 0, 5])[:9], x=x)


def test_a_bounds_check_that_each_tap_spells_its_own_way():
    body = """let first = select(0.0, x[i - 1], group.x + t > 0);
        let last = select(0.0, x[i + 1], i < 23);
        y[i] = first * w[0] + x[i] * w[1] + last * w[2];"""
    x, w = floats(24), floats(3)
    model = each(24, body, "x w y!", weights={"w": w})
    assert model.arithmetic in (["CONV_2D"], ["DEPTHWISE_CONV_2D"])
    model.check(np.correlate(x, w, "same"), x=x)


def test_a_division_by_a_multiplication_and_a_shift():
    model = each(252, "let row = (i * 3121) >> 16; y[i] = x[(i - row * 21) * 12 + row];")
    assert model.ops == ["TRANSPOSE"]
    model.check(floats(21, 12).T, x=floats(21, 12))


def test_a_softmax_with_a_floor_keeps_its_test_for_a_masked_row():
    each_score = "for (var k = 0u; k < 6; k++) { let v = x[i * 6 + k];"
    body = f"""var top = -1e4; var mass = 0.0;
        {each_score} top = max(top, v); }} {each_score} mass += exp(v - top); }}
        {each_score} y[i * 6 + k] = select(0.0, exp(v - top) / mass, mass > 0.0); }}"""
    is_live = np.array([[True], [False], [True]])
    x = np.where(is_live, floats(3, 6), np.float32(-1e9))
    each(3, body).check(softmax(x) * is_live, x=x)
