import struct

import pytest

from grammar.diagnostics import BadInput
from lowering.launch.drafts import Drafts
from lowering.launch.files.arrays import in_memory
from lowering.launch.given import Launch, check_launch, entry_pipeline, load_kernel
from lowering.launch.parameters import with_value

SOURCE = """
struct Tap { weight: f32, shift: i32 }
struct Dims { n: u32, size: vec3u, taps: array<Tap, 2> }
struct More { n: u32 }
struct Table { values: array<f32, 4> }
@group(0) @binding(0) var<storage> dims: Dims;
@group(0) @binding(1) var<uniform> more: More;
@group(0) @binding(2) var<uniform> turn: mat2x3f;
@group(0) @binding(3) var<storage> table: Table;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(1) fn main() {
  y[dims.n + more.n] = turn[0].x + table.values[0];
}
"""


def parameters(**launch):
    pipeline = entry_pipeline(load_kernel(SOURCE, "k.wgsl", {}, ()), Launch(**launch))
    check_launch(Launch(**launch), [pipeline])
    return Drafts(pipeline).of(pipeline.dispatches[0]).parameters


def by_path(**launch):
    return {parameter.path: parameter for parameter in parameters(**launch)}


def test_a_tail_sets_every_field_that_it_matches_and_a_longer_one_wins():
    both = by_path(params={"n": (3,)})
    assert (both["dims.n"].values, both["more.n"].values) == ((3,), (3,))
    apart = by_path(params={"more.n": (5,), "n": (3,)})
    assert (apart["dims.n"].values, apart["more.n"].values) == ((3,), (5,))


def test_fields_follow_the_memory_layout():
    fields = by_path(params={"size": (7,), "taps.1.shift": (-2,)})
    assert (fields["dims.size"].offsets, fields["dims.size"].values) == ((16, 20, 24), (7, 7, 7))
    assert fields["dims.taps.1.shift"].offsets == (40,)
    assert fields["dims.taps.0.shift"].values is None
    assert fields["turn"].offsets == (0, 4, 8, 16, 20, 24)


def test_an_open_field_has_the_shortest_name_that_is_its_own():
    names = [field.name for field in parameters(params={"weight": (1,)})]
    assert names[:3] == ["dims.n", "size", "taps.0.weight"]


def test_a_storage_table_is_a_buffer_until_it_is_given():
    assert "table.values" not in by_path()
    assert by_path(params={"values": (1, 2, 3, 4)})["table.values"].values == (1, 2, 3, 4)


def test_a_uniform_may_come_from_the_weights():
    weights = {"more": in_memory("more", struct.pack("<I", 9))}
    assert by_path(weights=weights)["more.n"].values == (9,)


def test_one_lane_may_be_dynamic():
    lane, rest = with_value(by_path(params={"n": (1,)})["dims.size"], (1, "at", 3), {"at": 9})
    assert (lane.name, lane.offsets, lane.values, lane.maximum) == ("at", (20,), None, 9)
    assert (rest.offsets, rest.values) == ((16, 24), (1, 3))


@pytest.mark.parametrize(
    ("launch", "message", "advice"),
    [
        ({"params": {"sise": (1,)}}, "no uniform field `sise`", "did you mean `size`?"),
        ({"params": {"size": (1, 2)}}, "takes 3 values, but 2", ""),
        ({"params": {"more.n": (0, 5)}}, "takes 1 value", "with a point"),
        ({"params": {"n": (-1,)}}, "out of range for u32", ""),
        ({"params": {"n": (1,)}, "dynamic": {"n": 4}}, "both --param and --dynamic", ""),
        ({"overrides": {"m": 1}}, "no override `m`", "there are no overrides"),
        ({"overrides": {"n": 1}}, "no override `n`", "give it with `--param`"),
        ({"shapes": {"Y": (1,)}}, "no buffer `Y`", "did you mean `y`?"),
        ({"entries": ("mian",)}, "no compute entry point `mian`", "did you mean `main`?"),
    ],
)
def test_mistakes(launch, message, advice):
    with pytest.raises(BadInput, match=message) as caught:
        parameters(**launch)
    assert advice in caught.value.diagnostic.help
