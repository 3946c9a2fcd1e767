"""Graphs of views and in-place arithmetic, in the interpreter against NumPy."""

import numpy as np
import pytest

from lowering.devices.rewrites.driver import rewrite
from lowering.fuse import optimize
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from tests.support.devices import targets
from tests.support.graphs import Sketch, assert_close, interpret, kinds
from tests.support.quantized import network, normal

SHAPES = [(12,), (3, 4), (2, 6), (2, 3, 2)]


def tangle(seed):
    """Exact arithmetic on floats, which XNNPACK takes, and on integers, which it leaves."""
    s = Sketch(seed)
    made = [s.fed(s.random.integers(-99, 99, 12).astype(t)) for t in ("float32", "int32")]

    def pick(items):
        return items[s.random.integers(len(items))]

    def partner(x):
        return s.reshape(pick([t for t in made if t.dtype == x.dtype]), x.shape)

    def as_unsigned(x):
        if x.dtype == "float32":
            return s.CAST(s.BITCAST(x, dtype="int32"), dtype="float32")
        product = s.MUL(s.BITCAST(x, dtype="uint32"), np.uint32(3))
        return s.BITCAST(product, dtype="int32")

    def updated(x):
        cell = np.full([1] * x.rank, 7, x.dtype)
        return s.DYNAMIC_UPDATE_SLICE(x, cell, [1] * x.rank)

    growers = [
        *[lambda x: s.RESHAPE(x, pick(SHAPES))] * 4,
        *[lambda x: s.op(pick(["ADD", "SUB"]), x, np.array(pick([1, 2]), x.dtype))] * 2,
        lambda x: s.op(pick(["ADD", "SUB"]), partner(x), x),
        lambda x: s.op(pick(["ABS", "SIGN"]), x),
        lambda x: s.CAST(x, dtype="float32"),
        as_unsigned,
        updated,
    ]
    for _ in range(14):
        made.append(pick(growers)(pick(made[-3:])))
    return s.done(*map(s.NEG, (made[-1], pick(made[-4:]), pick(made)))), s.feeds


def runs_right(graph, feeds, xnnpack):
    actual, expected = interpret(graph, feeds, xnnpack), evaluate(graph, feeds)
    return all(np.array_equal(actual[key], expected[key]) for key in expected)


@pytest.mark.parametrize("xnnpack", [True, False])
def test_random_graphs_that_the_interpreter_gets_wrong_come_out_right(xnnpack):
    wrong_before = 0
    for seed in range(150):
        graph, feeds = tangle(seed)
        protected = prevent_overwrites(graph)
        check(protected)
        assert runs_right(protected, feeds, xnnpack), seed
        assert prevent_overwrites(protected) is protected
        wrong_before += protected is not graph and not runs_right(graph, feeds, xnnpack)
    assert wrong_before >= 5


def in_place(s):
    return s.ADD(s.ABS(s.x(3, 4)), 1.0)


def read_before_the_write(s):
    y = in_place(s)
    return [s.TANH(s.SUB(s.RESHAPE(y, [12]), s.MEAN(y, [0, 1])))]


def first_of_its_chain(s):
    y = s.ABS(s.x(3, 4))
    return s.TANH(s.MUL(s.RESHAPE(y, [12]), 2.0)), s.TANH(y)


def written_to_an_output(s):
    y = in_place(s)
    return s.MUL(s.RESHAPE(y, [12]), 2.0), s.TANH(y)


@pytest.mark.parametrize("build", [read_before_the_write, first_of_its_chain, written_to_an_output])
def test_a_safe_graph_gets_no_copy(build):
    s = Sketch()
    graph = s.done(*build(s))
    assert prevent_overwrites(graph) is graph
    assert_close(interpret(graph, s.feeds, xnnpack=False), evaluate(graph, s.feeds))


def test_the_optimizer_ends_with_it():
    s = Sketch()
    y = s.ADD(s.ABS(s.fed(np.arange(12, dtype=np.int32))), 1)
    graph = s.done(
        s.CAST(s.MUL(s.BITCAST(y, dtype="uint32"), np.uint32(3)), dtype="int32"), s.NEG(y)
    )
    assert_close(interpret(optimize(graph), s.feeds), evaluate(graph, s.feeds))


def test_a_rewrite_for_integers_cannot_bring_the_danger_back():
    def build(b, x):
        y = b.op("ADD", b.op("ABS", x), 1.0)
        negated = b.op("NEG", b.op("RESHAPE", y, [120]))  # it becomes a MUL
        return {"a": b.op("ABS", negated), "b": b.op("LOG", y)}

    net = network(build, x=normal(6, 20))
    assert net.worst_decibels(net.quantized().graph) > 28


def test_a_rewrite_for_a_device_cannot_bring_the_danger_back():
    s = Sketch()
    y = in_place(s)
    graph = s.done(s.TANH(s.NEG(s.RESHAPE(y, [12]))), s.TANH(y))
    rewritten, _ = rewrite(graph, targets("mediatek"))
    assert "MUL" in kinds(rewritten)
    assert_close(interpret(rewritten, s.feeds, xnnpack=False), evaluate(graph, s.feeds))
