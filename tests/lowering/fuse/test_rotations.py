import numpy as np
import pytest

import nxpu
from lowering.emit import read
from tests.support.command import Model, floats
from tests.support.graphs import kinds

KERNEL = """
@group(0) @binding(0) var<storage> x: array<f32, 30>;
@group(0) @binding(1) var<storage> c: array<f32, 3>;
@group(0) @binding(2) var<storage> s: array<f32, 3>;
@group(0) @binding(3) var<storage, read_write> y: array<f32, 30>;
@compute @workgroup_size(3, 5) fn main(@builtin(global_invocation_id) id: vec3u) {{
    let i = id.y * 6 + id.x * {stride};
    let a = x[i];
    let b = x[i + {gap}];
    y[i] = {first};
    y[i + {gap}] = b * c[id.x] + s[id.x] * a;
}}
"""


@pytest.mark.parametrize(("stride", "gap"), [(2, 1), (1, 3)])
@pytest.mark.parametrize(
    ("first", "expected", "products"),
    [
        ("a * c[id.x] - b * s[id.x]", lambda a, b, c, s: a * c - b * s, 2),
        ("b * c[id.x] - s[id.x] * a", lambda a, b, c, s: b * c - s * a, None),
        ("a * c[id.x] - a * s[id.x]", lambda a, b, c, s: a * c - a * s, None),
    ],
)
def test_both_halves_are_rotated_at_once(stride, gap, first, expected, products):
    source = nxpu.Source(KERNEL.format(stride=stride, gap=gap, first=first))
    data = nxpu.compile(source, dispatch=1, verify="none").model
    assert products in (None, kinds(read(data).graph).count("MUL"))
    x, c, s = floats(5, 6), floats(3), floats(3, seed=1)
    y, at = Model(data)(x=x, c=c, s=s)["y"].reshape(5, 6), np.arange(3) * stride
    a, b = x[:, at], x[:, at + gap]
    np.testing.assert_allclose(y[:, at], expected(a, b, c, s), atol=1e-6)
    np.testing.assert_allclose(y[:, at + gap], b * c + s * a, atol=1e-6)
