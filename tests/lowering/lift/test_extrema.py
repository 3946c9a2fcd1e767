"""Argmax and top-k, on values with many ties, against the kernel's own steps in NumPy."""

import numpy as np
import pytest

from tests.support.compiled import Compiled, each, integers

ROWS, COUNT = 24, 20
SHARED = "var<workgroup> top: array<f32, 8>; var<workgroup> place: array<u32, 8>;"


def tied(*shape):
    """Few distinct values. The first rows never reach a seed of 0, or only just."""
    x = integers(-3, 4, *shape).astype(np.float32)
    x[0], x[1], x[2] = -1, np.minimum(x[1], 0), -np.inf
    return x


def scan(values, indices, seed, beats):
    best = seed, 0
    for value, index in zip(values, indices, strict=True):
        best = (value, index) if beats(value, best[0]) else best
    return best


TESTS = {">": np.greater, ">=": np.greater_equal, "<": np.less}


@pytest.mark.parametrize("in_lane, in_tree", [(">", ">"), (">=", ">="), (">=", ">"), ("<", "<")])
def test_a_tree_decides_ties_by_its_order(in_lane, in_tree):
    body = f"""top[t] = 0.0; place[t] = 0u;
        for (var k = t; k < 20; k += 8) {{
            let v = x[i / 8 * 20 + k];
            if (v {in_lane} top[t]) {{ top[t] = v; place[t] = k; }}
        }}
        for (var s = 4u; s > 0; s /= 2) {{
            workgroupBarrier();
            if (t < s && top[t + s] {in_tree} top[t]) {{
                top[t] = top[t + s]; place[t] = place[t + s];
            }}
        }}
        if (t == 0) {{ y[i / 8] = place[0]; }}"""

    def winner(row):
        lanes = [scan(row[t::8], range(t, COUNT, 8), 0, TESTS[in_lane]) for t in range(8)]
        for s in (4, 2, 1):
            pairs = zip(lanes[:s], lanes[s : 2 * s], strict=True)
            lanes = [b if TESTS[in_tree](b[0], a[0]) else a for a, b in pairs]
        return lanes[0][1]

    model, x = Compiled(body, "x y:u32!", more=SHARED, dispatch=[ROWS]), tied(ROWS, COUNT)
    assert model.is_native and model.ops.count("ARG_MAX") == 1 and len(model.arithmetic) <= 12
    model.check([winner(row) for row in x], x=x)


SEARCHES = {
    "four at a time": "for (var k = 0u; k < 20; k += 4) {"
    + "".join(f"if (X(k + {n}) OP b) {{ b = X(k + {n}); at = k + {n}; }}" for n in range(4))
    + "}",
    "row by row": """for (var r = 0u; r < 4; r++) { for (var c = 0u; c < 5; c++) {
        if (X(r * 5 + c) OP b) { b = X(r * 5 + c); at = r * 5 + c; } } }""",
    "in the output": """y[i] = 0;
        for (var k = 0u; k < 20; k++) { if (X(k) OP b) { b = X(k); y[i] = k; } } at = y[i];""",
}


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_from_a_seed_that_values_reach(search, test):
    loop = SEARCHES[search].replace("OP", test).replace("X(", "value(i, ")
    more = "fn value(i: u32, k: u32) -> f32 { return x[i * 20 + k]; }"
    model = each(ROWS, f"var b = 0.0; var at = 0u; {loop} y[i] = at;", "x y:u32!", more=more)
    assert model.is_native and len(model.arithmetic) <= 7
    x = tied(ROWS, COUNT)
    model.check([scan(row, range(COUNT), 0, TESTS[test])[1] for row in x], x=x)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("scalar, dtype", [("i32", np.int32), ("u32", np.uint32)])
def test_a_search_among_integers(scalar, dtype, test):
    body = f"""var b = {scalar}(1); var at = 0u;
        for (var k = 0u; k < 20; k++) {{
            let v = x[i * 20 + k]; if (v {test} b) {{ b = v; at = k; }}
        }}
        y[i] = at;"""
    model, x = each(ROWS, body, f"x:{scalar} y:u32!"), integers(-2, 3, ROWS, COUNT).astype(dtype)
    x[0], x[1, 5], x[2, 7] = 1, np.iinfo(dtype).min, np.iinfo(dtype).max
    assert model.is_native and model.ops.count("ARG_MAX") == 1
    model.check([scan(row, range(COUNT), 1, TESTS[test])[1] for row in x], x=x)


def test_a_second_pass_finds_nothing_if_the_seed_is_the_maximum():
    body = """var b = 0.0; for (var k = 0u; k < 20; k++) { b = max(b, x[i * 20 + k]); }
        var at = 99u; for (var k = 0u; k < 20; k++) { if (x[i * 20 + k] == b) { at = k; break; } }
        y[i] = at;"""
    model, x = each(ROWS, body, "x y:u32!"), tied(ROWS, COUNT)
    assert model.is_native and "ARG_MAX" in model.ops
    model.check(np.where(x.max(1) >= 0, x.argmax(1), 99), x=x)


