// nxpu compile examples/matvec_int8.wgsl --param rows=48 --param columns=64
//
// A matrix of int8 weights, four to a word and with a scale for each row, times a vector. With
// `--weights`, the matrix stays int8 in the model.

struct Sizes {
    rows: u32,
    columns: u32,
}

@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<u32>;
@group(0) @binding(2) var<storage, read> scales: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<uniform> sizes: Sizes;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= sizes.rows) {
        return;
    }
    let words = sizes.columns / 4u;
    var sum = 0.0;
    for (var word = 0u; word < words; word++) {
        sum += dot(vec4f(unpack4xI8(weights[id.x * words + word])), x[word]);
    }
    y[id.x] = sum * scales[id.x];
}
