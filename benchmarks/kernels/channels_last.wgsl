// Layers of a small vision network, on one image that has its channels last.
struct Params {
    height: u32,
    width: u32,
    channels: u32,
    filters: u32,
    rows: u32,
    columns: u32,
    stride: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

// A convolution with TensorFlow's SAME padding, over `depth` channels from `first`, and a ReLU.
fn convolve(id: vec3u, first: u32, depth: u32) {
    let size = vec2u(p.width, p.height);
    let out_size = (size + p.stride - 1u) / p.stride;
    if (any(id.xy >= out_size)) {
        return;
    }
    let reach = (out_size - 1u) * p.stride + vec2u(p.columns, p.rows);
    let corner = vec2i(id.xy * p.stride) - vec2i((max(reach, size) - size) / 2u);
    var sum = bias[id.z];
    for (var dy = 0u; dy < p.rows; dy++) {
        for (var dx = 0u; dx < p.columns; dx++) {
            let at = corner + vec2i(vec2u(dx, dy));
            if (all(at >= vec2i(0)) && all(at < vec2i(size))) {
                let pixel = (u32(at.y) * p.width + u32(at.x)) * p.channels + first;
                let tap = ((id.z * p.rows + dy) * p.columns + dx) * depth;
                for (var c = 0u; c < depth; c++) {
                    sum += x[pixel + c] * weight[tap + c];
                }
            }
        }
    }
    y[(id.y * out_size.x + id.x) * p.filters + id.z] = max(sum, 0.0);
}

@compute @workgroup_size(8, 8)
fn full(@builtin(global_invocation_id) id: vec3u) {
    convolve(id, 0u, p.channels);
}

@compute @workgroup_size(8, 8)
fn depthwise(@builtin(global_invocation_id) id: vec3u) {
    convolve(id, id.z, 1u);
}

@compute @workgroup_size(1)
fn average(@builtin(global_invocation_id) id: vec3u) {
    var sum = 0.0;
    for (var pixel = 0u; pixel < p.height * p.width; pixel++) {
        sum += x[pixel * p.channels + id.x];
    }
    y[id.x] = sum / f32(p.height * p.width);
}
