// A 3x3 maximum with stride 2 and padding 1, on one NCHW image.
struct Params {
    side: u32,
    out_side: u32,
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= p.out_side || id.y >= p.out_side) {
        return;
    }
    let side = i32(p.side);
    var best = -3.4e38;
    for (var dy = -1; dy <= 1; dy++) {
        for (var dx = -1; dx <= 1; dx++) {
            let row = 2 * i32(id.y) + dy;
            let column = 2 * i32(id.x) + dx;
            if (row < 0 || row >= side || column < 0 || column >= side) {
                continue;
            }
            best = max(best, x[(i32(id.z) * side + row) * side + column]);
        }
    }
    y[(id.z * p.out_side + id.y) * p.out_side + id.x] = best;
}
