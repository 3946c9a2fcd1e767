// nxpu compile examples/attention_decode.wgsl --dynamic length=48
//
// Attention of one token over a cache, in a single pass with a running softmax. `length` stays an
// input of the model, so one model serves every position up to the cache's 48.

const HEADS = 4u;
const DEPTH = 16u;

@group(0) @binding(0) var<storage, read> query: array<f32>;
@group(0) @binding(1) var<storage, read> keys: array<f32>;
@group(0) @binding(2) var<storage, read> values: array<f32>;
@group(0) @binding(3) var<storage, read_write> attended: array<f32>;
@group(0) @binding(4) var<uniform> length: u32;

@compute @workgroup_size(DEPTH, HEADS)
fn main(@builtin(local_invocation_id) id: vec3u) {
    let head = id.y;
    var peak = -3.4e38f;
    var total = 0.0;
    var mixed = 0.0;
    for (var token = 0u; token < length; token++) {
        let entry = (token * HEADS + head) * DEPTH;
        var score = 0.0;
        for (var d = 0u; d < DEPTH; d++) {
            score += query[head * DEPTH + d] * keys[entry + d];
        }
        score /= sqrt(f32(DEPTH));

        let new_peak = max(peak, score);
        let fade = exp(peak - new_peak);
        let weight = exp(score - new_peak);
        total = total * fade + weight;
        mixed = mixed * fade + weight * values[entry + id.x];
        peak = new_peak;
    }
    attended[head * DEPTH + id.x] = mixed / total;
}
