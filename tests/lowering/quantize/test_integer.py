import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.emit import serialize
from lowering.fuse.resizing import resizable
from lowering.graph.ir import Quantization
from lowering.quantize.grid import Grid
from lowering.quantize.settings import Settings
from lowering.quantize.stage import quantize
from tests.support.graphs import Sketch, assert_close, interpret, kinds
from tests.support.networks import NETWORKS, ROWS, SCORES, mask, one, two
from tests.support.quantized import (
    SPAN,
    float_tensors,
    host,
    integers,
    network,
    normal,
    uniform,
    warnings_of,
    weights,
)

# The int16 LOG is a table that is coarse near zero, and SOFTMAX counts in steps of 2**-15.
INT16_FLOORS = {"root near zero": 43, "gamma": 45, "long flat softmax": 43}


@pytest.mark.parametrize("name", NETWORKS)
def test_integer_models_have_no_float_and_stay_close(name):
    net = NETWORKS[name]
    narrow, wide = net.quantized("int8"), net.quantized("int16x8")
    for result in (narrow, wide):
        assert float_tensors(result.graph) == []
        assert warnings_of(result) == []
    assert net.worst_decibels(narrow.graph) > 28
    # Weights stay int8, and set the limit where there are any.
    has_weights = any(tensor.dtype == "int8" for tensor in wide.graph.tensors())
    floor = 33 if has_weights else INT16_FLOORS.get(name, 60)
    assert net.worst_decibels(wide.graph) > floor


@pytest.mark.parametrize(("precision", "bias_type"), [("int8", "int32"), ("int16x8", "int64")])
def test_weights_and_biases_follow_the_specification(precision, bias_type):
    graph = NETWORKS["residual block"].quantized(precision).graph
    axes = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}
    layers = [op for op in graph.ops if op.kind in axes]
    assert len(layers) == 3
    for op in layers:
        data, filters, bias = op.inputs
        channels = np.moveaxis(filters.data, axes[op.kind], 0).reshape(bias.size, -1)
        assert (filters.dtype, filters.quantization.axis) == ("int8", axes[op.kind])
        assert (np.abs(channels.astype(int)).max(axis=1) == 127).all()
        assert not filters.quantization.zero_points.any()
        assert bias.dtype == bias_type
        products = data.quantization.scales * filters.quantization.scales
        np.testing.assert_allclose(bias.quantization.scales, products, rtol=1e-6)


def test_a_plain_network_gains_no_ops_and_pads_with_its_zero_point():
    net = NETWORKS["residual block"]
    assert kinds(net.quantized().graph) == [k.replace("PADV2", "PAD") for k in kinds(net.graph)]


def test_rounding_the_weights_does_not_shift_the_mean():
    filters = weights(4, 256)
    net = one("FULLY_CONNECTED", filters, weights(4), draw=normal(1, 256, mean=5, deviation=0.05))
    assert net.worst_decibels(net.quantized("int16x8").graph) > 70  # 45 without the correction


def test_a_large_bias_beside_tiny_or_empty_weights_does_not_overflow():
    filters = weights(3, 20) * np.float32([[1e-12], [0], [1]])
    net = one("FULLY_CONNECTED", filters, np.float32([9, -7, 1]))
    assert net.worst_decibels(net.quantized().graph) > 35


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_a_result_that_cancels_to_almost_nothing_still_loads(precision):
    net = network(lambda b, x: b.op("SUB", b.op("ADD", x, 1e-6), x), x=ROWS)
    model = serialize(net.quantized(precision).graph)
    for xnnpack in (True, False):
        assert np.abs(host(model, xnnpack)(x=net.samples(1)["x"])["y"]).max() < 0.1


def test_float_ports_wrap_the_same_integer_model():
    net = NETWORKS["f16 buffers"]
    graph = net.quantized(float_io=True).graph
    assert kinds(graph) == ["QUANTIZE", "GELU", "DEQUANTIZE"]
    assert {graph.inputs["x"].dtype, graph.outputs["y"].dtype} == {"float32"}
    assert net.worst_decibels(graph) > 35


def test_float_ports_need_no_precision():
    net = NETWORKS["f16 buffers"]
    graph = quantize(net.graph, Settings(float_io=True)).graph
    assert kinds(graph) == ["GELU"]
    assert net.worst_decibels(graph) > 60


def test_float_ports_stay_resizable():
    def graph_of(rows):
        s = Sketch()
        x = s.fed(np.zeros((rows, 3), np.float16))
        return s.done(s.TANH(x), s.CAST(x, dtype="float32"))

    graph = quantize(resizable(graph_of(2), [graph_of(4)]), Settings(float_io=True)).graph
    ports = [*graph.inputs.values(), *graph.outputs.values()]
    assert [(port.dtype, port.signature) for port in ports] == [("float32", (-1, 3))] * 3
    x = weights(5, 3)
    assert_close(interpret(graph, {"x0": x}), {"y0": np.tanh(x), "y1": x}, 2e-3)


