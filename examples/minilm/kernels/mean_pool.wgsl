// The mean of the rows whose mask is 1.
struct Params {
    length: u32,
    width: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> mask: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.width) {
        return;
    }
    var sum = 0.0;
    var count = 0.0;
    for (var token = 0u; token < p.length; token++) {
        sum += x[token * p.width + id.x] * mask[token];
        count += mask[token];
    }
    y[id.x] = sum / max(count, 1.0);
}
