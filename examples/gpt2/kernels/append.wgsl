// Puts this position's key and value into caches of [head, position, channel].
struct Step { position: u32 }
struct Sizes { heads: u32, channels: u32, context: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<uniform> now: Step;
@group(0) @binding(2) var<storage, read> qkv: array<f32>;
@group(0) @binding(3) var<storage, read_write> keys: array<f32>;
@group(0) @binding(4) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    let head = id.y;
    if (channel >= sizes.channels || head >= sizes.heads) {
        return;
    }
    let width = sizes.heads * sizes.channels;
    let i = head * sizes.channels + channel;
    let slot = (head * sizes.context + now.position) * sizes.channels + channel;
    keys[slot] = qkv[width + i];
    values[slot] = qkv[2u * width + i];
}