def test_token_ids_stay_and_rows_that_no_sample_chose_are_not_clipped():
    table = weights(50, 8)
    table[49] = 4
    net = network(lambda b, ids: b.op("GATHER", table, ids), ids=integers(2, high=40))
    graph = net.quantized().graph
    assert (graph.inputs["ids"].dtype, graph.inputs["ids"].quantization) == ("int32", None)
    np.testing.assert_allclose(host(graph)(ids=[49, 3])["y"][0], 4, atol=0.02)


@pytest.mark.parametrize("kind", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize(("precision", "count"), [("int8", 100), ("int16x8", 4000)])
def test_the_extreme_is_found_among_as_many_values_as_the_grid_tells_apart(precision, count, kind):
    net = one(kind, 1, draw=lambda random: np.float32([random.permutation(count)]))
    assert net.worst_decibels(net.quantized(precision).graph) > 200


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_a_kernel_that_quantizes_keeps_its_own_grid(precision):
    grid = Quantization(np.float32([0.05]), np.array([120]))
    net = one("QUANTIZE", dtype="uint8", quantization=grid, draw=uniform(40, low=-3, high=3))
    graph = net.quantized(precision).graph
    assert Grid.of(graph.outputs["y"]) == Grid("uint8", float(np.float32(0.05)), 120)
    x = net.samples(1, seed=1)["x"][0]
    np.testing.assert_allclose(host(graph)(x=x)["y"], x, atol=0.05)


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_a_cache_comes_back_on_the_grid_that_it_went_in_on(method):
    def append(b, cache, row, at):
        return {"cache": b.op("DYNAMIC_UPDATE_SLICE", cache, b.op("MUL", row, 3.0), at)}

    empty = uniform(8, 64, low=0, high=0)
    net = network(append, cache=empty, row=normal(1, 64), at=lambda _: np.int32([2, 0]))
    result = net.quantized(method=method)
    assert Grid.of(result.graph.inputs["cache"]) == Grid.of(result.graph.outputs["cache"])
    assert warnings_of(result) == []
    assert net.worst_decibels(result.graph) > 30


@pytest.mark.parametrize(
    ("net", "kind", "reason"),
    [
        (one("SIN"), "SIN", "no integer kernel"),
        (two("DIV", second=lambda r: r.choice(np.float32([-2, 1]), (6, 20))), "DIV", "sign"),
    ],
)
def test_a_float_island_is_named_with_its_line_and_still_runs(net, kind, reason):
    result = net.quantized()
    (warning,) = result.diagnostics
    assert (warning.level, warning.span) == ("warning", SPAN)
    assert f"float island: {kind}" in warning.message and reason in warning.message
    assert kinds(result.graph)[-2:] == [kind, "QUANTIZE"]
    assert net.worst_decibels(result.graph) > 30


def test_a_mask_that_reaches_an_output_saturates_with_a_warning():
    net = one("ADD", mask(-1e30), draw=SCORES)
    result = net.quantized()
    assert "saturate" in warnings_of(result)[0]
    x = net.samples(1)["x"][0]
    y = host(result.graph)(x=x)["y"]
    is_masked = np.broadcast_to(mask(1), y.shape) == 1
    np.testing.assert_allclose(y[~is_masked], x[~is_masked], atol=0.1)
    assert y[is_masked].max() < y[~is_masked].min()


def two_steps(b, x):
    b.steps = (0,)
    hidden = b.op("FULLY_CONNECTED", x, b.constant(weights(9, 20), name="first"))
    b.steps = (1,)
    return b.op("FULLY_CONNECTED", hidden, weights(5, 9))


@pytest.mark.parametrize(
    ("name", "types"),
    [
        *((name, ["int8", "float32"]) for name in ("head", "2", "y")),
        *((name, ["float32", "int8"]) for name in ("body", "first", "x")),
    ],
)
def test_keep_float_exempts_a_step_or_buffer(name, types):
    net = network(two_steps, x=ROWS)
    result = net.quantized(keep_float=(name,), step_names=[["body"], ["head"]])
    graph = result.graph
    assert [op.inputs[1].dtype for op in graph.ops if op.kind == "FULLY_CONNECTED"] == types
    assert [graph.inputs["x"].dtype, graph.outputs["y"].dtype] == types
    assert warnings_of(result) == []
    assert net.worst_decibels(graph) > 30


def test_keep_float_of_an_unknown_name_lists_the_known_ones():
    with pytest.raises(BadInput, match="`tail`") as raised:
        network(two_steps, x=ROWS).quantized(keep_float=("tail",), step_names=[["body"]])
    assert "body, first, x, y" in raised.value.diagnostic.help


def test_weights_with_nan_are_refused():
    with pytest.raises(BadInput, match="NaN"):
        one("FULLY_CONNECTED", np.full((2, 20), np.nan, np.float32)).quantized()


def test_the_same_input_gives_the_same_bytes():
    net = NETWORKS["attention"]
    assert serialize(net.quantized(method="mse").graph) == serialize(
        net.quantized(method="mse").graph
    )
