"""Values that real data holds, on which the identities of the real numbers fail."""

import numpy as np
import pytest

import nxpu
from lowering.classify.summing import sums
from lowering.formula.core import bits
from lowering.formula.floats import algebra, sentinels
from lowering.formula.reductions import argmax, pieces
from lowering.fuse.idioms import activations, softmax_ops
from tests.support.compiled import Compiled, uniform
from tests.support.steps import execute, wgsl

F, INF, NAN = np.float32, np.inf, np.nan
ROWS, WIDTH = 4, 12


def normal(*shape, mean=0.0, spread=1.0):
    return np.random.default_rng(shape).normal(mean, spread, shape).astype(F)


def with_rows(values, *rows):
    values = values.copy()
    for number, row in enumerate(rows):
        values[number] = np.resize(F(row), values.shape[1:])
    return values


def row_kernel(body):
    """`EACH[...]EACH` is a loop over the row, in which `v` is `x[at]`."""
    loop = f"for (var k = 0u; k < {WIDTH}u; k++) {{ let at = i * {WIDTH}u + k; let v = x[at];"
    body = body.replace("EACH[", loop).replace("]EACH", "}")
    return f"if (i >= {ROWS}u) {{ return; }} {body}"


def check(body, buffers="x y!", result=F, size=8, **inputs):
    """The model against the kernel itself, wherever that gives a number."""
    model = Compiled(body, buffers, size, dispatch=[1])
    got = model(**inputs)["y"].ravel()
    want = execute(wgsl(body, buffers, size), y=np.zeros(got.size, result), **inputs)["y"]
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, 2e-5, 1e-6 * np.median(np.abs(want)))
    return model


X = normal(ROWS, WIDTH)
MASKED = with_rows(X, -INF, -1e30, [-INF, -1e30, -3e38])
PEAK = "var m = -1e30; EACH[m = max(m, v);]EACH var z = 0.0; EACH[z += exp(v - m);]EACH"
ONLINE = """var m = -1e30; var z = 0.0;
    EACH[let n = max(m, v); z = z * exp(m - n) + exp(v - n); m = n;]EACH"""
GUARDED = [
    "exp(v - m) * select(0.0, 1.0 / z, z > 0.0)",
    "exp(v - m) / select(z, 1.0, z == 0.0)",
    "select(exp(v - m) / z, 0.25, z <= 0.0)",
    "exp(v - m) / max(z, 1e-9)",
    "exp(v - m) / (z + 1e-12)",
    "select(0.0, exp(v - m) / z, m > -1e30)",
]


@pytest.mark.parametrize("sums", [PEAK, ONLINE], ids=["two passes", "online"])
@pytest.mark.parametrize("share", GUARDED)
def test_a_masked_row_keeps_the_kernels_answer(sums, share):
    model = check(row_kernel(f"{sums} EACH[y[at] = {share};]EACH"), x=MASKED)
    assert "SOFTMAX" in model.ops and "EXP" not in model.ops


def test_a_row_far_below_a_finite_seed_sums_to_zero():
    body = row_kernel(f"{PEAK.replace('-1e30', '-65504.0')} EACH[y[at] = {GUARDED[0]};]EACH")
    assert "EXP" not in check(body, x=with_rows(X, -7e4, [-65510, -65520], -INF)).ops


def test_values_whose_score_is_masked_may_hold_anything():
    body = """var m = -1e30; var z = 0.0; var s = 0.0;
        for (var k = 0u; k < 12u; k++) { m = max(m, w[k]); }
        for (var k = 0u; k < 12u; k++) {
            let e = exp(w[k] - m); z += e; if (e != 0.0) { s += e * x[k * 8u + i]; } }
        y[i] = s / z;"""
    w, x = np.resize(F([0.5, -INF, 2]), WIDTH), normal(WIDTH, 8)
    x[1::3] = NAN
    assert "EXP" not in check(body, "x w y!", x=x, w=w).ops


def test_a_guard_costs_nothing_where_no_score_is_a_mask():
    body = row_kernel(f"{PEAK} EACH[y[at] = {GUARDED[0]};]EACH")
    assert Compiled(body, dispatch=[1], assume_finite=True).arithmetic == ["SOFTMAX"]


