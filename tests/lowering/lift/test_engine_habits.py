"""Ways in which inference engines keep their sizes, state and codes."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import Compiled, each, integers

STRIDED = """var rest = i; var at = 0u;
    for (var n = dims[0]; n > 0; n--) { at += rest % dims[n] * dims[dims[0] + n]; rest /= dims[n]; }
    y[i] = x[at];"""


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_strides_from_a_constant_buffer_give_a_transpose(order):
    x = floats(3, 5, 7)
    moved = x.transpose(order)
    dims = np.array([3, *moved.shape, *np.array(moved.strides) // 4], np.uint32)
    model = each(x.size, STRIDED, "x dims:u32 y!", weights={"dims": dims}, verify="run")
    assert model.is_native and not model.arithmetic
    model.check(moved, x=x)


def test_sizes_from_a_constant_buffer_bound_loops_and_the_dispatch():
    body = """if (i32(i) >= dims[0]) { return; }
        var s = 0.0;
        for (var k = 0; k < dims[1]; k++) { s += x[i32(i) * dims[1] + k]; }
        y[i] = s * f32(dims[2]);"""
    dims, x = np.array([11, 50, -3], np.int32), floats(11, 50)
    model = Compiled(body, "x dims:i32 y!", weights={"dims": dims}, verify="run")
    assert model.arithmetic == ["SUM", "MUL"]
    model.check(x.sum(1) * -3, x=x)


def test_a_table_may_end_in_a_number_that_all_invocations_read():
    table, x = np.array([4, 0, 3, 1, 2, 7], np.uint32), floats(5)
    model = each(5, "y[i] = x[i] * f32(n[i] + n[5]);", "x n:u32 y!", weights={"n": table})
    model.check(x * (table[:5] + 7), x=x)


@pytest.mark.parametrize(("levels", "is_apart"), [(16, True), (32, False)])
def test_codes_that_share_no_bit_are_packed_by_a_sum(levels, is_apart):
    body = f"""var word = 0u;
        for (var k = 0u; k < 8; k++) {{ word |= min(x[i * 8 + k], {levels - 1}u) << (4 * k); }}
        y[i] = word;"""
    model, x = each(5, body, "x:u32 y:u32!"), integers(0, 40, 5, 8)
    assert ("RIGHT_SHIFT" not in model.ops) == is_apart
    shifted = np.minimum(x, levels - 1).astype(np.uint32) << 4 * np.arange(8, dtype=np.uint32)
    model.check(np.bitwise_or.reduce(shifted, 1).view(np.int32), x=x)


def test_a_scan_over_one_arena_with_a_roomy_state():
    body = """var state: array<f32, 64>;
        for (var n = 0u; n < 36; n++) {
            var s = 0.0;
            for (var k = 0u; k < 4; k++) {
                state[k] = state[k] * exp(-abs(y[n * 4 + k])) + y[144 + n * 8 + i];
                s += state[k];
            }
            y[432 + n * 8 + i] = s;
        }"""
    model, y = each(8, body, "y!", shapes={"y": [720]}, inout=["y"]), floats(720)
    assert model.is_native and model.ops.count("EXP") == 1
    expected, state = y.copy(), np.zeros((8, 4))
    for n in range(36):
        state = state * np.exp(-abs(y[n * 4 :][:4])) + y[144 + n * 8 :][:8, None]
        expected[432 + n * 8 :][:8] = state.sum(1)
    model.check(expected, y=y)


def test_a_word_of_fields_is_verified():
    body = "y[i] = x[((part[0] & 255) + (part[0] >> 16) - 1) * 8 + i] + z[(part[0] & 255) * 8 + i];"
    shapes = {"x": [16], "z": [8], "part": [1]}
    model = each(8, body, "x z part:u32 y!", shapes=shapes, verify="run")
    x, z = floats(16), floats(8)
    model.check(x[:8] + z, x=x, z=z, part=np.array([1 << 16], np.int32))


def test_welford_with_counts_multiplied_as_integers():
    body = """var mean = 0.0; var squares = 0.0; var n = 0u;
        for (var k = t; k < 45; k += 16) {
            let v = x[group.x * 45 + k]; let gap = v - mean;
            n++; mean += gap / f32(n); squares += gap * (v - mean);
        }
        counts[t] = n; means[t] = mean; sums[t] = squares;
        for (var gap = 8u; gap > 0; gap >>= 1) {
            workgroupBarrier();
            if (t < gap) {
                let a = counts[t]; let b = counts[t + gap]; let d = means[t + gap] - means[t];
                if (a + b > 0) {
                    sums[t] += sums[t + gap] + d * d * f32(a * b) / f32(a + b);
                    means[t] += d * f32(b) / f32(a + b);
                }
                counts[t] = a + b;
            }
        }
        if (t == 0) { y[group.x] = sums[0] / 45; }"""
    more = """var<workgroup> counts: array<u32, 16>;
        var<workgroup> means: array<f32, 16>; var<workgroup> sums: array<f32, 16>;"""
    model, x = Compiled(body, size=16, more=more, dispatch=[3]), floats(3, 45) + 20
    assert len(model.arithmetic) <= 5
    model.check(x.astype(float).var(1), x=x)


def test_a_concatenation_that_ends_inside_a_workgroup_has_no_padding():
    model = each(59, "if (i < 32) { y[i] = x[i]; } else { y[i] = z[i - 32]; }", "x z y!")
    assert model.arithmetic == ["CONCATENATION"]
    x, z = floats(32), floats(27)
    model.check(np.concatenate([x, z]), x=x, z=z)


def test_a_class_token_before_patches_is_one_row():
    body = """let token = i / 8; var s = first[t];
        if (token > 0) {
            let corner = (token - 1) / 3 * 14 + (token - 1) % 3 * 2; s = 0;
            for (var k = 0u; k < 4; k++) { s += x[corner + k / 2 * 7 + k % 2] * w[t * 4 + k]; }
        }
        y[i] = s + z[i];"""
    x, z, w, first = floats(7, 7), floats(10, 8), floats(8, 4), floats(8)
    options = {"weights": {"w": w, "first": first}, "shapes": {"x": [7, 7]}}
    model = each(80, body, "x z w first y!", **options)
    assert model.is_native and "PAD" not in model.ops
    patches = x[:6, :6].reshape(3, 2, 3, 2).transpose(0, 2, 1, 3).reshape(9, 4)
    model.check(np.vstack([first, patches @ w.T]) + z, x=x, z=z)


SEARCHES = {
    "half-open": """var lo = 0u; var hi = 37u;
        while (lo < hi) {
            let m = (lo + hi) >> 1; if (z[m] < x[i]) { lo = m + 1; } else { hi = m; }
        }""",
    "closed": """var lo = 0; var hi = 36;
        loop {
            let m = lo + (hi - lo) / 2;
            if (z[m] < x[i]) { lo = m + 1; } else { hi = m - 1; }
            continuing { break if lo > hi; }
        }""",
    "by count": """var lo = 0u; var n = 37u;
        while (n > 0) {
            let half = n / 2;
            if (z[lo + half] < x[i]) { lo += half + 1; n -= half + 1; } else { n = half; }
        }""",
}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_binary_search_is_unrolled(search):
    z = np.sort(floats(37))
    x = np.concatenate([z, z + 1e-4, [-9, 9]]).astype(np.float32)
    model = each(len(x), f"{search} y[i] = i32(lo);", "x z y:i32!", shapes={"z": [37]})
    assert "WHILE" not in model.ops
    model.check(np.searchsorted(z, x), x=x, z=z)


def test_a_walk_that_data_can_keep_going_stays_a_loop():
    body = """var at = 3; var n = 0;
        while (at > 0 && at < 7) { at += select(-1, 1, x[i * 64 + u32(n)] > 0); n++; }
        y[i] = n;"""
    x = np.ones((2, 64), np.float32)
    x[0, :50:2] = -1
    model = each(2, body, "x y:i32!", shapes={"x": [2, 64]})
    model.check([54, 4], x=x)


def test_the_halves_of_an_f16_input_share_one_conversion():
    body = "let at = i / 8 * 16 + t; y[i] = f32(x[at]) * tanh(f32(x[at + 8]));"
    model, x = each(24, body, "x:f16 y!"), floats(3, 16).astype(np.float16)
    assert model.ops.count("CAST") == 1
    model.check(x[:, :8].astype(float) * np.tanh(x[:, 8:].astype(float)), x=x)


def test_indices_that_follow_a_sort_without_being_compared():
    body = """values[t] = x[t]; places[t] = t;
        for (var run = 2u; run <= 8; run *= 2) { for (var gap = run / 2; gap > 0; gap /= 2) {
            workgroupBarrier();
            let o = t ^ gap;
            if (o > t && (values[t] > values[o]) == ((t & run) == 0)) {
                let v = values[t]; values[t] = values[o]; values[o] = v;
                let p = places[t]; places[t] = places[o]; places[o] = p;
            }
        } }
        workgroupBarrier(); y[t] = places[t];"""
    more = "var<workgroup> values: array<f32, 8>; var<workgroup> places: array<u32, 8>;"
    Compiled(body, "x y:u32!", more=more, dispatch=[1]).check(floats(8).argsort(), x=floats(8))
