// The caches are [groups, context, DEPTH]. Each group of heads shares its keys and values.
const DEPTH = 64u;

struct Attention { heads: u32, groups: u32, context: u32, position: u32, base: f32 }
@group(0) @binding(0) var<uniform> attention: Attention;
@group(0) @binding(1) var<storage, read_write> query: array<vec2f>;
@group(0) @binding(2) var<storage, read_write> keys: array<vec2f>;
@group(0) @binding(3) var<storage, read_write> values: array<vec2f>;
@group(0) @binding(4) var<storage> key: array<vec2f>;
@group(0) @binding(5) var<storage> value: array<vec2f>;
@group(0) @binding(6) var<storage, read_write> y: array<vec2f>;

const PAIRS = DEPTH / 2;

fn rotated(v: vec2f, pair: u32) -> vec2f {
    let angle = f32(attention.position) * pow(attention.base, -f32(pair) / f32(PAIRS));
    return vec2f(v.x * cos(angle) - v.y * sin(angle), v.x * sin(angle) + v.y * cos(angle));
}

fn row(group: u32, position: u32) -> u32 {
    return (group * attention.context + position) * PAIRS;
}

// A workgroup for each head.
@compute @workgroup_size(PAIRS)
fn rotate(@builtin(global_invocation_id) id: vec3u) {
    query[id.x] = rotated(query[id.x], id.x % PAIRS);
}

// A workgroup for each group of heads.
@compute @workgroup_size(PAIRS)
fn append(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) pair: u32) {
    let at = row(group.x, attention.position) + pair;
    keys[at] = rotated(key[group.x * PAIRS + pair], pair);
    values[at] = value[group.x * PAIRS + pair];
}

fn score(head: u32, start: u32) -> f32 {
    var sum = 0.0;
    for (var pair = 0u; pair < PAIRS; pair++) {
        sum += dot(query[head * PAIRS + pair], keys[start + pair]);
    }
    return sum / sqrt(f32(DEPTH));
}

// A workgroup for each head.
@compute @workgroup_size(PAIRS)
fn attend(@builtin(workgroup_id) head: vec3u, @builtin(local_invocation_index) pair: u32) {
    let group = head.x / (attention.heads / attention.groups);
    var peak = -3e38;
    for (var t = 0u; t <= attention.position; t++) {
        peak = max(peak, score(head.x, row(group, t)));
    }
    var total = 0.0;
    var mixed = vec2f();
    for (var t = 0u; t <= attention.position; t++) {
        let share = exp(score(head.x, row(group, t)) - peak);
        total += share;
        mixed += share * values[row(group, t) + pair];
    }
    y[head.x * PAIRS + pair] = mixed / total;
}
