// nxpu compile examples/moving_average.wgsl --param steps=40 --param channels=6
//
// An exponential moving average over time. Each step needs the one before, so the loop is
// unrolled; past 256 steps it would be a WHILE. `decay` is left unsaid and becomes a model input.

struct Settings {
    steps: u32,
    channels: u32,
    decay: f32,
}

@group(0) @binding(0) var<storage, read> signal: array<f32>;
@group(0) @binding(1) var<storage, read_write> smoothed: array<f32>;
@group(0) @binding(2) var<uniform> settings: Settings;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= settings.channels) {
        return;
    }
    var average = 0.0;
    for (var time = 0u; time < settings.steps; time++) {
        let at = time * settings.channels + id.x;
        average = mix(signal[at], average, settings.decay);
        smoothed[at] = average;
    }
}
