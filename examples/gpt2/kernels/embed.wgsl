// hidden = the token's row of one table + the position's row of another.
// The token table is larger than a binding may be, so it comes in two parts.
struct Step { position: u32 }
struct Sizes { width: u32, split: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<uniform> now: Step;
@group(0) @binding(2) var<storage, read> token: array<u32>;
@group(0) @binding(3) var<storage, read> low_tokens: array<f32>;
@group(0) @binding(4) var<storage, read> high_tokens: array<f32>;
@group(0) @binding(5) var<storage, read> positions: array<f32>;
@group(0) @binding(6) var<storage, read_write> hidden: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    if (i >= sizes.width) {
        return;
    }
    var meaning: f32;
    if (token[0] < sizes.split) {
        meaning = low_tokens[token[0] * sizes.width + i];
    } else {
        meaning = high_tokens[(token[0] - sizes.split) * sizes.width + i];
    }
    hidden[i] = meaning + positions[now.position * sizes.width + i];
}
