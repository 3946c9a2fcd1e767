// One workgroup for each row, with a tree reduction for the maximum and another for the sum.
struct Params {
    width: u32,
}

const THREADS = 32u;

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

var<workgroup> peaks: array<f32, THREADS>;
var<workgroup> sums: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x * p.width;
    var peak = -3.4e38;
    for (var i = thread; i < p.width; i += THREADS) {
        peak = max(peak, x[row + i]);
    }
    peaks[thread] = peak;
    workgroupBarrier();
    for (var reach = THREADS >> 1u; reach > 0u; reach >>= 1u) {
        if (thread < reach) {
            peaks[thread] = max(peaks[thread], peaks[thread + reach]);
        }
        workgroupBarrier();
    }

    var sum = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        sum += exp(x[row + i] - peaks[0]);
    }
    sums[thread] = sum;
    workgroupBarrier();
    for (var reach = THREADS >> 1u; reach > 0u; reach >>= 1u) {
        if (thread < reach) {
            sums[thread] += sums[thread + reach];
        }
        workgroupBarrier();
    }

    for (var i = thread; i < p.width; i += THREADS) {
        y[row + i] = exp(x[row + i] - peaks[0]) / sums[0];
    }
}
