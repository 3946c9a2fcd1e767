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


def test_the_reported_ratio_is_that_of_the_bytes():
    net = NETWORKS["residual block"]
    result, samples = net.quantized(count=5), net.samples(5)["x"]
    model = serialize(result.graph)
    actual = [host(model)(x=x)["y"] for x in samples]
    expected = [evaluate(net.graph, {"x": x})["y"] for x in samples]
    report = measure(result, model)
    assert report.outputs["y"] == pytest.approx(signal_to_noise(expected, actual), abs=0.02)
    assert (report.data, report.samples, warnings_of(report)) == ("calibration", 5, [])


def test_bytes_that_are_not_the_quantized_graph_are_caught():
    result = one("RELU").quantized()
    (op,) = result.graph.ops
    wrong = replace(result.graph, ops=(replace(op, kind="ABS"),))
    assert "large loss" in warnings_of(measure(result, serialize(wrong)))[0]


def test_a_gross_loss_is_a_warning_and_ops_come_worst_first():
    report = accuracy(LOSSY, per_op=True)
    assert "large loss in int8 output `y`" in warnings_of(report)[0]
    assert [op.kind for op in report.ops] == ["SUB", "ABS", "ADD"]
    assert json.loads(json.dumps(report.as_json()))["ops"][0]["source"] == "kernel.wgsl:7"


def test_min_snr_fails_the_build_and_points_at_the_noisiest_op():
    with pytest.raises(CompileError, match="below --min-snr 30") as raised:
        accuracy(LOSSY, min_snr=30)
    ((span, label),) = raised.value.diagnostic.labels
    assert span == SPAN and "SUB" in label
    assert accuracy(LOSSY, min_snr=30, precision="int16x8").outputs["y"] > 30


def test_a_mask_does_not_count_as_an_ops_noise():
    assert accuracy(NETWORKS["attention"], per_op=True).ops[0].decibels > 25


def test_integer_outputs_are_reported_by_the_share_that_differs():
    report = accuracy(one("ARG_MAX", 1, draw=normal(50, 20, mean=40)))
    assert "% of its integers differ" in warnings_of(report)[0]


def test_weights_are_measured_on_random_data_inside_the_domain():
    net = network(lambda b, x: b.op("FULLY_CONNECTED", b.op("LOG", x), weights(9, 20)), x=ROWS)
    report = accuracy(net, per_op=True, precision="f16", calibration=None)
    assert report.data == "random"
    assert 60 < report.outputs["y"] < 90
    assert [op.kind for op in report.ops] == ["FULLY_CONNECTED", "LOG"]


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