def test_a_sum_up_to_the_first_zero_ignores_what_follows():
    body = """var s = 0.0;
        for (var k = 0u; k < 40; k++) { let v = x[i * 40 + k]; if (v == 0) { break; } s += v; }
        y[i] = s;"""
    model, x = each(ROWS, body), integers(0, 30, ROWS, 40).astype(np.float32)
    x[0, 3:5] = 0, np.nan
    assert model.is_native
    model.check(np.where(np.cumprod(x != 0, 1), x, 0).sum(1), x=x)


@pytest.mark.parametrize("seed, mark", [(0.0, -9.0), (-1e30, -1e30), (-1e30, 2.0), (0.0, 1.0)])
def test_repeated_selection(seed, mark):
    body = f"""var a: array<f32, 20>; for (var k = 0u; k < 20; k++) {{ a[k] = x[i * 20 + k]; }}
        for (var r = 0u; r < 5; r++) {{
            var b = {seed}; var at = 0u;
            for (var k = 0u; k < 20; k++) {{ if (a[k] > b) {{ b = a[k]; at = k; }} }}
            y[i * 5 + r] = at; z[i * 5 + r] = b; a[at] = {mark};
        }}"""
    model, x = each(ROWS, body, "x y:u32! z!"), tied(ROWS, COUNT)
    winners = []
    for row in x.copy():
        for _ in range(5):
            winners.append(scan(row, range(COUNT), np.float32(seed), np.greater))
            row[winners[-1][1]] = mark
    assert model.is_native and model.ops.count("TOPK_V2") == 1
    for name, expected in zip("zy", zip(*winners, strict=True), strict=True):
        np.testing.assert_array_equal(model(x=x)[name].ravel(), expected)


@pytest.mark.parametrize("test, is_top_k", [(">", True), ("<", True), (">=", False)])
def test_insertion(test, is_top_k):
    body = f"""var top: array<f32, 8>; var at: array<u32, 8>;
        for (var k = 0u; k < 40; k++) {{
            let v = x[i * 40 + k];
            if (v {test} top[2]) {{
                var p = 2u;
                while (p > 0 && v {test} top[p - 1]) {{
                    top[p] = top[p - 1]; at[p] = at[p - 1]; p--;
                }}
                top[p] = v; at[p] = k;
            }}
        }}
        for (var r = 0u; r < 3; r++) {{ y[i * 3 + r] = at[r]; }}"""
    model, x = each(ROWS, body, "x y:u32!"), tied(ROWS, 40)
    expected = []
    for row in x:
        kept = [(0, 0)] * 3
        for k, value in enumerate(row):
            kept.insert(sum(not TESTS[test](value, held) for held, _ in kept), (value, k))
        expected += [k for _, k in kept[:3]]
    assert ("TOPK_V2" in model.ops) == is_top_k
    model.check(expected, x=x)


def bitonic(swaps, last_stage=8):
    body = f"""top[t] = x[i]; place[t] = t;
        for (var k = 2u; k <= {last_stage}; k *= 2) {{ for (var j = k / 2; j > 0; j /= 2) {{
            workgroupBarrier();
            let p = t ^ j;
            if (p > t) {{
                let a = top[t]; let b = top[p]; let m = place[t]; let n = place[p];
                if (({swaps}) == ((t & k) == 0)) {{
                    top[t] = b; top[p] = a; place[t] = n; place[p] = m;
                }}
            }}
        }} }}
        workgroupBarrier();
        y[i] = place[t];"""
    return Compiled(body, "x y:u32!", more=SHARED, dispatch=[ROWS])


@pytest.mark.parametrize("test, sign", [("<", -1), (">", 1)])
def test_a_sorting_network_that_compares_indices_on_a_tie(test, sign):
    model, x = bitonic(f"a {test} b || (a == b && m > n)"), tied(ROWS, 8)
    assert model.is_native and "TOPK_V2" in model.ops
    model.check(np.argsort(sign * x, axis=1, kind="stable"), x=x)


def test_a_network_that_stops_early_is_no_sort():
    model, x = bitonic("a < b || (a == b && m > n)", last_stage=2), tied(ROWS, 8)
    pairs = np.argsort(-x.reshape(ROWS, 4, 2), kind="stable") + np.arange(0, 8, 2)[:, None]
    pairs[:, 1::2] = pairs[:, 1::2, ::-1]
    assert "TOPK_V2" not in model.ops
    model.check(pairs, x=x)


@pytest.mark.parametrize("turn", ["k", "2999 - k"])
def test_a_running_maximum_and_its_place_need_no_pairs(turn):
    body = f"""var b = -1e30; var at = 0u;
        for (var k = 0u; k < 3000; k++) {{
            z[{turn}] = b; if (x[{turn}] > b) {{ b = x[{turn}]; at = k; }} y[{turn}] = at;
        }}"""
    model, step = each(1, body, "x y:u32! z!"), 1 if turn == "k" else -1
    x = (integers(0, 50, 3000) + np.arange(3000)[::step] // 20).astype(np.float32)
    peaks = np.maximum.accumulate(x[::step])
    assert len(model.result.model) < 200_000
    model.check(np.searchsorted(peaks, peaks)[::step], x=x)
    np.testing.assert_array_equal(model(x=x)["z"].ravel()[::step][1:], peaks[:-1])
