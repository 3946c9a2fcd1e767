// nxpu compile examples/prefix_sum.wgsl --dispatch 5
//
// The running sum of each row of 128 values, in seven rounds of doubling distance.

const WIDTH = 128u;

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> sums: array<f32>;

var<workgroup> row: array<f32, WIDTH>;

@compute @workgroup_size(WIDTH)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    row[lane] = x[id.x];
    for (var distance = 1u; distance < WIDTH; distance *= 2u) {
        workgroupBarrier();
        var earlier = 0.0;
        if (lane >= distance) {
            earlier = row[lane - distance];
        }
        workgroupBarrier();
        row[lane] += earlier;
    }
    sums[id.x] = row[lane];
}
