// nxpu compile examples/conv2d.wgsl --param height=32 --param width=24 --param inputs=3 --param outputs=16
//
// A 3x3 convolution that keeps the image's size, with a bias and a ReLU. Images are
// [height, width, channels] and the filters are [outputs, 3, 3, inputs]. The filters are a model
// input, which the compiler warns of, until `--weights` bakes them in.

struct Sizes {
    height: u32,
    width: u32,
    inputs: u32,
    outputs: u32,
}

@group(0) @binding(0) var<storage, read> image: array<f32>;
@group(0) @binding(1) var<storage, read> filters: array<f32>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> features: array<f32>;
@group(0) @binding(4) var<uniform> sizes: Sizes;

@compute @workgroup_size(8, 8, 1)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= sizes.width || id.y >= sizes.height || id.z >= sizes.outputs) {
        return;
    }
    var sum = bias[id.z];
    for (var dy = 0u; dy < 3u; dy++) {
        for (var dx = 0u; dx < 3u; dx++) {
            let y = i32(id.y + dy) - 1;
            let x = i32(id.x + dx) - 1;
            if (y < 0 || y >= i32(sizes.height) || x < 0 || x >= i32(sizes.width)) {
                continue;
            }
            let pixel = (u32(y) * sizes.width + u32(x)) * sizes.inputs;
            let tap = ((id.z * 3u + dy) * 3u + dx) * sizes.inputs;
            for (var channel = 0u; channel < sizes.inputs; channel++) {
                sum += image[pixel + channel] * filters[tap + channel];
            }
        }
    }
    features[(id.y * sizes.width + id.x) * sizes.outputs + id.z] = max(sum, 0.0);
}
