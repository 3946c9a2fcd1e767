// nxpu compile examples/softmax_tree.wgsl --param rows=8 --param columns=1000
//
// The softmax of each row. A workgroup takes a row: its invocations stride over the columns, and
// then combine their maxima, and later their sums, in a tree.

const LANES = 64u;

struct Sizes {
    rows: u32,
    columns: u32,
}

@group(0) @binding(0) var<storage, read> logits: array<f32>;
@group(0) @binding(1) var<storage, read_write> probabilities: array<f32>;
@group(0) @binding(2) var<uniform> sizes: Sizes;

var<workgroup> peaks: array<f32, LANES>;
var<workgroup> totals: array<f32, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    if (group.x >= sizes.rows) {
        return;
    }
    let row = group.x * sizes.columns;

    var peak = -3.4e38f;
    for (var column = lane; column < sizes.columns; column += LANES) {
        peak = max(peak, logits[row + column]);
    }
    peaks[lane] = peak;
    workgroupBarrier();
    for (var gap = LANES / 2u; gap > 0u; gap /= 2u) {
        if (lane < gap) {
            peaks[lane] = max(peaks[lane], peaks[lane + gap]);
        }
        workgroupBarrier();
    }

    var total = 0.0;
    for (var column = lane; column < sizes.columns; column += LANES) {
        total += exp(logits[row + column] - peaks[0]);
    }
    totals[lane] = total;
    workgroupBarrier();
    for (var gap = LANES / 2u; gap > 0u; gap /= 2u) {
        if (lane < gap) {
            totals[lane] += totals[lane + gap];
        }
        workgroupBarrier();
    }

    for (var column = lane; column < sizes.columns; column += LANES) {
        probabilities[row + column] = exp(logits[row + column] - peaks[0]) / totals[0];
    }
}
