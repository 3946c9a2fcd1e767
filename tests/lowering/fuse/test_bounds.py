"""Bounds hold for every value that a graph computes, and are tight enough to be of use."""

import numpy as np
import pytest

from lowering.fuse import Promises, optimize
from lowering.graph.evaluate import trace
from lowering.graph.rewriting.editor import Editor
from tests.lowering.fuse.test_rules import dense
from tests.support.graphs import Sketch, assert_equivalent, kinds
from tests.support.random_graphs import RandomSketch

HARD = np.float32([0, 1, -1, 0.3, 1e-30, -1e-30, 1e30, -1e30, 3e38, np.inf, -np.inf, np.nan])
UNARY = [
    "NEG",
    "ABS",
    "SQUARE",
    "EXP",
    "LOG",
    "SQRT",
    "RSQRT",
    "TANH",
    "LOGISTIC",
    "GELU",
    "SIN",
    "SIGN",
    "FLOOR",
    "RELU6",
    "SOFTMAX",
]
BINARY = ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]


def assert_bounds_hold(graph, feeds):
    editor = Editor(graph)
    for tensor, values in trace(editor.graph(), feeds):
        known, numbers = editor.bounds.of(tensor), values[values == values].astype(float)
        assert np.all((known.low <= numbers) & (numbers <= known.high)), editor.producer(tensor)
        assert known.nan or numbers.size == values.size, editor.producer(tensor)


@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_on_hard_values(seed):
    for case in range(100):
        s = Sketch(100 * seed + case)
        pick = s.random.choice
        values = [
            s.fed(pick(HARD, 64)),
            s.CAST(s.fed(s.random.integers(-128, 128, 64, np.int8)), dtype="float32"),
        ]
        for _ in range(10):
            a, b = pick(values), pick([*values, s.constant(pick(HARD[:-1]))])
            values.append(s.op(pick(UNARY), a) if pick(2) else s.op(pick(BINARY), a, b))
        assert_bounds_hold(s.done(*values), s.feeds)


def test_bounds_hold_on_random_graphs():
    for seed in range(100):
        s = RandomSketch(seed)
        assert_bounds_hold(s.build(12), s.feeds)


def normalized(s, x, axis):
    mean = s.MEAN(s.MUL(x, x), [axis], keep_dims=True)
    return s.MUL(x, s.RESHAPE(s.RSQRT(s.ADD(mean, 1e-6)), [4, 1]))


@pytest.mark.parametrize(("axis", "products"), [(1, 2), (0, 3)])
def test_scores_after_a_norm_need_only_a_mask_added(axis, products):
    s = Sketch()
    x = normalized(s, s.x(4, 4), axis)
    scores = s.BATCH_MATMUL(dense(s, x), dense(s, x), adj_y=True)
    graph = s.done(s.SOFTMAX(s.SELECT_V2(np.tri(4, dtype=bool), scores, -1e9)))
    optimized = optimize(graph)
    assert (kinds(optimized).count("MUL"), kinds(optimized)[-2]) == (products, "ADD")
    assert_equivalent(graph, optimized, s.feeds)


def test_a_seed_is_idle_only_where_nothing_reaches_it():
    s = Sketch()
    x = s.x(3, 4)
    sizes, seeded = s.done(s.MAXIMUM(s.REDUCE_MAX(s.ABS(x), [1]), 0.0)), s.done(s.MAXIMUM(x, -1e30))
    assert kinds(optimize(sizes)) == ["ABS", "REDUCE_MAX"]
    assert kinds(optimize(seeded)) == ["MAXIMUM"]
    assert kinds(optimize(seeded, promises=Promises(finite=True))) == ["RESHAPE"]


def test_a_promise_drops_no_clamp_of_ordinary_size():
    s = Sketch()
    graph = s.done(s.MINIMUM(s.MUL(s.x(4), 1e-9), 2.0))
    assert kinds(optimize(graph, promises=Promises(finite=True))) == ["MUL", "MINIMUM"]


def test_a_guard_that_always_passes_goes():
    s = Sketch()
    x = s.x(4)
    graph = s.done(s.SELECT_V2(s.GREATER(x, -1e30), s.TANH(x), 0.0))
    assert kinds(optimize(graph)) == ["GREATER", "TANH", "SELECT_V2"]
    assert kinds(optimize(graph, promises=Promises(finite=True))) == ["TANH"]
