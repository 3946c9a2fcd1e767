"""A float model that is run in parts gives what NumPy gives with its weights widened."""

from contextlib import closing

import numpy as np
import pytest

import nxpu
from lowering.compiler import driver
from lowering.graph.ir import Quantization
from lowering.quantize import float_model
from tests.support.command import floats
from tests.support.compiled import each, integers
from tests.support.graphs import Sketch, assert_close

WIDTH = 512


@pytest.mark.parametrize("zero_point", [0, 3])
@pytest.mark.parametrize("runs", [1, WIDTH, WIDTH * WIDTH // 32], ids=["tensor", "row", "block"])
def test_products_in_numpy_between_parts_in_the_interpreter(runs, zero_point):
    s = Sketch()
    codes = s.random.integers(-8, 8, (max(runs, WIDTH), WIDTH**2 // max(runs, WIDTH)), np.int8)
    scales, bias = s.positive(runs) / 64, s.normal(WIDTH)
    stored = s.constant(codes, Quantization(scales, np.full(runs, zero_point)), "int4")
    weights, x = s.reshape(s.DEQUANTIZE(stored), (WIDTH, WIDTH)), s.x(3, WIDTH)
    first = s.FULLY_CONNECTED(s.TANH(x), weights, bias, fused_activation_function="RELU")
    graph = s.done(s.ADD(s.FULLY_CONNECTED(first, weights), x), first)

    matrix, fed = ((codes - zero_point) * scales[:, None]).reshape(WIDTH, WIDTH), s.feeds["x0"]
    hidden = np.maximum(np.tanh(fed) @ matrix.T + bias, 0)
    with closing(float_model.ModelInParts(graph, "litert")) as model:
        assert_close(model.run(s.feeds), {"y0": hidden @ matrix.T + fed, "y1": hidden})


def test_a_wrong_graph_is_caught_in_parts(monkeypatch):
    body = """var sum = 0.0;
        for (var k = 0u; k < 64; k++) { sum += f32(unpack4xI8(w[i * 16 + k / 4])[k % 4]) * x[k]; }
        y[i] = sum * gains[i];"""
    weights = {"w": integers(0, 2**32, 128, dtype=np.uint32), "gains": floats(8)}
    options = {"weights": weights, "precision": "int8-weights", "verify": "run"}
    monkeypatch.setattr(float_model, "MOST_WIDENED", 0)
    each(8, body, "x w:u32 gains y!", **options)

    def negated(graph, *arguments):
        s, passes = Sketch(), run_passes(graph, *arguments)
        outputs = s.inline(passes.graph, passes.graph.inputs)
        return passes._replace(graph=s.finish(passes.graph.inputs, {"y": s.NEG(outputs["y"])}))

    run_passes = driver.run_passes
    monkeypatch.setattr(driver, "run_passes", negated)
    with pytest.raises(nxpu.CompileError, match="disagrees"):
        each(8, body, "x w:u32 gains y!", **options)
