import numpy as np

from lowering.fuse.resizing import resizable, resized
from lowering.graph.evaluate import evaluate
from tests.support.graphs import Sketch, assert_close, interpret


def signatures(graph):
    return [tensor.signature for tensor in (*graph.inputs.values(), *graph.outputs.values())]


def pairs(rows, columns):
    s = Sketch()
    y = s.SUM(s.RESHAPE(s.x(rows, 2 * columns), [rows, columns, 2]), [2])
    return s.done(y), s.feeds


def test_a_reshape_opens_one_extent_and_no_more():
    graph = resizable(pairs(3, 4)[0], [pairs(5, 4)[0], pairs(3, 6)[0]])
    assert signatures(graph) == [(-1, 8), (-1, 4)]
    third, feeds = pairs(7, 4)
    assert_close(interpret(graph, feeds), evaluate(third, feeds))


def test_a_constant_that_depends_on_the_extent_fixes_it():
    def average(count):
        s = Sketch()
        return s.done(s.MUL(s.SUM(s.x(2, count), [1]), 1 / count))

    assert signatures(resizable(average(3), [average(4)])) == [None, None]


def test_other_wiring_fixes_it():
    def difference(count, order):
        s = Sketch()
        return s.done(s.SUB(*[s.x(count), s.x(count)][::order]))

    assert signatures(resizable(difference(3, 1), [difference(4, 1)])) == [(-1,)] * 3
    assert signatures(resizable(difference(3, 1), [difference(4, -1)])) == [None] * 3


def test_resizing_keeps_the_signature():
    graph = resizable(pairs(3, 4)[0], [pairs(5, 4)[0]])
    smaller = resized(graph, {"x0": (1, 8)})
    assert (smaller.outputs["y0"].shape, signatures(smaller)) == ((1, 4), signatures(graph))
    np.testing.assert_array_equal(evaluate(smaller, {"x0": np.arange(8)})["y0"], [[1, 5, 9, 13]])
    assert resized(graph, {"x0": (1, 7)}) is None
