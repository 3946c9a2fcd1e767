from grammar.frontend import load
from grammar.printer import format_module

SOURCE = """
struct Ids { @builtin(local_invocation_index) lane: u32 }
override gain = 0.1;
var<storage, read_write> data: array<vec2f>;
fn flip(p: ptr<function, vec2f>) { *p = -p.yx; }
@compute @workgroup_size(4)
fn main(ids: Ids) {
    var v = vec2(1, gain);
    for (var i = 0; i < 2; i++) { flip(&v); }
    switch ids.lane { case 1, default: { data[ids.lane].y -= v.x - (1 + 2) * gain; } }
}
"""
PRINTED = """\
struct Ids {  // 4 bytes
    lane: u32,  // at 0
}

override gain: f32 = 0.1f;

@group(0) @binding(0) var<storage, read_write> data: array<vec2<f32>>;

@compute @workgroup_size(4u, 1u, 1u)
fn main(@builtin(local_invocation_index) lane: u32) {
    let ids: Ids = Ids(lane);
    var v: vec2<f32> = vec2<f32>(1.0f, gain);
    var i: i32 = 0i;
    loop {
        if i < 2i {
        } else {
            break;
        }
        flip(&v);
        continuing {
            i = i + 1i;
        }
    }
    switch ids.lane {
        case 1, default {
            data[ids.lane].y = data[ids.lane].y - (v.x - (3.0f * gain));
        }
    }
}

fn flip(p: ptr<function, vec2<f32>>) {
    (*p) = -(*p).yx;
}
"""


def test_the_typed_program_is_printed_with_its_sugar_removed():
    assert format_module(load(SOURCE, "k.wgsl")) == PRINTED


def test_printed_text_reads_back_as_the_same_program():
    assert format_module(load(PRINTED, "k.wgsl")) == PRINTED
