// nxpu compile examples/gelu.wgsl --shape x=1000
//
// The tanh form of GELU, four values at a time. The kernel asks for the buffer's length, so the
// command gives it.

@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < arrayLength(&x)) {
        let v = x[id.x];
        y[id.x] = 0.5 * v * (1.0 + tanh(0.7978845608 * (v + 0.044715 * v * v * v)));
    }
}
