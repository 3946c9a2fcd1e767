import numpy as np
import pytest

from lowering.graph.arrays import byte_size
from tests.support.networks import one
from tests.support.quantized import network, normal, weights

PLAIN = weights(96, 128)
GAINS = np.float32(np.random.default_rng(0).lognormal(0, 1.2, 128))


def correlated(random):
    return np.float32(
        random.normal(size=(8, 6)) @ weights(6, 128) + random.normal(size=(8, 128)) / 10
    )


def stored(graph):
    return [t.dtype for t in graph.tensors() if t.data is not None and t.size >= PLAIN.size]


@pytest.mark.parametrize(
    ("matrix", "draw", "floor"),
    [
        (PLAIN, normal(2, 4, 128), 20),
        (PLAIN + weights(128, deviation=3), normal(8, 128), 35),
        (PLAIN * GAINS, lambda random: normal(8, 128)(random) / GAINS, 20),
        (PLAIN * 1e-3, normal(1024), 20),
    ],
    ids=["plain", "a common row", "uneven columns", "small, on a flat input"],
)
@pytest.mark.parametrize("samples", [{}, {"calibration": None}], ids=["samples", "none"])
def test_weights_take_four_bits_and_stay_close(matrix, draw, floor, samples):
    net = one(
        "FULLY_CONNECTED", matrix, weights(96) / 1e3, draw=draw, fused_activation_function="RELU"
    )
    graph = net.quantized("int4-weights", **samples).graph
    assert stored(graph) == ["int4"]
    assert sum(byte_size(t) for t in graph.tensors() if t.data is not None) < matrix.nbytes / 6
    assert net.worst_decibels(graph) > floor - 2 * bool(samples)


def test_samples_make_the_rounding_better():
    net = one("FULLY_CONNECTED", PLAIN, draw=correlated)
    blind, informed = (
        net.quantized("int4-weights", **each).graph for each in ({"calibration": None}, {})
    )
    assert net.decibels(informed) > net.decibels(blind) + 6


def test_rows_that_are_not_whole_blocks_are_int8_and_say_so():
    result = one("FULLY_CONNECTED", weights(200, 72), draw=normal(2, 72)).quantized("int4-weights")
    assert stored(result.graph) == ["int8"]
    assert "multiple of 32" in result.diagnostics[0].message


def test_a_target_keeps_int8_for_the_weights_that_matter():
    def build(b, x):
        return b.op(
            "ADD", b.op("FULLY_CONNECTED", x, PLAIN), b.op("FULLY_CONNECTED", x, PLAIN[::-1] / 30)
        )

    net = network(build, x=normal(8, 128))
    graph = net.quantized("int4-weights", target_snr=33).graph
    assert stored(graph) == ["int8", "int4"] and net.worst_decibels(graph) > 33


@pytest.mark.parametrize("precision", ["int4-weights", "int8"])
def test_weights_that_layers_share_are_rounded_once(precision):
    def build(b, x):
        for _ in range(3):
            x = b.op("RELU", b.op("FULLY_CONNECTED", x, weights(128, 128) * GAINS[:, None] / 8))
        return x

    graph = network(build, x=normal(8, 128)).quantized(precision).graph
    assert (
        len(
            {
                op.operands[1].data.tobytes()
                for op in graph.ops
                if op.kind == "FULLY_CONNECTED" and op.operands[1].size > 128
            }
        )
        == 1
    )
