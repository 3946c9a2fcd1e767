struct Size { count: u32 }
@group(0) @binding(0) var<uniform> size: Size;
@group(0) @binding(1) var<storage> gate: array<f32>;
@group(0) @binding(2) var<storage, read_write> up: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= size.count) { return; }
    let g = gate[id.x];
    up[id.x] *= g / (1 + exp(-g));
}
