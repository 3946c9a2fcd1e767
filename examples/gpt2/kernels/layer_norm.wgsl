// One workgroup normalizes one vector.
struct Sizes { width: u32, epsilon: f32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> gain: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

const THREADS = 64u;
var<workgroup> partial: array<f32, THREADS>;

fn workgroup_sum(thread: u32, value: f32) -> f32 {
    partial[thread] = value;
    workgroupBarrier();
    for (var stride = THREADS / 2u; stride > 0u; stride /= 2u) {
        if (thread < stride) {
            partial[thread] += partial[thread + stride];
        }
        workgroupBarrier();
    }
    let total = partial[0];
    workgroupBarrier();
    return total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    var sum = 0.0;
    for (var i = thread; i < sizes.width; i += THREADS) {
        sum += x[i];
    }
    let mean = workgroup_sum(thread, sum) / f32(sizes.width);

    var squares = 0.0;
    for (var i = thread; i < sizes.width; i += THREADS) {
        squares += (x[i] - mean) * (x[i] - mean);
    }
    let scale = inverseSqrt(workgroup_sum(thread, squares) / f32(sizes.width) + sizes.epsilon);

    for (var i = thread; i < sizes.width; i += THREADS) {
        y[i] = (x[i] - mean) * scale * gain[i] + bias[i];
    }
}
