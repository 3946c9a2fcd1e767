// One token of a Llama-shaped decoder whose matrices are in GGUF's Q4_0.
struct Sizes { width: u32, heads: u32, kv_heads: u32, position: u32 }
const DEPTH = 64u;
const LANES = 16u;

@group(0) @binding(0) var<uniform> p: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@group(0) @binding(3) var<storage, read> matrix: array<u32>;
@group(0) @binding(4) var<storage, read> gain: array<f32>;
@group(0) @binding(5) var<storage, read> token: array<u32>;
@group(0) @binding(6) var<storage, read> keys: array<f32>;
@group(0) @binding(7) var<storage, read> values: array<f32>;
var<workgroup> shares: array<f32, LANES>;

// A block is nine half words: a scale, then 16 bytes with code j below code j + 16.
fn half(at: u32) -> u32 { return (matrix[at / 2u] >> (at % 2u * 16u)) & 0xffffu; }
fn scale(block: u32) -> f32 { return unpack2x16float(half(9u * block)).x; }
fn code(block: u32, j: u32) -> f32 {
    let word = half(9u * block + 1u + j % 16u / 2u);
    return f32((word >> (j % 2u * 8u + j / 16u * 4u)) & 15u) - 8.0;
}

fn total(lane: u32, share: f32) -> f32 {
    shares[lane] = share;
    workgroupBarrier();
    for (var gap = LANES / 2u; gap > 0u; gap /= 2u) {
        if (lane < gap) { shares[lane] += shares[lane + gap]; }
        workgroupBarrier();
    }
    return shares[0];
}

@compute @workgroup_size(64)
fn embed(@builtin(global_invocation_id) id: vec3u) {
    let block = token[0] * (p.width / 32u) + id.x / 32u;
    y[id.x] = code(block, id.x % 32u) * scale(block);
}

@compute @workgroup_size(LANES)
fn project(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let row = group.y * 64u + group.x;
    var sum = 0.0;
    for (var b = lane; b < p.width / 32u; b += LANES) {
        let block = row * (p.width / 32u) + b;
        var inner = 0.0;
        for (var j = 0u; j < 32u; j++) { inner += code(block, j) * x[32u * b + j]; }
        sum += inner * scale(block);
    }
    let result = total(lane, sum);
    if (lane == 0u) { y[row] = result; }
}

@compute @workgroup_size(LANES)
fn norm(@builtin(local_invocation_index) lane: u32) {
    var sum = 0.0;
    for (var i = lane; i < p.width; i += LANES) { sum += x[i] * x[i]; }
    let factor = inverseSqrt(total(lane, sum) / f32(p.width) + 1e-5);
    for (var i = lane; i < p.width; i += LANES) { y[i] = x[i] * factor * gain[i]; }
}

@compute @workgroup_size(DEPTH / 2u)
fn rotate(@builtin(workgroup_id) head: vec3u, @builtin(local_invocation_index) pair: u32) {
    let angle = f32(p.position) * pow(1e4, -2.0 * f32(pair) / f32(DEPTH));
    let at = head.x * DEPTH + 2u * pair;
    let v = vec2f(y[at], y[at + 1u]);
    y[at] = v.x * cos(angle) - v.y * sin(angle);
    y[at + 1u] = v.x * sin(angle) + v.y * cos(angle);
}

@compute @workgroup_size(64)
fn append(@builtin(global_invocation_id) id: vec3u) {
    y[p.position * p.width + id.x] = x[id.x];
}

@compute @workgroup_size(DEPTH)
fn attend(@builtin(workgroup_id) head: vec3u, @builtin(local_invocation_index) lane: u32) {
    var top = -1e30;
    var mass = 0.0;
    var mixed = 0.0;
    for (var t = 0u; t <= p.position; t++) {
        let at = (t * p.kv_heads + head.x / (p.heads / p.kv_heads)) * DEPTH;
        var score = 0.0;
        for (var d = 0u; d < DEPTH; d++) { score += x[head.x * DEPTH + d] * keys[at + d]; }
        let higher = max(top, score / 8.0);
        let weight = exp(score / 8.0 - higher);
        mass = mass * exp(top - higher) + weight;
        mixed = mixed * exp(top - higher) + weight * values[at + lane];
        top = higher;
    }
    y[head.x * DEPTH + lane] = mixed / mass;
}

@compute @workgroup_size(64)
fn gate(@builtin(global_invocation_id) id: vec3u) {
    y[id.x] = y[id.x] / (1.0 + exp(-y[id.x])) * x[id.x];
}

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3u) {
    y[id.x] += x[id.x];
}
