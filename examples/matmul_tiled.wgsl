// nxpu compile examples/matmul_tiled.wgsl --param M=50 --param N=70 --param K=37
//
// The product of matmul.wgsl, staged through tiles in workgroup memory. Tiles that hang over an
// edge are filled with zeros. The model is the same.

const TILE = 16u;

struct Sizes {
    M: u32,
    N: u32,
    K: u32,
}

@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;
@group(0) @binding(3) var<uniform> sizes: Sizes;

var<workgroup> left: array<array<f32, TILE>, TILE>;
var<workgroup> right: array<array<f32, TILE>, TILE>;

@compute @workgroup_size(TILE, TILE)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_id) cell: vec3u) {
    var sum = 0.0;
    for (var start = 0u; start < sizes.K; start += TILE) {
        left[cell.y][cell.x] = 0.0;
        right[cell.y][cell.x] = 0.0;
        if (id.y < sizes.M && start + cell.x < sizes.K) {
            left[cell.y][cell.x] = a[id.y * sizes.K + start + cell.x];
        }
        if (id.x < sizes.N && start + cell.y < sizes.K) {
            right[cell.y][cell.x] = b[(start + cell.y) * sizes.N + id.x];
        }
        workgroupBarrier();
        for (var k = 0u; k < TILE; k++) {
            sum += left[cell.y][k] * right[k][cell.x];
        }
        workgroupBarrier();
    }
    if (id.y < sizes.M && id.x < sizes.N) {
        c[id.y * sizes.N + id.x] = sum;
    }
}
