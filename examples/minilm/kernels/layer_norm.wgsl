// One workgroup for each row, with a tree reduction for the mean and another for the variance.
struct Params {
    width: u32,
    epsilon: f32,
}

const THREADS = 64u;

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

var<workgroup> partial: array<f32, THREADS>;

fn row_mean(thread: u32, share: f32) -> f32 {
    partial[thread] = share;
    workgroupBarrier();
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        if (thread < half) {
            partial[thread] += partial[thread + half];
        }
        workgroupBarrier();
    }
    let total = partial[0];
    workgroupBarrier();
    return total / f32(p.width);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x * p.width;
    var sum = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        sum += x[row + i];
    }
    let mean = row_mean(thread, sum);

    var squares = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        let centred = x[row + i] - mean;
        squares += centred * centred;
    }
    let scale = inverseSqrt(row_mean(thread, squares) + p.epsilon);

    for (var i = thread; i < p.width; i += THREADS) {
        y[row + i] = (x[row + i] - mean) * scale * weight[i] + bias[i];
    }
}
