// Attention's shares [heads, length, length] times the values [length, heads, depth].
struct Params {
    length: u32,
    heads: u32,
    depth: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> shares: array<f32>;
@group(0) @binding(2) var<storage, read> values: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.depth || id.y >= p.length) {
        return;
    }
    let row = (id.z * p.length + id.y) * p.length;
    var sum = 0.0;
    for (var token = 0u; token < p.length; token++) {
        sum += shares[row + token] * values[(token * p.heads + id.z) * p.depth + id.x];
    }
    y[(id.y * p.heads + id.z) * p.depth + id.x] = sum;
}
