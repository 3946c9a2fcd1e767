// A square convolution of one NCHW image with an OIHW filter. One invocation for each output.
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
    if (id.x >= p.out_side || id.y >= p.out_side) {
        return;
    }
    let corner = vec2i(id.xy * p.stride) - i32(p.padding);
    var sum = 0.0;
    for (var c = 0u; c < p.channels; c++) {
        for (var dy = 0u; dy < p.window; dy++) {
            for (var dx = 0u; dx < p.window; dx++) {
                let at = corner + vec2i(vec2u(dx, dy));
                if (all(at >= vec2i(0)) && all(at < vec2i(i32(p.side)))) {
                    let tap = ((id.z * p.channels + c) * p.window + dy) * p.window + dx;
                    sum += x[(c * p.side + u32(at.y)) * p.side + u32(at.x)] * weight[tap];
                }
            }
        }
    }
    y[(id.z * p.out_side + id.y) * p.out_side + id.x] = sum;
}
