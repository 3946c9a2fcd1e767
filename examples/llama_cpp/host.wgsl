// What llama.cpp does on the CPU before each step: it looks the token up in Q4_0's blocks, and
// gives the position as an i32 for the rotation and as an i64 for each cache.
const WIDTH = 576u;
const ROW_WORDS = WIDTH / 32 * 18 / 4;

@group(0) @binding(0) var<uniform> position: u32;
@group(0) @binding(1) var<storage> token: u32;
@group(0) @binding(2) var<storage> table: array<u32>;
@group(0) @binding(3) var<storage, read_write> embedding: array<f32, WIDTH>;
@group(0) @binding(4) var<storage, read_write> turns: u32;
@group(0) @binding(5) var<storage, read_write> key_row: vec2u;
@group(0) @binding(6) var<storage, read_write> value_row: vec2u;

fn bits_at(byte: u32, count: u32) -> u32 {
    return extractBits(table[token * ROW_WORDS + byte / 4], byte % 4 * 8, count);
}

@compute @workgroup_size(32)
fn look_up(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) i: u32) {
    let start = block.x * 18;
    let code = extractBits(bits_at(start + 2 + i % 16, 8), i / 16 * 4, 4);
    embedding[block.x * 32 + i] = unpack2x16float(bits_at(start, 16)).x * (f32(code) - 8);
}

@compute @workgroup_size(1)
fn place() {
    turns = position;
    key_row = vec2u(position, 0);
    value_row = vec2u(position, 0);
}
