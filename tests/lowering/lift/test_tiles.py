"""Staging through workgroup memory and registers leaves no trace in the model."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import Compiled, each
from tests.support.references import softmax

TILES = """var<workgroup> left: array<array<f32, 16>, 2>;
    var<workgroup> right: array<array<f32, 16>, 2>;
    fn a_at(r: u32, k: u32) -> f32 { if (r < M && k < K) { return a[r * K + k]; } return 0.0; }
    fn b_at(k: u32, c: u32) -> f32 { return select(0.0, b[k * N + c], k < K && c < N); }"""
PLACE = "let r = global.y; let c = global.x; let ty = t / 4; let tx = t % 4; var sum = 0.0;"
STORE = "if (r < M && c < N) { y[r * N + c] = sum; }"


def stage(side, start, right="b_at({k}, c)"):
    right = right.format(k=f"({start} + ty)")
    return f"left[{side}][t] = a_at(r, {start} + tx); right[{side}][t] = {right};"


def multiply(side, turns="4"):
    term = f"left[{side}][ty * 4 + k] * right[{side}][k * 4 + tx]"
    return f"for (var k = 0u; k < {turns}; k++) {{ sum += {term}; }}"


def prefetching(right):
    return f"""{PLACE} var next_a = a_at(r, tx); var next_b = {right.format(k="ty")};
        for (var s = 0u; s < K; s += 4) {{
            left[0][t] = next_a; right[0][t] = next_b; workgroupBarrier();
            next_a = a_at(r, s + 4 + tx); next_b = {right.format(k="(s + 4 + ty)")};
            {multiply(0)} workgroupBarrier();
        }} {STORE}"""


# Each body, and the side of the square of `y` that one workgroup makes.
PRODUCTS = {
    "zero-padded tiles": (
        f"""{PLACE} for (var s = 0u; s < K; s += 4) {{
            {stage(0, "s")} workgroupBarrier(); {multiply(0)} workgroupBarrier();
        }} {STORE}""",
        4,
    ),
    "stale entries": (
        f"""{PLACE} for (var s = 0u; s < K; s += 4) {{
            if (r < M && s + tx < K) {{ left[0][t] = a[r * K + s + tx]; }}
            if (c < N && s + ty < K) {{ right[0][t] = b[(s + ty) * N + c]; }}
            workgroupBarrier(); {multiply(0, "min(4u, K - s)")} workgroupBarrier();
        }} {STORE}""",
        4,
    ),
    "double buffering": (
        f"""{PLACE} {stage(0, 0)} workgroupBarrier();
        for (var s = 0u; s < (K + 3) / 4; s++) {{
            {stage("(s + 1) % 2", "(s + 1) * 4")} {multiply("s % 2")} workgroupBarrier();
        }} {STORE}""",
        4,
    ),
    "prefetch": (prefetching("b_at({k}, c)"), 4),
    "prefetch with one tile padded": (prefetching("b[{k} * N + c]"), 4),
    "register tiles": (
        """var sums: array<array<f32, 2>, 2>; let r = global.y * 2; let c = global.x * 2;
        for (var k = 0u; k < K; k++) {
            for (var n = 0u; n < 4; n++) {
                sums[n / 2][n % 2] += a_at(r + n / 2, k) * b_at(k, c + n % 2);
            }
        }
        for (var p = 0u; p < 2; p++) { for (var q = 0u; q < 2; q++) {
            if (r + p < M && c + q < N) { y[(r + p) * N + c + q] = sums[p][q]; }
        } }""",
        8,
    ),
    "unrolled by four with a tail": (
        f"""{PLACE} var k = 0u;
        for (; k + 4 <= K; k += 4) {{
            sum += dot(vec4(a_at(r, k), a_at(r, k + 1), a_at(r, k + 2), a_at(r, k + 3)),
                       vec4(b_at(k, c), b_at(k + 1, c), b_at(k + 2, c), b_at(k + 3, c)));
        }}
        for (; k < K; k++) {{ sum += a_at(r, k) * b_at(k, c); }} {STORE}""",
        4,
    ),
}


def product(body, side, m, n, k):
    more = f"const M = {m}u; const N = {n}u; const K = {k}u; {TILES}"
    return Compiled(body, "a b y!", "4, 4", more, dispatch=[-(-n // side), -(-m // side)])


def shapes(model):
    return {name: port["shape"].tolist() for name, port in (model.inputs | model.outputs).items()}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("m", "n", "k"), [(8, 16, 12), (9, 14, 11), (901, 1402, 1103)])
def test_a_tiled_product_is_one_op_on_tensors_of_the_buffers_sizes(name, m, n, k):
    model = product(*PRODUCTS[name], m, n, k)
    assert model.ops == ["BATCH_MATMUL"]
    assert shapes(model) == {"a": [m, k], "b": [k, n], "y": [m, n]}
    if m < 100:
        model.check(floats(m, k) @ floats(k, n), a=floats(m, k), b=floats(k, n))


def test_stale_entries_that_are_summed_stay_in_the_result():
    body = PRODUCTS["stale entries"][0].replace("min(4u, K - s)", "4")
    a, b = floats(8, 7), floats(7, 4)
    product(body, 4, 8, 4, 7).check(a @ b + np.outer(a[:, 3], b[3]), a=a, b=b)


def test_a_loop_that_drops_the_ragged_tile_drops_its_terms():
    body = PRODUCTS["zero-padded tiles"][0].replace("s < K", "s + 4 <= K")
    model, a, b = product(body, 4, 4, 8, 11), floats(4, 11), floats(8, 8)
    model.check(a[:, :8] @ b, a=a, b=b)


@pytest.mark.parametrize("length", [29, 2900])
def test_a_halo_gives_the_convolution_of_the_plain_kernel(length):
    more = f"""var<workgroup> tile: array<f32, 12>;
        fn x_at(n: u32) -> f32 {{ if (n < {length}) {{ return x[n]; }} return 0.0; }}"""
    staging = """for (var n = t; n < 12; n += 8) { tile[n] = x_at(group.x * 8 + n - 2); }
        workgroupBarrier();"""
    x, w = floats(length), floats(5)

    def convolution(prelude, sample):
        body = f"""{prelude} var sum = 0.0;
            for (var k = 0u; k < 5; k++) {{ sum += {sample} * w[k]; }}
            if (i < {length}) {{ y[i] = sum; }}"""
        return Compiled(body, "x w y!", 8, more, dispatch=[-(-length // 8)], weights={"w": w})

    tiled, plain = convolution(staging, "tile[t + k]"), convolution("", "x_at(i + k - 2)")
    assert tiled.ops == plain.ops and any("CONV_2D" in op for op in tiled.ops)
    tiled.check(np.correlate(x, w, "same"), x=x)


@pytest.mark.parametrize(("rows", "columns"), [(9, 14), (901, 1402)])
def test_a_transpose_through_a_padded_tile(rows, columns):
    body = f"""let ty = t / 4; let tx = t % 4;
        if (global.y < {rows} && i < {columns}) {{ tile[ty][tx] = x[global.y * {columns} + i]; }}
        workgroupBarrier();
        let r = group.x * 4 + ty; let c = group.y * 4 + tx;
        if (r < {columns} && c < {rows}) {{ y[r * {rows} + c] = tile[tx][ty]; }}"""
    more = "var<workgroup> tile: array<array<f32, 5>, 4>;"
    model = Compiled(body, "x y!", "4, 4", more, dispatch=[-(-columns // 4), -(-rows // 4)])
    assert model.ops == ["TRANSPOSE"]
    model.check(floats(rows, columns).T, x=floats(rows, columns))


def test_matrix_and_vector_lanes_are_one_product():
    body = """var sum = vec4f();
        for (var k = 0u; k < 3; k++) { sum += b[i % 5 * 3 + k] * a[i / 5 * 3 + k]; }
        y[i] = sum;"""
    model, a, b = each(30, body, "a:vec4f b:mat4x4f y:vec4f!"), floats(6, 12), floats(5, 12, 4)
    assert model.arithmetic == ["BATCH_MATMUL"]
    model.check(np.einsum("mk,nkl->mnl", a, b), a=a, b=b)


@pytest.mark.parametrize("tokens", [21, 2100])
def test_attention_over_tiles_with_a_running_softmax(tokens):
    body = f"""const TOKENS = {tokens}u; var peak = -3e38f; var sum = 0.0; var mixed = vec4f();
        for (var start = 0u; start < TOKENS; start += 8) {{
            if (start + t < TOKENS) {{ keys[t] = k[start + t]; values[t] = v[start + t]; }}
            workgroupBarrier();
            for (var n = 0u; n < min(8u, TOKENS - start); n++) {{
                let score = dot(q[i], keys[n]); let top = max(peak, score);
                sum = sum * exp(peak - top) + exp(score - top);
                mixed = mixed * exp(peak - top) + exp(score - top) * values[n];
                peak = top;
            }}
            workgroupBarrier();
        }}
        y[i] = mixed / sum;"""
    more = "var<workgroup> keys: array<vec4f, 8>; var<workgroup> values: array<vec4f, 8>;"
    model = Compiled(body, "q:vec4f k:vec4f v:vec4f y:vec4f!", 8, more, dispatch=[2])
    assert model.arithmetic == ["BATCH_MATMUL", "SOFTMAX", "BATCH_MATMUL"]
    q, k, v = floats(16, 4), floats(tokens, 4), floats(tokens, 4, seed=1)
    model.check(softmax(q @ k.T) @ v, q=q, k=k, v=v)
