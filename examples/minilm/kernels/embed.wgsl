// Each token's row of the word table, plus its position's, plus that of the first segment.
struct Params {
    width: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> tokens: array<u32>;
@group(0) @binding(2) var<storage, read> words: array<f32>;
@group(0) @binding(3) var<storage, read> positions: array<f32>;
@group(0) @binding(4) var<storage, read> segments: array<f32>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x < p.width) {
        let at = id.y * p.width + id.x;
        y[at] = words[tokens[id.y] * p.width + id.x] + positions[at] + segments[id.x];
    }
}
