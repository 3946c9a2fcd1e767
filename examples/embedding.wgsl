// nxpu compile examples/embedding.wgsl --param count=10 --param width=32 --shape table=100,32
//
// Looks up a row of the table for each token. Nothing in the kernel says how many rows the table
// has, so the command does.

struct Sizes {
    count: u32,
    width: u32,
}

@group(0) @binding(0) var<storage, read> tokens: array<u32>;
@group(0) @binding(1) var<storage, read> table: array<f32>;
@group(0) @binding(2) var<storage, read_write> vectors: array<f32>;
@group(0) @binding(3) var<uniform> sizes: Sizes;

@compute @workgroup_size(32, 2)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < sizes.width && id.y < sizes.count) {
        vectors[id.y * sizes.width + id.x] = table[tokens[id.y] * sizes.width + id.x];
    }
}
