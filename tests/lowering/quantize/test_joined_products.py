import numpy as np
import pytest

from lowering.graph.ir import Quantization
from lowering.quantize.joining import join_products
from lowering.quantize.weights import shrink_weights
from tests.support.graphs import kinds
from tests.support.quantized import host, network, normal, weights

WIDTH = 256


def blocks(b, rows, seed):
    """Four-bit blocks with scales of both signs, as Q4_0 has them."""
    random, runs = np.random.default_rng(seed), rows * WIDTH // 32
    scales = random.normal(0, 0.1, runs).astype(np.float16).astype(np.float32)
    grid = Quantization(scales, np.zeros(runs, int))
    codes = b.constant(random.integers(-8, 8, (runs, 32)), grid, "int4")
    return b.reshape(b.op("DEQUANTIZE", codes), (rows, WIDTH))


def floats(b, rows, seed):
    return b.constant(weights(rows, WIDTH) + seed / 100)


def layers(make, sources):
    def build(b, x, z):
        inputs = {"x": x, "z": z}
        parts = [
            b.op("FULLY_CONNECTED", inputs[name], make(b, rows, seed), weights(rows))
            for name, rows, seed in sources
        ]
        return b.op("CONCATENATION", *parts, axis=1)

    return network(build, x=normal(2, WIDTH), z=normal(2, WIDTH))


@pytest.mark.parametrize(("make", "each"), [(blocks, 2), (floats, 1)])
@pytest.mark.parametrize(
    ("sources", "left"),
    [
        ([("x", 96, 0), ("x", 200, 1), ("x", 96, 2)], 1),
        ([("x", 96, 0), ("z", 200, 1), ("x", 200, 2)], 2),
        ([("x", 8, 0), ("x", 8, 1)], 2),
    ],
)
def test_large_products_of_one_tensor_become_one_with_the_same_values(make, each, sources, left):
    net = layers(make, sources)
    apart, _ = shrink_weights(net.graph, (), {})
    joined = join_products(apart)
    assert kinds(joined).count("FULLY_CONNECTED") == each * left
    feeds = {key: values[0] for key, values in net.samples(1).items()}
    for key, values in host(apart, True)(**feeds).items():
        np.testing.assert_array_equal(host(joined, True)(**feeds)[key], values)
    assert net.worst_decibels(joined) > 38
