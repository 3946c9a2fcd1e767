// Scaled products of queries and keys [length, heads, depth], as [heads, length, length].
// A key that comes after its query gets a score that softmax turns into nothing.
struct Params {
    length: u32,
    heads: u32,
    depth: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(2) var<storage, read> keys: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.length || id.y >= p.length) {
        return;
    }
    var sum = 0.0;
    for (var d = 0u; d < p.depth; d++) {
        sum += queries[(id.y * p.heads + id.z) * p.depth + d]
            * keys[(id.x * p.heads + id.z) * p.depth + d];
    }
    let penalty = select(0.0, -10000.0, id.x > id.y);
    y[(id.z * p.length + id.y) * p.length + id.x] = sum * inverseSqrt(f32(p.depth)) + penalty;
}
