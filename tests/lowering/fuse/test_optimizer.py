"""Properties of the whole optimizer."""

import sys

import pytest

from lowering.emit import serialize
from lowering.fuse import optimize
from tests.support.graphs import assert_equivalent
from tests.support.planar import Planar
from tests.support.random_graphs import RandomSketch


@pytest.mark.parametrize("length", range(3, 18))
def test_random_graphs_keep_their_values(length):
    for seed in range(100 * length, 100 * length + 25):
        sketch = RandomSketch(seed)
        graph = sketch.build(length)
        assert_equivalent(graph, optimize(graph), sketch.feeds, tolerance=1e-4)


def test_the_same_graph_gives_the_same_bytes():
    for seed in range(20):
        first, second = (serialize(optimize(RandomSketch(seed).build(15))) for _ in range(2))
        assert first == second


def calls_to_optimize(blocks):
    s = Planar()
    y = s.x(1, 3, 4, 5)
    for _ in range(blocks):
        y = s.block(y)
    graph, calls = s.done(y), []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        optimize(graph)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_work_grows_with_the_graph_and_no_faster():
    assert calls_to_optimize(20) < 11 * calls_to_optimize(2)
