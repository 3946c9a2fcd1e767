"""Data on which plain rounding to the ranges that were seen would lose the signal."""

import numpy as np
import pytest

from grammar.diagnostics import CompileError
from lowering.emit import serialize
from lowering.graph.evaluate import evaluate, run, trace
from lowering.quantize.accuracy import measure
from lowering.quantize.observing.gradients import before_activation, pull_back
from lowering.quantize.observing.moments import Moments
from lowering.quantize.observing.parts import parts_of
from lowering.quantize.rounding import round_weights
from tests.support.graphs import kinds
from tests.support.networks import NETWORKS, layer_norm, masked_softmax, one
from tests.support.quantized import host, network, normal, signal_to_noise, warnings_of, weights

DENSE = one("FULLY_CONNECTED", weights(10, 64), draw=normal(1, 64))


@pytest.mark.parametrize(("count", "loud"), [(100, [3]), (100, [5, 40, 77]), (10, [4])])
def test_a_few_loud_samples_saturate_with_a_warning(count, loud):
    samples = DENSE.samples(count)
    samples["x"][loud] *= 300
    result = DENSE.quantized(calibration=samples)
    assert DENSE.decibels(result.graph) > 28
    assert "far past the rest" in warnings_of(result)[0]


def test_loud_samples_that_are_common_are_kept():
    samples = DENSE.samples(100)
    samples["x"][::3] *= 50
    x = samples["x"][0]
    y = host(DENSE.quantized(calibration=samples).graph)(x=x)["y"]
    assert signal_to_noise(x @ weights(10, 64).T, y) > 28


def test_few_samples_leave_room_for_new_data():
    model, fresh = host(DENSE.quantized(count=6).graph), DENSE.samples(200, seed=1)["x"]
    assert signal_to_noise(fresh @ weights(10, 64).T, [model(x=x)["y"] for x in fresh]) > 28


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30])
def test_a_mask_of_ones_and_zeros_stays_exact(precision, fill):
    net = masked_softmax(
        lambda b, x, m: b.op("ADD", x, b.op("MUL", b.op("SUB", 1.0, m), fill)),
        m=lambda random: np.float32(np.arange(12) < random.integers(3, 13)),
    )
    assert net.worst_decibels(net.quantized(precision).graph) > 28


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"])
def test_a_loud_channel_between_layers_moves_into_the_weights(kind):
    gains = np.float32([200, *[1] * 15])
    shape = {"FULLY_CONNECTED": (8, 16), "CONV_2D": (8, 3, 3, 16)}.get(kind, (1, 3, 3, 16))

    def build(b, x):
        first = weights(16, 1, 1, 4) * gains[:, None, None, None]
        hidden = b.op("RELU", b.op("CONV_2D", x, first, weights(16) * gains))
        return b.op(kind, hidden, weights(*shape) / gains, weights(16 if shape[0] == 1 else 8))

    net = network(build, x=normal(1, 6, 6, 4))
    graph = net.quantized().graph
    assert kinds(graph) == kinds(net.graph)
    assert net.worst_decibels(graph) > 28


def rms_norm(b, x):
    squares = b.op("MEAN", b.op("MUL", x, x), [1], keep_dims=True)
    return b.op("DIV", x, b.op("SQRT", b.op("ADD", squares, 1e-5)))


@pytest.mark.parametrize(
    ("precision", "spread", "floor"), [("int16x8", 50, 35), ("int16x8", 500, 22), ("int8", 8, 20)]
)
@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_a_norm_survives_rows_of_very_different_sizes(norm, precision, spread, floor):
    def draw(random):
        x = normal(8, 64)(random)
        x[0] *= spread
        return x

    net = network(norm, x=draw)
    assert net.worst_decibels(net.quantized(precision).graph) > floor


