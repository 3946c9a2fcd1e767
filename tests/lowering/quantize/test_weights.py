import numpy as np
import pytest

from lowering.emit import serialize
from lowering.graph.arrays import dequantize
from lowering.graph.ir import Quantization
from lowering.quantize.settings import Settings
from lowering.quantize.stage import quantize
from lowering.runtimes.interpreter import Session
from tests.support.graphs import kinds
from tests.support.networks import NETWORKS, one
from tests.support.quantized import float_tensors, integers, network, normal, weights

ROWS, WIDTH = 24, 128
RANDOM = np.random.default_rng(0)
DENSE = one("FULLY_CONNECTED", weights(200, 300), weights(200), draw=normal(2, 300))
EMBEDDING = network(
    lambda b, ids: b.op("GATHER", weights(400, 64) * np.exp(weights(400, 1, deviation=2)), ids),
    ids=integers(2, 3, high=50),
)


def shrunk(net, precision, **settings):
    return quantize(net.graph, Settings(precision, **settings))


def packed(dtype, run, scales, zero_point=0, minimums=None, limit=None, signs=None):
    """The exact form in which the classifier leaves packed weights."""
    runs = ROWS * WIDTH // run
    low, high = {"int4": (-8, 8), "int8": (-128, 128), "uint8": (0, 256)}[dtype]
    codes = np.random.default_rng(run).integers(*(limit or (low, high)), (runs, run))
    factors = np.resize(scales, runs).astype(np.float16).astype(np.float32)

    def build(b, x):
        stored = b.constant(codes, Quantization(factors, np.full(runs, zero_point)), dtype, "w")
        real = b.op("DEQUANTIZE", stored)
        if signs is not None:
            real = b.op("MUL", real, np.resize(signs, (runs, 1)).astype(np.float32))
        if minimums is not None:
            real = b.op("ADD", real, np.resize(minimums, (runs, 1)).astype(np.float32))
        if run != WIDTH:
            real = b.op("RESHAPE", real, [ROWS, WIDTH])
        options = {"keep_num_dims": True, "fused_activation_function": "RELU"}
        return b.op("FULLY_CONNECTED", x, real, weights(ROWS), **options)

    return network(build, x=normal(1, 3, WIDTH, mean=0.5)), codes.reshape(ROWS, WIDTH)


POSITIVE = RANDOM.uniform(0.01, 0.06, 97)
SIGNED = np.append(RANDOM.normal(0, 0.05, 96), 0)


@pytest.mark.parametrize(
    ("precision", "share", "floor"), [("f16", 0.51, 65), ("int8-weights", 0.27, 40)]
)
@pytest.mark.parametrize("net", [DENSE, EMBEDDING])
def test_the_file_shrinks_and_the_result_stays(net, precision, share, floor):
    graph = shrunk(net, precision).graph
    assert len(serialize(graph)) < share * len(serialize(net.graph)) + 1500
    assert net.worst_decibels(graph) > floor


@pytest.mark.parametrize(
    "name", ["residual block", "grouped conv", "transposed conv", "constant matmul"]
)
def test_every_kind_of_weights_becomes_int8(name):
    net = NETWORKS[name]
    graph = shrunk(net, "int8-weights").graph
    assert all(tensor.rank <= 1 for tensor in float_tensors(graph) if tensor.data is not None)
    assert net.worst_decibels(graph) > 38


@pytest.mark.parametrize("size", [1e6, 1e-9])
def test_f16_leaves_what_it_cannot_hold(size):
    net = one("MUL", weights(6, 20) * np.float32(size))
    result = shrunk(net, "f16")
    assert kinds(result.graph) == ["MUL"]
    assert "outside float16's range" in result.diagnostics[0].message


@pytest.mark.parametrize("precision", ["f16", "int8-weights"])
def test_kept_weights_stay_and_having_nothing_to_do_is_said(precision):
    result = shrunk(DENSE, precision, keep_float=("y",))
    assert serialize(result.graph) == serialize(DENSE.graph)
    assert "no float32 weights" in result.diagnostics[0].message


