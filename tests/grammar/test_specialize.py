import pytest

from grammar import ir
from grammar.diagnostics import BadInput, Unsupported
from grammar.frontend import load
from grammar.specialize import specialize
from grammar.types import F32, Array
from grammar.walk import reachable

SOURCE = """
override width: u32;
override height = width / 2;
override scaled = true;
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
var<workgroup> tile: array<f32, height>;
var<private> start = sqrt(f32(width));
fn first(p: ptr<workgroup, array<f32, height>>) -> f32 { return p[0]; }
@compute @workgroup_size(width, height)
fn main() {
    let wide = scaled && 64 / (width - 4) > 1;
    data[0] = first(&tile) + start;
}
"""


@pytest.fixture(scope="module")
def entry():
    return load(SOURCE, "k.wgsl").entry_points[0]


def given(entry, **values):
    return specialize(
        entry, {one: values[one.name] for one in entry.overrides if one.name in values}
    )


def test_values_and_defaults_reach_sizes_types_and_initializers(entry):
    result = given(entry, width=16)
    data, tile, start = result.variables
    assert result.local_size == (16, 8, 1)
    assert data is entry.variables[0]
    assert (tile.type, start.initializer.value) == (Array(F32, 8), 4.0)
    nodes = list(reachable(result.function))
    assert {node.variable for node in nodes if isinstance(node, ir.Address)} == {data, tile, start}
    (use,) = (node for node in nodes if isinstance(node, ir.Use))
    (call,) = (node for node in nodes if isinstance(node, ir.Call))
    assert use.symbol is call.function.parameters[0]
    assert use.type.target == tile.type
    assert result.function.body[0].value.value is True


def test_a_value_replaces_the_default(entry):
    assert given(entry, width=16, height=3).local_size == (16, 3, 1)


def test_what_a_short_circuit_skips_is_not_evaluated(entry):
    assert given(entry, width=4, scaled=False).function.body[0].value.value is False


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "`width` has no value"),
        ({"width": -1}, "does not fit in u32"),
        ({"width": 2.5}, "not an integer"),
        ({"width": 1}, "at least 1"),
        ({"width": 4}, "divisor is zero"),
    ],
)
def test_bad_values(entry, values, words):
    with pytest.raises(BadInput, match=words):
        given(entry, **values)


@pytest.mark.parametrize("values", [{"width": 1000}, {"width": 8, "height": 10**8}])
def test_limits_apply_to_overridden_sizes(entry, values):
    with pytest.raises(Unsupported, match="limit"):
        given(entry, **values)
