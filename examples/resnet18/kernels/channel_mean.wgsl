// Global average pooling.
struct Params {
    channels: u32,
    area: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.channels) {
        return;
    }
    var sum = 0.0;
    for (var pixel = 0u; pixel < p.area; pixel++) {
        sum += x[id.x * p.area + pixel];
    }
    y[id.x] = sum / f32(p.area);
}
