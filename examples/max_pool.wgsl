// nxpu compile examples/max_pool.wgsl --override HEIGHT=12 --override WIDTH=20 --override CHANNELS=6
//
// The maximum of each 2x2 block of a [height, width, channels] image. Sizes are overrides, and one
// flat id is taken apart by division.

override HEIGHT: u32;
override WIDTH: u32;
override CHANNELS: u32;

@group(0) @binding(0) var<storage, read> image: array<f32>;
@group(0) @binding(1) var<storage, read_write> pooled: array<f32>;

fn pixel(y: u32, x: u32, channel: u32) -> f32 {
    return image[(y * WIDTH + x) * CHANNELS + channel];
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let columns = WIDTH / 2u;
    if (id.x >= HEIGHT / 2u * columns * CHANNELS) {
        return;
    }
    let channel = id.x % CHANNELS;
    let x = id.x / CHANNELS % columns * 2u;
    let y = id.x / CHANNELS / columns * 2u;
    let upper = max(pixel(y, x, channel), pixel(y, x + 1u, channel));
    let lower = max(pixel(y + 1u, x, channel), pixel(y + 1u, x + 1u, channel));
    pooled[id.x] = max(upper, lower);
}