def test_padded_lanes_of_a_masked_row_count():
    body = f"""{row_kernel("")} var s: array<f32, 16>; var m = -3e38; var z = 0.0;
        for (var k = 0u; k < 16u; k++) {{
            s[k] = -1e30; if (k < {WIDTH}u) {{ s[k] = x[i * {WIDTH}u + k]; }} m = max(m, s[k]); }}
        for (var k = 0u; k < 16u; k++) {{ z += exp(s[k] - m); }}
        for (var k = 0u; k < {WIDTH}u; k++) {{ y[i * {WIDTH}u + k] = exp(s[k] - m) / z; }}"""
    check(body, x=MASKED)


@pytest.mark.parametrize("seed", ["-1e30", "-3e38", "-1e9"])
def test_a_maximum_keeps_its_seed(seed):
    check(row_kernel(f"var m = {seed}; EACH[m = max(m, v);]EACH y[i] = m;"), x=MASKED)


@pytest.mark.parametrize("none", ["-1", "0", "5", "99"])
@pytest.mark.parametrize(
    "test", ["v > m", "v >= m", "v > m || (v == m && i32(k) < w)", "k == 0u || v > m"]
)
def test_an_argmax_that_finds_nothing_keeps_its_answer(test, none):
    body = (
        f"var m = -1e30; var w = {none}; EACH[if ({test}) {{ m = v; w = i32(k); }}]EACH y[i] = w;"
    )
    assert "ARG_MAX" in check(row_kernel(body), "x y:i32!", np.int32, x=MASKED).ops


@pytest.mark.parametrize("none", ["0u", "0xffffffffu", "t"])
@pytest.mark.parametrize("row", [-INF, -1e30, [-INF, -INF, -1e30], [-INF, 2.0, 2.0]])
def test_an_argmax_tree_that_finds_nothing_keeps_its_answer(none, row):
    body = f"""var m = -1e30; var w = {none};
        for (var k = t; k < 21u; k += 8u) {{ if (x[k] > m) {{ m = x[k]; w = k; }} }}
        ms[t] = m; ws[t] = w; workgroupBarrier();
        for (var s = 4u; s > 0u; s /= 2u) {{
            if (t < s && (ms[t + s] > ms[t] || (ms[t + s] == ms[t] && ws[t + s] < ws[t]))) {{
                ms[t] = ms[t + s]; ws[t] = ws[t + s]; }}
            workgroupBarrier(); }}
        if (t == 0u) {{ y[0] = ws[0]; }}
        }} var<workgroup> ms: array<f32, 8>; var<workgroup> ws: array<u32, 8>; fn unused() {{"""
    model = check(body, "x y:u32!", np.int32, x=np.resize(F(row), 21))
    assert "ARG_MAX" in model.ops


FAR = normal(ROWS, WIDTH, mean=3e5, spread=0.5)
UNROLLED = " + ".join(f"(x[i * {WIDTH}u + {k}u] - b[i])" for k in range(WIDTH))


@pytest.mark.parametrize(
    "body",
    [
        "var s = 0.0; EACH[s += v - b[i];]EACH y[i] = s;",
        "var s = 0.0; EACH[s += v - 300000.0;]EACH y[i] = s + 0.001 * (b[i] - 300000.0);",
        "var s = 0.0; EACH[s += (v - b[i]) * f32(k + 1u);]EACH y[i] = s;",
        "var s = 0.0; EACH[s += 0.3 * (v - x[i * 12u]);]EACH y[i] = s + b[i] - b[i];",
        "var s = 0.0; EACH[s -= b[i] - v;]EACH y[i] = s;",
        f"y[i] = {UNROLLED};",
        "var m = x[i * 12u]; EACH[m = max(m, v);]EACH"
        "var z = 0.0; EACH[z += exp((v - m) * 0.7);]EACH"
        "EACH[y[at] = exp((v - m) * 0.7) / z * (b[i] - 299990.0);]EACH",
    ],
)
def test_differences_from_a_large_baseline_stay_exact(body):
    check(row_kernel(body), "x b y!", x=FAR, b=normal(ROWS, mean=3e5, spread=0.1))


