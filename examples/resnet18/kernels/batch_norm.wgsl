// Batch normalization with stored statistics, alone or followed by ReLU.
struct Params {
    area: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read> running_mean: array<f32>;
@group(0) @binding(5) var<storage, read> running_var: array<f32>;
@group(0) @binding(6) var<storage, read_write> y: array<f32>;

fn normalized(channel: u32, pixel: u32) -> f32 {
    let centred = x[channel * p.area + pixel] - running_mean[channel];
    return centred * inverseSqrt(running_var[channel] + p.epsilon) * weight[channel] + bias[channel];
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < p.area) {
        y[id.y * p.area + id.x] = normalized(id.y, id.x);
    }
}

@compute @workgroup_size(64)
fn rectified(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < p.area) {
        y[id.y * p.area + id.x] = max(normalized(id.y, id.x), 0.0);
    }
}
