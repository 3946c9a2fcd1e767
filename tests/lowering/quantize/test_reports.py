import json
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from grammar.diagnostics import CompileError
from lowering.emit import serialize
from lowering.graph.evaluate import evaluate
from lowering.quantize.accuracy import measure
from lowering.quantize.params import quant_params_json
from tests.support.networks import NETWORKS, ROWS, one
from tests.support.quantized import (
    SPAN,
    host,
    network,
    normal,
    signal_to_noise,
    warnings_of,
    weights,
)

# The large offset takes nearly all of the middle tensor's steps.
LOSSY = network(lambda b, x: b.op("SUB", b.op("ADD", b.op("ABS", x), 900.0), 900.0), x=ROWS)


def accuracy(net, per_op=False, **settings):
    result = net.quantized(**settings)
    return measure(result, serialize(result.graph), per_op=per_op)


def test_the_figures_are_those_of_the_bytes_on_samples_that_chose_no_scale():
    net = NETWORKS["residual block"]
    samples = net.samples(24)["x"]
    result = net.quantized()
    model, held_out = serialize(result.graph), result.division.held_out.numbers
    each = [
        signal_to_noise(evaluate(net.graph, {"x": samples[n]})["y"], host(model)(x=samples[n])["y"])
        for n in held_out
    ]
    report = measure(result, model)
    assert report.outputs["y"].typical == pytest.approx(sorted(each)[2], abs=0.02)
    assert (report.data, report.samples, warnings_of(report)) == ("held-out", 6, [])
    samples[held_out] *= 8
    louder = net.quantized(calibration={"x": samples})
    assert serialize(louder.graph) == model
    assert (
        measure(replace(louder, settings=replace(louder.settings, min_snr=0)), model)
        .outputs["y"]
        .typical
        < min(each) - 10
    )


def test_few_samples_all_calibrate_and_the_figure_is_cross_validated():
    net = one("FULLY_CONNECTED", weights(10, 64), draw=normal(1, 64))
    result = net.quantized(count=6, method="minmax")
    report, fresh = measure(result, serialize(result.graph)), net.samples(60, seed=1)["x"]
    run = host(result.graph)
    real = np.median([signal_to_noise(x @ weights(10, 64).T, run(x=x)["y"]) for x in fresh])
    assert (report.data, report.samples) == ("cross-validated", 6)
    assert report.outputs["y"].typical < real + 3


def test_copies_of_one_sample_give_no_figure():
    net = one("ABS")
    report = accuracy(net, calibration={"x": net.samples(1)["x"].repeat(20, axis=0)})
    (warning,) = warnings_of(report)
    assert "no figure" in warning and "dB" not in warning


def test_the_worst_sample_and_channel_are_named():
    net = one("MUL", np.float32([1] * 7 + [0.2] + [1] * 12))
    samples = net.samples(24)
    samples["x"][10] *= 4
    figures = accuracy(net, calibration=samples).outputs["y"]
    assert figures.worst_sample == 10 and figures.worst < figures.typical - 10
    figures = accuracy(net).outputs["y"]
    assert figures.channel[0] == "index 7 of axis 1" and figures.channel[1] < figures.typical - 8


def test_a_probability_that_is_mostly_near_zero_is_not_lost():
    net = one("LOGISTIC", draw=normal(1, mean=-9, deviation=7))
    assert accuracy(net, count=64).outputs["y"].typical > 25


def test_bytes_that_are_not_the_quantized_graph_are_caught():
    result = one("RELU", draw=normal(6, 20)).quantized()
    (op,) = result.graph.ops
    wrong = replace(result.graph, ops=(replace(op, kind="ABS"),))
    with pytest.raises(CompileError, match="lost its signal"):
        measure(result, serialize(wrong))


def test_a_lost_signal_is_an_error_that_names_the_op_and_a_flag_that_mends_it():
    with pytest.raises(CompileError, match="`y` has lost its signal") as raised:
        accuracy(LOSSY)
    ((span, label),) = raised.value.diagnostic.labels
    assert span == SPAN and "ADD" in label
    assert "--target-snr 20" in raised.value.diagnostic.help
    assert accuracy(LOSSY, target_snr=20).outputs["y"].typical > 20


def test_min_snr_lowers_the_bar_and_ops_come_worst_first():
    ops = json.loads(json.dumps(accuracy(LOSSY, per_op=True, min_snr=0).as_json()))["ops"]
    assert [op["op"] for op in ops] == ["SUB", "ABS", "ADD"]
    assert ops[0]["source"] == "kernel.wgsl:7" and ops[2]["noise_share"] > 0.9


def test_min_snr_raises_the_bar():
    with pytest.raises(CompileError, match="below --min-snr 60"):
        accuracy(one("ABS"), min_snr=60)
    assert accuracy(one("ABS"), min_snr=60, precision="int16x8").outputs["y"].typical > 60


def test_a_mask_does_not_count_as_an_ops_noise():
    assert accuracy(NETWORKS["attention"], per_op=True).worst_first()[0].decibels > 25


def test_integer_outputs_are_reported_by_the_share_that_differs():
    report = accuracy(one("ARG_MAX", 1, draw=normal(50, 20, mean=40)))
    assert "% of its integers differ" in warnings_of(report)[0]


def test_weights_are_measured_on_random_data_inside_the_domain():
    net = network(lambda b, x: b.op("FULLY_CONNECTED", b.op("LOG", x), weights(9, 20)), x=ROWS)
    report = accuracy(net, per_op=True, precision="f16", calibration=None)
    assert report.data == "random"
    assert 60 < report.outputs["y"].typical < 90
    assert [op.kind for op in report.worst_first()] == ["FULLY_CONNECTED", "LOG"]


def test_quant_params_lists_what_the_interpreter_sees():
    name = 'w"\\\n</é>'

    def in_place(b, x):
        return {
            "x": b.op("FULLY_CONNECTED", x, b.constant(weights(20, 20), name=name), weights(20))
        }

    graph = network(in_place, x=ROWS).quantized().graph
    params = json.loads(quant_params_json(graph))
    listed = {
        e["name"]: ([e["scale"]], [e["zero_point"]], 0) for e in params["quantization_params"]
    }
    assert list(listed) == ["x", "x_out"]
    for entry in params["per_channel_params"]:
        listed[entry["name"]] = entry["scales"], entry["zero_points"], entry["channel_axis"]
    details = Interpreter(model_content=serialize(graph)).get_tensor_details()
    actual = {
        tensor["name"]: (q["scales"].tolist(), q["zero_points"].tolist(), q["quantized_dimension"])
        for tensor in details
        if np.size((q := tensor["quantization_parameters"])["scales"])
    }
    assert name in listed and listed == actual


def test_quant_params_leaves_out_what_is_empty():
    net = one("ABS")
    assert quant_params_json(net.graph) is None
    assert list(json.loads(quant_params_json(net.quantized().graph))) == ["quantization_params"]


def test_quant_params_names_outputs_that_differ_only_in_their_float_type():
    def build(b, x):
        y = b.op("TANH", x)
        halves = {"x16": b.op("CAST", x, dtype="float16"), "y16": b.op("CAST", y, dtype="float16")}
        return {"y": y, **halves}

    net = network(build, x=ROWS)
    graph = net.quantized().graph
    listed = json.loads(quant_params_json(graph))["quantization_params"]
    assert [entry["name"] for entry in listed] == ["x", "y", "x16", "y16"]
    assert net.worst_decibels(graph) > 30
