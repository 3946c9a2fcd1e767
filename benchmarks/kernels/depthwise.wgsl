// A square depthwise convolution of one NCHW image: one filter for each channel.
struct Params {
    channels: u32,
    side: u32,
    out_side: u32,
    window: u32,
    stride: u32,
    padding: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (max(id.x, id.y) >= p.out_side) {
        return;
    }
    var sum = 0.0;
    for (var tap = 0u; tap < p.window * p.window; tap++) {
        // Left of the image, the subtraction wraps round and fails the test too.
        let row = id.y * p.stride + tap / p.window - p.padding;
        let column = id.x * p.stride + tap % p.window - p.padding;
        if (row < p.side && column < p.side) {
            sum += x[(id.z * p.side + row) * p.side + column] * weight[id.z * p.window * p.window + tap];
        }
    }
    y[(id.z * p.out_side + id.y) * p.out_side + id.x] = sum;
}
