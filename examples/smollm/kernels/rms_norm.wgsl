struct Norm { width: u32, epsilon: f32 }
@group(0) @binding(0) var<uniform> norm: Norm;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> gain: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

var<workgroup> squares: array<f32, 64>;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) lane: u32) {
    var own = 0.0;
    for (var i = lane; i < norm.width; i += 64) { own += x[i] * x[i]; }
    squares[lane] = own;
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < 64; i++) { total += squares[i]; }
    let shrink = inverseSqrt(total / f32(norm.width) + norm.epsilon);
    for (var i = lane; i < norm.width; i += 64) { y[i] = x[i] * shrink * gain[i]; }
}
