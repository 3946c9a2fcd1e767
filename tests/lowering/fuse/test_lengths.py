"""A graph for 7 rows, given a length, must equal the graph that is built for that length."""

import numpy as np
import pytest

from grammar.diagnostics import Unsupported
from lowering.emit import serialize
from lowering.fuse.lengths import bounded
from lowering.graph.builder import Builder
from lowering.graph.check import check
from lowering.graph.evaluate import evaluate
from lowering.launch.pipeline import Length
from tests.support.command import Model, floats

LIMIT, WIDTH = 7, 6
TABLE, TAPS = floats(LIMIT, WIDTH), floats(WIDTH, 1, 3, WIDTH)


def attention(b, x, n):
    heads = b.op("TRANSPOSE", b.reshape(b.op("ADD", x, TABLE[:n]), (n, 2, 3)), [1, 0, 2])
    causal = np.triu(np.full((n, n), -1e9, "f4"), 1)
    scores = b.op("ADD", b.op("BATCH_MATMUL", heads, heads, adj_y=True), causal)
    return b.op("BATCH_MATMUL", b.op("SOFTMAX", scores), heads)


def convolution(padding):
    def network(b, x, n):
        image = b.reshape(x, (1, 1, n, WIDTH))
        if padding == "VALID":
            image = b.op("PAD", image, [[0, 0], [0, 0], [1, 1], [0, 0]])
        return b.op("CONV_2D", image, TAPS, TABLE[0], padding=padding)

    return network


NETWORKS = {
    "attention": attention,
    "mean": lambda b, x, n: b.op("MEAN", x, [0]),
    "mean of all": lambda b, x, n: b.op("MEAN", b.op("TRANSPOSE", x, [1, 0]), [0, 1]),
    "centred": lambda b, x, n: b.op("SUB", x, b.op("REDUCE_MAX", x, [0], keep_dims=True)),
    "sum with gaps": lambda b, x, n: b.op(
        "SUM", b.reshape(b.op("TRANSPOSE", x, [1, 0]), (2, 3 * n)), [1]
    ),
    "arg min": lambda b, x, n: b.op("ARG_MIN", x, 0),
    "sums from the end": lambda b, x, n: b.op("CUMSUM", x, 0, reverse=True),
    "gram": lambda b, x, n: b.op("BATCH_MATMUL", x, x, adj_x=True),
    "pairs": lambda b, x, n: b.op("FULLY_CONNECTED", x, x),
    "over time": lambda b, x, n: b.op(
        "FULLY_CONNECTED", b.op("TRANSPOSE", x, [1, 0]), TABLE[:n].T.copy()
    ),
    "first row": lambda b, x, n: b.op("SLICE", x, [0, 0], [1, WIDTH]),
    "last row": lambda b, x, n: b.op("SLICE", b.reshape(x, (n * WIDTH,)), [(n - 1) * 6], [6]),
    "differences": lambda b, x, n: b.op(
        "SUB", *(b.op("SLICE", x, [start, 0], [n - 1, WIDTH]) for start in (1, 0))
    ),
    "framed": lambda b, x, n: b.op("CONCATENATION", TABLE[:1], x, TABLE[1:3], axis=0),
    "side by side": lambda b, x, n: b.op("SUM", b.op("CONCATENATION", x, TABLE[:n], axis=1), [0]),
    "lookup": lambda b, x, n: b.op("GATHER", TABLE, b.op("ARG_MAX", x, 1)),
    "blocks": lambda b, x, n: b.op(
        "MAX_POOL_2D", b.reshape(x, (1, 1, n * WIDTH, 1)), stride_w=3, filter_width=3
    ),
    "same convolution": convolution("SAME"),
    "padded convolution": convolution("VALID"),
}
REFUSED = {
    "REVERSE_V2": lambda b, x, n: b.op("REVERSE_V2", x, [0]),
    "ARG_MAX": lambda b, x, n: b.op("ARG_MAX", b.reshape(b.op("TRANSPOSE", x, [1, 0]), (-1,)), 0),
    "GATHER": lambda b, x, n: b.op("GATHER", x, [n - 1]),
    "CONV_2D": lambda b, x, n: b.op(
        "CONV_2D", b.reshape(x, (1, 1, n, WIDTH)), TAPS, TABLE[0], stride_w=2
    ),
}


def graph_of(network, rows):
    builder = Builder()
    x = builder.input((rows, WIDTH), name="x")
    return builder.finish({"x": x}, {"y": network(builder, x, rows)})


def with_length(network):
    return bounded(graph_of(network, LIMIT), Length("n", LIMIT, {"x": (0,)}, {}))


@pytest.mark.parametrize("name", NETWORKS)
def test_what_lies_past_the_length_does_not_matter(name):
    result = with_length(NETWORKS[name])
    check(result.graph)
    model = Model(serialize({"serving_default": result.graph}))
    for rows in (2, 5, LIMIT):
        x = np.full((LIMIT, WIDTH), np.nan, "f4")
        x[:rows] = floats(rows, WIDTH)
        expected = evaluate(graph_of(NETWORKS[name], rows), {"x": x[:rows]})["y"]
        need = np.broadcast_to(result.needs.outputs.get("y", 0), result.graph.outputs["y"].shape)
        actual, exists = model(x=x, n=rows)["y"], need.ravel() <= rows
        np.testing.assert_allclose(actual[exists], expected.ravel(), rtol=1e-5, atol=1e-5)
        assert not actual[~exists].any()


@pytest.mark.parametrize("kind", REFUSED)
def test_an_op_that_cannot_follow_the_length_is_named(kind):
    with pytest.raises(Unsupported, match=f"a {kind} that cannot follow `n`"):
        with_length(REFUSED[kind])


def test_a_cache_grows_in_place_from_nothing():
    builder = Builder()
    past, new = builder.input((2, LIMIT, 3), name="past"), builder.input((2, 1, 3), name="new")
    grown = builder.op("CONCATENATION", past, new, axis=1)
    outputs = {"y": builder.op("MEAN", grown, [1]), "present": grown}
    graph = builder.finish({"past": past, "new": new}, outputs)
    graph = bounded(graph, Length("n", LIMIT, {"past": (1,)}, {"past": "present"})).graph
    assert {"SLICE", "CONCATENATION"}.isdisjoint(op.kind for op in graph.ops)

    model, rows = Model(serialize({"serving_default": graph})), floats(2, LIMIT + 1, 3)
    cache = np.full(rows.shape, np.nan)
    for n in range(LIMIT + 1):
        results = model(past=cache, new=rows[:, n], n=n)
        cache = results["past"]
        np.testing.assert_allclose(results["y"], rows[:, : n + 1].mean(1).ravel(), atol=1e-6)
