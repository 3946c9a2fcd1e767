// y = weight * x, with a row of `weight` for each output, in the forms that GPT-2 needs.
struct Sizes { inputs: u32, outputs: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> weight: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<storage, read> bias: array<f32>;

fn product(row: u32) -> f32 {
    let quads = sizes.inputs / 4u;
    var sum = 0.0;
    for (var k = 0u; k < quads; k++) {
        sum += dot(x[k], weight[row * quads + k]);
    }
    return sum;
}

fn gelu(v: f32) -> f32 {
    // Some GPUs' tanh overflows; it is 1 to the last bit long before 15.
    let inner = clamp(0.7978845608 * (v + 0.044715 * v * v * v), -15.0, 15.0);
    return 0.5 * v * (1.0 + tanh(inner));
}

@compute @workgroup_size(64)
fn plain(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < sizes.outputs) {
        y[id.x] = product(id.x);
    }
}

@compute @workgroup_size(64)
fn biased(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < sizes.outputs) {
        y[id.x] = product(id.x) + bias[id.x];
    }
}

@compute @workgroup_size(64)
fn activated(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < sizes.outputs) {
        y[id.x] = gelu(product(id.x) + bias[id.x]);
    }
}

@compute @workgroup_size(64)
fn residual(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < sizes.outputs) {
        y[id.x] += product(id.x) + bias[id.x];
    }
}