def test_rounding_against_correlated_inputs_beats_the_nearest():
    random = np.random.default_rng(0)
    basis = random.normal(size=(8, 96))
    x, fresh = np.float32(
        random.normal(size=(2, 600, 8)) @ basis + random.normal(size=(2, 600, 96)) / 4
    )
    moments, w, scales = Moments(96, 48), weights(20, 96), np.full((20, 3), 0.15, np.float32)
    moments.add(x)
    nearest, careful = (
        signal_to_noise(fresh @ w.T, fresh @ round_weights(w, scales, (-8, 7), each).T * 0.15)
        for each in (None, moments)
    )
    assert careful > nearest + 5


def joined(b, x):
    return b.op(
        "CONCATENATION", b.op("MUL", b.op("LOGISTIC", x), 640.0), b.op("LOGISTIC", x), axis=1
    )


DETECTORS = {
    "joined": joined,
    "joined and flat": lambda b, x: b.op("RESHAPE", joined(b, x), [-1]),
    "scaled": lambda b, x: b.op("MUL", b.op("LOGISTIC", x), np.float32([640, 640, 480, 1, 1, 640])),
    "one layer": lambda b, x: b.op(
        "FULLY_CONNECTED",
        x,
        weights(5, 6) * np.float32([[400]] * 4 + [[1]]),
        np.zeros(5, np.float32),
    ),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_scores_beside_boxes_are_an_error_that_either_flag_mends(name):
    net = network(DETECTORS[name], x=normal(30, 6, deviation=2))
    result = net.quantized()
    with pytest.raises(CompileError, match=r"in elements? .* has lost its signal") as raised:
        measure(result, serialize(result.graph))
    assert "--split-outputs" in raised.value.diagnostic.help
    x = net.samples(1, seed=1)["x"][0]
    expected, quiet = evaluate(net.graph, {"x": x})["y"].ravel(), result.parts["y"][1]
    split = host(net.quantized(split_outputs=True).graph)(x=x)
    pieces = [split[f"y_{n}"].reshape(quiet.view[0], -1) for n in range(len(split))]
    for actual, floor in (
        (np.hstack(pieces), 28),
        (host(net.quantized(target_snr=20).graph)(x=x)["y"], 20),
    ):
        assert signal_to_noise(expected, actual) > floor
        assert signal_to_noise(quiet.of(expected), quiet.of(actual)) > floor


@pytest.mark.parametrize(
    "peaks",
    [np.geomspace(1e-3, 50, 64), [0.99] * 8 + [1e-3] * 56, [5.0] * 40 + [0.0] * 20 + [1e-9] * 4],
    ids=["a smooth spread", "probabilities", "dead channels"],
)
def test_what_is_in_one_unit_has_no_parts(peaks):
    assert parts_of(np.float32(peaks), 32) == ()


@pytest.mark.parametrize("name", sorted(NETWORKS.keys() - {"bilinear", "f16 buffers"}))
def test_gradients_agree_with_differences(name):
    graph, random = NETWORKS[name].graph, np.random.default_rng(0)
    values = dict(trace(graph, {key: x[0] for key, x in NETWORKS[name].samples(1).items()}))
    for op in graph.ops:
        operands = [t and values.get(t, t.data) for t in op.inputs]
        for position, x in enumerate(operands):
            if op.inputs[position] not in values or x.dtype != "f4" or not (abs(x) < 1e4).all():
                continue
            y, probe = values[op.output], normal(*op.output.shape)(random)
            found = pull_back(op, position, [before_activation(op, probe, y)], [y], operands)
            if found is None or not (abs(y) < 1e4).all():
                continue
            step = x * normal(*x.shape, deviation=1e-3)(random)
            up, down = (
                run(op, [*operands[:position], x + way * step, *operands[position + 1 :]])[0]
                for way in (1, -1)
            )
            effects = probe * (up - down) / 2
            assert np.nansum(found * step) == pytest.approx(
                effects.sum(), abs=0.1 * float(np.linalg.norm(effects)) + 1e-9
            ), op.kind
