import numpy as np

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
