"""Spellings that each need a pass of their own to stay one operation. The executor is the judge."""

import pytest

from tests.support.compiled import Compiled

PAIRS = "var<workgroup> s: array<{0}, 16>; var<workgroup> w: array<{1}, 16>;"
TAKE = "{ s[t] = s[t + d]; w[t] = w[t + d]; }"
BY_INDEX = f"if (s[t + d] > s[t] || (s[t + d] == s[t] && w[t + d] < w[t])) {TAKE}"


def verified(*arguments, dispatch=(1,)):
    return Compiled(*arguments, dispatch=dispatch, verify="run").arithmetic


def tree(merge):
    return f"""workgroupBarrier();
        for (var d = 8u; d > 0; d >>= 1) {{ if (t < d) {{ {merge} }} workgroupBarrier(); }}
        if (t == 0) {{ y[0] = w[0]; }}"""


def test_the_winners_of_lanes_are_merged_one_by_one_by_their_index():
    merges = "".join(
        f"if (b.{n} > top || (b.{n} == top && at.{n} < k)) {{ top = b.{n}; k = at.{n}; }}"
        for n in "yzw"
    )
    body = f"""var b = vec4f(-3.4028234e38); var at = vec4u(0, 1, 2, 3);
        for (var j = 0u; j < 25; j++) {{
            let wins = x[i * 25 + j] > b;
            b = select(b, x[i * 25 + j], wins);
            at = select(at, vec4u(0, 1, 2, 3) + 4 * j, wins);
        }}
        var top = b.x; var k = at.x; {merges} y[i] = k;"""
    assert verified(body, "x:vec4f y:u32!") == ["ARG_MAX"]


def test_each_lane_of_an_argmax_tree_meets_its_seed_once():
    body = "var b = -1e30; var k = 0u; if (x[t] > b) { b = x[t]; k = t; } s[t] = b; w[t] = k;"
    ops = verified(body + tree(BY_INDEX), "x y:u32!", 16, PAIRS.format("f32", "u32"))
    assert ops == ["MAXIMUM", "ARG_MAX"]


@pytest.mark.parametrize("scalar", ["f32", "i32", "u32"])
@pytest.mark.parametrize("is_contest", [True, False])
def test_a_tree_over_pairs_is_a_reduction_only_if_its_merge_is_a_contest(scalar, is_contest):
    merge = BY_INDEX if is_contest else f"if (s[t + d] > s[t] || w[t + d] < w[t]) {TAKE}"
    body = "s[t] = x[t]; w[t] = p[t];" + tree(merge)
    ops = verified(body, f"x:{scalar} p:i32 y:i32!", 16, PAIRS.format(scalar, "i32"))
    assert ("REDUCE_MAX" in ops) == is_contest


@pytest.mark.parametrize(
    ("total", "is_mean"),
    [
        ("(w[t] * s[t] + w[t + d] * s[t + d]) / n", True),
        ("(w[t] * s[t + d] + w[t + d] * s[t]) / n", False),
        ("(w[t] * s[t] + w[t + d] * s[t + d]) / (n + 0.01)", False),
    ],
)
def test_a_near_miss_of_a_weighted_mean_is_none(total, is_mean):
    merge = f"let n = s[t] + s[t + d]; w[t] = {total}; s[t] = n;"
    body = "s[t] = f32(t % 3 + 1); w[t] = x[t];" + tree(merge)
    assert ("SUM" in verified(body, "x y!", 16, PAIRS.format("f32", "f32"))) == is_mean


def test_a_masked_argmax_needs_no_loop():
    body = """var top = -1e30;
        for (var k = 0u; k < 100; k++) {
            if (mask[k] != 0 && x[i * 100 + k] > top) { top = x[i * 100 + k]; y[i] = k; }
        }"""
    assert "ARG_MAX" in verified(body, "x mask:u32 y:u32!")


def test_a_halo_that_the_end_lanes_load_is_a_padding():
    body = """s[t + 1] = select(0, x[i], i < 200);
        if (t == 0) { s[0] = select(0, x[i - 1], i > 0); }
        if (t == 63) { s[65] = select(0, x[i + 1], i + 1 < 200); }
        workgroupBarrier();
        if (i < 200) { y[i] = s[t] * w[0] + s[t + 1] * w[1] + s[t + 2] * w[2]; }"""
    tile = "var<workgroup> s: array<f32, 66>;"
    assert verified(body, "x w y!", 64, tile, dispatch=[4]) == ["CONV_2D"]


def test_lanes_that_hold_only_padding_are_left_out_of_a_sum():
    body = "w[t] = abs(select(0, x[t], t < 13));" + tree("w[t] += w[t + d];")
    assert verified(body, "x y!", 16, PAIRS.format("f32", "f32")) == ["ABS", "SUM"]


def test_top_k_by_flags_that_mark_the_winners():
    body = """var used: array<bool, 20>;
        for (var r = 0u; r < 3; r++) {
            var top = -1e30; var at = 0u;
            for (var k = 0u; k < 20; k++) {
                if (!used[k] && x[i * 20 + k] > top) { top = x[i * 20 + k]; at = k; }
            }
            used[at] = true;
            y[i * 3 + r] = at;
        }"""
    assert "TOPK_V2" in verified(body, "x y:u32!")
