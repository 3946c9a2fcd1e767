// Every statement form, with pointers, atomics and declarations out of order.
requires pointer_composite_access;
diagnostic(off, derivative_uniformity);

@compute @workgroup_size(WIDTH, 2)
fn main(ids: Ids, @builtin(local_invocation_index) lane: u32) {
    var total = Pair();
    let p = &total;
    for (var i = 0u; i < arrayLength(&data.items); i += 2) {
        if i % 3 == 0 { continue; } else if i > settings.limit { break; }
        grow(p, data.items[i].low);
    }
    var turns: i32;
    loop {
        let step = turns + 1;
        if step == 2 { continue; }
        p.high.y *= 2.0;
        continuing { turns = step; break if turns >= 4; }
    }
    while turns > 0 { turns--; }
    switch ids.global.x & 3 {
        case 0, 1: { total.low = -total.low; }
        case 2, default { { const half = 0.5; total.high += half; } }
    }
    tile[lane] = total.low;
    workgroupBarrier();
    let swapped = atomicCompareExchangeWeak(&hits, 0, lane);
    if !swapped.exchanged { atomicAdd(&data.count, i32(swapped.old_value)); }
    _ = workgroupUniformLoad(&tile[0]);
    data.items[next()].low += tile[lane] * gain;
}

fn grow(pair: ptr<function, Pair>, by: f32) { (*pair).low = max((*pair).low, by); }
@must_use fn next() -> u32 { cursor++; return cursor; }

struct Ids { @builtin(global_invocation_id) global: vec3u }
struct Pair { low: f32, @align(32) @size(16) high: vec3f, }
struct Data { count: atomic<i32>, items: Items }
struct Settings { limit: u32 }
alias Items = array<Pair>;

@group(0) @binding(0) var<storage, read_write> data: Data;
@group(1) @binding(2) var<uniform> settings: Settings;
var<workgroup> tile: array<f32, WIDTH * 2>;
var<workgroup> hits: atomic<u32>;
var<private> cursor = WIDTH - 1;
@id(7) override WIDTH: u32 = 4;
override gain = f32(WIDTH) / 3;
