"""The rewrite rules on small graphs that Hypothesis draws and shrinks, against the evaluator."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lowering.fuse import optimize
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from tests.support.graphs import Sketch, assert_close
from tests.support.random_graphs import RandomSketch

SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)


class Drawn(RandomSketch):
    """Hypothesis makes each choice. Only the values of tensors come from NumPy."""

    def __init__(self, data):
        self.draw = data.draw
        super().__init__(0)

    def pick(self, items):
        return items[self.between(0, len(items) - 1)]

    def chance(self, probability=0.5):
        return self.between(1, 10) <= 10 * probability

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def rarely(self, usual, *others):
        return usual if self.chance(0.8) else self.pick(others)


def optimized_values(graph, feeds):
    optimized = optimize(graph)
    check(optimized)
    return evaluate(optimized, {k: feeds[k].reshape(x.shape) for k, x in optimized.inputs.items()})


def assert_same_numbers(graph, feeds, **tolerances):
    """Where the graph gives NaN, overflows or takes the logarithm of zero, any value will do."""
    (wanted,), (got,) = evaluate(graph, feeds).values(), optimized_values(graph, feeds).values()
    is_number = np.isfinite(wanted.ravel())
    np.testing.assert_allclose(got.ravel()[is_number], wanted.ravel()[is_number], **tolerances)


@SEEDED
@given(st.data(), st.integers(2, 8))
def test_any_graph_keeps_its_values(data, length):
    sketch = Drawn(data)
    graph = sketch.build(length)
    assert_close(optimized_values(graph, sketch.feeds), evaluate(graph, sketch.feeds), 1e-4)


def nearly_a_softmax(s):
    """Each part is usually a softmax's, and sometimes has another axis, mask or constant."""
    scores = 3 * s.normal(4, 4)
    scores[0] = s.pick([scores[0], -np.inf, -1e30, -60])
    x, axis = s.fed(scores), s.pick([1, 0])
    masks = [None, np.tri(4, dtype=bool), np.tri(4, k=-1, dtype=bool), s.fed(s.normal(4) > -0.5)]
    mask = s.pick(masks)

    def masked(tensor, fill):
        own = mask if s.chance(0.7) else s.pick(masks)
        return tensor if own is None else s.SELECT_V2(own, tensor, fill)

    def reduced(kind, tensor):
        result = s.op(kind, tensor, [s.rarely(axis, 1 - axis)], keep_dims=True)
        return s.RESHAPE(result, s.rarely(result.shape, result.shape[::-1]))

    peak = s.MAXIMUM(reduced("REDUCE_MAX", masked(x, -np.inf)), s.pick([-1e30, -3e38, -50.0]))
    exponent = s.MUL(s.SUB(x, peak), s.pick([1.0, 0.7, 2.0]))
    powers = s.EXP(exponent)
    terms = masked(powers, s.rarely(0.0, 0.5))
    total = reduced("SUM", terms)
    if s.chance(0.2):
        return masked(s.SUB(exponent, s.LOG(s.rarely(total, s.MAXIMUM(total, 1e-9)))), 0.0)
    dividend = s.pick([powers, terms])
    if s.chance(0.3):
        dividend = s.BATCH_MATMUL(*[dividend, s.x(4, 4)][:: s.pick([1, -1])])
    test = s.op(s.rarely("GREATER", "LESS", "NOT_EQUAL"), total, s.rarely(0.0, 1e-9, 1.5))
    quotients = [
        lambda: s.DIV(dividend, total),
        lambda: s.DIV(dividend, s.MAXIMUM(total, s.rarely(1e-9, 1.5))),
        lambda: s.DIV(dividend, s.ADD(total, s.pick([1e-12, 0.01]))),
        lambda: s.DIV(dividend, s.SELECT_V2(test, total, 1.0)),
        lambda: s.MUL(dividend, s.SELECT_V2(test, s.DIV(s.pick([1.0, 2.0]), total), 0.0)),
        lambda: s.SELECT_V2(test, s.DIV(dividend, total), 0.25),
    ]
    return masked(s.pick(quotients)(), 0.0)


@settings(SEEDED, max_examples=250)
@given(st.data())
def test_a_softmax_and_its_near_misses_keep_their_values(data):
    sketch = Drawn(data)
    graph = sketch.done(nearly_a_softmax(sketch))
    assert_same_numbers(graph, sketch.feeds, rtol=1e-4, atol=1e-5)


SPELLINGS = [
    lambda s, x: s.MUL(s.ADD(x, s.ABS(x)), 0.5),
    lambda s, x: s.SELECT_V2(s.LESS(x, 0.0), s.MUL(x, 0.1), x),
    lambda s, x: s.SELECT_V2(s.LESS(x, 0.0), s.SUB(s.EXP(x), 1.0), x),
    lambda s, x: s.DIV(s.MUL(x, s.RELU6(s.ADD(x, 3.0))), 6.0),
    lambda s, x: s.DIV(x, s.ADD(s.EXP(s.NEG(x)), 1.0)),
]


@settings(SEEDED, max_examples=20)
@given(st.sampled_from(SPELLINGS), st.floats(-(2.0**100), 2.0**100, width=32))
def test_a_function_that_leaves_an_activation_at_one_float_is_not_it(spelling, point):
    s = Sketch()
    x = s.fed(np.float32([point, -2, 0.5, 7]))
    is_point = s.LOGICAL_AND(s.LESS_EQUAL(x, point), s.GREATER_EQUAL(x, point))
    graph = s.done(s.SELECT_V2(is_point, -5.0, spelling(s, x)))
    assert_same_numbers(graph, s.feeds, rtol=1e-5)
