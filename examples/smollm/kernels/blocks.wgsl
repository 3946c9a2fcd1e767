// Weights in GGUF's blocks of 32: a half-precision scale, then 16 bytes (Q4_0) or 32 (Q8_0).
override BITS: u32 = 4;
override ACCUMULATE: bool = false;

struct Matrix { rows: u32, columns: u32 }
@group(0) @binding(0) var<uniform> matrix: Matrix;
@group(0) @binding(1) var<storage> weights: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@group(0) @binding(3) var<storage> x: array<f32>;
@group(0) @binding(4) var<storage> token: array<u32>;

fn bits_at(byte: u32, count: u32) -> u32 {
    return extractBits(weights[byte / 4], byte % 4 * 8, count);
}

fn first_byte(row: u32, block: u32) -> u32 {
    return (row * (matrix.columns / 32) + block) * (2 + 4 * BITS);
}

fn scale(start: u32) -> f32 {
    return unpack2x16float(bits_at(start, 16)).x;
}

fn code(start: u32, i: u32) -> f32 {
    if (BITS == 8) {
        return f32(extractBits(i32(bits_at(start + 2 + i, 8)), 0, 8));
    }
    return f32(extractBits(bits_at(start + 2 + i % 16, 8), i / 16 * 4, 4)) - 8;
}

@compute @workgroup_size(64)
fn look_up(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= matrix.columns) { return; }
    let start = first_byte(token[0], id.x / 32);
    y[id.x] = scale(start) * code(start, id.x % 32);
}

@compute @workgroup_size(64)
fn multiply(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= matrix.rows) { return; }
    var sum = 0.0;
    for (var block = 0u; block < matrix.columns / 32; block++) {
        let start = first_byte(id.x, block);
        var part = 0.0;
        for (var i = 0u; i < 32; i++) { part += code(start, i) * x[block * 32 + i]; }
        sum += scale(start) * part;
    }
    if (ACCUMULATE) { y[id.x] += sum; } else { y[id.x] = sum; }
}
