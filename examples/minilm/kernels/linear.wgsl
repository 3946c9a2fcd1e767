// x [rows, depth] times the transpose of weight [columns, depth], plus a bias, in 16x16 tiles.
struct Params {
    rows: u32,
    columns: u32,
    depth: u32,
}

const TILE = 16u;

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

var<workgroup> x_tile: array<array<f32, TILE>, TILE>;
var<workgroup> weight_tile: array<array<f32, TILE>, TILE>;

fn product(group: vec2u, local: vec2u) -> f32 {
    let row = group.y * TILE + local.y;
    let weight_row = group.x * TILE + local.y;
    var sum = 0.0;
    for (var start = 0u; start < p.depth; start += TILE) {
        let k = start + local.x;
        x_tile[local.y][local.x] = select(0.0, x[row * p.depth + k], row < p.rows && k < p.depth);
        weight_tile[local.y][local.x] =
            select(0.0, weight[weight_row * p.depth + k], weight_row < p.columns && k < p.depth);
        workgroupBarrier();
        for (var i = 0u; i < TILE; i++) {
            sum += x_tile[local.y][i] * weight_tile[local.x][i];
        }
        workgroupBarrier();
    }
    return sum;
}

// Abramowitz and Stegun, formula 7.1.26.
fn erf(v: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(v));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741
        + t * (-1.453152027 + t * 1.061405429))));
    return sign(v) * (1.0 - series * exp(-v * v));
}

@compute @workgroup_size(TILE, TILE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let sum = product(group.xy, local.xy);
    let at = group.xy * TILE + local.xy;
    if (at.y < p.rows && at.x < p.columns) {
        y[at.y * p.columns + at.x] = sum + bias[at.x];
    }
}

@compute @workgroup_size(TILE, TILE)
fn gelu(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let sum = product(group.xy, local.xy);
    let at = group.xy * TILE + local.xy;
    if (at.y < p.rows && at.x < p.columns) {
        let v = sum + bias[at.x];
        y[at.y * p.columns + at.x] = 0.5 * v * (1.0 + erf(v * 0.70710678));
    }
}
