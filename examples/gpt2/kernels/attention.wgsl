// One workgroup for each head: the query attends to the cache, up to this position.
struct Step { position: u32 }
struct Sizes { heads: u32, channels: u32, context: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<uniform> now: Step;
@group(0) @binding(2) var<storage, read> qkv: array<f32>;
@group(0) @binding(3) var<storage, read> keys: array<f32>;
@group(0) @binding(4) var<storage, read> values: array<f32>;
@group(0) @binding(5) var<storage, read_write> mixed: array<f32>;

const THREADS = 64u;
var<workgroup> scores: array<f32, 1024>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let query = group.x * sizes.channels;
    let cache = group.x * sizes.context * sizes.channels;

    for (var t = thread; t <= now.position; t += THREADS) {
        var score = 0.0;
        for (var c = 0u; c < sizes.channels; c++) {
            score += qkv[query + c] * keys[cache + t * sizes.channels + c];
        }
        scores[t] = score * inverseSqrt(f32(sizes.channels));
    }
    workgroupBarrier();

    var highest = -3.0e38;
    for (var t = 0u; t <= now.position; t++) {
        highest = max(highest, scores[t]);
    }
    var total = 0.0;
    for (var t = 0u; t <= now.position; t++) {
        total += exp(scores[t] - highest);
    }
    if (thread < sizes.channels) {
        var sum = 0.0;
        for (var t = 0u; t <= now.position; t++) {
            sum += exp(scores[t] - highest) / total * values[cache + t * sizes.channels + thread];
        }
        mixed[query + thread] = sum;
    }
}
