"""Products of subgroup matrices are products."""

import pytest

import nxpu
from tests.support.command import Model, assert_close, floats

M, N, K = 16, 24, 32
KERNEL = f"""enable chromium_experimental_subgroup_matrix;
    @group(0) @binding(0) var<storage> a: array<f32>;
    @group(0) @binding(1) var<storage> b: array<f32>;
    @group(0) @binding(2) var<storage, read_write> c: array<f32>;
    @compute @workgroup_size(32) fn main(@builtin(workgroup_id) tile: vec3u) {{
        let row = tile.y * 8; let column = tile.x * 8;
        var sum = subgroup_matrix_result<f32, 8, 8>(0.5);
        for (var k = 0u; k < {K}; k += 8) {{
            let left = subgroupMatrixLoad<subgroup_matrix_left<f32, 8, 8>>(
                &a, row * {K} + k, false, {K});
            sum = subgroupMatrixMultiplyAccumulate(left, RIGHT, sum);
        }}
        sum = subgroupMatrixScalarMultiply(sum, 3);
        subgroupMatrixStore(&c, row * {N} + column, sum, false, {N});
    }}"""
RIGHT = "subgroupMatrixLoad<subgroup_matrix_right<f32, 8, 8>{}>(&b, {})"


@pytest.mark.parametrize(
    ("right", "is_transposed"),
    [
        (RIGHT.format("", f"k * {N} + column, false, {N}"), False),
        (RIGHT.format("", f"column * {K} + k, true, {K}"), True),
        (RIGHT.format(", col_major", f"column * {K} + k, {K}"), True),
    ],
)
def test_tiles_make_one_product(right, is_transposed):
    result = nxpu.compile(nxpu.Source(KERNEL.replace("RIGHT", right)), dispatch=[N // 8, M // 8])
    model, a, b = Model(result.model), floats(M, K), floats(K, N)
    assert_close(model(a=a, b=b.T if is_transposed else b)["c"], (a @ b + 0.5) * 3)
    assert model.ops.count("BATCH_MATMUL") == 1 and not result.report["misses"]
