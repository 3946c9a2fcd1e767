// nxpu compile examples/rms_norm_subgroup.wgsl --param width=384 --param epsilon=1e-5 --dispatch 6 --subgroup-size 32
//
// RMS normalization, with one subgroup for each row. The kernel is right only where a subgroup
// holds the whole workgroup, and it does not check the row, so the command gives both.

enable subgroups;

const LANES = 32u;

struct Settings {
    width: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> gain: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@group(0) @binding(3) var<uniform> settings: Settings;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let row = group.x * settings.width;
    var squares = 0.0;
    for (var i = lane; i < settings.width; i += LANES) {
        squares += x[row + i] * x[row + i];
    }
    let scale = inverseSqrt(subgroupAdd(squares) / f32(settings.width) + settings.epsilon);
    for (var i = lane; i < settings.width; i += LANES) {
        y[row + i] = x[row + i] * scale * gain[i];
    }
}
