import numpy as np
import pytest

import nxpu
from lowering.emit import read
from tests.support.command import Model
from tests.support.graphs import kinds

KERNEL = """
@group(0) @binding(0) var<uniform> position: u32;
@group(0) @binding(1) var<storage> x: array<vec4f, 3>;
@group(0) @binding(2) var<storage, read_write> cache: array<vec4f, 15>;
@compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {
    cache[position * 3 + i] = vec4f(x[i].x + x[i].y, exp(x[i].z), x[i].w * x[i].x, 1);
}
"""


def test_a_vector_of_unlike_lanes_is_appended_at_once():
    data = nxpu.compile(nxpu.Source(KERNEL), dynamic={"position": 4}, dispatch=1).model
    found = kinds(read(data).graph)
    assert found.count("DYNAMIC_UPDATE_SLICE") == 1 and "GATHER" not in found
    random = np.random.default_rng(0)
    x, cache = random.random((3, 4), "f4"), random.random((5, 3, 4), "f4")
    result = Model(data)(position=2, x=x, cache=cache)["cache"]
    cache[2] = np.stack([x[:, 0] + x[:, 1], np.exp(x[:, 2]), x[:, 3] * x[:, 0], np.ones(3)], 1)
    np.testing.assert_allclose(result.reshape(cache.shape), cache, rtol=1e-6)


GUARDED = """
enable f16;
@group(0) @binding(0) var<storage> row: array<u32, 2>;
@group(0) @binding(1) var<storage> x: array<vec4f, 3>;
@group(0) @binding(2) var<storage, read_write> cache: array<vec4h, 15>;
@compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {{
    if ({test}) {{ cache[row[0] * 12 / 4 + i] = vec4h(x[i]); }}
}}
"""


@pytest.mark.parametrize(
    ("test", "written"),
    [
        ("row[1] == 0", {(0, 0): 3, (4, 0): 3, (2, 1): 0, (77, 1): 0}),
        ("row[0] < 4", {(3, 0): 3, (4, 0): 0, (77, 0): 0}),
        ("i < row[1]", {(4, 2): 2, (1, 3): 3, (77, 0): 0}),
    ],
)
def test_a_row_is_appended_only_if_data_says_so(test, written):
    source = nxpu.Source(GUARDED.format(test=test))
    data = nxpu.compile(source, inout=["cache"], dispatch=1).model
    if not test.startswith("i"):
        found = kinds(read(data).graph)
        assert (found.count("DYNAMIC_UPDATE_SLICE"), found.count("CAST")) == (1, 2)
    random = np.random.default_rng(0)
    x, cache = random.random((3, 4), "f4"), random.random((15, 4)).astype("f2")
    for row, count in written.items():
        expected = cache.copy()
        expected[3 * row[0] : 3 * row[0] + count] = x[:count]
        result = Model(data)(row=row, x=x, cache=cache)["cache"]
        np.testing.assert_array_equal(result.reshape(cache.shape), expected)


LOOKUP = """
@group(0) @binding(0) var<storage> row: u32;
@group(0) @binding(1) var<storage> table: array<vec4f, 15>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f, 3>;
@compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {{
    y[i] = table[{first} + i];
}}
"""


@pytest.mark.parametrize(
    ("first", "row", "expected"),
    [
        ("row * 12 / 4", 4, 12),
        ("(row * 12 + 4) >> 2", 3, 10),
        ("((row << 2) >> 2)", 7 + (1 << 30), 7),
        ("row * 400000004 / 4 % 13", 77, 77 * 400000004 % 2**32 // 4 % 13),
    ],
)
def test_only_the_start_of_a_row_is_taken_not_to_wrap(first, row, expected):
    data = nxpu.compile(nxpu.Source(LOOKUP.format(first=f"({first})")), dispatch=1).model
    assert "12" not in first or "RIGHT_SHIFT" not in kinds(read(data).graph)
    table = np.arange(60, dtype="f4").reshape(15, 4)
    result = Model(data)(row=row, table=table)["y"]
    np.testing.assert_array_equal(result.reshape(3, 4), table[expected : expected + 3])
