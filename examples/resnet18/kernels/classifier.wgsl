// A matrix times one vector, plus a bias.
struct Params {
    classes: u32,
    features: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.classes) {
        return;
    }
    var sum = bias[id.x];
    for (var k = 0u; k < p.features; k++) {
        sum += weight[id.x * p.features + k] * x[k];
    }
    y[id.x] = sum;
}
