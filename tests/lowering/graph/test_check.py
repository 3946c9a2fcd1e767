"""The checker refuses what the interpreter takes silently, or dies on."""

from dataclasses import replace

import numpy as np
import pytest

from lowering.graph.check import check
from lowering.graph.ir import Graph, Op, Quantization, Tensor
from lowering.graph.operation import InvalidGraph
from tests.support.graphs import Sketch


def scale(value):
    return Quantization(np.float32([value]), np.int64([0]))


def out_of_order(s):
    graph = s.done(s.TANH(s.ABS(s.x(3))))
    return replace(graph, ops=graph.ops[::-1])


def wrongly_declared(s):
    x, y = s.x(3), Tensor((4,), "float32")
    return Graph(s.inputs, {"y": y}, (Op("TANH", (x,), (y,)),))


def rescaled_by_a_reshape(s):
    return s.done(s.RESHAPE(s.fed(np.int8([1, 2]), scale(1)), [2, 1], quantization=scale(2)))


def too_wide_for_int4(s):
    return s.done(s.DEQUANTIZE(s.constant([8], scale(1), "int4")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (out_of_order, r"op 0 \(TANH\): an operand is not computed yet"),
        (wrongly_declared, "it gives"),
        (lambda s: s.done(Tensor((1,), "float32")), "nothing computes output 'y0'"),
        (lambda s: s.done(s.ADD(*[s.fed(np.uint32([1]))] * 2)), "does not take uint32"),
        (lambda s: s.done(s.ADD(s.x(*[1] * 9), s.x(2))), "does not take rank 9"),
        (lambda s: s.done(s.MUL(s.x(2), 2.0, fused_activation_function="TANH")), "fused TANH"),
        (rescaled_by_a_reshape, "share one quantization"),
        (too_wide_for_int4, "wider values"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(InvalidGraph, match=message):
        check(build(Sketch()))
