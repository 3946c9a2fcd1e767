"""Products, reductions, scans, normalizations and attention."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers
from tests.support.references import softmax

X = floats(5, 7)


def along_row(statement, start=0, end=7):
    """A loop in which `v` is element `k` of row `r`."""
    return f"for (var k = u32({start}); k < {end}; k++) {{ let v = x[r * 7 + k]; {statement} }}"


def per_row(body, buffers="x y!"):
    return each(5, f"let r = i; {body}", buffers)


def per_element(body, buffers="x y!", **options):
    return each(35, f"let r = i / 7; let c = i % 7; {body}", buffers, **options)


def product(a, b, result="sum", buffers="a b y!", **options):
    """Over batch `p`, row `m` and column `n`: 2 by 3 by 5, with 7 terms."""
    body = f"""let p = i / 15; let m = i / 5 % 3; let n = i % 5; var sum = 0.0;
        for (var k = 0u; k < 7; k++) {{ sum += a[{a}] * b[{b}]; }}
        y[i] = {result};"""
    return each(30, body, buffers, **options)


@pytest.mark.parametrize(
    ("a", "a_axes"), [("p * 21 + m * 7 + k", "pmk"), ("k * 6 + p * 3 + m", "kpm")]
)
@pytest.mark.parametrize(
    ("b", "b_axes"), [("k * 5 + n", "kn"), ("n * 7 + k", "nk"), ("n * 14 + p * 7 + k", "npk")]
)
def test_matmul_in_any_layout(a, a_axes, b, b_axes):
    sizes = {"p": 2, "m": 3, "n": 5, "k": 7}
    left, right = (floats(*map(sizes.get, axes)) for axes in (a_axes, b_axes))
    model = product(a, b)
    assert model.arithmetic == ["BATCH_MATMUL"]
    model.check(np.einsum(f"{a_axes},{b_axes}->pmn", left, right), a=left, b=right)


def test_constant_weights_bias_and_activation_are_one_op():
    a, b, bias = floats(6, 7), floats(7, 5), floats(5)
    result, weights = "max(sum + bias[n], 0.0)", {"b": b, "bias": bias}
    model = product("i / 5 * 7 + k", "k * 5 + n", result, "a b bias y!", weights=weights)
    assert model.ops == ["FULLY_CONNECTED"]
    model.check((a @ b + bias).clip(0), a=a)


def test_a_bias_by_row_is_not_taken_for_one_by_column():
    a, b, bias = floats(6, 7), floats(7, 5), floats(6, 1)
    result, weights = "sum + bias[i / 5]", {"b": b, "bias": bias}
    model = product("i / 5 * 7 + k", "k * 5 + n", result, "a b bias y!", weights=weights)
    model.check(a @ b + bias, a=a)


def test_a_distance_matrix_is_no_matmul():
    body = f"var sum = 0.0; {along_row('sum += abs(v - z[i % 3 * 7 + k]);')} y[i] = sum;"
    model, z = each(15, f"let r = i / 3; {body}", "x z y!"), floats(3, 7)
    assert model.is_native and "BATCH_MATMUL" not in model.ops
    model.check(abs(X[:, None] - z).sum(2), x=X, z=z)


BARE = [["SUM"], ["MEAN"], ["REDUCE_MAX"]]


@pytest.mark.parametrize(
    ("op", "start", "update", "expected"),
    [
        ("SUM", "0.0", "acc += v;", X.sum(1)),
        ("MEAN", "0.0", "acc += v / 7.0;", X.mean(1)),
        ("REDUCE_PROD", "1.0", "acc *= v;", X.prod(1)),
        ("REDUCE_MAX", "-3.4e38f", "acc = max(v, acc);", X.max(1)),
        ("REDUCE_MAX", "x[r * 7]", "if (v > acc) { acc = v; }", X.max(1)),
        ("REDUCE_MIN", "3.4e38f", "acc = select(acc, v, v < acc);", X.min(1)),
        (None, "1.0", "acc = max(v, acc);", X.max(1).clip(1)),
        (None, "x[r * 7]", "acc += v;", X.sum(1) + X[:, 0]),
        (None, "0.0", "acc += v / 6.0;", X.sum(1) / 6),
        (None, "0.0", "acc = v - acc;", X @ (-1) ** np.arange(7)),
        (None, "0.0", "if (v > 0.0) { acc += 1.0; }", (X > 0).sum(1)),
        (None, "0.0", "if (v < -0.5) { break; } acc += v;", (X * (X >= -0.5).cumprod(1)).sum(1)),
    ],
)
def test_reductions_and_near_misses(op, start, update, expected):
    model = per_row(f"var acc = {start}; {along_row(update)} y[i] = acc;")
    assert (model.arithmetic == [op]) if op else (model.arithmetic not in BARE)
    model.check(expected, x=X)


TIES = integers(0, 3, 5, 7, dtype=np.float32)


@pytest.mark.parametrize(
    ("test", "op", "expected"),
    [
        (">", "ARG_MAX", TIES.argmax(1)),
        ("<", "ARG_MIN", TIES.argmin(1)),
        (">=", None, 6 - TIES[:, ::-1].argmax(1)),
    ],
)
def test_a_tie_goes_where_the_comparison_sends_it(test, op, expected):
    search = along_row(f"if (v {test} best) {{ best = v; at = k; }}", start=1)
    model = per_row(f"var best = x[r * 7]; var at = 0u; {search} y[i] = at;", "x y:u32!")
    assert model.is_native and (op is None or op in model.ops)
    model.check(expected, x=TIES)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (0, "c + 1", X.cumsum(1)),
        (0, "c", X.cumsum(1) - X),
        ("c", 7, X[:, ::-1].cumsum(1)[:, ::-1]),
    ],
)
def test_sums_of_a_prefix_or_a_suffix(start, end, expected):
    loop = along_row("sum += v;", start, end)
    model = per_element(f"var sum = 0.0; {loop} y[i] = sum;", shapes={"x": X.shape})
    assert model.arithmetic == ["CUMSUM"]
    model.check(expected, x=X)


def test_a_running_sum_is_a_scan_and_a_running_maximum_is_not():
    sums = per_row("var acc = 0.0;" + along_row("acc += v; y[r * 7 + k] = acc;"))
    assert sums.arithmetic == ["CUMSUM"]
    sums.check(X.cumsum(1), x=X)
    peaks = per_row("var acc = -3.4e38f;" + along_row("acc = max(acc, v); y[r * 7 + k] = acc;"))
    assert "CUMSUM" not in peaks.ops
    peaks.check(np.maximum.accumulate(X, 1), x=X)


POWERS = np.exp(X - X.max(1, keepdims=True))
TOTALS = POWERS.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("is_softmax", "term", "result", "expected"),
    [
        (True, "exp(v - peak)", "exp(x[i] - peak) / sum", softmax(X)),
        (True, "exp(v)", "exp(x[i]) * (1.0 / sum)", softmax(X)),
        (True, "exp((v - peak) * 0.5)", "exp((x[i] - peak) * 0.5) / sum", softmax(X / 2)),
        (False, "exp(v - peak)", "exp(x[i] - peak)", POWERS),
        (False, "exp(v - peak)", "exp(x[i] - peak) / (sum + 1.0)", POWERS / (TOTALS + 1)),
        (False, "exp(v - peak)", "exp(2.0 * (x[i] - peak)) / sum", POWERS**2 / TOTALS),
        (False, "exp(v - peak)", "x[i] - peak - log(sum)", np.log(softmax(X))),
    ],
)
def test_softmax_and_near_misses(is_softmax, term, result, expected):
    model = per_element(
        f"""var peak = -3.4e38f; {along_row("peak = max(peak, v);")}
        var sum = 0.0; {along_row(f"sum += {term};")}
        y[i] = {result};"""
    )
    assert (model.arithmetic[-1] == "SOFTMAX") == is_softmax
    model.check(expected, x=X)


CENTRED = X - X.mean(1, keepdims=True)


def normalization(square, result):
    return per_element(
        f"""var mean = 0.0; {along_row("mean += v;")} mean /= 7.0;
        var squares = 0.0; {along_row(f"squares += {square};")}
        let root = sqrt(squares / 7.0 + 0.01);
        y[i] = {result} * gain[c];""",
        "x gain y!",
    )


def root(squares, count=7):
    return np.sqrt(squares.sum(1, keepdims=True) / count + 0.01)


@pytest.mark.parametrize(
    ("name", "square", "result", "expected"),
    [
        ("Layer", "(v - mean) * (v - mean)", "(x[i] - mean) / root", CENTRED / root(CENTRED**2)),
        ("RMS", "v * v", "x[i] / root", X / root(X**2)),
        (None, "abs(v)", "x[i] / root", X / root(abs(X))),
    ],
)
def test_normalizations_and_near_misses(name, square, result, expected):
    model = normalization(square, result)
    names = {"LayerNormalization": "Layer", "RMSNormalization": "RMS"}
    assert names.get(model.report["classified_as"]) == name
    model.check(expected * floats(7), x=X, gain=floats(7))


def test_a_variance_that_is_not_centred_stays_so():
    model = normalization("v * v", "(x[i] - mean) / root")
    model.check(CENTRED / root(X**2) * floats(7), x=X, gain=floats(7))


def test_group_norm():
    body = """let first = i / 10 * 10; var sum = 0.0; var squares = 0.0;
        for (var k = first; k < first + 10; k++) { sum += x[k]; squares += x[k] * x[k]; }
        let mean = sum / 10.0;
        let variance = squares / 10.0 - mean * mean;
        y[i] = (x[i] - mean) * inverseSqrt(variance + 0.01) * gain[i / 5 % 6];"""
    model, x, gain = each(60, body, "x gain y!"), floats(6, 10), floats(6, 1)
    assert model.is_native
    centred = x - x.mean(1, keepdims=True)
    model.check((centred / root(centred**2, 10)).reshape(2, 6, 5) * gain, x=x, gain=gain)


@pytest.mark.parametrize(
    ("allowed", "mask"),
    [
        ("true", np.ones((5, 5), bool)),
        ("s <= token", np.tri(5, dtype=bool)),
        ("s <= token && s + 2 > token", np.tri(5, dtype=bool) & ~np.tri(5, k=-2, dtype=bool)),
    ],
    ids=["full", "causal", "sliding"],
)
def test_attention_with_masks_and_shared_heads(allowed, mask):
    body = f"""let token = i / 4; let head = i % 4; var scores: array<f32, 5>; var peak = -3.4e38f;
        for (var s = 0u; s < 5; s++) {{
            var score = 0.0;
            for (var d = 0u; d < 3; d++) {{ score += q[i * 3 + d] * k[s * 6 + head / 2 * 3 + d]; }}
            scores[s] = select(-3.4e38f, score * 0.5, {allowed});
            peak = max(peak, scores[s]);
        }}
        var sum = 0.0;
        for (var s = 0u; s < 5; s++) {{ scores[s] = exp(scores[s] - peak); sum += scores[s]; }}
        for (var d = 0u; d < 3; d++) {{
            var mixed = 0.0;
            for (var s = 0u; s < 5; s++) {{ mixed += scores[s] * v[s * 6 + head / 2 * 3 + d]; }}
            y[i * 3 + d] = mixed / sum;
        }}"""
    model = each(20, body, "q k v y!")
    assert model.is_native
    assert (model.ops.count("BATCH_MATMUL"), model.ops.count("SOFTMAX")) == (2, 1)
    q, k, v = floats(5, 4, 3), floats(5, 2, 3), floats(5, 2, 3, seed=1)
    weights = softmax(np.where(mask, np.einsum("thd,shd->hts", q, k.repeat(2, 1)) / 2, -np.inf))
    model.check(np.einsum("hts,shd->thd", weights, v.repeat(2, 1)), q=q, k=k, v=v)