@pytest.mark.parametrize(
    "body, size",
    [
        ("var s = 0.0; EACH[let r = v / b[i]; s += r * r;]EACH y[i] = s;", 1e-25),
        ("var s = 0.0; let q = 1.0 / b[i]; EACH[s += (v * q) * (v * q);]EACH y[i] = s;", 1e25),
        ("var s = 0.0; EACH[let r = v * 1e-24; s += r * r;]EACH y[i] = s * (b[i] / b[i]);", 1e25),
        ("EACH[y[at] = v / b[i] / b[i];]EACH", 1e-25),
        ("EACH[y[at] = (v * 1e-25) * (b[i] * 1e-25);]EACH", 1e25),
    ],
)
def test_scalings_that_keep_values_in_range_stay_apart(body, size):
    check(row_kernel(body), "x b y!", x=X * F(size), b=np.full(ROWS, 3 * size, F))


WHOLE = np.arange(1, 9, dtype=F)


@pytest.mark.parametrize(
    "result, x",
    [
        ("floor(x[i] / 41.0)", 41 * WHOLE),
        ("f32(x[i] / 47.0 >= 3.0) + x[i]", 47 * WHOLE),
        ("floor(log2(x[i]))", F(2) ** F([3, 6, 7, 12, 13, 15, 26, -13])),
        ("f32(exp2(floor(x[i])) == 8192.0) + 1.0", WHOLE + 8),
        ("x[i] - f32(f16(x[i]))", normal(8)),
        ("f32(f16(i32(x[i])))", 2049 * WHOLE),
        ("log(1.0 / (1.0 + exp(-clamp(x[i], -25.0, 25.0))))", -10 * WHOLE),
        ("min(2.0, inverseSqrt(x[i]))", WHOLE - 1),
        ("select(x[i], 7.0, (bitcast<u32>(x[i]) & 0x7fffffffu) > 0x7f800000u)", F([NAN, 1] * 4)),
        ("select(7.0, x[i], (bitcast<u32>(x[i]) & 0x7fffffffu) < 0x7f800000u)", F([NAN, INF] * 4)),
        ("select(x[i], 7.0, x[i] != x[i])", F([NAN, 1] * 4)),
    ],
)
def test_steps_conversions_and_defences_stay(result, x):
    check(f"y[i] = {result};", x=x)


def test_a_window_of_whole_numbers_sums_exactly():
    body = "var s = 0.0; for (var k = 0u; k < 41u; k++) { s += x[i + k]; } y[i] = floor(s);"
    check(body, x=np.resize(F([1, 0, 0, 0, 0, 0, 0]), 48))


def poisoned(values, where):
    values = values.copy()
    values[where] = NAN
    return values


V = normal(WIDTH, 8)
MIXED = "var s = 0.0; for (var k = 0u; k < 12u; k++) {{ if ({}) {{ s += {}; }} }} y[i] = s;"
SKIPS = np.resize(F([0.5, 0, 2]), WIDTH)


@pytest.mark.parametrize(
    "test, term, unread",
    [
        ("w[k] != 0.0", "w[k] * x[k * 8u + i]", SKIPS == 0),
        ("w[k] > 1.0", "x[k * 8u + i] * w[k]", SKIPS < 1),
        ("w[k] > 1.0", "x[k * 8u + i] * f32(i + k)", SKIPS < 1),
        ("k % 5u != 2u", "x[k * 8u + i] * w[k]", [2, 7]),
    ],
)
def test_rows_that_are_skipped_may_hold_anything(test, term, unread):
    check(MIXED.format(test, term), "x w y!", x=poisoned(V, unread), w=SKIPS)


def test_the_corners_that_a_stencil_leaves_out_may_hold_anything():
    body = """let at = (i / 4u + 1u) * 6u + i % 4u + 1u;
        y[i] = x[at - 6u] + x[at - 1u] - 4.0 * x[at] + x[at + 1u] + x[at + 6u];"""
    x = poisoned(normal(6, 6), ([0, 0, 5, 5], [0, 5, 0, 5]))
    assert check(body, size=16, x=x).arithmetic[-1] in ("CONV_2D", "DEPTHWISE_CONV_2D")


CAUSAL = """let row = i / 2u; if (row >= n) { return; } var s = 0.0;
    for (var k = 0u; k <= row; k++) { s += w[row * 4u + k] * x[k * 2u + i % 2u]; } y[i] = s;"""
FILLED = "var s = 0.0; for (var k = 0u; k < n; k++) { s += w[k] * x[k * 8u + i]; } y[i] = s;"


def up_to_n(body, **options):
    return Compiled(body, "x w y!", more=uniform("n"), dispatch=[1], dynamic={"n": 4}, **options)