@pytest.mark.parametrize(
    ("dtype", "run", "block", "limit"),
    [("int4", WIDTH, 0, None), ("int4", 32, 32, None), ("int8", WIDTH, 0, (-127, 100))],
)
def test_packed_weights_keep_their_bits_in_one_fast_op(dtype, run, block, limit):
    net, codes = packed(dtype, run, POSITIVE, limit=limit)
    result = shrunk(net, "int8-weights")
    (op,) = result.graph.ops
    assert (op.inputs[1].dtype, op.inputs[1].quantization.block) == (dtype, block)
    np.testing.assert_array_equal(op.inputs[1].data, codes)
    assert result.diagnostics == ()
    assert net.worst_decibels(result.graph) > 38


@pytest.mark.parametrize(
    "form",
    [
        {"scales": SIGNED},
        {"scales": POSITIVE, "minimums": SIGNED},
        {"scales": POSITIVE, "zero_point": -8},
    ],
)
def test_blocks_with_negative_scales_or_minimums_are_still_the_same_weights(form):
    net, _ = packed("int4", 32, **form)
    graph = shrunk(net, "int8-weights").graph
    (stored,) = (tensor for tensor in graph.tensors() if tensor.dtype == "int4")
    (offsets,) = (t for t in graph.tensors() if t.name == "w_offsets")
    rebuilt = dequantize(stored.data, stored.quantization) + offsets.data.repeat(32, axis=1)
    original = net.graph.ops[0].inputs[0]
    exact = dequantize(original.data, original.quantization)
    exact += np.resize(form.get("minimums", 0), (len(exact), 1))
    np.testing.assert_allclose(rebuilt, exact.reshape(ROWS, WIDTH), atol=1e-6)
    assert net.worst_decibels(graph) > 38


@pytest.mark.parametrize(
    ("dtype", "run", "form", "note"),
    [
        ("int8", WIDTH, {"scales": SIGNED}, "128 become"),
        (
            "int8",
            WIDTH,
            {"scales": POSITIVE, "signs": [1, -1, 0], "minimums": SIGNED},
            "128 become",
        ),
        ("uint8", WIDTH, {"scales": POSITIVE, "zero_point": 100}, "128 become"),
        ("int8", 32, {"scales": POSITIVE}, "rounded to int8"),
        ("int4", 16, {"scales": POSITIVE}, "rounded to int8"),
    ],
)
def test_weights_that_must_change_say_so(dtype, run, form, note):
    net, _ = packed(dtype, run, **form)
    result = shrunk(net, "int8-weights")
    assert kinds(result.graph)[0] == "FULLY_CONNECTED"
    assert note in result.diagnostics[0].message
    assert net.worst_decibels(result.graph) > 38


def test_packed_weights_become_int8_in_an_integer_model():
    net, _ = packed("int4", 32, SIGNED)
    graph = net.quantized("int8").graph
    assert kinds(graph) == ["FULLY_CONNECTED"]
    assert {tensor.dtype for tensor in graph.tensors()} == {"int8", "int32"}
    assert net.worst_decibels(graph) > 30


def test_weights_that_the_kernel_keeps_as_f16_become_int8_too():
    def build(b, x):
        filters = b.op("DEQUANTIZE", weights(5, 3, 3, 4).astype(np.float16))
        return b.op("CONV_2D", x, filters, weights(5))

    net = network(build, x=normal(1, 6, 6, 4))
    result = shrunk(net, "int8-weights")
    assert (kinds(result.graph), result.diagnostics) == (["CONV_2D"], ())
    assert net.worst_decibels(result.graph) > 38


@pytest.mark.parametrize(("reader", "casts"), [(1, 0), (0, 2)])
def test_an_f16_buffer_after_a_rounded_product_goes_but_a_step_keeps_its_own_casts(reader, casts):
    matrix, x = weights(ROWS, WIDTH), RANDOM.normal(size=(1, WIDTH)).astype(np.float32)

    def build(b, x):
        b.steps = (0,)
        halves = b.op("CAST", b.op("FULLY_CONNECTED", x, matrix), dtype="float16")
        b.steps = (reader,)
        return b.op("TANH", b.op("CAST", b.op("SLICE", halves, [0, 4], [1, 8]), dtype="float32"))

    graph = shrunk(network(build, x=normal(1, WIDTH)), "int8-weights").graph
    assert kinds(graph).count("CAST") == casts
    (found,) = Session(serialize(graph)).run({"x": x}).values()
    np.testing.assert_allclose(found, np.tanh(x @ matrix.T)[:, 4:12], atol=0.1)
