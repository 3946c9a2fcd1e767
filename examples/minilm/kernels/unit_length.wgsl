// Scales one vector to length 1, in one workgroup.
struct Params {
    width: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

var<workgroup> squares: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32) {
    var share = 0.0;
    for (var i = thread; i < p.width; i += 128u) {
        share += x[i] * x[i];
    }
    squares[thread] = share;
    for (var gap = 1u; gap < 128u; gap *= 2u) {
        workgroupBarrier();
        if (thread % (2u * gap) == 0u) {
            squares[thread] += squares[thread + gap];
        }
    }
    workgroupBarrier();
    for (var i = thread; i < p.width; i += 128u) {
        y[i] = x[i] / max(sqrt(squares[0]), 1e-12);
    }
}