@pytest.mark.parametrize("n", [0, 2, 4])
def test_rows_past_a_run_time_length_may_hold_anything(n):
    x, w = normal(4, 2), normal(4, 4)
    expected = np.tril(w) @ x * (np.arange(4) < n)[:, None]
    tail = slice(n, None)
    up_to_n(CAUSAL).check(expected, x=poisoned(x, tail), w=poisoned(w, tail), n=np.int32([n]))
    x, w = normal(4, 8), normal(4)
    up_to_n(FILLED).check(w[:n] @ x[:n], x=poisoned(x, tail), w=poisoned(w, tail), n=np.int32([n]))


def test_a_promise_of_finite_inputs_spares_a_select():
    counts = [up_to_n(FILLED, assume_finite=x).ops.count("SELECT_V2") for x in (False, True)]
    assert counts == [2, 1]


@pytest.mark.parametrize(
    "value, kind",
    [("x[at[i]] * 0.5", "f32"), ("x[i]", "f32"), ("i32(x[i]) * 400000000", "i32")],
)
def test_stores_of_one_value_to_one_index_do_not_add_up(value, kind):
    at = np.int32([3, 1, 3, 3, 0, 1, 7, 3])
    x = np.arange(8, dtype=F) if "at" in value else F(at % 5 + 1)
    body, buffers = f"y[at[i]] = {value};", f"x at:u32 y:{kind}!"
    model = Compiled(body, buffers, dispatch=[1], shapes={"x": [8], "y": [8]})
    zeros = np.zeros(8, F if kind == "f32" else np.int32)
    model.check(execute(wgsl(body, buffers), x=x, at=at, y=zeros)["y"], x=x, at=at)


def always(value):
    return lambda *_: value


ARGMAX = "var m = -1e30; var w = -1; EACH[if (v > m) { m = v; w = i32(k); }]EACH y[i] = f32(w);"
TEMPERED = PEAK.replace("exp(v - m)", "exp((v - m) * 0.7)")
UNSOUND = {
    "a seed is dropped": (
        [(sentinels, "is_above_sentinels", always(True))],
        row_kernel("var m = -1e30; EACH[m = max(m, v);]EACH y[i] = exp(x[i * 12u] - m);"),
    ),
    "an argmax always has a hit": (
        [(argmax, "is_above_sentinels", always(True))],
        row_kernel(ARGMAX),
    ),
    "a sum of powers is never zero": (
        [(sentinels, "may_be_mask", always(False))],
        row_kernel(f"{PEAK} EACH[y[at] = {GUARDED[0]};]EACH"),
    ),
    "differences are summed apart": (
        [(pieces, "may_separate", always(True))],
        row_kernel("var s = 0.0; EACH[s += v - w[i];]EACH y[i] = s;"),
    ),
    "a scale leaves its value": (
        [(sums, "_is_prescaled", always(False))],
        row_kernel("var s = 0.0; EACH[let r = v / w[i]; s += r * r;]EACH y[i] = s;"),
    ),
    "any constant moves": (
        [(algebra, "is_moderate", bool), (sums, "is_moderate", bool)],
        row_kernel("var s = 0.0; EACH[let r = v * 1e-18; s += r * r;]EACH y[i] = s;"),
    ),
    "logits are scaled before the shift": (
        [(softmax_ops, "can_scale_first", always(True))],
        row_kernel(f"{TEMPERED} EACH[y[at] = exp((v - m) * 0.7) / z;]EACH"),
    ),
    "unread bytes are multiplied by zero": (
        [(sums, "read_where", always([]))],
        MIXED.format("w[k] > 0.0", "w[k] * x[k * 8u + i]"),
    ),
    "a conversion to f16 is idle": (
        [(bits, "is_half", always(True))],
        "y[i] = x[i] - f32(f16(x[i]));",
    ),
    "a sigmoid's clamp is idle": (
        [(activations, "is_activation", always(True))],
        "y[i] = log(1.0 / (1.0 + exp(-clamp(x[i], -25.0, 25.0))));",
    ),
}


@pytest.mark.parametrize("patches, body", UNSOUND.values(), ids=UNSOUND)
def test_verification_sees_an_identity_that_is_switched_back_on(patches, body, monkeypatch):
    Compiled(body, "x w y!", dispatch=[1], verify="run")
    for patch in patches:
        monkeypatch.setattr(*patch)
    with pytest.raises(nxpu.CompileError, match="disagrees"):
        Compiled(body, "x w y!", dispatch=[1], verify="run")
