// nxpu compile examples/matmul.wgsl --param M=64 --param N=256 --param K=128
//
// c[M, N] = a[M, K] * b[K, N], with one invocation for each element of c.

struct Sizes {
    M: u32,
    N: u32,
    K: u32,
}

@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;
@group(0) @binding(3) var<uniform> sizes: Sizes;

@compute @workgroup_size(16, 16)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = id.y;
    let column = id.x;
    if (row >= sizes.M || column >= sizes.N) {
        return;
    }
    var sum = 0.0;
    for (var k = 0u; k < sizes.K; k++) {
        sum += a[row * sizes.K + k] * b[k * sizes.N + column];
    }
    c[row * sizes.N + column] = sum;
}
